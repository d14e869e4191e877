"""The rows of several files as one table, in which each row knows its run."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from isocost.runs.curves import FILE, IDENTITY, RUN_ID, SETTINGS, fill_within, group_ids
from isocost.runs.reading import Reading
from isocost.runs.sheet import Array, Arrays, check_size

MAX_RUNS = 1_000_000


def join_readings(readings: Sequence[Reading], keep: Sequence[str], *, one_run: bool) -> Arrays:
    """Move the readings' columns into one table, and number each row's file and run."""
    lengths = [len(reading.arrays["row"]) for reading in readings]
    count = sum(lengths)
    arrays = _concatenated(readings, lengths)
    if one_run:
        arrays["run"][:] = readings[0].sheet.run
    origins = pd.factorize(np.array([reading.sheet.origin for reading in readings], object))[0]
    are_apart = origins.any() and not one_run
    by_origin = [origins.astype(np.int32).repeat(lengths)] if are_apart else []
    ids = group_ids(count, [*by_origin, arrays["run"]])
    alone = np.repeat([reading.each_row_is_a_run for reading in readings], lengths)
    alone |= pd.isna(arrays["run"])
    if alone.any():
        check_size("The input", int(alone.sum()), MAX_RUNS, "rows that are each a run")
        # In a table of tasks, a run has a row for each task.
        own = arrays["tokens"] if {"task", "tokens"} <= arrays.keys() else np.arange(count)
        ids = group_ids(count, [ids, np.where(alone, own, -1)])
    for name in {"params", "width", "layers"} & arrays.keys():
        arrays[name] = fill_within(ids, arrays[name])
    telling = [arrays[it] for it in (*IDENTITY, *keep) if it in arrays and it not in SETTINGS]
    ids = group_ids(count, [ids, *telling])
    check_size("The input", int(ids.max()) + 1, MAX_RUNS, "runs")
    arrays[RUN_ID] = _across_files(ids, arrays, telling, alone) if are_apart else ids
    return arrays


def _concatenated(readings: Sequence[Reading], lengths: Sequence[int]) -> Arrays:
    kinds = {name: it.dtype.kind for reading in readings for name, it in reading.arrays.items()}
    arrays: Arrays = {FILE: np.arange(len(readings), dtype=np.int32).repeat(lengths)}
    for name, kind in kinds.items():
        blank = None if kind == "O" else np.nan
        parts = [
            reading.arrays.pop(name) if name in reading.arrays else np.full(length, blank)
            for reading, length in zip(readings, lengths, strict=True)
        ]
        arrays[name] = np.concatenate(parts) if len(parts) > 1 else parts.pop()
        if kind == "f" and name != "loss":
            arrays[name][np.isinf(arrays[name])] = np.nan
    return arrays


def _across_files(ids: Array, arrays: Arrays, telling: Sequence[Array], alone: Array) -> Array:
    """Join a run to its namesake in another file if it takes up from it, or ends as it does."""
    position = arrays.get("tokens", arrays.get("step"))
    if position is None:
        return ids
    runs = int(ids.max()) + 1
    rows, first, last, loss = np.empty(runs, int), *np.full((3, runs), np.nan)
    rows[ids] = np.arange(len(ids))
    np.fmin.at(first, ids, position)
    np.fmax.at(last, ids, position)
    at_end = position == last[ids]
    loss[ids[at_end]] = arrays["loss"][at_end]
    namesakes = group_ids(runs, [it[rows] for it in (arrays["run"], *telling)])
    joined = np.arange(runs, dtype=ids.dtype)
    for earlier, later in pairwise(np.lexsort([last, first, namesakes])):
        if namesakes[earlier] == namesakes[later] and not alone[rows[[earlier, later]]].any():
            # A run of its own would begin near the start.
            takes_up = first[earlier] < (first[earlier] + last[earlier]) / 2 < first[later]
            is_copy = last[earlier] == last[later] and loss[earlier] == loss[later]
            if (takes_up and first[later] < last[later]) or is_copy:
                joined[later] = joined[earlier]
    return group_ids(len(ids), [joined[ids]])
