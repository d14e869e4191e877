"""A table's rows as a law's variables: the runs to fit, and the runs to forecast."""

from collections.abc import Sequence
from typing import get_args

import numpy as np
import pandas as pd

from isocost.arguments import parse_quantity
from isocost.errors import Diagnostic, InputError
from isocost.laws.forms import AnyForm
from isocost.laws.law import Law
from isocost.laws.variables import (
    SPARSITY,
    Asked,
    Counting,
    Family,
    Points,
    Sample,
    UsualShape,
    count_params,
    span,
    stand_ins,
)
from isocost.messages import laws as messages
from isocost.messages import unknown_name
from isocost.messages.experts import experts_without_active_count
from isocost.runs.columns import EXPERT_COLUMNS, RUN_COLUMNS, SHAPE_COLUMNS, Column
from isocost.runs.counts import planned_runs
from isocost.runs.options import TableSource
from isocost.runs.reading import kept_names
from isocost.runs.run_table import IDLE, row_shape
from isocost.runs.tables import read_table
from isocost.shapes.arrays import FloatArray

_ASKED = {"params", "tokens", "flops", "budget", "params_non_embedding", "unique_tokens"}
_ASKED |= {"active_params", *(each.name for each in (*SHAPE_COLUMNS, *EXPERT_COLUMNS))}
_LONGEST_NAME = 40
_PADDED_VOCAB = 1.05
_THOUSANDS = r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"


def column(rows: pd.DataFrame, name: str) -> FloatArray:
    """NaN wherever the table gives no positive number."""
    if name not in rows:
        return np.full(len(rows), np.nan)
    values = rows[name].to_numpy(float)
    return np.where(values > 0, values, np.nan)


def counted_params(rows: pd.DataFrame, counting: Counting) -> FloatArray:
    if counting not in get_args(Counting):
        raise unknown_name("way of counting parameters", counting, get_args(Counting))
    if counting == "total":
        return column(rows, "params")
    counts = column(rows, "params_non_embedding")
    if counting == "with-head":
        counts += column(rows, "vocab") * column(rows, "width")
    sizes = [each.name for each in (*SHAPE_COLUMNS, *EXPERT_COLUMNS) if each.name in rows]
    needed = ("width", "layers", "vocab") if counting == "with-head" else ("width", "layers")
    shaped = np.isnan(counts) & np.all([column(rows, name) > 0 for name in needed], axis=0)
    if shaped.any():
        places = np.flatnonzero(shaped)
        for same in rows.iloc[places].groupby(sizes, dropna=False).indices.values():
            if shape := row_shape(rows.iloc[places[same[0]]]):
                counts[places[same]] = count_params(shape, counting) - shape.idle_params
    if np.isnan(counts).any():
        raise messages.row_lacks_count(
            int(rows["row"].iloc[np.isnan(counts).argmax()]), counting, needed
        )
    return counts


def with_variables(rows: pd.DataFrame, form: AnyForm) -> pd.DataFrame:
    """The rows with a numeric column for each further variable of the form, under its name."""
    headers = dict(zip(form.other_variables, kept_names(form.other_variables), strict=True))
    if absent := [name for name, header in headers.items() if header not in rows]:
        raise messages.form_columns_not_read_here(form.name, absent)
    return rows.assign(**{name: _numbers(rows, header) for name, header in headers.items()})


def _numbers(rows: pd.DataFrame, name: str) -> FloatArray:
    """A column that isocost does not know arrives as text."""
    cells = rows[name]
    text = cells.astype(str).str.strip()
    if (text.str.contains(",") & ~text.str.fullmatch(_THOUSANDS)).any():
        cells = text.str.replace(",", ".")
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float, copy=True)
    for place in np.flatnonzero(~np.isfinite(numbers)):
        try:
            numbers[place] = parse_quantity(str(cells.iloc[place]), name, allow_zero=True)
        except InputError:
            row, cell = int(rows["row"].iloc[place]), str(text.iloc[place])
            raise messages.variable_not_a_number(name, row, cell) from None
    return numbers


def sample_of(rows: pd.DataFrame, counting: Counting, others: Sequence[str] = ()) -> Sample:
    """Shapes are kept if every row has one. A run with no `unique_tokens` repeats nothing."""
    runs = {"params": counted_params(rows, counting), "tokens": column(rows, "tokens")}
    shape = {name: column(rows, name) for name in ("width", "layers")}
    if not any(np.isnan(values).any() for values in shape.values()):
        runs |= shape
    runs |= _sparse(rows, runs["params"])
    runs |= _repeated(rows) | {name: rows[name].to_numpy(float) for name in others}
    return Sample(runs, rows["loss"].to_numpy(float))


def _sparse(rows: pd.DataFrame, active: FloatArray) -> dict[str, FloatArray]:
    """The sparsity, if any run is a mixture."""
    idle = np.nan_to_num(column(rows, IDLE))
    return {SPARSITY: 1 + idle / active} if idle.any() else {}


def _repeated(rows: pd.DataFrame) -> dict[str, FloatArray]:
    """`unique_tokens` if any run repeats its data. Those that do not have an endless corpus."""
    unique = column(rows, "unique_tokens")
    repeats = unique < column(rows, "tokens")
    return {"unique_tokens": np.where(repeats, unique, np.inf)} if repeats.any() else {}


