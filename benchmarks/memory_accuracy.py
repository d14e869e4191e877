"""The memory model against published peaks, and against the trainer under PyTorch's tracker.

Usage: python benchmarks/memory_accuracy.py published     (needs $ISOCOST_DATA)
       python benchmarks/memory_accuracy.py tracked       (needs PyTorch, and no GPU)

`published` fits `memory.SLACK` on the tables that give reserved memory, then with each left out in
turn. Errors are predicted / measured - 1. `tracked` gives priced / tracked, for the allocated peak
and for each kind of traffic; tests/training/tracking.py has the method.
"""

import os
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

import isocost
from isocost.hardware.layout import place
from isocost.hardware.memory import SLACK, Slack, slack_sources, tensor_bytes
from isocost.hardware.prediction import speeds_of
from isocost.hardware.speed_table import configurations, read_speeds
from isocost.shapes.arrays import take
from isocost.units import BYTES_PER_GB

ALLOCATED_TABLES = ("wide-or-deep",)
"""The others give reserved memory."""


def predicted(path: Path) -> pd.DataFrame:
    table, frames = read_speeds(path), []
    for each in configurations(table, {}, 2048):
        chosen = each.chosen
        arrays = take(chosen.work, chosen.entry), chosen.layout, chosen.setup.rates
        share = place(*arrays)
        sources = slack_sources(*arrays, share, tensor_bytes(*arrays, share))
        frame = pd.DataFrame(sources._asdict()) / BYTES_PER_GB
        frame["measured"] = [table.rows[it].peak_memory_gb or np.nan for it in each.positions]
        frame["fits"] = [str(it.fits) for it in speeds_of(chosen)]
        frames.append(frame)
    return pd.concat(frames).assign(source=path.stem)


def errors(rows: pd.DataFrame, slack: Slack) -> pd.Series:
    return (rows.tensors + rows[list(Slack._fields)] @ np.array(slack)) / rows.measured - 1


def fit(rows: pd.DataFrame) -> Slack:
    """Least absolute log error, smoothed within 3%, with the same weight for each source."""
    weights = 1 / rows.groupby("source").source.transform("size")

    def residuals(shares: np.ndarray) -> np.ndarray:
        misses = np.log1p(errors(rows, Slack(*shares)))
        return np.sign(misses) * np.sqrt(weights * (np.hypot(misses, 0.03) - 0.03))

    # A share that the rows say nothing about stays at zero.
    seen = rows[list(Slack._fields)].any().to_numpy()
    return Slack(*(seen * least_squares(residuals, [0.1] * 3, bounds=(0, 10)).x).round(2).tolist())


def scores(misses: pd.Series) -> dict[str, float]:
    return {
        "rows": len(misses),
        "bias": misses.median(),
        "median": misses.abs().median(),
        "p10": misses.quantile(0.1),
        "p90": misses.quantile(0.9),
    }


def published() -> None:
    data = Path(os.environ["ISOCOST_DATA"])
    rows = pd.concat(map(predicted, sorted(data.glob("speed*/*.csv"))), ignore_index=True)
    print("Runs that ran, by `fits`", pd.crosstab(rows.source, rows.fits, margins=True), sep="\n")
    rows = rows.dropna(subset="measured")
    reserved = rows[~rows.source.isin(ALLOCATED_TABLES)]
    print(f"\nFitted {fit(reserved)}; shipped {SLACK}")
    found = {}
    for source, own in rows.groupby("source"):
        found[source, "tensors alone"] = scores(errors(own, Slack(0, 0, 0)))
        if source not in ALLOCATED_TABLES:
            found[source, "shipped"] = scores(errors(own, SLACK))
            found[source, "left out"] = scores(errors(own, fit(reserved.drop(own.index))))
    print(pd.DataFrame(found).T.to_string(float_format="%.3f"))


def _shape(width: int, layers: int, **others: int) -> dict[str, int]:
    usual = {"ffn": width * 7 // 2, "heads": width // 128, "kv_heads": 4, "vocab": 50304}
    return {"width": width, "layers": layers} | usual | others


def tracked() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests/training"))
    from tracking import ratios, run_of

    runs = {}
    for architecture, budget in product(("dense", "moe"), ("1k", "100k", "300k")):
        plan = isocost.plan(budget=budget, stack="isocost", architecture=architecture)
        shape, layout = plan.shape.to_dict(), plan.layout
        # Once the pipeline is full, further micro-batches change nothing.
        count = min(plan.config.micro_batches, layout.pp + 2)
        name = f"${budget}, {architecture}: {plan.shape.name}, {layout.describe()}"
        runs[name] = run_of(shape, count, context=plan.context, **vars(layout))
    small, large, fsdp = _shape(2048, 16), _shape(4096, 16), {"dp": 8, "sharding": "zero3"}
    gpt = _shape(2048, 16, gated=False, tied=True, ffn=8192, kv_heads=16)
    fine, spread = small | {"layers": 4, "ffn": 768, "experts": 128, "top_k": 8}, {"ep": 8}
    shared = large | {"layers": 6, "ffn": 2048, "shared_ffn": 2048, "experts": 64, "top_k": 6}
    runs |= {
        "experts, FSDP": run_of(fine, 2, **fsdp, micro_batch=8),
        "experts, FSDP, recomputed": run_of(fine, 2, **fsdp, micro_batch=32, recompute="full"),
        "experts spread, Muon": run_of(shared, 2, dp=8, **spread, micro_batch=4, optimizer="muon"),
        "experts spread, tensor": run_of(shared, 2, **fsdp, **spread, tp=2, micro_batch=8),
        "experts spread, pipeline": run_of(shared, 4, **fsdp, **spread, pp=2, micro_batch=2),
        "DDP": run_of(small, 2, dp=8, micro_batch=8),
        "DDP, one micro-batch": run_of(small, 1, dp=8, micro_batch=8),
        "DDP, recomputed": run_of(small, 2, dp=8, micro_batch=32, recompute="full"),
        "FSDP": run_of(large, 2, **fsdp, micro_batch=4),
        "FSDP, Muon": run_of(large, 1, **fsdp, optimizer="muon"),
        "FSDP, fp8": run_of(large, 2, **fsdp, micro_batch=4, precision="fp8"),
        "FSDP, ungated and tied": run_of(gpt, 2, **fsdp, micro_batch=8),
        "FSDP, QK-norm": run_of(_shape(1024, 24, qk_norm=True), 2, **fsdp, micro_batch=16),
        "tensor": run_of(large, 2, tp=4, micro_batch=4),
        "tensor, replicas": run_of(large, 3, dp=2, tp=4, micro_batch=4),
        "tensor, FSDP, 32k": run_of(large, 1, **fsdp, tp=4, context=32768, recompute="full"),
        "pipeline": run_of(large, 8, pp=4, micro_batch=2),
        "pipeline, 64 micro-batches": run_of(_shape(4096, 4), 64, pp=2, micro_batch=8),
        "pipeline, tensor, FSDP": run_of(large, 4, **fsdp, pp=2, tp=2, recompute="full"),
    }
    table = pd.DataFrame({name: ratios(config) for name, config in runs.items()}).T
    print(table.to_string(float_format="%.3f", na_rep=""))


if __name__ == "__main__":
    {"published": published, "tracked": tracked}[sys.argv[1]]()
