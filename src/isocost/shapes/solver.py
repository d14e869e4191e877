"""Shapes of a given size and width/depth ratio, on sizes that fill GPU tiles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from isocost.errors import InputError
from isocost.shapes.shape import Shape, make_shape, round_ffn, size_step
from isocost.units import format_count

# A layer holds 12·width² weights with the usual feed-forward; these bound how far it may stray.
_USUAL_WEIGHTS, _FEWEST_WEIGHTS, _MOST_WEIGHTS = 12, 10, 16
_SMALLEST_WIDTH = 16


def solve_shape(block_params: float, ratio: float, **features: Any) -> Shape:
    """The shape nearest `block_params` with width/layers near `ratio`.

    Width and depth are rounded first, and the feed-forward takes up the slack.
    `features` are passed to `make_shape`.
    """
    ideal_width = (block_params * ratio / _USUAL_WEIGHTS) ** (1 / 3)
    ideal_width = min(ideal_width, (block_params / _USUAL_WEIGHTS) ** (1 / 2))
    if ideal_width < _SMALLEST_WIDTH:
        raise InputError(
            f"{format_count(block_params)} block parameters at a ratio of {ratio:g} need a width "
            f"under {_SMALLEST_WIDTH}. Ask for more parameters, as in 400M."
        )
    step = size_step(ideal_width, largest=256)
    width = round(ideal_width / step) * step
    layers = max(1, round(width / ratio))
    if not _FEWEST_WEIGHTS <= block_params / (layers * width**2) <= _MOST_WEIGHTS:
        layers = max(1, round(block_params / (_USUAL_WEIGHTS * width**2)))
    shape = make_shape(width, layers, **features)
    ffn = (block_params / layers - shape.attention_weights) / (shape.ffn_matrices * width)
    return replace(shape, ffn=round_ffn(ffn))


def matched_shapes(block_params: float, ratios: Sequence[float], **features: Any) -> list[Shape]:
    """One shape for each ratio, all matched to the block parameters of the first."""
    matched = solve_shape(block_params, ratios[0], **features).block_params
    return [solve_shape(matched, ratio, **features) for ratio in ratios]
