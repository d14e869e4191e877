"""What a study file asks for, seen through the dry run."""

import subprocess
import sys

import pytest

import isocost
from isocost.shapes.shape import make_shape
from isocost.studies.tasks import claimed

GPU = {"machine": {"gpu": "h100"}}


@pytest.fixture
def dry(tmp_path):
    def run(text, **options):
        (tmp_path / "study.toml").write_text(text)
        return isocost.study(tmp_path / "study.toml", dry_run=True, **options)

    return run


def main_runs(result):
    return [run for run in result.runs if run.role == "main"]


def test_wide_or_deep_is_priced_as_it_was_billed(examples, data, tmp_path, cli):
    profile = tmp_path / "profile.json"
    isocost.calibrate(data / "speed" / "wide-or-deep.csv", output=profile)
    plan = cli("study --dry-run --json", examples / "wide-or-deep.toml", "--profile", profile).json
    assert plan["parts"]["main"]["runs"] == 9
    assert plan["parts"]["main"]["cost"]["value"] == pytest.approx(1200, rel=0.15)


def test_wide_or_deep_has_the_published_models_and_lengths(examples):
    result = isocost.study(examples / "wide-or-deep.toml", dry_run=True)
    gains = {449_970_176: 65 * 1024, 473_628_672: 25 * 1536, 501_481_472: 17 * 2048}
    assert {run.params for run in result.runs} == {sum(pair) for pair in gains.items()}
    lengths = {(run.role, run.tokens // 262_144) for run in result.runs if run.role != "bench"}
    assert lengths == {("sweep", 3815), ("main", 30_518)}


def test_a_dry_run_needs_no_pytorch_and_writes_nothing(examples, tmp_path):
    call = f"isocost.study({str(examples / 'ladder.toml')!r}, out='out', dry_run=True)"
    code = f"import sys, isocost; sys.modules['torch'] = None; print(len({call}.runs))"
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    assert int(shown) >= 9
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("version", "share"), [(1, 0.5), (2, 0.6)])
def test_the_default_ladder_spends_far_less_than_separate_cosine_runs(dry, version, share):
    ladder = (
        f'format_version = {version}\n[ladder]\nsizes = ["256x4", "384x6", "512x8", "768x12"]\n'
    )
    separate = ladder + '[schedule]\nkind = "cosine"\n[sweep]\neach_size = true'
    assert (
        dry(ladder, gpu="h100").remaining.flops < share * dry(separate, gpu="h100").remaining.flops
    )


def test_a_ladder_keeps_the_cooldown_of_the_version_that_it_started_at(dry, tmp_path):
    text = '[ladder]\nsizes = "32x1"\ntokens = [204800, 409600]\n[optimizer]\nlr = 0.01\n'

    def shared_share(text, **options):
        short, long = dry(text, **options).runs
        return (long.tokens - long.own_tokens) / short.tokens

    with claimed(tmp_path / "old", 1), claimed(tmp_path / "new", 2):
        pass
    assert shared_share(text) == shared_share(text, out=tmp_path / "new") == 0.5
    assert shared_share(text, out=tmp_path / "old") == 0.8
    assert shared_share(f"format_version = 1\n{text}") == 0.8
    assert shared_share(f"{text}[schedule]\ncooldown = 0.1", out=tmp_path / "old") == 0.9


def test_a_check_can_have_grouped_attention(dry):
    text = '[ladder]\nsizes = "32x1"\nchecks = [{ size = "256x2", tokens = "1M", kv_heads = 1 }]'
    assert (
        dry(text).runs[-1].params
        == make_shape(256, 2, kv_heads=1, vocab=256, qk_norm=True).total_params
    )


def test_isoflop_runs_spend_their_budgets(dry):
    runs = main_runs(dry('[ladder]\nsizes = ["1M", "4M", "100M"]\nflops = [1e15, 4e15]'))
    assert [6 * run.params * run.tokens for run in runs] == pytest.approx(
        [1e15, 4e15] * 2, rel=0.01
    )


def test_a_ladder_varies_shape_repeats_and_seeds(dry):
    text = '[ladder]\nsizes = "20M"\nratios = [16, 128]\ntokens = ["1M", "4M"]\n'
    runs = main_runs(dry(text + 'unique_tokens = "2M"\nseeds = 2'))
    assert len({run.name for run in runs}) == 2 * 3 * 2
    assert [run.params for run in runs] == pytest.approx([20e6] * 12, rel=0.05)


def test_a_comparison_matches_block_parameters(dry):
    result = dry('tokens = "1B"\n[comparison]\nblock_params = "400M"\nratios = [32, 128, 256]')
    assert [run.params for run in main_runs(result)] == pytest.approx([400e6] * 9, rel=0.02)
    assert {role: part.runs for role, part in result.parts.items()} == {
        "bench": 3,
        "sweep": 9,
        "main": 9,
    }


def test_a_design_keeps_to_its_budget_and_more_money_only_adds_runs(dry):
    text = '[ladder]\nfinal = { size = "7B", tokens = "140B" }\n[shape]\nvocab = 50304'
    small, large = (dry(text, gpu="h100", budget=budget) for budget in (200, 3000))
    assert 100 < small.remaining.cost.value <= 160
    assert 1500 < large.remaining.cost.value <= 2400
    assert {run.name for run in main_runs(small)} < {run.name for run in main_runs(large)}
    with pytest.raises(isocost.NoAnswerError, match="needs a budget of"):
        dry(text, gpu="h100", budget=0.5)


def test_a_model_too_large_for_one_gpu_gets_more(dry):
    runs = main_runs(dry('[ladder]\nsizes = ["100M", "13B"]\ntokens = "10B"', gpu="h100"))
    assert runs[0].gpus == 1
    assert runs[1].gpus >= 4


@pytest.mark.parametrize(
    "typed",
    [
        '[Ladder]\nSizes = "32x1, 64x2"\nTokens-Per-Param = "10, 20"',
        '\ufeff[ladder]\r\nsizes = ["32 X 1", "64×2", "64x2"]\r\ntokens_per_param = [20.0, "10"]',
        'format_version = 2\nladder.sizes = "32x1,64x2"\nladder."tokens per param" = "10; 20"',
    ],
)
def test_ordinary_typing_gives_the_same_runs(dry, typed):
    clean = dry('[ladder]\nsizes = ["32x1", "64x2"]\ntokens_per_param = [10, 20]')
    assert set(dry(typed).runs) == set(clean.runs)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "one [ladder] table or one [comparison]"),
        ("format_version = 3", "Upgrade isocost"),
        ('[lader]\nsizes = "32x1"', "Did you mean ladder?"),
        ('[ladder]\nsize = "32x1"', "Did you mean sizes?"),
        ("[ladder]\nsizes = 32x1", "straight quotes"),
        ('[ladder]\nsizes = "big"', "not a number"),
        ("[ladder]\nsizes = 50", "with its unit"),
        ('[ladder]\nsizes = "0x1"', "width is 0"),
        ('[ladder]\nsizes = "32x1"\ntokens = "1M"\nflops = 1e12', "Keep one"),
        ('[ladder]\nsizes = "32x1"\nflops = 1e22', "tokens_per_param_range"),
        ('[ladder]\nsizes = "32x1"\ntokens = -5', "ladder.tokens"),
        ('[ladder]\nsizes = "32x1"\ntokens_per_param = "10,20"', "space after"),
        ('tokens = "1M"\n[ladder]\nsizes = "32x1"', "Move tokens"),
        ('[ladder]\nsizes = "32x1"\n[shape]\nwidth = 32', "only what all the models share"),
        ('[ladder]\nsizes = "32x1"\n[shape]\nvocab = 100', "the corpus needs 256"),
        ('[ladder]\nsizes = "32x1"\n[optimizer]\nrate = 1', "optimizer"),
        ('[ladder]\nsizes = "32x1"\n[schedule]\nwarmup_steps = 99999', "warm-up"),
        ('[ladder]\nsizes = "32x1"\n[machine]\ngpu = "h101"', "Unknown GPU"),
        ('[ladder]\nsizes = "32x1"\n[slurm]', "name the cluster's GPU"),
        ('[ladder]\nsizes = "32x1"\n[slurm.sbatch]\ntime = 9', "to keep its cap"),
        ('[ladder]\nsizes = "32x1"\nmore = "nothing.csv"', "does not exist"),
        ('budget = 5\n[ladder]\nsizes = "32x1"\n[machine]\ngpu = "cpu"', "needs a price"),
        ('[ladder]\nfinal = { size = "7B", tokens = "1T" }', "needs a budget"),
        ('[comparison]\nshapes = ["32x1", "16x4"]', "gives no length"),
        ('tokens = "1M"\n[comparison]\nshapes = ["32x1", "1M"]', "WIDTHxLAYERS"),
        ('tokens = "1M"\n[comparison]\nratios = [8, 32]', "block_params and ratios"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(cli, tmp_path, text, phrase):
    (tmp_path / "study.toml").write_text(text)
    outcome = cli("study --dry-run", tmp_path / "study.toml")
    assert outcome.refused(phrase), outcome.err


def test_a_launch_needs_a_folder_of_its_own(cli, study_file, tmp_path):
    pytest.importorskip("torch")
    file = study_file(ladder={"sizes": "16x1"})
    assert cli("study", file).refused("--out")
    assert cli("study", file, "--out", tmp_path).refused("holds other files")
    with claimed(tmp_path / "out", 2):
        assert cli("study", file, "--out", tmp_path / "out").refused("Another launch")


def test_a_study_for_gpus_is_not_trained_on_the_cpu(cli, study_file, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    file = study_file(ladder={"sizes": "16x1"}, **GPU)
    assert cli("study", file, "--out", tmp_path / "out").refused("this machine has 0 GPUs")


def test_a_study_that_would_wear_out_its_corpus_is_not_launched(cli, study_file, tmp_path):
    pytest.importorskip("torch")
    file = study_file(ladder={"sizes": "16x1", "tokens": "10B"})
    assert cli("study", file, "--out", tmp_path / "out").refused("larger data.corpus")
