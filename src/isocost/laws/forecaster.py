"""The default fit, built to forecast runs larger than those it is given.

No formula holds over a whole sweep, so runs count for more the nearer they are to the best one.
How much nearer, and how far to trust them over the prior, cannot be known from a small sweep.
The forecast is therefore the mean of many refits, each with its own such choices, its own
resample of the runs and its own draw from the prior.
"""

from dataclasses import dataclass, replace

import numpy as np

from isocost.laws.forms import FORMS, SHAPE_TERMS, Form, Term
from isocost.laws.prior import PRIOR, Prior, paired_normals, prior_misfits
from isocost.laws.problem import Problem
from isocost.laws.sample import Sample
from isocost.laws.solver import Huber, Misfit, Student, information, solve
from isocost.laws.structure import textbook_share
from isocost.laws.surfaces import DRAWS, Fitted, Surfaces, form_error
from isocost.shapes.arrays import FloatArray

_SHORT_RUNS = Term("T", "tokens", 1.5)
"""Runs of few steps lose more than the main terms say. This keeps them from bending the rest."""

_TRUST = (6.0, 100.0)
"""The runs count as this many independent ones in all: their errors are mostly shared."""
_LOCALITY = (0.4, 1.4)
"""A run's weight is its progress to this power."""
_DEGREES = 5.0
_USUAL_NOISE = 0.005
_LEAST_NOISE = 1e-5
_FEWEST_REFITS = 60
_REPEATED = 1.5
_FEWEST_SHAPES = 6
_LEAST_SHAPE_SPREAD = 0.3
_FOLDS = 8
_CLEARLY_LESS = 0.85
_TOLERANCE = 1e-4
_REACH = (1, 3, 10, 30, 100, 1e3, 1e4)
"""Multiples of the runs' compute at which the refits are averaged."""


@dataclass(frozen=True)
class Pilot:
    """A first fit, which tells how far along each run is and how noisy the runs are."""

    sample: Sample
    problem: Problem
    unknowns: FloatArray
    progress: FloatArray
    """The log of the compute that reaches each run's loss at best, less that of the best run."""
    counts: FloatArray
    """The rows that each run stands for."""
    noise: float

    def weights(self, locality: FloatArray | float = 1.0) -> FloatArray:
        """They sum to one."""
        weights = self.counts * np.exp(locality * self.progress)
        return weights / weights.sum(axis=-1, keepdims=True)

    def misfit(self, weights: FloatArray, observed: FloatArray | None = None) -> Misfit:
        observed = self.sample.log_loss if observed is None else observed
        return Misfit(self.problem, observed, Student(self.noise, _DEGREES), weights)


def _forecast_form(*, shape: bool, repeats: bool) -> Form:
    terms = (*FORMS["outer"].terms, _SHORT_RUNS, *SHAPE_TERMS * shape)
    name = "+".join(["forecaster", *["shape"] * shape, *["repeats"] * repeats])
    return Form(name, terms, outer=True, repeats=repeats)


_VARIANTS = {
    (shape, repeats): _forecast_form(shape=shape, repeats=repeats)
    for shape in (False, True)
    for repeats in (False, True)
}
FORECAST_FORMS = {form.name: form for form in _VARIANTS.values()}


def best_forecast_form(sample: Sample, prior: Prior = PRIOR) -> Form:
    """Repeats are modelled if there are any, and shape if that predicts left-out models better."""
    repeats = np.max(sample.runs["tokens"] / sample.runs.get("unique_tokens", np.inf)) > _REPEATED
    plain, shaped = _VARIANTS[False, repeats], _VARIANTS[True, repeats]
    if not _varies_in_shape(sample):
        return plain
    plain_miss, shaped_miss = (_left_out_miss(sample, form, prior) for form in (plain, shaped))
    return shaped if shaped_miss < _CLEARLY_LESS * plain_miss else plain


def _varies_in_shape(sample: Sample) -> bool:
    """Whether models of like size differ in their width per layer."""
    if "width" not in sample.runs or sample.models.max() + 1 < _FEWEST_SHAPES:
        return False
    size = np.log(sample.runs["params"])
    aspect = np.log(sample.runs["width"] / sample.runs["layers"])
    trend = np.stack([np.ones_like(size), size - size.mean()], axis=1)
    return bool((aspect - trend @ np.linalg.lstsq(trend, aspect)[0]).std() > _LEAST_SHAPE_SPREAD)


def _left_out_miss(sample: Sample, form: Form, prior: Prior) -> float:
    pilot = pilot_fit(sample, form, prior)
    folds = pilot.sample.models % _FOLDS
    weights = pilot.weights(0.5) * (folds != np.arange(_FOLDS)[:, None])
    misfits = [pilot.misfit(_TRUST[1] * weights), *prior_misfits(pilot.problem, prior)]
    refits = solve(misfits, np.tile(pilot.unknowns, (_FOLDS, 1)), tolerance=_TOLERANCE).unknowns
    predicted = pilot.problem(refits)[0][folds, np.arange(len(folds))]
    return float(np.abs(predicted - pilot.sample.log_loss).mean())


def forecast(sample: Sample, form: Form, prior: Prior = PRIOR, refits: int = DRAWS) -> Fitted:
    pilot = pilot_fit(sample, form, prior)
    unknowns = _refits(pilot, prior, max(refits, _FEWEST_REFITS))
    draws = Surfaces.of(form, **pilot.problem.coefficients(unknowns))
    surface = _mean_surface(pilot, draws)
    residuals = np.log(surface.loss(pilot.sample.runs)[0]) - pilot.sample.log_loss
    objective = pilot.weights() @ Student(pilot.noise, _DEGREES)(residuals)[0]
    error = form_error(pilot.sample, pilot.noise, prior.bend, prior)
    return Fitted(surface, draws, error, float(objective))


