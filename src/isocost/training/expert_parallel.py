"""Expert parallelism: each process holds some of the experts, and rows travel to them and back.

An all-to-all needs its sizes on the host, which therefore waits once in each layer.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from isocost.shapes.shape import Shape
from isocost.training.experts import Experts, Routes, combine, inverse_permutation, spread


def _all_to_all(
    x: Tensor, received: list[int] | None, sent: list[int] | None, mesh: DeviceMesh
) -> Tensor:
    return collectives.wait_tensor(
        collectives.all_to_all_single(x.contiguous(), received, sent, mesh)
    )


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, received: list[int], sent: list[int], mesh: DeviceMesh
    ) -> Tensor:
        ctx.way_back = (sent, received, mesh)
        return _all_to_all(x, received, sent, mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(grad, *ctx.way_back), None, None, None


def _rows_by_rank(sent: Tensor, received: Tensor) -> list[list[int]]:
    return torch.stack([sent, received]).sum(-1).tolist()


class ParallelExperts(Experts):
    """Rank r of `mesh` holds the r-th of its equal shares of the experts."""

    def __init__(self, shape: Shape, mesh: DeviceMesh) -> None:
        super().__init__(shape)
        self.mesh = mesh
        for linear in (self.up, self.out):
            shard = distribute_tensor(linear.weight, mesh, [Shard(0)], src_data_rank=None)
            linear.weight = nn.Parameter(shard)

    def forward(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        mesh, ranks = self.mesh, self.mesh.size()
        # [rank, expert of this rank]
        arriving = _all_to_all(counts, None, None, mesh).view(ranks, -1)
        sent, received = _rows_by_rank(counts.view(ranks, -1), arriving)
        rows, weights = (_AllToAll.apply(it, received, sent, mesh) for it in (rows, weights))
        own = torch.arange(arriving.shape[1], dtype=torch.int32, device=rows.device)
        owners = own.repeat(ranks).repeat_interleave(arriving.flatten(), output_size=len(rows))
        for each in (rows, weights, owners):
            torch._dynamo.maybe_mark_dynamic(each, 0)
        rows = self.run_local(rows, weights, owners, arriving.sum(0))
        return _AllToAll.apply(rows, sent, received, mesh)

    def run_local(self, rows: Tensor, weights: Tensor, owners: Tensor, counts: Tensor) -> Tensor:
        """Rows arrive in the order of their senders, and are multiplied in that of `owners`."""
        order = owners.argsort(stable=True)
        routes = Routes(order, inverse_permutation(order)[:, None])
        outputs = Experts.forward(self, spread(rows, routes), weights.gather(0, order), counts)
        return combine(outputs, routes)
