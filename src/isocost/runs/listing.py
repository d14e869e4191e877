"""What `runs` shows: each run as it was read."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from isocost.results import EVIDENCE, Notes, Result, Summary, Table
from isocost.units import format_count, format_loss

if TYPE_CHECKING:
    from isocost.runs.run_table import RunTable

_RUNS_SHOWN = 40


@dataclass(frozen=True, slots=True)
class RunSummary:
    """A run at its last point. What the file does not give is None."""

    name: str
    params: float | None
    tokens: float | None
    loss: float | None
    points: int
    step: float | None
    status: Literal["finished", "unfinished", "diverged"]


@dataclass(frozen=True, kw_only=True, repr=False)
class RunListing(Result):
    runs: tuple[RunSummary, ...]
    notes: tuple[str, ...]
    table: "RunTable" = field(metadata=EVIDENCE, compare=False)
    """Every point, in `table.points`."""

    def summary(self) -> Summary:
        count, points = len(self.runs), sum(run.points for run in self.runs)
        rows = [
            (
                run.name if run.status == "finished" else f"{run.name} ({run.status})",
                *("-" if it is None else format_count(it, 4) for it in (run.params, run.tokens)),
                "-" if run.step is None else f"{run.step:,.0f}",
                "-" if run.loss is None else format_loss(run.loss),
                f"{run.points:,}",
            )
            for run in self.runs[:_RUNS_SHOWN]
        ]
        title = "Runs" if count == len(rows) else f"The first {len(rows)} runs (--json lists all)"
        return Summary(
            f"Read {count:,} run{'s' * (count > 1)} with {points:,} point{'s' * (points > 1)}.",
            (
                Table(title, ("run", "params", "tokens", "step", "loss", "points"), rows),
                Notes("How the files were read", self.notes),
            ),
        )


def list_runs(table: "RunTable") -> RunListing:
    points, finals = table.points, table.finals(unfinished=True)

    def last(name: str) -> list[Any]:
        values = finals[name].tolist() if name in finals else [None] * len(finals)
        return [value if value == value else None for value in values]

    def counts(name: str) -> list[Any]:
        return [int(it) if it is not None and it.is_integer() else it for it in last(name)]

    statuses = [
        "diverged" if diverged else "unfinished" if finished is False else "finished"
        for diverged, finished in zip(last("diverged"), last("finished"), strict=True)
    ]
    lengths = points["run"].value_counts(sort=False).tolist()
    columns = last("run"), counts("params"), counts("tokens"), last("loss"), lengths, counts("step")
    hints = [
        f"No {name} were found. To fit these runs, give {flag} or --column {name}=HEADER."
        for name, flag in (("params", "--params"), ("tokens", "--tokens-per-step"))
        if name not in points
    ]
    return RunListing(
        runs=tuple(map(RunSummary, *columns, statuses)),
        notes=(*table.notes, *hints),
        table=table,
        warnings=table.warnings,
    )
