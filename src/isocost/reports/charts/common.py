"""Axes and layers that several charts share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from isocost.estimate import Estimate
from isocost.reports.drawing.axes import NUMBER, SCIENTIFIC, Axis
from isocost.reports.drawing.layers import Band, Boxes, Dots, Layer, Line, Plot, Rules
from isocost.reports.drawing.styles import GUIDE, Style, series
from isocost.shapes.arrays import FloatArray

PARAMS = Axis("Parameters", log=True)
TOKENS = Axis("Training tokens", log=True)
FLOPS = Axis("Compute, in FLOPs", SCIENTIFIC, log=True)
LOSS = Axis("Loss", NUMBER)

_BAR_PIXELS, _BAR_GAP_PIXELS = 16, 7
_ROOM_FOR_LABELS = 1.3
_ROW_PIXELS = 34


def column(records: Iterable[Any], name: str) -> FloatArray:
    """One attribute of each record, which may be dotted. None becomes NaN."""
    return np.array(list(map(attrgetter(name), records)), float)


def ends(estimates: Sequence[Estimate]) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Values, lows and highs."""
    return column(estimates, "value"), column(estimates, "low"), column(estimates, "high")


def line_in_band(
    x: FloatArray, y: FloatArray, low: FloatArray, high: FloatArray, style: Style, name: str = ""
) -> list[Layer]:
    band = Band(x, np.where(np.isnan(y), np.nan, low), x, high, style=style)
    return [band, Line(x, y, style=style, name=name)]


def level(y: float, label: str = "", style: Style = GUIDE) -> Rules:
    return Rules(-np.inf, y, np.inf, y, style=style, label=label)


def upright(x: float, label: str = "", style: Style = GUIDE) -> Rules:
    return Rules(x, -np.inf, x, np.inf, style=style, label=label)


def joined(curves: Iterable[FloatArray]) -> FloatArray:
    """Several curves as one line, with a break after each."""
    return np.concatenate([[], *(np.append(curve, np.nan) for curve in curves)])


def parts_plot(axis: Axis, wholes: Mapping[str, Mapping[str, float]]) -> Plot:
    """A bar for each part of each whole, the largest first."""
    totals = {name: sum(parts.values()) for name, parts in wholes.items()}
    shares: dict[str, float] = {}
    for name, parts in wholes.items():
        for part, size in parts.items():
            shares[part] = max(shares.get(part, 0), size / totals[name])
    shown = sorted((it for it in shares if shares[it] >= 0.001), key=lambda it: -shares[it])
    row_pixels = _BAR_PIXELS * len(wholes) + _BAR_GAP_PIXELS
    thickness, layers = _BAR_PIXELS / row_pixels, []
    for index, (name, parts) in enumerate(wholes.items()):
        sizes = [parts.get(part, 0) for part in shown]
        top = np.arange(len(shown)) + (index - len(wholes) / 2) * thickness
        labels = list(map(axis.show, sizes))
        bars = Boxes(0, top, sizes, top + 0.9 * thickness, style=series(index), labels=labels)
        layers.append(replace(bars, name=name) if len(wholes) > 1 else bars)
    longest = max(size for parts in wholes.values() for size in parts.values())
    return Plot(
        replace(axis, low=0, high=_ROOM_FOR_LABELS * longest),
        Axis("", names=shown, reverse=True),
        layers,
        height=row_pixels * len(shown),
    )


def intervals_plot(
    axis: Axis, estimates: Mapping[str, Estimate | None], against: float | None = None
) -> Plot:
    """A row for each estimate. One that is None or NaN keeps its name and has no dot."""
    layers: list[Layer] = [] if against is None else [upright(against)]
    for row, (name, estimate) in enumerate(estimates.items()):
        value, low, high = ends([estimate or Estimate(np.nan)])
        style = replace(series(row), dash=(), size=90)
        labels = [axis.show(value[0])] if np.isfinite(value[0]) else []
        layers += [
            Rules(low, row, high, row, style=style),
            Dots(value, row, style=style, labels=labels, tips=[name]),
        ]
    names = Axis("", names=list(estimates), reverse=True)
    return Plot(axis, names, layers, height=max(Plot.height, _ROW_PIXELS * len(estimates)))
