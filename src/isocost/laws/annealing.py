"""Where a loss curve will end, from its start and its learning-rate schedule.

Let h be the learning rate over its peak, S its integral over tokens, and c the decay so far,
1 − h^0.8 after warm-up, which the loss follows with a lag. Then

    loss / current loss = a + b·((S / S_now)^−½ − 1) − K·c,

after Tissue et al. (arXiv:2408.11029). The curve so far gives a and b. It barely shows K, the gain
from annealing, which is borrowed: more at a higher learning rate, less on a longer run. Finished
runs are forecast in the same way, and what was missed on them corrects the forecast, by Gaussian-
process regression.

Among the runs of one recipe, K is lower where the curve is steeper than its tokens a parameter
explain, as in a run of few steps. A ladder's short runs are allowed for in that way. Steepness is
not compared between recipes, since it also depends on the corpus and the loss's unit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from isocost.laws.solver import Huber, ObjectiveTerm, PseudoHuber, solve
from isocost.shapes.arrays import FloatArray

ScheduleKind = Literal["constant", "linear", "wsd", "cosine"]

FEWEST_POINTS = 5
SHARES = (0.1, 0.3, 0.6, 0.9)
"""Of a run, from which forecasts were checked."""
_GRID = 1001
_MOST_POINTS = 200
_MOST_REFERENCES = 8
_WINDOW = 1 / 3
"""The fit starts at this share of the tokens seen."""
_LAG = 0.02
"""After a share t of the run, the loss has followed t / (t + lag) of a cut in the learning rate."""
_DECAY_POWER = 0.8
_POWER = 0.5
_GAIN_SPREAD = 0.02
_MISFIT = 0.001
"""How closely the form holds over a whole window, however many points that has."""
_SCHEDULE_WEIGHT = 5
"""A cosine is then about as far from `wsd` as a run is from one of ten times its size."""
_LEAST_STEEPNESS = 0.002
_MOST_GAIN_RATIO = 2
"""Between two runs of a recipe."""
_USUAL_LR, _MEASURED_LRS = 1e-3, (1e-4, 2e-3)
_USUAL_RATIO, _MEASURED_RATIOS = 20, (5, 200)
"""Tokens a parameter."""
_UNKNOWN_GAIN_ERROR = (0.25, 0.1)
"""Added in quadrature where the learning rate, or the ratio, is unknown or outside that range."""


@dataclass(frozen=True)
class Constants:
    """`scripts/fit_curves.py` fits these, except `reach`, which is a judgement."""

    gain: float = 0.081
    """K = gain · (lr / 0.001)^lr_power · (tokens a parameter / 20)^length_power."""
    lr_power: float = 0.2648
    length_power: float = -0.1106
    recipe_powers: tuple[float, float, float] = (0.0592, -0.3212, -0.9479)
    """Within a recipe, K goes as these powers of lr, tokens a parameter and steepness."""
    recipe_error: float = 0.0995
    """As a share of the borrowed K. All the runs of a recipe have it in common."""
    decay_error: float = 0.0544
    """Of the decay still to come, even where the curve has shown K."""
    trend_error: float = 0.0664
    """As a share of the fall that the trend predicts."""
    floor_error: float = 0.0003
    reach: float = 2.0
    """The distance between two runs' positions at which their errors' correlation is 1/e."""
    widening: tuple[float, ...] = (1.42, 1.19, 1.75, 1.76)
    """At each of `SHARES`, makes the interval cover 90% on sources that the fit did not see."""

    def borrowed_gain(self, covariates: FloatArray) -> FloatArray:
        return self.gain * np.exp(covariates @ [self.lr_power, self.length_power])


FITTED = Constants()


@dataclass(frozen=True, kw_only=True)
class LrSchedule:
    """The learning rate over a whole run, in tokens. Warm-up is linear."""

    kind: ScheduleKind
    total_tokens: float
    warmup_tokens: float = 0
    decay_tokens: float = 0
    """The linear decay that ends a `wsd` run, or one to zero that follows a cosine."""
    final_lr_fraction: float = 0

    def factor(self, tokens: FloatArray) -> FloatArray:
        """The share of the peak, leaving warm-up aside."""
        end, floor = self.total_tokens, self.final_lr_fraction
        if self.kind == "constant":
            return np.ones_like(tokens)
        if self.kind != "cosine":
            start = end - self.decay_tokens if self.kind == "wsd" else self.warmup_tokens
            return np.interp(tokens, [start, end], [1, floor])
        turn = end - self.decay_tokens
        angle = np.interp(tokens, [self.warmup_tokens, turn], [0, np.pi])
        tail = np.interp(tokens, [turn, end], [1, 0]) if self.decay_tokens else 1
        return (floor + (1 - floor) * (1 + np.cos(angle)) / 2) * tail

    @cached_property
    def _integrals(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        edges = np.linspace(0, self.total_tokens, _GRID)
        middles = (edges[1:] + edges[:-1]) / 2
        factor = self.factor(middles)
        area = np.cumsum(factor * np.minimum(1, middles / max(self.warmup_tokens, 1)))
        followed = np.diff(edges / (edges + _LAG * self.total_tokens))
        decay = np.convolve(1 - factor**_DECAY_POWER, followed)[: len(factor)]
        return edges, np.append(0, area * edges[1]), np.append(0, decay)

    def area_and_decay(self, tokens: ArrayLike) -> tuple[FloatArray, FloatArray]:
        """S and c."""
        edges, area, decay = self._integrals
        at = np.asarray(tokens, float)
        return np.interp(at, edges, area), np.interp(at, edges, decay)


@dataclass(frozen=True, kw_only=True)
class Cooldown(LrSchedule):
    """Follows `trunk`, then falls linearly to zero over the last `decay_tokens`."""

    trunk: LrSchedule

    def factor(self, tokens: FloatArray) -> FloatArray:
        start = self.total_tokens - self.decay_tokens
        return self.trunk.factor(np.minimum(tokens, start)) * super().factor(tokens)


@dataclass(frozen=True, kw_only=True)
class Curve:
    """Finite losses at rising token counts. A size or learning rate that is unknown is NaN."""

    tokens: FloatArray
    loss: FloatArray
    schedule: LrSchedule
    params: float = np.nan
    lr: float = np.nan

    @property
    def last_loss(self) -> float:
        """The end of a line through the last 2% of the curve, which averages noise away."""
        late = self.tokens >= 0.98 * self.tokens[-1]
        if late.sum() < FEWEST_POINTS:
            return float(self.loss[-1])
        return float(np.polyfit(self.tokens[late] / self.tokens[-1] - 1, self.loss[late], 1)[1])

    @property
    def position(self) -> FloatArray:
        """Where the run lies among others: the logs of size, length, peak and mean over peak lr."""
        total = self.schedule.total_tokens
        mean_factor = float(self.schedule.area_and_decay(total)[0]) / total
        return np.log([self.params, total, self.lr, mean_factor**_SCHEDULE_WEIGHT])

    def gain_covariates(self) -> tuple[FloatArray, float]:
        """The logs of K's two ratios, held to the measured range, and the error that this adds."""
        given = np.array([self.lr, self.schedule.total_tokens / self.params])
        held = np.clip(given, *np.transpose([_MEASURED_LRS, _MEASURED_RATIOS]))
        error = np.linalg.norm(np.where(held == given, 0, _UNKNOWN_GAIN_ERROR))
        return np.nan_to_num(np.log(held / [_USUAL_LR, _USUAL_RATIO])), float(error)


