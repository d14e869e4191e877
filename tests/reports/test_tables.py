"""A saved table holds numbers."""

import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isocost
from isocost.reports.tables import CsvTable
from isocost.units import format_count, format_dollars, format_hours, format_scientific


def read(table):
    return pd.read_csv(io.StringIO(table.to_csv()))


@pytest.mark.parametrize("show", [format_count, format_dollars, format_hours, format_scientific])
@given(st.floats(1e-3, 1e18))
def test_any_estimate_comes_back_to_the_digits_shown(show, value):
    estimate = isocost.Estimate(value, value / 3, value * 70)
    (row,) = read(CsvTable("", ["x"], [[estimate.format(show)]])).to_numpy()
    assert row == pytest.approx([value, value / 3, value * 70], rel=0.05)


def test_units_go_to_the_header_and_names_stay_text():
    rows = [
        ("70M", "1024x12", "2 days (1 to 3 days)", "-5%", "over $1,200", "8 × h100"),
        ("1B", "512x2", "90 min", "+12.5%", "$3.50", "16 × h100"),
    ]
    table = CsvTable("", ["run", "model", "time", "extra", "cost", "GPUs"], rows)
    assert table.to_csv().splitlines() == [
        "run,model,time (hours),time low (hours),time high (hours),extra (share),"
        "cost (dollars),cost text,GPUs",
        '70M,1024x12,48,24,72,-0.05,,"over $1,200",8 × h100',
        "1B,512x2,1.5,,,0.125,3.5,$3.50,16 × h100",
    ]


def test_a_plans_tables_hold_its_numbers(results):
    plan = results["plan"]
    tables = isocost.report(plan).tables
    *items, total = read(tables["bill"])["cost (dollars)"]
    assert sum(items) == total == pytest.approx(plan.cost.value, rel=0.05)
    model = read(tables["model"]).set_index("item")
    assert model["value"]["parameters"] == pytest.approx(plan.params, rel=1e-3)
    assert model["low"]["loss"] == pytest.approx(plan.loss.low, abs=0.02)
    assert pd.isna(model["value"]["shape"])
