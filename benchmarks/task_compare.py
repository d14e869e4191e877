"""CPU seconds of `compare` on growing logs, beside the time that reading them takes.

Usage: python benchmarks/task_compare.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import isocost


def logs(shapes: int, points_a_run: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Noisy curves of three seeds a shape, and a speed for each shape."""
    tokens, noise = np.linspace(1e7, 8e9, points_a_run), np.random.default_rng(0).normal
    curves = pd.concat(
        pd.DataFrame({"run": f"s{shape}-{seed}", "shape": f"s{shape}", "tokens": tokens}).assign(
            loss=2 + (tokens / 1e9) ** -0.3 + noise(0.01 * shape / shapes, 0.02, points_a_run)
        )
        for shape in range(shapes)
        for seed in range(3)
    )
    speeds = {"shape": curves["shape"].unique(), "gpu": "h100", "gpus": 8, "tokens_per_s": 1e6}
    return curves, pd.DataFrame(speeds)


def seconds(function, *args, **kwargs) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        function(*args, **kwargs)
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    print("| shapes | points | from a DataFrame | from CSV | pandas.read_csv alone |")
    print("|---" * 5 + "|")
    for shapes, points_a_run in ((3, 1_112), (3, 11_112), (3, 111_112), (333, 1_001)):
        curves, speeds = logs(shapes, points_a_run)
        with tempfile.TemporaryDirectory() as folder:
            curves.to_csv(path := Path(folder) / "curves.csv", index=False)
            times = [seconds(isocost.compare, each, speeds=speeds) for each in (curves, path)]
            times.append(seconds(pd.read_csv, path))
        print(f"| {shapes} | {len(curves):,} | {' | '.join(f'{each:.2f} s' for each in times)} |")


if __name__ == "__main__":
    main()
