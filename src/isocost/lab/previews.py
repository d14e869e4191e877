"""How an uploaded table was read, so that its owner can settle what the reader could not."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from isocost.errors import IsocostError
from isocost.lab.questions import Question
from isocost.results import Summary
from isocost.runs.columns import is_run_header
from isocost.runs.formats import open_table

ROLES = ("loss", "params", "tokens", "flops", "step", "run", "shape")
"""What a column can be named as above its cells. The controls take any other name too."""

_ROWS_SHOWN, _MOST_COLUMNS, _LONGEST_CELL = 6, 200, 30
_HEADS_KEPT = 8


@dataclass(frozen=True)
class Preview:
    label: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    roles: Mapping[str, str]
    """By header, for those that the settings name."""
    reading: Summary | None
    """The runs that were found, where they help to explain a refusal."""
    all_roles: Sequence[str] = ROLES


def preview(question: Question, *, refused: bool = False) -> Preview | None:
    """Of the first table in use. None for any other file."""
    tables = [it for it in question.files(question.view.runs or "") if it.kind == "runs"]
    reading = None
    if not tables:
        return None
    if refused:
        with suppress(IsocostError):
            reading = question.reading().summary()
    try:
        return Preview(tables[0].label, *_head(tables[0].path), _roles(question), reading)
    except IsocostError:
        return None


def _roles(question: Question) -> dict[str, str]:
    pairs = (it.partition("=") for it in question.settings.get("column", ()))
    return {header: role for role, _, header in pairs} | {question.value("loss_column"): "loss"}


@lru_cache(_HEADS_KEPT)
def _head(path: Path) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
    table = open_table(path, is_run_header)
    headers = [it for it in table.headers if it][:_MOST_COLUMNS]
    for block in table.blocks(headers, ()):
        cells = block[headers].head(_ROWS_SHOWN).astype(object).fillna("").to_numpy().tolist()
        return headers, [
            [str(cell).removesuffix(".0")[:_LONGEST_CELL] for cell in row] for row in cells
        ]
    return headers, []
