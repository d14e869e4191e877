"""A running job against its plan, and the best use of the budget that is left."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from isocost.config.run_config import Phase, Schedule
from isocost.errors import Diagnostic, InputError
from isocost.estimate import Estimate
from isocost.files import FilePath, read_settings, validate
from isocost.laws.annealing import Cooldown, LrSchedule
from isocost.laws.published import PUBLISHED
from isocost.messages import tracking as messages
from isocost.planning.tracking.jobs import Job
from isocost.planning.tracking.result import AgainstPlan, Alarm, BudgetUse, PlanCheck, Verdict
from isocost.results import Result
from isocost.units import SECONDS_PER_HOUR

_SAME_LENGTH = 0.02
_MOST_STRETCH = 2

Losses = Callable[[float, LrSchedule | None], list[Estimate]]


@dataclass(frozen=True)
class _Limits:
    budget: float | None = None
    deadline_hours: float | None = None


@dataclass(frozen=True)
class _Steps:
    batch_tokens: int
    steps: int
    warmup_steps: int
    learning_rate: float
    schedule: Schedule = field(default_factory=Schedule)


@dataclass(frozen=True, kw_only=True)
class PlanFigures:
    """What tracking reads of a priced plan's JSON."""

    params: float
    active_params: float | None = None
    loss: Estimate | None
    law_name: str
    hours: Estimate
    training_cost: Estimate
    serving_cost: Estimate
    tokens_per_s: Estimate
    request: _Limits
    training: _Steps

    @property
    def tokens(self) -> int:
        return self.training.steps * self.training.batch_tokens

    @property
    def settings(self) -> dict[str, Any]:
        """Under the names of a table of curves, whose `params` are the active ones."""
        phase = Phase(
            tokens=self.tokens,
            context=self.training.batch_tokens,
            global_batch=1,
            schedule=replace(self.training.schedule, warmup_steps=self.training.warmup_steps),
        )
        stated = {"params": self.active_params or self.params, "lr": self.training.learning_rate}
        return {**phase.schedule_in_tokens(), **stated}

    def notes(self, job: Job) -> list[Diagnostic]:
        notes = []
        if self.law_name in PUBLISHED:
            notes.append(messages.plan_loss_from_other_data(self.law_name))
        if abs((total := job.curve.schedule.total_tokens) / self.tokens - 1) > _SAME_LENGTH:
            notes.append(messages.plan_of_other_length(self.tokens, total))
        if not job.speeds_are_tokens_per_s:
            notes.append(messages.log_has_no_speed())
        elif job.seconds is None:
            notes.append(messages.spend_without_clock())
        return notes


def read_plan(source: FilePath | Result) -> PlanFigures:
    if isinstance(source, Result):
        name, content = f"A {type(source).__name__}", source.to_dict()
    else:
        name, content = str(source), read_settings(source)
    if len(content.get("phases") or ()) > 1:
        raise messages.plan_has_phases()
    try:
        return validate(PlanFigures, content, name)
    except InputError as error:
        raise messages.not_a_saved_plan(name) from error


def against_plan(
    job: Job, plan: PlanFigures, speed: Estimate | None, hours_left: Estimate | None, losses: Losses
) -> AgainstPlan:
    """Every hour so far and to come is billed at the plan's dollars an hour."""
    loss = next(iter(losses(job.curve.schedule.total_tokens, None)), None)
    if loss and job.finished:
        loss = Estimate(*[job.curve.last_loss] * 3)
    rate = plan.training_cost.value / plan.hours.value
    deadline, budget = plan.request.deadline_hours, plan.request.budget
    if budget is not None:
        budget -= plan.serving_cost.value
    hours = cost = spent = left = best_use = None
    if speed and hours_left:
        seconds = job.seconds or float(np.sum(np.diff(job.speed_tokens, prepend=0) / job.speeds))
        passed = seconds / SECONDS_PER_HOUR
        hours, spent = hours_left.plus(passed), rate * passed
        cost, left = hours.scaled(rate), (budget or plan.training_cost.value) - spent
        if loss and not job.finished:
            paid_hours = min(left / rate, (deadline or math.inf) - passed)
            end = job.tokens + paid_hours * SECONDS_PER_HOUR * speed.value
            best_use = _best_use(job, end, loss, left - rate * hours_left.value, losses)
    # A plan's speed is tuned, while its hours allow for a real project.
    pace = plan.hours.inverted(plan.tokens / SECONDS_PER_HOUR)
    seconds_a_token = _verdict(pace.inverted(1), speed and speed.inverted(1))
    is_comparable = plan.law_name not in PUBLISHED
    return AgainstPlan(
        loss=PlanCheck(plan.loss, loss, _verdict(plan.loss if is_comparable else None, loss)),
        tokens_per_s=PlanCheck(pace, speed, seconds_a_token),
        hours=PlanCheck(plan.hours, hours, _verdict(plan.hours, hours, deadline), deadline),
        cost=PlanCheck(
            plan.training_cost, cost, _verdict(plan.training_cost, cost, budget), budget
        ),
        spent=spent,
        budget_left=left,
        best_use=best_use,
    )


def _verdict(
    planned: Estimate | None, found: Estimate | None, limit: float | None = None
) -> Verdict:
    """Lower is better. The bar is the user's limit, or else the top of the plan's interval."""
    if planned is None or found is None:
        return "unknown"
    bar = limit or planned.high or planned.value
    if (found.low or found.value) > bar:
        return "off_track"
    return "at_risk" if found.value > bar else "on_track"


def _best_use(
    job: Job, end: float, loss: Estimate, spare: float, losses: Losses
) -> BudgetUse | None:
    """`end` is the length that the money and time allow. None if both are gone.

    A run that cannot reach its end cools down early. One that has not begun its decay trains on.
    """
    trunk = job.curve.schedule
    total = trunk.total_tokens
    if end <= job.tokens:
        return None
    as_planned = BudgetUse(
        action=messages.finish_as_planned(max(spare, 0)), tokens=total, loss=loss
    )
    is_stable = trunk.kind == "constant" or (
        trunk.kind == "wsd" and job.tokens < total - trunk.decay_tokens
    )
    is_longer = end >= total
    if is_longer and (not is_stable or end < (1 + _SAME_LENGTH) * total):
        return as_planned
    end = min(end, _MOST_STRETCH * total)
    share = trunk.decay_tokens / total if trunk.kind == "wsd" else Schedule().cooldown
    decay = min(share * end, end - job.tokens)
    if is_stable:
        trunk = LrSchedule(kind="constant", total_tokens=end, warmup_tokens=trunk.warmup_tokens)
    schedule = Cooldown(
        kind="wsd",
        total_tokens=end,
        warmup_tokens=trunk.warmup_tokens,
        decay_tokens=decay,
        trunk=trunk,
    )
    action = messages.cool_down_to_fit(end - decay, end, is_longer)
    return BudgetUse(action=action, tokens=end, loss=losses(end, schedule)[0])


def plan_alarms(checks: AgainstPlan, tokens: float) -> list[Alarm]:
    alarms = []
    for name in ("loss", "tokens_per_s", "hours", "cost"):
        check: PlanCheck = getattr(checks, name)
        if check.verdict == "off_track" and check.planned and check.forecast:
            miss = abs(check.forecast.value / (check.limit or check.planned.value) - 1)
            alarms.append(Alarm("off_plan", tokens, miss, True, messages.off_plan(name, miss)))
    return alarms
