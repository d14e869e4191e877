import numpy as np
import pandas as pd
import pytest

import isocost

NAMES = ("</script><b>", "=1+1", "plain")


def true_loss(params, tokens):
    return 1.8 + 480 / params**0.35 + 2100 / tokens**0.37


@pytest.fixture(scope="session")
def ladder():
    """Four IsoFLOP budgets of seven sizes, each run logged at ten points."""
    random = np.random.default_rng(0)
    rows = []
    for budget in (1e18, 1e19, 1e20, 1e21):
        for params in np.sqrt(budget / 120) * np.geomspace(1 / 6, 6, 7):
            luck = 1 + random.normal(0, 0.002)
            for tokens in budget / 6 / params * np.linspace(0.1, 1, 10):
                name = f"{NAMES[0]} {budget:g} {params:.3g}"
                rows.append((name, params, tokens, true_loss(params, tokens) * luck))
    return pd.DataFrame(rows, columns=["run", "params", "tokens", "loss"])


@pytest.fixture(scope="session")
def race():
    """Curves and speeds of three shapes, two of them with names that look like code."""
    random = np.random.default_rng(1)
    tokens = np.linspace(1e8, 8e9, 60)
    curves = pd.concat(
        pd.DataFrame(
            {
                "run": f"{name} {seed}",
                "shape": name,
                "tokens": tokens,
                "loss": true_loss(size, tokens) + random.normal(0, 0.002),
            }
        )
        for name, size in zip(NAMES, (4.2e8, 4e8, 3.8e8), strict=True)
        for seed in range(3)
    )
    speeds = pd.DataFrame(
        {"shape": NAMES, "gpu": "h100", "gpus": 8, "tokens_per_s": [0.8e6, 1e6, 1.3e6]}
    )
    return curves, speeds


@pytest.fixture(scope="session")
def results(ladder, race):
    curves, speeds = race
    finals = ladder.groupby("run", as_index=False).last()
    scores = finals.assign(task=NAMES[0], accuracy=0.9 / (1 + np.exp(3 * (finals["loss"] - 2.8))))
    rates = 1e-3 * 2.0 ** np.arange(-2, 3)
    sweep = pd.DataFrame(
        {"shape": NAMES[0], "lr": rates, "loss": 3 + np.log(rates / 1.2e-3) ** 2 / 50}
    )
    timings = pd.DataFrame(
        {"width": [1024, 2048, 3072], "layers": 16, "gpu": "h100", "gpus": 8, "context": 2048}
    ).assign(tokens_per_s=[1.3e6, 5e5, 2.4e5])
    return {
        "plan": isocost.plan(budget="200k", gpu="h100", serve="100B"),
        "textbook": isocost.plan(flops=5.76e23),
        "rule": isocost.plan(flops=5.76e23, law="kaplan"),
        "fit": isocost.fit(ladder),
        "compare": isocost.compare(curves, speeds=speeds, price=3, target_loss=2.9),
        "speed": isocost.speed(["2048x16", "1536x28"], gpus=8),
        "speeds": isocost.speed(table=timings),
        "calibrate": isocost.calibrate(timings),
        "tasks": isocost.tasks(scores, params="30B", tokens="600B", answer_tokens=4),
        "rates": isocost.rates(sweep, params="7B", tokens="1T"),
        "runs": isocost.read_runs(curves),
    }
