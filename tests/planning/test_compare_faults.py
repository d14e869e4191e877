"""Curves that would set a wrong bill give the clean one, or a refusal that names the way out."""

import numpy as np
import pandas as pd
import pytest

import isocost

SPEEDS = pd.DataFrame({"shape": ["a", "b"], "gpu": "h100", "gpus": 8, "tokens_per_s": [1e6, 1.1e6]})
TARGET = 2.65


def curve(shape, seed=0, points=40):
    tokens = np.linspace(0, 8e9, points + 1)[1:]
    loss = 2 + (tokens / 1e9) ** -0.3 + 0.001 * seed
    return pd.DataFrame({"run": f"{shape}{seed}", "shape": shape, "tokens": tokens, "loss": loss})


def bills(*parts, speeds=SPEEDS, **flags):
    table = list(parts) if not isinstance(parts[0], pd.DataFrame) else pd.concat(parts)
    result = isocost.compare(table, speeds=speeds, target_loss=TARGET, price=3, **flags)
    shapes = sorted(result.shapes, key=lambda bill: bill.name)
    return [it for bill in shapes for it in (bill.cost.value, bill.cost.low, bill.cost.high)]


@pytest.fixture(scope="module")
def clean():
    return pytest.approx(bills(curve("a"), curve("b")), rel=3e-3)


def reset(table, *rows, column="tokens"):
    table = table.copy()
    for row in rows:
        table.loc[row:, column] -= table[column][row - 1]
    return table


@pytest.mark.parametrize("rows", [(3,), (12,), (36,), (10, 20)])
def test_a_reset_counter_is_refused_or_counted_on(clean, rows):
    broken = reset(curve("b"), *rows)
    with pytest.raises(isocost.InputError, match=r"b0.*`resets='continue'`"):
        bills(curve("a"), broken)
    with pytest.raises(isocost.InputError, match="`resets="):
        isocost.read_runs(broken)
    with pytest.raises(isocost.InputError, match="`resets="):
        bills(curve("a"), broken.sort_values("tokens", kind="stable"))
    assert bills(curve("a"), broken, resets="continue") == clean


def test_a_reset_in_a_second_file(tmp_path, clean):
    broken, files = reset(curve("b"), 12), [tmp_path / "1.csv", tmp_path / "2.csv"]
    pd.concat([curve("a"), broken[:12]]).to_csv(files[0], index=False)
    broken[12:].to_csv(files[1], index=False)
    with pytest.raises(isocost.InputError, match="`resets="):
        bills(*files)
    assert bills(*files, resets="continue") == clean


@pytest.mark.parametrize("column", ["step", "tokens"])
def test_a_second_counter_settles_a_reset(clean, column):
    a, b = (curve(name).assign(step=lambda it: it.tokens / 1e6) for name in "ab")
    assert bills(a, reset(b, 12, column=column)) == clean


@pytest.mark.parametrize("start", [0, 4, 15])
def test_a_true_resume_replaces_the_steps_that_it_repeats(clean, start):
    lost = curve("b")[:20].assign(loss=lambda it: it.loss * 1.002)
    lost.loc[16:, "loss"] += 3
    assert bills(curve("a"), lost, curve("b")[start:]) == clean


@pytest.mark.parametrize("rows", [[0], [1], [5], [5, 6], [19], [20], [21], [38], [39]])
@pytest.mark.parametrize("loss", [0.5, 2.2, 9])
def test_an_outlier_does_not_set_the_bill(rows, loss):
    faulty = curve("b")
    faulty.loc[rows, "loss"] = loss
    expected = bills(curve("a"), curve("b"))[::3]
    assert bills(curve("a"), faulty)[::3] == pytest.approx(expected, rel=3e-3)


@pytest.mark.parametrize(("points", "row", "loss"), [(8, 1, 2.6), (40, 15, 2.64), (3000, 900, 0.1)])
def test_a_dip_in_a_short_or_a_dense_log_is_named(points, row, loss):
    faulty = curve("b", points=points)
    faulty.loc[row, "loss"] = loss
    expected = bills(curve("a"), curve("b", points=points))[3]
    result = isocost.compare([curve("a"), faulty], speeds=SPEEDS, target_loss=TARGET, price=3)
    assert result.shapes[1].cost.value == pytest.approx(expected, rel=3e-3)
    assert "b0 has 1 outlier" in " ".join(result.warnings)


@pytest.mark.parametrize(
    ("header", "one", "other"),
    [("dataset", "web", "code"), ("vocab", 32000, 50304), ("tokenizer", "a", "b")],
)
def test_losses_of_two_kinds_have_no_winner(header, one, other):
    with pytest.raises(isocost.InputError, match=f"{header}.*`where="):
        bills(curve("a").assign(**{header: one}), curve("b").assign(**{header: other}))


def test_where_picks_validation_from_a_long_table(clean):
    table = pd.concat([curve("a"), curve("b")]).assign(split="val")
    assert (
        bills(table, table.assign(split="train", loss=table.loss - 0.1), where="split=val") == clean
    )


@pytest.mark.parametrize("seed", range(10))
def test_repeating_or_reordering_rows_changes_no_bill(seed):
    random = np.random.default_rng(seed)
    table = pd.concat([curve(name, number) for name in "ab" for number in range(3)])
    table["loss"] += random.normal(0, 0.002 * seed, len(table))
    rows = np.append(np.arange(len(table)), random.integers(len(table), size=20 * seed))
    other = table.iloc[random.permutation(rows)]
    expected = pytest.approx(bills(table), rel=1e-9)
    assert bills(other, speeds=pd.concat([SPEEDS[::-1], SPEEDS])) == expected
    assert bills(table[::-1]) == bills(table[::-1], table) == expected
    assert bills(table, table.assign(run=table.run + " copy")) == expected


def test_layouts_are_not_averaged_as_repeats(clean):
    slow = SPEEDS.assign(micro_batch=1, tokens_per_s=[9e5, 2e5])
    speeds = pd.concat([slow, SPEEDS.assign(micro_batch=8)])
    assert bills(curve("a"), curve("b"), speeds=speeds) == clean


def test_predicted_speeds_name_no_winner_by_a_small_lead():
    table = pd.concat([curve("a").assign(layers=24), curve("b").assign(layers=22)])
    table = table.assign(width=1024, context=2048, batch_tokens=8192)
    result = isocost.compare(table, gpu="h100", price=3, seed_noise=1e-4)
    assert result.cheapest is None
    assert {bill.gpus for bill in result.shapes} == {4}
    table.loc[table["shape"] == "b", "layers"] = 12
    assert isocost.compare(table, gpu="h100", price=3).cheapest == "b"


def test_timings_of_other_models_of_the_same_names_are_refused(clean):
    curves = [curve(name).assign(width=1024, layers=12) for name in "ab"]
    assert bills(*curves, speeds=SPEEDS.assign(width=1024, layers=12)) == clean
    with pytest.raises(isocost.InputError, match="a is 32x8, but in the curves it is 1024x12"):
        bills(*curves, speeds=SPEEDS.assign(width=32, layers=8))
