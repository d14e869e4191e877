import json

import pytest

from isocost.runs.journal import read_journal
from isocost.training.loop import train_run

FSDP = {"sharding": "fsdp"}
LAYOUTS = {
    2: [{}, FSDP, {"tp": 2}, {"pp": 2}],
    4: [{"tp": 2}, FSDP | {"tp": 2}, FSDP | {"pp": 2}, {"pp": 2, "tp": 2}, {"pp": 2}],
}


@pytest.fixture(scope="module")
def variants(config):
    """Sizes that split unevenly, with clipping at work."""
    sizes = {"layers": 3, "heads": 4, "kv_heads": 2, "head_dim": 8, "ffn": 86, "vocab": 257}
    plain = config.changed(
        tokens=8 * 128,
        shape=sizes | {"gated": False},
        micro_batch=2,
        optimizer={"clip": 0.3, "eps": 1e-4},
        records={"log_every": 1, "validate_every": 3},
    )
    rich = plain.changed(
        shape={"gated": True, "tied": True, "qk_norm": True},
        optimizer={"name": "muon"},
        recompute="full",
    )
    return [plain, rich]


def losses(folder):
    entries = read_journal(folder).entries
    return [loss for each in entries for loss in (each.train_loss, each.val_loss) if loss]


@pytest.mark.parametrize("processes", [2, 4])
def test_every_layout_gives_the_single_process_losses(
    variants, as_file, torchrun, tmp_path, processes
):
    files = {}
    for number, config in enumerate(variants if processes == 2 else variants[1:]):
        expected = losses(train_run(config, tmp_path / f"alone-{number}").folder)
        for layout in LAYOUTS[processes]:
            files[as_file(config.changed(parallelism=layout), f"{len(files)}")] = expected
    unfinished = as_file(config.changed(parallelism=LAYOUTS[processes][1]), "unfinished")
    finished = torchrun(processes, "train_each.py", *files, unfinished)
    assert finished.returncode == 0, finished.stderr
    for file, wanted in files.items():
        assert losses(file.with_suffix("")) == pytest.approx(wanted, abs=1e-5), file.read_text()
    resumed_alone = train_run(config, unfinished.with_suffix(""))
    assert losses(resumed_alone.folder) == pytest.approx(expected, abs=1e-5)


# AdamW with a large eps shows a gradient's scale. FSDP cuts through the matrices of six experts.
MIXTURES = {
    "adamw": {"optimizer": {"name": "adamw"}, "shape": {"shared_ffn": 0}},
    "muon": {},
    "six": {"shape": {"experts": 6, "gated": False}, "recompute": "full"},
}
EXPERT_LAYOUTS = {
    2: {
        "adamw": [{"ep": 2}, {"tp": 2, "ep": 2}],
        "six": [{}, FSDP | {"ep": 2, "compiled": True}, {"ep": 2}],
    },
    4: {
        "muon": [{"ep": 2}, {"tp": 2, "ep": 4}, FSDP | {"pp": 2, "ep": 2}],
        "six": [FSDP, FSDP | {"tp": 2, "ep": 2}],
    },
}


@pytest.mark.parametrize("processes", [2, 4])
def test_every_layout_of_a_mixture_gives_the_single_process_losses_and_balance(
    mixture, as_file, torchrun, tmp_path, processes
):
    """The last run is left unfinished, and resumed by one process."""

    def journal(folder):
        return losses(folder) + [it.max_expert_load for it in read_journal(folder).entries]

    base = mixture.changed(
        tokens=5 * 128,
        micro_batch=2,
        data={"validation_tokens": 80},
        optimizer={"name": "muon", "clip": 0.3, "eps": 1e-4},
        routing={"aux_loss": 0.1, "bias_rate": 0.01},
        schedule={"warmup_steps": 1},
        records={"log_every": 1},
    )
    runs = []
    for name, layouts in EXPERT_LAYOUTS[processes].items():
        config = base.changed(**MIXTURES[name])
        expected = journal(train_run(config, tmp_path / name).folder)
        runs += [(config.changed(**layout), expected) for layout in layouts]
    names = [*range(len(runs) - 1), "unfinished"]
    files = [as_file(run, name) for (run, _), name in zip(runs, names, strict=True)]
    finished = torchrun(processes, "train_each.py", *files)
    assert finished.returncode == 0, finished.stderr
    train_run(config, tmp_path / "unfinished")
    for file, (_, wanted) in zip(files, runs, strict=True):
        assert journal(file.with_suffix("")) == pytest.approx(wanted, abs=1e-5), file.read_text()


def test_a_long_pipeline_with_few_or_many_micro_batches(variants, as_file, torchrun, tmp_path):
    config = variants[0].changed(tokens=4 * 128)
    expected = losses(train_run(config, tmp_path / "alone").folder)
    files = [as_file(config.changed(pp=3, micro_batch=it), f"{it}") for it in (1, 4, 8)]
    finished = torchrun(3, "train_each.py", *files)
    assert finished.returncode == 0, finished.stderr
    for file in files:
        assert losses(file.with_suffix("")) == pytest.approx(expected, abs=1e-5)


def test_every_layout_compiles_in_bf16(variants, as_file, torchrun, tmp_path):
    config = variants[1].changed(tokens=4 * 128, precision="bf16", recompute="none")
    expected = train_run(config, tmp_path / "alone").final_loss
    compiled = (config.changed(parallelism=it, compiled=True) for it in LAYOUTS[2])
    compiled = [it.changed(recompute=it.parallelism.tp > 1) for it in compiled]
    files = [as_file(each, f"{number}") for number, each in enumerate(compiled)]
    finished = torchrun(2, "train_each.py", *files)
    assert finished.returncode == 0, finished.stderr
    assert [losses(f.with_suffix(""))[-1] for f in files] == pytest.approx([expected] * 4, abs=0.01)


def test_the_command_prints_one_answer(config, as_file, torchrun, tmp_path):
    finished = torchrun(
        2, "-m", "isocost", "train", as_file(config), "--out", tmp_path / "o", "--json"
    )
    alone = train_run(config, tmp_path / "alone")
    assert json.loads(finished.stdout)["final_loss"] == pytest.approx(alone.final_loss, abs=1e-5)
