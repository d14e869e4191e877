"""One recipe's advantage over another, as the larger run of the other that learns as much.

With x = ln(N / N₀) and y = ln(D / D₀), a run of N parameters on D tokens has exp(offset) times the
loss that the other recipe reaches with

    N · exp(f · (params + params_by_size·x))  parameters, on
    D · exp(f · (tokens + tokens_by_size·x + tokens_by_length·y) · exp(−decay·x))  tokens.

f = exp(−fade·(x⁺ + y⁺)) lets an advantage fade past the largest measured run, (N₀, D₀).
`groups` fits an advantage to a user's runs, and `scripts/fit_muon.py` fits Muon's to public ones.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from isocost.estimate import QUANTILES, Estimate
from isocost.laws.coefficients import DRAWS
from isocost.laws.experts import effect_scores, scaled
from isocost.laws.variables import Finite, Positive, Variables
from isocost.shapes.arrays import FloatArray

_FIRST_SEED = 100
"""Of `effect_scores`, clear of those that the effect of experts takes."""


@dataclass(frozen=True, kw_only=True)
class Advantage:
    is_borrowed: bool = False
    params: Positive
    tokens: Positive
    least_params: Positive
    """Smaller models are given the advantage of this size."""
    coefficients: dict[str, Finite]
    """Those left out are zero."""
    draws: dict[str, tuple[Finite, ...]]

    @cached_property
    def _arrays(self) -> dict[str, FloatArray]:
        return {name: np.array(values) for name, values in self.draws.items()}

    def equivalent(self, runs: Variables, shape: tuple[int, ...] = ()) -> Variables:
        """By the fitted coefficients, or by their draws, which are laid out in `shape`."""
        size = np.log(np.maximum(runs["params"], self.least_params) / self.params)
        length = np.log(runs["tokens"] / self.tokens)
        beyond = np.maximum(size, 0) + np.maximum(length, 0)

        def value(name: str) -> Any:
            return self.value(name, shape)

        share = np.exp(-value("fade") * beyond)
        on_params = value("params") + value("params_by_size") * size
        on_tokens = value("tokens") + value("tokens_by_size") * size
        on_tokens = on_tokens + value("tokens_by_length") * length
        on_tokens = on_tokens * np.exp(-value("decay") * size)
        return scaled(runs, share * on_params, share * on_tokens)

    def value(self, name: str, shape: tuple[int, ...] = ()) -> Any:
        if shape and name in self._arrays:
            return np.resize(self._arrays[name], shape)
        return self.coefficients.get(name, 0.0)

    def multiplier(self, runs: Variables) -> Estimate:
        """For one run, the compute of its equivalent over its own."""
        value, draws = (
            it["params"] / runs["params"] * it["tokens"] / runs["tokens"]
            for it in (self.equivalent(runs), self.equivalent(runs, (DRAWS,)))
        )
        return Estimate(float(value), *np.quantile(draws, QUANTILES).tolist())


def drawn_scores(kinds: int, first: int = 0) -> FloatArray:
    """(kinds, draws) of unit variance, independent of the law's other draws."""
    return np.array([effect_scores(DRAWS, _FIRST_SEED + first + kind) for kind in range(kinds)])


@cache
def muon_advantage() -> Advantage:
    """Over AdamW, both tuned: a multiple of the tokens, which shrinks with size.

    From Wen et al. 2025, "Fantastic Pretraining Optimizers": 18 pairs of runs at four sizes.
    """
    gain, gain_log_sd, decay, decay_sd, scatter = 0.13, 0.27, 0.45, 0.24, 0.062
    scores = drawn_scores(3, first=20)
    draws = {
        "tokens": gain * np.exp(gain_log_sd * scores[0]),
        "decay": np.maximum(decay + decay_sd * scores[1], 0),
        "params": scatter * scores[2],
    }
    return Advantage(
        is_borrowed=True,
        params=1.6e9,
        tokens=1.9e11,
        least_params=2.7e8,
        coefficients={"tokens": gain, "decay": decay},
        draws={name: tuple(each.tolist()) for name, each in draws.items()},
    )
