"""Speed and memory of single configurations, with intervals and breakdowns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from isocost.arguments import pick
from isocost.config.defaults import resolve
from isocost.config.run_config import AUTO, Parallelism, RunConfig
from isocost.errors import NoAnswerError
from isocost.estimate import Z_90, Estimate
from isocost.hardware.catalogue import Gpu, mfu
from isocost.hardware.layout import (
    LayoutArrays,
    Workload,
    make_workload,
    stack_layouts,
    stated_gpus,
    stated_parts,
    without_recomputation,
)
from isocost.hardware.memory import (
    HEADROOM,
    NEAR_LEANEST,
    allocated,
    fits,
    leanest_gb,
    memory_bytes,
    memory_gb,
    reserved,
    usable_gb,
)
from isocost.hardware.profile import Profile
from isocost.hardware.search import (
    OPTIONS,
    LayoutCandidates,
    branch,
    evaluate,
    fastest_layouts,
    start,
)
from isocost.hardware.setup import Setup, SoftwareOptions, make_setup
from isocost.hardware.step_time import step_seconds, tokens_per_second
from isocost.hardware.throughput import EffectiveThroughput
from isocost.messages import hardware as messages
from isocost.shapes.arrays import Numbers, stack_shapes, take, total
from isocost.shapes.shape import Shape
from isocost.units import BYTES_PER_GB

MOST_GPUS = 2**20
MOST_SEQUENCES = 2**26
MOST_CONTEXT = 2**26

_USUAL_TOKENS_PER_GPU, _USUAL_TOKENS, _MOST_USUAL_TOKENS = 2**15, 2**22, 2**24

# The parts of a layout that are numbers, and must divide something.
_SIZES = ("tp", "cp", "pp", "dp", "ep", "micro_batch", "virtual_stages")

LayoutRequest = Parallelism | Mapping[str, Any] | None
"""A whole layout, or the parts of one as in `LayoutOptions`."""


@dataclass(frozen=True, kw_only=True)
class Speed:
    tokens_per_s: Estimate
    memory_gb: float
    """All that the fullest GPU holds at its peak."""
    reserved_gb: float
    """The part that PyTorch's allocator holds."""
    allocated_gb: float
    """The part of that in tensors."""
    fits: bool | None
    """None when it is too near the limit to tell."""
    mfu: float | None
    """Against the dense 16-bit peak."""
    precision_mfu: float | None
    """Against the dense peak of the precision that is trained in."""
    layout: Parallelism
    global_batch: int
    step_seconds: float
    seconds: dict[str, float]
    """The step, by part."""
    memory: dict[str, float]
    """The peak in GB, by part."""


def usual_global_batch(gpus: int, context: int) -> int:
    """Sequences in a step: 32k tokens a GPU up to 4M in all, and at most 16M on large clusters."""
    tokens_per_gpu = min(_USUAL_TOKENS_PER_GPU, _USUAL_TOKENS / gpus)
    sequences = gpus * 2 ** max(0, math.floor(math.log2(tokens_per_gpu / context)))
    while sequences * context > _MOST_USUAL_TOKENS and sequences % 2 == 0:
        sequences //= 2
    return sequences


