"""The time of a training step: kernels, communication, and how they overlap.

Kernels follow a roofline, max(FLOPs / FLOP/s, bytes / bandwidth). Collectives follow the
latency-bandwidth model of a ring, and pipelines the 1F1B schedule. Each max of two overlapping
times is `soft_maximum`. Every argument is an array with an entry for each configuration.

In the formulas, b is the micro-batch, s the context over cp, h the width, and m the number of
micro-batches in a step. Named constants are those of `throughput.PRIORS`.
"""

from typing import NamedTuple

import numpy as np

from isocost.hardware.irregular import SCAN_CHUNK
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
from isocost.shapes.arrays import Numbers, soft_maximum, total
from isocost.shapes.shape import TRAINING_FLOPS_PER_WEIGHT

PARTS = (
    "matmuls",
    "attention",
    "elementwise",
    "recomputation",
    "loss",
    "optimizer",
    "launches",
    "tensor",
    "context",
    "experts",
    "pipeline",
    "data",
    "stragglers",
)

# The fewest numbers read and written, forward and backward, for each number that passes through.
_NORM_TRAFFIC, _ROTARY_TRAFFIC, _UNGATED_TRAFFIC, _GATED_TRAFFIC = 10, 6, 5, 8
# Guesses of the same, for a recurrent layer's inputs and outputs and for each chunk's state.
_SCAN_TRAFFIC, _STATE_TRAFFIC = 20, 12
_FUSED_KERNELS, _EAGER_KERNELS = 20, 80
_ELEMENTWISE_FORWARD_SHARE = 0.38
# Fused attention recomputes its scores, so its backward pass is 2.5 times its forward.
_ATTENTION_FORWARD_SHARE = 0.28
_SELECTIVE_MATMUL_SHARE = 0.4
# Five Newton-Schulz steps of three matmuls, for each weight and unit of the shorter side.
_MUON_FLOPS = 25
_BUCKET_BYTES = 100e6
_RING_KERNELS = 8


# Kernels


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
        ffn_weight = ffn_weight * np.where(is_mixture, rates.constants["expert_matmuls"], 1)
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


def _routed_layers(work: Workload) -> Numbers:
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
    traffic += constants["routing_bytes"] * routed
    if np.any(rates.cast_bytes):
        common = split_tokens * work.common_ffn
        around = split_tokens * (4 * work.width + work.qkv_columns + work.value_width)
        traffic += rates.cast_bytes * (around + (2 + work.gated) * common)
        ffn_bytes = np.where(work.experts > 1, rates.expert_cast_bytes, rates.cast_bytes)
        traffic += ffn_bytes * ((2 + work.gated) * (hidden - common) + 2 * routed)
    kernels = np.where(rates.eager, _EAGER_KERNELS, _FUSED_KERNELS)
    seconds = traffic / rates.activation_bytes_per_s + kernels * rates.kernel_seconds
    # An expert's own small kernels each leave the GPU part idle as they start and end.
    per_expert = rates.loops_experts * constants["expert_us"] / constants["kernel_us"]
    seconds += _routed_layers(work) * share.local_experts * per_expert * rates.kernel_seconds
    return Passes(_ELEMENTWISE_FORWARD_SHARE * seconds, seconds)


