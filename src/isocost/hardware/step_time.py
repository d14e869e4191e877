"""The time of a training step: kernels, communication, and how they overlap.

Collectives follow the latency-bandwidth model of a ring, and pipelines the 1F1B schedule. Each max
of two overlapping times is `soft_maximum`. Every argument has an entry for each configuration.

In the formulas, b is the micro-batch, s the context over cp, h the width, and m the number of
micro-batches in a step. Named constants are those of `throughput.PRIORS`.
"""

import numpy as np

from isocost.hardware.kernels import FUSED_KERNELS, layer_seconds, loss_seconds, routed_layers
from isocost.hardware.layout import (
    FULL,
    KEEP_ALL,
    SELECTIVE,
    UNSHARDED,
    ZERO2,
    LayoutArrays,
    Placement,
    Workload,
    place,
    sharded_params,
)
from isocost.hardware.throughput import EffectiveThroughput
from isocost.shapes.arrays import Numbers, soft_maximum, total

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

# Five Newton-Schulz steps of three matmuls, for each weight and unit of the shorter side.
_MUON_FLOPS = 25
_BUCKET_BYTES = 100e6
_RING_KERNELS = 8


def _optimizer_seconds(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> Numbers:
    """For a whole step: summing the micro-batches' gradients, clipping, and the update."""
    state_bytes = np.where(rates.master_weights, 4, rates.number_bytes)
    owned = np.where(layout.sharding == UNSHARDED, share.params, sharded_params(share))
    # Hand-fused stacks add each gradient to the sum inside its matmul.
    summing = np.where(rates.pytorch_kernels, 3, 1) * state_bytes * share.params
    traffic = 10 * state_bytes * owned + share.micro_batches * summing
    seconds = traffic / rates.memory_bytes_per_s
    if np.any(rates.muon):
        whole = _MUON_FLOPS * work.width * owned / rates.head_flops
        own = _trainer_muon_seconds(work, layout, rates, share)
        seconds += rates.muon * np.where(rates.own_trainer, own, whole)
    return seconds + FUSED_KERNELS * share.stage_layers * rates.kernel_seconds


def _trainer_muon_seconds(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, share: Placement
) -> Numbers:
    """Every GPU gathers the whole matrices of its stage, and orthogonalises them.

    Of the experts it takes only those that it holds a part of, gathered if FSDP cuts through one.
    """
    is_sharded = layout.sharding != UNSHARDED
    matrices = share.stage_layers * (work.layer_params - work.expert_params)
    holders = layout.tp * np.where(is_sharded, share.shards, 1)
    seconds = ProcessGroup(rates, holders).gather_seconds(4 * matrices)
    cuts = np.where(is_sharded, share.expert_replicas, 1)
    held = np.ceil(share.local_experts / cuts)
    gathered = (work.experts > 1) & (held * cuts != share.local_experts)
    seconds += gathered * ProcessGroup(rates, cuts, layout.ep).gather_seconds(
        4 * share.expert_params
    )
    experts = share.expert_params * held / share.local_experts
    sides = work.width * matrices + np.minimum(work.width, work.ffn) * experts
    return seconds + _MUON_FLOPS * sides / rates.head_flops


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
    count = passes * blocks
    if np.any(rates.own_trainer):
        # Our dense blocks do not remake their own output. The others gather the routed tokens once
        # in each direction, which makes one all-reduce.
        routed = routed_layers(work)
        count = count + rates.own_trainer * (routed - (1 - routed) * (layout.recompute == FULL))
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
    if np.any(once := layout.ep <= rates.most_deduplicated_ep):
        copies = np.where(once, other_nodes_reached(nodes, work.top_k), copies)
    sending = (
        token_bytes * share.expert_load * np.maximum(inside, copies / rates.network_bytes_per_s)
    )
    in_turn = (layout.recompute == FULL) | ((layout.pp > 1) & (layout.virtual_stages == 1))
    exposed = np.where(in_turn * rates.constants["stack_details"], 1, rates.ep_exposed)
    # Our blocks recompute only as far as the experts.
    exchanges = (4 + (2 - rates.own_trainer) * (layout.recompute == FULL)) * work.routed_share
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

    per_param = seconds_per_byte(group, share.shards)
    per_byte = (share.params - share.expert_params) * per_param
    per_byte += share.expert_params * seconds_per_byte(expert_group, share.expert_replicas)
    gathered_bytes = np.where(sharded, rates.number_bytes, rates.gradient_bytes)
    gathers = 1 + share.regathers
    pieces = np.minimum(share.stage_layers, 1 + share.params * rates.gradient_bytes / _BUCKET_BYTES)
    pieces = np.where(layout.sharding >= ZERO2, share.stage_layers + 1, pieces)
    traffic = per_byte * (rates.gradient_bytes + gathers * gathered_bytes)
    # Our own trainer keeps the embedding and the head gathered for the backward pass.
    kept = (rates.own_trainer & share.regathers) * share.embedding_params
    traffic -= per_param * kept * gathered_bytes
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
        * routed_layers(work)
        * share.local_experts
    )
    # A loop over experts reads their sizes on the host, which no CUDA graph can.
    loops = rates.loops_experts * routed_layers(work) > 0
    milliseconds *= (work.gpus > 1) | (share.params > rates.most_graphed_params) | loops
    return milliseconds * rates.host_scale * (1 + (layout.recompute != KEEP_ALL) / 3)


def _routing_wait_seconds(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput
) -> Numbers:
    """The GPU idles while the host reads token counts, to size all-to-alls or experts' kernels."""
    reads = (layout.ep > 1) | (rates.loops_experts > 0)
    passes = reads * routed_layers(work) * (1 + (layout.recompute == FULL))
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
    in_layer = layer_seconds(work, layout, rates, share)
    in_layer["tensor"] = _tensor_seconds(work, layout, rates, share)
    in_layer["context"] = _context_seconds(work, layout, rates, share, in_layer["attention"])
    in_layer["experts"] = _expert_seconds(work, layout, rates, share)
    busy = total(in_layer)
    layer = soft_maximum(busy, _host_seconds(work, layout, rates, share))
    layer += _routing_wait_seconds(work, layout, rates)
    in_layer["launches"] = np.maximum(layer - busy, 0)
    loss = loss_seconds(work, rates, share)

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
