"""A plan on one screen: the run, the bill, the three largest risks and the next step.

Settings are named by their flags in every interface, since the next step is a command line.
"""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter

import numpy as np

from isocost.errors import Diagnostic, IsocostError
from isocost.estimate import Estimate, Quote, quote_count, quote_dollars, quote_hours, quote_loss
from isocost.laws.law import Law
from isocost.laws.published import PUBLISHED
from isocost.laws.variables import SPARSITY
from isocost.messages import flag
from isocost.planning.exports.folder import TRAINERS
from isocost.planning.exports.launch import PricedRun
from isocost.planning.result import BestModel, Plan, PricedPlan
from isocost.results import BillTable, Commands, Facts, Notes, Section
from isocost.runs.options import ReadOptions
from isocost.shapes.shape import Shape
from isocost.units import (
    format_count,
    format_dollars,
    format_round_dollars,
    format_scientific,
    leading_place,
    round_parts,
    round_to,
)

Row = tuple[str, str]

_RISKS, _RISKS_SHOWN = "Most likely to make it wrong", 3
_BY_SIZE = attrgetter("dollars")
_PHASES_SHOWN = 3
_BRIEF_NOTES = {
    "phase_loss_not_modelled": "The loss is not modelled after the first phase.",
    "precision_effect_unknown": "What {precision} does to the loss is unknown.",
    "vocab_effect_unknown": "The law cannot judge a vocabulary of {vocab:,}.",
}
_WHAT_IF = 0.1
"""A risk that has no measured spread is sized at this share of what it bears on."""
_NOTABLE_CHANCE = 0.2
_NOTABLE_SAVING = 0.02
_NOTABLE_WASTE = 0.01
_AT_THE_CAP = 0.95
_NEXT_SPARSITY = 1.35
"""From one count of experts that is searched to the next."""
_FAR_BEYOND_RUNS = 10
"""Times the compute of the largest run, past which more runs are the next step."""


def overview(plan: Plan) -> list[Section]:
    if not isinstance(plan, PricedPlan):
        risks = list(_textbook_risks(plan))[:_RISKS_SHOWN]
        return [Facts("Run", list(_textbook_rows(plan))), Notes(_RISKS, risks), _next_step(plan)]
    largest = sorted(_priced_risks(plan), key=_BY_SIZE, reverse=True)
    ranked = sorted([*largest, *_left_out(plan)][:_RISKS_SHOWN], key=_BY_SIZE, reverse=True)
    rows = [*_priced_rows(plan), *_architecture_rows(plan)]
    if plan.regret is not None and plan.best_for_same_loss is None and _regret(plan) not in ranked:
        rows.append(("choice", f"{_could_waste(plan)} against the best size and shape"))
    risks = [risk.text for risk in ranked]
    return [Facts("Run", rows), _bill(plan), Notes(_RISKS, risks), _next_step(plan)]


# The figures, as they are quoted everywhere


def quoted_params(plan: Plan) -> str:
    """A shape's count is exact. The textbook size is known only as well as the law knows it."""
    if isinstance(plan, PricedPlan) or plan.params == plan.request.most_params:
        return format_count(plan.params)
    return _like_best_size(plan, plan.params)


def quoted_active(plan: Plan) -> str:
    """Empty for a dense model."""
    if plan.sparsity == 1:
        return ""
    if isinstance(plan, PricedPlan):
        return f"{format_count(plan.active_params)} active"
    return f"{_like_best_size(plan, plan.active_params)} active"


def quoted_tokens(plan: Plan) -> str:
    if isinstance(plan, PricedPlan):
        return format_count(plan.tokens)
    return _like_best_size(plan, plan.tokens)


def _like_best_size(plan: Plan, count: float) -> str:
    return quote_count(plan.best_size.scaled(count / plan.best_size.value)).value


def quoted_loss(plan: Plan) -> Quote:
    request = plan.request
    return quote_loss(plan.loss, request.target_loss if request.reference is None else None)


def quoted_cost(plan: PricedPlan) -> Quote:
    if plan.cost_unit != "dollars":
        return Quote.of(_cost_as_planned(plan).rounded(), _count, f" {plan.cost_unit}")
    return quote_dollars(_cost_as_planned(plan), plan.request.budget)


