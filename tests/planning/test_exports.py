import ast
import itertools
import subprocess
import tomllib
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from isocost.config.run_config import (
    Data,
    Optimizer,
    Parallelism,
    Phase,
    Records,
    Routing,
    RunConfig,
    Schedule,
)
from isocost.config.run_file import read_run_file
from isocost.errors import InputError, NoAnswerError
from isocost.hardware.search import fastest_layouts
from isocost.hardware.setup import make_setup
from isocost.planning.exports.folder import TRAINERS, export
from isocost.planning.exports.launch import PricedRun
from isocost.shapes.arrays import stack_shapes
from isocost.shapes.counts import solve_shape
from isocost.shapes.models import load_shape
from isocost.shapes.shape import make_shape
from isocost.training.loop import train_run

layout_of = partial(Parallelism, dp=1, micro_batch=1)
SHAPE = make_shape(512, 8, heads=8, kv_heads=4, vocab=1000)
SPARSE = replace(SHAPE, experts=16, top_k=4, ffn=128)
H100 = make_setup(gpu="h100")
LAYOUT = layout_of(dp=8, sharding="zero3", tp=2, micro_batch=2, recompute="full")


def planned(
    shape=SHAPE,
    setup=H100,
    layout=LAYOUT,
    context=1024,
    global_batch=64,
    steps=1000,
    learning_rate=7e-4,
    warmup_steps=30,
    unique_tokens=20_000_000,
    **routing,
):
    tokens, schedule = steps * global_batch * context, Schedule(warmup_steps=warmup_steps)
    phase = Phase(tokens=tokens, context=context, global_batch=global_batch, schedule=schedule)
    config = RunConfig(
        shape=shape,
        data=Data(corpus="corpus", unique_tokens=unique_tokens),
        phases=(phase,),
        optimizer=Optimizer(name="adamw", lr=learning_rate),
        routing=Routing(**routing),
        parallelism=layout,
        runtime=setup.runtime,
        records=Records(checkpoint_minutes=30),
    )
    return PricedRun(config=config, gpu=setup.gpu, step_seconds=18)


PLAN = planned()
OURS, MEGATRON, TITAN = "isocost train", "Megatron-LM", "torchtitan"
SET_UP = {"DATA_PATH": "my data", "TOKENIZER": "gpt2", "MASTER_ADDR": "node0"}


def run_megatron_script(folder, environment):
    stub = 'torchrun() { printf "%s\\n" "$@"; }; source "$0"'
    command = ["/bin/bash", "-c", stub, folder / "megatron.sh"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def megatron_flags(folder):
    """Each word that torchrun is given, with the word after it."""
    words = run_megatron_script(folder, SET_UP).stdout.split("\n")
    return dict(zip(words, [*words[1:], ""], strict=True))


def titan_settings(folder):
    statements = ast.parse((folder / "torchtitan_config.py").read_text()).body
    values = {it.targets[0].id: it.value for it in statements if isinstance(it, ast.Assign)}
    return {
        name: ast.literal_eval(value) for name, value in values.items() if "DATASET" not in name
    }


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tied": True},
        {"gated": False},
        {"qk_norm": True, "head_dim": 96},
        {"heads": 12, "head_dim": 32},
        {"experts": 16, "top_k": 4, "ffn": 128},
        {"experts": 8, "top_k": 1, "tied": True, "heads": 12, "head_dim": 32},
        {
            "experts": 8,
            "top_k": 2,
            "ffn": 64,
            "shared_ffn": 128,
            "dense_layers": 2,
            "dense_ffn": 256,
            "qk_norm": True,
        },
    ],
)
def test_transformers_and_our_loader_build_the_planned_model(tmp_path, changes):
    shape = replace(SHAPE, **changes)
    export(tmp_path, planned(shape=shape, layout=layout_of()))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert sum(each.numel() for each in model.parameters()) == shape.total_params
    assert config.architectures == [type(model).__name__]
    assert (config.max_position_embeddings, config.to_dict()["sliding_window"]) == (1024, None)
    assert load_shape(tmp_path) == shape
    assert not load_shape(tmp_path).caveat


