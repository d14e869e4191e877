"""Parallel layouts, and the share of a training step that each gives a GPU.

Layouts and workloads are columns of arrays, with an entry for each configuration.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal, TypedDict

import numpy as np

from isocost.arguments import option_group, parse_count
from isocost.config.run_config import AUTO, Parallelism
from isocost.config.stacks import RECOMPUTES, SHARDINGS, Recompute, Sharding, parse_choice
from isocost.hardware.irregular import (
    irregular_log_sd,
    other_weights,
    recurrent_columns,
    routed_params,
)
from isocost.hardware.throughput import EffectiveThroughput
from isocost.shapes.arrays import Numbers, ShapeArrays
from isocost.shapes.shape import (
    TRAINING_FLOPS_PER_WEIGHT,
    attention_flops_per_token,
    flops_per_token,
)

UNSHARDED, ZERO1, ZERO2, ZERO3, HYBRID = range(len(SHARDINGS))
KEEP_ALL, SELECTIVE, FULL = range(len(RECOMPUTES))

LAYOUT_FIELDS = tuple(item.name for item in fields(Parallelism))
SPLITS = ("dp", "tp", "pp", "cp")
"""Their product is the number of GPUs."""

_CHOICES: dict[str, tuple[str, ...]] = {"sharding": SHARDINGS, "recompute": RECOMPUTES}


# Layouts


ShardingSpelling = Literal[
    Sharding,
    "ddp",
    "no-shard",
    "zero0",
    "shard-grad-op",
    "fsdp",
    "full-shard",
    "hsdp",
    "hybrid-shard",
]
"""The choices of `config.stacks` with their aliases, for type checkers."""


@option_group("Layout")
class LayoutOptions(TypedDict, total=False):
    """Parts of a layout. Those left out are searched."""

    dp: Annotated[int | None, "Data-parallel replicas."]
    sharding: Annotated[
        ShardingSpelling | None,
        "What replicas share out: zero1 optimizer state, zero2 also gradients, zero3 also "
        "weights; hybrid is zero3 within each node. ddp, fsdp and hsdp are none, zero3 and "
        "hybrid.",
    ]
    tp: Annotated[int | None, "Tensor-parallel GPUs."]
    pp: Annotated[int | None, "Pipeline stages."]
    cp: Annotated[int | None, "Context-parallel GPUs."]
    ep: Annotated[int | None, "Expert-parallel GPUs, taken from those of one stage."]
    virtual_stages: Annotated[int | None, "Model chunks on each GPU of an interleaved pipeline."]
    micro_batch: Annotated[int | None, "Sequences that a replica takes at once."]
    recompute: Annotated[Recompute | None, "Activations computed again in the backward pass."]


@dataclass(frozen=True, kw_only=True)
class LayoutArrays:
    """Many layouts. Choices are positions in SHARDINGS and RECOMPUTES, and NaN is left open."""

    dp: Numbers
    sharding: Numbers
    tp: Numbers
    pp: Numbers
    cp: Numbers
    ep: Numbers
    virtual_stages: Numbers
    micro_batch: Numbers
    recompute: Numbers

    def layout(self, entry: int) -> Parallelism:
        codes = {name: int(values[entry]) for name, values in vars(self).items()}
        chosen: dict[str, Any] = codes | {name: it[codes[name]] for name, it in _CHOICES.items()}
        return Parallelism(**chosen)


def without_recomputation(layout: LayoutArrays) -> LayoutArrays:
    return replace(layout, recompute=np.full_like(layout.recompute, KEEP_ALL))


def stated_gpus(layout: Mapping[str, Any]) -> int:
    """The fewest GPUs that the given parts of a layout need."""
    return math.prod(
        parse_count(layout[name], name) for name in SPLITS if layout.get(name) is not None
    )


def _code(name: str, value: Any) -> float:
    if value in (None, AUTO):
        return np.nan
    if name not in _CHOICES:
        return parse_count(value, name)
    return _CHOICES[name].index(parse_choice(name, value))


def stated_parts(layout: Parallelism | Mapping[str, Any] | None) -> dict[str, Any]:
    """The parts that are not left open, with each choice in its standard spelling."""
    parts = vars(layout) if isinstance(layout, Parallelism) else layout or {}
    return {
        name: parse_choice(name, value) if name in _CHOICES else value
        for name, value in parts.items()
        if value not in (None, AUTO)
    }


def stack_layouts(layouts: Sequence[Parallelism | Mapping[str, Any]]) -> LayoutArrays:
    """Whole layouts, or mappings of the parts that are known."""
    rows = [vars(each) if isinstance(each, Parallelism) else each for each in layouts]
    columns = {name: [_code(name, row.get(name)) for row in rows] for name in LAYOUT_FIELDS}
    return LayoutArrays(**{name: np.array(codes, dtype=float) for name, codes in columns.items()})


# The workload, and one GPU's share of it


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Widths and parameters are those of the mean layer. A dense model has one expert."""

    gpus: Numbers
    global_batch: Numbers
    context: Numbers
    spare_layers: Numbers
    """Share of the layers whose activations have room, where full recomputation is a guess."""

    flops_per_token: Numbers
    width: Numbers
    layers: Numbers
    vocab: Numbers
    tied: Numbers
    heads: Numbers
    kv_heads: Numbers
    head_dim: Numbers
    qkv_columns: Numbers
    """Width of one matmul with all the weights ahead of attention, and any irregular ones."""
    query_width: Numbers
    kv_width: Numbers
    """Keys and values together, as the attention kernel sees them."""
    value_width: Numbers
    qk_norm: Numbers
    attention_flops: Numbers
    """For a token and layer, forward and backward, over the keys that the mask leaves."""
    recurrent_columns: Numbers
    state_numbers: Numbers
    irregular_log_sd: Numbers

    gated: Numbers
    ffn: Numbers
    ffn_unit: Numbers
    """The greatest common divisor of the feed-forwards' widths."""
    experts: Numbers
    top_k: Numbers
    routed_share: Numbers
    """Share of the layers that have the feed-forward of `ffn`."""
    common_ffn: Numbers
    """Shared experts and dense layers of a mixture, spread over all layers."""
    common_share: Numbers
    """Share of the layers that have either."""

    layer_params: Numbers
    expert_params: Numbers
    """The part of `layer_params` that expert parallelism divides."""
    embedding_params: Numbers


