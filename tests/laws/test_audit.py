import numpy as np
import pandas as pd
import pytest
from pytest import approx

import isocost
from isocost import NoAnswerError
from isocost.laws.audit import audit_runs
from isocost.runs.load import load_runs


def audit(runs):
    return audit_runs(load_runs(runs))


def test_bad_losses_are_set_aside_by_row(sweep, tmp_path):
    runs = sweep(0.005)
    runs.loc[[0, 7, 20, 30, 41], "loss"] = [9.0, np.nan, 0.0, 0.25, 6.5]
    runs.to_csv(tmp_path / "runs.csv", index=False)
    found = audit(tmp_path / "runs.csv")
    assert [each.row for each in found.set_aside] == [2, 9, 22, 32, 43]
    assert len(found.runs) == 37


def test_a_diverged_run_is_found_among_few(sweep):
    runs = sweep(sizes=3, ratios=(10, 40))
    runs.loc[3, "loss"] = 6.0
    assert [each.run for each in audit(runs).set_aside] == ["run-3"]


def test_a_sweep_keeps_its_best_rate_and_all_of_its_seeds(sweep):
    penalties = {1e-3: 1.05, 3e-3: 1.0, 1e-2: 1.1}
    runs = pd.concat(
        sweep(0.004, seed=seed).eval(f"loss = loss * {penalty}").assign(lr=lr, seed=seed)
        for lr, penalty in penalties.items()
        for seed in (1, 2)
    )
    found = audit(runs.drop(columns="run"))
    assert set(found.runs.lr) == {3e-3}
    assert len(found.runs) == 84
    assert found.seed_noise == approx(0.004, rel=0.3)


def test_checkpoints_named_as_runs_are_set_aside(sweep):
    finals = sweep()
    early = finals.assign(
        run=finals.run + "-step50", tokens=finals.tokens / 2, loss=finals.loss * 1.1
    )
    found = audit(pd.concat([finals, early]))
    assert sorted(found.runs.run) == sorted(finals.run)
    assert "mid-schedule" in found.warnings[0]


def test_losses_that_do_not_fall_have_no_law(sweep):
    runs = sweep()
    with pytest.raises(NoAnswerError, match="does not fall"):
        isocost.fit(runs.assign(loss=runs.loss.to_numpy()[::-1]))


@pytest.mark.parametrize("name", ["suffixes", "spreadsheet", "checkpoints-mixed-in"])
def test_awkward_files_give_the_clean_fit(cli, data, name):
    fit = cli("fit", data / f"awkward/{name}.csv", "--form chinchilla --resamples 0 --json").json
    assert fit["runs_used"] == 240
    assert fit["coefficients"]["alpha"]["value"] == approx(0.3473, abs=2e-4)


def test_awkward_files_that_are_named_or_refused(cli, data):
    fit = cli("fit", data / "awkward/diverged-and-nan.csv", "--json").json
    assert (fit["runs_used"], [each["row"] for each in fit["set_aside"]]) == (238, [19, 42])
    for name in ("params-in-millions", "ten-rows-in-millions"):
        assert cli("fit", data / f"awkward/{name}.csv").refused("millions")
    for name in ("five-runs", "one-ratio"):
        table = data / f"awkward/{name}.csv"
        assert cli("fit", table).status == 0
        assert cli("plan --flops 1e22", table).refused("cannot tell the best size", "Add runs")


def test_two_corpora_do_not_pass_for_seeds(sweep):
    def warnings(other):
        return audit(pd.concat([sweep(0.004), other]).drop(columns="run")).warnings

    assert warnings(sweep(0.004, seed=1)) == ()
    assert "more than seeds do" in warnings(sweep(0.004, seed=1, floor=2.0))[0]
