"""Do the intervals of `fit --by` hold what two recipes measured at a size that was left out?

    ISOCOST_DATA=... python benchmarks/group_savings.py

Each pair of groups is fitted without the largest size that both ran. A run of that size has a
measured multiplier: the factor on its compute, shared equally by size and tokens, at which the
baseline's law (fitted to all its runs) changes by the loss measured between the two groups.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import isocost
from isocost.laws.law import Law
from isocost.laws.solver import find_root
from isocost.laws.variables import Points

DATA = Path(os.environ["ISOCOST_DATA"])
PAIRS = (
    ("overtraining-redpajama", "overtraining-c4"),
    ("epfl-slimpajama-cosine", "epfl-slimpajama-wsd"),
    ("gemstones-hot", "gemstones-cooled"),
    ("porian-refinedweb-cosine", "porian-refinedweb-tuned-constant"),
    ("marin-comma", "marin-dclm"),
)
COLUMNS = ["params", "tokens", "loss"]


def tables() -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    optimizers = pd.read_csv(DATA / "loss-extra/optimizers.csv")
    groups = dict(iter(optimizers.groupby("optimizer")))
    for name in ("muon", "soape", "nadamw"):
        yield name, groups["adamw"][COLUMNS], groups[name][COLUMNS]
    for base, other in PAIRS:
        yield other, *(pd.read_csv(DATA / f"loss/{it}.csv")[COLUMNS] for it in (base, other))


def multipliers(law: Law, runs: pd.DataFrame, log_ratios: np.ndarray) -> np.ndarray:
    def log_loss(log_factor: np.ndarray) -> np.ndarray:
        side = np.exp(log_factor / 2)
        return np.log(law.loss(Points(side * runs.params.values, side * runs.tokens.values)))

    target = log_loss(np.zeros(())) + log_ratios
    return np.exp(find_root(lambda it: log_loss(it) - target, -8, 8, bisections=30).value)


def score(name: str, base: pd.DataFrame, other: pd.DataFrame) -> dict[str, object]:
    cells = [it.assign(length=np.log(it.tokens).round(1)) for it in (base, other)]
    cells = [it.groupby(["params", "length"], as_index=False).min() for it in cells]
    pairs = cells[0].merge(cells[1], on=["params", "length"], suffixes=("", "_other"))
    largest = pairs.params.max()
    tested = pairs[pairs.params == largest]
    runs = pd.concat([base.assign(recipe="base"), other.assign(recipe=name)])
    fit = isocost.fit(runs[runs.params < 0.9 * largest], by="recipe")
    (saving,) = fit.savings
    ratios = np.log(tested.loss_other / tested.loss).to_numpy()
    measured = multipliers(isocost.fit(base).law, tested, ratios)
    traced = np.log([[it.flops, *vars(it.multiplier).values()] for it in saving.traced]).T
    flops = np.log(6.0 * tested.params * tested.tokens)
    value, low, high = (np.exp(np.interp(flops, traced[0], each)) for each in traced[1:])
    points = Points(tested.params.to_numpy(), tested.tokens.to_numpy())
    drawn = np.log(saving.law.loss_draws(points) / fit.law.loss_draws(points))
    least, most = np.quantile(drawn, [0.05, 0.95], axis=0)
    return {
        "group": name,
        "runs": len(tested),
        "measured": f"{measured.min():.2f} to {measured.max():.2f}",
        "forecast": f"{value.mean():.2f} ({low.mean():.2f} to {high.mean():.2f})",
        "multipliers held": ((low <= measured) & (measured <= high)).mean(),
        "losses held": ((least <= ratios) & (ratios <= most)).mean(),
        "high / low": (high / low).mean(),
        "at the largest fitted": saving.multiplier.format("{:.2f}".format),
    }


if __name__ == "__main__":
    scores = pd.DataFrame([score(*each) for each in tables()])
    print(scores.to_string(index=False, float_format="%.2f"))
    print(scores[["multipliers held", "losses held"]].mean().to_string(float_format="%.2f"))
