"""A run's parameters and tokens: those that a file implies, and which count is N.

Missing counts come from the shape, from steps × batch, or from C = 6ND. N is the count for which
C = 6ND holds: the active parameters, or the columns whose sum gives the stated FLOPs.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations

import numpy as np
import pandas as pd

from isocost.errors import Diagnostic, InputError
from isocost.messages import runs as messages
from isocost.runs.checks import ANOTHER_UNIT, positive, refuse_impossible
from isocost.runs.columns import EXPERT_COLUMNS, SHAPE_COLUMNS, key, last_part, words
from isocost.runs.mixtures import use_active, use_shapes
from isocost.runs.raw_table import Array, Arrays
from isocost.runs.run_table import (
    FILE,
    RUN_ID,
    fill_within,
    flagged,
    last_rows,
    row_shape,
    run_lengths,
    run_maxima,
)
from isocost.runs.tables import TypedTable, frame_of
from isocost.shapes.shape import TRAINING_FLOPS_PER_WEIGHT, Shape, textbook_flops

COUNT = "<count>"
"""Starts the name of each other column of parameters, while a table is being read."""
PLANNED = {"step": "<planned step>", "tokens": "<planned tokens>"}
PROGRESS = "<progress>"

_PLAN_WORDS = "max|maximum|planned|target|total|scheduled|budget|num|n|train|training|of"
_PLANNED_HEADERS = {
    "step": re.compile(rf"({_PLAN_WORDS})+(steps|iters|iterations)|steps(planned|total)"),
    "tokens": re.compile(
        r"(max|planned|target|total|scheduled)(train|training)?tokens[kmbt]?"
        r"|tokens?(planned|target|budget)[kmbt]?"
    ),
}
_PROGRESS_HEADER = re.compile(r"progress%?|(percent|pct|%|frac|fraction)(completed?|done)")

_SIZES_THAT_FIX_PARAMS = ("width", "layers", "ffn", "vocab", "gated", "tied")
_SIZES_OF_A_MIXTURE = ("width", "layers", "ffn", "vocab", "experts", "top_k")
_MOST_SEQUENCES = 65_535
"""A larger batch is in tokens, whatever its column is called."""

# Stated FLOPs over 6ND, or its inverse. Medians lie between 0.76 and 1.04 in published sweeps.
_NEAR, _FAR = 1.4, 2
# A sum of columns is N if it is this near the implied count in this share of the runs.
_COUNT_TOLERANCE, _SHARE_OF_RUNS = 0.05, 0.9
_MOST_COUNTS, _MOST_TERMS = 10, 3

_FINISHED_SHARE = 0.95
_BUDGET_SHARE = 0.75
"""A run is unfinished if it spent less than this share of what the others did."""
_LARGEST_FRACTION = 1.5
"""Progress beyond this is in percent."""


# Missing counts


def _fill(arrays: Arrays, name: str, values: Array, note: Diagnostic) -> list[Diagnostic]:
    """Put `values` where a column is blank or absent. Returns the note if any went in."""
    if np.isnan(values).all():
        return []
    if name not in arrays:
        arrays[name] = values
        return [note]
    gaps = np.isnan(arrays[name]) & ~np.isnan(values)
    arrays[name][gaps] = values[gaps]
    return [note] if gaps.any() else []


def _lacks(arrays: Arrays, name: str) -> bool:
    return name not in arrays or bool(np.isnan(arrays[name]).any())


def _has(arrays: Arrays, *names: str) -> bool:
    return all(name in arrays for name in names)


def planned_runs(table: TypedTable, keep: Sequence[str] = ()) -> pd.DataFrame:
    """A table of runs yet to be trained, with implied counts filled in and units checked."""
    count = len(table.frame)
    arrays = {name: table.frame[name].to_numpy(copy=True) for name in ("row", *table.headers)}
    arrays |= {RUN_ID: np.arange(count), FILE: np.zeros(count, int)}
    with np.errstate(all="ignore"):
        if "active_params" in arrays and "active_params" not in keep:
            use_active(arrays, arrays["active_params"])
        derive(arrays, keep)
        refuse_impossible(arrays, [table.name])
    del arrays[RUN_ID], arrays[FILE]
    return frame_of(arrays)


def derive(arrays: Arrays, keep: Sequence[str] = ()) -> list[Diagnostic]:
    """Fill in parameters and tokens, for rows in order of training. Returns what was done.

    Where `active_params` is among the columns to `keep`, `params` stays the total.
    """
    compute = arrays.get("flops", arrays.get("budget"))
    ends = last_rows(arrays[RUN_ID])
    notes = []
    if _lacks(arrays, "params") and (shapes := _shapes(arrays, ends, _SIZES_THAT_FIX_PARAMS)):
        counts = np.array([shape.total_params if shape else np.nan for shape in shapes], float)
        counts = counts.repeat(run_lengths(ends))
        notes += _fill(arrays, "params", counts, messages.params_counted_from_shape())
    if "params" in arrays and "active_params" not in keep:
        with suppress(InputError):  # The stated counts then stand, and are checked later.
            if shapes := _shapes(arrays, ends, _SIZES_OF_A_MIXTURE):
                use_shapes(arrays, shapes, run_lengths(ends))
    if _lacks(arrays, "tokens") and "step" in arrays:
        notes += _tokens_from_steps(arrays)
    for name, other in (("tokens", "params"), ("params", "tokens")):
        if _lacks(arrays, name) and other in arrays and compute is not None:
            implied = compute / (TRAINING_FLOPS_PER_WEIGHT * positive(arrays[other]))
            notes += _fill(arrays, name, implied, messages.derived_from_flops(name, other))
    arrays.pop("sequences", None)
    return notes


def _shapes(arrays: Arrays, ends: Array, needed: Sequence[str]) -> list[Shape | None]:
    """Each run's shape, if it states the needed sizes. Empty where the table lacks one of them."""
    columns = (*SHAPE_COLUMNS, *EXPERT_COLUMNS)
    sizes = {it.name: arrays[it.name][ends] for it in columns if it.name in arrays}
    if "expert_ffn" in sizes:
        sizes["ffn"] = np.where(sizes.get("ffn", 0) > 0, sizes.get("ffn", 0), sizes["expert_ffn"])
    if not _has(sizes, *needed):
        return []
    shapes: list[Shape | None] = [None] * len(ends)
    for place in np.flatnonzero(~np.any([pd.isna(sizes[name]) for name in needed], axis=0)):
        try:
            shapes[place] = row_shape({name: values[place] for name, values in sizes.items()})
        except InputError as error:
            row = int(arrays["row"][ends[place]])
            raise messages.invalid_shape_in_row(row, error.diagnostic) from error
    return shapes


