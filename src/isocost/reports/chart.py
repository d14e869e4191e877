"""A chart, as pages, notebooks and image files show it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import vl_convert

from isocost.errors import InputError, unknown_name
from isocost.files import FilePath, write_output
from isocost.reports.drawing.layers import Plot
from isocost.reports.drawing.spec import vega_spec

_PNG_SCALE = 2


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

    def to_vega(self) -> dict[str, Any]:
        """The Vega specification of the first view."""
        name, plot = next(iter(self.views.items()))
        return vega_spec(plot, self.view(name).title)

    def specs(self) -> list[dict[str, Any]]:
        return [self.view(name).to_vega() for name in self.views]

    def to_svg(self) -> str:
        return vl_convert.vega_to_svg(self.to_vega(), allowed_base_urls=[])

    def save(self, path: FilePath) -> None:
        """Write SVG, PNG or PDF, as the file's name says."""
        match Path(path).suffix.lower():
            case ".svg":
                write_output(path, self.to_svg())
            case ".png":
                write_output(path, vl_convert.svg_to_png(self.to_svg(), scale=_PNG_SCALE))
            case ".pdf":
                write_output(path, vl_convert.svg_to_pdf(self.to_svg()))
            case _:
                raise InputError(f"Cannot tell a format from {path}. End it in .svg, .png or .pdf.")

    def _repr_svg_(self) -> str:
        return self.to_svg()


@dataclass(frozen=True)
class Figure:
    """A number that a page shows large, under its answer."""

    label: str
    value: str
    detail: str


def slug(title: str) -> str:
    """A title as the name of a file."""
    return "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:60] or "table"
