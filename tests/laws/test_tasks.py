import itertools

import numpy as np
import pandas as pd
import pytest

import isocost
from isocost.laws.tasks.curve import fit_curve


def true_loss(params, tokens):
    return 1.8 + 480 / params**0.35 + 2100 / tokens**0.37


def quiz(loss):
    return 0.25 + 0.65 / (1 + np.exp(3.5 * (loss - 2.6)))


def one_token(loss):
    return 1 / (1 + np.exp(2.5 * (loss - 3.3)))


def scored(noise=0.004, chance=0.25, **tasks):
    sizes = itertools.product(5e7 * 2.0 ** np.arange(6), (5, 20, 80, 320))
    runs = pd.DataFrame([(n, n * ratio) for n, ratio in sizes], columns=["params", "tokens"])
    runs = runs.assign(
        run=[f"run-{i}" for i in runs.index], loss=true_loss(runs.params, runs.tokens)
    )
    scatter = np.random.default_rng(0).normal
    return pd.concat(
        runs.assign(task=name, chance=chance, accuracy=curve(runs.loss) + scatter(0, noise, 24))
        for name, curve in (tasks or {"quiz": quiz}).items()
    )


def test_accuracy_of_a_larger_run():
    found = isocost.tasks(scored(), params="7B", tokens="1T").tasks[0].accuracy
    truth = quiz(true_loss(7e9, 1e12))
    assert found.value == pytest.approx(truth, abs=0.02)
    assert found.low < truth < found.high


def test_intervals_cover_and_widen_with_distance():
    random, losses, ahead = (
        np.random.default_rng(1),
        np.linspace(2.7, 3.8, 20),
        np.array([2.7, 2.4]),
    )
    covered = []
    for _ in range(30):
        curve = fit_curve(losses, quiz(losses) + random.normal(0, 0.01, 20), 0.25)
        low, high = np.quantile(curve.accuracy_draws(ahead[None]), [0.05, 0.95], axis=0)
        new_run = quiz(ahead) + random.normal(0, 0.01, 2)
        covered += list((low < new_run) & (new_run < high))
        assert high[1] - low[1] > high[0] - low[0]
    assert np.mean(covered) >= 0.8


def test_the_budget_for_a_target_buys_that_accuracy():
    budget = isocost.tasks(scored(), target_accuracy="75%").tasks[0].budget
    assert budget.flops.low < budget.flops.value < budget.flops.high
    assert 6 * budget.params * budget.tokens == pytest.approx(budget.flops.value)
    assert quiz(true_loss(budget.params, budget.tokens)) == pytest.approx(0.75, abs=0.02)
    again = isocost.tasks(scored(), flops=budget.flops.value).tasks[0]
    assert again.accuracy.value == pytest.approx(0.75, abs=0.001)


def test_a_gpu_puts_the_budget_in_dollars():
    cheap, dear = (
        isocost.tasks(scored(), target_accuracy=0.75, gpu="h100", price=price).tasks[0].budget
        for price in (1, 2)
    )
    at_peak = cheap.flops.value / 989e12 / 3600
    assert at_peak < cheap.cost.value < 6 * at_peak
    assert cheap.cost.low < cheap.cost.value < cheap.cost.high
    assert dear.cost.value == pytest.approx(2 * cheap.cost.value)


def test_a_target_below_chance_needs_no_compute():
    result = isocost.tasks(scored(), target_accuracy=0.1, gpu="h100")
    assert result.tasks[0].budget.flops.value == 0
    assert "any run" in result.summary().headline


def test_a_target_above_the_ceiling_is_out_of_reach():
    result = isocost.tasks(scored(), target_accuracy=0.99)
    assert result.to_dict()["tasks"][0]["budget"]["flops"]["high"] == "inf"
    assert "out of reach" in result.summary().headline


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(("p", "whole"), [(0.64, 0.01), (0.94, 0.54)])
def test_all_or_nothing_is_a_smooth_rise_per_token(p, whole, per_token):
    table = scored(0, 0, sums=lambda loss: one_token(loss) ** (1 if per_token else 10))
    loss = 3.3 + np.log(1 / p - 1) / 2.5
    result = isocost.tasks(table, loss=loss, answer_tokens=10, per_token=per_token)
    assert result.tasks[0].per_token_accuracy == pytest.approx(p, abs=0.02)
    assert result.tasks[0].accuracy.value == pytest.approx(whole, rel=0.03, abs=0.005)
    assert "from 0.63 to 0.94" in " ".join(result.notes)


def test_a_task_at_chance_gets_no_forecast(cli, tmp_path):
    scored(quiz=quiz, hard=lambda loss: 0 * loss + 0.25).to_csv(path := tmp_path / "runs.csv")
    outcome = cli("tasks", path, "--json")
    assert [(task["status"], bool(task["accuracy"])) for task in outcome.json["tasks"]] == [
        ("forecast", True),
        ("at chance", False),
    ]
    assert "hard: every run is at chance" in outcome.err
    assert cli("tasks", path, "--task HARD").refused("No forecast is possible", "at chance")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (scored(0, 0, sums=lambda loss: 0 * loss), "at chance"),
        (scored(flat=lambda loss: 0 * loss + 0.62), "does not rise"),
        (scored(inverse=lambda loss: 1.1 - quiz(loss)), "No forecast"),
        (scored().drop(columns="chance").assign(accuracy=0.5), "does not rise"),
        (scored().head(3), "too few runs"),
    ],
)
def test_no_forecast_without_a_rise(table, cause):
    with pytest.raises(isocost.NoAnswerError, match=cause):
        isocost.tasks(table)


def test_percentages_and_a_single_unnamed_task_give_the_same_answer():
    table = scored()
    typed = table.drop(columns="task").assign(accuracy=table.accuracy * 100, chance=25)
    clean, other = (isocost.tasks(each).tasks[0].accuracy for each in (table, typed))
    assert other.value == pytest.approx(clean.value)


def test_refusals(cli, tmp_path):
    table = scored()
    table.to_csv(path := tmp_path / "runs.csv")
    assert cli("tasks", path, "--task quizz").refused("Did you mean quiz")
    assert cli("tasks", path, "--target-accuracy 120").refused("less than 100%")
    assert cli("tasks", path, "--flops 1e22 --loss 2").refused("once")
    assert cli("tasks", path, "--per-token").refused("--answer-tokens")
    assert cli("tasks", path, "--law rule-of-20").refused("gives no loss")
    table.assign(loss=table.loss * 1.2).to_csv(path)
    assert cli("tasks", path, "--law besiroglu").refused("misses these runs")
    table.assign(accuracy=table.accuracy.where(table.run != "run-5", 40)).to_csv(path)
    assert cli("tasks", path).refused("fractions and percentages", "row 7")


def test_olmo_7b_and_13b_are_forecast_within_three_points(data):
    table = pd.read_csv(data / "loss-extra/accuracy-olmo-ladder.csv")
    for (params, tokens), truth in table.query("params > 5e9").groupby(["params", "tokens"]):
        result = isocost.tasks(table.query("params < 5e9"), params=params, tokens=tokens)
        forecast = pd.Series({task.name: task.accuracy.value for task in result.tasks})
        assert (forecast - truth.set_index("task").accuracy).abs().mean() < 0.03
