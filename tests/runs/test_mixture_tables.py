"""A mixture's two sizes, under the headers that people give them."""

import numpy as np
import pandas as pd
import pytest

import isocost

ACTIVE = np.repeat([1e8, 4e8, 8e8], 2)
TOTAL = ACTIVE * np.tile([1, 8], 3)
REST = {"tokens": 20 * ACTIVE, "loss": [3.2, 3.0, 2.8, 2.6, 2.6, 2.4]}


def sizes(columns, **options):
    runs = isocost.read_runs(pd.DataFrame(columns | REST), **options).to_frame()
    return runs["params"].tolist(), runs.get("active_params", runs["params"]).tolist()


@pytest.mark.parametrize(
    ("total", "active", "unit"),
    [
        ("Total (B)", "Active (B)", 1e9),
        ("Total (B)", "Params (B)", 1e9),
        ("Total", "Active", 1),
        ("total", "active_params", 1),
        ("params", "active", 1),
        ("total_params", "params", 1),
        ("N_total", "N", 1),
        ("N_total", "N_act", 1),
        ("N", "Na", 1),
    ],
)
def test_both_sizes_are_found_beside_each_other(total, active, unit):
    clean = sizes({"params": TOTAL, "active_params": ACTIVE})
    assert clean == (TOTAL.tolist(), ACTIVE.tolist())
    assert np.allclose(sizes({active: ACTIVE / unit, total: TOTAL / unit}), clean)


@pytest.mark.parametrize(
    "other", [{"active": 1}, {"active": "yes"}, {"total": 12.5}, {"N": ACTIVE - 9e7}]
)
def test_a_flag_or_a_count_without_the_embedding_makes_no_mixture(other):
    assert sizes({"total_params": ACTIVE} | other) == (ACTIVE.tolist(), ACTIVE.tolist())


def test_a_named_column_overrides_the_pair():
    total, active = sizes({"N": ACTIVE, "N_total": TOTAL}, column="params=N")
    assert total == active == ACTIVE.tolist()


@pytest.mark.parametrize("active", [ACTIVE / 1e6, ACTIVE / TOTAL])
def test_an_active_count_in_another_unit_is_named(active):
    with pytest.raises(isocost.InputError, match="active parameters of 100M in all"):
        sizes({"params": TOTAL, "active_params": active})


@pytest.mark.parametrize("header", ["n_experts", "n_routed_experts", "moe_num_experts"])
def test_experts_without_an_active_count_are_not_taken_for_dense(header):
    with pytest.raises(isocost.InputError) as error:
        isocost.fit(pd.DataFrame({"params": TOTAL, header: np.tile([1, 64], 3)} | REST))
    assert error.value.diagnostic.code == "experts_without_active_count"
