"""The default law: what the public sweeps have in common, with their disagreement as its draws.

Each study is fitted with L = E + (A/N^alpha + B/D^beta)^gamma. Four features of such a fit stay the
same when the loss is shifted or scaled, and so carry between corpora: the logs of decay
(gamma·alpha·beta/(alpha + beta)), gamma, alpha/beta, and the best tokens per parameter. The law has
their means over the studies, and each draw is one more study from their covariance.

The level of the loss does not carry. It is pinned to MassiveText's at two runs, so that it can be
read beside the Chinchilla paper. No best size or ratio of two plans' compute depends on that level.

`scripts/fit_consensus.py` measures `SWEEPS`.
"""

from dataclasses import dataclass

import numpy as np

from isocost.laws.coefficients import (
    DRAWS,
    ERROR_SCORES,
    CoefficientSamples,
    FormError,
    even_scores,
)
from isocost.laws.forms import FORMS
from isocost.laws.law import Law
from isocost.laws.variables import FittedRange
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import textbook_flops

FORM = FORMS["outer"]
CENTRE_FLOPS = 1e20
"""About the middle of the sweeps. The best tokens per parameter is taken here."""
PINNED_RUNS = {"params": np.array([3e8, 1e10]), "tokens": np.array([6e9, 2e11])}


@dataclass(frozen=True, kw_only=True)
class Sweeps:
    studies: int
    fitted_range: FittedRange
    means: tuple[float, ...]
    """Of the four features."""
    root: tuple[tuple[float, ...], ...]
    """The Cholesky factor of their covariance, for a new study."""
    pinned_losses: tuple[float, float]
    """Those of `PINNED_RUNS` on MassiveText."""
    noise: float
    """The standard deviation of MassiveText's runs about the law, in log loss."""


SWEEPS = Sweeps(
    studies=13,
    fitted_range=FittedRange(
        params=(10.57e6, 25.12e9),
        tokens=(18.48e6, 5e12),
        flops=(1.072e17, 4.115e23),
        tokens_per_param=(0.01891, 7237),
    ),
    means=(-2.018, -0.7654, 0.1428, 2.991),
    root=(
        (0.2485, 0, 0, 0),
        (0.0576, 0.2387, 0, 0),
        (-0.06026, -0.1018, 0.2461, 0),
        (0.1051, -0.3652, -0.1302, 0.495),
    ),
    pinned_losses=(2.902, 2.112),
    noise=0.01089,
)


def consensus_law(sweeps: Sweeps = SWEEPS) -> Law:
    means = np.array(sweeps.means)[:, None]
    scores = even_scores(DRAWS, ERROR_SCORES + len(means))[ERROR_SCORES:]
    params, tokens = (float(each[-1]) for each in PINNED_RUNS.values())
    return Law(
        name="consensus",
        source=f"the mean of {sweeps.studies} public studies, with their disagreement as its range",
        corpus="MassiveText, as a scale for comparing plans",
        fitted_range=sweeps.fitted_range,
        surface=_pinned(means, sweeps.pinned_losses),
        draws=_pinned(means + sweeps.root @ scores, sweeps.pinned_losses),
        # The draws already differ in how far the loss falls and in how the best size grows.
        error=FormError(
            params=params,
            tokens=tokens,
            loss=sweeps.pinned_losses[-1],
            bend=0,
            tilt=0,
            drift=0,
            noise=sweeps.noise,
        ),
    )


def _pinned(features: FloatArray, losses: tuple[float, float]) -> CoefficientSamples:
    """For each column of features, the law that has them and passes through the pinned runs."""
    decay, gamma, balance, ratio = np.exp(features)
    alpha = decay / gamma * (1 + balance)
    beta = alpha / balance
    # At the best size, alpha·A/N^alpha = beta·B/D^beta.
    size = np.sqrt(CENTRE_FLOPS / textbook_flops(ratio, 1))
    a, b = size**alpha / alpha, (ratio * size) ** beta / beta
    exponents = {"alpha": alpha, "beta": beta, "gamma": gamma}
    unscaled = CoefficientSamples.of(FORM, E=0 * a, A=a, B=b, **exponents)
    first, last = unscaled.loss(PINNED_RUNS).T
    scale = (losses[0] - losses[1]) / (first - last)
    inner = scale ** (1 / gamma)
    floor = losses[1] - scale * last
    return CoefficientSamples.of(FORM, E=floor, A=a * inner, B=b * inner, **exponents)
