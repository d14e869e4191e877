import json
import re
import shlex
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import isocost
from isocost.laws.published import load_law
from isocost.laws.rates.law import STEP_LAW
from isocost.laws.shape_effect import pooled_gap
from isocost.planning.costing import CostedCandidates
from isocost.planning.loss_model import LossModel
from isocost.planning.options import make_search_space
from isocost.planning.overheads import estimate_overheads
from isocost.planning.request import Request
from isocost.planning.search import Search
from isocost.planning.search_space import gpu_counts

WIDE_OR_DEEP = ["1024x32x2688", "1536x12x5120", "2048x8x5376"]


@pytest.fixture(scope="module")
def plan():
    request = {"budget": "200k", "gpu": "h100", "price": 2.5, "deadline": "3w", "serve": "1T"}
    return isocost.plan(**request, architecture="dense")


def test_the_bill_adds_up(plan):
    assert plan.cost.value == pytest.approx(plan.training_cost.value + plan.serving_cost.value)
    assert plan.training_cost.value == pytest.approx(plan.hours.value * plan.gpus * 2.5)
    assert plan.serving_cost.value == pytest.approx(1e12 * plan.serving.dollars_per_token)
    assert sum(plan.hours_by_part.values()) == pytest.approx(plan.hours.value)
    assert plan.tokens == plan.training.steps * plan.training.batch_tokens
    assert plan.cost.low < plan.cost.value < plan.cost.high
    assert 0.3 < plan.chance_of_budget < 0.8


def test_speed_and_predict_give_the_plans_own_figures(plan, cli):
    (row, *_) = cli(*shlex.split(plan.speed_command)[1:], "--json").json["rows"]
    assert row["tokens_per_s"] == pytest.approx(vars(plan.tokens_per_s))
    assert row["memory_gb"] == pytest.approx(plan.memory_gb)
    (exact,) = isocost.predict("consensus", **plan.loss_basis).predictions
    assert exact.loss.value == pytest.approx(plan.loss.value, rel=1e-9)
    (plain,) = isocost.predict("consensus", params=plan.params, tokens=plan.tokens).predictions
    assert plain.loss.value == pytest.approx(plan.loss.value, rel=0.005)


def test_alternatives_reach_the_same_loss_for_no_less(plan):
    alternatives = plan.alternatives
    for option in (*alternatives.runners_up, alternatives.rule_of_20.real):
        assert option.loss == pytest.approx(plan.loss.value, abs=1e-4)
        assert option.cost > 0.99 * plan.cost.value
    assert alternatives.rule_of_20.tokens / alternatives.rule_of_20.params == pytest.approx(
        20, rel=0.2
    )
    assert alternatives.break_even.served_tokens < 1e12
    for sooner, later in pairwise(alternatives.cost_against_time):
        assert sooner.hours < later.hours and sooner.cost > later.cost
    for cheaper, dearer in pairwise(alternatives.cost_against_loss):
        assert cheaper.cost < dearer.cost and cheaper.loss > dearer.loss


@settings(max_examples=8)
@given(st.floats(2, 8), st.sampled_from([None, "3w"]), st.sampled_from(["h100", "a100", "b200"]))
def test_a_plan_keeps_its_limits_and_spends_its_budget(log_budget, deadline, gpu):
    plan = isocost.plan(budget=10**log_budget, deadline=deadline, gpu=gpu)
    assert plan.cost.value <= 10**log_budget
    assert plan.cost.value >= 0.9 * 10**log_budget or "of the budget" in plan.warnings[-1]
    assert plan.hours.value <= (504 if deadline else 2160)
    assert plan.memory_gb <= plan.setup.gpu.memory_gb
    assert 32 <= plan.shape.width / plan.shape.layers <= 256 and plan.shape.layers >= 4
    assert plan.training.batch_tokens <= 4 * plan.training.best_batch_tokens


def test_more_money_never_gives_a_worse_loss():
    losses = [isocost.plan(budget=b).loss.value for b in (1e3, 1.01e3, 1.1e3, 2e3, 1e5, 1.02e5)]
    assert losses == sorted(losses, reverse=True)


