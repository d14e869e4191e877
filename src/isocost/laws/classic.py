"""Fits with no prior: the Chinchilla paper's method, and whether runs can tell the best size."""

from dataclasses import replace

import numpy as np

from isocost.errors import Diagnostic
from isocost.estimate import Z_90
from isocost.laws.coefficients import CoefficientSamples, Fitted, form_error
from isocost.laws.forecaster import chance_of_pattern
from isocost.laws.forms import FORMS, AnyForm, PowerLawForm
from isocost.laws.law import UnknownBestSize
from isocost.laws.objective import PRIOR, FunctionProblem, Prior, Problem, problem_for
from isocost.laws.solver import Huber, ObjectiveTerm, Student, information, solve
from isocost.laws.variables import SPARSITY, Sample, labels, nearby_groups, run_variables
from isocost.messages import laws as messages
from isocost.shapes.arrays import FloatArray

PAPER_PENALTY = Huber(1e-3)
DEFAULT_RESAMPLES = 1000

_SPARE_RUNS = 3
_MOST_RESAMPLED_ROWS = 1000
_RESAMPLES_AT_ONCE = 1000
_SD_PER_MEDIAN_RESIDUAL = 1.4826

_FEWEST_RUNS = 7
_FEWEST_LEVELS = 3
_DISTINCT = 0.05
_LIKE_SPARSITY = 0.5
_LEAST_SPREAD = 0.2
"""Of log compute, and of log tokens per parameter at equal compute, as a standard deviation."""
_WIDEST_FACTOR = 4.0
_FURTHEST_OUTSIDE = 10.0
_LEAST_NOISE = 1e-3
_EXACT_NOISE = 1e-5
_RUNS_TO_TEST_THE_FORM = 20
_PLAUSIBLE = 0.01
_NUDGE = 1e-5


def best_fit(sample: Sample, form: AnyForm) -> tuple[Problem | FunctionProblem, FloatArray, float]:
    """The problem, the unknowns that solve it, and the objective there."""
    problem = problem_for(form, sample.runs)
    data_term = ObjectiveTerm(problem, sample.log_loss, PAPER_PENALTY)
    found = solve([data_term], problem.starts(sample.loss), tolerance=1e-8, steps=400)
    return problem, found.best, float(found.cost.min())


def fit_form(sample: Sample, form: AnyForm, resamples: int, prior: Prior = PRIOR) -> Fitted:
    """No prior bears on the coefficients. `prior` only sizes the form's error."""
    _refuse_unfit(sample, form)
    problem, unknowns, objective = best_fit(sample, form)
    surface = CoefficientSamples.of(form, **problem.coefficients(unknowns[None]))
    distinct = len(set(zip(sample.models.tolist(), sample.runs["tokens"].tolist(), strict=True)))
    spare = distinct - len(unknowns)
    if not resamples or spare < _SPARE_RUNS or sample.trunks.max() < 2:
        return Fitted(surface, None, None, objective)
    # A fit of this kind passes through as many runs as it has unknowns.
    residuals = np.sort(np.abs(problem.log_loss(unknowns) - sample.log_loss))[len(unknowns) :]
    noise = _SD_PER_MEDIAN_RESIDUAL * float(np.median(residuals))
    error = form_error(sample, noise, prior.plain_bend, prior)
    return Fitted(surface, _bootstrap(sample, surface, resamples), error, objective)


def _bootstrap(sample: Sample, surface: CoefficientSamples, resamples: int) -> CoefficientSamples:
    """Refits to resamples of whole training runs.

    A huge table is thinned first, and the refits' spread is scaled back to its full size.
    """
    random = np.random.default_rng(0)
    rows = min(len(sample), _MOST_RESAMPLED_ROWS)
    kept = np.sort(random.permutation(len(sample))[:rows])
    thin, trunks = sample.take(kept), np.unique(sample.trunks[kept], return_inverse=True)[1]
    count = trunks.max() + 1
    problem = problem_for(surface.form, thin.runs)
    centre = problem.unknowns(surface.first)
    start = solve([ObjectiveTerm(problem, thin.log_loss, PAPER_PENALTY)], centre[None]).best
    refits = []
    for done in range(0, resamples, _RESAMPLES_AT_ONCE):
        batch = min(_RESAMPLES_AT_ONCE, resamples - done)
        picks = random.integers(count, size=(batch, count)) + count * np.arange(batch)[:, None]
        times = np.bincount(picks.ravel(), minlength=batch * count).reshape(batch, count)
        data_term = ObjectiveTerm(
            problem, thin.log_loss, PAPER_PENALTY, times[:, trunks].astype(float)
        )
        starts = np.tile(start, (batch, 1))
        refits.append(solve([data_term], starts, tolerance=1e-5, steps=60).unknowns)
    shrink = np.sqrt(count / (sample.trunks.max() + 1))
    draws = centre + shrink * (np.concatenate(refits) - start)
    return CoefficientSamples.of(surface.form, **problem.coefficients(draws))


def require_columns(sample: Sample, form: AnyForm) -> None:
    if form.uses_shape and "width" not in sample.runs:
        raise messages.form_needs_shapes(form.name)
    if form.repeats and "unique_tokens" not in sample.runs:
        raise messages.form_needs_repeats(form.name)
    if isinstance(form, PowerLawForm):
        for name in form.other_variables:
            if sample.runs[name].min() <= 0:
                raise messages.power_of_nonpositive(form.name, name)


def _refuse_unfit(sample: Sample, form: AnyForm) -> None:
    if len(sample) < len(form.coefficients):
        raise messages.fewer_runs_than_coefficients(form.name, len(form.coefficients), len(sample))
    for name, values in run_variables(sample.runs, form.variables).items():
        # One corpus of any size shows the effect of repeats, since the tokens vary.
        if name == "unique_tokens":
            continue
        least_spread = 0.0 if name in form.other_variables else _DISTINCT * values.min()
        if np.ptp(values) == 0 or np.ptp(values) < least_spread:
            raise messages.variable_is_constant(form.name, name)