def _tokens_from_steps(arrays: Arrays) -> list[Diagnostic]:
    ids, step = arrays[RUN_ID], arrays["step"]
    notes = []
    if "tokens" in arrays:
        per_step = fill_within(ids, arrays["tokens"] / positive(step))
        notes += _fill(
            arrays, "tokens", per_step * step, messages.tokens_scaled_from_earlier_step()
        )
    if _has(arrays, "sequences", "context"):
        sequences = np.where(arrays["sequences"] <= _MOST_SEQUENCES, arrays["sequences"], np.nan)
        batch = sequences * arrays["context"]
        notes += _fill(arrays, "batch_tokens", batch, messages.batch_tokens_from_sequences())
    if "batch_tokens" in arrays and _lacks(arrays, "tokens"):
        batch = fill_within(ids, arrays["batch_tokens"])
        tokens = step * batch
        if (np.abs(np.diff(batch)) > 0)[ids[1:] == ids[:-1]].any():
            steps_taken = pd.Series(step).groupby(ids).diff().fillna(pd.Series(step))
            tokens = (steps_taken * batch).groupby(ids).cumsum().to_numpy(copy=True)
        notes += _fill(arrays, "tokens", tokens, messages.tokens_from_steps())
    return notes


# Which count is N


def is_count(header: str) -> bool:
    """Whether a header names any count of parameters, such as `embedding_params`."""
    spelt = words(header)
    return "per" not in spelt and any(re.fullmatch("n?param(eter)?s?", word) for word in spelt)


def _use_count(arrays: Arrays, count: Array) -> None:
    """Take another count for N, where it is known."""
    arrays["params"] = np.where(count > 0, count, arrays["params"])


def agrees_with_flops(arrays: Arrays) -> bool:
    """Whether FLOPs are stated, and are about 6ND."""
    ratios = _flops_ratios(arrays, last_rows(arrays[RUN_ID]))
    return bool(len(ratios) and 1 / _NEAR < np.median(ratios) < _NEAR)


def _stated_flops(arrays: Arrays) -> tuple[str, Array | None]:
    name = "flops" if "flops" in arrays else "budget"
    return name, arrays.get(name) if {"params", "tokens"} <= arrays.keys() else None


def _implied_params(arrays: Arrays, ends: Array) -> Array:
    _, flops = _stated_flops(arrays)
    if flops is None:
        return np.full(len(ends), np.nan)
    implied = positive(flops[ends]) / (TRAINING_FLOPS_PER_WEIGHT * positive(arrays["tokens"][ends]))
    implied[flagged(arrays, "finished", False, ends)] = np.nan
    return implied


def _flops_ratios(arrays: Arrays, ends: Array) -> Array:
    """Stated FLOPs over 6ND, for the runs that have all three."""
    if "params" not in arrays:
        return np.empty(0)
    ratios = _implied_params(arrays, ends) / arrays["params"][ends]
    return np.asarray(ratios[np.isfinite(ratios)])


