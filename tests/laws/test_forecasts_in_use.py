"""What users ask of a law, through the public API and the command line alone."""

import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import isocost


def loss_of(law, **run):
    return isocost.predict(law, **run).predictions[0].loss


@pytest.mark.parametrize("name", ["params", "tokens", "flops"])
def test_a_form_of_one_quantity_needs_no_other(cli, tmp_path, name):
    least = {"params": 3e6, "tokens": 2e8, "flops": 1e16}[name]
    amounts = (least * 2.0 ** np.arange(9)).round()
    runs, law, page = (tmp_path / each for each in ("runs.csv", "law.json", "fit.html"))
    pd.DataFrame({name: amounts, "loss": 2 + (amounts / least) ** -0.3}).to_csv(runs, index=False)
    fit = cli("fit", runs, f"--form power-{name} --json -o", law, "--report", page).json
    assert fit["runs_used"] == 9 and fit["coefficients"]["E"]["value"] == approx(2, abs=1e-3)
    (far,) = cli("predict", law, f"--{name} {1000 * least:g} --json").json["predictions"]
    assert far["loss"]["value"] == approx(2 + 1000**-0.3, abs=1e-3)
    assert [key for key in ("params", "tokens", "flops") if far[key]] == [name]
    again = cli("predict", law, "--json --at", runs).json["predictions"]
    assert again[0]["loss"]["value"] == approx(3, abs=1e-3)
    assert cli("plan --model 2048x16 --tokens 20B --law", law).refused("params and tokens")


def test_a_form_of_size_alone_does_not_forecast_a_much_shorter_run():
    sizes = 1e7 * 2.0 ** np.arange(6)
    runs = pd.DataFrame({"params": sizes, "tokens": 5e10, "loss": 2 + (sizes / 1e7) ** -0.3})
    fit = isocost.fit(runs, form="power-params", resamples=0)
    assert loss_of(fit, params="1B").value == loss_of(fit, params="1B", tokens="50B").value
    with pytest.raises(isocost.IsocostError, match="no term in tokens"):
        loss_of(fit, params="1B", tokens="1B")


def test_flops_stand_for_tokens_or_parameters(cli):
    plain = loss_of("besiroglu", params="1B", tokens="20B").value
    assert loss_of("besiroglu", params="1B", flops=1.2e20).value == approx(plain)
    assert loss_of("besiroglu", tokens="20B", flops=1.2e20).value == approx(plain)
    assert cli("predict besiroglu --params 1B --tokens 20B --flops 1e21").refused("--flops")


def test_lists_and_arrays_broadcast_together():
    sizes, lengths = ["1B", 2e9], np.array([[2e10], [8e10]])
    grid = isocost.predict("besiroglu", params=sizes, tokens=lengths).predictions
    each = [loss_of("besiroglu", params=n, tokens=d).value for d in (2e10, 8e10) for n in sizes]
    assert [run.loss.value for run in grid] == approx(each)
    with pytest.raises(isocost.InputError, match="70M or 70B"):
        isocost.predict("besiroglu", params=pd.Series([1e9, 70]), tokens="20B")


def test_a_failed_backtest_follows_the_law_into_every_answer(sweep, tmp_path):
    runs, saved = sweep(0.002), tmp_path / "law.json"
    compute = runs.params * runs.tokens
    runs.loc[compute > compute.max() / 10, "loss"] *= 0.95
    fit = isocost.fit(runs, output=saved)
    scored = runs.assign(accuracy=0.25 + 0.7 / (1 + np.exp(3 * (runs.loss - 2.6))))
    answers = [
        fit,
        *(isocost.predict(law, params="3B", tokens="60B") for law in (fit, saved)),
        isocost.plan(law=saved, model="2048x16", tokens="20B"),
        isocost.plan(runs, model="2048x16", tokens="20B"),
        isocost.next_runs(runs),
        isocost.tasks(scored),
    ]
    for answer in answers:
        assert sum("failed its backtest" in each for each in answer.warnings) == 1


def test_a_law_says_that_its_warnings_are_about_its_runs(sweep):
    runs = sweep(0.002)
    runs.loc[5, "loss"] = 9.0
    (warning,) = isocost.predict(isocost.fit(runs), params="3B", tokens="60B").warnings
    assert warning.startswith("In the runs behind this law: Set aside row")


@pytest.mark.parametrize(
    ("law", "table"),
    [
        ("hoffmann", "loss-extra/chinchilla-240"),
        ("sardana", "loss-extra/chinchilla-240"),
        ("muennighoff", "loss-extra/datablations"),
        ("gadre-c4", "loss/overtraining-c4"),
        ("gadre-redpajama", "loss/overtraining-redpajama"),
        ("gemstones", "loss/gemstones-hot"),
    ],
)
def test_a_published_law_covers_its_own_runs(data, law, table):
    runs = pd.read_csv(data / f"{table}.csv")
    forecasts = [each.loss for each in isocost.predict(law, at=runs).predictions]
    inside = [it.low <= loss <= it.high for it, loss in zip(forecasts, runs.loss, strict=True)]
    assert np.mean(inside) >= 0.88