def make_workload(
    shapes: ShapeArrays, context: Numbers, gpus: Numbers, global_batch: Numbers
) -> Workload:
    """One entry for each shape. The other arguments are scalars, or have an entry each."""
    layers, each = shapes.layers, np.ones_like(shapes.layers)
    attends = shapes.attention_layers / layers
    value_width = attends * shapes.heads * shapes.value_dim
    weights = attends * shapes.attention_weights + other_weights(shapes) / layers
    scan_flops = TRAINING_FLOPS_PER_WEIGHT * 2 * shapes.state_numbers
    routed_share = 1 - shapes.dense_layers / layers
    routed = routed_params(shapes) / layers
    per_column = routed_share * shapes.experts * shapes.ffn_matrices * shapes.width
    widths = (routed_share > 0) * shapes.ffn, shapes.shared_ffn, shapes.dense_ffn
    return Workload(
        gpus=each * gpus,
        global_batch=each * global_batch,
        context=each * context,
        spare_layers=0 * each,
        flops_per_token=flops_per_token(shapes, context),
        width=shapes.width,
        layers=layers,
        vocab=shapes.vocab,
        tied=shapes.tied,
        heads=attends * shapes.heads,
        kv_heads=shapes.kv_heads,
        head_dim=shapes.head_dim,
        qkv_columns=np.maximum(weights / shapes.width - value_width, 1),
        query_width=attends * shapes.query_width,
        kv_width=attends * shapes.kv_heads * (shapes.head_dim + shapes.value_dim),
        value_width=value_width,
        qk_norm=shapes.qk_norm,
        attention_flops=(attention_flops_per_token(shapes, context, causal=True) - scan_flops)
        / layers,
        recurrent_columns=recurrent_columns(shapes) / layers,
        state_numbers=shapes.state_numbers / layers,
        irregular_log_sd=irregular_log_sd(shapes),
        gated=shapes.gated,
        ffn=np.where(
            shapes.extra_idle_params, np.round(routed / np.maximum(per_column, 1)), shapes.ffn
        ),
        ffn_unit=np.gcd.reduce(np.array(widths, dtype=np.int64)).astype(float),
        experts=shapes.experts,
        top_k=shapes.top_k,
        routed_share=routed_share,
        common_ffn=shapes.summed_ffn(0 * each) / layers,
        common_share=np.where(shapes.shared_ffn > 0, 1, 1 - routed_share),
        layer_params=shapes.non_embedding_params / layers,
        expert_params=(shapes.experts > 1) * routed,
        embedding_params=shapes.embedding_params,
    )


