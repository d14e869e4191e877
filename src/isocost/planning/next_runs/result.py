"""What `next` returns."""

from dataclasses import dataclass

from isocost.estimate import Estimate
from isocost.results import Notes, Result, Summary, Table
from isocost.runs.writing import csv_rows
from isocost.units import format_count, format_dollars, format_loss, format_scientific


@dataclass(frozen=True, kw_only=True)
class NextRun:
    params: float
    tokens: float
    flops: float
    cost: float
    best_size: Estimate
    """With `loss`, the final run's range to expect after this run and those before it."""
    loss: Estimate


@dataclass(frozen=True, kw_only=True, repr=False)
class NextRuns(Result):
    runs: tuple[NextRun, ...]
    final_flops: float
    budget: float
    best_size: Estimate
    """With `loss`, for the final run, from the runs so far."""
    loss: Estimate
    notes: tuple[str, ...]

    def table_text(self) -> str:
        rows = ((round(run.params), round(run.tokens)) for run in self.runs)
        return csv_rows(("params", "tokens"), rows)

    def summary(self) -> Summary:
        first, last = self.runs[0], self.runs[-1]
        others = f", and {len(self.runs) - 1} more as below" * (len(self.runs) > 1)
        headline = (
            f"Train {format_count(first.params)} parameters on {format_count(first.tokens)} tokens"
            f"{others}, for {format_dollars(sum(run.cost for run in self.runs))}. The best size at "
            f"{format_scientific(self.final_flops)} FLOPs should narrow from "
            f"{_span(self.best_size)} to about {_span(last.best_size)}."
        )
        rows = [
            (
                format_count(run.params),
                format_count(run.tokens),
                format_dollars(run.cost),
                run.best_size.format(),
                run.loss.format(format_loss),
            )
            for run in self.runs
        ]
        now = ("so far", "", "", self.best_size.format(), self.loss.format(format_loss))
        columns = ["params", "tokens", "cost", "final best size", "final loss"]
        return Summary(
            headline, [Table("Runs", columns, [now, *rows]), Notes("Assumptions", self.notes)]
        )


def _span(size: Estimate) -> str:
    return f"a factor of {(size.high or size.value) / (size.low or size.value):.2g}"
