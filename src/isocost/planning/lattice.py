"""The shapes that a plan chooses among: dense models, and mixtures of experts on the same trunks.

The law sees a mixture's sparsity and not the size of its experts, so a search that was free to
choose them would take whatever runs fastest: a few huge ones. Those learn less (Dai et al.,
arXiv:2401.06066). So experts are a quarter to half as wide as the model, which by the law of Tian
et al. (arXiv:2507.17702) is within a tenth of the compute of the best granularity.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from isocost.arguments import parse_count
from isocost.laws.recipe import Blocks
from isocost.laws.shape_effect import RATIOS_WITH_EVIDENCE
from isocost.laws.variables import Family
from isocost.messages import option
from isocost.messages import plans as messages
from isocost.planning.loss_model import LossModel
from isocost.shapes.arrays import FloatArray, ShapeArrays, stack_shapes, take_shapes
from isocost.shapes.shape import Shape, make_shape, size_step, usual_heads

MIXTURE_SIZES = ("experts", "top_k", "expert_ffn", "shared_ffn", "dense_layers")
"""The options that describe a mixture."""
WIDEST_EXPERT = 0.5
"""Of those that are searched, over the model's width."""

_WIDTHS = (32, 32_768)
_FEWEST_LAYERS, _MOST_LAYERS = 4, 256
# The widths that suit a given count of heads, or a given feed-forward.
_HEAD_DIMS = (32, 256)
_MOST_QUERY_WIDTHS = 2
_FFN_WIDTHS = (2, 8)

_EXPERT_COUNTS = (4, 8, 16, 32, 64, 96, 128, 192, 256, 384)
_MAY_BE_ZERO = ("shared_ffn", "dense_layers")
_WIDEST_MIXTURE = 128
"""Width over layers, as in OLMoE and Mixtral. No study of shape has mixtures, so this bounds it."""
_MIXTURE_FIELDS = ("experts", "top_k", "ffn", "shared_ffn", "dense_layers", "dense_ffn")


class _Design(NamedTuple):
    top_k: int
    shared_experts: int
    expert_width: float
    """Over the model's width."""


_DESIGNS = (
    _Design(8, 1, 3 / 8),  # Near GLM-4.5-Air
    _Design(8, 0, 3 / 8),  # Qwen3
    _Design(8, 1, 1 / 4),  # Ling 2.0, and near DeepSeek-V3
    _Design(6, 1, WIDEST_EXPERT),  # Between OLMoE and DeepSeek-V2-Lite
)


@dataclass(frozen=True, eq=False)
class ShapeTable:
    """Thousands of shapes as arrays. A `Shape` is built only for those that are looked at."""

    trunks: Sequence[Shape]
    rows: np.ndarray
    """For each shape, the index of its trunk and then its `_MIXTURE_FIELDS`."""

    @classmethod
    def of(cls, shapes: Sequence[Shape]) -> "ShapeTable":
        sizes = [[getattr(shape, name) for name in _MIXTURE_FIELDS] for shape in shapes]
        return cls(tuple(shapes), np.column_stack([np.arange(len(shapes)), sizes]))

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _built(self) -> dict[int, Shape]:
        return {}

    def __getitem__(self, index: int) -> Shape:
        if index not in self._built:
            trunk, *sizes = self.rows[index].tolist()
            changes: dict[str, Any] = dict(zip(_MIXTURE_FIELDS, sizes, strict=True))
            self._built[index] = replace(self.trunks[trunk], **changes)
        return self._built[index]

    def kept(self, index: Any) -> "ShapeTable":
        return ShapeTable(self.trunks, self.rows[index])

    def within_sparsity(self, most: float | None) -> "ShapeTable":
        return self if most is None else self.kept(self.params <= most * self.active_params)

    @cached_property
    def arrays(self) -> ShapeArrays:
        sizes = dict(zip(_MIXTURE_FIELDS, self.rows.T[1:].astype(float), strict=True))
        return replace(take_shapes(stack_shapes(self.trunks), self.rows[:, 0]), **sizes)

    @cached_property
    def params(self) -> FloatArray:
        return self.arrays.total_params

    @cached_property
    def active_params(self) -> FloatArray:
        return self.arrays.active_params

    @cached_property
    def fingerprint(self) -> tuple[Sequence[Shape], bytes]:
        """Equal for tables of the same shapes."""
        return self.trunks, self.rows.tobytes()


