"""Where a step's time goes, by kind of kernel."""

import os
import re
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from isocost.training.devices import synchronize

ELEMENTWISE = "norms and elementwise"
OUTSIDE_KERNELS = "idle or on the host"

# The first match wins. A compiled kernel is named after every operation near it, attention and
# matmuls included, though it only holds the elementwise work around them.
_KINDS = [
    ("loss", r"logsoftmax|log_softmax|logsumexp|nll_loss"),
    (ELEMENTWISE, r"^triton_(poi|red|per)"),
    ("communication", r"nccl|gloo|c10d"),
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
        elif not on_gpu and re.match(r"aten::|c10d|gloo|Torch-Compiled|## Call", event.name):
            seconds[kernel_kind(event.name)] += event.self_cpu_time_total / 1e6
    return dict(seconds)


def time_shares(seconds: dict[str, float], step_seconds: float) -> dict[str, float]:
    """Largest first. Kernels that overlap, or that the profiler slowed, leave no idle time."""
    idle = max(0.0, step_seconds - sum(seconds.values()))
    parts = sorted({**seconds, OUTSIDE_KERNELS: idle}.items(), key=lambda part: -part[1])
    return {kind: part / (sum(seconds.values()) + idle) for kind, part in parts if part}
