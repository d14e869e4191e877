"""A fitted law and its forecasts, in words and tables."""

from __future__ import annotations

import math
from dataclasses import astuple
from typing import TYPE_CHECKING

from isocost.errors import current_interface
from isocost.laws.forecaster import FORECAST_FORMS
from isocost.laws.forms import Form
from isocost.laws.law import on_budget
from isocost.messages.laws import COUNTED, NOUNS
from isocost.results import Facts, Notes, Summary, Table
from isocost.shapes.shape import textbook_flops
from isocost.units import format_count, format_loss, format_scientific

if TYPE_CHECKING:
    from isocost.estimate import Estimate
    from isocost.laws.fit_result import Backtest, Fit
    from isocost.laws.groups import Saving
    from isocost.laws.predictions import Predictions

_ROWS_SHOWN = 12
_POWERS_AHEAD = (1, 3)
"""Of ten, past the largest run, at which the savings are shown too."""
_FORECASTS_SHOWN = 200
_COUNTS = {"params": "{} parameters", "active_params": "({} active)", "tokens": "on {} tokens"}


def fit_summary(fit: Fit) -> Summary:
    shown = [(name, _coefficient(each)) for name, each in fit.coefficients.items()]
    return Summary(
        _headline(fit),
        [
            _savings_table(fit),
            Notes(
                "Crossovers", [_crossover(it, it.crossover) for it in fit.savings if it.crossover]
            ),
            Notes("Backtest", _backtest_notes(fit.backtest)),
            _experts_table(fit),
            _routes_table(fit),
            Notes("Verdict", _verdict(fit)),
            _isoflop_table(fit),
            Facts(fit.formula, shown),
            _set_aside_table(fit),
            Notes("Method", [*_method(fit), *fit.notes]),
        ],
    )


def _headline(fit: Fit) -> str:
    if fit.savings:
        best = max(fit.savings, key=lambda each: each.multiplier.low or each.multiplier.value)
        tie = (best.multiplier.low or 0) <= 1 <= (best.multiplier.high or 0)
        headline = (
            f"To reach the loss of {format_loss(best.loss)} that {best.group} has at "
            f"{format_scientific(best.flops, 2)} FLOPs, {best.baseline} needs "
            f"{times(best.multiplier)} times that compute."
        )
        return f"{headline} The runs cannot tell them apart." if tie else headline
    fitted = f"Fitted {fit.runs_used:,} runs."
    size, flops = fit.agreement.routes["parametric"].best_size, fit.agreement.flops
    if size is None:
        return f"{fitted} The law forecasts loss, but cannot tell the best size."
    (loss,) = fit.law.predict(on_budget(size.value, flops))
    kind, counted = "size", "parameters"
    if fit.experts and (usual := fit.experts.usual_sparsity) > 1:
        counted = f"active parameters, of {format_count(usual * size.value)} in all,"
    elif fit.experts:
        kind = "dense size"
    return (
        f"{fitted} At ten times the largest ({format_scientific(flops, 2)} FLOPs), the best "
        f"{kind} is {size.format()} {counted} on "
        f"{format_count(flops / textbook_flops(size.value, 1))} tokens, for a loss of "
        f"{loss.format(format_loss)}."
    )


def _savings_table(fit: Fit) -> Table:
    if not fit.savings:
        return Table("", (), ())
    largest = max(each.law.fitted_range.flops[1] for each in fit.savings)
    ahead = [10.0 ** (math.ceil(math.log10(largest)) + power) for power in _POWERS_AHEAD]
    curves = [{it.flops: it.multiplier for it in each.curve} for each in fit.savings]
    ahead = [it for it in ahead if it > 2 * fit.savings[0].flops and all(it in c for c in curves)]
    rows = [
        (
            each.group,
            f"{each.runs_used:,}",
            format_scientific(each.flops, 2),
            format_loss(each.loss),
            *map(times, [each.multiplier, *(curve[flops] for flops in ahead)]),
        )
        for each, curve in zip(fit.savings, curves, strict=True)
    ]
    title = f"Against {fit.savings[0].baseline}, whose fit follows (above 1 saves compute)"
    later = [f"at {format_scientific(flops, 1)}" for flops in ahead]
    return Table(title, ("group", "runs", "FLOPs", "loss", "compute multiplier", *later), rows)


