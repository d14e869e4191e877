"""From a table of runs to a law, and to everything that `fit` reports.

The runs are audited, then fitted by the forecaster or the Chinchilla paper's method, and the fit
is backtested on the largest of them.
"""

from dataclasses import replace
from typing import TypeGuard

import numpy as np
import pandas as pd

from isocost.errors import Diagnostic, IsocostError, NoAnswerError
from isocost.estimate import Estimate
from isocost.laws.audit import Audit, audit_runs
from isocost.laws.classic import (
    DEFAULT_RESAMPLES,
    best_fit,
    fit_form,
    require_columns,
    unknown_best_size,
)
from isocost.laws.coefficients import DRAWS, Fitted
from isocost.laws.expert_fit import (
    fit_experts,
    fitted_experts,
    is_of_usual_kind,
    of_one_sparsity,
    usual_sparsity,
)
from isocost.laws.experts import ExpertEffect
from isocost.laws.fit_result import Backtest, Fit, FittedRuns, backtest
from isocost.laws.forecaster import FORECAST_FORMS, best_forecast_form, forecast
from isocost.laws.forms import FORMS, AnyForm, Form, PowerLawForm
from isocost.laws.groups import compute_saving, with_advantage
from isocost.laws.law import (
    OWN_CORPUS,
    Allocator,
    Law,
    UnknownBestSize,
    best_size,
    best_sizes,
    estimate_from,
)
from isocost.laws.objective import PRIOR, FunctionProblem, Prior, textbook_prior, with_unknown_floor
from isocost.laws.recipe import recipe_of
from isocost.laws.repeats import OVERFITTING, on_fresh_data
from isocost.laws.routes import (
    AHEAD,
    IsoflopCurve,
    Route,
    allocator_through,
    compare_routes,
    envelope_optima,
    envelope_segments,
    find_curves,
    isoflop_curves,
    isoflop_optima,
)
from isocost.laws.rows import family_of, sample_of
from isocost.laws.variables import Counting, FittedRange, Sample, span
from isocost.messages import laws as messages
from isocost.messages import unknown_name
from isocost.messages.experts import sizes_are_active
from isocost.messages.savings import compared_too_far
from isocost.runs.run_table import RunTable
from isocost.shapes.shape import textbook_flops

_MOST_DRIFT = 0.1
_LEAST_FALL = 0.002
_ONE_LENGTH = 0.2
"""The range of log tokens."""
_NEAR_THE_BEST = 1.25
_FURTHEST_OPTIMUM = 100
_NOTABLE_RESIDUAL = 0.03
_OVERFITTING_TRIED = (1.0, 0.0, 0.5, 2.0)

MOST_GROUPS = 50
_COMPARED_BELOW, _MOST_COMPARED = 100, 1e30
"""Groups are compared from this factor below the least compute, up to so many FLOPs."""


def fit_law(
    table: RunTable,
    form: str | AnyForm | None = None,
    *,
    counting: Counting = "total",
    resamples: int | None = None,
) -> Law:
    """Audit the runs and fit them: by the forecaster, unless a form is named."""
    return fit_audited(audit_runs(table, resolve_form(form)), form, counting, resamples)[0]


