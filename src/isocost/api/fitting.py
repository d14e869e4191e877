"""`fit`, `predict`, `rates` and `tasks`: laws fitted to runs, and their forecasts.

Each imports its own numerics, so that no command waits for those of another.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any, Literal, Unpack

import numpy as np

from isocost.api.command import command
from isocost.arguments import Quantity, parse_count, parse_optional, parse_quantity, without_none
from isocost.errors import InputError
from isocost.files import FilePath
from isocost.laws.forms import AnyForm, FormName
from isocost.laws.law import Law
from isocost.laws.published import LawSource, load_law
from isocost.laws.saved import save_law
from isocost.laws.variables import SPARSITY, Asked, Counting, Points, stand_ins
from isocost.messages import experts as expert_messages
from isocost.messages import laws as messages
from isocost.messages import option
from isocost.messages import savings as saving_messages
from isocost.messages import tuning as tuning_messages
from isocost.runs.options import ColumnOptions, ReadOptions, RunSources, TableSource
from isocost.shapes.arrays import FloatArray
from isocost.shapes.models import Model, ShapeOptions, resolve_model, shape_features
from isocost.shapes.shape import DEFAULT_VOCAB, Shape, textbook_flops

if TYPE_CHECKING:
    from isocost.laws.fit_result import Fit
    from isocost.laws.predictions import Predictions
    from isocost.laws.rates.sweeps import Rates
    from isocost.laws.tasks.forecast import Tasks
    from isocost.runs.run_table import RunTable

MOST_RESAMPLES = 100_000
_FEWEST = {"params": 1000, "tokens": 10_000, "unique_tokens": 10_000, "flops": 1e8}
_WEIGHTS_PER_SQUARED_WIDTH = (1, 120)
"""The fewest and the most that one layer could plausibly hold."""
_LARGEST_VOCAB = 300_000

Quantities = Quantity | Iterable[Quantity]
"""One value, or a list or array with one for each run."""


@command("fit")
def fit(
    runs: RunSources,
    *,
    form: Annotated[
        FormName | AnyForm | None,
        "The law's formula; in Python, also a Form of your own. Default: the best forecaster.",
    ] = None,
    counting: Annotated[Counting, "Which parameters count as N."] = "total",
    resamples: Quantity | None = None,
    by: str | None = None,
    baseline: str | None = None,
    at_flops: Quantity | None = None,
    output: FilePath | None = None,
    **options: Unpack[ReadOptions],
) -> "Fit":
    """Fit a scaling law to finished runs, with intervals and a backtest.

    Args:
        runs: Tables or logs of runs: files, folders or globs.
        resamples: Refits behind the intervals: 400 for the forecaster, 1,000 for a named form.
        by: A column, such as corpus or optimizer. Its values are fitted jointly and compared.
        baseline: The value of that column to compare with, and to save. Left out, the first.
        at_flops: Compare the groups at this compute, such as 1e24. Left out, at the largest runs.
        output: Save the law here, for `predict` and `plan --law`.
    """
    from isocost.laws.fitting import analyse, analyse_groups, resolve_form
    from isocost.runs.load import load_runs
    from isocost.runs.reading import kept_names

    refits = None if resamples is None else _parse_resamples(resamples)
    if by is not None:
        flops = parse_optional(at_flops, option("at_flops"))
        table, column = load_runs(runs, keep=[by], **options), kept_names([by])[0]
        result = analyse_groups(table, column, baseline, form, counting, refits, flops)
    elif unused := without_none({"baseline": baseline, "at_flops": at_flops}):
        raise saving_messages.needs_groups(next(iter(unused)))
    else:
        result = analyse(_runs_for(resolve_form(form), runs, options), form, counting, refits)
    if output is not None:
        save_law(result.law, output)
    return result


def _runs_for(form: AnyForm | None, runs: RunSources, options: ReadOptions) -> "RunTable":
    """Rows that differ in one of the form's further variables are different runs."""
    if form is None or not form.other_variables:
        return _load(form, (), runs, options)
    try:
        return _load(form, form.other_variables, runs, options)
    except InputError as error:
        _load(form, (), runs, options)  # A fault that is not the form's is raised as it is.
        raise messages.form_columns_unread(
            form.name, form.other_variables, error.diagnostic
        ) from error


