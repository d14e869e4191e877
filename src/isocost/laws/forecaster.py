"""The default fit, built to forecast runs larger than those it is given.

No formula holds over a whole sweep, so runs count for more the nearer they are to the best one.
Their errors are mostly shared, so against the prior n runs count as √n independent ones. The
forecast is the mean of many refits, each with its own resample of the runs and draw from the prior.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from isocost.laws.coefficients import DRAWS, CoefficientSamples, Fitted, form_error
from isocost.laws.forms import FORMS, SHAPE_TERMS, PowerLawForm, Term
from isocost.laws.objective import (
    PRIOR,
    Prior,
    Problem,
    paired_normals,
    prior_terms,
    textbook_prior,
    with_unknown_floor,
)
from isocost.laws.solver import Huber, ObjectiveTerm, Student, information, solve
from isocost.laws.variables import Sample
from isocost.shapes.arrays import FloatArray

TOLERANCE = 1e-3

_DEGREES = 5.0
_USUAL_NOISE = 0.005
_USUAL_NOISE_RUNS = 2
"""The usual noise counts as much as this many residuals."""
_LEAST_NOISE = 1e-5
_NOISE_ROUNDS = 12

_NEGLIGIBLE = 1e-4

_SHORT_RUNS = Term("T", "tokens", 1.5)
"""Runs of few steps lose more than the main terms say. This keeps them from bending the rest."""

LOCALITY = 1.3
"""See `Pilot.weights`. The first fit and the noise take half, so that more runs bear on them."""
_UNKNOWN_FLOOR_SHARE = 0.2
"""The share of refits that leave the floor to the runs, in case the corpus is unlike web text."""
_EQUAL_SHARE = 0.25
"""The share of refits in which size and tokens grow alike, as several studies found."""
_TEXTBOOK_LOG_ODDS = -4.0
_MOST_TEXTBOOK_SHARE = 0.95
_UNREMARKABLE, _RULED_OUT = 0.1, 1e-3
"""Chances that noise would make the pattern in the Chinchilla form's residuals."""
_FEWEST_REFITS = 60
_REACH = (1, 10, 100, 1e4)
"""Multiples of the best run's compute at which the refits are averaged."""
_NEAR_WEIGHT = 0.1
_STARTS = 3

_REPEATED = 1.5
_FEWEST_SHAPES = 6
_LEAST_SHAPE_SPREAD = 0.3
_FOLDS = 8
_CLEARLY_LESS = 0.85


@dataclass(frozen=True)
class Pilot:
    """A first MAP fit, which sets the runs' weights and noise and starts every refit."""

    sample: Sample
    counts: FloatArray
    """The rows that each run stands for."""
    problem: Problem
    prior: Prior
    unknowns: FloatArray
    progress: FloatArray
    """The log of the least compute that reaches each run's loss, less that of the best run."""
    noise: float

    def weights(self, locality: FloatArray | float) -> FloatArray:
        """They sum to one. A locality of 0 weighs all runs alike, and 1 by their compute."""
        weights = self.counts * np.exp(locality * self.progress)
        return weights / weights.sum(axis=-1, keepdims=True)

    def trusted(self, weights: FloatArray) -> FloatArray:
        """Scaled to sum to the number of independent runs that the table is worth."""
        return weights * np.sqrt(len(self.sample)) / weights.sum(axis=-1, keepdims=True)

    def data_term(self, weights: FloatArray, jitter: FloatArray | float = 0.0) -> ObjectiveTerm:
        observed = self.sample.log_loss + jitter
        return ObjectiveTerm(self.problem, observed, Student(self.noise, _DEGREES), weights)

    def objective(self, weights: FloatArray) -> list[ObjectiveTerm]:
        return [self.data_term(weights), *self.beliefs()]

    def beliefs(
        self, shifts: np.random.Generator | None = None, count: int = 1
    ) -> list[ObjectiveTerm]:
        return prior_terms(self.problem, self.prior, self.sample, shifts, count)

    def settled(self, locality: float) -> "Pilot":
        """Refitted, with every run trusted in full, until the noise is what the fit leaves."""
        pilot = self
        for _ in range(_NOISE_ROUNDS):
            before, pilot = pilot.noise, pilot._with_noise_measured(locality)
            if abs(pilot.noise / before - 1) < 0.1:
                break
        return pilot

    def log_evidence(self) -> float:
        """Laplace's estimate of how likely the prior makes the runs, once settled at locality 0."""
        terms = self.objective(np.ones(len(self.sample)))
        solution = solve(terms, self.unknowns[None], tolerance=TOLERANCE)
        matrix = information(terms, solution.best) + np.eye(len(self.unknowns)) / 4
        prior = self.prior
        beliefs = [prior.decay, prior.gamma, prior.balance, prior.floor, prior.minor_term]
        volume = np.linalg.slogdet(matrix)[1] / 2 + sum(np.log(spread) for _, spread in beliefs)
        return float(-solution.cost[0] - len(self.sample) * np.log(self.noise) - volume)

    def _with_noise_measured(self, locality: float) -> "Pilot":
        weights = self.weights(locality) * len(self.sample)
        terms = self.objective(weights)
        unknowns = solve(terms, self.unknowns[None], tolerance=TOLERANCE).best
        predicted, jacobian = (each[0] for each in self.problem(unknowns[None]))
        residuals = predicted - self.sample.log_loss
        spread = np.linalg.pinv(information(terms, unknowns), hermitian=True) @ jacobian
        pull = weights * terms[0].penalty(residuals)[1]
        # A run that the fit can follow freely says nothing about the noise.
        free = np.clip(1 - pull * (jacobian * spread).sum(axis=0), 0, 1)
        variance = pull @ residuals**2 * self.noise**2 / max(weights @ free, 1e-9)
        share = free.sum() / (free.sum() + _USUAL_NOISE_RUNS)
        noise = max(variance, 1e-300) ** (share / 2) * _USUAL_NOISE ** (1 - share)
        return replace(self, unknowns=unknowns, noise=max(float(noise), _LEAST_NOISE))


