import json
import math
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from isocost.config.run_file import read_run_file
from isocost.errors import InputError
from isocost.runs.journal import read_journal
from isocost.runs.load import load_runs
from isocost.training.corpus import corpus_vocab
from isocost.training.loop import train_run
from isocost.training.run_folder import DivergenceMonitor, RunFolder

HERE = Path(__file__).parent


def stop_at(step):
    return lambda entry: entry.step == step


def curve(folder):
    entries = read_journal(folder).entries
    return [(each.step, each.lr, each.val_loss) for each in entries if each.val_loss]


@pytest.fixture(scope="module")
def straight(config, tmp_path_factory):
    return train_run(config, tmp_path_factory.mktemp("straight"))


@pytest.mark.usefixtures("ticking_clock")
def test_a_run_learns_and_its_journal_is_a_run_table(cli, config, as_file, tmp_path, straight):
    answer = cli("train", as_file(config), "--json --out", tmp_path / "out").json
    assert answer["final_loss"] == straight.final_loss < 3
    assert answer["mfu"] is None
    (final,) = load_runs(tmp_path / "out").finals().itertuples()
    assert (final.params, final.tokens) == (config.shape.total_params, 2560)
    assert final.loss == straight.final_loss
    journal = read_journal(tmp_path / "out")
    assert journal.header.versions["torch"] == torch.__version__
    assert journal.entries[-1].tokens_per_s == 5 * 128
    assert journal.entries[-1].peak_memory_gb > 0


def test_the_example_trains(tmp_path):
    example = read_run_file(HERE.parents[1] / "examples/tiny.toml", corpus_vocab)
    assert train_run(example.changed(tokens="30k"), tmp_path).final_loss < 3.3


def test_a_finished_run_is_not_trained_again(config, straight):
    before = (straight.folder / "journal.jsonl").read_bytes()
    assert train_run(config, straight.folder, watch=pytest.fail) == straight
    assert (straight.folder / "journal.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    "change",
    [
        {"schedule": {"kind": "cosine"}},
        {"optimizer": {"name": "muon"}, "precision": "bf16"},
    ],
)
def test_a_resumed_run_has_the_same_learning_rates_and_losses(config, tmp_path, change):
    config = config.changed(**change)
    train_run(config, tmp_path / "whole")
    for step in (5, 15):
        assert train_run(config, tmp_path / "parts", watch=stop_at(step)).status == "stopped"
    assert train_run(config, tmp_path / "parts").own_tokens == config.tokens
    assert curve(tmp_path / "parts") == curve(tmp_path / "whole")
    assert [each.step for each in RunFolder(tmp_path / "parts").checkpoints()] == [20]


def test_accumulation_gives_the_same_loss(config, tmp_path, straight):
    run = train_run(config.changed(micro_batch=3), tmp_path)
    assert run.final_loss == pytest.approx(straight.final_loss, abs=1e-5)


def test_a_branch_ends_as_a_run_of_its_own_would(cli, config, as_file, tmp_path, straight):
    long = as_file(config.changed(tokens=5120), "long")
    assert cli("train", long, "--keep-for 1280 2560 --out", tmp_path / "trunk").status == 0
    flags = ("--json --trunk", tmp_path / "trunk", "--out")
    branch = cli("train", as_file(config), *flags, tmp_path / "branch").json
    assert branch["final_loss"] == straight.final_loss
    assert (branch["tokens"], branch["own_tokens"]) == (2560, 512)
    faster = as_file(config.changed(optimizer={"lr": 0.02}))
    assert cli("train", faster, *flags, tmp_path / "b").refused("optimizer.lr is 0.01 there")
    too_short = as_file(config.changed(tokens=640))
    assert cli("train", too_short, *flags, tmp_path / "c").refused("kept no checkpoint")
    assert cli("train", as_file(config), *flags, tmp_path / "b").status == 0


