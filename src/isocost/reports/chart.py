"""A chart: layers on two axes, and the Vega specification that draws them.

Data stay in their own units. Vega scales them, chooses and formats the ticks, and keeps labels
apart, alike in pages, notebooks and image files. A page sets the signal `room` to the pixels that
the chart may be wide.
"""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import vl_convert
from numpy.typing import ArrayLike, NDArray

from isocost.estimate import Estimate
from isocost.files import FilePath, write_output
from isocost.messages import reports as messages
from isocost.messages import unknown_name
from isocost.shapes.arrays import FloatArray
from isocost.units import (
    HOURS_PER_DAY,
    SECONDS_PER_HOUR,
    format_count,
    format_dollars,
    format_hours,
    format_scientific,
)

Json = dict[str, Any]

# Okabe and Ito's palette, without the yellow that is too faint on white.
BLUE, VERMILION, GREEN, PURPLE = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
ORANGE, SKY = "#e69f00", "#56b4e9"
INK, GREY, FAINT = "#1c2733", "#5d6975", "#b4bcc4"
_LEGIBLE = {FAINT: GREY, SKY: BLUE, VERMILION: "#b04d00", GREEN: "#007857"}
_LEGIBLE |= {PURPLE: "#a3477f", ORANGE: "#946600"}
"""For text, in place of colours that are too light to read."""

DASHED, DOTTED = (6, 4), (2, 3)

_COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, INK)
_SHAPES = ("circle", "square", "triangle-up", "diamond", "cross", "triangle-down")
_DASHES = ((), (8, 3), (3, 2), (10, 3, 2, 3))
_LAW_COLOURS = (
    *(INK, GREEN, PURPLE, ORANGE, "#882255", "#999933", "#332288"),
    *("#777777", "#117733", "#8c510a", "#44aa99", "#ee3377", "#7b4fd6"),
)
"""One for each published law, and a number that shares no factor with that of their dashes."""
LAW_STYLES = len(_LAW_COLOURS) * (len(_DASHES) - 1)
_VIRIDIS = ("#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39")

_HOURS_IN = {"day": HOURS_PER_DAY, "h": 1, "min": 1 / 60, "s": 1 / SECONDS_PER_HOUR}
_MARGIN, _LEAST_SPAN = 0.05, 0.01
_REACH, _LEAST_REACH = 1.5, 0.05
_MOST_DOTS, _MOST_TIPS, _MOST_IN_LEGEND, _MOST_LETTERS = 1500, 400, 16, 26

# Sizes in pixels.
_SAVED_WIDTH, _SAVED_PADDING, _RIGHT_MARGIN = 640, 12, 20
_FONT_SIZE, _LETTER_WIDTH, _HATCH_GAP = 12, 6.5, 8
_BAR_HEIGHT, _BAR_GAP, _ROW_HEIGHT = 16, 7, 34
_LABEL_OFFSETS = (7, 12, 19)

_LABEL_SIDES = [
    "right",
    "left",
    "top-right",
    "top-left",
    "bottom-right",
    "bottom-left",
    "top",
    "bottom",
]
_LOG_TICK_DIGITS = {5: "123456789", 12: "12357", 200: "125", 5000: "13", np.inf: "1"}
"""The leading digits of the ticks that are shown, up to each ratio of a log axis's ends."""
_STRIPES = "M-1,0L0,-1M-1,1L1,-1M0,1L1,0"
_FONT = "Helvetica, Arial, 'Liberation Sans', sans-serif"
VEGA_CONFIG = {
    "axis": {
        "labelFont": _FONT,
        "titleFont": _FONT,
        "labelFontSize": _FONT_SIZE,
        "titleFontSize": _FONT_SIZE,
        "labelColor": GREY,
        "titleColor": INK,
        "titleFontWeight": "normal",
        "gridColor": "#e9edf0",
        "domainColor": FAINT,
        "ticks": False,
        "labelPadding": 6,
    },
    "legend": {"labelFont": _FONT, "labelFontSize": _FONT_SIZE, "labelColor": INK},
    "line": {"strokeJoin": "round"},
    "text": {"font": _FONT, "fontSize": _FONT_SIZE, "baseline": "middle"},
    "title": {"font": _FONT, "fontSize": 15, "color": INK, "anchor": "start", "offset": 12},
}


