"""A traced model's attention and recurrent layers, from its scores and from the cache it leaves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from isocost.messages import shapes as messages
from isocost.shapes.shape import Shape
from isocost.shapes.traced.forward import TOKENS, Attention, Trace, tensors_in
from isocost.shapes.traced.weights import commonest


@dataclass(frozen=True)
class _Slot:
    """What one attention layer keeps for a token."""

    window: int = 0
    kv_heads: int = 0
    width: int = 0
    index_width: int = 0


def _slots(config: Any, cache: Any) -> list[_Slot]:
    """One for each attention layer. One that reuses another's keys and values keeps nothing."""
    kinds = getattr(config, "layer_types", None) or getattr(config, "attention_layers", None) or ()
    slots = []
    for index, layer in enumerate(getattr(cache, "layers", ())):
        kind = kinds[index] if index < len(kinds) else ""
        window = getattr(layer, "sliding_window", 0) or (
            config.window_size if kind == "local" else 0
        )
        if getattr(layer, "keys", None) is not None:
            width = (layer.keys.numel() + layer.values.numel()) // layer.keys.shape[-2]
            indexed = tensors_in(getattr(layer, "compressed_states", ()))
            index_width = sum(each.numel() for each in indexed if TOKENS in each.shape) // TOKENS
            slots.append(_Slot(window, layer.keys.shape[1], width, index_width))
        elif kind in ("full_attention", "indexed_attention", "sliding_attention"):
            slots.append(_Slot(config.sliding_window if kind == "sliding_attention" else 0))
    return slots


def _states(cache: Any) -> list[int]:
    """The size of each layer's state, which does not grow with the sequence."""
    held = [
        [getattr(layer, name, ()) for name in ("conv_states", "recurrent_states")]
        for layer in getattr(cache, "layers", ())
    ]
    held += [*getattr(cache, "linear_cache", ()), *getattr(cache, "rnn_state", {}).values()]
    return [size for each in held if (size := sum(it.numel() for it in tensors_in(each)))]


def _latent(config: Any, usual: Attention) -> dict[str, Any]:
    if not getattr(config, "kv_lora_rank", 0):
        return {}
    return {
        "kv_heads": usual.heads,
        "kv_rank": config.kv_lora_rank,
        "q_rank": getattr(config, "q_lora_rank", 0) or 0,
        "rope_dim": config.qk_rope_head_dim,
        "latent_value_dim": usual.value_dim,
    }


def with_attention(shape: Shape, config: Any, trace: Trace) -> Shape:
    cache = getattr(trace.cache, "self_attention_cache", trace.cache)
    calls, states, slots = trace.attentions, _states(cache), _slots(config, cache)
    if cache is None and len(calls) == shape.layers:
        slots = [_Slot(0, each.heads, each.score_width) for each in calls]
    windows = {slot.window for slot in slots} - {0}
    if len(windows) > 1 or not (slots or states) or bool(calls) != bool(slots):
        raise messages.uncountable_attention(config.model_type)
    shape = replace(
        shape,
        layers_without_attention=max(0, shape.layers - len(slots)),
        recurrent_layers=len(states),
        state_size=sum(states) // max(1, len(states)),
    )
    if not calls:
        return shape
    if len(calls) % len(slots):
        raise messages.uncountable_attention(config.model_type)
    # Differential attention has two calls in a layer.
    pairs = [(slots[n * len(slots) // len(calls)], call) for n, call in enumerate(calls)]
    slot, usual = commonest(pair for pair in pairs if pair[0].width)
    sizes: dict[str, Any] = {
        "heads": usual.heads,
        "kv_heads": slot.kv_heads,
        "head_dim": usual.head_dim,
    }
    shape = replace(shape, **sizes | _latent(config.per_layer_config[0], usual))
    return _with_keys(shape, config, slots, pairs, trace.indexers)


def _with_keys(
    shape: Shape,
    config: Any,
    slots: Sequence[_Slot],
    calls: Sequence[tuple[_Slot, Attention]],
    indexers: Sequence[Attention],
) -> Shape:
    """With the keys that each layer scores and keeps."""
    window, windowed = max(each.window for each in slots), sum(each.window > 0 for each in slots)
    all_scores = sum(call.score_width for _, call in calls)
    window_scores = sum(call.score_width for slot, call in calls if slot.window)
    window_cache = sum(slot.width for slot in slots if slot.window)
    full_cache = sum(slot.width + slot.index_width for slot in slots) - window_cache
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds == {"indexed_attention"} and indexers and hasattr(config, "index_topk"):
        # Each query attends to that many keys, as in a window, but may pick any: all are kept.
        window, windowed, window_scores = config.index_topk, len(slots), all_scores
        shape = shape.noting(messages.with_sparse_attention_as_window())
    elif "indexed_attention" in kinds:
        shape = shape.noting(messages.with_sparse_attention_as_full())
    if "chunked_attention" in kinds:
        shape = shape.noting(messages.with_chunks_as_window())
    full_scores = all_scores - window_scores + sum(each.score_width for each in indexers)
    shape = replace(shape, window=window, windowed_layers=min(windowed, shape.attention_layers))
    return replace(
        shape,
        extra_full_score_width=full_scores - shape.full_score_width,
        extra_window_score_width=window_scores - shape.window_score_width,
        extra_full_cache_width=full_cache - shape.full_cache_width,
        extra_window_cache_width=window_cache - shape.window_cache_width,
    )