def _load(
    form: AnyForm | None, others: Sequence[str], runs: RunSources, options: ReadOptions
) -> "RunTable":
    """A form with one measure of scale needs no column for the others."""
    from isocost.runs.load import load_runs
    from isocost.runs.reading import kept_names

    keep = kept_names(others)
    # Such a form accounts for mixtures, which a law of size and tokens alone must not pool.
    models_mixtures = form is not None and {"experts", "active_params"} & {*form.other_variables}

    def load(*need: str) -> "RunTable":
        if models_mixtures:
            load_runs(runs, need=("loss",), keep=keep, **options)  # Checks that losses compare.
        need = (*need, *keep, "loss")
        return load_runs(runs, need=need, keep=keep, compared=not models_mixtures, **options)

    if form is None or form.only is None:
        return load("params", "tokens")
    table = load() if form.only == "flops" else load(form.only)
    given = {name for name in table.points if table.points[name].notna().any()}
    if {"params", "tokens"} <= given:
        return load("params", "tokens")
    curves = len(table.points[keep].drop_duplicates()) if keep else 1
    if (
        table.points["run"].nunique() == curves
        and "step" not in given
        and not options.get("one_run")
    ):
        # With no size to tell them apart, the rows were taken for a curve.
        options = options | {"each_row_final": True}
    return load(form.only)


def _parse_resamples(resamples: Quantity) -> int:
    count = int(parse_quantity(resamples, option("resamples"), allow_zero=True))
    if count > MOST_RESAMPLES:
        raise messages.too_many_resamples(resamples, MOST_RESAMPLES)
    return count


@command("predict")
def predict(
    law: LawSource,
    model: Model | None = None,
    *,
    params: Quantities | None = None,
    active_params: Quantities | None = None,
    tokens: Quantities | None = None,
    flops: Quantities | None = None,
    unique_tokens: Quantities | None = None,
    width: Quantities | None = None,
    layers: Quantities | None = None,
    optimizer: Annotated[
        Literal["adamw", "muon"] | None,
        "Muon's saving over AdamW is borrowed, unless the law's runs used it. Default: theirs.",
    ] = None,
    variables: Mapping[str, Quantities] | str | Sequence[str] | None = None,
    at: TableSource | None = None,
    **options: Unpack[ShapeOptions],
) -> "Predictions":
    """Forecast the loss of runs, with a 90% interval.

    If a law's runs had shapes but it has no term for them, only a width/depth ratio over 2.5 times
    beyond theirs counts. The loss is that at the context of the law's runs.

    Args:
        law: A file saved by `fit -o`, or a published law such as besiroglu.
        model: WIDTHxLAYERS, a Hugging Face config.json or a hub name, in place of its counts.
        params: Parameters of the model, such as 7B. Of a mixture of experts, the total.
        active_params: Of a mixture of experts, the parameters that a token passes through.
        tokens: Training tokens, repeats included.
        flops: Compute as 6ND with N active, in place of params or tokens; for power-flops, of both.
        unique_tokens: Distinct tokens, if the data is repeated.
        width: With --layers, the model's shape. A law with no term for it borrows the effect.
        layers: With --width.
        variables: Any other variable of the law's form, as in experts=8; may be repeated.
        at: A table of runs to forecast, with params and tokens, in place of the flags above.
    """
    from isocost.laws.predictions import predict_losses, require_loss

    chosen = require_loss(load_law(law)).with_optimizer(optimizer)
    chosen = replace(chosen, warnings=(*chosen.warnings, *chosen.optimizer_warnings(optimizer)))
    values = {"params": params, "tokens": tokens, "flops": flops, "unique_tokens": unique_tokens}
    sizes = {"active_params": active_params, "width": width, "layers": layers}
    given = without_none(values | sizes)
    if model is None and (features := shape_features(**options)):
        raise expert_messages.sizes_without_model(next(iter(features)))
    if at is not None:
        from isocost.laws.rows import read_points

        if beside := [*given, *without_none({"variables": variables or None, "model": model})]:
            raise messages.forecast_table_and_values(beside[0])
        return predict_losses(chosen, read_points(at, chosen))
    runs = {
        name: _parse_each(
            it, option(name), parse_count if name in ("width", "layers") else parse_quantity
        )
        for name, it in given.items()
    }
    runs |= _parse_variables(chosen, variables or {})
    if model is None:
        return predict_losses(chosen, _asked(chosen, _with_active(chosen, _broadcast(runs))))
    if stated := [name for name in ("params", *sizes) if name in given]:
        raise expert_messages.model_and_sizes(stated[0])
    return predict_losses(chosen, _asked_of_model(chosen, resolve_model(model, **options), runs))