def fit_audited(
    audit: Audit,
    form: str | AnyForm | None,
    counting: Counting,
    resamples: int | None,
    *,
    in_full: bool = False,
) -> tuple[Law, Fitted, Backtest | None]:
    """The law, the fit behind it with every one of its refits, and its backtest."""
    named = resolve_form(form)
    others = named.other_variables if named else ()
    sample = sample_of(audit.runs, counting, others)
    experts = fit_experts(sample, named, _prior_for(sample))
    if not others:
        _refuse_flat(of_one_sparsity(sample, experts))
    chosen = named or best_forecast_form(of_one_sparsity(sample, experts))
    repeats, sample = "unique_tokens" in sample.runs, as_fitted(sample, chosen)
    fitted = fit_sample(sample, chosen, resamples, experts)
    law = law_of(fitted, sample, experts)
    recipe, about_recipe = recipe_of(audit.runs)
    law = replace(
        law,
        counting=counting,
        family=family_of(audit.runs, sample),
        recipe=recipe,
        unknown_best_size=_unknown_best_size(sample, chosen, experts),
        fitted_range=replace(law.fitted_range, only=audit.only),
    )
    if law.unknown_best_size is None and isinstance(chosen, Form) and not _has_optimum(law):
        law = replace(
            law, unknown_best_size=UnknownBestSize(messages.form_without_optimum(law.name))
        )
    if law.unknown_best_size is None:
        law = _widened_to_isoflop(law, isoflop_curves(*_of_usual_kind(audit, sample)))
    tested = backtest(sample, chosen, _bare_law, in_full=in_full and not audit.only)
    found = [*audit.warnings, *about_recipe, *_fit_warnings(law, sample, audit, resamples)]
    if repeats and "unique_tokens" not in sample.runs:
        found.append(messages.form_ignores_repeats(chosen.name))
    warnings = (*map(messages.in_the_runs, found), *(tested.warnings() if tested else ()))
    return replace(law, warnings=warnings), fitted, tested


def _unknown_best_size(
    sample: Sample, form: AnyForm, experts: ExpertEffect | None
) -> UnknownBestSize | None:
    """Mixtures of one length are equivalent to runs of several, but tell nothing of length."""
    alike = sample if _is_one_length(sample) else of_one_sparsity(sample, experts)
    return unknown_best_size(alike, form)


def _is_forecaster(form: AnyForm) -> TypeGuard[PowerLawForm]:
    return form in FORECAST_FORMS.values()


def as_fitted(sample: Sample, form: AnyForm) -> Sample:
    """By the paper's method, a form with no term for repeats sees none."""
    if form.repeats or _is_forecaster(form):
        return sample
    return replace(sample, runs={k: v for k, v in sample.runs.items() if k != "unique_tokens"})


def _prior_for(sample: Sample) -> Prior:
    """Runs of one length cannot tell the floor from the data term, so nothing would check the
    public sweeps' prior on where loss levels off. They get the broad one, and the larger error of a
    fit without it.
    """
    return (
        replace(textbook_prior(PRIOR), bend=PRIOR.plain_bend) if _is_one_length(sample) else PRIOR
    )


def _is_one_length(sample: Sample) -> bool:
    return bool(np.ptp(np.log(sample.runs["tokens"])) < _ONE_LENGTH)


def fit_sample(
    sample: Sample, form: AnyForm, resamples: int | None = None, experts: ExpertEffect | None = None
) -> Fitted:
    """What the law will add for experts and repeats is taken out first, to count it once."""
    require_columns(sample, form)
    prior, sample = _prior_for(sample), of_one_sparsity(sample, experts)
    overfitting = 1.0
    if isinstance(form, Form) and form.repeats:
        overfitting = 0.0  # The user's function is the whole effect of repeats.
    elif "unique_tokens" in sample.runs:
        overfitting = _overfitting_shown(sample, form)
        sample = _without_repeats(sample, form, overfitting)
    if _is_forecaster(form):
        fitted = forecast(sample, form, prior, refits=DRAWS if resamples is None else resamples)
    else:
        fitted = fit_form(sample, form, DEFAULT_RESAMPLES if resamples is None else resamples)
    return replace(fitted, overfitting=overfitting)


def _without_repeats(sample: Sample, form: AnyForm, overfitting: float) -> Sample:
    loss = sample.loss * np.exp(-overfitting * OVERFITTING.log_rise(sample.runs))
    return Sample(sample.runs if form.repeats else on_fresh_data(sample.runs), loss, sample.trunks)


def _overfitting_shown(sample: Sample, form: AnyForm) -> float:
    """The multiple of the published runs' overfitting that fits best; 1 where none would show."""
    sample = sample.thinned()[0]
    if OVERFITTING.log_rise(sample.runs).max() < _NOTABLE_RESIDUAL:
        return 1.0
    plain = FORMS["repeats" if form.repeats else "chinchilla"]
    return min(
        _OVERFITTING_TRIED, key=lambda it: best_fit(_without_repeats(sample, form, it), plain)[2]
    )


