"""Ladders of dense models and mixtures."""

import tomllib

import pandas as pd
import pytest
import tomli_w

import isocost
from isocost.config.run_config import merged
from isocost.config.run_file import read_run_file

LADDER = {"sizes": ["256x4", "512x8"], "experts": [1, 16, 64], "top_k": 4, "shared_experts": 1}


def main_runs(file):
    return [run for run in isocost.study(file, dry_run=True).runs if run.role == "main"]


def test_each_size_is_trained_at_each_sparsity_on_the_same_tokens(study_file):
    runs = main_runs(study_file(ladder=LADDER | {"tokens_per_param": 1}))
    assert len({run.name for run in runs}) == 6
    for dense, *mixtures in (runs[:3], runs[3:]):
        assert dense.params == dense.active_params < mixtures[0].params < mixtures[1].params
        for run in mixtures:
            assert run.active_params == pytest.approx(dense.params, rel=0.05)
            assert run.tokens == dense.tokens


def test_an_isoflop_budget_counts_active_parameters(study_file):
    runs = main_runs(study_file(ladder=LADDER | {"sizes": "256x4", "flops": 1e15}))
    assert [6 * run.active_params * run.tokens for run in runs] == pytest.approx([1e15] * 3, 1e-4)


def test_a_check_may_have_a_sparsity_of_its_own(study_file):
    checks = [{"size": "768x8", "tokens": "1M", "experts": 128}, {"size": "640x8", "tokens": "1M"}]
    file = study_file(ladder=LADDER | {"tokens": "1M", "checks": checks})
    names = [run.name for run in isocost.study(file, dry_run=True).runs if run.role == "check"]
    assert [name.removesuffix("-1M") for name in names] == [
        *("768x8-128x416", "640x8", "640x8-16x352", "640x8-64x352")
    ]


@pytest.mark.parametrize(
    ("tables", "phrase"),
    [
        ({"ladder": LADDER | {"experts": [1, 4]}}, "more than 4 experts"),
        ({"ladder": {"sizes": "32x1", "top_k": 2}}, "Give experts"),
        ({"ladder": {"sizes": "32x1"}, "shape": {"experts": 8}}, r"under \[ladder\]"),
    ],
)
def test_a_ladders_experts_are_checked(study_file, tables, phrase):
    with pytest.raises(isocost.InputError, match=phrase):
        main_runs(study_file(**tables))


def test_the_example_goes_through_fit_to_a_plan_that_keeps_its_recipe(examples, tmp_path):
    pytest.importorskip("torch")
    shorter = {
        "ladder": {"sizes": ["16x1", "32x1", "48x1"], "tokens_per_param": [0.5, 1, 2]},
        "data": {"context": 32, "validation_tokens": 4096},
        "batch": {"sequences": 16},
        "routing": {"score": "softmax"},
    }
    example = tomllib.loads((examples / "sparsity.toml").read_text())
    (tmp_path / "study.toml").write_text(tomli_w.dumps(merged(example, shorter)))
    result = isocost.study(tmp_path / "study.toml", out=tmp_path / "out")
    runs = pd.read_csv(tmp_path / "out/runs.csv")
    assert ((runs["params"] > 2 * runs["active_params"]) == (runs["experts"] == 16)).all()
    assert result.fit.experts.mixtures == 9
    assert isocost.fit(tmp_path / "out/runs").experts.mixtures == 9

    # Runs this short cannot tell the best size, so the plan is given one.
    goal = {"model": "64x2", "architecture": "moe", "budget": 0.2, "gpu": "h100", "gpus": 1}
    plan = isocost.plan(law=tmp_path / "out/law.json", **goal, export=tmp_path / "launch")
    assert plan.params > plan.active_params
    assert "run_departs_from_recipe" not in [warning.code for warning in plan.warnings]
    config = read_run_file(tmp_path / "launch/run.toml")
    assert (config.shape, config.shape.top_k, config.routing.score) == (plan.shape, 2, "softmax")
    on_cpu = config.changed(device="cpu", compiled=False, cuda_graphs=False)
    on_cpu = on_cpu.changed(tokens=2048, schedule={"warmup_steps": 1})
    assert isocost.train(on_cpu, out=tmp_path / "run").active_params == plan.active_params
