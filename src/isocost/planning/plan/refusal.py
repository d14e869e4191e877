"""For a request that nothing meets: the limit that binds, and the nearest request that works."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from isocost.errors import NoAnswerError
from isocost.hardware.serving import serve
from isocost.planning.plan.request import Request
from isocost.planning.plan.search import TOLERANCE, Search
from isocost.planning.plan.trials import Trials
from isocost.shapes.arrays import FloatArray
from isocost.units import HOURS_PER_DAY, format_count

_UNLIMITED = 1e15
_BUDGET_RAISES = 12


def _rounded_up(number: float, digits: int = 3) -> float:
    step = 10 ** (math.floor(math.log10(number)) - digits + 1)
    return math.ceil(number / step) * step


def _duration(hours: float) -> str:
    return f"{hours / HOURS_PER_DAY:.3g}d" if hours >= 2 * HOURS_PER_DAY else f"{hours:.3g}h"


def _least(
    search: Search, relaxed: Request, measure: Callable[[Trials], FloatArray]
) -> float | None:
    trials = search.explore(relaxed)
    entry = trials.least(measure(trials))
    return None if entry is None else float(measure(trials)[entry])


def _least_budget(search: Search, request: Request) -> float | None:
    assert request.budget is not None
    if request.goal != "loss":
        return _least(search, replace(request, budget=None, soonest=False), lambda it: it.dollars)
    budget = request.budget
    for _ in range(_BUDGET_RAISES):
        trials = search.explore(replace(request, budget=budget))
        if trials.feasible.any():
            return budget
        if np.isinf(trials.excess[trials.best]) or trials.hours[trials.best] > request.most_hours:
            break
        budget = max(2 * budget, float(trials.dollars[trials.best]))
    return None


def _remedies(search: Search, request: Request) -> Iterator[tuple[str, str]]:
    """Each limit that rules the request out, with the least change to it alone that works."""
    room = 1 + 1.5 * TOLERANCE
    if request.budget is not None and (dollars := _least_budget(search, request)):
        yield (
            f"--budget {format_count(request.budget)}",
            f"--budget {format_count(_rounded_up(dollars * room))}",
        )
    unhurried = replace(request, deadline_hours=_UNLIMITED, soonest=request.goal != "loss")
    hours = _least(search, unhurried, lambda it: it.hours)
    if hours and hours > request.most_hours:
        name = "--deadline" if request.deadline_hours else "the default deadline of"
        yield f"{name} {_duration(request.most_hours)}", f"--deadline {_duration(hours * room)}"
    if request.most_gpus:
        gpus = _least(search, replace(request, most_gpus=None), lambda it: it.offers.gpus)
        if gpus and gpus > request.most_gpus:
            yield f"--gpus {request.most_gpus}", f"--gpus {gpus:.0f}"
    if request.most_params:
        params = _least(search, replace(request, most_params=None), lambda it: it.params)
        if params and params > request.most_params:
            nearest = format_count(_rounded_up(params))
            yield f"--max-params {format_count(request.most_params)}", f"--max-params {nearest}"
    if request.global_batch and search.explore(replace(request, global_batch=None)).feasible.any():
        yield f"--global-batch {request.global_batch}", "no --global-batch"
    if request.target_loss is not None:
        open_ended = replace(
            request, target_loss=None, soonest=False, budget=request.budget or _UNLIMITED
        )
        loss = _least(search, open_ended, lambda it: it.loss)
        if loss and loss > request.target_loss:
            yield "", f"--target-loss {_rounded_up(loss * 1.0005, 4):.4g}"


def refusal(search: Search, request: Request) -> NoAnswerError:
    market = search.market
    serves = request.served_tokens or market.limits_serving
    if serves and np.isinf(market.serving_dollars_per_token).all():
        fleet = market.fleets[0]
        serve(market.shapes[int(market.params.argmin())], market.traffic, fleet.gpu, fleet.price)
    remedies = list(_remedies(search, request))
    binding = [limit for limit, _ in remedies if limit]
    if not binding:
        others = {
            "the limits on serving": market.limits_serving,
            "--unique-tokens": request.unique_tokens,
            "--max-params": request.most_params,
            "the models named": market.named,
            "--budget": request.budget,
            "--gpus": request.most_gpus,
            f"a deadline of {_duration(request.most_hours)}": True,
        }
        binding = [limit for limit, given in others.items() if given]
    fix = (
        f"The nearest request that works has {', or '.join(fix for _, fix in remedies)}."
        if remedies
        else "No one limit is the cause: raise several, or choose a GPU with more memory."
    )
    return NoAnswerError(f"No plan is within {' and '.join(binding)}. {fix}")