def _count(rounded: float) -> str:
    return format_count(rounded, 6)


def _amount(plan: PricedPlan, rounded: float) -> str:
    if plan.cost_unit != "dollars":
        return f"{_count(rounded)} {plan.cost_unit}"
    return format_round_dollars(rounded)


def quoted_hours(plan: PricedPlan) -> Quote:
    """Of the run as planned: for a target, `hours` is the time to get there."""
    hours = plan.hours
    if plan.request.target_loss is not None:
        hours = plan.training_cost.scaled(hours.value / plan.training_cost.value)
    return quote_hours(hours, plan.request.deadline_hours)


def _cost_as_planned(plan: PricedPlan) -> Estimate:
    """For a target, `cost` is that of getting there, so the two parts' errors add in quadrature."""
    if plan.request.target_loss is None:
        return plan.cost
    parts, cost = (plan.training_cost, plan.serving_cost), plan.cost.value
    below = math.hypot(*(part.value - (part.low or part.value) for part in parts))
    return Estimate(cost, cost - below, cost + math.hypot(*map(_above, parts)))


def _above(estimate: Estimate) -> float:
    return (estimate.high or estimate.value) - estimate.value


def about(plan: PricedPlan, cost: float) -> str:
    """To two significant digits, in the plan's unit of cost."""
    return _amount(plan, round_to(cost, leading_place(cost)))


def chance_in_words(chance: float) -> str:
    return "over 99%" if chance > 0.99 else "under 1%" if chance < 0.01 else f"{chance:.0%}"


def headline(plan: Plan) -> str:
    verb = "Train" if plan.request.checkpoint is None else "Continue training"
    active = f" ({active})" if (active := quoted_active(plan)) else ""
    run = f"{verb} {quoted_params(plan)} parameters{active} on {quoted_tokens(plan)} tokens"
    if plan.loss is not None:
        run += f", to a loss of {quoted_loss(plan)}"
    if not isinstance(plan, PricedPlan):
        return f"{run}."
    if later := plan.phases[1:]:
        run += f", then on {format_count(sum(phase.tokens for phase in later))} more"
    priced = f"{quoted_hours(plan).value} on {plan.gpus:,} × {plan.gpu} for {quoted_cost(plan)}."
    return " ".join([f"{run}: {priced}", *dict.fromkeys(map(_in_brief, plan.loss_notes))])


def _in_brief(note: Diagnostic) -> str:
    """Several may follow the headline. The warnings and the details have them in full."""
    brief = _BRIEF_NOTES.get(note.code)
    return note if brief is None else brief.format_map(note.values)


# The run


def _two_digits(number: float) -> str:
    return f"{round_to(number, leading_place(number)):,.12g}"


def tokens_a_parameter(plan: Plan) -> str:
    each = "a parameter" if plan.sparsity == 1 else "an active parameter"
    return f"{_two_digits(plan.tokens / plan.active_params)} tokens {each}"


def parameters(plan: Plan) -> str:
    """What the sizes that a plan compares are counted in."""
    return "parameters" if plan.sparsity == 1 else "active parameters"


def _length(plan: Plan) -> str:
    epochs = "" if plan.epochs is None else f", {_two_digits(plan.epochs)} epochs"
    return tokens_a_parameter(plan) + epochs


def _times_the_largest_run(plan: Plan) -> float:
    fitted = plan.law.fitted_range
    return plan.flops / fitted.flops[1] if fitted else 0.0


def _is_own_law(plan: Plan) -> bool:
    return plan.law_name not in PUBLISHED


def _corpus(plan: Plan) -> str:
    """Its name, without its tokenizer."""
    if isinstance(plan.law, Law) and not _is_own_law(plan):
        return plan.law.corpus.partition(",")[0]
    return "your runs' data"


def _law(plan: Plan) -> str:
    times = _times_the_largest_run(plan)
    if times <= 1:
        return f"by {plan.law_name}"
    return f"by {plan.law_name}, at {_two_digits(times)}× the compute of its largest run"


