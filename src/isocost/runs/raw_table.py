"""A table as a file holds it, and its cells read as numbers, flags or text.

Every format becomes a `RawTable`, whose cells are read in blocks and only for the columns asked
for. Text is parsed once for each distinct cell, with the decimal mark that its column shows.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, Literal, TextIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from isocost.arguments import parse_quantity
from isocost.errors import Diagnostic, InputError
from isocost.files import text_encoding, unguarded
from isocost.messages import runs as messages
from isocost.messages.runs import CellError

MAX_FILE_BYTES = 4_000_000_000
MAX_ROWS = 50_000_000
MAX_COLUMNS = 20_000
MAX_HELD_CELLS = 150_000_000
"""For the formats whose every cell is held in memory: JSON, JSON Lines and workbooks."""
MAX_TITLE_ROWS = 100
MAX_LINE_CHARACTERS = 8_000_000
_HEAD_BYTES = 1 << 22
_BLOCK_CHARACTERS = 1 << 22
_MOST_RESTARTS_ALIGNED = 100

Array = NDArray[Any]
Arrays = dict[str, Array]
"""Columns of equal length, by name."""

Recogniser = Callable[[str], bool]
"""Whether a cell names a column that the caller knows. It tells a header from a title."""

Kind = Literal["number", "count", "loss", "flag", "text"]
"""A count is whole. A loss is small, so a mark in it is never one of thousands."""

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BLANKS = frozenset(("", "na", "n/a", "#n/a", "<na>", "null", "none", "?", "tbd"))
_RULE = re.compile(r"[-–—:= ]+")
_NOT_FINITE = frozenset(("nan", "-nan", "#num!", "#div/0!", "diverged"))
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0", "wahr", "vrai", "✓"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0", "falsch", "faux"), False),
}
_FILLER = re.compile(r"[\s_'’]")
_NUMBER = re.compile(r"([+-]?)([\d.,]*\d\.?)(e[+-]?\d+)?([a-z]{0,8}|%)")
_EITHER_MARK = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{2,3})*[.,]\d{3}")
_SIZE_LABEL = re.compile(r"[dl](\d{1,6})")
"""A width or a depth, as in `d512` and `L12`."""
_OTHER_MARK = {".": ",", ",": "."}
_LONGEST_NUMBER = 64
_CELLS_SAMPLED = 500


@dataclass(frozen=True, kw_only=True)
class RawTable:
    name: str
    """What messages call it."""
    headers: Sequence[str]
    blocks: Callable[[Sequence[str], Collection[str]], Iterable[pd.DataFrame]]
    """Given headers, and those of them that are text: their cells, indexed by row number."""
    decimal_mark: str | None = None
    run: str = ""
    """The name of the run, should the table be the history of one."""
    origin: str = ""
    """Tables of one origin may continue each other's runs."""
    is_history: bool = False
    """Whether the format itself says that rows are points along a curve."""
    is_own_format: bool = False
    """Whether isocost named the columns, so that there is no match for a user to check."""
    notes: Sequence[Diagnostic] = ()
    schedule: Callable[[], Mapping[str, float | str]] = dict
    """What the file says of the run's schedule outside its cells, by the names in `columns`."""


