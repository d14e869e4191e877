import pytest
from hypothesis import given
from hypothesis import strategies as st

import isocost


@pytest.mark.parametrize(("law", "billions"), [("besiroglu", 72.25), ("hoffmann", 32.19)])
def test_best_size_for_gophers_budget(cli, law, billions):
    plan = cli(f"plan --flops 5.76e23 --law {law} --json").json
    assert round(plan["params"] / 1e9, 2) == billions
    assert 6 * plan["params"] * plan["tokens"] == pytest.approx(5.76e23)


def test_rule_of_20_gives_no_loss(cli):
    plan = cli("plan --flops 1e22 --law rule-of-20 --json").json
    assert (round(plan["params"] / 1e9, 2), round(plan["tokens"] / 1e9)) == (9.13, 183)
    assert plan["loss"] is None


@pytest.mark.parametrize("law", ["rule-of-20", "llama3", "kaplan"])
def test_rules_refuse_what_needs_a_loss(cli, law):
    assert cli(f"plan --law {law} --target-loss 2.2").refused("--target-loss", "--law besiroglu")
    assert cli(f"plan --law {law} --flops 1e22 --serve 1T").refused("--serve")


def test_serving_buys_a_smaller_model_as_sardana_found():
    plan = isocost.plan(law="sardana", target_loss=1.9583, serve=1e13)
    assert (round(plan.params / 1e9, 1), round(plan.tokens / 1e12, 2)) == (13.6, 4.42)
    plan = isocost.plan(law="sardana", as_good_as="30B on 1.556T", serve=1e13)
    assert plan.params == pytest.approx(13.61e9, rel=0.002)


def test_a_flop_budget_covers_serving():
    plan = isocost.plan(flops=1e23, serve="2T")
    assert plan.flops + 2 * plan.params * 2e12 == pytest.approx(1e23)


@pytest.mark.parametrize("law", ["muennighoff", "besiroglu"])
def test_scarce_data_means_a_smaller_model_and_more_epochs(law):
    free = isocost.plan(law=law, flops=9.2e21)
    scarce = isocost.plan(law=law, flops=9.2e21, unique_tokens="25B")
    assert scarce.params < free.params
    assert scarce.epochs > free.tokens / 25e9
    assert scarce.loss.value > free.loss.value


def test_a_flat_valley_is_given_as_a_range():
    plan = isocost.plan(flops=1.139e23)
    least, most = plan.sizes_within_2_percent
    assert least < 0.85 * plan.params and most > 1.15 * plan.params


def test_the_answer_names_its_corpus_and_its_extrapolation(cli):
    said = " ".join(cli("plan --law besiroglu --flops 1e25 --details").out.split())
    assert "MassiveText" in said and "770 times the most compute" in said


@given(st.floats(17, 27))
def test_a_budgets_loss_costs_that_budget(log_flops):
    plan = isocost.plan(flops=10**log_flops, law="hoffmann")
    again = isocost.plan(target_loss=plan.loss.value, law="hoffmann")
    assert again.flops == pytest.approx(plan.flops, rel=1e-3)


def test_confidence_aims_below_the_target():
    even, sure = (isocost.plan(target_loss=2.3, confidence=chance) for chance in (0.5, 0.9))
    assert 0.3 < even.chance_of_target < 0.7
    assert 0.9 <= sure.chance_of_target < 0.95
    assert sure.flops > even.flops


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("", ["no goal", "--budget"]),
        ("--budget -5k", ["--budget", "above zero"]),
        ("--budget 1k --flops 1e20", ["--flops and --budget"]),
        ("--budget 1k --gpu h1000", ["Unknown GPU", "h100"]),
        ("--budget 1k --gpu h100 --gpu a100 --price 2", ["one --price for each"]),
        ("--budget 1k --deadline 21", ["--deadline", "unit"]),
        ("--budget 1k --spot", ["spot --price"]),
        ("--budget 1k --soonest", ["--target-loss"]),
        ("--budget 1k --confidence 90", ["--confidence", "0.9"]),
        ("--budget 1k --route isoflop", ["--route", "runs"]),
        ("--tokens 1T", ["--model"]),
        ("--law besiroglu --target-loss 1.5", ["floor", "1.8172"]),
        ("--law besiroglu --target-loss 2.0 --max-params 1B", ["--max-params 1B", "2.17"]),
        (
            "--law besiroglu --target-loss 1.9 --confidence 0.9",
            ["90% chance", "1.9 ", "--confidence"],
        ),
        ("--flops 1e22 --confidence 0.9", ["--confidence", "--deadline"]),
        ("--budget 1k --utilisation 0.9", ["--utilisation", "--serve"]),
        ("--budget 1k --model 1024x32 --shapes 2048x8", ["--model and --shapes"]),
        ("--budget 1k --head-dim 100", ["--head-dim 100", "128"]),
        ("--flops 1e22 --model 8192x64 --serve 1T", ["--flops", "lower --serve"]),
        ("example:ladder --flops 1e13 --route isoflop --form chinchilla", ["--form"]),
        ("--as-good-as 70B", ["70B:1.4T"]),
    ],
)
def test_bad_requests_name_the_cause_and_the_fix(cli, flags, phrases):
    assert cli(f"plan {flags}").refused(*phrases)


def test_a_law_that_needs_a_shape_still_has_a_best_size():
    plan = isocost.plan(law="gemstones", flops=1e21)
    assert plan.best_size.value == pytest.approx(plan.params, rel=0.01)


def test_switching_software_off_asks_for_gpus():
    assert "--no-compiled" in isocost.plan(flops=1e19, compiled=False).speed_command


def test_a_plan_far_past_its_runs_warns_and_says_how_they_were_read():
    assert isocost.plan("example:ladder", flops=1e13).warnings == ()
    plan = isocost.plan("example:ladder", flops=1e20)
    assert "times the compute of the law's largest run" in plan.warnings[0]
    assert any(said.startswith("Columns of") for said in plan.assumptions)
