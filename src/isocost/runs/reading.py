"""One sheet, read as points of runs: which header is what, and which rows are curves."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from isocost.errors import InputError, unknown_name
from isocost.runs.columns import (
    Column,
    ColumnError,
    Match,
    chosen_match,
    describe_matches,
    find_header,
    key,
    listed,
    match_columns,
    words,
)
from isocost.runs.curves import IDENTITY, group_ids
from isocost.runs.options import ReadOptions
from isocost.runs.sheet import Array, Arrays, Sheet
from isocost.runs.tables import read_columns
from isocost.runs.vocabulary import (
    LOOSE_RUN_NAMES,
    RUN_COLUMNS,
    choose_loss,
    is_perplexity,
    loss_candidates,
)

_COLUMNS = {column.name: column for column in (*RUN_COLUMNS, Column("loss", "loss"))}
_VITAL = ("run", "params", "tokens", "loss", "seed")
_PARTS_OF_A_BATCH = re.compile(r"accum|gpus|devices|worldsize|nodes|microbatch|^dp$")
_UNFINISHED = ("running", "crashed", "failed", "killed", "preempted", "stopped", "unfinished")
_HIGHEST_LOSS = 15
"""An untrained model scores the logarithm of its vocabulary: 13.8 for a million entries."""
_POINTS_IN_A_CURVE = 8


@dataclass
class Reading:
    sheet: Sheet
    arrays: Arrays
    matches: dict[str, Match]
    each_row_is_a_run: bool = False
    warnings: list[str] = field(default_factory=list)

    def describe(self) -> str:
        shown = describe_matches(self.matches)
        plain = [name for name, match in self.matches.items() if match.header == name]
        return "; ".join(shown + [f"{', '.join(plain)} as named"] * bool(plain))


def read_sheet(
    sheet: Sheet, need: Collection[str], keep: Sequence[str], options: ReadOptions
) -> Reading:
    assigned, ignored = _assignments(sheet, options)
    extra = {
        name: Match(find_header(name, sheet.headers, sheet.name), "text")
        for name in keep
        if name not in _COLUMNS
    }
    warnings = []
    while True:
        columns = [column for column in RUN_COLUMNS if column.name not in ignored]
        try:
            matches = match_columns(columns, sheet.headers, sheet.name, assigned)
            _drop_unusable(matches, assigned, sheet.headers)
            arrays, remarks = read_columns(sheet, matches | extra)
            break
        except ColumnError as error:
            name = error.column
            if name in (*_VITAL, *need, *assigned):
                flag = "--loss-column " if name == "loss" else f"--column {name}="
                raise InputError(f"{error} Or name another column: {flag}HEADER.") from error
            # A column that nothing here depends on need not stop the reading.
            ignored.add(name)
            warnings.append(f"{name} was left out. {error}")
    reading = Reading(sheet, arrays, matches, warnings=warnings + remarks)
    _check_loss(reading)
    _read_state(arrays)
    for name in {"shape", "task"} & arrays.keys():
        arrays[name] = _in_one_case(arrays[name])
    _name_runs(reading, keep, options)
    return reading


def kept_names(keep: Sequence[str]) -> list[str]:
    """What the columns in `keep` are called in the table: `Seed` is `seed`, `Corpus` stays."""
    return [name.lower() if name.lower() in (*_COLUMNS, "row") else name for name in keep]


def _column_flags(options: ReadOptions) -> Sequence[str]:
    given = options.get("column") or ()
    return [given] if isinstance(given, str) else given


def _assignments(sheet: Sheet, options: ReadOptions) -> tuple[dict[str, Match], set[str]]:
    """The columns that the user named, with the loss; and those that the user ruled out."""
    typed = {"loss": loss} if (loss := options.get("loss_column")) else {}
    for assignment in _column_flags(options):
        name, equals, header = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(
                f'--column is {assignment!r}. Write it like --column "params=Model Size".'
            )
        if name.lower() not in _COLUMNS:
            raise unknown_name("column", name, _COLUMNS)
        typed[name.lower()] = header
    typed["loss"] = typed.get("loss") or choose_loss(sheet.headers, sheet.name)
    assigned = {
        name: chosen_match(_COLUMNS[name], find_header(header, sheet.headers, sheet.name))
        for name, header in typed.items()
        if header
    }
    return assigned, typed.keys() - assigned.keys()


def _drop_unusable(
    matches: dict[str, Match], assigned: Collection[str], headers: Sequence[str]
) -> None:
    if "sequences" in matches and "sequences" not in assigned:
        # Beside a count of devices or accumulations, `batch_size` may be one device's share.
        is_shared = any(_PARTS_OF_A_BATCH.search(key(header)) for header in headers)
        is_global = "global" in words(matches["sequences"].header)
        if {"tokens", "batch_tokens"} & matches.keys() or (is_shared and not is_global):
            del matches["sequences"]


def _check_loss(reading: Reading) -> None:
    loss, header, sheet = reading.arrays["loss"], reading.matches["loss"].header, reading.sheet
    if is_perplexity(header):
        with np.errstate(all="ignore"):
            loss = reading.arrays["loss"] = np.log(loss)
        reading.warnings.append(f'"{header}" is a perplexity, so its natural logarithm was used.')
    others = [each for each in loss_candidates(sheet.headers) if each != header]
    fix = f"Name the loss with --loss-column, from: {listed(others or sheet.headers)}."
    lowest = np.fmin.reduce(loss)
    if np.isnan(lowest) and "finished" not in reading.arrays:
        raise InputError(f'In {sheet.name}, "{header}" is blank in every row. {fix}')
    if _HIGHEST_LOSS < lowest < np.inf:
        raise InputError(
            f'In {sheet.name}, "{header}" is never below {lowest:.6g}, so it is a sum or a '
            f"perplexity, not a loss in nats a token. {fix}"
        )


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
    arrays, sheet = reading.arrays, reading.sheet
    header = reading.matches["run"].header if "run" in arrays else None
    is_named = header is not None and key(header) not in map(key, LOOSE_RUN_NAMES)
    is_named |= any(each.startswith("run=") for each in _column_flags(options))
    if options.get("each_row_final"):
        reading.each_row_is_a_run = True
    elif not (is_named or sheet.is_history or options.get("one_run")):
        reading.each_row_is_a_run = not _holds_curves(reading, keep)
    if header is None:
        name = None if reading.each_row_is_a_run else sheet.run
        arrays["run"] = np.array([name], object).repeat(len(arrays["row"]))
    elif not reading.each_row_is_a_run:
        _refuse_unnamed_points(reading)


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
        raise InputError(
            f"In {reading.sheet.name}, row {arrays['row'][blank[0]]} has no run name, and may "
            "continue the run above it. Fill in the names, or give --each-row-final."
        )
