"""What `plan` prints: one screen, rounded to what its intervals support."""

import math
import re
import shlex
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import isocost
from isocost.arguments import parse_quantity
from isocost.estimate import Estimate, quote_count, quote_dollars, quote_hours, quote_loss
from isocost.reports.summaries import plan_overview
from isocost.results import Commands, Summary
from isocost.units import round_parts

RISKS = "Most likely to make it wrong"

REQUESTS = {
    "budget": {"budget": "200k", "gpu": "h100"},
    "served": {"budget": "196k", "serve": "1T", "deadline": "3w", "price": "2.50"},
    "barely served": {"budget": "2M", "serve": "1B", "unique_tokens": "300B"},
    "target": {"as_good_as": "70B:1.4T", "deadline": "30d", "precision": "fp8", "serve": "1T"},
    "no loss": {"model": "4096x32", "vocab": 1000, "tokens": "100B"},
    "pocket money": {"budget": "5"},
    "owned": {"gpus": 256, "deadline": "6w"},
    "phases": {"model": "4096x32", "phase": ["1T@8192", "long=50B@128k", "20B", "10B", "5B"]},
    "checkpoint": {"model": "4096x32", "checkpoint_tokens": "2T", "tokens": "100B"},
    "named": {"model": "2048x64", "budget": "50k", "deadline": "2w", "serve": "100B"},
    "textbook": {"flops": "1e23"},
    "rule": {"flops": "1e22", "law": "kaplan"},
}


@pytest.fixture(scope="module")
def plans():
    return {name: isocost.plan(**request) for name, request in REQUESTS.items()}


def section(plan, title):
    return next(it for it in plan.summary().sections if it.title.startswith(title))


def dollars(text):
    return parse_quantity(text.lstrip("$"), "dollars")


@pytest.mark.parametrize("name", REQUESTS)
def test_a_plan_fits_one_screen(plans, name):
    text = str(plans[name])
    assert len(text.splitlines()) <= 30
    assert "∞" not in text and "no upper end" not in text
    assert len(section(plans[name], RISKS).rows) == 3
    assert max(map(len, plans[name].summary().text(80).splitlines())) <= 80


@pytest.mark.parametrize("name", list(REQUESTS)[:-2])
def test_the_bill_adds_up_as_shown_and_stays_within_the_budget(plans, name):
    plan = plans[name]
    *parts, total = (row[1] for row in section(plan, "Bill").rows)
    assert sum(dollars(it) for it in parts if "under" not in it) == pytest.approx(dollars(total))
    assert dollars(total) == pytest.approx(plan.cost.value, rel=0.05)
    assert dollars(total) <= (plan.request.budget or math.inf)
    assert f"for {total} (" in plan.summary().headline


def test_risks_are_ranked_by_what_they_could_cost(plans):
    heavy = section(isocost.plan(model="4096x32", tokens="100B", serve="10T"), RISKS).rows
    assert heavy[0].startswith("Serving")
    sizes = [dollars(re.findall(r"\$[\d.,]*\d[kM]?", risk)[-1]) for risk in heavy]
    assert sizes == sorted(sizes, reverse=True)
    assert not any("Serving" in risk for risk in section(plans["barely served"], RISKS).rows)
    assert not any("listed price" in risk for risk in section(plans["served"], RISKS).rows)
    assert "loss ends above" in section(plans["target"], RISKS).rows[0]


def test_the_bill_sets_the_real_world_apart_from_the_tuned_figure(plans):
    plan = plans["budget"]
    tuned, overhead, _ = (dollars(row[1]) for row in section(plan, "Bill").rows)
    assert tuned == pytest.approx(plan.tuned_cost.value, abs=1e4)
    assert overhead == pytest.approx(plan.training_cost.value - plan.tuned_cost.value, abs=1e4)
    tables = isocost.report(plan).tables
    assert [row[1] for row in tables["savings"].rows] == [it.action for it in plan.savings]
    stacks = [row[0] for row in tables["the-same-run-on-each-stack"].rows]
    assert stacks[0] == plan.stack and "isocost" in stacks