def _layer_seconds(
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


def _loss_seconds(work: Workload, rates: EffectiveThroughput, share: Placement) -> Numbers:
    """For a micro-batch: the output head's matmuls, and the cross-entropy's traffic in logits."""
    constants, vocab = rates.constants, share.vocab
    head = _linear(rates, share.tokens, work.width, vocab, flops=rates.head_flops)
    matmuls = (head.both + rates.remakes_logits * head.forward) * misalignment(rates, work.vocab)
    logit_bytes = _by_fusion(rates, constants["fused_logit_bytes"], constants["eager_logit_bytes"])
    traffic = share.tokens * vocab * logit_bytes / rates.memory_bytes_per_s
    return matmuls + traffic + _FUSED_KERNELS * rates.loss_chunks * rates.kernel_seconds


def _optimizer_seconds(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> Numbers:
    """For a whole step: summing the micro-batches' gradients, clipping, and the update."""
    state_bytes = np.where(rates.master_weights, 4, rates.number_bytes)
    owned = np.where(layout.sharding == UNSHARDED, share.params, sharded_params(share))
    # Hand-fused stacks add each gradient to the sum inside its matmul.
    summing = np.where(rates.pytorch_kernels, 3, 1) * state_bytes * share.params
    traffic = 10 * state_bytes * owned + share.micro_batches * summing
    # In our own trainer every GPU gathers the whole matrices of its stage, and orthogonalises them.
    matrices = np.where(rates.own_trainer, share.stage_layers * work.layer_params, owned)
    orthogonalising = rates.muon * _MUON_FLOPS * work.width * matrices / rates.head_flops
    if np.any(rates.muon & rates.own_trainer):
        holders = layout.tp * np.where(layout.sharding == UNSHARDED, 1, share.shards)
        gathering = ProcessGroup(rates, holders).gather_seconds(4 * matrices)
        orthogonalising += (rates.muon & rates.own_trainer) * gathering
    kernels = _FUSED_KERNELS * share.stage_layers * rates.kernel_seconds
    return traffic / rates.memory_bytes_per_s + orthogonalising + kernels


# Communication


class ProcessGroup:
    """A process group of n = `ranks` GPUs, `stride` apart.

    A ring all-gather or reduce-scatter of S bytes takes S · (n − 1) / n / bandwidth + latency.
    Latency is a hop for each GPU in the node, and grows as the square root of the nodes.
    """

    def __init__(self, rates: EffectiveThroughput, ranks: Numbers, stride: Numbers = 1) -> None:
        self.in_node = np.minimum(ranks, np.maximum(rates.gpus_per_node / stride, 1))
        nodes = ranks / self.in_node
        # Rings enter a node through the network cards of all the group's GPUs there.
        across = np.minimum(rates.link_bytes_per_s, self.in_node * rates.network_bytes_per_s)
        self.bytes_per_s = np.where(nodes > 1, across, rates.link_bytes_per_s)
        self.seconds_per_byte = (1 - 1 / ranks) / self.bytes_per_s
        self.latency = (self.in_node - 1) * rates.link_seconds
        self.latency += (np.sqrt(nodes) - 1) * 4 * rates.network_seconds

    def gather_seconds(self, size: Numbers, pieces: Numbers = 1) -> Numbers:
        """An all-gather or reduce-scatter of `size` bytes in all, sent in `pieces` calls."""
        return size * self.seconds_per_byte + pieces * self.latency


def all_reduce_seconds(rates: EffectiveThroughput, size: Numbers, ranks: Numbers) -> Numbers:
    """A reduce-scatter and then an all-gather: 2 · (S · (n − 1) / n / bandwidth + latency)."""
    return 2 * ProcessGroup(rates, ranks).gather_seconds(size)


def _exposed(rates: EffectiveThroughput, traffic: Numbers, cover: Numbers) -> Numbers:
    """Communication that compute does not hide: max(cover + contention · t, t) − cover."""
    contention = rates.constants["contention"]
    return soft_maximum(cover + contention * traffic, traffic) - cover


def _tensor_seconds(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> Numbers:
    """For a layer and micro-batch: two all-reduces of b · s · h numbers in each pass.

    One follows attention and one the feed-forward (Shoeybi et al., 2019). Expert parallelism takes
    the place of the second, and full recomputation adds a third pass. PyTorch's selective kind
    keeps what was reduced, and gathers it again.
    """
    size = share.tokens * work.width * rates.number_bytes
    regathers = rates.pytorch_kernels & (layout.recompute == SELECTIVE)
    passes = 2 + (layout.recompute == FULL) + rates.constants["redone_gathers"] * regathers
    # Shared experts and dense layers stay split.
    blocks = 2 - (layout.ep > 1) * (1 - rates.constants["stack_details"] * work.common_share)
    # Our compiled blocks do not remake their own output.
    count = passes * blocks - rates.own_trainer * (layout.recompute == FULL)
    return count * rates.tp_exposed * all_reduce_seconds(rates, size, layout.tp)


def _context_seconds(
    work: Workload,
    layout: LayoutArrays,
    rates: EffectiveThroughput,
    share: Placement,
    attention: Numbers,
) -> Numbers:
    """For a layer and micro-batch: ring attention, whose traffic overlaps the attention itself.

    Keys and values go round the ring in each pass, and their gradients once more.
    """
    if not np.any(layout.cp > 1):
        return 0 * attention
    size = share.tokens * layout.cp * work.kv_width / layout.tp * rates.number_bytes
    passes = 3 + (layout.recompute == FULL)
    traffic = passes * ProcessGroup(rates, layout.cp, layout.tp).gather_seconds(size)
    merging = rates.constants["ring_waste"] * rates.pytorch_kernels * np.log2(layout.cp) * attention
    return (
        _exposed(rates, traffic, attention)
        + merging
        + passes * (layout.cp - 1) * _RING_KERNELS * rates.kernel_seconds
    )


def other_nodes_reached(nodes: Numbers, top_k: Numbers) -> Numbers:
    """The expected number that hold any of a token's experts, its own node aside."""
    return (nodes - 1) * (1 - (1 - 1 / nodes) ** top_k)


def _expert_seconds(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> Numbers:
    """For a layer and micro-batch: the dispatch and combine all-to-alls, in each pass.

    Each takes the longer of sending top_k · (1 − 1/ep) copies of a token over the link, and
    top_k · (1 − 1/n) over the network between n nodes, and waits for the busiest GPU. DeepEP and
    its kin cross once to each node, which makes that (n − 1) · (1 − (1 − 1/n)^top_k) copies.

    Megatron runs them beside another micro-batch's compute, and leaves `ep_exposed` of their time.
    It cannot under full recomputation, or in a pipeline with no virtual stages.
    """
    if not np.any(layout.ep > 1):
        return 0 * share.tokens
    group = ProcessGroup(rates, layout.ep)
    token_bytes = share.tokens / layout.tp * work.width * rates.number_bytes
    inside = work.top_k * (1 - 1 / layout.ep) / rates.link_bytes_per_s
    nodes = layout.ep / group.in_node
    copies = work.top_k * (1 - 1 / nodes)
    if not np.all(rates.sends_every_copy):
        copies = np.where(rates.sends_every_copy, copies, other_nodes_reached(nodes, work.top_k))
    sending = (
        token_bytes * share.expert_load * np.maximum(inside, copies / rates.network_bytes_per_s)
    )
    in_turn = (layout.recompute == FULL) | ((layout.pp > 1) & (layout.virtual_stages == 1))
    exposed = np.where(in_turn * rates.constants["stack_details"], 1, rates.ep_exposed)
    exchanges = 2 * (2 + (layout.recompute == FULL)) * work.routed_share
    return exchanges * exposed * (sending + group.latency)


def _send_recv_seconds(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> Numbers:
    """For a micro-batch: each virtual stage sends b · s · h / tp numbers forward, and back."""
    splits = np.where(rates.own_trainer, 1, layout.tp)  # Our own trainer sends them all.
    size = share.tokens * work.width / splits * rates.number_bytes
    in_node = work.gpus <= rates.gpus_per_node
    sending = size / np.where(in_node, rates.link_bytes_per_s, rates.network_bytes_per_s)
    waiting = rates.constants["handoff_ms"] * rates.host_scale
    exposed = np.where(layout.virtual_stages > 1, rates.handoff_exposed, 1)
    return (layout.pp > 1) * 2 * layout.virtual_stages * exposed * (sending + waiting)


def _data_seconds(
    work: Workload,
    layout: LayoutArrays,
    rates: EffectiveThroughput,
    share: Placement,
    micro_batch: Numbers,
) -> Numbers:
    """For a whole step: the exposed part of the gradient all-reduce, or of its ZeRO equivalent.

    Gradients are reduce-scattered, and then gradients (DDP) or weights (ZeRO) are all-gathered.
    ZeRO-3 gathers twice (Rajbhandari et al., 2020). With no pipeline, ZeRO-2 and ZeRO-3 do so for
    every micro-batch. Hybrid sharding adds an all-reduce of each shard between nodes. The traffic
    overlaps compute, of which one micro-batch takes `micro_batch` seconds.

    A layer's gather over n GPUs is cut into n pieces, and its ring runs at the pace of the most
    congested link. It takes 1 + long_ring · n² / (n² + long_ring_gpus²) times as long.
    """
    constants = rates.constants
    each_micro_batch = (layout.sharding >= ZERO2) & (layout.pp == 1)
    sharded = layout.sharding != UNSHARDED
    group = ProcessGroup(rates, share.shards, layout.tp)
    # Each GPU's experts have fewer replicas, which sit on other nodes.
    expert_group = ProcessGroup(rates, share.expert_replicas, layout.ep * share.expert_tp)

    def seconds_per_byte(group: ProcessGroup, ranks: Numbers) -> Numbers:
        length = ranks**2 / (ranks**2 + constants["long_ring_gpus"] ** 2)
        return group.seconds_per_byte * (1 + constants["long_ring"] * length * each_micro_batch)

    per_byte = (share.params - share.expert_params) * seconds_per_byte(group, share.shards)
    per_byte += share.expert_params * seconds_per_byte(expert_group, share.expert_replicas)
    gathered_bytes = np.where(sharded, rates.number_bytes, rates.gradient_bytes)
    gathers = 1 + share.regathers
    pieces = np.minimum(share.stage_layers, 1 + share.params * rates.gradient_bytes / _BUCKET_BYTES)
    pieces = np.where(layout.sharding >= ZERO2, share.stage_layers + 1, pieces)
    traffic = per_byte * (rates.gradient_bytes + gathers * gathered_bytes)
    # Our own trainer keeps the embedding and the head gathered for the backward pass.
    kept = (rates.own_trainer & share.regathers) * share.embedding_params / share.params
    traffic -= per_byte * kept * gathered_bytes
    traffic += (1 + gathers) * pieces * group.latency
    spans_nodes = share.regathers & (share.shards > group.in_node)
    traffic /= np.where(spans_nodes, constants["gather_share"], 1)

    # The embedding's gradient is the last to be made, with nothing left to run beside it.
    tail = (share.embedding_params / 2 + share.layer_params) / share.params
    overlaps = rates.overlaps_gradients | each_micro_batch
    hidden = (
        overlaps * traffic * (1 - np.minimum(tail, 1)) * (1 - rates.unfetched * share.regathers)
    )
    cover = micro_batch * np.where(sharded, 1, 2 / 3) * np.minimum(layout.pp, share.micro_batches)
    exposed = traffic - hidden + _exposed(rates, hidden, cover)
    exposed *= np.where(each_micro_batch, share.micro_batches, 1)

    copies = ProcessGroup(rates, share.replicas / share.shards, rates.gpus_per_node)
    between_copies = 2 * copies.gather_seconds(share.params / share.shards * rates.gradient_bytes)
    return exposed + _exposed(rates, between_copies, cover)


# The whole step


def _host_seconds(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> Numbers:
    """How long the host takes to launch one layer."""
    constants = rates.constants
    milliseconds = (
        constants["host_ms"]
        + constants["host_collective_ms"] * (1.0 * (layout.tp > 1) + share.regathers)
        + constants["host_routing_ms"] * (work.experts > 1)
        + constants["host_expert_ms"]
        * rates.loops_experts
        * _routed_layers(work)
        * share.local_experts
    )
    milliseconds *= (work.gpus > 1) | (share.params > rates.most_graphed_params)
    return milliseconds * rates.host_scale * (1 + (layout.recompute != KEEP_ALL) / 3)


def _routing_wait_seconds(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput
) -> Numbers:
    """The GPU idles while the host reads token counts, to size all-to-alls or experts' kernels."""
    reads = (layout.ep > 1) | (rates.loops_experts > 0)
    passes = reads * _routed_layers(work) * (1 + (layout.recompute == FULL))
    return passes * rates.constants["routing_sync_ms"] * rates.host_scale


def _slowest_stage(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, head: Numbers
) -> Numbers:
    """In layers, with the output head worth `head` layers and placed on the last stage."""

    def with_earlier_stages_of(layers: Numbers) -> Numbers:
        return np.maximum(layers, np.maximum(work.layers - layers * (layout.pp - 1), 0) + head)

    fair = np.floor((work.layers + head) / layout.pp)
    balanced = np.minimum(with_earlier_stages_of(fair), with_earlier_stages_of(fair + 1))
    most = np.ceil(work.layers / layout.pp)
    last = np.where(rates.pads_stages, np.floor(work.layers / layout.pp), most)
    return np.where(rates.uneven_stages, balanced, np.maximum(most, last + head))


def step_seconds(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput
) -> dict[str, Numbers]:
    """Seconds in each of PARTS for the mean GPU. They add up to the step.

    With v virtual stages, the micro-batches of a step take

        m · (slowest stage + send) + (whole model − slowest stage + (pp − 1) · send) / v

    For equal stages and free sends, the second term is the bubble of Narayanan et al. (2021):
    (pp − 1) / (v · m) of the first. The optimizer, exposed data-parallel traffic and stragglers
    are added to that.
    """
    share = place(work, layout, rates)
    in_layer = _layer_seconds(work, layout, rates, share)
    in_layer["tensor"] = _tensor_seconds(work, layout, rates, share)
    in_layer["context"] = _context_seconds(work, layout, rates, share, in_layer["attention"])
    in_layer["experts"] = _expert_seconds(work, layout, rates, share)
    busy = total(in_layer)
    layer = soft_maximum(busy, _host_seconds(work, layout, rates, share))
    layer += _routing_wait_seconds(work, layout, rates)
    in_layer["launches"] = np.maximum(layer - busy, 0)
    loss = _loss_seconds(work, rates, share)

    turns = share.micro_batches / layout.pp
    parts = {name: seconds * (turns * work.layers) for name, seconds in in_layer.items()}
    parts["loss"] = loss * turns
    parts["optimizer"] = _optimizer_seconds(work, layout, rates, share)

    whole_model = work.layers * layer + loss
    slowest = layer * _slowest_stage(work, layout, rates, loss / layer)
    send = _send_recv_seconds(work, layout, rates, share)
    bubble = (whole_model - slowest + (layout.pp - 1) * send) / layout.virtual_stages
    pipeline = share.micro_batches * (slowest + send) + bubble
    parts["pipeline"] = (layout.pp > 1) * (pipeline - turns * whole_model)
    parts["data"] = np.maximum(_data_seconds(work, layout, rates, share, slowest), 0)
    parts["stragglers"] = rates.constants["straggling"] * np.log2(work.gpus) * pipeline
    return {name: parts[name] * rates.slowdown for name in PARTS}


def tokens_per_second(work: Workload, layout: LayoutArrays, rates: EffectiveThroughput) -> Numbers:
    return work.global_batch * work.context / total(step_seconds(work, layout, rates))