def test_the_run_file_holds_the_plan_and_spells_out_its_optimizer(tmp_path):
    export(tmp_path, PLAN)
    recipe = read_run_file(tmp_path / "run.toml")
    assert (recipe.shape, recipe.steps, recipe.phase.batch_tokens) == (SHAPE, 1000, 65_536)
    assert (recipe.phase.warmup_steps, recipe.data.unique_tokens, recipe.mup) == (
        30,
        20_000_000,
        None,
    )
    assert (recipe.parallelism.sharding, recipe.parallelism.tp) == ("zero3", 2)
    assert (recipe.parallelism.micro_batch, recipe.parallelism.recompute) == (2, "full")
    assert recipe.data.corpus == str(tmp_path / "corpus")
    text = (tmp_path / "run.toml").read_text()
    assert tomllib.loads(text)["optimizer"].items() >= {"name": "adamw", "lr": 7e-4}.items()
    assert "--nnodes 2 --nproc-per-node 8" in text


def test_the_run_file_trains(tmp_path):
    setup = make_setup(gpu=replace(H100.gpu, family="cpu"), precision="fp32", compiled=False)
    tiny = {"shape": make_shape(32, 1, vocab=256), "context": 32, "global_batch": 4, "steps": 20}
    schedule = {"learning_rate": 1e-2, "warmup_steps": 2, "unique_tokens": None}
    export(tmp_path, planned(setup=setup, layout=layout_of(micro_batch=2), **tiny, **schedule))
    recipe = read_run_file(tmp_path / "run.toml")
    run = train_run(
        recipe.changed(data={"corpus": "stdlib", "validation_tokens": 1024}), tmp_path / "run"
    )
    assert run.tokens == 20 * 4 * 32 and run.final_loss < 5


def test_each_trainer_gets_the_launch_priced_for_it(tmp_path):
    pipelined = layout_of(dp=2, sharding="zero1", tp=4, pp=3, virtual_stages=2)
    setup = make_setup(gpu="h100", stack="megatron")
    by_stack = {
        "megatron": planned(setup=setup, layout=pipelined, global_batch=48),
        "torchtitan": planned(layout=layout_of(dp=16, sharding="hybrid", tp=2)),
    }
    assert not export(tmp_path, PLAN, by_stack).left_out
    megatron = {
        "--nnodes": "3",
        "--hidden-size": "512",
        "--ffn-hidden-size": str(SHAPE.ffn),
        "--num-query-groups": "4",
        "--padded-vocab-size": "1000",
        "--global-batch-size": "48",
        "--lr-wsd-decay-iters": "200",
        "--hidden-dropout": "0.0",
        "--pipeline-model-parallel-layout": "Et*2|t*2|t*1|t*1|t*1|t*1,L",
        "--save-interval": "100",
        "--data-path": "my data",
    }
    assert megatron_flags(tmp_path).items() >= megatron.items()
    titan = titan_settings(tmp_path)
    assert (titan["WIDTH"], titan["FFN"], titan["ADAMW"]["lr"]) == (512, SHAPE.ffn, 7e-4)
    assert titan["TRAINING"]["num_tokens_per_train_step"] == 65_536
    degrees = [titan["PARALLELISM"][f"data_parallel_{it}_degree"] for it in ("replicate", "shard")]
    assert degrees == [4, 4]


@pytest.mark.parametrize(("stack", "tool"), TRAINERS.items())
def test_a_layout_searched_for_a_stack_can_be_exported_to_it(stack, tool):
    setup = make_setup(gpu="h100", stack=stack)
    shapes = [solve_shape(size, 64, tied=size < 5e9) for size in (1e8, 3e9, 3e10, 3e11)]
    shapes += [
        solve_shape(size, 64, experts=experts, top_k=6, shared_ffn=512)
        for size, experts in ((1e9, 96), (1e10, 128))
    ]
    cases = list(itertools.product(shapes, (1, 24, 256, 2048), (96, 1024)))
    shapes, gpus, batches = zip(*cases, strict=True)
    found = fastest_layouts(stack_shapes(shapes), np.array(gpus), np.array(batches), 4096, setup)
    assert np.count_nonzero(found.tokens_per_s) > 12
    for entry in np.flatnonzero(found.tokens_per_s):
        chosen = {"shape": shapes[entry], "global_batch": batches[entry], "context": 4096}
        assert tool.render(planned(setup=setup, layout=found.layout(entry), **chosen))