def _bare_law(sample: Sample, form: AnyForm, resamples: int) -> Law:
    experts = fit_experts(sample, form, _prior_for(sample))
    return law_of(fit_sample(sample, form, resamples, experts), sample, experts)


def _of_usual_kind(audit: Audit, sample: Sample) -> tuple[pd.DataFrame, Sample]:
    """IsoFLOP curves and the envelope compare runs of about one sparsity."""
    if (usual := is_of_usual_kind(sample)).all():
        return audit.runs, sample
    return audit.runs[usual].reset_index(drop=True), sample.take(usual)


def law_of(fitted: Fitted, sample: Sample, experts: ExpertEffect | None = None) -> Law:
    others = {name: span(sample.runs[name]) for name in fitted.surface.form.other_variables}
    return Law(
        name=fitted.surface.form.name,
        source=f"fitted to {len(sample):,} runs",
        corpus=OWN_CORPUS,
        fitted_range=replace(
            FittedRange.of(sample.runs["params"], sample.runs["tokens"]), others=others
        ),
        surface=fitted.surface,
        draws=fitted.draws and fitted.draws.resized(DRAWS),
        error=fitted.error,
        overfitting=fitted.overfitting,
        experts=experts,
    )


def resolve_form(name: str | AnyForm | None) -> AnyForm | None:
    if name is None or isinstance(name, AnyForm):
        return name
    if not isinstance(name, str):
        raise messages.form_is_not_a_form(type(name).__name__)
    forms = FORECAST_FORMS | FORMS
    if name.lower() not in forms:
        raise unknown_name("form", name, forms)
    return forms[name.lower()]


def _has_optimum(law: Law) -> bool:
    """A user's function need not have one: A·N^−α·D^−β falls towards one end of every budget."""
    flops = AHEAD * law.fitted_range.flops[1]
    with np.errstate(invalid="ignore"):
        ratio = flops / textbook_flops(best_sizes(law, flops) ** 2, 1)
    least, most = law.fitted_range.tokens_per_param or (0, np.inf)
    return bool(least / _FURTHEST_OPTIMUM < ratio < most * _FURTHEST_OPTIMUM)


def _widened_to_isoflop(law: Law, curves: list[IsoflopCurve]) -> Law:
    """Where the IsoFLOP curves rule out the law's best size, widen its range to reach theirs."""
    try:
        rule = allocator_through("isoflop", *isoflop_optima(curves))
    except NoAnswerError:
        return law
    flops = AHEAD * law.fitted_range.flops[1]
    size = float(rule.params_for_flops(flops))
    if not _holds(best_size(rule, flops), best_size(law, flops).value):
        while law.error and law.error.drift < _MOST_DRIFT:
            if _holds(best_size(law, flops), size):
                break
            law = replace(law, error=replace(law.error, drift=1.15 * law.error.drift))
    return law


def _holds(estimate: Estimate, size: float) -> bool:
    return (estimate.low or size) <= size <= (estimate.high or size)


def _refuse_flat(sample: Sample) -> None:
    """Every form falls with scale, so it would invent a trend for losses that do not."""
    # Repeated data may truly make loss rise.
    if np.ptp(np.log(sample.flops)) < np.log(3) or sample.epochs.max() > 1:
        return
    inputs = np.log([sample.runs[name] for name in ("params", "tokens")]).T
    inputs -= inputs.mean(axis=0)
    slopes = np.linalg.lstsq(inputs, sample.log_loss - sample.log_loss.mean(), rcond=1e-2)[0]
    if (slopes * np.ptp(inputs, axis=0)).min() > -_LEAST_FALL:
        raise messages.loss_does_not_fall()


def _fit_warnings(
    law: Law, sample: Sample, audit: Audit, resamples: int | None
) -> list[Diagnostic]:
    warnings = []
    if isinstance(law.form, Form):
        problem = FunctionProblem(law.form, sample.thinned()[0].runs)
        if names := problem.undetermined(law.surface.first):
            warnings.append(messages.coefficients_undetermined(names))
    if law.noise is None:
        return warnings if resamples == 0 else [*warnings, messages.too_few_runs_to_resample()]
    fitted = law.loss(sample.points)
    residuals = np.log(sample.loss / fitted)
    limit = max(_NOTABLE_RESIDUAL, 5 * law.noise)
    odd = (np.abs(residuals) > limit) & (fitted < _NEAR_THE_BEST * fitted.min())
    if odd.any():
        warnings.append(messages.large_residuals(audit.runs["row"][odd].tolist(), limit))
    return warnings


