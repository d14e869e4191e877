"""Seconds of arithmetic and memory traffic on one GPU, for one micro-batch."""

from typing import NamedTuple

import numpy as np

from isocost.hardware.columns import Numbers, soft_maximum
from isocost.hardware.layout import FULL, SELECTIVE, UNSHARDED, LayoutArrays
from isocost.hardware.placement import Placement, sharded_params
from isocost.hardware.rates import GPU_TILE, Rates
from isocost.hardware.workload import Workload
from isocost.shapes.flops import TRAINING_FLOPS_PER_WEIGHT

# The fewest numbers read and written, forward and backward, for each number that passes through.
_NORM_TRAFFIC, _ROTARY_TRAFFIC, _PLAIN_TRAFFIC, _GATED_TRAFFIC = 10, 6, 5, 8
_FUSED_KERNELS, _EAGER_KERNELS = 20, 80
_ELEMENTWISE_FORWARD_SHARE = 0.38
# Fused attention recomputes its scores, so its backward pass is 2.5 times its forward.
_ATTENTION_FORWARD_SHARE = 0.28
_SELECTIVE_MATMUL_SHARE = 0.4
# Five Newton-Schulz steps of three matmuls, for each weight and unit of the shorter side.
_MUON_FLOPS = 25


class Passes(NamedTuple):
    forward: Numbers
    both: Numbers


def matmul_seconds(
    rates: Rates,
    rows: Numbers,
    inner: Numbers,
    columns: Numbers,
    batch: Numbers = 1,
    flops: Numbers = None,
) -> Numbers:
    """Whole tiles in waves over the SMs, or the operands' traffic where that takes longer."""
    constants = rates.constants
    tiles = batch * np.ceil(rows / rates.tile) * np.ceil(columns / rates.tile)
    waves = tiles / rates.sms
    waves = waves + constants["wave_waste"] * (np.ceil(waves) - waves)
    depth = inner + constants["ramp_depth"] / GPU_TILE * rates.tile
    wave_seconds = 2 * rates.sms * rates.tile**2 / (rates.matmul_flops if flops is None else flops)
    numbers = batch * (inner * (rows + columns) + rows * columns)
    traffic = numbers * (rates.number_bytes / rates.activation_bytes_per_s)
    return soft_maximum(waves * depth * wave_seconds, traffic) + rates.kernel_seconds


def misalignment(rates: Rates, size: Numbers) -> Numbers:
    """Tensor cores load rows in pieces of 8 numbers."""
    eighths = size / 8
    return 1 + rates.constants["misaligned"] * (
        (eighths != np.floor(eighths)) & (rates.tile == GPU_TILE)
    )


def _linear(
    rates: Rates,
    tokens: Numbers,
    inputs: Numbers,
    outputs: Numbers,
    batch: Numbers = 1,
    flops: Numbers = None,
) -> Passes:
    forward = matmul_seconds(rates, tokens, inputs, outputs, batch, flops)
    input_gradient = matmul_seconds(rates, tokens, outputs, inputs, batch, flops)
    weight_gradient = matmul_seconds(rates, inputs, tokens, outputs, batch, flops)
    return Passes(forward, forward + input_gradient + weight_gradient)


def _matmuls(work: Workload, layout: LayoutArrays, rates: Rates, share: Placement) -> Passes:
    tokens, width, tp = share.tokens, work.width, layout.tp
    experts = work.experts / layout.ep
    routed, ffn = tokens * share.expert_tp / tp * work.top_k / experts, work.ffn / share.expert_tp
    ffn_weight = work.routed_share * misalignment(rates, ffn)
    linears = [
        (1, _linear(rates, tokens, width, work.qkv_columns / tp)),
        (1, _linear(rates, tokens, work.value_width / tp, width)),
        (ffn_weight, _linear(rates, routed, width, (1 + work.gated) * ffn, experts)),
        (ffn_weight, _linear(rates, routed, ffn, width, experts)),
    ]
    if np.any(work.common_ffn):
        common = _linear(rates, tokens, width, (2 + work.gated) * work.common_ffn / tp)
        linears.append((work.common_ffn > 0, common))
    return Passes(
        sum(weight * linear.forward for weight, linear in linears),
        sum(weight * linear.both for weight, linear in linears),
    )


def _attention(work: Workload, layout: LayoutArrays, rates: Rates, share: Placement) -> Passes:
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
    plain = tokens * work.context * (flops_per_key / rates.head_flops + work.heads * score_seconds)
    forward = np.where(rates.flash_attention, _ATTENTION_FORWARD_SHARE * fused, plain / 3)
    return Passes(forward, np.where(rates.flash_attention, fused, plain))


