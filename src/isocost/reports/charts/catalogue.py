"""Which charts a result gets. Only the module that draws its kind is imported."""

from pkgutil import resolve_name

from isocost.reports.chart import Chart
from isocost.results import Result

_DRAWN_BY: dict[str, str] = {}


def charts_of(result: Result) -> list[Chart]:
    """None for a kind of result that has only words and tables."""
    drawn_by = _DRAWN_BY.get(type(result).__name__)
    charts = resolve_name(f"{__package__}.{drawn_by}")(result) if drawn_by else ()
    return [chart for chart in charts if chart is not None]