def thinned(tokens: FloatArray, values: FloatArray, most: int) -> tuple[FloatArray, FloatArray]:
    """Medians of consecutive points, at most `most` of them. The earliest few may be dropped."""
    size = -(-len(tokens) // most)
    if size <= 1:
        return tokens, values
    first = len(tokens) % size
    return (
        tokens[first:].reshape(-1, size).mean(axis=1),
        np.median(values[first:].reshape(-1, size), axis=1),
    )


@dataclass(frozen=True)
class Extrapolation:
    """One curve's own forecast at some token counts, with what its errors scale with."""

    log_loss: FloatArray
    by_gain: FloatArray
    """The change in log loss if the borrowed K were doubled."""
    by_decay: FloatArray
    """−K times the fourth root of the decay still to come, whose errors partly cancel."""
    by_trend: FloatArray
    """The fall in log loss that b predicts."""
    noise: FloatArray
    """The standard error that the points' scatter causes."""
    share_seen: float
    position: FloatArray
    covariates: FloatArray
    unknown_gain_error: float
    traits: FloatArray
    """The logs of lr, tokens a parameter and steepness, b·(S_now / S_end)^½. NaN if unknown."""

    def with_gain(self, ratio: float) -> "Extrapolation":
        """Had the borrowed K been `ratio` times as large. The forecast is linear in it."""
        return replace(
            self,
            log_loss=self.log_loss + (ratio - 1) * self.by_gain,
            by_gain=ratio * self.by_gain,
            by_decay=ratio * self.by_decay,
        )


def extrapolate(
    curve: Curve,
    at: ArrayLike,
    *,
    seen: float = np.inf,
    schedule: LrSchedule | None = None,
) -> Extrapolation | None:
    """From the points up to `seen` tokens, or None if too few of them follow the warm-up.

    `schedule` is for the rest of the run, should it differ from the curve's own.
    """
    stop = int(curve.tokens.searchsorted(seen, "right"))
    warm = int(curve.tokens.searchsorted(curve.schedule.warmup_tokens, "right"))
    if stop - warm < FEWEST_POINTS:
        return None
    now = curve.tokens[stop - 1]
    start = max(warm, min(int(curve.tokens.searchsorted(_WINDOW * now)), stop - FEWEST_POINTS))
    tokens, loss = thinned(curve.tokens[start:stop], curve.loss[start:stop], _MOST_POINTS)

    def terms(of: LrSchedule, where: ArrayLike) -> FloatArray:
        area, decay = of.area_and_decay(np.atleast_1d(where))
        trend = (area / of.area_and_decay(now)[0]) ** -_POWER - 1
        return np.array([np.ones_like(area), trend, -decay])

    past, future = terms(curve.schedule, tokens), terms(schedule or curve.schedule, at)
    level = float(np.median(loss[-3:]))
    observed = loss / level
    covariates, unknown_gain_error = curve.gain_covariates()
    gain = float(FITTED.borrowed_gain(covariates))
    scatter = point_scatter(observed)
    weight = 1 / (scatter**2 + len(tokens) * _MISFIT**2)
    fit = ObjectiveTerm(
        lambda it: (it @ past, np.broadcast_to(past, (len(it), *past.shape))),
        observed,
        Huber(2 * max(scatter, _MISFIT)),
        np.full(len(tokens), weight),
    )
    # The second problem borrows a larger K, to show how far the answer rests on it.
    borrowed = ObjectiveTerm(
        lambda it: (it[:, 2:], np.broadcast_to(np.eye(3)[:, 2:], (len(it), 3, 1))),
        np.array([[gain], [gain + _GAIN_SPREAD]]),
        PseudoHuber(),
        np.array([_GAIN_SPREAD**-2]),
    )
    unknowns = solve([fit, borrowed], np.tile([1, 0.1, gain], (2, 1)), tolerance=1e-6).unknowns
    # What the form misses of the latest points lasts, as far as it is not their noise.
    missed = np.median((observed - unknowns @ past)[:, -3:], axis=1, keepdims=True)
    missed *= _MISFIT**2 / (_MISFIT**2 + scatter**2 / 3)
    central, raised = np.log(level * np.maximum(unknowns @ future + missed, 0.01))
    matrix = weight * past @ past.T + np.diag([0, 0, _GAIN_SPREAD**-2])
    influence = weight * future.T @ np.linalg.pinv(matrix) @ past
    total = curve.schedule.total_tokens
    steepness = max(unknowns[0, 1] * (1 + terms(curve.schedule, total)[1, 0]), _LEAST_STEEPNESS)
    # Steepness says nothing without the tokens a parameter.
    traits = [curve.lr, total / curve.params, np.nan if np.isnan(curve.params) else steepness]
    return Extrapolation(
        log_loss=central,
        by_gain=(raised - central) * gain / _GAIN_SPREAD,
        by_decay=-gain * np.abs(future[2] - past[2, -1]) ** 0.25,
        by_trend=unknowns[0, 1] * future[1],
        noise=scatter * np.linalg.norm(influence, axis=1),
        share_seen=float(now / total),
        position=curve.position,
        covariates=covariates,
        unknown_gain_error=unknown_gain_error,
        traits=np.log(traits),
    )


def point_scatter(values: FloatArray) -> float:
    """The standard deviation of points about a smooth curve, from their second differences."""
    return float(1.4826 * np.median(np.abs(np.diff(values, 2))) / np.sqrt(6))


Reference = tuple[Extrapolation, float]
"""A finished run's forecast of its own end, and the true log loss there."""


def reference_runs(curve: Curve, finished: Sequence[Curve]) -> list[Reference]:
    """Forecast the nearest finished runs from the share of them that `curve` has done."""
    share = curve.tokens[-1] / curve.schedule.total_tokens
    references: list[Reference] = []
    for other in sorted(finished, key=lambda it: _distance(it.position, curve.position)):
        seen = share * other.schedule.total_tokens
        if seen < other.tokens[-1] and (own := extrapolate(other, other.tokens[-1], seen=seen)):
            references.append((own, float(np.log(other.last_loss))))
        if len(references) == _MOST_REFERENCES:
            break
    return references


def _distance(one: FloatArray, other: FloatArray) -> FloatArray:
    """What either run leaves unknown counts as a factor of e."""
    return np.linalg.norm(np.nan_to_num(one - other, nan=1), axis=-1)


def _in_recipe_of(job: Extrapolation, other: Extrapolation, constants: Constants) -> Extrapolation:
    """`other` with the K that it would have if the job's borrowed K were right."""
    log_ratio = np.nansum((other.traits - job.traits) * constants.recipe_powers)
    ratio = np.clip(np.exp(log_ratio), 1 / _MOST_GAIN_RATIO, _MOST_GAIN_RATIO)
    gain = ratio * constants.borrowed_gain(job.covariates)
    return other.with_gain(float(gain / constants.borrowed_gain(other.covariates)))


def corrected(
    forecasts: Sequence[Extrapolation],
    references: Sequence[Reference],
    constants: Constants = FITTED,
) -> tuple[FloatArray, FloatArray]:
    """The mean and covariance of log loss, over all the points of `forecasts` in turn.

    A forecast's error is u·by_gain + v·by_decay + w·by_trend + noise. The runs share u, and v and w
    are correlated between them by exp(−distance / reach). The answer is conditioned on what
    was missed on the `references`, which are taken relative to the first forecast.
    """
    every = [*forecasts, *(_in_recipe_of(forecasts[0], it, constants) for it, _ in references)]
    run = np.repeat(np.arange(len(every)), [len(it.log_loss) for it in every])
    log_loss, by_gain, by_decay, by_trend, noise = (
        np.concatenate([getattr(it, name) for it in every])
        for name in ("log_loss", "by_gain", "by_decay", "by_trend", "noise")
    )
    position = np.array([it.position for it in every])[run]
    alike = np.exp(-_distance(position[:, None], position) / constants.reach)
    alike[run[:, None] == run] = 1
    unknown = np.array([it.unknown_gain_error for it in every])[run]
    local = np.array(
        [unknown * by_gain, constants.decay_error * by_decay, constants.trend_error * by_trend]
    )
    covariance = constants.recipe_error**2 * np.outer(by_gain, by_gain) + alike * (local.T @ local)
    covariance += np.diag(noise**2 + constants.floor_error**2)
    count = len(run) - len(references)
    weights = np.linalg.solve(covariance[count:, count:], covariance[count:, :count]).T
    misses = np.array([truth for _, truth in references]) - log_loss[count:]
    left = covariance[:count, :count] - weights @ covariance[count:, :count]
    widening = np.interp([it.share_seen for it in every], SHARES, constants.widening)[run[:count]]
    return log_loss[:count] + weights @ misses, np.outer(widening, widening) * left