# Units and axes


@dataclass(frozen=True)
class Unit:
    show: Callable[[float], str]
    tick: str
    """A Vega expression that formats a tick, with {v} for its value."""
    size: float = 1
    """The axis counts in multiples of this, such as days for data in hours."""


_SCIENTIFIC_TICK = 'replace(format({v}, ".3~e"), "+", "")'
_COUNT_TICK = (
    f"(abs({{v}}) >= 1e15 ? {_SCIENTIFIC_TICK} : "
    'replace(format({v}, abs({v}) < 1 ? ".4~r" : ".4~s"), "G", "B"))'
)
COUNT = Unit(format_count, _COUNT_TICK)
NUMBER = Unit(lambda number: f"{number:.4g}", 'format({v}, ",.6~g")')
SCIENTIFIC = Unit(format_scientific, _SCIENTIFIC_TICK)
DOLLARS = Unit(format_dollars, f'"$" + {_COUNT_TICK}')
PERCENT = Unit(lambda share: f"{100 * share:.3g}%", 'format({v}, ".4~p")')
CHANGE = Unit(
    lambda share: f"{100 * share:+.3g}%" if share else "0%", '{v} ? format({v}, "+.4~p") : "0%"'
)


def duration(longest_hours: float) -> Unit:
    """For values in hours: the largest of days, hours, minutes and seconds that suits them."""
    name = next((name for name, size in _HOURS_IN.items() if longest_hours >= 4 * size), "s")
    suffix = "({v} == 1 ? ' day' : ' days')" if name == "day" else f"' {name}'"
    return Unit(format_hours, f"{_COUNT_TICK} + {suffix}", _HOURS_IN[name])


@dataclass(frozen=True)
class Axis:
    title: str
    unit: Unit = COUNT
    log: bool = False
    low: float | None = None
    high: float | None = None
    """An end that is not given follows the data."""
    names: Sequence[str] = ()
    """Labels for the positions 0, 1, 2 and so on, in place of numbers."""
    reverse: bool = False

    def show(self, value: float) -> str:
        return self.names[round(value)] if self.names else self.unit.show(value)

    def along(self, values: FloatArray) -> FloatArray:
        """Positions on the axis. Those that it has no place for are NaN."""
        placed = np.where(np.isfinite(values) & ((values > 0) | (not self.log)), values, np.nan)
        return np.log(placed) if self.log else placed

    def admits(self, values: FloatArray) -> NDArray[np.bool_]:
        return np.clip(values, self.low, self.high) == values

    def spanning(self, values: FloatArray) -> "Axis":
        """With both ends set: those that were not given lie a margin beyond the values."""
        if self.names:
            return replace(self, low=-0.5, high=len(self.names) - 0.5)
        usable = np.isfinite(self.along(values)) & self.admits(values)
        given = [end for end in (self.low, self.high) if end is not None]
        inside = np.r_[given, values[usable]] if given or usable.any() else np.ones(1)
        along = self.along(inside)
        least = _LEAST_SPAN * (1 if self.log else np.abs(along).max() or 1)
        margin = max(_MARGIN * np.ptp(along), (least - np.ptp(along)) / 2)
        padded = np.array([along.min() - margin, along.max() + margin])
        low, high = (np.exp(padded) if self.log else padded).tolist()
        return replace(
            self,
            low=low if self.low is None else self.low,
            high=high if self.high is None else self.high,
        )


PARAMS = Axis("Parameters", log=True)
TOKENS = Axis("Training tokens", log=True)
FLOPS = Axis("Compute, in FLOPs", SCIENTIFIC, log=True)
LOSS = Axis("Loss", NUMBER)


# Styles and layers


