"""A plot as a Vega specification, which browsers and vl-convert both draw.

Positions are worked out here, as shares of the plot, so that labels can be kept apart and dense
data thinned. The page sets the signal `room` to the pixels that the chart may be wide.
"""

import textwrap

import numpy as np

from isocost.reports.drawing.axes import Scale
from isocost.reports.drawing.labels import FONT_PIXELS, place, shortened, text_pixels
from isocost.reports.drawing.layers import Band, Boxes, Dots, Hatch, Layer, Plot
from isocost.reports.drawing.marks import Json, Placed, constants, coordinates
from isocost.reports.drawing.styles import FAINT, GREY, INK

SAVED_PIXELS = 640
_ROOMS = np.array([300, 420, SAVED_PIXELS, 1100])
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
    scales = {"x": plot.x.fitted(_framed(plot, "x")), "y": plot.y.fitted(_framed(plot, "y"))}
    ticks = {name: list(map(shortened, scale.ticks.values())) for name, scale in scales.items()}
    left = max(map(text_pixels, ticks["y"]), default=0) + 8
    layers = [Placed.on(layer, scales) for layer in plot.layers]
    labels = [label for layer in reversed(layers) for label in layer.labels()]
    data = {f"layer{index}": layer.rows(plot) for index, layer in enumerate(layers)}
    marks = [layer.mark(name) for layer, name in zip(layers, data, strict=True)]
    data["labels"] = place(labels, _ROOMS - left - _RIGHT_MARGIN, plot.height)
    keys = list({it.name: it for it in plot.layers if it.name}.values())[:_MOST_IN_LEGEND]
    return {
        "$schema": "https://vega.github.io/schema/vega/v6.json",
        "description": f"{title}: {plot.y.title} against {plot.x.title}",
        "title": {"text": textwrap.wrap(title, 75)},
        "background": "white",
        "padding": 2,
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
            *_legend_scales(keys),
        ],
        "axes": _axes(plot, scales, left),
        "legends": [_legend(keys, left)] if keys else [],
        "marks": [*marks, _text_mark(halo=True), _text_mark(halo=False)],
        "config": _CONFIG,
    }


def _framed(plot: Plot, axis: str) -> np.ndarray:
    each = (coordinates(layer).items() for layer in plot.layers if layer.framed)
    return np.concatenate([[], *(v for items in each for name, v in items if name[0] == axis)])


def _spots(scale: Scale) -> list[float]:
    return scale.share(np.array(list(scale.ticks))).round(4).tolist()


def _lookup(name: str, keys: list[float] | list[int], values: list[object] | list[str]) -> Json:
    return {"name": name, "type": "ordinal", "domain": keys, "range": values}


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
    if isinstance(layer, Dots):
        return key | {"shape": style.shape} | ({"fill": "white"} if style.hollow else {})
    if isinstance(layer, Band | Boxes):
        return key | {"shape": "square", "size": 120, "opacity": 0.3 if type(layer) is Band else 1}
    if isinstance(layer, Hatch):
        return key | {"shape": _STRIPES, "size": 140}
    return key | {"shape": "stroke", "strokeDash": style.dash, "size": 400}


def _legend_scales(layers: list[Layer]) -> list[Json]:
    keys = [_key(layer) | {"text": shortened(layer.name)} for layer in layers]
    indexes = list(range(len(keys)))
    channels = keys[0] if keys else ()
    return [_lookup(f"{name}Key", indexes, [key[name] for key in keys]) for name in channels]


def _legend(layers: list[Layer], left: float) -> Json:
    entry = 36 + max(text_pixels(shortened(layer.name)) for layer in layers)
    looks = {name: {"scale": f"{name}Key", "field": "value"} for name in _key(layers[0])}
    return {
        "shape": "shapeKey",
        "orient": "none",
        "legendX": -left,
        "legendY": {"signal": "height + 48"},
        "direction": "horizontal",
        "columns": {"signal": f"max(1, floor(room / {entry}))"},
        "columnPadding": 12,
        "symbolSize": 400,
        "clipHeight": 15,
        "symbolStrokeWidth": 1.75,
        "encode": {
            "symbols": {"update": looks},
            "labels": {"update": {"text": {"scale": "textKey", "field": "value"}}},
        },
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
