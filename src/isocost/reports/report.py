"""A result as one page that works offline."""

import base64
import hashlib
import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from isocost.files import FilePath, write_output
from isocost.reports.assets import page_script, page_style, templates
from isocost.reports.chart import Chart, Figure, slug
from isocost.reports.charts.catalogue import charts_of
from isocost.reports.sheet import Sheet
from isocost.results import Notes, Result, Summary


@dataclass(frozen=True, repr=False)
class Report:
    """The answer, then charts, evidence, assumptions, and the command that made it."""

    summary: Summary
    figures: tuple[Figure, ...]
    charts: Mapping[str, Chart]
    warnings: tuple[str, ...]
    command: str

    @property
    def tables(self) -> dict[str, Sheet]:
        sections = (it for it in self.summary.sections if it.rows and not isinstance(it, Notes))
        return {slug(section.title): Sheet.of(section) for section in sections}

    def to_html(self) -> str:
        script = page_script()
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        page = templates().get_template("report.html")
        return page.render(
            self._content(), style=page_style(), script=script, digest=digest, today=date.today()
        )

    def body_html(self) -> str:
        """The report alone, for a page that already has its script and style."""
        return templates().get_template("body.html").render(self._content())

    def save(self, path: FilePath) -> None:
        write_output(path, self.to_html())

    def _content(self) -> dict[str, Any]:
        sections = [section for section in self.summary.sections if section.rows]
        return {
            "report": self,
            "sections": [(it, None if isinstance(it, Notes) else Sheet.of(it)) for it in sections],
            "slug": slug,
        }

    def __repr__(self) -> str:
        return f"<Report with the charts {list(self.charts)} and the tables {list(self.tables)}>"

    def _repr_html_(self) -> str:
        # In a frame, the page's styles and the notebook's leave each other alone.
        page = html.escape(self.to_html())
        style = "width:100%;height:48rem;border:0"
        return f'<iframe title="Report" srcdoc="{page}" style="{style}"></iframe>'


def make_report(result: Result, overlay: Sequence[object] = ()) -> Report:
    """`overlay` holds more laws for the charts of a plan or a fit."""
    shown = charts_of(result, overlay)
    figures = tuple(each for each in shown if isinstance(each, Figure))
    charts = {each.name: each for each in shown if isinstance(each, Chart)}
    return Report(result.summary(), figures, charts, result.warnings, result.command)
