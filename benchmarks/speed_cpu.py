"""Calibrate on small models timed on this CPU, and predict larger ones. Needs a quiet machine.

Usage: python benchmarks/speed_cpu.py     (needs the `train` extra; about two minutes)
"""

import tempfile
from pathlib import Path

import pandas as pd

import isocost

SMALL = ["48x2", "64x6", "96x3", "128x2", "160x4"]
LARGE = ["224x6", "256x8", "384x4"]
SETTINGS = {"context": 128, "global_batch": 8, "vocab": 256, "head_dim": 16, "qk_norm": True}


def main() -> None:
    for precision in ("fp32", "bf16"):
        with tempfile.TemporaryDirectory() as folder:
            table = Path(folder) / "speeds.csv"
            options = {"device": "cpu", "precision": precision, "breakdown": False, **SETTINGS}
            isocost.bench(SMALL + LARGE, output=table, **options)
            speeds = pd.read_csv(table)
        profile = isocost.calibrate(speeds[speeds["shape"].isin(SMALL)]).profile
        for name in LARGE:
            repeats = speeds[speeds["shape"] == name]
            predicted = isocost.speed(table=repeats[:1], profile=profile).rows[0].tokens_per_s
            measured = repeats["tokens_per_s"].median()
            print(
                f"{precision} {name}: measured {measured:,.0f} tokens/s, predicted "
                f"{predicted.format()}, step time off by {measured / predicted.value - 1:+.1%}"
            )


if __name__ == "__main__":
    main()
