"""What `runs` shows: each run as it was read."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from isocost.errors import Diagnostic
from isocost.messages import runs as messages
from isocost.results import EVIDENCE, Result

if TYPE_CHECKING:
    from isocost.runs.run_table import RunTable


@dataclass(frozen=True, slots=True)
class RunSummary:
    """A run at its last point. What the file does not give is None."""

    name: str
    params: float | None
    """In all."""
    tokens: float | None
    loss: float | None
    points: int
    step: float | None
    status: Literal["finished", "unfinished", "diverged"]
    active_params: float | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class RunListing(Result):
    runs: tuple[RunSummary, ...]
    notes: tuple[Diagnostic, ...]
    table: "RunTable" = field(metadata=EVIDENCE, compare=False)
    """Every point, in `table.points`."""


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
    active = counts("params")
    total = [
        it and it + (idle or 0) for it, idle in zip(active, counts("idle_params"), strict=True)
    ]
    columns = last("run"), total, counts("tokens"), last("loss"), lengths, counts("step")
    hints = [messages.needed_for_fitting(it) for it in ("params", "tokens") if it not in points]
    return RunListing(
        runs=tuple(map(RunSummary, *columns, statuses, active)),
        notes=(*table.notes, *hints),
        table=table,
        warnings=table.warnings,
    )
