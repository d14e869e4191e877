"""This process's place in the device mesh, its device, and its shard of each weight."""

import atexit
import gc
import math
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from isocost.config.defaults import Device
from isocost.config.run_config import Parallelism, RunConfig
from isocost.errors import IsocostError
from isocost.messages import training as messages
from isocost.training.progress import process_count
from isocost.units import BYTES_PER_GB

T = TypeVar("T")


@dataclass(frozen=True)
class ParallelDims:
    """Degrees of parallelism, with world_size = pp × dp × tp, and this process's rank in each."""

    device: torch.device
    world_size: int = 1
    rank: int = 0
    pp: int = 1
    tp: int = 1
    mesh: DeviceMesh | None = None
    """Its axes are pp, dp_replicate, dp_shard and tp. None for a single process."""
    ep: int = 1
    expert_mesh: DeviceMesh | None = None
    """The same processes as pp, dp_replicate, dp_shard and ep. None unless ep is over 1."""

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def dp(self) -> int:
        return self.world_size // (self.pp * self.tp)

    @property
    def dp_rank(self) -> int:
        return self.rank // self.tp % self.dp

    @property
    def pp_rank(self) -> int:
        return self.rank // (self.world_size // self.pp)

    def submesh(self, *names: str, experts: bool = False) -> DeviceMesh:
        mesh = self.expert_mesh if experts else self.mesh
        assert mesh is not None
        return mesh[names]

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """The sum over all processes, in place."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def all_reduce_max(self, number: float) -> float:
        """The maximum over all processes. It goes over Gloo, so no GPU has to wait."""
        if self.world_size == 1:
            return number
        shared = torch.tensor(number, dtype=torch.float64)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.item()

    def on_leader(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and broadcast its result or its error."""
        if self.world_size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.is_leader:
            try:
                outcome = [action()]
            except (IsocostError, OSError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, src=0)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


def has_gpu() -> bool:
    return torch.cuda.is_available()


def _pick_device(asked: str) -> torch.device:
    if asked == "cpu" or (asked == "auto" and not has_gpu()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise messages.local_rank_has_no_gpu(index, torch.cuda.device_count())
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # Gloo's threads outlive their group. One that frees its last tensor once Python has begun to
    # shut down aborts the process, and nothing lets us wait for them.
    time.sleep(0.3)


def _init_process_group(device_type: str) -> None:
    if not dist.is_initialized():
        # A node that does not know its place would take itself for the first.
        if missing := {"RANK", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys():
            raise messages.torchrun_variable_missing(min(missing))
        dist.init_process_group("cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo")
        atexit.register(_destroy_process_group)


@cache
def _mesh(device_type: str, pp: int, sharded: bool, axis: str, degree: int) -> DeviceMesh:
    """Stages outermost, then replicas, then the `degree` neighbours that make up `axis`."""
    replicas = dist.get_world_size() // (pp * degree)
    sizes = (pp, *((1, replicas) if sharded else (replicas, 1)), degree)
    axes = ("pp", "dp_replicate", "dp_shard", axis)
    return init_device_mesh(device_type, sizes, mesh_dim_names=axes)


def place_in_group(parallel: Parallelism, device: torch.device) -> ParallelDims:
    """This process's place in the process group that it has joined."""
    mesh_with = partial(_mesh, device.type, parallel.pp, parallel.sharding == "zero3")
    return ParallelDims(
        device,
        world_size=dist.get_world_size(),
        rank=dist.get_rank(),
        pp=parallel.pp,
        tp=parallel.tp,
        mesh=mesh_with("tp", parallel.tp),
        ep=parallel.ep,
        expert_mesh=mesh_with("ep", parallel.ep) if parallel.ep > 1 else None,
    )


def init_parallel_dims(config: RunConfig) -> ParallelDims:
    parallel, size = config.parallelism, process_count()
    if size % (parallel.tp * parallel.pp):
        raise messages.world_size_not_divisible(parallel.tp, parallel.pp, size)
    if size % (parallel.ep * parallel.pp):
        raise messages.stage_not_divisible_by_ep(parallel.ep, size // parallel.pp, parallel.pp)
    device = _pick_device(config.runtime.device)
    if size == 1:
        return ParallelDims(device)
    _init_process_group(device.type)
    return place_in_group(parallel, device)


# Devices


def describe_device(parallel_dims: ParallelDims) -> Device:
    if parallel_dims.device.type == "cuda":
        native_bf16 = torch.cuda.get_device_capability(parallel_dims.device) >= (8, 0)
        return Device(kind="cuda", native_bf16=native_bf16, count=parallel_dims.world_size)
    native_bf16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return Device(kind="cpu", native_bf16=native_bf16, count=parallel_dims.world_size)


def device_name(parallel_dims: ParallelDims) -> str:
    return (
        torch.cuda.get_device_name(parallel_dims.device)
        if parallel_dims.device.type == "cuda"
        else "cpu"
    )


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory(device: torch.device) -> None:
    """Forget earlier models in this process, so that the peak is the next one's alone."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory_gb(parallel_dims: ParallelDims) -> float:
    """What the fullest GPU's allocator reserved; on a CPU, the process's peak resident size."""
    if parallel_dims.device.type == "cuda":
        peak = torch.cuda.max_memory_reserved(parallel_dims.device)
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return parallel_dims.all_reduce_max(peak) / BYTES_PER_GB


# Shards of DTensors


def to_local(tensor: Tensor) -> Tensor:
    """This process's shard, which shares memory with `tensor`."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(full: Tensor, weight: Tensor) -> Tensor:
    """The slice of `full` that matches this process's shard of `weight`, with no communication."""
    if not isinstance(weight, DTensor):
        return full
    mesh, placements = weight.device_mesh, weight.placements
    return distribute_tensor(full, mesh, placements, src_data_rank=None).to_local()


def held_rows(weight: Tensor) -> range:
    """Which rows this process holds, of a weight that is split along its rows alone."""
    rows = range(len(weight))
    if isinstance(weight, DTensor):
        mesh = weight.device_mesh
        # FSDP's axes come first, and split what the last axis leaves.
        for axis in reversed(range(mesh.ndim)):
            if not weight.placements[axis].is_replicate():
                size = -(-len(rows) // mesh.size(axis))
                rows = rows[mesh.get_local_rank(axis) * size :][:size]
    return rows


def shard_count(weight: Tensor) -> int:
    """How many distinct shards the processes hold."""
    if not isinstance(weight, DTensor):
        return 1
    axes = zip(weight.device_mesh.shape, weight.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())


def reduced_gradient(weight: Tensor) -> Tensor:
    """The gradient, placed as the weight is. This all-reduces a QK-norm gain's partial sums."""
    gradient = weight.grad
    assert gradient is not None
    if isinstance(weight, DTensor) and isinstance(gradient, DTensor):
        return gradient.redistribute(placements=weight.placements)
    return gradient
