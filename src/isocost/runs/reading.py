"""Raw tables read as points of runs, and joined into one.

`read_points` matches one table's headers to columns, applies the user's options and decides
whether rows are runs or points on curves. `join_readings` numbers the runs across all tables.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np
import pandas as pd

from isocost.arguments import parse_quantity
from isocost.errors import Diagnostic
from isocost.messages import option, unknown_name
from isocost.messages import runs as messages
from isocost.messages.runs import ColumnError
from isocost.runs.checks import HIGHEST_LOSS, Basis, basis_subject, find_bases
from isocost.runs.columns import (
    COLUMNS,
    LOOSE_RUN_NAMES,
    RUN_COLUMNS,
    Column,
    Match,
    choose_loss,
    chosen_match,
    find_header,
    is_known,
    is_perplexity,
    key,
    loss_candidates,
    match_columns,
    parse_assignments,
    words,
)
from isocost.runs.counts import COUNT, PLANNED, is_count, length_column
from isocost.runs.mixtures import find_sizes, may_be_size, use_active
from isocost.runs.options import ReadOptions
from isocost.runs.raw_table import Array, Arrays, RawTable, check_size
from isocost.runs.run_table import (
    FILE,
    IDENTITY,
    IDLE,
    RUN_ID,
    SETTINGS,
    fill_within,
    flagged,
    group_ids,
    sample_rows,
    select_rows,
)
from isocost.runs.tables import fullest_loss, read_columns

MAX_RUNS = 1_000_000

_VITAL = ("run", "params", "tokens", "loss", "seed")
_PARTS_OF_A_BATCH = re.compile(r"accum|gpus|devices|worldsize|nodes|microbatch|^dp$")
_UNFINISHED = ("running", "crashed", "failed", "killed", "preempted", "stopped", "unfinished")
_POINTS_IN_A_CURVE = 8
_BASIS, _WHERE, _SIZE = "<basis>", "<where>", "<size>"
"""These start the names of columns that are read only to judge or pick rows."""
_SIZES = ("params", "active_params")
_WHERE_TOLERANCE = 1e-9
_COLUMNS_WITH_UNITS = ("params", "tokens", "flops", "budget", "loss")
_EXAMPLES = {"column": "params=Model Size", "where": "split=val", "unit": "tokens=1k"}
_LOSS_UNITS = ("nats", "perplexity")


@dataclass
class Reading:
    """The typed columns of one table, and the headers that they came from."""

    raw: RawTable
    arrays: Arrays
    matches: dict[str, Match]
    each_row_is_a_run: bool = False
    warnings: list[Diagnostic] = field(default_factory=list)
    bases: list[Basis] = field(default_factory=list)


# The user's options


def kept_names(keep: Sequence[str]) -> list[str]:
    """What the columns in `keep` are called in the table: `Seed` is `seed`, `Corpus` stays."""
    return [name.lower() if name.lower() in (*COLUMNS, "row") else name for name in keep]


def option_pairs(
    options: ReadOptions, name: Literal["column", "where", "unit"]
) -> list[tuple[str, str]]:
    return parse_assignments(options.get(name), name, _EXAMPLES[name])


def stated_units(options: ReadOptions) -> dict[str, str]:
    units = {name.lower(): unit for name, unit in option_pairs(options, "unit")}
    if unknown := sorted(units.keys() - _COLUMNS_WITH_UNITS):
        raise unknown_name(messages.column_for_unit(), unknown[0], _COLUMNS_WITH_UNITS)
    if "loss" in units:
        units["loss"] = units["loss"].lower()
        if units["loss"] not in _LOSS_UNITS:
            raise unknown_name("unit of loss", units["loss"], _LOSS_UNITS)
    return units


def _assignments(raw: RawTable, options: ReadOptions) -> tuple[dict[str, Match], set[str]]:
    """The columns that the user named, with the loss; and those that the user ruled out."""
    typed = {"loss": loss} if (loss := options.get("loss_column")) else {}
    for name, header in option_pairs(options, "column"):
        if name.lower() not in COLUMNS:
            meant = [it.name for it in RUN_COLUMNS if is_known([it], name)]
            if header or not (meant or basis_subject(name)):
                raise unknown_name("column", name, list(COLUMNS))
            typed |= dict.fromkeys(meant, "")
        typed[name.lower()] = header
    typed["loss"] = typed.get("loss") or choose_loss(
        raw.headers, raw.name, partial(fullest_loss, raw)
    )
    assigned = {
        name: chosen_match(COLUMNS[name], find_header(header, raw.headers, raw.name))
        for name, header in typed.items()
        if header
    }
    return assigned, typed.keys() - assigned.keys()


# One table


def read_points(
    raw: RawTable,
    need: Collection[str],
    keep: Sequence[str],
    options: ReadOptions,
    also: Sequence[Column] = (),
) -> Reading:
    assigned, ignored = _assignments(raw, options)
    extra = {
        name: Match(find_header(name, raw.headers, raw.name), "text")
        for name in keep
        if name not in COLUMNS
    }
    where = option_pairs(options, "where")
    reading = _read_usable_columns(raw, need, assigned, ignored, extra, where, also)
    arrays = reading.arrays
    if also:
        _add_schedule(reading)
    for name, value in where:
        _pick_rows(reading, name, value)
    units = stated_units(options)
    _pair_sizes(reading, parse_quantity(units.get("params", 1), option("unit")))
    for name in units.keys() & arrays.keys() - {"loss"}:
        unit = parse_quantity(units[name], option("unit"))
        arrays[name] = arrays[name] * unit / reading.matches[name].unit
    _use_active_count(reading, keep, units)
    _read_state(arrays)
    _check_loss(reading, units.get("loss"))
    _find_bases(reading, [extra.get(it) or reading.matches.get(it) for it in keep], keep)
    for name in {"shape", "task"} & arrays.keys():
        arrays[name] = _in_one_case(arrays[name])
    _name_runs(reading, keep, options)
    return reading


def _pair_sizes(reading: Reading, unit: float) -> None:
    """Find a mixture's two sizes under headers that do not tell by themselves."""
    arrays, matches = reading.arrays, reading.matches
    counts = {it.removeprefix(_SIZE): arrays.pop(it) for it in [*arrays] if it.startswith(_SIZE)}
    counts = {matches[it].header: arrays[it] for it in _SIZES if it in matches} | counts
    if pair := find_sizes({header: values * unit for header, values in counts.items()}):
        for name, header in zip(_SIZES, pair, strict=True):
            arrays[name], matches[name] = counts[header], chosen_match(COLUMNS[name], header)


