"""From a table of runs to each task's checked losses and accuracies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from isocost.errors import InputError, unknown_name
from isocost.runs.options import DataFrame
from isocost.shapes.arrays import FloatArray

if TYPE_CHECKING:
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


def read_scores(table: "RunTable", wanted: Sequence[str], chance: float | None) -> list[Scores]:
    """`chance` overrides the table's. A table with no task column holds one task."""
    finals = table.finals().dropna(subset="loss")
    finals = table.points.merge(finals[["run", "tokens"]])
    rows = finals.reindex(columns=["row", "task", "params", "tokens", "loss", "accuracy", "chance"])
    rows["task"] = rows["task"].astype(object).fillna("the task")
    by_name = {str(name): part for name, part in rows.groupby("task", sort=False)}
    by_lower_case = {name.lower(): name for name in by_name}
    for name in wanted:
        if name.lower() not in by_lower_case:
            raise unknown_name("task", name, by_name)
    names = dict.fromkeys(by_lower_case[name.lower()] for name in wanted) or by_name
    in_percent = bool((rows["accuracy"] > 1).any())
    return [_scores(name, by_name[name], chance, in_percent) for name in names]


def _scores(name: str, rows: DataFrame, chance: float | None, table_in_percent: bool) -> Scores:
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
