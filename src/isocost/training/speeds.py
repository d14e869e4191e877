"""What `bench` returns, and the speed table that it writes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from isocost.estimate import Estimate
from isocost.hardware.layout import Layout
from isocost.hardware.software import DEFAULT_STACK, STACKS, Software
from isocost.recipes.recipe import Recipe
from isocost.results import EVIDENCE, Notes, Result, Summary, Table
from isocost.training.execution import Execution
from isocost.units import format_count


@dataclass(frozen=True, kw_only=True)
class MeasuredSpeed:
    shape: str
    params: int
    tokens_per_s: Estimate
    mfu: float | None
    peak_memory_gb: float
    repeats: tuple[float, ...]
    """Tokens a second in each."""
    breakdown: dict[str, float]
    """Each kind of kernel's share of a step."""
    context: int
    global_batch: int
    execution: Execution
    recipe: Recipe = field(metadata=EVIDENCE)


@dataclass(frozen=True, kw_only=True)
class Benchmark(Result):
    rows: tuple[MeasuredSpeed, ...]
    versions: dict[str, str]

    def summary(self) -> Summary:
        fastest = max(self.rows, key=lambda row: row.tokens_per_s.value)
        speeds = [
            (
                row.shape,
                format_count(row.params),
                f"{row.global_batch} × {row.context}",
                row.tokens_per_s.format(),
                f"{row.mfu:.1%}" if row.mfu else "n/a",
                f"{row.peak_memory_gb:.3g}",
                row.execution.describe(),
            )
            for row in self.rows
        ]
        kinds = list(dict.fromkeys(kind for row in self.rows for kind in row.breakdown))
        shares = [
            (kind, *(f"{row.breakdown.get(kind, 0):.0%}" for row in self.rows)) for kind in kinds
        ]
        notes = [
            "A step is the batch's copy, both passes, clipping and the update, on random tokens.",
            "The range is that of one more repeat here. Another machine or day can differ more.",
        ]
        if any(row.mfu is None for row in self.rows):
            notes.append("MFU is left out for a device whose peak FLOP/s is not known.")
        columns = ["shape", "params", "batch", "tokens/s", "MFU", "peak GB", "on"]
        return Summary(
            f"{fastest.shape} trains at {fastest.tokens_per_s.format()} tokens/s"
            + (f", the fastest of the {len(self.rows)}." if len(self.rows) > 1 else "."),
            [
                Table("Speeds", columns, speeds),
                Table("Share of a step", ["kernels", *(row.shape for row in self.rows)], shares),
                Notes("Method", notes),
            ],
        )


def _layout(recipe: Recipe, execution: Execution) -> Layout:
    parallel = recipe.parallel
    replicas = execution.devices // (parallel.tensor * parallel.pipeline)
    return Layout(
        dp=replicas,
        sharding="zero3" if parallel.sharding == "fsdp" and replicas > 1 else "none",
        tp=parallel.tensor,
        pp=parallel.pipeline,
        micro_batch=execution.micro_sequences,
        recompute="full" if recipe.engine.recompute else "none",
    )


def _software(recipe: Recipe, execution: Execution) -> Software:
    return Software(
        stack=STACKS[DEFAULT_STACK],
        precision=execution.precision,
        compiled=execution.compiled,
        flash_attention=True,
        sequence_parallel=False,
        tp_overlap=False,
        master_weights=True,
        loss_chunks=execution.loss_chunks,
        optimizer=recipe.optimizer.name,
    )


def speed_table_text(speeds: Sequence[MeasuredSpeed]) -> str:
    """CSV with a row for each repeat, as `calibrate` and `compare` read it."""
    import pandas as pd

    from isocost.hardware.speed_table import speed_row
    from isocost.runs.tables import csv_text

    rows = [
        speed_row(
            speed.shape,
            speed.recipe.shape,
            speed.context,
            speed.global_batch,
            speed.execution.device_name,
            _layout(speed.recipe, speed.execution),
            _software(speed.recipe, speed.execution),
            tokens_per_s,
            speed.peak_memory_gb,
        )
        for speed in speeds
        for tokens_per_s in speed.repeats
    ]
    return csv_text(pd.DataFrame(rows))
