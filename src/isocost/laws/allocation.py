"""The best size for a compute budget, under C = 6ND."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from isocost.estimate import QUANTILES, Estimate
from isocost.laws.law import Law
from isocost.laws.points import Counting, Points
from isocost.laws.scope import FittedRange
from isocost.shapes.arrays import FloatArray
from isocost.shapes.flops import textbook_flops

_LOG_RATIOS = np.linspace(np.log(1e-5), np.log(1e9), 129)
"""The tokens per parameter among which the valley's bottom is sought."""


@dataclass(frozen=True, kw_only=True)
class Allocator:
    """A rule for the best size alone: N = scale · C^exponent."""

    name: str
    source: str
    counting: Counting = "total"
    fitted_range: FittedRange | None = None
    scale: float
    exponent: float
    draws: tuple[tuple[float, float], ...] = field(default=(), repr=False)
    """Plausible pairs of scale and exponent."""
    frontier: Law | None = None
    """A law of the loss that holds along the best sizes, and nowhere else."""
    warnings: tuple[str, ...] = ()

    def params_for_flops(self, flops: ArrayLike) -> FloatArray:
        return self.scale * np.asarray(flops, float) ** self.exponent

    def loss_for_flops(self, flops: float) -> Estimate | None:
        """The loss at the best size, where the rule came with one."""
        if self.frontier is None:
            return None
        return self.frontier.predict(on_budget(self.params_for_flops(flops), flops))[0]

    def notes(self, points: Points) -> list[str]:
        """Sentences for an answer: where the rule is from, and how far the points extrapolate."""
        said = [f"The size follows the rule {self.name} ({self.source})."]
        return said + ([self.fitted_range.extrapolation(points)] if self.fitted_range else [])


def on_budget(params: ArrayLike, flops: ArrayLike) -> Points:
    """The runs of these sizes that spend `flops`."""
    return Points(params, np.divide(flops, textbook_flops(np.asarray(params, float), 1)))


def best_size(law: Law | Allocator, flops: float) -> Estimate:
    """Parameters with the lowest loss for this compute, and the 90% range of that size."""
    if isinstance(law, Allocator):
        draws = np.array([scale * flops**exponent for scale, exponent in law.draws])
        return estimate_from(float(law.params_for_flops(flops)), draws)
    return estimate_from(float(best_sizes(law, flops)), best_size_draws(law, flops))


def best_sizes(law: Law, flops: ArrayLike) -> FloatArray:
    """The best size for each budget."""
    budgets = np.asarray(flops, float)[..., None]
    coarse = _lowest(law.loss, budgets, _LOG_RATIOS)
    close = coarse[..., None] + np.linspace(-0.2, 0.2, 41)
    return _size(budgets[..., 0], _lowest(law.loss, budgets, close))


def best_size_draws(law: Law, flops: float) -> FloatArray:
    """The best size on each of the law's plausible surfaces; empty if it has none."""
    if law.draws is None or law.error is None:
        return np.empty(0)
    bottoms = _size(flops, _lowest(law.loss_draws, flops, _LOG_RATIOS))
    return bottoms * law.error.size_factors(flops, len(bottoms))


def estimate_from(value: float, draws: FloatArray) -> Estimate:
    """`value`, with the middle 90% of the draws stretched to include it."""
    if not len(draws):
        return Estimate(value)
    low, high = np.quantile(draws, QUANTILES, method="inverted_cdf")
    return Estimate(value, min(float(low), value), max(float(high), value))


def _size(flops: ArrayLike, log_ratio: FloatArray) -> FloatArray:
    return np.sqrt(np.divide(flops, textbook_flops(np.exp(log_ratio), 1)))


def _lowest(
    loss: Callable[[Points], FloatArray | None], flops: ArrayLike, log_ratios: FloatArray
) -> FloatArray:
    """The log ratio at the vertex of a parabola through the lowest three on an even grid."""
    losses = np.log(np.asarray(loss(on_budget(_size(flops, log_ratios), flops))))
    middle = np.clip(losses.argmin(axis=-1, keepdims=True), 1, losses.shape[-1] - 2)
    left, centre, right = (np.take_along_axis(losses, middle + k, -1) for k in (-1, 0, 1))
    shift = np.clip((left - right) / np.maximum(2 * (left + right - 2 * centre), 1e-300), -1, 1)
    first, spacing = log_ratios[..., :1], np.diff(log_ratios[..., :2])
    return (first + (middle + shift) * spacing)[..., 0]
