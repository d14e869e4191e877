"""Real training of toy models, through the worker processes."""

import shutil
import signal
import subprocess
import sys

import pandas as pd
import pytest

import isocost
from isocost.config.run_file import read_run_file
from isocost.messages import studies as messages
from isocost.runs.journal import read_journal
from isocost.studies.launch import scheduler
from isocost.studies.launch.worker import Margins, Worker, create_job, earlier_jobs

pytest.importorskip("torch")

LADDER = {
    "sizes": ["16x1", "32x1", "48x1"],
    "tokens": [4096, 8192, 16384],
    "checks": [{"size": "64x1", "tokens": 20480}],
}
LONG_RUN = {"sizes": "16x1", "tokens": 128 * 500}


def tables(out):
    return {it.name: (it.read_bytes(), it.stat().st_mtime_ns) for it in out.glob("*.csv")}


@pytest.fixture(scope="module")
def ladder(write_study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ladder")
    file = write_study(folder, ladder=LADDER, machine={"price": 1})
    return isocost.study(file, out=folder / "out"), file, folder / "out"


@pytest.fixture
def copied(ladder, tmp_path):
    return shutil.copytree(ladder[2], tmp_path / "out")


@pytest.fixture(scope="module")
def undisturbed_loss(write_study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    return isocost.study(write_study(folder, ladder=LONG_RUN), out=folder / "out").runs[0].loss


def test_a_ladder_ends_with_tables_a_law_a_profile_and_a_report(ladder, cli):
    result, _, out = ladder
    assert result.status == "finished"
    assert {file.name for file in result.files if file.exists()} == {
        *("runs.csv", "curves.csv", "speeds.csv", "checks.csv"),
        *("law.json", "profile.json", "report.html"),
    }
    assert cli("fit --json", out / "runs.csv").json["runs_used"] == 9
    assert cli("fit --json", out / "curves.csv").json["runs_used"] == 9
    assert result.spent == pytest.approx(result.spent_gpu_hours)


def test_a_check_is_forecast_and_not_fitted(ladder):
    result, _, out = ladder
    (check,) = result.checks
    (said,) = isocost.predict(out / "law.json", at=out / "checks.csv").predictions
    assert check.forecast_loss.value == pytest.approx(said.loss.value)
    assert check.forecast_seconds.low < check.forecast_seconds.high
    assert "64x1" not in set(pd.read_csv(out / "runs.csv")["shape"])


def test_a_plan_from_the_folder_exports_the_run_that_the_study_would_make(ladder, tmp_path):
    out = ladder[2]
    isocost.plan(
        out, model="64x1", tokens=20480, gpu="cpu", price=1, precision="fp32", export=tmp_path
    )
    (check,) = out.glob("runs/64x1-*/*/recipe.toml")
    planned, made = (read_run_file(it) for it in (tmp_path / "run.toml", check))
    assert planned.learning_settings() == made.learning_settings()
    assert planned.data.corpus == made.data.corpus


def test_a_branch_trains_only_what_it_does_not_share_and_equals_a_whole_run(ladder, tmp_path):
    result, _, out = ladder
    run = next(run for run in result.runs if run.name == "32x1-16.4k")
    assert run.own_tokens == 16384 - 32 * 128
    config = next(out.glob("runs/32x1-*/16.4k-*/recipe.toml"))
    assert isocost.train(config, out=tmp_path).final_loss == pytest.approx(run.loss, rel=1e-4)


def test_called_again_it_trains_nothing_and_leaves_the_tables(ladder):
    result, file, out = ladder
    before = tables(out)
    again = isocost.study(file, out=out)
    assert (tables(out), again.spent, again.runs) == (before, result.spent, result.runs)
    assert isocost.study(file, out=out, dry_run=True).remaining.runs == 0


def test_an_extension_trains_only_what_is_new(copied, study_file, tmp_path):
    (tmp_path / "next.csv").write_text("Params;Tokens\n21k;32768\n")
    result = isocost.study(study_file(ladder=LADDER | {"more": "next.csv"}), out=copied)
    (task,) = earlier_jobs(copied)[-1].spec.tasks
    assert task.name == "32x1-32.8k"
    assert task.outcome(copied).own_tokens == 32768 - 64 * 128
    assert result.fit.runs_used == 10


def test_a_changed_config_is_never_mixed_with_the_old(copied, study_file):
    file = study_file(ladder={"sizes": "16x1", "tokens": 4096}, optimizer={"weight_decay": 0.0})
    result = isocost.study(file, out=copied)
    assert list(pd.read_csv(copied / "runs.csv")["run"]) == ["16x1-4.1k"]
    assert not (copied / "law.json").exists()
    assert not (copied / "checks.csv").exists()
    assert any("10 earlier runs" in warning for warning in result.warnings)
    assert [run.name for run in isocost.read_runs(copied).runs] == ["16x1-4.1k"]
    with pytest.raises(isocost.NoAnswerError, match="1 can be used"):
        isocost.fit(copied)


def test_one_failure_does_not_stop_the_rest(study_file, tmp_path):
    file = study_file(ladder={"sizes": ["960000x1", "16x1"], "tokens": 4096})
    result = isocost.study(file, out=tmp_path / "out")
    assert result.status == "incomplete"
    assert [run.status for run in result.runs] == ["failed", "finished"]
    assert "Out of memory" in result.warnings[0]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT])
