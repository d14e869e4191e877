"""Each task's accuracy for a planned run, and the compute for a target accuracy.

The forecast has two steps, as in the OLMo ladder (Bhagia et al. 2024): a scaling law gives the
loss, and the task's curve gives accuracy from loss. Draws of both make the intervals, with the
scatter between runs and a 25% uncertainty in the curve's slope past the best run.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from isocost.errors import Diagnostic, NoAnswerError
from isocost.estimate import Estimate
from isocost.laws.law import Law, best_sizes, estimate_from, on_budget
from isocost.laws.tasks.curve import AccuracyCurve, Scores, fit_curve, resampled
from isocost.laws.variables import Points
from isocost.messages import tuning as messages
from isocost.results import EVIDENCE, Result
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import textbook_flops

if TYPE_CHECKING:
    from isocost.runs.run_table import RunTable

Status = Literal["forecast", "at chance", "no trend", "too few runs"]

_FEWEST_RUNS = 4
_DEFAULT_COMPUTE_STEP = 10
# A budget this many times the largest run's compute gets a warning.
_FAR = 1000
# A law that misses the runs' own losses by more than this describes some other loss.
_WORST_LAW_MISS = 0.03
# The frontier's grid of FLOPs around the fitted runs, and how much of it a chart shows.
_DECADES_BELOW, _DECADES_ABOVE, _DECADES_DRAWN, _POINTS_A_DECADE = 2, 8, 3, 8


# The query and its result


@dataclass(frozen=True)
class Metric:
    """An answer counts only if all of its `answer_tokens` are right: accuracy is p^k."""

    answer_tokens: int = 1
    scored_per_token: bool = False
    """Whether the table holds p, and not p^k."""

    @property
    def fitted_power(self) -> int:
        return 1 if self.scored_per_token else self.answer_tokens

    def accuracy(self, score: FloatArray) -> FloatArray:
        return score ** (self.answer_tokens / self.fitted_power)

    def score(self, accuracy: float) -> float:
        return accuracy ** (self.fitted_power / self.answer_tokens)

    def per_token(self, accuracy: float) -> float | None:
        return accuracy ** (1 / self.answer_tokens) if self.answer_tokens > 1 else None


@dataclass(frozen=True, kw_only=True)
class TaskQuery:
    """The planned run is given by its parameters and tokens, its FLOPs or its loss."""

    run: tuple[float, float] | None
    flops: float | None
    loss: float | None
    target_accuracy: float | None
    metric: Metric

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.run, self.flops, self.loss)) > 1:
            raise messages.planned_run_given_twice()
        if self.metric.scored_per_token and self.metric.answer_tokens == 1:
            raise messages.per_token_needs_length()
        if self.target_accuracy == 0:
            raise messages.target_accuracy_is_zero()


@dataclass(frozen=True)
class AccuracyPoint:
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
    runs: tuple[AccuracyPoint, ...] = field(metadata=EVIDENCE)
    curve: tuple[AccuracyPoint, ...] = field(default=(), metadata=EVIDENCE)


@dataclass(frozen=True, kw_only=True)
class Tasks(Result):
    """Accuracies are fractions. `params` and `tokens` are None where a loss was given."""

    params: float | None
    tokens: float | None
    loss: Estimate
    target_accuracy: float | None
    answer_tokens: int
    tasks: tuple[TaskForecast, ...]
    notes: tuple[Diagnostic, ...]


# Each task's curve


@dataclass(frozen=True)
class FittedTask:
    scores: Scores
    status: Status
    curve: AccuracyCurve | None = None
    """Only where it supports a forecast."""


def fit_tasks(all_scores: Sequence[Scores], metric: Metric) -> list[FittedTask]:
    """Refuses unless at least one task supports a forecast."""
    if not all_scores:
        raise messages.no_scored_run_finished()
    tasks = [_fit_task(scores, metric) for scores in all_scores]
    if not any(task.curve for task in tasks):
        statuses = [(task.scores.name, task.status) for task in tasks]
        raise messages.no_task_has_a_forecast(statuses, _FEWEST_RUNS)
    return tasks


def _fit_task(scores: Scores, metric: Metric) -> FittedTask:
    if len(np.unique(scores.loss)) < _FEWEST_RUNS:
        return FittedTask(scores, "too few runs")
    curve = fit_curve(scores.loss, scores.accuracy, scores.chance, metric.fitted_power)
    if scores.chance is not None and not curve.rises_above(scores.chance):
        return FittedTask(scores, "at chance")
    if not curve.rises_above(curve.accuracy(scores.loss.max())[0]):
        return FittedTask(scores, "no trend")
    return FittedTask(scores, "forecast", curve)


# Forecasts


@dataclass(frozen=True)
class Frontier:
    """The compute-optimal loss against FLOPs, from below the fitted runs to far above them."""

    law: Law
    usual_tokens_per_param: float

    def runs(self, flops: FloatArray | float) -> Points:
        """Of the best size; or, where the law cannot tell that, of the runs' median proportions."""
        if self.law.unknown_best_size is None:
            return on_budget(best_sizes(self.law, flops), flops)
        return on_budget(np.sqrt(flops / textbook_flops(self.usual_tokens_per_param, 1)), flops)

    @cached_property
    def flops(self) -> FloatArray:
        least, most = np.log10(self.law.fitted_range.flops)
        return 10 ** np.arange(least - _DECADES_BELOW, most + _DECADES_ABOVE, 1 / _POINTS_A_DECADE)

    @cached_property
    def losses(self) -> tuple[FloatArray, FloatArray]:
        return _loss_and_draws(self.law, self.runs(self.flops))

    def flops_for(self, loss: float, curve: FloatArray) -> float:
        """Where one curve of `losses` falls to `loss`: zero below the span, infinite above it."""
        falling = np.minimum.accumulate(curve)
        return float(np.exp(np.interp(-loss, -falling, np.log(self.flops), -np.inf, np.inf)))


