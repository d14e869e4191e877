import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import isocost
from isocost.reports.chart import Hatch
from isocost.reports.report import page_script
from isocost.studies.tables import Check


def layer(report, chart, name, view=0):
    plot = list(report.charts[chart].views.values())[view]
    return next(it for it in plot.layers if name in (it.name, *getattr(it, "labels", ())))


def test_the_flag_writes_the_answer_first_and_the_command_last(cli, tmp_path):
    outcome = cli("plan --flops 5.76e23 --report", tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text(encoding="utf-8")
    order = [
        " ".join(outcome.out.split()[:4]),
        "<figure",
        "Assumed",
        "isocost plan --flops 5.76e23</code>",
    ]
    places = [page.index(each, page.index("<body")) for each in order]
    assert places == sorted(places)


def test_the_bill_and_its_risks_come_before_the_charts(results):
    report = isocost.report(results["plan"])
    page = report.body_html()
    order = ["<h2>Bill<", ">total<", "Most likely to make it wrong", "<figure", "Runners-up"]
    places = [page.index(each) for each in order]
    assert places == sorted(places)
    assert report.tables["bill"].rows[-1][:2] == ("total", report.figures[0].value)


def test_a_plan_report_imports_nothing_heavy(tmp_path):
    code = "import isocost as i, sys; i.report(i.plan(budget=2e5)).to_html(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"pandas", "scipy", "torch"} & set(loaded.stdout.split())


def test_any_result_has_a_page_and_nothing_else_does():
    report = isocost.report(isocost.count("1024x12"))
    assert not report.charts and "isocost count 1024x12" in report.to_html()
    with pytest.raises(isocost.InputError, match="what a command returned"):
        isocost.report({"params": 1})


def test_charts_and_tables_save(results, tmp_path):
    report = isocost.report(results["compare"])
    chart = report.charts["curves"].view("hours")
    for suffix, start in (("svg", b"<svg"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF")):
        chart.save(tmp_path / f"chart.{suffix}")
        assert (tmp_path / f"chart.{suffix}").read_bytes().startswith(start)
    assert all(text in chart._repr_svg_() for text in ("target: hours", "&lt;/script&gt;&lt;b&gt;"))
    with pytest.raises(isocost.InputError, match=r"\.svg, \.png or \.pdf"):
        chart.save(tmp_path / "chart.jpg")
    with pytest.raises(isocost.InputError, match="dollars, hours, tokens"):
        report.charts["curves"].view("days")
    next(iter(report.tables.values())).save(tmp_path / "bills.csv")
    assert pd.read_csv(tmp_path / "bills.csv")["shape"].tolist() == [
        "</script><b>",
        "'=1+1",
        "plain",
    ]


def test_curves_cross_the_target_at_each_bill(results):
    comparison = results["compare"]
    report = isocost.report(comparison)
    for view, unit in enumerate(("cost", "hours", "tokens")):
        for bill in comparison.shapes:
            line = layer(report, "curves", bill.name, view)
            crossing = np.interp(-comparison.target_loss, -line.y, line.x)
            assert crossing == pytest.approx(getattr(bill, unit).value, rel=0.005)


def test_the_rankings_differ_and_unreadable_targets_are_hatched(results):
    report = isocost.report(results["compare"])
    assert layer(report, "rankings", "</script><b>").y.tolist() == [0, 2, 2]
    hatch = layer(report, "targets", "unreadable")
    assert isinstance(hatch, Hatch)
    assert all(it.readable == (it.loss >= hatch.x) for it in results["compare"].targets)


def test_the_ranking_has_no_winner_where_the_headline_has_none(race):
    curves, speeds = race
    twins = curves.assign(loss=np.resize(curves["loss"][:180], len(curves)))
    close = speeds.assign(tokens_per_s=[1e6, 1.002e6, 0.5e6])
    comparison = isocost.compare(twins, speeds=close, price=3, target_loss=2.9)
    report = isocost.report(comparison)
    assert comparison.cheapest is None and "no winner" in report.charts["rankings"].to_svg()
    assert [layer(report, "rankings", it.name).y[2] for it in comparison.shapes] == [0, 0, 2]


def test_the_plan_lies_on_its_charts(results):
    plan = results["textbook"]
    report = isocost.report(plan)
    path, valley = layer(report, "plane", "best by consensus"), layer(report, "valley", "in FLOPs")
    tokens = np.exp(np.interp(np.log(plan.params), np.log(path.x), np.log(path.y)))
    assert tokens == pytest.approx(plan.tokens, rel=0.01)
    assert valley.x[np.nanargmin(valley.y)] == pytest.approx(plan.params, rel=0.01)
    twenty = layer(report, "plane", "20 tokens a parameter")
    assert twenty.y / twenty.x == pytest.approx(20)
    svg = report.charts["plane"].to_svg()
    assert all(f">{name}<" in svg for name in ("GPT-3", "Gopher", "Chinchilla", "Llama 3", "1T"))


def test_the_serving_lines_cross_where_the_plan_says(results):
    plan = results["plan"]
    larger, smaller = isocost.report(plan).charts["serving"].views["serving"].layers[:2]
    even = plan.alternatives.break_even.served_tokens
    assert np.interp(even, larger.x, larger.y) == pytest.approx(
        np.interp(even, smaller.x, smaller.y)
    )


def test_other_laws_are_overlaid(results):
    report = isocost.report(results["textbook"], overlay=["hoffmann", "kaplan", results["fit"]])
    printed = isocost.plan(flops=5.76e23, law="hoffmann").params
    line = layer(report, "best-size", "hoffmann: 32.2B")
    size = np.exp(np.interp(np.log(5.76e23), np.log(line.x), np.log(line.y)))
    assert size == pytest.approx(printed, rel=0.001)
    assert layer(report, "plane", "best by kaplan")
    two_fits = isocost.report(results["fit"], overlay=isocost.fit("example:ladder"))
    assert layer(two_fits, "power-laws", f"{results['fit'].law.name} 2").y.min() > 0
    with pytest.raises(isocost.InputError, match="plan or a fit"):
        isocost.report(results["compare"], overlay="kaplan")


def test_a_fit_shows_all_its_evidence(results):
    assert set(isocost.report(results["fit"]).charts) == {
        *("power-laws", "backtest", "valleys", "curves"),
        *("exponents", "residuals", "plane", "best-size"),
    }


@pytest.mark.parametrize("runs", [10, 1000])
def test_a_million_points_make_a_small_page(runs):
    steps = 1_000_000 // runs
    params = np.repeat(np.geomspace(1e7, 1e9, runs), steps)
    lengths = np.repeat(np.resize([5, 20, 80], runs), steps)
    tokens = params * lengths * np.tile(np.arange(1, steps + 1) / steps, runs)
    loss = 1.8 + 480 / params**0.35 + 2100 / tokens**0.37
    log = pd.DataFrame(
        {"run": np.arange(runs).repeat(steps), "params": params, "tokens": tokens, "loss": loss}
    )
    for result in (isocost.read_runs(log), isocost.fit(log, resamples=20)):
        report = isocost.report(result)
        assert "curves" in report.charts and len(report.to_html().encode()) < 3e6


def test_pages_are_made_where_nothing_can_be_cached(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "file" / name)
    assert "window.vegaEmbed" in page_script.__wrapped__()


def test_a_study_shows_its_design_its_checks_and_its_findings(results):
    planned = isocost.study(Path(__file__).parents[2] / "examples/ladder.toml", dry_run=True)
    assert list(isocost.report(planned).charts) == ["design"]
    check = Check(
        name="larger",
        compute_ratio=10,
        loss=2.0,
        forecast_loss=isocost.Estimate(2.1, 1.9, 2.3),
        training_seconds=None,
        forecast_seconds=None,
    )
    report = isocost.report(replace(planned, checks=(check,), fit=results["fit"]))
    assert layer(report, "checks", "1.05").x == pytest.approx(1.05)
    assert {"design", "backtest"} <= report.charts.keys() and report.to_html()
