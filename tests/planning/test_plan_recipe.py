"""A study's recipe, from its table through the law to the plan and its launch files."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import isocost
from isocost.config.run_config import Data, Mup, Optimizer, Phase, Schedule
from isocost.config.run_file import read_run_file
from isocost.laws.recipe import RECIPE_COLUMN, Blocks, ExpertSplit, Recipe
from isocost.shapes.shape import make_shape

RECIPE = Recipe(
    optimizer=Optimizer(name="muon", lr=0.0123, weight_decay=0.05),
    mup=Mup(base_width=384, base_layers=6),
    schedule=Schedule(cooldown=0.4),
    warmup_by_size=True,
    context=1024,
    data=Data(corpus="/data/web", validation_tokens=65_536),
    corpus_tokens=10**12,
    blocks=Blocks(head_dim=64, qk_norm=True),
    rope_theta=50_000.0,
)
PLAIN_ADAMW = replace(
    RECIPE,
    optimizer=Optimizer(name="adamw", lr=2e-3),
    mup=None,
    lr_exponent=-0.25,
    lr_params=10**8,
    schedule=Schedule(kind="cosine", warmup=0.02, floor=0.1),
    warmup_by_size=False,
)
MODEL = {"model": "1024x16", "tokens": "5B", "gpus": 8}


def table(recipe=RECIPE):
    shapes = [make_shape(64 * n, n, vocab=32_768, qk_norm=True) for n in (4, 6, 8, 12)]
    runs = pd.DataFrame(
        {**shape.to_dict(), "params": shape.total_params, "tokens": ratio * shape.total_params}
        for shape in shapes
        for ratio in (5, 10, 20, 40)
    )
    loss = 1.8 + 480 / runs["params"] ** 0.35 + 2100 / runs["tokens"] ** 0.37
    loss *= np.exp(np.random.default_rng(0).normal(0, 0.002, len(runs)))
    return runs.assign(loss=loss, context=1024, **{RECIPE_COLUMN: recipe.to_cell()})


@pytest.fixture(scope="module")
def law():
    return isocost.fit(table(), form="chinchilla", resamples=20).law


def codes(plan):
    return [warning.code for warning in plan.warnings]


def test_the_recipe_goes_from_a_table_through_a_saved_law_to_the_run_file(tmp_path):
    table().to_csv(tmp_path / "runs.csv", index=False)
    saved = tmp_path / "law.json"
    isocost.fit(tmp_path / "runs.csv", form="chinchilla", resamples=20, output=saved)
    plan = isocost.plan(law=saved, budget=500, gpus=8, export=tmp_path / "out")
    run = read_run_file(tmp_path / "out" / "run.toml")
    shape = run.shape
    assert (run.optimizer, run.mup, run.data) == (RECIPE.optimizer, RECIPE.mup, RECIPE.data)
    assert shape == make_shape(shape.width, shape.layers, vocab=32_768, head_dim=64, qk_norm=True)
    assert (run.phase.context, run.phase.schedule.cooldown) == (1024, 0.4)
    assert run.phase.batch_tokens == RECIPE.batch_tokens(shape)
    assert run.phase.warmup_steps == -(-shape.total_params // run.phase.batch_tokens)
    assert (plan.stack, plan.setup.optimizer) == ("isocost", "muon")
    assert plan.loss_basis["tokens"] == plan.tokens
    assert "--optimizer muon" in plan.speed_command
    assert "the study's: muon at 1.23e-2, with μP" in str(plan)
    assert codes(plan) == ["config_json_lacks_mup"]
    assert json.loads((tmp_path / "out" / "config.json").read_text())["rope_theta"] == 50_000
    assert run.rope_theta == 50_000
    assert plan.exported.left_out.keys() == {"Megatron-LM", "torchtitan"}
    assert all("Muon or μP" in reason for reason in plan.exported.left_out.values())


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ({"optimizer": "adam"}, "optimizer adamw"),
        ({"context": 2048}, "context 2048"),
        ({"global_batch": 1024}, "batch_tokens"),
        ({"kv_heads": 4}, "kv_heads 4"),
        ({"heads": 8}, "head_dim 128"),
        ({"recipe": False}, "recipe"),
    ],
)
def test_an_override_is_followed_and_said_to_leave_the_law(law, override, named):
    (warning,) = isocost.plan(law=law, **MODEL, **override).warnings
    assert "no longer describes" in warning
    assert named in warning


@pytest.mark.parametrize("override", [{"optimizer": "adamw"}, {"recipe": False}])
def test_muons_learning_rate_never_reaches_adamw(law, override, tmp_path):
    plan = isocost.plan(law=law, **MODEL, **override, export=tmp_path)
    assert (plan.config.optimizer.name, plan.config.mup) == ("adamw", None)
    assert plan.training.learning_rate < 0.3 * RECIPE.optimizer.lr
    assert "Megatron-LM" in plan.exported.files


def test_another_batch_costs_tokens_and_never_saves_them(law):
    small = replace(law, recipe=replace(RECIPE, sequences=32))
    own, better, worse = (
        isocost.plan(law=small, **MODEL, global_batch=it) for it in (None, 256, 16)
    )
    assert own.training.global_batch == 32
    assert better.loss.value == pytest.approx(own.loss.value, rel=1e-4)
    assert worse.loss.value > 1.01 * own.loss.value


def test_other_trainers_get_a_recipe_that_they_can_keep(law, tmp_path):
    plan = isocost.plan(law=replace(law, recipe=PLAIN_ADAMW), **MODEL, export=tmp_path)
    lr = plan.training.learning_rate
    assert lr == pytest.approx(2e-3 * (plan.params / 1e8) ** -0.25, rel=0.01)
    script, module = ((tmp_path / it).read_text() for it in ("megatron.sh", "torchtitan_config.py"))
    assert f"--lr {lr}\n" in script
    assert "--lr-decay-style cosine" in script
    assert "--rotary-base 50000" in script
    assert "\"decay_type\": 'cosine'" in module


def test_a_corpus_that_is_far_too_small_is_not_exported(law):
    plan = isocost.plan(law=replace(law, recipe=replace(RECIPE, corpus_tokens=10**9)), **MODEL)
    assert plan.config.data.corpus == "corpus"
    assert codes(plan) == ["plan_outgrows_study_corpus"]


def test_a_fixed_warm_up_ends_before_the_cooldown():
    fixed = replace(RECIPE, schedule=Schedule(warmup_steps=500), warmup_by_size=False)
    phase = Phase(tokens=100, context=1, global_batch=1)
    assert fixed.schedule_for(1, phase).warmup_steps == 80


def test_runs_of_two_recipes_or_of_none_are_pointed_out():
    runs = table()
    runs.loc[:3, RECIPE_COLUMN] = replace(RECIPE, sequences=8).to_cell()
    runs.loc[4, RECIPE_COLUMN] = None
    fit = isocost.fit(runs, form="chinchilla", resamples=0)
    assert fit.law.recipe == RECIPE
    assert codes(fit) == ["runs_have_several_recipes", "runs_without_recipe"]


@pytest.mark.parametrize("cell", ["{", "[]", RECIPE.to_cell().replace("0.0123", "-1")])
def test_a_damaged_recipe_is_refused_by_its_row(cell):
    with pytest.raises(isocost.InputError, match="isocost_recipe of row"):
        isocost.fit(table().assign(**{RECIPE_COLUMN: cell}), form="chinchilla", resamples=0)


def test_mixtures_are_split_as_the_studys_were(law):
    split = ExpertSplit(top_k=2, shared_experts=1)
    recipe = replace(RECIPE, blocks=replace(RECIPE.blocks, expert_split=split))
    plan = isocost.plan(law=replace(law, recipe=recipe), budget=500, architecture="moe")
    dense = make_shape(plan.shape.width, plan.shape.layers, head_dim=64, qk_norm=True, vocab=32_768)
    assert plan.shape == split.mixture(dense, plan.shape.experts)
    assert "run_departs_from_recipe" not in codes(plan)


def test_the_shipped_ladder_plans_the_shipped_check():
    (check,) = isocost.read_runs("example:check").runs
    plan = isocost.plan("example:ladder", model="96x3", tokens=check.tokens, gpu="cpu", price=1)
    assert plan.params == check.params
    assert (plan.training.learning_rate, plan.training.batch_tokens) == (0.0267, 4096)
    assert plan.loss.low < check.loss < plan.loss.high
    assert plan.loss_basis["params"] == pytest.approx(plan.params, rel=0.01)
    assert not plan.warnings


def test_a_run_too_short_for_the_studys_batch_is_refused_by_name(law):
    with pytest.raises(isocost.InputError, match="steps of the study's batch"):
        isocost.plan(law=law, model="256x4", tokens="1M", gpus=1)
