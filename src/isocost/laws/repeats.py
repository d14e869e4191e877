"""What repeated data is worth (Muennighoff et al. 2023, arXiv:2305.16264)."""

import numpy as np
from numpy.typing import ArrayLike

from isocost.shapes.arrays import FloatArray

TOKEN_REPEATS = 15.387756
"""Endless repeats are worth this many further epochs of fresh data."""
PARAM_REPEATS = 5.309743
PARAMS_PER_UNIQUE_TOKEN = 0.0509865


def discounted(amount: ArrayLike, fresh: ArrayLike, repeats: ArrayLike) -> FloatArray:
    """`amount` counts in full up to `fresh`, and for exponentially less beyond it."""
    fresh = np.minimum(amount, fresh)
    return fresh * (1 - repeats * np.expm1((1 - np.divide(amount, fresh)) / repeats))


def effective_tokens(tokens: ArrayLike, unique_tokens: ArrayLike) -> FloatArray:
    """The fresh tokens that would teach as much: 4 epochs are worth 3.73."""
    return discounted(tokens, unique_tokens, TOKEN_REPEATS)
