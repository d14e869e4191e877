"""Plans over mixtures of experts, and a plan's charts beside its own figures."""

import shlex
from itertools import pairwise

import numpy as np
import pytest

import isocost
from isocost.laws.published import DEFAULT_LAW, load_law
from isocost.laws.rates.law import STEP_LAW
from isocost.planning import cache
from isocost.planning.lattice import shape_lattice
from isocost.planning.loss_model import LossModel

REQUEST = {"budget": "200k", "serve": "100B", "deadline": "6w"}
CORPUS = {"budget": "200k", "unique_tokens": "100B", "architecture": "dense"}


@pytest.fixture(scope="module")
def plan():
    return isocost.plan(**REQUEST)


def layers(plan, chart):
    return next(iter(isocost.report(plan).charts[chart].views.values())).layers


def marked(plan, chart):
    return next(
        it for it in layers(plan, chart) if list(getattr(it, "labels", ())) == ["this plan"]
    )


def test_every_mixture_searched_is_one_that_a_team_would_train():
    law = load_law(DEFAULT_LAW)
    table = shape_lattice(LossModel(law, STEP_LAW), {})
    mixtures = table.kept((table.arrays.experts > 1) & (table.arrays.width >= 256))
    shapes = mixtures.arrays
    assert set(shapes.top_k) == {6, 8} and set(shapes.shared_ffn / shapes.ffn) == {0, 1}
    assert np.all((shapes.ffn >= 0.2 * shapes.width) & (shapes.ffn <= 0.6 * shapes.width))
    assert not np.any(table.arrays.ffn % 8) and not np.any(shapes.experts % 8)
    assert (
        0.9 * law.most_sparsity < max(mixtures.params / mixtures.active_params) <= law.most_sparsity
    )
    for index in range(0, len(mixtures), 97):
        assert mixtures[index].total_params == mixtures.params[index]


def test_both_architectures_answer_the_same_request(plan):
    dense = isocost.plan(**REQUEST, architecture="dense")
    assert plan.params > plan.active_params and dense.params == dense.active_params
    for own, best in ((plan, plan.best_moe), (dense, plan.best_dense), (plan, dense.best_moe)):
        assert (best.shape, best.tokens, best.loss) == (own.shape, own.tokens, own.loss)
        assert best.cost == own.cost and best.cost.value <= 200e3
    assert plan.flops == pytest.approx(6 * plan.active_params * plan.tokens)
    keys = {"params", "active_params", "tokens", "loss", "cost"}
    assert plan.to_dict()["best_moe"].keys() >= keys


def test_the_saving_is_what_two_plans_for_one_loss_differ_by(plan):
    goal = REQUEST | {"budget": None, "target_loss": plan.loss.value}
    dense = isocost.plan(**goal, architecture="dense")
    saving = plan.moe_saving
    assert saving.value == pytest.approx(1 - plan.cost.value / dense.cost.value, abs=0.02)
    assert 0 < saving.low < saving.value < saving.high < 1
    assert f"({saving.low:.0%} to {saving.high:.0%})" in str(plan)
    assert "gain from experts" in str(plan) and f"experts over {plan.layout.ep}" in str(plan)


def test_predict_and_speed_agree_with_a_planned_mixture(plan, cli):
    (exact,) = isocost.predict(DEFAULT_LAW, **plan.loss_basis).predictions
    assert exact.loss.value == pytest.approx(plan.loss.value, rel=1e-6)
    counts = {"params": plan.params, "active_params": plan.active_params, "tokens": plan.tokens}
    (plain,) = isocost.predict(DEFAULT_LAW, **counts).predictions
    assert plain.loss.value == pytest.approx(plan.loss.value, rel=0.003)
    (row, *_) = cli(*shlex.split(plan.speed_command)[1:], "--json").json["rows"]
    assert row["tokens_per_s"] == pytest.approx(vars(plan.tokens_per_s))


def test_a_mixtures_learning_rate_follows_all_of_its_parameters(plan):
    run = plan.shape.non_embedding_params, plan.tokens, plan.training.batch_tokens
    assert plan.training.learning_rate == pytest.approx(STEP_LAW.safe_learning_rate(*run), rel=0.01)