@pytest.mark.parametrize("lr", [3.0, 1e30])
def test_a_diverged_run_stops_early_and_is_marked(config, tmp_path, lr):
    run = train_run(config.changed(optimizer={"lr": lr}, tokens=200 * 128), tmp_path)
    assert (run.status, run.final_loss) == ("diverged", None)
    assert run.steps < 50
    assert read_journal(tmp_path).status == "diverged"


def test_noise_and_passing_spikes_are_not_divergence():
    random = np.random.default_rng(0)
    healthy = 1.2 + 4 * np.exp(-np.arange(20_000) / 100) + random.gamma(1, 0.6, 20_000)
    healthy[9000:9200] += 6
    assert not DivergenceMonitor().diverged(healthy, 20_000)
    assert not any(
        DivergenceMonitor().diverged(healthy[:steps], steps) for steps in range(50, 2000, 50)
    )
    healthy[9000:] += 2
    assert DivergenceMonitor().diverged(healthy[:11_000], 20_000)
    assert DivergenceMonitor().diverged([5.0, math.nan], 20_000)


def test_another_runs_folder_is_never_touched(config, straight, tmp_path):
    before = {file: file.read_bytes() for file in straight.folder.rglob("*.*")}
    with pytest.raises(InputError, match="seed is 1 there and 2 here"):
        train_run(config.changed(seed=2), straight.folder)
    with pytest.raises(InputError, match="corpus is"):
        train_run(config.changed(data={"corpus": "stdlib"}), straight.folder)
    assert {file: file.read_bytes() for file in straight.folder.rglob("*.*")} == before
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="other files"):
        train_run(config, tmp_path)


def test_two_launches_cannot_share_a_folder(config, tmp_path):
    with pytest.raises(InputError, match="Another process"):
        train_run(config, tmp_path, watch=lambda _: train_run(config, tmp_path))


def test_a_node_that_does_not_know_its_rank_stops(config, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="torchrun"):
        train_run(config, tmp_path)


@pytest.mark.parametrize("room", [1500, 50_000])
def test_a_full_disk_loses_nothing(config, tmp_path, straight, room):
    train_run(config, tmp_path, watch=stop_at(5))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(InputError, match="File too large"):
            train_run(config, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.step for each in RunFolder(tmp_path).checkpoints()] == [5]
    assert train_run(config, tmp_path).final_loss == straight.final_loss
    assert curve(tmp_path) == curve(straight.folder)


@pytest.mark.usefixtures("ticking_clock")
def test_a_crash_at_any_file_operation_resumes_to_the_same_loss(config, tmp_path, monkeypatch):
    """A copy of the folder taken before each rename or removal is what a kill there leaves."""
    config = config.changed(tokens=6 * 128, records={"log_every": 3, "checkpoint_minutes": 1e-3})
    snapshots = []

    def watched(operation):
        def call(*arguments, **options):
            snapshots.append(shutil.copytree(tmp_path / "live", tmp_path / str(len(snapshots))))
            return operation(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        expected = train_run(config, tmp_path / "live").final_loss
    assert len(snapshots) > 20
    for snapshot in snapshots:
        assert train_run(config, snapshot).final_loss == expected
        assert curve(snapshot) == curve(tmp_path / "live")


@pytest.mark.parametrize("model", ["config", "mixture"])
def test_killed_and_terminated_processes_resume_to_the_same_loss(request, as_file, tmp_path, model):
    config, folder = request.getfixturevalue(model), RunFolder(tmp_path / "out")
    straight = train_run(config, tmp_path / "straight")

    def train_until(number, step, config):
        command = [sys.executable, HERE / "signal_at.py", str(int(number)), str(step)]
        command += ["train", as_file(config), "--out", folder.path]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        assert process.returncode == -number, process.stderr
        journalled = read_journal(folder.path).entries[-1].step
        return folder.checkpoints()[-1].step, journalled, process.stderr

    always_saving = config.changed(records={"checkpoint_minutes": 1e-3})
    assert train_until(signal.SIGKILL, 10, always_saving)[:2] == (5, 10)
    saved, journalled, message = train_until(signal.SIGTERM, 13, config)
    assert saved == journalled == 13
    assert "The same command resumes it" in message
    assert train_run(config, folder.path).final_loss == straight.final_loss
    assert curve(folder.path) == curve(straight.folder)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"\x80" * len(data)])
