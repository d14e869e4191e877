"""The time of a layer's and the loss's kernels on one GPU, for one micro-batch.

Each follows a roofline, max(FLOPs / FLOP/s, bytes / bandwidth), whose max is `soft_maximum`.
Named constants are those of `throughput.PRIORS`.
"""

from typing import NamedTuple

import numpy as np

from isocost.hardware.irregular import SCAN_CHUNK
from isocost.hardware.layout import (
    FULL,
    SELECTIVE,
    LayoutArrays,
    Placement,
    Workload,
    layer_numbers,
)
from isocost.hardware.throughput import GPU_TILE, EffectiveThroughput
from isocost.shapes.arrays import Numbers, soft_maximum
from isocost.shapes.shape import TRAINING_FLOPS_PER_WEIGHT

# The fewest numbers read and written, forward and backward, for each number that passes through.
_NORM_TRAFFIC, _ROTARY_TRAFFIC, _UNGATED_TRAFFIC, _GATED_TRAFFIC = 10, 6, 5, 8
# Guesses of the same, for a recurrent layer's inputs and outputs and for each chunk's state.
_SCAN_TRAFFIC, _STATE_TRAFFIC = 20, 12
FUSED_KERNELS, _EAGER_KERNELS = 20, 80
_ELEMENTWISE_FORWARD_SHARE = 0.38
# Fused attention recomputes its scores, so its backward pass is 2.5 times its forward.
_ATTENTION_FORWARD_SHARE = 0.28
_SELECTIVE_MATMUL_SHARE = 0.4


class Passes(NamedTuple):
    """Seconds of the forward pass, and of forward and backward together."""

    forward: Numbers
    both: Numbers


def matmul_seconds(
    rates: EffectiveThroughput,
    rows: Numbers,
    inner: Numbers,
    columns: Numbers,
    batch: Numbers = 1,
    flops: Numbers = None,
) -> Numbers:
    """Roofline time of `batch` products (M, K) × (K, N), with tile and wave quantisation.

    waves = batch · ⌈M / tile⌉ · ⌈N / tile⌉ / SMs, rounded part of the way up
    compute = waves · SMs · 2 · tile² · (K + ramp_depth) / FLOP/s
    memory = batch · (MK + KN + MN) · bytes / bandwidth
    time = max(compute, memory) + a kernel's fixed cost
    """
    constants = rates.constants
    tiles = batch * np.ceil(rows / rates.tile) * np.ceil(columns / rates.tile)
    waves = tiles / rates.sms
    waves = waves + constants["wave_waste"] * (np.ceil(waves) - waves)
    flops = rates.matmul_flops if flops is None else flops
    ramp = np.where(flops == rates.matmul_flops, rates.ramp_depth, constants["ramp_depth"])
    depth = inner + ramp / GPU_TILE * rates.tile
    wave_seconds = 2 * rates.sms * rates.tile**2 / flops
    numbers = batch * (inner * (rows + columns) + rows * columns)
    traffic = numbers * (rates.number_bytes / rates.activation_bytes_per_s)
    return soft_maximum(waves * depth * wave_seconds, traffic) + rates.kernel_seconds


def misalignment(rates: EffectiveThroughput, size: Numbers) -> Numbers:
    """The factor on a matmul's time when `size` is not a multiple of 8, as tensor cores need."""
    eighths = size / 8
    return 1 + rates.constants["misaligned"] * (
        (eighths != np.floor(eighths)) & (rates.tile == GPU_TILE)
    )


def _linear(
    rates: EffectiveThroughput,
    tokens: Numbers,
    inputs: Numbers,
    outputs: Numbers,
    batch: Numbers = 1,
    flops: Numbers = None,
) -> Passes:
    """The three matmuls of a linear layer: Y = XW, dX = dY Wᵀ and dW = Xᵀ dY."""
    forward = matmul_seconds(rates, tokens, inputs, outputs, batch, flops)
    input_gradient = matmul_seconds(rates, tokens, outputs, inputs, batch, flops)
    weight_gradient = matmul_seconds(rates, inputs, tokens, outputs, batch, flops)
    return Passes(forward, forward + input_gradient + weight_gradient)


