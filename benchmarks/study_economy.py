"""The default ladder against separate cosine runs with a rate sweep for each size.

Each forecasts the same larger run, trained with its own recipe.

python benchmarks/study_economy.py FOLDER [--seed N]
"""

import argparse
from pathlib import Path

from study_variants import example_with, plan_beyond, run_variant, with_check


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    asked = parser.parse_args()
    ladders = {
        "default": example_with(seed=asked.seed),
        "separate": example_with(
            seed=asked.seed,
            schedule={"kind": "cosine", "floor": 0.1},
            # The length that the default ladder is tuned at.
            sweep={"each_size": True, "tokens": "1M"},
        ),
    }
    plan, flops = None, {}
    for name, settings in ladders.items():
        ladder = run_variant(asked.folder / name, settings)
        plan = plan or plan_beyond(asked.folder / name, ladder, settings)
        flops[name] = sum(part.flops for part in ladder.parts.values())
        (check,) = run_variant(asked.folder / name, with_check(settings, plan)).checks
        print(
            f"{name}: {len(ladder.runs)} runs, {flops[name]:.3g} FLOPs, of which "
            f"{ladder.parts['sweep'].flops:.3g} tuning; {check.name} forecast {check.forecast_loss}"
            f", measured {check.loss:.4f}, miss {check.forecast_loss.value / check.loss - 1:+.1%}",
            flush=True,
        )
    print(f"default / separate FLOPs: {flops['default'] / flops['separate']:.2f}")


if __name__ == "__main__":
    main()
