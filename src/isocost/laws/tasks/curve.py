"""A task's measured accuracies, and the curve that gives accuracy from loss.

accuracy = floor + (ceiling - floor) · sigmoid(level - exp(log_slope) · x)^k, where x is the loss
over the best run's, less 1. k is 1 unless k answer tokens must all be right.

The fit maximises a posterior, with Student's t residuals and normal priors. Its uncertainty comes
from refits to perturbed scores and priors (randomised maximum likelihood).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from isocost.laws.solver import Huber, ObjectiveTerm, Solution, Student, solve
from isocost.messages import tuning as messages
from isocost.messages import unknown_name
from isocost.shapes.arrays import FloatArray

if TYPE_CHECKING:
    from pandas import DataFrame

    from isocost.runs.run_table import RunTable

_DRAWS = 400
_SQUARES = Huber(1e9)
# Few tasks can be answered in full: this is the share of the room above chance that is won.
_CEILING_SHARE, _CEILING_SD = 0.9, 0.1
_FLOOR_SD, _UNKNOWN_FLOOR_SD = 0.03, 0.1
_LEVEL_SD = 3.0
_LOG_SLOPE, _LOG_SLOPE_SD = 2.0, 0.7
# Scatter at an accuracy of one half, counted as two runs, until the runs say otherwise.
_USUAL_NOISE, _USUAL_NOISE_WEIGHT = 0.01, 2
# The curve's own error: the standard deviation of its log slope past the best run.
_EXTRAPOLATION_SD = 0.25
_SDS_ABOVE_CHANCE = 2.5


# Measured scores


@dataclass(frozen=True)
class Scores:
    """One task, with an entry for each run."""

    name: str
    chance: float | None
    params: FloatArray
    tokens: FloatArray
    loss: FloatArray
    accuracy: FloatArray
    sparsity: FloatArray
    """Total over active parameters, which are `params`."""


def only_tasks(table: "RunTable", wanted: Sequence[str]) -> "RunTable":
    """The rows of those tasks, named in any letter case; or all rows if none is named."""
    if not wanted:
        return table
    if "task" not in table.points:
        raise messages.no_task_column()
    names = table.points["task"].str.lower()
    for name in wanted:
        if not names.eq(name.lower()).any():
            raise unknown_name("task", name, table.points["task"].dropna().unique())
    return replace(table, points=table.points[names.isin([name.lower() for name in wanted])])


def read_scores(table: "RunTable", chance: float | None) -> list[Scores]:
    """`chance` overrides the table's. A table with no task column holds one task."""
    ends = table.finals().dropna(subset="loss")[["run", "tokens"]]
    columns = ["row", "task", "params", "idle_params", "tokens", "loss", "accuracy", "chance"]
    rows = table.points.merge(ends).reindex(columns=columns)
    in_percent = bool((rows["accuracy"] > 1).any())
    by_task = rows.groupby(rows["task"].astype(object).fillna("the task"), sort=False)
    return [_scores(str(name), part, chance, in_percent) for name, part in by_task]


def _scores(name: str, rows: "DataFrame", chance: float | None, table_in_percent: bool) -> Scores:
    for column in ("accuracy", "chance"):
        if len(wrong := rows[(rows[column] < 0) | (rows[column] > 100)]):
            row, value = int(wrong["row"].iloc[0]), float(wrong[column].iloc[0])
            raise messages.score_out_of_range(row, column, value)
    rows = rows[np.isfinite(rows["loss"]) & (rows["loss"] > 0) & rows["accuracy"].notna()]
    if chance is None and rows["chance"].notna().any():
        chance = float(rows["chance"].median())
        chance = chance / 100 if chance > 1 else chance
    accuracy = rows["accuracy"].to_numpy(float) / (100 if table_in_percent else 1)
    if chance and len(rows) and (far_below := accuracy < chance / 10).any() and table_in_percent:
        odd = rows[far_below if far_below.mean() < 0.5 else ~far_below]
        row = int((odd if len(odd) else rows)["row"].iloc[0])
        raise messages.accuracies_in_two_units(name, row)
    params, tokens, loss = (rows[each].to_numpy(float) for each in ("params", "tokens", "loss"))
    sparsity = 1 + np.nan_to_num(rows["idle_params"].to_numpy(float)) / params
    return Scores(name, chance, params, tokens, loss, accuracy, sparsity)


# Accuracy from loss


