"""The shape of any causal model that transformers can build, read from its modules.

The model is built on the meta device and a few tokens are traced through it. Its usual sizes are
read from the trace, and the shape's extras make up whatever their formulas miss. Only classes of
the installed transformers are used, chosen by `model_type`: no code, kernel or file that a config
names is loaded.
"""

import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from isocost.errors import InputError
from isocost.messages import shapes as messages
from isocost.shapes.configs import unread_keys
from isocost.shapes.shape import Shape
from isocost.shapes.traced.attention import with_attention
from isocost.shapes.traced.forward import (
    TimeLimit,
    Trace,
    trace_forward,
)
from isocost.shapes.traced.weights import Weights, with_counts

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
_LAYER_COUNT = re.compile(r"(?!.*(size|dim|hidden_per))\w*(layers?|blocks|cycles|loops)")
_LAYER_LIST = re.compile(r"layer|block|pattern")
_ANY_SIZE = re.compile(r"seed|theta|base|max_(length|new_tokens)")
# Keys that name code or kernels, or that only concern a checkpoint's storage or its task.
_DROPPED = re.compile(
    r"^_|implementation|kernel(s|_config)$|^(auto_map|model_type|quantization_config"
    r"|(torch_)?dtype|num_labels|id2label|label2id|problem_type|output_router_logits)$"
)


# Building


def _plain(value: Any, key: str = "") -> Any:
    """Settings without what could load code, and refused if building them would take all day."""
    if isinstance(value, dict) and "__float__" in value:
        # How transformers saves infinity.
        return float(value["__float__"])
    if isinstance(value, dict):
        return {name: _plain(it, name) for name, it in value.items() if not _DROPPED.search(name)}
    if isinstance(value, list | str) and _LAYER_LIST.search(key) and len(value) > _MOST_LAYERS:
        raise messages.config_value_too_large(f"The length of {key}", len(value), _MOST_LAYERS)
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


# Reading


def _shape(model: Any, trace: Trace) -> Shape:
    config, weights = model.config, Weights(model, trace)
    weights.check_countable()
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
    return with_counts(with_attention(shape, config, trace), weights)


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
