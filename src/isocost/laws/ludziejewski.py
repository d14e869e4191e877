"""The joint law of dense models and mixtures of Ludziejewski et al. 2025 (arXiv:2502.05172).

    L = a·Ê^δ·N^(α + γ ln Ê) + b·Ê^ω·D^(β + ζ ln Ê) + c

N is active, and Ê a saturating function of the number of experts E. For each E this is a
Chinchilla law, so each term of a mixture equals that of some dense run.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from isocost.laws.coefficients import CoefficientSamples
from isocost.laws.experts import BORROWED_EXPERTS, ExpertEffect
from isocost.laws.forms import FORMS
from isocost.laws.law import Law
from isocost.laws.solver import find_root
from isocost.laws.variables import SPARSITY, Family, FittedRange, Variables
from isocost.shapes.arrays import FloatArray

_TERMS = {"params": (35.91, -0.2285, -0.1889, 0.0098), "tokens": (35.98, 0.5529, -0.1775, -0.0259)}
"""(a, δ, α, γ) and (b, ω, β, ζ)."""
_FLOOR = 1.3637
_START, _MOST = 2.0732, 290.4521
_VOCAB = 50_257
_WIDTH_PER_LAYER = 64
_ACTIVE_WEIGHTS, _EXPERT_WEIGHTS = 13, 9
"""In a layer, over the squared width."""
_MOST_SPARSITY = 15.6
"""32 experts, with 321M active parameters and 5B in all."""


def _power_law(name: str, experts: Any) -> tuple[Any, Any]:
    """The log scale and the exponent of one term."""
    scale, by_experts, exponent, interaction = _TERMS[name]
    log_experts = -np.log(1 / (experts - 1 + 1 / (1 / _START - 1 / _MOST)) + 1 / _MOST)
    return np.log(scale) + by_experts * log_experts, exponent + interaction * log_experts


def _experts(active: FloatArray, sparsity: FloatArray) -> FloatArray:
    """The experts that give a model of the paper's proportions this sparsity."""

    def left_over(log_width: FloatArray) -> FloatArray:
        width = np.exp(log_width)
        return 1 - (2 * _VOCAB * width + _ACTIVE_WEIGHTS * width**3 / _WIDTH_PER_LAYER) / active

    width = np.exp(find_root(left_over, -10.0, 25.0, bisections=12, secants=3).value)
    return 1 + (sparsity - 1) * active / (_EXPERT_WEIGHTS * width**3 / _WIDTH_PER_LAYER)


@dataclass(frozen=True, kw_only=True)
class _JointEffect(ExpertEffect):
    """The paper gives no uncertainty, so the draws scatter about it as the borrowed effect's do."""

    def log_factors(self, runs: Variables, draws: int = 0) -> tuple[FloatArray, FloatArray]:
        experts, factors = _experts(runs["params"], runs[SPARSITY]), []
        drawn, central = super().log_factors(runs, draws), super().log_factors(runs)
        for name, own, centre in zip(_TERMS, drawn, central, strict=True):
            (scale, exponent), (dense_scale, dense) = (_power_law(name, it) for it in (experts, 1))
            gain = (scale - dense_scale + (exponent - dense) * np.log(runs[name])) / dense
            factors.append(gain + own - centre)
        return factors[0], factors[1]


def ludziejewski_law() -> Law:
    (log_a, alpha), (log_b, beta) = (_power_law(name, 1) for name in _TERMS)
    effect = replace(BORROWED_EXPERTS, seen=(1.2, _MOST_SPARSITY), most_sparsity=_MOST_SPARSITY)
    return Law(
        name="ludziejewski",
        source="Ludziejewski et al. 2025, arXiv:2502.05172, of dense models and top-1 mixtures",
        corpus="that study's corpus, with a vocabulary of 50,257",
        fitted_range=FittedRange(
            params=(79e6, 2.7e9), tokens=(0.5e9, 80e9), flops=(2.4e17, 5.3e20)
        ),
        family=Family(vocab=_VOCAB, tied=False, width_per_layer=(64, 80)),
        surface=CoefficientSamples.of(
            FORMS["chinchilla"],
            E=_FLOOR,
            A=np.exp(log_a),
            B=np.exp(log_b),
            alpha=-alpha,
            beta=-beta,
        ),
        experts=_JointEffect(**vars(effect)),
    )