def pilot_fit(
    sample: Sample, form: PowerLawForm, prior: Prior, locality: float = LOCALITY / 2
) -> Pilot:
    sample, counts = sample.thinned()
    problem = Problem(form, sample.runs)
    starts = problem.starts(sample.loss)
    by_compute = np.log(sample.flops / sample.flops.max())
    pilot = Pilot(sample, counts, problem, prior, starts[0], by_compute, 2 * _USUAL_NOISE)
    terms = pilot.objective(len(sample) * pilot.weights(locality))
    unknowns = solve(terms, starts, tolerance=TOLERANCE).best
    floor = np.exp(unknowns[problem.index["E"]])
    log_excess = np.log(np.maximum(np.exp(problem.log_loss(unknowns)) - floor, 1e-12))
    progress = (log_excess.min() - log_excess) / np.exp(prior.decay[0])
    return replace(pilot, unknowns=unknowns, progress=progress).settled(locality)


def chance_of_pattern(sample: Sample) -> float:
    """How often pure noise would curve, or go by model, as much as the form's residuals do."""
    problem = Problem(FORMS["chinchilla"], sample.runs)
    starts = problem.starts(sample.loss)
    unknowns = solve(
        [ObjectiveTerm(problem, sample.log_loss, Huber(1.0))], starts, tolerance=1e-5
    ).best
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


def _forecast_form(*, shape: bool, repeats: bool) -> PowerLawForm:
    terms, name = (*FORMS["outer"].terms, _SHORT_RUNS), "forecaster"
    if shape:
        terms, name = (*terms, *SHAPE_TERMS), f"{name}+shape"
    if repeats:
        name += "+repeats"
    return PowerLawForm(name, terms, outer=True, repeats=repeats)


FORECAST_FORMS = {
    form.name: form
    for form in (_forecast_form(shape=s, repeats=r) for s in (False, True) for r in (False, True))
}


def best_forecast_form(sample: Sample, prior: Prior = PRIOR) -> PowerLawForm:
    """Repeats are modelled if there are any, and shape if that predicts left-out models better."""
    repeats = bool(sample.epochs.max() > _REPEATED)
    plain, shaped = (_forecast_form(shape=shape, repeats=repeats) for shape in (False, True))
    if not _varies_in_shape(sample):
        return plain
    plain_error, shaped_error = (
        _cross_validation_error(sample, form, prior) for form in (plain, shaped)
    )
    return shaped if shaped_error < _CLEARLY_LESS * plain_error else plain


def _varies_in_shape(sample: Sample) -> bool:
    """Whether models of like size differ in their width per layer."""
    if "width" not in sample.runs or sample.models.max() + 1 < _FEWEST_SHAPES:
        return False
    size = np.log(sample.runs["params"])
    aspect = np.log(sample.runs["width"] / sample.runs["layers"])
    trend = np.stack([np.ones_like(size), size - size.mean()], axis=1)
    return bool((aspect - trend @ np.linalg.lstsq(trend, aspect)[0]).std() > _LEAST_SHAPE_SPREAD)


def _cross_validation_error(sample: Sample, form: PowerLawForm, prior: Prior) -> float:
    pilot = pilot_fit(sample, form, prior)
    folds = pilot.sample.models % _FOLDS
    weights = pilot.weights(LOCALITY / 2) * (folds != np.arange(_FOLDS)[:, None])
    terms = pilot.objective(len(folds) * weights)
    refits = solve(terms, np.tile(pilot.unknowns, (_FOLDS, 1)), tolerance=TOLERANCE).unknowns
    predicted = pilot.problem(refits)[0][folds, np.arange(len(folds))]
    return float(np.abs(predicted - pilot.sample.log_loss).mean())


