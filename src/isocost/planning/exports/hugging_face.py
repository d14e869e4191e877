"""The planned model as a config.json for transformers."""

import json

from isocost.planning.exports.launch import Launch, require
from isocost.recipes.sections import NORM_EPS, ROTARY_BASE
from isocost.shapes.shape import Shape


def _family(shape: Shape) -> str:
    """The prefix of the transformers classes that build this shape."""
    if shape.qk_norm:
        return "Qwen3"
    if not shape.gated:
        return "Arcee"
    # Llama's config insists that the heads divide the width, whatever their size.
    return "Mistral" if shape.width % shape.heads else "Llama"


def config_json(launch: Launch) -> str:
    shape, family = launch.shape, _family(launch.shape)
    require(
        shape.gated or (not shape.qk_norm and shape.width % shape.heads == 0),
        "transformers has no family with a plain feed-forward and this attention",
    )
    settings = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "intermediate_size": shape.ffn,
        "hidden_act": "silu" if shape.gated else "gelu",
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied,
        "max_position_embeddings": launch.context,
        "sliding_window": None,
        "rope_theta": float(ROTARY_BASE),
        "rms_norm_eps": NORM_EPS,
        "initializer_range": launch.recipe.optimizer.init_std,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    return json.dumps(settings, indent=2) + "\n"
