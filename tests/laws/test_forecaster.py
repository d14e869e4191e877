import numpy as np
import pandas as pd
import pytest
from pytest import approx

import isocost
from isocost import NoAnswerError
from isocost.laws.fitting import fit_law
from isocost.laws.forms import FORMS
from isocost.laws.law import best_size, on_budget, require_best_size
from isocost.laws.published import PUBLISHED
from isocost.laws.variables import Points
from isocost.runs.load import load_runs

FAR_LAWS = [
    {"alpha": 0.15, "beta": 0.7},
    {"alpha": 0.7, "beta": 0.15},
    {"alpha": 0.7, "beta": 0.7, "floor": 0.3, "excess": 0.2},
    {"alpha": 0.15, "beta": 0.15, "floor": 5.0, "excess": 2.0},
    {"alpha": 0.3, "beta": 0.5, "floor": 0.0},
]


def law_from(table, form=None):
    return fit_law(load_runs(table, each_row_final=True, unit="loss=nats"), form, resamples=100)


@pytest.mark.parametrize("truth", FAR_LAWS)
def test_clean_runs_overrule_the_prior(sweep, true_size, truth):
    law = law_from(sweep(**truth))
    flops = 100 * law.fitted_range.flops[1]
    assert best_size(law, flops).value == approx(true_size(flops, **truth), rel=0.05)
    require_best_size(law)


def test_the_range_of_the_best_size_holds_the_truth(sweep, true_size):
    held = []
    for seed, (alpha, beta) in enumerate(np.random.default_rng(0).uniform(0.15, 0.7, (20, 2))):
        law = law_from(sweep(0.007, seed=seed, alpha=alpha, beta=beta))
        flops = 100 * law.fitted_range.flops[1]
        size = best_size(law, flops)
        held.append(size.low <= true_size(flops, alpha, beta) <= size.high)
    assert np.mean(held) >= 0.8


def test_intervals_widen_with_distance_and_with_fewer_runs(sweep):
    def widths(law):
        flops = np.array([1e21, 1e23, 1e25])
        sizes = [best_size(law, each) for each in flops]
        losses = law.predict(on_budget([size.value for size in sizes], flops))
        return np.array([[each.high / each.low for each in kind] for kind in (sizes, losses)])

    many, few = widths(law_from(sweep(0.004))), widths(law_from(sweep(0.004).iloc[::9]))
    assert (np.diff(many) > 0).all()
    assert (few > many).all()


def test_every_draw_falls_with_parameters_and_tokens(sweep):
    params, tokens = np.geomspace(1e5, 1e14, 19)[:, None], np.geomspace(1e6, 1e18, 25)
    for law in (law_from(sweep(0.01)), PUBLISHED["besiroglu"], PUBLISHED["consensus"]):
        draws = law.loss_draws(Points(params, tokens))
        assert draws.shape == (400, 19, 25)
        assert (np.diff(draws, axis=1) <= 0).all()
        assert (np.diff(draws, axis=2) <= 0).all()


def test_the_order_of_rows_does_not_matter(sweep):
    runs = sweep(0.01)
    assert law_from(runs) == law_from(runs.sample(frac=1, random_state=0))


@pytest.mark.parametrize(
    ("choose", "reason"),
    [
        (lambda runs: runs.iloc[::9], "5 distinct runs"),
        (lambda runs: runs[runs.tokens == 20 * runs.params], "grow together"),
        (lambda runs: runs[runs.params < 5e7], "2 sizes"),
        (lambda runs: runs[np.isclose(runs.tokens, 6.4e9)], "1 length"),
    ],
)
def test_a_prior_does_not_pass_for_evidence(sweep, tmp_path, cli, choose, reason):
    fit = isocost.fit(choose(sweep(0.003)), output=tmp_path / "law.json")
    assert fit.exponents["parametric"] is None
    assert isocost.predict(fit, params="2B", tokens="40B").predictions[0].loss.low > 0
    assert cli("plan --flops 1e22 --law", tmp_path / "law.json").refused(reason, "Add runs such as")


def test_runs_of_one_size_forecast_only_that_size(sweep, true_loss):
    fit = isocost.fit(sweep(sizes=1))
    loss = isocost.predict(fit, params="20M", tokens="10B").predictions[0].loss
    assert loss.low < true_loss(2e7, 1e10) < loss.high
    with pytest.raises(NoAnswerError, match="two more sizes"):
        isocost.predict(fit, params="1B", tokens="10B")


def test_noise_can_hide_the_best_size(sweep):
    with pytest.raises(NoAnswerError, match="cannot tell the best size"):
        require_best_size(law_from(sweep(0.05, sizes=3, ratios=(10, 20, 40))))


def test_repeats_are_modelled_when_the_runs_have_them(sweep):
    runs = pd.concat([sweep().assign(epochs=epochs) for epochs in (1, 8, 40)])
    runs["unique_tokens"] = (runs.tokens / runs.pop("epochs")).round()
    truth = PUBLISHED["muennighoff"]
    runs["loss"] = truth.loss(Points(runs.params, runs.tokens, runs.unique_tokens))
    law, asked = law_from(runs.drop(columns="run")), Points(3e9, 3e11, [3e11, 1e10])
    assert law.models_repeats
    assert law.loss(asked) == approx(truth.loss(asked), rel=0.005)


