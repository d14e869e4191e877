"""Seconds of communication. GPUs are numbered by tensor rank, then context, data and stage."""

import numpy as np

from isocost.hardware.columns import Numbers, soft_maximum
from isocost.hardware.layout import FULL, UNSHARDED, ZERO2, LayoutArrays
from isocost.hardware.placement import Placement
from isocost.hardware.rates import Rates
from isocost.hardware.workload import Workload

_BUCKET_BYTES = 100e6
_RING_KERNELS = 8


class Group:
    """`ranks` GPUs, `stride` apart, that take part in one collective."""

    def __init__(self, rates: Rates, ranks: Numbers, stride: Numbers = 1) -> None:
        self.in_node = np.minimum(ranks, np.maximum(rates.gpus_per_node / stride, 1))
        nodes = ranks / self.in_node
        # Rings enter a node through the network cards of all the group's GPUs there.
        across = np.minimum(rates.link_bytes_per_s, self.in_node * rates.network_bytes_per_s)
        self.bytes_per_s = np.where(nodes > 1, across, rates.link_bytes_per_s)
        self.seconds_per_byte = (1 - 1 / ranks) / self.bytes_per_s
        self.latency = (self.in_node - 1) * rates.link_seconds
        self.latency += (np.sqrt(nodes) - 1) * 4 * rates.network_seconds

    def gather_seconds(self, size: Numbers, pieces: Numbers = 1) -> Numbers:
        """An all-gather or reduce-scatter of `size` bytes in all. An all-reduce is one of each."""
        return size * self.seconds_per_byte + pieces * self.latency


def all_reduce_seconds(rates: Rates, size: Numbers, ranks: Numbers) -> Numbers:
    return 2 * Group(rates, ranks).gather_seconds(size)


def _exposed(rates: Rates, traffic: Numbers, cover: Numbers) -> Numbers:
    """What traffic adds to the compute that it runs beside."""
    contention = rates.constants["contention"]
    return soft_maximum(cover + contention * traffic, traffic) - cover


def tensor_seconds(work: Workload, layout: LayoutArrays, rates: Rates, share: Placement) -> Numbers:
    """For a layer and micro-batch: two all-reduces of the activations in each pass."""
    size = share.tokens * work.width * rates.number_bytes
    passes = 2 + (layout.recompute == FULL)
    blocks = 2 - (layout.ep > 1)
    return passes * blocks * rates.tp_exposed * all_reduce_seconds(rates, size, layout.tp)


def context_seconds(
    work: Workload, layout: LayoutArrays, rates: Rates, share: Placement, attention: Numbers
) -> Numbers:
    """For a layer and micro-batch: keys and values pass round a ring while attention runs."""
    if not np.any(layout.cp > 1):
        return 0 * attention
    size = share.tokens * layout.cp * work.kv_width / layout.tp * rates.number_bytes
    passes = 3 + (layout.recompute == FULL)
    traffic = passes * Group(rates, layout.cp, layout.tp).gather_seconds(size)
    merging = rates.constants["ring_waste"] * rates.pytorch_kernels * np.log2(layout.cp) * attention
    return (
        _exposed(rates, traffic, attention)
        + merging
        + passes * (layout.cp - 1) * _RING_KERNELS * rates.kernel_seconds
    )


def expert_seconds(work: Workload, layout: LayoutArrays, rates: Rates, share: Placement) -> Numbers:
    """For a layer and micro-batch: tokens go to their experts and back in each pass."""
    if not np.any(layout.ep > 1):
        return 0 * share.tokens
    group = Group(rates, layout.ep)
    token_bytes = share.tokens / layout.tp * work.width * rates.number_bytes
    inside = work.top_k * (1 - 1 / layout.ep) / rates.link_bytes_per_s
    # A token crosses once to each other node that holds one of its experts.
    nodes = layout.ep / group.in_node
    outside = (nodes - 1) * (1 - (1 - 1 / nodes) ** work.top_k) / rates.network_bytes_per_s
    exchanges = 2 * (2 + (layout.recompute == FULL)) * work.routed_share
    return exchanges * (token_bytes * np.maximum(inside, outside) + group.latency)


def handoff_seconds(
    work: Workload, layout: LayoutArrays, rates: Rates, share: Placement
) -> Numbers:
    """For a micro-batch: each chunk sends activations on and gradients back."""
    size = share.tokens * work.width / layout.tp * rates.number_bytes
    in_node = work.gpus <= rates.gpus_per_node
    sending = size / np.where(in_node, rates.link_bytes_per_s, rates.network_bytes_per_s)
    waiting = rates.constants["handoff_ms"] * rates.host_scale
    return (layout.pp > 1) * 2 * layout.virtual_stages * (sending + waiting)


def data_seconds(
    work: Workload, layout: LayoutArrays, rates: Rates, share: Placement, micro_batch: Numbers
) -> Numbers:
    """For a whole step: gradients summed and weights gathered, beside micro-batches that long."""
    sharded = layout.sharding != UNSHARDED
    group = Group(rates, share.shards, layout.tp)
    # Each GPU's experts have fewer replicas, which sit on other nodes.
    expert_group = Group(rates, share.expert_replicas, layout.ep * share.expert_tp)
    per_byte = (share.params - share.expert_params) * group.seconds_per_byte
    per_byte += share.expert_params * expert_group.seconds_per_byte
    gathered_bytes = np.where(sharded, rates.number_bytes, rates.gradient_bytes)
    gathers = 1 + share.regathers
    pieces = np.minimum(share.stage_layers, 1 + share.params * rates.gradient_bytes / _BUCKET_BYTES)
    pieces = np.where(layout.sharding >= ZERO2, share.stage_layers + 1, pieces)
    traffic = per_byte * (rates.gradient_bytes + gathers * gathered_bytes)
    traffic += (1 + gathers) * pieces * group.latency
    spans_nodes = share.regathers & (share.shards > group.in_node)
    traffic /= np.where(spans_nodes, rates.gather_share, 1)

    each_micro_batch = (layout.sharding >= ZERO2) & (layout.pp == 1)
    # The embedding's gradient is the last to be made, with nothing left to run beside it.
    tail = (share.embedding_params / 2 + share.layer_params) / share.params
    overlaps = rates.overlaps_gradients | each_micro_batch
    hidden = overlaps * traffic * (1 - np.minimum(tail, 1))
    cover = micro_batch * np.where(sharded, 1, 2 / 3) * np.minimum(layout.pp, share.micro_batches)
    exposed = traffic - hidden + _exposed(rates, hidden, cover)
    exposed *= np.where(each_micro_batch, share.micro_batches, 1)

    copies = Group(rates, share.replicas / share.shards, rates.gpus_per_node)
    between_copies = 2 * copies.gather_seconds(share.params / share.shards * rates.gradient_bytes)
    return exposed + _exposed(rates, between_copies, cover)