def _textbook_rows(plan: Plan) -> Iterator[Row]:
    yield "size", f"{_length(plan)}, {_law(plan)}"
    if plan.sizes_within_2_percent is not None:
        least, most = (_like_best_size(plan, size) for size in plan.sizes_within_2_percent)
        if least != most:
            sizes = f"{least} to {most} {parameters(plan)}"
            yield "near the best", f"{sizes} need at most 2% more compute"
    yield "training", f"{format_scientific(plan.flops)} FLOPs as 6ND"
    if plan.serving_flops:
        served = format_count(plan.request.served_tokens)
        yield "serving", f"{format_scientific(plan.serving_flops)} FLOPs for {served} tokens"


def shape_name(shape: Shape) -> str:
    return f"{shape.name}, {shape.top_k} of {shape.experts}" if shape.experts > 1 else shape.name


def shape_in_brief(shape: Shape) -> str:
    experts = f", {shape.top_k} of {shape.experts} experts" if shape.experts > 1 else ""
    return f"{shape.width} wide, {shape.layers} layers{experts}"


def _experts(plan: PricedPlan) -> str:
    shape, request = plan.shape, plan.request
    shared = f", and shared ones {shape.shared_ffn} wide" if shape.shared_ffn else ""
    if shape.shared_ffn == shape.ffn:
        shared = " and 1 shared"
    words = f"{shape.top_k} of {shape.experts}{shared}; {_two_digits(plan.sparsity)}× sparse"
    if plan.best_for_same_loss is not None or not isinstance(plan.law, Law):
        return words
    most = request.most_sparsity(plan.law)
    if not most / _NEXT_SPARSITY < plan.sparsity <= most:
        return words
    limit = flag("max_sparsity") if most == request.max_sparsity else "the evidence"
    return f"{words}, near the most that {limit} allows"


def _priced_rows(plan: PricedPlan) -> Iterator[Row]:
    shape, request = plan.shape, plan.request
    length = "" if request.checkpoint else f", {_length(plan)}"
    yield "model", f"{shape.width} wide, {shape.layers} layers, context {plan.context:,}{length}"
    if shape.experts > 1:
        yield "experts", _experts(plan)
    if plan.loss is not None:
        yield "loss", f"on {_corpus(plan)}, {_law(plan)}"
    if (training := plan.training).by_recipe:
        tuning = f"{training.optimizer} at {format_scientific(training.learning_rate)}"
        yield "recipe", f"the study's: {tuning}{', with μP' if training.mup else ''}"
    at_hand = request.most_gpus or 0
    spare = f" of the {at_hand:,} at hand" if at_hand > plan.gpus else ""
    splits = plan.layout.describe().partition(",")[0]
    if plan.layout.ep > 1:
        splits += f", experts over {plan.layout.ep}"
    yield "GPUs", f"{plan.gpus:,}{spare}, on {plan.stack}: {splits}"
    late = ""
    if request.deadline_hours is not None and plan.chance_of_deadline is not None:
        late = f"; {chance_in_words(1 - plan.chance_of_deadline)} chance of missing the deadline"
    yield "time", f"{quoted_hours(plan)}{late}"
    if plan.phases and (lost := _beyond_tuned(plan)):
        yield "if tuned", f"{about(plan, plan.tuned_cost.value)}; the bill has {lost}"
    if plan.exported and plan.exported.files:
        files = list(plan.exported.files.values())
        written = f"{', '.join(file.name for file in files)} in {files[0].parent}"
        missing = f"; no file for {', '.join(plan.exported.left_out)}"
        yield "exported", written + missing if plan.exported.left_out else written


def _best_model(plan: PricedPlan, best: BestModel) -> str:
    active = f", {format_count(best.active_params)} active" if best.shape.experts > 1 else ""
    size = f"{format_count(best.params)} ({best.shape.name}{active})"
    run = f"{size} on {format_count(best.tokens)} tokens"
    if plan.best_for_same_loss is None:
        reached = f"loss {quote_loss(best.loss).value}"
        if plan.request.soonest:
            reached = quote_hours(Estimate(best.hours.value, 0, 2 * best.hours.value)).value
        return f"{run}: {reached} for {about(plan, best.cost.value)}"
    saved = 1 - best.cost.value / plan.cost.value
    change = _less_or_more(saved)
    return f"{run}: this loss for {change if abs(saved) >= _NOTABLE_SAVING else 'about as much'}"


