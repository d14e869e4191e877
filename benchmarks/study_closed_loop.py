"""Fit a ladder, plan a run with ten times the compute of its largest, train it, and compare.

python benchmarks/study_closed_loop.py NEW_FOLDER [--seed N] [--defaults]

The ladder is the example's. With --defaults it is larger, and leaves the lengths, batches,
warm-ups and tuning size to the study.
"""

import argparse
import time
from pathlib import Path

from study_variants import default_ladder, example_with, plan_beyond, run_variant, with_check

from isocost.estimate import Estimate
from isocost.units import SECONDS_PER_HOUR


def verdict(name: str, forecast: Estimate, measured: float) -> str:
    inside = (forecast.low or 0) <= measured <= (forecast.high or 0)
    return (
        f"{name}: planned {forecast}, measured {measured:.4g}, "
        f"miss {forecast.value / measured - 1:+.1%}, {'inside' if inside else 'outside'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--defaults", action="store_true")
    asked = parser.parse_args()
    settings = (default_ladder if asked.defaults else example_with)(seed=asked.seed)

    for call in ("first", "second"):
        started = time.perf_counter()
        ladder = run_variant(asked.folder, settings)
        print(f"{call} call: {len(ladder.runs)} runs, {time.perf_counter() - started:.1f} s")
    plan = plan_beyond(asked.folder, ladder, settings)
    print(plan.summary().headline, flush=True)

    checked = run_variant(asked.folder, with_check(settings, plan))
    (check,) = checked.checks
    seconds = (checked.spent_gpu_hours - ladder.spent_gpu_hours) * SECONDS_PER_HOUR
    print(verdict("loss", plan.loss, check.loss))
    print(verdict("seconds, start-up included", plan.hours.scaled(SECONDS_PER_HOUR), seconds))
    print(*checked.warnings, sep="\n")


if __name__ == "__main__":
    main()
