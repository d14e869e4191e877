"""From a size in a study file to a shape, and from a shape to its batch."""

import math
from typing import Any

import numpy as np

from isocost.errors import InputError
from isocost.laws.rates.law import STEP_LAW
from isocost.shapes.named import typed_shape
from isocost.shapes.shape import Shape, make_shape
from isocost.shapes.solver import solve_shape
from isocost.units import format_count, parse_quantity

USUAL_TOKENS_PER_PARAM = 20

_SMALLEST_WIDTH, _FEWEST_BLOCK_PARAMS = 16, 3100
_LARGEST_MISS = 1.3


def named_shape(size: str, features: dict[str, Any]) -> Shape | None:
    """A study file may also write a shape as 256*4."""
    return typed_shape(size.replace("*", "x"), features)


def usual_ratio(block_params: float) -> float:
    """Width over layers: 16 for toys, 64 at 10M parameters and 96 from 50M."""
    return min(96, max(_SMALLEST_WIDTH, 64 * (block_params / 1e7) ** 0.25))


def shape_near(params: float, features: dict[str, Any], ratio: float | None = None) -> Shape:
    """A shape with about that many parameters in all."""
    fewest = _FEWEST_BLOCK_PARAMS * max(1, _SMALLEST_WIDTH / (ratio or _SMALLEST_WIDTH))
    blocks = np.geomspace(params / 1000, params, 300).clip(fewest).tolist()
    shapes = (solve_shape(each, ratio or usual_ratio(each), **features) for each in blocks)
    nearest = min(shapes, key=lambda shape: abs(math.log(shape.total_params / params)))
    if not 1 / _LARGEST_MISS < nearest.total_params / params < _LARGEST_MISS:
        raise InputError(
            f"No shape has about {format_count(params)} parameters: with a vocabulary of "
            f"{nearest.vocab:,} the nearest has {format_count(nearest.total_params)}. Give the "
            'size with its unit, as in "50M", or as WIDTHxLAYERS.'
        )
    return nearest


def shape_of(size: str, features: dict[str, Any], ratio: float | None = None) -> Shape:
    named = named_shape(size, features)
    return named or shape_near(
        parse_quantity(size, "A size that is not WIDTHxLAYERS"), features, ratio
    )


def size_label(shape: Shape) -> str:
    """Text that `named_shape` reads back."""
    usual = make_shape(shape.width, shape.layers, gated=shape.gated).ffn
    return shape.name if shape.ffn == usual else f"{shape.name}x{shape.ffn}"


def usual_sequences(shape: Shape, tokens: float, context: int) -> int:
    """The power of two nearest the best batch."""
    best = STEP_LAW.batch_tokens(shape.non_embedding_params, tokens)
    return 2 ** max(0, round(math.log2(best / context)))