@pytest.mark.parametrize("depth_matters", [True, False])
def test_shape_is_modelled_only_where_it_helps(depth_matters):
    grid = np.meshgrid([256, 512, 1024, 2048], [4, 12, 36], [2e9, 8e9, 32e9])
    width, layers, tokens = (each.ravel() for each in grid)
    runs = {"params": 12.0 * layers * width**2, "tokens": tokens, "width": width, "layers": layers}
    values = {"E": 1.7, "A": 400, "B": 1500, "alpha": 0.33, "beta": 0.36, "W": 1e-9, "omega": 0.3}
    loss = FORMS["shape"].loss(values | {"H": 1 if depth_matters else 1e-9, "eta": 0.6}, runs)
    luck = np.random.default_rng(0).lognormal(0, 0.002, len(loss))
    fit = isocost.fit(pd.DataFrame({**runs, "loss": loss * luck}), each_row_final=True)
    assert fit.law.models_shape == depth_matters
    usual = isocost.predict(fit, params="150M", tokens="8B").predictions[0].loss
    assert usual.value == approx(loss[(width == 1024) & (layers == 12)][1], rel=0.01)


def test_the_backtest_never_sees_the_runs_that_it_forecasts(sweep):
    runs = sweep(0.002)
    work = runs.params * runs.tokens
    runs.loc[work > work.max() / 3, "loss"] *= 1.08
    fit = isocost.fit(runs)
    assert fit.backtest.bias == approx(1 / 1.08 - 1, abs=0.01)
    assert any("backtest" in warning for warning in fit.warnings)


def test_the_backtest_also_spans_the_widest_gap_that_leaves_nine_runs(sweep):
    runs = sweep(0.002)
    work = np.sort(runs.params * runs.tokens)
    backtest = isocost.fit(runs).backtest
    assert backtest.widest.runs_fitted == 9
    assert backtest.widest.compute_ratio == approx(work[-1] / work[8])
    assert backtest.widest.runs_tested == backtest.runs_tested
    assert backtest.widest.width > backtest.width
    assert isocost.fit(sweep(0.002, sizes=3, ratios=(10, 20, 40))).backtest.widest is None


@pytest.mark.parametrize("unit", [0.3, 1 / np.log(2)])
def test_the_unit_of_the_loss_changes_no_forecast(sweep, unit):
    runs, asked = sweep(0.005, sizes=4), Points(1e10, 3e11)
    runs["loss"] = runs.loss**1.3
    scaled = law_from(runs.assign(loss=unit * runs.loss))
    assert scaled.loss(asked) == approx(unit * law_from(runs).loss(asked), rel=0.003)


@pytest.mark.parametrize("floor", [0.2, 1.8, 8.0])
def test_noisy_runs_overrule_the_prior_on_the_floor(sweep, true_loss, floor):
    law = law_from(sweep(0.003, floor=floor))
    (loss,) = law.predict(Points(2e10, 1e12))
    assert loss.low < true_loss(2e10, 1e12, floor=floor) < loss.high
    assert loss.value == approx(true_loss(2e10, 1e12, floor=floor), rel=0.02)


@pytest.mark.parametrize("shift", [0, -0.25, 0.5])
def test_public_sweeps_are_covered_at_100_times_whatever_their_floor(data, shift):
    covered = []
    for name in ("chinchilla", "farseer", "llama3", "loss-to-loss-fineweb", "overtraining-c4"):
        runs = pd.read_csv(data / f"loss/{name}.csv")
        runs["loss"] += shift * runs.loss.min()
        share = (work := runs.params * runs.tokens.astype(float)) / work.max()
        large = runs[share > 1 / 3]
        found = law_from(runs[share <= 0.01]).predict(Points(large.params, large.tokens))
        covered.append(
            np.mean([e.low < y < e.high for e, y in zip(found, large.loss, strict=True)])
        )
    assert np.mean(covered) >= 0.8


def test_the_law_stays_near_the_small_runs_that_it_barely_weighs(data):
    fit = isocost.fit(data / "loss/loss-to-loss-fineweb.csv")
    assert np.abs(fit.runs.residuals).mean() < 0.01


def test_tiny_real_runs_are_forecast_within_their_intervals():
    fit = isocost.fit("example:ladder")
    assert fit.backtest.coverage >= 0.6
    assert fit.law.unknown_best_size is None


def test_public_sweeps_are_forecast_with_half_the_error_of_the_paper(data):
    names = ("chinchilla", "loss-to-loss-fineweb", "marin-dclm", "overtraining-c4", "olmo-ladder")
    tests = [isocost.fit(data / f"loss/{name}.csv").backtest for name in names]
    assert sum(each.error for each in tests) < 0.5 * sum(each.chinchilla_error for each in tests)
    assert np.mean([each.coverage for each in tests]) >= 0.8
    assert np.mean([each.width for each in tests]) <= 0.08


@pytest.mark.parametrize(
    ("table", "richer", "rows"),
    [("loss-extra/datablations", "repeats", "run"), ("loss/gemstones-cooled", "shape", "params")],
)
def test_richer_forms_beat_the_plain_one_on_runs_left_out(data, table, richer, rows):
    runs = pd.read_csv(data / f"{table}.csv")
    left_out = runs[rows].factorize()[0] % 4 == 0

    def error(form):
        fit = isocost.fit(runs[~left_out], form=form, resamples=0)
        forecasts = isocost.predict(fit, at=runs[left_out]).predictions
        return np.abs([each.loss.value for each in forecasts] / runs.loss[left_out] - 1).mean()

    assert error(richer) < 0.9 * error("chinchilla")
