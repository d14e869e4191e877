"""Time and peak memory of reading runs, beside pandas reading the same file unchecked.

    python benchmarks/reading.py [--points 1000000 10000000] [--formats csv jsonl ...]

Each measurement is a process of its own, so that its peak memory is its own.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from isocost.runs.load import load_runs

POINTS_PER_RUN = 10_000
SHAPE = {"shape": "deep", "seed": 1, "width": 1024, "layers": 32, "heads": 16, "ffn": 2688}
SHAPE |= {"gated": True, "tied": True, "vocab": 50304, "context": 2048}
PANDAS = {
    "csv": pd.read_csv,
    "csv-14-columns": pd.read_csv,
    "csv-interleaved": pd.read_csv,
    "csv-decimal-comma": lambda path: pd.read_csv(path, sep=";", decimal=","),
    "jsonl": lambda path: pd.read_json(path, lines=True),
    "parquet": pd.read_parquet,
    "llm.c": None,
}


def curves(start, stop, runs, interleaved):
    index = np.arange(start, stop)
    step, run = divmod(index, runs) if interleaved else divmod(index, POINTS_PER_RUN)[::-1]
    params, tokens = 10_000_000 * (run + 1), 524_288 * (step + 1)
    loss = (1.8 + 480 / params**0.35 + 2100 / tokens**0.37).round(6)
    names = np.char.add("run-", run.astype(str))
    return pd.DataFrame(
        {"run": names, "params": params, "step": step + 1, "tokens": tokens, "loss": loss}
    )


def write(path, form, points):
    runs = max(1, points // POINTS_PER_RUN)
    blocks = (
        curves(start, min(points, start + 500_000), runs, form == "csv-interleaved")
        for start in range(0, points, 500_000)
    )
    if form == "parquet":
        pd.concat(blocks, ignore_index=True).to_parquet(path)
        return
    with path.open("w") as stream:
        for place, block in enumerate(blocks):
            if form == "jsonl":
                stream.write(block.to_json(orient="records", lines=True))
            elif form == "llm.c":
                steps = enumerate(block["loss"].tolist(), 500_000 * place)
                stream.writelines(f"s:{step} trl:{loss}\n" for step, loss in steps)
            else:
                if form == "csv-14-columns":
                    block = block.drop(columns="params").assign(**SHAPE)
                marks = {"sep": ";", "decimal": ","} if form == "csv-decimal-comma" else {}
                block.to_csv(stream, header=place == 0, index=False, **marks)


def measure(reader, form, path, points):
    read = PANDAS[form] if reader == "pandas" else lambda it: load_runs(it, need=["loss"]).points
    seconds = []
    for _ in range(20 if points <= POINTS_PER_RUN else 1):
        start = time.process_time()
        assert len(read(path)) == points
        seconds.append(time.process_time() - start)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{min(seconds):.3g} s, {peak_gb:.2f} GB")


def in_own_process(*arguments):
    command = [sys.executable, __file__, "--one", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.strip() or "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, nargs="+", default=[250, 1_000_000, 10_000_000])
    parser.add_argument("--formats", nargs="+", choices=PANDAS, default=list(PANDAS))
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        job, form, path, points = options.one
        if job == "write":
            write(Path(path), form, int(points))
        else:
            measure(job, form, path, int(points))
        return
    print("| format | points | file | isocost: CPU time, peak memory | pandas alone |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "runs"
        for form in options.formats:
            for points in options.points:
                in_own_process("write", form, path, points)
                ours = in_own_process("isocost", form, path, points)
                # pandas takes about a gigabyte for each million lines of JSON.
                has_peer = PANDAS[form] and (form != "jsonl" or points <= 1_000_000)
                theirs = in_own_process("pandas", form, path, points) if has_peer else "-"
                size = f"{path.stat().st_size / 1e6:.3g} MB"
                print(f"| {form} | {points:,} | {size} | {ours} | {theirs} |", flush=True)


if __name__ == "__main__":
    main()
