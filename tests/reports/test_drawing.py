import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import isocost
from isocost.reports.chart import (
    CHANGE,
    COUNT,
    DOLLARS,
    SCIENTIFIC,
    Axis,
    Band,
    Chart,
    Dots,
    Line,
    Plot,
    Rules,
    duration,
    hline,
    vega_spec,
)


def drawn(layers, x):
    return ElementTree.fromstring(Chart.of("c", "", "", Plot(x, Axis("y"), layers)).to_svg())


def items(svg, kind):
    """What is visible of the first mark of that kind."""
    group = next(it for it in svg.iter() if kind in it.get("class", ""))
    return [it for it in group if it.get("opacity") != "0"]


def ticks(svg):
    return [it.text for it in items(svg, "role-axis-label") if it.text]


def places(svg):
    moves = (dot.get("transform") for dot in items(svg, "mark-symbol role-mark"))
    return np.array([re.findall(r"[\d.]+", move) for move in moves], float)


@pytest.mark.parametrize(
    ("axis", "ends", "expected"),
    [
        (Axis("", COUNT, log=True), (5e8, 2e12), "1B 10B 100B 1T"),
        (Axis("", DOLLARS), (1.9e5, 3.6e5), "$200k $250k $300k $350k"),
        (Axis("", SCIENTIFIC, log=True), (1e18, 1e26), "1e18 1e20 1e22 1e24 1e26"),
        (
            Axis("", duration(600), log=True),
            (24, 600),
            "1 day 2 days 5 days 10 days 20 days",
        ),
        (Axis("", CHANGE), (-0.011, 0.011), "−1% −0.5% 0% +0.5% +1%"),
        (Axis("", DOLLARS, log=True), (0.009, 0.11), "$0.01 $0.02 $0.05 $0.1"),
        (Axis("", duration(0.5), low=0), (0.1, 0.5), "0 min 10 min 20 min 30 min"),
    ],
)
def test_ticks_are_round_and_in_human_units(axis, ends, expected):
    assert " ".join(ticks(drawn([Dots(ends, 1)], axis))) == expected


@settings(deadline=None)
@given(st.lists(st.floats(1e-6, 1e15), min_size=1, max_size=4), st.booleans())
def test_an_axis_holds_its_values_with_a_few_distinct_ticks(values, log):
    svg = drawn([Dots(values, 1)], Axis("", log=log))
    across = places(svg)[:, 0]
    assert len(across) == len(values) and across.min() > 0 and across.max() < 573
    assert 2 <= len(set(ticks(svg))) == len(ticks(svg)) <= 9


def test_the_specification_holds_data_in_their_own_units():
    spec = vega_spec(Plot(Axis("x", log=True), Axis("y"), [Line([1e9, 7e10], [2.5, 1.9])]), "t")
    assert spec["data"][0]["values"] == [{"x": [1e9, 7e10], "y": [2.5, 1.9]}]


def test_labels_of_one_point_take_different_places():
    svg = drawn([Dots([1, 1, 1], 1, labels=["a", "b", "c"])], Axis(""))
    labels = items(svg, "labels_shown")
    assert [it.text for it in labels] == ["a", "b", "c"]
    assert len({it.get("transform") for it in labels}) == 3


def test_each_shape_is_labelled_where_it_crosses_the_target(results):
    svg = isocost.report(results["compare"]).charts["curves"].to_svg()
    assert all(f">${bill.cost:.2f}<" in svg for bill in results["compare"].shapes)


AWKWARD = st.sampled_from([np.nan, np.inf, -np.inf, 0.0, -1.0]) | st.floats(1e-3, 1e12)


@pytest.mark.filterwarnings("error")
@given(st.lists(st.tuples(AWKWARD, AWKWARD), max_size=4), st.booleans())
def test_any_numbers_give_strict_json(points, log):
    x, y = np.array(points).reshape(-1, 2).T
    layers = [
        Line(x, y, label="a"),
        Dots(x, y, labels=["b"] * len(x)),
        Band(x, y, x, x),
        Rules(x, y, y, x),
    ]
    assert json.dumps(
        vega_spec(Plot(Axis("x", log=log), Axis("y", log=log), layers), "t"), allow_nan=False
    )


@pytest.mark.parametrize("log", [False, True])
def test_one_interval_does_not_flatten_a_chart(log):
    def span(*layers):
        plot = Plot(Axis("x"), Axis("y", log=log), [Dots([1, 2, 3], [10, 11, 12]), *layers])
        return next(it for it in vega_spec(plot, "t")["scales"] if it["name"] == "y")["domain"]

    assert 12.5 < span(Rules([1, 2, 3], 9, [1, 2, 3], [12.5, 12.5, 1e6]))[1] < 25
    assert 12 < span(Band([1, 3], 9, [1, 3], [13, 1e6]))[1] < 25
    assert span(Rules([1, 2, 3], 2, [1, 2, 3], 40))[1] > 40
    assert span(hline(500))[1] > 500


def test_thinning_a_cloud_keeps_its_outlier():
    x, y = np.random.default_rng(0).normal(size=(2, 200_000))
    y[12345] = 50
    down = np.sort(places(drawn([Dots(x, y)], Axis("x")))[:, 1])
    assert 300 < len(down) <= 1500 and down[0] < 0.1 * Plot.height < 0.5 * Plot.height < down[1]