def test_more_serving_never_gives_a_larger_model():
    sizes = [
        isocost.plan(law="besiroglu", target_loss=2.2, gpu="h100", serve=n).params
        for n in (0, 1e10, 1e11, 1e13)
    ]
    assert sizes == sorted(sizes, reverse=True) and sizes[-1] < sizes[0] / 2


def test_a_larger_embedding_buys_no_loss():
    embeddings = [
        {"vocab": 32_000, "tied": True},
        {"vocab": 32_000},
        {"vocab": 256_000},
    ]
    losses = [isocost.plan(budget=300, **each).loss.value for each in embeddings]
    assert losses == sorted(losses)


@pytest.mark.parametrize(
    "request_",
    [
        Request(budget=300, most_gpus=8),
        Request(target_loss=2.7, deadline_hours=4, most_gpus=16),
        Request(target_loss=2.6, served_tokens=1e10, most_gpus=4),
        Request(budget=300, most_gpus=8, architecture="moe"),
        Request(target_loss=2.5, served_tokens=1e10, most_gpus=4, architecture="moe"),
    ],
)
def test_the_search_equals_brute_force(request_):
    lattice = make_search_space(LossModel(load_law("besiroglu"), STEP_LAW), {}, request_)
    active, most = lattice.shapes.active_params, 4e9 if request_.architecture == "dense" else 8e8
    kept = lattice.has_architecture(request_.architecture) & (active > 2e8) & (active < most)
    space = replace(lattice, shapes=lattice.shapes.kept(kept), clusters=lattice.clusters[:1])
    every = product(
        range(len(space.shapes)), gpu_counts(request_.most_gpus, 8), 2.0 ** np.arange(5, 10)
    )
    shape, gpus, batch = np.array(list(every)).T
    brute = CostedCandidates(space, space.candidates(0, shape.astype(int), gpus, batch), request_)
    found = Search(space).explore(request_)
    assert found.objective[found.best] == pytest.approx(brute.objective[brute.best], rel=1e-9)


def test_wide_is_cheaper_than_deep_though_it_needs_more_tokens():
    plan = isocost.plan(target_loss=2.85, gpus=8, shapes=WIDE_OR_DEEP, tied=True, head_dim=64)
    by_name = {option.shape.name: option for option in plan.alternatives.by_shape}
    wide, deep = by_name["2048x8"], by_name["1024x32"]
    assert wide.cost < deep.cost and wide.tokens > deep.tokens


def test_the_shape_effect_spans_both_of_its_sources():
    gap = pooled_gap()
    assert gap.study < gap.pooled < gap.gemstones
    assert gap.gemstones < gap.pooled + 2 * gap.sd


def test_confidence_holds_back_a_reserve():
    plan = isocost.plan(budget="50k", deadline="1w", confidence=0.9)
    assert plan.cost.value < 45_000
    assert min(plan.chance_of_budget, plan.chance_of_deadline) >= 0.9


def test_hurry_and_spot_are_not_free():
    calm = isocost.plan(target_loss=2.2, price=2)
    soonest = isocost.plan(target_loss=2.2, price=2, soonest=True, gpus=1024)
    assert soonest.hours.value < calm.hours.value and soonest.cost.value > calm.cost.value
    assert isocost.plan(target_loss=2.2, price=2, spot=True).cost.value > calm.cost.value


def test_failures_grow_with_the_cluster(plan):
    small, large = (estimate_overheads(7e10, gpus, plan.setup.gpu) for gpus in (64, 16_384))
    assert small.interruption_share < 0.01 < 0.05 < large.interruption_share < 0.2


def test_the_cheaper_of_several_gpus_wins():
    assert isocost.plan(budget="1k", gpu=["h100", "a100"], price=[9, 0.5]).gpu.startswith("a100")
    assert isocost.plan(budget="1k", gpu="h100,a100", price="1,9").gpu.startswith("h100")


