import json
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

import isocost
from isocost import InputError
from isocost.laws.published import load_law

SAVED_LAW = Path(__file__).with_name("law-v1.json")


@pytest.fixture
def runs_file(sweep, tmp_path):
    sweep(0.003).to_csv(tmp_path / "runs.csv", index=False)
    return tmp_path / "runs.csv"


def test_a_saved_law_forecasts_a_table_in_row_order(cli, runs_file, tmp_path, true_loss):
    fit = cli("fit", runs_file, "--json -o", tmp_path / "law.json").json
    assert {"runs_used", "set_aside", "coefficients", "objective", "backtest"} <= fit.keys()
    assert fit["exponents"].keys() == {"envelope", "isoflop", "parametric"}
    assert load_law(tmp_path / "law.json") == isocost.fit(runs_file).law
    (tmp_path / "at.csv").write_text("run,Params,Tokens\na,7B,140B\na,1B,20B\na,7B,140B\n")
    rows = cli("predict", tmp_path / "law.json", "--json --at", tmp_path / "at.csv").json
    truths = [true_loss(size, 20 * size) for size in (7e9, 1e9, 7e9)]
    for row, truth in zip(rows["predictions"], truths, strict=True):
        assert row["loss"]["low"] < truth < row["loss"]["high"]


def test_a_law_saved_in_format_1_opens():
    loss = isocost.predict(SAVED_LAW, params="1M", tokens="20M").predictions[0].loss
    assert (loss.low, loss.value, loss.high) == approx((0.923, 0.9932, 1.0669), abs=1e-3)


@pytest.mark.parametrize(
    "damage",
    [
        lambda law: law["surface"]["coefficients"].pop("alpha"),
        lambda law: law["surface"]["coefficients"].update(A=[-1]),
        lambda law: law["surface"]["coefficients"].update(A=[float("inf")]),
        lambda law: law["surface"]["form"].update(terms=[]),
        lambda law: law["error"].update(noise="much"),
    ],
)
def test_a_damaged_law_is_refused(tmp_path, damage):
    law = json.loads(SAVED_LAW.read_text())
    damage(law)
    (tmp_path / "law.json").write_text(json.dumps(law))
    with pytest.raises(InputError, match=r"law\.json"):
        load_law(tmp_path / "law.json")


def test_parameters_can_be_counted_without_embeddings(sweep):
    runs = sweep()
    padded = runs.assign(params_non_embedding=runs.params, params=runs.params + 5e7)
    fit = isocost.fit(padded, form="chinchilla", counting="non-embedding", resamples=0)
    assert fit.coefficients["alpha"].value == approx(0.34, abs=1e-3)
    forecasts = isocost.predict(fit, at=padded).predictions
    assert [each.loss.value for each in forecasts] == approx(list(runs.loss), rel=1e-4)


def test_repeats_are_discounted_by_a_law_that_does_not_model_them():
    repeated = isocost.predict("hoffmann", params="1B", tokens="40B", unique_tokens="10B")
    fresh = isocost.predict("hoffmann", params="958.2M", tokens="37.26B")
    assert repeated.predictions[0].loss.value == approx(fresh.predictions[0].loss.value, abs=1e-4)


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("predict besiroglu --params 1B", "--tokens"),
        ("predict besiroglu --params 70 --tokens 1.4T", "70M or 70B"),
        ("predict besiroglu --params 70B --tokens 1.4", "1.4B or 1.4T"),
        ("predict besirolgu --params 1B --tokens 20B", "Did you mean besiroglu"),
        ("predict missing.json --params 1B --tokens 20B", "does not exist"),
        ("predict llama3 --params 1B --tokens 20B", "gives no loss"),
        ("predict gemstones --params 1B --tokens 20B --width 2048", "--layers"),
        ("predict besiroglu --params 1B --at example:ladder", "Drop --params"),
        ("predict besiroglu --at example:speeds", "Give every row params and tokens"),
        ("fit example:ladder --form chinchila", "Did you mean chinchilla"),
        ("fit example:ladder --form repeats", "unique_tokens"),
        ("fit example:ladder --resamples 1B", "at most"),
        ("fit example:ladder --baseline adamw", "--by"),
        ("fit example:ladder --by vocab", "1 distinct value"),
    ],
)
def test_bad_input_is_refused(cli, words, phrase):
    assert cli(words).refused(phrase)


def test_fit_loads_no_scipy_and_predict_no_pandas(runs_file):
    script = (
        "import sys, isocost; isocost.predict('besiroglu', params=1e9, tokens=2e10);"
        f"assert 'pandas' not in sys.modules; isocost.fit({str(runs_file)!r});"
        "assert 'scipy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
