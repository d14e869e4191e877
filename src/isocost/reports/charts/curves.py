"""Training curves: runs as they were read, and shapes compared at one target loss.

Curves are thinned, so that a page stays small however much was logged.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from isocost.reports.chart import (
    CHANGE,
    COUNT,
    DOLLARS,
    FAINT,
    FLOPS,
    GREY,
    LOSS,
    TOKENS,
    Axis,
    Band,
    Chart,
    Dots,
    Hatch,
    Layer,
    Line,
    Plot,
    Style,
    column,
    duration,
    ends,
    hline,
    intervals_plot,
    joined,
    line_in_band,
    series,
    shade,
    vline,
)
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import textbook_flops
from isocost.units import format_count, format_dollars

if TYPE_CHECKING:
    from isocost.planning.compare.result import Comparison
    from isocost.runs.listing import RunListing

_MOST_POINTS, _MOST_POINTS_A_RUN, _MOST_RUNS = 12_000, 200, 600
CAPTION = (
    "A dot is the end of a run. Dense logs are averaged, and the first 2% of each run is left "
    f"out. At most {_MOST_RUNS} runs are drawn, evenly chosen."
)

_MOST_GROUPS = 7
_EARLY_SHARE = 0.02
_SAMPLES = 150
_NEAR_CROSSING = 0.6
_TIE_WIDTH = 0.6


@dataclass(frozen=True)
class Log:
    """One run's losses along a rising, positive `x`. `params` may be NaN."""

    name: str
    params: float
    x: FloatArray
    loss: FloatArray


def _thinned(log: Log, most: int) -> tuple[FloatArray, FloatArray]:
    """Means over equal steps of log x, and the last point as it was logged."""
    # The first steps are far above the rest, and would flatten the part that matters.
    x, loss = (each[log.x >= _EARLY_SHARE * log.x[-1]] for each in (log.x, log.loss))
    if len(x) <= most:
        return x, loss
    starts = np.unique([*np.searchsorted(x, np.geomspace(x[0], x[-1], most)[:-1]), len(x) - 1])
    counts = np.diff(starts, append=len(x))
    return np.add.reduceat(x, starts) / counts, np.add.reduceat(loss, starts) / counts


def _groups(logs: Sequence[Log]) -> Iterator[tuple[str, Style, Sequence[Log]]]:
    """A few runs by name, and many by their size."""
    sizes = np.unique([log.params for log in logs])
    if len(logs) <= _MOST_GROUPS:
        yield from ((log.name, series(index), [log]) for index, log in enumerate(logs))
    elif np.isnan(sizes).any():
        yield "", Style(width=1, opacity=0.5), logs
    else:
        bins = np.array_split(sizes, min(len(sizes), _MOST_GROUPS))
        for index, held in enumerate(bins):
            name = " to ".join(dict.fromkeys(map(format_count, held[[0, -1]])))
            style = Style(shade(index, len(bins)), width=1.1)
            yield name, style, [log for log in logs if held[0] <= log.params <= held[-1]]


