"""A table as a file holds it, before any column is given a meaning."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from isocost.errors import InputError

MAX_FILE_BYTES = 4_000_000_000
MAX_ROWS = 50_000_000
MAX_COLUMNS = 20_000
MAX_HELD_CELLS = 150_000_000
"""For the formats whose every cell is held in memory: JSON, JSON Lines and workbooks."""
MAX_TITLE_ROWS = 100

Array = NDArray[Any]
Arrays = dict[str, Array]
"""Columns of equal length, by name."""

Recogniser = Callable[[str], bool]
"""Whether a cell names a column that the caller knows. It tells a header from a title."""


class NoTableError(InputError):
    """A file holds something else, and is passed over if it was found in a folder."""


@dataclass(frozen=True, kw_only=True)
class Sheet:
    name: str
    """What messages call it."""
    headers: Sequence[str]
    blocks: Callable[[Sequence[str], Collection[str]], Iterable[pd.DataFrame]]
    """Given headers, and those of them that are text: their cells, indexed by row number."""
    decimal_mark: str | None = None
    run: str = ""
    """The name of the run, should the sheet be the history of one."""
    origin: str = ""
    """Sheets of one origin may continue each other's runs."""
    is_history: bool = False
    notes: Sequence[str] = field(default=())


def check_size(name: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(
            f"{name} has more than {limit:,} {what}, which is the limit. Split it, or export less."
        )


def distinct_headers(cells: Iterable[object]) -> list[str]:
    """Header cells as text. A repeat becomes `loss (2)`, so that a flag can name it."""
    seen: Counter[str] = Counter()
    headers = []
    for cell in cells:
        header = " ".join(str(cell).split())
        seen[header] += 1
        headers.append(header if seen[header] == 1 else f"{header} ({seen[header]})")
    return headers


def header_score(cells: Sequence[object], recognises: Recogniser) -> tuple[int, int]:
    """How much a row looks like the header: the names known, then the cells with words."""
    words = [cell for cell in cells if isinstance(cell, str) and cell.strip()[:1] > "9"]
    marked = [cell for cell in cells if isinstance(cell, str) and cell.startswith("#")]
    return sum(map(recognises, words + marked)), len(words)


def sheet_of_frames(name: str, frames: Sequence[pd.DataFrame], **details: Any) -> Sheet:
    """A sheet of blocks that are already in memory, and need not share their columns."""

    def blocks(headers: Sequence[str], _text: Collection[str]) -> Iterator[pd.DataFrame]:
        return (frame.reindex(columns=list(headers)) for frame in frames)

    headers = list(dict.fromkeys(header for frame in frames for header in frame.columns))
    check_size(name, len(headers), MAX_COLUMNS, "columns")
    return Sheet(name=name, headers=headers, blocks=blocks, **details)


def sheet_of_frame(name: str, frame: pd.DataFrame, **details: Any) -> Sheet:
    """Rows are numbered from 1, and a named index counts as columns."""
    if any(level is not None and level not in frame.columns for level in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    frame = frame.set_axis(distinct_headers(frame.columns), axis="columns")
    return sheet_of_frames(name, [frame.set_axis(pd.RangeIndex(1, len(frame) + 1))], **details)


def sheet_of_series(
    name: str,
    series: Mapping[str, tuple[Any, Any]],
    constants: Mapping[str, object],
    **details: Any,
) -> Sheet:
    """One run's history, from the steps and values of each thing logged. Later values win."""

    def blocks(headers: Sequence[str], _text: Collection[str]) -> Iterator[pd.DataFrame]:
        logged = {header: series[header] for header in headers if header in series}
        steps = np.sort(np.concatenate([each for each, _ in logged.values()] or [[]]))
        steps = steps[np.diff(steps, prepend=-1) != 0]
        cells: dict[str, Any] = {"step": steps, **constants}
        for header, (at, values) in logged.items():
            cells[header] = np.full(len(steps), np.nan)
            cells[header][steps.searchsorted(at)] = np.where(np.isnan(values), np.inf, values)
        wanted = {header: cells[header] for header in headers}
        yield pd.DataFrame(wanted, index=pd.RangeIndex(1, len(steps) + 1), copy=False)

    headers = list(dict.fromkeys(["step", *series, *constants]))
    return Sheet(name=name, headers=headers, blocks=blocks, is_history=True, **details)