@dataclass(frozen=True)
class Style:
    colour: str = BLUE
    shape: str = "circle"
    dash: tuple[int, ...] = ()
    width: float = 2
    size: float = 50
    """The area of a dot, in square pixels."""
    opacity: float = 1
    hollow: bool = False


CHOSEN = Style(VERMILION, "diamond", size=170)
GUIDE = Style(GREY, dash=DASHED, width=1.25)
BACKDROP = Style(FAINT, width=1)
LANDMARK = Style(INK, "square", size=40)
RUNS = Style(GREY, size=32, opacity=0.75)


def series(index: int) -> Style:
    """The style of one of several things that have no order."""
    colour, shape = _COLOURS[index % len(_COLOURS)], _SHAPES[index % len(_SHAPES)]
    return Style(colour, shape, _DASHES[index % len(_DASHES)])


def law_style(slot: int) -> Style:
    """For a law that is drawn beside another. None has the blue of that one, or a plan's colour."""
    colour, dash = _LAW_COLOURS[slot % len(_LAW_COLOURS)], _DASHES[1 + slot % (len(_DASHES) - 1)]
    return Style(colour, _SHAPES[slot % len(_SHAPES)], dash)


def shade(index: int, count: int) -> str:
    """The colour of one of `count` ordered things, from dark to light."""
    stops = np.array([list(bytes.fromhex(colour[1:])) for colour in _VIRIDIS])
    place = index * (len(stops) - 1) / max(count - 1, 1)
    return "#" + bytes(round(np.interp(place, range(len(stops)), it)) for it in stops.T).hex()


@dataclass(frozen=True)
class Layer:
    """`x` and `y` broadcast together. A `name` puts the layer in the legend."""

    x: ArrayLike
    y: ArrayLike
    _: KW_ONLY
    style: Style = Style()
    name: str = ""
    framed: bool = True
    """Whether the axes stretch to show all of it."""


@dataclass(frozen=True, kw_only=True)
class Line(Layer):
    """A NaN breaks the line. The label goes where the line ends or leaves the view."""

    label: str = ""


@dataclass(frozen=True, kw_only=True)
class Dots(Layer):
    labels: Sequence[str] = ()
    """Written beside the dots, as far as there is room."""
    tips: Sequence[str] = ()
    """Shown with the coordinates under the pointer."""


@dataclass(frozen=True)
class Span(Layer):
    """From (x, y) to (x2, y2). An infinite end is the edge of the view."""

    x2: ArrayLike
    y2: ArrayLike


class Band(Span):
    """The area between two curves."""


@dataclass(frozen=True, kw_only=True)
class Rules(Span):
    """Straight lines, such as intervals and thresholds."""

    label: str = ""


@dataclass(frozen=True, kw_only=True)
class Boxes(Span):
    labels: Sequence[str] = ()
    """Written to the right of each."""


class Hatch(Span):
    """A region that is not to be trusted."""


@dataclass(frozen=True)
class Plot:
    """Later layers are drawn on top, and their labels get the first choice of place."""

    x: Axis
    y: Axis
    layers: Sequence[Layer]
    height: int = 260
    label_sides: Sequence[str] = ()
    """The sides of their points that labels try first, such as "top-left", even over a line."""


# Common layers and plots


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


def hline(y: float, label: str = "", style: Style = GUIDE) -> Rules:
    return Rules(-np.inf, y, np.inf, y, style=style, label=label)


def vline(x: float, label: str = "", style: Style = GUIDE) -> Rules:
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
    row_pixels = _BAR_HEIGHT * len(wholes) + _BAR_GAP
    thickness, layers = _BAR_HEIGHT / row_pixels, []
    for index, (name, parts) in enumerate(wholes.items()):
        sizes = [parts.get(part, 0) for part in shown]
        top = np.arange(len(shown)) + (index - len(wholes) / 2) * thickness
        labels = list(map(axis.show, sizes))
        bars = Boxes(0, top, sizes, top + 0.9 * thickness, style=series(index), labels=labels)
        layers.append(replace(bars, name=name) if len(wholes) > 1 else bars)
    # The axis leaves room for the longest bar's label.
    longest = max(size for parts in wholes.values() for size in parts.values())
    return Plot(
        replace(axis, low=0, high=1.3 * longest),
        Axis("", names=shown, reverse=True),
        layers,
        height=row_pixels * len(shown),
    )