def _crossover(saving: Saving, flops: Estimate) -> str:
    first, second = saving.group, saving.baseline
    if saving.traced[-1].multiplier.value > 1:
        first, second = second, first
    value, low, high = (format_scientific(it or 0, 2) for it in astuple(flops))
    if not flops.low:
        unsure = f"below {high}"
    else:
        unsure = f"above {low}" if flops.high == math.inf else f"from {low} to {high}"
    return (
        f"By the trend, {second} overtakes {first} near {value} FLOPs, "
        f"but neither surely leads {unsure}."
    )


def _experts_table(fit: Fit) -> Table:
    rows = [
        (f"{each.sparsity:g}", times(each.multiplier))
        for each in (fit.experts.savings if fit.experts else ())
    ]
    title = "Mixtures against dense models (above 1 saves compute)"
    return Table(title, ("total / active parameters", "compute multiplier"), rows)


def _routes_table(fit: Fit) -> Table:
    rows = [
        (name, answer.exponent.format("{:.3f}".format), answer.best_size.format())
        for name, answer in fit.agreement.routes.items()
        if answer.exponent and answer.best_size
    ]
    at = f"best size at {format_scientific(fit.agreement.flops, 2)} FLOPs"
    return Table("Routes to the best size", ("route", "grows as compute to the", at), rows)


def _verdict(fit: Fit) -> list[str]:
    if fit.law.fitted_range.only or fit.law.form.other_variables:
        return []
    refusals = (fit.agreement.routes[name].refusal for name in ("envelope", "isoflop"))
    return [fit.agreement.verdict, *filter(None, refusals)]


def _isoflop_table(fit: Fit) -> Table:
    rows = [
        (
            format_scientific(each.budget, 2),
            f"{each.runs:,}",
            format_count(each.params) if each.params else each.flag or "",
            format_count(each.tokens) if each.tokens else "",
            format_loss(each.loss) if each.loss else "",
        )
        for each in fit.valleys[-_ROWS_SHOWN:]
    ]
    title = "IsoFLOP curves" + _shown_of(len(fit.valleys), "largest")
    return Table(title, ("FLOPs", "runs", "best size", "tokens", "loss"), rows)


def _set_aside_table(fit: Fit) -> Table:
    rows = [(str(each.row), each.run, each.reason) for each in fit.set_aside[:_ROWS_SHOWN]]
    title = "Set aside" + _shown_of(len(fit.set_aside), "first")
    return Table(title, ("row", "run", "reason"), rows)


def _method(fit: Fit) -> list[str]:
    law = fit.law
    notes = [
        f"The form is {fit.form}: the mean of {fit.resamples:,} refits that favour the best "
        "runs, and lean on public sweeps where the runs say little."
        if law.form in FORECAST_FORMS.values()
        else f"The form is {fit.form}, by the Chinchilla paper's method: the summed Huber "
        f"loss is {fit.objective:.6e}, with {fit.resamples:,} bootstrap refits.",
        f"N is {COUNTED[fit.counting]}{' but idle experts' if fit.experts else ''}, D is tokens "
        f"and C = 6ND. The runs span {law.fitted_range.describe()}.",
    ]
    if fit.savings:
        notes.append(
            f"Each other group is fitted as its difference from {fit.savings[0].baseline}, so that "
            "runs of one size and length share their error. Past the runs, a saving follows its "
            "trend. Each group is taken at the best tokens per parameter that it tried."
        )
    if experts := fit.experts:
        values = ", ".join(f"{k} = {it.value:.2g}" for k, it in experts.coefficients.items())
        usual = experts.usual_sparsity
        notes.append(
            "A mixture of R times its active parameters counts as a dense run of N·exp(w·g) "
            f"parameters on D·exp(v·g) tokens, with g = ln R / (1 + s·ln R). Here {values}, by "
            "these runs where they differ in R, and else by public studies. The formula and the "
            f"routes are for {'dense models' if usual == 1 else f'R = {usual:.3g}'}."
        )
    if law.models_shape:
        notes.append("A forecast with no width and layers takes those usual among the runs.")
    if law.models_repeats and not isinstance(law.form, Form):
        notes.append("N' and D' are N and D, discounted once the unique tokens run out.")
    if fit.noise is not None:
        seeds = f"; seeds alone differ by {fit.seed_noise:.2%}" if fit.seed_noise else ""
        notes.append(
            f"Ranges are 90% intervals. A run strays from the law by {fit.noise:.2%}{seeds}."
        )
    return notes