def _asked_of_model(law: Law, shape: Shape, runs: dict[str, FloatArray]) -> Asked:
    total = law.params_of(shape)
    sizes = {"params": total, "active_params": total - shape.idle_params}
    if law.form.allocates or law.models_shape:
        sizes |= {"width": shape.width, "layers": shape.layers}
    runs = _broadcast(runs | {name: np.array(each, float) for name, each in sizes.items()})
    asked = _asked(law, _with_active(law, runs), check_shapes=False)
    usual = (law.family and law.family.vocab) or DEFAULT_VOCAB
    notes = [expert_messages.model_at_laws_vocabulary(shape.vocab)] if usual != shape.vocab else []
    return replace(asked, model=shape, notes=tuple(notes))


def _with_active(law: Law, runs: dict[str, FloatArray]) -> dict[str, FloatArray]:
    """A law takes the active count and the sparsity, unless its form takes both counts."""
    if "active_params" not in runs or "active_params" in law.form.other_variables:
        return runs
    runs = dict(runs)
    active = runs.pop("active_params")
    if active.min() < _FEWEST["params"]:
        raise messages.forecast_count_too_small("active_params", float(active.min()))
    if "params" not in runs and "active_params" not in law.form.variables:
        raise expert_messages.active_without_total()
    total = runs.get("params", active)
    if (wrong := active > total).any():
        raise expert_messages.active_above_total(float(active[wrong][0]), float(total[wrong][0]))
    return runs | {"params": active, SPARSITY: total / active}


def _parse_each(given: Quantities, name: str, parse: Callable[[Any, str], float]) -> FloatArray:
    is_lazy = isinstance(given, Iterable) and not isinstance(given, str | np.ndarray)
    cells = np.array(list(given) if is_lazy else given, object)  # type: ignore[arg-type]
    numbers = [parse(it if isinstance(it, Real) else str(it), name) for it in cells.flat]
    return np.array(numbers, float).reshape(cells.shape)


def _parse_signed(given: Quantity, name: str) -> float:
    text = str(given).strip()
    size = parse_quantity(text.removeprefix("-"), name, allow_zero=True)
    return -size if text.startswith("-") else size


def _parse_variables(
    law: Law, given: Mapping[str, Quantities] | str | Sequence[str]
) -> dict[str, FloatArray]:
    if not isinstance(given, Mapping):
        pairs = [it.partition("=") for it in ([given] if isinstance(given, str) else given)]
        if bare := [name for name, equals, _ in pairs if not equals]:
            raise messages.variable_malformed(bare[0])
        given = {name.strip(): value for name, _, value in pairs}
    known = [it for it in law.form.variables if it in (*law.form.other_variables, "active_params")]
    if unknown := [name for name in given if name not in known]:
        raise messages.law_lacks_variable(law.name, unknown[0], known)
    return {name: _parse_each(value, name, _parse_signed) for name, value in given.items()}