def route_allocator(table: RunTable, route: Route, *, counting: Counting = "total") -> Allocator:
    """The route's rule for the best size, and the loss along its optima."""
    audit = audit_runs(table)
    runs, sample = _of_usual_kind(audit, sample_of(audit.runs, counting))
    if route == "isoflop":
        optima, spread = isoflop_optima(isoflop_curves(runs, sample))
    elif route == "envelope":
        optima, spread = envelope_optima(envelope_segments(find_curves(table.points, runs, sample)))
    else:
        raise unknown_name("route", route, ("isoflop", "envelope"))
    if (sparsity := usual_sparsity(sample)) > 1:
        audit = replace(audit, warnings=(*audit.warnings, sizes_are_active(sparsity)))
    recipe, about_recipe = recipe_of(audit.runs)
    return replace(
        allocator_through(route, optima, spread),
        counting=counting,
        frontier=law_of(
            forecast(optima, FORECAST_FORMS["forecaster"], with_unknown_floor(PRIOR)), optima
        ),
        recipe=recipe,
        warnings=(*audit.warnings, *about_recipe),
    )


def analyse(
    table: RunTable, form: str | AnyForm | None, counting: Counting, resamples: int | None
) -> Fit:
    audit = audit_runs(table, resolve_form(form))
    return _fit_result(table, audit, *fit_audited(audit, form, counting, resamples, in_full=True))


def analyse_groups(
    table: RunTable,
    column: str,
    baseline: str | None,
    form: str | AnyForm | None,
    counting: Counting,
    resamples: int | None,
    at_flops: float | None = None,
) -> Fit:
    """The baseline group's fit, with each other group's saving over it."""
    if (named := resolve_form(form)) and named.other_variables:
        raise messages.groups_with_other_variables(named.name, named.other_variables)
    groups = _split(table, column)
    baseline = next(iter(groups)) if baseline is None else baseline
    if baseline not in groups:
        raise unknown_name(f"value of {column}", baseline, groups)
    audits, laws = {}, {}
    for name in sorted(groups, key=lambda it: it != baseline):
        try:
            audits[name] = audit = audit_runs(groups[name])
            if name == baseline:
                fit = fit_audited(audit, form, counting, resamples, in_full=True)
                result = _fit_result(groups[name], audit, *fit)
            else:
                laws[name] = _group_law(result, audit)
        except IsocostError as error:
            raise type(error)(messages.group_refused(column, name, error.diagnostic)) from error
    least = result.law.fitted_range.flops[0] / _COMPARED_BELOW
    if at_flops and not least <= at_flops <= _MOST_COMPARED:
        raise compared_too_far(at_flops, least, _MOST_COMPARED)
    savings = [
        compute_saving(name, law, baseline, result.law, len(audits[name].runs), at_flops)
        for name, law in laws.items()
    ]
    set_aside = [*table.skipped, *(row for audit in audits.values() for row in audit.set_aside)]
    warnings = [
        *table.warnings,
        *(messages.group_warning(baseline, warning) for warning in result.warnings),
    ]
    warnings += [messages.group_warning(name, it) for name in laws for it in audits[name].warnings]
    warnings += [
        messages.saving_extrapolated(name, baseline)
        for name, audit in audits.items()
        if not _overlap(audit.runs["loss"], audits[baseline].runs["loss"])
    ]
    return replace(
        result,
        runs_used=sum(len(audit.runs) for audit in audits.values()),
        set_aside=tuple(sorted(set_aside, key=lambda each: each.row)),
        savings=tuple(savings),
        law=replace(
            result.law,
            warnings=(*map(messages.in_the_runs, table.warnings), *result.law.warnings),
        ),
        warnings=tuple(warnings),
    )


