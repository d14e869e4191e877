"""How long the speed model and its searches take, beside llm-analysis. Times are CPU seconds.

Usage: python benchmarks/speed_search.py     (needs llm-analysis)
"""

import time
import timeit
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from speed_peer import peer_tokens_per_s

from isocost.config.run_config import Parallelism
from isocost.hardware.layout import make_workload, stack_layouts
from isocost.hardware.memory import memory_gb
from isocost.hardware.prediction import rank_layouts
from isocost.hardware.search import evaluate, every_layout, fastest_layouts
from isocost.hardware.setup import make_setup
from isocost.hardware.step_time import tokens_per_second
from isocost.shapes.arrays import stack_shapes
from isocost.shapes.counts import solve_shape
from isocost.shapes.shape import make_shape

LLAMA_70B = make_shape(8192, 80, ffn=28672, kv_heads=8, vocab=128_256)
CONTEXT, GPUS, BATCH = 8192, 1024, 2048
TRIPLES = 5000


def seconds(call: Callable[[], object], number: int = 1) -> float:
    return min(timeit.repeat(call, timer=time.process_time, number=number, repeat=5)) / number


def one_model() -> None:
    setup = make_setup(gpu="h100", stack="torchtitan")
    work = make_workload(stack_shapes([LLAMA_70B]), CONTEXT, GPUS, BATCH)
    layouts = every_layout(work, setup, stack_layouts([{}]))
    count = len(layouts.entry)
    ours = seconds(lambda: (evaluate(tokens_per_second, layouts), evaluate(memory_gb, layouts)), 5)
    layout = Parallelism(dp=32, sharding="zero1", tp=8, pp=4, micro_batch=1)
    peer = seconds(partial(peer_tokens_per_s, LLAMA_70B, CONTEXT, BATCH, layout, setup.gpu), 200)
    print(
        f"Time and memory of a configuration: {ours / count * 1e6:.2f} µs, against "
        f"{peer * 1e6:.0f} µs for llm-analysis: {peer * count / ours:.0f} times as fast"
    )
    search = seconds(partial(rank_layouts, LLAMA_70B, CONTEXT, GPUS, BATCH, setup, count=5))
    print(f"All {count:,} layouts of 70B on {GPUS:,} GPUs, ranked: {search * 1e3:.0f} ms")


def many_models() -> None:
    random = np.random.default_rng(0)
    params = 10 ** random.uniform(6, 12.3, TRIPLES)
    shapes = stack_shapes([solve_shape(it, random.choice([32, 64, 128, 256])) for it in params])
    gpus = 2 ** np.clip(np.round(np.log2(params / 1e8) + random.uniform(-3, 4, TRIPLES)), 0, 16)
    batches = 2 ** np.round(np.log2(np.maximum(np.sqrt(params) / 40, 16)))
    mixtures = replace(shapes, ffn=shapes.width / 2, experts=0 * gpus + 64, top_k=0 * gpus + 6)
    # They hold about eight times the weights.
    kinds = {"dense": (shapes, gpus), "mixtures": (mixtures, 8 * gpus)}
    for kind, stack in product(kinds, ("isocost", "megatron", "torchtitan")):
        search = partial(fastest_layouts, *kinds[kind], batches, 2048, make_setup(stack=stack))
        tracemalloc.start()
        search()
        peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print(f"{TRIPLES:,} workloads, {kind}, {stack}: {seconds(search):.2f} s, {peak_mb:.0f} MB")


if __name__ == "__main__":
    one_model()
    many_models()
