"""The effect of width and depth on loss, which a law with no terms of its own borrows.

The curve is the Gemstones law's. Its height is pooled with the Wide or Deep study, which found a
smaller effect. It is expressed as a share of parameters lost, which carries over to other
corpora and sizes better than a loss does.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from isocost.laws.law import Law
from isocost.laws.published import PUBLISHED
from isocost.laws.variables import WEIGHTS_PER_SQUARED_WIDTH, Family, Points, UsualShape
from isocost.shapes.arrays import FloatArray, Numbers, ShapeArrays
from isocost.shapes.shape import DEFAULT_VOCAB

RATIOS_WITH_EVIDENCE = (32, 256)
LARGEST_WITH_EVIDENCE = 2e9
_FEWEST_BLOCK_PARAMS = 2e7
"""About those of the smallest Gemstones model. Below it, their law rewards width alone."""

# Wide or Deep (manojtumu): final losses of 2048 x 8 and 1024 x 32, with their spread over seeds.
_STUDY_BLOCK_PARAMS = 398_458_880
_STUDY_GAP = 2.7909 - 2.7727
_STUDY_GAP_SD = float(np.hypot(0.0018, 0.0021))
_GEMSTONES_RESIDUAL_SD = 0.022

USUAL_RATIO = 96
"""Width over layers, taken for a law's runs where they do not say."""

_SMALLEST_USUAL_EMBEDDING = 2 * 32 * DEFAULT_VOCAB
_LIKE_THE_RUNS = 2.5
"""Within this factor of the width/depth ratios of a law's runs, a shape is one of their family.

Ladders change their ratio as they grow, and the law has already absorbed that.
"""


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
    step, non_embedding_params = 0.1, np.maximum(non_embedding_params, _FEWEST_BLOCK_PARAMS)
    usual = _gemstones_loss(non_embedding_params, usual_ratio)
    slope = (_gemstones_loss(non_embedding_params * np.exp(-step), usual_ratio) - usual) / step
    gap = pooled_gap()
    behind = _gemstones_loss(non_embedding_params, ratio) - usual
    return gap.pooled / gap.gemstones * behind / slope


def with_usual_shape(law: Law) -> Law:
    """A law that needs a shape is told to assume `USUAL_RATIO` where it is given none."""
    family = law.family or Family()
    if not law.models_shape or family.usual_shape is not None:
        return law
    width, layers = map(float, shape_at_ratio(1e9, USUAL_RATIO))
    usual = UsualShape(
        params=1e9, width=width, layers=layers, width_exponent=1 / 3, layers_exponent=1 / 3
    )
    return replace(law, family=replace(family, usual_shape=usual))


def at_usual_shape(
    blocks: Numbers, embedding: Numbers, ratio: Numbers, usual_ratio: Numbers
) -> tuple[Numbers, Numbers]:
    """The parameters of a model of the usual ratio that learns as well, and the log share lost."""
    lost = log_params_lost(blocks, ratio, usual_ratio)
    return blocks * np.exp(-lost) + embedding * np.cbrt(usual_ratio / ratio * np.exp(-lost)), lost


@dataclass(frozen=True, kw_only=True)
class EffectiveSize:
    """Models as a law sees them. A textbook plan has no shape."""

    params: Numbers
    """Active, and counted as the law counts them."""
    sparsity: Numbers = None
    non_embedding_params: Numbers = None
    """Active."""
    width: Numbers = None
    layers: Numbers = None
    log_params_lost: Numbers = 0.0
    """To shape. It is already taken off `params`."""

    @property
    def log_sd(self) -> Numbers:
        """Of `params`, from the uncertainty of the shape effect."""
        gap = pooled_gap()
        return self.log_params_lost * gap.sd / gap.pooled


def usual_ratio_of(law: Law) -> float:
    ratios = law.family and law.family.width_per_layer
    return float(np.sqrt(ratios[0] * ratios[1])) if ratios else USUAL_RATIO


def effective_size(law: Law, shapes: ShapeArrays) -> EffectiveSize:
    """Credits each shape with the embedding that the law's runs had, whatever its own."""
    family = law.family or Family()
    vocab: Numbers = family.vocab or DEFAULT_VOCAB
    if not family.vocab and law.fitted_range.params[0] < _SMALLEST_USUAL_EMBEDDING:
        # Runs this small cannot have had the usual embedding, so the model's is the best guess.
        vocab = np.minimum(shapes.vocab, vocab)
    changes: dict[str, Any] = {"vocab": vocab, "tied": float(bool(family.tied))}
    embedding = law.params_of(replace(shapes, **changes)) - shapes.non_embedding_params
    blocks = shapes.non_embedding_params - shapes.idle_params
    params, lost = blocks + embedding, np.zeros_like(blocks)
    if not law.models_shape:
        ratio = shapes.width / shapes.layers
        params, lost = at_usual_shape(blocks, embedding, ratio, usual_ratio_of(law))
    return EffectiveSize(
        params=params,
        sparsity=1 + shapes.idle_params / (blocks + embedding),
        non_embedding_params=blocks,
        width=shapes.width,
        layers=shapes.layers,
        log_params_lost=lost,
    )


def borrowed_shape(law: Law, points: Points) -> EffectiveSize | None:
    """What width and layers do to forecasts by a law with no term for them. NaN is no shape."""
    runs, family = points.flat().arrays(), law.family or Family()
    if law.models_shape or "width" not in runs or not law.form.allocates:
        return None
    params, width = runs["params"], runs["width"]
    ratio = np.nan_to_num(width / runs["layers"], nan=USUAL_RATIO)
    usual = np.full_like(ratio, USUAL_RATIO)
    if family.width_per_layer:
        least, most = family.width_per_layer
        usual = np.clip(ratio, least / _LIKE_THE_RUNS, most * _LIKE_THE_RUNS)
    usual = np.where(np.isnan(width), ratio, usual)
    tables = {"total": 1 if family.tied else 2, "with-head": 1, "non-embedding": 0}[law.counting]
    spare = params - WEIGHTS_PER_SQUARED_WIDTH * width**2 * runs["layers"]
    embedding = np.nan_to_num(np.clip(spare, 0, tables * (family.vocab or DEFAULT_VOCAB) * width))
    alike, lost = at_usual_shape(params - embedding, embedding, ratio, usual)
    return EffectiveSize(params=np.where(usual == ratio, params, alike), log_params_lost=lost)
