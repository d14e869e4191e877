"""Each layer as Vega's data and mark. Users' text is only ever data, never an expression."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from isocost.reports.drawing.axes import Scale
from isocost.reports.drawing.labels import Label
from isocost.reports.drawing.layers import (
    Band,
    Boxes,
    Dots,
    Hatch,
    Layer,
    Line,
    Plot,
    Rules,
    Span,
)
from isocost.reports.drawing.styles import INK, LEGIBLE
from isocost.shapes.arrays import FloatArray

Json = dict[str, Any]

BAND_OPACITY = 0.18
_MOST_DOTS = 1500
_MOST_TIPS = 400
_FAR_OUTSIDE = 20
_HATCH_PIXELS = 8
_INK_POINTS, _FINE_POINTS = 80, 4000


def coordinates(layer: Layer) -> dict[str, FloatArray]:
    """Flat arrays of one length, under the names of Vega's channels."""
    channels = ("x", "y", "x2", "y2") if isinstance(layer, Span) else ("x", "y")
    arrays = np.broadcast_arrays(*(np.asarray(getattr(layer, name), float) for name in channels))
    return {name: each.ravel() for name, each in zip(channels, arrays, strict=True)}


@dataclass(frozen=True)
class Placed:
    """A layer in shares of the plot's width and height."""

    layer: Layer
    shares: dict[str, FloatArray]

    @classmethod
    def on(cls, layer: Layer, scales: dict[str, Scale]) -> "Placed":
        shares = {}
        for name, values in coordinates(layer).items():
            scale = scales[name[0]]
            if isinstance(layer, Span):
                values = values.clip(min(scale.first, scale.last), max(scale.first, scale.last))
            shares[name] = scale.share(values)
        return cls(layer, shares)

    def within(self, margin: float) -> Any:
        return np.all([np.abs(each - 0.5) <= 0.5 + margin for each in self.shares.values()], axis=0)

    def labels(self) -> list[Label]:
        layer = self.layer
        if isinstance(layer, Line | Rules) and layer.label:
            points = self.ink(_FINE_POINTS)
            last = points[:, (np.abs(points - 0.5) <= 0.5 + 1e-9).all(axis=0)][:, -1:]
            colour = LEGIBLE.get(layer.style.colour, layer.style.colour)
            return [Label(layer.label, x, y, colour) for x, y in last.T.tolist()]
        if not isinstance(layer, Dots | Boxes) or not layer.labels:
            return []
        x, y = self.shares["x"], self.shares["y"]
        if isinstance(layer, Boxes):
            x, y = self.shares["x2"], (y + self.shares["y2"]) / 2
        in_view = np.flatnonzero(self.within(1e-9)).tolist()
        return [Label(layer.labels[i], x[i], y[i], INK) for i in in_view if layer.labels[i]]

    def ink(self, samples: int = _INK_POINTS) -> FloatArray:
        """Points along the marks, (across, up), which labels keep off where they can."""
        points = np.array([self.shares["x"], self.shares["y"]])
        if isinstance(self.layer, Rules | Boxes):
            ends = np.array([self.shares["x2"], self.shares["y2"]])
            points = np.linspace(points, ends, samples // 2, axis=-1).reshape(2, -1)
        elif isinstance(self.layer, Line) and points.size:
            count = points.shape[1]
            along = np.linspace(0, count - 1, samples)
            points = np.array([np.interp(along, range(count), each) for each in points])
        elif not isinstance(self.layer, Dots):
            return np.empty((2, 0))
        return points[:, :: 1 + points.shape[1] // (5 * samples)]

    def rows(self, plot: Plot) -> list[Json]:
        """Where a line breaks, the row is empty."""
        is_curve = isinstance(self.layer, Line | Band)
        drawn = self.within(_FAR_OUTSIDE if is_curve else 1e-9)
        kept = np.arange(len(drawn)) if is_curve else np.flatnonzero(drawn)
        if isinstance(self.layer, Dots | Rules):
            kept = self._thinned(kept)
        table = np.array(list(self.shares.values())).T[kept].round(4).tolist()
        rows = [
            dict(zip(self.shares, row, strict=True)) if shown else {}
            for row, shown in zip(table, drawn[kept], strict=True)
        ]
        if isinstance(self.layer, Dots) and len(rows) <= _MOST_TIPS:
            values = coordinates(self.layer)
            for row, i in zip(rows, kept.tolist(), strict=True):
                name = self.layer.tips[i] if self.layer.tips else self.layer.name
                where = f"{plot.x.title}: {plot.x.show(values['x'][i])}\n"
                row["tip"] = f"{name}\n{where}{plot.y.title}: {plot.y.show(values['y'][i])}".strip()
        return rows

    def _thinned(self, kept: Any) -> Any:
        """One dot in each cell of an ever coarser grid, so that outliers stay."""
        cells = 400
        while len(kept) > _MOST_DOTS:
            across, up = ((self.shares[name][kept] * cells).astype(int) for name in "xy")
            kept = kept[np.sort(np.unique(across * (cells + 1) + up, return_index=True)[1])]
            cells = int(cells * 0.8)
        return kept

    def mark(self, data: str) -> Json:
        layer, style = self.layer, self.layer.style
        stroke = {"stroke": style.colour, "strokeWidth": style.width, "strokeDash": style.dash}
        fixed: Json = {"opacity": style.opacity}
        by_row: Json = {name: {"scale": name[0], "field": name} for name in self.shares}
        if isinstance(layer, Line | Band):
            by_row["defined"] = {"signal": "isValid(datum.x)"}
        if isinstance(layer, Dots):
            inner, edge = ("white", style.colour) if style.hollow else (style.colour, "white")
            fixed |= {"fill": inner, "stroke": edge, "strokeWidth": 1.5 if style.hollow else 0.6}
            fixed |= {"shape": style.shape, "size": style.size}
            by_row["tooltip"] = {"field": "tip"}
        elif isinstance(layer, Line | Rules):
            fixed |= stroke | {"strokeJoin": "round"}
        elif isinstance(layer, Band | Boxes):
            fixed |= {
                "fill": style.colour,
                "fillOpacity": BAND_OPACITY if type(layer) is Band else 1,
            }
        mark = {
            "type": _MARK_TYPES[type(layer)],
            "from": {"data": data},
            "clip": isinstance(layer, Line | Band),
            "aria": False,
            "encode": {"update": constants(fixed) | by_row},
        }
        return _hatched(mark, style.colour) if isinstance(layer, Hatch) else mark


_MARK_TYPES: dict[type[Layer], str] = {
    Line: "line",
    Dots: "symbol",
    Band: "area",
    Rules: "rule",
    Boxes: "rect",
    Hatch: "group",
}


def constants(values: Json) -> Json:
    return {name: {"value": value} for name, value in values.items()}


def _hatched(group: Json, colour: str) -> Json:
    """Vega has no patterns, so these are diagonal rules that the group clips."""
    group["encode"]["update"]["clip"] = {"value": True}
    starts = {"start": 0, "stop": {"signal": "width + height"}, "step": _HATCH_PIXELS}
    ends = {
        "x": {"field": "data"},
        "x2": {"signal": "datum.data - height"},
        "y2": {"signal": "height"},
    }
    rules = {"update": constants({"y": 0, "stroke": colour, "strokeWidth": 1}) | ends}
    return group | {
        "data": [{"name": "hatching", "transform": [{"type": "sequence", **starts}]}],
        "marks": [{"type": "rule", "from": {"data": "hatching"}, "aria": False, "encode": rules}],
    }