def _group_law(base: Fit, audit: Audit) -> Law:
    """The baseline's formula, with this group's advantage, range, models and recipe."""
    sample = as_fitted(sample_of(audit.runs, base.counting), base.law.form)
    experts = fit_experts(sample, base.law.form, _prior_for(sample))
    _refuse_flat(of_one_sparsity(sample, experts))
    if base.law.models_shape and "width" not in sample.runs:
        raise messages.form_needs_shapes(base.law.name)
    recipe, about_recipe = recipe_of(audit.runs)
    law = replace(
        base.law,
        source=f"fitted to {len(sample):,} runs, jointly with {len(base.runs.sample):,} others",
        fitted_range=FittedRange.of(sample.runs["params"], sample.runs["tokens"]),
        family=family_of(audit.runs, sample),
        recipe=recipe,
        experts=experts,
        warnings=(
            *map(messages.in_the_runs, (*audit.warnings, *about_recipe)),
            *(base.backtest.warnings() if base.backtest else ()),
        ),
    )
    return with_advantage(base.law, base.runs.sample, law, sample)


def _overlap(one: "pd.Series[float]", other: "pd.Series[float]") -> bool:
    return bool(one.min() <= other.max() and other.min() <= one.max())


def _split(table: RunTable, column: str) -> dict[str, RunTable]:
    values = table.points[column]
    if values.isna().any():
        row = table.points["row"][values.isna()].iloc[0]
        raise messages.row_lacks_group(int(row), column)
    if not 2 <= (count := values.nunique()) <= MOST_GROUPS:
        raise messages.wrong_number_of_groups(column, count, MOST_GROUPS)
    return {
        f"{name:.10g}" if isinstance(name, float) else str(name): RunTable(rows, table.notes)
        for name, rows in table.points.groupby(values, sort=False)
    }


def _fit_result(
    table: RunTable, audit: Audit, law: Law, fitted: Fitted, tested: Backtest | None
) -> Fit:
    others = law.form.other_variables
    sample = as_fitted(sample_of(audit.runs, law.counting, others), law.form)
    # The other two routes take runs to differ in size and tokens alone.
    has_routes = not audit.only and not others
    usual = _of_usual_kind(audit, sample)
    isoflop = isoflop_curves(*usual) if has_routes else []
    curves = find_curves(table.points, *usual) if has_routes else []
    segments = envelope_segments(curves)
    agreement = compare_routes(law, isoflop, segments)
    if audit.only in ("params", "tokens"):
        agreement = replace(agreement, flops=np.nan)
    values = law.surface.first
    draws = fitted.draws.arrays if fitted.draws else dict.fromkeys(values, np.empty(0))
    with np.errstate(over="ignore"):
        errors = {name: float(draws[name].std()) if fitted.draws else None for name in values}
    warnings = _as_found(law)
    if (unknown := law.unknown_best_size) and unknown.runs_to_add is not None:
        warnings.append(unknown.diagnostic)
    return Fit(
        form=law.name,
        formula=law.form.formula,
        counting=law.counting,
        runs_used=len(sample),
        set_aside=audit.set_aside,
        coefficients={name: estimate_from(value, draws[name]) for name, value in values.items()},
        standard_errors=errors,
        resamples=len(fitted.draws or ()),
        objective=fitted.objective,
        noise=law.noise,
        seed_noise=audit.seed_noise,
        exponents={name: answer.exponent for name, answer in agreement.routes.items()},
        agreement=agreement,
        valleys=tuple(isoflop),
        backtest=tested,
        experts=fitted_experts(law.experts, sample) if law.experts else None,
        notes=audit.notes,
        law=law,
        runs=FittedRuns(
            names=tuple(audit.runs["run"].tolist()),
            rows=tuple(audit.runs["row"].tolist()),
            sample=sample,
            fitted=law.loss(sample.points),
        ),
        curves=tuple(curves),
        segments=tuple(segments),
        warnings=tuple(warnings),
    )


def _as_found(law: Law) -> list[Diagnostic]:
    """The law's warnings, without the preface that other commands give them."""
    return [
        each.values["finding"]
        if isinstance(each, Diagnostic) and each.code == "in_the_runs"
        else each
        for each in law.warnings
    ]
