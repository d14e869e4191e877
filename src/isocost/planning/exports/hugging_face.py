"""A plan's model as a config.json for transformers."""

import json
from typing import Any

from isocost.config.run_config import Routing
from isocost.messages import exports as messages
from isocost.planning.exports.launch import PricedRun, require_llama_blocks
from isocost.planning.exports.model_settings import LLAMA_LIKE
from isocost.shapes.models import shape_from_config
from isocost.shapes.shape import Shape


def _family(name: str, model_type: str = "") -> dict[str, Any]:
    return {"architectures": [f"{name}ForCausalLM"], "model_type": model_type or name.lower()}


def _dense(shape: Shape) -> dict[str, Any]:
    if not shape.gated:
        if shape.qk_norm or shape.width % shape.heads:
            raise messages.no_transformers_family("a plain feed-forward and this attention")
        return _family("Arcee")
    if shape.qk_norm:
        return _family("Qwen3")
    # Llama's config insists that the heads divide the width, whatever their size.
    return _family("Mistral" if shape.width % shape.heads else "Llama")


def _mixture(shape: Shape, routing: Routing) -> dict[str, Any]:
    """The family that computes what the trainers do, with its keys for the experts."""
    if not shape.gated:
        raise messages.no_transformers_family("experts that are not gated")
    normalise = routing.normalise and shape.top_k > 1
    router: dict[str, Any] = {"num_experts_per_tok": shape.top_k, "norm_topk_prob": normalise}
    if routing.score == "sigmoid":
        if shape.shared_ffn % shape.ffn:
            raise messages.no_transformers_family("shared experts of another width than the routed")
        return (
            _family("Glm4Moe", "glm4_moe")
            | router
            | {
                "moe_intermediate_size": shape.ffn,
                "n_routed_experts": shape.experts,
                "n_shared_experts": shape.shared_ffn // shape.ffn,
                "first_k_dense_replace": shape.dense_layers,
                "routed_scaling_factor": routing.scale,
                "n_group": 1,
                "topk_group": 1,
                "use_qk_norm": shape.qk_norm,
                "partial_rotary_factor": 1.0,
                "num_nextn_predict_layers": 0,
            }
        )
    router["router_aux_loss_coef"] = routing.aux_loss
    if not (shape.shared_ffn or routing.bias_rate or routing.scale != 1):
        if shape.qk_norm:
            return (
                _family("Qwen3Moe", "qwen3_moe")
                | router
                | {
                    "moe_intermediate_size": shape.ffn,
                    "num_experts": shape.experts,
                    "mlp_only_layers": list(range(shape.dense_layers)),
                }
            )
        if normalise and not shape.dense_layers:
            return _family("Mixtral") | router | {"num_local_experts": shape.experts}
    raise messages.no_transformers_family("this mixture and a softmax router")


def _given(run: PricedRun) -> dict[str, Any]:
    """The user's config, changed only where the planned context needs it."""
    config, model = json.loads(run.config.shape.config), run.model
    if shape_from_config(config) != run.config.shape:
        raise messages.exported_shape_differs_from_config()
    if model.model_type not in LLAMA_LIKE:
        return config
    config["max_position_embeddings"] = model.max_position_embeddings
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if config.get("rope_theta") is None and "rope_theta" not in rope:
        config["rope_theta"] = model.rope_theta
    return config


def _proposed(run: PricedRun) -> dict[str, Any]:
    shape, model = run.config.shape, run.model
    require_llama_blocks(run)
    return {
        **(_mixture(shape, model.routing) if shape.experts > 1 else _dense(shape)),
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "intermediate_size": shape.dense_ffn or shape.ffn,
        "hidden_act": model.hidden_act,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied,
        "max_position_embeddings": run.config.phase.context,
        "sliding_window": None,
        "rope_theta": model.rope_theta,
        "rms_norm_eps": model.rms_norm_eps,
        "initializer_range": model.initializer_range,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def config_json(run: PricedRun) -> str:
    settings = _given(run) if run.config.shape.config else _proposed(run)
    return json.dumps(settings, indent=2) + "\n"
