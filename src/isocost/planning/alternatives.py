"""Other ways to the plan's loss: other shapes, sparsities and deadlines; and other budgets.

The search prices little but the neighbours of its best candidate. So a few more are priced here, in
one pass, for each point of each comparison.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from isocost.hardware.search import best_of_each
from isocost.planning.architectures import Architectures
from isocost.planning.costing import CostedCandidates
from isocost.planning.request import Request
from isocost.planning.result import Alternatives, BreakEven, Option, RuleOfThumb
from isocost.planning.search import Probe, Search
from isocost.planning.search_space import FEW_SHAPES, Indices, SearchSpace
from isocost.planning.textbook import flops_against_sparsity
from isocost.shapes.arrays import FloatArray, Numbers, take
from isocost.shapes.shape import textbook_flops
from isocost.units import SECONDS_PER_HOUR

_RUNNERS_UP = 3
_TOKENS_PER_PARAM = 20
_NEAR = 0.4
"""In logs: how far a shape may be from the usual ratio, or from 20 tokens a parameter."""
_BUDGET_FACTORS = (1 / 10, 1 / 3, 3, 10)
_MUCH_SMALLER = 0.7
_FRONTIER_LEAST_SAVING = 1.002
_FRONTIER_MOST_COST = 2

# What is priced: the sizes within a factor of the plan's, in steps, and a few for each point.
_SIZES_AROUND, _SIZES_PER_OCTAVE = 4, 3
_DOUBLINGS = 3
_OF_A_COUNT, _OF_A_SIZE, _OF_A_SPARSITY, _OF_A_BUDGET = 2, 2, 3, 4


def find_alternatives(
    search: Search, plan: CostedCandidates, compared: Architectures | None, *, knows_loss: bool
) -> Alternatives:
    """Where the loss is a stand-in that ranks batches, shapes are compared only at one length."""
    (chosen,), named = as_options(plan.central, [0]), search.space.named
    request = plan.same_loss if named else replace(plan.same_loss, architecture=plan.architecture)
    if not knows_loss:
        return _without_loss(search, plan, chosen)
    budgets = [_with_budget_times(factor, request, chosen) for factor in _BUDGET_FACTORS]
    rule_shape = None if named else _shape_at_rule_of_20(search.space, chosen)
    probes = [] if compared is None else list(_shape_probes(compared, plan))
    if compared is not None and compared.search is not search:
        compared.search.probe(*probes)
        probes = []
    search.probe(*probes, *_probes(search, plan, request, budgets, rule_shape))
    by_shape = _cheapest_of_each_shape(search.costed(request)) or [chosen]
    found = Alternatives(
        runners_up=_runners_up(by_shape, chosen, named and len(search.space.shapes) <= FEW_SHAPES),
        rule_of_20=None if rule_shape is None else _rule_of_20(search, plan, rule_shape),
        break_even=_break_even(by_shape, chosen),
        cost_against_time=_cost_against_time(search.costed(replace(request, deadline_hours=None))),
        cost_against_loss=_cost_against_loss(search, budgets, chosen),
        by_shape=tuple(by_shape),
    )
    return found if compared is None else _with_every_shape(found, compared, plan)


def _without_loss(search: Search, plan: CostedCandidates, chosen: Option) -> Alternatives:
    request = replace(plan.same_loss, deadline_hours=None)
    search.probe(_on_every_count(search, plan, request))
    costed = search.costed(request)
    own = replace(costed, candidates=take(costed.candidates, costed.candidates.shape == plan.shape))
    others: Sequence[Option] = ()
    if plan.request.tokens is not None and search.space.named:
        others = _runners_up(_cheapest_of_each_shape(search.costed(plan.request)), chosen, True)
    return Alternatives(
        runners_up=tuple(replace(it, loss=None) for it in others),
        cost_against_time=tuple(replace(it, loss=None) for it in _cost_against_time(own)),
    )


def _with_every_shape(
    found: Alternatives, compared: Architectures, plan: CostedCandidates
) -> Alternatives:
    """With the comparisons that take in both architectures, and shapes that were not named."""
    search, same_loss = compared.search, compared.same_loss
    if plan.space.named and plan.architecture in same_loss:
        unnamed = _cheapest_of_each_shape(search.costed(compared.for_plans_loss(plan.architecture)))
        found = replace(found, unnamed=tuple(unnamed))
    if "moe" not in same_loss:
        return found
    mixture, loss_model = same_loss["moe"], search.space.loss_model
    request = compared.for_plans_loss("moe")
    costed = search.costed(request)
    options = as_options(costed, _cheapest_of_each(costed, _experts(costed)))
    if "dense" in same_loss:
        options += as_options(same_loss["dense"].central, [0])
    size, most = float(mixture.size.params[0]), loss_model.law.most_sparsity
    return replace(
        found,
        cost_against_sparsity=tuple(sorted(options, key=lambda it: it.params / it.active_params)),
        flops_against_sparsity=flops_against_sparsity(loss_model, request, size, most),
    )


def best_for_same_loss(plan: CostedCandidates, found: Alternatives) -> Option:
    """For a named model. It is the plan's own run where no other is cheaper."""
    return min([*as_options(plan.central, [0]), *found.unnamed[:1]], key=attrgetter("cost"))


