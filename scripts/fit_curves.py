"""Fit the constants of `laws/annealing.py`, and score them with each source left out.

Usage: python scripts/fit_curves.py     (reads $ISOCOST_DATA/curves)

Each run's last loss is forecast from its start: alone, and with the finished runs of its table that
have at most a third of its compute. The three EPFL tables are one source. Each table counts once.
"""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from isocost.estimate import Z_90
from isocost.laws import annealing
from isocost.laws.annealing import FITTED, SHARES, Constants, Curve, LrSchedule
from isocost.laws.solver import ObjectiveTerm, PseudoHuber, solve

SCORED_SHARE = 0.3
ERRORS = ("recipe_error", "decay_error", "trend_error", "floor_error")


def curve_of(points):
    first = points.iloc[0]
    names = ("total_tokens", "warmup_tokens", "decay_tokens", "final_lr_fraction")
    return Curve(
        tokens=points.tokens.to_numpy(float),
        loss=points.loss.to_numpy(),
        schedule=LrSchedule(kind=first.schedule, **{it: float(first[it]) for it in names}),
        params=float(first.params),
        lr=first.lr,
    )


def read_cases(shares=SHARES):
    """Each forecast's labels, its own extrapolation, its references and the true log loss."""
    cases = []
    for path in sorted(Path(os.environ["ISOCOST_DATA"], "curves").glob("*.csv")):
        table = pd.read_csv(path).groupby("run")
        curves, runs = {name: curve_of(it) for name, it in table}, table.first()
        compute = runs.params.astype(float) * runs.total_tokens
        for name in runs.index[runs.target]:
            whole = curves[name]
            smaller = (compute <= compute[name] / 2.997) & (runs.trunk != runs.trunk[name])
            for share in shares:
                seen = whole.tokens <= share * whole.schedule.total_tokens
                start = replace(whole, tokens=whole.tokens[seen], loss=whole.loss[seen])
                if not (own := annealing.extrapolate(start, whole.tokens[-1])):
                    continue
                labels = {"source": path.stem.split("-")[0], "table": path.stem, "share": share}
                truth = np.log(whole.last_loss)
                cases.append((labels | {"setting": "alone"}, own, [], truth))
                if smaller.any():
                    ladder = [curves[it] for it in runs.index[smaller]]
                    references = annealing.reference_runs(start, ladder)
                    cases.append((labels | {"setting": "ladder"}, own, references, truth))
    return cases


def moved(cases, constants):
    """Forecasts are linear in the borrowed gain, so no curve is fitted again."""

    def move(it):
        gains = [each.borrowed_gain(it.covariates) for each in (constants, FITTED)]
        return it.with_gain(gains[0] / gains[1])

    return [
        (labels, move(own), [(move(it), end) for it, end in references], truth)
        for labels, own, references, truth in cases
    ]


def score(cases, constants):
    rows = []
    for labels, own, references, truth in cases:
        mean, variance = annealing.corrected([own], references, constants)
        rows.append(labels | {"error": mean[0] - truth, "sd": np.sqrt(variance[0, 0])})
    return pd.DataFrame(rows)


def equal_tables(labels):
    return 1 / labels.groupby(["setting", "table"]).share.transform("size").to_numpy()


def fit_gain(cases):
    """K's level and powers, by robust least squares on the forecasts made alone."""
    labels, owns, _, truth = zip(*(it for it in cases if it[0]["setting"] == "alone"), strict=True)
    log_loss, by_gain = np.array([(it.log_loss, it.by_gain) for it in owns])[..., 0].T
    design = np.array([[1, *it.covariates] for it in owns]).T

    def model(changes):
        ratio = np.exp(changes @ design)
        return log_loss + (ratio - 1) * by_gain, (ratio * by_gain)[:, None] * design

    weight = equal_tables(pd.DataFrame(labels))
    term = ObjectiveTerm(model, np.array(truth), PseudoHuber(0.003), weight)
    level, *powers = solve([term], np.zeros((1, 3))).best
    found = FITTED.gain * np.exp(level), *np.add(powers, [FITTED.lr_power, FITTED.length_power])
    return Constants(*np.round(found, 4).tolist(), widening=(1,) * len(SHARES))


def fit(cases):
    """The gain first, then the rest by likelihood under Student's t."""
    gains = fit_gain(cases)
    cases = moved(cases, gains)

    def constants(unknowns, digits=16):
        errors = dict(zip(ERRORS, np.exp(unknowns[3:]).round(digits).tolist(), strict=True))
        return replace(gains, recipe_powers=tuple(unknowns[:3].round(digits).tolist()), **errors)

    def misfit(unknowns):
        scores = score(cases, constants(unknowns))
        surprise = np.log(scores.sd) + 3.5 * np.log1p((scores.error / scores.sd) ** 2 / 6)
        return np.average(surprise, weights=equal_tables(scores))

    # The start knows nothing of the shipped powers, which have seen every source.
    start = [0, 0, 0, *np.log([0.1, 0.1, 0.1, 0.001])]
    bounds = [(-2, 2)] * 3 + [(None, 0)] * len(ERRORS)
    return constants(minimize(misfit, start, bounds=bounds, tol=1e-5).x, digits=4)


def covering_widening(scores):
    ratio = scores.error.abs() / scores.sd / Z_90
    covering = np.quantile(ratio, 0.9, weights=equal_tables(scores), method="inverted_cdf")
    return round(float(covering), 2)


def report(title, scores, widening):
    half = Z_90 * np.interp(scores.share, SHARES, widening) * scores.sd
    scores = scores.assign(
        miss=scores.error.abs(), covered=scores.error.abs() <= half, width=2 * half
    )
    by_table = scores.groupby(["share", "setting", "table"])[["error", "miss", "covered", "width"]]
    print(title)
    print(by_table.mean().loc[SCORED_SHARE].to_string(float_format="%.4f"))
    print(by_table.mean().groupby(["share", "setting"]).mean().to_string(float_format="%.4f"))


def main():
    cases, parts = read_cases(), []
    for source in sorted({it[0]["source"] for it in cases}):
        constants = fit([it for it in cases if it[0]["source"] != source])
        left_out = [it for it in cases if it[0]["source"] == source]
        parts.append(score(moved(left_out, constants), constants))
    scores, constants = pd.concat(parts, ignore_index=True), fit(cases)
    widening = tuple(covering_widening(it) for _, it in scores.groupby("share"))
    print(replace(constants, widening=widening))
    report("With each source left out:", scores, widening)
    report("Fitted on every source:", score(moved(cases, constants), constants), widening)


if __name__ == "__main__":
    main()
