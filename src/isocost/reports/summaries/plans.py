"""Plans in full, and the next runs, in words and tables. `plan_overview` has the first screen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from isocost.estimate import Estimate, quote_count, quote_dollars, quote_hours, quote_loss
from isocost.reports.summaries.plan_overview import (
    about,
    chance_in_words,
    headline,
    overview,
    parameters,
    quoted_loss,
    shape_in_brief,
    shape_name,
)
from isocost.reports.summaries.speeds import serving_facts
from isocost.results import Facts, Notes, Section, Summary, Table
from isocost.units import format_count, format_dollars, format_hours, format_loss, format_scientific

if TYPE_CHECKING:
    from isocost.planning.result import (
        BestModel,
        Exported,
        NextRuns,
        Option,
        Plan,
        PricedPlan,
        StackPrice,
    )

Row = tuple[str, str]

_MOST_FRONTIER_ROWS = 5


def _model_rows(plan: Plan) -> Iterator[Row]:
    epochs = "" if plan.epochs is None else f", {plan.epochs:.3g} epochs"
    yield "parameters", format_count(plan.params, 4)
    each = "a parameter"
    if plan.sparsity > 1:
        each = "an active parameter"
        yield "active", f"{format_count(plan.active_params, 4)}, one in {plan.sparsity:.1f}"
    length = f"{plan.tokens / plan.active_params:,.1f} {each}{epochs}"
    yield "tokens", f"{format_count(plan.tokens)} ({length})"
    if plan.loss is not None:
        yield "loss", str(quoted_loss(plan))
    elif plan.loss_notes:
        yield "loss", "not modelled"
    if plan.request.target_loss is not None:
        chance = plan.chance_of_target
        odds = "" if chance is None else f", met with a chance of {chance_in_words(chance)}"
        yield "target loss", format_loss(plan.request.target_loss) + odds
    yield "compute", f"{format_scientific(plan.flops)} FLOPs as 6ND"
    if plan.sizes_within_2_percent is not None:
        least, most = map(format_count, plan.sizes_within_2_percent)
        sizes = f"{least} to {most} {parameters(plan)}"
        yield "near the best", f"{sizes} reach this loss for at most 2% more"
    if plan.best_size.low is not None:
        fresh = ", on fresh tokens" if plan.request.unique_tokens else ""
        unserved = ", with nothing served" if plan.request.served_tokens else ""
        sparse = " and sparsity, in active parameters" if plan.sparsity > 1 else ""
        yield (
            "the law's best size",
            f"{quote_count(plan.best_size)} for this compute{sparse}{fresh}{unserved}",
        )


def summarise_textbook(plan: Plan) -> Summary:
    details: list[Section] = [
        Facts("Model", list(_model_rows(plan))),
        Notes("Assumed", plan.assumptions),
    ]
    return Summary(headline(plan), overview(plan), details)


def _bill_rows(plan: PricedPlan) -> Iterator[Row]:
    request = plan.request
    if request.budget is not None and plan.chance_of_budget is not None:
        overrun = chance_in_words(1 - plan.chance_of_budget)
        yield "budget", f"{format_dollars(request.budget)}, overrun with a chance of {overrun}"
    if request.deadline_hours is not None and plan.chance_of_deadline is not None:
        met = chance_in_words(plan.chance_of_deadline)
        yield "deadline", f"{format_hours(request.deadline_hours)}, met with a chance of {met}"
    yield "training", str(quote_dollars(plan.training_cost))
    yield "if tuned", f"{quote_dollars(plan.tuned_cost)} in {quote_hours(plan.tuned_hours)}"
    yield "GPU-hours", str(quote_count(plan.gpu_hours))
    if plan.regret is not None:
        wasted = plan.regret.format(lambda share: f"{share:.0%}")
        yield "regret", f"{wasted} is wasted against the truly best size and shape"
    if request.served_tokens:
        served = format_count(request.served_tokens)
        yield "serving", f"{quote_dollars(plan.serving_cost)} for {served} tokens"
    if plan.cost_to_reach_loss is not None:
        reach = quote_dollars(plan.cost_to_reach_loss)
        yield "to reach this loss", f"{reach}, if the run is lengthened or cut until it does"
    to_target = request.target_loss is not None
    if to_target:
        yield "to reach the target", str(quote_dollars(plan.cost, request.budget))
    hours = quote_hours(plan.hours, request.deadline_hours)
    yield "time to the target" if to_target else "time", str(hours)
    parts = (f"{name} {format_hours(hours)}" for name, hours in plan.hours_by_part.items() if hours)
    yield "of which", ", ".join(parts)


def _mfu(plan: PricedPlan) -> str:
    if plan.mfu is None:
        return ""
    if plan.precision_mfu == plan.mfu:
        return f", {plan.mfu:.0%} MFU"
    own = f"{plan.precision_mfu:.0%} MFU of the {plan.config.runtime.number_format} peak"
    return f", {own} ({plan.mfu:.0%} of the 16-bit one)"


def _launch_rows(plan: PricedPlan) -> Iterator[Row]:
    training, mfu = plan.training, _mfu(plan)
    at_hand = plan.request.most_gpus or 0
    spare = f", of the {at_hand:,} at hand" if at_hand > plan.gpus else ""
    yield "GPUs", f"{plan.gpus:,} × {plan.gpu} at {format_dollars(plan.price)} a GPU-hour{spare}"
    yield "layout", plan.layout.describe()
    yield (
        "speed",
        f"{quote_count(plan.tokens_per_s)} tokens/s if tuned{mfu}, {plan.memory_gb:.3g} GB a GPU",
    )
    yield (
        "batch",
        f"{training.global_batch:,} sequences of {plan.context:,}: "
        f"{format_count(training.batch_tokens)} tokens "
        f"(the best is {format_count(training.best_batch_tokens)})",
    )
    yield "steps", f"{training.steps:,}, with {training.warmup_steps:,} of warm-up"
    yield "peak learning rate", format_scientific(training.learning_rate)


def _size(model: Option | BestModel) -> str:
    active = f" ({format_count(model.active_params)} active)" if model.shape.experts > 1 else ""
    return format_count(model.params) + active


def _architectures_table(plan: PricedPlan) -> Table:
    def cells(best: BestModel) -> tuple[str, ...]:
        return (
            shape_in_brief(best.shape),
            _size(best),
            format_count(best.tokens),
            str(quote_loss(best.loss)),
            f"{best.gpus:,} × {best.gpu}",
            quote_hours(best.hours).value,
            str(quote_dollars(best.cost)),
        )

    labels = "shape", "parameters", "tokens", "loss", "GPUs", "time", "cost"
    both = {"dense": plan.best_dense, "mixture of experts": plan.best_moe}
    found = {name: cells(best) for name, best in both.items() if best is not None}
    rows = list(zip(labels, *found.values(), strict=True)) if found else []
    return Table("The best of each architecture", ["", *found], rows)


def _options_table(title: str, options: Sequence[Option]) -> Table:
    rows = [
        (
            shape_name(option.shape),
            _size(option),
            format_count(option.tokens),
            "n/a" if option.loss is None else format_loss(option.loss),
            f"{option.gpus:,} × {option.gpu}",
            format_hours(option.hours),
            format_dollars(option.cost),
        )
        for option in options
    ]
    return Table(title, ["shape", "parameters", "tokens", "loss", "GPUs", "time", "cost"], rows)


def _thinned(options: Sequence[Option]) -> list[Option]:
    """A few rows that span a frontier; one row alone is no frontier."""
    gaps = _MOST_FRONTIER_ROWS - 1
    shown = sorted({round(row * (len(options) - 1) / gaps) for row in range(gaps + 1)})
    return [options[row] for row in shown] if len(options) > 1 else []


def _comparisons(plan: PricedPlan) -> Iterator[str]:
    if rule := plan.alternatives.rule_of_20:
        real = "No such run is within the limits."
        if rule.real is not None:
            served = " with serving" if rule.real.serving_cost else ""
            real = (
                f"It would really cost {format_dollars(rule.real.cost)}{served}, "
                f"{rule.real.cost / plan.cost.value:.2f} times this plan."
            )
        yield (
            f"For this loss, 20 tokens a parameter means a dense {format_count(rule.params)} on "
            f"{format_count(rule.tokens)}, which 6ND at 40% MFU quotes at "
            f"{format_dollars(rule.quoted_cost)}. {real}"
        )
    if even := plan.alternatives.break_even:
        smaller, larger = even.smaller, even.larger
        yield (
            f"{_size(smaller)} on {format_count(smaller.tokens)} tokens has the loss "
            f"of {_size(larger)} on {format_count(larger.tokens)}. It costs "
            f"{format_dollars(smaller.training_cost - larger.training_cost)} more to train, and "
            f"starts to pay after {format_count(even.served_tokens, 2)} served tokens."
        )


def _exports(exported: Exported) -> Facts:
    disk = exported.checkpoints
    written = [
        (tool, f"{file} ({disk[tool]})" if tool in disk else str(file))
        for tool, file in exported.files.items()
    ]
    reasons = [(tool, f"no file: {reason}") for tool, reason in exported.left_out.items()]
    return Facts("Exports", written + reasons)


def _stacks_table(title: str, prices: Sequence[StackPrice]) -> Table:
    """Stacks share most of their uncertainty, so their difference is known better than each."""
    least = min((each.training_cost.value for each in prices), default=0)
    rows = [
        (
            each.stack,
            each.layout.describe(),
            quote_hours(each.hours).value,
            str(quote_dollars(each.training_cost)),
            f"{each.training_cost.value / least - 1:+.0%}",
        )
        for each in prices
    ]
    return Table(title, ["stack", "layout", "time", "training", "extra"], rows)


def _phases_table(plan: PricedPlan) -> Table:
    rows = [
        (
            phase.name,
            format_count(phase.tokens),
            f"{phase.global_batch:,} × {phase.context:,}",
            phase.layout.describe(),
            quote_hours(phase.hours).value,
            str(quote_dollars(phase.training_cost)),
        )
        for phase in plan.phases
    ]
    return Table("Phases", ["phase", "tokens", "batch", "layout", "time", "training"], rows)


def summarise_priced(plan: PricedPlan) -> Summary:
    alternatives, best = plan.alternatives, plan.best_for_same_loss
    by_source = [(name, str(quote_dollars(cost))) for name, cost in plan.cost_by_assumption.items()]
    return Summary(
        headline(plan),
        overview(plan),
        [
            Facts(
                "Savings", [(f"up to {about(plan, it.dollars)}", it.action) for it in plan.savings]
            ),
            _stacks_table("The same run on each stack", plan.stack_prices),
            _phases_table(plan),
            Facts("Model", [("shape", plan.shape.describe()), *_model_rows(plan)]),
            Facts("Cost and time", list(_bill_rows(plan))),
            Facts("Launch", list(_launch_rows(plan))),
            *([serving_facts(plan.serving)] if plan.serving else []),
            Facts("Cost of this loss under each uncertainty alone, the largest first", by_source),
            _architectures_table(plan),
            _options_table("By sparsity, for the same loss", alternatives.cost_against_sparsity),
            _options_table("The best for the same loss", [best] if best else []),
            _options_table("Runners-up", alternatives.runners_up),
            _options_table("Sooner or later", _thinned(alternatives.cost_against_time)),
            _options_table("More or less money", _thinned(alternatives.cost_against_loss)),
            Notes("For comparison", list(_comparisons(plan))),
            *([_exports(plan.exported)] if plan.exported else []),
            _stacks_table("Each exported trainer", plan.exported_prices),
            Notes("Assumed", [*plan.loss_notes, *plan.assumptions, *plan.training.sources]),
        ],
    )


def _span(size: Estimate) -> str:
    return f"a factor of {(size.high or size.value) / (size.low or size.value):.2g}"


def next_runs_summary(advice: NextRuns) -> Summary:
    first, last = advice.runs[0], advice.runs[-1]
    others = f", and {len(advice.runs) - 1} more as below" if len(advice.runs) > 1 else ""
    headline = (
        f"Train {format_count(first.params)} parameters on {format_count(first.tokens)} tokens"
        f"{others}, for {format_dollars(sum(run.cost for run in advice.runs))}. The best size at "
        f"{format_scientific(advice.final_flops)} FLOPs should narrow from "
        f"{_span(advice.best_size)} to about {_span(last.best_size)}."
    )
    rows = [
        (
            format_count(run.params),
            format_count(run.tokens),
            format_dollars(run.cost),
            run.best_size.format(),
            run.loss.format(format_loss),
        )
        for run in advice.runs
    ]
    now = ("so far", "", "", advice.best_size.format(), advice.loss.format(format_loss))
    columns = ["params", "tokens", "cost", "final best size", "final loss"]
    return Summary(
        headline, [Table("Runs", columns, [now, *rows]), Notes("Assumptions", advice.notes)]
    )
