"""The default fit, built to forecast runs larger than those it is given.

No formula holds over a whole sweep, so runs count for more the nearer they are to the best one.
How much nearer, and how far to trust them over the prior, cannot be known from a small sweep.
The forecast is therefore the mean of many refits, each with its own such choices, its own
resample of the runs and its own draw from the prior.
"""

from dataclasses import replace

import numpy as np

from isocost.laws.forms import FORMS, SHAPE_TERMS, Form, Term
from isocost.laws.pilot import TOLERANCE, Pilot, pilot_fit
from isocost.laws.prior import PRIOR, Prior, paired_normals, textbook_prior
from isocost.laws.problem import Problem
from isocost.laws.sample import Sample
from isocost.laws.solver import Huber, Misfit, solve
from isocost.laws.structure import chance_of_pattern
from isocost.laws.surfaces import DRAWS, Fitted, Surfaces, form_error
from isocost.shapes.arrays import FloatArray

_SHORT_RUNS = Term("T", "tokens", 1.5)
"""Runs of few steps lose more than the main terms say. This keeps them from bending the rest."""

_TRUST = (5.0, 80.0)
"""The runs count as this many independent ones in all: their errors are mostly shared."""
_LOCALITY = (0.4, 1.4)
_EQUAL_SHARE = 0.4
"""The share of refits in which size and tokens grow alike, as several studies found."""
_JITTER = 0.7
"""Below one, since resampling the runs brings in part of their noise already."""
_SHARED_NOISE = 0.2
"""The share of the noise's variance that the runs of one model have in common."""
_TEXTBOOK_LOG_ODDS = -2.0
_MOST_TEXTBOOK_SHARE = 0.95
_UNREMARKABLE = 0.1
_FEWEST_REFITS = 60
_REACH = (1, 3, 10, 30, 100, 1e3, 1e4)
"""Multiples of the runs' compute at which the refits are averaged."""

_REPEATED = 1.5
_FEWEST_SHAPES = 6
_LEAST_SHAPE_SPREAD = 0.3
_FOLDS = 8
_CLEARLY_LESS = 0.85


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
    repeats = bool(sample.epochs.max() > _REPEATED)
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
    misfits = pilot.objective(_TRUST[1] * weights)
    refits = solve(misfits, np.tile(pilot.unknowns, (_FOLDS, 1)), tolerance=TOLERANCE).unknowns
    predicted = pilot.problem(refits)[0][folds, np.arange(len(folds))]
    return float(np.abs(predicted - pilot.sample.log_loss).mean())


def forecast(sample: Sample, form: Form, prior: Prior = PRIOR, refits: int = DRAWS) -> Fitted:
    pilot = pilot_fit(sample, form, prior)
    unknowns = _refits(pilot, max(refits, _FEWEST_REFITS))
    draws = Surfaces.of(form, **pilot.problem.coefficients(unknowns))
    surface = _mean_surface(pilot, draws)
    residuals = np.log(surface.loss(pilot.sample.runs)[0]) - pilot.sample.log_loss
    misfit = pilot.misfit(pilot.weights(1.0))
    objective = pilot.weights(1.0) @ misfit.penalty(residuals)[0]
    error = form_error(pilot.sample, pilot.noise, prior.bend, prior)
    return Fitted(surface, draws, error, float(objective))


def _refits(pilot: Pilot, count: int) -> FloatArray:
    """(count, K) unknowns. The generator is seeded, so one table always gives one law."""
    random = np.random.default_rng(0)
    sample = pilot.sample
    textbook = replace(pilot, prior=textbook_prior(pilot.prior)).settled(0.0)
    textbook_pairs = round(_textbook_share(pilot, textbook) * count / 2)
    equal_pairs = round(_EQUAL_SHARE * (count // 2 - textbook_pairs))
    equal = replace(pilot, prior=replace(pilot.prior, equal_exponents=True))
    whole = np.ones((2 * textbook_pairs, len(sample)))
    return np.concatenate(
        [
            _local_fits(pilot, count // 2 - textbook_pairs - equal_pairs, random),
            _local_fits(equal, equal_pairs, random),
            _jittered_fits(textbook, whole, textbook.noise, random),
        ]
    )


def _local_fits(pilot: Pilot, pairs: int, random: np.random.Generator) -> FloatArray:
    """Refits that each draw a trust, a locality and a weight for every training run."""
    trust = np.minimum(np.geomspace(*_TRUST, pairs), len(pilot.sample))[:, None]
    locality = random.permutation(np.linspace(*_LOCALITY, pairs))[:, None]
    weights = np.repeat(trust * pilot.weights(locality), 2, axis=0)
    resampled = weights * random.exponential(size=weights.shape)[:, pilot.sample.trunks]
    resampled *= weights.sum(axis=1, keepdims=True) / resampled.sum(axis=1, keepdims=True)
    return _jittered_fits(pilot, resampled, _JITTER * pilot.noise, random)


def _textbook_share(pilot: Pilot, textbook: Pilot) -> float:
    """The chance that the Chinchilla form is exact here, and all else is independent noise."""
    log_odds = _TEXTBOOK_LOG_ODDS + textbook.log_evidence() - pilot.settled(0.0).log_evidence()
    # Evidence takes the residuals for random. Where they plainly are not, it is discounted.
    log_odds += 2 * min(0.0, np.log(chance_of_pattern(pilot.sample) / _UNREMARKABLE))
    return float(min(_MOST_TEXTBOOK_SHARE, (1 + np.tanh(log_odds / 2)) / 2))


def _jittered_fits(
    pilot: Pilot, weights: FloatArray, noise: float, random: np.random.Generator
) -> FloatArray:
    """A fit for each row of weights, with fresh noise on the losses and a draw from the prior."""
    count, models = len(weights), pilot.sample.models
    shared = paired_normals(random, count, models.max() + 1)[:, models]
    own = paired_normals(random, count, len(models))
    jitter = noise * (np.sqrt(_SHARED_NOISE) * shared + np.sqrt(1 - _SHARED_NOISE) * own)
    beliefs = pilot.beliefs(random, count)
    misfits, starts = [pilot.misfit(weights, jitter), *beliefs], np.tile(pilot.unknowns, (count, 1))
    return solve(misfits, starts, tolerance=TOLERANCE, steps=40).unknowns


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
    unknowns = solve([misfit], problem.unknowns(start)[None], tolerance=TOLERANCE).unknowns
    return Surfaces.of(draws.form, **problem.coefficients(unknowns))
