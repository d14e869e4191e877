"""The training step, which `train` and `bench` both run.

A step never waits for the host: its loss stays on the device until `read_losses`. On one GPU,
the whole step can therefore be captured as a CUDA graph.
"""

import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional

from isocost.config.defaults import resolve
from isocost.config.run_config import AUTO, RunConfig
from isocost.messages import training as messages
from isocost.training.corpus import Indices
from isocost.training.experts import MOST_GROUPS, LoadBalancer, has_grouped_kernel
from isocost.training.loss import IGNORED
from isocost.training.model import FP8_MULTIPLE
from isocost.training.optimizer import Optimizer, is_experts
from isocost.training.parallel_dims import (
    ParallelDims,
    describe_device,
    device_name,
    reduced_gradient,
    release_memory,
    to_local,
)
from isocost.training.parallelize import (
    GradientAccumulation,
    Pipeline,
    build_model,
    check_trainable,
)
from isocost.units import BYTES_PER_GB

STEPS_BEFORE_CAPTURE = 3
# fp32 weight and gradient, and two moments for AdamW or one for Muon.
_STATE_BYTES_PER_PARAM = {"adamw": 16, "muon": 12}


# What the devices can run


def resolve_here(config: RunConfig, parallel_dims: ParallelDims) -> RunConfig:
    """`resolve` for this process's devices, refusing what they cannot run."""
    device = describe_device(parallel_dims)
    # The loss always picks its own chunks.
    runtime = replace(config.runtime, loss_chunks=AUTO)
    resolved = resolve(replace(config, runtime=runtime), device)
    if resolved.runtime.cuda_graphs and (device.kind, device.count) != ("cuda", 1):
        raise messages.cuda_graphs_need_one_gpu()
    if resolved.runtime.precision == "fp8":
        _check_fp8(resolved, parallel_dims.device)
    if config.shape.experts == 1 or device.kind != "cuda":
        return resolved
    if not has_grouped_kernel(parallel_dims.device, resolved.runtime.precision):
        if config.runtime.cuda_graphs is True:
            raise messages.cuda_graphs_need_grouped_kernel()
        return replace(resolved, runtime=replace(resolved.runtime, cuda_graphs=False))
    if (held := config.shape.experts // parallel_dims.ep) > MOST_GROUPS:
        raise messages.too_many_experts_on_a_gpu(held, MOST_GROUPS)
    return resolved


def _check_fp8(config: RunConfig, device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise messages.device_lacks_fp8()
    shape = config.shape
    inner = (shape.shared_ffn, shape.dense_ffn) if shape.experts > 1 else (shape.ffn,)
    sizes = (shape.width, *inner, shape.head_dim, config.phase.context)
    if config.parallelism.tp > 1 or any(size % FP8_MULTIPLE for size in sizes):
        raise messages.fp8_needs_aligned_sizes(FP8_MULTIPLE)


def versions() -> dict[str, str]:
    found = {
        "isocost": version("isocost"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    return {name: number for name, number in found.items() if number}


def check_state_fits(config: RunConfig, parallel_dims: ParallelDims) -> None:
    """A host that runs out of memory kills the process with no message, so refuse first."""
    if parallel_dims.device.type == "cuda":
        memory = torch.cuda.get_device_properties(parallel_dims.device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    shards = parallel_dims.pp * max(parallel_dims.tp, parallel_dims.ep)
    if config.parallelism.sharding == "zero3":
        shards = parallel_dims.world_size
    needed = config.shape.total_params * _STATE_BYTES_PER_PARAM[config.optimizer.name] / shards
    if needed > memory:
        raise messages.optimizer_state_exceeds_memory(
            config.shape.total_params, needed / BYTES_PER_GB, memory / BYTES_PER_GB
        )


@contextmanager
def explaining_memory(
    config: RunConfig, parallel_dims: ParallelDims, setting: str
) -> Iterator[None]:
    """Turn running out of memory into advice. `setting` is the user's name for the micro-batch."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        phrases = ("out of memory", "can't allocate memory", "alloc_failed")
        if not isinstance(error, MemoryError) and not any(p in str(error).lower() for p in phrases):
            raise
        raise messages.step_out_of_memory(
            device_name(parallel_dims),
            config.parallelism.micro_batch,
            config.phase.context,
            setting,
            recomputes=config.parallelism.recompute != "none",
        ) from error


# The step


class GraphedStep:
    """A step as a CUDA graph. The first calls run eagerly, to compile and tune the kernels.

    Capture runs nothing, so every call takes exactly one step.
    """

    def __init__(self, step: Callable[[Tensor], Tensor]) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._calls = 0

    def __call__(self, rows: Tensor) -> Tensor:
        self._calls += 1
        if self._calls <= STEPS_BEFORE_CAPTURE:
            return self._warm_up(rows)
        if self._calls == STEPS_BEFORE_CAPTURE + 1:
            self._rows = rows.clone()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._loss = self._step(self._rows)
        self._rows.copy_(rows)
        self._graph.replay()
        return self._loss.clone()

    def _warm_up(self, rows: Tensor) -> Tensor:
        """On the stream that will capture, since cuBLAS and autograd keep state for each stream."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            loss = self._step(rows)
        torch.cuda.synchronize()
        return loss


class Trainer:
    """A model with its optimizer, split over the processes as the config says."""

    def __init__(self, config: RunConfig, parallel_dims: ParallelDims) -> None:
        check_trainable(config)
        config = resolve_here(config, parallel_dims)
        check_state_fits(config, parallel_dims)
        release_memory(parallel_dims.device)
        self.parallel_dims, self.config = parallel_dims, config
        self.model = build_model(config, parallel_dims)
        self._weights = dict(self.model.named_parameters())
        self.optimizer = Optimizer(self._weights, config, parallel_dims, self.model.settings.dtype)
        self.balancer = None
        if config.shape.experts > 1:
            routers = {layer: block.router for layer, block in self.model.mixtures.items()}
            rate = config.routing.bias_rate
            self.balancer = LoadBalancer(routers, config.shape, rate, parallel_dims)
        schedule = Pipeline if parallel_dims.pp > 1 else GradientAccumulation
        self._schedule = schedule(self.model, config, parallel_dims)
        self._graphed = GraphedStep(self.train_step) if config.runtime.cuda_graphs else None

    @property
    def unsteady_steps(self) -> int:
        """The first steps of a process compile, capture or allocate, and say nothing of speed."""
        on_gpu = self.parallel_dims.device.type == "cuda"
        return STEPS_BEFORE_CAPTURE + 1 if on_gpu or self.parallel_dims.world_size > 1 else 1

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint stores."""
        return self.optimizer.state_dict() | (self.balancer.state_dict() if self.balancer else {})

    def to_device(self, rows: Indices) -> Tensor:
        device = self.parallel_dims.device
        if device.type == "cuda":
            # Only a copy from pinned memory lets the host run ahead.
            return torch.from_numpy(rows).pin_memory().to(device, non_blocking=True)
        return torch.from_numpy(rows)

    def train_step(self, rows: Tensor) -> Tensor:
        """Forward, backward and update on [batch, context + 1] tokens. Returns the mean loss."""
        with torch.enable_grad():
            loss = self._schedule.backward(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
        self.optimizer.step(self._gradients())
        self._schedule.zero_grad()
        if self.balancer:
            self.balancer.step()
        return loss

    @torch.no_grad()
    def _gradients(self) -> dict[str, Tensor]:
        """Of the mean loss over all replicas."""
        gradients = {name: reduced_gradient(weight) for name, weight in self._weights.items()}
        # An expert has summed the rows of this many replicas, where FSDP takes their mean.
        if (replicas := self.parallel_dims.ep // self.parallel_dims.tp) > 1:
            for name in filter(is_experts, gradients):
                to_local(gradients[name]).div_(replicas)
        return gradients

    def step(self, rows: Indices, lr_factor: float) -> Tensor:
        """Start a step on this replica's rows, without waiting for it. See `read_losses`."""
        self.optimizer.set_lr(lr_factor)
        return (self._graphed or self.train_step)(self.to_device(rows))

    def read_losses(self, steps: Sequence[Tensor]) -> list[float]:
        """Wait for those steps, and return each one's loss over the whole batch."""
        last_stage_ranks = self.parallel_dims.world_size // self.parallel_dims.pp
        summed = self.parallel_dims.all_reduce_sum(torch.stack(list(steps)))
        return (summed / last_stage_ranks).tolist()

    @torch.no_grad()
    def validate(self, rows: Indices) -> float:
        """The mean loss. Replicas divide the rows, padded to the size that was compiled."""
        parallel_dims, micro = self.parallel_dims, self.config.parallelism.micro_batch
        dp, dp_rank = parallel_dims.dp, parallel_dims.dp_rank
        padding = (0, 0, 0, -len(rows) % (micro * dp))
        on_device = self.to_device(rows)
        tokens, targets = (
            functional.pad(part, padding, value=filler).chunk(dp)[dp_rank]
            for part, filler in ((on_device[:, :-1], 0), (on_device[:, 1:], IGNORED))
        )
        sums = list(map(self._schedule.evaluate, tokens.split(micro), targets.split(micro)))
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        total = parallel_dims.all_reduce_sum(torch.stack(sums).double().sum()).item()
        return total / parallel_dims.tp / rows[:, 1:].size