def _elementwise(work: Workload, layout: LayoutArrays, rates: Rates, share: Placement) -> Passes:
    """Norms, residuals, positions, activations, routing and casts, all bound by memory."""
    constants, split_tokens = rates.constants, share.tokens / layout.tp
    rotated = work.query_width + work.kv_width / 2
    # A gated feed-forward marks the Llama design, whose norms and positions eager code composes.
    norms = 2 * _NORM_TRAFFIC * share.norm_tokens * work.width
    norms += split_tokens * rotated * (_ROTARY_TRAFFIC * work.gated + _NORM_TRAFFIC * work.qk_norm)
    norms *= 1 + (constants["composed_passes"] - 1) * rates.eager * work.gated
    activations = work.active_ffn * (
        _PLAIN_TRAFFIC + (_GATED_TRAFFIC - _PLAIN_TRAFFIC) * work.gated
    )
    passes = np.where(rates.eager, constants["eager_passes"], constants["fused_passes"])
    traffic = (norms + split_tokens * activations) * passes * rates.number_bytes
    routed = (work.experts > 1) * work.routed_share * work.top_k * work.width
    traffic += constants["routing_bytes"] * split_tokens * routed
    if np.any(rates.cast_bytes):
        inner = work.qkv_columns + work.value_width + (2 + work.gated) * work.active_ffn
        traffic += rates.cast_bytes * split_tokens * (4 * work.width + 2 * routed + inner)
    kernels = np.where(rates.eager, _EAGER_KERNELS, _FUSED_KERNELS)
    seconds = traffic / rates.activation_bytes_per_s + kernels * rates.kernel_seconds
    return Passes(_ELEMENTWISE_FORWARD_SHARE * seconds, seconds)


def layer_seconds(
    work: Workload, layout: LayoutArrays, rates: Rates, share: Placement
) -> dict[str, Numbers]:
    """One layer, forward and backward, by kind of work."""
    matmuls = _matmuls(work, layout, rates, share)
    attention = _attention(work, layout, rates, share)
    elementwise = _elementwise(work, layout, rates, share)
    # PyTorch selects by operation, keeping every other matmul. Megatron selects attention.
    by_operation = _SELECTIVE_MATMUL_SHARE * matmuls.forward + elementwise.forward
    selective = np.where(rates.pytorch_kernels, by_operation, attention.forward)
    redone = np.where(rates.pytorch_kernels, rates.constants["redone_matmuls"], 1)
    full = redone * matmuls.forward + attention.forward + elementwise.forward
    return {
        "matmuls": matmuls.both,
        "attention": attention.both,
        "elementwise": elementwise.both,
        "recomputation": (layout.recompute == FULL) * full
        + (layout.recompute == SELECTIVE) * selective,
    }


def loss_seconds(work: Workload, rates: Rates, share: Placement) -> Numbers:
    """The output head and the cross-entropy."""
    constants, vocab = rates.constants, share.vocab
    head = _linear(rates, share.tokens, work.width, vocab, flops=rates.head_flops)
    matmuls = (head.both + rates.remakes_logits * head.forward) * misalignment(rates, work.vocab)
    logit_bytes = np.where(
        rates.eager, constants["eager_logit_bytes"], constants["fused_logit_bytes"]
    )
    traffic = share.tokens * vocab * logit_bytes / rates.memory_bytes_per_s
    return matmuls + traffic + _FUSED_KERNELS * rates.loss_chunks * rates.kernel_seconds


def optimizer_seconds(
    work: Workload, layout: LayoutArrays, rates: Rates, share: Placement
) -> Numbers:
    """For a whole step: summing the micro-batches' gradients, clipping, and the update."""
    state_bytes = np.where(rates.master_weights, 4, rates.number_bytes)
    owned = np.where(layout.sharding == UNSHARDED, share.params, sharded_params(share))
    # Hand-fused stacks add each gradient to the sum inside its matmul.
    summing = np.where(rates.pytorch_kernels, 3, 1) * state_bytes * share.params
    traffic = 10 * state_bytes * owned + share.micro_batches * summing
    orthogonalising = rates.muon * _MUON_FLOPS * work.width * owned / rates.head_flops
    kernels = _FUSED_KERNELS * share.stage_layers * rates.kernel_seconds
    return traffic / rates.memory_bytes_per_s + orthogonalising + kernels
