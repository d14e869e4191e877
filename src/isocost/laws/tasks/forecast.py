"""Each task's accuracy for a planned run, and the compute for a target accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from isocost.estimate import Estimate
from isocost.laws.allocation import best_sizes, estimate_from, on_budget
from isocost.laws.law import Law
from isocost.laws.points import Points
from isocost.laws.tasks.curve import FEWEST_RUNS, AccuracyCurve, fit_curve, resampled
from isocost.laws.tasks.result import Budget, Progress, Status, TaskForecast
from isocost.laws.tasks.scores import Scores
from isocost.shapes.arrays import FloatArray
from isocost.shapes.flops import textbook_flops

_DECADES_BELOW, _DECADES_ABOVE, _DECADES_DRAWN, _POINTS_A_DECADE = 2, 8, 3, 8


@dataclass(frozen=True)
class Frontier:
    """The loss that compute buys, from below the fitted runs to far above them."""

    law: Law
    usual_tokens_per_param: float

    def runs(self, flops: FloatArray | float) -> Points:
        """Of the best size; or, where the law cannot tell that, of the usual proportions."""
        if self.law.size_doubt is None:
            return on_budget(best_sizes(self.law, flops), flops)
        return on_budget(np.sqrt(flops / textbook_flops(self.usual_tokens_per_param, 1)), flops)

    @cached_property
    def flops(self) -> FloatArray:
        least, most = np.log10(self.law.fitted_range.flops)
        return 10 ** np.arange(least - _DECADES_BELOW, most + _DECADES_ABOVE, 1 / _POINTS_A_DECADE)

    @cached_property
    def losses(self) -> tuple[FloatArray, FloatArray]:
        return loss_and_draws(self.law, self.runs(self.flops))

    def flops_for(self, loss: float, curve: FloatArray) -> float:
        """Where one curve of `losses` falls to `loss`: zero below the span, infinite above it."""
        falling = np.minimum.accumulate(curve)
        return float(np.exp(np.interp(-loss, -falling, np.log(self.flops), -np.inf, np.inf)))


def loss_and_draws(law: Law, points: Points) -> tuple[FloatArray, FloatArray]:
    """(n,) and (draws, n). A law with no draws counts as exact."""
    loss, draws = np.atleast_1d(law.loss(points)), law.loss_draws(points)
    return loss, (loss if draws is None else draws).reshape(-1, len(loss))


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


@dataclass(frozen=True)
class FittedTask:
    scores: Scores
    status: Status
    curve: AccuracyCurve | None = None
    """Only where it supports a forecast."""


def fit_task(scores: Scores, metric: Metric) -> FittedTask:
    if len(np.unique(scores.loss)) < FEWEST_RUNS:
        return FittedTask(scores, "too few runs")
    curve = fit_curve(scores.loss, scores.accuracy, scores.chance, metric.fitted_power)
    if scores.chance is not None and not curve.rises_above(scores.chance):
        return FittedTask(scores, "at chance")
    if not curve.rises_above(curve.accuracy(scores.loss.max())[0]):
        return FittedTask(scores, "no trend")
    return FittedTask(scores, "forecast", curve)


def forecast_task(
    fitted: FittedTask,
    metric: Metric,
    frontier: Frontier,
    planned: tuple[FloatArray, FloatArray],
    target_accuracy: float | None,
) -> TaskForecast:
    """`planned` is the planned run's loss, as `loss_and_draws` gives it."""
    scores, curve = fitted.scores, fitted.curve
    measured = metric.accuracy(scores.accuracy)
    flops = textbook_flops(scores.params, scores.tokens)
    task = TaskForecast(
        name=scores.name,
        status=fitted.status,
        chance=scores.chance,
        best_accuracy=float(measured.max()) if len(measured) else None,
        runs=_progress(flops, scores.loss, list(map(Estimate, measured.tolist())), metric),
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
        curve=_progress(frontier.flops[drawn], losses, along, metric),
    )


def _accuracies(
    curve: AccuracyCurve, metric: Metric, losses: FloatArray, loss_draws: FloatArray
) -> list[Estimate]:
    values = metric.accuracy(curve.accuracy(losses))
    draws = metric.accuracy(curve.accuracy_draws(loss_draws))
    return list(map(estimate_from, values.tolist(), draws.T))


def _progress(
    flops: FloatArray, losses: FloatArray, accuracies: Sequence[Estimate], metric: Metric
) -> tuple[Progress, ...]:
    per_token = [metric.per_token(each.value) for each in accuracies]
    return tuple(map(Progress, flops.tolist(), losses.tolist(), accuracies, per_token))


def _budget(curve: AccuracyCurve, frontier: Frontier, score: float) -> Budget:
    loss, loss_draws = curve.loss_for(score), curve.loss_draws_for(score)
    usual, plausible = frontier.losses
    flops = frontier.flops_for(loss, usual)
    flops_draws = list(map(frontier.flops_for, loss_draws, resampled(plausible)))
    run = frontier.runs(flops).arrays() if 0 < flops < np.inf else {}
    return Budget(
        loss=estimate_from(loss, loss_draws),
        flops=estimate_from(flops, np.array(flops_draws)),
        params=float(run["params"]) if run else None,
        tokens=float(run["tokens"]) if run else None,
    )