def quoted_saving(plan: PricedPlan) -> str | None:
    saving = plan.moe_saving
    if saving is None:
        return None
    # A named model is neither of the two, and may cost more than both.
    best = "" if plan.best_for_same_loss is None else "best "
    cheaper, dearer = f"{best}mixture", f"{best}dense model"
    if saving.value < 0:
        cheaper, dearer = dearer, cheaper
        low, high = (it and it / (it - 1) for it in (saving.high, saving.low))
        saving = Estimate(saving.value / (saving.value - 1), low, high)
    is_notable = saving.value >= _NOTABLE_SAVING
    costs = f"{_less_or_more(saving.value)} than" if is_notable else "about as much as"
    words = f"the {cheaper} costs {costs} the {dearer} for this loss"
    if plan.request.soonest:
        words = f"in no hurry, {words}"
    if saving.low is None or saving.high is None:
        return words
    if saving.low < 0:
        return f"no clear winner: {words}, but could cost {_less_or_more(saving.low)}"
    return f"{words} ({saving.low:.0%} to {min(saving.high, 0.99):.0%})"


def _less_or_more(saved: float) -> str:
    return f"{min(saved, 0.99):.0%} less" if saved >= 0 else f"{-saved:,.0%} more"


def _architecture_rows(plan: PricedPlan) -> Iterator[Row]:
    if plan.best_dense is None and plan.best_moe is None:
        return
    for label, best in (("best dense", plan.best_dense), ("best MoE", plan.best_moe)):
        yield label, "none is within the limits" if best is None else _best_model(plan, best)
    if saving := quoted_saving(plan):
        yield "saving", saving


# The bill


def _beyond_tuned(plan: PricedPlan) -> str:
    parts, tuned = plan.hours_by_part, plan.tuned_hours.value
    shares = {"slower steps": parts["shortfall"], "lost time": parts["lost time"]}
    return ", ".join(f"{it / tuned:+.0%} for {name}" for name, it in shares.items() if it > 0)


def _phase_items(plan: PricedPlan) -> Iterator[tuple[str, float, str]]:
    shown = len(plan.phases) if len(plan.phases) <= _PHASES_SHOWN else _PHASES_SHOWN - 1
    for phase in plan.phases[:shown]:
        length = f"{format_count(phase.tokens)} tokens at context {phase.context:,}"
        yield phase.name, phase.training_cost.value, f"{length}, {quote_hours(phase.hours).value}"
    if rest := plan.phases[shown:]:
        cost = sum(phase.training_cost.value for phase in rest)
        tokens = format_count(sum(phase.tokens for phase in rest))
        yield f"{len(rest)} more phases", cost, f"{tokens} tokens"


def _training_items(plan: PricedPlan) -> Iterator[tuple[str, float, str]]:
    tuned, rented = plan.tuned_cost.value, ""
    if plan.cost_unit == "dollars":
        rented = f"{format_count(tuned / plan.price, 2)} GPU-hours at {format_dollars(plan.price)}"
    yield "training, if tuned", tuned, rented
    if lost := _beyond_tuned(plan):
        yield "real-world overhead", plan.training_cost.value - tuned, lost


def _bill_items(plan: PricedPlan) -> Iterator[tuple[str, float, str]]:
    """Each with its cost and a remark."""
    yield from _phase_items(plan) if plan.phases else _training_items(plan)
    if served := plan.request.served_tokens:
        yield "serving", plan.serving_cost.value, f"{format_count(served)} tokens"


def _bill(plan: PricedPlan) -> BillTable:
    request, cost, items = plan.request, _cost_as_planned(plan), list(_bill_items(plan))
    place, total = cost.last_place(request.budget), quoted_cost(plan)
    amounts = round_parts([it[1] for it in items], cost.rounded(request.budget).value, place)
    too_small = f"under {_amount(plan, 10.0**place)}"
    rows = [
        (item, _amount(plan, amount) if amount else too_small, remark)
        for (item, _, remark), amount in zip(items, amounts, strict=True)
    ]
    remark = total.interval
    if request.budget is not None and plan.chance_of_budget is not None:
        overrun = chance_in_words(1 - plan.chance_of_budget)
        remark += f"; {overrun} chance of passing {format_round_dollars(request.budget)}"
    return BillTable("Bill", ("item", "cost", "remark"), [*rows, ("total", total.value, remark)])