def default_batch(gpus: int, context: int, layout: Mapping[str, Any]) -> int:
    """The usual batch, rounded up to suit a given micro-batch."""
    usual = usual_global_batch(gpus, context)
    if layout.get("micro_batch") is None:
        return usual
    replicas = layout.get("dp") or max(1, gpus // stated_gpus(layout))
    multiple = replicas * layout["micro_batch"] * (layout.get("pp") or 1)
    return math.ceil(usual / multiple) * multiple


def check_sizes(gpus: int, global_batch: int | None, context: int) -> None:
    limits = {"gpus": MOST_GPUS, "global_batch": MOST_SEQUENCES, "context": MOST_CONTEXT}
    for (name, most), size in zip(limits.items(), (gpus, global_batch, context), strict=True):
        if size is not None and not 1 <= size <= most:
            raise messages.step_size_out_of_range(name, size, most)


def _memory_parts_gb(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput
) -> dict[str, Numbers]:
    """Layers that are spared recomputation keep their activations."""
    parts = memory_bytes(work, layout, rates)
    if np.any(work.spare_layers):
        kept = memory_bytes(work, without_recomputation(layout), rates)
        parts = {name: it + work.spare_layers * (kept[name] - it) for name, it in parts.items()}
    return {name: it / BYTES_PER_GB for name, it in parts.items()}


def speeds_of(candidates: LayoutCandidates, extra_log_sd: Numbers = 0) -> list[Speed]:
    """The full prediction for each candidate. Its 90% interval is log-normal."""
    setup, layout = candidates.setup, candidates.layout
    work, rates = take(candidates.work, candidates.entry), candidates.setup.rates
    seconds = step_seconds(work, layout, rates)
    memory = _memory_parts_gb(work, layout, rates)
    step, peak_gb = total(seconds), total(memory)
    reserved_gb, allocated_gb = reserved(memory), allocated(memory)
    least_gb = leanest_gb(work, layout, rates)
    speed = work.global_batch * work.context / step
    margin = np.exp(Z_90 * np.hypot(setup.log_sd(work, layout), extra_log_sd))
    utilisation = mfu(speed, work.flops_per_token, work.gpus, setup.gpu.mfu_peak_flops)
    own_peak = setup.gpu.peak_flops(setup.runtime.number_format) / setup.gpu.peak_flops()
    return [
        Speed(
            tokens_per_s=Estimate(
                *map(float, (speed[i], speed[i] / margin[i], speed[i] * margin[i]))
            ),
            memory_gb=float(peak_gb[i]),
            reserved_gb=float(reserved_gb[i]),
            allocated_gb=float(allocated_gb[i]),
            fits=fits(peak_gb[i], least_gb[i], setup.gpu),
            mfu=None if utilisation is None else float(utilisation[i]),
            precision_mfu=None if utilisation is None else float(utilisation[i] / own_peak),
            layout=layout.layout(i),
            global_batch=int(work.global_batch[i]),
            step_seconds=float(step[i]),
            seconds={name: float(values[i]) for name, values in seconds.items()},
            memory={name: float(values[i]) for name, values in memory.items()},
        )
        for i in range(len(step))
    ]


def _valid_layouts(asked: LayoutCandidates, given: Mapping[str, Any]) -> LayoutCandidates:
    """Every valid completion, or an error that names the first part that cannot be as given."""
    stack = asked.setup.runtime.traits
    for name, choices in (("sharding", stack.shardings), ("recompute", stack.recomputes)):
        if given.get(name) not in (None, *choices):
            raise messages.stack_lacks_layout_choice(stack.name, name, given[name], choices)
    chosen = {name: getattr(asked.layout, name) for name in _SIZES}
    valid = asked.with_layout(**{name: np.full(1, np.nan) for name in _SIZES})
    for name in OPTIONS:
        valid = branch(valid, name)
        options = getattr(valid.layout, name)
        if not len(options):
            raise messages.no_layout_shares_batch(
                stack.name, int(asked.work.global_batch[0]), int(asked.work.gpus[0])
            )
        if name in _SIZES and given.get(name) is not None:
            valid = valid.kept(options == chosen[name])
            if not len(valid.entry):
                raise messages.layout_part_invalid(
                    name, given[name], stack.name, np.unique(options).astype(int).tolist()
                )
    return valid


def _too_large(shape: Shape, tried: LayoutCandidates, least_gb: float) -> NoAnswerError:
    setup, work = tried.setup, tried.work
    gpus, batch = int(work.gpus[0]), work.global_batch[0]
    counts = 2 ** np.arange(math.ceil(math.log2(gpus)), 18)
    batches = np.where(counts == gpus, batch, counts)
    shapes = stack_shapes([shape] * len(counts))
    fitting = counts[fastest_layouts(shapes, counts, batches, work.context[0], setup).memory_gb > 0]
    return messages.no_layout_fits(
        shape=shape.name,
        gpus=gpus,
        gpu=setup.gpu.name,
        least_gb=float(least_gb),
        memory_gb=setup.gpu.memory_gb,
        headroom=HEADROOM,
        enough_gpus=int(fitting[0]) if len(fitting) else None,
    )


def rank_layouts(
    shape: Shape,
    context: int,
    gpus: int,
    global_batch: int | None,
    setup: Setup,
    layout: LayoutRequest = None,
    count: int = 1,
) -> list[Speed]:
    """The `count` fastest layouts that agree with `layout` and leave headroom in memory.

    A request that leaves only one layout is answered whether or not it fits. So is one for a
    device known only from measurements, whose memory may be larger than they show.
    """
    given = stated_parts(layout)
    check_sizes(gpus, global_batch, context)
    parts = stack_layouts([given])
    global_batch = global_batch or default_batch(gpus, context, given)
    work = make_workload(stack_shapes([shape]), context, gpus, global_batch)
    valid = _valid_layouts(start(work, setup, parts), given)
    peak_gb = evaluate(memory_gb, valid)
    fitting = valid.kept(peak_gb <= usable_gb(setup.gpu)) if len(peak_gb) > 1 else valid
    if not len(fitting.entry):
        if setup.gpu.peak_known:
            raise _too_large(shape, valid, peak_gb.min())
        fitting = valid.kept(peak_gb <= NEAR_LEANEST * peak_gb.min())
    order = np.argsort(-evaluate(tokens_per_second, fitting), kind="stable")
    return speeds_of(fitting.kept(order[:count]))


def predict_speed(
    shape: Shape,
    context: int,
    gpus: int,
    global_batch: int | None,
    setup: Setup,
    layout: LayoutRequest = None,
) -> Speed:
    """Under `layout`, with the fastest choice that fits for any part that it leaves open."""
    return rank_layouts(shape, context, gpus, global_batch, setup, layout)[0]


def predict_run(config: RunConfig, gpu: Gpu, gpus: int, profile: Profile | None = None) -> Speed:
    """The speed of a config as it would be launched on `gpus` of these.

    On a GPU, a micro-batch left `AUTO` is the fastest that fits.
    """
    resolved = resolve(config, gpu.device(gpus))
    options = pick(SoftwareOptions, vars(resolved.runtime)) | {"optimizer": config.optimizer.name}
    layout = resolved.parallelism
    if gpu.family != "cpu":
        if config.parallelism.micro_batch == AUTO:
            layout = replace(layout, micro_batch=AUTO)
    elif config.runtime.precision == AUTO:
        # Whether a CPU has bf16 is known only from what the profile measured on it.
        del options["precision"]
    setup, phase = make_setup(gpu=gpu, profile=profile, **options), config.phase
    return predict_speed(config.shape, phase.context, gpus, phase.global_batch, setup, layout)
