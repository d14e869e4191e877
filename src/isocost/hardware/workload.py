"""What one training step asks for: the sizes that time and memory depend on."""

from dataclasses import dataclass

import numpy as np

from isocost.hardware.columns import Numbers
from isocost.shapes.arrays import ShapeArrays
from isocost.shapes.flops import attention_flops_per_token, flops_per_token


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Widths and parameters are those of the mean layer. A dense model has one expert."""

    gpus: Numbers
    global_batch: Numbers
    context: Numbers

    flops_per_token: Numbers
    width: Numbers
    layers: Numbers
    vocab: Numbers
    tied: Numbers
    heads: Numbers
    kv_heads: Numbers
    head_dim: Numbers
    qkv_columns: Numbers
    """Width of one matmul with as many weights as all those ahead of attention."""
    query_width: Numbers
    kv_width: Numbers
    """Keys and values together, as the attention kernel sees them."""
    value_width: Numbers
    qk_norm: Numbers
    attention_flops: Numbers
    """For a token and layer, forward and backward, over the keys that the mask leaves."""

    gated: Numbers
    ffn: Numbers
    experts: Numbers
    top_k: Numbers
    routed_share: Numbers
    """Share of the layers that have the feed-forward of `ffn`."""
    common_ffn: Numbers
    """Shared experts and dense layers of a mixture, spread over all layers."""
    active_ffn: Numbers

    layer_params: Numbers
    expert_params: Numbers
    """The part of `layer_params` that expert parallelism divides."""
    embedding_params: Numbers


def make_workload(
    shapes: ShapeArrays, context: Numbers, gpus: Numbers, global_batch: Numbers
) -> Workload:
    """One entry for each shape. The other arguments are scalars, or have an entry each."""
    layers, each = shapes.layers, np.ones_like(shapes.layers)
    value_width = shapes.heads * shapes.value_dim
    routed_share = 1 - shapes.dense_layers / layers
    routed_params = routed_share * shapes.experts * shapes.ffn_matrices * shapes.width * shapes.ffn
    return Workload(
        gpus=each * gpus,
        global_batch=each * global_batch,
        context=each * context,
        flops_per_token=flops_per_token(shapes, context),
        width=shapes.width,
        layers=layers,
        vocab=shapes.vocab,
        tied=shapes.tied,
        heads=shapes.heads,
        kv_heads=shapes.kv_heads,
        head_dim=shapes.head_dim,
        qkv_columns=shapes.attention_weights / shapes.width - value_width,
        query_width=shapes.query_width,
        kv_width=shapes.kv_heads * (shapes.head_dim + shapes.value_dim),
        value_width=value_width,
        qk_norm=shapes.qk_norm,
        attention_flops=attention_flops_per_token(shapes, context, causal=True) / layers,
        gated=shapes.gated,
        ffn=shapes.ffn,
        experts=shapes.experts,
        top_k=shapes.top_k,
        routed_share=routed_share,
        common_ffn=shapes.summed_ffn(0 * each) / layers,
        active_ffn=shapes.summed_ffn(shapes.top_k) / layers,
        layer_params=shapes.non_embedding_params / layers,
        expert_params=(shapes.experts > 1) * routed_params,
        embedding_params=shapes.embedding_params,
    )