def test_every_trainer_gets_the_mixture_that_was_priced(tmp_path):
    shape = replace(SPARSE, shared_ffn=256, dense_layers=1, dense_ffn=1024)
    setup = make_setup(gpu="h100", stack="megatron")
    run = planned(shape, setup, layout_of(dp=8, sharding="zero3", tp=2, ep=8), aux_loss=1e-4)
    assert not export(tmp_path, run).left_out
    ours = read_run_file(tmp_path / "run.toml")
    assert (ours.shape, ours.routing, ours.parallelism.ep) == (shape, run.config.routing, 8)
    megatron = {
        "--num-experts": "16",
        "--moe-router-topk": "4",
        "--moe-ffn-hidden-size": "128",
        "--ffn-hidden-size": "1024",
        "--moe-shared-expert-intermediate-size": "256",
        "--moe-layer-freq": "([0]*1+[1]*7)",
        "--moe-router-score-function": "sigmoid",
        "--moe-aux-loss-coeff": "0.0001",
        "--moe-router-bias-update-rate": "0.001",
        "--expert-model-parallel-size": "8",
        "--expert-tensor-parallel-size": "1",
        "--moe-flex-dispatcher-backend": "deepep",
    }
    flags = megatron_flags(tmp_path)
    assert megatron.items() <= flags.items()
    assert {"--moe-grouped-gemm", "--overlap-moe-expert-parallel-comm"} <= flags.keys()
    titan = titan_settings(tmp_path)
    sizes = {"experts": 16, "top_k": 4, "shared_ffn": 256, "dense_layers": 1, "dense_ffn": 1024}
    assert titan["MIXTURE"] == sizes | vars(run.config.routing)
    assert (titan["FFN"], titan["PARALLELISM"]["expert_parallel_degree"]) == (128, 8)


def test_megatron_does_not_start_without_data(tmp_path):
    export(tmp_path, PLAN)
    outcome = run_megatron_script(tmp_path, {"TOKENIZER": "gpt2"})
    assert outcome.returncode and "DATA_PATH" in outcome.stderr and not outcome.stdout


@pytest.mark.parametrize(
    ("changes", "left_out", "reason"),
    [
        ({"layout": layout_of(dp=2, sharding="zero1")}, {OURS, TITAN}, "zero1"),
        ({"layout": layout_of(dp=16, sharding="hybrid")}, {OURS, MEGATRON}, "hybrid"),
        ({"layout": layout_of(cp=2)}, {OURS}, "context"),
        ({"layout": layout_of(pp=2), "shape": replace(SHAPE, tied=True)}, {TITAN}, "tied"),
        ({"shape": replace(SHAPE, gated=False)}, {TITAN}, "gated"),
        ({"shape": replace(SHAPE, vocab=50_257)}, {MEGATRON}, "vocabulary"),
        ({"setup": make_setup(gpu="h100", precision="fp8")}, {OURS, TITAN}, "fp8"),
    ],
)
def test_a_tool_that_cannot_run_the_plan_gets_no_file(tmp_path, changes, left_out, reason):
    export(tmp_path, PLAN)
    exported = export(tmp_path, planned(**changes))
    assert exported.left_out.keys() == left_out
    assert all(reason in text for text in exported.left_out.values())
    assert set(tmp_path.glob("[!.]*")) == set(exported.files.values())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"layout": layout_of(tp=8)}, "key-value heads"),
        ({"layout": layout_of(dp=3)}, "whole micro-batches"),
        (
            {
                "layout": layout_of(dp=8, sharding="zero3", ep=8),
                "shape": replace(SPARSE, experts=12),
            },
            "12 experts",
        ),
        ({"shape": replace(SPARSE, shared_ffn=64, shared_gate=True)}, "shared_gate"),
        ({"shape": replace(SHAPE, extra_vector_params=8)}, "extra_vector_params"),
        ({"shape": replace(SHAPE, dense_layers=1, dense_ffn=64)}, "dense_layers"),
    ],
)
def test_a_config_json_alone_is_no_export(tmp_path, changes, reason):
    with pytest.raises(NoAnswerError, match=f"No trainer.*for each, .*{reason}"):
        export(tmp_path, planned(**changes))
    assert not list(tmp_path.iterdir())


def test_the_trainer_that_was_asked_for_must_get_its_file(tmp_path):
    run = planned(shape=replace(SHAPE, gated=False))
    with pytest.raises(NoAnswerError, match="torchtitan: its feed-forward is always gated"):
        export(tmp_path, run, asked_for="torchtitan")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("exported_before", [False, True])
def test_the_user_s_own_files_are_never_replaced(tmp_path, exported_before):
    if exported_before:
        export(tmp_path, PLAN)
    (tmp_path / "run.toml").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(InputError, match=r"run\.toml"):
        export(tmp_path, planned(steps=500))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