def pilot_fit(sample: Sample, form: Form, prior: Prior = PRIOR) -> Pilot:
    sample, counts = sample.thinned()
    problem = Problem(form, sample.runs)
    beliefs = prior_misfits(problem, prior)
    starts = problem.starts(float(np.median(sample.loss)))
    progress = np.log(sample.flops / sample.flops.max())
    pilot = Pilot(sample, problem, starts[0], progress, counts, 2 * _USUAL_NOISE)
    misfit = pilot.misfit(np.sqrt(np.prod(_TRUST)) * pilot.weights(0.5))
    unknowns = solve([misfit, *beliefs], starts, tolerance=_TOLERANCE).best
    log_excess = np.log(np.exp(problem.log_loss(unknowns)) - np.exp(unknowns[0]) + 1e-12)
    progress = (log_excess.min() - log_excess) / np.exp(prior.decay[0])
    pilot = replace(pilot, unknowns=unknowns, progress=progress)
    for _ in range(12):
        before, pilot = pilot.noise, _with_noise_measured(pilot, beliefs)
        if abs(pilot.noise / before - 1) < 0.1:
            break
    return pilot


def _with_noise_measured(pilot: Pilot, beliefs: list[Misfit]) -> Pilot:
    """Refit with the runs trusted in full, and take the noise from what is left."""
    weights = pilot.weights(NL) * len(pilot.sample)
    misfits = [pilot.misfit(weights), *beliefs]
    unknowns = solve(misfits, pilot.unknowns[None], tolerance=_TOLERANCE).best
    predicted, jacobian = (each[0] for each in pilot.problem(unknowns[None]))
    residuals = predicted - pilot.sample.log_loss
    spread = np.linalg.pinv(information(misfits, unknowns), hermitian=True) @ jacobian
    pull = weights * misfits[0].penalty(residuals)[1]
    # A run that the fit can follow freely says nothing about the noise.
    free = np.clip(1 - pull * (jacobian * spread).sum(axis=0), 0, 1)
    variance = (pull * residuals**2).sum() * pilot.noise**2 / max(weights @ free, 1e-9)
    share = free.sum() / (free.sum() + 2)
    noise = max(variance, 1e-300) ** (share / 2) * _USUAL_NOISE ** (1 - share)
    return replace(pilot, unknowns=unknowns, noise=max(float(noise), _LEAST_NOISE))


NL = 0.7


def _refits(pilot: Pilot, prior: Prior, count: int) -> FloatArray:
    """(count, K) unknowns. The generator is seeded, so one table always gives one law."""
    random = np.random.default_rng(0)
    sample = pilot.sample
    textbook_pairs = round(textbook_share(sample) * count / 2)
    pairs = count // 2 - textbook_pairs
    trust = np.minimum(np.geomspace(*_TRUST, pairs), len(sample))[:, None]
    locality = random.permutation(np.linspace(*_LOCALITY, pairs))[:, None]
    weights = np.repeat(trust * pilot.weights(locality), 2, axis=0)
    resampled = weights * random.exponential(size=(2 * pairs, len(sample)))[:, sample.trunks]
    resampled *= weights.sum(axis=1, keepdims=True) / resampled.sum(axis=1, keepdims=True)
    textbook = replace(prior, **TEXTBOOK)
    return np.concatenate(
        [
            _jittered_fits(pilot, prior, resampled, random, JIT),
            _jittered_fits(
                pilot, textbook, np.ones((2 * textbook_pairs, len(sample))), random, 1.0
            ),
        ]
    )


def _jittered_fits(
    pilot: Pilot, prior: Prior, weights: FloatArray, random: np.random.Generator, jitter
) -> FloatArray:
    """A fit for each row of weights, with fresh noise on the losses and a draw from the prior."""
    count, models = len(weights), pilot.sample.models
    shared = paired_normals(random, count, models.max() + 1)[:, models]
    noise = (
        jitter
        * pilot.noise
        * np.sqrt(0.2)
        * (shared + 2 * paired_normals(random, count, len(models)))
    )
    misfits = [
        pilot.misfit(weights, pilot.sample.log_loss + noise),
        *prior_misfits(pilot.problem, prior, random, count),
    ]
    starts = np.tile(pilot.unknowns, (count, 1))
    return solve(misfits, starts, tolerance=_TOLERANCE, steps=40).unknowns


JIT = 0.7
TEXTBOOK = dict(decay=(-1.85, 0.4), gamma=(0.0, 0.1), balance=(0.0, 0.6), minor_term=(-9.0, 1.0))


def _mean_surface(pilot: Pilot, draws: Surfaces) -> Surfaces:
    """The one set of coefficients nearest to the draws' mean, at the runs and far beyond them."""
    chosen = np.argsort(pilot.progress)[np.linspace(0, len(pilot.sample) - 1, 40).astype(int)]
    growth = np.repeat(np.sqrt(_REACH), len(chosen))
    runs = dict(pilot.sample.take(np.tile(chosen, len(_REACH))).runs)
    for name in runs:
        runs[name] = runs[name] * growth ** (1 / 3 if name in ("width", "layers") else 1)
    problem = Problem(draws.form, runs)
    mean = np.log(draws.loss(runs)).mean(axis=0)
    start = {k: v[0] for k, v in pilot.problem.coefficients(pilot.unknowns[None]).items()}
    misfit = Misfit(problem, mean, Huber(1e-3))
    unknowns = solve([misfit], problem.unknowns(start)[None], tolerance=_TOLERANCE).unknowns
    return Surfaces.of(draws.form, **problem.coefficients(unknowns))
