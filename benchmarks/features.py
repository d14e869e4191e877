"""Time every feature through Python, the command line and the lab, at two sizes.

    python benchmarks/features.py [FEATURE ...]

Times are CPU seconds. Python is a second call in a warm process. The command line is a whole
process, with its peak memory. The lab is the server's part: the upload, if any, and the answer.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from starlette.testclient import TestClient

import isocost
from isocost.lab.app import make_app
from isocost.lab.views import views
from isocost.units import format_count

SCALES = (1, 10)
OUT = "out"
SCHEDULE = {
    "schedule": "cosine",
    "total_tokens": "300B",
    "warmup_tokens": "1%",
    "final_lr_fraction": 0.1,
}
REPEATED_UNDER_SECONDS = 1.5
# A child's peak starts from its parent's, so a small process starts it and reports.
LAUNCHER = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3)
"""


def loss_of(params, tokens, rng):
    noise = rng.normal(1, 0.003, np.broadcast(params, tokens).shape)
    return (1.8 + 480 / params**0.35 + 2100 / tokens**0.37) * noise


def saved(name, **columns):
    pd.DataFrame(columns).to_csv(name, index=False)
    return name


def sweep(count):
    rng = np.random.default_rng(0)
    params = np.exp(rng.uniform(np.log(5e7), np.log(5e9), count)).round()
    tokens = (params * np.exp(rng.uniform(np.log(3), np.log(300), count))).round()
    return {"params": params, "tokens": tokens, "loss": loss_of(params, tokens, rng)}


def runs(count):
    return saved("runs.csv", **sweep(count))


def grouped_runs(count):
    table, group = sweep(count), np.arange(count) % 3
    return saved("groups.csv", **table | {"loss": table["loss"] - group / 50}, corpus=group)


def mixture_runs(count):
    table, ratio = sweep(count), np.resize([1, 4, 16], count)
    loss = loss_of(table["params"] * ratio**0.5, table["tokens"], np.random.default_rng(1))
    total = {"params": table["params"] * ratio, "loss": loss}
    return saved("mixtures.csv", **table | total, active_params=table["params"])


def running_log(count):
    tokens = np.linspace(0, 1e11, count + 1)[1:].round()
    loss = loss_of(7e9, tokens, np.random.default_rng(0)).round(4)
    return saved("log.csv", tokens=tokens, loss=loss)


def serving_table(count):
    rng = np.random.default_rng(0)
    sizes = {"width": 1024 * rng.integers(2, 6, count), "layers": rng.integers(16, 40, count)}
    traffic = {
        "input_tokens": 1000,
        "output_tokens": 250,
        "concurrency": 2 ** (np.arange(count) % 8),
    }
    return saved("serving.csv", **sizes, gpu="h100", gpus=2, **traffic)


def config(model_type, layers):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
    settings = {"model_type": model_type, "num_hidden_layers": layers, **sizes}
    Path("config.json").write_text(json.dumps(settings))
    return "config.json"


def law():
    isocost.fit(runs(240), output="law.json")
    return "law.json"


