"""How far a mean over a few seeds or repeats may be from the truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from isocost.estimate import QUANTILES
from isocost.shapes.arrays import FloatArray

_MANY_SAMPLES = 1e6
_TINY = 1e-300


@dataclass(frozen=True)
class Noise:
    """Variances of the logs of means, with their degrees of freedom. Sums follow Welch."""

    variance: FloatArray
    freedom: FloatArray

    def __add__(self, other: "Noise") -> "Noise":
        variance = self.variance + other.variance
        parts = self.variance**2 / self.freedom + other.variance**2 / other.freedom
        return Noise(variance, (variance**2 + _TINY) / (parts + _TINY))

    def __getitem__(self, index: Any) -> "Noise":
        return Noise(self.variance[index], self.freedom[index])

    def margin(self, quantile: float = QUANTILES[1]) -> FloatArray:
        return np.asarray(stdtrit(self.freedom, quantile) * np.sqrt(self.variance), float)


def noise_of_means(samples: Sequence[FloatArray], assumed_sd: FloatArray | float) -> Noise:
    """Each shape's samples are (repeats, targets), and not finite or zero where unknown.

    A few repeats can agree by luck, so no shape is given less than the spread pooled over all.
    """
    logs = [np.ma.log(np.ma.masked_invalid(each)) for each in samples]
    counts = np.array([each.count(axis=0) for each in logs]).clip(1)
    squares = np.array([each.var(axis=0).filled(0) for each in logs]) * counts
    freedom = (counts - 1).sum(axis=0)
    own = squares / (counts - 1).clip(1)
    measured = np.maximum(own, squares.sum(axis=0) / freedom.clip(1))
    variance = np.where(freedom > 0, measured, np.square(assumed_sd)) / counts
    freedom = np.where(freedom > 0, freedom, _MANY_SAMPLES)
    return Noise(variance, np.broadcast_to(freedom, variance.shape))
