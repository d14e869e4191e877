"""The table of runs: rows grouped into runs, ordered across restarts, and named.

While it is being read, a table is `Arrays`: one NumPy array for each column, changed in place.
`resolve_resets` takes rows in the order of their files, and `order_curves` sorts them by run and
step, which every later stage assumes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from isocost.errors import Diagnostic
from isocost.messages import runs as messages
from isocost.runs.columns import EXPERT_COLUMNS, SHAPE_COLUMNS
from isocost.runs.options import Resets
from isocost.runs.raw_table import Array, Arrays
from isocost.shapes.shape import Shape, make_shape
from isocost.units import format_count

RUN_ID, FILE = "<run>", "<file>"
"""Columns that number each row's run and file while they are being read."""
IDLE = "idle_params"
"""A mixture's total less its active parameters, which are `params`. Blank where unknown."""
IDENTITY = ("params", IDLE, "seed", "shape", "width", "layers", "budget")
"""Rows that differ in one of these are never one run."""
SETTINGS = ("lr", "batch_tokens", "unique_tokens")
"""These may follow a schedule within a run, or tell the runs of a sweep apart."""
_COUNTERS = ("step", "tokens", "flops")

_ROWS_IN_A_SHORT_SWEEP = 6
"""Without steps, so few rows whose setting changes are a sweep and not a schedule."""
_ROWS_TO_A_SWEPT_REPEAT = 3
"""A sweep shows itself by repeating a step with another setting at least this often."""
_DIGITS_SEEDS_SHARE = 3
"""Two seeds may agree in a loss with this few decimals."""
_DIGITS_KEPT = 4
"""A pasted copy may have been rounded to this many decimals."""
_SHARE_OF_COPIES = 0.4
"""With more than this, a table was pasted twice."""
_LARGE_SETTING = 1e5
"""From here, a run's name gives a setting as `125M`."""
_POINTS_COMPARED = 5
_RESUME_TOLERANCE = 0.02
"""A resume repeats the loss of a step more closely than this share."""
_ROWS_TO_A_REWIND = 3
"""A table that goes back more often than this is merely out of order."""


@dataclass(frozen=True)
class Skipped:
    row: int
    run: str
    reason: Diagnostic


