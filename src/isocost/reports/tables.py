"""A summary's table as CSV, with its quantities as numbers to the digits that are shown.

`$200k ($140k to $290k)` becomes 200000, 140000 and 290000 dollars. Durations are in hours, and
percentages are shares of 1. `Result.to_frame` has the unrounded numbers.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from isocost.arguments import parse_hours, parse_quantity
from isocost.files import FilePath, csv_rows, write_output
from isocost.results import Facts, Table

_NUMBER = r"(?:[+-]?\$?\d(?:[\d,]{,30}\d)?(?:\.\d+)?(?:e[+-]?\d\d?)?[kMBT%]?|∞)"
_TIME = r"weeks|days|hours|h|minutes|min|seconds|s"
_UNIT = rf"(?: ({_TIME}|ms|GB|tokens/s|tokens|FLOPs|GPU-hours)\b)?"
_QUANTITY = re.compile(
    rf"({_NUMBER}){_UNIT}(?: \(({_NUMBER}){_UNIT} to ({_NUMBER}){_UNIT}\){_UNIT})?"
    r"(?![\w.-]|,\d| to )"
)
_BLANKS = ("", "-", "n/a")
_NAMES = ("run", "name", "shape", "task", "group", "phase")
"""Columns of users' own names, such as 70M, which stay text."""


class Quantity(NamedTuple):
    value: float
    low: float | None
    high: float | None
    unit: str


@dataclass(frozen=True)
class CsvTable(Table):
    """`rows` are as they are shown."""

    are_facts: bool = False

    @classmethod
    def of(cls, section: Table | Facts) -> "CsvTable":
        if isinstance(section, Facts):
            return cls(section.title, ("item", "value"), section.rows, are_facts=True)
        return cls(section.title, section.columns, section.rows)

    def to_csv(self) -> str:
        """Facts, whose units differ by row, keep their wording in a last column."""
        if self.are_facts:
            rows = [(item, *(_leading(text) or [None] * 4), text) for item, text in self.rows]
            return csv_rows(("item", *Quantity._fields, "text"), rows)
        cells = zip(*self.rows, strict=True)
        columns = [it for each in zip(self.columns, cells, strict=False) for it in _split(*each)]
        return csv_rows((name for name, _ in columns), zip(*(it for _, it in columns), strict=True))

    def save(self, path: FilePath) -> None:
        write_output(path, self.to_csv())


def _split(name: str, cells: Sequence[str]) -> Iterator[tuple[str, Sequence[object]]]:
    """A column of quantities as its values, its intervals' ends, and any text that says more."""
    found = [None if name in _NAMES else _leading(cell) for cell in cells]
    units = {it.unit for it in found if it}
    if not units or 2 * sum(map(bool, found)) < sum(cell not in _BLANKS for cell in cells):
        yield name, cells
        return
    values, lows, highs, each_unit = zip(*(it or [None] * 4 for it in found), strict=True)
    unit = f" ({min(units)})" if len(units) == 1 and min(units) not in name else ""
    yield name + unit, values
    if any(low is not None for low in lows):
        yield from ((f"{name} low{unit}", lows), (f"{name} high{unit}", highs))
    if len(units) > 1:
        yield f"{name} unit", each_unit
    if not all(cell in _BLANKS or _QUANTITY.fullmatch(cell) for cell in cells):
        yield f"{name} text", cells


def _leading(text: str) -> Quantity | None:
    """The quantity that the text starts with, unless that only counts the next word."""
    match = _QUANTITY.match(text)
    if not match:
        return None
    value, unit, low, low_unit, high, high_unit, last_unit = match.groups()
    unit = unit or last_unit or ""
    is_whole = unit or low or "$" in value or not re.match(r" [\w×]", text[match.end() :])
    if not is_whole:
        return None
    high_unit = high_unit or unit
    ends = [_number(low, low_unit or high_unit), _number(high, high_unit)] if low else [None] * 2
    if re.fullmatch(_TIME, unit):
        return Quantity(_number(value, unit), ends[0], ends[1], "hours")
    kind = "dollars" if "$" in value else "share" if "%" in value else unit
    return Quantity(_number(value, unit), ends[0], ends[1], kind)


def _number(text: str, unit: str) -> float:
    if text == "∞":
        return float("inf")
    number = parse_quantity(text.strip("+-%").replace(",", ""), text, allow_zero=True)
    number *= parse_hours(f"1{unit}", unit) if re.fullmatch(_TIME, unit) else 1
    number *= 0.01 if text.endswith("%") else 1
    return float(f"{-number if text.startswith('-') else number:.12g}")