def test_a_published_formula_is_kept_and_its_interval_holds_the_measurement():
    loss = loss_of("muennighoff", params="8.67B", tokens="178B", unique_tokens="25B")
    assert loss.value == approx(2.2270, abs=5e-5) and 2.376 < loss.high < 2.6


def test_a_law_with_no_term_for_shape_borrows_the_effect_that_plan_uses():
    def forecast(width, layers):
        plan = isocost.plan(model=f"{width}x{layers}", tokens="12B", law="besiroglu")
        run = {"params": plan.params, "tokens": plan.loss_basis["tokens"]}
        loss = loss_of("besiroglu", **run, width=width, layers=layers)
        assert loss.value == approx(plan.loss.value, abs=2e-3)
        return loss.value - loss_of("besiroglu", **run).value

    assert forecast(2048, 8) > 0.01 and forecast(1024, 32) < -0.005


@pytest.mark.parametrize("shaped", [False, True])
def test_a_row_with_no_shape_does_not_cost_the_others_theirs(sweep, shaped):
    runs = sweep(0.002)
    width = (np.cbrt(runs.params * np.resize([32, 64, 128, 48, 96], len(runs)) / 12)).round()
    runs = runs.assign(width=width, layers=(runs.params / 12 / width**2).round())
    law = isocost.fit(runs, form="forecaster+shape") if shaped else "besiroglu"
    rows = pd.DataFrame({"params": 6e8, "tokens": 12e9, "width": [2048, None], "layers": [8, None]})
    wide, usual = (each.loss.value for each in isocost.predict(law, at=rows).predictions)
    assert wide == approx(loss_of(law, params=6e8, tokens=12e9, width=2048, layers=8).value)
    assert usual == approx(loss_of(law, params=6e8, tokens=12e9).value) and wide != usual


def test_a_shape_that_cannot_hold_the_parameters_is_refused(cli):
    assert cli("predict besiroglu --params 1B --tokens 20B --width 8 --layers 2048").refused(
        "--width"
    )


@pytest.mark.parametrize(
    ("law", "columns", "phrase"),
    [
        ("gadre-c4", {"vocab": [128_256] * 2}, "tokenizer"),
        ("besiroglu", {"vocab": [256, 32_000]}, "tokenizer"),
        ("besiroglu", {"experts": [1, 64]}, "active_params"),
    ],
)
def test_rows_of_another_kind_of_model_are_refused(law, columns, phrase):
    with pytest.raises(isocost.IsocostError, match=phrase):
        isocost.predict(law, at=pd.DataFrame({"params": 1e9, "tokens": 2e10, **columns}))


@pytest.mark.parametrize("law", ["muennighoff", "besiroglu", "gadre-c4"])
def test_a_large_model_overfits_a_small_corpus(law):
    def loss(params, passes):
        return loss_of(law, params=params, tokens=passes * 1e9, unique_tokens=1e9).value

    assert loss("3B", 100) > 1.1 * loss("3B", 10)
    assert loss("200M", 100) < loss("200M", 10)


@pytest.mark.parametrize("law", ["muennighoff", "besiroglu", "hoffmann"])
def test_a_plan_on_a_small_corpus_is_near_the_best_measured_and_predict_agrees(law):
    plan = isocost.plan(law=law, budget="10k", unique_tokens="1.5B")
    assert 4e8 < plan.params < 1.6e9
    assert loss_of(law, **plan.loss_basis).value == approx(plan.loss.value)
    textbook = isocost.plan(law=law, flops=1e20, unique_tokens="1.5B")
    run = {"params": textbook.params, "tokens": textbook.tokens, "unique_tokens": "1.5B"}
    assert loss_of(law, **run).value == approx(textbook.loss.value)
    if law == "muennighoff":
        assert plan.loss.low < 2.864 < 2.95 < plan.loss.high


def test_a_target_is_met_before_the_model_overfits():
    run = {"params": "2B", "unique_tokens": "1B"}
    target = loss_of("besiroglu", tokens="8B", **run).value
    plan = isocost.plan(target_loss=target, unique_tokens="1B")
    assert plan.loss.value == approx(target, abs=1e-4) and plan.flops <= 6 * 2e9 * 8e9


def test_runs_that_show_no_overfitting_give_a_law_with_none(true_loss, tmp_path):
    grid = pd.MultiIndex.from_product([np.geomspace(3e7, 1e9, 5), [1e8, 1e9], [1, 4, 16, 80]])
    params, unique, passes = (grid.get_level_values(each).to_numpy() for each in range(3))
    worth = unique * (1 - 15 * np.expm1((1 - passes) / 15))
    columns = {"params": params.round(), "tokens": unique * passes, "unique_tokens": unique}
    runs = pd.DataFrame({**columns, "loss": true_loss(params, worth)})
    isocost.fit(runs, each_row_final=True, resamples=60, output=tmp_path / "law.json")
    assert json.loads((tmp_path / "law.json").read_text())["overfitting"] == 0
    loss = loss_of(tmp_path / "law.json", params="1B", tokens="8B", unique_tokens="100M")
    assert loss.value == approx(true_loss(1e9, 1.59e9), rel=0.03)
