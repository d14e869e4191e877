"""What the trainer allocates and sends is what the hardware model prices."""

import pytest

from .tracking import ratios, run_of, track

SMALL = {"width": 2560, "layers": 4, "ffn": 8960, "heads": 20, "kv_heads": 4, "vocab": 50304}
MEDIUM = SMALL | {"width": 5120, "ffn": 17920, "heads": 40, "kv_heads": 8}
LARGE = MEDIUM | {"width": 7168, "ffn": 25088, "heads": 56}
SPARSE = SMALL | {"layers": 3, "ffn": 1280, "shared_ffn": 1280, "experts": 64, "top_k": 6}

# The first three are plans for $1k, $100k and $300k, with fewer layers and micro-batches.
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
}


@pytest.mark.parametrize("name", RUNS)
def test_peak_memory_and_traffic_are_as_priced(name):
    config, parts = RUNS[name]
    found = ratios(config)
    assert found["peak"] == pytest.approx(1, abs=0.05)
    assert found.keys() - {"peak", "tracked_gb"} == parts
    assert {it: found[it] for it in parts} == pytest.approx(dict.fromkeys(parts, 1), abs=0.01)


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
