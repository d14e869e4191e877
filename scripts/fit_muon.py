"""Fit the constants of `muon_advantage` in `isocost.laws.advantage`, and score them.

At one size, AdamW needs some multiple of Muon's tokens for the same loss, and that multiple barely
changes with the length. Its log is fitted as a power of size. There are only four sizes, so the
standard errors are widened as Student's t asks. The runs are those of Wen et al. 2025.

Usage: ISOCOST_DATA=FOLDER python scripts/fit_muon.py
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from isocost.estimate import Z_90

RUNS = pd.read_csv(Path(os.environ["ISOCOST_DATA"]) / "loss-extra/optimizers.csv")


def log_token_multiples(runs: pd.DataFrame) -> np.ndarray:
    """For one size: how far along AdamW's own curve, in log tokens, each of Muon's losses lies."""
    adamw, muon = (runs[runs.optimizer == name] for name in ("adamw", "muon"))
    curve = np.polynomial.Polynomial.fit(np.log(adamw.loss), np.log(adamw.tokens), 2)
    pairs = adamw.merge(muon, on="tokens")
    return np.asarray(curve(np.log(pairs.loss_y)) - curve(np.log(pairs.loss_x)))


def fitted(gains: pd.Series) -> dict[str, float]:
    size = np.log(gains.index / RUNS.params.max())
    line = stats.linregress(size, np.log(gains))
    residuals = np.log(gains) - line.intercept - line.slope * size
    widening = stats.t.ppf(0.95, max(len(gains) - 2, 1)) / Z_90
    return {
        "gain": np.exp(line.intercept),
        "gain_log_sd": widening * line.intercept_stderr,
        "decay": -line.slope,
        "decay_sd": widening * line.stderr,
        "scatter": widening * gains.mean() * residuals.std(ddof=2),
    }


if __name__ == "__main__":
    gains = pd.Series({n: log_token_multiples(runs).mean() for n, runs in RUNS.groupby("params")})
    print(", ".join(f"{name} = {value:.2g}" for name, value in fitted(gains).items()))
    for params, gain in gains.items():
        others = fitted(gains.drop(params))
        forecast = others["gain"] * (params / RUNS.params.max()) ** -others["decay"]
        print(f"{params:.3g}: measured {np.exp(gain):.2f}, from the others {np.exp(forecast):.2f}")
