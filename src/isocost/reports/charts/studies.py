"""A study's runs, its checks, and the charts of what it found."""

from collections.abc import Iterator
from dataclasses import replace

from isocost.reports.chart import Chart
from isocost.reports.charts.common import PARAMS, TOKENS, column
from isocost.reports.charts.comparisons import comparison_charts
from isocost.reports.charts.fits import fit_charts
from isocost.reports.charts.speeds import calibration_charts
from isocost.reports.drawing.layers import Dots, Plot
from isocost.reports.drawing.styles import series
from isocost.studies.result import StudyResult


def study_charts(study: StudyResult) -> Iterator[Chart | None]:
    if study.comparison:
        yield from comparison_charts(study.comparison)
    if study.fit:
        yield from fit_charts(study.fit)
    yield _design(study)
    if study.calibration:
        yield from calibration_charts(study.calibration)


def _design(study: StudyResult) -> Chart | None:
    layers = []
    for index, role in enumerate(("main", "sweep", "check")):
        for waiting in (False, True):
            runs = [
                it for it in study.runs if it.role == role and (it.status == "finished") != waiting
            ]
            where = column(runs, "params"), column(runs, "tokens")
            style, name = replace(series(index), hollow=waiting), role + ", not finished" * waiting
            layers += [Dots(*where, style=style, name=name, tips=[it.name for it in runs])] * bool(
                runs
            )
    caption = "Each dot is one run, or several that differ in rate, seed or shape."
    return (
        Chart.of("design", "The study's runs", caption, Plot(PARAMS, TOKENS, layers))
        if layers
        else None
    )
