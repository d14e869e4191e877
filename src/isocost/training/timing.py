"""Timing the real training step, in all and by kind of kernel."""

import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle
from statistics import fmean, stdev

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from isocost.config.run_config import RunConfig
from isocost.estimate import QUANTILES, Estimate
from isocost.messages import option
from isocost.training.bench import ExecutionView, MeasuredSpeed, run_mfu
from isocost.training.parallel_dims import (
    ParallelDims,
    device_name,
    init_parallel_dims,
    peak_memory_gb,
    synchronize,
)
from isocost.training.trainer import Trainer, explaining_memory, resolve_here

ELEMENTWISE = "norms and elementwise"
OUTSIDE_KERNELS = "idle or on the host"

# A GPU's clock settles only after a second or two under load.
_SECONDS_PER_REPEAT = {"cuda": 2.0, "cpu": 0.4}
_DISTINCT_BATCHES = 8
# Real updates, too small to blow up: the values in a matmul change the power that it draws.
_LR_FACTOR = 0.01

# The first match wins. A compiled kernel is named after every operation near it, attention and
# matmuls included, though it only holds the elementwise work around them.
_KINDS = [
    ("loss", r"logsoftmax|log_softmax|logsumexp|nll_loss"),
    (ELEMENTWISE, r"^triton_(poi|red|per)"),
    ("communication", r"nccl|gloo|c10d"),
    ("routing", r"sort|topk"),
    ("attention", r"attention|flash|fmha|sdpa|cudnn|softmax"),
    ("optimizer", r"multi_tensor_apply|fused_adam|foreach"),
    ("matmul", r"gemm|nvjet|cutlass|xmma|cublas|splitk|triton_tem|mm$"),
]


def kernel_kind(name: str) -> str:
    return next((kind for kind, pattern in _KINDS if re.search(pattern, name.lower())), ELEMENTWISE)


def kernel_seconds(step: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Profile one call. On a CPU, PyTorch's operators stand for the kernels."""
    on_gpu = device.type == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    # Or the profiler announces each start and stop on standard error.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with profile(activities=[activity], acc_events=True) as trace:
        step()
        synchronize(device)
    seconds: defaultdict[str, float] = defaultdict(float)
    for event in trace.events():
        if on_gpu and event.device_type.name == "CUDA" and not event.is_user_annotation:
            seconds[kernel_kind(event.name)] += event.time_range.elapsed_us() / 1e6
        elif not on_gpu and re.match(
            r"aten::|isocost::|c10d|gloo|Torch-Compiled|## Call", event.name
        ):
            seconds[kernel_kind(event.name)] += event.self_cpu_time_total / 1e6
    return dict(seconds)


def time_shares(seconds: dict[str, float], step_seconds: float) -> dict[str, float]:
    """Largest first. Kernels that overlap, or that the profiler slowed, leave no idle time."""
    idle = max(0.0, step_seconds - sum(seconds.values()))
    parts = sorted({**seconds, OUTSIDE_KERNELS: idle}.items(), key=lambda part: -part[1])
    return {kind: part / (sum(seconds.values()) + idle) for kind, part in parts if part}


def _timed(step: Callable[[], object], count: int, parallel_dims: ParallelDims) -> float:
    """Seconds a step, as one span between synchronisations. The slowest process sets it."""
    synchronize(parallel_dims.device)
    parallel_dims.all_reduce_max(0)
    started = time.perf_counter()
    for _ in range(count):
        step()
    synchronize(parallel_dims.device)
    return parallel_dims.all_reduce_max(time.perf_counter() - started) / count


def time_steps(
    step: Callable[[], object],
    parallel_dims: ParallelDims,
    *,
    warmup: int,
    steps: int | None,
    repeats: int,
) -> list[float]:
    """Seconds a step in each repeat. With no `steps`, a repeat lasts a second or two."""
    _timed(step, warmup, parallel_dims)
    if steps is None:
        steps = math.ceil(
            _SECONDS_PER_REPEAT[parallel_dims.device.type] / _timed(step, 1, parallel_dims)
        )
        if steps > 1:
            _timed(step, steps, parallel_dims)
    return [_timed(step, steps, parallel_dims) for _ in range(repeats)]


def next_repeat(throughputs: list[float]) -> Estimate:
    """The mean throughput, with a 90% prediction interval for one more repeat.

    The interval is mean × exp(±t · s · √(1 + 1/n)), where s is the standard deviation of the n
    log throughputs and t is Student's quantile with n − 1 degrees of freedom.
    """
    from scipy.special import stdtrit

    mean = fmean(throughputs)
    if len(throughputs) < 2:
        return Estimate(mean)
    spread = stdev(map(math.log, throughputs)) * math.sqrt(1 + 1 / len(throughputs))
    factor = math.exp(stdtrit(len(throughputs) - 1, QUANTILES[1]) * spread)
    return Estimate(mean, mean / factor, mean * factor)


def measure_speed(
    config: RunConfig,
    *,
    warmup: int = 1,
    steps: int | None = None,
    repeats: int = 5,
    breakdown: bool = True,
) -> MeasuredSpeed:
    """Time the host-to-device copy, forward, backward, clipping and update, on random tokens.

    `warmup` steps follow those that compile.
    """
    parallel_dims = init_parallel_dims(config)
    config = resolve_here(config, parallel_dims)
    with explaining_memory(config, parallel_dims, option("micro_batch")):
        trainer = Trainer(config, parallel_dims)
        size = (config.phase.global_batch // parallel_dims.dp, config.phase.context + 1)
        random = np.random.default_rng(parallel_dims.dp_rank)
        batches = cycle(random.integers(config.shape.vocab, size=(_DISTINCT_BATCHES, *size)))

        def step() -> None:
            trainer.step(next(batches), _LR_FACTOR)

        warmup += trainer.unsteady_steps
        seconds = time_steps(step, parallel_dims, warmup=warmup, steps=steps, repeats=repeats)
        memory_gb = peak_memory_gb(parallel_dims)
        shares = (
            time_shares(kernel_seconds(step, parallel_dims.device), fmean(seconds))
            if breakdown
            else {}
        )
    throughputs = [config.phase.batch_tokens / each for each in seconds]
    return MeasuredSpeed(
        shape=config.shape_label,
        params=config.shape.total_params,
        active_params=config.shape.active_params,
        tokens_per_s=next_repeat(throughputs),
        mfu=run_mfu(config, device_name(parallel_dims), fmean(throughputs)),
        peak_memory_gb=memory_gb,
        repeats=tuple(throughputs),
        breakdown=shares,
        context=config.phase.context,
        global_batch=config.phase.global_batch,
        execution=ExecutionView.of(config, device_name(parallel_dims)),
        config=config,
    )