def test_a_budget_shows_its_regret_and_a_named_model_its_rival(plans):
    for name in ("budget", "served", "owned"):
        assert f"could waste {plans[name].regret.high:.0%} of the" in str(plans[name])
    assert plans["named"].best_for_same_loss.shape.name in str(plans["named"])


def test_phases_are_billed_by_name_and_the_details_have_them_all(plans):
    plan = plans["phases"]
    items = [row[0] for row in section(plan, "Bill").rows]
    assert items == [plan.phases[0].name, "long", "3 more phases", "total"]
    assert plan.summary().headline.count("not modelled") == 1
    assert len(isocost.report(plan).tables["phases"].rows) == 5


def test_gpus_with_no_price_are_billed_in_gpu_hours(tmp_path):
    gpu_file = tmp_path / "gpus.toml"
    gpu_file.write_text("[mine]\ntflops = { bf16 = 500 }\nmemory_gb = 64\nmemory_gb_per_s = 2000")
    text = str(isocost.plan(gpus=8, deadline="1w", gpu="mine", gpu_file=gpu_file))
    assert "GPU-hours" in text and "$" not in text


def test_an_export_names_its_files_and_the_trainers_that_got_none(tmp_path):
    plan = isocost.plan(model="1024x8", tokens="1B", optimizer="muon", export=tmp_path)
    exported = dict(section(plan, "Run").rows)["exported"]
    assert "run.toml" in exported and "no file" not in exported
    plan = replace(plan, exported=replace(plan.exported, left_out={"torchtitan": "no layout"}))
    assert dict(section(plan, "Run").rows)["exported"].endswith("no file for torchtitan")


def test_caveats_about_the_loss_stay_at_the_top(plans):
    assert "What fp8 does to the loss is unknown" in plans["target"].summary().headline
    assert "The loss is not modelled" in plans["no loss"].summary().headline


def test_python_prints_what_the_terminal_does(plans, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    assert cli("plan --budget 200k --gpu h100").out == f"{plans['budget']}\n"


def test_details_and_the_report_hold_the_rest(plans, cli):
    plan = plans["budget"]
    in_full, page = cli("plan --budget 200k --gpu h100 --details").out, isocost.report(plan)
    for phrase in ("Runners-up", "peak learning rate", "Assumed", "to reach this loss"):
        assert phrase not in str(plan)
        assert phrase in in_full and phrase in str(plan.summary(details=True))
        assert phrase in page.body_html()
    assert "--details" in str(plan) and "--details" not in in_full


@pytest.mark.parametrize(
    ("first", "flags"),
    [
        ("--flops 1e20", ["--gpu", "--export", "--report"]),
        ("--budget 2k", ["--confidence", "--export"]),
        ("--model 1024x8 --tokens 1B --phase 1B --phase 1B", ["--report"]),
        ("example:ladder --flops 1e15 --loss-column loss", ["--loss-column"]),
    ],
)
def test_each_next_step_runs_as_pasted(cli, tmp_path, monkeypatch, first, flags):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "60")
    outcome = cli("plan", first)
    for flag in flags:
        pasted = re.search(r"^  isocost (.*\\\n)*.*", outcome.out, re.MULTILINE)[0]
        words = shlex.split(pasted.replace("\\\n", ""))
        outcome = cli(*words[1:])
        assert flag in words and outcome.status == 0, outcome.err


def test_a_plan_from_python_objects_has_its_next_step_in_python():
    law = isocost.fit("example:ladder").law
    assert section(isocost.plan(flops=1e15, law=law), "Next").rows[0].startswith('gpu="h100"')


def test_a_long_command_is_never_broken_inside_a_quoted_word():
    words = ["isocost", "plan", "my runs/it's  here.csv", "--where", "split = a b", "--tied"]
    text = Summary("", [Commands("Next", [shlex.join(words)])]).text(24)
    assert "\\\n" in text
    assert shlex.split(text.split("Next")[1].replace("\\\n", "")) == words


# Rounding


