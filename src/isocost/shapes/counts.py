"""A model's counts, and shapes of a given size: what `count` and `shapes` answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from isocost.messages import shapes as messages
from isocost.results import Result
from isocost.shapes.models import with_mixture_defaults
from isocost.shapes.shape import (
    CONVENTIONS,
    Convention,
    Shape,
    flops_per_token,
    make_shape,
    round_ffn,
    size_step,
)

# A layer holds 12·width² weights with the usual feed-forward; these bound how far it may stray.
_USUAL_WEIGHTS, _FEWEST_WEIGHTS, _MOST_WEIGHTS = 12, 10, 16
_SMALLEST_WIDTH = 16
_MIXTURE_FIELDS = ("experts", "top_k", "shared_ffn", "dense_layers")


def solve_shape(block_params: float, ratio: float, **features: Any) -> Shape:
    """The shape nearest `block_params` with width/layers near `ratio`.

    Width and depth are rounded first, and the feed-forward takes up the slack.
    `features` are passed to `make_shape`. A mixture is matched on the weights that a token meets.
    """
    mixture = {name: features.pop(name) for name in _MIXTURE_FIELDS if name in features}
    ideal_width = (block_params * ratio / _USUAL_WEIGHTS) ** (1 / 3)
    ideal_width = min(ideal_width, (block_params / _USUAL_WEIGHTS) ** (1 / 2))
    if ideal_width < _SMALLEST_WIDTH:
        raise messages.too_few_block_params(block_params, ratio, _SMALLEST_WIDTH)
    step = size_step(ideal_width, largest=256)
    width = round(ideal_width / step) * step
    layers = max(1, round(width / ratio))
    if not _FEWEST_WEIGHTS <= block_params / (layers * width**2) <= _MOST_WEIGHTS:
        layers = max(1, round(block_params / (_USUAL_WEIGHTS * width**2)))
    shape = make_shape(width, layers, **features)
    ffn = (block_params / layers - shape.attention_weights) / (shape.ffn_matrices * width)
    return _with_experts(replace(shape, ffn=round_ffn(ffn)), mixture)


def _with_experts(dense: Shape, mixture: Mapping[str, Any]) -> Shape:
    """The experts that a token visits share out the dense feed-forward's width."""
    sizes = with_mixture_defaults(mixture)
    if sizes.get("experts", 1) == 1:
        return dense
    shape = replace(dense, **sizes, dense_ffn=dense.ffn if sizes.get("dense_layers") else 0)
    if shape.shared_ffn >= dense.ffn:
        raise messages.shared_experts_fill_matched_shape(shape.shared_ffn, dense.ffn)
    return replace(shape, ffn=round_ffn((dense.ffn - shape.shared_ffn) / shape.top_k))


def matched_shapes(block_params: float, ratios: Sequence[float], **features: Any) -> list[Shape]:
    """One shape for each ratio, all matched to the block parameters of the first."""
    first = solve_shape(block_params, ratios[0], **features)
    matched = first.block_params - first.idle_params
    return [solve_shape(matched, ratio, **features) for ratio in ratios]


@dataclass(frozen=True)
class ParameterCounts:
    total: int
    active: int
    blocks: int
    embedding: int


@dataclass(frozen=True)
class CacheCounts:
    """Numbers that serving keeps for one sequence as long as the context."""

    keys_and_values: int
    state: int
    """Of linear-attention and state-space layers. It does not grow with the context."""


@dataclass(frozen=True, kw_only=True)
class ModelCount(Result):
    shape: Shape
    context: int
    convention: Convention
    params: ParameterCounts
    active_params: int
    flops_per_token: int
    times_6n: float
    conventions: dict[Convention, int]
    cache: CacheCounts


def count_model(shape: Shape, context: int, convention: Convention = "palm") -> ModelCount:
    flops = {name: round(flops_per_token(shape, context, name)) for name in CONVENTIONS}
    return ModelCount(
        shape=shape,
        context=context,
        convention=convention,
        params=ParameterCounts(
            shape.total_params, shape.active_params, shape.block_params, shape.embedding_params
        ),
        active_params=shape.active_params,
        flops_per_token=flops[convention],
        times_6n=flops[convention] / flops["6n"],
        conventions=flops,
        cache=CacheCounts(shape.kv_cache_numbers(context), shape.state_numbers),
        warnings=(messages.counted_with_caveat(shape.caveat),) if shape.caveat else (),
    )


@dataclass(frozen=True, kw_only=True)
class MatchedShapes(Result):
    shapes: tuple[ModelCount, ...]
