"""The one way in: any files, folders and globs of runs, as one checked table.

Each file is opened by `formats` and read by `reading`. The joined rows are then ordered into
curves (`run_table`), completed (`counts`) and checked (`checks`).
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd

from isocost.arguments import parse_optional
from isocost.errors import Diagnostic, InputError
from isocost.messages import option
from isocost.messages import runs as messages
from isocost.messages.runs import NoRowsError, NoTableError
from isocost.runs.checks import refuse_impossible, refuse_mixed_bases
from isocost.runs.columns import Column, is_run_header, loss_split, match_values, words
from isocost.runs.counts import agrees_with_flops, derive, mark_unfinished, match_stated_flops
from isocost.runs.formats import open_table
from isocost.runs.formats.records import TRAINER_STATE
from isocost.runs.formats.stores import MLFLOW_RUN, is_mlflow_run
from isocost.runs.journal import JOURNAL_NAME
from isocost.runs.mixtures import check_mixtures, describe_mixtures
from isocost.runs.options import ReadOptions, RunSources, TableSource
from isocost.runs.raw_table import MAX_ROWS, Arrays, check_size
from isocost.runs.reading import (
    Reading,
    join_readings,
    kept_names,
    option_pairs,
    read_points,
    stated_units,
)
from isocost.runs.run_table import (
    FILE,
    IDENTITY,
    RUN_ID,
    SETTINGS,
    RunTable,
    Skipped,
    continue_tokens,
    drop_copies,
    drop_unmeasured,
    flagged,
    last_rows,
    name_runs,
    order_curves,
    resolve_resets,
    select_rows,
)
from isocost.runs.tables import frame_of, is_chart, unstack_chart

MAX_FILES = 100_000
_RUN_FILE = re.compile(
    r"(?![.~])(.*\.(csv|tsv|xlsx?|ods|json|jsonl|ndjson|parquet|log|out|txt)|.*tfevents.*)",
    re.IGNORECASE,
)
_NOTES_KEPT = 5
_RUNS_NAMED = 5
_BITS = frozenset(("bpb", "bpc", "bits"))
_STEM_LETTERS = 5
"""A header whose word starts with so much of a missing column's name may be meant for it."""
_JOURNAL_DEPTH = 3
"""A study keeps each journal in `runs/*/*`."""


def load_runs(
    sources: RunSources,
    *,
    need: Sequence[str] = ("params", "tokens", "loss"),
    keep: Sequence[str] = (),
    compared: bool = True,
    also: Sequence[Column] = (),
    **options: Unpack[ReadOptions],
) -> RunTable:
    """Read runs. Every point has the columns in `need`; those in `keep` also tell runs apart.

    Unless the runs are only listed, and not `compared`, their losses must be of one kind.
    The columns in `also` are read where a file has them, and with them its planned length.
    """
    if options.get("each_row_final") and options.get("one_run"):
        raise messages.each_row_final_and_one_run()
    keep = [name for name in kept_names(keep) if name not in ("run", "row")]
    readings, notes = _read_all(sources, [*need, *keep], keep, options, also)
    notes += _apply_constants(readings, options)
    _refuse_mixed_losses(readings)
    if compared:
        refuse_mixed_bases([basis for reading in readings for basis in reading.bases])
    names = [reading.raw.name for reading in readings]
    one_run = bool(options.get("one_run"))
    arrays = join_readings(readings, keep, one_run=one_run)
    # Absurd cells may overflow, and are then refused by name.
    with np.errstate(all="ignore"):
        histories = np.array([reading.raw.is_history for reading in readings])
        logs = {} if one_run else {file: it for file, it in enumerate(names) if histories[file]}
        notes += resolve_resets(arrays, keep, options.get("resets"), logs)
        superseded = order_curves(arrays, histories, one_run=one_run)
        notes += _complete_runs(arrays, need, keep, options)
        refuse_impossible(arrays, names, stated_units(options))
        warnings = [warning for reading in readings for warning in reading.warnings]
        warnings += _choose_params(arrays, keep, options, strict=compared and "params" in need)
    notes += describe_mixtures(arrays)
    _refuse_absent(arrays, readings, need, keep)
    renamed = name_runs(arrays, [*keep, *IDENTITY, *SETTINGS], names)
    skipped = _drop_incomplete(arrays, need) + _unfinished(arrays)
    notes += _describe_curves(arrays, readings, superseded, renamed)
    arrays = {name: it for name, it in arrays.items() if name in keep or name[0] != "<"}
    arrays["loss"][np.isinf(arrays["loss"])] = np.nan
    return RunTable(
        points=frame_of({"run": arrays["run"]} | arrays),
        notes=tuple(notes),
        warnings=tuple(dict.fromkeys(warnings + _describe_skipped(skipped))),
        skipped=tuple(skipped),
    )


