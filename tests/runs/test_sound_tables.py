"""Tables that would bend a fit give the clean answer, or a refusal that names the way out."""

import json

import numpy as np
import pandas as pd
import pytest

import isocost

SIZES = np.array([2e7, 5e7, 1.2e8, 3e8, 7e8])


def loss_of(params, tokens):
    return 1.8 + 400 / params**0.34 + 900 / tokens**0.32


def ladder(ratios=(6, 17, 45, 130)):
    params = SIZES.repeat(len(ratios))
    tokens = params * np.tile(ratios, len(SIZES))
    noise = np.random.default_rng(0).normal(1, 0.002, len(params))
    loss = loss_of(params, tokens) * noise
    return pd.DataFrame({"params": params, "tokens": tokens, "loss": loss})


def named(table):
    return table.assign(run=[f"run-{place}" for place in range(len(table))])


def halves(table, one, other):
    return np.where(table["params"] < 2e8, one, other)


def fitted(table, sparsity=1, **flags):
    """The rows behind the law, and its forecast with the interval."""
    fit = isocost.fit(table, form="chinchilla", resamples=20, **flags)
    run = {"params": sparsity * 7e9, "active_params": "7B", "tokens": "140B"}
    answer = isocost.predict(fit.law, **run).to_dict()
    loss = answer["predictions"][0]["loss"]
    return [fit.runs_used, loss["value"], loss["low"], loss["high"]]


@pytest.fixture(scope="module")
def clean():
    return pytest.approx(fitted(ladder()), rel=1e-4)


@pytest.fixture
def saved(tmp_path):
    def save(table, name="runs.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("header", "one", "other"),
    [
        ("split", "val", "train"),
        ("phase", "Validation", "Training"),
        ("loss_type", "val_loss", "train_loss"),
        ("Dataset", "web", "code"),
        ("corpus_name", "web", "code"),
        ("config.data.dataset_path", "/data/web", "/data/code"),
        ("eval_set", "wiki", "books"),
        ("train_data", "web", "code"),
        ("data_mix", "v1", "v2"),
        ("language", "en", "fi"),
        ("tokenizer", "gpt2", "llama"),
        ("tokenizer_name_or_path", "gpt2", "llama"),
        ("vocab_size", 32000, 50304),
    ],
)
def test_losses_of_two_kinds_are_refused(cli, saved, clean, header, one, other):
    table = ladder()
    mixed = saved(table.assign(**{header: halves(table, one, other)}))
    for command in ("fit", "plan --flops 1e20", "next"):
        assert cli(command, mixed).refused(header, "--where", "--by")
    assert cli("runs", mixed).status == 0
    assert fitted(mixed, column=f"{header}=") == clean

    both = [table.assign(**{header: one}), table.assign(**{header: other}, loss=table.loss * 0.9)]
    files = [saved(part, f"{place}.csv") for place, part in enumerate(both)]
    assert cli("fit", *files).refused("0.csv", "1.csv")
    assert fitted(files, where=f"{header}={one}") == clean
    assert fitted(pd.concat(both), where=f"{header}={one}") == clean
    assert fitted(files, by=header)[0] == 2 * len(table)


def test_by_excuses_only_the_column_that_it_names(cli, saved):
    table = pd.concat([ladder().assign(optimizer=it, corpus=it) for it in "ab"])
    assert cli("fit", saved(table), "--by optimizer").refused("corpus")
    assert cli("fit", saved(table), "--where corpus=c").refused("a, b")
    table = table.assign(split="val", corpus=halves(table, "web", "code"))
    assert cli("fit", saved(table)).refused("corpus")


@pytest.mark.parametrize(
    ("header", "one", "other"),
    [
        ("vocab", 50257, 50304),
        ("split", "Val", "validation"),
        ("tokenizer", "GPT-2", "gpt2"),
        ("tag", "baseline", "rerun"),
        ("dataset", "10B", "100B"),
        ("time/data", 0.02, 0.03),
        ("corpus", "web", None),
    ],
)
def test_columns_that_show_no_second_kind(clean, header, one, other):
    assert fitted(ladder().assign(**{header: halves(ladder(), one, other)})) == clean


@pytest.mark.parametrize("shift", [0, 0.4, 0.6])
def test_perplexities_are_not_losses(cli, saved, shift):
    losses = ladder().assign(loss=lambda it: it.loss - shift)
    table = saved(losses.assign(loss=np.exp(losses.loss)))
    assert cli("fit", table).refused("perplexity", "--unit loss=perplexity")
    assert fitted(table, unit="loss=perplexity") == pytest.approx(fitted(losses), rel=1e-4)


def test_a_few_diverged_runs_do_not_make_a_perplexity(clean):
    diverged = ladder().head(3).assign(tokens=lambda it: 1.5 * it.tokens, loss=40)
    assert fitted(pd.concat([ladder(), diverged])) == clean


@pytest.mark.parametrize("ratios", [(6, 17, 45, 130), (20, 110, 380, 900)])
@pytest.mark.parametrize("unit", [1000, 2048, 1e6])
def test_tokens_in_another_unit(cli, saved, ratios, unit):
    table = ladder(ratios)
    scaled = saved(table.assign(tokens=table.tokens / unit))
    assert cli("fit", scaled).refused("tokens", "--unit tokens=")
    assert fitted(scaled, unit=f"tokens={unit}") == pytest.approx(fitted(table), rel=1e-4)


@pytest.mark.parametrize("column", ["params", "tokens"])
def test_the_largest_runs_alone_in_thousands(cli, saved, column):
    table = ladder()
    table.loc[18:, column] /= 1000
    assert cli("fit", saved(table)).refused(column, "thousands", "20, 21")


