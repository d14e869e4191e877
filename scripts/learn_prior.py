"""Measure the constants in `isocost.laws.objective` and the uncertainty of the `besiroglu` law.

Usage: ISOCOST_DATA=FOLDER python scripts/learn_prior.py
"""

import os
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from isocost.laws.audit import audit_runs
from isocost.laws.classic import fit_form
from isocost.laws.coefficients import CoefficientSamples
from isocost.laws.fitting import law_of
from isocost.laws.forecaster import FORECAST_FORMS, LOCALITY, forecast, pilot_fit, prior_mixture
from isocost.laws.forms import FORMS
from isocost.laws.law import Law
from isocost.laws.objective import PRIOR, Prior, Problem, floor_belief, floor_offsets, main_features
from isocost.laws.published import CHINCHILLA_CENTRE
from isocost.laws.rows import sample_of
from isocost.laws.solver import solve
from isocost.laws.variables import Sample
from isocost.runs.load import load_runs

DATA = Path(os.environ["ISOCOST_DATA"])
FORM = FORECAST_FORMS["forecaster"]
VAGUE = Prior(
    decay=(-2.0, 0.6),
    gamma=(-0.5, 1.0),
    balance=(0.0, 1.0),
    floor=(-0.5, 0.5),
    floor_trend=(0.0, 0.0),
    bend=0.0,
    plain_bend=0.0,
)
FLOORS = np.linspace(-1.0, -0.2, 6)
"""Forecasts are made at these centres of the floor, and interpolated between them."""
RIDGE = 3.0
"""Shrinks the floor's trends, which a dozen studies determine only loosely."""
BENDS = np.arange(0.02, 0.8, 0.005)
SHIFT, SHIFTED_COVERAGE = -0.25, 0.88
"""The forecaster's intervals must also hold where every loss moves by this share of the lowest."""
DIVISORS = {10: (1, 4, 16), 30: (1, 3, 10), 100: (1, 3.2, 10, 32)}
"""For each gap from fitted to tested compute: the table's largest compute over the tested."""


@dataclass(frozen=True)
class Cut:
    study: str
    gap: int
    small: Sample
    large: Sample
    lowest: float
    """The lowest loss of the whole table."""

    def shifted(self, share: float) -> "Cut":
        small, large = (
            Sample(each.runs, each.loss + share * self.lowest) for each in (self.small, self.large)
        )
        return replace(self, small=small, large=large)


def read_tables() -> dict[str, pd.DataFrame]:
    tables = {path.stem: load_runs(path).finals() for path in sorted(DATA.glob("loss/*.csv"))}
    return tables | {"steplaw": audit_runs(load_runs(DATA / "loss-extra/steplaw-grid.csv")).runs}


def study_of(table: str) -> str:
    return table.split("-")[0]


def cuts_of(name: str, rows: pd.DataFrame) -> Iterator[Cut]:
    sample = sample_of(rows, "total")
    flops = sample.flops
    for gap, divisors in DIVISORS.items():
        for top in sorted({flops[flops <= flops.max() / each].max() for each in divisors}):
            small = sample.take(flops <= top / gap)
            large = sample.take((top / 3 <= flops) & (flops <= top))
            if len(small) >= 9 and small.models.max() >= 2:
                yield Cut(study_of(name), gap, small, large, sample.loss.min())


def mean_by_study(cuts: list[Cut], scores: list[float]) -> float:
    """Each gap counts once, and each study once within it."""
    keys = [[cut.gap for cut in cuts], [cut.study for cut in cuts]]
    return pd.Series(scores).groupby(keys).mean().groupby(level=0).mean().mean()


def features(rows: pd.DataFrame) -> np.ndarray:
    pilot = pilot_fit(sample_of(rows, "total"), FORM, VAGUE)
    unknowns = solve(pilot.objective(100 * pilot.weights(0.0)), pilot.unknowns[None]).unknowns
    return main_features(pilot.problem, unknowns)[0][0, :-1]


def misses_by_floor(cut: Cut, prior: Prior) -> np.ndarray:
    """The log miss of each tested run at each of `FLOORS`."""
    pilot = pilot_fit(cut.small, FORM, prior)
    weights, starts = (
        pilot.trusted(pilot.weights(LOCALITY)),
        np.tile(pilot.unknowns, (len(FLOORS), 1)),
    )
    misses = 0
    for each, share in prior_mixture(prior):
        data, main, minor = replace(pilot, prior=each).objective(weights)
        moves = np.outer(FLOORS - each.floor[0], [0, 0, 0, 1 / floor_belief(each, cut.small)[1]])
        terms = [data, replace(main, observed=main.observed + moves), minor]
        unknowns = solve(terms, starts, tolerance=1e-3).unknowns
        fits = CoefficientSamples.of(FORM, **pilot.problem.coefficients(unknowns))
        misses += share * np.log(fits.loss(cut.large.runs) / cut.large.loss).T
    return misses


