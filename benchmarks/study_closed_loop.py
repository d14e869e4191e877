"""The example ladder, a plan for ten times its largest run, and that plan's exported run.

Each seed has its own sweep, ladder, law, plan and final run.

python benchmarks/study_closed_loop.py FOLDER [--seeds 1 2 3]
"""

import argparse
from pathlib import Path

from study_variants import example_with, plan_beyond, run_variant, train_plan

from isocost.estimate import Estimate
from isocost.units import SECONDS_PER_HOUR


def verdict(name: str, forecast: Estimate, measured: float) -> str:
    inside = (forecast.low or 0) <= measured <= (forecast.high or 0)
    return (
        f"  {name}: planned {forecast}, measured {measured:.4g}, "
        f"miss {forecast.value / measured - 1:+.1%}, {'inside' if inside else 'outside'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    asked = parser.parse_args()
    for seed in asked.seeds:
        folder = asked.folder / f"seed{seed}"
        ladder = run_variant(folder, example_with(seed=seed))
        plan = plan_beyond(folder, ladder)
        print(f"seed {seed}: lr {ladder.rates[0].rate}. {plan.summary().headline}", flush=True)
        run = train_plan(plan, seed)
        assert plan.loss is not None and run.final_loss is not None
        print(verdict("loss", plan.loss, run.final_loss))
        print(
            verdict("seconds", plan.hours.scaled(SECONDS_PER_HOUR), run.seconds.total), flush=True
        )


if __name__ == "__main__":
    main()
