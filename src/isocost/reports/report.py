"""A result as one page that works offline, with its tables as CSV."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cache
from importlib.resources import files
from pkgutil import resolve_name
from typing import Any

import jinja2
import platformdirs
import vl_convert

from isocost.errors import InputError
from isocost.files import FilePath, write_atomically, write_output
from isocost.messages import reports as messages
from isocost.reports.chart import VEGA_CONFIG, Chart, Figure
from isocost.reports.tables import CsvTable
from isocost.results import BillTable, Commands, Facts, Notes, Result, Section, Summary, Table

_CREDIT = "/* Vega: © University of Washington Interactive Data Lab, BSD 3-Clause licence */\n"
_EXPORTS = "window.vegaEmbed = vegaEmbed;"
_FIRST_SCREEN_ORDER = (BillTable, Notes, Facts, Table, Commands)
_BRIEF_ROWS = 8
_WITH_LAWS = {
    "Plan": "plans:plan_charts",
    "PricedPlan": "plans:plan_charts",
    "Fit": "laws:fit_charts",
}
_DRAWN_BY = _WITH_LAWS | {
    "GroupPlans": "groups:group_plan_charts",
    "Comparison": "curves:comparison_charts",
    "ModelSpeeds": "speeds:model_speed_charts",
    "TableSpeeds": "speeds:table_speed_charts",
    "Calibration": "speeds:calibration_charts",
    "ServedModel": "serving:served_model_charts",
    "ServedTable": "serving:served_table_charts",
    "ServingCalibration": "speeds:calibration_charts",
    "Benchmark": "speeds:bench_charts",
    "Tasks": "tuning:task_charts",
    "Rates": "tuning:rate_charts",
    "StudyResult": "studies:study_charts",
    "Tracking": "tracking:tracking_charts",
    "RunListing": "curves:listing_charts",
}


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("isocost.reports", "web"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


@cache
def page_style() -> str:
    return _read("page.css")


@cache
def page_script() -> str:
    """Vega, and the code that draws and saves a page's charts."""
    config = f"const VEGA_CONFIG = {json.dumps(VEGA_CONFIG)};"
    return "\n".join([_CREDIT + _vega(), config, _read("charts.js")])


def _read(name: str) -> str:
    return (files("isocost.reports") / "web" / name).read_text(encoding="utf-8")


def _vega() -> str:
    """Bundling takes longer than all the rest of a report, so the bundle is kept."""
    kept = platformdirs.user_cache_path("isocost") / f"embed-{vl_convert.get_vega_version()}.js"
    with suppress(OSError):
        return kept.read_text(encoding="utf-8")
    # The bundle's own names are global unless it is wrapped.
    bundle = f"(() => {{{vl_convert.javascript_bundle(_EXPORTS)}\n}})();"
    with suppress(InputError, OSError):
        write_atomically(kept, bundle)
    return bundle


@dataclass(frozen=True, repr=False)
class Report:
    """The answer and any bill, then charts, evidence, assumptions, and the command that made it."""

    summary: Summary
    figures: tuple[Figure, ...]
    charts: Mapping[str, Chart]
    warnings: tuple[str, ...]
    command: str
    source: str = ""
    """The law and the files behind the answer, for a reader who did not type the command."""
    lead: tuple[Section, ...] = ()
    """Shown before all other sections."""

    @property
    def tables(self) -> dict[str, CsvTable]:
        sections = (*self.summary.sections, *self.summary.details)
        tables = (it for it in sections if it.rows and not isinstance(it, Notes))
        return {_slug(section.title): CsvTable.of(section) for section in tables}

    def to_html(self) -> str:
        script = page_script() if self.charts else _read("charts.js")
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
        """The charts follow a first screen with details behind it, or a brief first section."""
        sections = [section for section in self.summary.sections if section.rows]
        details = [section for section in self.summary.details if section.rows]
        if details:
            sections.sort(key=lambda it: _FIRST_SCREEN_ORDER.index(type(it)))
        else:
            is_brief = (isinstance(it, Notes) or len(it.rows) <= _BRIEF_ROWS for it in sections)
            leading = int(next(is_brief, False))
            sections, details = sections[:leading], sections[leading:]
        return {
            "report": self,
            "before_charts": [
                *(_card(it, is_wide=True) for it in self.lead),
                *(_card(it, is_wide=not self.summary.details) for it in sections),
            ],
            "after_charts": [_card(it, is_wide=not isinstance(it, Facts)) for it in details],
            "slug": _slug,
        }

    def __repr__(self) -> str:
        return f"<Report with the charts {list(self.charts)} and the tables {list(self.tables)}>"

    def _repr_html_(self) -> str:
        # In a frame, the page's styles and the notebook's leave each other alone.
        page = html.escape(self.to_html())
        style = "width:100%;height:48rem;border:0"
        return f'<iframe title="Report" srcdoc="{page}" style="{style}"></iframe>'


def _card(section: Section, *, is_wide: bool) -> tuple[Section, CsvTable | None, str, bool]:
    """The arguments of the template's `section_card`."""
    csv = None if isinstance(section, Notes) else CsvTable.of(section)
    return section, csv, type(section).__name__.lower(), is_wide


def make_report(result: Result, overlay: Sequence[object] = ()) -> Report:
    """`overlay` holds more laws for the charts of a plan or a fit."""
    shown = _charts_of(result, overlay)
    figures = tuple(each for each in shown if isinstance(each, Figure))
    charts = {each.name: each for each in shown if isinstance(each, Chart)}
    return Report(result.summary(), figures, charts, result.warnings, result.command)


def _charts_of(result: Result, overlay: Sequence[object] = ()) -> list[Chart | Figure]:
    """Only the module that draws this kind of result is imported. Some kinds have no charts."""
    kind = type(result).__name__
    if overlay and kind not in _WITH_LAWS:
        raise messages.overlay_without_laws()
    if kind not in _DRAWN_BY:
        return []
    draw = resolve_name(f"{__package__}.charts.{_DRAWN_BY[kind]}")
    return list(filter(None, draw(result, overlay) if overlay else draw(result)))


def _slug(title: str) -> str:
    """A title as the name of a file."""
    return "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:60] or "table"


def notebook_html(result: Result) -> str:
    return make_report(result)._repr_html_()
