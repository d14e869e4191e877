"""A plan beside the one that was pinned."""

from collections.abc import Iterator
from typing import Any

from isocost.errors import IsocostError
from isocost.lab.questions import Question
from isocost.lab.views import PAGE_SETTINGS, fit_settings
from isocost.messages import lab as messages
from isocost.planning.result import PricedPlan
from isocost.reports.summaries.plan_overview import (
    quoted_cost,
    quoted_hours,
    quoted_loss,
    quoted_params,
    quoted_tokens,
)
from isocost.results import Table
from isocost.units import format_count, format_scientific

Cell = tuple[str, float | None]
"""What is shown, and the number that a change is taken from."""

_BLANK: Cell = ("", None)


def against_pinned(question: Question, plan: Any, pinned: Question) -> tuple[Table]:
    try:
        before = dict(_cells(pinned.result))
    except IsocostError as error:
        raise messages.lab_pinned_plan_refused(error.diagnostic) from error
    after = dict(_cells(plan))
    rows = [
        (name, then[0], now[0], _change(then[1], now[1]))
        for name in after | before
        for then, now in [(before.get(name, _BLANK), after.get(name, _BLANK))]
    ]
    changed = list(_changed_settings(pinned, question))
    if {"law", *fit_settings()} & {name for name, _, _ in changed}:
        rows = [(*it[:3], "by other laws") if it[0] == "loss" else it for it in rows]
    controls = question.view.controls
    settings = [(f"“{controls[name].label}”", then, now, "") for name, then, now in changed]
    return (Table("Against the pinned plan", ("item", "pinned", "now", "change"), settings + rows),)


def _cells(plan: Any) -> Iterator[tuple[str, Cell]]:
    # Plans for each group of runs are compared by the best of them.
    plan = getattr(plan, "best_plan", plan)
    if isinstance(plan, PricedPlan):
        name = "cost" if plan.cost_unit == "dollars" else plan.cost_unit
        yield name, (str(quoted_cost(plan)), plan.cost.value)
        yield "time", (str(quoted_hours(plan)), plan.hours.value)
        yield "GPUs", (f"{plan.gpus:,} × {plan.gpu}", None)
        yield "shape", (plan.shape.name, None)
    yield "parameters", (quoted_params(plan), plan.params)
    if plan.active_params != plan.params:
        yield "active", (format_count(plan.active_params), plan.active_params)
    yield "tokens", (quoted_tokens(plan), plan.tokens)
    yield "FLOPs", (format_scientific(plan.flops), plan.flops)
    if plan.loss is not None:
        yield "loss", (str(quoted_loss(plan)), plan.loss.value)


def _change(before: float | None, after: float | None) -> str:
    return f"{after / before - 1:+.1%}" if before and after and before != after else ""


def _changed_settings(before: Question, after: Question) -> Iterator[tuple[str, str, str]]:
    def shown(question: Question, name: str) -> str:
        labels = [it.label for it in question.files(name)] or question.settings.get(name, ())
        return ", ".join(labels) or "not set"

    for name in {**before.settings, **after.settings}:
        if name not in PAGE_SETTINGS and before.settings.get(name) != after.settings.get(name):
            yield name, shown(before, name), shown(after, name)