def test_flops_fall_with_sparsity_faster_than_dollars(plan):
    dense, *mixtures = plan.alternatives.cost_against_sparsity
    assert dense.shape.experts == 1 and len(mixtures) >= 4
    assert all(it.loss == pytest.approx(plan.loss.value, abs=1e-4) for it in (dense, *mixtures))
    assert min(it.cost for it in mixtures) == pytest.approx(plan.cost.value, rel=0.03)
    flops, dollars = (it for it in layers(plan, "sparsity") if it.name.startswith("in "))
    assert all(sparser < denser for denser, sparser in pairwise(flops.y))
    assert np.all(np.interp(dollars.x[1:], flops.x, flops.y) < dollars.y[1:])
    assert marked(plan, "sparsity").y == pytest.approx(1 - plan.moe_saving.value)


def test_a_cache_changes_no_answer(plan):
    isocost.plan(**REQUEST | {"budget": "230k"})
    warm = isocost.plan(**REQUEST).to_dict()
    cache._TABLES.clear()
    assert warm == isocost.plan(**REQUEST).to_dict() == plan.to_dict()


@pytest.mark.parametrize(("law", "is_mixture"), [("besiroglu", False), ("ludziejewski", True)])
def test_the_default_follows_what_the_law_has_seen(law, is_mixture):
    plan = isocost.plan(budget="3k", law=law)
    assert (plan.shape.experts > 1) == is_mixture and plan.best_moe and plan.best_dense
    assert plan.best_moe.params <= load_law(law).most_sparsity * plan.best_moe.active_params


@pytest.mark.parametrize(
    "goal",
    [
        {"as_good_as": "7B:1T", "soonest": True, "gpus": 128},
        {"gpus": 16, "deadline": "1w"},
        {"budget": "20k", "max_params": "8B", "confidence": 0.9},
        {"budget": "20k", "serving_memory_gb": 20, "phase": "long=1B@32k"},
    ],
)
def test_a_mixture_keeps_every_limit(goal):
    plan = isocost.plan(**goal, architecture="moe")
    request = plan.request
    assert plan.shape.experts > 1 and plan.memory_gb <= plan.setup.gpu.memory_gb
    assert plan.params <= (request.most_params or np.inf) and plan.gpus <= goal.get("gpus", 1e9)
    assert plan.hours.value <= request.most_hours and plan.cost.value <= (request.budget or np.inf)
    assert plan.serving is None or plan.serving.memory_gb <= 20 * (1 + 1e-9)
    assert plan.best_dense.cost.value > 0 and plan.moe_saving.low < plan.moe_saving.value < 0.9


@pytest.mark.parametrize(
    "sizes", [{"experts": 8}, {"top_k": 4, "shared_ffn": 0}, {"expert_ffn": 768, "dense_layers": 1}]
)
def test_mixture_options_fix_those_parts(sizes):
    shape = isocost.plan(budget="3k", law="besiroglu", **sizes).shape
    assert shape.top_k < shape.experts
    assert {name: getattr(shape, name.replace("expert_", "")) for name in sizes} == sizes


def test_a_limit_on_sparsity_binds_and_is_named(plan):
    capped = isocost.plan(**REQUEST, max_sparsity=12)
    assert 8 < capped.sparsity <= 12 and capped.loss.value > plan.loss.value
    assert "--max-sparsity allows" in str(capped) and "the evidence allows" in str(plan)


def test_memory_can_make_the_dense_model_the_better_one():
    plan = isocost.plan(budget="2k", gpu="4090", gpus=1)
    assert plan.sparsity == 1 and plan.best_moe.loss.value > plan.loss.value
    assert plan.moe_saving.value < 0 and "the dense model costs" in str(plan)


def test_a_stack_that_has_timed_no_mixture_does_not_win_where_memory_is_ample(plan):
    assert plan.stack == isocost.plan(budget="1k").stack == "megatron"


def test_contradictions_are_refused(cli):
    assert cli("plan --budget 3k --architecture dense --experts 64").refused("--experts")
    assert cli("plan --budget 3k --experts 4 --top-k 8").refused("--experts 4", "--top-k 8")
    assert cli("plan --model 1024x8 --tokens 1B --architecture moe").refused("--experts")
    assert cli("plan --budget 3k --max-sparsity 0.1").refused("--max-sparsity 10")
    assert cli("plan --flops 1e21 --law kaplan --architecture moe").refused("kaplan")


