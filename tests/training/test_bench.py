import csv
from itertools import accumulate, cycle
from types import SimpleNamespace

import numpy as np
import pytest

from isocost.config.run_file import make_run_config
from isocost.training.bench import run_mfu
from isocost.training.timing import ELEMENTWISE, kernel_kind, next_repeat

QUICK = "--vocab 256 --context 16 --global-batch 4 --steps 2 --repeats 3 --device cpu"


def test_bench_writes_a_table_that_calibrate_reads(cli, tmp_path, monkeypatch):
    # Each span reads the clock twice: the warm-up, then three repeats of two steps of 64 tokens.
    readings = accumulate(cycle([0, 1.0, 0, 0.020, 0, 0.025, 0, 0.016]))
    clock = SimpleNamespace(perf_counter=readings.__next__)
    monkeypatch.setattr("isocost.training.timing.time", clock)
    table = tmp_path / "speeds.csv"
    outcome = cli("bench deep=32x4 64x1", QUICK, "--json -o", table)
    assert [row["shape"] for row in outcome.json["rows"]] == ["deep", "64x1"]
    for row in outcome.json["rows"]:
        assert row["repeats"] == pytest.approx([6400, 5120, 8000])
        speed = row["tokens_per_s"]
        assert 0 < speed["low"] < speed["value"] < speed["high"]
        assert row["mfu"] is None
        assert sum(row["breakdown"].values()) == pytest.approx(1)
        assert {"matmul", "optimizer", "loss"} <= row["breakdown"].keys()
    written = list(csv.DictReader(table.read_text().splitlines()))
    assert [(row["shape"], row["gpu"]) for row in written[2:4]] == [
        ("deep", "cpu"),
        ("64x1", "cpu"),
    ]
    repeats = [throughput for row in outcome.json["rows"] for throughput in row["repeats"]]
    assert [float(row["tokens_per_s"]) for row in written] == pytest.approx(repeats, rel=1e-3)
    assert cli("calibrate", table, "-o", tmp_path / "profile.json").status == 0


def test_a_config_is_timed_as_it_would_train(cli, config, as_file):
    file = as_file(config.changed(micro_batch=2, shape_name="mine"))
    (row,) = cli("bench", file, "--steps 1 --repeats 1 --no-breakdown --json").json["rows"]
    assert (row["shape"], row["context"], row["global_batch"]) == ("mine", 16, 8)
    assert (row["execution"]["accumulations"], row["tokens_per_s"]["low"]) == (4, None)


def test_flags_take_the_planner_s_spellings(cli):
    words = "16x1 --vocab 64 --context 8 --steps 1 --repeats 1 --no-breakdown --sharding zero3"
    assert cli("bench", words).status == 0


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("32x2x64 32x2x96", "NAME=32x2"),
        ("32x2 --repeats 0", "--repeats"),
        ("32x2 --context 0", "context"),
        ("32x2 --tp 0", "tp: "),
        ("32x2 --pp 2", "torchrun"),
    ],
)
def test_bad_flags_are_named(cli, words, phrase):
    assert cli("bench", words).refused(phrase)


def test_the_interval_holds_nine_new_repeats_in_ten():
    throughputs = np.random.default_rng(0).lognormal(10, 0.05, (2000, 4)).tolist()
    held = [(e := next_repeat(each[:3])).low < each[3] < e.high for each in throughputs]
    assert np.mean(held) == pytest.approx(0.9, abs=0.02)


def test_mfu_is_the_published_studys_and_never_a_guess():
    deep = make_run_config(
        {"preset": "wide-or-deep", "shape": {"width": 1024, "layers": 32, "ffn": 2688}}
    )
    deep = deep.changed(dp=8)
    assert run_mfu(deep, "NVIDIA H100 80GB HBM3", 948_385) == pytest.approx(0.42, abs=5e-4)
    assert run_mfu(deep, "Z1", 948_385) is None


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "matmul"),
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n", "matmul"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16", "attention"),
        ("fmha_cutlassF_bf16_aligned_64x64_rf_sm80", "attention"),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_mul_1", ELEMENTWISE),
        ("triton_red_fused__log_softmax_exp_0", "loss"),
        ("void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>", "optimizer"),
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", "communication"),
    ],
)
def test_gpu_kernels_are_sorted_by_kind(name, kind):
    assert kernel_kind(name) == kind


def test_a_mixture_is_timed_and_its_table_keeps_its_experts(cli, tmp_path):
    sizes = "32x2 --experts 8 --top-k 2 --expert-ffn 16 --vocab 256 --context 16 --global-batch 4"
    (row,) = cli("bench --steps 1 --repeats 1 --json", sizes, "-o", tmp_path / "s.csv").json["rows"]
    assert row["params"] - row["active_params"] == 2 * 6 * 3 * 32 * 16
    assert row["breakdown"].keys() >= {"routing", "matmul"}
    assert "experts" in (tmp_path / "s.csv").read_text().partition("\n")[0].split(",")
