"""The best value of one swept setting, from a parabola in its logarithm."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isocost.errors import NoAnswerError

Edge = Literal["lowest", "highest", "only"]

# Logs print one setting to different numbers of digits: 3.45e-4 and 3.453e-4.
_SAME_SETTING = 0.005


@dataclass(frozen=True)
class Sweep:
    best: float
    edge: Edge | None
    """Set when the lowest loss is at that end of the grid, so the true best may lie beyond it."""
    tried: tuple[float, ...]
    losses: tuple[float, ...]
    """The mean over repeats at each value tried; infinite where a run diverged."""

    @property
    def loss(self) -> float:
        """The lowest that was measured."""
        return min(self.losses)


def nominal_values(values: ArrayLike, tolerance: float = _SAME_SETTING) -> NDArray[np.float64]:
    """Each value replaced by the least of those that differ from it by rounding alone."""
    distinct, place = np.unique(np.asarray(values, dtype=float), return_inverse=True)
    is_new = np.diff(np.log(distinct), prepend=-np.inf) > tolerance
    return distinct[is_new][np.cumsum(is_new) - 1][place]


def best_of_sweep(values: ArrayLike, losses: ArrayLike) -> Sweep:
    """The minimum of the parabola through the best learning rate (or batch) and its neighbours.

    A loss that is not finite marks a diverged run. At an edge, or beside a diverged run, the best
    grid point is kept.
    """
    tried, point = np.unique(nominal_values(values), return_inverse=True)
    loss = np.asarray(losses, dtype=float)
    mean = np.bincount(point, np.where(np.isfinite(loss), loss, np.inf)) / np.bincount(point)
    if not np.isfinite(mean).any():
        raise NoAnswerError("A run diverged at every learning rate. Sweep lower rates.")

    lowest = int(np.argmin(mean))
    best = float(tried[lowest])
    ends: dict[int, Edge] = {0: "lowest", len(mean) - 1: "highest" if len(mean) > 1 else "only"}
    edge = ends.get(lowest)
    bracket = slice(lowest - 1, lowest + 2)
    if edge is None and np.isfinite(mean[bracket]).all():
        curvature, slope, _ = np.polyfit(np.log(tried[bracket] / best), mean[bracket], 2)
        best *= float(np.exp(-slope / (2 * curvature)))
    return Sweep(best, edge, tuple(tried.tolist()), tuple(mean.tolist()))
