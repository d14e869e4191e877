"""Mixtures of experts in laws: the borrowed effect, the fitted one, tables and `predict`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import isocost
from isocost.laws.law import best_size
from isocost.laws.published import PUBLISHED
from isocost.laws.variables import Points
from isocost.runs.load import load_runs
from isocost.shapes.models import resolve_model

DENSE = PUBLISHED["besiroglu"]
QWEN = {"experts": 128, "top_k": 8, "expert_ffn": 768, "heads": 32, "kv_heads": 4, "head_dim": 128}


def loss_of(law, *model, **run):
    return isocost.predict(law, *model, **run).predictions[0].loss


def true_loss(active, tokens, sparsity):
    """Experts do less here than the public studies found: R^0.3 times the compute."""
    return 1.8 + 400 / (active * sparsity**0.2) ** 0.34 + 1100 / (tokens * sparsity**0.1) ** 0.34


def runs_at(sparsities, ratios=(8, 25, 80)):
    grid = np.meshgrid(np.geomspace(3e7, 5e8, 4).round(), ratios, sparsities)
    active, ratio, sparsity = (each.ravel() for each in grid)
    luck = np.random.default_rng(0).lognormal(0, 0.002, len(active))
    counts = {"params": active * sparsity, "active_params": active, "tokens": active * ratio}
    return pd.DataFrame({**counts, "loss": true_loss(active, active * ratio, sparsity) * luck})


@pytest.fixture(scope="module")
def fit():
    return isocost.fit(runs_at([1, 4, 16]))


@pytest.mark.parametrize("name", ["besiroglu", "gemstones", "muennighoff"])
def test_loss_falls_with_sparsity_from_that_of_the_dense_model(name):
    law, shape = PUBLISHED[name], {"width": 2048, "layers": 24}
    sparsity = np.array([1, 2, 8, 32])
    mixtures = Points(1.3e9, 1e11, unique_tokens=5e10, expert_sparsity=sparsity, **shape)
    dense = Points(1.3e9, 1e11, unique_tokens=5e10, **shape)
    loss, draws = law.loss(mixtures), law.loss_draws(mixtures)
    assert loss[0] == approx(law.loss(dense))
    assert draws[:, 0] == approx(law.loss_draws(dense))
    assert (np.diff(loss) < 0).all()
    assert law.tokens_for_loss(loss, mixtures) == approx(1e11, rel=1e-3)


def test_experts_do_not_lower_the_floor_of_a_corpus():
    vast = Points(1e11, 1e13, unique_tokens=1e9, expert_sparsity=np.array([1, 32]))
    dense, sparse = replace(DENSE, overfitting=0).loss(vast)
    assert sparse == approx(dense)


def test_each_draw_is_one_function_so_a_saving_has_an_interval():
    draws = DENSE.loss_draws(Points(3e9, 1e12, expert_sparsity=np.array([1, 4, 10])))
    assert (np.diff(draws) < 0).all()
    assert draws[:, 2] == approx(DENSE.loss_draws(Points(3e9, 1e12, expert_sparsity=10)))
    gaps = draws[:, 0] - draws[:, 2]
    assert gaps.std() > 0.1 * gaps.mean()


@pytest.mark.parametrize("law", ["consensus", "besiroglu"])
def test_a_dense_law_holds_the_published_pair(law):
    """Tian et al. 2025 (arXiv:2507.17702) found these two within 0.01 of each other."""
    mixture = loss_of(law, params="17.5B", active_params="0.85B", tokens="1T")
    assert mixture.low < loss_of(law, params="6.11B", tokens="1T").value < mixture.high
    pair = Points([0.85e9, 6.11e9], 1e12, expert_sparsity=[17.5 / 0.85, 1])
    low, high = np.quantile(np.diff(PUBLISHED[law].loss_draws(pair)), [0.05, 0.95])
    assert low < 0 < high


def test_a_named_mixture_beats_a_dense_model_of_more_active_parameters():
    result = isocost.predict("consensus", "2048x48", tokens="2T", vocab=151_936, **QWEN)
    (run,) = result.predictions
    assert (run.params, run.active_params) == approx((30.5e9, 3.35e9), rel=0.01)
    assert run.flops == approx(6 * run.active_params * 2e12)
    assert run.loss.value < loss_of("consensus", params="8B", tokens="2T").value
    assert "borrowed from public studies" in " ".join(result.notes)


def test_predict_gives_a_planned_mixture_its_plans_loss():
    plan = isocost.plan(model="1024x12", experts=32, top_k=4, expert_ffn=512, tokens="20B", gpus=8)
    loss = loss_of(plan.law_name, plan.shape, tokens=plan.loss_basis["tokens"])
    assert loss.value == approx(plan.loss.value)
    assert (loss.low, loss.high) == approx((plan.loss.low, plan.loss.high), rel=0.003)


def test_the_joint_law_gives_its_papers_values():
    def total(active, experts):
        roots = np.roots([13 / 64, 0, 2 * 50_257, -active])
        return active + 9 * (experts - 1) * roots.real.max() ** 3 / 64

    run = {"active_params": 1e9, "tokens": 2e10}
    losses = [loss_of("ludziejewski", params=total(1e9, it), **run).value for it in (1, 8)]
    assert losses == approx([2.5776, 2.5088], abs=1e-4)
    sizes = np.geomspace(7e8, 1.4e9, 200)
    totals = [total(each, 8) for each in sizes]
    runs = isocost.predict("ludziejewski", params=totals, active_params=sizes, flops=1e20)
    best = min(runs.predictions, key=lambda each: each.loss.value)
    assert (best.active_params, best.tokens) == approx((990e6, 16.8e9), rel=0.01)


def test_own_runs_overrule_the_borrowed_effect(fit):
    saving = next(each.multiplier for each in fit.experts.savings if each.sparsity == 16)
    assert saving.low < 16**0.3 < saving.high < 3.5
    for sparsity in (1, 16):
        loss = loss_of(fit, params=2e9 * sparsity, active_params=2e9, tokens=5e10)
        assert loss.value == approx(true_loss(2e9, 5e10, sparsity), rel=0.01)
    assert fit.backtest.error < 0.01 and np.abs(fit.runs.residuals).max() < 0.01
    assert fit.law.has_seen_mixtures and fit.law.usual_sparsity == 1
    assert "best dense size" in str(fit) and not fit.warnings
    assert sorted(fit.to_frame().params) == approx(sorted(runs_at([1, 4, 16]).params))


def test_a_saved_law_keeps_what_it_learned(fit, cli, tmp_path):
    runs_at([1, 4, 16]).sample(frac=1, random_state=0).to_csv(tmp_path / "runs.csv", index=False)
    cli("fit", tmp_path / "runs.csv", "-o", tmp_path / "law.json")
    words = "--params 16B --active-params 2B --tokens 50B --json"
    (saved,) = cli("predict", tmp_path / "law.json", words).json["predictions"]
    table = pd.DataFrame({"total_params": [16e9], "Active (B)": 2, "tokens": 5e10})
    assert saved == approx_run(isocost.predict(fit, at=table))
    assert (saved["params"], saved["active_params"], saved["flops"]) == (16e9, 2e9, 6e20)


def approx_run(result):
    (run,) = result.to_dict()["predictions"]
    return run | {"loss": approx(run["loss"])}


def test_a_law_of_mixtures_alone_is_about_their_sparsity():
    fit = isocost.fit(runs_at([8]), resamples=60)
    assert fit.law.usual_sparsity == 8 and "active parameters, of" in str(fit)
    assert best_size(fit.law, 1e21) == best_size(fit.law, 1e21, 8)
    sparse = loss_of(fit, params="4B", active_params="500M", tokens="10B")
    dense = isocost.predict(fit, params="500M", tokens="10B")
    assert sparse.value == approx(true_loss(5e8, 1e10, 8), rel=0.005)
    assert [each.code for each in dense.warnings] == ["dense_by_law_of_mixtures"]
    loss = dense.predictions[0].loss
    assert loss.value > sparse.value and loss.high - loss.low > 2 * (sparse.high - sparse.low)


def test_a_ratio_that_goes_with_sparsity_tells_no_best_size():
    runs = pd.concat([runs_at([1], [20]), runs_at([16], [200])])
    assert isocost.fit(runs, resamples=0).law.unknown_best_size.reason.code == "single_token_ratio"


@pytest.mark.parametrize("stated", [None, "total_params", "active_params"])
def test_a_whole_shape_gives_both_sizes(stated):
    sizes = {"vocab": 32_000, "ffn": 4096, "shared_ffn": 512, "dense_layers": 1, **QWEN}
    shape = resolve_model("1024x12", **sizes)
    row = {"width": 1024, "layers": 12, "gated": True, "tied": False, "tokens": 1e10, **sizes}
    if stated:
        row["params"] = float(f"{getattr(shape, stated):.3g}")
    (run,) = load_runs(pd.DataFrame([row | {"loss": 2.5}])).points.itertuples()
    assert (run.params, run.idle_params) == approx((shape.active_params, shape.idle_params), 0.01)
    (asked,) = isocost.predict("besiroglu", at=pd.DataFrame([row])).predictions
    assert asked.active_params == approx(shape.active_params, 0.01)


def test_runs_that_differ_only_in_total_size_stay_apart():
    runs = runs_at([1, 4]).assign(model="ours")
    listed = isocost.read_runs(runs).to_frame()
    assert listed[["params", "active_params"]].equals(runs[["params", "active_params"]].astype(int))
    assert isocost.fit(runs.assign(lr=1e-3), resamples=0).seed_noise is None


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--params 3B --active-params 30B --tokens 1T", "Swap them"),
        ("--active-params 3B --tokens 1T", "Give --params"),
        ("--params 30B --active-params 3 --tokens 1T", "3M or 3B"),
        ("2048x24 --params 3B --tokens 1T", "Drop --params"),
        ("--params 3B --tokens 1T --experts 8", "--experts describes a model"),
    ],
)
def test_mistakes_are_named(cli, words, phrase):
    assert cli("predict besiroglu", words).refused(phrase)


def test_a_mixtures_learning_rate_is_fitted_on_its_total_size():
    sweep = pd.DataFrame({"lr": [1e-3, 2e-3, 4e-3], "loss": [3.1, 3.0, 3.2]})
    sweep = sweep.assign(params=8e8, active_params=1e8, tokens=2e9, width=512, layers=8)
    assert [each.params for each in isocost.rates(sweep).sweeps] == [8e8]


def test_sparsity_past_the_evidence_is_warned_of():
    result = isocost.predict("besiroglu", params="1T", active_params="10B", tokens="1T")
    assert [each.code for each in result.warnings] == ["sparser_than_evidence"]
