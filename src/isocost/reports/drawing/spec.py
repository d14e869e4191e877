"""A plot as a Vega specification, which browsers and vl-convert both draw.

Positions are worked out here, as shares of the plot, so that labels can be kept apart and dense
data thinned. The page sets the signal `room` to the pixels that the chart may be wide.
"""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

from isocost.reports.drawing.axes import Scale
from isocost.reports.drawing.labels import FONT_PIXELS, place, shortened, text_pixels
from isocost.reports.drawing.layers import Band, Boxes, Dots, Hatch, Layer, Plot, Span
from isocost.reports.drawing.marks import Json, Placed, constants, coordinates
from isocost.reports.drawing.styles import FAINT, GREY, INK

SAVED_PIXELS = 640
_ROOMS = np.array([300, 420, SAVED_PIXELS, 1100])
_SAVED_PADDING = 12
_RIGHT_MARGIN = 20
_MOST_IN_LEGEND = 16
_FONT = "Helvetica, Arial, 'Liberation Sans', sans-serif"
_STRIPES = "M-1,0L0,-1M-1,1L1,-1M0,1L1,0"

_CONFIG = {
    "axis": {
        "labelFont": _FONT,
        "titleFont": _FONT,
        "labelFontSize": FONT_PIXELS,
        "titleFontSize": FONT_PIXELS,
        "labelColor": GREY,
        "titleColor": INK,
        "titleFontWeight": "normal",
        "gridColor": "#e9edf0",
        "domainColor": FAINT,
        "ticks": False,
        "labelPadding": 6,
    },
    "legend": {"labelFont": _FONT, "labelFontSize": FONT_PIXELS, "labelColor": INK},
    "text": {"font": _FONT, "fontSize": FONT_PIXELS, "baseline": "middle"},
    "title": {"font": _FONT, "fontSize": 15, "color": INK, "anchor": "start", "offset": 12},
}


def vega_spec(plot: Plot, title: str) -> Json:
    scales = _scales(plot)
    ticks = {name: list(map(shortened, scale.ticks.values())) for name, scale in scales.items()}
    left = max(map(text_pixels, ticks["y"]), default=0) + 8
    layers = [Placed.on(layer, scales) for layer in plot.layers]
    labels = [label for layer in reversed(layers) for label in layer.labels()]
    data = {f"layer{index}": layer.rows(plot) for index, layer in enumerate(layers)}
    marks = [layer.mark(name) for layer, name in zip(layers, data, strict=True)]
    ink = np.concatenate([np.empty((2, 0)), *(layer.ink() for layer in layers if labels)], axis=1)
    data["labels"] = place(labels, ink, _ROOMS - left - _RIGHT_MARGIN, plot.height, _RIGHT_MARGIN)
    named = {layer.name: layer for layer in plot.layers if layer.name}
    keys = data["keys"] = list(map(_key, named.values()))[:_MOST_IN_LEGEND]
    return {
        "$schema": "https://vega.github.io/schema/vega/v6.json",
        "description": f"{title}: {plot.y.title} against {plot.x.title}",
        "title": {"text": textwrap.wrap(title, 75)},
        "background": "white",
        "padding": _SAVED_PADDING,
        "height": plot.height,
        "signals": [
            {"name": "room", "value": SAVED_PIXELS},
            {"name": "width", "update": f"room - {left + _RIGHT_MARGIN}"},
        ],
        "data": [{"name": name, "values": rows} for name, rows in data.items()],
        "scales": [
            {"name": "x", "domain": [0, 1], "range": "width"},
            {"name": "y", "domain": [0, 1], "range": "height"},
            *(_lookup(f"{name}Ticks", _spots(scales[name]), ticks[name]) for name in scales),
            _lookup("keySizes", range(len(keys)), [key["size"] for key in keys]),
        ],
        "axes": _axes(plot, scales, left),
        "legends": [_legend(keys, left)] if keys else [],
        "marks": [*marks, _text_mark(halo=True), _text_mark(halo=False)],
        "config": _CONFIG,
    }


def _scales(plot: Plot) -> dict[str, Scale]:
    """Each axis spans the data that the other's limits leave in view."""
    points = [np.empty((2, 0))]
    for layer in plot.layers:
        if layer.framed:
            points += np.split(
                np.array(list(coordinates(layer).values())), 1 + isinstance(layer, Span)
            )
    x, y = np.concatenate(points, axis=1)
    across, up = plot.y.admits(y) | np.isinf(y), plot.x.admits(x) | np.isinf(x)
    return {"x": plot.x.fitted(x[across]), "y": plot.y.fitted(y[up])}


def _spots(scale: Scale) -> list[float]:
    return scale.share(np.array(list(scale.ticks))).round(4).tolist()


def _lookup(name: str, keys: Iterable[float], values: list[Any]) -> Json:
    return {"name": name, "type": "ordinal", "domain": list(keys), "range": values}


def _axes(plot: Plot, scales: dict[str, Scale], left: float) -> list[Json]:
    across, up = (
        {
            "scale": name,
            "values": _spots(scales[name]),
            "title": axis.title,
            "grid": not axis.names,
            "encode": {"labels": {"update": {"text": {"scale": f"{name}Ticks", "field": "value"}}}},
        }
        for name, axis in (("x", plot.x), ("y", plot.y))
    )
    across |= {"orient": "bottom", "labelOverlap": True, "labelSeparation": 6, "titlePadding": 8}
    # The title lies flat above the axis, where it is easier to read and costs no width.
    flat = {"titleAngle": 0, "titleAlign": "left", "titleX": -left, "titleY": -10}
    return [across, up | flat | {"orient": "left", "domain": False}]


def _key(layer: Layer) -> Json:
    """How a layer looks in the legend."""
    style = layer.style
    key = {"fill": style.colour, "stroke": style.colour, "strokeDash": [], "size": 70, "opacity": 1}
    key["text"] = shortened(layer.name)
    if isinstance(layer, Dots):
        return key | {"shape": style.shape} | ({"fill": "white"} if style.hollow else {})
    if isinstance(layer, Band | Boxes):
        return key | {"shape": "square", "size": 120, "opacity": 0.3 if type(layer) is Band else 1}
    if isinstance(layer, Hatch):
        return key | {"shape": _STRIPES, "size": 140}
    return key | {"shape": "stroke", "strokeDash": style.dash, "size": 400}


def _legend(keys: list[Json], left: float) -> Json:
    entry = 36 + max(text_pixels(key["text"]) for key in keys)
    looks = {name: {"signal": f"data('keys')[datum.index].{name}"} for name in keys[0]}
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


def _text_mark(*, halo: bool) -> Json:
    """A white outline under the text keeps it legible where it crosses a line."""
    update: Json = {name: {"field": name} for name in ("text", "align", "dx", "dy")}
    update |= {"x": {"scale": "x", "field": "across"}, "y": {"scale": "y", "field": "up"}}
    if halo:
        update |= constants({"stroke": "white", "strokeWidth": 3, "strokeJoin": "round"})
    update["fill"] = {"field": "colour"}
    return {
        "type": "text",
        "name": "halos" if halo else "labels_shown",
        "from": {"data": "labels"},
        "aria": not halo,
        "interactive": False,
        "encode": {"update": update},
    }