# What is priced for them


def _experts(costed: CostedCandidates) -> FloatArray:
    return costed.space.arrays.experts[costed.candidates.shape]


def _size_step(costed: CostedCandidates) -> FloatArray:
    return np.round(_SIZES_PER_OCTAVE * np.log2(costed.active_params))


def _one_group(costed: CostedCandidates) -> FloatArray:
    return np.zeros(len(costed.params))


def _on_every_count(search: Search, plan: CostedCandidates, request: Request) -> Probe:
    most_dollars = _FRONTIER_MOST_COST * float(plan.central.dollars[0])
    return Probe(
        request=replace(request, deadline_hours=None, budget=most_dollars),
        cluster=plan.cluster,
        shapes=plan.candidates.shape,
        counts=np.union1d(search.doublings(plan.cluster, request), search.counts_near(plan)),
        groups=attrgetter("candidates.gpus"),
        most=_OF_A_COUNT,
    )


def _probes(
    search: Search,
    plan: CostedCandidates,
    request: Request,
    budgets: Sequence[Request],
    rule_shape: int | None,
) -> Iterator[Probe]:
    """For other deadlines, other budgets and the rule of thumb."""
    space, on_every_count = search.space, _on_every_count(search, plan, request)
    yield on_every_count
    best_one = replace(on_every_count, groups=_one_group, most=_OF_A_BUDGET)
    shapes = np.intersect1d(space.coarse("any"), space.near(plan.shape, 2 * _SIZES_AROUND, 2))
    yield from (replace(best_one, request=budget, shapes=shapes) for budget in budgets)
    if rule_shape is not None:
        dense = replace(request, architecture="dense")
        yield replace(best_one, request=dense, shapes=np.array([rule_shape]))


def _doublings_near(search: Search, best: CostedCandidates) -> FloatArray:
    """Cost is flat in the count, and these recur from one request to the next."""
    counts = search.doublings(best.cluster, best.request)
    return counts[np.argsort(np.abs(np.log(counts / best.candidates.gpus)))[:_DOUBLINGS]]


def _shape_probes(compared: Architectures, plan: CostedCandidates) -> Iterator[Probe]:
    """For other sizes of the plan's architecture, and other counts of experts."""
    search, space = compared.search, compared.search.space
    for architecture, best in compared.same_loss.items():
        sizes = Probe(
            request=compared.for_plans_loss(architecture),
            cluster=best.cluster,
            shapes=space.same_design(best.shape, space.near(best.shape, _SIZES_AROUND, 1)),
            counts=_doublings_near(search, best),
            groups=_size_step,
            most=_OF_A_SIZE,
        )
        if architecture == plan.architecture:
            yield sizes
        if architecture == "moe":
            shapes = space.same_design(best.shape, space.near(best.shape, 2.5, np.inf))
            yield replace(sizes, shapes=shapes, groups=_experts, most=_OF_A_SPARSITY)


# The comparisons


def as_options(costed: CostedCandidates, entries: Numbers) -> list[Option]:
    space, chosen = costed.space, take(costed.candidates, entries)
    figures = {
        "params": costed.params[entries],
        "active_params": costed.active_params[entries],
        "tokens": costed.tokens[entries],
        "loss": costed.loss[entries],
        "gpus": chosen.gpus.astype(int),
        "hours": costed.hours[entries],
        "training_cost": costed.training_dollars[entries],
        "serving_cost": costed.serving_dollars[entries],
        "cost": costed.dollars[entries],
        "serving_dollars_per_token": space.serving(chosen.shape).dollars_per_token,
    }
    return [
        Option(
            shape=space.shapes[chosen.shape[row]],
            gpu=space.clusters[chosen.cluster[row]].gpu.name,
            **{name: column[row].item() for name, column in figures.items()},
        )
        for row in range(len(chosen.shape))
    ]


def _cheapest_of_each(costed: CostedCandidates, kinds: Numbers) -> Indices:
    """The cheapest is first."""
    feasible = np.flatnonzero(costed.feasible)
    best = feasible[best_of_each(kinds[feasible], -costed.dollars[feasible])]
    return best[np.argsort(costed.dollars[best], kind="stable")]


