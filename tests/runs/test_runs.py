"""Which column is what, which rows are one run, and what is derived or refused."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isocost import InputError, make_shape
from isocost.errors import Diagnostic, StoredDiagnostic
from isocost.runs.columns import RUN_COLUMNS
from isocost.runs.counts import planned_runs
from isocost.runs.load import load_runs
from isocost.runs.run_table import row_shape
from isocost.runs.tables import read_table

CURVE = "run,params,tokens,loss\na,1e8,1e9,4\na,1e8,2e9,3.5\n"


@pytest.mark.parametrize(
    ("headers", "chosen"),
    [
        ("train_loss,val_loss", 1),
        ("loss,eval/loss", 1),
        ("loss,train/loss", 0),
        ("val_ppl,Training Loss", 1),
        ("loss,task_loss,aux_loss,val_loss_std", 0),
        ("eval/wiki/loss,validation_loss,test_loss", 1),
        ("L,loss", 1),
    ],
)
def test_the_loss_is_chosen(write, finals, headers, chosen):
    values = ",".join(str(2 + place) for place in range(headers.count(",") + 1))
    assert finals(write(f"N,D,{headers}\n1e8,1e9,{values}\n")) == [(1e8, 1e9, 2 + chosen)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("N,D,val_ppl\n1e8,1e9,20", "perplexity.*val_ppl"),
        ("N,D,loss\n1e8,1e9,20.5", "a sum or a perplexity"),
        ("N,D,val_a_loss,val_b_loss\n1e8,1e9,2,3", "val_a_loss, val_b_loss.*`loss_column="),
        ("N,D,loss,loss\n1e8,1e9,2,3", r"loss, loss \(2\)"),
        ("N,D,val_loss,train_loss\n1e8,1e9,,3", "blank in every row.*train_loss"),
        ("n_params,model_size,D,loss\n1e8,2e8,1e9,3", "n_params, model_size.*`column='params="),
        ("non_embedding_params,D,loss\n1e8,1e9,3", "`params=.*Candidates: non_embedding_params"),
        ("N,steps,batch_size,loss\n1e8,1000,512,3", "`tokens_per_step="),
        ("N,steps,batch_size,seq_len,grad_accum,loss\n1e8,1000,8,1024,4,3", "`tokens_per_step="),
        ("N,eval/tokens,loss\n1e8,1e7,3", "does not give tokens"),
        ("width,layers,D,loss\n512,8,1e9,3", "does not give params"),
        ("N,D,loss\n1e8,1e9,3\n1300,26e9,2.5", "row 3: params.*millions"),
        ("N,D,loss\n1e8,2,3\n1e9,20,2.5", "every run: tokens.*billions"),
        ("N,D,loss\n1e8,2000,3\n1e9,20000,2.5", "every run: tokens.*millions"),
        ("N,D,loss\n1e5,2e9,3\n4e5,8e9,2.8\n1e6,2e10,2.5", "every run: params.*thousands"),
        ("N,D,loss\n1e8,2e6,3\n4e8,8e6,2.8\n1e9,2e7,2.5", "every run: tokens.*thousands"),
        ("N,D,width,layers,loss\n124000,1e9,768,12,3", "too few for the width"),
        ("N,D,loss\n1e8,1e9,3\nD,N,loss\n2e9,2e8,3", "row 3.*not a number"),
        ("run,N,D,split,loss\na,1e8,1e9,val,3\na,1e8,1e9,train,2", "has val, train.*`where="),
        ("N,D,C,loss\n1e5,1e9,6e17,3", "another unit"),
        ("N,D,loss\n-1e8,1e9,3", "negative"),
        (CURVE + ",1e8,3e9,3.3", "row 4 has no run name"),
    ],
)
def test_nothing_is_guessed(write, text, cause):
    with pytest.raises(InputError, match=cause):
        load_runs(write(text))


def test_flags_settle_what_is_ambiguous(write, cli):
    path = write("big,small,D,ppl,C\n2e8,1e8,1e9,20,1\n")
    outcome = cli("runs --json", path, "--column params=Small --column flops= --loss-column ppl")
    assert outcome.json["runs"][0]["params"] == 1e8
    assert outcome.json["runs"][0]["loss"] == pytest.approx(np.log(20))
    assert 'params is "small"' in outcome.json["notes"][0] and "logarithm" in outcome.err
    assert cli("runs", path, "--column param=big").refused("Did you mean params")


@pytest.mark.parametrize(
    "text",
    [
        "params,flops,loss\n1e8,6e17,3",
        "params,total_gflops,loss\n1e8,6e8,3",
        "tokens,flops,loss\n1e9,6e17,3",
        "params,steps,tokens_per_step,loss\n1e8,1000,1e6,3",
        "params,steps,global_batch_size,seq_len,gpus,loss\n1e8,1000,500,2000,8,3",
        "params,step,batch_tokens,loss\n1e8,400,1e6,4\n1e8,700,2e6,3",
        "params,step,tokens,loss\n1e8,500,5e8,\n1e8,1000,,3",
        "params,_step,train/global_step,batch_tokens,loss\n1e8,7,1000,1e6,3",
        "params,tokens,tflops,loss\n1e8,1e9,400,3",
    ],
)
def test_what_is_implied_is_derived(write, finals, text):
    assert finals(write(text)) == [(1e8, 1e9, 3)]


def test_params_are_counted_from_a_whole_shape(write):
    table = load_runs(write("d_model,depth,ffn,vocab,gated,tied,D,loss\n64,2,256,300,no,yes,1e6,3"))
    shape = make_shape(64, 2, ffn=256, vocab=300, gated=False, tied=True)
    assert row_shape(table.points.iloc[0]) == shape
    assert table.points["params"][0] == shape.total_params


def test_tiny_runs_and_a_crashed_one_are_not_wrong_units(write, finals):
    text = "N,D,loss\n1e4,1e5,4\n2e4,3e7,3\n7e9,5e5,11\n"
    assert len(finals(write(text))) == 3


def test_rows_that_share_a_name_are_one_curve_unless_told(write, cli, finals):
    assert finals(write(CURVE)) == [(1e8, 2e9, 3.5)]
    assert "--each-row-final" in cli("runs", write(CURVE)).out
    names = finals(write(CURVE), ("run",), each_row_final=True)
    assert names == [("a (row 2)",), ("a (row 3)",)]


@pytest.mark.parametrize(
    ("text", "runs"),
    [
        ("params,tokens,loss\n1e8,1e9,4\n1e8,2e9,3", 2),
        ("model,params,tokens,loss\ns,1e8,1e9,4\ns,1e8,2e9,3", 2),
        ("params,steps,tokens,loss\n1e8,1,1e9,4\n1e8,2,2e9,3", 2),
        ("params,step,tokens,loss\n1e8,1,1e9,4\n1e8,2,2e9,3", 1),
        ("tokens,loss\n1e9,4\n2e9,3", 1),
        ("lr,tokens,loss\n1e-3,1e9,4\n2e-3,1e9,3", 2),
        ("run,params,tokens,loss\na,1e8,1e9,4\na,2e8,2e9,3", 2),
        ("run,seed,tokens,loss\na,1,1e9,4\na,2,2e9,3", 2),
        ("run,lr,tokens,loss\na,1e-3,1e9,4\na,2e-3,2e9,3", 2),
        ("run,lr,step,loss\na,1e-3,1,4\na,2e-3,1,4\na,1e-3,2,3\na,2e-3,2,3", 2),
        ("run,lr,step,loss\na,1e-3,1,4\na,2e-3,2,4\na,1e-3,3,3", 1),
        ("run,params,tokens,loss\na,1e8,1e9,4\na,,2e9,3", 1),
        ("run,shape,step,loss\na,deep,1,4\na,Deep,2,3", 1),
        ("params,tokens,loss,task,acc\n1e8,1e9,3,x,0.5\n1e8,1e9,3,y,0.6\n1e8,2e9,2,x,0.7", 2),
        ("params,step,loss\n" + "".join(f"{n}e8,{s},3\n" for n in (1, 2) for s in range(9)), 2),
    ],
)
def test_rows_are_gathered_into_runs(write, text, runs):
    points = load_runs(write(text), need=["loss"]).points
    assert points["run"].nunique() == runs and len(points) == len(text.splitlines()) - 1


def test_a_kept_column_tells_runs_apart(write, finals):
    text = "run,Source,params,tokens,loss\na,web,1e8,1e9,4\na,code,1e8,1e9,2\n"
    runs = finals(write(text), ("run", "loss"), keep=["source"])
    assert runs == [("a (source web)", 4), ("a (source code)", 2)]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 5), st.floats(1, 9)), min_size=1))
def test_points_are_sorted_and_the_later_entry_wins(logged):
    frame = pd.DataFrame(logged, columns=["run", "step", "loss"])
    points = load_runs(frame, need=["loss"], resets="replace", unit="loss=nats").points
    latest = {(run, step): loss for run, step, loss in logged}
    order = list(dict.fromkeys(run for run, _, _ in logged))
    expected = sorted(latest.items(), key=lambda it: (order.index(it[0][0]), it[0][1]))
    assert [
        ((run, step), loss) for run, step, loss in points[["run", "step", "loss"]].values
    ] == expected


@pytest.mark.parametrize(
    ("losses", "kept"),
    [(",4,,3,", [4, 3]), ("4,3,,", [4, 3, np.nan]), (",4,,nan", [4, np.nan])],
)
def test_a_loss_not_logged_differs_from_one_not_finite(write, losses, kept):
    text = "step,loss\n" + "".join(f"{n},{it}\n" for n, it in enumerate(losses.split(",")))
    np.testing.assert_equal(load_runs(write(text), need=["loss"]).points["loss"].tolist(), kept)


def test_incomplete_and_unfinished_runs_are_named(write):
    text = "Name,State,N,D,loss\na,finished,1e8,1e9,3\nb,crashed,1e8,1e8,5\nc,finished,,1e9,3\n"
    table = load_runs(write(text))
    assert table.finals()["run"].tolist() == ["a"]
    assert [(it.row, it.reason) for it in table.skipped] == [(4, "no params"), (3, "not finished")]
    assert len(table.warnings) == 2


def test_an_unreadable_column_matters_only_if_needed(write):
    path = write("N,D,loss,lr\n1e8,1e9,3,cosine\n")
    assert "lr was left out" in load_runs(path).warnings[0]
    with pytest.raises(InputError, match="cosine"):
        load_runs(path, need=["lr", "loss"])


@pytest.mark.parametrize(
    ("other", "losses"),
    [
        ("a,1e8,1e9,4.2\na,1e8,2e9,3.6", [3.5, 3.6]),
        ("a,1e8,4e9,3.2", [3.5, 3.2]),
        ("a,1e8,2e9,3.4\na,1e8,3e9,3.3", [3.3]),
        ("a,1e8,2e9,3.5", [3.5]),
    ],
    ids=["another run", "a longer run", "a continuation", "a copy"],
)
def test_one_name_in_two_files(write, finals, other, losses):
    files = [write(CURVE, "1.csv"), write(f"run,params,tokens,loss\n{other}", "2.csv")]
    assert [loss for *_, loss in finals(files)] == losses


def test_folders_and_globs(write, finals, tmp_path):
    write("step,loss\n1,5\n2,4\n3,9\n", "logs/part-9.csv")
    write("step,loss\n3,3\n", "logs/part-10.csv")
    write('{"hidden_size": 8}', "logs/config.json")
    write("Started on Monday.", "logs/notes.txt")
    assert len(finals(tmp_path / "logs", ("loss",))) == 2
    assert finals(f"{tmp_path}/*/*.csv", ("step", "loss"), one_run=True) == [(3, 3)]
    with pytest.raises(InputError, match="No file matches"):
        load_runs(f"{tmp_path}/*.tsv")


def test_training_and_validation_losses_are_not_mixed(write):
    files = [write(f"N,D,{it}_loss\n1e8,1e9,3", f"{it}.csv") for it in ("train", "val")]
    with pytest.raises(InputError, match="do not compare"):
        load_runs(files)


def test_a_frame_is_left_as_it_was():
    frame = pd.DataFrame({"run": ["a", "a"], "N": 1e8, "D": [2e9, 1e9], "loss": [np.inf, 3]})
    before = frame.copy()
    load_runs(frame)
    pd.testing.assert_frame_equal(frame, before)


def test_planned_runs_are_completed_and_checked(write):
    assert planned_runs(read_table(write("N,C\n1e8,6e17"), RUN_COLUMNS))["tokens"][0] == 1e9
    with pytest.raises(InputError, match=r"tokens.*billions"):
        planned_runs(read_table(write("N,D\n1e8,2"), RUN_COLUMNS))


@pytest.mark.parametrize(
    ("header", "cell"),
    [("n_active", 2e8), ("num_active", 2e8), ("nactiveparams", 2e8), ("Active (B)", 0.2)],
)
def test_active_parameters_are_n_in_any_spelling(write, finals, header, cell):
    assert finals(write(f"N,{header},D,loss\n1e9,{cell},1e10,3")) == [(2e8, 1e10, 3)]
    with pytest.raises(InputError, match="Or leave it out"):
        load_runs(write(f"N,{header},D,loss\n1e9,some,1e10,3"))


def test_a_flag_called_active_is_no_count(write, finals):
    assert finals(write("N,active,D,loss\n1e9,1,1e10,3")) == [(1e9, 1e10, 3)]


def test_notes_and_warnings_can_be_saved_as_json(write, tmp_path):
    rows = ["a,100,1,5,x,", "a,100,1,4,x,", "a,100,2,3,x,", "b,,2,3,x,", "c,200,2,3,x,crashed"]
    write("\n".join(["Name,Size (M),step,loss,heads,state", *rows, "Total,1,1,1,x,"]))
    write("no table", "notes.txt")
    table = load_runs(tmp_path, tokens_per_step="1B")
    found = [*table.notes, *table.warnings, *(each.reason for each in table.skipped)]
    assert len({each.code for each in found}) >= 10
    for each in found:
        assert isinstance(each, Diagnostic)
        saved = StoredDiagnostic(**json.loads(json.dumps(vars(StoredDiagnostic.of(each)))))
        assert (saved.restored().code, saved.restored()) == (each.code, each)
