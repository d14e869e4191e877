"""The result of `tasks`."""

import math
from dataclasses import dataclass, field
from typing import Literal

from isocost.estimate import Estimate
from isocost.results import EVIDENCE, Notes, Result, Summary, Table
from isocost.units import format_count, format_dollars, format_loss, format_scientific

Status = Literal["forecast", "at chance", "no trend", "too few runs"]

WHY_NO_FORECAST: dict[Status, str] = {
    "at chance": "every run is at chance",
    "no trend": "accuracy does not rise as the loss falls",
    "too few runs": "too few runs have a score",
}


@dataclass(frozen=True)
class Progress:
    """A measured run, or a point on the forecast curve. FLOPs are 6ND."""

    flops: float
    loss: float
    accuracy: Estimate
    per_token_accuracy: float | None


@dataclass(frozen=True)
class Budget:
    """What a target accuracy needs. FLOPs are infinite if out of reach, and zero if any will do."""

    loss: Estimate
    flops: Estimate
    params: float | None = None
    tokens: float | None = None
    cost: Estimate | None = None


@dataclass(frozen=True, kw_only=True)
class TaskForecast:
    name: str
    status: Status
    chance: float | None
    best_accuracy: float | None
    accuracy: Estimate | None = None
    per_token_accuracy: float | None = None
    budget: Budget | None = None
    runs: tuple[Progress, ...] = field(metadata=EVIDENCE)
    curve: tuple[Progress, ...] = field(default=(), metadata=EVIDENCE)


@dataclass(frozen=True, kw_only=True)
class Tasks(Result):
    """Accuracies are fractions. `params` and `tokens` are None where a loss was given."""

    params: float | None
    tokens: float | None
    loss: Estimate
    target_accuracy: float | None
    answer_tokens: int
    tasks: tuple[TaskForecast, ...]
    notes: tuple[str, ...]

    def summary(self) -> Summary:
        columns = ["task", "chance", "best so far", "forecast"]
        columns += ["per token"] * (self.answer_tokens > 1)
        forecasts = [_forecast_row(task)[: len(columns)] for task in self.tasks]
        budgets = [_budget_row(task.name, task.budget) for task in self.tasks if task.budget]
        needs = ["task", "loss", "FLOPs", "run"]
        needs += ["cost"] * any(task.budget and task.budget.cost for task in self.tasks)
        return Summary(
            self._headline(),
            [
                Table(f"Accuracy of {self._planned_run()}", columns, forecasts),
                Table("What the target needs", needs, [row[: len(needs)] for row in budgets]),
                Notes("Notes", self.notes),
            ],
        )

    def _planned_run(self) -> str:
        loss = f"a loss of {self.loss.format(format_loss)}"
        if self.params is None or self.tokens is None:
            return f"a model with {loss}"
        size = f"{format_count(self.params)} parameters on {format_count(self.tokens)} tokens"
        return f"{size}, at {loss}"

    def _headline(self) -> str:
        scored = [(task.name, task.accuracy) for task in self.tasks if task.accuracy]
        budgets = [(task.name, task.budget) for task in self.tasks if task.budget]
        if self.target_accuracy and budgets:
            name, budget = max(budgets, key=lambda entry: entry[1].flops.value)
            hardest = f", the hardest of {len(budgets)} tasks," * (len(budgets) > 1)
            goal = f"{_percent(self.target_accuracy)} on {name}{hardest}"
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
        return f"Expect {score} from {self._planned_run()}."


def _percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.1%}"


def _flops(flops: float) -> str:
    return format_scientific(flops, 2) if flops else "0"


def _forecast_row(task: TaskForecast) -> list[str]:
    forecast = (
        task.accuracy.format(_percent) if task.accuracy else f"none: {WHY_NO_FORECAST[task.status]}"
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
