"""Whether the runs follow the textbook form to within plain noise."""

import math

import numpy as np

from isocost.laws.forms import FORMS
from isocost.laws.problem import Problem
from isocost.laws.sample import Sample
from isocost.laws.solver import Huber, Misfit, solve
from isocost.shapes.arrays import FloatArray

_NEGLIGIBLE = 1e-4


def chance_of_pattern(sample: Sample) -> float:
    """How often pure noise would curve, or go by model, as much as the form's residuals do."""
    problem = Problem(FORMS["chinchilla"], sample.runs)
    starts = problem.starts(sample.loss)
    unknowns = solve([Misfit(problem, sample.log_loss, Huber(1.0))], starts, tolerance=1e-5).best
    predicted, jacobian = (each[0] for each in problem(unknowns[None]))
    size, data = (_standardised(np.log(sample.runs[name])) for name in ("params", "tokens"))
    cubic = np.array([size**i * data**j for i in range(4) for j in range(4 - i)])
    by_model = np.eye(sample.models.max() + 1)[:, sample.models]
    residuals = sample.log_loss - predicted
    return min(_chance_of_gain(residuals, jacobian, extra) for extra in (cubic, by_model))


def _standardised(values: FloatArray) -> FloatArray:
    return (values - values.mean()) / max(values.std(), 1e-9)


def _chance_of_gain(residuals: FloatArray, fitted: FloatArray, extra: FloatArray) -> float:
    """The p-value of an F test: would `extra` regressors explain this much of pure noise?"""
    (before, few), (after, many) = (
        _unexplained(residuals, each) for each in (fitted, np.vstack([fitted, extra]))
    )
    added, left = many - few, len(residuals) - many
    if added < 1 or left < 2:
        return 1.0
    root = np.cbrt(max(before - after, 0) / added / (after / left + _NEGLIGIBLE**2))
    # Paulson's normal approximation, which spares an import of SciPy.
    a, b = 2 / (9 * added), 2 / (9 * left)
    score = ((1 - b) * root - (1 - a)) / math.sqrt(a + b * root**2)
    return max(math.erfc(score / math.sqrt(2)) / 2, 1e-300)


def _unexplained(residuals: FloatArray, regressors: FloatArray) -> tuple[float, int]:
    """The sum of squares that is left, and the rank of the regressors."""
    columns = regressors.T / (np.linalg.norm(regressors, axis=1) + 1e-300)
    effects, _, rank, _ = np.linalg.lstsq(columns, residuals, rcond=1e-3)
    return float(((residuals - columns @ effects) ** 2).sum()), int(rank)
