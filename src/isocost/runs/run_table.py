"""The checked table of runs that every command works from."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from isocost.runs.vocabulary import SHAPE_COLUMNS
from isocost.shapes.shape import Shape, make_shape


@dataclass(frozen=True)
class Skipped:
    row: int
    run: str
    reason: str


@dataclass(frozen=True)
class RunTable:
    points: pd.DataFrame
    """A row for each logged point. A run's rows are together and in order of training."""
    notes: tuple[str, ...] = ()
    """How the files were read."""
    warnings: tuple[str, ...] = ()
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


def last_rows(runs: Any) -> Any:
    """The position of each run's last row, where a run's rows are together."""
    return np.flatnonzero(np.append(runs[1:] != runs[:-1], True)[: len(runs)])


def row_shape(row: Any) -> Shape | None:
    """The shape in a row of `points`, with the usual choice for each size that it leaves out."""
    sizes: dict[str, Any] = {}
    for column in SHAPE_COLUMNS:
        value = row.get(column.name)
        if value is not None and not math.isnan(value):
            sizes[column.name] = bool(value) if column.kind == "flag" else int(value)
    if "experts" not in sizes:
        sizes.pop("top_k", None)  # It is then a setting of sampling.
    return make_shape(**sizes) if {"width", "layers"} <= sizes.keys() else None
