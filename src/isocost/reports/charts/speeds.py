"""Where a step's time and memory go, and how predicted speeds compare with measured ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from isocost.reports.chart import (
    CHANGE,
    COUNT,
    GREY,
    Axis,
    Chart,
    Dots,
    Layer,
    Plot,
    Rules,
    Style,
    Unit,
    column,
    ends,
    hline,
    intervals_plot,
    parts_plot,
    series,
    vline,
)
from isocost.units import format_count, format_seconds

if TYPE_CHECKING:
    from isocost.hardware.prediction import Speed
    from isocost.hardware.results import Calibration, ModelSpeeds, RowSpeed, TableSpeeds
    from isocost.training.bench import Benchmark

_MOST_MODELS = 6
_SECONDS = Unit(
    format_seconds,
    "{v} >= 1 || !{v} ? format({v}, ',.4~r') + ' s' : format(1000 * {v}, '.3~r') + ' ms'",
)
_GB = Unit(lambda gigabytes: f"{format_count(gigabytes)} GB", f"{COUNT.tick} + ' GB'")
_MEASURED = Axis("Measured tokens a second", log=True)
_ERROR = Axis("Predicted against measured", CHANGE)
_INTERVAL = Style(width=1, opacity=0.35)


def breakdown_charts(speeds: Mapping[str, Speed]) -> Iterator[Chart]:
    shown = list(speeds.items())[:_MOST_MODELS]
    which = f" These are the first {_MOST_MODELS} models." if len(speeds) > _MOST_MODELS else ""
    yield Chart.of(
        "step-time",
        "Where a step's time goes",
        "Tensor, context, experts, pipeline and data are the time that each kind of parallelism "
        f"adds to the arithmetic.{which}",
        parts_plot(Axis("Time in one step", _SECONDS), {name: it.seconds for name, it in shown}),
    )
    yield Chart.of(
        "memory",
        "Where the memory goes",
        f"Tensors on the fullest GPU, at their peak.{which}",
        parts_plot(Axis("Memory on one GPU", _GB), {name: it.memory for name, it in shown}),
    )


def _layouts(
    groups: Mapping[str, Sequence[Speed]], tips: Mapping[str, Sequence[str]]
) -> list[Layer]:
    layers: list[Layer] = []
    for index, (name, speeds) in enumerate(groups.items()):
        memory, style = column(speeds, "memory_gb"), series(index)
        speed, low, high = ends([it.tokens_per_s for it in speeds])
        interval = Style(style.colour, width=1, opacity=0.35)
        layers += [
            Rules(memory, low, memory, high, style=interval),
            Dots(memory, speed, style=style, name=name, tips=tips[name]),
        ]
    return layers


def model_speed_charts(result: ModelSpeeds) -> Iterator[Chart]:
    yield from breakdown_charts({row.name: row for row in result.rows})
    groups = {row.name: (row, *row.alternatives) for row in result.rows}
    tips = {name: [it.layout.describe() for it in speeds] for name, speeds in groups.items()}
    layers = [vline(result.gpu.memory_gb, "the GPU's memory"), *_layouts(groups, tips)]
    yield Chart.of(
        "layouts",
        "Speed against memory",
        "Each dot is one layout, with its 90% range. Point at a dot to see which.",
        Plot(Axis("Memory on one GPU", _GB, low=0), Axis("Tokens a second"), layers),
    )


def table_speed_charts(result: TableSpeeds) -> Iterator[Chart]:
    groups: dict[str, list[RowSpeed]] = {}
    for row in result.rows:
        groups.setdefault(row.gpu, []).append(row)
    tips = {gpu: [row.name for row in rows] for gpu, rows in groups.items()}
    yield Chart.of(
        "speeds",
        "Speed against memory",
        "Each dot is one row of the table, with its 90% range.",
        Plot(
            Axis("Memory on one GPU", _GB),
            Axis("Tokens a second", log=True),
            _layouts(groups, tips),
        ),
    )
    if rows := [row for row in result.rows if row.measured_tokens_per_s]:
        measured = column(rows, "measured_tokens_per_s")
        error, low, high = np.array(ends([row.tokens_per_s for row in rows])) / measured - 1
        layers = [
            hline(0),
            Rules(measured, low, measured, high, style=_INTERVAL),
            Dots(measured, error, tips=[row.name for row in rows]),
        ]
        caption = "Above the line, the prediction is too fast. Nine ranges in ten should cross it."
        yield Chart.of(
            "errors", "How far off the speeds are", caption, Plot(_MEASURED, _ERROR, layers)
        )
    if len(result.rows) <= _MOST_MODELS:
        yield from breakdown_charts(
            {f"{i}. {row.name}": row for i, row in enumerate(result.rows, 1)}
        )


def calibration_charts(result: Calibration) -> Iterator[Chart]:
    measured, names = column(result.rows, "measured"), [row.name for row in result.rows]
    before, after = (column(result.rows, it) / measured - 1 for it in ("uncalibrated", "left_out"))
    layers = [
        hline(0),
        Dots(measured, before, style=Style(GREY, hollow=True), name="before", tips=names),
        Dots(measured, after, name="after, left out", tips=names),
    ]
    caption = "After calibration, each config is predicted from the others alone."
    yield Chart.of("errors", "How far off the speeds are", caption, Plot(_MEASURED, _ERROR, layers))


def bench_charts(result: Benchmark) -> Iterator[Chart]:
    speeds = {row.shape: row.tokens_per_s for row in result.rows}
    plot = intervals_plot(Axis("Tokens a second", low=0), speeds)
    yield Chart.of("speeds", "Measured speeds", "Each with its 90% range.", plot)
