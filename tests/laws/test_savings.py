"""Groups fitted jointly, the compute that one saves, and Muon's borrowed saving."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import isocost
from isocost.laws.published import PUBLISHED
from isocost.laws.variables import Points

SMALL = {"sizes": 5, "ratios": (5, 16, 50, 160)}
QUICK = {"by": "recipe", "resamples": 60}


@pytest.fixture
def pair(sweep, true_loss):
    """Recipe B learns like A with `gain` times the size and tokens, by its own exponents."""

    def make(gain=1.0, *, size=1.0, **law):
        a, b = (sweep(0.001, seed=seed, **SMALL).drop(columns="run") for seed in (0, 1))
        luck = b.loss / true_loss(b.params, b.tokens)
        b[["params", "tokens"]] *= size
        b["loss"] = luck * true_loss(gain * b.params, gain * b.tokens, **law)
        return pd.concat([a.assign(recipe="A"), b.assign(recipe="B")])

    return make


@pytest.mark.parametrize("size", [1.0, 0.7])
def test_a_constant_saving_is_found_at_any_compute(pair, size):
    runs = pair(2**0.5, size=size)
    (saving,) = isocost.fit(runs, **QUICK).savings
    assert (saving.group, saving.baseline, saving.crossover) == ("B", "A", None)
    assert 1.6 < saving.multiplier.low < 2 < saving.multiplier.high < 2.4
    assert [each.multiplier.value for each in saving.curve] == approx(
        [2] * len(saving.curve), rel=0.1
    )
    (loss,) = isocost.fit(runs, baseline="B", **QUICK).savings
    assert loss.multiplier.value == approx(1 / saving.multiplier.value, rel=0.03)


def test_a_shrinking_saving_crosses_over(pair, true_loss, cli, tmp_path):
    law = {"alpha": 0.31, "beta": 0.33}
    pair(1.25, **law).to_csv(tmp_path / "runs.csv", index=False)
    words = "--by recipe --at-flops 1e24 --json"
    (saving,) = cli("fit", tmp_path / "runs.csv", words).json["savings"]
    flops = np.geomspace(1e19, 1e25, 200)
    size = np.sqrt(flops / 120)
    gap = true_loss(1.25 * size, 25 * size, **law) - true_loss(size, 20 * size)
    assert saving["crossover"]["low"] < flops[np.abs(gap).argmin()]
    assert saving["crossover"]["value"] == approx(flops[np.abs(gap).argmin()], rel=2)
    assert saving["flops"] == 1e24 and saving["multiplier"]["value"] < 0.8
    curve = {each["flops"]: each["multiplier"] for each in saving["curve"]}
    assert curve[1e24] == approx(saving["multiplier"]) and curve[1e18]["low"] > 1


def test_twins_tie_however_much_error_they_share(pair):
    runs = pair()
    runs["loss"] *= np.tile(np.random.default_rng(2).lognormal(0, 0.01, len(runs) // 2), 2)
    fit = isocost.fit(runs, **QUICK)
    assert "cannot tell them apart" in fit.summary().headline
    assert 0.85 < fit.savings[0].multiplier.low < fit.savings[0].multiplier.high < 1.15
    assert fit.savings[0].crossover is None
    assert "savings" in isocost.report(fit).charts


def test_a_few_runs_of_a_variant_are_enough(pair):
    runs = pair(2**0.5).reset_index(drop=True)
    (saving,) = isocost.fit(runs.loc[[*range(20), 25, 29, 33]], **QUICK).savings
    assert 1 < saving.multiplier.low < 2 < saving.multiplier.high


def test_the_left_out_size_of_real_optimizers_is_held(data):
    runs = pd.read_csv(data / "loss-extra/optimizers.csv")
    runs = runs[runs.optimizer.isin(["adamw", "muon", "soape", "nadamw"])]
    fit = isocost.fit(runs[runs.params < 1e9], by="optimizer")
    large = runs[runs.params > 1e9].pivot_table("loss", ["params", "tokens"], "optimizer")
    points = Points(*np.array(large.index.tolist()).T)
    for saving in fit.savings:
        drawn = saving.law.loss_draws(points) / fit.law.loss_draws(points)
        low, high = np.quantile(drawn, [0.05, 0.95], axis=0)
        assert (large[saving.group] / large.adamw).between(low, high).all()
        assert saving.multiplier.high < 1.5 * saving.multiplier.low


def test_a_compute_to_compare_at_needs_groups_and_sense(cli, pair):
    assert cli("fit example:ladder --at-flops 1e24").refused("--at-flops", "--by")
    with pytest.raises(isocost.InputError, match="such as 1e24"):
        isocost.fit(pair(), at_flops=24, **QUICK)


def test_muon_saves_less_with_size_and_less_surely():
    law = PUBLISHED["besiroglu"]
    sizes = np.array([1e6, 2.7e8, 1.6e9, 7e10])
    points = Points(sizes, 20 * sizes)
    multiples = law.tokens_for_loss(law.with_optimizer("muon").loss(points), points) / (20 * sizes)
    assert multiples == approx([1.33, 1.33, 1.14, 1.02], abs=0.01)
    gains = law.loss_draws(points) - law.with_optimizer("muon").loss_draws(points)
    assert np.quantile(gains[:, 1], 0.05) > 0 > np.quantile(gains[:, 3], 0.05)
    assert law.with_optimizer("adamw") is law


@pytest.mark.parametrize(
    ("columns", "gains"),
    [
        ({}, True),
        ({"optimizer": "AdamW"}, True),
        ({"optimizer": "Muon"}, False),
        ({"optimizer": "soap"}, False),
        ({"run": [f"muon-{place}" for place in range(20)]}, False),
    ],
)
def test_muon_is_not_counted_twice(sweep, tmp_path, columns, gains):
    path = tmp_path / "law.json"
    isocost.fit(sweep(**SMALL).assign(**columns), form="chinchilla", resamples=0, output=path)
    own, muon = (
        isocost.predict(path, params="1B", tokens="20B", optimizer=each) for each in (None, "muon")
    )
    assert (muon.predictions[0].loss.value < own.predictions[0].loss.value) == gains
    assert ("Muon is taken to learn" in " ".join(muon.notes)) == gains


def test_each_group_gets_a_plan_for_one_loss(pair, cli, tmp_path):
    pair(2**0.5).to_csv(tmp_path / "runs.csv", index=False)
    answer = cli("plan", tmp_path / "runs.csv", "--by recipe --as-good-as 2B:40B --json").json
    base, other = answer["plans"]
    assert (answer["baseline"], answer["best"], other["group"]) == ("A", "B", "B")
    assert base["plan"]["loss"]["value"] == approx(other["plan"]["loss"]["value"])
    saved = base["plan"]["flops"] / other["plan"]["flops"]
    assert saved == approx(other["multiplier"]["value"], rel=0.02) and saved == approx(2, rel=0.1)
    assert cli("plan --by recipe --flops 1e21").refused("Give the runs")
    assert cli("plan example:ladder --baseline A --flops 1e15").refused("--by")


def test_a_group_that_cannot_reach_the_target_is_said_to(pair):
    result = isocost.plan(pair(floor=1.5), by="recipe", target_loss=1.7)
    assert [each.plan is None for each in result.plans] == [True, False]
    assert "Where recipe is A" in result.warnings[-1] and "no plan" in str(result)
    assert "savings" in isocost.report(result).charts and len(result.to_frame()) == 2


@pytest.mark.parametrize("goal", [{"budget": "2k"}, {"as_good_as": "1B:20B", "gpus": 8}])
def test_a_plan_with_muon_is_better_and_agrees_with_predict(goal):
    adamw, muon = (isocost.plan(**goal, model="1536x24", optimizer=it) for it in ("adamw", "muon"))
    assert muon.loss.value < adamw.loss.value - 1e-3 or muon.cost.value < 0.95 * adamw.cost.value
    (forecast,) = isocost.predict(muon.law_name, **muon.loss_basis).predictions
    assert forecast.loss.value == approx(muon.loss.value)


def test_a_law_of_muon_runs_is_planned_with_muon(sweep):
    law = isocost.fit(sweep(0.001, **SMALL).assign(optimizer="muon"), resamples=60).law
    run = {"law": law, "model": "1024x16", "tokens": "10B", "gpus": 8}
    assert isocost.plan(**run).config.optimizer.name == "muon"
    other = isocost.plan(**run, optimizer="adamw")
    assert "law_of_other_optimizer" in [each.code for each in other.warnings]