def test_after_a_kill_the_same_command_goes_on(
    blow, study_file, tmp_path, launch, wait_until_held, undisturbed_loss
):
    file, out = study_file(ladder=LONG_RUN), tmp_path / "out"
    first = launch(file, out)
    wait_until_held(out, lambda: first.poll() is not None)
    first.send_signal(blow)
    first.wait()
    result = isocost.study(file, out=out)
    jobs = earlier_jobs(out)
    assert [job.status().stopped for job in jobs] == [True, False]
    assert result.runs[0].loss == undisturbed_loss
    assert result.spent_gpu_hours * 3600 == pytest.approx(sum(it.status().seconds for it in jobs))


def test_the_cap_stops_a_run_with_its_progress_saved(study_file, tmp_path, scripted, monkeypatch):
    monkeypatch.setattr(scheduler, "_WORKER", ("-c", "import scripted; scripted.slow_worker()"))
    file, out = study_file(ladder={"sizes": "16x1", "tokens": "1M"}), tmp_path / "out"
    result = isocost.study(file, out=out, budget=12, price=1)
    assert result.status == "capped"
    assert 12 - 3 / 3600 < result.spent <= 12
    assert "Raise `budget`" in result.summary().headline
    assert isocost.study(file, out=out, budget=12, price=1).spent == result.spent
    (job,) = earlier_jobs(out)
    assert job.status().stopped
    assert job.spec.tasks[0].folder(out).checkpoints()[-1].step == job.status().step > 0


def test_a_comparison_sweeps_times_and_compares(study_file, tmp_path):
    file = study_file(
        tokens=128 * 60,
        comparison={"shapes": {"deep": "16x4", "wide": "32x1"}, "seeds": 2},
        sweep={"tokens": 128 * 20, "extensions": 1},
        records={"validate_every": 5},
        machine={"price": 0.05},
    )
    result = isocost.study(file, out=tmp_path / "out")
    assert result.status == "finished"
    assert {bill.name for bill in result.comparison.shapes} == {"deep", "wide"}
    runs = pd.read_csv(tmp_path / "out" / "runs.csv")
    assert list(runs["run"]) == ["deep-1", "deep-2", "wide-1", "wide-2"]
    assert dict(zip(runs["shape"], runs["lr"], strict=True)) == {
        tuned.shape: tuned.rate for tuned in result.rates
    }


def test_a_run_on_two_processes_goes_through_torchrun(study_file, tmp_path):
    file = study_file(ladder={"sizes": "16x1", "tokens": [4096, 8192]}, machine={"gpus_per_run": 2})
    result = isocost.study(file, out=tmp_path / "out")
    assert result.status == "finished"
    journal = read_journal(next((tmp_path / "out").glob("runs/*/8.19k-*")))
    assert (journal.header.details["devices"], journal.header.details["first_step"]) == (2, 16)


def test_a_study_of_which_nothing_finishes_is_an_error(study_file, tmp_path, cli):
    file = study_file(ladder={"sizes": "16x1", "tokens": 4096}, shape={"qkv_bias": True})
    assert cli("study", file, "--out", tmp_path / "out").refused("No run finished", "qkv_bias")


def test_a_worker_words_its_error_for_the_terminal(ladder, tmp_path, monkeypatch):
    def refuse(*_):
        raise messages.study_budget_needs_price("cpu")

    monkeypatch.setattr(Worker, "_run_task", refuse)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    spec = earlier_jobs(ladder[2])[0].spec
    job = create_job(tmp_path, spec.tasks, price=None, margins=spec.margins, on_slurm=False)
    with pytest.raises(isocost.InputError):
        Worker(job).work()
    assert job.failure().endswith("Give --price.")


def test_a_job_that_hangs_is_killed_at_its_allowance(ladder, tmp_path, scripted):
    task = earlier_jobs(ladder[2])[0].spec.tasks[0]
    margins = Margins(launch=100, saving=0, heartbeat=5000)
    job = create_job(
        tmp_path, [task], price=3600, allowance_seconds=1000, margins=margins, on_slurm=False
    )
    words = [sys.executable, "-c", "import scripted; scripted.hung_worker()", job.folder]
    ended = subprocess.run(words, input=b"", stdout=subprocess.PIPE, check=False)
    assert (ended.returncode, float(ended.stdout)) == (-signal.SIGALRM, 1000 - 100)
    assert job.status().seconds == 1000