def _matmuls(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> Passes:
    """A layer's QKV, output, up and down projections, split as in Megatron.

    The busiest GPU's experts make one batch of small matmuls, whose rows are an expert's tokens.
    """
    tokens, width, tp = share.tokens, work.width, layout.tp
    experts, ffn = share.local_experts, work.ffn / share.expert_tp
    routed, flops = share.routed_tokens / experts, None
    ffn_weight = work.routed_share * misalignment(rates, ffn)
    if np.any(is_mixture := work.experts > 1):
        grouping = rates.constants["expert_matmuls"] * rates.expert_slowdown
        ffn_weight = ffn_weight * np.where(is_mixture, grouping, 1)
        flops = np.where(is_mixture & rates.wide_experts, rates.head_flops, rates.matmul_flops)
    linears = [
        (1, _linear(rates, tokens, width, work.qkv_columns / tp)),
        (1, _linear(rates, tokens, work.value_width / tp, width)),
        (ffn_weight, _linear(rates, routed, width, (1 + work.gated) * ffn, experts, flops)),
        (ffn_weight, _linear(rates, routed, ffn, width, experts, flops)),
    ]
    if np.any(work.common_ffn):
        common = _linear(rates, tokens, width, (2 + work.gated) * work.common_ffn / tp)
        linears.append((work.common_ffn > 0, common))
    return Passes(
        sum(weight * linear.forward for weight, linear in linears),
        sum(weight * linear.both for weight, linear in linears),
    )


def _attention(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> Passes:
    """QKᵀ and PV: 6 · (query width + value width) FLOPs for each token and key.

    Fused attention computes only the keys that the mask leaves. Unfused attention computes the
    whole square, and moves each head's scores through memory.
    """
    constants, tokens = rates.constants, share.tokens / layout.tp
    flops_per_key = TRAINING_FLOPS_PER_WEIGHT * (work.query_width + work.value_width)
    flops = work.attention_flops + flops_per_key * (constants["ramp_keys"] / GPU_TILE * rates.tile)
    # Kernels exist for head sizes in steps of 32, and the softmax costs as much for a small head.
    padded = np.ceil(work.head_dim / (rates.tile / 4)) * (rates.tile / 4)
    head_cost = (padded + constants["small_head"] * (128 - padded)) / work.head_dim
    fused = tokens * flops * head_cost / rates.attention_flops
    if np.all(rates.flash_attention):
        return Passes(_ATTENTION_FORWARD_SHARE * fused, fused)
    score_seconds = constants["score_bytes"] * rates.number_bytes / 2 / rates.activation_bytes_per_s
    unfused = (
        tokens * work.context * (flops_per_key / rates.head_flops + work.heads * score_seconds)
    )
    forward = np.where(rates.flash_attention, _ATTENTION_FORWARD_SHARE * fused, unfused / 3)
    return Passes(forward, np.where(rates.flash_attention, fused, unfused))


def _scan_seconds(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> Numbers:
    """A recurrent layer's convolution, gates and chunked scan, taken to be bound by memory."""
    numbers = (
        _SCAN_TRAFFIC * work.recurrent_columns + _STATE_TRAFFIC * work.state_numbers / SCAN_CHUNK
    )
    return share.tokens / layout.tp * numbers * rates.number_bytes / rates.activation_bytes_per_s


def routed_layers(work: Workload) -> Numbers:
    """The share of the layers that have a router."""
    return (work.experts > 1) * work.routed_share


def _by_fusion(rates: EffectiveThroughput, fused: float, eager: float) -> Numbers:
    return fused + rates.unfused * (eager - fused)


def _elementwise(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> Passes:
    """Norms, residuals, positions, activations, routing and casts, all bound by memory."""
    constants, split_tokens = rates.constants, share.tokens / layout.tp
    rotated = work.query_width + work.kv_width / 2
    # A gated feed-forward marks the Llama design, whose norms and positions eager code composes.
    norms = 2 * _NORM_TRAFFIC * share.norm_tokens * work.width
    norms += split_tokens * rotated * (_ROTARY_TRAFFIC * work.gated + _NORM_TRAFFIC * work.qk_norm)
    norms *= 1 + (constants["composed_passes"] - 1) * rates.unfused * work.gated
    hidden, routed = layer_numbers(work, layout, share)
    # Where tensor parallelism splits each expert, every GPU of the group sorts all the tokens.
    routed = routed if constants["stack_details"] else routed / share.expert_tp
    activations = hidden * (_UNGATED_TRAFFIC + (_GATED_TRAFFIC - _UNGATED_TRAFFIC) * work.gated)
    passes = _by_fusion(rates, constants["fused_passes"], constants["eager_passes"])
    traffic = (norms + activations) * passes * rates.number_bytes
    traffic += constants["routing_bytes"] * rates.expert_slowdown * routed
    if np.any(rates.cast_bytes):
        common = split_tokens * work.common_ffn
        around = split_tokens * (4 * work.width + work.qkv_columns + work.value_width)
        traffic += rates.cast_bytes * (around + (2 + work.gated) * common)
        ffn_bytes = np.where(work.experts > 1, rates.expert_cast_bytes, rates.cast_bytes)
        traffic += ffn_bytes * ((2 + work.gated) * (hidden - common) + 2 * routed)
    kernels = np.where(rates.eager, _EAGER_KERNELS, FUSED_KERNELS)
    seconds = traffic / rates.activation_bytes_per_s + kernels * rates.kernel_seconds
    # An expert's own small kernels each leave the GPU part idle as they start and end.
    per_expert = rates.loops_experts * constants["expert_us"] / constants["kernel_us"]
    seconds += routed_layers(work) * share.local_experts * per_expert * rates.kernel_seconds
    return Passes(_ELEMENTWISE_FORWARD_SHARE * seconds, seconds)


def layer_seconds(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> dict[str, Numbers]:
    """One layer, forward and backward, by kind of work."""
    matmuls = _matmuls(work, layout, rates, share)
    attention = _attention(work, layout, rates, share)
    if np.any(work.state_numbers):
        scan = _scan_seconds(work, layout, rates, share)
        attention = Passes(
            attention.forward + _ATTENTION_FORWARD_SHARE * scan, attention.both + scan
        )
    elementwise = _elementwise(work, layout, rates, share)
    constants = rates.constants
    # PyTorch selects by operation, keeping every other matmul. Megatron selects attention, or
    # cheaper operations where attention is fused and keeps little.
    by_operation = _SELECTIVE_MATMUL_SHARE * matmuls.forward + elementwise.forward
    of_attention = np.where(rates.flash_attention, constants["redone_attention"], 1)
    selective = np.where(rates.pytorch_kernels, by_operation, of_attention * attention.forward)
    redone = np.where(rates.pytorch_kernels, constants["redone_matmuls"], 1)
    full = redone * matmuls.forward + attention.forward + elementwise.forward
    full *= 1 - constants["spared_layers"] * work.spare_layers
    return {
        "matmuls": matmuls.both,
        "attention": attention.both,
        "elementwise": elementwise.both,
        "recomputation": (layout.recompute == FULL) * full
        + (layout.recompute == SELECTIVE) * selective,
    }


def loss_seconds(work: Workload, rates: EffectiveThroughput, share: Placement) -> Numbers:
    """For a micro-batch: the output head's matmuls, and the cross-entropy's traffic in logits."""
    constants, vocab = rates.constants, share.vocab
    head = _linear(rates, share.tokens, work.width, vocab, flops=rates.head_flops)
    matmuls = (head.both + rates.remakes_logits * head.forward) * misalignment(rates, work.vocab)
    logit_bytes = _by_fusion(rates, constants["fused_logit_bytes"], constants["eager_logit_bytes"])
    traffic = share.tokens * vocab * logit_bytes / rates.memory_bytes_per_s
    return matmuls + traffic + FUSED_KERNELS * rates.loss_chunks * rates.kernel_seconds
