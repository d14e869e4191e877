"""What public sweeps have in common, for the forecaster to lean on where runs say little.

`scripts/learn_prior.py` measures the values in `PRIOR`. The other beliefs are set, and broad.
"""

from dataclasses import dataclass, replace

import numpy as np

from isocost.laws.problem import PUBLISHED_REPEATS, Problem
from isocost.laws.solver import Misfit, Student
from isocost.shapes.arrays import FloatArray

Belief = tuple[float, float]
"""Centre and spread, in logs."""


@dataclass(frozen=True, kw_only=True)
class Prior:
    decay: Belief
    """gamma·alpha·beta/(alpha + beta): how fast the loss above the floor falls with compute."""
    gamma: Belief
    balance: Belief
    """alpha/beta."""
    bend: float
    """See `FormError`."""
    plain_bend: float
    """The bend of a form fitted by the paper's method, which misses by more."""
    tilt: float = 0.1
    drift: float = 0.04
    """About the gap between the IsoFLOP and parametric exponents of public sweeps."""
    target_noise: float = 0.003
    """How far a large run falls from its ladder for reasons of its own, in log loss."""
    minor_term: Belief = (-2.5, 1.5)
    """Any further term against the two main ones, in the middle of the runs."""
    equal_exponents: bool = False
    """Whether alpha is held to beta, so that size and tokens grow alike."""


PRIOR = Prior(
    decay=(-2.11, 0.25), gamma=(-0.81, 0.49), balance=(0.32, 0.25), bend=0.08, plain_bend=0.22
)

_DEGREES = 4.0
_FLOOR = (-0.45, 0.5)
"""The floor against the lowest loss."""
_SIZE_AGAINST_DATA = (0.0, 2.0)
_SHAPE_EXPONENT = (-0.5, 0.5)
_EQUAL_SPREAD = 0.05
_REPEAT_SPREAD = 0.7


def textbook_prior(prior: Prior) -> Prior:
    """The Chinchilla form, with little said about its exponents."""
    return replace(
        prior, decay=(-1.85, 0.45), gamma=(0.0, 0.1), balance=(0.0, 0.6), minor_term=(-9.0, 1.0)
    )


def _joint_student(scores: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """A multivariate t: a sweep that is unusual in one way is let off in the others too."""
    count = scores.shape[1]
    ratio = (scores**2).sum(axis=1, keepdims=True) / _DEGREES
    spread = np.ones_like(scores)
    weight = spread * (_DEGREES + count) / _DEGREES / (1 + ratio)
    return spread * (_DEGREES + count) / (2 * count) * np.log1p(ratio), weight, weight.copy()


def main_features(problem: Problem, unknowns: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The logs of decay, gamma and balance (B, 3), and their derivatives (B, K, 3)."""
    places = [problem.index[name] for name in ("alpha", "beta", "gamma")]
    alpha, beta, gamma = unknowns[:, places].T
    log_share = beta - np.logaddexp(alpha, beta)
    jacobian = np.zeros((*unknowns.shape, 3))
    jacobian[:, places] = [[0, 0, 1], [1, 0, -1], [1, 1, 0]]
    jacobian[:, places[:2], 0] += np.exp(log_share)[:, None] * [1, -1]
    return np.stack([gamma + alpha + log_share, gamma, alpha - beta], axis=1), jacobian


def prior_misfits(
    problem: Problem,
    prior: Prior,
    lowest_loss: float,
    shifts: np.random.Generator | None = None,
    count: int = 1,
) -> list[Misfit]:
    """The prior as parts of an objective. With `shifts`, `count` problems each get a draw of it."""
    centres, spreads = np.array([prior.decay, prior.gamma, prior.balance]).T
    contrasts, minor_centres = _minor_beliefs(problem, prior, lowest_loss)

    def main(unknowns: FloatArray) -> tuple[FloatArray, FloatArray]:
        features, jacobian = main_features(problem, unknowns)
        return features / spreads, jacobian / spreads

    def minor(unknowns: FloatArray) -> tuple[FloatArray, FloatArray]:
        return unknowns @ contrasts, np.broadcast_to(contrasts, (len(unknowns), *contrasts.shape))

    def drawn(centre: FloatArray) -> FloatArray:
        return centre if shifts is None else centre + paired_normals(shifts, count, len(centre))

    return [
        Misfit(main, drawn(centres / spreads), _joint_student),
        Misfit(minor, drawn(minor_centres), Student(1.0, 8.0)),
    ]


def paired_normals(random: np.random.Generator, count: int, size: int) -> FloatArray:
    """(count, size), each even row followed by its negative, so that a mean of few is steady."""
    half = random.standard_normal((count // 2, 1, size))
    return (half * [[1], [-1]]).reshape(count, size)


def _minor_beliefs(
    problem: Problem, prior: Prior, lowest_loss: float
) -> tuple[FloatArray, FloatArray]:
    """Broad beliefs that hold what the runs leave free: contrasts (K, m), centres (m,)."""
    unit = dict(zip(problem.index, np.eye(len(problem.index)), strict=True))
    main_terms = (unit["A"] + unit["B"]) / 2
    beliefs = [
        (unit["E"], np.log(lowest_loss) + _FLOOR[0], _FLOOR[1]),
        (unit["A"] - unit["B"], *_SIZE_AGAINST_DATA),
    ]
    for term in problem.form.terms[2:]:
        beliefs.append((unit[term.scale] - main_terms, *prior.minor_term))
        if isinstance(term.exponent, str):
            beliefs.append((unit[term.exponent], *_SHAPE_EXPONENT))
    if prior.equal_exponents:
        beliefs.append((unit["alpha"] - unit["beta"], 0.0, _EQUAL_SPREAD))
    if problem.form.repeats:
        beliefs += [(unit[k], np.log(v), _REPEAT_SPREAD) for k, v in PUBLISHED_REPEATS.items()]
    contrasts, centres, spreads = map(np.array, zip(*beliefs, strict=True))
    return contrasts.T / spreads, centres / spreads
