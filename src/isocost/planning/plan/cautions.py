"""Warnings: where a plan is far from its evidence, or is not quite what was asked for."""

from collections.abc import Iterator

from isocost.laws.repeats import TOKEN_REPEATS
from isocost.planning.plan.market import EXHAUSTED_WITHIN
from isocost.planning.plan.result import Plan, PricedPlan
from isocost.planning.plan.shape_effect import RATIOS_WITH_EVIDENCE
from isocost.planning.plan.trials import Trials
from isocost.units import format_count, format_dollars, format_hours

_FURTHEST_TRUSTED = 1000
_MOST_PUBLIC_TOKENS = 3e13
_SPENT_SHARE = 0.9
_NEARLY_ALL = 2 / 3
_MUCH_LARGER = 1.15


def run_warnings(plan: Plan) -> Iterator[str]:
    if fitted := plan.law.fitted_range:
        least, most = fitted.flops
        if plan.flops > _FURTHEST_TRUSTED * most:
            yield (
                f"The plan has {format_count(plan.flops / most, 2)} times the compute of the law's "
                "largest run, far past where its forecasts were checked. Add larger runs before "
                "you spend on it."
            )
        if plan.flops < least / _FURTHEST_TRUSTED:
            yield (
                f"The law's smallest run has {format_count(least / plan.flops, 2)} times the "
                "compute of this plan, so it says little here. Fit a law to runs of this size."
            )
    if plan.epochs is None and plan.tokens > _MOST_PUBLIC_TOKENS:
        yield f"The plan needs {format_count(plan.tokens)} fresh tokens. Give --unique-tokens."
    if plan.epochs is not None and plan.epochs > 1 + TOKEN_REPEATS:
        yield (
            f"The plan makes {plan.epochs:,.0f} passes over the corpus. Past about "
            f"{1 + TOKEN_REPEATS:.0f} they add little, and a real run may overfit, which the law "
            "does not foresee. More data would buy more than more compute."
        )


def _why_unspent(plan: PricedPlan, chosen: Trials) -> str:
    request, within = plan.request, format_hours(plan.request.most_hours)
    if plan.loss and plan.loss.value <= chosen.market.exhausted_loss(request.most_params):
        return (
            f"the corpus is used up, and endless compute would take only {EXHAUSTED_WITHIN:.1%} "
            "more off the loss. Raise --unique-tokens."
        )
    if plan.setup.gpu.family == "cpu":
        return f"the run may last only {within}. Raise --deadline."
    if request.most_gpus and plan.gpus > _NEARLY_ALL * request.most_gpus:
        return f"the run may last only {within}, on {plan.gpus:,} GPUs. Raise --deadline or --gpus."
    return (
        f"in {within}, more GPUs would give no better loss, for what they lose to batch size, "
        "communication and interruptions. Raise --deadline"
        f"{', or drop --global-batch' if request.global_batch else ''}."
    )


def _loss_warnings(plan: PricedPlan, chosen: Trials) -> Iterator[str]:
    if plan.loss_basis is None:
        return
    shape, quality = plan.shape, chosen.market.quality
    if shape.experts > 1:
        yield "The law is for dense models. The loss is that of one with the active parameters."
    own = quality.family.width_per_layer or RATIOS_WITH_EVIDENCE
    lowest, highest = min(own[0], RATIOS_WITH_EVIDENCE[0]), max(own[1], RATIOS_WITH_EVIDENCE[1])
    if not lowest <= shape.width / shape.layers <= highest:
        yield (
            f"A width/depth ratio of {shape.width / shape.layers:.4g} is outside the {lowest:.3g} "
            f"to {highest:.3g} that has evidence, so the loss is rougher than its interval says."
        )
    if plan.loss_basis["params"] > _MUCH_LARGER * plan.params:
        yield (
            f"The law takes this model for one of {format_count(plan.loss_basis['params'])} "
            "parameters, by crediting it with the embedding of the law's own runs. Runs with no "
            "vocab and tied columns are taken to have an untied one of the usual size."
        )


def priced_warnings(plan: PricedPlan, chosen: Trials) -> Iterator[str]:
    yield from plan.setup.warnings()
    yield from _loss_warnings(plan, chosen)
    budget = plan.request.budget
    if budget and plan.request.goal == "loss" and chosen.dollars[0] < _SPENT_SHARE * budget:
        spent = format_dollars(plan.cost.value)
        yield f"Only {spent} of the budget is spent: {_why_unspent(plan, chosen)}"
