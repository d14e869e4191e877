"""An export's config.json and run file are one function of the same weights."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

import isocost
from isocost.config.run_config import Parallelism
from isocost.config.run_file import read_run_file
from isocost.hardware.setup import make_setup
from isocost.planning.exports.folder import export
from isocost.planning.exports.launch import PricedRun
from isocost.shapes.models import load_shape

from .peers import renamed

SOFTMAX = {"score": "softmax", "bias_rate": 0.0}
DENSE_FIRST = {"dense_layers": 1, "dense_ffn": 48}


@pytest.fixture
def assert_one_model(trainer_for, rows):
    def check(folder):
        config = read_run_file(folder / "run.toml")
        eager = {"device": "cpu", "precision": "fp32", "compiled": False}
        trainer = trainer_for(config.changed(optimizer={"init_std": 0.3}, runtime=eager))
        peer = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
        weights = {name: it.detach() for name, it in trainer.model.named_parameters()}
        state = renamed(config.shape, weights)
        assert sum(each.numel() for each in peer.parameters()) == config.shape.total_params
        assert not peer.load_state_dict(state, strict=False).unexpected_keys
        batch = torch.from_numpy(rows)
        assert trainer.validate(rows) == pytest.approx(peer(batch, labels=batch).loss.item(), 1e-5)
        assert load_shape(folder) == config.shape
        return peer.config.model_type

    return check


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("sizes", "routing", "family"),
    [
        (DENSE_FIRST | {"shared_ffn": 32}, {"scale": 2.5}, "glm4_moe"),
        ({"top_k": 1}, {}, "glm4_moe"),
        (DENSE_FIRST | {"qk_norm": True}, SOFTMAX | {"normalise": False}, "qwen3_moe"),
        ({"qk_norm": False}, SOFTMAX, "mixtral"),
    ],
)
def test_a_proposed_mixture(config, assert_one_model, tmp_path, sizes, routing, family):
    setup, shape = make_setup(gpu="h100"), {"experts": 4, "top_k": 2, "ffn": 16} | sizes
    config = config.changed(shape=shape, routing=routing)
    config = replace(config, parallelism=Parallelism(dp=1, micro_batch=8), runtime=setup.runtime)
    export(tmp_path, PricedRun(config=config, gpu=setup.gpu, step_seconds=1))
    assert assert_one_model(tmp_path) == family


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mixtral"},
        {"model_type": "qwen3_moe", "mlp_only_layers": [0]},
        {"model_type": "glm4_moe", "partial_rotary_factor": 1.0, "routed_scaling_factor": 2.5},
    ],
)
def test_a_mixture_from_a_config(assert_one_model, tmp_path, settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48, "vocab_size": 256}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "moe_intermediate_size": 16}
    sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    (tmp_path / "model.json").write_text(json.dumps(sizes | settings))
    run = {"tokens": "1M", "exact_gpus": 1, "context": 16, "global_batch": 8}
    plan = isocost.plan(model=tmp_path / "model.json", **run, export=tmp_path / "launch")
    assert not plan.exported.left_out
    assert assert_one_model(tmp_path / "launch") == settings["model_type"]
