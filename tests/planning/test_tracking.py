import json

import numpy as np
import pandas as pd
import pytest

import isocost
from isocost.cli import main
from isocost.laws.annealing import LrSchedule
from isocost.runs.journal import JournalEntry, JournalHeader, append_entry, start_journal

WSD = {
    "schedule": "wsd",
    "total_tokens": 2e10,
    "warmup_tokens": 2e8,
    "decay_tokens": 4e9,
    "final_lr_fraction": 0,
}


def curve(share=0.3, *, run="job", floor=2.5, gain=0.2, seed=0, points=200):
    tokens = np.arange(1, round(share * points) + 1) * 2e10 / points
    schedule = LrSchedule(kind="wsd", total_tokens=2e10, warmup_tokens=2e8, decay_tokens=4e9)
    area, decay = schedule.area_and_decay(tokens)
    loss = floor + 2e4 / np.sqrt(area) - gain * decay
    loss *= np.random.default_rng(seed).normal(1, 0.0005, len(loss))
    logged = {"run": run, "tokens": tokens, "loss": loss, "seconds": tokens / 2e5}
    return pd.DataFrame(logged | WSD | {"params": 1e9, "lr": 1e-3})


def only(frame, **options):
    (run,) = isocost.track(frame, **options).runs
    return run


@pytest.mark.parametrize("seed", range(3))
def test_the_interval_holds_the_end_and_narrows(seed):
    early, late = (only(curve(share, seed=seed)).loss for share in (0.3, 0.95))
    end = curve(1, seed=seed).loss.iloc[-1]
    assert early.low < end < early.high and late.low < end < late.high
    assert late.high - late.low < 0.6 * (early.high - early.low)


def test_finished_runs_correct_the_borrowed_gain():
    job, done = curve(gain=0.3), curve(1, run="done", gain=0.3, seed=1)
    alone, helped = only(job), only(pd.concat([done, job]))
    end = curve(1, gain=0.3).loss.iloc[-1]
    assert helped.finished_runs_used == 1
    assert abs(helped.loss.value - end) < abs(alone.loss.value - end) / 2


def test_flags_shares_and_columns_give_one_schedule():
    bare = curve().drop(columns=list(WSD))
    typed = {"schedule": "WSD", "total_tokens": "20B", "warmup_tokens": "1%", "decay_tokens": 0.2}
    assert only(bare, **WSD | typed).loss == only(curve()).loss


@pytest.mark.parametrize("missing", WSD)
def test_an_unknown_schedule_is_refused_by_name(missing):
    with pytest.raises(isocost.InputError, match=f"`{missing}="):
        isocost.track(curve().drop(columns=missing))


def test_a_run_folder_knows_its_schedule(tmp_path):
    (tmp_path / "recipe.toml").write_text(
        'tokens = 800000\n[shape]\nwidth = 64\nlayers = 2\n[schedule]\nkind = "cosine"\n'
    )
    sizes = {"seed": 0, "context": 8, "lr": 1e-3, "batch_tokens": 8, "planned_tokens": 800}
    shape = isocost.make_shape(width=64, layers=2)
    start_journal(tmp_path, JournalHeader(run="ours", shape_name="64x2", shape=shape, **sizes))
    append_entry(tmp_path, JournalEntry(step=1, tokens=8, val_loss=5.0))
    run = only(tmp_path)
    assert (run.schedule.kind, run.status, run.loss) == ("cosine", "too_early", None)


@pytest.mark.parametrize(
    ("rows", "factor", "status"),
    [
        (slice(55, None), 1.02, "loss_jump"),
        (slice(55, None), 1.5, "diverged"),
        (slice(58, None), np.inf, "diverged"),
        (slice(59, None), 1.08, "spike"),
        (slice(40, 41), 1.08, "healthy"),
    ],
)
def test_faults_of_the_loss_are_told_apart(rows, factor, status):
    frame = curve()
    frame.loc[rows, "loss"] *= factor
    run = only(frame)
    assert run.status == status and [it.tokens for it in run.alarms] == [frame.tokens[rows.start]]
    assert (run.loss is None) == (status == "diverged")


def test_a_slowdown_moves_the_finish():
    frame = curve()
    frame["timestamp"] = 1.8e9 + np.cumsum(np.where(frame.index < 50, 500, 625))
    run = only(frame.drop(columns="seconds"))
    assert run.status == "slowdown" and run.alarms[0].size == pytest.approx(0.2)
    assert run.hours_left.value == pytest.approx(140 * 625 / 3600)
    assert run.finish == "2027-01-16T16:59+00:00"