def intervals_plot(
    axis: Axis, estimates: Mapping[str, Estimate | None], against: float | None = None
) -> Plot:
    """A row for each estimate. One that is None or NaN keeps its name and has no dot."""
    layers: list[Layer] = [] if against is None else [vline(against)]
    for row, (name, estimate) in enumerate(estimates.items()):
        value, low, high = ends([estimate or Estimate(np.nan)])
        style = replace(series(row), dash=(), size=90)
        labels = [axis.show(value[0])] if np.isfinite(value[0]) else []
        layers += [
            Rules(low, row, high, row, style=style),
            Dots(value, row, style=style, labels=labels, tips=[name]),
        ]
    names = Axis("", names=list(estimates), reverse=True)
    return Plot(
        axis, names, layers, max(Plot.height, _ROW_HEIGHT * len(estimates)), label_sides=["top"]
    )


# The Vega specification


def vega_spec(plot: Plot, title: str) -> Json:
    plot = _with_ends(plot)
    names = list(map(_shortened, plot.y.names))
    left = 8 + _LETTER_WIDTH * max(map(len, names), default=6)
    labels: list[Json] = []
    data, marks, obstacles = [], [], []
    for index, layer in enumerate(plot.layers):
        name, columns = f"layer{index}", _columns(layer, plot)
        # Columns take less of a page than rows.
        flatten = {"type": "flatten", "fields": list(columns)}
        data.append({"name": name, "values": [columns], "transform": [flatten]})
        marks.append(_mark(layer, name, columns))
        labels[:0] = _labels(layer, plot)
        is_main_line = isinstance(layer, Line) and layer.style.width >= Style.width
        if isinstance(layer, Dots) or (is_main_line and not plot.label_sides):
            obstacles.append(name)
    if labels:
        data += [{"name": "labels", "values": labels}, _placed_labels(plot, obstacles)]
        marks += [_text_mark(halo=True), _text_mark(halo=False)]
    named = {layer.name: layer for layer in plot.layers if layer.name}
    keys = list(map(_legend_key, named.values()))[:_MOST_IN_LEGEND]
    across = _axis("x", plot.x) | {"orient": "bottom", "titlePadding": 8}
    # The title lies flat above the axis, where it is easier to read and costs no width.
    flat = {"titleAngle": 0, "titleAlign": "left", "titleX": -left, "titleY": -10}
    up = _axis("y", plot.y) | flat | {"orient": "left", "domain": False}
    return {
        "$schema": "https://vega.github.io/schema/vega/v6.json",
        "description": f"{title}: {plot.y.title} against {plot.x.title}",
        "title": {"text": textwrap.wrap(title, 75)},
        "background": "white",
        "padding": _SAVED_PADDING,
        "height": plot.height,
        "signals": [
            {"name": "room", "value": _SAVED_WIDTH},
            {"name": "width", "update": f"room - {left + _RIGHT_MARGIN}"},
        ],
        "data": [*data, {"name": "keys", "values": keys}],
        "scales": [
            *_scales("x", plot.x, "width"),
            *_scales("y", plot.y, "height"),
            _lookup("keySizes", [key["size"] for key in keys]),
        ],
        "axes": [across, up],
        "legends": [_legend(keys, left)] if keys else [],
        "marks": marks,
        "config": VEGA_CONFIG,
    }


def _coordinates(layer: Layer) -> dict[str, FloatArray]:
    """Flat arrays of one length, under the names of Vega's channels."""
    channels = ("x", "y", "x2", "y2") if isinstance(layer, Span) else ("x", "y")
    arrays = np.broadcast_arrays(*(np.asarray(getattr(layer, name), float) for name in channels))
    return {name: each.ravel() for name, each in zip(channels, arrays, strict=True)}