def with_best_floor(cuts: list[Cut], prior: Prior) -> Prior:
    """The floor that forecasts best. A whole sweep's own is too loosely fitted to average."""
    fine = np.linspace(FLOORS[0], FLOORS[-1], 81)
    errors = [
        # Wide gaps have larger errors, and must not decide alone.
        np.mean([np.abs(np.interp(fine, FLOORS, run)) for run in misses_by_floor(cut, prior)], 0)
        / np.sqrt(cut.gap)
        for cut in cuts
    ]
    offsets = np.array([floor_offsets(cut.small)[0] for cut in cuts])

    def cost(values: np.ndarray) -> float:
        centres = values[0] + offsets @ values[1:]
        scores = [np.interp(at, fine, each) for at, each in zip(centres, errors, strict=True)]
        size = np.square(values[1:] * offsets.std(axis=0)).sum()
        return np.log(mean_by_study(cuts, scores)) + RIDGE * size

    simplex = [prior.floor[0], 0, 0] + 0.03 * np.eye(4, 3, -1)
    options = {"initial_simplex": simplex, "xatol": 1e-3}
    centre, *trend = minimize(cost, simplex[0], method="Nelder-Mead", options=options).x.tolist()
    by_flops, by_ratio = (round(each, 3) for each in trend)
    return replace(
        prior, floor=(round(centre, 2), prior.floor[1]), floor_trend=(by_flops, by_ratio)
    )


def coverage(law: Law, runs: Sample, bend: float) -> float:
    forecasts = replace(law, error=replace(law.error, bend=bend)).predict(runs.points)
    return np.mean([e.low <= loss <= e.high for e, loss in zip(forecasts, runs.loss, strict=True)])


def mean_coverage(cuts: list[Cut], laws: list[Law], bend: float) -> float:
    pairs = zip(laws, cuts, strict=True)
    return mean_by_study(cuts, [coverage(law, cut.large, bend) for law, cut in pairs])


def learn_beliefs(tables: dict[str, pd.DataFrame]) -> Prior:
    """`PRIOR`, with the centres of its beliefs, and the exponents' spreads, from these tables."""
    found = pd.DataFrame([features(rows) for rows in tables.values()], list(tables))
    studies = found.groupby(study_of).mean()
    spreads = studies.std() * np.sqrt(1 + 1 / len(studies))
    beliefs = zip(studies.mean().round(2).tolist(), spreads.round(2).tolist(), strict=True)
    prior = replace(PRIOR, **dict(zip(("decay", "gamma", "balance"), beliefs, strict=True)))
    prior = replace(prior, floor=(VAGUE.floor[0], PRIOR.floor[1]), floor_trend=VAGUE.floor_trend)
    return with_best_floor([cut for each in tables.items() for cut in cuts_of(*each)], prior)


def learn_bend(cuts: list[Cut], prior: Prior) -> Prior:
    shifted = [cut.shifted(SHIFT) for cut in cuts]
    laws = [law_of(forecast(cut.small, FORM, prior, 60), cut.small) for cut in shifted]
    least = bisect_left(BENDS, SHIFTED_COVERAGE, key=partial(mean_coverage, shifted, laws))
    return replace(prior, bend=round(float(BENDS[least]), 3))


def print_plain_coverage(cuts: list[Cut]) -> None:
    """`plain_bend` is checked and not refitted, since the published laws' intervals rest on it."""
    fits = [(cut, fit_form(cut.small, FORMS["chinchilla"], 100)) for cut in cuts]
    cuts, laws = zip(*((cut, law_of(it, cut.small)) for cut, it in fits if it.draws), strict=True)
    print(f"The paper's method covers {mean_coverage(cuts, laws, PRIOR.plain_bend):.0%}")


def print_besiroglu_uncertainty() -> None:
    sample = sample_of(load_runs(DATA / "loss-extra/chinchilla-240.csv").finals(), "total")
    fitted = fit_form(sample, FORMS["chinchilla"], 4000)
    unknowns = Problem(FORMS["chinchilla"], CHINCHILLA_CENTRE).unknowns(fitted.draws.arrays)
    print("Root of the covariance:", np.linalg.cholesky(np.cov(unknowns)).round(5).tolist())
    print(fitted.error)


if __name__ == "__main__":
    tables = read_tables()
    cuts = [cut for each in tables.items() for cut in cuts_of(*each)]
    print(learn_bend(cuts, learn_beliefs(tables)))
    print_plain_coverage(cuts)
    print_besiroglu_uncertainty()