@dataclass(frozen=True)
class AccuracyCurve:
    best_loss: float
    power: int
    coefficients: FloatArray
    """Floor, ceiling, level and log slope."""
    noise: float
    draws: FloatArray
    """(draws, 4): samples of the coefficients."""
    slope_factors: FloatArray
    """(draws, 1): how much steeper the curve is past the best run."""
    residuals: FloatArray
    """(draws, 1): a new run's residual, in standard deviations."""

    def accuracy(self, loss: ArrayLike) -> FloatArray:
        x = np.atleast_1d(loss) / self.best_loss - 1
        return _curve(self.coefficients[None], x, self.power)[0][0].clip(0, 1)

    def accuracy_draws(self, losses: FloatArray) -> FloatArray:
        """Samples of a new run's accuracy (draws, n), from samples of its loss (any, n)."""
        x = resampled(losses) / self.best_loss - 1
        expected = _curve(self.draws, np.where(x < 0, x * self.slope_factors, x), self.power)[0]
        return (expected + self.residuals * self.scatter(expected)).clip(0, 1)

    def loss_for(self, accuracy: float) -> float:
        """Zero where no loss is low enough, and infinite where any will do."""
        return float(self._loss(_invert(self.coefficients[None], accuracy, self.power))[0, 0])

    def loss_draws_for(self, accuracy: float) -> FloatArray:
        expected = accuracy - self.residuals * self.scatter(accuracy)
        x = _invert(self.draws, expected, self.power)
        return self._loss(np.where(x < 0, x / self.slope_factors, x))[:, 0]

    def scatter(self, accuracy: ArrayLike) -> FloatArray:
        return self.noise * _relative_scatter(accuracy)

    def rises_above(self, baseline: float) -> bool:
        """Whether the curve, at the best run, is clear of `baseline` by more than scatter."""
        best = self.accuracy(self.best_loss)[0]
        return bool(best - baseline > _SDS_ABOVE_CHANCE * self.scatter(best))

    def _loss(self, x: FloatArray) -> FloatArray:
        return np.maximum(self.best_loss * (1 + x), 0)


def resampled(rows: FloatArray) -> FloatArray:
    """Evenly spaced rows, one for each of a curve's draws."""
    return rows[np.linspace(0, len(rows) - 1, _DRAWS).round().astype(int)]


def _relative_scatter(accuracy: ArrayLike) -> FloatArray:
    """The binomial √(a(1 − a)) over its value at a = 1/2, kept above zero."""
    share = np.clip(accuracy, 0, 1)
    return np.sqrt((share * (1 - share) + 0.01) / 0.26)


def _curve(coefficients: FloatArray, x: FloatArray, power: int) -> tuple[FloatArray, FloatArray]:
    """Accuracy (draws, n) and its Jacobian (draws, 4, n), for coefficients (draws, 4)."""
    floor, ceiling, level, log_slope = coefficients.T[..., None]
    fall = np.exp(log_slope) * x
    sigmoid = (1 + np.tanh((level - fall) / 2)) / 2
    progress = sigmoid**power
    by_level = (ceiling - floor) * power * progress * (1 - sigmoid)
    jacobian = np.stack([1 - progress, progress, by_level, -by_level * fall], axis=1)
    return floor + (ceiling - floor) * progress, jacobian


def _invert(coefficients: FloatArray, accuracy: FloatArray | float, power: int) -> FloatArray:
    """The x (draws, 1) at which each curve has that accuracy."""
    floor, ceiling, level, log_slope = coefficients.T[..., None]
    with np.errstate(divide="ignore"):
        sigmoid = ((accuracy - floor) / (ceiling - floor)).clip(0, 1) ** (1 / power)
        return (level - np.log(sigmoid) + np.log1p(-sigmoid)) / np.exp(log_slope)


def _identity(coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
    return coefficients, np.broadcast_to(np.eye(4), (len(coefficients), 4, 4))


def fit_curve(
    loss: FloatArray, accuracy: FloatArray, chance: float | None, power: int = 1
) -> AccuracyCurve:
    """The maximum a posteriori curve, with the noise re-estimated from its residuals, and draws."""
    floor = float(accuracy.min()) if chance is None else chance
    floor_sd = _UNKNOWN_FLOOR_SD if chance is None else _FLOOR_SD * _relative_scatter(chance)
    prior = np.array([floor, floor + (1 - floor) * _CEILING_SHARE, np.log(power), _LOG_SLOPE])
    prior_sd = np.array([floor_sd, (1 - floor) * _CEILING_SD, _LEVEL_SD, _LOG_SLOPE_SD])
    x, scale = loss / loss.min() - 1, _relative_scatter(accuracy)

    def scaled_curve(coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
        predicted, jacobian = _curve(coefficients, x, power)
        return predicted / scale, jacobian / scale

    def refit(
        observed: FloatArray, centre: FloatArray, noise: float, starts: FloatArray
    ) -> Solution:
        runs = ObjectiveTerm(scaled_curve, observed, Student(noise))
        priors = ObjectiveTerm(_identity, centre, _SQUARES, prior_sd**-2)
        return solve([runs, priors], starts, tolerance=1e-6)

    observed, noise = accuracy / scale, _USUAL_NOISE
    starts = prior + np.array([(0, 0, a, b) for a in (-3, 0, 2) for b in (-1, 0, 1)])
    for _ in range(2):
        best = refit(observed, prior, noise, starts).best
        squares = np.square(scaled_curve(best[None])[0] - observed).sum()
        squares += _USUAL_NOISE_WEIGHT * _USUAL_NOISE**2
        noise = float(np.sqrt(squares / (len(x) - 3 + _USUAL_NOISE_WEIGHT)))

    normal = np.random.default_rng(0).standard_normal
    draws = refit(
        observed + noise * normal((_DRAWS, len(x))),
        prior + prior_sd * normal((_DRAWS, 4)),
        noise,
        np.tile(best, (_DRAWS, 1)),
    ).unknowns
    slope_factors, residuals = np.exp(_EXTRAPOLATION_SD * normal((_DRAWS, 1))), normal((_DRAWS, 1))
    return AccuracyCurve(float(loss.min()), power, best, noise, draws, slope_factors, residuals)
