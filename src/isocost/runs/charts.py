"""Weights & Biases chart exports, which have a column for each run and metric."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from isocost.runs.columns import Match
from isocost.runs.sheet import Sheet, sheet_of_frames
from isocost.runs.tables import read_columns

_JOINT = " - "


def is_chart(sheet: Sheet) -> bool:
    series = [header for header in sheet.headers[1:] if header]
    return bool(series) and all(_JOINT in header for header in series)


def unstack_chart(sheet: Sheet) -> Sheet:
    """The same points with a row for each run and step."""
    axis, *series = (it for it in sheet.headers if it and not it.endswith(("__MIN", "__MAX")))
    matches = {axis: Match(axis, "number")} | {it: Match(it, "number") for it in series}
    cells, _ = read_columns(sheet, matches)
    runs: dict[str, dict[str, str]] = {}
    for header in series:
        run, _, metric = header.rpartition(_JOINT)
        runs.setdefault(run, {})[metric] = header
    logged = {
        run: np.flatnonzero(~np.isnan([cells[header] for header in metrics.values()]).all(axis=0))
        for run, metrics in runs.items()
    }
    spans = sorted((min(at), max(at)) for rows in logged.values() if len(at := cells[axis][rows]))
    # Runs of their own would each begin near step zero.
    are_restarts = len(spans) > 1 and all(end < start for (_, end), (start, _) in pairwise(spans))
    frames = [
        pd.DataFrame(
            {metric: cells[header][rows] for metric, header in ({axis: axis} | runs[run]).items()}
            | ({} if are_restarts else {"run": run}),
            index=cells["row"][rows],
        )
        # The newest run comes first, and must be read last to win where restarts overlap.
        for run, rows in reversed(logged.items())
    ]
    note = f"{sheet.name} was read as a Weights & Biases chart export."
    if are_restarts:
        note += f" Its {len(spans)} series follow one another, so they are restarts of one run."
    unstacked = sheet_of_frames(sheet.name, [pd.concat(frames)], notes=[*sheet.notes, note])
    return replace(unstacked, run=sheet.run, origin=sheet.origin, is_history=True)