def _with_ends(plot: Plot) -> Plot:
    """Each axis spans the data that the other's limits leave in view, and their intervals."""
    framed = [it for it in plot.layers if it.framed]
    intervals = list(filter(_is_interval, framed))
    values = _in_limits([it for it in framed if not _is_interval(it)], plot)
    ends, axes = _in_limits(intervals, plot), {}
    for name, axis in (("x", plot.x), ("y", plot.y)):
        rules = (_coordinates(it) for it in intervals if isinstance(it, Rules))
        widths = [axis.along(it[f"{name}2"]) - axis.along(it[name]) for it in rules]
        shown = _within_reach(ends[name], values[name], axis, np.concatenate([[], *widths]))
        axes[name] = axis.spanning(np.r_[values[name], shown])
    return replace(plot, x=axes["x"], y=axes["y"])


def _is_interval(layer: Layer) -> bool:
    """A rule that starts at the edge of the view is a threshold."""
    if isinstance(layer, Rules):
        return -np.inf not in np.r_[np.ravel(layer.x), np.ravel(layer.y)]
    return isinstance(layer, Band)


def _in_limits(layers: Sequence[Layer], plot: Plot) -> dict[str, FloatArray]:
    values = [each for it in layers for each in _coordinates(it).values()]
    x, y = np.concatenate([[], *values[::2]]), np.concatenate([[], *values[1::2]])
    return {"x": x[plot.y.admits(y) | np.isinf(y)], "y": y[plot.x.admits(x) | np.isinf(x)]}


def _within_reach(
    ends: FloatArray, values: FloatArray, axis: Axis, widths: FloatArray
) -> FloatArray:
    """The ends of intervals, cut short where they would flatten the values.

    They reach a multiple of the values' span beyond them, or of the median of several `widths`.
    """
    along, widths = axis.along(values[axis.admits(values)]), np.abs(widths[np.isfinite(widths)])
    along = along[np.isfinite(along)]
    if not len(along) or not np.ptp(along):
        return ends
    usual = np.quantile(widths, 0.5, method="lower") if len(widths) > 1 else 0
    least = _LEAST_REACH * (1 if axis.log else np.abs(along).max())
    reach = max(_REACH * max(np.ptp(along), usual), least)
    limits = np.array([along.min() - reach, along.max() + reach])
    return ends[np.isfinite(axis.along(ends))].clip(*(np.exp(limits) if axis.log else limits))


def _in_view(layer: Layer, plot: Plot) -> tuple[dict[str, FloatArray], NDArray[np.intp]]:
    """The coordinates, with spans cut off at the plot's edges, and which of them are in view."""
    values, shown = _coordinates(layer), []
    for name, each in values.items():
        axis = getattr(plot, name[0])
        if isinstance(layer, Span):
            values[name] = each.clip(axis.low, axis.high)
        shown.append(axis.admits(values[name]))
    return values, np.flatnonzero(np.all(shown, axis=0))


def _columns(layer: Layer, plot: Plot) -> dict[str, list[Any]]:
    """A layer's data. A curve runs on to its first point beyond the edge, and breaks at None."""
    values, kept = _in_view(layer, plot)
    if isinstance(layer, Line | Band):
        drawable = np.all(np.isfinite(list(values.values())), axis=0)
        drawable &= ((values["x"] > 0) | (not plot.x.log)) & ((values["y"] > 0) | (not plot.y.log))
        values = {name: np.where(drawable, each, np.nan) for name, each in values.items()}
        first, last = kept[[0, -1]] if len(kept) else (0, len(drawable))
        kept = np.arange(len(drawable))[max(first - 1, 0) : last + 2]
        values.pop("x2", None)
    elif isinstance(layer, Dots | Rules):
        kept = kept[_thinned(values["x"][kept], values["y"][kept], plot)]
    columns: dict[str, list[Any]] = {
        name: _rounded(each[kept], getattr(plot, name[0])) for name, each in values.items()
    }
    if isinstance(layer, Dots) and len(kept) <= _MOST_TIPS:
        columns["tip"] = [
            f"{layer.tips[i] if layer.tips else layer.name}\n"
            f"{plot.x.title}: {plot.x.show(values['x'][i])}\n"
            f"{plot.y.title}: {plot.y.show(values['y'][i])}".strip()
            for i in kept.tolist()
        ]
    return columns