def test_copies_count_once(saved, clean):
    table = ladder()
    assert fitted(pd.concat([table, table])) == clean
    assert fitted(named(pd.concat([table, table]))) == clean
    assert fitted(pd.concat([table, table.round({"loss": 4})])) == clean
    assert fitted([saved(table), saved(table, "copy.csv")]) == clean
    assert fitted([saved(named(table)), saved(table.tail(5).assign(lr=1e-3), "part.csv")]) == clean


def test_a_file_of_one_diverged_run_does_not_stop_the_rest(saved, clean):
    blown_up = ladder().head(1).assign(loss=131.6, state="diverged", run="blown up")
    assert fitted([saved(named(ladder())), saved(blown_up, "other.csv")]) == clean


def test_seeds_are_not_copies():
    table = ladder()
    rounded = table.round({"loss": 2})
    assert fitted(pd.concat([table.assign(seed=1), table.assign(seed=2)]))[0] == 40
    assert fitted(named(pd.concat([rounded, rounded])))[0] == 40
    assert fitted(pd.concat([named(table), named(table).assign(loss=table.loss * 1.001)]))[0] == 40


@pytest.mark.parametrize("seed", range(4))
def test_repeating_or_reordering_rows_changes_no_fit_or_plan(seed):
    random = np.random.default_rng(seed)
    table = ladder().assign(lr=2e-3, batch_tokens=524288)
    table = pd.concat([table, table.assign(lr=4e-3, loss=table.loss * 1.01).head(7)])
    table = named(table) if seed % 2 else table
    rows = np.append(np.arange(len(table)), random.integers(len(table), size=30))
    other = table.iloc[random.permutation(rows)]
    assert fitted(other) == fitted(table)
    one, two = (isocost.plan(each, flops=1e21).to_dict() for each in (table, other))
    for name in ("params", "tokens", "loss", "best_size"):
        assert one[name] == two[name]


@pytest.mark.parametrize("header", ["active_params", "Activated parameters", "n_active"])
def test_compute_is_counted_on_active_parameters(clean, header):
    table = ladder()
    mixtures = table.assign(params=8 * table.params, **{header: table.params})
    assert fitted(mixtures, 8) == clean
    assert fitted(mixtures.rename(columns={"params": "total_params"}), 8) == clean
    assert "mixtures" in " ".join(isocost.fit(mixtures, form="chinchilla", resamples=0).notes)


def test_mixtures_are_not_taken_for_dense_models(cli, saved):
    table = ladder()
    assert cli("fit", saved(table.assign(experts=8))).refused("Row 2", "active_params")
    active = table.rename(columns={"params": "active_params"})
    assert cli("fit", saved(active.assign(experts=halves(table, 1, 8)))).refused("total")
    assert [it.code for it in isocost.fit(active, resamples=0).warnings] == ["total_params_unknown"]
    swapped = table.assign(active_params=8 * table.params)
    assert cli("fit", saved(swapped)).refused("160M active parameters of 20M")


@pytest.mark.parametrize("header", ["flops", "flops_budget"])
def test_stated_flops_tell_which_count_is_n(cli, saved, clean, header):
    table = ladder()
    counted, embeddings = table.params, 3e4 * table.params**0.5
    table = table.assign(params=counted + 3 * embeddings, **{header: 6 * counted * table.tokens})
    assert cli("fit", saved(table)).refused("--column params=")
    assert fitted(table.assign(params_matmul=counted)) == clean
    parts = {"params_head": 0.3 * counted, "params_blocks": 0.7 * counted}
    assert fitted(table.assign(params_embeddings=embeddings, **parts)) == clean


def test_flops_with_attention_and_budgets_in_dollars_are_sound():
    table = ladder().assign(width=512, layers=8, context=32768)
    flops = (6 * table.params + 12 * 512 * 8 * 32768) * table.tokens
    assert fitted(table.assign(flops=flops))[0] == len(table)
    assert fitted(ladder().assign(budget=500))[0] == len(table)


@pytest.mark.parametrize(
    "lengths",
    [
        lambda done, whole: {"step": done / 1e5, "max_steps": whole / 1e5},
        lambda done, whole: {"iter": done / 1e5, "config.max_iters": whole / 1e5},
        lambda done, whole: {"step": done / 1e5, "total_steps": whole / 1e5, "state": "finished"},
        lambda _, whole: {"planned_tokens": whole},
        lambda _, whole: {"Target tokens (B)": whole / 1e9},
        lambda done, whole: {"progress": 100 * done / whole},
        lambda _, whole: {"budget": 6 * np.append(ladder().params, 7e8) * whole},
    ],
)
def test_a_run_short_of_its_known_length_is_set_aside(clean, lengths):
    table = named(pd.concat([ladder(), ladder().tail(1).assign(tokens=6e10, loss=2.7)]))
    whole = np.append(ladder().tokens, 2e11)
    table = table.assign(**lengths(table.tokens.to_numpy(), whole))
    assert fitted(table) == clean
    assert isocost.read_runs(table).runs[-1].status == "unfinished"
    assert fitted(table, column="finished=")[0] == len(table)


def test_a_study_folder_is_its_table(cli, saved, tmp_path, clean):
    saved(ladder().assign(loss=5), "study/sweep.csv")
    saved(ladder().assign(loss=4), "study/checks.csv")
    folder = saved(ladder(), "study/runs.csv").parent
    (folder / "study.json").write_text(json.dumps({"kind": "isocost-study", "format_version": 1}))
    assert fitted(folder) == fitted(tmp_path) == clean
    (folder / "runs.csv").unlink()
    assert cli("fit", folder).refused("no runs.csv")
