"""Peak memory of the fullest GPU, by part, and whether it fits.

Three figures nest. Tensors are *allocated*. PyTorch's caching allocator has *reserved* those and
some slack. The GPU also holds the CUDA context and NCCL's buffers, which PyTorch does not count.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from isocost.hardware.catalogue import Gpu
from isocost.hardware.layout import (
    FULL,
    KEEP_ALL,
    SELECTIVE,
    UNSHARDED,
    ZERO2,
    LayoutArrays,
    Placement,
    Workload,
    layer_numbers,
    place,
    sharded_params,
)
from isocost.hardware.throughput import GPU_TILE, EffectiveThroughput
from isocost.hardware.trainer_memory import FP32_BYTES, either, trainer_tensors
from isocost.shapes.arrays import Numbers, total
from isocost.units import BYTES_PER_GB


class Slack(NamedTuple):
    """What the allocator holds unused, as a share of each of these. See `slack_sources`."""

    tensors: Numbers
    short_lived: Numbers
    gathered: Numbers


SLACK = Slack(tensors=0.04, short_lived=0.63, gathered=1.06)
"""Fitted by benchmarks/memory_accuracy.py."""

HEADROOM = 0.05
"""Share of a GPU's memory that a chosen layout leaves for the prediction's error."""

NEAR_LEANEST = 1.25
"""Where no layout fits, those that come this near to the leanest are still in the running."""

_USUAL_ERROR = 0.15
# For each logit. An unfused loss holds three fp32 copies at once.
_FUSED_LOGIT_BYTES, _UNFUSED_LOGIT_BYTES = 6, 12
# The probabilities before and after dropout, and its mask.
_SCORE_BYTES = 5
# Whole activations in flight around the collectives of tensor parallelism.
_GATHERED_COPIES = 4
# Tokens sorted by expert, as sent and as received, and their gradient.
_DISPATCHED_COPIES = 3
# A recurrent layer keeps what it projects, before and after its convolution and its gate.
_SCAN_COPIES = 2
# Of a layer's weights.
_TWO_MATRICES_SHARE = 2 / 3
# As users and maintainers report them: pytorch/pytorch 109888, and NVIDIA/nccl 864 and 1685.
_CONTEXT_BYTES, _COMMUNICATOR_BYTES, _ALL_TO_ALL_BYTES = 0.5e9, 1e9, 3.3e9


def usable_gb(gpu: Gpu) -> float:
    return gpu.memory_gb * (1 - HEADROOM)


def conceivable_gb(gpu: Gpu) -> float:
    """The largest predicted peak of tensors that may yet fit, given how far predictions miss."""
    return gpu.memory_gb * (1 + _USUAL_ERROR)


def fits(peak_gb: float, tensors_gb: float, gpu: Gpu) -> bool | None:
    """None where either may be true. An allocator that runs short gives back much of its slack.

    `tensors_gb` is that of `leanest_gb`.
    """
    if peak_gb <= usable_gb(gpu):
        return True
    return None if tensors_gb <= conceivable_gb(gpu) or not gpu.peak_known else False


def _layer_activations(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> tuple[Numbers, Numbers]:
    """Activation bytes of a layer and micro-batch: those kept for backward, and those made.

    For a GPT layer in 16 bits, with micro-batch b, context s, width h and a heads, that is

        s · b · h · (8 + 24 / tp + 5 · a · s / (h · tp))

    as in Korthikanti et al. (2022), less their 2 for dropout masks. Sequence parallelism divides
    the 8 by tp too, and fused attention drops the last term. Full recomputation keeps only the
    layer's input, 2 · s · b · h. Selective recomputation drops the scores in Megatron, and keeps
    every other matmul's output in PyTorch.
    """
    split_tokens = share.tokens / layout.tp
    residual = share.norm_tokens * work.width
    composed = rates.eager * work.gated
    # Unless it is fused, a gate keeps its activation as well as its inputs and its product.
    ffn_copies = 2 + work.gated * (1 + rates.keeps_intermediates)
    rotates_in_place = np.logical_not(rates.pytorch_kernels | rates.keeps_intermediates)
    rotary = np.maximum(work.gated, rates.own_trainer)
    rotated = rotary * np.logical_not(rates.eager | rotates_in_place) + work.qk_norm
    attention = work.query_width + work.kv_width + work.value_width
    attention += rotated * (work.query_width + work.kv_width / 2)
    attention += _SCAN_COPIES * work.recurrent_columns
    hidden, routed = layer_numbers(work, layout, share)
    # torchtitan weighs the experts' outputs by the router's scores, and so keeps those too.
    routed_copies = 1 + (rates.pytorch_kernels & np.logical_not(rates.own_trainer))
    inner = split_tokens * attention + ffn_copies * hidden + routed_copies * routed
    without_scores = ((4 + 8 * composed) * residual + inner) * rates.number_bytes
    if np.any(rates.spared_input_bytes):
        stays_wide = rates.wide_experts & (work.experts > 1)
        ffn_inputs = np.where(stays_wide, split_tokens * work.common_ffn, hidden + routed)
        without_scores -= rates.spared_input_bytes * (2 * residual + ffn_inputs)
    scores = (1 - rates.flash_attention) * _SCORE_BYTES * split_tokens * work.heads * work.context
    made = without_scores + scores

    alternate = work.query_width + work.kv_width / 2 + work.value_width + work.recurrent_columns
    # The tokens that an all-to-all brought are kept, so as not to send them again.
    received = 2 * (layout.ep > 1) * routed
    by_operation = (
        2 * residual + split_tokens * alternate + hidden + received
    ) * rates.number_bytes
    selective = np.where(rates.pytorch_kernels, by_operation, without_scores)
    kept = np.where(layout.recompute == SELECTIVE, selective, made)
    return np.where(layout.recompute == FULL, residual * rates.number_bytes, kept), made


def _usual_tensors(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> dict[str, Numbers]:
    """For any stack but our own. The peak comes as the backward pass begins.

    Mixed-precision AdamW takes 2 bytes a parameter for weights, 2 or 4 for gradients, and 12 for
    master weights and moments. ZeRO-1 shards the last over the replicas, ZeRO-2 also gradients,
    and ZeRO-3 also weights. Under 1F1B the first stage holds the activations of pp micro-batches,
    or 1 + (pp − 1) · (1 + 1/v) with v virtual stages.
    """
    state_bytes = np.where(rates.master_weights, FP32_BYTES, rates.number_bytes)
    owned = np.where(layout.sharding == UNSHARDED, share.params, sharded_params(share))
    # Without a whole layer gathered ahead, there is the largest matrix and the next.
    window = np.where(rates.prefetches_layers, 2, _TWO_MATRICES_SHARE) * share.layer_params
    in_use = np.minimum(window + share.embedding_params, share.params)
    shards_gradients = (layout.sharding >= ZERO2) & (layout.pp == 1)

    kept, made = _layer_activations(work, layout, rates, share)
    interleaving = 1 + (layout.virtual_stages > 1) / layout.virtual_stages
    in_flight = np.minimum(share.micro_batches, 1 + (layout.pp - 1) * interleaving)
    one_micro_batch = share.stage_layers * kept
    chunks = np.where(rates.remakes_logits, rates.loss_chunks, 1)
    logit_bytes = np.where(rates.keeps_intermediates, _UNFUSED_LOGIT_BYTES, _FUSED_LOGIT_BYTES)
    logits = share.tokens * share.vocab / chunks * logit_bytes
    # The first stage holds the most micro-batches, and the last holds the logits.
    last_is_fullest = logits >= (in_flight - 1) * one_micro_batch
    activations = np.where(last_is_fullest, 1, in_flight) * one_micro_batch
    # Transformer Engine stacks sum gradients in the format that they exchange.
    gradient_bytes = np.where(rates.vendor_kernels, rates.gradient_bytes, state_bytes)
    gathered = (layout.tp > 1) * _GATHERED_COPIES * share.tokens * work.width * rates.number_bytes
    gathered += _DISPATCHED_COPIES * layer_numbers(work, layout, share)[1] * rates.number_bytes
    # Transformer Engine caches an fp8 copy of each matrix for either pass.
    weight_bytes = rates.number_bytes + 2 * (rates.vendor_kernels & (rates.cast_bytes > 0))
    moments = 2 - rates.muon * (1 - share.embedding_params / share.params)
    return {
        "weights": weight_bytes * np.where(share.regathers, in_use, share.params),
        "gradients": gradient_bytes * np.where(shards_gradients, owned, share.params),
        "optimizer": owned * (state_bytes * (moments + (rates.master_weights | share.regathers))),
        "activations": activations + np.maximum(made - kept, made / 4),
        "logits": last_is_fullest * logits,
        "buffers": (share.replicas > 1) * rates.gradient_bytes * in_use + gathered,
    }


def tensor_bytes(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> dict[str, Numbers]:
    """Bytes of tensors on the fullest GPU at their peak, by part."""
    if not np.any(rates.own_trainer):
        return _usual_tensors(work, layout, rates, share)
    own = trainer_tensors(
        work, layout, rates, share, _layer_activations(work, layout, rates, share)
    )
    if np.all(rates.own_trainer):
        return own
    return either(rates.own_trainer, own, _usual_tensors(work, layout, rates, share))


def slack_sources(
    work: Workload,
    layout: LayoutArrays,
    rates: EffectiveThroughput,
    share: Placement,
    tensors: Mapping[str, Numbers],
) -> Slack:
    """The bytes that the allocator's slack grows with.

    Every block is rounded up. The blocks of logits and buffers are too large, or on the wrong
    stream, to serve other tensors. Sequence parallelism gathers a whole activation in every layer,
    whose block stays out of use while the host runs ahead; Transformer Engine reuses one buffer.
    """
    gathers = np.logical_not(rates.vendor_kernels) & (layout.recompute == KEEP_ALL)
    gathered = (share.tokens - share.norm_tokens) * work.width * rates.number_bytes
    return Slack(
        tensors=total(tensors),
        short_lived=tensors["logits"] + tensors["buffers"],
        gathered=gathers * share.stage_layers * gathered,
    )


def _nccl_bytes(layout: LayoutArrays, share: Placement) -> Numbers:
    """Each process group has buffers of its own, and an all-to-all has some for every peer."""
    groups = (share.shards, share.replicas / share.shards, layout.tp, layout.pp, layout.cp)
    communicators = sum(ranks > 1 for ranks in groups)
    return communicators * _COMMUNICATOR_BYTES + (layout.ep > 1) * _ALL_TO_ALL_BYTES


def memory_bytes(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput
) -> dict[str, Numbers]:
    """All that the fullest GPU holds at its peak, by part. On a CPU, the tensors alone."""
    share = place(work, layout, rates)
    tensors = tensor_bytes(work, layout, rates, share)
    sources = slack_sources(work, layout, rates, share, tensors)
    slack = sum(map(np.multiply, SLACK, sources))
    # A profile's factor is on reserved memory, which is what training logs give.
    slack += (rates.memory_factor - 1) * (sources.tensors + slack)
    on_gpu = (rates.tile == GPU_TILE) * np.ones_like(sources.tensors)
    return tensors | {
        "allocator slack": on_gpu * slack,
        "CUDA context": on_gpu * _CONTEXT_BYTES,
        "NCCL": on_gpu * _nccl_bytes(layout, share),
    }


def reserved(parts: Mapping[str, Numbers]) -> Numbers:
    """The share of `memory_bytes` that `torch.cuda.max_memory_reserved` reports."""
    return total(parts) - parts["CUDA context"] - parts["NCCL"]


def allocated(parts: Mapping[str, Numbers]) -> Numbers:
    """The share of `memory_bytes` that `torch.cuda.max_memory_allocated` reports."""
    return reserved(parts) - parts["allocator slack"]


def allocated_gb(work: Workload, layout: LayoutArrays, rates: EffectiveThroughput) -> Numbers:
    return total(tensor_bytes(work, layout, rates, place(work, layout, rates))) / BYTES_PER_GB


def leanest_gb(work: Workload, layout: LayoutArrays, rates: EffectiveThroughput) -> Numbers:
    """The tensors, less what options that no setting states may spare. Ours has no such options.

    Eager code can call a fused gate and loss, and any code but Transformer Engine's can remake the
    outputs of norms and gates, as Llama 3's did. The selective recomputation of Megatron-Core takes
    a list of modules, which may cover nearly the whole layer.
    """
    is_known = rates.own_trainer | rates.vendor_kernels
    lean = replace(
        rates,
        keeps_intermediates=is_known & rates.keeps_intermediates,
        spared_input_bytes=np.where(is_known, rates.spared_input_bytes, rates.number_bytes),
    )
    by_module = rates.vendor_kernels & (layout.recompute == SELECTIVE)
    return allocated_gb(
        work, replace(layout, recompute=np.where(by_module, FULL, layout.recompute)), lean
    )


def memory_gb(work: Workload, layout: LayoutArrays, rates: EffectiveThroughput) -> Numbers:
    return total(memory_bytes(work, layout, rates)) / BYTES_PER_GB
