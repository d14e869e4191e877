import json
import random
import subprocess
import sys

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import errors

import isocost
from isocost.shapes.families import FAMILIES
from isocost.shapes.models import load_shape, shape_from_config
from isocost.shapes.shape import attention_flops_per_token

IN_TRANSFORMERS = [family for family in FAMILIES if family != "kimi_k2"]


@pytest.fixture
def saved(tmp_path):
    def save(**settings):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return tmp_path / "config.json"

    return save


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """Stands in for the hub: records the names asked for, and returns or raises `answer`."""

    def download(name, filename):
        download.asked.append(name)
        if isinstance(download.answer, Exception):
            raise download.answer
        return download.answer

    download.asked, download.answer = [], AssertionError("the hub was not to be asked")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return download


def build(file):
    config = transformers.AutoConfig.from_pretrained(file)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def windows(config):
    """The window of each windowed layer, as transformers' config has them."""
    if config.model_type.startswith(("arcee", "gpt2", "gpt_neox", "deepseek", "glm", "qwen3_5")):
        return []
    if config.model_type in ("llama", "olmo", "olmo2", "olmoe", "gemma", "granite", "qwen3_next"):
        return []
    if config.model_type == "llama4_text":
        return [config.attention_chunk_size] * config.layer_types.count("chunked_attention")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return (
        [config.sliding_window] * kinds.count("sliding_attention") if config.sliding_window else []
    )


def assert_agrees_with_transformers(file):
    shape, model = load_shape(file), build(file)
    assert shape.total_params == parameters(model), file.read_text()
    assert [shape.window] * shape.windowed_layers == windows(model.config), file.read_text()
    assert shape.top_k == (model.config.num_experts_per_tok if shape.experts > 1 else 1)


def random_settings(model_type, seed):
    """Keys of every family, since each must ignore the others', with a quarter left out."""
    pick = random.Random(f"{model_type}{seed}").choice
    optional = {
        "hidden_size": pick([384, 768, 1152]),
        "intermediate_size": pick([200, 1000]),
        "vocab_size": pick([300_000, 262_145]),
        "head_dim": pick([16, 48]),
        "n_inner": pick([None, 300]),
        pick(["n_positions", "max_position_embeddings"]): pick([77, 4096]),
        "sliding_window": pick([64, 512, 64 if model_type == "gemma3_text" else None]),
        "sliding_window_pattern": pick([2, 3]),
        "max_window_layers": pick([0, 1, 3, 9]),
        pick(["num_experts", "num_local_experts", "n_routed_experts"]): pick([8, 16]),
        "num_experts_per_tok": pick([1, 3]),
        "moe_intermediate_size": pick([40, 72]),
        "shared_expert_intermediate_size": pick([56, 88]),
        "n_shared_experts": pick([1, 2]),
        "decoder_sparse_step": pick([1, 2, 3]),
        "mlp_only_layers": pick([[], [0], [1, 1, 2, 40]]),
        "first_k_dense_replace": pick([0, 1, 9]),
        "q_lora_rank": pick([None, 24]),
        "kv_lora_rank": pick([20, 36]),
        "qk_rope_head_dim": pick([8, 16]),
        "qk_nope_head_dim": pick([8, 24]),
        "v_head_dim": pick([12, 32]),
        "linear_num_key_heads": pick([2, 4]),
        "linear_num_value_heads": pick([4, 8]),
        "linear_key_head_dim": pick([8, 24]),
        "linear_conv_kernel_dim": pick([2, 3]),
        "full_attention_interval": pick([1, 2, 3]),
        "no_rope_layer_interval": pick([1, 2, 3]),
        "interleave_moe_layer_step": pick([1, 2, 9]),
        "use_qk_norm": pick([True, False]),
    }
    flags = ("tie_word_embeddings", "attention_bias", "mlp_bias", "qkv_bias", "use_sliding_window")
    optional |= {flag: pick([True, False]) for flag in flags}
    return {
        "model_type": model_type,
        "num_hidden_layers": pick([1, 2, 5, 7]),
        "num_attention_heads": pick([4, 8]),
        "num_key_value_heads": pick([1, 2, 4]),
        **{key: value for key, value in optional.items() if pick(range(4))},
    }


@pytest.mark.parametrize("model_type", IN_TRANSFORMERS)
def test_absent_keys_take_the_family_defaults(saved, model_type):
    assert_agrees_with_transformers(saved(model_type=model_type))


@pytest.mark.parametrize("model_type", IN_TRANSFORMERS)
def test_random_configs_count_as_in_transformers(saved, model_type):
    for seed in range(12):
        assert_agrees_with_transformers(saved(**random_settings(model_type, seed)))


@pytest.mark.parametrize("model_type", IN_TRANSFORMERS)
def test_a_config_saved_again_by_transformers_reads_the_same(saved, tmp_path, model_type):
    file = saved(**random_settings(model_type, "again") | {"use_sliding_window": True})
    transformers.AutoConfig.from_pretrained(file).save_pretrained(tmp_path / "again")
    assert load_shape(tmp_path / "again") == load_shape(file)


@pytest.mark.parametrize("model_type", ["mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"])
def test_layer_types_overrule_the_family_pattern(saved, model_type):
    kinds = ["full_attention", "full_attention", "sliding_attention"]
    settings = {"num_hidden_layers": 3, "head_dim": 64, "use_sliding_window": True}
    assert_agrees_with_transformers(saved(model_type=model_type, layer_types=kinds, **settings))


