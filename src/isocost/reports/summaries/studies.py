"""A study in words and tables."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from isocost.messages import option
from isocost.reports.summaries.training import params_cell
from isocost.results import Facts, Notes, Summary, Table
from isocost.units import (
    SECONDS_PER_HOUR,
    format_count,
    format_dollars,
    format_hours,
    format_loss,
    format_scientific,
)

if TYPE_CHECKING:
    from isocost.studies.result import RunTotals, StudyResult
    from isocost.studies.tasks import TunedLr

_PARTS = {
    "sweep": "learning-rate sweep",
    "main": "main runs",
    "check": "checks",
    "bench": "timings",
}


def study_summary(result: StudyResult) -> Summary:
    findings = [each for each in (result.fit, result.comparison, result.calibration) if each]
    return Summary(
        _headline(result),
        [
            Notes("Findings", [each.summary().headline for each in findings]),
            _checks_table(result),
            _plan_table(result) if result.status == "planned" else _runs_table(result),
            _parts_table(result),
            Facts("Learning rates", [(each.shape, _tuned_lr(each)) for each in result.rates]),
            Notes("Files", [str(file) for file in result.files]),
            Notes("Assumptions", result.notes),
        ],
    )


def _headline(result: StudyResult) -> str:
    left = result.remaining
    if result.status == "planned":
        if not left.runs:
            return "Every run has ended, so there is nothing left to pay for."
        return f"{left.runs} runs to make on {result.gpu}: {_totals(left)}."
    counts = Counter(run.status for run in result.runs if run.role != "bench")
    outcomes = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    used = f"{_device_time(result.spent_gpu_hours)} on {result.gpu}"
    if result.spent is not None:
        used += f", {format_dollars(result.spent)}"
    if result.status == "finished":
        return f"The study is complete. Runs: {outcomes}. It used {used}."
    if result.status == "capped":
        return (
            f"The study stopped at its budget of {format_dollars(result.budget or 0)}. Runs: "
            f"{outcomes}. It used {used}. Raise {option('budget')} to go on from where it stopped."
        )
    return f"The study is not complete. Runs: {outcomes}. It used {used}. Launch it again to retry."


def _plan_table(result: StudyResult) -> Table:
    rows = [
        (
            run.name,
            params_cell(run.params, run.active_params),
            format_count(run.tokens) if run.role != "bench" else "",
            format_count(run.own_tokens) if run.role != "bench" else "",
            str(run.gpus),
            format_hours(run.hours.value) if run.hours else "n/a",
            format_dollars(run.cost.value) if run.cost else "n/a",
            run.status,
        )
        for run in result.runs
    ]
    columns = ["run", "params", "tokens", "to train", "GPUs", "time", "cost", "status"]
    return Table("Runs", columns, rows)


def _runs_table(result: StudyResult) -> Table:
    rows = [
        (
            run.name,
            params_cell(run.params, run.active_params),
            format_count(run.tokens),
            format_scientific(run.lr) if run.lr else "",
            format_loss(run.loss) if run.loss else run.status,
        )
        for run in result.runs
        if run.role != "bench"
    ]
    return Table("Runs", ["run", "params", "tokens", "learning rate", "loss"], rows)


def _parts_table(result: StudyResult) -> Table:
    rows = [
        (_PARTS[role], str(part.runs), _totals(part))
        for role, part in result.parts.items()
        if result.status == "planned"
    ]
    return Table("The whole study", ["part", "runs", "predicted"], rows)


def _checks_table(result: StudyResult) -> Table:
    def clock(seconds: float) -> str:
        return format_hours(seconds / SECONDS_PER_HOUR)

    rows = []
    for check in result.checks:
        name = f"{check.name}, {check.compute_ratio:.2g}× the largest"
        pairs = [
            ("loss", check.forecast_loss, check.loss, format_loss),
            ("time", check.forecast_seconds, check.training_seconds, clock),
        ]
        rows += [
            (name, what, forecast.format(show), show(real), f"{forecast.value / real - 1:+.1%}")
            for what, forecast, real, show in pairs
            if forecast and real
        ]
    return Table("Checks", ["run", "", "forecast", "measured", "miss"], rows)


def _device_time(hours: float) -> str:
    return f"{format_count(hours)} device-hours" if hours >= 1 else format_hours(hours)


def _totals(part: RunTotals) -> str:
    amounts = [
        part.cost and part.cost.format(format_dollars),
        part.gpu_hours and _device_time(part.gpu_hours.value),
        part.flops and f"{format_scientific(part.flops, 2)} FLOPs",
    ]
    return ", ".join(str(each) for each in amounts if each)


def _tuned_lr(tuned: TunedLr) -> str:
    tried = " to ".join(format_scientific(lr) for lr in (min(tuned.tried), max(tuned.tried)))
    return f"{format_scientific(tuned.rate)}, from {len(tuned.tried)} rates of {tried}"
