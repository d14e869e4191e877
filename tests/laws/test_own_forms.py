"""Forms over any columns, passed from Python."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import isocost
from isocost import Form, InputError, NoAnswerError
from isocost.laws.forms import FORMS, PowerLawForm, Term

TRUTH = {"E": 1.7, "A": 400, "B": 1500, "alpha": 0.33, "beta": 0.36, "gain": 0.25}
STARTS = {"E": (1, 0, 3), "A": 100, "B": (100, 0, None), "alpha": (0.5, 0, 1), "beta": 0.3}


def with_experts(params, tokens, experts, E, A, B, alpha, beta, gain=0.0):
    return E + A / (params * experts**gain) ** alpha + B / tokens**beta


def chinchilla(params, tokens, E, A, B, alpha, beta):
    params **= alpha
    return E + A / params + B / tokens**beta


MIXTURE = Form(with_experts, STARTS)


def mixtures(noise=0.003, seed=0):
    grid = pd.MultiIndex.from_product([np.geomspace(2e7, 1e9, 5).round(), [8, 30, 100], [1, 4, 32]])
    params, ratio, experts = (grid.get_level_values(each).to_numpy() for each in range(3))
    runs = {"params": params, "tokens": params * ratio, "experts": experts}
    luck = np.random.default_rng(seed).lognormal(0, noise, len(params))
    return pd.DataFrame({**runs, "loss": with_experts(**runs, **TRUTH) * luck})


@pytest.fixture(scope="module")
def fit():
    return isocost.fit(mixtures(), form=MIXTURE, resamples=200)


def values_of(fit):
    return {name: each.value for name, each in fit.coefficients.items()}


def test_known_coefficients_are_recovered():
    fit = isocost.fit(mixtures(0), form=MIXTURE, resamples=0)
    assert values_of(fit) == approx(TRUTH, rel=1e-3)
    assert fit.runs_used == 45 and not fit.warnings


def test_intervals_cover_the_coefficients_and_larger_runs():
    coefficients, forecasts = [], []
    for seed in range(12):
        fit = isocost.fit(mixtures(seed=seed), form=MIXTURE, resamples=100)
        coefficients += [it.low < TRUTH[name] < it.high for name, it in fit.coefficients.items()]
        (run,) = isocost.predict(fit, params=5e9, tokens=1e11, variables={"experts": 8}).predictions
        forecasts.append(run.loss.low < with_experts(5e9, 1e11, 8, **TRUTH) < run.loss.high)
        assert fit.backtest.error < 0.02 and fit.coefficients["gain"].high < 0.3
    assert np.mean(coefficients) >= 0.8 and np.mean(forecasts) >= 0.9


def test_a_function_fits_and_plans_as_the_named_form_does(sweep):
    runs = sweep(0.003)
    own, named = (isocost.fit(runs, form=it) for it in (Form(chinchilla, STARTS), "chinchilla"))
    assert values_of(own) == approx(values_of(named), rel=2e-3)
    assert own.standard_errors == approx(named.standard_errors, rel=0.1)
    plans = [isocost.plan(law=each, flops=1e22) for each in (own, named)]
    assert plans[0].params == approx(plans[1].params, rel=0.01)
    plans = [isocost.plan(law=each, model="2048x16", tokens="20B") for each in (own, named)]
    assert plans[0].loss.value == approx(plans[1].loss.value, rel=1e-3)
    assert isocost.report(own).charts


@pytest.mark.parametrize("name", ["quality", "lr"])
def test_rows_that_differ_in_a_variable_are_different_runs(name, tmp_path):
    runs = mixtures(0).assign(run=lambda it: it.params.astype(str) + it.tokens.astype(str))
    runs[name.title()] = runs.pop("experts") / 64
    runs.to_csv(tmp_path / "runs.csv", sep=";", decimal=",", index=False)
    terms = (Term("A", "params", "alpha"), Term("B", "tokens", "beta"), Term("X", name, "xi"))
    fit = isocost.fit(tmp_path / "runs.csv", form=PowerLawForm("mine", terms), resamples=0)
    assert fit.runs_used == 45 and fit.law.fitted_range.others == {name: (1 / 64, 0.5)}


def test_a_power_of_a_new_column_is_fitted_saved_and_forecast(cli, tmp_path):
    form = PowerLawForm("sparse", (*FORMS["chinchilla"].terms, Term("X", "experts", "xi")))
    truth = {"E": 1.5, "A": 400, "B": 1500, "X": 0.3, "alpha": 0.33, "beta": 0.36, "xi": 0.5}
    runs = mixtures().assign(loss=lambda it: form.loss(truth, it))
    fit = isocost.fit(runs, form=form, resamples=50, output=tmp_path / "law.json")
    assert values_of(fit) == approx(truth, rel=0.01)
    words = "--params 3B --tokens 60B --variables experts=16 --json"
    (run,) = cli("predict", tmp_path / "law.json", words).json["predictions"]
    expected = form.loss(truth, {"params": 3e9, "tokens": 6e10, "experts": 16})
    assert run["loss"]["value"] == approx(expected, rel=1e-3)
    assert run["variables"] == {"experts": 16}


def test_total_and_active_parameters_are_not_confused():
    def loss(params, active_params, tokens, E=1, A=100, B=100, alpha=0.3, beta=0.3, gain=0.1):
        experts = params / active_params
        return with_experts(active_params, tokens, experts, E, A, B, alpha, beta, gain)

    runs = mixtures(0).rename(columns={"params": "active_params"})
    runs["params"] = runs.active_params * runs.pop("experts")
    fit = isocost.fit(runs, form=Form(loss), resamples=0)
    assert values_of(fit) == approx(TRUTH, rel=1e-3)
    run = {"params": 8e9, "active_params": 1e9, "tokens": 2e10}
    for asked in (run, {"at": pd.DataFrame([run])}):
        (found,) = isocost.predict(fit, **asked).predictions
        assert (found.params, found.active_params, found.flops) == (8e9, 1e9, 1.2e20)
        assert found.loss.value == approx(loss(**run, **TRUTH), rel=1e-4)


def test_variables_come_from_a_mapping_or_a_table(fit):
    listed = isocost.predict(fit, params="1B", tokens="20B", variables={"experts": [1, 32]})
    table = pd.DataFrame({"params": 1e9, "tokens": 2e10, "num_experts": [1, 32]})
    assert isocost.predict(fit, at=table).predictions == listed.predictions
    assert not listed.warnings and "experts" in str(listed)
    far = isocost.predict(fit, params="1B", tokens="20B", variables={"experts": 512})
    assert [each.code for each in far.warnings] == ["variable_outside_range"]


@pytest.mark.parametrize(
    ("run", "phrase"),
    [
        ({}, "needs each run's experts"),
        ({"variables": {"expert": 8}}, "It takes experts"),
        ({"variables": {"experts": -8}}, "no finite loss"),
        ({"variables": {"experts": [1, 2, 4]}, "params": ["1B", "2B"]}, "do not go together"),
    ],
)
def test_a_forecast_needs_sound_variables(fit, run, phrase):
    with pytest.raises(isocost.IsocostError, match=phrase):
        isocost.predict(fit, **{"params": "1B", "tokens": "20B", **run})


def test_a_law_with_a_further_variable_is_reported_but_not_planned(fit):
    assert "with_experts(params, tokens, experts;" in str(fit)
    assert len(isocost.report(fit).charts) >= 2
    json.dumps(fit.to_dict(), allow_nan=False)
    for request in ({"flops": 1e22}, {"model": "2048x16", "tokens": "20B"}):
        with pytest.raises(NoAnswerError, match="needs experts"):
            isocost.plan(law=fit, **request)


def test_a_form_with_no_best_size_names_none(sweep):
    form = Form(lambda params, tokens, a=30, b=0.1, c=0.05: a * params**-b * tokens**-c)
    fit = isocost.fit(sweep(0.003), form=form, resamples=0)
    with pytest.raises(NoAnswerError, match="no best size"):
        isocost.plan(law=fit, flops=1e22)


def test_a_saved_law_opens_with_the_same_function_alone(tmp_path):
    path = tmp_path / "law.json"
    fit = isocost.fit(mixtures(), form=MIXTURE, resamples=50, output=path)
    assert isocost.load_law(path, form=MIXTURE) == fit.law
    assert isocost.load_law(path, form=Form(with_experts, TRUTH)).surface.first == values_of(fit)
    with pytest.raises(InputError, match="holds no code"):
        isocost.predict(path, params="1B", tokens="20B")

    def changed(params, tokens, experts, E, A, B, alpha, beta, gain=0.0):
        return with_experts(params, tokens, np.minimum(experts, 30), E, A, B, alpha, beta, gain)

    for other in (changed, chinchilla):
        with pytest.raises(InputError, match="same function"):
            isocost.load_law(path, form=Form(other, STARTS))


@pytest.mark.parametrize(
    ("function", "coefficients", "phrase"),
    [
        (lambda params, alpha: params**-alpha, {"alpah": 0.3}, "Did you mean alpha"),
        (lambda params, alpha: params**-alpha, {"alpha": (2, 0, 1)}, "starts at 2"),
        (lambda params, alpha: params**-alpha, {"alpha": (0, 1)}, r"\(start, low, high\)"),
        (lambda params, alpha: params**-alpha, {}, "no coefficients"),
        (lambda n, alpha: n**-alpha, {"alpha": 0.1}, "params, tokens or flops"),
        (lambda params, a, b: a * params**-b, {"a": 9}, "no column 'b'.*starting value"),
        (lambda params, a: a / math.log(params), {"a": 9}, "fails on arrays"),
        (lambda params, a: a if params > 1e8 else 2 * a, {"a": 9}, "fails on arrays"),
        (lambda params, a: a * params.mean() / params, {"a": 9}, "a loss of its own"),
        (lambda params, a: a * np.log(params - 1e8), {"a": 9}, "nan for params=2e"),
    ],
)
def test_ordinary_mistakes_are_named(sweep, function, coefficients, phrase):
    with pytest.raises(InputError, match=phrase):
        isocost.fit(sweep(), form=Form(function, coefficients))


def test_a_bare_function_is_told_to_be_wrapped(sweep):
    with pytest.raises(InputError, match=r"isocost\.Form"):
        isocost.fit(sweep(), form=chinchilla)


@pytest.mark.parametrize(
    ("function", "starts", "names"),
    [
        (chinchilla, STARTS | {"E": (1, 0, 1.2)}, ["E"]),
        (lambda flops, e=1, a=9, b=9, c=0.1: e + a * b * flops**-c, {}, ["a", "b"]),
        (lambda flops, e=1, a=99, b=9, c=0.1: e + a * flops**-c, {}, ["b"]),
    ],
)
def test_coefficients_that_the_fit_does_not_determine_are_named(sweep, function, starts, names):
    fit = isocost.fit(sweep(0.002), form=Form(function, starts), resamples=0)
    (warning,) = (it for it in fit.warnings if it.code == "coefficients_undetermined")
    assert warning.values["names"] == names