def _backtest_notes(backtest: Backtest | None) -> list[str]:
    if backtest is None:
        return ["There are too few runs."]
    tested = backtest.runs_tested
    notes = [
        f"Fitted to the {backtest.runs_fitted:,} runs with up to 1/{backtest.compute_ratio:.3g} of "
        f"the largest compute, it misses the {tested:,} largest by {backtest.error:.2%} on "
        f"average, {'high' if backtest.bias > 0 else 'low'} on the whole."
    ]
    if backtest.coverage is not None:
        notes.append(
            f"Its 90% intervals, {backtest.width:.1%} wide, hold "
            f"{round(backtest.coverage * tested):,} of those {tested:,}."
        )
    if backtest.chinchilla_error is not None:
        notes.append(f"The Chinchilla paper's method misses by {backtest.chinchilla_error:.2%}.")
    if widest := backtest.widest:
        held = "" if widest.coverage is None else f", and its intervals hold {widest.coverage:.0%}"
        notes.append(
            f"At the widest gap, from the {widest.runs_fitted:,} smallest runs to "
            f"{float(f'{widest.compute_ratio:.2g}'):,.0f} times their compute, it misses by "
            f"{widest.error:.2%}{held}."
        )
    return notes


def _coefficient(estimate: Estimate) -> str:
    return estimate.format(lambda x: f"{x:.5g}" if 1e-3 < abs(x) < 1e5 else format_scientific(x, 4))


def times(multiplier: Estimate) -> str:
    return multiplier.format("{:.3g}".format)


def _shown_of(count: int, which: str) -> str:
    return (
        f" (the {which} {_ROWS_SHOWN} of {count:,}; {_whole()} has all)"
        if count > _ROWS_SHOWN
        else ""
    )


def _whole() -> str:
    return "`to_dict()`" if current_interface() == "python" else "--json"


def predictions_summary(result: Predictions) -> Summary:
    notes, first = Notes("Assumed", result.notes), result.predictions[0]
    counts = [name for name in ("params", "tokens") if getattr(first, name)]
    if any(each.params != each.active_params for each in result.predictions):
        counts.insert(1, "active_params")
    if (count := len(result.predictions)) == 1:
        run = " ".join(_COUNTS[it].format(format_count(getattr(first, it))) for it in counts)
        run = run.removeprefix("on ")
        run = run or f"{format_scientific(first.flops or 0)} FLOPs"
        run += "".join(f", {name} {value:g}" for name, value in first.variables.items())
        return Summary(f"{run}: a loss of {first.loss.format(format_loss)}.", [notes])
    write = format_count if counts else format_scientific
    rows = [
        (
            *(write(getattr(each, name)) for name in counts or ["flops"]),
            *(f"{value:g}" for value in each.variables.values()),
            each.loss.format(format_loss),
        )
        for each in result.predictions[:_FORECASTS_SHOWN]
    ]
    title = "Forecasts"
    if count > _FORECASTS_SHOWN:
        title += f" (the first {_FORECASTS_SHOWN}; {_whole()} has all)"
    columns = [NOUNS.get(name, "active") for name in counts] or ["FLOPs"]
    table = Table(title, (*columns, *first.variables, "loss"), rows)
    return Summary(f"The loss of {count:,} runs, by the law {result.law.name}.", [table, notes])
