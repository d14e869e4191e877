"""A weight, whole or as the part of it that this process holds."""

import math

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def local(tensor: Tensor) -> Tensor:
    """Shares memory with `tensor`."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def part_like(full: Tensor, weight: Tensor) -> Tensor:
    """The part of `full` that matches this process's part of `weight`, with no communication."""
    if not isinstance(weight, DTensor):
        return full
    mesh, placements = weight.device_mesh, weight.placements
    return distribute_tensor(full, mesh, placements, src_data_rank=None).to_local()


def part_count(weight: Tensor) -> int:
    """How many different parts the processes hold."""
    if not isinstance(weight, DTensor):
        return 1
    axes = zip(weight.device_mesh.shape, weight.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())


def settled_gradient(weight: Tensor) -> Tensor:
    """The gradient, split as the weight is. A gain shared by split heads has yet to be summed."""
    gradient = weight.grad
    assert gradient is not None
    if isinstance(weight, DTensor) and isinstance(gradient, DTensor):
        return gradient.redistribute(placements=weight.placements)
    return gradient
