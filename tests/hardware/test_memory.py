"""What a GPU holds beside tensors, and when a run is said to fit."""

import pandas as pd
import pytest

import isocost


def speed(**options):
    return isocost.speed("2048x16", **{"micro_batch": 1, "recompute": "none"} | options).rows[0]


def test_allocated_reserved_and_total_memory_nest():
    row = speed(gpus=8, dp=8, sharding="zero3", stack="isocost")
    assert row.reserved_gb == pytest.approx(row.allocated_gb + row.memory["allocator slack"])
    assert row.allocated_gb < row.reserved_gb
    assert row.memory_gb == pytest.approx(row.reserved_gb + 0.5 + 1)


@pytest.mark.parametrize(
    ("dp", "tp", "pp", "groups"), [(1, 1, 1, 0), (4, 1, 1, 1), (1, 2, 2, 2), (2, 2, 2, 3)]
)
def test_each_process_group_has_its_own_buffers(dp, tp, pp, groups):
    row = speed(gpus=dp * tp * pp, dp=dp, tp=tp, pp=pp, stack="isocost")
    assert row.memory["NCCL"] == groups


def test_a_cpu_holds_tensors_alone():
    row = isocost.speed("64x2", gpu="cpu", vocab=256, context=64).rows[0]
    assert row.memory_gb == row.allocated_gb


def test_tensors_that_fit_are_not_enough():
    rows = [speed(gpus=1, micro_batch=it, stack="isocost") for it in range(16, 40)]
    assert {it.fits for it in rows} == {True, None, False}
    assert all(it.memory_gb < 85.5 for it in rows if it.fits)
    assert any(it.allocated_gb < 0.95 * 85.5 and not it.fits for it in rows)
    assert all(it.allocated_gb > 85.5 for it in rows if it.fits is False)


@pytest.mark.parametrize("source", ["torchtitan", "nanotron"])
def test_reserved_memory_is_not_low(data, source):
    runs = pd.read_csv(data / f"speed-extra/{source}.csv").dropna(subset="peak_memory_gb")
    predicted = [it.reserved_gb for it in isocost.speed(table=runs).rows]
    assert (predicted / runs.peak_memory_gb).median() == pytest.approx(1, abs=0.06)


def test_no_run_that_ran_is_called_too_large(data):
    rows = [row for path in data.glob("speed*/*.csv") for row in isocost.speed(table=path).rows]
    assert len(rows) > 1500
    assert [it.name for it in rows if it.fits is False] == []


@pytest.mark.parametrize("stack", ["pytorch-fsdp", "megatron-core", "other"])
def test_a_run_that_no_software_could_hold_is_called_too_large(stack):
    row = {"shape": "8192x80", "gpu": "h100", "gpus": 8, "tp": 8, "stack": stack}
    assert isocost.speed(table=pd.DataFrame([row])).rows[0].fits is False