def test_a_damaged_checkpoint_is_refused(config, tmp_path, damage, capfd):
    train_run(config, tmp_path, watch=stop_at(5))
    (shard,) = tmp_path.rglob("*.safetensors")
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(InputError, match="Restore it"):
        train_run(config, tmp_path)
    assert not capfd.readouterr().err


def test_a_checkpoint_is_written_in_small_files(config, tmp_path, straight, monkeypatch):
    monkeypatch.setattr("isocost.training.loop.CHECKPOINT_FILE_BYTES", 40_000)
    train_run(config, tmp_path, watch=stop_at(5))
    sizes = [file.stat().st_size for file in tmp_path.rglob("*.safetensors")]
    assert max(sizes) < 45_000 < sum(sizes) / 10
    assert train_run(config, tmp_path).final_loss == straight.final_loss


def test_resuming_unpickles_nothing(config, tmp_path, straight, monkeypatch):
    train_run(config, tmp_path, watch=stop_at(5))
    assert {file.suffix for file in tmp_path.rglob("checkpoints/*/*")} == {".json", ".safetensors"}
    for loader in ("pickle.load", "pickle.loads", "torch.load"):
        monkeypatch.setattr(loader, pytest.fail)
    assert train_run(config, tmp_path).final_loss == straight.final_loss


def test_stored_files_of_version_1_still_open(tmp_path):
    stored = shutil.copytree(HERE / "stored", tmp_path / "stored")
    config = read_run_file(stored / "run.toml")
    expected = RunFolder(stored / "run").result().final_loss
    (stored / "run/result.json").unlink()
    run = train_run(config, stored / "run", watch=lambda entry: entry.train_loss and pytest.fail())
    assert run.final_loss == pytest.approx(expected, rel=1e-5)


def test_a_later_format_is_refused(config, tmp_path):
    train_run(config, tmp_path, watch=stop_at(5))
    (manifest,) = tmp_path.rglob("checkpoint.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        train_run(config, tmp_path)


def test_running_out_of_memory_names_the_setting(config, tmp_path, monkeypatch):
    monkeypatch.setattr("isocost.training.model.Block.forward", lambda *_: torch.empty(2**55))
    with pytest.raises(InputError, match=r"Lower batch\.micro_sequences to 4"):
        train_run(config, tmp_path)
    with pytest.raises(InputError, match="recompute"):
        train_run(config.changed(micro_batch=1), tmp_path)


def test_heavy_repeats_are_warned_of(config, tmp_path):
    (warning,) = train_run(config.changed(data={"unique_tokens": 256}), tmp_path).warnings
    assert "10.0 times" in warning and warning.code == "training_repeats_data"
    assert json.loads((tmp_path / "result.json").read_text())["warnings"] == [warning]
    assert RunFolder(tmp_path).result().warnings == (warning,)


def test_the_commands_import_neither_torch_nor_altair_until_needed(cli, monkeypatch):
    script = (
        "import sys, isocost.api.training as api; assert 'torch' not in sys.modules; "
        "api.bench('16x1', vocab=64, context=8, global_batch=1, steps=1, breakdown=False); "
        "assert 'altair' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    monkeypatch.setattr("isocost.arguments.find_spec", lambda _: None)
    assert cli("train run.toml --out out").refused("`train` extra")
    assert cli("bench 64x2").refused("`train` extra")


def test_rope_theta_and_norm_eps_reach_the_model(config, tmp_path):
    changes = [{}, {"rope_theta": 100}, {"norm_eps": 1e-2}]
    runs = [train_run(config.changed(**it), tmp_path / str(n)) for n, it in enumerate(changes)]
    assert len({run.final_loss for run in runs}) == 3
