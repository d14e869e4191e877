"""The best size by the two routes that assume no form: IsoFLOP valleys and the envelope."""

from dataclasses import replace

from isocost.errors import unknown_name
from isocost.laws.allocation import Allocator
from isocost.laws.audit import audit_runs
from isocost.laws.envelope import find_curves, find_reigns
from isocost.laws.fitting import law_of
from isocost.laws.forecaster import FORECAST_FORMS, forecast
from isocost.laws.isoflop import find_valleys
from isocost.laws.optima import Route, allocator_through, envelope_optima, valley_optima
from isocost.laws.points import Counting
from isocost.laws.tabulated import sample_of
from isocost.runs.run_table import RunTable


def route_allocator(table: RunTable, route: Route, *, counting: Counting = "total") -> Allocator:
    """The route's rule for the best size, and the loss along its optima."""
    audit = audit_runs(table)
    sample = sample_of(audit.runs, counting)
    if route == "isoflop":
        optima, spread = valley_optima(find_valleys(audit.runs, sample))
    elif route == "envelope":
        optima, spread = envelope_optima(find_reigns(find_curves(table.points, audit.runs, sample)))
    else:
        raise unknown_name("route", route, ("isoflop", "envelope"))
    return replace(
        allocator_through(route, optima, spread),
        counting=counting,
        frontier=law_of(forecast(optima, FORECAST_FORMS["forecaster"]), optima),
        warnings=audit.warnings,
    )
