"""Parameters and tokens that a file leaves out but implies, and values that cannot be."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from isocost.errors import InputError
from isocost.runs.curves import FILE, RUN_ID, fill_within
from isocost.runs.run_table import last_rows, row_shape
from isocost.runs.sheet import Array, Arrays
from isocost.runs.vocabulary import SHAPE_COLUMNS
from isocost.units import format_count

FLOPS_PER_PARAM_TOKEN = 6
_FIX_A_COUNT = ("width", "layers", "ffn", "vocab", "gated", "tied")
_MOST_SEQUENCES = 65_535
"""A larger batch is in tokens, whatever its column is called."""
_ROWS_NAMED = 12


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
            implied = compute / (FLOPS_PER_PARAM_TOKEN * _positive(arrays[other]))
            note = f"{name.capitalize()} were derived as FLOPs / (6 × {other})."
            notes += [note] * _fill(arrays, name, implied)
    arrays.pop("sequences", None)
    return notes


def _positive(values: Array) -> Array:
    return np.where(values > 0, values, np.nan)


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
        rate = fill_within(ids, arrays["tokens"] / _positive(step))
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


def refuse_impossible(arrays: Arrays, sources: Sequence[str]) -> None:
    """Counts in the wrong unit would bend a fit without any sign of it."""

    def refuse(wrong: Array, rows: Arrays, name: str, problem: str) -> None:
        if not wrong.any():
            return
        first = wrong.argmax()
        numbers = np.sort(rows["row"][wrong & (rows[FILE] == rows[FILE][first])])
        more = f" and {len(numbers) - _ROWS_NAMED} more" * (len(numbers) > _ROWS_NAMED)
        where = f"row{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_ROWS_NAMED]))}{more}"
        raise InputError(
            f"In {sources[rows[FILE][first]]}, {'every run' if wrong.all() else where}: {name} "
            f"(such as {rows[name][first]:g} in row {rows['row'][first]}) {problem}"
        )

    for name in ("params", "tokens", "step", "flops", "lr", "batch_tokens", "unique_tokens"):
        if name in arrays:
            refuse(arrays[name] < 0, arrays, name, "cannot be negative. Correct it.")
    ends = last_rows(arrays[RUN_ID])
    final = {name: values[ends] for name, values in arrays.items()}
    params, tokens, flops = (
        _positive(final.get(name, np.full(len(ends), np.nan)))
        for name in ("params", "tokens", "flops")
    )
    in_full = (
        'Write the full count or a suffix, as in 125M, or name the unit in the header: "{} ({})".'
    )
    too_few = (params < 500) | ((params < 1e5) & ((tokens > 1e5 * params) | (params % 1 > 0)))
    problem = "are too few for a language model, and look like millions or billions. "
    refuse(too_few, final, "params", problem + in_full.format("params", "M"))
    # A run that stopped after a few steps has few tokens too, but its loss shows it.
    losses = final["loss"][np.isfinite(final["loss"])]
    is_trained = final["loss"] < (1.5 * np.median(losses) if len(losses) else 0)
    if "finished" in final:
        is_trained &= np.not_equal(final["finished"], False)
    too_few = (tokens < 100) | ((tokens < 1e7) & (tokens < 1e-4 * params))
    problem = "are too few to train on, and look like millions, billions or steps. "
    refuse(too_few & is_trained, final, "tokens", problem + in_full.format("tokens", "B"))
    for name, counts, most in (("params", params, 1e14), ("tokens", tokens, 1e17)):
        refuse(counts > most, final, name, f"are above {format_count(most)}. Check the column.")
    ratio = flops / (FLOPS_PER_PARAM_TOKEN * params * tokens)
    problem = (
        "are over 100 times away from 6 × params × tokens, so one of the three is in another "
        "unit. Correct it, or leave FLOPs out with --column flops=."
    )
    refuse((ratio > 100) | (ratio < 0.01), final, "flops", problem)
