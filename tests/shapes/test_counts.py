import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isocost
from isocost.shapes.arrays import stack_shapes
from isocost.shapes.counts import solve_shape
from isocost.shapes.shape import (
    CONVENTIONS,
    attention_flops_per_token,
    causal_keys_per_token,
    flops_per_token,
    make_shape,
)

DEEP = "1024x32 --ffn 2688 --heads 16 --vocab 50304 --tied"


def test_deep_shape_of_the_wide_or_deep_study(cli):
    counted = cli(f"count {DEEP} --context 2048 --json").json
    assert counted["params"]["blocks"] == 398_458_880
    assert counted["flops_per_token"] == 3_505_127_424


@pytest.mark.parametrize(("context", "ratio"), [(2048, 1.30), (8192, 2.19), (32768, 5.77)])
def test_6n_falls_short_as_context_grows(cli, context, ratio):
    assert round(cli(f"count {DEEP} --context {context} --json").json["times_6n"], 2) == ratio


def test_chinchilla_convention_matches_its_appendix():
    shape = make_shape(640, 10, ffn=2560, heads=10, vocab=32_000, gated=False)
    assert flops_per_token(shape, 2048, "chinchilla") == 699_801_600


def test_head_size_is_not_width_over_heads():
    qwen3_4b = isocost.count(
        "2560x36",
        heads=32,
        kv_heads=8,
        head_dim=128,
        ffn=9728,
        vocab=151_936,
        tied=True,
        qk_norm=True,
    )
    assert qwen3_4b.params.total == 4_022_468_096


@pytest.mark.parametrize("convention", ["palm", "kaplan", "chinchilla", "causal"])
def test_tying_leaves_flops_alone(convention):
    tied, untied = make_shape(512, 8, tied=True), make_shape(512, 8)
    assert flops_per_token(tied, 1024, convention) == flops_per_token(untied, 1024, convention)


def test_causal_attention_is_half_the_square():
    llama2, tokens = make_shape(4096, 32, ffn=11008, vocab=32_000), 4 * 8192
    full, causal = (attention_flops_per_token(llama2, 8192, causal=c) for c in (False, True))
    weights = flops_per_token(llama2, 8192) - full
    tera = [round(flops * tokens / 1e12, 2) for flops in (weights, full, causal)]
    assert tera == [1299.00, 422.21, 211.11]


def test_sliding_window_keys():
    assert round(causal_keys_per_token(2048, 512), 1) == 448.1
    assert causal_keys_per_token(2048, 4096) == 1024


def test_grouped_queries_leave_the_score_term_alone():
    grouped, full = (make_shape(4096, 32, ffn=14336, kv_heads=n, vocab=128_256) for n in (8, 32))
    assert grouped.total_params == 8_030_261_248
    for shape in (grouped, full):
        assert attention_flops_per_token(shape, 8192, causal=False) == 12_884_901_888


def test_total_and_active_experts():
    mixtral = make_shape(4096, 32, ffn=14336, kv_heads=8, vocab=32_000, experts=8, top_k=2)
    assert (mixtral.total_params, mixtral.active_params) == (46_702_792_704, 12_879_925_248)


def test_solver_finds_the_wide_or_deep_shapes():
    found = [each.shape for each in isocost.match_shapes("400M").shapes]
    sizes = [(shape.width, shape.layers, shape.ffn) for shape in found]
    assert sizes == [(1024, 32, 2688), (1536, 12, 5120), (2048, 8, 5376)]


@given(st.floats(6.5, 12), st.sampled_from([32, 64, 128, 256]))
def test_solver_hits_the_size_with_a_usual_feed_forward(log_params, ratio):
    shape = solve_shape(10**log_params, ratio)
    assert shape.block_params == pytest.approx(10**log_params, rel=0.03)
    assert 1.5 < shape.ffn / shape.width < 5


def test_arrays_count_as_single_shapes_do():
    shapes = [
        make_shape(768, 12, gated=False, tied=True),
        make_shape(1024, 8, kv_heads=4, experts=8, top_k=2, window=256, windowed_layers=4),
    ]
    for convention in CONVENTIONS:
        singly = [flops_per_token(shape, 2048, convention) for shape in shapes]
        np.testing.assert_allclose(flops_per_token(stack_shapes(shapes), 2048, convention), singly)


def test_impossible_shapes_are_refused(cli):
    assert cli("count 1000x4 --heads 7").refused("1000", "7 heads")
    assert cli("count 1024x0").refused("layers is 0")
    assert cli("count 1024x4 --context -1").refused("--context")
    with pytest.raises(isocost.InputError, match="Did you mean heads"):
        isocost.count("1024x4", haeds=4)


def test_flags_give_qwen3_30b_a3b(cli):
    sizes = "--heads 32 --kv-heads 4 --head-dim 128 --vocab 151936 --qk-norm"
    counted = cli(f"count 2048x48 {sizes} --experts 128 --top-k 8 --expert-ffn 768 --json").json
    assert (counted["params"]["total"], counted["active_params"]) == (30_532_122_624, 3_353_032_704)


def test_a_mixture_s_sizes_have_defaults():
    mixtral = isocost.count("4096x32x14336", kv_heads=8, vocab=32_000, experts=8)
    assert mixtral.params.active == 12_879_925_248
    sizes = {"experts": 256, "top_k": 8, "expert_ffn": 2048, "shared_ffn": 2048, "dense_layers": 3}
    assert isocost.count("7168x61", **sizes).shape.dense_ffn == 18_432
    assert isocost.count("7168x61", ffn=16_384, **sizes).shape.dense_ffn == 16_384


@pytest.mark.parametrize("flag", ["--top-k", "--expert-ffn", "--shared-ffn", "--dense-layers"])
def test_a_mixture_s_sizes_need_its_experts(cli, flag):
    assert cli(f"count 1024x8 {flag} 4").refused(flag, "--experts")


def test_impossible_mixtures_are_refused(cli):
    assert cli("count 1024x8 --experts 4 --top-k 5").refused("top_k is 5")
    assert cli("count 1024x8 --experts 4 --dense-layers 8").refused("dense_layers is 8")
    assert cli("shapes 400M --experts 4 --shared-ffn 9000").refused("--shared-ffn")


def test_mixtures_are_matched_on_the_weights_that_a_token_meets():
    for each in isocost.match_shapes("400M", experts=16, top_k=4, shared_ffn=512).shapes:
        active = each.params.blocks - each.shape.idle_params
        assert (each.shape.experts, active) == (16, pytest.approx(400e6, rel=0.03))
