"""The shape of any causal model that transformers can build, read from its modules.

The model is built on the meta device and a few tokens are traced through it. Its usual sizes are
read from the trace, and the shape's extras make up whatever their formulas miss. Only classes of
the installed transformers are used, chosen by `model_type`: no code, kernel or file that a config
names is loaded.
"""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import groupby
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from isocost.errors import InputError
from isocost.messages import shapes as messages
from isocost.shapes.configs import unread_keys
from isocost.shapes.shape import Shape
from isocost.shapes.tracing import TOKENS, Attention, TimeLimit, Trace, tensors_in, trace_forward

CAUSAL_CLASSES: Mapping[str, str] = {
    family: name
    for family, name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
    # RWKV fetches a kernel from the hub as it is built.
    if family != "rwkv"
}

_MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_TIED = "tie_word_embeddings"
_SECONDS = 15
_MOST_LAYERS = 512
_LARGEST_NUMBER = 10**8
_MOST_UNUSED_SHARE = 0.01
_LAYER_COUNT = re.compile(r"(?!.*(size|dim|hidden_per))\w*(layers?|blocks|cycles|loops)")
_ANY_SIZE = re.compile(r"seed|theta|base|max_(length|new_tokens)")
# Keys that name code or kernels, or that only concern a checkpoint's storage or its task.
_DROPPED = re.compile(
    r"^_|implementation|kernel(s|_config)$|^(auto_map|model_type|quantization_config"
    r"|(torch_)?dtype|num_labels|id2label|label2id|problem_type|output_router_logits)$"
)
_ROUTED = re.compile(r"(^|\.)experts\.")
_FEED_FORWARD = re.compile(
    r"mlp|feed_?forward|ff(ns?)?\.|moe|shared_expert|\.fc\d\.|mixer\.(up|down)_proj"
    r"|\d\.(intermediate|output)\.dense"
)


# Building


def _plain(value: Any, key: str = "") -> Any:
    """Settings without what could load code, and refused if building them would take all day."""
    if isinstance(value, dict) and "__float__" in value:
        # How transformers saves infinity.
        return float(value["__float__"])
    if isinstance(value, dict):
        return {name: _plain(it, name) for name, it in value.items() if not _DROPPED.search(name)}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    most = _MOST_LAYERS if _LAYER_COUNT.fullmatch(key) else _LARGEST_NUMBER
    if type(value) is int and abs(value) > most and not _ANY_SIZE.search(key):
        raise messages.config_value_too_large(key or "A listed size", value, most)
    return value


@contextmanager
def _as_refusal(family: str) -> Iterator[None]:
    """transformers is silent within this, and whatever it raises becomes a refusal."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise messages.transformers_cannot_build(family, transformers.__version__, cause) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def text_config(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """A multimodal family's text decoder, from older configs' outer keys and from its defaults."""
    family = settings["model_type"]
    if family not in CAUSAL_CLASSES and family not in _MULTIMODAL:
        return None
    with _as_refusal(family):
        kind = transformers.CONFIG_MAPPING[family]
        if "text_config" not in kind.sub_configs:
            return None
        # A tower's settings can name a backbone, which transformers looks up on the hub.
        outer = {key: it for key, it in _plain(dict(settings)).items() if type(it) is not dict}
        config = kind(**outer)
        tied = {_TIED: getattr(config, _TIED)} if hasattr(config, _TIED) else {}
        return config.text_config.to_dict() | tied


class _WithHead(torch.nn.Module):
    """For a text decoder whose output head transformers builds only in the multimodal model."""

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self.model, self.config = decoder, decoder.config
        self.lm_head = torch.nn.Linear(self.config.hidden_size, self.config.vocab_size, bias=False)
        if self.config.tie_word_embeddings:
            self.lm_head.weight = decoder.get_input_embeddings().weight

    def forward(self, **inputs: Any) -> Any:
        output = self.model(**inputs)
        self.lm_head(output.last_hidden_state)
        return output


def _class_name(family: str, outer_family: str) -> str:
    if name := CAUSAL_CLASSES.get(family):
        return name
    if outer_family != family and outer_family in _MULTIMODAL:
        if family in modeling_auto.MODEL_MAPPING_NAMES and family.endswith("_text"):
            return str(modeling_auto.MODEL_MAPPING_NAMES[family])
        if family.endswith("_text_model") and outer_family in CAUSAL_CLASSES:
            return CAUSAL_CLASSES[outer_family]
    nearest = get_close_matches(family.lower(), CAUSAL_CLASSES, n=1, cutoff=0.75)
    raise messages.unknown_family(family, transformers.__version__, nearest)


def _build(class_name: str, config: Any) -> Any:
    with torch.device("meta"), TimeLimit(_SECONDS):
        model = getattr(transformers, class_name)._from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
        return model if class_name in CAUSAL_CLASSES.values() else _WithHead(model)


def _traced(model: Any) -> Trace:
    kinds = set(getattr(model.config, "layer_types", None) or ())
    if kinds == {"linear_attention"} and "mamba" not in model.config.model_type:
        # A hybrid without attention layers fails to make its own causal mask.
        masks = dict.fromkeys(("full_attention", "linear_attention"))
        return trace_forward(model, _SECONDS, attention_mask=masks)
    return trace_forward(model, _SECONDS)


# Weights


@dataclass(frozen=True)
class _Routed:
    """One layer's routed experts."""

    experts: int
    top_k: int
    ffn: int
    gated: bool
    idle_params: int
    matmul_weights: int