def test_flops_alone_give_a_dense_model_unless_a_mixture_is_asked_for():
    dense, sparse = (isocost.plan(flops=1e22, architecture=it) for it in (None, "moe"))
    capped = isocost.plan(flops=1e22, architecture="moe", max_params=sparse.params / 4)
    assert dense.sparsity == 1 < capped.sparsity < sparse.sparsity == sparse.law.most_sparsity
    assert dense.loss.value > capped.loss.value > sparse.loss.value
    assert capped.params == pytest.approx(sparse.params / 4)
    assert sparse.active_params == pytest.approx(sparse.best_size.value, rel=0.02)
    assert 6 * sparse.active_params * sparse.tokens == pytest.approx(1e22)


@pytest.mark.parametrize("request_", [REQUEST | {"architecture": "any"}, CORPUS])
def test_a_recommended_shape_typed_back_is_the_same_plan(request_):
    plan = isocost.plan(**request_)
    again = isocost.plan(**request_, model=f"{plan.shape.width} × {plan.shape.layers}")
    assert again.shape == plan.shape
    assert again.cost.value == pytest.approx(plan.cost.value, rel=0.02)
    assert again.loss.value == pytest.approx(plan.loss.value, abs=1e-3)


def test_the_first_chart_has_a_named_shape_at_its_true_cost():
    named = isocost.plan(**CORPUS, model="4096x32")
    best = isocost.plan(**CORPUS | {"budget": None}, target_loss=named.loss.value, gpu="h100")
    extra = named.cost.value / best.cost.value
    assert extra > 1.2 and 1 + marked(named, "valley").y == pytest.approx(extra, rel=0.03)


@pytest.mark.parametrize("request_", [CORPUS, REQUEST, {"flops": 1e23, "unique_tokens": "100B"}])
def test_the_loss_contours_agree_with_the_plan(request_):
    plan = isocost.plan(**request_)
    *others, own = (it for it in layers(plan, "plane") if it.name == "equal loss")
    assert float(own.label) == round(plan.loss.value, 2) and others

    def tokens_over_plans(contour):
        sizes, tokens = np.log(contour.x[::-1]), np.log(contour.y[::-1])
        return np.exp(np.interp(np.log(plan.active_params), sizes, tokens)) / plan.tokens

    assert tokens_over_plans(own) == pytest.approx(1, abs=0.15)
    for contour in others:
        assert (tokens_over_plans(contour) < 1) == (float(contour.label) > plan.loss.value)


def test_a_model_that_our_trainer_cannot_build_is_not_planned_on_it(tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"model_type": "qwen3_next"}')
    plan = isocost.plan(model=config, tokens="2T")
    assert {plan.stack, *(it.stack for it in plan.stack_prices)} <= {"megatron", "torchtitan"}
    assert isocost.plan(model=config, tokens="2T", stack="isocost").stack == "isocost"
    assert "k) ms" not in str(isocost.serve(config, input_tokens=8000))


def test_a_target_that_only_a_mixture_can_afford_still_shows_the_saving():
    plan = isocost.plan(budget="200k", target_loss=1.96)
    assert plan.best_dense is None
    unlimited = isocost.plan(target_loss=1.96, gpu="h100")
    assert plan.moe_saving.value == pytest.approx(unlimited.moe_saving.value, abs=0.03)
    assert "none is within the limits" in isocost.report(plan).body_html()


def test_the_nearest_target_is_near_what_the_budget_buys():
    with pytest.raises(isocost.NoAnswerError) as error:
        isocost.plan(budget="200k", target_loss=1.9)
    nearest = dict(error.value.diagnostic.values["remedies"])["target_loss"]
    assert nearest < isocost.plan(budget="200k").loss.value + 0.005


def test_expert_parallelism_is_refused_for_a_dense_plan():
    with pytest.raises(isocost.InputError, match="describes a mixture"):
        isocost.plan(budget="200k", architecture="dense", ep=8)
