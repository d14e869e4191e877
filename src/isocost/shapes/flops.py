"""Training FLOPs, forward and backward, under each convention in use."""

from typing import Any, Literal

from isocost.shapes.shape import Count, Dimensions

Convention = Literal["palm", "6n", "kaplan", "chinchilla", "causal"]

DEFAULT_CONTEXT = 2048
TRAINING_FLOPS_PER_WEIGHT = 6
SERVING_FLOPS_PER_WEIGHT = 2
TEXTBOOK_MFU = 0.4
"""The utilisation that a budget on the back of an envelope assumes."""

CONVENTIONS: dict[Convention, str] = {
    "palm": "6 per matmul weight, plus the full attention square",
    "6n": "6 per active parameter, embeddings included; no attention",
    "kaplan": "6 per block weight; no attention, no logits",
    "chinchilla": "as palm, plus the softmax and the embedding lookup as a matmul",
    "causal": "as palm, but only the keys that the mask and any window leave",
}


def causal_keys_per_token(context: Count, window: Any = 0) -> Count:
    """Mean keys that a token attends to: half the square, or fewer within a sliding window."""
    within_window = window - window * (window - 1) / (2 * context)
    narrows = (window > 0) & (window < context) & (within_window < context / 2)
    return context / 2 + narrows * (within_window - context / 2)


def attention_flops_per_token(shape: Dimensions[Count, Any], context: Any, *, causal: bool) -> Any:
    """Scores and their weighted sum. Sharing key-value heads does not shrink this."""
    keys = shape.layers * context
    if causal:
        keys = (shape.layers - shape.windowed_layers) * causal_keys_per_token(context)
        keys = keys + shape.windowed_layers * causal_keys_per_token(context, shape.window)
    return TRAINING_FLOPS_PER_WEIGHT * shape.heads * (shape.head_dim + shape.value_dim) * keys


def flops_per_token(
    shape: Dimensions[Count, Any], context: Any, convention: Convention = "palm"
) -> Any:
    """Exact for one shape, and an array for arrays of shapes or contexts."""
    if convention == "6n":
        return TRAINING_FLOPS_PER_WEIGHT * shape.active_params
    if convention == "kaplan":
        return TRAINING_FLOPS_PER_WEIGHT * (shape.matmul_weights - shape.head_weights)
    attention = attention_flops_per_token(shape, context, causal=convention == "causal")
    flops = TRAINING_FLOPS_PER_WEIGHT * shape.matmul_weights + attention
    if convention == "chinchilla":
        softmax = 9 * shape.layers * shape.heads * context
        return flops + softmax + TRAINING_FLOPS_PER_WEIGHT * shape.head_weights
    return flops


def textbook_flops(params: Count, tokens: Any) -> Count:
    """C = 6ND."""
    return TRAINING_FLOPS_PER_WEIGHT * params * tokens
