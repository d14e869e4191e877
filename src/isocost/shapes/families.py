"""What the commonest families' configs mean: their defaults, and what their code builds.

These need no PyTorch. Any other family is read from its modules.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from isocost.messages import shapes as messages
from isocost.shapes.configs import Config, unread_keys
from isocost.shapes.shape import Shape


def _decoder(config: Config, **features: Any) -> Shape:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    sizes: dict[str, Any] = {
        "width": width,
        "layers": config.size("num_hidden_layers"),
        "ffn": config.size("intermediate_size"),
        "heads": heads,
        "kv_heads": config.size("num_key_value_heads", if_null=heads),
        "head_dim": config.size("head_dim", if_null=width // heads),
        "vocab": config.size("vocab_size"),
        "tied": config.flag("tie_word_embeddings"),
    }
    return Shape(**sizes | features)


def _biased_decoder(config: Config, **features: Any) -> Shape:
    """For the families that read `attention_bias`. The others ignore it."""
    bias = config.flag("attention_bias")
    return _decoder(config, qkv_bias=bias, attention_output_bias=bias, **features)


def _with_window(
    shape: Shape, config: Config, windowed_layers: int, key: str = "sliding_window"
) -> Shape:
    window = config.size(key, least=0, if_null=0)
    if not window or windowed_layers <= 0:
        return shape
    return replace(shape, window=window, windowed_layers=windowed_layers)


def _layers_of_kind(config: Config, layers: int, kind: str, usually: int) -> int:
    """`layer_types` lists those that lack full attention, where older configs gave a rule."""
    kinds = config.items("layer_types", str)
    if not kinds:
        return usually
    if len(kinds) != layers or set(kinds) - {"full_attention", kind}:
        raise messages.uncountable_layer_types(layers, kind)
    return kinds.count(kind)


def _with_layer_types(shape: Shape, config: Config, usually_windowed: int) -> Shape:
    windowed = _layers_of_kind(config, shape.layers, "sliding_attention", usually_windowed)
    return _with_window(shape, config, windowed)


def _with_experts(
    shape: Shape, config: Config, experts_key: str, ffn_key: str, routed_layers: int, **shared: Any
) -> Shape:
    if routed_layers <= 0:
        return shape
    experts, top_k = config.size(experts_key, least=2), config.size("num_experts_per_tok")
    if top_k > experts:
        raise messages.too_many_experts_per_token(top_k, experts)
    dense_layers = shape.layers - routed_layers
    return replace(
        shape,
        ffn=config.size(ffn_key),
        experts=experts,
        top_k=top_k,
        dense_layers=dense_layers,
        dense_ffn=shape.ffn if dense_layers else 0,
        **shared,
    )


def _llama(config: Config) -> Shape:
    return _biased_decoder(config, ffn_bias=config.flag("mlp_bias"))


def _arcee(config: Config) -> Shape:
    return replace(_llama(config), gated=False)


def _mistral(config: Config) -> Shape:
    shape = _decoder(config)
    return _with_layer_types(shape, config, shape.layers)


def _phi3(config: Config) -> Shape:
    shape = _decoder(config)
    return _with_window(shape, config, shape.layers)


def _mixtral(config: Config) -> Shape:
    shape = _phi3(config)
    return _with_experts(shape, config, "num_local_experts", "intermediate_size", shape.layers)


def _with_qwen_window(shape: Shape, config: Config) -> Shape:
    if not config.flag("use_sliding_window"):
        return shape
    full_layers = config.size("max_window_layers", least=0)
    return _with_layer_types(shape, config, shape.layers - full_layers)


def _with_qwen_experts(shape: Shape, config: Config, **shared: Any) -> Shape:
    if not config.size("num_experts", least=0):
        return shape
    step = config.size("decoder_sparse_step")
    routed = range(step - 1, shape.layers, step)
    kept_dense = sum(layer in routed for layer in set(config.items("mlp_only_layers", int)))
    return _with_experts(
        shape, config, "num_experts", "moe_intermediate_size", len(routed) - kept_dense, **shared
    )


def _qwen2(config: Config) -> Shape:
    return _with_qwen_window(_decoder(config, qkv_bias=True), config)


def _qwen3(config: Config) -> Shape:
    return _with_qwen_window(_biased_decoder(config, qk_norm=True), config)


def _qwen2_moe(config: Config) -> Shape:
    shape = _decoder(config, qkv_bias=config.flag("qkv_bias"))
    if config.flag("use_sliding_window"):
        alternating = min(shape.layers, config.size("max_window_layers", least=0))
        shape = _with_layer_types(shape, config, (alternating + 1) // 2)
    return _with_qwen_experts(shape, config, **_gated_shared_expert(config))


def _qwen3_moe(config: Config) -> Shape:
    shape = _biased_decoder(config, qk_norm=True)
    if config.flag("use_sliding_window"):
        shape = _with_window(shape, config, shape.layers)
    return _with_qwen_experts(shape, config)


def _gemma2(config: Config) -> Shape:
    shape = _biased_decoder(config, norms_per_layer=4)
    return _with_layer_types(shape, config, (shape.layers + 1) // 2)


def _gemma3(config: Config) -> Shape:
    shape = _biased_decoder(config, norms_per_layer=4, qk_norm=True)
    full_layers = shape.layers // config.size("sliding_window_pattern")
    return _with_layer_types(shape, config, shape.layers - full_layers)


def _olmo(config: Config) -> Shape:
    return _biased_decoder(config, norms_per_layer=0)


def _olmo2(config: Config) -> Shape:
    return _biased_decoder(config, qk_norm=True, qk_norm_spans_heads=True)


def _olmo3(config: Config) -> Shape:
    shape = _olmo2(config)
    return _with_layer_types(shape, config, shape.layers - shape.layers // 4)


def _olmoe(config: Config) -> Shape:
    shape = _olmo2(config)
    # Its norms take a head to be the width over the heads, whatever head_dim says.
    gains = shape.width + shape.kv_heads * (shape.width // shape.heads)
    gains -= (shape.heads + shape.kv_heads) * shape.head_dim
    shape = replace(shape, extra_vector_params=shape.layers * gains)
    return _with_experts(shape, config, "num_experts", "intermediate_size", shape.layers)


def _layers_with_rope(config: Config, layers: int) -> int:
    if listed := config.items("no_rope_layers", int):
        # Despite the key's name, 1 means that the layer has rotary positions.
        return sum(map(bool, listed[:layers]))
    return layers - layers // config.size("no_rope_layer_interval")


def _smollm3(config: Config) -> Shape:
    shape = _llama(config)
    without_rope = shape.layers - _layers_with_rope(config, shape.layers)
    return _with_layer_types(shape, config, config.flag("use_sliding_window") * without_rope)


def _llama4(config: Config) -> Shape:
    shape = _biased_decoder(config, ffn=config.size("intermediate_size_mlp"))
    layers = shape.layers
    chunked = _layers_of_kind(
        config, layers, "chunked_attention", _layers_with_rope(config, layers)
    )
    shape = _with_window(shape, config, chunked, "attention_chunk_size")
    if shape.windowed_layers:
        shape = shape.noting(messages.with_chunks_as_window())
    routed = sum(0 <= layer < layers for layer in set(config.items("moe_layers", int)))
    if config.settings.get("moe_layers") is None:
        routed = layers // config.size("interleave_moe_layer_step")
    shared_ffn = config.size("intermediate_size")
    return _with_experts(
        shape, config, "num_local_experts", "intermediate_size", routed, shared_ffn=shared_ffn
    )


def _gpt_oss(config: Config) -> Shape:
    shape = _biased_decoder(config)
    layers = shape.layers
    shape = _with_layer_types(shape, config, (layers + 1) // 2)
    shape = _with_experts(shape, config, "num_local_experts", "intermediate_size", layers)
    expert_biases = layers * (2 * shape.ffn + shape.width)
    idle_biases = (shape.experts - shape.top_k) * expert_biases
    router_biases_and_sinks = layers * (shape.experts + shape.heads)
    return replace(
        shape,
        extra_vector_params=shape.experts * expert_biases + router_biases_and_sinks,
        extra_idle_params=idle_biases,
        # Idle parameters are taken off the matmul weights, which never held these.
        extra_matmul_weights=idle_biases,
    )


def _qwen3_5(config: Config) -> Shape:
    """Gated DeltaNet in most layers, and attention with a gate on its output in the others."""
    shape = _biased_decoder(config, qk_norm=True)
    usually = shape.layers - shape.layers // config.size("full_attention_interval", if_null=4)
    linear = _layers_of_kind(config, shape.layers, "linear_attention", usually)
    heads, key_dim = config.size("linear_num_value_heads"), config.size("linear_key_head_dim")
    value_dim = config.size("linear_value_head_dim")
    keys, values = config.size("linear_num_key_heads") * key_dim, heads * value_dim
    convolution = (2 * keys + values) * config.size("linear_conv_kernel_dim")
    # Queries and keys; values, their gate and the output; and a head's two rates.
    projections = 2 * keys + 3 * values + 2 * heads
    gates = (shape.layers - linear) * shape.query_width
    vectors = convolution + 2 * heads + value_dim
    return replace(
        shape,
        layers_without_attention=linear,
        recurrent_layers=linear,
        state_size=key_dim * values + convolution if linear else 0,
        extra_block_params=shape.width * (linear * projections + gates),
        extra_vector_params=linear * vectors + shape.qkv_bias * gates,
    )


def _gated_shared_expert(config: Config) -> dict[str, Any]:
    ffn = config.size("shared_expert_intermediate_size", least=0)
    return {"shared_ffn": ffn, "shared_gate": True}


def _qwen3_next(config: Config) -> Shape:
    return _with_qwen_experts(_qwen3_5(config), config, **_gated_shared_expert(config))


def _qwen3_5_moe(config: Config) -> Shape:
    shape, shared = _qwen3_5(config), _gated_shared_expert(config)
    return _with_experts(
        shape, config, "num_experts", "moe_intermediate_size", shape.layers, **shared
    )


def _gpt_neox(config: Config) -> Shape:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if width % heads:
        raise messages.config_heads_do_not_divide_width(width, heads)
    return _biased_decoder(
        config, kv_heads=heads, head_dim=width // heads, gated=False, norm_bias=True, ffn_bias=True
    )


def _gpt2(config: Config) -> Shape:
    width = config.size("n_embd")
    as_neox = {
        "hidden_size": width,
        "num_hidden_layers": config.size("n_layer"),
        "num_attention_heads": config.size("n_head"),
        "intermediate_size": config.size("n_inner", if_null=4 * width),
        "attention_bias": True,
    }
    shape = _gpt_neox(Config({**config.settings, **as_neox}, config.keys_read))
    return replace(shape, learned_positions=config.size("n_positions"))


def _deepseek_v3(config: Config) -> Shape:
    if config.size("moe_layer_freq", if_null=1) != 1:
        raise messages.uncountable_moe_layer_freq()
    rope_dim = config.size("qk_rope_head_dim")
    shape = _biased_decoder(
        config,
        kv_heads=config.size("num_attention_heads"),
        head_dim=config.size("qk_nope_head_dim", least=0) + rope_dim,
        kv_rank=config.size("kv_lora_rank"),
        q_rank=config.size("q_lora_rank", if_null=0),
        rope_dim=rope_dim,
        latent_value_dim=config.size("v_head_dim"),
    )
    return _with_deepseek_experts(shape, config)


def _glm4_moe(config: Config) -> Shape:
    bias, qk_norm = config.flag("attention_bias"), config.flag("use_qk_norm")
    return _with_deepseek_experts(_decoder(config, qkv_bias=bias, qk_norm=qk_norm), config)


def _with_deepseek_experts(shape: Shape, config: Config) -> Shape:
    return _with_experts(
        shape,
        config,
        "n_routed_experts",
        "moe_intermediate_size",
        routed_layers=shape.layers - config.size("first_k_dense_replace", least=0),
        shared_ffn=config.size("n_shared_experts", least=0) * config.size("moe_intermediate_size"),
    )


def _with_unread_keys(shape: Shape, settings: Mapping[str, Any], known: set[str]) -> Shape:
    family = settings["model_type"]
    unread = unread_keys(
        settings, known | {"attention_bias", "qkv_bias"} if shape.qkv_bias else known
    )
    if unread.custom:
        raise messages.custom_code_changes_count(unread.custom, family)
    if shape.experts == 1 and unread.experts:
        return shape.noting(messages.without_ignored_experts(family, unread.experts[0]))
    return shape


@dataclass(frozen=True)
class Family:
    build: Callable[[Config], Shape]
    defaults: Mapping[str, Any]
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Other names for a key, each with the name that `build` reads."""

    def read(self, settings: Mapping[str, Any]) -> Shape:
        respelt = {
            key: settings[other] for other, key in self.spellings.items() if other in settings
        }
        config = Config({**self.defaults, **settings, **respelt})
        shape = self.build(config)
        known = config.keys_read | {*self.defaults, *self.spellings, *self.spellings.values()}
        return _with_unread_keys(shape, settings, known)