def _rounded(values: ArrayLike, axis: Axis) -> list[float | None]:
    """As the axis counts them, to five digits. NaN becomes None."""
    scaled = np.divide(values, axis.unit.size).tolist()
    rounded = (float(f"{value:.5g}") if value == value else None for value in scaled)
    # JSON would write a count of tokens with a needless ".0".
    return [int(value) if value and 1e4 <= value < 1e15 else value for value in rounded]


def _thinned(x: FloatArray, y: FloatArray, plot: Plot) -> NDArray[np.intp]:
    """The indices of one dot in each cell of an ever coarser grid, so that outliers stay."""
    kept, cells = np.arange(len(x)), 400
    while len(kept) > _MOST_DOTS:
        along = (np.log(it[kept]) if on.log else it[kept] for it, on in ((x, plot.x), (y, plot.y)))
        across, up = (np.interp(it, (it.min(), it.max()), (0, cells)).astype(int) for it in along)
        kept = kept[np.sort(np.unique(across * (cells + 1) + up, return_index=True)[1])]
        cells = int(cells * 0.8)
    return kept


def _constants(values: Json) -> Json:
    return {name: {"value": value} for name, value in values.items()}


def _mark(layer: Layer, data: str, columns: Iterable[str]) -> Json:
    style = layer.style
    fixed: Json = {} if style.opacity == 1 else {"opacity": style.opacity}
    by_row: Json = {name: {"scale": name[0], "field": name} for name in columns if name != "tip"}
    mark: Json = {"from": {"data": data}, "aria": False}
    if isinstance(layer, Line | Band):
        mark["clip"], by_row["defined"] = True, {"signal": "isValid(datum.x)"}
    if isinstance(layer, Dots):
        mark["type"], by_row["tooltip"] = "symbol", {"field": "tip"}
        inner, edge = ("white", style.colour) if style.hollow else (style.colour, "white")
        fixed |= {"fill": inner, "stroke": edge, "strokeWidth": 1.5 if style.hollow else 0.6}
        fixed |= {"shape": style.shape, "size": style.size}
    elif isinstance(layer, Line | Rules):
        mark["type"] = "line" if isinstance(layer, Line) else "rule"
        fixed |= {"stroke": style.colour, "strokeWidth": style.width, "strokeDash": style.dash}
    elif isinstance(layer, Band):
        mark["type"], fixed = "area", fixed | {"fill": style.colour, "fillOpacity": 0.18}
    elif isinstance(layer, Boxes):
        mark["type"], fixed["fill"] = "rect", style.colour
    else:
        mark, fixed["clip"] = mark | _hatching(style.colour), True
    return mark | {"encode": {"update": _constants(fixed) | by_row}}


def _hatching(colour: str) -> Json:
    """Vega has no patterns, so these are diagonal rules in a group that clips them."""
    starts = {"start": 0, "stop": {"signal": "width + height"}, "step": _HATCH_GAP}
    ends = {
        "x": {"field": "data"},
        "x2": {"signal": "datum.data - height"},
        "y2": {"signal": "height"},
    }
    rules = {"update": _constants({"y": 0, "stroke": colour, "strokeWidth": 1}) | ends}
    return {
        "type": "group",
        "data": [{"name": "hatching", "transform": [{"type": "sequence", **starts}]}],
        "marks": [{"type": "rule", "from": {"data": "hatching"}, "aria": False, "encode": rules}],
    }


def _shortened(text: str) -> str:
    """Cut in the middle, since the names of runs often differ only at their ends."""
    return text if len(text) <= _MOST_LETTERS else f"{text[: _MOST_LETTERS - 9]}…{text[-8:]}"