def _read_all(
    sources: RunSources,
    need: Sequence[str],
    keep: Sequence[str],
    options: ReadOptions,
    also: Sequence[Column],
) -> tuple[list[Reading], list[Diagnostic]]:
    readings, rows = [], 0
    passed_over: dict[str, InputError] = {}
    for source, is_from_folder in _with_study_tables(_expand_sources(sources), need):
        try:
            raw = open_table(source, is_run_header)
            raw = unstack_chart(raw) if is_chart(raw) else raw
            readings.append(read_points(raw, need, keep, options, also))
        except (NoTableError, NoRowsError) as error:
            if isinstance(error, NoTableError) and not is_from_folder:
                raise
            passed_over[str(source)] = error
            continue
        rows += len(readings[-1].arrays["row"])
        check_size("The input", rows, MAX_ROWS, "rows")
    if not readings:
        raise next(iter(passed_over.values()))
    notes = [note for reading in readings for note in reading.raw.notes][:_NOTES_KEPT]
    notes += _describe_columns([it for it in readings if not it.raw.is_own_format])
    if passed_over:
        notes.append(messages.files_passed_over(list(passed_over)))
    return readings, notes


def _apply_constants(readings: Sequence[Reading], options: ReadOptions) -> list[Diagnostic]:
    notes = []
    for name, argument, quantity in (
        ("params", "params", options.get("params")),
        ("batch_tokens", "tokens_per_step", options.get("tokens_per_step")),
    ):
        if (value := parse_optional(quantity, option(argument))) is None:
            continue
        for reading in readings:
            stated = reading.arrays.get(name)
            if stated is not None and np.fmin.reduce(stated) < np.fmax.reduce(stated):
                raise messages.constant_contradicts_column(reading.raw.name, name, argument)
            reading.arrays[name] = np.full(len(reading.arrays["row"]), value)
        notes.append(messages.constant_applied(name, value, argument))
    return notes


def _refuse_mixed_losses(readings: Sequence[Reading]) -> None:
    splits = {loss_split(each.matches["loss"].header): each.raw.name for each in readings}
    if {"training", "validation"} <= splits.keys():
        raise messages.training_and_validation_loss(splits["validation"], splits["training"])
    in_bits: list[str] = []
    others: list[str] = []
    for reading in readings:
        is_in_bits = _BITS.intersection(words(reading.matches["loss"].header))
        (in_bits if is_in_bits else others).append(reading.raw.name)
    if in_bits and others:
        raise messages.loss_in_bits_and_nats(in_bits[-1], others[-1])


def _complete_runs(
    arrays: Arrays, need: Sequence[str], keep: Sequence[str], options: ReadOptions
) -> list[Diagnostic]:
    """Fill in counts, mark unfinished runs, and drop rows without a loss and copies of runs."""
    notes = continue_tokens(arrays) + derive(arrays, keep)
    if _assigned_header(options, "finished") != "" and not options.get("each_row_final"):
        mark_unfinished(arrays)
    drop_unmeasured(arrays)
    if copies := drop_copies(arrays, by_any_name="params" in need):
        notes.append(messages.copies_counted_once(copies))
    return notes


def _choose_params(
    arrays: Arrays, keep: Sequence[str], options: ReadOptions, *, strict: bool
) -> list[Diagnostic]:
    """Settle which count is N, unless the user has."""
    is_given = _assigned_header(options, "params") or options.get("params") is not None
    if is_given or "params" not in arrays:
        return []
    warnings = match_stated_flops(arrays, strict=strict)
    if strict:
        warnings += check_mixtures(arrays, keep, counts_active=agrees_with_flops(arrays))
    return warnings