@dataclass(frozen=True)
class RunTable:
    points: pd.DataFrame
    """A row for each logged point. A run's rows are together and in order of training."""
    notes: tuple[Diagnostic, ...] = ()
    """How the files were read."""
    warnings: tuple[Diagnostic, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    """Runs that lack a needed value, and so are not in `points`; and unfinished runs, which are."""

    def finals(self, *, unfinished: bool = False) -> pd.DataFrame:
        """The last point of each run. That of an unfinished run is no final loss."""
        last = last_rows(self.points["run"].to_numpy())
        if "finished" in self.points and not unfinished:
            last = last[np.not_equal(self.points["finished"].to_numpy()[last], False)]
        finals = self.points.take(last).reset_index(drop=True)
        if "diverged" in finals:
            finals["loss"] = finals["loss"].mask(finals["diverged"].eq(True))
        return finals


def row_shape(row: Any) -> Shape | None:
    """The shape in a row of `points`, with the usual choice for each size that it leaves out."""
    sizes: dict[str, Any] = {}
    for column in (*SHAPE_COLUMNS, *EXPERT_COLUMNS):
        value = row.get(column.name)
        if value is not None and not math.isnan(value):
            sizes[column.name] = bool(value) if column.kind == "flag" else int(value)
    if sizes.get("experts", 1) <= 1:
        # `top_k` may then be a setting of sampling.
        for name in ("experts", "top_k", *(column.name for column in EXPERT_COLUMNS)):
            sizes.pop(name, None)
    elif expert_ffn := sizes.pop("expert_ffn", None):
        if sizes.get("dense_layers"):
            sizes["dense_ffn"] = sizes.get("ffn", expert_ffn)
        sizes["ffn"] = expert_ffn
    return make_shape(**sizes) if {"width", "layers"} <= sizes.keys() else None


# Groups of rows


def last_rows(runs: Any) -> Any:
    """The position of each run's last row, where a run's rows are together."""
    return np.flatnonzero(np.append(runs[1:] != runs[:-1], True)[: len(runs)])


def run_lengths(ends: Array) -> Array:
    """The rows in each run, given its `last_rows`."""
    return np.diff(ends, prepend=-1)


def run_maxima(values: Array, ends: Array) -> Array:
    """The largest value in each run, blanks aside."""
    return np.fmax.reduceat(values, ends - run_lengths(ends) + 1)


def sample_rows(ids: Array) -> Array:
    """One row of each group."""
    rows = np.empty(ids.max() + 1, int)
    rows[ids] = np.arange(len(ids))
    return rows


def flagged(arrays: Arrays, name: str, value: bool, rows: Any = slice(None)) -> Array:
    """Which of these rows state that value for a flag. A blank or absent flag states neither."""
    if name not in arrays:
        return np.zeros(len(arrays["row"][rows]), bool)
    return np.equal(arrays[name][rows], value)


def group_ids(count: int, columns: Sequence[Array]) -> Array:
    """A number for each row, from 0 in order of appearance, shared by rows that agree."""
    ids = np.zeros(count, np.int32)
    for column in columns:
        samples = np.empty(ids.max() + 1, column.dtype)
        samples[ids] = column
        if (samples[ids] != column).any():
            codes = pd.factorize(column)[0]
            codes *= len(samples)
            codes += ids
            ids = pd.factorize(codes)[0].astype(np.int32)
    return ids


def select_rows(arrays: Arrays, rows: Array) -> None:
    """In place and a column at a time, so that a large table is never held twice."""
    if rows.dtype != bool or not rows.all():
        for name in arrays:
            arrays[name] = arrays[name][rows]


def fill_within(ids: Array, values: Array) -> Array:
    """Blanks take the value before them in their group, or else the one after."""
    if not pd.isna(values).any():
        return values
    earlier = pd.Series(values, copy=False).groupby(ids).ffill()
    return earlier.groupby(ids).bfill().to_numpy(values.dtype, copy=True)


def positions(arrays: Arrays) -> Array:
    """How far each row's run had come: in steps, tokens or FLOPs, else in rows."""
    places = np.arange(len(arrays[RUN_ID]), dtype=float)
    has_loss = ~np.isnan(arrays["loss"])
    for name in ("flops", "tokens", "step"):
        if name in arrays:
            lacking = np.bincount(arrays[RUN_ID], has_loss & np.isnan(arrays[name])) > 0
            known = np.bincount(arrays[RUN_ID], ~np.isnan(arrays[name])) > 0
            # A coarser measure with gaps is better than none.
            usable = known if name != "step" or "tokens" not in arrays else known & ~lacking
            np.copyto(places, arrays[name], where=usable[arrays[RUN_ID]])
    return np.nan_to_num(places, copy=False, nan=-1)


# Resumes and reset counters


def resolve_resets(
    arrays: Arrays, keep: Sequence[str], resets: Resets | None, logs: Mapping[int, str]
) -> list[Diagnostic]:
    """Count on where a counter was reset, or refuse. Rows are in the order of their files.

    `logs` names, by their number, the files that are refused if they hold a run twice over.
    """
    if resets == "replace" or not arrays.keys() & _COUNTERS:
        return []
    continued = 0
    rows_by_run: Mapping[Any, Any] = {}
    for attempts in _restarted_runs(arrays, keep):
        found = [n for n in range(1, len(attempts)) if _is_reset(arrays, attempts, n)]
        if not found:
            _refuse_second_run(arrays, attempts, logs)
            continue
        before, after = attempts[found[0] - 1][-1], attempts[found[0]][0]
        kept_count = "tokens" in arrays and arrays["tokens"][after] > arrays["tokens"][before]
        if resets is None and not (kept_count and len(found) == 1):
            row, run, loss = int(arrays["row"][after]), arrays["run"][after], arrays["loss"]
            raise messages.counter_was_reset(row, run, float(loss[before]), float(loss[after]))
        ids = arrays[RUN_ID]
        rows_by_run = rows_by_run or pd.Series(ids).groupby(ids).indices
        parts = [rows_by_run[run] for run in np.unique(ids[np.concatenate(attempts)])]
        _count_on(arrays, np.sort(np.concatenate(parts)), attempts, found)
        continued += len(found)
    if continued:
        arrays[RUN_ID] = group_ids(len(arrays[RUN_ID]), [arrays[RUN_ID]])
        return [messages.counters_continued(continued)]
    if resets is None:
        _refuse_interleaved(arrays)
    return []


def _restarted_runs(arrays: Arrays, keep: Sequence[str]) -> Iterator[list[Array]]:
    """The measured rows of each run that goes back, split into attempts that do not."""
    ids = arrays[RUN_ID]
    if arrays[FILE][-1] > 0:
        # A namesake in another file may be the same run, restarted.
        samples = sample_rows(ids)
        identifying = [arrays[it][samples] for it in ("run", *IDENTITY, *keep) if it in arrays]
        unnamed = np.where(pd.isna(identifying[0]), samples, -1)
        ids = group_ids(len(samples), [*identifying, unnamed])[ids]
    at = positions(arrays)
    if not ((ids[1:] < ids[:-1]) | ((at[1:] < at[:-1]) & (ids[1:] == ids[:-1]))).any():
        return
    rows = np.flatnonzero(np.isfinite(arrays["loss"]) & (at >= 0))
    rows = rows[np.argsort(ids[rows], kind="stable")]
    ids, at = ids[rows], at[rows]
    rewinds = np.flatnonzero((at[1:] < at[:-1]) & (ids[1:] == ids[:-1])) + 1
    restarted = np.unique(ids[rewinds], return_index=True, return_counts=True)
    for run, first, count in zip(*restarted, strict=True):
        start, stop = np.searchsorted(ids, [run, run + 1])
        if _ROWS_TO_A_REWIND * count <= stop - start:
            edges = [start, *rewinds[first : first + count], stop]
            yield [rows[a:b] for a, b in pairwise(edges)]


def _is_reset(arrays: Arrays, attempts: Sequence[Array], place: int) -> bool:
    """A resume repeats the losses of its steps. After a reset they go on from the latest ones."""
    first, before, after = attempts[0], attempts[place - 1], attempts[place]
    names = [it for it in _COUNTERS if it in arrays and not np.isnan(arrays[it][first]).any()]
    if len(first) < 2 or not names:
        return False
    at, loss, start = arrays[names[0]], arrays["loss"], after[:_POINTS_COMPARED]
    for setting in (arrays[name] for name in SETTINGS if name in arrays and name != "batch_tokens"):
        one, other = setting[before], setting[after]
        if np.ptp(one) == np.ptp(other) == 0 and one[0] != other[0] and len(after) > 1:
            return False  # Another run of a sweep, under the same name.
    if not at[after[0]] <= at[before[-1]] / 2:
        return False
    # The best loss so far, so that going back to before a spike is a resume.
    best = np.minimum.accumulate(loss[first])
    places = np.searchsorted(at[first], at[start]).clip(max=len(first) - 1)
    leads = np.median(1 - loss[start] / best[places]) > _RESUME_TOLERANCE
    latest = min(best[-1], loss[before].min())
    return bool(leads and loss[after[0]] < (best[places[0]] + latest) / 2)


def _count_on(
    arrays: Arrays, rows: Array, attempts: Sequence[Array], resets: Sequence[int]
) -> None:
    """Add the count reached before each reset to the run's `rows` after it, with a loss or not."""
    ids, counters = arrays[RUN_ID], [arrays[name] for name in _COUNTERS if name in arrays]
    starts = []
    for place in resets:
        before, after = attempts[place - 1][-1], attempts[place][0]
        between = rows[slice(*rows.searchsorted([before, after + 1]))]
        fallen = [counter[between] for counter in counters if counter[after] <= counter[before]]
        falls = np.flatnonzero(np.any([it < np.fmax.accumulate(it) for it in fallen], axis=0))
        starts.append(between[falls[0]] if len(falls) else after)
    for place, (start, stop) in zip(resets, pairwise([*starts, len(ids)]), strict=True):
        before, after = attempts[place - 1][-1], attempts[place][0]
        later = rows[slice(*rows.searchsorted([start, stop]))]
        for counter in counters:
            if counter[after] <= counter[before]:
                counter[later] += counter[before]
        ids[later] = ids[before]


def _refuse_second_run(arrays: Arrays, attempts: Sequence[Array], logs: Mapping[int, str]) -> None:
    """A log that goes back to its first step may be two runs in one file.

    It is one run if the losses repeat, and either exactly or up to a different last step.
    """
    loss, files = arrays["loss"], arrays[FILE]
    at = next(arrays[name] for name in _COUNTERS if name in arrays)
    first = attempts[0]
    for before, after in pairwise(attempts):
        file = files[after[0]]
        if file not in logs or file != files[first[0]] or not at[after[0]] <= at[first[0]]:
            continue
        shared = after[at[after] <= at[first[-1]]][-_POINTS_COMPARED:]
        if not len(shared):
            continue
        earlier = np.interp(at[shared], at[first], loss[first])
        gap = np.median(np.abs(loss[shared] / earlier - 1))
        if gap > _RESUME_TOLERANCE or (gap > 0 and at[after[-1]] == at[before[-1]]):
            start, previous = float(at[after[0]]), float(at[before[-1]])
            raise messages.log_holds_several_runs(logs[file], start, previous)


def _refuse_interleaved(arrays: Arrays) -> None:
    """In a table sorted by its counter, a reset shows as two curves over the first steps."""
    ids, loss = arrays[RUN_ID], arrays["loss"]
    counter = next(arrays[name] for name in _COUNTERS if name in arrays)
    duplicates = (counter[1:] == counter[:-1]) & (ids[1:] == ids[:-1])
    if not duplicates.any() or "task" in arrays:
        return
    # The first row at each place, and those places that begin a run.
    edges = np.flatnonzero(np.concatenate([[True], ~duplicates, [True]]))
    begins = np.flatnonzero(np.append(True, np.diff(ids[edges[:-1]]) != 0)[:-1])
    start, second, stop = edges[begins], edges[begins + 1], edges[begins + 2]
    ahead = np.maximum(loss[second - 1], loss[stop - 1]) < (1 - _RESUME_TOLERANCE) * loss[second]
    ahead &= (ids[start] == ids[second]) & (counter[start] < counter[second])
    ahead &= loss[second] < loss[start]
    for name in arrays.keys() & {*SETTINGS, "split"}:
        values = arrays[name]
        ahead &= (values[start] == values[second - 1]) | (values[start] != values[start])
    if ahead.any():
        first, last = arrays["row"][[start[ahead][0], stop[ahead][0] - 1]].tolist()
        raise messages.two_curves_interleaved(first, last)


# One curve for each run


def order_curves(arrays: Arrays, histories: Array, *, one_run: bool) -> int:
    """Sort, split sweeps, and leave one point at each place. Returns how many were superseded.

    `histories` tells for each file whether its format holds curves.
    """
    repeats = _drop_duplicates(arrays, _sort(arrays))
    for name in SETTINGS:
        if name in arrays and (swept := _swept(arrays, arrays[name], repeats, histories)).any():
            values = np.where(swept, arrays[name], 0)
            arrays[RUN_ID] = group_ids(len(swept), [arrays[RUN_ID], values])
            repeats = _sort(arrays)
    if "split" in arrays:
        _refuse_mixed_splits(arrays, repeats)
    are_curves = one_run or histories.any() or arrays.keys() & {"step", "task"}
    if repeats.any() and not are_curves:
        repeats = _split_reruns(arrays, repeats)
    ends = last_rows(arrays[RUN_ID])
    lengths = run_lengths(ends)
    if "lr" in arrays:
        arrays["lr"] = run_maxima(arrays["lr"], ends).repeat(lengths)
    if "finished" in arrays:
        arrays["finished"] = arrays["finished"][ends].repeat(lengths)
    return _merge_repeats(arrays, repeats) if repeats.any() else 0


def _sort(arrays: Arrays) -> Array:
    """Order by run, position and task. Returns which rows repeat the place of the row before."""
    keys = [arrays[RUN_ID], positions(arrays)]
    if "task" in arrays:
        keys.append(pd.factorize(arrays["task"])[0])
    tied = np.ones(len(keys[0]) - 1, bool)
    for key in keys:
        if (tied & (key[1:] < key[:-1])).any():
            order = np.lexsort(keys[::-1])
            del keys, key
            select_rows(arrays, order)
            return _sort(arrays)
        tied &= key[1:] == key[:-1]
    return np.append(False, tied)


def _drop_duplicates(arrays: Arrays, repeats: Array) -> Array:
    """Drop each row that the next one repeats in full. Returns `repeats` for the rest."""
    duplicates = np.flatnonzero(repeats)
    for name in arrays.keys() - {"row", FILE}:
        one, other = arrays[name][duplicates - 1], arrays[name][duplicates]
        duplicates = duplicates[(one == other) | (pd.isna(one) & pd.isna(other))]
    if not len(duplicates):
        return repeats
    kept = np.ones(len(repeats), bool)
    kept[duplicates - 1] = False
    select_rows(arrays, kept)
    return np.delete(repeats, duplicates)


def _swept(arrays: Arrays, setting: Array, repeats: Array, histories: Array) -> Array:
    """The rows of groups in which a setting differs between runs, and is not a schedule."""
    ids = arrays[RUN_ID]
    changes = np.append(False, (np.abs(np.diff(setting)) > 0) & (ids[1:] == ids[:-1]))
    if not changes.any():
        return changes
    # Within one history, a step that comes again was trained again.
    files = arrays[FILE]
    repeats = repeats & ~np.append(False, histories[files[1:]] & (files[1:] == files[:-1]))
    rows = np.bincount(ids)
    swept = _ROWS_TO_A_SWEPT_REPEAT * np.bincount(ids, changes & repeats) >= rows
    if "step" not in arrays:
        swept |= (rows <= _ROWS_IN_A_SHORT_SWEEP) & (np.bincount(ids, changes) > 0)
    return swept[ids]


def _refuse_mixed_splits(arrays: Arrays, repeats: Array) -> None:
    """Two losses at one place are a resume only if they measure the same thing."""
    split, has_loss = arrays["split"], ~np.isnan(arrays["loss"])
    mixed = repeats[1:] & has_loss[1:] & has_loss[:-1] & (split[1:] != split[:-1])
    if mixed.any():
        pair = slice(mixed.argmax(), mixed.argmax() + 2)
        raise messages.two_splits_at_one_point(arrays["row"][pair].tolist(), split[pair].tolist())


def _split_reruns(arrays: Arrays, repeats: Array) -> Array:
    """Losses under one name that are all at one length are no curve: they are its seeds."""
    ids = arrays[RUN_ID]
    is_one_place = (np.bincount(ids, ~repeats) == 1) & (
        np.bincount(ids, np.isnan(arrays["loss"])) == 0
    )
    arrays[RUN_ID] = group_ids(len(ids), [ids, np.where(is_one_place[ids], arrays["loss"], 0)])
    return _sort(arrays)


def _merge_repeats(arrays: Arrays, repeats: Array) -> int:
    """The last row at a place wins, and takes from the earlier ones what it leaves blank."""
    is_last = np.append(~repeats[1:], True)
    involved = np.flatnonzero(repeats | ~is_last)
    places = np.cumsum(~repeats[involved])
    losses = np.bincount(places, ~np.isnan(arrays["loss"][involved]))
    for name, values in arrays.items():
        if values.dtype == float:
            arrays[name][involved] = fill_within(places, values[involved])
    select_rows(arrays, is_last)
    return int(np.maximum(losses - 1, 0).sum())


def continue_tokens(arrays: Arrays) -> list[Diagnostic]:
    """For rows in order of training: where steps go on and tokens fall, tokens were reset."""
    if "step" not in arrays or "tokens" not in arrays:
        return []
    ids, step, tokens = arrays[RUN_ID], arrays["step"], arrays["tokens"]
    stalls = (tokens[1:] <= tokens[:-1]) & (ids[1:] == ids[:-1])
    if not (stalls.any() or np.isnan(tokens).any()):
        return []
    rows = np.flatnonzero((tokens > 0) & (step > 0))
    run, at, count = ids[rows], step[rows], tokens[rows]
    goes_on = (run[1:] == run[:-1]) & (at[1:] > at[:-1])
    rises = np.bincount(run[1:], goes_on & (count[1:] > count[:-1]))
    falls = np.flatnonzero(goes_on & (count[1:] < count[:-1]))
    # A count that does not mostly rise is no running total.
    falls = falls[np.bincount(run[falls], minlength=len(rises))[run[falls]] < rises[run[falls]]]
    for fall in falls:
        before, after = rows[fall], rows[fall + 1]
        stop = np.searchsorted(ids, ids[after], "right")
        tokens[after:stop] += tokens[before] * step[after] / step[before] - tokens[after]
    return [messages.tokens_continued()] if len(falls) else []


def drop_unmeasured(arrays: Arrays) -> None:
    """Drop the rows of a history at which other things were logged, but not the loss.

    Where every row had a loss until some point and none after it, the run broke down there,
    so its last row stays. So does that of a run with no loss at all.
    """
    blank, ids = np.isnan(arrays["loss"]), arrays[RUN_ID]
    if blank.any():
        resumes = blank[:-1] & ~blank[1:] & (ids[1:] == ids[:-1])
        ends = last_rows(ids)
        blank[ends[~np.isin(ids[ends], ids[1:][resumes])]] = False
        select_rows(arrays, ~blank)


def drop_copies(arrays: Arrays, *, by_any_name: bool) -> int:
    """Drop the runs that repeat an earlier one. Returns how many.

    Seeds may agree in a rounded loss, and two rows of a large table by chance. So under another
    name, a copy has a long loss, and is in another file or in a table that is half copies.
    """
    ends = last_rows(arrays[RUN_ID])
    if (
        "task" in arrays
        or not pd.Series(arrays["loss"][ends]).round(_DIGITS_KEPT).duplicated().any()
    ):
        return 0
    finals = pd.DataFrame({name: values[ends] for name, values in arrays.items()})
    in_every_file = finals.notna().groupby(finals[FILE]).any().all()
    identifying = [
        it for it in finals.columns[in_every_file] if it not in ("row", "run", FILE, RUN_ID)
    ]
    copies = finals.duplicated([*identifying, "run"])
    if by_any_name:
        rest = finals[~copies].round({"loss": _DIGITS_KEPT})
        is_long = (finals["loss"].round(_DIGITS_SEEDS_SHARE) != finals["loss"])[~copies]
        duplicates = rest.duplicated(identifying)
        if (duplicates & is_long).sum() <= _SHARE_OF_COPIES * is_long.sum():
            duplicates &= is_long & ~rest.duplicated([*identifying, FILE])
        copies[duplicates.index[duplicates]] = True
    select_rows(arrays, ~copies.to_numpy().repeat(run_lengths(ends)))
    return int(copies.sum())


# Names


def name_runs(arrays: Arrays, identifying: Sequence[str], sources: Sequence[str]) -> int:
    """Give each run a name of its own. Returns how many had shared theirs with another."""
    ends = last_rows(arrays[RUN_ID])
    final = {name: arrays[name][ends] for name in (*identifying, FILE, "row") if name in arrays}
    final[FILE] = np.array(sources, object)[final[FILE]]
    names = [
        f"row {row}" if name is None else name
        for name, row in zip(arrays["run"][ends], final["row"], strict=True)
    ]
    sharing = defaultdict(list)
    for place, name in enumerate(names):
        sharing[name].append(place)
    shared = [places for places in sharing.values() if len(places) > 1]
    for places in shared:
        for place, detail in zip(places, _details(final, places), strict=True):
            names[place] += f" ({detail})"
    seen: Counter[str] = Counter()
    for place, name in enumerate(names):
        while seen[names[place]]:
            seen[name] += 1
            names[place] = f"{name} #{seen[name]}"
        seen[names[place]] += 1
    arrays["run"] = np.array(names, object).repeat(run_lengths(ends))
    return sum(map(len, shared))


def _details(final: Arrays, places: list[int]) -> list[str]:
    """The fewest of these columns, in order, that tell the given runs apart."""
    details: list[tuple[str, ...]] = [()] * len(places)
    for name, values in final.items():
        more = [
            (*it, _detail(name, value)) for it, value in zip(details, values[places], strict=True)
        ]
        if len(set(more)) > len(set(details)):
            details = more
        if len(set(details)) == len(places):
            break
    return [", ".join(detail) or "repeat" for detail in details]


def _detail(name: str, value: object) -> str:
    if name == FILE:
        return str(value)
    if isinstance(value, float):
        return f"{name} {format_count(value) if value >= _LARGE_SETTING else f'{value:g}'}"
    return f"{name} {value}"
