import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isocost
from isocost.planning.overheads import Stretch, fitted_gap

RUN = {"model": "4096x32", "tokens": "1T", "gpus": 256, "soonest": True, "price": 2}


def span(estimate):
    return estimate.high / estimate.low


@pytest.fixture(scope="module")
def plan():
    return isocost.plan(**RUN)


def profile_of(tmp_path, *stacks):
    table = tmp_path / "speeds.csv"
    rows = (f"2048,16,4096,64,8,h100,{stack},350000\n" for stack in stacks)
    table.write_text(
        "width,layers,context,global_batch,gpus,gpu,stack,tokens_per_s\n" + "".join(rows)
    )
    return isocost.calibrate(table, output=tmp_path / "profile.json")


def test_the_expected_bill_is_the_tuned_one_and_two_gaps(plan):
    parts, gap = plan.hours_by_part, fitted_gap()
    assert sum(parts.values()) == pytest.approx(plan.hours.value)
    beyond = parts["shortfall"] + parts["lost time"]
    assert plan.tuned_hours.value + beyond == pytest.approx(plan.hours.value)
    assert plan.tuned_cost.value == pytest.approx(plan.tuned_hours.value * plan.gpus * 2)
    working = plan.hours.value - parts["start-up"]
    assert working / parts["steps"] == pytest.approx(math.exp(gap.shortfall + gap.lost_time))
    assert span(plan.training_cost) > 1.3 * span(plan.tuned_cost)
    worth = sum(saving.dollars for saving in plan.savings)
    assert worth == pytest.approx(plan.training_cost.value - plan.tuned_cost.value)


def test_a_stated_goodput_replaces_lost_time_and_leaves_the_shortfall(plan):
    stated = isocost.plan(**RUN, goodput=0.9)
    parts = stated.hours_by_part
    usual_speed = parts["steps"] * math.exp(fitted_gap().shortfall)
    assert usual_speed / (stated.hours.value - parts["start-up"]) == pytest.approx(0.9)
    assert stated.tuned_cost == plan.tuned_cost
    assert span(stated.tuned_cost) < span(stated.training_cost) < span(plan.training_cost)


def test_failures_and_preemption_outlast_a_stated_goodput():
    on_demand, spot = (isocost.plan(**RUN, goodput=0.9, spot=it) for it in (False, True))
    assert spot.training_cost.value > 1.05 * on_demand.training_cost.value
    huge = isocost.plan(model="16384x128", tokens="10T", gpus=16_384, soonest=True, goodput=0.99)
    assert huge.hours_by_part["interruptions"] > 0.05 * huge.hours_by_part["steps"]
    assert huge.hours_by_part["lost time"] == 0
    assert any("leave less than `goodput=0.99`" in said for said in huge.assumptions)


@pytest.mark.parametrize("goodput", ["95", "0.01"])
def test_a_goodput_that_is_no_share_is_refused(cli, goodput):
    assert cli(f"plan --budget 1k --goodput {goodput}").refused("--goodput", "0.95")


@pytest.mark.parametrize("stack", ["torchtitan", "deepspeed", "isocost"])
def test_a_profile_removes_the_shortfall_and_settles_the_stack(tmp_path, stack):
    measured = isocost.plan(**RUN, profile=profile_of(tmp_path, stack))
    assert measured.stack == stack
    assert measured.hours_by_part["shortfall"] == 0 < measured.hours_by_part["lost time"]


def test_a_profile_of_another_gpu_removes_nothing(tmp_path):
    elsewhere = isocost.plan(**RUN, gpu="a100", profile=profile_of(tmp_path, "isocost"))
    assert elsewhere.training_cost == isocost.plan(**RUN, gpu="a100").training_cost


def test_a_cpu_has_no_gap_and_one_stack():
    plan = isocost.plan("example:ladder", model="96x3", tokens="9M", gpu="cpu", price=0.1)
    assert plan.training_cost == plan.tuned_cost and not plan.savings
    assert [each.stack for each in plan.stack_prices] == ["isocost"]


def test_a_small_job_has_a_small_gap_but_a_long_one_on_one_node_does_not(plan):
    short, long = (isocost.plan(model="2048x16", tokens=it, gpus=8) for it in ("20B", "2T"))
    assert 1 < short.cost.value / short.tuned_cost.value < 1.2
    assert long.cost.value / long.tuned_cost.value == pytest.approx(
        plan.cost.value / plan.tuned_cost.value, rel=0.02
    )


