"""Learning the effect of experts from a table's own runs, with the borrowed effect as its prior.

The effect's three coefficients are fitted together with the forecaster's. The law itself is then
fitted to the equivalent runs of one sparsity, by whichever method was asked for.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from isocost.estimate import Estimate
from isocost.laws.coefficients import DRAWS
from isocost.laws.experts import (
    BORROWED_EXPERTS,
    COEFFICIENTS,
    MOST_SPARSITY,
    ExpertEffect,
    log_gains,
    scaled,
)
from isocost.laws.forecaster import FORECAST_FORMS, TOLERANCE, Pilot, pilot_fit
from isocost.laws.forms import AnyForm
from isocost.laws.law import estimate_from
from isocost.laws.objective import Prior
from isocost.laws.repeats import on_fresh_data
from isocost.laws.solver import Model, ObjectiveTerm, Student, information, solve
from isocost.laws.variables import SPARSITY, Sample, span
from isocost.shapes.arrays import FloatArray

_FEWEST_DENSE = 3
"""With so many dense runs, the law's formula is that of dense models."""
_LIKE_THE_USUAL = 2.0
_TRUST = 20.0
"""The runs count as at most this many independent ones."""
_LOCALITY = 0.7
_DEGREES = 5.0
_NUDGE = 1e-6
_ROUNDS = 2
_SPARSITIES_SHOWN = (4, 16)


@dataclass(frozen=True)
class SparseSaving:
    sparsity: float
    """Total over active parameters."""
    multiplier: Estimate
    """A dense model's compute for the same loss, over the mixture's."""


@dataclass(frozen=True, kw_only=True)
class FittedExperts:
    """What `fit` reports of the effect of experts."""

    mixtures: int
    usual_sparsity: float
    """That of the models which the formula, the routes and the best size are about."""
    coefficients: dict[str, Estimate]
    savings: tuple[SparseSaving, ...]
    """At the compute of the largest mixture."""


def fitted_experts(effect: ExpertEffect, sample: Sample) -> FittedExperts:
    assert effect.seen
    sparse = sample.runs[SPARSITY] > 1
    shown = np.unique([float(f"{it:.2g}") for it in (*effect.seen, *_SPARSITIES_SHOWN)])
    largest = largest_mixture(sample)
    draws = effect.coefficient_draws(DRAWS)
    return FittedExperts(
        mixtures=int(sparse.sum()),
        usual_sparsity=effect.usual_sparsity,
        coefficients=dict(
            zip(COEFFICIENTS, map(estimate_from, effect.coefficients, draws), strict=True)
        ),
        savings=tuple(
            map(SparseSaving, shown.tolist(), effect.multipliers(largest | {SPARSITY: shown}))
        ),
    )


def largest_mixture(sample: Sample) -> dict[str, FloatArray]:
    return sample.take([np.argmax(sample.flops * (_sparsity(sample) > 1))]).runs


def _sparsity(sample: Sample) -> FloatArray:
    return sample.runs.get(SPARSITY, np.ones(len(sample)))


def usual_sparsity(sample: Sample) -> float:
    sparsity = _sparsity(sample)
    is_dense = (sparsity == 1).sum() >= min(_FEWEST_DENSE, len(sample))
    return 1.0 if is_dense else float(np.median(sparsity[sparsity > 1]))


def is_of_usual_kind(sample: Sample) -> NDArray[np.bool_]:
    """Which runs are near enough to the usual sparsity to be compared by size and tokens alone."""
    usual = usual_sparsity(sample)
    distance = np.abs(np.log(_sparsity(sample) / usual))
    return distance <= (0 if usual == 1 else max(np.log(_LIKE_THE_USUAL), distance.min()))


def of_one_sparsity(sample: Sample, effect: ExpertEffect | None) -> Sample:
    """Runs of equal loss at the usual sparsity. Each keeps its total size, by which it overfits."""
    if effect is None:
        return sample
    runs = dict(effect.equivalent(sample.runs))
    runs[SPARSITY] = sample.runs[SPARSITY] * (sample.runs["params"] / runs["params"])
    return Sample(runs, sample.loss, sample.trunks)