def test_a_chosen_model_is_priced_as_it_is():
    plan = isocost.plan(model="4096x32", ffn=11008, vocab=32_000, tokens="1T", gpus=256)
    assert plan.params == 6_738_415_616
    assert plan.tokens == pytest.approx(1e12, rel=1e-4)
    assert 17_000 < plan.tuned_hours.value * plan.gpus < 35_000


def test_flops_and_rules_are_priced_too():
    assert isocost.plan(flops=1e22, gpu="h100").flops == pytest.approx(1e22, rel=1e-3)
    plan = isocost.plan(budget="50k", law="rule-of-20")
    assert plan.loss is None and plan.tokens / plan.params == pytest.approx(20, rel=0.15)


def test_serving_limits_and_size_limits_bind():
    assert isocost.plan(budget="50k", max_params="1B").params <= 1e9
    assert isocost.plan(budget="50k", serving_memory_gb=8).serving.memory_gb <= 8
    assert isocost.plan(budget="50k", latency_ms=5).serving.ms_per_token <= 5


@pytest.mark.parametrize(
    ("request_", "binding"),
    [
        ("--target-loss 2.1 --budget 1k", "--budget 1k"),
        ("--target-loss 2.1 --gpus 8 --deadline 1w", "--deadline 7d and --gpus 8"),
        ("--model 8192x80 --budget 10k --gpus 2", "--gpus 2"),
        ("--budget 0.01", "--budget 0.01"),
        ("--budget 1k --deadline 1min", "--deadline 1min"),
        ("--target-loss 2.5 --budget 50 --confidence 0.9", "--budget 50"),
        ("--law rule-of-20 --budget 200k --gpu 4090 --gpus 2 --stack isocost", "--gpus 2"),
    ],
)
def test_each_remedy_for_an_impossible_request_works(cli, request_, binding):
    refusal = cli(f"plan {request_}")
    assert refusal.refused(f"within {binding}.")
    remedies = re.findall(r"(--[a-z-]+) (\S+?)[,.]\s", refusal.err.split("works has")[1])
    assert remedies
    for name, value in remedies:
        asked = re.sub(rf"{name} \S+", f"{name} {value}", request_)
        assert cli(f"plan {asked}").status == 0


def test_a_reserve_that_is_out_of_reach_is_named(cli):
    refusal = cli("plan --target-loss 2.5 --budget 400 --confidence 0.99")
    assert refusal.refused("--confidence 0.99", "no --confidence")


def test_a_run_that_fits_no_layout_blames_memory(cli):
    request = "plan --model 4096x32 --tokens 1B --gpu t4 --price 1 --context 1000000"
    assert cli(f"{request} --stack isocost").refused("memory", "--context")


def test_the_largest_budgets_are_spent_too():
    assert isocost.plan(budget="100M").cost.value > 90e6


def test_half_a_node_at_hand_is_used_and_unspent_money_is_explained():
    plan = isocost.plan(budget="50k", gpus=12, deadline="1w")
    assert plan.gpus == 12
    assert "7 days, on 12 GPUs" in plan.warnings[-1]


def test_money_is_not_spent_on_a_corpus_that_is_used_up():
    plan = isocost.plan(budget="200k", unique_tokens="1B")
    endless = isocost.plan(flops=1e26, unique_tokens="1B")
    assert plan.cost.value < 2000 and plan.loss.value < 1.0011 * endless.loss.value
    assert plan.epochs <= 16 and "used up" in plan.warnings[-1]
    assert "used up" in isocost.plan(budget="1M", unique_tokens="10B", max_params="1B").warnings[-1]


def test_width_and_depth_do_not_make_up_for_a_small_corpus():
    assert isocost.plan(budget="200k", unique_tokens="1B", law="gemstones").params < 5e9


