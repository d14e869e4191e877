"""Forecasts of loss by a law and the effects that it borrows, with what they assume."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from isocost.errors import Diagnostic
from isocost.estimate import Z_90, Estimate
from isocost.laws.forms import Form
from isocost.laws.law import Allocator, Law
from isocost.laws.shape_effect import EffectiveSize, borrowed_shape, effective_size
from isocost.laws.variables import SPARSITY, Asked, Points, run_variables
from isocost.messages import experts as expert_messages
from isocost.messages import laws as messages
from isocost.results import EVIDENCE, Result
from isocost.shapes.arrays import FloatArray, stack_shapes
from isocost.shapes.shape import textbook_flops

_ONE_SIZE = 1.2
_NEARBY_SIZE = 1.5
_NEARBY_SPARSITY = 1.1


@dataclass(frozen=True, slots=True)
class Prediction:
    """A count is None where the form does not use it and the question does not give it."""

    params: float | None
    """The total. `flops` is 6 × `active_params` × `tokens`."""
    tokens: float | None
    loss: Estimate
    flops: float | None = None
    variables: dict[str, float] = field(default_factory=dict, hash=False)
    """The form's further variables."""
    active_params: float | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Predictions(Result):
    predictions: tuple[Prediction, ...]
    notes: tuple[Diagnostic, ...]
    law: Law = field(metadata=EVIDENCE)


def require_loss(law: Law | Allocator) -> Law:
    if isinstance(law, Allocator):
        raise messages.rule_gives_no_loss(law.name)
    return law


def _refuse_unseen_sizes(law: Law, params: FloatArray) -> None:
    """On public sweeps, runs of one size miss other sizes by 15%, far outside their intervals."""
    least, most = law.fitted_range.params
    elsewhere = (params < least / _NEARBY_SIZE) | (params > most * _NEARBY_SIZE)
    if most < _ONE_SIZE * least and elsewhere.any() and law.form.uses("params"):
        raise messages.law_of_one_size(most, float(params[elsewhere][0]))


def _unused_variable(law: Law, runs: dict[str, FloatArray]) -> list[Diagnostic]:
    """A form of one variable holds only while the other does not limit the run."""
    only = law.form.only
    if only not in ("params", "tokens"):
        return []
    other = "tokens" if only == "params" else "params"
    least, asked = getattr(law.fitted_range, other)[0], runs[other].min()
    if not law.fitted_range.only and asked < least / _NEARBY_SIZE:
        raise messages.unmodelled_variable_too_small(law.name, other, least, float(asked))
    return [messages.unmodelled_variable(law.name, other)]


def _with_usual_shapes(law: Law, runs: dict[str, FloatArray]) -> tuple[Points, list[Diagnostic]]:
    """Every run with the shape that the law needs of it, which may be none."""
    width, layers = (runs.get(name, np.array(np.nan)) for name in ("width", "layers"))
    sizes = replace(Points.of(runs), width=None, layers=None)
    if not law.models_shape:
        return sizes, []
    if not (lacking := np.isnan(width)).any():
        return replace(sizes, width=width, layers=layers), []
    usual = law.usual_shape(runs["params"])
    width, layers = np.where(lacking, [usual["width"], usual["layers"]], np.vstack([width, layers]))
    return replace(sizes, width=width, layers=layers), [messages.usual_shape_assumed()]


def _with_shape_error(law: Law, points: Points, log_sd: FloatArray) -> list[Estimate]:
    """The law's intervals, with the uncertainty of the shape effect added in quadrature."""
    smaller = replace(points, params=points.arrays()["params"] * np.exp(-log_sd))
    margins = (Z_90 * (law.loss(smaller) - law.loss(points))).tolist()
    return [
        Estimate(
            it.value,
            it.value - math.hypot(it.value - it.low, margin),
            it.value + math.hypot(it.high - it.value, margin),
        )
        if margin and it.low and it.high
        else it
        for it, margin in zip(law.predict(points), margins, strict=True)
    ]


def _shape_note(params: FloatArray, shape: EffectiveSize) -> Diagnostic:
    change = shape.params / params - 1
    return messages.shape_effect_borrowed(float(change[np.abs(change).argmax()]), len(change))


