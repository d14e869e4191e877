"""How far a mixture is from those that were measured, and the uncertainty that this adds."""

from collections.abc import Iterable

import numpy as np

from isocost.hardware.layout import Placement, Workload
from isocost.hardware.throughput import MixtureRanges
from isocost.shapes.arrays import Numbers

# Standard deviations of log speed. They are a judgement, since no run lies beyond the evidence.
_PER_DOUBLING_LOG_SD, _UNMEASURED_STACK_LOG_SD, _MOST_LOG_SD = 0.06, 0.15, 0.4


def _sizes(work: Workload, share: Placement) -> dict[str, Numbers]:
    """Those that set the efficiency of a layer of experts."""
    return {
        "local_experts": share.local_experts,
        "ep": work.experts / share.local_experts,
        "expert_tokens": share.routed_tokens / share.expert_load / share.local_experts,
        "expert_ffn": work.ffn / share.expert_tp,
        "top_k": work.top_k,
    }


def measured_ranges(
    work: Workload, share: Placement, stacks: np.ndarray
) -> dict[str, MixtureRanges]:
    """Of the runs that are mixtures, for each stack that has some."""
    sizes, mixtures = _sizes(work, share), work.experts > 1
    rows = {stack: mixtures & (stacks == stack) for stack in np.unique(stacks[mixtures]).tolist()}
    return {
        stack: {name: (float(it[own].min()), float(it[own].max())) for name, it in sizes.items()}
        for stack, own in rows.items()
    }


def extrapolation_log_sd(
    work: Workload, share: Placement, measured: Iterable[MixtureRanges], *, stack_is_measured: bool
) -> Numbers:
    """It grows with the doublings by which each size lies outside the nearest measured ranges."""
    sizes = _sizes(work, share)
    squared_doublings = np.inf
    for ranges in measured:
        outside = [np.log2(sizes[it] / np.clip(sizes[it], *ranges[it])) for it in sizes]
        squared_doublings = np.minimum(squared_doublings, np.square(outside).sum(axis=0))
    variance = _PER_DOUBLING_LOG_SD**2 * squared_doublings
    variance += (not stack_is_measured) * _UNMEASURED_STACK_LOG_SD**2
    return (work.experts > 1) * np.minimum(np.sqrt(variance), _MOST_LOG_SD)
