"""The Chinchilla paper's three routes to the best size, side by side."""

from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from isocost.errors import NoAnswerError
from isocost.estimate import Estimate
from isocost.laws.allocation import (
    Allocator,
    best_size,
    best_size_draws,
    best_sizes,
    estimate_from,
)
from isocost.laws.envelope import Reign
from isocost.laws.isoflop import Valley
from isocost.laws.law import Law
from isocost.laws.optima import AHEAD, allocator_through, envelope_optima, valley_optima
from isocost.results import EVIDENCE

_WIDEST_SPAN = 1000


@dataclass(frozen=True)
class RouteAnswer:
    """The exponent of the best size against compute, and that size; or why there is none."""

    exponent: Estimate | None = None
    best_size: Estimate | None = None
    refusal: str | None = None
    allocator: Allocator | None = field(default=None, metadata=EVIDENCE)


@dataclass(frozen=True)
class Agreement:
    flops: float
    routes: dict[str, RouteAnswer]
    agree: bool | None
    """None where fewer than two routes answer."""
    verdict: str


def compare_routes(law: Law, valleys: list[Valley], reigns: list[Reign]) -> Agreement:
    flops = AHEAD * law.fitted_range.flops[1]
    routes = {}
    for route in ("envelope", "isoflop"):
        try:
            optima = envelope_optima(reigns) if route == "envelope" else valley_optima(valleys)
        except NoAnswerError as refusal:
            routes[route] = RouteAnswer(refusal=str(refusal))
            continue
        rule = allocator_through(route, *optima)
        exponent = estimate_from(rule.exponent, np.array(rule.draws)[:, 1])
        routes[route] = RouteAnswer(exponent, best_size(rule, flops), allocator=rule)
    routes["parametric"] = _parametric(law, flops)
    return Agreement(flops, routes, *_verdict(routes))


def _parametric(law: Law, flops: float) -> RouteAnswer:
    if law.size_doubt is not None:
        return RouteAnswer(refusal=law.size_doubt)
    # As in the other routes, the exponent is that over the fitted runs, with no form error.
    exact = replace(law, error=law.error and replace(law.error, bend=0.0, tilt=0.0, drift=0.0))
    most = law.fitted_range.flops[1]
    budgets = min(max(law.fitted_range.flops[0], most / _WIDEST_SPAN), most / AHEAD), most
    reach = np.log(budgets[1] / budgets[0])
    low, high = (np.log(best_size_draws(exact, budget)) for budget in budgets)
    slope = float(np.diff(np.log(best_sizes(law, budgets)))[0] / reach)
    return RouteAnswer(estimate_from(slope, (high - low) / reach), best_size(law, flops))


def _verdict(routes: dict[str, RouteAnswer]) -> tuple[bool | None, str]:
    answers = {name: answer for name, answer in routes.items() if answer.refusal is None}
    if not answers:
        return None, "No route can tell the best size from these runs."
    if len(answers) == 1:
        return None, f"Only the {next(iter(answers))} route answers, so nothing checks it."
    clashes = [
        f"{first} and {second} on the {label}"
        for first, second in combinations(answers, 2)
        for label in ("exponent", "best size")
        if _apart(*(getattr(answers[name], label.replace(" ", "_")) for name in (first, second)))
    ]
    if clashes:
        return False, (
            f"The routes disagree: {'; '.join(clashes)}. Take the span of all of them as the "
            "range of the best size, or run a valley at a larger budget."
        )
    return True, f"The routes agree: their 90% ranges overlap ({', '.join(answers)})."


def _apart(first: Estimate, second: Estimate) -> bool:
    ranges = [(each.low or each.value, each.high or each.value) for each in (first, second)]
    return max(low for low, _ in ranges) > min(high for _, high in ranges)