def test_the_likeliest_winner_is_named_and_drawn():
    jobs = [curve(run="a"), curve(run="b", floor=2.4), curve(run="c", floor=2.401, seed=1)]
    result = isocost.track(pd.concat(jobs))
    chances = result.to_frame().set_index("name").chance_best
    assert result.best in "bc" and chances["a"] < 0.01 and 0.3 < chances["b"] < 0.7
    assert "forecast" in isocost.report(result).to_html() and "likeliest" in str(result)


def test_a_plan_gives_the_schedule_and_judges_the_pace(tmp_path):
    plan = isocost.plan(model="1024x16", tokens="20B", gpu="h100", gpus=2)
    (saved := tmp_path / "plan.json").write_text(json.dumps(plan.to_dict()))
    log = curve()[["run", "tokens", "loss"]]
    on_time = log.assign(seconds=log.tokens / 2e10 * plan.hours.value * 3600)
    checks = only(on_time, plan=plan).plan
    assert checks == only(on_time, plan=saved).plan
    assert checks.cost.verdict == checks.hours.verdict == "on_track"
    assert checks.spent == pytest.approx(0.3 * plan.training_cost.value)
    assert only(on_time.assign(seconds=on_time.seconds * 10), plan=plan).status == "off_plan"
    for slowness in (2, 0.8):
        use = only(on_time.assign(seconds=on_time.seconds * slowness), plan=plan).plan.best_use
        assert use.tokens == pytest.approx(2e10 / slowness)
        assert (use.loss.value > checks.loss.forecast.value) == (slowness > 1)
    with pytest.raises(isocost.InputError, match="not a plan"):
        isocost.track(log, plan=isocost.count("256x4"))


@pytest.mark.parametrize(("factor", "share", "status"), [(1, 1, 0), (1.03, 0.4, 1)])
def test_following_ends_with_the_run_or_an_alarm(
    factor, share, status, tmp_path, monkeypatch, capsys
):
    later, path = curve(share), tmp_path / "log.csv"
    later.loc[70:, "loss"] *= factor
    states = iter([curve(), later])
    curve().to_csv(path, index=False)
    monkeypatch.setattr(main.time, "sleep", lambda _: next(states).to_csv(path, index=False))
    assert main.run(["track", str(path), "--follow", "--json"]) == status
    said = [json.loads(it)["runs"][0]["status"] for it in capsys.readouterr().out.splitlines()]
    assert said == ["healthy", "loss_jump" if status else "finished"]


def test_the_forecast_starts_from_the_latest_loss():
    """Though the form cannot follow this curve's wave."""
    job = curve(0.6)
    job["loss"] = 2.5 + 2e4 / np.sqrt(job.tokens) + 0.01 * np.cos(job.tokens / 1.2e10 * 4 * np.pi)
    run = only(job)
    assert run.fan.loss[0].value == pytest.approx(job.loss.iloc[-1], abs=0.002)


def test_a_ladder_of_short_runs_forecasts_a_long_one(data):
    """The short runs gain far less from their decay, which must not be carried over."""
    points = pd.read_csv(data / "curves/epfl-openwebtext2.csv").query("schedule == 'cosine'")
    compute = points.params.astype(float) * points.total_tokens
    job = points[compute == compute.max()]
    shown = [points[compute <= compute.max() / 3], job[job.tokens <= 0.3 * job.total_tokens]]
    run = only(pd.concat(shown), run=job.run.iloc[0], at=job.tokens.max())
    assert run.finished_runs_used > 2
    assert run.loss.value == pytest.approx(job.loss.iloc[-1], rel=0.004)


def test_a_plan_from_a_study_gives_its_own_cooldown():
    plan = isocost.plan("example:ladder", model="96x3", tokens="10M", gpu="cpu", price=0.05)
    job = curve()[["run", "tokens", "loss"]].assign(
        tokens=lambda it: it.tokens * plan.tokens / 2e10
    )
    schedule = only(job, plan=plan).schedule
    assert plan.training.schedule.cooldown != isocost.Schedule().cooldown
    assert schedule.decay_tokens / schedule.total_tokens == pytest.approx(
        plan.training.schedule.cooldown, abs=0.01
    )


def test_a_finished_run_is_judged_by_its_measured_loss():
    plan = isocost.plan(model="1024x16", tokens="20B", gpu="h100", gpus=2)
    log = curve(1, points=20)
    result = isocost.track(log.assign(seconds=log.seconds * 100), plan=plan)
    loss = result.runs[0].plan.loss.forecast
    assert loss.low == loss.value == loss.high == log.loss.iloc[-1]
    assert "-$" in str(result) and "borrowed" not in str(result)