def _labels(layer: Layer, plot: Plot) -> list[Json]:
    """Each text, and the point in view that it belongs to."""
    if not (getattr(layer, "label", "") or getattr(layer, "labels", ())):
        return []
    values, shown = _in_view(layer, plot)
    x, y = values.get("x2", values["x"]), values.get("y2", values["y"])
    colour = (
        INK if isinstance(layer, Boxes) else _LEGIBLE.get(layer.style.colour, layer.style.colour)
    )
    if isinstance(layer, Line | Rules):
        texts = dict.fromkeys(shown[-1:], layer.label)
    elif isinstance(layer, Dots | Boxes):
        texts = {i: layer.labels[i] for i in shown if layer.labels[i]}
        y = (y + values["y"]) / 2
    across, up = _rounded(x, plot.x), _rounded(y, plot.y)
    return [
        {"text": _shortened(text), "x": across[i], "y": up[i], "colour": colour}
        for i, text in texts.items()
    ]


def _placed_labels(plot: Plot, obstacles: list[str]) -> Json:
    """Vega's label transform gives each label the first free place, or leaves it out.

    To avoid whole marks it needs a canvas, which vl-convert 1 lacks. It keeps off the points of
    its own input without one, so the `obstacles` layers go in as labels with no text.
    """
    fields = {
        "x": "scale('x', datum.x)",
        "y": "scale('y', datum.y)",
        # Labels are placed a size larger than they are drawn, which leaves a gap around them.
        "fontSize": f"datum.text ? {_FONT_SIZE + 1} : 0",
    }
    in_view = "datum.text || inrange(datum.x, [0, width]) && inrange(datum.y, [0, height])"
    sides = list(dict.fromkeys([*plot.label_sides, *_LABEL_SIDES]))
    place = {
        "type": "label",
        "size": {"signal": f"[width + {_RIGHT_MARGIN}, height]"},
        "sort": {"field": "fontSize", "order": "descending"},
        "anchor": sides * len(_LABEL_OFFSETS),
        "offset": [offset for offset in _LABEL_OFFSETS for _ in sides],
    }
    return {
        "name": "placed",
        "source": ["labels", *obstacles],
        "transform": [
            *({"type": "formula", "as": name, "expr": expr} for name, expr in fields.items()),
            {"type": "filter", "expr": in_view},
            place,
            {"type": "filter", "expr": "datum.text && datum.opacity"},
        ],
    }


def _text_mark(*, halo: bool) -> Json:
    """A white outline under the text keeps it legible where it crosses a line."""
    update: Json = {name: {"field": name} for name in ("text", "x", "y", "align", "baseline")}
    update["fill"] = {"field": "colour"}
    if halo:
        update |= _constants({"stroke": "white", "strokeWidth": 4.5, "strokeJoin": "round"})
    return {
        "type": "text",
        "name": "halos" if halo else "labels_shown",
        "from": {"data": "placed"},
        "aria": not halo,
        "interactive": False,
        "encode": {"update": update},
    }


def _lookup(name: str, values: list[Any]) -> Json:
    return {"name": name, "type": "ordinal", "domain": list(range(len(values))), "range": values}


def _scales(name: str, axis: Axis, extent: str) -> list[Json]:
    scale = {
        "name": name,
        "type": "log" if axis.log else "linear",
        "domain": _rounded(np.array([axis.low, axis.high]), axis),
        "zero": False,
        "reverse": axis.reverse,
        "range": extent,
    }
    if axis.names:
        return [scale, _lookup(f"{name}Names", list(map(_shortened, axis.names)))]
    return [scale]


