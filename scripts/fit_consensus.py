"""Measure `SWEEPS` in `isocost.laws.consensus`, and score its best size with each study left out.

Usage: ISOCOST_DATA=FOLDER python scripts/fit_consensus.py
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from learn_prior import VAGUE, read_tables, study_of

from isocost.laws.coefficients import CoefficientSamples
from isocost.laws.consensus import CENTRE_FLOPS, FORM, PINNED_RUNS, Sweeps, consensus_law
from isocost.laws.law import Law, best_size, on_budget
from isocost.laws.objective import Problem, main_features
from isocost.laws.published import PUBLISHED
from isocost.laws.routes import isoflop_curves
from isocost.laws.rows import sample_of
from isocost.laws.solver import Huber, ObjectiveTerm, PseudoHuber, solve
from isocost.laws.variables import FittedRange, Sample

PINNED_TABLE = "chinchilla"
FEATURES = ["decay", "gamma", "balance", "ratio"]
LEAST_FLOPS = 1e17
"""Smaller runs are mostly embedding and warm-up, and unlike any that is planned."""
LOCALITY = 0.3
"""A run's weight is its compute to this power."""
PENALTY = Huber(0.005)
INDEPENDENT_RUNS = 50


def fit_table(sample: Sample) -> dict[str, object]:
    """The features, with the best tokens per parameter at the table's own middle compute."""
    problem = Problem(FORM, sample.runs)
    weights = sample.flops**LOCALITY / (sample.flops**LOCALITY).sum()
    trust = min(INDEPENDENT_RUNS, len(sample)) / PENALTY.delta**2
    # A weak prior holds the exponents that a narrow sweep leaves free, and not the floor.
    centres, spreads = np.array([VAGUE.decay, VAGUE.gamma, VAGUE.balance, (0, np.inf)]).T
    terms = [
        ObjectiveTerm(problem, sample.log_loss, PENALTY, trust * weights),
        ObjectiveTerm(lambda it: main_features(problem, it), centres, PseudoHuber(), spreads**-2),
    ]
    unknowns = solve(terms, problem.starts(sample.loss)).best[None]
    surface = CoefficientSamples.of(FORM, **problem.coefficients(unknowns))
    _, a, b, alpha, beta, _ = surface.first.values()
    log_flops = weights @ np.log(sample.flops)
    work = log_flops - np.log(6)
    log_size = (np.log(alpha * a / (beta * b)) + beta * work) / (alpha + beta)
    features = [*main_features(problem, unknowns)[0][0, :-1], work - 2 * log_size]
    return dict(zip(FEATURES, features, strict=True), log_flops=log_flops, surface=surface)


def rounded(values: object) -> tuple[float, ...]:
    return tuple(float(f"{each:.4g}") for each in np.ravel(values))


def pool(fits: pd.DataFrame, samples: dict[str, Sample]) -> Sweeps:
    """Each study counts once. `samples` may hold tables that `fits` leaves out."""
    studies = fits[[*FEATURES, "log_flops"]].groupby(study_of).mean()
    # Moved to one compute by the common trend, since a narrow sweep's own is mostly noise.
    trend = np.tanh(studies.balance.mean() / 2)
    studies["ratio"] += trend * (np.log(CENTRE_FLOPS) - studies.pop("log_flops"))
    covariance = studies.cov() * (1 + 1 / len(studies))
    params, tokens = (
        np.concatenate([samples[name].runs[count] for name in fits.index]) for count in PINNED_RUNS
    )
    spans = vars(FittedRange.of(params, tokens)).items()
    pinned = samples[PINNED_TABLE]
    sweeps = Sweeps(
        studies=len(studies),
        fitted_range=FittedRange(**{name: rounded(span) for name, span in spans if span}),
        means=rounded(studies.mean()),
        root=tuple(map(rounded, np.linalg.cholesky(covariance))),
        pinned_losses=rounded(fit_table(pinned)["surface"].loss(PINNED_RUNS)),
        noise=0,
    )
    misses = np.log(consensus_law(sweeps).loss(pinned.points) / pinned.loss)
    return replace(sweeps, noise=rounded(1.4826 * np.median(np.abs(misses)))[0])


def best_sizes_shown(rows: pd.DataFrame, fit: pd.Series) -> Iterator[tuple[str, float, float]]:
    """FLOPs and best sizes: that of the table's own fit, and its measured IsoFLOP minima."""
    flops = np.exp(fit.log_flops)
    yield "own fit", flops, np.sqrt(flops / 6 / np.exp(fit.ratio))
    for curve in isoflop_curves(rows, sample_of(rows, "total")) if "budget" in rows else ():
        if not curve.flag:
            yield "IsoFLOP minima", 6 * curve.params * curve.tokens, curve.params


def score_size(law: Law, flops: float, params: float) -> dict[str, float]:
    size = best_size(law, flops)
    return {
        "log miss": abs(np.log(size.value / params)),
        "covered": float(size.low <= params <= size.high),
        "half width": np.log(size.high / size.low) / 2,
    }


def main() -> None:
    tables = {
        name: rows[6.0 * rows.params * rows.tokens >= LEAST_FLOPS]
        for name, rows in read_tables().items()
    }
    samples = {name: sample_of(rows, "total") for name, rows in tables.items()}
    fits = pd.DataFrame(map(fit_table, samples.values()), list(samples))
    print(f"SWEEPS = {(sweeps := pool(fits, samples))}\n")
    scores = []
    for name, rows in tables.items():
        left_out = consensus_law(pool(fits[fits.index.map(study_of) != study_of(name)], samples))
        for law in (left_out, PUBLISHED["besiroglu"]):
            for against, flops, params in best_sizes_shown(rows, fits.loc[name]):
                keys = {"against": against, "law": law.name, "study": study_of(name)}
                scores.append(keys | score_size(law, flops, params))
    studies = pd.DataFrame(scores).groupby(["against", "law", "study"]).mean()
    print(studies.xs(left_out.name, level="law").round(2))
    print(studies.groupby(["against", "law"]).mean().round(2))
    law = consensus_law(sweeps)
    for flops in (1e19, 1e21, 1e23, 1e25):
        size = best_size(law, flops)
        ratios = flops / 6 / np.square([size.value, size.high, size.low])
        loss = law.predict(on_budget(size.value, flops))[0]
        print(f"{flops:.0e} FLOPs: tokens a parameter {ratios.round()}, loss {loss}")
    pinned = samples[PINNED_TABLE]
    value, low, high = np.array([(e.value, e.low, e.high) for e in law.predict(pinned.points)]).T
    covered = (low <= pinned.loss) & (pinned.loss <= high)
    print(
        f"MassiveText: {np.abs(value / pinned.loss - 1).mean():.1%} off, {covered.mean():.0%} held"
    )


if __name__ == "__main__":
    main()