def check_size(name: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise messages.table_past_limit(name, limit, what)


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


def table_of_frames(name: str, frames: Sequence[pd.DataFrame], **details: Any) -> RawTable:
    """A table of blocks that are already in memory, and need not share their columns."""

    def blocks(headers: Sequence[str], _text: Collection[str]) -> Iterator[pd.DataFrame]:
        return (frame.reindex(columns=list(headers)) for frame in frames)

    headers = list(dict.fromkeys(header for frame in frames for header in frame.columns))
    check_size(name, len(headers), MAX_COLUMNS, "columns")
    return RawTable(name=name, headers=headers, blocks=blocks, **details)


def table_of_frame(name: str, frame: pd.DataFrame, **details: Any) -> RawTable:
    """Rows are numbered from 1, and a named index counts as columns."""
    if any(level is not None and level not in frame.columns for level in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    frame = frame.set_axis(distinct_headers(frame.columns), axis="columns")
    return table_of_frames(name, [frame.set_axis(pd.RangeIndex(1, len(frame) + 1))], **details)


def table_of_series(
    name: str,
    series: Mapping[str, tuple[Any, Any]],
    constants: Mapping[str, object],
    **details: Any,
) -> RawTable:
    """One run's history, from the steps and values of each thing logged, in the order logged.

    A step that is logged again after a restart gets another row, as it would in a CSV file, so
    that a resume can be told from a reset counter.
    """

    def blocks(headers: Sequence[str], _text: Collection[str]) -> Iterator[pd.DataFrame]:
        logged = [header for header in headers if header in series]
        steps, rows = _align_steps([np.asarray(series[header][0]) for header in logged])
        cells: dict[str, Any] = {"step": steps, **constants}
        for header, own_rows in zip(logged, rows, strict=True):
            values = series[header][1]
            cells[header] = np.full(len(steps), np.nan)
            cells[header][own_rows] = np.where(np.isnan(values), np.inf, values)
        wanted = {header: cells[header] for header in headers}
        yield pd.DataFrame(wanted, index=pd.RangeIndex(1, len(steps) + 1), copy=False)

    headers = list(dict.fromkeys(["step", *series, *constants]))
    return RawTable(name=name, headers=headers, blocks=blocks, is_history=True, **details)


def _align_steps(series: Sequence[Array]) -> tuple[Array, list[Array]]:
    """The step of each row, and the rows of each series' points. A restart begins new rows."""
    steps = np.sort(np.concatenate(series or [np.empty(0)]))
    steps = steps[np.diff(steps, prepend=-1) != 0]
    rows = [steps.searchsorted(each) for each in series]
    restarts = max((each[1:][each[1:] < each[:-1]] for each in series), key=len, default=steps)
    if not len(restarts):
        return steps, rows
    for own_rows, own_steps in zip(rows, series, strict=True):
        own_rows += len(steps) * _attempts(own_steps, restarts)
    used = np.unique(np.concatenate(rows))
    return steps[used % len(steps)], [used.searchsorted(each) for each in rows]


def _attempts(steps: Array, restarts: Array) -> Array:
    """How many of the run's `restarts`, given by their first steps, came before each point.

    A series that is seldom logged does not show a resume that goes back only a few steps. Each
    restart that it does show is taken to be the nearest one, in order.
    """
    goes_back = np.diff(steps, prepend=-np.inf) < 0
    shown, own = steps[goes_back], np.cumsum(goes_back)
    if len(shown) == len(restarts) or len(restarts) > _MOST_RESTARTS_ALIGNED:
        return own
    attempts, matched = np.zeros_like(own), 0
    for place, restart in enumerate(restarts):
        to_spare = (len(restarts) - place) - (len(shown) - matched)
        candidates = restarts[place : place + to_spare + 1]
        if matched < len(shown) and np.abs(candidates - shown[matched]).argmin() == 0:
            matched += 1
            attempts[own >= matched] = place + 1
        else:
            attempts[(own == matched) & (steps >= restart)] = place + 1
    return attempts


# Text files


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str
    encoding: str
    head: str
    """The start of the text, which is enough to tell its format."""

    def open(self) -> TextIO:
        return self.path.open(encoding=self.encoding, errors="replace")

    def blocks(self) -> Iterator[str]:
        """The text, a few megabytes of whole lines at a time."""
        with self.open() as stream:
            while block := stream.read(_BLOCK_CHARACTERS):
                rest = stream.readline(MAX_LINE_CHARACTERS + 1)
                check_size(self.name, len(rest), MAX_LINE_CHARACTERS, "characters in a line")
                yield block + rest


def plain_text(text: str) -> str:
    """Console output without colour codes or no-break spaces."""
    text = text.replace("\xa0", " ")
    return _COLOUR_CODE.sub("", text) if "\x1b" in text else text


def open_text(path: Path, name: str) -> TextFile:
    with path.open("rb") as stream:
        start = stream.read(_HEAD_BYTES)
        if path.stat().st_size > MAX_ROWS:
            blocks = chain([start], iter(lambda: stream.read(_HEAD_BYTES), b""))
            for lines in accumulate(block.count(b"\n") for block in blocks):
                check_size(name, lines, MAX_ROWS, "lines")
    # Colour codes and a progress bar's backspaces would pass for signs of a binary file.
    encoding = text_encoding(start.replace(b"\x1b", b" ").replace(b"\b", b" "), name)
    head = start.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    if not head.strip():
        raise messages.table_file_empty(name)
    return TextFile(path, name, encoding, head)


# Cells


def _parts(text: str) -> re.Match[str] | None:
    bare = _FILLER.sub("", unicodedata.normalize("NFKC", text)).replace("−", "-").lower()
    return _NUMBER.fullmatch(bare) if len(bare) <= _LONGEST_NUMBER else None


def _own_mark(digits: str, exponent: str | None) -> str | None:
    """The decimal mark that a number shows by itself: none in `12` or `1,234`."""
    marks = [each for each in digits if each in _OTHER_MARK]
    if not marks or (not exponent and _EITHER_MARK.fullmatch(digits)):
        return None
    if marks.count(marks[-1]) == 1:
        return marks[-1]
    return _OTHER_MARK[marks[-1]] if _GROUPED.fullmatch(digits) else None


def decimal_mark(cells: Iterable[object]) -> str | None:
    """The decimal mark that these cells agree on, if any shows one."""
    texts = (cell for cell in cells if isinstance(cell, str) and ("," in cell or "." in cell))
    numbers = (match for text in texts if (match := _parts(text)))
    marks = {_own_mark(match[2], match[3]) for match in numbers} - {None}
    return marks.pop() if len(marks) == 1 else None


def _written_number(text: str, kind: Kind, mark: str | None, unit: float) -> float:
    word = text.strip().lower()
    if word in _BLANKS or _RULE.fullmatch(word):
        return math.nan
    if word in _NOT_FINITE:
        return math.inf
    if kind == "count" and (label := _SIZE_LABEL.fullmatch(word)):
        return float(label[1])
    if not (match := _parts(text)):
        raise messages.cell_not_a_number()
    sign, digits, exponent, suffix = match.groups()
    mark = _own_mark(digits, exponent) or mark
    if _EITHER_MARK.fullmatch(digits):
        if kind == "loss":
            mark = "," if "," in digits else "."
        elif mark is None and "," in digits and kind != "count":
            raise messages.cell_with_ambiguous_comma()
    whole, _, fraction = digits.partition(mark or ".")
    is_sound = f"0{whole}".isdecimal() or _GROUPED.fullmatch(whole)
    if not (is_sound and f"0{fraction}".isdecimal()):
        raise messages.cell_badly_grouped()
    plain = f"{re.sub('[.,]', '', whole) or 0}.{fraction or 0}{exponent or ''}"
    if suffix in ("", "%"):
        return float(sign + plain) * (0.01 if suffix else unit)
    try:
        return parse_quantity(sign + plain + suffix, "", allow_zero=True)
    except InputError as error:
        raise messages.cell_with_unknown_suffix() from error


def _number_reader(kind: Kind, mark: str | None, unit: float) -> Callable[[Any], float]:
    decimal = mark or "."
    grouping = _OTHER_MARK[decimal]

    def read(cell: Any) -> float:
        try:
            if not isinstance(cell, str):
                return float(str(cell)) * unit
            if grouping not in cell:
                number = float(cell.replace(decimal, "."))
                return math.inf if math.isnan(number) else number * unit
        except ValueError:
            pass
        return _written_number(str(cell), kind, mark, unit)

    return read


def _flag(cell: Any) -> bool | None:
    word = str(cell).strip().lower()
    if word in _BLANKS or word == "nan" or _RULE.fullmatch(word):
        return None
    if word not in _FLAGS:
        raise messages.cell_not_a_flag()
    return _FLAGS[word]


def _text(cell: Any) -> str | None:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    text = unicodedata.normalize("NFC", str(cell).strip())
    return unguarded(text) or None


def read_cells(
    cells: "pd.Series[Any]", kind: Kind, mark: str | None, unit: float = 1
) -> tuple[Array, dict[int, Diagnostic]]:
    """The values, and what is wrong at each position that has none.

    A blank is NaN or None. A cell that says `nan` is infinite, which keeps the two apart.
    """
    is_number = kind not in ("flag", "text")
    faults: dict[int, Diagnostic] = {}
    if is_number and cells.dtype.kind in "fiu":
        values = cells.to_numpy(float, na_value=np.nan) * unit
    else:
        values, faults = _read_distinct(cells, kind, mark, unit)
    if kind == "count":
        broken = np.flatnonzero(np.isfinite(values) & (values != np.rint(values)))
        faults |= dict.fromkeys(broken[:1].tolist(), messages.cell_not_whole())
    return values, faults


def _read_distinct(
    cells: "pd.Series[Any]", kind: Kind, mark: str | None, unit: float
) -> tuple[Array, dict[int, Diagnostic]]:
    try:
        codes, index = pd.factorize(cells)
    except TypeError:
        codes, index = pd.factorize(cells.map(str, na_action="ignore"))
    distinct = index.tolist()
    read: Callable[[Any], object]
    if kind in ("flag", "text"):
        read, blank = _flag if kind == "flag" else _text, None
    else:
        mark = decimal_mark(distinct[:_CELLS_SAMPLED]) or mark
        read, blank = _number_reader(kind, mark, unit), math.nan
    values = []
    problems: dict[int, Any] = {}
    for code, cell in enumerate(distinct):
        try:
            values.append(read(cell))
        except CellError as error:
            values.append(blank)
            problems[code] = error.diagnostic
    wrong = np.flatnonzero(np.isin(codes, list(problems))).tolist() if problems else []
    # A missing cell has the code -1, and so takes the last value.
    table = np.array([*values, blank], dtype=object if blank is None else float)
    return table[codes], {position: problems[codes[position]] for position in wrong}
