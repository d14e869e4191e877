import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import isocost
from isocost.laws.consensus import PINNED_RUNS, SWEEPS, consensus_law
from isocost.laws.law import best_size, best_sizes
from isocost.laws.published import load_law

BUDGETS = np.geomspace(1e19, 1e26, 8)


def test_a_plan_from_nothing_is_by_the_consensus_and_says_what_its_loss_means():
    plan = isocost.plan(flops=1e22)
    assert plan.params == isocost.plan(flops=1e22, law="consensus").params
    assert any("a scale for comparing plans" in said for said in plan.assumptions)


@pytest.mark.parametrize("budget", ["100", "100k", "100M"])
def test_a_plan_from_nothing_is_about_as_long_as_real_compute_optimal_runs(budget):
    plan = isocost.plan(budget=budget, gpu="h100", architecture="dense")
    assert 10 < plan.tokens / plan.params < 70


@pytest.mark.parametrize("other", ["besiroglu", "hoffmann", "llama3", "rule-of-20"])
def test_the_range_of_the_best_size_holds_the_published_ones(other):
    for flops in BUDGETS:
        size = best_size(load_law("consensus"), flops)
        assert size.low < best_size(load_law(other), flops).value < size.high


def test_every_draw_has_a_floor_and_the_pinned_losses():
    draws = consensus_law().draws
    assert min(draws.coefficients["E"]) > 0
    assert draws.loss(PINNED_RUNS) == approx(np.tile(SWEEPS.pinned_losses, (len(draws), 1)))


def test_the_best_size_does_not_depend_on_the_level_of_the_loss():
    other = consensus_law(replace(SWEEPS, pinned_losses=(1.3, 1.1)))
    assert best_sizes(other, BUDGETS) == approx(best_sizes(consensus_law(), BUDGETS), rel=1e-3)


@pytest.mark.usefixtures("data")
def test_the_shipped_constants_are_those_that_the_script_measures():
    script = Path(__file__).parents[2] / "scripts/fit_consensus.py"
    printed = subprocess.check_output([sys.executable, script], text=True)
    means = printed.partition("means=(")[2].partition(")")[0]
    assert list(map(float, means.split(","))) == approx(SWEEPS.means, abs=0.005)