def accuracies(count):
    table = {name: np.tile(values, 8) for name, values in sweep(count // 8).items()}
    task = np.repeat(np.arange(8), count // 8)
    accuracy = 0.25 + 0.7 / (1 + np.exp(4 * (table["loss"] - 2.2 - task / 10)))
    names = np.tile(np.arange(count // 8), 8)
    return saved("tasks.csv", run=names, **table, task=task, accuracy=accuracy, chance=0.25)


def rate_grid(count):
    cells = {name: np.repeat(values, 10) for name, values in sweep(count // 10).items()}
    rates = np.tile(np.geomspace(2e-4, 8e-3, 10), count // 10)
    cells["loss"] += 0.02 * np.log(rates / 1.5e-3) ** 2
    return saved("rates.csv", **cells, lr=rates)


def curves(count):
    run, step = np.divmod(np.arange(count), count // 9)
    width, layers, ffn = np.array([[1024, 32, 2688], [1536, 12, 5120], [2048, 8, 5376]])[run % 3].T
    tokens = (step + 1) * 8e9 // (count // 9)
    loss = loss_of(4.5e8, tokens, np.random.default_rng(0)) + run % 3 / 100
    sizes = {"width": width, "layers": layers, "ffn": ffn, "vocab": 50304, "context": 2048}
    return saved("curves.csv", run=run, **sizes, gated=True, tied=True, tokens=tokens, loss=loss)


def speeds(count):
    rng = np.random.default_rng(0)
    width, layers = 256 * rng.integers(4, 12, count), rng.integers(8, 32, count)
    measured = 3e15 / (72 * width**2 * layers + 6 * 50304 * width)
    sizes = {"width": width, "layers": layers, "context": 2048, "global_batch": 256}
    return saved("speeds.csv", gpu="h100", gpus=8, **sizes, tokens_per_s=measured)


def text(megabytes):
    Path("text.txt").write_text("Each line is a little text.\n" * (megabytes * 10**6 // 28))
    return "text.txt"


def run_file(tokens):
    sizes = "[shape]\nwidth = 64\nlayers = 2\n[data]\ncontext = 128\n[batch]\nsequences = 16"
    Path("run.toml").write_text(f"tokens = {tokens}\n{sizes}\n")
    return "run.toml"


def study_file(count):
    lengths = np.linspace(5, 40, count // 4).tolist()
    ladder = f'sizes = ["50M", "100M", "200M", "400M"]\ntokens_per_param = {lengths}'
    Path("study.toml").write_text(f'data.corpus = "corpus"\n[ladder]\n{ladder}\n')
    return "study.toml"


@dataclass(frozen=True)
class Feature:
    function: str
    unit: str
    usual: int
    arguments: Callable[[int], tuple[list, dict]]
    """From a size to the function's arguments; it writes the files that they name."""
    first: str | None = None
    """The lab's setting for the first argument."""
    flags: list[str] = field(default_factory=list)


FEATURES = {
    "count": Feature("count", "layers", 32, lambda n: ([f"4096x{n}"], {}), "model"),
    "count config.json": Feature(
        "count", "layers", 32, lambda n: ([config("llama", n)], {}), "model"
    ),
    "count, through transformers": Feature(
        "count", "layers", 8, lambda n: ([config("persimmon", n)], {}), "model"
    ),
    "shapes": Feature("match_shapes", "parameters", 400_000_000, lambda n: ([n], {})),
    "runs": Feature("read_runs", "points", 90_000, lambda n: ([curves(n)], {})),
    "fit": Feature("fit", "runs", 240, lambda n: ([runs(n)], {}), "runs"),
    "fit --by": Feature(
        "fit", "runs", 240, lambda n: ([grouped_runs(n)], {"by": "corpus"}), "runs"
    ),
    "fit mixtures": Feature("fit", "runs", 240, lambda n: ([mixture_runs(n)], {}), "runs"),
    "predict": Feature("predict", "rows", 100, lambda n: ([law()], {"at": runs(n)})),
    "rates": Feature("rates", "runs", 200, lambda n: ([rate_grid(n)], {})),
    "tasks": Feature("tasks", "rows", 240, lambda n: ([accuracies(n)], {"flops": 1e23})),
    "next": Feature("next_runs", "runs", 24, lambda n: ([runs(n)], {"flops": 1e23})),
    "plan in FLOPs": Feature("plan", "FLOPs", 10**22, lambda n: ([], {"flops": n})),
    "plan, dense": Feature(
        "plan", "dollars", 200_000, lambda n: ([], {"budget": n, "architecture": "dense"})
    ),
    "plan, with mixtures": Feature(
        "plan", "dollars", 200_000, lambda n: ([], {"budget": n, "architecture": "any"})
    ),
    "plan from runs": Feature(
        "plan", "runs", 240, lambda n: ([runs(n)], {"budget": "200k"}), "law"
    ),
    "plan --report": Feature(
        "plan", "dollars", 200_000, lambda n: ([], {"budget": n}), flags=["--report", "plan.html"]
    ),
    "compare": Feature(
        "compare",
        "points",
        900,
        lambda n: ([curves(n)], {"gpu": "h100", "gpus": 8}),
        "curves",
    ),
    "speed": Feature("speed", "GPUs", 1024, lambda n: (["8192x80"], {"gpus": n})),
    "speed --table": Feature("speed", "rows", 100, lambda n: ([], {"table": speeds(n)})),
    "calibrate": Feature("calibrate", "rows", 10, lambda n: ([speeds(n)], {})),
    "serve": Feature("serve", "layers", 12, lambda n: ([f"8192x{n}"], {}), "model"),
    "serve --table": Feature("serve", "rows", 100, lambda n: ([], {"table": serving_table(n)})),
    "track": Feature("track", "points", 50_000, lambda n: ([running_log(n)], SCHEDULE), "curves"),
    "prepare": Feature("prepare", "MB", 20, lambda n: ([text(n)], {"out": OUT})),
    "train": Feature("train", "tokens", 100_000, lambda n: ([run_file(n)], {"out": OUT})),
    "bench": Feature(
        "bench", "steps", 2, lambda n: (["64x2"], {"steps": n, "vocab": 256, "context": 128})
    ),
    "study --dry-run": Feature(
        "study", "runs", 12, lambda n: ([study_file(n)], {"dry_run": True, "gpu": "h100"})
    ),
}


def through_python(feature, positional, keywords):
    for _ in range(2):
        shutil.rmtree(OUT, ignore_errors=True)
        start = time.process_time()
        result = getattr(isocost, feature.function)(*positional, **keywords)
        if feature.flags:
            isocost.report(result).save(feature.flags[-1])
    return time.process_time() - start, result.command


def through_terminal(words):
    """Seconds and peak MB. A quick command gets the better of two."""
    timings = []
    while not timings or (len(timings) < 2 and timings[0][0] < REPEATED_UNDER_SECONDS):
        shutil.rmtree(OUT, ignore_errors=True)
        command = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", *words]
        status, *timing = map(float, subprocess.check_output(command).split())
        assert status == 0, words
        timings.append(timing)
    return min(timings)


def through_lab(lab, feature, positional, keywords):
    start, query = time.process_time(), {"view": feature.function}
    for name, value in (dict(zip([feature.first], positional, strict=False)) | keywords).items():
        if (file := Path(str(value))).is_file():
            added = lab.post("/uploads", params={"name": file.name}, content=file.read_bytes())
            value = added.raise_for_status().json()["key"]
        query[name] = value
    lab.get("/answer", params=query).raise_for_status()
    return time.process_time() - start


def main():
    print(
        "| feature | size | Python | command line | peak memory | lab |\n|---|---|---|---|---|---|"
    )
    seconds, megabytes = through_terminal(["isocost", "--help"])
    print(f"| `--help` | | | {seconds:.2f} s | {megabytes:.0f} MB | |")
    address = "http://127.0.0.1:8642"
    with TestClient(make_app(), base_url=address, headers={"Origin": address}) as lab:
        lab.get("/answer", params={"flops": 1e20}).raise_for_status()
        for name in sys.argv[1:] or FEATURES:
            feature = FEATURES[name]
            for size in (feature.usual * scale for scale in SCALES):
                asked = feature.arguments(size)
                warm, command = through_python(feature, *asked)
                seconds, megabytes = through_terminal(shlex.split(command) + feature.flags)
                in_lab = feature.function in views() and not feature.flags
                served = f"{through_lab(lab, feature, *asked):.2f} s" if in_lab else ""
                print(
                    f"| `{name}` | {format_count(size)} {feature.unit} | {warm:.2g} s "
                    f"| {seconds:.2f} s | {megabytes:.0f} MB | {served} |",
                    flush=True,
                )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
