"""The time of a training step, by part."""

import numpy as np

from isocost.hardware import kernels, network
from isocost.hardware.columns import Numbers, soft_maximum, total
from isocost.hardware.layout import KEEP_ALL, LayoutArrays
from isocost.hardware.placement import Placement, place
from isocost.hardware.rates import Rates
from isocost.hardware.workload import Workload

PARTS = {
    "matmuls": "the blocks' matmuls",
    "attention": "attention over the context",
    "elementwise": "norms, residuals and activations",
    "recomputation": "forward work done again",
    "loss": "output head and cross-entropy",
    "optimizer": "gradient sums and the update",
    "launches": "waiting for the host to launch kernels",
    "tensor": "tensor-parallel traffic",
    "context": "context-parallel traffic",
    "experts": "tokens sent to their experts",
    "pipeline": "bubble, uneven stages and hand-offs",
    "data": "gradient and weight traffic not hidden",
    "stragglers": "waiting for the slowest GPU",
}


def _host_seconds(work: Workload, layout: LayoutArrays, rates: Rates, share: Placement) -> Numbers:
    """How long the host takes to launch one layer."""
    constants = rates.constants
    milliseconds = (
        constants["host_ms"]
        + constants["host_collective_ms"] * (1.0 * (layout.tp > 1) + share.regathers)
        + constants["host_routing_ms"] * (work.experts > 1)
    )
    milliseconds *= (work.gpus > 1) | (share.params > rates.most_graphed_params)
    return milliseconds * rates.host_scale * (1 + (layout.recompute != KEEP_ALL) / 3)


def _slowest_stage(work: Workload, layout: LayoutArrays, rates: Rates, head: Numbers) -> Numbers:
    """In layers, with the output head worth `head` layers and placed on the last stage."""

    def with_earlier_stages_of(layers: Numbers) -> Numbers:
        return np.maximum(layers, np.maximum(work.layers - layers * (layout.pp - 1), 0) + head)

    fair = np.floor((work.layers + head) / layout.pp)
    balanced = np.minimum(with_earlier_stages_of(fair), with_earlier_stages_of(fair + 1))
    return np.where(rates.uneven_stages, balanced, np.ceil(work.layers / layout.pp) + head)


def step_seconds(work: Workload, layout: LayoutArrays, rates: Rates) -> dict[str, Numbers]:
    """Seconds in each of PARTS for the mean GPU. They add up to the step."""
    share = place(work, layout, rates)
    in_layer = kernels.layer_seconds(work, layout, rates, share)
    in_layer["tensor"] = network.tensor_seconds(work, layout, rates, share)
    in_layer["context"] = network.context_seconds(work, layout, rates, share, in_layer["attention"])
    in_layer["experts"] = network.expert_seconds(work, layout, rates, share)
    busy = total(in_layer)
    layer = soft_maximum(busy, _host_seconds(work, layout, rates, share))
    in_layer["launches"] = np.maximum(layer - busy, 0)
    loss = kernels.loss_seconds(work, rates, share)

    turns = share.micro_batches / layout.pp
    parts = {name: seconds * (turns * work.layers) for name, seconds in in_layer.items()}
    parts["loss"] = loss * turns
    parts["optimizer"] = kernels.optimizer_seconds(work, layout, rates, share)

    whole_model = work.layers * layer + loss
    slowest = layer * _slowest_stage(work, layout, rates, loss / layer)
    handoff = network.handoff_seconds(work, layout, rates, share)
    filling = (whole_model - slowest + (layout.pp - 1) * handoff) / layout.virtual_stages
    pipeline = share.micro_batches * (slowest + handoff) + filling
    parts["pipeline"] = (layout.pp > 1) * (pipeline - turns * whole_model)
    parts["data"] = np.maximum(network.data_seconds(work, layout, rates, share, slowest), 0)
    parts["stragglers"] = rates.constants["straggling"] * np.log2(work.gpus) * pipeline
    return {name: parts[name] * rates.slowdown for name in PARTS}


def tokens_per_second(work: Workload, layout: LayoutArrays, rates: Rates) -> Numbers:
    return work.global_batch * work.context / total(step_seconds(work, layout, rates))