def _broadcast(runs: dict[str, FloatArray]) -> dict[str, FloatArray]:
    """Each as (runs,), in row-major order."""
    try:
        arrays = np.broadcast_arrays(*runs.values())
    except ValueError:
        shapes = {name: each.shape for name, each in runs.items() if each.size != 1}
        raise messages.forecast_shapes_differ(shapes) from None
    return {name: each.ravel() for name, each in zip(runs, arrays, strict=True) if each.size}


def _asked(law: Law, runs: dict[str, FloatArray], *, check_shapes: bool = True) -> Asked:
    for name, least in _FEWEST.items():
        if name in runs and runs[name].min() < least:
            raise messages.forecast_count_too_small(name, float(runs[name].min()))
    if ("width" in runs) != ("layers" in runs):
        raise messages.forecast_half_a_shape()
    if "width" in runs and not (law.form.allocates or law.models_shape):
        raise messages.form_ignores_shape(law.name)
    only = law.form.only
    counts = [name for name in ("params", "tokens", "flops") if name in runs]
    if only and counts == [only]:
        if "unique_tokens" in runs:
            raise messages.forecast_repeats_need_counts()
        scale = runs.pop(only)
        return Asked(Points.of(runs | stand_ins(only, scale)), only)
    if len(counts) < 2:
        raise messages.forecast_of_no_run([only] if only else ["params", "tokens"])
    if len(counts) > 2:
        raise messages.forecast_compute_given_twice()
    if "flops" in runs:
        other = "tokens" if "params" in runs else "params"
        runs[other] = runs.pop("flops") / textbook_flops(runs[counts[0]], 1)
        if runs[other].min() < _FEWEST[other]:
            raise messages.forecast_compute_too_small(other, float(runs[other].min()))
    if check_shapes and "width" in runs and not law.form.models_experts:
        _check_shapes(runs["params"], runs["width"], runs["layers"])
    return Asked(Points.of(runs))


def _check_shapes(params: FloatArray, width: FloatArray, layers: FloatArray) -> None:
    least, most = (each * width**2 * layers for each in _WEIGHTS_PER_SQUARED_WIDTH)
    if (wrong := (params < least) | (params > most + 2 * _LARGEST_VOCAB * width)).any():
        raise messages.forecast_shape_impossible(
            *(float(it[wrong][0]) for it in (params, width, layers))
        )


@command("rates")
def rates(
    runs: RunSources | None = None,
    *,
    params: Quantity | None = None,
    tokens: Quantity | None = None,
    batch_tokens: Quantity | None = None,
    law: Annotated[
        Literal["steplaw", "deepseek"] | None,
        "A published law. Default: one fitted to the sweeps if they allow, or else steplaw.",
    ] = None,
    **options: Unpack[ColumnOptions],
) -> "Rates":
    """Find the best learning rate and batch, from your sweeps or a published law.

    Args:
        runs: Runs with `lr` and `loss`, and any of size, `tokens` and `batch_tokens`.
        params: Parameters of a planned run, with every expert and without embedding and head.
        tokens: Training tokens of the planned run.
        batch_tokens: Tokens in a step, where the batch is already chosen.
    """
    from isocost.laws.rates.law import PUBLISHED_LR_LAWS
    from isocost.laws.rates.sweeps import find_rates

    planned = _parse_run(params, tokens)
    batch = parse_optional(batch_tokens, option("batch_tokens"))
    if not planned and (batch or runs is None):
        raise tuning_messages.planned_run_missing()
    table = None
    if runs is not None:
        from isocost.runs.load import load_runs

        table = load_runs(runs, need=("lr", "loss"), **options)
    return find_rates(table, PUBLISHED_LR_LAWS[law] if law else None, planned, batch)


