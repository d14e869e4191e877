"""Today's families, against transformers' modules, PyTorch's FLOP counter and real gradients."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import isocost
from isocost.shapes import models
from isocost.shapes.arrays import stack_shapes
from isocost.shapes.families import FAMILIES
from isocost.shapes.models import shape_from_config
from isocost.shapes.shape import flops_per_token
from isocost.shapes.traced import reader
from isocost.training.model import check_buildable


def sizes(family, width, layers, heads, kv_heads, ffn, vocab, **others):
    return {
        "model_type": family,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        **others,
    }


def own_code(name):
    return {"auto_map": {"AutoModelForCausalLM": f"modeling.{name}ForCausalLM"}}


TIED = {"tie_word_embeddings": True}
RELEASED = json.loads(Path(__file__).with_name("released_sizes.json").read_text())


def build(settings):
    settings = {
        key: it
        for key, it in settings.items()
        if key not in ("auto_map", "quantization_config", "time_step_limit")
    }
    family = settings.pop("model_type").replace("kimi_k2", "deepseek_v3")
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )


@pytest.mark.parametrize("name", RELEASED)
def test_released_sizes_count_as_in_transformers(name):
    settings, quoted = RELEASED[name]["config"], 1e9 * RELEASED[name]["active_billions"]
    shape = shape_from_config(settings)
    with torch.device("meta"):
        assert shape.total_params == sum(each.numel() for each in build(settings).parameters())
    # Makers round their figure, and some leave the embeddings out of it.
    assert (
        0.9 * (shape.active_params - shape.embedding_params) < quoted < 1.05 * shape.active_params
    )


def tiny(family, **others):
    usual = {"head_dim": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return sizes(family, 64, 4, 4, 2, 96, 200) | usual | others


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
DELTA_NET = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN = EXPERTS | DELTA_NET | {"num_experts": 8, "shared_expert_intermediate_size": 40}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 12,
    "head_dim": 8,
    "num_key_value_heads": 4,
}
DEEPSEEK = EXPERTS | {
    "n_routed_experts": 8,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
GEMMA = {
    "global_head_dim": 32,
    "sliding_window": 4,
    "layer_types": 2 * ["sliding_attention", "full_attention"],
}
TINY = {
    "gpt_oss": tiny("gpt_oss", num_local_experts=8, num_experts_per_tok=2, sliding_window=4),
    "llama4": tiny(
        "llama4_text", num_local_experts=4, interleave_moe_layer_step=2, intermediate_size_mlp=128
    ),
    "glm4_moe": tiny("glm4_moe", **DEEPSEEK, use_qk_norm=True, attention_bias=True),
    "deepseek_v3": tiny("deepseek_v3", **DEEPSEEK, **LATENT),
    "deepseek_v32": tiny(
        "deepseek_v32", **DEEPSEEK, **LATENT, index_n_heads=2, index_head_dim=16, index_topk=4
    ),
    "qwen3_next": tiny("qwen3_next", **QWEN, mlp_only_layers=[0]),
    "qwen3_5": tiny("qwen3_5_text", **DELTA_NET, attention_bias=True),
    "qwen3_5_moe": tiny("qwen3_5_moe_text", **QWEN),
    "olmo3": tiny("olmo3", sliding_window=4),
    "olmoe": tiny("olmoe", num_experts=8, num_experts_per_tok=2),
    "smollm3": tiny("smollm3"),
    "granite": tiny("granite"),
    "granitemoehybrid": tiny(
        "granitemoehybrid",
        layer_types=2 * ["mamba", "attention"],
        mamba_n_heads=8,
        mamba_d_state=8,
        mamba_chunk_size=4,
        shared_intermediate_size=40,
    ),
    "minimax": tiny("minimax"),
    "minimax_m2": tiny("minimax_m2", num_local_experts=8, num_experts_per_tok=2),
    "nemotron_h": tiny(
        "nemotron_h",
        **EXPERTS,
        mamba_num_heads=8,
        mamba_head_dim=16,
        ssm_state_size=8,
        chunk_size=4,
        moe_latent_size=32,
        moe_shared_expert_intermediate_size=40,
    ),
    "gemma4": tiny(
        "gemma4_text",
        **GEMMA,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        vocab_size_per_layer_input=200,
        hidden_size_per_layer_input=8,
    ),
    "gemma4_moe": tiny(
        "gemma4_text",
        **GEMMA,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=2,
        moe_intermediate_size=24,
    ),
}


@pytest.mark.parametrize("name", TINY)
def test_flops_are_those_that_pytorch_counts(name):
    torch.manual_seed(0)
    shape, model, tokens = shape_from_config(TINY[name]), build(TINY[name]), 16
    with FlopCounterMode(display=False) as counter:
        model.requires_grad_(False)(torch.randint(200, (1, tokens)), use_cache=False)
    counts = counter.get_flop_counts()
    rotary = sum(sum(it.values()) for module, it in counts.items() if module.endswith("rotary_emb"))
    if shape.recurrent_layers:
        # How much a recurrence multiplies depends on the kernel's chunks.
        linear = sum(
            counts["Global"].get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm)
        )
        assert linear == 2 * tokens * shape.matmul_weights
        return
    # transformers' Llama 4 multiplies by every expert.
    expected = tokens * (
        flops_per_token(shape, tokens) / 3 + 2 * (name == "llama4") * shape.idle_params
    )
    # An indexer's weighted sum over its heads is not counted.
    slack = 0.002 * (name == "deepseek_v32")
    assert counter.get_total_flops() - rotary == pytest.approx(expected, rel=slack, abs=0)


@pytest.mark.parametrize("name", TINY)
def test_idle_parameters_are_the_experts_that_get_no_gradient(name):
    torch.manual_seed(0)
    shape, model = shape_from_config(TINY[name]), build(TINY[name])
    model(torch.tensor([[5]]), use_cache=False).logits.square().sum().backward()
    stacks = [each for key, each in model.named_parameters() if ".experts." in key]
    idle = sum(expert.numel() for each in stacks for expert in each.grad if not expert.any())
    assert shape.active_params == sum(each.numel() for each in model.parameters()) - idle


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "qwen3_next", "nemotron_h", "gemma4"])
def test_the_cache_is_what_transformers_keeps(name):
    shape, tokens = shape_from_config(TINY[name]), 9
    with torch.no_grad():
        cache = build(TINY[name])(torch.ones(1, tokens, dtype=int), use_cache=True).past_key_values
    keys, states = 0, 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            # transformers leaves a window room for the next token.
            kept = layer.keys.shape[-2] + layer.is_sliding
            keys += kept * (layer.keys[..., 0, :].numel() + layer.values[..., 0, :].numel())
        for held in (getattr(layer, "conv_states", {}), getattr(layer, "recurrent_states", {})):
            states += sum(each.numel() for each in held.values())
    assert (shape.kv_cache_numbers(tokens), shape.state_numbers) == (keys, states)


def figures(shape):
    counts = ("total_params", "active_params", "block_params", "embedding_params", "matmul_weights")
    main = ("width", "layers", "ffn", "heads", "experts", "top_k", "window", "state_numbers")
    found = [getattr(shape, name) for name in (*counts, *main)]
    return [*found, flops_per_token(shape, 10_000, "causal"), shape.kv_cache_numbers(10_000)]


@pytest.mark.parametrize("name", [name for name in TINY if TINY[name]["model_type"] in FAMILIES])
def test_a_built_in_reader_agrees_with_the_modules(name):
    traced = reader.shape_from_modules(TINY[name], TINY[name]["model_type"])
    assert figures(shape_from_config(TINY[name])) == figures(traced)


def test_arrays_count_irregular_shapes_as_single_ones():
    shapes = [shape_from_config(settings) for settings in TINY.values()]
    np.testing.assert_allclose(
        np.transpose(figures(stack_shapes(shapes))), list(map(figures, shapes))
    )


def test_a_state_does_not_grow_and_its_speed_is_called_a_guess():
    mamba = shape_from_config({"model_type": "mamba", "num_hidden_layers": 2})
    assert flops_per_token(mamba, 100) == flops_per_token(mamba, 100_000)
    assert (mamba.kv_cache_numbers(100_000), mamba.state_numbers) == (0, 2 * 1536 * (16 + 4))
    assert isocost.count(mamba).cache.state == mamba.state_numbers
    assert "is a guess" in isocost.speed(mamba, gpu="h100").warnings[0]
    assert "is a guess" in mamba.speed_warnings[0]
    assert not shape_from_config({"model_type": "gpt_oss"}).speed_warnings


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5", "minimax", "nemotron_h", "gemma4"])
def test_the_trainer_refuses_what_it_cannot_build_as_counted(name):
    with pytest.raises(isocost.InputError):
        check_buildable(shape_from_config(TINY[name]))


def test_a_multimodal_model_is_counted_as_its_text_decoder_and_says_so():
    for outer, name in (("gemma4", "gemma4"), ("qwen3_5", "qwen3_5"), ("kimi_k25", "deepseek_v3")):
        shape = shape_from_config({"model_type": outer, "text_config": TINY[name]})
        assert shape == shape_from_config(TINY[name])
        assert "as its text decoder" in shape.caveat


def test_a_multimodal_config_may_hold_its_decoder_s_sizes_at_the_top():
    rope = {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    qwen = sizes("qwen2_5_vl", 2048, 36, 16, 2, 11008, 151_936, **TIED, **rope)
    assert shape_from_config(qwen).total_params == 3_085_938_688


def test_a_head_of_the_outer_model_is_tied_only_if_that_says_so():
    text = {"model_type": "qwen3_vl_moe_text", "num_hidden_layers": 1}
    outer = {"model_type": "qwen3_vl_moe", "text_config": text}
    untied, tied = shape_from_config(outer), shape_from_config(outer | TIED)
    assert (untied.tied, tied) == (False, replace(untied, tied=True))


def test_nothing_that_a_config_names_is_loaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text("raise SystemExit('the repository ran')")
    named = {
        "auto_map": {"AutoConfig": "planted.Config", "AutoModelForCausalLM": "planted.Model"},
        "_name_or_path": str(tmp_path),
        "attn_implementation": "planted/attention",
        "_attn_implementation": "planted/attention",
        "_experts_implementation": "planted",
    }
    plain = {"model_type": "granitemoe", "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(plain | named))
    assert isocost.count(tmp_path).shape == shape_from_config(plain)
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"model_type": "falcon", "num_hidden_layers": 10**6}, "num_hidden_layers is 1000000"),
        ({"model_type": "falcon", "vocab_size": 10**30}, "vocab_size is"),
        ({"model_type": "falcon", "hidden_size": "big"}, "hidden_size"),
        ({"model_type": "mamba2", "num_hidden_layers": 1, "chunk_size": 10**5}, "100000"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": 10**5 * "M"}, "length of hybrid"),
        ({"model_type": "doge", "num_hidden_layers": 1, "is_moe": True}, "experts"),
        ({"model_type": "bart"}, "an encoder and a decoder"),
        ({"model_type": "trocr", "decoder_layers": 1}, "never meets"),
        ({"model_type": "jetmoe", "num_hidden_layers": 1}, "experts .* cannot be counted"),
        ({"model_type": "xlnet", "n_layer": 1}, "attention or the cache"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "causal"),
        (tiny("helium", num_experts=8, **own_code("Custom")), "num_experts would change"),
    ],
)
def test_what_the_modules_cannot_tell_is_refused(settings, phrase):
    with pytest.raises(isocost.InputError, match=phrase):
        shape_from_config(settings)


def test_a_slow_build_is_given_up(monkeypatch):
    monkeypatch.setattr(reader, "_SECONDS", 0)
    with pytest.raises(isocost.InputError, match="too long"):
        shape_from_config({"model_type": "phi"})


def test_without_transformers_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(models, "find_spec", lambda name: None)
    with pytest.raises(isocost.InputError, match=r"\[models\]"):
        shape_from_config({"model_type": "jamba"})
    llama4 = {"model_type": "llama4", "text_config": {"num_local_experts": 128}}
    assert shape_from_config(llama4).experts == 128