# Risks


@dataclass(frozen=True)
class Risk:
    dollars: float
    """What it could cost in this plan, which ranks it."""
    text: str


def _missed_target(plan: Plan) -> str | None:
    if plan.chance_of_target is None or plan.chance_of_target > 0.99:
        return None
    chance, target = chance_in_words(1 - plan.chance_of_target), plan.request.target_loss
    if plan.request.reference is not None or target is None:
        return f"The loss ends above that of the run to match with a chance of {chance}."
    miss = max(plan.loss.value + _above(plan.loss) - target, 0)
    by = f", by up to {_two_digits(miss)}" if miss else ""
    return f"The loss ends above its target with a chance of {chance}{by}."


def _fresh_tokens(plan: Plan) -> str:
    return (
        f"It needs {quoted_tokens(plan)} tokens with no repeats. "
        f"Give {flag('unique_tokens')} if you have fewer."
    )


def _most_regret(plan: PricedPlan) -> float:
    assert plan.regret is not None
    return plan.regret.value + _above(plan.regret)


def _could_waste(plan: PricedPlan) -> str:
    share = chance_in_words(_most_regret(plan))
    return f"could waste {share} of the {'budget' if plan.request.budget else 'GPU time'}"


def _regret(plan: PricedPlan) -> Risk:
    wasted = _most_regret(plan) * (plan.request.budget or plan.cost.value)
    return Risk(
        wasted,
        f"The best size is uncertain: this one {_could_waste(plan)} ({about(plan, wasted)}).",
    )


def _slower(plan: PricedPlan) -> Risk:
    dearer = _above(plan.training_cost)
    is_timed = plan.setup.has_timed(plan.shape.experts > 1)
    cause = "vary from run to run" if is_timed else "are from others' runs"
    effect = f"cost {about(plan, dearer)} more"
    if plan.request.owns_gpus:
        hours = _above(plan.hours)
        effect = f"take {quote_hours(Estimate(hours, 0, 2 * hours)).value} longer"
    return Risk(dearer, f"Speed and lost time {cause}: it could {effect}.")


def _smaller_gain(plan: PricedPlan, law: Law) -> Risk:
    run = {"params": plan.active_params, "tokens": plan.tokens, SPARSITY: plan.sparsity}
    (gain,) = law.expert_effect.multipliers({name: np.array([it]) for name, it in run.items()})
    dearer = plan.training_cost.value * (gain.value / (gain.low or gain.value) - 1)
    source = "the law's" if law.has_seen_mixtures else "others'"
    more = about(plan, dearer)
    return Risk(
        dearer,
        f"The gain from experts is from {source} smaller runs: this loss could cost {more} more.",
    )


def _priced_risks(plan: PricedPlan) -> Iterator[Risk]:
    if plan.sparsity > 1 and plan.moe_saving and plan.moe_saving.low and isinstance(plan.law, Law):
        yield _smaller_gain(plan, plan.law)
    if missed := _missed_target(plan):
        yield Risk(_above(plan.cost), missed)
    yield _slower(plan)
    if plan.regret is not None and _most_regret(plan) >= _NOTABLE_WASTE:
        yield _regret(plan)
    if dearer := _above(plan.serving_cost):
        more = about(plan, dearer)
        yield Risk(dearer, f"Serving could cost {more} more, even at the traffic assumed.")
    if plan.price == plan.setup.gpu.price and not plan.request.owns_gpus:
        dearer = _WHAT_IF * plan.cost.value
        yield Risk(
            dearer,
            f"{format_dollars(plan.price)} is a listed price, not your quote: "
            f"each {_WHAT_IF:.0%} more adds {about(plan, dearer)}.",
        )


def _left_out(plan: PricedPlan) -> Iterator[Risk]:
    """What no plan allows for. These fill the list, and never push a plan's own risk off it."""
    redone = _WHAT_IF * plan.training_cost.value
    yield Risk(
        redone,
        f"A run that diverges {_WHAT_IF:.0%} of the way in would add {about(plan, redone)}.",
    )
    if plan.epochs is None:
        yield Risk(0, _fresh_tokens(plan))
    yield Risk(0, "Storage, data and staff are not on the bill.")


