"""Every GPU check and benchmark of the trainer, offline and within ten minutes.

    python benchmarks/gpu_suite.py [--out FOLDER] [--only ours/deep ...]

It writes DEVICE.json and DEVICE-speeds.csv after each job. Jobs run in order of importance, and
one for which no time is left is recorded as skipped. With no GPU it runs the jobs that mean
something on a CPU, with small shapes.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path
from typing import Any

import torch

from isocost.files import stored_text, write_atomically
from isocost.training.trainer import versions

HERE = Path(__file__).parent
TIME_LIMIT_SECONDS, CPU_TIME_LIMIT_SECONDS = 570, 3600
JOBS_AT_ONCE = 8
H100_TARGET_TOKENS_PER_S = {"deep": 148_000, "balanced": 171_000, "wide": 177_000}
TARGET_TIMES_TRANSFORMERS = {"10M": 2, "50M": 2, "mixture": 2}
SIDES = ("ours", "transformers")
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

Figures = dict[str, Any]


def planned_jobs(gpus: int) -> list[str]:
    checks = [f"check/{it}" for it in ("adamw", "muon", "fp8", "gradients", "gradients-qk-norm")]
    checks += ["check/mixture", "check/gradients-mixture"]
    if not gpus:
        timings = [f"{side}/{it}" for it in ("cpu", "cpu-mixture") for side in SIDES]
        return [*checks, "check/two-fsdp", "check/two-ep", *timings]
    checks += ["check/no-host-sync", "check/out-of-memory"]
    checks += [f"check/two-{layout}" for layout in ("ddp", "fsdp", "tp", "pp", "ep") if gpus > 1]
    shapes = [*H100_TARGET_TOKENS_PER_S, *TARGET_TIMES_TRANSFORMERS]
    timings = [f"ours/{name}" for name in shapes] + [
        f"transformers/{it}" for it in TARGET_TIMES_TRANSFORMERS
    ]
    return [*checks, *timings, "ours/wide-fp8", "ours/50M-muon", "ours/10M-no-graphs"]


class Job:
    """A job's process. One that times something stops once it has compiled, until `finish`."""

    def __init__(self, name: str, deadline: float) -> None:
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, HERE / "gpu_jobs.py", name],
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            process_group=0,
        )
        self._timer = threading.Timer(deadline - time.monotonic(), self._kill)
        self._timer.start()
        self._printed = list(itertools.takewhile("ready\n".__ne__, self._process.stdout))

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def finish(self) -> Figures:
        self._printed += self._process.communicate("\n")[0].splitlines()
        self._timer.cancel()
        if self._process.returncode == -signal.SIGKILL:
            return {"skipped": "ran out of time"}
        if self._process.returncode:
            self._errors.seek(0)
            return {"passed": False, "error": self._errors.read()[-3000:]}
        return json.loads(self._printed[-1])


def verdicts(results: dict[str, Figures], device: str) -> Figures:
    rates = {
        name: figures["tokens_per_s"]["value"]
        for name, figures in results.items()
        if "tokens_per_s" in figures
    }
    found: Figures = {}
    for shape in (name.removeprefix("ours/") for name in rates if name.startswith("ours/")):
        rate = rates[f"ours/{shape}"]
        verdict = found[shape] = {"tokens_per_s": round(rate)}
        if "H100" in device and shape in H100_TARGET_TOKENS_PER_S:
            verdict["target_met"] = rate >= H100_TARGET_TOKENS_PER_S[shape]
        if peer := rates.get(f"transformers/{shape}"):
            verdict["times_transformers"] = round(rate / peer, 2)
            if shape in TARGET_TIMES_TRANSFORMERS:
                verdict["target_met"] = rate / peer >= TARGET_TIMES_TRANSFORMERS[shape]
    return found


def store(results: dict[str, Figures], device: str, folder: Path) -> None:
    stem = re.sub(r"\W+", "-", device.lower())
    content = {
        "date": date.today().isoformat(),
        "device": device,
        "versions": versions(),
        "verdicts": verdicts(results, device),
        "jobs": {
            name: {key: value for key, value in figures.items() if key != "table"}
            for name, figures in results.items()
        },
    }
    write_atomically(folder / f"{stem}.json", stored_text("trainer-benchmark", 1, content))
    if tables := [
        figures["table"].splitlines() for figures in results.values() if "table" in figures
    ]:
        lines = [tables[0][0], *(row for table in tables for row in table[1:])]
        write_atomically(folder / f"{stem}-speeds.csv", "\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE / "results")
    parser.add_argument("--only", nargs="+", metavar="JOB")
    arguments = parser.parse_args()
    gpus = torch.cuda.device_count()
    deadline = time.monotonic() + (TIME_LIMIT_SECONDS if gpus else CPU_TIME_LIMIT_SECONDS)
    device = torch.cuda.get_device_name() if gpus else "cpu"
    jobs = arguments.only or planned_jobs(gpus)
    # Checks and compilation mostly wait for the host, so they share the GPU. A timing has it alone.
    with ThreadPoolExecutor(min(JOBS_AT_ONCE, os.cpu_count() or 1) if gpus else 1) as pool:
        started = list(pool.map(lambda name: Job(name, deadline), jobs))
    results: dict[str, Figures] = {}
    for name, job in zip(jobs, started, strict=True):
        figures = results[name] = job.finish()
        store(results, device, arguments.out)
        shown = figures.keys() & {"passed", "skipped", "error", "tokens_per_s", "seconds"}
        print(name, {key: figures[key] for key in sorted(shown)}, file=sys.stderr)
    print(json.dumps(verdicts(results, device), indent=1))
    sys.exit(any(figures.get("passed") is False for figures in results.values()))


if __name__ == "__main__":
    main()