def read_points(source: TableSource, law: Law) -> Asked:
    """The runs that a table asks about, one for each row."""
    form, only = law.form, law.form.only
    headers = dict(zip(form.other_variables, kept_names(form.other_variables), strict=True))
    columns = {
        it.name: it for it in RUN_COLUMNS if it.name in (*_ASKED, *kept_names(form.variables))
    }
    new = [Column(header) for header in headers.values() if header not in columns]
    table = read_table(source, [*new, *columns.values()])
    if not len(table.frame):
        raise messages.forecast_table_empty(table.name)
    rows = planned_runs(table, form.other_variables)
    notes = (*table.notes, messages.forecast_variables(form.other_variables))
    warnings = _other_kinds_of_model(rows, law)
    counts = {name: column(rows, name) for name in ("params", "tokens")}
    if law.counting != "total" and only != "tokens":
        counts["params"] = counted_params(rows, law.counting)
    if only and np.isnan(counts["params"] * counts["tokens"]).any():
        counts = {only: counts.get(only, np.fmax(column(rows, "flops"), column(rows, "budget")))}
    else:
        only = None
    others = {name: table.frame[header].to_numpy(float) for name, header in headers.items()}
    for name, values in (counts | others).items():
        if (lacking := np.isnan(values)).any():
            raise messages.forecast_row_lacks(_first(rows, lacking), table.name, name, list(counts))
    if only in (None, "params"):
        others |= _sparse(rows, counts["params"])
    if only:
        return Asked(Points.of(stand_ins(only, counts[only]) | others), only, notes, warnings)
    counts |= _repeated(rows)
    width, layers = column(rows, "width"), column(rows, "layers")
    if (half := np.isnan(width) != np.isnan(layers)).any():
        warnings += (messages.forecast_row_half_a_shape(_first(rows, half)),)
    if (shaped := ~np.isnan(width * layers)).any():
        counts["width"], counts["layers"] = np.where(shaped, [width, layers], np.nan)
    return Asked(Points.of(counts | others), None, notes, warnings)


def _first(rows: pd.DataFrame, chosen: np.ndarray) -> int:
    return int(rows["row"][chosen].iloc[0])


def _other_kinds_of_model(rows: pd.DataFrame, law: Law) -> tuple[Diagnostic, ...]:
    """Refuses rows of which the law says nothing, and warns of those that it may not know."""
    family, vocab, warnings = law.family or Family(), column(rows, "vocab"), []
    own = family.vocab or _commonest(vocab) or np.nan
    other = np.abs(np.log(vocab / own)) > np.log(_PADDED_VOCAB)
    if other.any() and not law.form.uses("vocab"):
        raise messages.forecast_other_vocab(
            _first(rows, other), float(vocab[other][0]), own, bool(family.vocab)
        )
    uncounted = (column(rows, "experts") > 1) & (IDLE not in rows or rows[IDLE].isna().to_numpy())
    if uncounted.any() and not law.form.models_experts:
        raise experts_without_active_count(_first(rows, uncounted))
    context = column(rows, "context")
    other = np.abs(context - (family.context or np.nan)) > 1
    if family.context and other.any() and not law.form.uses("context"):
        warnings.append(
            messages.forecast_other_context(
                _first(rows, other), float(context[other][0]), family.context
            )
        )
    return tuple(warnings)


def family_of(rows: pd.DataFrame, sample: Sample) -> Family | None:
    vocab, context = (_commonest(column(rows, name)) for name in ("vocab", "context"))
    optimizer = _optimizer(rows)
    known = {"vocab": vocab, "context": context, "tied": _is_tied(rows), "optimizer": optimizer}
    if "width" not in sample.runs:
        return Family(**known) if vocab or context or optimizer else None  # type: ignore[arg-type]
    width, layers = sample.runs["width"], sample.runs["layers"]
    return Family(
        **known,  # type: ignore[arg-type]
        width=span(width),
        layers=span(layers),
        width_per_layer=span(width / layers),
        usual_shape=usual_shape(sample),
    )


def usual_shape(sample: Sample) -> UsualShape:
    logs = np.log([sample.runs[name] for name in ("params", "width", "layers")])
    centres = logs.mean(axis=1)
    offsets = logs - centres[:, None]
    slopes = np.maximum(offsets[1:] @ offsets[0] / (offsets[0] @ offsets[0] + 1e-9), 0).tolist()
    params, width, layers = np.exp(centres).tolist()
    return UsualShape(
        params=params,
        width=width,
        layers=layers,
        width_exponent=slopes[0],
        layers_exponent=slopes[1],
    )


def _commonest(values: FloatArray) -> int | None:
    distinct, counts = np.unique(values[values >= 1], return_counts=True)
    return int(distinct[counts.argmax()]) if len(distinct) else None


def _optimizer(rows: pd.DataFrame) -> str | None:
    """That of the best run, since the law follows the best runs. Its name may tell of Muon."""
    best = rows.iloc[int(rows["loss"].to_numpy().argmin())]
    stated = best.get("optimizer")
    if not isinstance(stated, str):
        return "muon" if "muon" in str(best["run"]).lower() else None
    name = stated.lower()
    return next((it for it in ("muon", "adam") if it in name), name[:_LONGEST_NAME])


def _is_tied(rows: pd.DataFrame) -> bool | None:
    if "tied" in rows and rows["tied"].notna().any():
        return bool(rows["tied"].mode().iloc[0])
    embedding = column(rows, "params") - column(rows, "params_non_embedding")
    copies = _commonest(np.round(embedding / (column(rows, "vocab") * column(rows, "width"))))
    return copies == 1 if copies in (1, 2) else None
