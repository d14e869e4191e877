"""Fit `BORROWED_EXPERTS` in `isocost.laws.experts`, and score it with each study left out.

Each table's dense runs give a law, and w, v and s minimise what that law misses its mixtures by,
with equal weight for each study. Four published pairs of large models are one more study, under
the default law. The spread is that of the factor on the whole effect which suits each table best.
The scores are for laws of a table's dense runs ("borrowed"), and of its smaller runs ("own").

Usage: ISOCOST_DATA=FOLDER python scripts/fit_experts.py
"""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import least_squares

import isocost
from isocost.estimate import Z_90
from isocost.laws.experts import BORROWED_EXPERTS, ExpertEffect
from isocost.laws.law import Law
from isocost.laws.published import DEFAULT_LAW, PUBLISHED
from isocost.laws.variables import SPARSITY, Points

FOLDER = Path(os.environ["ISOCOST_DATA"]) / "experts"
TABLES = {path.stem: pd.read_csv(path) for path in sorted(FOLDER.glob("*.csv"))}
MOST_SPARSITY = 50
FEWEST_DENSE = 6
START, START_SPREAD = np.log([0.3, 0.3, 0.05]), 1.5
"""A weak prior, since two studies alone may not tell w from v."""
USUAL_MISS = 0.005
# Total, active and dense parameters, tokens, and the mixture's loss over the dense model's.
# Tian et al. (arXiv:2507.17702), then Dai et al. (arXiv:2401.06066).
PAIRS = (
    (17.5e9, 0.85e9, 6.11e9, 1e12, 1.0),
    (144.6e9, 22.2e9, 67.4e9, 245e9, 1.876 / 1.905),
    (142.3e9, 12.2e9, 67.4e9, 245e9, 1.888 / 1.905),
    (136.5e9, 21.6e9, 67.4e9, 245e9, 1.961 / 1.905),
)


@dataclass(frozen=True)
class Source:
    study: str
    law: Law
    mixtures: Points
    loss: np.ndarray

    def misses(self, coefficients: np.ndarray) -> np.ndarray:
        effect = replace(BORROWED_EXPERTS, coefficients=tuple(coefficients))
        return np.log(replace(self.law, experts=effect).loss(self.mixtures) / self.loss)


def sparsity_of(runs: pd.DataFrame) -> pd.Series:
    return runs.params / runs.active_params


def mixtures_of(runs: pd.DataFrame) -> pd.DataFrame:
    return runs[sparsity_of(runs).between(1, MOST_SPARSITY, inclusive="right")]


def sources() -> Iterator[Source]:
    for name, runs in TABLES.items():
        law, asked = isocost.fit(runs[sparsity_of(runs) == 1]).law, mixtures_of(runs)
        points = Points(asked.active_params, asked.tokens, expert_sparsity=sparsity_of(asked))
        yield Source(name.split("-")[0], law, points, asked.loss.to_numpy())
    total, active, dense, tokens, ratio = np.array(PAIRS).T
    default = PUBLISHED[DEFAULT_LAW]
    points = Points(active, tokens, expert_sparsity=total / active)
    yield Source("pairs", default, points, ratio * default.loss(Points(dense, tokens)))


def softened(misses: np.ndarray) -> np.ndarray:
    """Residuals whose squares sum to a pseudo-Huber mean, so that an odd run pulls less."""
    return np.sign(misses) * np.sqrt(2 * (np.hypot(1, misses / USUAL_MISS) - 1) / len(misses))


def fitted(evidence: list[Source]) -> ExpertEffect:
    tables = pd.Series([each.study for each in evidence]).value_counts()

    def residuals(logs: np.ndarray) -> np.ndarray:
        parts = [softened(it.misses(np.exp(logs))) / tables[it.study] ** 0.5 for it in evidence]
        return np.concatenate([*parts, (logs - START) / START_SPREAD])

    centre = np.exp(least_squares(residuals, START).x)

    def best_factor(source: Source) -> float:
        def scaled(log: np.ndarray) -> np.ndarray:
            return softened(source.misses(centre * np.exp([log[0], log[0], 0])))

        return float(least_squares(scaled, [0.0]).x[0])

    factors = np.array([best_factor(each) for each in evidence])
    # The spread of one more source, given so few.
    count = len(factors)
    widening = np.sqrt(1 + 1 / count) * stats.t.ppf(0.95, count - 1) / Z_90
    spread = float(widening * np.sqrt((factors**2).sum() / (count - 1)))
    _, by_tokens, by_saturation = BORROWED_EXPERTS.root
    root = ((spread, 0, 0), (spread, *by_tokens[1:]), by_saturation)
    return replace(BORROWED_EXPERTS, coefficients=tuple(centre.tolist()), root=root)


def cuts(name: str) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    runs = TABLES[name]
    flops, sparse = 6.0 * runs.active_params * runs.tokens, sparsity_of(runs) > 1
    for most, first, last in json.loads((FOLDER / "cuts.json").read_text())[name]:
        yield "own", runs[flops <= most], runs[flops.between(first, last) & sparse]
    if (~sparse).sum() >= FEWEST_DENSE:
        yield "borrowed", runs[~sparse], mixtures_of(runs)


def scores(name: str, effect: ExpertEffect) -> Iterator[dict[str, object]]:
    for setting, known, asked in cuts(name):
        with patch.dict(vars(BORROWED_EXPERTS), vars(effect)):
            runs = isocost.predict(isocost.fit(known), at=asked.drop(columns="loss")).to_frame()
        loss = asked.loss.to_numpy()
        yield {
            "setting": setting,
            "study": name.split("-")[0],
            "error": np.abs(runs.loss / loss - 1).mean(),
            "coverage": ((runs.loss_low <= loss) & (loss <= runs.loss_high)).mean(),
            "width": ((runs.loss_high - runs.loss_low) / loss).mean(),
        }


def show(title: str, effect: ExpertEffect) -> None:
    """With the saving at 1e23 FLOPs, and the first pair's log ratio of losses."""
    run = {"params": np.array(2e10), "tokens": np.array(8e11), SPARSITY: np.array([4, 10, 20])}
    savings = ", ".join(each.format("{:.1f}".format) for each in effect.multipliers(run))
    total, active, dense, tokens, _ = PAIRS[0]
    pair = Points([dense, active], tokens, expert_sparsity=[1, total / active])
    gaps = np.diff(np.log(replace(PUBLISHED[DEFAULT_LAW], experts=effect).loss_draws(pair)))
    print(
        f"{title}: w, v, s = {np.round(effect.coefficients, 3)}, spread {effect.root[0][0]:.2f}; "
        f"saves {savings}; pair {np.quantile(gaps, [0.05, 0.5, 0.95]).round(3)}"
    )


if __name__ == "__main__":
    evidence = list(sources())
    show("shipped", BORROWED_EXPERTS)
    show("all studies", fitted(evidence))
    rows = []
    for study in dict.fromkeys(each.study for each in evidence):
        effect = fitted([each for each in evidence if each.study != study])
        show(f"without {study}", effect)
        rows += [row for name in TABLES if name.startswith(study) for row in scores(name, effect)]
    by_study = pd.DataFrame(rows).groupby(["setting", "study"]).mean()
    for table in (by_study, by_study.groupby("setting").mean()):
        print(table.to_string(float_format="{:.2%}".format))