def _use_active_count(reading: Reading, keep: Sequence[str], units: Mapping[str, str]) -> None:
    """Where the active count is kept as a column of its own, `params` stays the total."""
    arrays, size = reading.arrays, reading.matches.get("params")
    if "active_params" in arrays and "active_params" not in keep:
        unit = parse_quantity(units.get("params", 1), option("unit"))
        use_active(arrays, arrays["active_params"] * unit)
    elif size and is_known([COLUMNS["active_params"]], size.header):
        arrays.setdefault("active_params", arrays["params"].copy())


def _add_schedule(reading: Reading) -> None:
    arrays = reading.arrays
    for name, counter in (("total_tokens", "tokens"), ("total_steps", "step")):
        if PLANNED[counter] in arrays:
            arrays[name] = arrays[PLANNED[counter]].copy()
    for name, value in reading.raw.schedule().items():
        kind = object if isinstance(value, str) else float
        arrays.setdefault(name, np.full(len(arrays["row"]), value, kind))


def _read_usable_columns(
    raw: RawTable,
    need: Collection[str],
    assigned: Mapping[str, Match],
    ignored: set[str],
    extra: Mapping[str, Match],
    where: Sequence[tuple[str, str]],
    also: Sequence[Column],
) -> Reading:
    """A column that cannot be read is left out, unless the answer depends on it."""
    vital = {*_VITAL, "active_params", *need, *assigned}
    warnings: list[Diagnostic] = []
    while True:
        columns = [column for column in (*RUN_COLUMNS, *also) if column.name not in ignored]
        try:
            matches = match_columns(columns, raw.headers, raw.name, assigned)
            _drop_unusable(matches, assigned, raw.headers)
            aside = _side_columns(raw, matches, ignored, where)
            if ignored.union(assigned).isdisjoint(_SIZES):
                aside |= _other_sizes(raw, matches, ignored)
            arrays, remarks = read_columns(raw, {**matches, **extra, **aside})
            return Reading(raw, arrays, matches, warnings=warnings + remarks)
        except ColumnError as error:
            if error.column in vital:
                raise messages.needed_column_unreadable(error.column, error.diagnostic) from error
            ignored.add(error.column)
            if error.column in COLUMNS or error.column in (it.name for it in also):
                warnings.append(messages.column_left_out(error.column, error.diagnostic))