def _assigned_header(options: ReadOptions, name: str) -> str | None:
    """The header that the user gave a column. An empty one rules the column out."""
    return {it.lower(): header for it, header in option_pairs(options, "column")}.get(name)


def _refuse_absent(
    arrays: Arrays, readings: Sequence[Reading], need: Sequence[str], keep: Sequence[str]
) -> None:
    known = {
        name: np.bincount(arrays[FILE], ~pd.isna(arrays[name]), len(readings)) > 0
        for name in (*need, *keep)
        if name in arrays
    }
    for place in pd.unique(arrays[FILE]):
        raw = readings[place].raw
        absent = [
            it for it in (*need, *keep) if it != "loss" and not (it in known and known[it][place])
        ]
        if absent:
            stems = ("size", *(name[:_STEM_LETTERS] for name in absent))
            near = [it for it in raw.headers if any(w.startswith(stems) for w in words(it))]
            raise messages.needed_columns_absent(raw.name, absent, near, list(raw.headers))


def _drop_incomplete(arrays: Arrays, need: Sequence[str]) -> list[Skipped]:
    """Drop points that lack a needed value, and the whole of a run whose last point does."""
    skipped = []
    for name in need:
        if name == "loss":
            continue
        values, ids = arrays[name], arrays[RUN_ID]
        lacking = ~(values > 0) if name in ("params", "tokens") else pd.isna(values)
        if lacking.any():
            ends = last_rows(ids)
            ends = ends[lacking[ends]]
            in_lost_run = np.isin(ids, ids[ends])
            # The point at zero tokens, before any training, is dropped without remark.
            rows = np.union1d(ends, np.flatnonzero(pd.isna(values) & ~in_lost_run))
            reason = messages.run_lacks_value(name)
            skipped += [Skipped(int(arrays["row"][it]), arrays["run"][it], reason) for it in rows]
            select_rows(arrays, ~lacking & ~in_lost_run)
    if not len(arrays[RUN_ID]):
        raise messages.no_complete_run(list(need))
    return skipped


def _unfinished(arrays: Arrays) -> list[Skipped]:
    ends = last_rows(arrays[RUN_ID])
    ends, reason = ends[flagged(arrays, "finished", False, ends)], messages.run_not_finished()
    return [Skipped(int(arrays["row"][end]), arrays["run"][end], reason) for end in ends]


# Notes and warnings


def _describe_columns(readings: Sequence[Reading]) -> list[Diagnostic]:
    """One note for all the files whose columns were matched alike."""
    alike: dict[object, list[Reading]] = defaultdict(list)
    for reading in readings:
        alike[tuple((name, it.header, it.unit) for name, it in reading.matches.items())].append(
            reading
        )
    return [
        messages.columns_read([it.raw.name for it in group], *match_values(group[0].matches))
        for group in alike.values()
    ]


def _describe_skipped(skipped: Sequence[Skipped]) -> list[Diagnostic]:
    runs: dict[Diagnostic, dict[str, None]] = defaultdict(dict)
    for each in skipped:
        runs[each.reason][each.run] = None
    return [
        messages.runs_not_final(reason, [*names][:_RUNS_NAMED], max(0, len(names) - _RUNS_NAMED))
        for reason, names in runs.items()
    ]


def _describe_curves(
    arrays: Arrays, readings: Sequence[Reading], superseded: int, renamed: int
) -> list[Diagnostic]:
    points, runs = len(arrays[RUN_ID]), len(last_rows(arrays[RUN_ID]))
    notes = []
    if all(reading.each_row_is_a_run for reading in readings):
        return [] if "task" in arrays else [messages.each_row_is_a_run()]
    is_ambiguous = "task" not in arrays and not all(each.raw.is_history for each in readings)
    if is_ambiguous and (points > runs or superseded):
        are_named = any("run" in reading.matches for reading in readings)
        notes.append(messages.rows_form_curves(points, runs, are_named))
    if superseded:
        notes.append(messages.points_logged_again(superseded))
    if renamed:
        notes.append(messages.namesakes_kept_apart(renamed))
    return notes


