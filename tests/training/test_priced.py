"""What the trainer allocates and sends is what the hardware model prices."""

from dataclasses import replace

import pytest

from isocost.hardware.layout import make_workload, stack_layouts
from isocost.hardware.search import every_layout
from isocost.hardware.setup import make_setup
from isocost.shapes.arrays import stack_shapes
from isocost.training.parallelize import check_trainable

from .tracking import ratios, run_of, track

SMALL = {"width": 2560, "layers": 4, "ffn": 8960, "heads": 20, "kv_heads": 4, "vocab": 50304}
MEDIUM = SMALL | {"width": 5120, "ffn": 17920, "heads": 40, "kv_heads": 8}
LARGE = MEDIUM | {"width": 7168, "ffn": 25088, "heads": 56}
SPARSE = SMALL | {"layers": 3, "ffn": 1280, "shared_ffn": 1280, "experts": 64, "top_k": 6}


def planned_mixture(width, layers, experts, micro_batches, **layout):
    sizes = {"width": width, "layers": layers, "kv_heads": 8, "experts": experts, "top_k": 6}
    shape = sizes | {"ffn": width // 2, "shared_ffn": width // 2}
    return run_of(shape, micro_batches, context=4096, sharding="zero3", ep=8, **layout)


# The first and last three are plans for $1k, $100k and $300k, with fewer layers and micro-batches.
RUNS = {
    "one GPU": (run_of(SMALL, 2, micro_batch=8), set()),
    "pipeline": (
        run_of(MEDIUM | {"layers": 6}, 8, dp=8, sharding="zero3", pp=3, micro_batch=2),
        {"pipeline", "data"},
    ),
    "FSDP": (
        run_of(LARGE, 1, dp=96, sharding="zero3", micro_batch=16, recompute="full"),
        {"data"},
    ),
    "DDP": (run_of(SMALL, 2, dp=8, micro_batch=8), {"data"}),
    "tensor beside replicas, with Muon": (
        run_of(MEDIUM, 2, dp=2, tp=4, micro_batch=8, optimizer="muon"),
        {"tensor", "data", "optimizer"},
    ),
    "experts over FSDP, with Muon": (
        run_of(SPARSE, 2, dp=24, ep=8, sharding="zero3", micro_batch=8, optimizer="muon"),
        {"experts", "data", "optimizer"},
    ),
    "experts beside tensor, recomputed": (
        run_of(SPARSE, 2, dp=8, tp=2, ep=8, micro_batch=8, recompute="full"),
        {"experts", "tensor", "data"},
    ),
    "experts in one node": (
        planned_mixture(1536, 3, 384, 2, dp=8, micro_batch=8),
        {"experts", "data"},
    ),
    "experts over FSDP, recomputed": (
        planned_mixture(3072, 3, 256, 1, dp=48, micro_batch=16, recompute="full"),
        {"experts", "data"},
    ),
    "experts in a pipeline": (
        planned_mixture(4096, 4, 256, 3, dp=16, pp=2),
        {"experts", "data", "pipeline"},
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_peak_memory_and_traffic_are_as_priced(name):
    config, parts = RUNS[name]
    found = ratios(config)
    assert found["peak"] == pytest.approx(1, abs=0.05)
    assert found.keys() - {"peak", "tracked_gb"} == parts
    if "experts" in parts:
        # Each expert is also sent one spare row, which is not priced.
        visits = config.parallelism.micro_batch * config.phase.context * config.shape.top_k
        found["experts"] *= 1 + config.shape.experts * config.parallelism.tp / visits
    assert {it: found[it] for it in parts} == pytest.approx(dict.fromkeys(parts, 1), abs=0.01)


@pytest.mark.parametrize(
    "sizes",
    [{}, {"width": 3072, "heads": 24, "kv_heads": 12, "experts": 48, "ffn": 1152, "shared_ffn": 0}],
)
def test_the_trainer_takes_every_layout_that_is_searched_for_a_mixture(sizes):
    config = run_of(SPARSE | {"dense_layers": 1, "dense_ffn": 4608} | sizes, 96)
    work = make_workload(stack_shapes([config.shape]), config.phase.context, 24, 96)
    given = stack_layouts([{"micro_batch": 1, "recompute": "none"}])
    found = every_layout(work, make_setup(gpu="h100", stack="isocost"), given)
    layouts = [found.layout.layout(entry) for entry in range(len(found.entry))]
    assert any(min(it.tp, it.pp, it.ep) > 1 for it in layouts)
    for layout in layouts:
        check_trainable(replace(config, parallelism=layout))
        assert layout.dp * layout.tp % layout.ep == 0


def test_ddp_holds_gradients_once_from_its_first_step():
    """On real tensors, since only with those does DDP lay out its buckets again."""
    shape = {"width": 256, "layers": 4, "heads": 4, "vocab": 256}
    alone, replicated = (
        track(run_of(shape, 2, context=32, dp=dp).changed(compiled=False), fake=False).peak_bytes
        for dp in (1, 2)
    )
    assert replicated == pytest.approx(alone, rel=0.01)


@pytest.mark.parametrize("stage", [0, 1])
def test_a_pipeline_stage_holds_only_the_micro_batches_in_flight(stage):
    shape = {"width": 256, "layers": 2, "heads": 4, "vocab": 256}
    runs = (run_of(shape, count, context=32, pp=2).changed(compiled=False) for count in (4, 12))
    few, many = (track(it, stage, fake=False).peak_bytes for it in runs)
    one_hidden_state = 32 * 256 * 2
    assert many - few < one_hidden_state