def unknown_best_size(sample: Sample, form: AnyForm) -> UnknownBestSize | None:
    """None where the form has a best size and the runs can tell it.

    They cannot with too few levels, one budget or one token ratio; with noise that leaves the size
    open by over 4 times either way; or with a best ratio over 10 times outside those tried, unless
    20 runs or more follow the Chinchilla form to within plain noise.
    """
    if form.other_variables:
        return UnknownBestSize(messages.form_needs_other_variables(form.name, form.other_variables))
    if not form.allocates:
        return UnknownBestSize(messages.form_of_one_variable(form.name))
    reason, direction = _design_fault(sample), 0
    if reason is None:
        reason, direction = _loose_minimum(sample)
    return None if reason is None else UnknownBestSize(reason, _runs_to_add(sample, direction))


def _design_fault(sample: Sample) -> Diagnostic | None:
    params, tokens = sample.runs["params"], sample.runs["tokens"]
    sizes, lengths = (nearby_groups(each, _DISTINCT) for each in (params, tokens))
    for groups, variable in ((sizes, "params"), (lengths, "tokens")):
        if (count := int(groups.max()) + 1) < _FEWEST_LEVELS:
            return messages.too_few_levels(variable, count, _FEWEST_LEVELS)
    if (count := labels(sizes, lengths).max() + 1) < _FEWEST_RUNS:
        return messages.too_few_distinct_runs(int(count), _FEWEST_RUNS)
    compute, ratio = np.log(sample.flops), np.log(tokens / params)
    if compute.std() < _LEAST_SPREAD:
        return messages.single_compute_budget()
    # Dense runs at one ratio and mixtures at another show the effect of experts, not of the ratio.
    kinds = nearby_groups(sample.runs.get(SPARSITY, np.ones(len(sample))), _LIKE_SPARSITY)
    trend = np.column_stack([compute - compute.mean(), np.eye(kinds.max() + 1)[kinds]])
    if (ratio - trend @ np.linalg.lstsq(trend, ratio)[0]).std() < _LEAST_SPREAD:
        return messages.single_token_ratio(float(np.exp(ratio.mean())))
    return None


def _loose_minimum(sample: Sample) -> tuple[Diagnostic | None, int]:
    """Judge the Chinchilla form's best size at the largest compute; and which way to move D/N."""
    sample = sample.thinned()[0]
    is_exact = len(sample) >= _RUNS_TO_TEST_THE_FORM and chance_of_pattern(sample) > _PLAUSIBLE
    log_ratio, spread = _best_ratio(sample, _EXACT_NOISE if is_exact else _LEAST_NOISE)
    tried = np.log(sample.runs["tokens"] / sample.runs["params"])
    outside = log_ratio - np.clip(log_ratio, tried.min(), tried.max())
    direction = int(np.sign(outside))
    # Only a form that the runs follow exactly can place a minimum that none of them is near.
    if abs(outside) > np.log(_FURTHEST_OUTSIDE) and not is_exact:
        return messages.optimum_outside_runs(direction > 0), direction
    if not Z_90 * spread <= np.log(_WIDEST_FACTOR):
        return messages.optimum_lost_in_noise(_WIDEST_FACTOR), direction
    return None, 0


def _best_ratio(sample: Sample, least_noise: float) -> tuple[float, float]:
    """The log of the best tokens per parameter, and the standard error of the best log size."""
    problem = Problem(FORMS["chinchilla"], sample.runs)
    unknowns, data_term = (
        problem.starts(sample.loss),
        ObjectiveTerm(problem, sample.log_loss, Student(0.01)),
    )
    for _ in range(2):
        unknowns = solve([data_term], unknowns, tolerance=1e-5).best[None]
        residuals = np.sort(np.abs(problem.log_loss(unknowns[0]) - sample.log_loss))
        noise = max(least_noise, 1.5 * float(np.median(residuals[2:])))
        data_term = replace(data_term, penalty=Student(noise))
    # The first row is the fit itself; each other row nudges one unknown.
    values = problem.coefficients(unknowns + _NUDGE * np.eye(6, 5, -1))
    alpha, beta, work = values["alpha"], values["beta"], np.log(sample.flops.max() / 6)
    balance = np.log(alpha / beta) + np.log(values["A"]) - np.log(values["B"])
    log_size = (balance + beta * work) / (alpha + beta)
    slope = (log_size[1:] - log_size[0]) / _NUDGE
    matrix = information([data_term], unknowns[0]) + 1e-2 * np.eye(len(slope))
    return work - 2 * log_size[0], float(np.sqrt(abs(slope @ np.linalg.solve(matrix, slope))))


def _runs_to_add(sample: Sample, direction: int) -> tuple[tuple[float, float], ...]:
    """IsoFLOP curves at the largest compute and at a tenth of it, less the runs already made."""
    made = np.log([sample.runs["params"], sample.runs["tokens"]])
    ratios = made[1] - made[0]
    centre = (np.median(ratios), ratios.max() + 1, ratios.min() - 1)[direction]
    wanted = []
    for work in made.sum(axis=0).max() - np.log([1, 10]):
        for ratio in centre + np.log([1 / 6, 1, 6]):
            run = np.array([work - ratio, work + ratio]) / 2
            if np.abs(made - run[:, None]).max(axis=0).min() > 0.25:
                params, tokens = (float(f"{each:.2g}") for each in np.exp(run))
                wanted.append((params, tokens))
    return tuple(wanted)
