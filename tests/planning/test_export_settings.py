"""What `plan --export` keeps of a config, and whether its files are safe to launch."""

import ast
import json
import re
import tomllib

import pytest

import isocost

CONFIG = {
    "model_type": "llama",
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 64_000,
    "max_position_embeddings": 32_768,
    "rope_theta": 750_000,
    "rms_norm_eps": 3e-6,
    "initializer_range": 0.01,
    "bos_token_id": 1,
    "eos_token_id": [2, 7],
    "torch_dtype": "bfloat16",
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
OURS, MEGATRON, TITAN = "isocost train", "Megatron-LM", "torchtitan"


@pytest.fixture
def export(tmp_path):
    def plan(config=None, **options):
        (tmp_path / "model.json").write_text(json.dumps(config))
        model = tmp_path / "model.json" if config else "1024x12"
        usual = {"model": model, "tokens": "100B", "gpus": 8, "context": 4096}
        return isocost.plan(**usual | options, export=tmp_path / "launch")

    return plan


def read(plan, tool):
    text = plan.exported.files[tool].read_text()
    if tool == MEGATRON:
        return dict(re.findall(r"^  --(\S+) ?(.*)$", text, re.M))
    if tool == TITAN:
        named = {
            it.targets[0].id: it.value for it in ast.parse(text).body if hasattr(it, "targets")
        }
        return {name: ast.literal_eval(it) for name, it in named.items() if "DATASET" not in name}
    return tomllib.loads(text) if tool == OURS else json.loads(text)


def bases(plan):
    keys = {OURS: "rope_theta", MEGATRON: "rotary-base", TITAN: "ROTARY_BASE"}
    return {float(read(plan, tool)[keys[tool]]) for tool in keys if tool in plan.exported.files}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model_type": "qwen3"},
        {"model_type": "mistral", "sliding_window": 4096},
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 750_000}},
    ],
)
def test_every_setting_of_a_config_is_kept(export, changes):
    plan = export(CONFIG | changes)
    assert read(plan, "transformers") == CONFIG | changes
    assert bases(plan) == {750_000}
    ours, megatron, titan = (read(plan, tool) for tool in (OURS, MEGATRON, TITAN))
    assert ours["norm_eps"] == float(megatron["norm-epsilon"]) == titan["NORM_EPS"] == 3e-6
    assert ours["optimizer"]["init_std"] == float(megatron["init-method-std"]) == 0.01
    assert titan["INIT_STD"] == 0.01 and megatron["max-position-embeddings"] == "32768"


def test_llama_3_s_rope_scaling_is_kept(export):
    plan = export(CONFIG | {"rope_scaling": LLAMA3})
    assert read(plan, "transformers")["rope_scaling"] == LLAMA3
    assert (
        read(plan, MEGATRON).items()
        >= {"use-rope-scaling": "", "rope-scaling-factor": "32.0"}.items()
    )
    assert read(plan, TITAN)["ROPE_SCALING"] | {"rope_type": "llama3"} == LLAMA3
    assert "rope_scaling" in plan.exported.left_out[OURS]


@pytest.mark.parametrize(
    ("changes", "flag", "reason"),
    [
        ({"attention_dropout": 0.1}, ("attention-dropout", "0.1"), "attention_dropout"),
        ({"model_type": "qwen2"}, ("add-qkv-bias", ""), "qkv_bias"),
        ({"model_type": "arcee"}, ("squared-relu", ""), "hidden_act"),
        (
            {"rope_scaling": {"type": "linear", "factor": 4.0}},
            ("rotary-seq-len-interpolation-factor", "4"),
            "rope_scaling",
        ),
    ],
)
def test_a_setting_is_kept_or_the_tool_gets_no_file(export, changes, flag, reason):
    plan = export(CONFIG | changes)
    assert flag in read(plan, MEGATRON).items()
    assert [reason in plan.exported.left_out[tool] for tool in (OURS, TITAN)] == [True, True]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "olmoe"}, "olmoe"),
        ({"model_type": "gemma"}, "gemma"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2}, "decoder_sparse_step"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [3]}, "mlp_only_layers"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "glm4_moe"}, "partial_rotary_factor"),
        ({"model_type": "mistral", "sliding_window": 1024}, "window"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "yarn"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.75}, "partial_rotary_factor"),
        ({"rope_theta": "1e6"}, "rope_theta"),
    ],
)
def test_a_model_that_no_trainer_can_be_given_is_refused(export, tmp_path, changes, reason):
    with pytest.raises(isocost.IsocostError, match=reason):
        export(CONFIG | changes)
    assert not (tmp_path / "launch").exists()


