"""Charts of the compute that one group of runs saves over another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from isocost.reports.chart import (
    CHOSEN,
    DASHED,
    FLOPS,
    NUMBER,
    Axis,
    Band,
    Chart,
    Dots,
    Line,
    Plot,
    Style,
    column,
    ends,
    hline,
    intervals_plot,
    series,
)

if TYPE_CHECKING:
    from isocost.laws.groups import Saving
    from isocost.planning.groups import GroupPlans

MULTIPLIER = Axis("Compute multiplier", NUMBER, log=True)

_WIDE = 10
"""A narrower range of multipliers would have too few ticks on a log axis."""
_AHEAD = 1e4
"""Times the compute of the largest run, up to which a saving is drawn."""


def group_plan_charts(result: GroupPlans) -> Iterator[Chart | None]:
    yield savings_chart([each.saving for each in result.plans if each.saving])


def savings_chart(savings: Sequence[Saving]) -> Chart | None:
    if not savings:
        return None
    views = {each.group: _by_compute(each, series(index)) for index, each in enumerate(savings)}
    if len(views) > 1:
        multipliers = {each.group: each.multiplier for each in savings}
        views = {"all groups": intervals_plot(MULTIPLIER, multipliers, against=1), **views}
    return Chart(
        "savings",
        f"Against {savings[0].baseline}",
        "Above 1, a group reaches the same loss with less compute. Ranges are 90%, and a line is "
        "dashed past the group's runs.",
        views,
    )


def _by_compute(saving: Saving, style: Style) -> Plot:
    largest = saving.law.fitted_range.flops[1]
    traced = [it for it in saving.traced if it.flops < 2 * max(_AHEAD * largest, saving.flops)]
    flops = column(traced, "flops")
    value, low, high = ends([each.multiplier for each in traced])
    run, there = int(np.searchsorted(flops, largest)), saving.multiplier.value
    layers = [
        Band(flops, low, flops, high, style=style, name="90% range"),
        hline(1),
        Line(flops[: run + 1], value[: run + 1], style=replace(style, dash=()), name=saving.group),
        Line(flops[run:], value[run:], style=replace(style, dash=DASHED)),
        Dots(saving.flops, there, style=style, labels=[f"{there:.3g}"]),
    ]
    if saving.crossover and saving.crossover.value < flops[-1]:
        layers.append(Dots(saving.crossover.value, 1, style=CHOSEN, labels=["crossover"]))
    return Plot(FLOPS, replace(MULTIPLIER, log=bool(high.max() > _WIDE * low.min())), layers)