def _drop_unusable(
    matches: dict[str, Match], assigned: Collection[str], headers: Sequence[str]
) -> None:
    if "sequences" in matches and "sequences" not in assigned:
        # Beside a count of devices or accumulations, `batch_size` may be one device's share.
        is_shared = any(_PARTS_OF_A_BATCH.search(key(header)) for header in headers)
        is_global = "global" in words(matches["sequences"].header)
        if {"tokens", "batch_tokens"} & matches.keys() or (is_shared and not is_global):
            del matches["sequences"]


def _side_columns(
    raw: RawTable,
    matches: Mapping[str, Match],
    ignored: Collection[str],
    where: Sequence[tuple[str, str]],
) -> dict[str, Match]:
    """Headers that fill no column of the table, but decide how it is to be taken."""
    taken = {match.header: name for name, match in matches.items()}
    aside: dict[str, Match] = {}
    # Ignoring `dataset` rules out that header alone, and ignoring `split` all its aliases.
    ignored_by_header = any(it not in COLUMNS and basis_subject(it) for it in ignored)
    for header in raw.headers:
        name, number = taken.get(header), chosen_match(COLUMNS["params"], header)
        if name in (None, "split") and basis_subject(header):
            is_split = "split" in ignored and is_known([COLUMNS["split"]], header)
            if key(header) not in map(key, ignored) and not (is_split and not ignored_by_header):
                aside[_BASIS + header] = Match(header, "text")
        elif name is not None:
            continue
        elif is_count(header) and matches.keys() & {"flops", "budget"}:
            aside[COUNT + header] = number
        elif (planned := length_column(header)) and "finished" not in ignored:
            aside.setdefault(planned, number)
    for name, _ in where:
        if name.lower() not in matches:
            header = find_header(name, raw.headers, raw.name)
            aside[_WHERE + name] = matches.get(taken.get(header, ""), Match(header, "text"))
    return {name: match for name, match in aside.items() if name not in ignored}


def _other_sizes(
    raw: RawTable, matches: Mapping[str, Match], ignored: Collection[str]
) -> dict[str, Match]:
    if all(name in matches for name in _SIZES):
        return {}
    taken = {it.header for match in matches.values() for it in (match, *match.rivals)}
    return {
        _SIZE + header: chosen_match(COLUMNS["params"], header)
        for header in raw.headers
        if header not in taken and _SIZE + header not in ignored and may_be_size(header)
    }


def _pick_rows(reading: Reading, name: str, value: str) -> None:
    arrays = reading.arrays
    values = arrays[name.lower() if name.lower() in reading.matches else _WHERE + name]
    codes, distinct = pd.factorize(values)
    if values.dtype == float:
        number = parse_quantity(value, option("where"), allow_zero=True)
        same = np.isclose(distinct, number, rtol=_WHERE_TOLERANCE, atol=0)
    else:
        same = np.array([str(each).casefold() == value.casefold() for each in distinct], bool)
    if not same.any():
        raise messages.no_row_matches(reading.raw.name, name, value, list(map(str, distinct)))
    select_rows(arrays, np.append(same, False)[codes])


