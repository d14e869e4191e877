"""Parameters and tokens that a file leaves out but implies."""

import numpy as np
import pandas as pd

from isocost.errors import InputError
from isocost.runs.curves import FILE, RUN_ID, fill_within
from isocost.runs.plausibility import FLOPS_PER_PARAM_TOKEN, positive, refuse_impossible
from isocost.runs.run_table import last_rows, row_shape
from isocost.runs.sheet import Array, Arrays
from isocost.runs.tables import TypedTable, frame_of
from isocost.runs.vocabulary import SHAPE_COLUMNS

_FIX_A_COUNT = ("width", "layers", "ffn", "vocab", "gated", "tied")
_MOST_SEQUENCES = 65_535
"""A larger batch is in tokens, whatever its column is called."""


def _fill(arrays: Arrays, name: str, values: Array) -> bool:
    """Put `values` where a column is blank or absent. Returns whether any went in."""
    if np.isnan(values).all():
        return False
    if name not in arrays:
        arrays[name] = values
        return True
    gaps = np.isnan(arrays[name]) & ~np.isnan(values)
    arrays[name][gaps] = values[gaps]
    return bool(gaps.any())


def _lacks(arrays: Arrays, name: str) -> bool:
    return name not in arrays or bool(np.isnan(arrays[name]).any())


def _has(arrays: Arrays, *names: str) -> bool:
    return all(name in arrays for name in names)


def planned_runs(table: TypedTable) -> pd.DataFrame:
    """A table of runs yet to be trained, with implied counts filled in and units checked."""
    count = len(table.frame)
    arrays = {name: table.frame[name].to_numpy(copy=True) for name in ("row", *table.headers)}
    arrays |= {RUN_ID: np.arange(count), FILE: np.zeros(count, int)}
    with np.errstate(all="ignore"):
        derive(arrays)
        refuse_impossible(arrays, [table.name])
    del arrays[RUN_ID], arrays[FILE]
    return frame_of(arrays)


def derive(arrays: Arrays) -> list[str]:
    """Fill in parameters and tokens, for rows in order of training. Returns what was done."""
    compute = arrays.get("flops", arrays.get("budget"))
    notes = []
    if _lacks(arrays, "params") and _has(arrays, *_FIX_A_COUNT):
        notes += ["Parameters were counted from the shape."] * _fill(
            arrays, "params", _counts(arrays)
        )
    if _lacks(arrays, "tokens") and "step" in arrays:
        notes += _tokens_from_steps(arrays)
    for name, other in (("tokens", "params"), ("params", "tokens")):
        if _lacks(arrays, name) and other in arrays and compute is not None:
            implied = compute / (FLOPS_PER_PARAM_TOKEN * positive(arrays[other]))
            note = f"{name.capitalize()} were derived as FLOPs / (6 × {other})."
            notes += [note] * _fill(arrays, name, implied)
    arrays.pop("sequences", None)
    return notes


def _counts(arrays: Arrays) -> Array:
    ends = last_rows(arrays[RUN_ID])
    sizes = {it.name: arrays[it.name][ends] for it in SHAPE_COLUMNS if it.name in arrays}
    stated = ~np.any([pd.isna(sizes[name]) for name in _FIX_A_COUNT], axis=0)
    counts = np.full(len(ends), np.nan)
    for place in np.flatnonzero(stated):
        try:
            shape = row_shape({name: values[place] for name, values in sizes.items()})
        except InputError as error:
            raise InputError(f"In row {arrays['row'][ends[place]]}: {error}") from error
        counts[place] = shape.total_params if shape else np.nan
    return counts.repeat(np.diff(ends, prepend=-1))


def _tokens_from_steps(arrays: Arrays) -> list[str]:
    ids, step = arrays[RUN_ID], arrays["step"]
    notes = []
    if "tokens" in arrays:
        rate = fill_within(ids, arrays["tokens"] / positive(step))
        note = "Tokens missing at a step were scaled from the run's step before it."
        notes += [note] * _fill(arrays, "tokens", rate * step)
    if _has(arrays, "sequences", "context"):
        sequences = np.where(arrays["sequences"] <= _MOST_SEQUENCES, arrays["sequences"], np.nan)
        note = "Tokens a step were derived as sequences × context."
        notes += [note] * _fill(arrays, "batch_tokens", sequences * arrays["context"])
    if "batch_tokens" in arrays and _lacks(arrays, "tokens"):
        batch = fill_within(ids, arrays["batch_tokens"])
        tokens = step * batch
        if (np.abs(np.diff(batch)) > 0)[ids[1:] == ids[:-1]].any():
            steps_taken = pd.Series(step).groupby(ids).diff().fillna(pd.Series(step))
            tokens = (steps_taken * batch).groupby(ids).cumsum().to_numpy(copy=True)
        notes += ["Tokens were derived as steps × tokens a step."] * _fill(arrays, "tokens", tokens)
    return notes
