"""Peak memory of the fullest GPU, by part."""

import numpy as np

from isocost.hardware.catalogue import Gpu
from isocost.hardware.columns import Numbers
from isocost.hardware.layout import FULL, SELECTIVE, UNSHARDED, ZERO2, LayoutArrays
from isocost.hardware.placement import Placement, place, sharded_params
from isocost.hardware.rates import Rates
from isocost.hardware.workload import Workload
from isocost.units import BYTES_PER_GB

HEADROOM = 0.1
"""Share of a GPU's memory that a chosen layout leaves for the runtime and for fragmentation."""

FP32_BYTES = 4
# Logits and their gradient in 16 bits; eager code also holds fp32 log-probabilities and gradients.
_FUSED_LOGIT_BYTES, _EAGER_LOGIT_BYTES = 6, 12
# The probabilities before and after dropout, and its mask.
_SCORE_BYTES = 5


def usable_gb(gpu: Gpu) -> float:
    return gpu.memory_gb * (1 - HEADROOM)


def _layer_activations(
    work: Workload, layout: LayoutArrays, rates: Rates, share: Placement
) -> tuple[Numbers, Numbers]:
    """Bytes for a layer and micro-batch: those kept for the backward pass, and those made."""
    split_tokens = share.tokens / layout.tp
    residual = share.norm_tokens * work.width
    composed = rates.eager * work.gated
    attention = work.query_width + work.kv_width + work.value_width
    attention += (work.gated - composed + work.qk_norm) * (work.query_width + work.kv_width / 2)
    routed = (work.experts > 1) * work.routed_share * 2 * work.top_k * work.width
    inner = attention + (2 + work.gated + composed) * work.active_ffn + routed
    without_scores = ((4 + 8 * composed) * residual + split_tokens * inner) * rates.number_bytes
    scores = (1 - rates.flash_attention) * _SCORE_BYTES * split_tokens * work.heads * work.context
    made = without_scores + scores

    alternate = work.query_width + work.kv_width / 2 + work.value_width + work.active_ffn
    by_operation = (2 * residual + split_tokens * alternate) * rates.number_bytes
    selective = np.where(rates.selects_operations, by_operation, without_scores)
    kept = np.where(layout.recompute == SELECTIVE, selective, made)
    return np.where(layout.recompute == FULL, residual * rates.number_bytes, kept), made


def memory_bytes(work: Workload, layout: LayoutArrays, rates: Rates) -> dict[str, Numbers]:
    """Bytes of tensors at the peak, which comes as the backward pass begins."""
    share = place(work, layout, rates)
    state_bytes = np.where(rates.master_weights, FP32_BYTES, rates.number_bytes)
    owned = np.where(layout.sharding == UNSHARDED, share.params, sharded_params(share))
    in_use = np.minimum(2 * share.layer_params + share.embedding_params, share.params)
    shards_gradients = (layout.sharding >= ZERO2) & (layout.pp == 1)

    kept, made = _layer_activations(work, layout, rates, share)
    interleaving = 1 + (layout.virtual_stages > 1) / layout.virtual_stages
    in_flight = np.minimum(share.micro_batches, 1 + (layout.pp - 1) * interleaving)
    one_micro_batch = share.stage_layers * kept
    logit_bytes = np.where(rates.eager, _EAGER_LOGIT_BYTES, _FUSED_LOGIT_BYTES)
    logits = np.minimum(share.tokens / rates.loss_chunks * share.vocab, rates.most_logits)
    logits = logits * logit_bytes
    # The first stage holds the most micro-batches, and the last holds the logits.
    last_is_fullest = logits >= (in_flight - 1) * one_micro_batch
    activations = np.where(last_is_fullest, 1, in_flight) * one_micro_batch
    return {
        "weights": rates.number_bytes * np.where(share.regathers, in_use, share.params),
        "gradients": state_bytes * np.where(shards_gradients, owned, share.params),
        "optimizer": owned * (state_bytes * (2 + (rates.master_weights | share.regathers))),
        "activations": activations + np.maximum(made - kept, made / 4),
        "logits": last_is_fullest * logits,
        "buffers": (share.replicas > 1) * rates.gradient_bytes * in_use,
    }


def memory_gb(work: Workload, layout: LayoutArrays, rates: Rates) -> Numbers:
    return sum(memory_bytes(work, layout, rates).values()) / BYTES_PER_GB