def forecast(
    sample: Sample, form: PowerLawForm, prior: Prior = PRIOR, refits: int = DRAWS
) -> Fitted:
    pilot = pilot_fit(sample, form, prior)
    textbook, share = _textbook_fit(sample, pilot)
    if share > 0.5:
        # Far from the prior, the first fit may have stopped short and taken its misses for noise.
        pilot = replace(textbook, prior=prior).settled(0.0)
    unknowns = _refits(pilot, textbook, share, max(refits, _FEWEST_REFITS))
    draws = CoefficientSamples.of(form, **pilot.problem.coefficients(unknowns))
    surface = _mean_coefficients(pilot, draws)
    residuals = np.log(surface.loss(pilot.sample.runs)[0]) - pilot.sample.log_loss
    weights = pilot.weights(LOCALITY)
    objective = weights @ pilot.data_term(weights).penalty(residuals)[0]
    error = form_error(pilot.sample, pilot.noise, prior.bend, prior)
    return Fitted(surface, draws, error, float(objective))


def prior_mixture(prior: Prior) -> list[tuple[Prior, float]]:
    """The priors that the resampled refits take, each with its share of them."""
    return [
        (prior, 1 - _UNKNOWN_FLOOR_SHARE - _EQUAL_SHARE),
        (with_unknown_floor(prior), _UNKNOWN_FLOOR_SHARE),
        (replace(prior, equal_exponents=True), _EQUAL_SHARE),
    ]


def _refits(pilot: Pilot, textbook: Pilot, textbook_share: float, count: int) -> FloatArray:
    """(count, K) unknowns. The generator is seeded, so one table always gives one law."""
    random = np.random.default_rng(0)
    textbook_pairs = round(textbook_share * count / 2)
    priors, shares = zip(*prior_mixture(pilot.prior), strict=True)
    pairs = np.diff(np.round(np.cumsum([0, *shares]) * (count // 2 - textbook_pairs))).astype(int)
    refits = [
        _resampled_fits(replace(pilot, prior=prior), each, random)
        for prior, each in zip(priors, pairs, strict=True)
    ]
    jitter = textbook.noise * paired_normals(random, 2 * textbook_pairs, len(pilot.sample))
    return np.concatenate([*refits, _fits(textbook, np.ones_like(jitter), jitter, random)])


def _resampled_fits(pilot: Pilot, pairs: int, random: np.random.Generator) -> FloatArray:
    """A Bayesian bootstrap: each refit draws a weight for every training run."""
    luck = random.exponential(size=(2 * pairs, len(pilot.sample)))[:, pilot.sample.trunks]
    return _fits(pilot, pilot.trusted(pilot.weights(LOCALITY) * luck), 0.0, random)


def _textbook_fit(sample: Sample, pilot: Pilot) -> tuple[Pilot, float]:
    """The Chinchilla form's fit, and the chance that it is exact but for independent noise."""
    if (chance := chance_of_pattern(pilot.sample)) < _RULED_OUT:
        return pilot, 0.0
    textbook = pilot_fit(sample, pilot.problem.form, textbook_prior(pilot.prior), locality=0.0)
    log_odds = _TEXTBOOK_LOG_ODDS + textbook.log_evidence() - pilot.settled(0.0).log_evidence()
    # Evidence takes the residuals for random. Where they may not be, it is discounted.
    log_odds += 2 * min(0.0, np.log(chance / _UNREMARKABLE))
    return textbook, float(min(_MOST_TEXTBOOK_SHARE, (1 + np.tanh(log_odds / 2)) / 2))


def _fits(
    pilot: Pilot, weights: FloatArray, jitter: FloatArray | float, random: np.random.Generator
) -> FloatArray:
    """A fit for each row of weights, with `jitter` on the log losses and a draw from the prior."""
    terms = [pilot.data_term(weights, jitter), *pilot.beliefs(random, len(weights))]
    starts = np.tile(pilot.unknowns, (len(weights), 1))
    return solve(terms, starts, tolerance=TOLERANCE, steps=40).unknowns


def _mean_coefficients(pilot: Pilot, draws: CoefficientSamples) -> CoefficientSamples:
    """The one set of coefficients nearest to the draws' mean, from the best run to far beyond it.

    The refits barely see the small runs. Among those, a fit that weighs all runs alike settles
    what the mean leaves free.
    """
    chosen = np.argsort(pilot.progress)[np.linspace(0, len(pilot.sample) - 1, 40).astype(int)]
    growth = np.sqrt(np.outer(_REACH, np.exp(-pilot.progress[chosen]))).ravel()
    near = pilot.sample.take(chosen).runs
    far = {
        name: np.tile(each, len(_REACH)) * growth ** (1 / 3 if name in ("width", "layers") else 1)
        for name, each in near.items()
    }
    problem = Problem(pilot.problem.form, {name: np.append(far[name], near[name]) for name in near})
    terms = pilot.objective(len(pilot.sample) * pilot.weights(0.0))
    even = solve(terms, pilot.unknowns[None], tolerance=TOLERANCE).best
    wanted = np.log(draws.loss(far)).mean(axis=0), pilot.problem.log_loss(even)[chosen]
    weights = np.append(np.ones_like(growth), np.full(len(chosen), _NEAR_WEIGHT))
    data_term = ObjectiveTerm(problem, np.concatenate(wanted), Huber(1e-3), weights)
    starts = problem.unknowns(draws.resized(_STARTS).arrays).T
    unknowns = solve([data_term], starts, tolerance=TOLERANCE / 10).best[None]
    return CoefficientSamples.of(draws.form, **problem.coefficients(unknowns))
