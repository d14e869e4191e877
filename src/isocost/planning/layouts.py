"""The search under a layout that the user gave, in whole or in part.

The parts that are given decide which GPU counts and batches are worth pricing, and those that are
left open are searched, as in `speed`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from isocost.errors import InputError, IsocostError
from isocost.hardware.layout import (
    LAYOUT_FIELDS,
    SPLITS,
    LayoutArrays,
    make_workload,
    stack_layouts,
    stated_gpus,
)
from isocost.hardware.memory import usable_gb
from isocost.hardware.prediction import Speed, predict_speed
from isocost.hardware.search import (
    OPTIONS,
    Fastest,
    LayoutCandidates,
    best_few,
    branch,
    fastest_layouts,
    fitting,
    start,
)
from isocost.hardware.setup import Setup
from isocost.messages import requests as messages
from isocost.planning.cache import cached_rows, shared_table
from isocost.shapes.arrays import FloatArray, Numbers, ShapeArrays, stack_shapes, take
from isocost.shapes.shape import Shape

GivenLayout = Mapping[str, Any]
"""The parts of a layout that the user gave, under the names of `Parallelism`."""

_BATCHING = ("micro_batch", "virtual_stages")
_FINALISTS = 6
_FEW_WORKLOADS, _FINALISTS_OF_FEW = 16, 10_000


def fixes_gpus(layout: GivenLayout) -> bool:
    return all(name in layout for name in SPLITS)


def _least_share(layout: GivenLayout) -> int:
    """Sequences of one replica. An interleaved pipeline takes a micro-batch for each stage."""
    micro_batches = layout.get("pp", 1) if layout.get("virtual_stages", 1) > 1 else 1
    return layout.get("micro_batch", 1) * micro_batches


def batch_multiple(layout: GivenLayout, gpus: FloatArray) -> FloatArray:
    """For each GPU count, the sequences that replicas can share any power of two times."""
    left = np.maximum(gpus // stated_gpus(layout), 1).astype(np.int64)
    replicas = layout.get("dp") or left // (left & -left)
    return np.ones(len(gpus)) * replicas * _least_share(layout)


def batch_of_every_replica(layout: GivenLayout, gpus: Numbers) -> Numbers:
    """The least batch that can be shared even if all that the layout leaves open is replicas."""
    return gpus // stated_gpus(layout) * layout.get("dp", 1) * _least_share(layout)


def _as_given(candidates: LayoutCandidates, given: LayoutArrays, *names: str) -> LayoutCandidates:
    """Branches on these parts, and keeps the values that are both valid and given."""
    for name in names:
        candidates, value = branch(candidates, name), getattr(given, name)[0]
        if not np.isnan(value):
            candidates = candidates.kept(getattr(candidates.layout, name) == value)
    return candidates


def _offers(setup: Setup, layout: GivenLayout) -> bool:
    stack = setup.runtime.traits
    choices = {"sharding": stack.shardings, "recompute": stack.recomputes}
    return all(layout.get(name) in (None, *names) for name, names in choices.items())


def _cached_fastest(
    shapes: ShapeArrays, gpus: Numbers, global_batch: Numbers, context: int, setup: Setup
) -> Fastest:
    """`fastest_layouts`, searching only for workloads that this process has not met."""
    work = make_workload(shapes, context, gpus, global_batch)
    keys = np.column_stack([*vars(shapes).values(), work.gpus, work.global_batch])

    def search(new: list[int]) -> FloatArray:
        run = work.gpus[new], work.global_batch[new], context, setup
        layouts = fastest_layouts(take(shapes, new), *run).layouts
        return np.column_stack([getattr(layouts, name) for name in LAYOUT_FIELDS])

    table = shared_table("layouts", context, setup)
    parts = cached_rows(table, [key.tobytes() for key in keys], search)
    layouts = LayoutArrays(**dict(zip(LAYOUT_FIELDS, parts.T, strict=True)))
    return Fastest(start(work, setup, layouts).kept(layouts.dp > 0))


def fastest_as_given(
    shapes: ShapeArrays,
    gpus: Numbers,
    global_batch: Numbers,
    context: int,
    setup: Setup,
    layout: GivenLayout,
) -> Fastest:
    """`fastest_layouts`, among those that agree with `layout`.

    Splits, shardings and recomputations are ranked at the least micro-batch, and the best few are
    tried with every other. For a few workloads, all are.
    """
    if not layout:
        return _cached_fastest(shapes, gpus, global_batch, context, setup)
    work, given = make_workload(shapes, context, gpus, global_batch), stack_layouts([layout])
    count = len(work.gpus)
    # As in `speed`, a sharding that is given holds even where it is the same as another.
    opened = {
        name: np.full(count, part[0] if name in ("sharding", "recompute") else np.nan)
        for name, part in vars(given).items()
    }
    tried = start(work, setup, LayoutArrays(**opened)).kept(np.full(count, _offers(setup, layout)))
    tried = _as_given(tried, given, *(name for name in OPTIONS if name not in _BATCHING))
    tried = _as_given(tried, stack_layouts([{"micro_batch": 1, **layout}]), "micro_batch")
    tried = _as_given(tried, stack_layouts([{"virtual_stages": 1, **layout}]), "virtual_stages")
    tried = best_few(fitting(tried), _FINALISTS if count > _FEW_WORKLOADS else _FINALISTS_OF_FEW)
    tried = tried.with_layout(**dict.fromkeys(_BATCHING, np.full(len(tried.entry), np.nan)))
    return Fastest(best_few(fitting(_as_given(tried, given, *_BATCHING)), 1))


def fastest_speed(
    shape: Shape, context: int, gpus: int, batch: int, setup: Setup, layout: GivenLayout
) -> Speed | None:
    """At the layout that the search priced; None where none fits."""
    table = shared_table("speeds", context, setup, layout)
    key = shape, shape.caveat, gpus, batch
    if key not in table:
        fastest = fastest_as_given(stack_shapes([shape]), gpus, batch, context, setup, layout)
        run = shape, context, gpus, batch, setup
        table[key] = predict_speed(*run, fastest.layout(0)) if len(fastest.winners.entry) else None
    speed: Speed | None = table[key]
    return speed


def layout_refusal(
    shape: Shape,
    context: int,
    gpus: int,
    global_batch: int | None,
    setups: Sequence[Setup],
    layout: GivenLayout,
) -> IsocostError | None:
    """Why no stack runs this layout, as `speed` would say it; None if one does.

    A stack that has the layout and lacks the memory tells more than one that lacks the layout.
    """
    if gpus % (needed := stated_gpus(layout)):
        return messages.layout_misses_gpus(needed, gpus)
    batch = global_batch or batch_of_every_replica(layout, gpus)
    refusals: list[IsocostError] = []
    for setup in sorted(setups, key=lambda it: not _offers(it, layout)):
        try:
            speed = predict_speed(shape, context, gpus, batch, setup, layout)
        except IsocostError as error:
            refusals.append(error)
            continue
        if speed.memory_gb <= usable_gb(setup.gpu):
            return None
        refusals.append(
            messages.layout_too_large(
                shape.name, gpus, setup.gpu.name, speed.memory_gb, usable_gb(setup.gpu)
            )
        )
    return min(refusals, key=lambda error: isinstance(error, InputError))
