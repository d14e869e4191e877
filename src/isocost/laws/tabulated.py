"""From the rows of a run table to what laws work on."""

import numpy as np
import pandas as pd

from isocost.errors import InputError, unknown_name
from isocost.laws.law import Law
from isocost.laws.points import COUNTINGS, Counting, Points, count_params
from isocost.laws.sample import Sample
from isocost.laws.scope import Family, UsualShape, span
from isocost.runs.derived import planned_runs
from isocost.runs.options import TableSource
from isocost.runs.run_table import row_shape
from isocost.runs.tables import read_table
from isocost.runs.vocabulary import RUN_COLUMNS, SHAPE_COLUMNS
from isocost.shapes.arrays import FloatArray

_ASKED = {"params", "tokens", "flops", "budget", "params_non_embedding", "unique_tokens"}
_ASKED |= {each.name for each in SHAPE_COLUMNS}


def column(rows: pd.DataFrame, name: str) -> FloatArray:
    """NaN wherever the table gives no positive number."""
    if name not in rows:
        return np.full(len(rows), np.nan)
    values = rows[name].to_numpy(float)
    return np.where(values > 0, values, np.nan)


def counted_params(rows: pd.DataFrame, counting: Counting) -> FloatArray:
    if counting not in COUNTINGS:
        raise unknown_name("way of counting parameters", counting, COUNTINGS)
    if counting == "total":
        return column(rows, "params")
    counts = column(rows, "params_non_embedding")
    if counting == "with-head":
        counts += column(rows, "vocab") * column(rows, "width")
    sizes = [each.name for each in SHAPE_COLUMNS if each.name in rows]
    needed = ("width", "layers", *["vocab"] * (counting == "with-head"))
    shaped = np.isnan(counts) & np.all([column(rows, name) > 0 for name in needed], axis=0)
    if shaped.any():
        places = np.flatnonzero(shaped)
        for same in rows.iloc[places].groupby(sizes, dropna=False).indices.values():
            if shape := row_shape(rows.iloc[places[same[0]]]):
                counts[places[same]] = count_params(shape, counting)
    if np.isnan(counts).any():
        raise InputError(
            f"Row {rows['row'].iloc[np.isnan(counts).argmax()]} does not give the "
            f"{COUNTINGS[counting]}. Add the columns {', '.join(needed)} and ffn"
            f"{', or params_non_embedding' * (counting == 'non-embedding')}."
        )
    return counts


def quantities_of(rows: pd.DataFrame, counting: Counting) -> dict[str, FloatArray]:
    """Shapes are kept if every row has one. A run with no `unique_tokens` repeats nothing."""
    runs = {"params": counted_params(rows, counting), "tokens": column(rows, "tokens")}
    shape = {name: column(rows, name) for name in ("width", "layers")}
    if not any(np.isnan(values).any() for values in shape.values()):
        runs |= shape
    unique = np.fmin(column(rows, "unique_tokens"), runs["tokens"])
    if (unique < runs["tokens"]).any():
        runs["unique_tokens"] = unique
    return runs


def sample_of(rows: pd.DataFrame, counting: Counting) -> Sample:
    return Sample(quantities_of(rows, counting), rows["loss"].to_numpy(float))


def read_points(source: TableSource, law: Law) -> Points:
    """The runs that a table asks about, one for each row."""
    table = read_table(source, [each for each in RUN_COLUMNS if each.name in _ASKED])
    if not len(table.frame):
        raise InputError(f"{table.name} has no rows. Add the runs to forecast.")
    rows = planned_runs(table)
    for name in ("params", "tokens")[law.counting != "total" :]:
        if (lacking := np.isnan(column(rows, name))).any():
            raise InputError(
                f"Row {rows['row'][lacking].iloc[0]} of {table.name} does not give {name}. "
                "Give every row params and tokens above zero."
            )
    return Points(**quantities_of(rows, law.counting))


def family_of(rows: pd.DataFrame, sample: Sample) -> Family | None:
    vocab, context = (_commonest(column(rows, name)) for name in ("vocab", "context"))
    known = {"vocab": vocab, "context": context, "tied": _is_tied(rows)}
    if "width" not in sample.runs:
        return Family(**known) if vocab or context else None  # type: ignore[arg-type]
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


def _is_tied(rows: pd.DataFrame) -> bool | None:
    if "tied" in rows and rows["tied"].notna().any():
        return bool(rows["tied"].mode().iloc[0])
    embedding = column(rows, "params") - column(rows, "params_non_embedding")
    copies = _commonest(np.round(embedding / (column(rows, "vocab") * column(rows, "width"))))
    return copies == 1 if copies in (1, 2) else None