# Finding the files


def _expand_sources(sources: RunSources) -> list[tuple[TableSource, bool]]:
    """Each table once, with whether it was only found in a folder and may be something else."""
    is_many = isinstance(sources, Sequence) and not isinstance(sources, str)
    found: dict[object, tuple[TableSource, bool]] = {}
    for source in sources if is_many else [sources]:  # type: ignore[union-attr]
        if not isinstance(source, str | Path):
            found[id(source)] = (source, False)  # type: ignore[assignment]
            continue
        for match in _matches(source):
            folder = Path(match).expanduser()
            files: Sequence[str | Path] = _files_in(folder) if folder.is_dir() else [match]
            for file in files:
                found.setdefault(Path(file).expanduser().resolve(), (file, file is not match))
    if not found:
        raise messages.no_runs_given()
    return list(found.values())


def _in_natural_order(path: str | Path) -> list[str | int]:
    """So that `part-10` is later than `part-9`, and wins over it."""
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _matches(source: str | Path) -> Sequence[str | Path]:
    path = Path(source).expanduser()
    if source == "":
        raise messages.empty_path_to_runs()
    if not re.search(r"[*?\[]", str(source)) or path.exists():
        return [source]
    matches = sorted(glob.iglob(str(path), recursive=True), key=_in_natural_order)  # noqa: PTH207
    if not matches:
        raise messages.no_file_matches(str(source))
    check_size(str(source), len(matches), MAX_FILES, "files")
    return matches


def _files_in(folder: Path) -> list[Path]:
    files = sorted(_walk(folder), key=_in_natural_order)
    if not files:
        raise messages.folder_without_runs(str(folder))
    # Beside journals, a study's tables repeat the same runs.
    return [file for file in files if file.name == JOURNAL_NAME] or files


def _walk(folder: Path) -> Iterator[Path]:
    seen = 0
    for parent, folders, names in os.walk(folder):
        seen += len(names) + len(folders)
        check_size(str(folder), seen, MAX_FILES, "files")
        here = Path(parent)
        checkpoints = sorted(here.glob(f"checkpoint-*/{TRAINER_STATE}"), key=_in_natural_order)
        records = [here / name for name in (JOURNAL_NAME, TRAINER_STATE) if name in names]
        if MLFLOW_RUN in names and is_mlflow_run(here / MLFLOW_RUN):
            records.append(here / MLFLOW_RUN)
        # A trainer's own record stands for its whole folder.
        if record := records[:1] or checkpoints[-1:]:
            folders.clear()
            yield from record
        else:
            folders[:] = [name for name in folders if not name.startswith(".")]
            yield from (here / name for name in names if _RUN_FILE.fullmatch(name))


def _with_study_tables(
    found: Sequence[tuple[TableSource, bool]], need: Sequence[str]
) -> list[tuple[TableSource, bool]]:
    """A study's folder stands for its table. It also holds sweeps, checks and outdated runs."""
    members = defaultdict(set)
    for source, is_from_folder in found:
        if isinstance(source, str | Path):
            file = Path(source).expanduser().resolve()
            if file.name == JOURNAL_NAME and len(file.parents) > _JOURNAL_DEPTH:
                members[file.parents[_JOURNAL_DEPTH]].add(file)
            elif is_from_folder:
                members[file.parent].add(file)
    if "lr" in need:
        name = "sweep.csv"
    elif "tokens" in need and "params" not in need:
        name = "curves.csv"
    else:
        name = "runs.csv"
    for folder, files in members.items():
        state = folder / "study.json"
        if not state.is_file() or b'"isocost-study"' not in state.read_bytes():
            continue
        if not files >= set(folder.glob(f"runs/*/*/{JOURNAL_NAME}")):
            continue  # The user chose among its runs.
        if (folder / name).is_file():
            found = [it for it in found if not _is_within(it[0], folder)] + [(folder / name, False)]
        elif list(need) != ["loss"]:
            raise messages.study_table_not_written(str(folder), name)
    return list(found)


def _is_within(source: TableSource, folder: Path) -> bool:
    return isinstance(source, str | Path) and folder in Path(source).expanduser().resolve().parents