def test_flops_choose_the_best_model_that_is_allowed():
    # The larger is nearer the textbook size, but so flat that it learns less.
    assert isocost.plan(flops=1e20, shapes=["1024x32", "6144x1"]).shape.name == "1024x32"
    served = isocost.plan(flops=1e22, serve="100B", serving_memory_gb=8)
    assert served.serving.memory_gb <= 8
    assert served.flops + 2e11 * served.params == pytest.approx(1e22, rel=1e-3)
    assert isocost.plan(flops=1e20, law="kaplan", gpu="h100").flops == pytest.approx(1e20, rel=1e-3)


def test_several_shapes_can_be_priced_for_one_length():
    assert isocost.plan(tokens="8B", shapes=WIDE_OR_DEEP[::2], tied=True).shape.name == "2048x8"


def test_a_loss_that_differs_from_the_laws_is_explained():
    plan = isocost.plan(model="4096x2", budget="1k")
    (plain,) = isocost.predict("consensus", params=plan.params, tokens=plan.tokens).predictions
    assert any(f"the law gives {plain.loss.value:.4f}" in said for said in plan.assumptions)
    assert "ratio of 2048 is outside" in plan.warnings[0]


def test_a_request_in_toml_with_a_flag_on_top(cli, tmp_path):
    request = tmp_path / "plan.toml"
    request.write_text(
        'Budget = "$2k"\ndeadline = "2d"\ngpu = ["h100"]\nprice = 2.5\ntied = true\n'
    )
    from_file = cli("plan", request, "--budget 1k --json").json
    from_flags = cli("plan --budget 1k --deadline 2d --gpu h100 --price 2.5 --tied --json").json
    assert from_file | {"command": ""} == from_flags | {"command": ""}
    request.write_text("budjet = 1000\n")
    assert cli("plan", request).refused("Did you mean budget")


def test_exports_hold_the_planned_model_and_are_priced(tmp_path):
    plan = isocost.plan(budget="20k", stack="megatron", export=tmp_path)
    assert isocost.count(tmp_path / "config.json").params.total == plan.params
    prices = {each.stack: each.training_cost.value for each in plan.exported_prices}
    assert prices.keys() == {"isocost", "megatron", "torchtitan"}
    assert prices["megatron"] == pytest.approx(plan.training_cost.value)
    json.dumps(plan.to_dict(), allow_nan=False)


def test_a_plan_from_real_runs(cli, data):
    runs = data / "loss-extra/chinchilla-240.csv"
    plan = cli("plan", runs, "--budget 200k --gpu h100 --price 2.50 --json").json
    assert 15e9 < plan["params"] < 60e9
    assert plan["loss"]["low"] < plan["loss"]["value"] < plan["loss"]["high"]
    assert 180_000 <= plan["cost"]["value"] <= 200_000


@pytest.mark.parametrize("name", ["five-runs.csv", "one-ratio.csv"])
def test_runs_that_cannot_tell_the_best_size_give_no_plan(cli, data, name):
    assert cli("plan", data / "awkward" / name, "--flops 1e23").refused("best size")


def test_the_isoflop_route_on_llama_3(data):
    plan = isocost.plan(data / "loss/llama3.csv", route="isoflop", flops=3.8e25)
    assert plan.tokens == pytest.approx(16e12, rel=0.1)


def test_matching_another_run_is_surer_than_hitting_its_loss():
    matched = isocost.plan(as_good_as="7B on 1T", gpu="h100")
    absolute = isocost.plan(target_loss=matched.request.target_loss, gpu="h100")
    assert matched.cost.value == absolute.cost.value
    assert matched.cost.high < absolute.cost.high


def test_named_shapes_take_the_vocabulary_of_the_runs():
    plan = isocost.plan("example:ladder", model="96x3", tokens="9M", gpu="cpu", price=0.1)
    assert (plan.shape.vocab, plan.shape.tied) == (256, True)


def test_serving_does_not_get_the_spot_price():
    plan = isocost.plan(model="2048x16", tokens="40B", serve="1T", spot=True, price=1)
    assert plan.price == 1 and plan.serving.price == plan.setup.gpu.price
    assert plan.serving_cost.value == pytest.approx(1e12 * plan.serving.dollars_per_token)