def _loss_and_draws(law: Law, points: Points) -> tuple[FloatArray, FloatArray]:
    """(n,) and (draws, n). A law with no draws counts as exact."""
    loss, draws = np.atleast_1d(law.loss(points)), law.loss_draws(points)
    return loss, (loss if draws is None else draws).reshape(-1, len(loss))


def forecast_tasks(
    fitted: Sequence[FittedTask], law: Law, query: TaskQuery, table: "RunTable"
) -> Tasks:
    """`table` holds the scored runs, whose notes and warnings the result carries."""
    scored = (task.scores for task in fitted)
    params, tokens, losses, sparsity = np.hstack(
        [(each.params, each.tokens, each.loss, each.sparsity) for each in scored]
    )
    _require_same_loss(law, Points(params, tokens, expert_sparsity=sparsity), losses)
    frontier = Frontier(law, float(np.median(tokens / params)))
    largest = textbook_flops(params, tokens).max()
    further = _DEFAULT_COMPUTE_STEP * largest
    run = Points(*query.run) if query.run else frontier.runs(query.flops or further)
    planned = _loss_and_draws(law, run)
    sizes = {name: float(value) for name, value in run.arrays().items()}
    loss, notes = law.predict(run)[0], law.notes(run)
    if query.loss:
        planned = np.array([query.loss]), np.array([[query.loss]])
        loss, sizes, notes = Estimate(query.loss), {}, []
    elif not (query.run or query.flops):
        notes.insert(0, messages.default_planned_run(_DEFAULT_COMPUTE_STEP))

    tasks = tuple(
        _forecast_task(task, query.metric, frontier, planned, query.target_accuracy)
        for task in fitted
    )
    of_law = (it for it in law.warnings if it.values.get("finding") not in table.warnings)
    return Tasks(
        params=sizes.get("params"),
        tokens=sizes.get("tokens"),
        loss=loss,
        target_accuracy=query.target_accuracy,
        answer_tokens=query.metric.answer_tokens,
        tasks=tasks,
        notes=(*notes, *_notes(tasks, law, query), *table.notes),
        warnings=tuple(dict.fromkeys((*table.warnings, *of_law, *_warnings(tasks, largest)))),
    )


def _require_same_loss(law: Law, runs: Points, losses: FloatArray) -> None:
    miss = float(np.median(np.abs(law.loss(runs) / losses - 1)))
    if miss > _WORST_LAW_MISS:
        raise messages.law_misses_scored_runs(law.name, miss)