def _cheapest_of_each_shape(costed: CostedCandidates) -> list[Option]:
    """On each kind of GPU."""
    space, candidates = costed.space, costed.candidates
    kinds = candidates.shape * len(space.clusters) + space.rentals[candidates.cluster]
    return as_options(costed, _cheapest_of_each(costed, kinds))


def _runners_up(by_shape: Sequence[Option], chosen: Option, named: bool) -> tuple[Option, ...]:
    """Every shape that the user named; or else the best at other widths, and on each other GPU."""
    seen = {(chosen.gpu, chosen.shape if named else chosen.shape.width)}
    found: list[Option] = []
    for option in by_shape:
        kind = option.gpu, option.shape if named else option.shape.width
        new_gpu = all(option.gpu != gpu for gpu, _ in seen)
        if kind not in seen and (named or new_gpu or len(found) < _RUNNERS_UP):
            seen.add(kind)
            found.append(option)
    return tuple(found)


def _cost_against_time(costed: CostedCandidates) -> tuple[Option, ...]:
    """The Pareto frontier of cost against hours, from the soonest candidate on."""
    feasible = np.flatnonzero(costed.feasible)
    frontier, least = [], _FRONTIER_MOST_COST * costed.dollars[feasible].min(initial=np.inf)
    for entry in feasible[np.argsort(costed.hours[feasible])]:
        if costed.dollars[entry] * _FRONTIER_LEAST_SAVING < least:
            least = costed.dollars[entry]
            frontier.append(entry)
    return tuple(as_options(costed, frontier))


def _with_budget_times(factor: float, request: Request, chosen: Option) -> Request:
    """A smaller budget still pays for the plan's serving."""
    budget = chosen.cost + (factor - 1) * (chosen.cost if factor > 1 else chosen.training_cost)
    return replace(request, target_loss=None, budget=budget)


def _cost_against_loss(
    search: Search, budgets: Sequence[Request], chosen: Option
) -> tuple[Option, ...]:
    """The Pareto frontier of loss against cost, at a few multiples of the plan's budget."""
    options, enough = [chosen], search.space.exhausted_loss(budgets[0])
    for request in budgets:
        costed = search.costed(request)
        if (best := costed.least(costed.loss)) is not None:
            is_wasted = costed.dollars[best] > chosen.cost and costed.loss[best] < enough
            options += [] if is_wasted else as_options(costed, [best])
    frontier: list[Option] = []
    for option in sorted(options, key=attrgetter("cost")):
        if option is chosen or not frontier or (option.loss or 0) < (frontier[-1].loss or 0):
            frontier.append(option)
    return tuple(frontier)


def _shape_at_rule_of_20(space: SearchSpace, chosen: Option) -> int | None:
    assert chosen.loss is not None
    usual = np.flatnonzero(~space.is_mixture & (space.off_usual_ratio <= _NEAR))
    needed = space.tokens_for_loss(chosen.loss, usual)
    off_rule = np.abs(np.log(needed / space.params[usual] / _TOKENS_PER_PARAM))
    return int(usual[off_rule.argmin()]) if off_rule.min(initial=np.inf) <= _NEAR else None


def _rule_of_20(search: Search, plan: CostedCandidates, shape: int) -> RuleOfThumb:
    space, rented = search.space, search.space.clusters[plan.cluster]
    costed = search.costed(replace(plan.same_loss, architecture="dense"))
    same_gpus = space.rentals[costed.candidates.cluster] == space.rentals[plan.cluster]
    real = costed.least(costed.dollars, (costed.candidates.shape == shape) & same_gpus)
    params = float(space.params[shape])
    tokens = float(space.tokens_for_loss(float(plan.loss[0]), np.array([shape]))[0])
    gpu_hours = textbook_flops(params, tokens) / rented.textbook_flops_per_s / SECONDS_PER_HOUR
    return RuleOfThumb(
        params=params,
        tokens=tokens,
        quoted_cost=gpu_hours * rented.price,
        real=None if real is None else as_options(costed, [real])[0],
    )


def _break_even(by_shape: Sequence[Option], chosen: Option) -> BreakEven | None:
    """Against the model that is cheapest to train: the plan's, or one much smaller than it."""
    larger = min(by_shape, key=attrgetter("training_cost"))
    most, large_price = _MUCH_SMALLER * larger.active_params, larger.serving_dollars_per_token
    # A mixture with fewer active parameters may have more in all, and cost more to serve.
    small = [
        each
        for each in (chosen, *by_shape)
        if each.active_params < most and each.serving_dollars_per_token < large_price < np.inf
    ]
    if not small:
        return None
    smaller = small[0]
    small_price = smaller.serving_dollars_per_token
    tokens = (smaller.training_cost - larger.training_cost) / (large_price - small_price)
    return BreakEven(larger=larger, smaller=smaller, served_tokens=float(tokens))