def test_figures_are_quoted_to_what_their_intervals_support():
    assert str(quote_dollars(Estimate(199_412, 151_300, 277_800))) == "$200k ($150k to $280k)"
    assert str(quote_dollars(Estimate(199_412, 198_100, 200_900))) == "$199.4k ($198.1k to $200.9k)"
    assert str(quote_dollars(Estimate(195_900, 150e3, 280e3), 196e3)) == "$196k ($150k to $280k)"
    assert str(quote_dollars(Estimate(4.93, 4.02, 6.04))) == "$4.90 ($4.00 to $6.00)"
    assert "$110k or more" in str(quote_dollars(Estimate(199_412, 107_900, math.inf)))
    assert str(quote_hours(Estimate(1180, 890, 1650))) == "7 weeks (5.3 to 9.8 weeks)"
    assert str(quote_loss(Estimate(2.0321, 1.9519, 2.1027))) == "2.03 (1.95 to 2.10)"
    assert str(quote_loss(Estimate(2.0321))) == "2.03"
    assert str(quote_count(Estimate(29.55e9, 19.9e9, 43.4e9))) == "30B (20B to 43B)"


@st.composite
def estimates(draw):
    value = 10 ** draw(st.floats(-3, 12))
    below, above = (10 ** draw(st.floats(-4, 0.7)) for _ in range(2))
    return Estimate(value, value * math.exp(-below), value * math.exp(above))


@settings(max_examples=400)
@given(estimates())
def test_rounding_keeps_the_order_and_errs_little_against_the_interval(exact):
    rounded, width = exact.rounded(), exact.high - exact.low
    assert 0 < rounded.low < rounded.value < rounded.high
    assert abs(rounded.value - exact.value) <= min(width / 8, exact.value / 20) * 1.0001
    assert abs(rounded.low - exact.low) <= 3 * width / 8
    assert abs(rounded.high - exact.high) <= 3 * width / 8


@settings(max_examples=200)
@given(estimates())
def test_quoted_dollars_read_back_as_rounded(exact):
    quote, rounded = quote_dollars(exact), exact.rounded()
    read = [dollars(text) for text in (quote.value, *quote.interval.split(" to "))]
    assert read == pytest.approx([rounded.value, rounded.low, rounded.high], rel=1e-5)
    assert read[1] < read[0] < read[2]


@given(estimates(), st.floats(1, 1.1))
def test_a_value_is_not_rounded_past_a_limit_that_it_meets(exact, room):
    limit = float(f"{exact.value * room * 1.001:.4g}")
    assert exact.rounded(limit).value <= limit


@settings(max_examples=200)
@given(estimates(), st.lists(st.floats(1e-4, 1), min_size=1, max_size=6))
def test_rounded_parts_add_up_to_the_rounded_total(total, weights):
    parts = [total.value * weight / sum(weights) for weight in weights]
    place, whole = total.last_place(), total.rounded().value
    shown = round_parts(parts, whole, place)
    assert sum(shown) == pytest.approx(whole, rel=1e-9)
    assert shown == pytest.approx(parts, abs=1.0001 * 10.0**place)


def saving_line(plan, *saving):
    return dict(section(replace(plan, moe_saving=Estimate(*saving)), "Run").rows)["saving"]


def test_a_saving_says_whether_it_is_sure_and_whose_it_is(plans):
    assert saving_line(plans["budget"], 0.6, 0.1, 0.8).endswith("for this loss (10% to 80%)")
    assert saving_line(plans["budget"], -0.25, -1.0, 0.5) == (
        "no clear winner: the dense model costs 20% less than the mixture for this loss, "
        "but could cost 100% more"
    )
    assert saving_line(plans["named"], 0.6, 0.1, 0.8).startswith("the best mixture costs")


def test_a_negligible_waste_is_no_risk(plans):
    sure = replace(plans["pocket money"], regret=Estimate(0, 0, 0.001))
    assert not any("waste" in risk.text for risk in plan_overview._priced_risks(sure))


def test_a_deadline_makes_no_mixture_cheaper():
    asked = {"as_good_as": "70B:1.4T", "gpu": "h100"}
    free, hurried = isocost.plan(**asked), isocost.plan(**asked, deadline="14d")
    assert free.cost.value <= 1.02 * hurried.cost.value
