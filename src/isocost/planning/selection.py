"""From a request to the chosen candidate, or to a refusal.

The size comes from the search under a law of loss, from the textbook optimum for a FLOP budget, or
from an allocation rule. When no candidate is feasible, each limit is relaxed alone to find the
nearest request that can be met.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np

from isocost.errors import IsocostError, NoAnswerError
from isocost.hardware.serving import serve
from isocost.laws.law import Allocator
from isocost.laws.variables import count_params
from isocost.messages import plans as messages
from isocost.messages import requests
from isocost.messages.plans import Setting
from isocost.planning.costing import CostedCandidates
from isocost.planning.layouts import fixes_gpus, layout_refusal
from isocost.planning.loss_model import LossSamples, with_reserve
from isocost.planning.request import Request
from isocost.planning.search import TOLERANCE, Search, choose
from isocost.planning.search_space import MOST_GPUS, SearchSpace, shorter_runs
from isocost.planning.textbook import flops_for_rule, textbook_plan, tokens_for_flops
from isocost.shapes.shape import textbook_flops
from isocost.units import HOURS_PER_DAY, SECONDS_PER_HOUR

_RULE_ROUNDS = 3

# Relaxing a limit.
_UNLIMITED = 1e15
_RAISES = 12
_TRIES = 4
_ROOM = 1 + 1.5 * TOLERANCE

Attempt = Callable[[Request], object]
"""Plans a request from the start, or raises `UnmetError`."""


@dataclass
class UnmetError(Exception):
    """The search that failed. A rule, a FLOP count or a reserve may have rewritten its request."""

    search: Search
    request: Request

    def least(self, figure: str, **relaxed: Any) -> float | None:
        """Of that figure of `CostedCandidates`, with these changes to the request."""
        measure = attrgetter(figure)
        costed = self.search.explore(replace(self.request, **relaxed), measure)
        entry = costed.least(measure(costed))
        return None if entry is None else float(measure(costed)[entry])


def select(
    space: SearchSpace, request: Request, rule: Allocator | None
) -> tuple[Search, CostedCandidates]:
    """The search that was made, and the plan as a single candidate."""

    def attempt(asked: Request) -> tuple[Search, CostedCandidates]:
        if rule is not None:
            return _by_rule(space, asked, rule)
        search = Search(space)
        return search, (_by_law if asked.flops is None else _for_flops)(search, asked)

    try:
        return attempt(request)
    except UnmetError as unmet:
        raise _refusal(unmet, request, attempt, named=space.named) from None


def _chosen(search: Search, request: Request) -> CostedCandidates:
    plan = choose(search, request)
    if plan is None:
        raise UnmetError(search, request)
    return plan


def answer_if_any(search: Search, request: Request) -> CostedCandidates | None:
    """What `select` would choose by the law, with no refusal worked out."""
    try:
        return _by_law(search, request)
    except (UnmetError, NoAnswerError):
        return None


def _by_law(search: Search, request: Request) -> CostedCandidates:
    def solve(aimed: Request) -> tuple[LossSamples, CostedCandidates]:
        plan = _chosen(search, aimed)
        return plan.loss_samples, plan

    _, plan = with_reserve(request, solve)
    if request.goal != "loss":
        return plan
    enough = search.space.exhausted_loss(request)
    if enough and (plan.loss[0] < enough or _overfits(plan)):
        return choose(search, replace(request, target_loss=enough)) or plan
    return plan


def _overfits(plan: CostedCandidates) -> bool:
    shorter = plan.space.loss_model.loss(plan.size, 0.99 * plan.tokens, plan.batch_tokens)
    return bool(shorter[0] < plan.loss[0])


def _for_flops(search: Search, request: Request) -> CostedCandidates:
    """The named shape or the mixture of the best loss; else the usual one of the textbook size.

    FLOPs alone always favour more experts, so a mixture is planned only where one is asked for.
    """
    space, loss_model = search.space, search.space.loss_model
    by_loss = space.named or request.architecture == "moe"
    shapes = np.flatnonzero(space.has_architecture(request.architecture if by_loss else "dense"))
    if by_loss and not space.named:
        shapes = space.coarse("moe")
    allowed = space.params[shapes] <= (request.most_params or np.inf)
    if request.served_tokens or space.limits_serving:
        allowed &= np.isfinite(space.serving(shapes).dollars_per_token)
    shapes, active = shapes[allowed] if allowed.any() else shapes, space.shapes.active_params
    tokens = tokens_for_flops(request, active)
    if by_loss:
        lengths = shorter_runs(np.maximum(tokens, 1), request.unique_tokens or np.inf)
        losses = loss_model.loss(space.effective_size(shapes), lengths[:, shapes])
        length, place = divmod(int(losses.argmin()), len(shapes))
        shape, tokens = int(shapes[place]), lengths[length]
    else:
        sizes = loss_model.law.params_of(space.arrays)
        textbook = textbook_plan(replace(loss_model, textbook_sparsity=1), request)
        shape = space.nearest(min(textbook.params, sizes[shapes].max()), sizes, shapes)
        spent = replace(request, flops=textbook.flops + textbook.serving_flops)
        tokens = tokens_for_flops(spent, active)
    if tokens[shape] < space.context:
        raise messages.flops_leave_no_sequence(
            space.shapes[shape].name, bool(request.served_tokens)
        )
    _, plan = _for_tokens(space, request, shape, float(tokens[shape]))
    # The alternatives come from `search`, and so the plan is put in its terms.
    plan = replace(plan, space=space, candidates=replace(plan.candidates, shape=np.array([shape])))
    search.explore(plan.same_loss if by_loss else replace(plan.same_loss, architecture="dense"))
    return plan


def _by_rule(
    space: SearchSpace, request: Request, rule: Allocator
) -> tuple[Search, CostedCandidates]:
    sizes = count_params(space.arrays, rule.counting)

    def shape_for(flops: float) -> int:
        size = float(rule.params_for_flops(flops))
        return space.nearest(size, sizes, np.flatnonzero(~space.is_mixture))

    if (flops := flops_for_rule(rule, request)) is not None:
        shape = shape_for(flops)
        return _for_tokens(space, request, shape, flops / textbook_flops(float(sizes[shape]), 1))
    cluster = space.clusters[0]
    gpu_hours = min(
        (request.budget or np.inf) / cluster.price,
        (request.most_gpus or MOST_GPUS) * request.most_hours,
    )
    flops = gpu_hours * SECONDS_PER_HOUR * cluster.textbook_flops_per_s
    # The compute that the money buys depends a little on the size, which depends on the compute.
    for _ in range(_RULE_ROUNDS):
        shape = shape_for(flops)
        search = Search(space.only([space.shapes[shape]]))
        plan = _chosen(search, request)
        flops = textbook_flops(float(sizes[shape]), float(plan.tokens[0]))
    return search, plan


def _for_tokens(
    space: SearchSpace, request: Request, shape: int, tokens: float
) -> tuple[Search, CostedCandidates]:
    search = Search(space.only([space.shapes[shape]]))
    return search, _chosen(search, replace(request, flops=None, target_loss=None, tokens=tokens))


# The nearest request that can be met


def _rounded_up(number: float, digits: int = 3) -> float:
    step = 10.0 ** (math.floor(math.log10(number)) - digits + 1)
    return float(f"{math.ceil(number / step) * step:.{digits}g}")


def _least_budget(unmet: UnmetError, _: Request) -> float | None:
    request, budget = unmet.request, unmet.request.budget
    if budget is None:
        return None
    if request.goal != "loss":
        dollars = unmet.least("dollars", budget=None, soonest=False)
        return dollars and _rounded_up(dollars * _ROOM)
    for _raise in range(_RAISES):
        costed = unmet.search.explore(replace(request, budget=budget))
        if costed.feasible.any():
            return _rounded_up(budget * _ROOM)
        if np.isinf(costed.excess[costed.best]) or costed.hours[costed.best] > request.most_hours:
            break
        budget = max(2 * budget, float(costed.dollars[costed.best]))
    return None


def _hours_of_shortest_run(unmet: UnmetError) -> float | None:
    """A plan for the best loss fills any deadline, so that is raised until some run fits."""
    request = unmet.request
    for _raise in range(_RAISES):
        costed = unmet.search.explore(request)
        if costed.feasible.any():
            return request.most_hours
        hours = float(costed.hours[costed.best])
        if np.isinf(costed.excess[costed.best]) or hours <= request.most_hours:
            break
        request = replace(request, deadline_hours=max(2 * request.most_hours, hours))
    return None


def _least_deadline(unmet: UnmetError, _: Request) -> float | None:
    if unmet.request.goal == "loss":
        hours = _hours_of_shortest_run(unmet)
    else:
        hours = unmet.least("hours", deadline_hours=_UNLIMITED, soonest=True)
    if hours is None:
        return None
    unit = 1 / 60 if hours < 1 else 1 if hours < 2 * HOURS_PER_DAY else HOURS_PER_DAY
    return unit * _rounded_up(hours * _ROOM / unit)


def _fewest_gpus(unmet: UnmetError, _: Request) -> int | None:
    if fixes_gpus(unmet.request.layout):
        return None
    gpus = unmet.request.most_gpus and unmet.least("candidates.gpus", most_gpus=None)
    return int(gpus) if gpus else None


def _fewest_params(unmet: UnmetError, _: Request) -> float | None:
    params = unmet.request.most_params and unmet.least("params", most_params=None)
    return params and _rounded_up(params)


def _fewest_passes(unmet: UnmetError, _: Request) -> float | None:
    request = unmet.request
    tokens = request.most_passes and unmet.least("tokens", most_passes=None)
    passes = tokens and request.epochs(tokens)
    return passes and _rounded_up(passes * _ROOM, 2)


def _lowest_target(unmet: UnmetError, asked: Request) -> float | None:
    aimed = unmet.request
    if aimed.target_loss is None or asked.target_loss is None:
        return None
    loss = unmet.least("loss", target_loss=None, soonest=False, budget=aimed.budget or _UNLIMITED)
    if loss is None:
        return None
    lowest = _rounded_up(loss * 1.0005 + asked.target_loss - aimed.target_loss, 4)
    # The search can miss a loss that only a few shapes reach, so a target that failed is raised.
    return lowest if lowest > asked.target_loss else _rounded_up(asked.target_loss * 1.002, 4)


@dataclass(frozen=True)
class _Limit:
    """A field of the request that can be raised, and the least that it would have to be."""

    setting: str
    field: str
    least: Callable[[UnmetError, Request], float | None]

    def nearest(self, unmet: UnmetError, request: Request, attempt: Attempt) -> float | None:
        """Checked by planning with it, since the change may move the size or the reserve."""
        for _ in range(_TRIES):
            value = self.least(unmet, request)
            if value is None or value <= getattr(request, self.field):
                break
            changes: dict[str, Any] = {self.field: value}
            request = replace(request, **changes)
            try:
                attempt(request)
            except UnmetError as again:
                unmet = again
            else:
                return value
        return None


_LIMITS = (
    _Limit("budget", "budget", _least_budget),
    _Limit("deadline", "deadline_hours", _least_deadline),
    _Limit("gpus", "most_gpus", _fewest_gpus),
    _Limit("max_params", "most_params", _fewest_params),
    _Limit("max_passes", "most_passes", _fewest_passes),
)
_TARGET = _Limit("target_loss", "target_loss", _lowest_target)


def _works(attempt: Attempt, request: Request) -> bool:
    try:
        attempt(request)
    except UnmetError:
        return False
    return True


def _binding_limits(
    unmet: UnmetError, request: Request, attempt: Attempt
) -> Iterator[tuple[str, float, float | None]]:
    """(setting, value, least value that works) of each binding limit. None drops the setting."""
    timed = replace(request, deadline_hours=request.most_hours)
    for limit in _LIMITS:
        asked = timed if limit.setting == "deadline" else request
        if value := limit.nearest(unmet, asked, attempt):
            is_exact = limit.setting == "gpus" and request.exact_gpus
            yield "exact_gpus" if is_exact else limit.setting, getattr(asked, limit.field), value
    if request.global_batch and _works(attempt, replace(request, global_batch=None)):
        yield *request.batch_setting, None
    if request.confidence > 0.5 and _works(attempt, replace(request, confidence=0.5)):
        yield "confidence", request.confidence, None


def _why_nothing_runs(unmet: UnmetError) -> IsocostError | None:
    """Where no candidate has a layout: the reason for the likeliest one, in each phase in turn."""
    search, request, space = unmet.search, unmet.request, unmet.search.space
    is_constrained = space.layout or space.later_phases or request.exact_gpus
    if not is_constrained or search.costed(request).candidates.tokens_per_s.any():
        return None
    counts, shapes = search.counts(0, request), space.coarse(space.architectures(request)[0])
    rough = search.rough(0, shapes, counts[-1:] if request.most_gpus else counts, request)
    likeliest = rough.single(rough.best)
    shape, gpus = space.shapes[likeliest.shape], likeliest.candidates.gpus[0]
    setups = [each.setup for each in space.clusters]
    first = space.context, int(gpus), request.global_batch, setups, space.layout
    if refusal := layout_refusal(shape, *first):
        return refusal if space.layout or request.exact_gpus else None
    for phase in space.later_phases:
        assert phase.context is not None
        later = phase.context, int(gpus), phase.global_batch, setups, phase.layout
        if refusal := layout_refusal(shape, *later):
            return requests.no_layout_for_phase(phase.name, phase.context, refusal.diagnostic)
    return None


def _refusal(unmet: UnmetError, request: Request, attempt: Attempt, *, named: bool) -> IsocostError:
    """`named` is whether the user chose the models."""
    space = unmet.search.space
    serves = request.served_tokens or space.limits_serving
    shapes = space.coarse(request.architecture)
    if serves and np.isinf(space.serving(shapes).dollars_per_token).all():
        # Raises the serving model's own refusal, which names the limit.
        cluster, smallest = space.clusters[0], shapes[space.params[shapes].argmin()]
        serve(space.shapes[smallest], space.traffic, cluster.gpu, cluster.price)
    if refusal := _why_nothing_runs(unmet):
        return refusal
    binding = list(_binding_limits(unmet, request, attempt))
    remedies: list[Setting] = [(setting, least) for setting, _, least in binding]
    if loss := _TARGET.nearest(unmet, replace(request, reference=None), attempt):
        remedies.append((_TARGET.setting, loss))
    has_reference = request.reference is not None
    if binding:
        limits = [(setting, value) for setting, value, _ in binding]
        default_deadline = request.deadline_hours is None
        return messages.no_plan_within_limits(limits, remedies, default_deadline, has_reference)
    if not remedies and not unmet.search.costed(unmet.request).candidates.tokens_per_s.any():
        return messages.no_plan_fits_in_memory(space.context, bool(request.most_gpus))
    others = {
        "serve": request.served_tokens,
        "serving_limits": space.limits_serving,
        "unique_tokens": request.unique_tokens,
        "max_passes": request.most_passes,
        "max_params": request.most_params,
        "models": named,
        "budget": request.budget,
        "exact_gpus" if request.exact_gpus else "gpus": request.most_gpus,
        "phase": request.phases,
        **space.layout,
    }
    given = [limit for limit, value in others.items() if value]
    return messages.no_plan_within_joint_limits(given, request.most_hours, remedies, has_reference)
