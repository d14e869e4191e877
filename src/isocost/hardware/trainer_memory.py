"""The tensors of our own trainer at their peak. Tests hold this to PyTorch's memory tracker."""

from collections.abc import Mapping

import numpy as np

from isocost.config.defaults import PARAMS_PER_COLLECTIVE
from isocost.hardware.layout import (
    FULL,
    UNSHARDED,
    LayoutArrays,
    Placement,
    Workload,
    layer_numbers,
)
from isocost.hardware.throughput import EffectiveThroughput
from isocost.shapes.arrays import Numbers, total

FP32_BYTES = 4
# Of the routed rows: the gradients of those that leave the experts and of those that enter them.
# An all-to-all that is recomputed beside them adds the rows as sent and as received.
_ROUTED_COPIES, _EXCHANGED_COPIES = 2, 2
# Muon orthogonalises about this many weights at once, in several copies.
_MUON_PARAMS, _MUON_BYTES = 2**27, 12


def _stage(
    work: Workload,
    layout: LayoutArrays,
    rates: EffectiveThroughput,
    share: Placement,
    activations: tuple[Numbers, Numbers],
    *,
    last: bool,
) -> dict[str, Numbers]:
    """The first or last pipeline stage of our own trainer, whose weights and gradients are fp32.

    Without FSDP, each micro-batch in flight keeps its own 16-bit cast of the weights. FSDP holds
    one copy of them all, or under ZeRO-3 with no pipeline, of the tables and one group of blocks.
    The peak comes at the fullest of three moments: the loss, a block's backward pass, or
    the end of the backward pass.
    """
    number, (kept, made) = rates.number_bytes, activations
    layers = np.floor(work.layers / layout.pp) if last else share.stage_layers
    in_flight = 1 if last else np.minimum(share.micro_batches, layout.pp)
    table, blocks = work.vocab * work.width, layers * share.layer_params
    params = blocks + share.embedding_params
    experts = share.expert_params * layers / share.stage_layers
    sharded = (params - experts) / share.shards + experts / share.expert_replicas
    owned = np.where(layout.sharding == UNSHARDED, params, sharded)
    ddp = (layout.sharding == UNSHARDED) & (layout.dp == work.gpus) & (layout.dp > 1)
    ddp &= layout.ep == 1
    fsdp = (layout.dp > 1) & ~ddp
    cast = ~fsdp * np.where(number < FP32_BYTES, number, 0)
    kept_cast = cast * (layout.recompute != FULL) * (rates.cast_bytes == 0)
    per_group = np.clip(np.round(PARAMS_PER_COLLECTIVE / work.layer_params), 1, layers)
    group = per_group * share.layer_params
    gathered = np.where(share.regathers, share.embedding_params + group, params)
    weights = fsdp * number * gathered + in_flight * kept_cast * blocks
    optimizer = FP32_BYTES * owned * (3 - rates.muon * blocks / params)
    all_gradients = FP32_BYTES * np.where(share.regathers, owned, params)
    accumulates = ddp | (share.micro_batches > 1)
    hidden = share.tokens * work.width * number
    one_micro_batch = layers * kept + hidden
    table_gradient = table * np.where(fsdp, number, FP32_BYTES)

    # A chunk's logits and their gradient, or later the head's gradient scaled and cast.
    chunks = np.maximum(np.ceil(share.tokens * work.vocab / rates.most_logits), 1)
    logits = 2 * number * share.tokens * work.vocab / chunks + cast * table
    scaled = table * (FP32_BYTES + fsdp * number)
    loss = last * (FP32_BYTES * table + np.maximum(logits, scaled) + 2 * hidden)

    # The group that is being gathered, and the fp32 gradients of the one before it.
    # Those take the place of its activations.
    reduced = np.maximum(FP32_BYTES * group - per_group * kept, 0)
    buffers = share.regathers * (layers > per_group) * (number * group + reduced)
    inner, routed = layer_numbers(work, layout, share)
    exchanged = (layout.ep > 1) & (layout.recompute == FULL)
    block = made - kept + hidden + (1 + ((routed > 0) & ~exchanged)) * inner * number
    block += (_ROUTED_COPIES + _EXCHANGED_COPIES * exchanged) * routed * number
    # A grouped matmul makes the gradients of all its experts at once.
    gradients = share.layer_params + share.expert_params / share.stage_layers
    block += number / 2 * gradients + (cast - kept_cast) * share.layer_params
    block += last * (fsdp | (work.tied > 0) | ~accumulates) * table_gradient
    # With one micro-batch, gradients may grow faster than activations are freed.
    growth = (all_gradients / params - kept_cast) * share.layer_params - kept
    block += ~accumulates * (layers - 1) * np.maximum(growth, 0)
    beyond_loss = np.maximum(block + buffers - loss, 0)
    parts = {
        "weights": weights,
        "gradients": accumulates * all_gradients,
        "optimizer": optimizer,
        "activations": in_flight * one_micro_batch + np.maximum(beyond_loss - buffers, 0),
        "logits": loss,
        "buffers": np.minimum(beyond_loss, buffers),
    }

    at_end = optimizer + all_gradients + (in_flight - 1) * one_micro_batch
    at_end += np.maximum(
        (1.0 * accumulates + work.tied) * table_gradient,
        rates.muon * _MUON_BYTES * np.minimum(blocks, _MUON_PARAMS),
    )
    parts["gradients"] = parts["gradients"] + np.maximum(at_end - total(parts), 0)
    return parts


def trainer_tensors(
    work: Workload,
    layout: LayoutArrays,
    rates: EffectiveThroughput,
    share: Placement,
    activations: tuple[Numbers, Numbers],
) -> dict[str, Numbers]:
    """Of the fuller end of the pipeline. `activations` are a layer's bytes, as kept and as made."""
    last = _stage(work, layout, rates, share, activations, last=True)
    if not np.any(layout.pp > 1):
        return last
    first = _stage(work, layout, rates, share, activations, last=False)
    return either((layout.pp > 1) & (total(first) > total(last)), first, last)


def either(
    condition: Numbers, chosen: Mapping[str, Numbers], other: Mapping[str, Numbers]
) -> dict[str, Numbers]:
    return {name: np.where(condition, chosen[name], other[name]) for name in chosen}
