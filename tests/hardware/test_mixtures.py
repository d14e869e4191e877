"""Mixtures of experts: each cost moves as it should, and a search finds no free lunch."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import isocost
from isocost.config.stacks import STACKS
from isocost.hardware.layout import LAYOUT_FIELDS, busiest_load, make_workload
from isocost.hardware.prediction import predict_speed
from isocost.hardware.search import fastest_layouts
from isocost.hardware.setup import make_setup
from isocost.hardware.speed_table import read_speeds
from isocost.hardware.throughput import EXPERT_PRIORS, fitted
from isocost.shapes.arrays import stack_shapes
from isocost.shapes.shape import make_shape

from .test_step import layout_of, memory, seconds

pytestmark = pytest.mark.filterwarnings("error")

SIZES = {"heads": 32, "kv_heads": 4, "head_dim": 128, "vocab": 151_936}
QWEN_30B = make_shape(2048, 48, ffn=768, experts=128, top_k=8, **SIZES)
SPREAD = layout_of(dp=16, ep=16, sharding="zero1")


def step(layout=SPREAD, stack="megatron", **options):
    return seconds(layout, **{"shape": QWEN_30B, "stack": stack} | options)


@pytest.mark.parametrize(("experts", "ep"), [(128, 1), (128, 2), (128, 8), (64, 64), (256, 64)])
def test_the_busiest_gpu_is_as_a_simulation_finds(experts, ep):
    work = make_workload(stack_shapes([replace(QWEN_30B, experts=experts, top_k=1)]), 1, 1, 1)
    loads = np.random.default_rng(0).normal(1, 0.2, (2000, ep, experts // ep)).mean(axis=2)
    assert busiest_load(work, ep, 0.2) == pytest.approx(loads.max(axis=1).mean(), abs=0.02)


def test_a_real_router_costs_time_and_memory_only_across_gpus():
    real, even = (step(balanced_routing=it) for it in (False, True))
    assert all(real[it] > 1.02 * even[it] for it in ("matmuls", "elementwise", "experts"))
    real, even = (memory(SPREAD, shape=QWEN_30B, balanced_routing=it) for it in (False, True))
    assert real["activations"] > 1.05 * even["activations"]
    assert step(layout_of(), balanced_routing=False) == step(layout_of(), balanced_routing=True)


@pytest.mark.parametrize("stack", ["megatron", "torchtitan", "isocost"])
def test_at_equal_flops_more_and_finer_experts_are_slower(stack):
    def total(**sizes):
        layout = replace(SPREAD, sharding="none", micro_batch=2)
        shape = replace(QWEN_30B, **sizes)
        return sum(step(layout, stack, shape=shape, balanced_routing=True).values())

    assert np.all(np.diff([total(experts=it) for it in (64, 256, 1024)]) > 0)
    finer = [total(experts=16 * it, top_k=it, ffn=6144 // it) for it in (1, 4, 8, 16)]
    assert np.all(np.diff(finer) > 0)


def test_a_plain_all_to_all_sends_every_copy_between_nodes():
    plain, once = (
        step(stack=it, internode_gbps_per_node=8, layout=replace(SPREAD, recompute="full"))
        for it in ("torchtitan", "megatron")
    )
    assert plain["experts"] / once["experts"] == pytest.approx(4, rel=0.01)
    # DeepEP does not run on Ampere.
    slow = {
        "gpu": "a100",
        "internode_gbps_per_node": 8,
        "layout": replace(SPREAD, recompute="full"),
    }
    assert step(**slow)["experts"] == step(stack="torchtitan", **slow)["experts"]


def test_a_pipeline_overlaps_expert_traffic_only_with_virtual_stages():
    plain, interleaved = (step(replace(SPREAD, pp=2, virtual_stages=it)) for it in (1, 2))
    assert plain["experts"] > 1.1 * interleaved["experts"]


def test_pytorch_keeps_experts_in_16_bits():
    def gain(stack):
        wide, narrow = (step(stack=stack, precision=it)["matmuls"] for it in ("bf16", "fp8"))
        return wide / narrow

    assert 1 < gain("torchtitan") < 1.25 < gain("megatron")


def test_fsdp_gathers_idle_experts_too():
    few, many = (
        step(layout_of(dp=64, sharding="zero3"), "torchtitan", shape=replace(QWEN_30B, experts=it))
        for it in (64, 256)
    )
    assert many["data"] > 3.5 * few["data"]
    assert many["optimizer"] > 3.5 * few["optimizer"]


def test_the_interval_widens_away_from_the_published_mixtures():
    def width(stack="megatron", **sizes):
        layout = vars(replace(SPREAD, sharding="none"))
        shape, setup = replace(QWEN_30B, **sizes), make_setup(stack=stack)
        speed = predict_speed(shape, 4096, 16, 256, setup, layout).tokens_per_s
        return speed.high / speed.low

    assert width() < width(experts=1024) < width(experts=8192)
    assert width() < width(ffn=96)
    assert width() < width("torchtitan")


def test_a_prime_number_of_layers_can_be_pipelined():
    setup, shape = make_setup(stack="megatron"), replace(QWEN_30B, layers=61)
    assert predict_speed(shape, 4096, 64, 512, setup, {"pp": 8}).layout.pp == 8


def test_our_trainer_never_splits_an_expert():
    setup = make_setup(stack="isocost")
    assert predict_speed(QWEN_30B, 4096, 64, 512, setup, {"tp": 4}).layout.ep % 4 == 0
    with pytest.raises(isocost.InputError, match="ep cannot be 2"):
        predict_speed(QWEN_30B, 4096, 64, 512, setup, {"tp": 4, "ep": 2})


@pytest.mark.parametrize("stack", ["isocost", "torchtitan", "megatron"])
def test_the_pruned_search_nearly_matches_the_whole_one(stack):
    random, setup, shares = np.random.default_rng(0), make_setup(stack=stack), []
    for width, experts in zip((1024, 2048, 4096) * 4, 2 ** random.integers(4, 9, 12), strict=True):
        sizes = {"ffn": width // 4, "kv_heads": 8, "experts": int(experts), "top_k": 8}
        shape = make_shape(width, width // 96, **sizes)
        gpus = 2 ** max(3, int(np.log2(shape.total_params / 5e8)))
        (pruned,) = fastest_layouts(stack_shapes([shape]), gpus, 1024, 4096, setup).tokens_per_s
        shares.append(pruned / predict_speed(shape, 4096, gpus, 1024, setup).tokens_per_s.value)
    assert 0.85 < min(shares) <= max(shares) <= 1 + 1e-9
    assert np.mean(shares) > 0.98


def row_of(**cells):
    sizes = {it: getattr(QWEN_30B, it) for it in ("width", "layers", "ffn", "experts", "top_k")}
    run = {"gpu": "h100", "gpus": 16, "context": 4096, "global_batch": 256, "stack": "megatron"}
    return pd.DataFrame([sizes | SIZES | run | vars(SPREAD) | cells])


def test_a_calibrated_mixture_is_predicted_as_it_was_measured():
    for cells in ({}, {"balanced_routing": False}):
        profile = isocost.calibrate(row_of(tokens_per_s=130_000, **cells))
        (row,) = isocost.speed(table=row_of(**cells), profile=profile).rows
        asked = {"gpus": 16, "context": 4096, "global_batch": 256} | vars(SPREAD)
        (model,) = isocost.speed(QWEN_30B, profile=profile, **asked).rows
        assert model.tokens_per_s.value == pytest.approx(row.tokens_per_s.value)
        assert model.tokens_per_s.value == pytest.approx(130_000, rel=0.05)


def released_profile(folder, stack):
    """As if its rows had been timed on that stack."""
    text = Path(__file__).with_name("profile-1.json").read_text()
    (folder / "profile.json").write_text(text.replace("isocost on GPUs", f"{stack} on GPUs"))
    return folder / "profile.json"


# What release 0.1 predicts from those.
@pytest.mark.parametrize(
    ("cells", "speed"),
    [
        ({}, 71734.71),
        ({"stack": "torchtitan", "precision": "fp8", "recompute": "full"}, 55197.72),
        ({"dp": 8, "tp": 2, "ep": 1}, 70580.68),
        ({"dp": 4, "tp": 2, "pp": 2, "ep": 8, "layers": 47, "shared_ffn": 768}, 65077.75),
    ],
)
def test_an_old_profile_keeps_its_speeds_where_it_may_have_timed_mixtures(cells, speed, tmp_path):
    cells = {"stack": "megatron-core"} | cells
    profile = released_profile(tmp_path, STACKS[cells["stack"]].measured_as)
    (row,) = isocost.speed(table=row_of(**cells).drop(columns="gpu"), profile=profile).rows
    assert row.tokens_per_s.value == pytest.approx(speed, rel=1e-6)
    answer = isocost.speed(QWEN_30B, gpus=16, stack=cells["stack"], profile=profile)
    assert "profile_predates_mixtures" in [it.code for it in answer.warnings]


@pytest.mark.parametrize("stack", ["isocost", "megatron", "torchtitan"])
def test_an_old_profile_that_timed_no_mixture_prices_experts_as_today(stack, tmp_path):
    setup = make_setup(stack=stack, profile=released_profile(tmp_path, "isocost"))
    assert all(setup.rates.constants[it] == fitted().constants[it] for it in EXPERT_PRIORS)
    assert setup.rates.constants["sustained"] == 0.925
    assert setup.rates.load_spread > 0
    assert not setup.warnings_for(QWEN_30B)


def test_timing_a_mixture_lifts_the_doubt_about_its_stack():
    timed = isocost.calibrate(row_of(stack="torchtitan", sharding="zero3", tokens_per_s=100_000))
    assert make_setup(stack="torchtitan").rates.expert_slowdown > 1.2
    assert make_setup(stack="isocost", profile=timed).rates.expert_slowdown > 1.2
    assert make_setup(stack="torchtitan", profile=timed).rates.expert_slowdown == 1
    assert make_setup(stack="megatron").rates.expert_slowdown == 1


@pytest.mark.parametrize("stack", ["isocost", "torchtitan", "megatron", "megatron-core"])
def test_no_stack_promises_much_more_than_the_8960_that_nvidia_reached(stack):
    asked = {"gpus": 16, "context": 4096, "global_batch": 1024, "precision": "fp8"}
    (row,) = isocost.speed(replace(QWEN_30B, qk_norm=True), stack=stack, **asked).rows
    assert 0.75 < row.tokens_per_s.value / 16 / 8960 < 1.12


def test_the_search_promises_little_more_than_tuned_runs_measured(data):
    runs = pd.concat(map(pd.read_csv, data.glob("speed-extra/*.csv"))).query("experts > 1")
    job = ["gpu", "gpus", "width", "context", "precision"]
    tuned = runs.sort_values("tokens_per_s").drop_duplicates(job, keep="last")
    rows = isocost.speed(table=tuned.drop(columns=list(LAYOUT_FIELDS))).rows
    promised = np.array([it.tokens_per_s.value for it in rows]) / tuned.tokens_per_s
    assert promised.median() == pytest.approx(1, abs=0.05)
    assert promised.max() < 1.35
    assert all(it.layout.ep > 1 for it in rows)


def test_a_table_row_holds_dense_layers_and_latent_attention():
    latent = {"kv_rank": 512, "rope_dim": 32, "latent_value_dim": 128, "kv_heads": 32}
    sizes = latent | {"dense_layers": 3, "dense_ffn": 8192, "shared_ffn": 768}
    (row,) = read_speeds(row_of(**sizes)).rows
    assert row.shape == replace(QWEN_30B, **sizes)
