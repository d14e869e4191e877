"""Any table read as typed columns, and any DataFrame written as CSV."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from isocost.errors import InputError
from isocost.runs.cells import FORMULA, read_cells
from isocost.runs.columns import Column as Column
from isocost.runs.columns import (
    ColumnError,
    Match,
    describe_matches,
    is_known,
    listed,
    match_columns,
)
from isocost.runs.formats.opening import open_sheet
from isocost.runs.options import TableSource as TableSource
from isocost.runs.sheet import MAX_ROWS, Array, Arrays, NoTableError, Sheet, check_size

_SUMMARY = re.compile(r"(grand )?(totals?|sum|average|mean|median):?", re.IGNORECASE)


@dataclass(frozen=True)
class TypedTable:
    name: str
    frame: pd.DataFrame
    """`row`, the row's number in the file, and every column that was asked for."""
    headers: Mapping[str, str]
    """The header as written, for each column that the table has."""
    notes: tuple[str, ...]
    counts: frozenset[str]

    def records(self) -> list[dict[str, Any]]:
        """A dictionary for each row, without its blank cells."""
        columns = {name: self.frame[name].tolist() for name in ("row", *self.headers)}
        return [
            {
                name: int(cell) if name in self.counts else cell
                for name, cell in zip(columns, row, strict=True)
                if cell is not None and cell == cell
            }
            for row in zip(*columns.values(), strict=True)
        ]


def read_table(source: TableSource, columns: Sequence[Column]) -> TypedTable:
    """Read the given columns from a table in any format. Other columns are ignored."""
    sheet = open_sheet(source, partial(is_known, columns))
    matches = match_columns(columns, sheet.headers, sheet.name, {})
    absent = [each.name for each in columns if each.required and each.name not in matches]
    if absent or not matches:
        raise InputError(
            f"{sheet.name} has no column for {listed(absent or (it.name for it in columns))}. "
            f"Its columns are: {listed(sheet.headers)}. Add or rename one."
        )
    found = read_columns(sheet, matches)
    arrays = {"row": found["row"]}
    for column in columns:
        blank = None if column.kind in ("flag", "text") else np.nan
        values = found[column.name] if column.name in found else np.full(len(found["row"]), blank)
        arrays[column.name] = values if blank is None else finite_or_nan(values)
    renamed = describe_matches(matches)
    return TypedTable(
        name=sheet.name,
        frame=frame_of(arrays),
        headers={name: match.header for name, match in matches.items()},
        notes=(*sheet.notes, *[f"In {sheet.name}, {', '.join(renamed)}."] * bool(renamed)),
        counts=frozenset(column.name for column in columns if column.kind == "count"),
    )


def finite_or_nan(values: Array) -> Array:
    return np.where(np.isfinite(values), values, np.nan)


def frame_of(arrays: Arrays) -> pd.DataFrame:
    """A DataFrame over the same memory, in which text stays Python objects."""
    columns = {
        name: pd.Series(values, dtype=object, copy=False) if values.dtype == object else values
        for name, values in arrays.items()
    }
    return pd.DataFrame(columns, copy=False)


def read_columns(sheet: Sheet, matches: Mapping[str, Match]) -> Arrays:
    """`row` and the matched columns, without empty rows, remarks, totals and repeated headers."""
    headers = list(dict.fromkeys(match.header for match in matches.values()))
    text = {match.header for match in matches.values() if match.kind == "text"}
    arrays: Arrays = {}
    count = 0
    for block in sheet.blocks(headers, text):
        typed = _read_block(sheet, block, matches)
        start, count = count, count + len(typed["row"])
        check_size(sheet.name, count, MAX_ROWS, "rows")
        for name, values in typed.items():
            # Growing in place spares the second copy that joining the blocks would need.
            arrays.setdefault(name, np.empty(0, values.dtype)).resize(count, refcheck=False)
            arrays[name][start:] = values
    if not count:
        raise NoTableError(f"{sheet.name} has no rows of values. Check the file.")
    return arrays


def _read_block(sheet: Sheet, block: pd.DataFrame, matches: Mapping[str, Match]) -> Arrays:
    arrays, faults = {"row": block.index.to_numpy(np.int64)}, {}
    has_value = np.zeros(len(block), bool)
    has_number = np.zeros(len(block), bool)
    for name, match in matches.items():
        values, faults[name] = read_cells(
            block[match.header], match.kind, sheet.decimal_mark, match.unit
        )
        arrays[name] = values
        present = ~pd.isna(values)
        has_value |= present
        if values.dtype != object:
            has_number |= present
    wanted = has_value
    if has_number.any():
        wanted = _without_remarks(block, has_number)
    for name, problems in faults.items():
        for position, problem in problems.items():
            if wanted[position] or not has_value.any():
                header = matches[name].header
                raise ColumnError(
                    name,
                    f"In {sheet.name}, row {arrays['row'][position]}, {header} is "
                    f"{str(block[header].iloc[position])[:60]!r}, {problem}.",
                )
    return arrays if wanted.all() else {name: values[wanted] for name, values in arrays.items()}


def _without_remarks(block: pd.DataFrame, has_number: Array) -> Array:
    """The rows that are data. A remark fills one cell, and a total is among the last rows."""
    wanted = has_number.copy()
    doubtful = np.union1d(np.flatnonzero(~has_number), np.flatnonzero(has_number)[-3:])
    cells = block.iloc[doubtful].to_numpy(object)
    for position, row in zip(doubtful, cells, strict=True):
        written = [str(cell).strip() for cell in row if not pd.isna(cell) and str(cell).strip()]
        if has_number[position]:
            wanted[position] = not any(map(_SUMMARY.fullmatch, written))
        else:
            is_remark = len(written) < 2 or written[0].startswith("#")
            is_header = sum(cell.lstrip("\ufeff") in block.columns for cell in written) > 1
            is_rule = not any(character.isalnum() for character in "".join(written))
            wanted[position] = not (is_remark or is_header or is_rule)
    return wanted


def _written(cell: Any) -> str:
    if isinstance(cell, str):
        return f"'{cell}" if FORMULA.match(cell) else cell
    if pd.isna(cell):
        return ""
    if isinstance(cell, bool | np.bool_):
        return str(cell).lower()
    return str(cell).removesuffix(".0")


def csv_text(frame: pd.DataFrame) -> str:
    """CSV that `read_table` reads back unchanged, and in which a spreadsheet runs no formula."""
    cells = pd.DataFrame(frame.to_numpy(object), dtype=object).map(_written)
    return cells.to_csv(index=False, header=list(map(_written, frame.columns)), lineterminator="\n")
