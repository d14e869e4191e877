"""Files added to the lab, in a real browser."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import isocost


def saved(name, table):
    Path(name).parent.mkdir(exist_ok=True)
    table.to_csv(name, index=False)
    return Path(name)


@pytest.fixture
def curves_and_speeds():
    """With the names of the example's shapes."""
    tokens = np.linspace(2e8, 8e9, 40)
    sizes = {"deep": (1024, 32), "balanced": (1536, 12), "wide": (2048, 8)}
    curves = pd.concat(
        pd.DataFrame(
            {"run": name, "shape": name, "width": width, "layers": layers, "tokens": tokens}
        )
        for name, (width, layers) in sizes.items()
    )
    curves["loss"] = 2 + (curves["tokens"] / 1e9) ** -0.3
    speeds = pd.DataFrame({"shape": list(sizes), "gpu": "h100", "gpus": 8})
    speeds["tokens_per_s"] = [0.9e6, 1e6, 1.2e6]
    return saved("curves.csv", curves), saved("speeds.csv", speeds)


def test_a_fitted_table_stays_the_law_after_a_reload(lab, printed, runs_file):
    page = lab.open("flops=1e22")
    lab.press("Fit")
    lab.drop(runs_file)
    assert lab.headline == printed("fit", runs_file)
    assert page.locator("#answer b:not(.warnings b)").count() == 0
    Path("law.json").write_bytes(lab.saved("Law")[1])
    assert printed("plan --law law.json --flops 1e22") == printed("plan", runs_file, "--flops 1e22")
    page.reload()
    lab.press("Plan")
    assert lab.headline == printed("plan", runs_file, "--flops 1e22")
    assert "my runs.csv" in lab.text(".source") and b"my runs.csv" in lab.saved("Report")[1]


def test_plan_with_this_law_takes_the_form_too(lab, printed):
    lab.open("flops=1e14")
    lab.press("Fit")
    lab.control("form").select_option("chinchilla")
    lab.press("Plan with this law")
    assert lab.headline == printed("plan example:ladder --form chinchilla --flops 1e14")
    lab.control("law").select_option("hoffmann")
    assert lab.settings == {"flops": "1e14", "law": "hoffmann"}


def test_a_refused_table_replaces_the_old_fit_and_is_settled_on_the_page(lab, printed, runs_file):
    runs = pd.read_csv(runs_file)
    unclear = pd.DataFrame(
        {"run": "x", "params": runs.params / 1e6, "step": (runs.tokens / 1e6).round()}
    ).assign(code_loss=runs.loss / 2, text_loss=runs.loss)
    page = lab.open("view=fit")
    lab.drop(saved("unclear.csv", unclear))
    assert "2 loss columns" in lab.refusal and lab.faulty == ["loss_column"]
    assert "The first rows of unclear.csv" in lab.text("#preview")
    page.get_by_label("Read text_loss as").select_option("loss")
    assert "unit" in lab.faulty
    lab.type("unit", "params=1M")
    assert "tokens_per_step" in lab.faulty and "Read " in lab.text("#answer")
    lab.type("tokens_per_step", "1M")
    lab.control("each_row_final").check()
    flags = "--loss-column text_loss --unit params=1M --tokens-per-step 1M --each-row-final"
    assert lab.headline == printed("fit unclear.csv", flags)
    lab.drop(runs_file)
    assert lab.settings.keys() == {"view", "runs"}


def test_own_curves_are_never_priced_with_the_examples_speeds(lab, printed, curves_and_speeds):
    lab.open("view=compare")
    lab.drop(curves_and_speeds[0])
    assert "Give measured “Speeds”" in lab.refusal
    lab.control("speeds").select_option("example:speeds")
    assert "other models than yours" in lab.refusal
    lab.press("Predict the speeds on h100")
    assert lab.headline == printed("compare curves.csv --gpu h100")


def test_files_dropped_together_are_all_used(lab, printed, curves_and_speeds, runs_file):
    lab.open("view=compare")
    lab.drop(*curves_and_speeds[::-1])
    assert lab.headline == printed("compare curves.csv --speeds speeds.csv")
    lab.control("gpu").select_option("b200")
    assert "only h100-sxm" in lab.refusal
    lab.press("Predict the speeds on b200")
    assert lab.headline == printed("compare curves.csv --gpu b200")
    runs = pd.read_csv(runs_file)
    lab.press("Fit")
    lab.drop(saved("a.csv", runs[:10]), saved("b.csv", runs[10:]))
    assert lab.headline.startswith("Fitted 20 runs") and "a.csv, b.csv" in lab.text(".source")


def test_files_of_one_name_are_told_apart_and_removed(lab, runs_file):
    page = lab.open("flops=1e22")
    runs = pd.read_csv(runs_file)
    lab.drop(saved("old/runs.csv", runs[:-1]))
    lab.drop(saved("new/runs.csv", runs))
    assert lab.text(".source").endswith("runs.csv (2)")
    assert page.locator("#files b").all_inner_texts() == ["runs.csv", "runs.csv (2)"]
    page.get_by_label("Remove runs.csv (2)").click()
    assert lab.settings == {"flops": "1e22"} and page.locator("#files li").count() == 1


def test_a_config_is_planned_for(lab, printed):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8}
    config = {"model_type": "llama", "intermediate_size": 4096, "vocab_size": 32000, **sizes}
    Path("config.json").write_text(json.dumps(config))
    page = lab.open("budget=100&model=512x4")
    page.locator("form:visible").get_by_label("Add a file for Model").set_input_files("config.json")
    assert lab.headline == printed("plan --budget 100 --model config.json")
    assert lab.control("model").input_value() == "config.json"
    lab.press("Count")
    lab.drop(Path("config.json"))
    assert lab.headline == printed("count config.json")


def test_a_run_is_tracked_against_its_plan(lab, printed):
    lab.open("tokens=8B&model=1024x8")
    lab.press("Track a run of it")
    lab.page.wait_for_url("**view=track**")
    assert "Add a file for “Loss curves”" in lab.refusal
    tokens = np.linspace(5e7, 4e9, 80)
    lab.drop(saved("log.csv", pd.DataFrame({"tokens": tokens, "loss": 2 + (tokens / 1e9) ** -0.3})))
    Path("plan.json").write_text(json.dumps(isocost.plan(tokens="8B", model="1024x8").to_dict()))
    assert lab.headline == printed("track log.csv --plan plan.json")
    assert "Against the plan" in lab.text("#answer")


def test_an_upload_past_the_limit_is_explained(lab, monkeypatch, runs_file):
    monkeypatch.setattr("isocost.lab.app.MOST_UPLOAD_BYTES", 100)
    lab.open("view=serve")
    lab.drop(runs_file)
    said = lab.text("#notice")
    assert "my runs.csv was not added" in said and "The answer below does not use it" in said


def test_every_gemstones_run_is_read(lab, data):
    lab.open("view=fit")
    lab.drop(data / "raw/gemstones-cool-end.jsonl")
    assert lab.headline.startswith("Fitted 199 runs")