@dataclass(frozen=True, kw_only=True)
class Placement:
    """What one GPU of the fullest pipeline stage holds and computes."""

    tokens: Numbers
    """In one micro-batch."""
    norm_tokens: Numbers
    """Those that its norms and residuals see, which sequence parallelism divides."""
    micro_batches: Numbers
    stage_layers: Numbers
    expert_tp: Numbers
    """Expert parallelism keeps each expert whole."""
    local_experts: Numbers
    expert_load: Numbers
    """Tokens that reach the busiest GPU of an expert-parallel group, over the mean."""
    routed_tokens: Numbers
    """Copies of tokens that the experts of that GPU take in one micro-batch."""
    vocab: Numbers
    layer_params: Numbers
    embedding_params: Numbers
    params: Numbers
    """Before any sharding."""
    expert_params: Numbers
    replicas: Numbers
    """GPUs that hold the same weights, experts aside."""
    expert_replicas: Numbers
    shards: Numbers
    """Replicas that share out one copy of whatever is sharded."""
    regathers: Numbers
    """Weights are gathered again for every pass. A pipeline keeps them through the step."""


def busiest_load(work: Workload, ep: Numbers, spread: Numbers) -> Numbers:
    """1 + spread · sqrt((1 − top_k / experts) / local experts) · E[max of ep standard normals].

    Experts' loads are taken to be independent, so a GPU with more of them is nearer the mean.
    That expectation is within 0.1 of sqrt(1 + 2.4 ln ep) − 1.
    """
    variance = (1 - work.top_k / work.experts) * ep / work.experts
    return 1 + spread * np.sqrt(variance) * (np.sqrt(1 + 2.4 * np.log(ep)) - 1)


def place(work: Workload, layout: LayoutArrays, rates: EffectiveThroughput) -> Placement:
    tokens = layout.micro_batch * work.context / layout.cp
    expert_tp = np.where(layout.ep > 1, 1.0, layout.tp)
    layer_experts = work.expert_params / (layout.ep * expert_tp)
    layer_params = (work.layer_params - work.expert_params) / layout.tp + layer_experts
    stage_layers = np.ceil(work.layers / layout.pp)
    embedding = np.where(layout.pp > 1, work.vocab * work.width, work.embedding_params)
    vocab_tp = np.where(rates.splits_vocab, layout.tp, 1.0)
    embedding = embedding / vocab_tp
    replicas = layout.dp * layout.cp
    in_node = np.minimum(replicas, np.maximum(rates.gpus_per_node / layout.tp, 1))
    load = busiest_load(work, layout.ep, rates.load_spread) if np.any(layout.ep > 1) else 1.0
    return Placement(
        tokens=tokens,
        norm_tokens=np.where(rates.sequence_parallel, tokens / layout.tp, tokens),
        micro_batches=work.global_batch / (layout.dp * layout.micro_batch),
        stage_layers=stage_layers,
        expert_tp=expert_tp,
        local_experts=work.experts / layout.ep,
        expert_load=load,
        routed_tokens=tokens * expert_tp / layout.tp * work.top_k * load,
        vocab=work.vocab / vocab_tp,
        layer_params=layer_params,
        embedding_params=embedding,
        params=stage_layers * layer_params + embedding,
        expert_params=stage_layers * layer_experts,
        replicas=replicas,
        expert_replicas=replicas * layout.tp / (layout.ep * expert_tp),
        shards=np.where(layout.sharding == HYBRID, in_node, replicas),
        regathers=(layout.sharding >= ZERO3) & (layout.pp == 1) & (replicas > 1),
    )


def layer_numbers(
    work: Workload, layout: LayoutArrays, share: Placement
) -> tuple[Numbers, Numbers]:
    """Of a mean layer and a micro-batch: the feed-forwards' hidden numbers, and those routed."""
    routed = work.routed_share * share.routed_tokens
    hidden = share.tokens / layout.tp * work.common_ffn + routed * work.ffn / share.expert_tp
    return hidden, (work.experts > 1) * routed * work.width


def sharded_params(share: Placement) -> Numbers:
    """Parameters whose sharded state one GPU holds."""
    experts = share.expert_params / np.minimum(share.shards, share.expert_replicas)
    return (share.params - share.expert_params) / share.shards + experts