@pytest.mark.parametrize(("context", "base"), [(2048, 1e4), (8192, 5e5), (32_768, 2e6)])
def test_a_proposed_base_suits_the_context(export, context, base):
    plan = export(context=context)
    assert bases(plan) == {base} == {read(plan, "transformers")["rope_theta"]}


def test_a_config_is_stretched_to_a_longer_context_and_says_so(export):
    plan = export(CONFIG | {"max_position_embeddings": 2048, "rope_theta": 10_000}, context=8192)
    assert read(plan, "transformers")["max_position_embeddings"] == 8192
    assert bases(plan) == {10_000} and any("500,000 would suit" in it for it in plan.warnings)


@pytest.mark.parametrize(("model", "tokens", "gpus"), [("512x8", "1B", 1), ("4096x32", "9T", 512)])
def test_the_files_are_fit_to_launch(export, model, tokens, gpus):
    plan = export(model=model, tokens=tokens, gpus=gpus)
    flags, steps = read(plan, MEGATRON), plan.training.steps
    saved, retained = int(flags["save-interval"]), int(flags["save-retain-interval"])
    assert retained % saved == 0 and steps // retained <= 10
    assert "accumulate-allreduce-grads-in-fp32" in flags and "grad-reduce-in-bf16" not in flags
    assert int(flags["eval-interval"]) <= min(1000, steps / 20)
    assert int(flags["eval-iters"]) / 3 <= 0.011 * int(flags["eval-interval"])
    assert {"log-interval", "log-throughput", "tensorboard-dir"} <= flags.keys()
    assert str(plan.summary(details=True)).count("checkpoints of") == 3
    assert "max_num_documents" not in plan.exported.files[TITAN].read_text()
    assert read(plan, TITAN)["VALIDATION"]["freq"] == int(flags["eval-interval"])


@pytest.mark.parametrize(
    ("params", "tokens", "used"),
    [
        pytest.param("7B", "15T", 3e-4, id="Llama 3 8B"),
        pytest.param("68.5B", "15T", 1.5e-4, id="Llama 3 70B"),
        pytest.param("402B", "15.6T", 8e-5, id="Llama 3 405B"),
        pytest.param("2.8B", "11.2T", 2e-4, id="SmolLM3"),
        pytest.param("35.7B", "14.8T", 2.2e-4, id="DeepSeek-V3"),
    ],
)
def test_the_rate_of_a_large_run_is_near_what_was_used(params, tokens, used):
    for batch in (None, "4M", "16M"):
        rate = isocost.rates(params=params, tokens=tokens, batch_tokens=batch).advice.lr.value
        assert used / 2.5 < rate < used * 2.5


@pytest.mark.parametrize(("model", "tokens"), [("1536x24", "30B"), ("2048x24", "3T")])
def test_rates_and_every_file_give_the_plan_s_rate(export, model, tokens):
    plan = export(model=model, tokens=tokens, gpus=64)
    counts, rate = isocost.count(plan.shape).params, plan.training.learning_rate
    advice = isocost.rates(
        params=counts.active - counts.embedding,
        tokens=tokens,
        batch_tokens=plan.training.batch_tokens,
    ).advice
    assert rate == pytest.approx(advice.lr.value, rel=0.01)
    assert read(plan, OURS)["optimizer"]["lr"] == float(read(plan, MEGATRON)["lr"]) == rate
    assert read(plan, TITAN)["ADAMW"]["lr"] == rate