def _outside_the_runs(law: Law, runs: dict[str, FloatArray]) -> list[Diagnostic]:
    """The form's error is sized for growth in compute, and not in any further variable."""
    warnings = []
    for name, (least, most) in law.fitted_range.others.items():
        outside = runs[name][(runs[name] < least) | (runs[name] > most)]
        if len(outside):
            warnings.append(messages.variable_outside_range(name, float(outside[0]), least, most))
    return warnings


def _refuse_undefined(law: Law, points: Points, losses: list[Estimate]) -> None:
    """A user's function may be undefined away from the fitted runs."""
    for place, loss in enumerate(losses):
        if not all(end is None or 0 < end < math.inf for end in (loss.value, loss.low, loss.high)):
            run = run_variables(points.take(place).arrays(), law.form.variables)
            raise messages.form_undefined_for_run(law.name, {k: float(v) for k, v in run.items()})


def _with_sparsity(law: Law, asked: Asked) -> Asked:
    """A run with no active count is dense, whatever the law's own runs were."""
    sparsity = asked.points.expert_sparsity
    if sparsity is None and law.usual_sparsity > 1 and asked.only in (None, "params"):
        warnings = (*asked.warnings, expert_messages.dense_by_law_of_mixtures())
        return replace(asked, points=replace(asked.points, expert_sparsity=1.0), warnings=warnings)
    most = 1.0 if sparsity is None or law.form.models_experts else float(np.max(sparsity))
    if most > _NEARBY_SPARSITY * law.most_sparsity:
        warning = expert_messages.sparser_than_evidence(most, law.most_sparsity)
        return replace(asked, warnings=(*asked.warnings, warning))
    return asked


def _losses(law: Law, asked: Asked, points: Points) -> tuple[list[Estimate], list[Diagnostic]]:
    """With the effect of shape, and a note of it where it is borrowed."""
    params = points.arrays()["params"]
    if asked.model and law.form.allocates:
        size = effective_size(law, stack_shapes([asked.model] * len(params)))
        points = replace(points, expert_sparsity=size.sparsity)
        params = size.params * np.exp(size.log_params_lost)
    elif not (size := borrowed_shape(law, asked.points)):  # type: ignore[assignment]
        return law.predict(points), []
    losses = _with_shape_error(law, replace(points, params=size.params), size.log_sd)
    return losses, [] if law.models_shape else [_shape_note(params, size)]


def predict_losses(law: Law, asked: Asked) -> Predictions:
    asked = _with_sparsity(law, asked)
    runs = asked.points.flat().arrays()
    _refuse_unseen_sizes(law, runs["params"])
    points, shape_notes = _with_usual_shapes(law, runs)
    notes, warnings = [*law.notes(points), *shape_notes, *asked.notes], [*law.warnings]
    if asked.only:
        only = replace(law.fitted_range, only=asked.only)
        notes = [*replace(law, fitted_range=only).notes(points), *asked.notes]
    else:
        warnings += _unused_variable(law, runs)
    if np.any(runs.get("unique_tokens", np.inf) < runs["tokens"]) and not law.models_repeats:
        notes.append(messages.repeats_effect_borrowed())
    losses, effect_notes = _losses(law, asked, points)
    notes += effect_notes
    if isinstance(law.form, Form):
        _refuse_undefined(law, points, losses)
    notes.append(messages.forecast_interval(bool(law.draws)))
    warnings += _outside_the_runs(law, runs)
    if (unknown := law.unknown_best_size) and unknown.runs_to_add is not None:
        warnings.append(messages.in_the_runs(messages.other_ratios_less_sure(unknown.reason)))
    if law.counting != "total":
        warnings.append(messages.forecast_counting(law.counting))
    active = runs["active_params" if "active_params" in law.form.other_variables else "params"]
    counts = {
        "params": [(runs["params"] * runs.get(SPARSITY, 1)).round(3), active.round(3)],
        "tokens": [runs["tokens"]],
        "flops": [textbook_flops(active, runs["tokens"])],
    }
    params, actives, tokens, flops = (
        each.tolist() if asked.only in (None, name) else [None] * len(losses)
        for name, arrays in counts.items()
        for each in arrays
    )
    others = [
        {name: float(runs[name][place]) for name in law.form.other_variables}
        for place in range(len(losses))
    ]
    return Predictions(
        predictions=tuple(map(Prediction, params, tokens, losses, flops, others, actives)),
        notes=tuple(notes),
        law=law,
        warnings=(*warnings, *asked.warnings),
    )
