"""The effect of experts on loss: the dense run that learns as much as a mixture does.

A mixture has N active parameters, R times as many in all, and trains on D tokens. It reaches the
loss of a dense model of N · exp(w·g) parameters on D · exp(v·g) tokens, where
g = ln R / (1 + s·ln R). So it saves a factor exp((w + v)·g) of compute, which never stops growing.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from isocost.laws.coefficients import even_scores
from isocost.laws.variables import SPARSITY, Positive, Span, Spread, Variables
from isocost.shapes.arrays import FloatArray

MOST_SPARSITY = 32.0
"""Total over active parameters. Beyond it there is one study, of top-1 routing."""


@cache
def effect_scores(count: int, seed: int) -> FloatArray:
    """Fixed draws of unit variance, in an order of their own for each seed."""
    return np.random.default_rng(seed).permutation(even_scores(count, 1)[0])


def scaled(runs: Variables, log_params: FloatArray, log_tokens: FloatArray) -> Variables:
    """The runs with a larger model of the same proportions, and more data for as many epochs."""
    side = log_params / 3
    logs = {"params": log_params, "width": side, "layers": side}
    logs |= {"tokens": log_tokens, "unique_tokens": log_tokens}
    return {k: each * np.exp(logs[k]) if k in logs else each for k, each in runs.items()}


@dataclass(frozen=True, kw_only=True)
class ExpertEffect:
    params_exponent: Spread
    tokens_exponent: Spread
    saturation: Spread
    log_sd: Spread
    """Of the factor by which both exponents may be off together."""
    seen: Span | None = None
    """The sparsity of the law's own mixtures. None where the effect is borrowed."""
    most_sparsity: Positive = MOST_SPARSITY

    def as_dense(self, runs: Variables, draws: int = 0) -> Variables:
        """The dense runs of equal loss. With `draws`, their arrays gain a leading axis."""
        dense = dict(runs)
        log_sparsity = np.log(dense.pop(SPARSITY))
        gain = log_sparsity / (1 + self.saturation * log_sparsity)
        if draws:
            trailing = (1,) * max(each.ndim for each in runs.values())
            gain = gain * np.exp(self.log_sd * effect_scores(draws, 0)).reshape(-1, *trailing)
        return scaled(dense, self.params_exponent * gain, self.tokens_exponent * gain)


BORROWED_EXPERTS = ExpertEffect(
    params_exponent=0.45, tokens_exponent=0.19, saturation=0.04, log_sd=0.2
)
