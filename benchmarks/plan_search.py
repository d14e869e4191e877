"""How long a plan takes, and how near its search comes to the best of a brute-force one.

Usage: python benchmarks/plan_search.py [times|misses]

Times are CPU seconds. A warm plan follows one whose budget was 12% less, as when a slider moves.
The brute force prices every shape within 2.5 times the active size that the search found, on every
GPU count within 4 times its own, at four batches and on each stack. It skips only a candidate
that would lose even with no time spent outside its kernels.
"""

import resource
import subprocess
import sys
import time
from dataclasses import replace
from statistics import median

import numpy as np

import isocost
from isocost.laws.published import DEFAULT_LAW, load_law
from isocost.laws.rates.law import STEP_LAW
from isocost.planning.costing import CostedCandidates
from isocost.planning.layouts import batch_multiple
from isocost.planning.loss_model import LossModel
from isocost.planning.options import make_search_space
from isocost.planning.request import Request
from isocost.planning.search import Search
from isocost.planning.search_space import batches_near

TIMED = [
    {"budget": 2e3},
    {"budget": 2e5},
    {"budget": 2e4, "gpu": "b200", "deadline": "3w", "serve": "30B"},
    {"budget": 2e7, "serve": "10T"},
]
SEARCHED = [
    ("h100", Request(target_loss=2.7)),
    ("a100", Request(target_loss=2.3, deadline_hours=48)),
    ("b200", Request(target_loss=2.1, served_tokens=1e11, deadline_hours=504)),
    ("h100", Request(target_loss=2.0, most_gpus=256)),
    ("h100", Request(target_loss=1.92, served_tokens=1e13)),
]
MOVES, STEP, COMMANDS = 7, 1.12, 3


def command_seconds(request: dict[str, object]) -> float:
    flags = [word for name, value in request.items() for word in (f"--{name}", str(value))]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "isocost", "plan", *flags]
    subprocess.run(command, check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def warm_seconds(request: dict) -> list[float]:
    seconds = []
    for move in range(MOVES + 1):
        start = time.process_time()
        isocost.plan(**request | {"budget": request["budget"] * STEP**move})
        seconds.append(time.process_time() - start)
    return seconds[1:]


def times() -> None:
    print("| request | whole command | warm, median | warm, slowest |\n|---|---|---|---|")
    for request in TIMED:
        whole, warm = (
            median(command_seconds(request) for _ in range(COMMANDS)),
            warm_seconds(request),
        )
        print(f"| {request} | {whole:.2f} s | {median(warm):.2f} s | {max(warm):.2f} s |")


def brute_force(search: Search, found: CostedCandidates) -> tuple[float, int]:
    """The least cost, and how many candidates were priced for it."""
    space, request, least, priced = search.space, found.request, found.dollars[0], 0
    shapes = space.near(found.shape, 2.5, np.inf)
    for cluster in range(len(space.clusters)):
        counts = search.counts(cluster, request)
        counts = counts[np.abs(np.log(counts / found.candidates.gpus)) <= np.log(4)]
        pairs = search.rough(cluster, shapes, counts, request)
        best = 1 / space.loss_model.batch_ratio(pairs.size, pairs.finite_tokens, space.context)
        shape, gpus = pairs.candidates.shape, pairs.candidates.gpus
        batch = batches_near(best, batch_multiple({}, gpus)).ravel()
        shape, gpus = np.repeat(shape, 4), np.repeat(gpus, 4)
        ideal = gpus * space.ideal_speeds(cluster, shape)
        bound = replace(found, candidates=space.candidates_at(cluster, shape, gpus, batch, ideal))
        if (kept := bound.feasible & (bound.dollars < least)).any():
            real = space.candidates(cluster, shape[kept], gpus[kept], batch[kept])
            costed = replace(found, candidates=real)
            least, priced = costed.dollars[costed.feasible].min(initial=least), priced + kept.sum()
    return least, priced


def misses() -> None:
    print(
        "| GPU | loss | architecture | priced | by brute force | extra cost |\n" + "|---" * 6 + "|"
    )
    loss_model = LossModel(load_law(DEFAULT_LAW), STEP_LAW)
    for gpu, asked in SEARCHED:
        for request in (replace(asked, architecture=each) for each in ("dense", "moe")):
            search = Search(make_search_space(loss_model, {"gpu": gpu}, request))
            costed = search.explore(request)
            found = costed.single(costed.best)
            least, priced = brute_force(search, found)
            cells = [gpu, request.target_loss, request.architecture, len(costed.params), priced]
            print("|", " | ".join(map(str, cells)), f"| {found.dollars[0] / least - 1:.2%} |")


if __name__ == "__main__":
    for part in (times, misses):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