def _find_bases(reading: Reading, kept: Sequence[Match | None], keep: Sequence[str]) -> None:
    arrays = reading.arrays
    columns = {it.removeprefix(_BASIS): arrays.pop(it) for it in [*arrays] if it.startswith(_BASIS)}
    for name in [it for it in arrays if it.startswith(_WHERE)]:
        del arrays[name]
    for name in reading.matches.keys() & {"split", "vocab"}:
        columns[reading.matches[name].header] = arrays[name]
    # Fitting optimizers apart does not make two corpora compare.
    groups = [
        arrays[name]
        for name, match in zip(keep, kept, strict=True)
        if match and match.header in columns
    ]
    reading.bases = find_bases(arrays, columns, groups, reading.raw.name)


def _check_loss(reading: Reading, unit: str | None) -> None:
    loss, header, raw = reading.arrays["loss"], reading.matches["loss"].header, reading.raw
    if unit == "perplexity" or (unit is None and is_perplexity(header)):
        with np.errstate(all="ignore"):
            loss = reading.arrays["loss"] = np.log(loss)
        reading.warnings.append(messages.perplexity_converted(header))
    others = [each for each in loss_candidates(raw.headers) if each != header]
    others = others or list(raw.headers)
    lowest = np.fmin.reduce(loss)
    if np.isnan(lowest) and "finished" not in reading.arrays:
        raise messages.loss_column_blank(raw.name, header, others)
    explained = unit == "nats" or flagged(reading.arrays, "diverged", True).any()
    if HIGHEST_LOSS < lowest < np.inf and not explained:
        raise messages.loss_column_too_high(raw.name, header, float(lowest), others)


def _read_state(arrays: Arrays) -> None:
    """A tracker's `State` column says which runs did not finish."""
    if "state" in arrays:
        codes, states = pd.factorize(arrays.pop("state"))
        said = np.array([*(state.lower() for state in states), ""])
        # Every row of a history but its last may say `running`; the last row decides.
        for name, flags in (
            ("finished", ~np.isin(said, _UNFINISHED)),
            ("diverged", said == "diverged"),
        ):
            arrays.setdefault(name, flags.astype(object)[codes])


def _in_one_case(labels: Array) -> Array:
    """`Deep` and `deep` are one label, spelt as it first appears."""
    codes, distinct = pd.factorize(labels)
    first: dict[str, str] = {}
    spellings = [first.setdefault(label.casefold(), label) for label in distinct]
    return np.array([*spellings, None], object)[codes]


def _name_runs(reading: Reading, keep: Sequence[str], options: ReadOptions) -> None:
    arrays, raw = reading.arrays, reading.raw
    header = reading.matches["run"].header if "run" in arrays else None
    is_named = header is not None and key(header) not in map(key, LOOSE_RUN_NAMES)
    is_named |= any(name == "run" for name, _ in option_pairs(options, "column"))
    is_history = raw.is_history or options.get("one_run")
    if options.get("each_row_final") or (not is_history and _are_final(reading)):
        reading.each_row_is_a_run = True
    elif not (is_named or is_history):
        reading.each_row_is_a_run = not _holds_curves(reading, keep)
    if header is None:
        name = None if reading.each_row_is_a_run else raw.run
        arrays["run"] = np.array([name], object).repeat(len(arrays["row"]))
    elif not reading.each_row_is_a_run:
        _refuse_unnamed_points(reading)


def _are_final(reading: Reading) -> bool:
    """Each `final_loss` ends a run, as where several cool-downs share the name of their trunk."""
    if "final" not in words(reading.matches["loss"].header) or "task" in reading.arrays:
        return False
    loss = reading.arrays["loss"]
    # A history may repeat its run's final loss in every row, or give it in the last alone.
    return not np.isnan(loss).any() and 2 * len(np.unique(loss)) > len(loss)