@given(st.integers(1, 100), st.floats(0.01, 1e4), st.floats(0, 1), st.floats(0, 1))
def test_the_hours_that_a_budget_buys_are_the_hours_billed(gpus, hours, small, more):
    stretch = Stretch(gpus, small, small + more)
    assert stretch.undone(stretch.applied(hours)) == pytest.approx(hours)


@pytest.mark.parametrize("budget", [500, 8e3, 3e5])
def test_limits_are_met_on_the_expected_bill(budget):
    plan = isocost.plan(budget=budget, deadline="3w")
    assert plan.tuned_cost.value < 0.95 * budget < plan.cost.value <= budget
    safe = isocost.plan(budget=budget, deadline="3w", confidence=0.9)
    assert 0.9 <= safe.chance_of_budget < 0.95 and safe.chance_of_deadline >= 0.9


@pytest.mark.parametrize(
    "request_", [RUN, {"target_loss": 2.3, "gpu": "h100"}, {"target_loss": 4.2, "gpu": "a100"}]
)
def test_no_single_stack_beats_the_search_over_all(request_):
    measure = "hours" if "soonest" in request_ else "cost"
    found = getattr(isocost.plan(**request_), measure).value
    for stack in ("megatron", "torchtitan", "isocost"):
        assert found <= 1.025 * getattr(isocost.plan(**request_, stack=stack), measure).value


def test_the_same_run_is_priced_on_each_stack(plan):
    prices = {each.stack: each for each in plan.stack_prices}
    assert prices.keys() == {"megatron", "torchtitan", "isocost"}
    assert prices[plan.stack].training_cost.value == pytest.approx(plan.training_cost.value)
    assert {each.layout.gpus for each in prices.values()} == {plan.gpus}
    chosen = isocost.plan(**RUN, stack="deepspeed")
    assert {each.stack for each in chosen.stack_prices} == {"deepspeed", "isocost"}


def test_software_flags_reach_our_own_trainers_file_whichever_stack_wins(tmp_path):
    isocost.plan(budget="20k", optimizer="muon", export=tmp_path)
    assert "muon" in (tmp_path / "run.toml").read_text().split("\n[", 1)[1]
    assert (tmp_path / "megatron.sh").exists()


@pytest.mark.parametrize("budget", [1, 30, 1e3, 1e6])
def test_a_proposed_model_is_what_a_team_would_build(budget):
    plan = isocost.plan(budget=budget)
    assert plan.context == 4096
    assert all(it.shape.kv_heads < it.shape.heads for it in plan.alternatives.by_shape)


@pytest.mark.parametrize(
    "sizes",
    [
        {"kv_heads": 4},
        {"heads": 32},
        {"ffn": 8192},
        {"head_dim": 256},
        {"heads": 32, "kv_heads": 32, "head_dim": 128},
    ],
)
def test_shape_flags_constrain_the_search(sizes):
    dense = {"budget": "10k", "architecture": "dense"}
    plan = isocost.plan(**dense, **sizes)
    assert {name: getattr(plan.shape, name) for name in sizes} == sizes
    assert plan.loss.value == pytest.approx(isocost.plan(**dense).loss.value, rel=0.01)


def test_sizes_that_contradict_each_other_are_refused(cli):
    assert cli("plan --budget 1k --heads 12 --kv-heads 8").refused("--heads 12", "--kv-heads 8")


def test_a_long_context_is_priced_with_context_parallelism(data):
    plan = isocost.plan(model=data / "faults/llama3-70b.json", tokens="100B", context=131_072)
    assert plan.tuned_cost.value < 300_000 and plan.layout.cp > 1


def test_llama_3_405b_as_it_was_run(data):
    plan = isocost.plan(
        model=data / "faults/llama3-405b.json", tokens="15.6T", context=8192, gpus=16_384, price=1
    )
    assert plan.training_cost.low < 30.84e6 < plan.training_cost.high


@pytest.mark.parametrize("timed_experts", [1, 64])
def test_only_timed_mixtures_lift_a_mixtures_allowance_for_slow_steps(timed_experts):
    sizes = {"width": 2048, "layers": 16, "experts": timed_experts, "top_k": min(timed_experts, 2)}
    row = pd.DataFrame([sizes | {"gpu": "h100", "gpus": 16, "global_batch": 512}])
    speed = isocost.speed(table=row, stack="megatron").rows[0].tokens_per_s.value
    profile = isocost.calibrate(row.assign(tokens_per_s=speed), stack="megatron")
    mixture, dense = (
        isocost.plan(budget="200k", profile=profile, architecture=it).hours_by_part["shortfall"]
        for it in ("moe", "dense")
    )
    assert dense == 0
    assert (mixture > 0) == (timed_experts == 1)
