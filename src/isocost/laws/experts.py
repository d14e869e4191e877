"""The effect of experts on loss, as the dense run that learns as much as a mixture does.

A mixture has N active parameters, R times as many in all, and trains on D tokens. It reaches the
loss of a dense model of N·exp(w·g) parameters on D·exp(v·g) tokens, where g = ln R / (1 + s·ln R).
So it saves a factor exp((w + v)·g) of compute, which grows with R without a best value.
`scripts/fit_experts.py` fits `BORROWED_EXPERTS`; `expert_fit` learns the effect from a user's runs.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from isocost.estimate import QUANTILES, Estimate
from isocost.laws.coefficients import DRAWS, even_scores
from isocost.laws.variables import SPARSITY, Finite, Positive, Span, Spread, Variables
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import textbook_flops

MOST_SPARSITY = 32.0
"""Total over active parameters. Beyond it there is one study, of top-1 routing."""
COEFFICIENTS = ("w", "v", "s")

_LEAST_SHARE = 0.05
"""Of the effect, that a draw keeps however far it drifts."""

Triple = tuple[Finite, Finite, Finite]


@cache
def effect_scores(count: int, seed: int) -> FloatArray:
    """Fixed draws of unit variance, in an order of their own for each seed."""
    return np.random.default_rng(seed).permutation(even_scores(count, 1)[0])


def scaled(runs: Variables, log_params: FloatArray, log_tokens: FloatArray) -> Variables:
    """The runs with a larger model of the same proportions, trained for longer on one corpus."""
    side = log_params / 3
    logs = {"params": log_params, "width": side, "layers": side, "tokens": log_tokens}
    return {k: each * np.exp(logs[k]) if k in logs else each for k, each in runs.items()}


def log_gains(coefficients: Any, sparsity: Any, reference: float) -> tuple[FloatArray, FloatArray]:
    """w·g and v·g, less their values at the reference sparsity. `coefficients` is (w, v, s)."""
    w, v, s = coefficients
    own, other = (np.log(it) / (1 + s * np.log(it)) for it in (sparsity, reference))
    return w * (own - other), v * (own - other)


@dataclass(frozen=True, kw_only=True)
class ExpertEffect:
    coefficients: tuple[Positive, Positive, Positive]
    """w, v and s."""
    root: tuple[Triple, Triple, Triple]
    """The Cholesky factor of the covariance of their logs."""
    flops: Positive
    """Where the evidence ends."""
    drift: Spread
    """Standard deviation of the effect's relative change, for each e-fold of compute past that."""
    seen: Span | None = None
    """The sparsity of the mixtures behind the law. None where the effect is borrowed."""
    most_sparsity: Positive = MOST_SPARSITY
    """The highest that the evidence covers."""
    usual_sparsity: Positive = 1.0
    """That of the models which the law's formula describes."""
    surest_sparsity: Positive = 1.0
    """That of the best runs on average, whose loss is known whatever the effect is."""

    def coefficient_draws(self, count: int) -> FloatArray:
        """(3, count)."""
        scores = [effect_scores(count, seed) for seed in range(len(COEFFICIENTS))]
        return np.array(self.coefficients)[:, None] * np.exp(np.array(self.root) @ scores)

    def multipliers(self, runs: Variables) -> list[Estimate]:
        """For each of a row of runs, the compute of a dense run of equal loss over its own."""

        as_dense = {**runs, SPARSITY: np.ones_like(runs[SPARSITY])}

        def ratios(draws: int) -> FloatArray:
            own, dense = (self.equivalent(it, draws) for it in (runs, as_dense))
            return own["params"] / dense["params"] * own["tokens"] / dense["tokens"]

        value, (low, high) = ratios(0), np.quantile(ratios(DRAWS), QUANTILES, axis=0)
        columns = value, np.minimum(low, value), np.maximum(high, value)
        return list(map(Estimate, *(column.tolist() for column in columns)))

    def equivalent(self, runs: Variables, draws: int = 0) -> Variables:
        """Runs of equal loss at the usual sparsity. With `draws`, arrays gain a leading axis."""
        others = {name: each for name, each in runs.items() if name != SPARSITY}
        return scaled(others, *self.log_factors(runs, draws))

    def log_factors(self, runs: Variables, draws: int = 0) -> tuple[FloatArray, FloatArray]:
        """On parameters, and on tokens."""
        sparsity = runs[SPARSITY]
        if not draws:
            return log_gains(self.coefficients, sparsity, self.usual_sparsity)
        shape = (draws, *(1,) * max(each.ndim for each in runs.values()))
        drawn = log_gains(
            self.coefficient_draws(draws).reshape(-1, *shape), sparsity, self.surest_sparsity
        )
        known = log_gains(self.coefficients, self.surest_sparsity, self.usual_sparsity)
        beyond = np.log1p(textbook_flops(runs["params"], runs["tokens"]) / self.flops)
        drift = self.drift * effect_scores(draws, len(COEFFICIENTS)).reshape(shape)
        share = np.maximum(1 + drift * beyond, _LEAST_SHARE)
        return known[0] + share * drawn[0], known[1] + share * drawn[1]


# The spreads of v and s alone are set, and broad. With the drift, the interval at 1e23 FLOPs spans
# the published laws of Ludziejewski, Krajewski and Tian et al.
BORROWED_EXPERTS = ExpertEffect(
    coefficients=(0.516, 0.11, 0.046),
    root=((0.24, 0, 0), (0.24, 0.5, 0), (0, 0, 0.8)),
    flops=3e20,
    drift=0.04,
)
