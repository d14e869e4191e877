"""Learning rates and task forecasts in words and tables."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from isocost.messages.tuning import why_no_task_forecast
from isocost.results import Facts, Notes, Summary, Table
from isocost.units import format_count, format_dollars, format_loss, format_scientific

if TYPE_CHECKING:
    from isocost.laws.rates.cells import Cell
    from isocost.laws.rates.law import LearningRateLaw
    from isocost.laws.rates.sweeps import Hyperparameters, Rates
    from isocost.laws.tasks.forecast import Budget, TaskForecast, Tasks

_MOST_NAMED = 4


# Learning rates


def rates_summary(result: Rates) -> Summary:
    law, advice = result.law, result.advice
    columns = ["model", "N", "tokens", "best learning rate", "batch", "lowest loss"]
    facts = [
        ("source", law.source),
        ("peak learning rate", str(law.rate)),
        ("batch in tokens", str(law.batch)),
        ("N and D", "all parameters without embedding and head; training tokens"),
    ]
    return Summary(
        _planned_run_headline(law, advice) if advice else _sweeps_headline(result),
        [
            Table("Sweeps", columns, list(map(_sweep_row, result.sweeps))),
            Facts(law.name[0].upper() + law.name[1:], facts),
            Notes("Notes", [*(advice.notes if advice else ()), *result.notes]),
        ],
    )


def _planned_run_headline(law: LearningRateLaw, advice: Hyperparameters) -> str:
    best = advice.batch_tokens.format()
    batch = f"a batch of {best} tokens"
    if advice.chosen_batch_tokens:
        batch = (
            f"your batch of {format_count(advice.chosen_batch_tokens)} tokens, which needs "
            f"{advice.token_overhead - 1:.0%} more tokens than the best, {best}"
        )
    run = (advice.params, advice.tokens, advice.chosen_batch_tokens)
    gives = f"{law.name} gives a peak learning rate of"
    if law.safe_learning_rate(*run) < law.learning_rate(*run):
        gives = "the safe peak learning rate is"
    return (
        f"For {format_count(advice.params)} non-embedding parameters on "
        f"{format_count(advice.tokens)} tokens, {gives} {advice.lr.format(format_scientific)} "
        f"with {batch}."
    )


def _sweeps_headline(result: Rates) -> str:
    if len(result.sweeps) <= _MOST_NAMED:
        found = (f"{format_scientific(cell.lr)} for {cell.label}" for cell in result.sweeps)
        return f"The best learning rate is {', '.join(found)}."
    trend = f", and goes as {result.law.rate}" if result.fitted else ""
    return f"The best learning rate was found in {len(result.sweeps)} sweeps{trend}."


def _sweep_row(cell: Cell) -> list[str]:
    lr, batch = format_scientific(cell.lr), format_count(cell.batch_tokens)
    if cell.edge:
        lr += " (at the edge)"
    if math.isnan(cell.batch_tokens):
        batch = "not given"
    elif cell.batch_edge:
        batch += " (at the edge)"
    elif not cell.brackets_batch:
        batch += " (not swept)"
    sizes = map(format_count, (cell.params, cell.tokens))
    return [cell.name, *sizes, lr, batch, format_loss(cell.loss)]


# Task accuracy


def tasks_summary(result: Tasks) -> Summary:
    columns = ["task", "chance", "best so far", "forecast"]
    if result.answer_tokens > 1:
        columns.append("per token")
    needs = ["task", "loss", "FLOPs", "run"]
    if any(task.budget and task.budget.cost for task in result.tasks):
        needs.append("cost")
    forecasts = [_forecast_row(task)[: len(columns)] for task in result.tasks]
    budgets = [_budget_row(task.name, task.budget) for task in result.tasks if task.budget]
    return Summary(
        _tasks_headline(result),
        [
            Table(f"Accuracy of {_planned_run(result)}", columns, forecasts),
            Table("What the target needs", needs, [row[: len(needs)] for row in budgets]),
            Notes("Notes", result.notes),
        ],
    )


def _planned_run(result: Tasks) -> str:
    loss = f"a loss of {result.loss.format(format_loss)}"
    if result.params is None or result.tokens is None:
        return f"a model with {loss}"
    size = f"{format_count(result.params)} parameters on {format_count(result.tokens)} tokens"
    return f"{size}, at {loss}"


def _tasks_headline(result: Tasks) -> str:
    scored = [(task.name, task.accuracy) for task in result.tasks if task.accuracy]
    budgets = [(task.name, task.budget) for task in result.tasks if task.budget]
    if result.target_accuracy and budgets:
        name, budget = max(budgets, key=lambda entry: entry[1].flops.value)
        hardest = f", the hardest of {len(budgets)} tasks," if len(budgets) > 1 else ""
        goal = f"{_percent(result.target_accuracy)} on {name}{hardest}"
        if math.isinf(budget.flops.value):
            return f"{goal} is out of reach on these runs' trend."
        if not budget.flops.value:
            return f"{goal} is met by any run."
        cost = f", or {budget.cost.format(format_dollars)}" if budget.cost else ""
        return f"{goal} needs {budget.flops.format(_flops)} FLOPs{cost}."
    if len(scored) == 1:
        score = f"{scored[0][1].format(_percent)} on {scored[0][0]}"
    else:
        mean = sum(accuracy.value for _, accuracy in scored) / len(scored)
        score = f"a mean of {_percent(mean)} over {len(scored)} tasks"
    return f"Expect {score} from {_planned_run(result)}."


def _percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.1%}"


def _flops(flops: float) -> str:
    return format_scientific(flops, 2) if flops else "0"


def _forecast_row(task: TaskForecast) -> list[str]:
    forecast = (
        task.accuracy.format(_percent)
        if task.accuracy
        else f"none: {why_no_task_forecast(task.status)}"
    )
    known = map(_percent, (task.chance, task.best_accuracy))
    return [task.name, *known, forecast, _percent(task.per_token_accuracy)]


def _budget_row(name: str, budget: Budget) -> list[str]:
    run = "out of reach" if budget.flops.value else "any"
    if budget.params and budget.tokens:
        run = f"{format_count(budget.params)} on {format_count(budget.tokens)} tokens"
    loss = budget.loss.format(lambda loss: f"{loss:.3f}" if loss else "none")
    cost = budget.cost.format(format_dollars) if budget.cost else "n/a"
    return [name, loss, budget.flops.format(_flops), run, cost]
