"""The effect of repeated data, which a law with no terms of its own borrows.

The discounts are those of Muennighoff et al. 2023 (arXiv:2305.16264). Their law never rises with
size or passes, but their runs do. `scripts/fit_repeats.py` fits that rise.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from isocost.laws.variables import SPARSITY, WEIGHTS_PER_SQUARED_WIDTH, Variables
from isocost.shapes.arrays import FloatArray

TOKEN_REPEATS = 15.387756
"""Endless repeats are worth this many further epochs of fresh data."""
PARAM_REPEATS = 5.309743
PARAMS_PER_UNIQUE_TOKEN = 0.0509865
PUBLISHED_REPEATS = {
    "token_repeats": TOKEN_REPEATS,
    "param_repeats": PARAM_REPEATS,
    "params_per_unique_token": PARAMS_PER_UNIQUE_TOKEN,
}
PASSES_AS_GOOD_AS_FRESH = 4
PASSES_WITHOUT_OVERFITTING = 10
REPEATS_SPREAD = 0.45
"""The standard deviation of a borrowed effect of repeats on log loss, as a share of the effect."""

_MOST_OVERFITTING = 1.2
"""In log loss. The worst measured runs are about as bad as an untrained model."""


@dataclass(frozen=True)
class Overfitting:
    """Log loss rises by scale · ln(N / N₀)^power · x / (1 + x) where N > N₀.

    N₀ = safe_params · (U / 1B)^corpus_exponent is the largest model that U unique tokens bear for
    any number of passes, and x = ((passes − 10) / half_passes)^steepness. Every expert can
    memorise, so a mixture's N is taken to be its total.
    """

    scale: float
    safe_params: float
    corpus_exponent: float
    power: float
    half_passes: float
    steepness: float

    def log_rise(self, runs: Variables) -> FloatArray:
        if "unique_tokens" not in runs:
            return np.zeros(())
        unique = np.minimum(runs["unique_tokens"], runs["tokens"])
        safe = self.safe_params * (unique / 1e9) ** self.corpus_exponent
        surplus = np.maximum(np.log(runs["params"] * runs.get(SPARSITY, 1) / safe), 0)
        passes = np.maximum(runs["tokens"] / unique - PASSES_WITHOUT_OVERFITTING, 0)
        exposure = (passes / self.half_passes) ** self.steepness
        rise = self.scale * surplus**self.power * exposure / (1 + exposure)
        return _MOST_OVERFITTING * np.tanh(rise / _MOST_OVERFITTING)


OVERFITTING = Overfitting(
    scale=0.123,
    safe_params=366e6,
    corpus_exponent=0.746,
    power=2.48,
    half_passes=86.8,
    steepness=1.53,
)


def discounted(amount: ArrayLike, fresh: ArrayLike, repeats: ArrayLike) -> FloatArray:
    """`amount` counts in full up to `fresh`, and for exponentially less beyond it."""
    fresh = np.minimum(amount, fresh)
    return fresh * (1 - repeats * np.expm1((1 - np.divide(amount, fresh)) / repeats))


def effective_tokens(tokens: ArrayLike, unique_tokens: ArrayLike) -> FloatArray:
    """The fresh tokens that would teach as much: 4 epochs are worth 3.73."""
    return discounted(tokens, unique_tokens, TOKEN_REPEATS)


def on_fresh_data(runs: Variables) -> dict[str, FloatArray]:
    """The runs that would learn as much with no repeats, overfitting aside.

    Parameters beyond what the corpus can feed are discounted at any length, as in the published
    law. Otherwise a vast model on one pass would look like the best use of a small corpus.
    """
    fresh = dict(runs)
    if "unique_tokens" not in fresh:
        return fresh
    unique = fresh.pop("unique_tokens")

    def kept(params: FloatArray) -> FloatArray:
        return discounted(params, PARAMS_PER_UNIQUE_TOKEN * unique, PARAM_REPEATS) / params

    fresh["tokens"] = effective_tokens(runs["tokens"], unique)
    fresh["params"] = runs["params"] * kept(runs["params"])
    if "width" in runs and "layers" in runs:
        # Surplus width and depth are worth no more than the parameters that they hold.
        side = np.cbrt(kept(WEIGHTS_PER_SQUARED_WIDTH * runs["width"] ** 2 * runs["layers"]))
        fresh["width"], fresh["layers"] = side * runs["width"], side * runs["layers"]
    return fresh