@pytest.mark.parametrize("outer", [{}, {"tie_word_embeddings": False}])
@pytest.mark.parametrize("inner", [{}, {"tie_word_embeddings": False}])
def test_multimodal_gemma_counts_its_text_decoder_and_says_so(cli, saved, outer, inner):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 7, **inner}
    vision = {"num_hidden_layers": 1}
    file = saved(model_type="gemma3", text_config=text, vision_config=vision, **outer)
    model = build(file)
    for_images = parameters(model.model.vision_tower) + parameters(
        model.model.multi_modal_projector
    )
    assert load_shape(file).total_params == parameters(model) - for_images
    assert "without the vision tower" in " ".join(cli("count", file).out.split())


def test_what_else_a_checkpoint_may_hold_is_named():
    deepseek = shape_from_config({"model_type": "deepseek_v3", "num_nextn_predict_layers": 1})
    assert "multi-token prediction" in deepseek.describe()
    judge = {"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}
    assert "language-model head" in shape_from_config(judge).describe()


def test_qwen3_4b_has_its_own_head_size(cli, saved):
    file = saved(
        model_type="qwen3",
        hidden_size=2560,
        num_hidden_layers=36,
        num_key_value_heads=8,
        intermediate_size=9728,
        tie_word_embeddings=True,
    )
    assert cli("count --json", file).json["params"]["total"] == 4_022_468_096


def test_a_window_counts_neither_in_full_nor_halved():
    shape = shape_from_config({"model_type": "mistral", "sliding_window": 512})
    keys = attention_flops_per_token(shape, 2048, causal=True) / (12 * 32 * 4096)
    assert round(keys, 1) == 448.1


def test_llama3_grouped_queries_leave_the_score_term_alone():
    llama3 = {"model_type": "llama", "intermediate_size": 14336, "vocab_size": 128_256}
    grouped, full = (shape_from_config(llama3 | {"num_key_value_heads": n}) for n in (8, None))
    assert grouped.total_params == 8_030_261_248
    for shape in (grouped, full):
        assert attention_flops_per_token(shape, 8192, causal=False) == 12_884_901_888


def test_mixtral_total_and_active(saved):
    params = isocost.count(saved(model_type="mixtral")).params
    assert (params.total, params.active) == (46_702_792_704, 12_879_925_248)


def test_deepseek_latent_attention():
    shape = shape_from_config({"model_type": "deepseek_v3"})
    assert (shape.attention_weights, shape.total_params) == (187_105_280, 671_026_404_352)
    assert shape.kv_cache_width == 576


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"model_type": "lama"}, "Unknown model_type 'lama'.*Did you mean llama"),
        ({"hidden_size": 64}, "no model_type"),
        ({"model_type": "gemma3", "text_config": "small"}, "text_config"),
        ({"model_type": "gemma3", "text_config": {"model_type": "clip_text_model"}}, "clip_text"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "gpt2", "n_head": 7}, "7 heads"),
        ({"model_type": "llama", "per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ({"model_type": "llama", "hidden_size": "big"}, "hidden_size is 'big'"),
        ({"model_type": "llama", "hidden_size": None}, "hidden_size is None"),
        ({"model_type": "llama", "hidden_size": float("inf")}, "hidden_size is inf"),
        ({"model_type": "llama", "num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"model_type": "llama", "num_hidden_layers": 10**30}, "layers is"),
        ({"model_type": "llama", "intermediate_size": [8, 16]}, "intermediate_size"),
        ({"model_type": "llama", "tie_word_embeddings": "false"}, "true or false"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": "all"}, "mlp_only_layers"),
        ({"model_type": "gemma2", "layer_types": ["linear_attention"] * 26}, "layer_types"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "8 experts"),
        ({"model_type": "deepseek_v3", "moe_layer_freq": 2}, "moe_layer_freq"),
    ],
)
def test_what_cannot_be_counted_is_refused(saved, settings, phrase):
    with pytest.raises(isocost.InputError, match=f"config.json: .*{phrase}"):
        load_shape(saved(**settings))


@pytest.mark.parametrize(
    "typo",
    [
        *("1024x", "7B", "confg.json", "secret/config.json", "./a/b", "~/b", "~nobody-here/b"),
        *("/a/b", "a/b/c", "models/lama", "models", "", "x" * 300),
    ],
)
def test_typos_stay_off_the_hub(hub, tmp_path, monkeypatch, typo):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(isocost.InputError):
        load_shape(typo)
    assert not hub.asked


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "gpt2", "https://huggingface.co/openai-community/gpt2"]
)
def test_hub_names(hub, saved, name):
    hub.answer = saved(model_type="gpt2")
    assert isocost.count(name).params.total == 124_439_808
    assert hub.asked == ["openai-community/gpt2"]


@pytest.mark.parametrize(
    ("kind", "phrase"),
    [
        (errors.GatedRepoError, "is gated"),
        (errors.RepositoryNotFoundError, "Check the spelling"),
        (errors.RemoteEntryNotFoundError, "no config.json"),
        (errors.LocalEntryNotFoundError, "connection"),
    ],
)
def test_hub_failures_name_their_fix(cli, hub, kind, phrase):
    # Built without its HTTP response, whose class differs between versions of the library.
    hub.answer = kind.__new__(kind)
    assert cli("count some/model").refused("some/model", phrase)


def test_counting_a_file_imports_nothing_heavy(saved):
    script = (
        "import sys, isocost; isocost.count(sys.argv[1]);"
        "sys.exit(str({'transformers', 'huggingface_hub', 'torch'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, saved(model_type="llama")]
    assert subprocess.run(command, capture_output=True, text=True).stderr.strip() == "set()"
