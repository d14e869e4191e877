"""From a request to the one way to train, whichever goal and kind of law it has."""

from dataclasses import replace

from isocost.hardware.columns import take
from isocost.laws.allocation import Allocator
from isocost.laws.points import Counting, count_params
from isocost.planning.plan.lattice import MOST_GPUS
from isocost.planning.plan.market import Market
from isocost.planning.plan.refusal import refusal
from isocost.planning.plan.request import Request
from isocost.planning.plan.risk import LossRisk, with_reserve
from isocost.planning.plan.search import Search, choose
from isocost.planning.plan.textbook import flops_for_rule, textbook_plan
from isocost.planning.plan.trials import Trials
from isocost.shapes.flops import textbook_flops
from isocost.units import SECONDS_PER_HOUR

_RULE_ROUNDS = 3


def loss_risk(plan: Trials) -> LossRisk:
    return LossRisk(
        quality=plan.market.quality,
        learner=take(plan.learners, 0),
        tokens=float(plan.tokens[0]),
        batch_tokens=float(plan.batch_tokens[0]),
        reference=plan.request.reference,
    )


def _chosen(search: Search, request: Request) -> Trials:
    plan = choose(search, request)
    if plan is None:
        raise refusal(search, request)
    return plan


def _of_size(market: Market, params: float, counting: Counting) -> tuple[Search, float]:
    """A search of the one shape nearest `params`, and that shape's own count."""
    sizes = count_params(market.arrays, counting)
    shape = market.nearest(params, market.quality.usual_ratio, sizes)
    return Search(market.only([market.shapes[shape]])), float(sizes[shape])


def _for_flops(
    market: Market, request: Request, params: float, flops: float, counting: Counting
) -> tuple[Search, Trials]:
    search, own_params = _of_size(market, params, counting)
    tokens = flops / textbook_flops(own_params, 1)
    return search, _chosen(search, replace(request, flops=None, target_loss=None, tokens=tokens))


def _by_rule(market: Market, request: Request, rule: Allocator) -> tuple[Search, Trials]:
    if (flops := flops_for_rule(rule, request)) is not None:
        return _for_flops(
            market, request, float(rule.params_for_flops(flops)), flops, rule.counting
        )
    assert request.budget is not None
    fleet = market.fleets[0]
    gpu_hours = min(
        request.budget / fleet.price, (request.most_gpus or MOST_GPUS) * request.most_hours
    )
    flops = gpu_hours * SECONDS_PER_HOUR * fleet.textbook_flops_per_s
    # The compute that the money buys depends a little on the size, which depends on the compute.
    for _ in range(_RULE_ROUNDS):
        search, params = _of_size(market, float(rule.params_for_flops(flops)), rule.counting)
        plan = _chosen(search, request)
        flops = textbook_flops(params, float(plan.tokens[0]))
    return search, plan


def select(market: Market, request: Request, rule: Allocator | None) -> tuple[Search, Trials]:
    """The search that was made, and the plan as a single trial."""
    if rule is not None:
        return _by_rule(market, request, rule)
    if request.flops is not None:
        book = textbook_plan(market.quality, request)
        if request.most_params is not None:
            allowed = [each for each in market.shapes if each.total_params <= request.most_params]
            market = replace(market, shapes=allowed or market.shapes)
        _, plan = _for_flops(market, request, book.params, book.flops, market.quality.law.counting)
        search = Search(market)
        search.explore(replace(plan.request, tokens=None, target_loss=float(plan.loss[0])))
        return search, plan
    search = Search(market)

    def solve(aimed: Request) -> tuple[LossRisk, Trials]:
        plan = _chosen(search, aimed)
        return loss_risk(plan), plan

    return search, with_reserve(request, solve)[1]
