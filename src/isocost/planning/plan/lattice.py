"""The shapes, GPU counts and batches that a plan chooses among.

None depends on the budget, so that more money can only add to the choice.
"""

import math
from typing import Any

import numpy as np

from isocost.errors import InputError
from isocost.laws.scope import Family
from isocost.planning.plan.shape_effect import RATIOS_WITH_EVIDENCE
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import Shape, make_shape

MOST_GPUS = 131_072

_FINER_FROM_NODES = 256
_WIDTHS = (32, 32_768)
_FEWEST_LAYERS, _MOST_LAYERS = 4, 256
_GROUPED_FROM_WIDTH = 2048


def _round_numbers(low: int, high: int, per_octave: int, least_step: int = 1) -> list[int]:
    """8, 10, 12, 14, 16, 20, ... for four an octave."""
    numbers = [low]
    while numbers[-1] < high:
        octave = 1 << (numbers[-1].bit_length() - 1)
        numbers.append(numbers[-1] + max(least_step, octave // per_octave))
    return numbers


def _usual_shape(width: int, layers: int, features: dict[str, Any]) -> Shape:
    shape = make_shape(width, layers, **features)
    if width < _GROUPED_FROM_WIDTH:
        return shape
    # Llama 3's proportions: the weights saved on keys and values go to the feed-forward.
    ffn = 7 * width // 2 if shape.gated else shape.ffn
    return make_shape(width, layers, ffn=ffn, kv_heads=math.gcd(shape.heads, 8), **features)


def shape_lattice(family: Family, features: dict[str, Any]) -> list[Shape]:
    """Shapes with evidence behind them: the published studies', or the law's own runs."""
    if fixed := sorted(features.keys() & {"ffn", "heads", "kv_heads"}):
        raise InputError(
            f"{' and '.join(fixed)} would not suit every width that the plan tries. "
            "Drop that, or name the model with --model or --shapes."
        )
    lowest, highest = RATIOS_WITH_EVIDENCE
    lowest_ratio = min(lowest, (family.width_per_layer or (lowest, lowest))[1])
    fewest_layers = min(_FEWEST_LAYERS, (family.layers or (1, _FEWEST_LAYERS))[1])
    depths = _round_numbers(1, _MOST_LAYERS, per_octave=8)
    shapes = [
        _usual_shape(width, layers, features)
        for width in _round_numbers(*_WIDTHS, per_octave=4, least_step=16)
        if width % features.get("head_dim", 16) == 0
        for layers in depths
        if layers >= fewest_layers and lowest_ratio <= width / layers <= highest
    ]
    if not shapes:
        raise InputError(
            f"--head-dim {features['head_dim']} divides none of the widths that the plan tries. "
            "Give 64 or 128, or name the model with --model or --shapes."
        )
    return shapes


def gpu_counts(most: int | None, gpus_per_node: int) -> FloatArray:
    """Whole nodes beyond the first, and all of `most` that fills half nodes.

    There are two for each doubling, and four in large clusters, where efficiency falls fast.
    """
    most, most_nodes = min(most or MOST_GPUS, MOST_GPUS), MOST_GPUS // gpus_per_node
    within_node = {count for count in (1, 2, 4, 8, 16, 32, 64) if count < gpus_per_node}
    nodes = _round_numbers(1, most_nodes, 2) + _round_numbers(_FINER_FROM_NODES, most_nodes, 4)
    counts = within_node | {count * gpus_per_node for count in nodes}
    for unit in (gpus_per_node, max(gpus_per_node // 2, 1)):
        counts.add(most if most < gpus_per_node else most - most % unit)
    return np.array(sorted(count for count in counts if count <= most), dtype=float)


def batches_near(sequences: FloatArray, gpus: FloatArray) -> FloatArray:
    """Four global batches for each entry, from about a third of `sequences` to five times it.

    Each is the odd part of the GPU count times a power of two, so that replicas share it evenly.
    """
    whole = gpus.astype(np.int64)
    odd = whole // (whole & -whole)
    nearest = np.round(np.log2(sequences / odd))
    return odd[:, None] * 2 ** (np.maximum(nearest, 1)[:, None] + np.arange(-1, 3))