def fit_experts(sample: Sample, form: AnyForm | None, prior: Prior) -> ExpertEffect | None:
    """None for dense runs, and for a form that accounts for experts itself."""
    sparsity = _sparsity(sample)
    if not (sparse := sparsity > 1).any() or (form and form.models_experts):
        return None
    effect = replace(
        BORROWED_EXPERTS,
        seen=span(sparsity[sparse]),
        most_sparsity=max(MOST_SPARSITY, float(sparsity.max())),
        usual_sparsity=usual_sparsity(sample),
    )
    if np.ptp(sparsity) == 0 or (form and form.other_variables):
        # The forecaster's form cannot follow a further variable, and one sparsity shows nothing.
        return replace(effect, surest_sparsity=float(np.exp(np.log(sparsity).mean())))
    thin = sample.thinned()[0]
    thin = Sample(on_fresh_data(thin.runs), thin.loss, thin.trunks)
    for _ in range(_ROUNDS):
        effect = _refitted(thin, effect, prior)
    return replace(effect, flops=max(effect.flops, float(sample.flops[sparse].max())))


def _refitted(sample: Sample, effect: ExpertEffect, prior: Prior) -> ExpertEffect:
    """The posterior's mode and its Laplace covariance. `effect` sets the weights and the noise."""
    pilot = pilot_fit(of_one_sparsity(sample, effect), FORECAST_FORMS["forecaster"], prior)
    own = len(pilot.unknowns)
    weights = pilot.weights(_LOCALITY)
    whitening = np.linalg.inv(BORROWED_EXPERTS.root)
    terms = [
        ObjectiveTerm(
            _joint_model(pilot, sample, effect.usual_sparsity),
            sample.log_loss,
            Student(pilot.noise, _DEGREES),
            weights * min(_TRUST, len(sample)),
        ),
        ObjectiveTerm(
            _linear(np.vstack([np.zeros((own, len(whitening))), whitening.T])),
            whitening @ np.log(BORROWED_EXPERTS.coefficients),
            Student(1.0, _DEGREES),
        ),
        *(replace(term, model=_of_first(term.model, own)) for term in pilot.beliefs()),
    ]
    start = np.concatenate([pilot.unknowns, np.log(effect.coefficients)])
    best = solve(terms, start[None], tolerance=TOLERANCE).best
    covariance = np.linalg.pinv(information(terms, best), hermitian=True)[own:, own:]
    return replace(
        effect,
        coefficients=tuple(np.exp(best[own:]).tolist()),
        root=tuple(map(tuple, np.linalg.cholesky(covariance).tolist())),  # type: ignore[arg-type]
        surest_sparsity=float(np.exp(weights @ np.log(sample.runs[SPARSITY]))),
    )


def _joint_model(pilot: Pilot, sample: Sample, usual_sparsity: float) -> Model:
    """Log loss from the form's unknowns followed by the logs of w, v and s."""
    problem, own = pilot.problem, len(pilot.unknowns)

    def model(unknowns: FloatArray) -> tuple[FloatArray, FloatArray]:
        count = unknowns.shape[1]
        tried = (unknowns[:, None] + _NUDGE * np.eye(count + 1, count, -1)).reshape(-1, count)
        values = {k: each[:, None] for k, each in problem.coefficients(tried[:, :own]).items()}
        gains = log_gains(np.exp(tried.T[own:, :, None]), sample.runs[SPARSITY], usual_sparsity)
        logs = np.log(problem.form.loss(values, scaled(sample.runs, *gains)))
        logs = logs.reshape(len(unknowns), count + 1, -1)
        return logs[:, 0], (logs[:, 1:] - logs[:, :1]) / _NUDGE

    return model


def _linear(matrix: FloatArray) -> Model:
    return lambda unknowns: (
        unknowns @ matrix,
        np.broadcast_to(matrix, (len(unknowns), *matrix.shape)),
    )


def _of_first(model: Model, count: int) -> Model:
    """A model of the first `count` unknowns, as one of them all."""

    def padded(unknowns: FloatArray) -> tuple[FloatArray, FloatArray]:
        predicted, jacobian = model(unknowns[:, :count])
        return predicted, np.pad(jacobian, ((0, 0), (0, unknowns.shape[1] - count), (0, 0)))

    return padded
