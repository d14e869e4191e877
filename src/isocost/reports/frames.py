"""Each result as a tidy DataFrame of numbers, with a row for each thing that it is about."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from math import nan
from pathlib import Path
from typing import Any

import pandas as pd

from isocost.estimate import Estimate
from isocost.laws.variables import SPARSITY
from isocost.results import Result

_NOT_COLUMNS = {"command", "speed_command", "alternatives", "exported", "loss_basis", "request"}


def _fitted_runs(fit: Any) -> pd.DataFrame:
    """The runs that the law was fitted on. A residual is measured over fitted loss, less 1."""
    runs = fit.runs
    losses = {"loss": runs.sample.loss, "fitted_loss": runs.fitted, "residual": runs.residuals}
    frame = pd.DataFrame({"name": runs.names, **runs.sample.runs, **losses})
    if SPARSITY in frame:
        frame.insert(2, "active_params", frame["params"])
        frame["params"] *= frame[SPARSITY]
    return frame


def _learning_rates(rates: Any) -> pd.DataFrame:
    """The best of each sweep, then the advice for the run that was asked about."""
    rows = [{"kind": "sweep", **dict(_cells(sweep))} for sweep in rates.sweeps]
    if rates.advice:
        rows.append({"kind": "advice", **dict(_cells(rates.advice))})
    return _frame(rows)


def _one_row(result: Result) -> pd.DataFrame:
    return _frame([result])


def _rows_of(name: str) -> Callable[[Result], pd.DataFrame]:
    return lambda result: _frame(getattr(result, name))


_FRAMED_BY: dict[str, Callable[[Any], pd.DataFrame]] = {
    "ModelCount": _one_row,
    "MatchedShapes": _rows_of("shapes"),
    "RunListing": _rows_of("runs"),
    "Fit": _fitted_runs,
    "Predictions": _rows_of("predictions"),
    "Rates": _learning_rates,
    "Tasks": _rows_of("tasks"),
    "ModelSpeeds": _rows_of("rows"),
    "TableSpeeds": _rows_of("rows"),
    "Calibration": _rows_of("rows"),
    "ServedModel": _rows_of("rows"),
    "ServedTable": _rows_of("rows"),
    "ServingCalibration": _rows_of("rows"),
    "GpuList": _rows_of("gpus"),
    "Plan": _one_row,
    "PricedPlan": _one_row,
    "GroupPlans": _rows_of("plans"),
    "NextRuns": _rows_of("runs"),
    "Comparison": _rows_of("shapes"),
    "Tracking": _rows_of("runs"),
    "PreparedCorpus": _one_row,
    "TrainedRun": _one_row,
    "Benchmark": _rows_of("rows"),
    "StudyResult": _rows_of("runs"),
}


def to_frame(result: Result) -> pd.DataFrame:
    return _FRAMED_BY[type(result).__name__](result)


def _frame(records: Iterable[Any]) -> pd.DataFrame:
    frame = pd.DataFrame([dict(_cells(record)) for record in records])
    return frame[sorted(frame, key=lambda column: column != "name")]


def _members(record: Any) -> Iterator[tuple[str, Any]]:
    """A missing number or estimate keeps its columns, and a missing record has none."""
    for item in fields(record):
        if not item.metadata.get("json", True) or item.name in _NOT_COLUMNS:
            continue
        member, hint = getattr(record, item.name), str(item.type)
        if member is not None or re.match("float|int|bool|str", hint):
            yield item.name, member
        elif "Estimate" in hint:
            yield item.name, Estimate(nan)


def _cells(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """A record's columns: its JSON keys, nested ones joined by `_`. Lists are left out."""
    if isinstance(value, Estimate):
        yield from _cells({"": value.value, "low": value.low, "high": value.high}, name)
    elif is_dataclass(value):
        yield from _cells(dict(_members(value)), name)
    elif hasattr(value, "model_dump"):
        yield from _cells(value.model_dump(), name)
    elif isinstance(value, Mapping):
        for key, member in value.items():
            yield from _cells(member, re.sub(r"\W", "_", f"{name}_{key}").strip("_"))
    elif isinstance(value, Path):
        yield name, str(value)
    elif value is None:
        yield name, nan
    elif not isinstance(value, tuple | list | set | frozenset):
        yield name, value
