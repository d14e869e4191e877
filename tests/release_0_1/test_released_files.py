"""Files that release 0.1.0 wrote open whole, and give the answers that it gave.

`record.py` made the files and the answers. Only the command line and the public API are used.
"""

import json
import re
import tarfile
from fnmatch import fnmatch
from functools import reduce
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

import isocost

HERE = Path(__file__).parent
ANSWERS = json.loads((HERE / "answers.json").read_text())
# Other CPU kernels move these fp32 losses far less, and a lost optimizer state far more.
LOSS_TOLERANCE = 1e-4


@pytest.fixture(autouse=True)
def released_files(tmp_path, monkeypatch):
    with tarfile.open(HERE / "files.tar.xz") as archive:
        for member in archive:
            file = tmp_path / member.name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(archive.extractfile(member).read().replace(b"@ROOT@", bytes(tmp_path)))
    monkeypatch.chdir(tmp_path)
    # The recorded dollars are at the price that the release listed.
    (tmp_path / "released-prices.toml").write_text("[h100]\nprice = 3.38\nprice_date = '2026-09'")
    monkeypatch.setenv("ISOCOST_GPUS", str(tmp_path / "released-prices.toml"))


def lookup(answer, path):
    def enter(value, key):
        return value[int(key)] if isinstance(value, list) else value[key]

    try:
        return reduce(enter, path.split("."), answer)
    except (LookupError, TypeError):
        return "missing"


def check(answer, recorded, *patterns, rel=1e-6):
    """The recorded values whose paths match a pattern are in the answer, which may hold more."""
    expected = {
        path: value
        for path, value in recorded.items()
        if path != "val_losses" and any(fnmatch(path, pattern) for pattern in patterns)
    }
    assert all(any(fnmatch(path, pattern) for path in expected) for pattern in patterns)
    changes = [
        f"{path} was {value} and is {lookup(answer, path)}"
        for path, value in expected.items()
        if lookup(answer, path) != (approx(value, rel=rel) if isinstance(value, float) else value)
    ]
    assert changes == []


def contents(folder, *patterns):
    found = {it: it.read_bytes() for pattern in patterns for it in Path(folder).glob(pattern)}
    assert found
    return found


def journal(folder):
    return [json.loads(line) for line in Path(folder, "journal.jsonl").read_text().splitlines()]


@pytest.fixture
def repeat(cli):
    """Runs a recorded command that may train. Returns its answer and the release's."""
    pytest.importorskip("torch")
    return lambda question: (cli(question, "--json").json, ANSWERS["training"][question])


# Laws, profiles, journals and tables


@pytest.mark.parametrize("question", ANSWERS["files"], ids=str)
def test_the_answer_is_the_released_one(cli, question):
    # The run that the release shipped under that name.
    Path("check.csv").write_text("params,tokens,width,layers\n357120,9125888,96,3")
    asked = question.replace("example:check", "check.csv")
    answer, recorded = cli(asked, "--json").json, ANSWERS["files"][question]
    if question.startswith("speed"):
        # A format 1 profile holds nothing of serving or memory, which follow the shipped models.
        recorded = {k: v for k, v in recorded.items() if not re.search(r"\.(serving|memory)", k)}
    if "profiles/cpu.json" in question:
        # It timed Muon, which 0.1.0 also charged for the embedding.
        recorded = {k: v for k, v in recorded.items() if ".seconds.optimizer" not in k}
        check(answer, recorded, "*", rel=0.01)
    else:
        check(answer, recorded, "*")


def test_a_studys_curves_and_timings_give_the_same_bills(cli):
    # The curves cross this target before the stray points that `compare` ignores and 0.1.0 kept.
    ((question, recorded),) = ANSWERS["comparing"].items()
    keys = [f"shapes.?.{key}*" for key in ("name", "tokens", "seed_tokens", "hours", "cost")]
    check(cli(question, "--json").json, recorded, "cheapest", *keys)