def _holds_curves(reading: Reading, keep: Sequence[str]) -> bool:
    """Whether rows without a run's name are plainly points along the way, not finished runs."""
    arrays = reading.arrays
    if "task" in arrays and "step" not in arrays:
        return False
    models = [arrays[name] for name in ("run", *IDENTITY, *keep) if name in arrays]
    ids = group_ids(len(arrays["row"]), models)
    step = reading.matches.get("step")
    # `steps` is how long a run was, and `step` how far it has come.
    counts_steps = step is not None and not key(step.header).endswith("s")
    position = arrays.get("step", arrays.get("tokens"))
    if position is None:
        return False
    if ids.max() == 0 and (counts_steps or not {"params", "width", "lr"} & arrays.keys()):
        return bool(np.fmin.reduce(position) < np.fmax.reduce(position))
    is_long = group_ids(len(ids), [ids, position]).max() + 1 >= _POINTS_IN_A_CURVE * (ids.max() + 1)
    return bool(is_long) and (counts_steps or bool({"run", "shape"} & arrays.keys()))


def _refuse_unnamed_points(reading: Reading) -> None:
    """A blank name below a run of the same size may be a merged cell, or a run of its own."""
    arrays = reading.arrays
    blank = np.flatnonzero(pd.isna(arrays["run"][1:])) + 1
    if "params" in arrays:
        params = arrays["params"]
        blank = blank[np.isnan(params[blank]) | (params[blank] == params[blank - 1])]
    blank = blank[~np.isnan(arrays["loss"][blank]) & ~pd.isna(arrays["run"][blank - 1])]
    if len(blank):
        raise messages.row_without_run_name(reading.raw.name, int(arrays["row"][blank[0]]))


# Several tables


def join_readings(readings: Sequence[Reading], keep: Sequence[str], *, one_run: bool) -> Arrays:
    """Move the readings' columns into one table, and number each row's file and run."""
    lengths = [len(reading.arrays["row"]) for reading in readings]
    count = sum(lengths)
    arrays = _concatenated(readings, lengths)
    if one_run:
        arrays["run"][:] = readings[0].raw.run
    origins = pd.factorize(np.array([reading.raw.origin for reading in readings], object))[0]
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
    for name in {"params", IDLE, "width", "layers"} & arrays.keys():
        arrays[name] = fill_within(ids, arrays[name])
    identifying = [arrays[it] for it in (*IDENTITY, *keep) if it in arrays and it not in SETTINGS]
    ids = group_ids(count, [ids, *identifying])
    check_size("The input", int(ids.max()) + 1, MAX_RUNS, "runs")
    arrays[RUN_ID] = _across_files(ids, arrays, identifying, alone) if are_apart else ids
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


def _across_files(ids: Array, arrays: Arrays, identifying: Sequence[Array], alone: Array) -> Array:
    """Join a run to its namesake in another file if it takes up from it, or ends as it does."""
    position = arrays.get("tokens", arrays.get("step"))
    if position is None:
        return ids
    runs = int(ids.max()) + 1
    rows = sample_rows(ids)
    first, last, loss = np.full((3, runs), np.nan)
    np.fmin.at(first, ids, position)
    np.fmax.at(last, ids, position)
    at_end = position == last[ids]
    loss[ids[at_end]] = arrays["loss"][at_end]
    namesakes = group_ids(runs, [it[rows] for it in (arrays["run"], *identifying)])
    joined = np.arange(runs, dtype=ids.dtype)
    for earlier, later in pairwise(np.lexsort([last, first, namesakes])):
        if namesakes[earlier] == namesakes[later] and not alone[rows[[earlier, later]]].any():
            # A run of its own would begin near the start.
            takes_up = first[earlier] < (first[earlier] + last[earlier]) / 2 < first[later]
            is_copy = last[earlier] == last[later] and loss[earlier] == loss[later]
            if (takes_up and first[later] < last[later]) or is_copy:
                joined[later] = joined[earlier]
    return group_ids(len(ids), [joined[ids]])
