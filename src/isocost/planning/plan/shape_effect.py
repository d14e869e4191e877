"""What width and depth do to loss, for a law that does not know.

The curve is the Gemstones law's. Its height is pooled with the Wide or Deep study, which found a
smaller effect. It is expressed as a share of parameters lost, which carries over to other
corpora and sizes better than a loss does.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from isocost.laws.law import Law
from isocost.laws.points import Points
from isocost.laws.published import PUBLISHED
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import DEFAULT_VOCAB

RATIOS_WITH_EVIDENCE = (32, 256)
LARGEST_WITH_EVIDENCE = 2e9

# Wide or Deep (manojtumu): final losses of 2048 x 8 and 1024 x 32, with their spread over seeds.
_STUDY_BLOCK_PARAMS = 398_458_880
_STUDY_GAP = 2.7909 - 2.7727
_STUDY_GAP_SD = float(np.hypot(0.0018, 0.0021))
_GEMSTONES_RESIDUAL_SD = 0.022

WEIGHTS_PER_SQUARED_WIDTH = 12


def shape_at_ratio(non_embedding_params: Any, ratio: Any) -> tuple[FloatArray, FloatArray]:
    """Width and layers, not rounded."""
    width = np.cbrt(non_embedding_params * ratio / WEIGHTS_PER_SQUARED_WIDTH)
    return width, width / ratio


def _gemstones_loss(non_embedding_params: Any, ratio: Any) -> FloatArray:
    law = PUBLISHED["gemstones"]
    assert isinstance(law, Law)
    width, layers = shape_at_ratio(non_embedding_params, ratio)
    # One embedding table, as in the study. Tokens have a term of their own, which cancels.
    params = non_embedding_params + DEFAULT_VOCAB * width
    return law.loss(Points(params, 1e11, width=width, layers=layers))


@dataclass(frozen=True)
class PooledGap:
    """How far the loss of ratio 256 is behind that of ratio 32, at 400M block parameters."""

    gemstones: float
    study: float
    pooled: float
    sd: float


@cache
def pooled_gap() -> PooledGap:
    """A random-effects mean (DerSimonian and Laird), with half the disagreement as its spread."""
    deep, wide = (_gemstones_loss(_STUDY_BLOCK_PARAMS, ratio) for ratio in RATIOS_WITH_EVIDENCE)
    gemstones = float(wide - deep)
    variances = np.square([_GEMSTONES_RESIDUAL_SD, _STUDY_GAP_SD])
    between = max(0.0, ((gemstones - _STUDY_GAP) ** 2 - variances.sum()) / 2)
    pooled = float(np.average([gemstones, _STUDY_GAP], weights=1 / (variances + between)))
    return PooledGap(gemstones, _STUDY_GAP, pooled, sd=abs(gemstones - _STUDY_GAP) / 2)


def log_params_lost(non_embedding_params: Any, ratio: Any, usual_ratio: Any) -> FloatArray:
    """A model at `ratio` learns like one smaller by this log factor at `usual_ratio`."""
    step = 0.1
    usual = _gemstones_loss(non_embedding_params, usual_ratio)
    slope = (_gemstones_loss(non_embedding_params * np.exp(-step), usual_ratio) - usual) / step
    gap = pooled_gap()
    behind = _gemstones_loss(non_embedding_params, ratio) - usual
    return gap.pooled / gap.gemstones * behind / slope