class _Weights:
    """The model's parameters, by what a token does with each."""

    def __init__(self, model: Any, trace: Trace) -> None:
        self._model, self._products = model, trace.products
        self.parameters = dict(model.named_parameters())
        self.sizes = {name: each.numel() for name, each in self.parameters.items()}
        self._multiplies: Counter[str] = Counter()
        for product in trace.products:
            self._multiplies[product.weight] += product.multiplies
        self.head = trace.products[-1]
        self.embeddings = trace.lookups | {self.head.weight}
        self.matrices = [name for name in self._multiplies if name not in self.embeddings]
        self.routed = {
            owner: self._routed(owner) for owner in set(map(_owner, self.matrices)) if owner
        }

    def total(self, names: Any) -> int:
        return sum(self.sizes[name] for name in names)

    def _routed(self, owner: str) -> _Routed:
        held = [name for name in self.sizes if name.startswith(f"{owner}.")]
        stacks = [
            name for name in held if self._multiplies[name] and self.parameters[name].ndim > 2
        ]
        stacks = stacks or [name for name in held if self._multiplies[name]]
        module = self._model.get_submodule(owner)
        experts = getattr(module, "num_experts", None) or self.parameters[stacks[0]].shape[0]
        # A looped model visits the layer more than once.
        passes = sum(
            inside for inside, _ in groupby(each.weight in held for each in self._products)
        )
        multiplies = sum(self._multiplies[name] for name in stacks)
        top_k, rest = divmod(multiplies * experts, TOKENS * passes * self.total(stacks))
        if top_k == experts:
            # Llama 4's reference code runs every expert and keeps the chosen ones' results.
            top_k = getattr(self._model.config, "num_experts_per_tok", experts)
        if rest or any(self.parameters[name].shape[0] % experts for name in held):
            raise messages.uncountable_experts(owner)
        last = next(each for each in reversed(self._products) if each.weight in stacks)
        weights = self.total(stacks) // experts
        return _Routed(
            experts=experts,
            top_k=top_k,
            ffn=last.inputs,
            gated=weights >= 3 * last.inputs * last.outputs,
            idle_params=self.total(held) // experts * (experts - top_k),
            matmul_weights=passes * top_k * weights,
        )

    @property
    def matmul_weights(self) -> int:
        """A weight counts once for each time that a token is multiplied by it."""
        common = (name for name in self._multiplies if not _owner(name))
        uses = {
            name: round(self._multiplies[name] / (TOKENS * self.sizes[name])) for name in common
        }
        routed = sum(each.matmul_weights for each in self.routed.values())
        if partly_used := [
            name for name, count in uses.items() if count < 1 and self.parameters[name].ndim > 2
        ]:
            raise messages.uncountable_experts(partly_used[0])
        return routed + sum(count * self.sizes[name] for name, count in uses.items())

    def check_all_used(self) -> None:
        layers = (it for it in self._model.named_modules() if isinstance(it[1], torch.nn.Linear))
        names = (f"{name}.weight" for name, _ in layers)
        unused = [name for name in names if name in self.sizes and not self._multiplies[name]]
        if self.total(unused) > _MOST_UNUSED_SHARE * self.total(self.sizes):
            raise messages.weights_unused_by_text(unused[0])

    def feed_forward(self, width: int, layers: int) -> dict[str, Any]:
        """The sizes of the commonest kind of layer, with the others as its dense layers."""
        common = {
            it
            for it in self.matrices
            if _FEED_FORWARD.search(it) and not _owner(it) and "norm" not in it
        }
        inner: Counter[str] = Counter()
        for each in {it.weight: it for it in self._products if it.weight in common}.values():
            if each.outputs == width and (each.inputs != width or not _is_input(each.weight)):
                inner[_layer(each.weight)] += each.inputs
        if routed := {_layer(owner): each for owner, each in sorted(self.routed.items())}:
            usual, ffn_layers = _commonest(routed.values()), min(layers, len(routed))
            sizes = {"ffn": usual.ffn, "gated": usual.gated}
            sizes |= {"experts": usual.experts, "top_k": usual.top_k}
            sizes["shared_ffn"] = _commonest(inner[layer] for layer in routed)
            sizes["shared_gate"] = any("shared_expert_gate" in name for name in common)
            others = [ffn for layer, ffn in inner.items() if layer not in routed]
        elif inner:
            ffn = _commonest(inner.values())
            sizes = {"ffn": ffn, "gated": self.total(common) > 2.5 * width * inner.total()}
            others = [each for each in inner.values() if each != ffn]
            calls = sum(
                it.weight in common and (it.inputs, it.outputs) == (ffn, width)
                for it in self._products
            )
            ffn_layers = min(layers - len(others), calls)
        else:
            sizes, others, ffn_layers = {"ffn": 1}, [], 0
        dense_layers = layers - ffn_layers
        dense_ffn = sum(others) // dense_layers if dense_layers else 0
        return sizes | {"dense_layers": dense_layers, "dense_ffn": dense_ffn}


