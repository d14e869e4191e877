"""From a table of runs to each task's checked losses and accuracies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from isocost.errors import InputError, unknown_name
from isocost.shapes.arrays import FloatArray

if TYPE_CHECKING:
    from pandas import DataFrame

    from isocost.runs.run_table import RunTable


@dataclass(frozen=True)
class Scores:
    """One task, with an entry for each run."""

    name: str
    chance: float | None
    params: FloatArray
    tokens: FloatArray
    loss: FloatArray
    accuracy: FloatArray


def only_tasks(table: "RunTable", wanted: Sequence[str]) -> "RunTable":
    """The rows of those tasks, named in any letter case; or all rows if none is named."""
    if not wanted:
        return table
    if "task" not in table.points:
        raise InputError("The table has no `task` column, so it holds one task. Drop --task.")
    names = table.points["task"].str.lower()
    for name in wanted:
        if not names.eq(name.lower()).any():
            raise unknown_name("task", name, table.points["task"].dropna().unique())
    return replace(table, points=table.points[names.isin([name.lower() for name in wanted])])


def read_scores(table: "RunTable", chance: float | None) -> list[Scores]:
    """`chance` overrides the table's. A table with no task column holds one task."""
    ends = table.finals().dropna(subset="loss")[["run", "tokens"]]
    columns = ["row", "task", "params", "tokens", "loss", "accuracy", "chance"]
    rows = table.points.merge(ends).reindex(columns=columns)
    in_percent = bool((rows["accuracy"] > 1).any())
    by_task = rows.groupby(rows["task"].astype(object).fillna("the task"), sort=False)
    return [_scores(str(name), part, chance, in_percent) for name, part in by_task]


def _scores(name: str, rows: "DataFrame", chance: float | None, table_in_percent: bool) -> Scores:
    for column in ("accuracy", "chance"):
        if len(wrong := rows[(rows[column] < 0) | (rows[column] > 100)]):
            raise InputError(
                f"Row {wrong['row'].iloc[0]} has {column} {wrong[column].iloc[0]:g}. "
                "Give a fraction from 0 to 1, or a percentage."
            )
    rows = rows[np.isfinite(rows["loss"]) & (rows["loss"] > 0) & rows["accuracy"].notna()]
    if chance is None and rows["chance"].notna().any():
        chance = float(rows["chance"].median())
        chance = chance / 100 if chance > 1 else chance
    accuracy = rows["accuracy"].to_numpy(float) / (100 if table_in_percent else 1)
    if chance and len(rows) and (far_below := accuracy < chance / 10).any() and table_in_percent:
        odd = rows[far_below if far_below.mean() < 0.5 else ~far_below]
        raise InputError(
            f"The accuracies mix fractions and percentages: see {name} in row "
            f"{(odd if len(odd) else rows)['row'].iloc[0]}. Give them all in one unit."
        )
    params, tokens, loss = (rows[each].to_numpy(float) for each in ("params", "tokens", "loss"))
    return Scores(name, chance, params, tokens, loss, accuracy)
