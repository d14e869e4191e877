"""Time to the loss of the wide-or-deep recipe, for each recipe on one shape and the same data.

Each gets the same six sweep runs. The others are cooled down at several lengths, and the length
that matches the loss of the same seed is interpolated between finished runs.

python benchmarks/study_recipes.py FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from study_variants import example_with, run_variant

from isocost.config.run_config import merged

SIZE, TOKENS, SEEDS = "64x4", 3_000_000, 3
SHORTER = [750_000, 1_000_000, 1_500_000, 2_000_000]
SWEEP = {"rates": [2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2, 8e-2], "tokens": "750k", "extensions": 0}
BASELINE = "wide-or-deep"
RECIPES: dict[str, dict[str, Any]] = {
    BASELINE: {
        "preset": "wide-or-deep",
        "shape": {"qk_norm": False},
        "optimizer": {"name": "adamw"},
        "batch": {"micro_sequences": 32},
    },
    "muon-qk-cooldown": {"optimizer": {"name": "muon"}},
    "adamw-qk-cooldown": {"optimizer": {"name": "adamw"}},
}


def train(folder: Path, name: str) -> tuple[pd.DataFrame, float]:
    """The finished runs, and their median tokens a second."""
    lengths = [TOKENS] if name == BASELINE else [*SHORTER, TOKENS]
    settings = example_with(
        ladder={"sizes": [SIZE], "tokens": lengths, "seeds": SEEDS},
        sweep=SWEEP | {"size": SIZE},
        schedule={"warmup_steps": 29, "cooldown": 0.2},  # The baseline warms up for 2%.
        **merged({"batch": {"sequences": 32}}, RECIPES[name]),
    )
    (tuned,) = run_variant(folder / name, settings).rates
    runs, speeds = (pd.read_csv(folder / name / f"{it}.csv") for it in ("runs", "speeds"))
    speed = float(speeds["tokens_per_s"].median())
    finals = runs[runs["tokens"] >= TOKENS]["loss"].round(4).tolist()
    print(f"{name}: lr {tuned.rate:g}, edge {tuned.edge}, {speed:,.0f} tokens/s, loss {finals}")
    return runs, speed


def tokens_to(loss: float, runs: pd.DataFrame) -> float:
    """NaN where the loss is outside those of the runs."""
    curve = np.log(runs.sort_values("loss")[["loss", "tokens"]].to_numpy().T)
    return float(np.exp(np.interp(np.log(loss), *curve, left=np.nan, right=np.nan)))


def main() -> None:
    folder = Path(sys.argv[1])
    baseline, baseline_speed = train(folder, BASELINE)
    targets = baseline.set_index("seed")["loss"]
    for name in list(RECIPES)[1:]:
        runs, speed = train(folder, name)
        tokens = np.array([tokens_to(targets[seed], own) for seed, own in runs.groupby("seed")])
        shares = tokens / baseline["tokens"].to_numpy()
        times = shares * baseline_speed / speed
        print(
            f"  of the baseline's tokens {shares.round(3)}, of its time {times.round(3)}: "
            f"mean {times.mean():.2f}, sd {times.std(ddof=1):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
