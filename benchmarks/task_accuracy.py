"""Forecast the task accuracy of large runs from small ones: the miss, and the intervals' coverage.

Usage: ISOCOST_DATA=... python benchmarks/task_accuracy.py
"""

import os
from pathlib import Path

import pandas as pd

import isocost

# A table, the largest model that is fitted, and the smallest that is forecast.
CUTS = [
    ("olmo-ladder", 4e9, 5e9),
    ("olmo-ladder", 2e9, 5e9),
    ("olmo-ladder", 1e9, 5e9),
    ("overtraining-c4", 2e9, 2e9),
    ("overtraining-c4", 5e8, 5e8),
    ("overtraining-redpajama", 2e9, 2e9),
    ("overtraining-redpajama", 5e8, 5e8),
]


def forecasts(small: pd.DataFrame, large: pd.DataFrame) -> pd.DataFrame:
    """The rows of `large`, with a forecast where the task has one."""
    rows = [
        {"run": run, "task": task.name, **vars(task.accuracy)}
        for (run, params, tokens), _ in large.groupby(["run", "params", "tokens"])
        for task in isocost.tasks(small, params=params, tokens=tokens).tasks
        if task.accuracy
    ]
    return large.merge(pd.DataFrame(rows))


def main() -> None:
    print(
        "| table | fitted up to | forecasts | at chance | miss | covered | width | no-change miss |"
    )
    print("|---" * 8 + "|")
    for name, most, least in CUTS:
        table = pd.read_csv(Path(os.environ["ISOCOST_DATA"]) / f"loss-extra/accuracy-{name}.csv")
        small, large = table[table.params < most], table[table.params > least]
        rows = forecasts(small, large)
        best_so_far = rows.task.map(small.groupby("task").accuracy.max())
        print(
            f"| {name} | {small.params.max() / 1e9:.2g}B | {len(rows)} | {len(large) - len(rows)} "
            f"| {100 * (rows.value - rows.accuracy).abs().mean():.1f} "
            f"| {rows.accuracy.between(rows.low, rows.high).mean():.0%} "
            f"| {100 * (rows.high - rows.low).mean():.1f} "
            f"| {100 * (best_so_far - rows.accuracy).abs().mean():.1f} |"
        )


if __name__ == "__main__":
    main()
