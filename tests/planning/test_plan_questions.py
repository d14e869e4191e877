"""Owned GPUs, a given layout, phases, checkpoints, and what a choice may lose to the best one."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import isocost
from isocost.errors import InputError, IsocostError, NoAnswerError
from isocost.hardware.prediction import predict_speed
from isocost.hardware.setup import make_setup
from isocost.planning.layouts import fastest_as_given
from isocost.planning.phases import PhaseRequest, read_phases
from isocost.shapes.arrays import stack_shapes
from isocost.shapes.shape import make_shape

OWNED = {"gpus": 256, "deadline": "6w"}
SIX_WEEKS = 6 * 7 * 24
MODEL = {"model": "4096x32", "kv_heads": 8}
RUN = {**MODEL, "tokens": "200B"}
PHASES = ["1T@4096", "long=50B@128k", "anneal=20B@4096"]


@pytest.fixture(scope="module")
def owned():
    return isocost.plan(**OWNED)


@pytest.fixture(scope="module")
def phased():
    return isocost.plan(**MODEL, phase=PHASES, exact_gpus=128)


@pytest.fixture
def unpriced(tmp_path):
    path = tmp_path / "gpus.toml"
    path.write_text("[ours]\ntflops = { bf16 = 500 }\nmemory_gb = 80\nmemory_gb_per_s = 2000\n")
    return {"gpu": "ours", "gpu_file": path}


# GPUs that are owned


def test_owned_gpus_are_used_until_the_deadline(owned):
    assert owned.gpus == 256 and 0.99 * SIX_WEEKS < owned.hours.value <= SIX_WEEKS
    assert owned.gpu_hours.value == pytest.approx(256 * owned.hours.value)
    assert owned.cost_unit == "dollars" and owned.chance_of_budget is None
    endless = isocost.plan(**OWNED, budget="1B")
    assert owned.loss.value == pytest.approx(endless.loss.value, abs=1e-3)


def test_more_time_or_gpus_give_a_better_loss_and_a_named_model_no_better(owned):
    for more in ({"gpus": 512}, {"deadline": "12w"}):
        assert isocost.plan(**OWNED | more).loss.value < owned.loss.value
    named = isocost.plan(**OWNED, **MODEL)
    assert named.loss.value > owned.loss.value and named.hours.value > 0.99 * SIX_WEEKS


def test_a_reserve_meets_the_deadline_of_owned_gpus(owned):
    safe = isocost.plan(**OWNED, confidence=0.9)
    assert safe.chance_of_deadline == pytest.approx(0.9, abs=0.01)
    assert safe.loss.value > owned.loss.value


def test_serving_is_billed_on_top_of_owned_gpus(owned):
    served = isocost.plan(**OWNED, serve="1T")
    assert served.shape == owned.shape
    assert served.cost.value == pytest.approx(owned.cost.value + served.serving_cost.value)


def test_owned_gpus_left_idle_by_a_small_corpus_are_reported():
    plan = isocost.plan(**OWNED, unique_tokens="5B")
    assert plan.epochs <= 16 and "gpu_time_unspent" in [it.code for it in plan.warnings]


def test_an_unpriced_gpu_is_answered_in_gpu_hours(unpriced):
    plan = isocost.plan(**OWNED, **MODEL, **unpriced)
    assert plan.cost_unit == "GPU-hours" and plan.training_cost == plan.gpu_hours
    priced = isocost.plan(**OWNED, **MODEL, **unpriced, price=2)
    assert priced.tokens == plan.tokens
    assert priced.cost.value == pytest.approx(2 * plan.cost.value)
    with pytest.raises(IsocostError, match="price"):
        isocost.plan(budget="1M", **unpriced)


# A given layout

LAYOUT = {"dp": 8, "tp": 2, "pp": 4, "cp": 1, "micro_batch": 2, "recompute": "selective"}


@pytest.mark.parametrize(
    "layout", [LAYOUT, {"dp": 16, "sharding": "fsdp"}, {"dp": 6, "pp": 4, "virtual_stages": 2}]
)
def test_a_layout_is_priced_as_speed_prices_it(layout):
    plan = isocost.plan(**RUN, **layout)
    run = {"context": plan.context, "global_batch": plan.training.global_batch, "stack": plan.stack}
    (speed,) = isocost.speed("4096x32", kv_heads=8, **layout, **run).to_dict()["rows"]
    assert plan.gpus == layout["dp"] * layout.get("tp", 1) * layout.get("pp", 1)
    assert plan.to_dict()["layout"] == speed["layout"]
    assert plan.tokens_per_s.value == pytest.approx(speed["tokens_per_s"]["value"])


@settings(max_examples=25)
@given(
    st.sampled_from(["megatron", "torchtitan", "isocost"]),
    st.sampled_from([8, 24, 64]),
    st.fixed_dictionaries(
        {},
        optional={
            "tp": st.sampled_from([1, 2, 3, 8]),
            "pp": st.sampled_from([1, 2, 3]),
            "cp": st.sampled_from([1, 2]),
            "micro_batch": st.sampled_from([1, 3, 4]),
            "virtual_stages": st.sampled_from([1, 2]),
            "sharding": st.sampled_from(["none", "zero1", "zero3"]),
            "recompute": st.sampled_from(["none", "full"]),
        },
    ).filter(bool),
)
def test_the_search_under_a_layout_agrees_with_the_exhaustive_one(stack, gpus, layout):
    shape, setup = make_shape(2048, 24), make_setup(stack=stack)
    found = fastest_as_given(stack_shapes([shape]), gpus, 192, 4096, setup, layout)
    try:
        speed = predict_speed(shape, 4096, gpus, 192, setup, layout)
        expected = speed.tokens_per_s.value if speed.fits else 0
    except IsocostError:
        expected = 0
    assert found.tokens_per_s[0] == pytest.approx(expected)


def test_part_of_a_layout_constrains_the_search_over_shapes():
    plan = isocost.plan(budget="50k", tp=4, pp=3, gpus=100)
    assert (plan.layout.tp, plan.layout.pp) == (4, 3) and plan.gpus <= 100
    assert 0.9 * 50_000 < plan.cost.value <= 50_000


def test_gpus_are_a_limit_and_exact_gpus_a_count():
    small = {"model": "1024x16", "tokens": "5B"}
    assert isocost.plan(**small, gpus=512).gpus < 512
    assert isocost.plan(**small, exact_gpus=512).gpus == 512
    assert isocost.plan(**small, exact_gpus=12).gpus == 12


def test_the_default_deadline_does_not_refuse_an_exact_run():
    assert isocost.plan(**MODEL, tokens="4T", exact_gpus=8).hours.value > 365 * 24


def test_only_stacks_that_have_the_layout_compete():
    plan = isocost.plan(**RUN, cp=2, exact_gpus=64)
    assert {it.stack for it in plan.stack_prices} == {"megatron", "torchtitan"}
    assert all(it.layout.cp == 2 for it in plan.stack_prices)


def test_exports_keep_the_layout(tmp_path):
    plan = isocost.plan(**RUN, **LAYOUT, export=tmp_path)
    script = (tmp_path / "megatron.sh").read_text()
    assert "--tensor-model-parallel-size 2" in script
    assert "--pipeline-model-parallel-size 4" in script and "--micro-batch-size 2" in script
    for price in plan.exported_prices:
        assert {name: getattr(price.layout, name) for name in LAYOUT} == LAYOUT


# Phases


def test_the_phases_sum_to_the_bill_and_its_interval(phased):
    assert [it.name for it in phased.phases] == ["main", "long", "anneal"]
    assert [it.loss_modelled for it in phased.phases] == [True, False, False]
    for figure, end in product(("hours", "training_cost"), ("value", "low", "high")):
        parts = sum(getattr(getattr(it, figure), end) for it in phased.phases)
        assert parts == pytest.approx(getattr(getattr(phased, figure), end))
    assert sum(phased.hours_by_part.values()) == pytest.approx(phased.hours.value)
    assert [(it.tokens, it.context) for it in phased.config.phases] == [
        (it.tokens, it.context) for it in phased.phases
    ]
    assert json.dumps(phased.to_dict()) and isocost.report(phased)


def test_a_phase_costs_what_it_would_alone(phased):
    long = phased.phases[1]
    run = {"context": 131_072, "global_batch": long.global_batch, "stack": phased.stack}
    alone = isocost.plan(**MODEL, tokens="50B", exact_gpus=128, **run)
    assert alone.layout == long.layout != phased.layout
    assert alone.training_cost.value == pytest.approx(long.training_cost.value, rel=1e-3)
    assert alone.phases == ()


@pytest.mark.parametrize("goal", [{"budget": "300k"}, {"gpus": 64, "deadline": "6w"}])
def test_a_budget_or_deadline_covers_every_phase(goal):
    alone = isocost.plan(**MODEL, **goal)
    plan = isocost.plan(**MODEL, **goal, phase=["auto", "50B@64k"])
    assert plan.tokens < alone.tokens - 50e9
    assert plan.cost.value == pytest.approx(alone.cost.value, rel=0.025)
    assert plan.cost.value <= (plan.request.budget or np.inf)
    assert plan.hours.value <= plan.request.most_hours


def test_phases_follow_a_run_that_the_goal_sizes():
    searched = isocost.plan(budget="20k", phase="2B@32k", stack="megatron")
    assert [it.context for it in searched.phases] == [4096, 32_768]
    assert 19_000 < searched.cost.value <= 20_000
    assert isocost.plan(**RUN, phase="2B@32k").tokens == pytest.approx(200e9, rel=1e-3)


@pytest.mark.parametrize(
    "typed",
    [
        "long=100B@131072 cp=8 global_batch=64",
        " long = 100 b @ 128K, CP=8, global-batch = 64",
        "long=100,000,000,000@131,072,cp=8,global_batch=64",
        "1e11@128k cp=8 global_batch=64 name=long",
        {"Name": "long", "tokens": 1e11, "context": "128k", "cp": 8, "global-batch": 64},
    ],
)
def test_a_phase_is_read_however_it_is_typed(typed):
    _, (_, phase) = read_phases({"budget": "1M", "phase": [typed]})
    assert phase == PhaseRequest(
        name="long", tokens=1e11, context=131_072, global_batch=64, layout={"cp": 8}
    )


def test_phases_in_a_file_and_on_the_command_line_agree(phased, cli, tmp_path):
    file = tmp_path / "plan.toml"
    file.write_text(
        'model = "4096x32"\nkv_heads = 8\nexact_gpus = 128\n'
        '[[phases]]\ntokens = "1T"\ncontext = 4096\n'
        '[[phases]]\nname = "long"\ntokens = 50e9\ncontext = 131072\n'
        '[[phases]]\nname = "anneal"\ntokens = "20B"\ncontext = 4096\n'
    )
    flags = " ".join(f"--phase {each}" for each in PHASES)
    typed = cli(f"plan --model 4096x32 --kv-heads 8 --exact-gpus 128 {flags} --json").json
    assert cli("plan", file, "--json").json["phases"] == typed["phases"]
    assert typed["phases"] == phased.to_dict()["phases"]


# Checkpoints


def test_a_continued_run_has_the_loss_of_both_and_the_cost_of_one():
    fixed = {**MODEL, "global_batch": 1024, "exact_gpus": 64}
    continued = isocost.plan(**fixed, tokens="200B", checkpoint_tokens="800B")
    assert continued.cost == isocost.plan(**fixed, tokens="200B").cost
    whole = isocost.plan(**fixed, tokens="1T")
    assert continued.loss.value == pytest.approx(whole.loss.value, rel=1e-3)
    aimed = isocost.plan(**fixed, target_loss=continued.loss.value, checkpoint_tokens="800B")
    assert aimed.tokens == pytest.approx(200e9, rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"from_checkpoint": True},
        {"checkpoint_tokens": "2T", "context": 131_072},
        {"checkpoint_tokens": "2T@2048"},
        {"checkpoint_tokens": "2T", "unique_tokens": "50B"},
    ],
)
def test_a_checkpoint_that_the_law_cannot_follow_gets_no_loss(options):
    plan = isocost.plan(**RUN, **options)
    assert plan.loss is None and plan.loss_notes and plan.best_for_same_loss is None
    with pytest.raises(InputError, match="No loss can be aimed at"):
        isocost.plan(**MODEL, target_loss=2.1, **options)


# Mistakes


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--gpus 256", "--deadline 6w"),
        ("--deadline 6w", "--gpus"),
        ("--gpus 8 --deadline 6w --soonest", "something to reach"),
        ("--gpus 8 --deadline 1min", "--deadline"),
        ("--budget 1M --gpus 8 --exact-gpus 8", "Give one of them"),
        ("--budget 1M --tp 8 --pp 4 --gpus 16", "takes 32 GPUs"),
        ("--budget 1M --tp 8 --exact-gpus 20", "cannot make 20"),
        ("--budget 1M --tp 0", "--tp"),
        ("--budget 1M --exact-gpus 1B", "at most"),
        ("RUN --tp 3", "tp cannot be 3"),
        ("RUN --ep 8", "ep cannot be 8"),
        ("RUN --cp 2 --stack isocost", "cp cannot be 2"),
        ("RUN --dp 8 --global-batch 100", "divide the global batch"),
        ("RUN --dp 8 --sharding none", "does not fit"),
        ("RUN --dp 8 --tp 1 --pp 1 --cp 1 --sharding none --recompute none --micro-batch 1", "GB"),
        ("RUN --exact-gpus 8 --deadline 1d", "--exact-gpus"),
        ("RUN --gpus 8 --phase long=1B@4096k", "'long'"),
        ("RUN --phase 131072@100B", "context"),
        ("RUN --phase 100@131072", "another unit"),
        ("RUN --phase 100B:131072", "TOKENS@CONTEXT"),
        ("RUN --phase anneal", "TOKENS@CONTEXT"),
        ("RUN --phase 1B --phase auto", "only the first"),
        ("RUN --phase 1B,lr=3", "Unknown setting"),
        ("RUN --phase 1B --export FOLDER", "one phase"),
        ("RUN --from-checkpoint --export FOLDER", "from scratch"),
        ("RUN --checkpoint-tokens 5000", "not steps"),
        ("--phase 1T@4096", "--model"),
        ("--model 4096x32 --phase 1T@4096 --context 8192", "first phase"),
        ("--budget 1M --checkpoint-tokens 1T", "--model"),
        ("--model 4096x32 --checkpoint-tokens 1T --target-loss 2.5", "already"),
    ],
)
def test_a_mistake_is_refused_with_its_reason(cli, tmp_path, flags, phrase):
    folder = tmp_path / "launch"
    flags = flags.replace("RUN", "--model 4096x32 --kv-heads 8 --tokens 200B")
    outcome = cli("plan", flags.removesuffix("FOLDER"), *[folder] * flags.endswith("FOLDER"))
    assert outcome.refused(phrase), outcome.err
    assert not folder.exists()


def test_a_lone_phase_under_a_budget_says_that_it_is_the_whole_run():
    plan = isocost.plan(**MODEL, budget="1M", phase="20B@64k")
    assert plan.context == 65_536 and "phases_are_whole_run" in [it.code for it in plan.warnings]


def test_a_long_phase_after_a_searched_one_is_questioned():
    plan = isocost.plan(budget="5k", phase=[5e10], stack="megatron")
    assert "main_phase_is_short" in [it.code for it in plan.warnings]
    with pytest.raises(InputError, match="Phase 1 has no length"):
        isocost.plan(budget="5k", phase={"context": 131_072})


def test_too_short_a_time_on_owned_gpus_is_answered_in_minutes():
    with pytest.raises(NoAnswerError, match=r"works has `deadline='[\d.]+min'`"):
        isocost.plan(gpus=8, deadline="1min")


def test_a_budget_that_the_later_phases_use_up_is_refused():
    with pytest.raises(NoAnswerError, match="budget"):
        isocost.plan(**MODEL, budget="1k", phase=["auto", "100B@64k"])


# Against the best choice


@pytest.mark.parametrize("run", [RUN, {"model": "1024x16", "tokens": "100B", "serve": "100B"}])
def test_a_named_model_is_shown_against_the_best_plan_for_its_loss(run):
    plan = isocost.plan(**run)
    rival = plan.best_for_same_loss
    goal = {"target_loss": plan.loss.value, "gpu": "h100", "serve": run.get("serve")}
    full = isocost.plan(**goal, architecture="dense")
    assert rival.loss == pytest.approx(plan.loss.value, abs=1e-3)
    assert rival.cost <= plan.cost.value * (1 + 1e-9)
    assert rival.cost == pytest.approx(full.cost.value, rel=0.05)
    assert plan.best_moe.cost.value == pytest.approx(full.best_moe.cost.value, rel=0.05)
    assert full.best_for_same_loss is None and full.regret is None and plan.regret is None


def test_regret_is_a_small_share_that_grows_past_the_evidence():
    near, far = (
        isocost.plan(law="besiroglu", budget=it, deadline="1mo").regret for it in ("3k", "3M")
    )
    assert 0 <= near.low <= near.value < near.high < far.high < 0.5


def test_regret_is_least_where_the_runs_pin_the_law():
    def regret(noise):
        rng = np.random.default_rng(0)
        runs = pd.DataFrame(
            {"params": n, "tokens": d, "loss": 1.8 + 480 / n**0.35 + 2100 / d**0.37}
            for n, d in product(5e7 * 2 ** np.arange(6), 1e9 * 2 ** np.arange(6))
        )
        runs["loss"] *= np.exp(noise * rng.standard_normal(len(runs)))
        return isocost.plan(runs, budget="2k", deadline="1mo", stack="megatron").regret.high

    assert regret(0.0005) < regret(0.02)


def test_a_law_without_uncertainty_has_no_regret():
    assert isocost.plan(budget="5k", law="rule-of-20").regret is None