def _defaults(
    width: int, layers: int, ffn: int, heads: int, kv_heads: int | None, vocab: int, **others: Any
) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        **others,
    }


_QWEN = {"sliding_window": 4096, "max_window_layers": 28, "decoder_sparse_step": 1}
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "sliding_window": 4096}
_DELTA_NET = {
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_DELTA_NET_MOE = _DELTA_NET | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_DEEPSEEK_SPELLINGS = {
    "num_local_experts": "n_routed_experts",
    "num_mtp_layers": "num_nextn_predict_layers",
}

# The defaults are those of the configuration classes in transformers 5.27.
FAMILIES = {
    "llama": Family(_llama, _defaults(4096, 32, 11008, 32, None, 32_000)),
    "arcee": Family(_arcee, _defaults(2560, 32, 18432, 32, None, 32_000)),
    "mistral": Family(_mistral, _defaults(4096, 32, 14336, 32, 8, 32_000, sliding_window=4096)),
    "mixtral": Family(
        _mixtral,
        _defaults(4096, 32, 14336, 32, 8, 32_000, num_local_experts=8, num_experts_per_tok=2),
        {"num_experts": "num_local_experts"},
    ),
    "qwen2": Family(_qwen2, _defaults(4096, 32, 22016, 32, 32, 151_936, **_QWEN)),
    "qwen3": Family(_qwen3, _defaults(4096, 32, 22016, 32, 32, 151_936, **_QWEN, head_dim=128)),
    "qwen2_moe": Family(
        _qwen2_moe,
        _defaults(2048, 24, 5632, 16, 16, 151_936, **_QWEN, qkv_bias=True)
        | {
            "num_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
            "shared_expert_intermediate_size": 5632,
        },
    ),
    "qwen3_moe": Family(
        _qwen3_moe,
        _defaults(2048, 24, 6144, 32, 4, 151_936, **_QWEN)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        {"num_local_experts": "num_experts"},
    ),
    "qwen3_next": Family(
        _qwen3_next,
        _defaults(2048, 48, 5632, 16, 2, 151_936, **_DELTA_NET_MOE)
        | {"num_experts": 512, "num_experts_per_tok": 10, "decoder_sparse_step": 1},
    ),
    "qwen3_5_text": Family(_qwen3_5, _defaults(4096, 32, 12288, 16, 4, 248_320, **_DELTA_NET)),
    "qwen3_5_moe_text": Family(
        _qwen3_5_moe,
        _defaults(2048, 40, 512, 16, 2, 248_320, **_DELTA_NET_MOE)
        | {"num_experts": 256, "num_experts_per_tok": 8},
    ),
    "gemma": Family(_biased_decoder, _defaults(3072, 28, 24576, 16, 16, 256_000, **_GEMMA)),
    "gemma2": Family(_gemma2, _defaults(2304, 26, 9216, 8, 4, 256_000, **_GEMMA)),
    "gemma3_text": Family(
        _gemma3, _defaults(2304, 26, 9216, 8, 4, 262_208, **_GEMMA, sliding_window_pattern=6)
    ),
    "phi3": Family(_phi3, _defaults(3072, 32, 8192, 32, None, 32_064)),
    "olmo": Family(_olmo, _defaults(4096, 32, 11008, 32, None, 50_304)),
    "olmo2": Family(_olmo2, _defaults(4096, 32, 11008, 32, None, 50_304)),
    "olmo3": Family(_olmo3, _defaults(4096, 32, 11008, 32, None, 50_304, sliding_window=4096)),
    "olmoe": Family(
        _olmoe,
        _defaults(2048, 16, 2048, 16, None, 50_304, num_experts=64, num_experts_per_tok=8),
        {"num_local_experts": "num_experts"},
    ),
    "smollm3": Family(
        _smollm3,
        _defaults(2048, 36, 11008, 16, 4, 128_256, tie_word_embeddings=True)
        | {"no_rope_layer_interval": 4},
    ),
    "granite": Family(_llama, _defaults(4096, 32, 11008, 32, None, 32_000)),
    "gpt2": Family(
        _gpt2,
        {
            "n_embd": 768,
            "n_layer": 12,
            "n_head": 12,
            "n_positions": 1024,
            "vocab_size": 50_257,
            "tie_word_embeddings": True,
        },
        {
            "hidden_size": "n_embd",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
        },
    ),
    "gpt_neox": Family(
        _gpt_neox, _defaults(6144, 44, 24576, 64, None, 50_432, attention_bias=True)
    ),
    "deepseek_v3": Family(
        _deepseek_v3,
        _defaults(7168, 61, 18432, 128, 128, 129_280)
        | {
            "n_routed_experts": 256,
            "num_experts_per_tok": 8,
            "n_shared_experts": 1,
            "moe_intermediate_size": 2048,
            "first_k_dense_replace": 3,
            "kv_lora_rank": 512,
            "q_lora_rank": 1536,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
        },
        _DEEPSEEK_SPELLINGS,
    ),
    "glm4_moe": Family(
        _glm4_moe,
        _defaults(4096, 46, 10944, 96, 8, 151_552)
        | {
            "n_routed_experts": 128,
            "num_experts_per_tok": 8,
            "n_shared_experts": 1,
            "moe_intermediate_size": 1408,
            "first_k_dense_replace": 1,
        },
        _DEEPSEEK_SPELLINGS,
    ),
    "gpt_oss": Family(
        _gpt_oss,
        _defaults(2880, 36, 2880, 64, 8, 201_088, head_dim=64, sliding_window=128)
        | {"attention_bias": True, "num_local_experts": 128, "num_experts_per_tok": 4},
        {"num_experts": "num_local_experts"},
    ),
    "llama4_text": Family(
        _llama4,
        _defaults(5120, 48, 8192, 40, 8, 202_048, head_dim=128, intermediate_size_mlp=16384)
        | {
            "num_local_experts": 16,
            "num_experts_per_tok": 1,
            "interleave_moe_layer_step": 1,
            "no_rope_layer_interval": 4,
            "attention_chunk_size": 8192,
        },
    ),
}
# Kimi K2's own code is DeepSeek-V3's.
FAMILIES["kimi_k2"] = FAMILIES["deepseek_v3"]
