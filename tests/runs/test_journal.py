from dataclasses import replace
from pathlib import Path

import pytest

import isocost
from isocost import InputError, make_shape, read_runs
from isocost.runs.journal import (
    JournalEntry,
    JournalHeader,
    append_entry,
    read_journal,
    start_journal,
)
from isocost.runs.load import load_runs
from isocost.runs.run_table import row_shape

SHAPE = make_shape(32, 2, vocab=256, qk_norm=True)
HEADER = JournalHeader(
    run="a",
    shape_name="deep",
    shape=SHAPE,
    seed=1,
    context=64,
    lr=0.01,
    batch_tokens=1024,
    planned_tokens=3072,
)


def log(folder, step, **values):
    append_entry(folder, JournalEntry(step=step, tokens=1024 * step, **values))


def test_a_resumed_run_after_a_torn_line(tmp_path):
    start_journal(tmp_path, HEADER)
    for step in (1, 2, 3):
        log(tmp_path, step, val_loss=9.0)
    with (tmp_path / "journal.jsonl").open("a") as stream:
        stream.write('{"step": 4, "tok')
    assert len(read_journal(tmp_path).entries) == 3
    start_journal(tmp_path, HEADER)
    log(tmp_path, 2, train_loss=5.0)
    log(tmp_path, 2, val_loss=4.0, status="finished")
    journal = read_journal(tmp_path)
    assert [(it.train_loss, it.val_loss) for it in journal.entries] == [(None, 9), (5, 4)]
    assert (journal.header, journal.status) == (HEADER, "finished")


def test_a_folder_of_runs(tmp_path, write):
    for name, status in (("a", "finished"), ("b", "running"), ("c", "diverged")):
        start_journal(tmp_path / name, replace(HEADER, run=name))
        log(tmp_path / name, 1, val_loss=4.0)
        log(
            tmp_path / name,
            2,
            train_loss=float("nan") if name == "c" else 3.0,
            status=status,
            val_loss=3.0 if name == "a" else None,
        )
    start_journal(tmp_path / "d", HEADER)
    write("N,D,loss\n1e8,1e9,3", "runs.csv")
    write("{", "a/checkpoint/state.json")
    assert [it.status for it in read_runs(tmp_path).runs] == ["finished", "unfinished", "diverged"]
    finals = load_runs(tmp_path).finals()
    assert finals["loss"].fillna(0).tolist() == [3, 0]
    assert row_shape(finals.iloc[0]) == SHAPE and finals["lr"][0] == 0.01


def test_version_1_opens():
    (run,) = read_runs(Path(__file__).parent / "journal-v1.jsonl").runs
    assert (run.name, run.params, run.tokens, run.loss) == ("a", SHAPE.total_params, 3072, 3.5)


def test_a_newer_version_is_refused(write):
    with pytest.raises(InputError, match="Upgrade"):
        load_runs(write('{"kind": "isocost-journal", "format_version": 2}\n'))


@pytest.mark.parametrize("damage", [('"width": 32', '"width": {}'), ('"step": 1,', '"step" 1,')])
def test_a_damaged_journal_is_refused(write, damage):
    text = (Path(__file__).parent / "journal-v1.jsonl").read_text()
    with pytest.raises(InputError, match=r"wrong type|damaged"):
        load_runs(write(text.replace(*damage)))


def test_our_own_columns_are_not_listed(tmp_path):
    start_journal(tmp_path, HEADER)
    append_entry(tmp_path, JournalEntry(step=1, tokens=10**6, val_loss=3.0, status="finished"))
    assert "Columns of" not in str(isocost.read_runs(tmp_path))