def test_a_laws_warning_is_kept():
    for answer in (
        isocost.predict("laws/warned.json", params="3B", tokens="60B"),
        isocost.plan(law="laws/warned.json", flops=1e21),
    ):
        assert any("differ by 3.4%" in warning for warning in answer.warnings)


def test_a_law_that_cannot_tell_the_best_size_still_plans_nothing():
    with pytest.raises(isocost.NoAnswerError, match="grow together"):
        isocost.plan(law="laws/one-ratio.json", flops=1e21)


# Corpora, checkpoints and run folders


def check_training(answer, recorded):
    keys = ("status", "final_loss", "params", "steps", "tokens", "own_tokens", "unique_tokens")
    check(answer, recorded, *keys, rel=LOSS_TOLERANCE)
    losses = [entry["val_loss"] for entry in journal(answer["folder"]) if "val_loss" in entry]
    assert losses == approx(recorded["val_losses"], rel=LOSS_TOLERANCE)


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe"])
def test_a_corpus_trains_to_the_same_loss(repeat, tokenizer):
    check_training(*repeat(f"train {tokenizer}.toml --out runs/{tokenizer}"))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_stopped_run_resumes_to_the_same_loss(repeat, optimizer):
    before = journal(f"runs/{optimizer}")
    assert 30 <= before[-1]["step"] < 50
    check_training(*repeat(f"train {optimizer}.toml --out runs/{optimizer}"))
    # The lines hold their timings, which a run that started over would not repeat.
    assert journal(f"runs/{optimizer}")[1 : len(before)] == before[1:]


def test_a_run_branches_from_a_trunk(repeat):
    answer, recorded = repeat("train branch.toml --out runs/branch --trunk runs/finished")
    check_training(answer, recorded)
    assert answer["own_tokens"] < answer["tokens"]


@pytest.mark.parametrize("name", ["finished", "diverged"])
def test_a_run_that_ended_is_not_trained_again(repeat, name):
    stored = (f"runs/{name}", "journal.jsonl", "checkpoints/*/*")
    before = contents(*stored)
    answer, recorded = repeat(f"train {name}.toml --out runs/{name}")
    check(answer, recorded, "*")
    assert answer["status"] == name
    assert contents(*stored) == before


# Studies


@pytest.mark.parametrize("name", ["ladder", "comparison"])
def test_a_finished_study_repeats_no_run_or_timing(repeat, name):
    stored = (name, "jobs/*/*.json", "runs/*/*/journal.jsonl", "bench/*/speeds.csv")
    before = contents(*stored)
    tables = {file: pd.read_csv(file) for file in Path(name).glob("*.csv")}
    answer, recorded = repeat(f"study {name}.toml --out {name}")
    assert answer["status"] == "finished"
    assert contents(*stored) == before
    # Hours, costs and their intervals come from the shipped model, which a refit moves.
    check(answer, recorded, "runs.*.value", rel=0.01)
    recorded = {path: it for path, it in recorded.items() if not fnmatch(path, "runs.*.*.*")}
    check(answer, recorded, "spent*", "remaining.runs", "rates.*", "runs.*")
    for file, table in tables.items():
        pd.testing.assert_frame_equal(pd.read_csv(file)[table.columns], table)


def test_a_stopped_study_goes_on(repeat):
    before = {it: journal(it) for it in Path("stopped").glob("runs/*/*/")}
    assert sorted((it / "result.json").exists() for it in before) == [False, True]
    answer, recorded = repeat("study stopped.toml --out stopped")
    keys = [f"runs.*.{key}" for key in ("name", "status", "loss", "tokens", "own_tokens")]
    check(answer, recorded, "status", *keys, rel=LOSS_TOLERANCE)
    assert len(list(Path("stopped").glob("runs/*/*/"))) == 3
    for folder, entries in before.items():
        assert journal(folder)[1 : len(entries)] == entries[1:]