def _textbook_risks(plan: Plan) -> Iterator[str]:
    """They share no unit, so their order is fixed."""
    if missed := _missed_target(plan):
        yield missed
    best = plan.best_size
    if plan.params >= _AT_THE_CAP * (plan.request.most_params or math.inf):
        yield f"{flag('max_params')} holds the size down. The law's best is {quote_count(best)}."
    elif best.low is not None and best.high is not None:
        sizes = quote_count(best.scaled(plan.active_params / best.value)).interval
        waste = ""
        if plan.valley:
            # If the best size is k times the planned one, the plan is 1/k along the iso-loss curve.
            off = [plan.active_params * best.value / end for end in (best.low, best.high)]
            most = 1 - 1 / np.interp(off, *np.transpose(plan.valley)).max()
            waste = f": this one could waste {max(most, 0.01):.0%} of the compute"
        yield f"The best size may be {sizes}{waste}."
    else:
        yield f"{plan.law_name} comes with no uncertainty, so the best size has no range here."
    if not _is_own_law(plan):
        runs = f"runs on {_corpus(plan)}" if isinstance(plan.law, Law) else "runs"
        yield f"The law is from others' {runs}, not your data and tuning."
    if plan.epochs is None:
        yield _fresh_tokens(plan)
    yield "6ND leaves out attention and all lost time, so it is not yet a bill."


# The next step


def _next_step(plan: Plan) -> Commands:
    if more_runs := _next_runs_command(plan):
        return Commands("Next, choose the runs that would narrow this most", [more_runs])
    if not isinstance(plan, PricedPlan):
        purpose, setting, value = "price it in days and dollars", "gpu", "h100"
    elif _wants_reserve(plan):
        purpose = "hold back a reserve, to stay within the limits 9 times in 10"
        setting, value = "confidence", "0.9"
    elif plan.exported is None and _can_be_exported(plan):
        purpose = "write the launch files, and time a few steps before you commit"
        setting, value = "export", "launch"
    else:
        purpose, setting, value = "write it as a page to pass on", "report", "plan.html"
    if _has_command_line(plan):
        step = f"{plan.command} {flag(setting)} {value}"
    elif setting == "report":
        step = f'isocost.report(plan).save("{value}")'
    else:
        step = f'{setting}="{value}"  # added to the same call'
    return Commands(f"Next, {purpose}", [step])


def _has_command_line(plan: Plan) -> bool:
    """A call that was given Python objects has only their placeholders, such as `<DataFrame>`."""
    return bool(plan.command) and not re.search(r"'<\w+>'", plan.command)


def _can_be_exported(plan: PricedPlan) -> bool:
    """Whether some trainer takes the run as it was planned."""
    gpu = plan.setup.gpu
    if plan.phases or plan.request.checkpoint is not None or gpu.family == "tpu":
        return False
    run = PricedRun(config=plan.config, gpu=gpu, step_seconds=plan.speed.step_seconds)
    for trainer in TRAINERS.values():
        with suppress(IsocostError):
            return bool(trainer.render(run))
    return False


def _wants_reserve(plan: PricedPlan) -> bool:
    """A plan for the best loss can always shrink to make room for one. A fixed run may not."""
    chances = (plan.chance_of_budget, plan.chance_of_deadline)
    at_risk = any(chance is not None and 1 - chance > _NOTABLE_CHANCE for chance in chances)
    request = plan.request
    can_shrink = request.goal == "loss" and request.flops is None
    return at_risk and can_shrink and flag("confidence") not in plan.command


def _next_runs_command(plan: Plan) -> str | None:
    """For a plan that was fitted to one table of runs, and lies far beyond them."""
    words = shlex.split(plan.command)[2:]
    runs = list(takewhile(lambda word: not word.startswith("--"), words))
    if len(runs) != 1 or runs[0].lower().endswith(".toml"):
        return None
    if _times_the_largest_run(plan) < _FAR_BEYOND_RUNS or not _has_command_line(plan):
        return None
    reading, kept = {flag(name) for name in ReadOptions.__annotations__}, False
    for word in words[1:]:
        kept = word in reading if word.startswith("--") else kept
        if kept:
            runs.append(word)
    return shlex.join(["isocost", "next", *runs, flag("flops"), format_scientific(plan.flops)])
