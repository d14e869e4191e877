"""The Chinchilla paper's method, for any form: summed Huber on log loss, and a bootstrap."""

import numpy as np

from isocost.errors import InputError, NoAnswerError
from isocost.laws.forms import Form
from isocost.laws.prior import PRIOR, Prior
from isocost.laws.problem import Problem
from isocost.laws.sample import Sample
from isocost.laws.solver import Huber, Misfit, solve
from isocost.laws.surfaces import Fitted, Surfaces, form_error
from isocost.shapes.arrays import FloatArray

PAPER_PENALTY = Huber(1e-3)
DEFAULT_RESAMPLES = 1000

_SPARE_RUNS = 3
_MOST_RESAMPLED_ROWS = 1000
_RESAMPLES_AT_ONCE = 1000
_SD_PER_MEDIAN_MISS = 1.4826


def best_fit(sample: Sample, form: Form) -> tuple[Problem, FloatArray, float]:
    """The problem, the unknowns that solve it, and the objective there."""
    problem = Problem(form, sample.runs)
    misfit = Misfit(problem, sample.log_loss, PAPER_PENALTY)
    found = solve([misfit], problem.starts(sample.loss), tolerance=1e-8, steps=400)
    return problem, found.best, float(found.cost.min())


def fit_form(sample: Sample, form: Form, resamples: int, prior: Prior = PRIOR) -> Fitted:
    """No prior bears on the coefficients. `prior` only sizes the form's error."""
    _refuse_unfit(sample, form)
    problem, unknowns, objective = best_fit(sample, form)
    surface = Surfaces.of(form, **problem.coefficients(unknowns[None]))
    distinct = len(set(zip(sample.models.tolist(), sample.runs["tokens"].tolist(), strict=True)))
    spare = distinct - len(unknowns)
    if not resamples or spare < _SPARE_RUNS or sample.trunks.max() < 2:
        return Fitted(surface, None, None, objective)
    # A fit of this kind passes through as many runs as it has unknowns.
    misses = np.sort(np.abs(problem.log_loss(unknowns) - sample.log_loss))[len(unknowns) :]
    noise = _SD_PER_MEDIAN_MISS * float(np.median(misses))
    error = form_error(sample, noise, prior.plain_bend, prior)
    return Fitted(surface, _bootstrap(sample, surface, resamples), error, objective)


def _bootstrap(sample: Sample, surface: Surfaces, resamples: int) -> Surfaces:
    """Refits to resamples of whole training runs.

    A huge table is thinned first, and the refits' spread is scaled back to its full size.
    """
    random = np.random.default_rng(0)
    rows = min(len(sample), _MOST_RESAMPLED_ROWS)
    kept = np.sort(random.permutation(len(sample))[:rows])
    thin, trunks = sample.take(kept), np.unique(sample.trunks[kept], return_inverse=True)[1]
    count = trunks.max() + 1
    problem = Problem(surface.form, thin.runs)
    centre = problem.unknowns(surface.first)
    start = solve([Misfit(problem, thin.log_loss, PAPER_PENALTY)], centre[None]).best
    refits = []
    for done in range(0, resamples, _RESAMPLES_AT_ONCE):
        batch = min(_RESAMPLES_AT_ONCE, resamples - done)
        picks = random.integers(count, size=(batch, count)) + count * np.arange(batch)[:, None]
        times = np.bincount(picks.ravel(), minlength=batch * count).reshape(batch, count)
        misfit = Misfit(problem, thin.log_loss, PAPER_PENALTY, times[:, trunks].astype(float))
        starts = np.tile(start, (batch, 1))
        refits.append(solve([misfit], starts, tolerance=1e-5, steps=60).unknowns)
    shrink = np.sqrt(count / (sample.trunks.max() + 1))
    draws = centre + shrink * (np.concatenate(refits) - start)
    return Surfaces.of(surface.form, **problem.coefficients(draws))


def require_columns(sample: Sample, form: Form) -> None:
    if form.uses("width") and "width" not in sample.runs:
        raise InputError(
            f"The form {form.name} needs every run's width and layers. "
            "Add those columns, or drop --form."
        )
    if form.repeats and "unique_tokens" not in sample.runs:
        raise InputError(
            f"The form {form.name} needs runs whose unique_tokens are fewer than their tokens. "
            "Add that column, or drop --form."
        )


def _refuse_unfit(sample: Sample, form: Form) -> None:
    if len(sample) < len(form.coefficients):
        raise NoAnswerError(
            f"The form {form.name} has {len(form.coefficients)} coefficients, and there are "
            f"{len(sample)} usable runs. Add runs, or drop --form to lean on public sweeps."
        )
    for term in form.terms:
        values = sample.flops if term.quantity == "flops" else sample.runs[term.quantity]
        if values.max() < 1.05 * values.min():
            raise NoAnswerError(
                f"Every run has the same {term.quantity}, so the form {form.name} cannot be "
                "fitted. Add runs that differ in it, or choose another --form."
            )
