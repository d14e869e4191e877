"""Recurrent layers and other parts that no measured run has."""

from dataclasses import replace

import numpy as np
import pytest

import isocost
from isocost.hardware.layout import make_workload
from isocost.shapes.arrays import stack_shapes
from isocost.shapes.shape import make_shape

pytestmark = pytest.mark.filterwarnings("error")

PLAIN = make_shape(2048, 24, kv_heads=4)
RECURRENT = {"layers_without_attention": 18, "recurrent_layers": 18, "state_size": 2**19}
HYBRID = replace(PLAIN, **RECURRENT, extra_block_params=18 * PLAIN.attention_weights)
MAMBA = make_shape(
    2048,
    48,
    heads=1,
    ffn=1,
    dense_layers=48,
    layers_without_attention=48,
    recurrent_layers=48,
    state_size=2**19,
    extra_block_params=48 * 6 * 2048**2,
)
# Its experts work at half the width.
LATENT = make_shape(
    2048,
    24,
    ffn=1024,
    experts=64,
    top_k=4,
    extra_block_params=-24 * 64 * 3 * 1024**2,
    extra_idle_params=-24 * 60 * 3 * 1024**2,
)


def speed(shape, context=4096):
    return isocost.speed(shape, gpus=8, context=context, stack="megatron")


def served(shape, prompt):
    asked = {"gpus": 1, "concurrency": 16, "input_tokens": prompt, "precision": "bf16"}
    return isocost.serve(shape, **asked)


def width(estimate):
    return estimate.high / estimate.low


@pytest.mark.parametrize("shape", [PLAIN, HYBRID, MAMBA, LATENT])
def test_every_weight_that_a_token_meets_is_priced(shape):
    work = make_workload(stack_shapes([shape]), 4096, 1, 1)
    ffn = (2 + work.gated) * (work.routed_share * work.top_k * work.ffn + work.common_ffn)
    priced = shape.layers * shape.width * (work.qkv_columns + work.value_width + ffn)
    assert priced == pytest.approx(shape.matmul_weights - shape.head_weights - shape.router_params)


def test_recurrent_layers_are_slower_at_a_short_context_and_faster_at_a_long_one():
    short, long = (
        [speed(shape, context).rows[0].tokens_per_s.value for shape in (HYBRID, PLAIN)]
        for context in (512, 65_536)
    )
    assert 0.7 < np.divide(*short) < 1
    assert np.divide(*long) > 2


def test_a_state_does_not_grow_with_the_prompt():
    short, long = (served(MAMBA, it).rows[0].memory_gb for it in (100, 100_000))
    assert (
        short == long == pytest.approx((2 * MAMBA.total_params + 16 * 4 * 48 * 2**19) / 1e9, 0.01)
    )
    hybrid, plain = (
        served(it, 11_000).rows[0].memory_gb - served(it, 1000).rows[0].memory_gb
        for it in (HYBRID, PLAIN)
    )
    assert hybrid == pytest.approx(plain / 4)


@pytest.mark.parametrize("shape", [HYBRID, MAMBA])
def test_their_speed_is_called_a_guess_and_has_a_wider_interval(shape):
    trained, plain = speed(shape), speed(PLAIN)
    assert 0.15 < trained.rows[0].mfu < 0.5
    assert width(trained.rows[0].tokens_per_s) > 1.5 * width(plain.rows[0].tokens_per_s)
    serving, plain = served(shape, 1000), served(PLAIN, 1000)
    assert width(serving.rows[0].output_tokens_per_s) > 1.3 * width(
        plain.rows[0].output_tokens_per_s
    )
    assert all("guess" in str(it.warnings[0]) for it in (trained, serving))
