"""The settings of a model that change no count, as its config.json has them or as proposed."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from isocost.config.run_config import NORM_EPS, ROTARY_BASE, Optimizer, Routing
from isocost.errors import Diagnostic
from isocost.messages import exports as messages
from isocost.shapes.shape import Shape

_MIXTURE = {"router_aux_loss_coef": 1e-3, "norm_topk_prob": True}
# The families that are plain pre-norm decoders, with what transformers assumes for an absent key.
LLAMA_LIKE: dict[str, dict[str, Any]] = {
    "llama": {"rms_norm_eps": 1e-6},
    "mistral": {"rms_norm_eps": 1e-6},
    "qwen2": {"rms_norm_eps": 1e-6},
    "qwen3": {"rms_norm_eps": 1e-6},
    "arcee": {"hidden_act": "relu2"},
    "phi3": {},
    "mixtral": _MIXTURE | {"rope_theta": 1e6},
    "qwen3_moe": _MIXTURE | {"rms_norm_eps": 1e-6, "norm_topk_prob": False},
    "glm4_moe": {"norm_topk_prob": True, "partial_rotary_factor": 0.5},
}
_ACTIVATION_ALIASES = {"swish": "silu", "gelu_python": "gelu"}
# Each with the value at which it does nothing.
_EXTRAS = {
    "attention_dropout": 0.0,
    "resid_pdrop": 0.0,
    "embd_pdrop": 0.0,
    "partial_rotary_factor": 1.0,
}
_ROUTER_EXTRAS = {"router_jitter_noise": 0.0, "n_group": 1}


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Named as in transformers."""

    model_type: str = "llama"
    rope_theta: float
    max_position_embeddings: int
    hidden_act: str
    rms_norm_eps: float = NORM_EPS
    initializer_range: float = Optimizer().init_std
    routing: Routing = field(default_factory=Routing)
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What departs from Llama's blocks, such as `rope_scaling`. A trainer must take each."""
    warnings: tuple[Diagnostic, ...] = ()


def proposed_rope_theta(context: int) -> float:
    """Llama 2's base up to its 4,096 tokens, Llama 3's up to 8,192, and then in proportion."""
    return float(ROTARY_BASE) if context <= 4096 else 500_000.0 * math.ceil(context / 8192)


def usual_activation(shape: Shape) -> str:
    return "silu" if shape.gated else "gelu"


def _number(config: Mapping[str, Any], key: str, default: float) -> float:
    value = config.get(key)
    if value is None:
        return default
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise messages.model_setting_not_a_number(key, value)
    return float(value)


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 has `rope_theta` and `rope_scaling`, and 5 has both in `rope_parameters`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise messages.rope_settings_not_an_object(rope)
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    rope = outer | rope
    older_type = rope.pop("type", "default")
    return {"rope_type": older_type} | rope


def _routing(config: Mapping[str, Any]) -> Routing:
    """GLM's router is DeepSeek-V3's, and its config says nothing of a balance loss."""
    if config["model_type"] == "glm4_moe":
        scale = _number(config, "routed_scaling_factor", 1.0)
        return Routing(normalise=bool(config["norm_topk_prob"]), scale=scale)
    # Mixtral's code always normalises.
    normalise = config["model_type"] == "mixtral" or bool(config["norm_topk_prob"])
    aux_loss = _number(config, "router_aux_loss_coef", 0.0)
    return Routing(score="softmax", normalise=normalise, aux_loss=aux_loss, bias_rate=0.0)


def _mixture_extras(config: Mapping[str, Any], shape: Shape, routing: Routing) -> dict[str, Any]:
    extras: dict[str, Any] = _departures(config, _ROUTER_EXTRAS)
    if shape.top_k == 1 and routing.normalise:
        # The lone expert's weight is then always 1, where the trainers use its score.
        extras["norm_topk_prob"] = True
    if shape.dense_layers and config["model_type"] == "qwen3_moe":
        listed = config.get("mlp_only_layers") or []
        if not set(range(shape.dense_layers)) <= set(listed):
            key = "mlp_only_layers" if listed else "decoder_sparse_step"
            extras[key] = config[key]
    return extras


def _departures(config: Mapping[str, Any], idle: Mapping[str, float]) -> dict[str, Any]:
    return {key: it for key in idle if (it := _number(config, key, idle[key])) != idle[key]}


def model_settings(shape: Shape, context: int) -> ModelSettings:
    if not shape.config:
        return ModelSettings(
            rope_theta=proposed_rope_theta(context),
            max_position_embeddings=context,
            hidden_act=usual_activation(shape),
        )
    config = json.loads(shape.config)
    family = config["model_type"]
    config = LLAMA_LIKE.get(family, {}) | {k: v for k, v in config.items() if v is not None}
    rope = _rope(config)
    positions = int(_number(config, "max_position_embeddings", 0))
    # A config that names no base means transformers' default, at the length that it names.
    usual_theta = ROTARY_BASE if context <= positions else proposed_rope_theta(context)
    theta = _number(rope, "rope_theta", float(usual_theta))
    extras, routing = _departures(config | rope, _EXTRAS), Routing()
    if shape.experts > 1 and "norm_topk_prob" in LLAMA_LIKE.get(family, ()):
        routing = _routing(config)
        extras |= _mixture_extras(config, shape, routing)
    if rope["rope_type"] not in ("default", None):
        extras["rope_scaling"] = {
            k: v for k, v in rope.items() if k not in ("rope_theta", *_EXTRAS)
        }
    activation = str(config.get("hidden_act") or "silu")
    activation = _ACTIVATION_ALIASES.get(activation, activation)
    if activation != usual_activation(shape):
        extras["hidden_act"] = activation
    warnings = []
    if 0 < positions < context:
        suited = proposed_rope_theta(context)
        warnings.append(messages.max_positions_raised(positions, context, theta, suited))
    return ModelSettings(
        model_type=family,
        rope_theta=theta,
        max_position_embeddings=max(positions, context),
        hidden_act=activation,
        rms_norm_eps=_number(config, "rms_norm_eps", NORM_EPS),
        initializer_range=_number(config, "initializer_range", ModelSettings.initializer_range),
        routing=routing,
        extras=extras,
        warnings=tuple(warnings),
    )