def round_numbers(low: int, high: int, per_octave: int, least_step: int = 1) -> list[int]:
    """8, 10, 12, 14, 16, 20, ... for four an octave."""
    numbers = [low]
    while numbers[-1] < high:
        octave = 1 << (numbers[-1].bit_length() - 1)
        numbers.append(numbers[-1] + max(least_step, octave // per_octave))
    return numbers


def usual_shape(
    width: int, layers: int, features: Mapping[str, Any], blocks: Blocks | None
) -> Shape | None:
    """Llama 3's proportions, where `features` leave them open. None if those do not suit the width.

    Attention is grouped, and the weights saved on keys and values go to the feed-forward. A study's
    `blocks` take the place of those proportions.
    """
    features = {name: it for name, it in features.items() if name not in MIXTURE_SIZES}
    if blocks:
        features = blocks.features(width, features)
    heads, head_dim = features.get("heads"), features.get("head_dim")
    if heads and head_dim:
        suits = 1 <= heads * head_dim / width <= _MOST_QUERY_WIDTHS
    elif heads:
        suits = width % (8 * heads) == 0 and _HEAD_DIMS[0] <= width / heads <= _HEAD_DIMS[1]
    else:
        suits = width % (head_dim or 16) == 0
    ffn = features.get("ffn", 7 * width // 2 if features.get("gated", True) else 4 * width)
    if not suits or not (blocks or _FFN_WIDTHS[0] <= ffn / width <= _FFN_WIDTHS[1]):
        return None
    heads = heads or usual_heads(width, head_dim)
    if blocks:
        is_grouped = heads % features.get("kv_heads", 1) == 0
        return make_shape(width, layers, **features) if is_grouped else None
    kv_heads = features.get("kv_heads", math.gcd(heads, 8, heads // 2 if heads <= 8 else 0))
    if heads % kv_heads:
        return None
    return make_shape(width, layers, **features | {"ffn": ffn, "kv_heads": kv_heads})


def _designs(trunk: Shape, blocks: Blocks | None) -> Iterator[tuple[int, int, int]]:
    """Top-k, shared experts and an expert's width. A study's own design is the only one."""
    if blocks and (split := blocks.expert_split):
        yield split.top_k, split.shared_experts, split.expert_ffn(trunk.ffn)
        return
    for top_k, shared_experts, expert_width in _DESIGNS:
        yield top_k, shared_experts, _in_whole_tiles(expert_width * trunk.width)


def _in_whole_tiles(ffn: float) -> int:
    step = size_step(ffn, largest=128)
    return max(round(ffn / step), 1) * step


def _expert_sizes(
    trunk: Shape, blocks: Blocks | None, given: Mapping[str, int]
) -> Iterator[tuple[int, int, int]]:
    """Top-k, and the widths of a routed expert and of the shared ones, under each design.

    With another top-k, experts are resized so that a token still visits as wide a feed-forward.
    """
    for usual_top_k, shared_experts, ffn in _designs(trunk, blocks):
        most_top_k = max(given.get("experts", _EXPERT_COUNTS[-1]) // 4, 1)
        top_k = given.get("top_k", min(usual_top_k, most_top_k))
        if top_k != usual_top_k:
            ffn = _in_whole_tiles(ffn * (usual_top_k + shared_experts) / (top_k + shared_experts))
        ffn = given.get("expert_ffn", ffn)
        shared_ffn = given.get("shared_ffn", shared_experts * ffn)
        visits = (top_k * ffn + shared_ffn) / trunk.width
        if "expert_ffn" not in given or _FFN_WIDTHS[0] <= visits <= _FFN_WIDTHS[1]:
            yield top_k, ffn, shared_ffn


def _expert_counts(trunk: Shape) -> list[int]:
    """A small model is mostly embedding, so the limit on sparsity would let it have hundreds."""
    return [count for count in _EXPERT_COUNTS if count <= max(trunk.width / 4, 16)]


def with_mixtures(
    trunks: Sequence[Shape],
    routed: Sequence[int],
    features: Mapping[str, Any],
    blocks: Blocks | None,
    most_sparsity: float,
) -> ShapeTable:
    """The `trunks`, and mixtures on those at `routed`. `features` may fix `MIXTURE_SIZES`.

    The limit on total over active parameters does not bind a given count of experts.
    """
    given = {
        name: 0 if size == 0 and name in _MAY_BE_ZERO else parse_count(size, option(name))
        for name, size in features.items()
        if name in MIXTURE_SIZES and (name, size) != ("experts", 1)
    }
    dense, dense_layers = ShapeTable.of(trunks), given.get("dense_layers", 0)
    rows = [
        (index, experts, top_k, ffn, shared, dense_layers, trunks[index].ffn if dense_layers else 0)
        for index in routed
        if trunks[index].layers > dense_layers
        for top_k, ffn, shared in dict.fromkeys(_expert_sizes(trunks[index], blocks, given))
        for experts in ([given["experts"]] if "experts" in given else _expert_counts(trunks[index]))
        if experts >= (top_k if "experts" in given else 2 * top_k)
    ]
    table = ShapeTable(dense.trunks, np.array([*dense.rows.tolist(), *rows]))
    is_covered = table.params <= most_sparsity * table.active_params
    return table.kept(is_covered | ("experts" in given) | (np.arange(len(table)) < len(dense)))


def shape_lattice(loss_model: LossModel, features: Mapping[str, Any]) -> ShapeTable:
    """Shapes with evidence behind them: the published studies', or the law's own runs."""
    given, most_sparsity = tuple(sorted(features.items())), loss_model.law.most_sparsity
    return _lattice(loss_model.family, given, loss_model.blocks, most_sparsity)


@lru_cache(maxsize=8)
def _lattice(
    family: Family,
    features: tuple[tuple[str, Any], ...],
    blocks: Blocks | None,
    most_sparsity: float,
) -> ShapeTable:
    sizes: dict[str, int] = {
        name: parse_count(size, option(name))
        for name, size in features
        if name in ("ffn", "heads", "kv_heads", "head_dim")
    }
    lowest, highest = RATIOS_WITH_EVIDENCE
    lowest_ratio = min(lowest, (family.width_per_layer or (lowest, lowest))[1])
    fewest_layers = min(_FEWEST_LAYERS, (family.layers or (1, _FEWEST_LAYERS))[1])
    depths = round_numbers(1, _MOST_LAYERS, per_octave=8)
    trunks = [
        shape
        for width in round_numbers(*_WIDTHS, per_octave=4, least_step=16)
        for layers in depths
        if layers >= fewest_layers and lowest_ratio <= width / layers <= highest
        if (shape := usual_shape(width, layers, dict(features) | sizes, blocks))
    ]
    if not trunks:
        raise messages.sizes_suit_no_width(sizes)
    even_depths = round_numbers(1, _MOST_LAYERS, per_octave=4)
    routed = [
        index
        for index, shape in enumerate(trunks)
        if shape.layers in even_depths and shape.width <= _WIDEST_MIXTURE * shape.layers
    ]
    return with_mixtures(trunks, routed, dict(features), blocks, most_sparsity)
