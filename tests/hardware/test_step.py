"""Each mechanism moves the step, or the memory, in the way that it should."""

from functools import partial

import numpy as np
import pytest

from isocost.config.run_config import Parallelism
from isocost.hardware.kernels import matmul_seconds
from isocost.hardware.layout import make_workload, stack_layouts
from isocost.hardware.memory import memory_bytes
from isocost.hardware.setup import make_setup
from isocost.hardware.step_time import step_seconds
from isocost.shapes.arrays import stack_shapes
from isocost.shapes.shape import make_shape

LLAMA_8B = make_shape(4096, 32, ffn=14336, kv_heads=8, vocab=128_256)
layout_of = partial(Parallelism, dp=1, micro_batch=1)
MIXTURE = make_shape(4096, 32, ffn=14336, kv_heads=8, vocab=32_000, experts=8, top_k=2)


def parts(formula, layout, shape=LLAMA_8B, context=4096, batch=256, **options):
    work = make_workload(stack_shapes([shape]), context, layout.gpus, batch)
    rates = make_setup(**{"stack": "torchtitan"} | options).rates
    return {name: it[0] for name, it in formula(work, stack_layouts([layout]), rates).items()}


def seconds(layout=layout_of(), **options):  # noqa: B008
    return parts(step_seconds, layout, **options)


def memory(layout=layout_of(), **options):  # noqa: B008
    return parts(memory_bytes, layout, **options)


def test_one_more_tile_costs_a_step_in_time():
    rates = make_setup(gpu="a100").rates
    full, spilling = matmul_seconds(rates, 108 * 128, 4096, np.array([256, 257]))
    assert spilling / full > 1.3


def test_one_gpu_has_no_traffic():
    alone = seconds()
    assert not any(alone[it] for it in ("tensor", "context", "experts", "pipeline", "data"))


@pytest.mark.parametrize(
    ("part", "slower"),
    [
        ("elementwise", {"compiled": False}),
        ("attention", {"flash_attention": False}),
        ("optimizer", {"optimizer": "muon", "batch": 1}),
        ("loss", {"loss_chunks": 4}),
        ("matmuls", {"precision": "tf32"}),
    ],
)
def test_software_slows_its_own_part(part, slower):
    assert seconds(**slower)[part] > 1.15 * seconds(batch=slower.get("batch", 256))[part]


def test_fp8_speeds_the_blocks_and_not_the_head():
    wide, narrow = seconds(), seconds(precision="fp8")
    assert 1.5 < wide["matmuls"] / narrow["matmuls"] < 2
    assert narrow["loss"] == wide["loss"]
    assert narrow["elementwise"] > wide["elementwise"]


def test_a_window_shortens_attention():
    windowed = make_shape(4096, 32, window=1024, windowed_layers=32)
    assert seconds(shape=windowed, context=32768)["attention"] < (
        seconds(shape=make_shape(4096, 32), context=32768)["attention"] / 10
    )


def test_the_bubble_is_stages_less_one_over_micro_batches():
    def bubble(virtual_stages):
        layout = layout_of(pp=8, virtual_stages=virtual_stages, micro_batch=4)
        step = seconds(layout, shape=make_shape(8192, 64, vocab=256), batch=128)
        return step["pipeline"] / (step["matmuls"] + step["attention"] + step["elementwise"])

    assert bubble(1) == pytest.approx(7 / 32, rel=0.1)
    assert bubble(2) < 0.65 * bubble(1)


@pytest.mark.parametrize(
    ("part", "layout"),
    [
        ("data", layout_of(dp=64, sharding="zero3")),
        ("tensor", layout_of(tp=16)),
        ("context", layout_of(tp=8, cp=4)),
        ("experts", layout_of(dp=16, ep=16)),
    ],
)
def test_traffic_between_nodes_follows_the_network(part, layout):
    shape = make_shape(4096, 8, experts=16, top_k=2) if layout.ep > 1 else LLAMA_8B
    fast = seconds(layout, shape=shape, internode_gbps_per_node=3200)
    assert seconds(layout, shape=shape, internode_gbps_per_node=50)[part] > 3 * fast[part]


def test_one_node_needs_no_network():
    layout = layout_of(dp=2, tp=2, pp=2, sharding="zero3")
    assert seconds(layout, internode_gbps_per_node=1) == seconds(layout)


def test_logits_are_counted_in_fp32_copies():
    one_copy = 2_101_346_304
    assert memory(compiled=False)["logits"] == 3 * one_copy
    assert memory(compiled=False, loss_chunks=4)["logits"] == 3 * one_copy / 4


def test_memory_holds_every_expert():
    held = memory(shape=MIXTURE)
    assert held["weights"] == pytest.approx(2 * 46_702_792_704)
    assert held["weights"] + held["gradients"] + held["optimizer"] == pytest.approx(
        18 * 46_702_792_704
    )


def test_each_zero_stage_shards_one_more_thing():
    stages = [memory(layout_of(dp=64, sharding=it)) for it in ("none", "zero1", "zero2", "zero3")]
    assert stages[1]["optimizer"] == stages[0]["optimizer"] / 64
    assert stages[2]["gradients"] == stages[1]["gradients"] / 64
    assert stages[3]["weights"] < stages[2]["weights"] / 4
    assert memory(layout_of(dp=64, sharding="hybrid"))["gradients"] == stages[0]["gradients"] / 8


def test_recomputation_trades_time_for_memory():
    layouts = [layout_of(recompute=it) for it in ("none", "selective", "full")]
    assert np.all(np.diff([memory(it)["activations"] for it in layouts]) < 0)
    assert np.all(np.diff([seconds(it)["recomputation"] for it in layouts]) > 0)


@pytest.mark.parametrize("gpu", ["a100", "h100", "mi300x"])
def test_eager_fsdp_on_one_gpu_costs_what_ddp_does(gpu):
    assert seconds(stack="pytorch-fsdp", gpu=gpu) == seconds(stack="pytorch-ddp", gpu=gpu)


def test_each_generation_of_attention_kernel_is_faster():
    first, second, vendor = (seconds(attention_kernel=it) for it in ("FA1", "flash2", "cuDNN"))
    assert first["attention"] > second["attention"] > vendor["attention"]
    assert first["matmuls"] == vendor["matmuls"]
    assert second == seconds()
    assert seconds(stack="megatron", attention_kernel="vendor") == seconds(stack="megatron")


def test_megatron_hides_part_of_the_expert_traffic():
    exposed, hidden = (
        seconds(layout_of(dp=8, ep=8), shape=MIXTURE, stack=it)["experts"]
        for it in ("torchtitan", "megatron")
    )
    assert 0.3 < hidden / exposed < 0.9


def test_hybrid_sharding_overtakes_full_sharding_on_thousands_of_gpus():
    full, hybrid = (
        sum(seconds(layout_of(dp=2048, sharding=it), batch=2048).values())
        for it in ("zero3", "hybrid")
    )
    assert full > 1.2 * hybrid