@command("tasks")
def tasks(
    runs: RunSources,
    *,
    params: Quantity | None = None,
    tokens: Quantity | None = None,
    flops: Quantity | None = None,
    loss: Quantity | None = None,
    target_accuracy: Quantity | None = None,
    gpu: str | None = None,
    price: Quantity | None = None,
    task: Sequence[str] = (),
    chance: Quantity | None = None,
    answer_tokens: int = 1,
    per_token: bool = False,
    law: LawSource | None = None,
    **options: Unpack[ColumnOptions],
) -> "Tasks":
    """Forecast the accuracy of tasks, and the compute that a target accuracy needs.

    Args:
        runs: Runs with `params`, `tokens`, `loss` and `accuracy`, and any of `task` and `chance`.
        params: Parameters of a planned run. With no run given, 10 times the largest compute.
        tokens: Training tokens of the planned run.
        flops: Compute of the planned run, spent on the best size.
        loss: Loss of the planned run, where that is known.
        target_accuracy: Find the compute for this accuracy, as in 0.8 or 80%.
        gpu: Also plan that compute on this GPU, to give its cost.
        price: Dollars a GPU-hour. Default: the catalogue's.
        task: Only these tasks.
        chance: The accuracy of guessing, in place of the table's.
        answer_tokens: The metric is all or nothing over k tokens, so that accuracy is p^k.
        per_token: The table holds p, the accuracy of one token. Needs --answer-tokens.
        law: A saved law for the same loss. Default: one fitted to the runs.
    """
    from isocost.laws.fitting import fit_law
    from isocost.laws.tasks.curve import only_tasks, read_scores
    from isocost.laws.tasks.forecast import Metric, TaskQuery, fit_tasks, forecast_tasks
    from isocost.runs.load import load_runs

    query = TaskQuery(
        run=_parse_run(params, tokens),
        flops=parse_optional(flops, option("flops")),
        loss=parse_optional(loss, option("loss")),
        target_accuracy=_parse_accuracy(target_accuracy, "target_accuracy"),
        metric=Metric(parse_count(answer_tokens, option("answer_tokens")), per_token),
    )
    if (gpu or price) and not (gpu and target_accuracy):
        raise tuning_messages.task_cost_needs_target_and_gpu()
    table = load_runs(runs, need=("params", "tokens", "loss", "accuracy"), **options)
    table = only_tasks(table, task)
    fitted = fit_tasks(read_scores(table, _parse_accuracy(chance, "chance")), query.metric)
    loss_law = fit_law(table) if law is None else load_law(law)
    if not isinstance(loss_law, Law):
        raise tuning_messages.task_law_gives_no_loss(str(law))
    result = forecast_tasks(fitted, loss_law, query, table)
    return _priced_by_plan(result, loss_law, gpu, price) if gpu else result


def _priced_by_plan(result: "Tasks", law: Law, gpu: str, price: Quantity | None) -> "Tasks":
    from isocost.api.planning import plan
    from isocost.hardware.catalogue import find_gpu
    from isocost.laws.tasks.forecast import with_costs

    dollars = find_gpu(gpu).hourly_price(parse_optional(price, option("price")))

    def cost_to_loss(loss: float) -> float:
        return plan(law=law, target_loss=loss, gpu=gpu, price=dollars).cost.value

    return with_costs(result, cost_to_loss, gpu, dollars)


def _parse_run(params: Quantity | None, tokens: Quantity | None) -> tuple[float, float] | None:
    size = parse_optional(params, option("params"))
    length = parse_optional(tokens, option("tokens"))
    if size and length:
        return size, length
    if size or length:
        raise tuning_messages.planned_run_incomplete()
    return None


def _parse_accuracy(given: Quantity | None, setting: str) -> float | None:
    """A fraction, from `0.8`, `80%` or `80`."""
    if given is None:
        return None
    text = str(given).strip()
    number = parse_quantity(text.removesuffix("%"), option(setting), allow_zero=True)
    fraction = number / 100 if text.endswith("%") or number > 1 else number
    if fraction >= 1:
        raise tuning_messages.accuracy_not_below_one(setting, given)
    return fraction
