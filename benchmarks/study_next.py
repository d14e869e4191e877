"""How much the runs that `next` chooses narrow a plan, beside repeating the sweep at equal cost.

The losses are made up from a Chinchilla law with 0.3% noise.

python benchmarks/study_next.py
"""

import time

import numpy as np
import pandas as pd

import isocost

FINAL_FLOPS, TRIALS = 1e21, 8
SIZES = np.geomspace(2e7, 3e8, 4)[:, None]


def measured(params, tokens, random) -> pd.DataFrame:
    params, tokens = (each.ravel() for each in np.broadcast_arrays(params, tokens))
    noise = np.exp(random.normal(0, 0.003, len(params)))
    loss = (1.8 + 480 / params**0.35 + 2100 / tokens**0.37) * noise
    return pd.DataFrame({"params": params, "tokens": tokens, "loss": loss})


def widths(answer) -> list[float]:
    return [np.log(each.high / each.low) for each in (answer.best_size, answer.loss)]


def main() -> None:
    found, seconds = {"promised": [], "chosen runs": [], "sweep repeated": []}, []
    for seed in range(TRIALS):
        random = np.random.default_rng(seed)
        sweep, again = (measured(SIZES, SIZES * [5, 20, 80], random) for _ in range(2))
        started = time.process_time()
        advice = isocost.next_runs(sweep, flops=FINAL_FLOPS)
        seconds.append(time.process_time() - started)
        chosen = measured(*np.array([(run.params, run.tokens) for run in advice.runs]).T, random)
        found["promised"].append(np.divide(widths(advice.runs[-1]), widths(advice)))
        for name, extra in (("chosen runs", chosen), ("sweep repeated", again)):
            plan = isocost.plan(pd.concat([sweep, extra], ignore_index=True), flops=FINAL_FLOPS)
            found[name].append(np.divide(widths(plan), widths(advice)))
    for name, shares in found.items():
        size, loss = np.median(shares, axis=0)
        print(
            f"{name}: the ranges keep {size:.0%} (best size) and {loss:.0%} (loss) of their width"
        )
    print(f"next takes {np.median(seconds):.2f} s of CPU")


if __name__ == "__main__":
    main()