def _forecast_task(
    fitted: FittedTask,
    metric: Metric,
    frontier: Frontier,
    planned: tuple[FloatArray, FloatArray],
    target_accuracy: float | None,
) -> TaskForecast:
    """`planned` is the planned run's loss, as `_loss_and_draws` gives it."""
    scores, curve = fitted.scores, fitted.curve
    measured = metric.accuracy(scores.accuracy)
    flops = textbook_flops(scores.params, scores.tokens)
    task = TaskForecast(
        name=scores.name,
        status=fitted.status,
        chance=scores.chance,
        best_accuracy=float(measured.max()) if len(measured) else None,
        runs=_accuracy_points(flops, scores.loss, list(map(Estimate, measured.tolist())), metric),
    )
    if curve is None:
        return task

    (accuracy,) = _accuracies(curve, metric, *planned)
    drawn = (frontier.flops >= flops.min()) & (frontier.flops <= flops.max() * 10**_DECADES_DRAWN)
    losses, draws = (each[..., drawn] for each in frontier.losses)
    along = _accuracies(curve, metric, losses, draws)
    return replace(
        task,
        accuracy=accuracy,
        per_token_accuracy=metric.per_token(accuracy.value),
        budget=_budget(curve, frontier, metric.score(target_accuracy)) if target_accuracy else None,
        curve=_accuracy_points(frontier.flops[drawn], losses, along, metric),
    )


def _accuracies(
    curve: AccuracyCurve, metric: Metric, losses: FloatArray, loss_draws: FloatArray
) -> list[Estimate]:
    values = metric.accuracy(curve.accuracy(losses))
    draws = metric.accuracy(curve.accuracy_draws(loss_draws))
    return list(map(estimate_from, values.tolist(), draws.T))


def _accuracy_points(
    flops: FloatArray, losses: FloatArray, accuracies: Sequence[Estimate], metric: Metric
) -> tuple[AccuracyPoint, ...]:
    per_token = [metric.per_token(each.value) for each in accuracies]
    return tuple(map(AccuracyPoint, flops.tolist(), losses.tolist(), accuracies, per_token))


def _budget(curve: AccuracyCurve, frontier: Frontier, score: float) -> Budget:
    loss, loss_draws = curve.loss_for(score), curve.loss_draws_for(score)
    losses, draws = frontier.losses
    flops = frontier.flops_for(loss, losses)
    flops_draws = list(map(frontier.flops_for, loss_draws, resampled(draws)))
    run = frontier.runs(flops).arrays() if 0 < flops < np.inf else {}
    return Budget(
        loss=estimate_from(loss, loss_draws),
        flops=estimate_from(flops, np.array(flops_draws)),
        params=float(run["params"]) if run else None,
        tokens=float(run["tokens"]) if run else None,
    )


def _warnings(tasks: Sequence[TaskForecast], largest_flops: float) -> Iterator[Diagnostic]:
    for task in tasks:
        if not task.accuracy:
            yield messages.task_has_no_forecast(task.name, task.status)
        elif task.budget and _FAR < (ratio := task.budget.flops.value / largest_flops) < np.inf:
            yield messages.task_budget_far_out(task.name, float(ratio))


def _notes(tasks: Sequence[TaskForecast], law: Law, query: TaskQuery) -> Iterator[Diagnostic]:
    yield messages.task_intervals()
    if not law.draws and not query.loss:
        yield messages.task_intervals_omit_law()
    if query.metric.answer_tokens > 1:
        yield messages.exact_match_metric(query.metric.answer_tokens)
    if any(task.budget for task in tasks):
        yield messages.task_budget_in_flops()
    if law.unknown_best_size and not (query.run or query.loss):
        yield messages.task_sizes_keep_ratio()


def with_costs(
    result: Tasks, cost_to_loss: Callable[[float], float], gpu: str, price: float
) -> Tasks:
    """Each budget with the cost of training to its loss, as uncertain as its FLOPs."""
    tasks, warnings = [], list(result.warnings)
    for task in result.tasks:
        if (budget := task.budget) and budget.params:
            try:
                dollars = cost_to_loss(budget.loss.value)
            except NoAnswerError as error:
                warnings.append(messages.task_has_no_cost(task.name, error.diagnostic))
            else:
                cost = budget.flops.scaled(dollars / budget.flops.value)
                task = replace(task, budget=replace(budget, cost=cost))
        tasks.append(task)
    notes = (*result.notes, messages.task_costs_from_plan(gpu, price))
    return replace(result, tasks=tuple(tasks), notes=notes, warnings=tuple(warnings))
