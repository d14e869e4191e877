"""Training speed on this CPU. Needs the `train` extra, a quiet machine and a few minutes.

python benchmarks/speed_cpu.py           calibrate on small models, and predict larger ones
python benchmarks/speed_cpu.py mixture   a compiled mixture beside transformers' Qwen3-MoE
"""

import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from gpu_suite import CPU_TIME_LIMIT_SECONDS, SIDES, Job

import isocost
from isocost.estimate import Estimate

SMALL = ["48x2", "64x6", "96x3", "128x2", "160x4"]
LARGE = ["224x6", "256x8", "384x4"]
SETTINGS = {"context": 128, "global_batch": 8, "vocab": 256, "head_dim": 16, "qk_norm": True}


def mixture_beside_transformers() -> None:
    deadline, speeds = time.monotonic() + CPU_TIME_LIMIT_SECONDS, []
    for side in SIDES:
        figures = Job(f"{side}/cpu-mixture", deadline).finish()
        if "tokens_per_s" not in figures:
            sys.exit(str(figures))
        speeds.append(Estimate(**figures["tokens_per_s"]))
        print(f"{side}: {speeds[-1].format()} tokens/s")
    print(f"{speeds[0].value / speeds[1].value:.2f} times as fast")


def calibrate_and_predict() -> None:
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
    if sys.argv[1:] == ["mixture"]:
        mixture_beside_transformers()
    else:
        calibrate_and_predict()