def _owner(weight: str) -> str:
    """The module of routed experts that holds this weight, if any does."""
    match = _ROUTED.search(weight)
    return weight[: match.end() - 1] if match else ""


def _is_input(weight: str) -> bool:
    """Where a feed-forward is as wide as the model, only its name tells a matrix's place."""
    return bool(re.search(r"gate|up_|fc1|w1|w3|router", weight.rsplit(".", 2)[-2]))


def _layer(weight: str) -> str:
    match = re.match(r".*?\.\d+\.", weight)
    return match[0] if match else ""


def _commonest(values: Any) -> Any:
    return Counter(values).most_common(1)[0][0]


# Attention and the cache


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


def _with_attention(shape: Shape, config: Any, trace: Trace) -> Shape:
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
    slot, usual = _commonest(pair for pair in pairs if pair[0].width)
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


# The whole


def _with_counts(shape: Shape, weights: _Weights) -> Shape:
    """With the extras that make its counts those of the modules."""
    embedding, matrices = weights.total(weights.embeddings), weights.total(weights.matrices)
    idle = sum(each.idle_params for each in weights.routed.values())
    vectors = weights.total(weights.sizes) - embedding - matrices
    shape = replace(
        shape,
        extra_block_params=matrices - shape.block_params - shape.router_params,
        extra_vector_params=vectors - shape.vector_params,
        extra_embedding_params=embedding - shape.embedding_params,
        extra_idle_params=idle - shape.idle_params,
    )
    return replace(shape, extra_matmul_weights=weights.matmul_weights - shape.matmul_weights)


def _shape(model: Any, trace: Trace) -> Shape:
    config, weights = model.config, _Weights(model, trace)
    weights.check_all_used()
    width, layers = config.hidden_size, config.num_hidden_layers
    shape = Shape(
        width=width,
        layers=layers,
        heads=1,
        kv_heads=1,
        head_dim=1,
        vocab=weights.head.outputs,
        tied=weights.head.weight in trace.lookups,
        qk_norm=any(re.search(r"\.q(uery)?_(layer_?)?norm\.", name) for name in weights.sizes),
        **weights.feed_forward(width, layers),
    )
    return _with_counts(_with_attention(shape, config, trace), weights)


def shape_from_modules(settings: Mapping[str, Any], outer_family: str) -> Shape:
    """`settings` are a text decoder's. `outer_family` is its own, or its multimodal model's."""
    family = settings["model_type"]
    class_name = _class_name(family, outer_family)
    with _as_refusal(family):
        kind = transformers.CONFIG_MAPPING[family]
        if settings.get("is_encoder_decoder") or kind.is_encoder_decoder:
            raise messages.uncountable_encoder_decoder(family)
        config = kind(**_plain(dict(settings)))
        if is_encoder := family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            config.is_decoder = True
        if class_name not in CAUSAL_CLASSES.values():
            # The decoder's own default says nothing of a head that it lacks.
            config.tie_word_embeddings = bool(settings.get(_TIED))
        model = _build(class_name, config)
        shape = _shape(model, _traced(model))
    if is_encoder and not settings.get("is_decoder"):
        shape = shape.noting(messages.as_causal_decoder())
    if getattr(config, "zero_expert_num", 0):
        shape = shape.noting(messages.with_no_empty_experts())
    if custom := unread_keys(settings, {*dir(kind), *kind.attribute_map}).custom:
        # A repository often ships the code that transformers later took in, under the same name.
        if class_name.lower() not in str(settings["auto_map"]).lower():
            raise messages.custom_code_changes_count(custom, family)
        shape = shape.noting(messages.as_transformers_builds_it())
    return shape
