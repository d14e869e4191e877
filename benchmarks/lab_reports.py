"""What a report adds to a command, and its size for a million logged points."""

import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import isocost
from isocost.results import Result

POINTS = 1_000_000
REPEATS = 7
COMMANDS = ("plan --flops 5.76e23", "plan --budget 200k --gpu h100", "fit example:ladder")


def cpu_seconds(arguments: list[str]) -> float:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    subprocess.run([sys.executable, "-m", "isocost", *arguments], capture_output=True, check=True)
    return used() - before


def noisy_log(runs: int) -> pd.DataFrame:
    steps = POINTS // runs
    run = np.arange(runs).repeat(steps)
    params = np.geomspace(1e7, 1e9, runs)[run]
    tokens = params * 5 * 4 ** (run % 3) * np.tile(np.arange(1, steps + 1) / steps, runs)
    noise = np.random.default_rng(0).normal(1, 0.002, len(run))
    loss = (1.8 + 480 / params**0.35 + 2100 / tokens**0.37) * noise
    return pd.DataFrame({"run": run, "params": params, "tokens": tokens, "loss": loss})


def large_results() -> Iterator[tuple[str, Result]]:
    for runs in (10, 1000, 50_000):
        log = noisy_log(runs)
        yield f"`runs`, {runs:,} runs", isocost.read_runs(log)
        yield f"`fit`, {runs:,} runs", isocost.fit(log)
    log = noisy_log(10)
    curves = log.assign(
        shape=log["run"] // 2, tokens=np.resize(log["tokens"][: POINTS // 10], POINTS)
    )
    speeds = pd.DataFrame({"shape": range(5), "gpu": "h100", "gpus": 8, "tokens_per_s": 1e6})
    yield "`compare`, 10 runs", isocost.compare(curves.drop(columns="params"), speeds=speeds)


def main() -> None:
    print("| command | CPU time | `--report` adds | page |\n|---|---|---|---|")
    with TemporaryDirectory() as folder:
        page = Path(folder) / "report.html"
        for command in COMMANDS:
            plain, reported = (
                median(cpu_seconds([*command.split(), *flags]) for _ in range(REPEATS))
                for flags in ([], ["--report", str(page)])
            )
            size = page.stat().st_size / 1e6
            print(f"| `{command}` | {plain:.2f} s | {reported - plain:.2f} s | {size:.2f} MB |")
    print("\n| a million points | CPU time for the report | page |\n|---|---|---|")
    for name, result in large_results():
        start = time.process_time()
        size = len(isocost.report(result).to_html().encode()) / 1e6
        print(f"| {name} | {time.process_time() - start:.2f} s | {size:.2f} MB |")


if __name__ == "__main__":
    main()