def match_stated_flops(arrays: Arrays, *, strict: bool) -> list[Diagnostic]:
    """Where 6ND is far from the stated FLOPs, take for N the count that gives them."""
    ends = last_rows(arrays[RUN_ID])
    if not len(ratios := _flops_ratios(arrays, ends)):
        return []
    ratio = float(np.median(ratios))
    distance = max(ratio, 1 / ratio)
    # A moderate gap beside a non-embedding count is a convention, which `counting` chooses.
    limit = _FAR if "params_non_embedding" in arrays else _NEAR
    # A `budget` may be in dollars or hours. FLOPs in another unit are refused elsewhere.
    if not limit < distance <= ANOTHER_UNIT:
        return []
    name, _ = _stated_flops(arrays)
    counts = {it.removeprefix(COUNT): arrays[it] for it in arrays if it.startswith(COUNT)}
    if "params_non_embedding" in arrays:
        counts["params_non_embedding"] = arrays["params_non_embedding"]
    implied = _implied_params(arrays, ends)
    final_counts = {header: values[ends] for header, values in counts.items()}
    if terms := _matching_sum(final_counts, implied):
        _use_count(arrays, np.sum([counts[term] for term in terms], axis=0))
        return [messages.params_matched_to_flops(list(terms), name)]
    if strict and distance > _FAR and not 1 <= ratio <= _with_attention(arrays, ends):
        raise messages.flops_count_other_params(name, ratio, list(counts))
    return []


def _matching_sum(counts: Mapping[str, Array], implied: Array) -> tuple[str, ...]:
    """The fewest columns whose sum is the implied count, and of those the closest. May be none."""
    # An input embedding is as large as the head, but multiplies nothing.
    names = sorted(counts, key=lambda name: "head" not in name)[:_MOST_COUNTS]
    names = [name for name in names if not np.isnan(counts[name]).any()]
    known = np.isfinite(implied)
    for size in range(1, _MOST_TERMS + 1):
        errors = {
            terms: np.quantile(
                np.abs(sum(counts[it] for it in terms) / implied - 1)[known], _SHARE_OF_RUNS
            )
            for terms in combinations(names, size)
        }
        if close := [terms for terms, error in errors.items() if error < _COUNT_TOLERANCE]:
            return min(close, key=errors.__getitem__)
    return ()


def _with_attention(arrays: Arrays, ends: Array) -> float:
    """The most FLOPs over 6ND that attention explains, at 12 × layers × width × context a token."""
    if not {"layers", "width", "context"} <= arrays.keys():
        return 1
    layers, width, context, params = (
        arrays[name][ends] for name in ("layers", "width", "context", "params")
    )
    return _NEAR * (1 + float(np.median(np.nan_to_num(2 * layers * width * context / params))))


# Unfinished runs


def length_column(header: str) -> str | None:
    """The name to read a header under, if it tells how long a run was meant to be."""
    spelt = key(last_part(header))
    if _PROGRESS_HEADER.fullmatch(spelt):
        return PROGRESS
    return next(
        (PLANNED[it] for it, form in _PLANNED_HEADERS.items() if form.fullmatch(spelt)), None
    )


def mark_unfinished(arrays: Arrays) -> None:
    """A run short of its planned steps, tokens or budget has no final loss yet."""
    ends = last_rows(arrays[RUN_ID])

    def most(name: str) -> Array:
        return run_maxima(arrays[name], ends)

    short = np.zeros(len(ends), bool)
    for name, planned in PLANNED.items():
        if _has(arrays, name, planned):
            short |= most(name) < _FINISHED_SHARE * most(planned)
    if "step" not in arrays and _has(arrays, PLANNED["step"], "tokens", "batch_tokens"):
        short |= most("tokens") < _FINISHED_SHARE * most(PLANNED["step"]) * most("batch_tokens")
    if PROGRESS in arrays:
        progress = most(PROGRESS)
        whole = 100 if (progress > _LARGEST_FRACTION).any() else 1
        short |= progress < _FINISHED_SHARE * whole
    if _has(arrays, "budget", "params", "tokens"):
        short |= _short_of_budget(most("budget"), most("params"), most("tokens"))
    short &= ~flagged(arrays, "diverged", True, ends)
    if short.any():
        finished = arrays.setdefault("finished", np.full(len(arrays[RUN_ID]), None, object))
        finished[short.repeat(run_lengths(ends))] = False


def _short_of_budget(budget: Array, params: Array, tokens: Array) -> Array:
    """Runs that spent far less of their budget than the others did, however FLOPs are counted."""
    spent = pd.Series(textbook_flops(params, positive(tokens)) / positive(budget))
    usual = spent.median()
    if not 1 / ANOTHER_UNIT < usual < ANOTHER_UNIT:
        return np.zeros(len(spent), bool)
    peers = spent.groupby(params)
    has_peers = peers.transform("count") > 1
    by_peers = (spent < _BUDGET_SHARE * peers.transform("max")) & (spent < _BUDGET_SHARE * usual)
    return np.asarray(np.where(has_peers, by_peers, spent < min(usual, 1) / _FAR))
