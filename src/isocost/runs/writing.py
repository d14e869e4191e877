"""CSV that we read back unchanged, and in which a spreadsheet runs no formula."""

import csv
import io
import re
from collections.abc import Iterable

_FORMULA = re.compile(r"'*[=+\-@]")
"""How text starts if a spreadsheet would run it, or if it looks as though it were guarded."""


def unguarded(text: str) -> str:
    """Text without the quote that `csv_rows` puts before a formula."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _written(cell: object) -> str:
    if isinstance(cell, str):
        # A bare carriage return would go unquoted, and start a row.
        text = cell.replace("\r", "\n")
        return f"'{text.lstrip()}" if _FORMULA.match(text.lstrip()) else text
    if cell is None or cell != cell:
        return ""
    return str(cell).lower() if isinstance(cell, bool) else str(cell).removesuffix(".0")


def csv_rows(columns: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    """None and NaN are written as blank cells."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_written, columns))
    writer.writerows(map(_written, row) for row in rows)
    return text.getvalue()