def _axis(name: str, axis: Axis) -> Json:
    spec: Json = {"scale": name, "title": axis.title}
    if axis.names:
        labels = {"update": {"text": {"scale": f"{name}Names", "field": "value"}}}
        return spec | {"values": list(range(len(axis.names))), "encode": {"labels": labels}}
    text, encode = axis.unit.tick.format(v="datum.value"), {}
    if axis.log and axis.low and axis.high:
        # Vega puts nine ticks in each decade, of which a wide axis shows only the roundest.
        digits = next(it for most, it in _LOG_TICK_DIGITS.items() if axis.high / axis.low <= most)
        is_round = f'test(/^[{digits}]/, format(datum.value, "e"))'
        text = f'{is_round} ? ({text}) : ""'
        encode["grid"] = {"update": {"opacity": {"signal": f"+{is_round}"}}}
    encode["labels"] = {"update": {"text": {"signal": text}}}
    spacing = {"tickCount": 6 if axis.log else 4, "labelOverlap": True, "labelSeparation": 6}
    return spec | spacing | {"grid": True, "encode": encode}


def _legend_key(layer: Layer) -> Json:
    style = layer.style
    key = {"fill": style.colour, "stroke": style.colour, "strokeDash": [], "size": 70, "opacity": 1}
    key["text"] = _shortened(layer.name)
    if isinstance(layer, Dots):
        return key | {"shape": style.shape} | ({"fill": "white"} if style.hollow else {})
    if isinstance(layer, Band | Boxes):
        return key | {"shape": "square", "size": 120, "opacity": 0.3 if type(layer) is Band else 1}
    if isinstance(layer, Hatch):
        return key | {"shape": _STRIPES, "size": 140}
    return key | {"shape": "stroke", "strokeDash": style.dash, "size": 400}


def _legend(keys: list[Json], left: float) -> Json:
    entry = 36 + _LETTER_WIDTH * max(len(key["text"]) for key in keys)
    looks = {name: {"signal": f'data("keys")[datum.index].{name}'} for name in keys[0]}
    del looks["size"]
    text = {"text": looks.pop("text")}
    return {
        "size": "keySizes",
        "orient": "none",
        "legendX": -left,
        "legendY": {"signal": "height + 48"},
        "direction": "horizontal",
        "columns": {"signal": f"max(1, floor(room / {entry}))"},
        "columnPadding": 12,
        "clipHeight": 15,
        "symbolStrokeWidth": 1.75,
        "encode": {"symbols": {"update": looks}, "labels": {"update": text}},
    }


# Charts


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str = field(repr=False)
    """How to read it."""
    views: Mapping[str, Plot] = field(repr=False)
    """One plot for each position of the chart's switch. The first is the one shown."""

    @classmethod
    def of(cls, name: str, title: str, caption: str, plot: Plot) -> "Chart":
        """A chart with no switch."""
        return cls(name, title, caption, {name: plot})

    def view(self, name: str) -> "Chart":
        """The chart at one position of its switch."""
        if name not in self.views:
            raise unknown_name("view", name, self.views)
        title = self.title if len(self.views) == 1 else f"{self.title}: {name}"
        return replace(self, title=title, views={name: self.views[name]})

    def to_vega(self) -> Json:
        """The Vega specification of the first view."""
        name, plot = next(iter(self.views.items()))
        return vega_spec(plot, self.view(name).title)

    def specs(self) -> list[Json]:
        """Each view's specification for a page, whose script holds the config that they share."""
        return [self.view(name).to_vega() | {"config": {}} for name in self.views]

    def to_svg(self) -> str:
        return vl_convert.vega_to_svg(self.to_vega(), allowed_base_urls=[])

    def save(self, path: FilePath) -> None:
        """Write SVG, PNG or PDF, as the file's name says."""
        match Path(path).suffix.lower():
            case ".svg":
                write_output(path, self.to_svg())
            case ".png":
                write_output(path, vl_convert.svg_to_png(self.to_svg(), scale=2))
            case ".pdf":
                write_output(path, vl_convert.svg_to_pdf(self.to_svg()))
            case _:
                raise messages.unknown_chart_format(str(path))

    def _repr_svg_(self) -> str:
        return self.to_svg()


@dataclass(frozen=True)
class Figure:
    """A number that a page shows large, under its answer."""

    label: str
    value: str
    detail: str