def curves_plot(axis: Axis, logs: Sequence[Log]) -> Plot:
    logs = logs[:: -(-len(logs) // _MOST_RUNS)]
    most = min(_MOST_POINTS_A_RUN, _MOST_POINTS // len(logs))
    layers: list[Layer] = []
    for name, style, held in _groups(logs):
        curves = [_thinned(log, most) for log in held]
        layers += [
            Line(joined(x for x, _ in curves), joined(loss for _, loss in curves), style=style),
            Dots(
                [log.x[-1] for log in held],
                [log.loss[-1] for log in held],
                style=replace(style, size=26),
                name=name,
                tips=[log.name for log in held],
            ),
        ]
    return Plot(axis, replace(LOSS, log=True), layers)


def listing_charts(result: RunListing) -> Iterator[Chart]:
    points = result.table.points.reindex(columns=["params", "tokens", "step", "loss"])
    params, tokens, step, loss = points.to_numpy(float).T
    names = result.table.points["run"].to_numpy()
    edges = np.flatnonzero(np.r_[True, names[1:] != names[:-1], True])
    runs = np.c_[edges[:-1], edges[1:]][:: -(-len(edges) // _MOST_RUNS)]
    axes = {
        "tokens": (TOKENS, tokens),
        "compute": (FLOPS, textbook_flops(params, tokens)),
        "steps": (Axis("Steps", log=True), step),
    }
    views = {}
    for view, (axis, x) in axes.items():
        usable = (x > 0) & (loss > 0) & np.isfinite(loss)
        rows = (start + np.flatnonzero(usable[start:stop]) for start, stop in runs)
        logs = [Log(names[it[0]], params[it[0]], x[it], loss[it]) for it in rows if len(it)]
        if logs:
            views[view] = curves_plot(axis, logs)
    if views:
        yield Chart("curves", "The runs as they were read", CAPTION, views)


# Shapes compared


def comparison_charts(result: Comparison) -> Iterator[Chart]:
    yield _curves(result)
    yield _rankings(result)
    yield _cost_against_target(result)
    yield _bills(result)


def _curves(result: Comparison) -> Chart:
    bills = result.shapes
    hours, dollars = column(bills, "hours_per_token"), column(bills, "dollars_per_token")
    longest = (hours * column(bills, "curves.end")).max()
    return Chart(
        "curves",
        "Training curves to the target",
        "The same curves in dollars, hours and tokens. A line is the mean of a shape's seeds and "
        "its band spans them. A dot is where it crosses the target.",
        {
            "dollars": _curves_to_target(result, Axis("Cost so far", DOLLARS), dollars),
            "hours": _curves_to_target(result, Axis("Time so far", duration(longest)), hours),
            "tokens": _curves_to_target(result, Axis("Tokens so far", COUNT), np.ones(len(bills))),
        },
    )


def _curves_to_target(result: Comparison, axis: Axis, per_token: FloatArray) -> Plot:
    layers: list[Layer] = [hline(result.target_loss, "target")]
    crossings, highest = [], []
    for index, (bill, rate) in enumerate(zip(result.shapes, per_token, strict=True)):
        curves, style = bill.curves, series(index)
        tokens = np.linspace(max(seed.tokens[0] for seed in curves.seeds), curves.end, _SAMPLES)
        seeds = np.array([np.interp(tokens, seed.tokens, seed.loss) for seed in curves.seeds])
        x, crossing = tokens * rate, bill.tokens.value * rate
        layers += [
            Band(x, seeds.min(axis=0), x, seeds.max(axis=0), style=style),
            Line(x, curves.loss_at(tokens), style=replace(style, width=1.6), name=bill.name),
        ]
        label = axis.show(crossing) if np.isfinite(crossing) else ""
        dot = Dots(
            crossing,
            result.target_loss,
            style=style,
            labels=[label],
            tips=[bill.name],
        )
        crossings.append(dot)
        # The first losses are far above the rest, and would flatten the part that matters.
        early = _NEAR_CROSSING * np.fmin(bill.tokens.value, curves.end)
        highest.append(float(curves.loss_at(np.array(early))))
    top = max(*highest, result.target_loss * 1.01)
    return Plot(axis, replace(LOSS, high=top), [*layers, *crossings], label_sides=["top", "bottom"])


def _rankings(result: Comparison) -> Chart:
    bills = result.shapes

    def shown(values: FloatArray, show: Callable[[float], str]) -> list[str]:
        return [show(value) if np.isfinite(value) else "unknown" for value in values]

    tokens, cost = column(bills, "tokens.value"), column(bills, "cost.value")
    speed = column(bills, "tokens_per_s") / column(bills, "gpus")
    # Where a crossing is outside the log, its bound ranks it.
    keys = [np.where(np.isnan(tokens), column(bills, "tokens.high"), tokens), -speed]
    keys.append(np.where(np.isnan(cost), column(bills, "cost.high"), cost))
    ranks = np.argsort(np.argsort(keys, kind="stable"), kind="stable").T
    # Those that no other beats share the first place, side by side so that each can be seen.
    leads = np.array([bill.name in result.contenders for bill in bills])
    behind = leads.sum() + np.argsort(np.argsort(np.where(leads, np.inf, ranks[:, 2])))
    ranks[:, 2] = np.where(leads, 0, behind)
    aside = np.where(leads, _TIE_WIDTH * (leads.cumsum() - (leads.sum() + 1) / 2) / leads.sum(), 0)
    values = [
        shown(tokens, format_count),
        shown(speed, lambda it: f"{format_count(it)}/s"),
        shown(cost, format_dollars),
    ]
    layers: list[Layer] = []
    for index, (bill, labels) in enumerate(zip(bills, zip(*values, strict=True), strict=True)):
        style, across = series(index), [0, 1, 2 + aside[index]]
        layers += [
            Line(across, ranks[index], style=style),
            Dots(
                across,
                ranks[index],
                style=replace(style, size=110),
                name=bill.name,
                labels=labels,
            ),
        ]
    places = Axis("Rank", names=[f"#{rank + 1}" for rank in range(len(bills))], reverse=True)
    by_cost = "cheapest" if result.cheapest else "cost: no winner"
    criteria = Axis("", names=["fewest tokens", "fastest", by_cost])
    return Chart.of(
        "rankings",
        "Three rankings",
        "Tokens to the target, tokens a second on each GPU, and the bill that follows from both. "
        "Shapes whose bills cannot be told apart share the first place. Other ranks ignore noise.",
        Plot(criteria, places, layers, height=max(260, 34 * len(bills)), label_sides=["top"]),
    )


def _cost_against_target(result: Comparison) -> Chart:
    losses = column(result.targets, "loss")
    costs = [
        [target.costs[index] for target in result.targets] for index in range(len(result.shapes))
    ]
    lowest_readable = min((it.loss for it in result.targets if it.readable), default=np.inf)
    least = np.fmin.reduce([column(each, "value") for each in costs])

    def view(axis: Axis, over: FloatArray, less: float) -> Plot:
        unreadable = Hatch(
            lowest_readable, -np.inf, -np.inf, np.inf, style=Style(FAINT), name="unreadable"
        )
        layers: list[Layer] = [unreadable, vline(result.target_loss, "target")]
        for index, bill in enumerate(result.shapes):
            value, low, high = np.array(ends(costs[index])) / over - less
            layers += line_in_band(losses, value, low, high, series(index), bill.name)
        top = min(
            losses.max(), max(2 * result.target_loss - losses.min(), np.quantile(losses, 0.85))
        )
        return Plot(
            replace(LOSS, title="Target loss", high=max(top, result.target_loss), reverse=True),
            axis,
            layers,
        )

    return Chart(
        "targets",
        "Cost against the target loss",
        "Each shape's bill for any target, with its 90% range. In the hatched band some run is in "
        "the last tenth of its schedule, which says little about its shape.",
        {
            "dollars": view(Axis("Cost", DOLLARS), np.ones_like(least), 0),
            "against the cheapest": view(Axis("Extra cost", CHANGE), least, 1),
        },
    )


def _bills(result: Comparison) -> Chart:
    plot = intervals_plot(Axis("Cost", DOLLARS), {bill.name: bill.cost for bill in result.shapes})
    estimated = [bill.envelope.cost if bill.envelope else np.nan for bill in result.shapes]
    if np.isfinite(estimated).any():
        style = Style(GREY, "diamond", hollow=True)
        quoted = Dots(estimated, range(len(estimated)), style=style, name="by 6N at 40% MFU")
        plot = replace(plot, layers=[quoted, *plot.layers])
    return Chart.of(
        "bills",
        f"The bill to a loss of {result.target_loss:g}",
        "With the 90% range from seeds and timings. A shape whose range runs off the chart may "
        "not reach the target.",
        plot,
    )
