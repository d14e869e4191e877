"""A mixture's router and experts, with no token dropped, and what keeps their loads balanced.

In shapes, N is the tokens of a micro-batch, D the width, E the experts and K those that a token
visits. Each visit is a row, and rows are sorted by expert. Every expert also gets one row of zero
weight, since GPU kernels have left an empty group's gradient unwritten (pytorch/pytorch 172439).
There are therefore always R = N·K + E rows: no size depends on the routing, and the host never
waits for it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from isocost.config.run_config import Routing
from isocost.shapes.shape import Shape
from isocost.training.parallel_dims import ParallelDims, to_local

MOST_GROUPS = 1023
"""The most experts in one call of the GPU's kernel."""

_MOST_CPU_WEIGHTS_IN_FP32, _CPU_ROWS_MULTIPLE = 2**13, 32


# Routing


class _WithLoss(torch.autograd.Function):
    """Returns `x`, and adds `loss` to whatever is differentiated, on any pipeline stage."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())


class Router(nn.Module):
    """[B, T, D] → each token's experts and their weights, both [N, K].

    A token takes the K experts with the highest score + bias, weighted by their scores over the
    sum of those K. A lone expert is weighted by its score, or the router would have no gradient.

    The balance loss of a sequence is E · Σ fᵢ Pᵢ, where fᵢ is expert i's share of its visits and
    Pᵢ its mean share of the scores (DeepSeek-V3, section 2.1.2). No sequence's loss depends on
    another, so accumulation and data parallelism leave the gradient as it is.
    """

    def __init__(
        self, shape: Shape, routing: Routing, step_tokens: int, device: torch.device
    ) -> None:
        super().__init__()
        self.top_k, self.softmax = shape.top_k, routing.score == "softmax"
        self.normalise, self.scale = routing.normalise and shape.top_k > 1, routing.scale
        self.loss_per_token = routing.aux_loss / step_tokens
        self.weight = nn.Parameter(torch.empty(shape.experts, shape.width, device="meta"))
        # Not buffers, which DDP would overwrite with those of its first rank.
        self.bias = torch.zeros(shape.experts, device=device)
        self.load = torch.zeros(shape.experts, dtype=torch.int64, device=device)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = functional.linear(x, self.weight.to(x.dtype)).float()
        scores = logits.softmax(-1) if self.softmax else logits.sigmoid()
        chosen = (scores.detach() + self.bias).topk(self.top_k, sorted=False).indices
        weights = scores.gather(-1, chosen)
        if self.normalise:
            weights = _shares(weights)
        if self.scale != 1:
            weights = self.scale * weights
        if self.loss_per_token and torch.is_grad_enabled():
            weights = _WithLoss.apply(weights, self._balance_loss(scores, chosen))
        return chosen.flatten(0, 1), weights.flatten(0, 1)

    def _balance_loss(self, scores: Tensor, chosen: Tensor) -> Tensor:
        visits, experts = chosen.flatten(1), scores.shape[-1]
        counts = scores.new_zeros(len(scores), experts)
        counts = counts.scatter_add(1, visits, scores.new_ones(visits.shape))
        scale = self.loss_per_token * experts / visits.shape[1]
        return scale * (counts * _shares(scores).sum(1)).sum()


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


class LoadBalancer:
    """After each step, lowers the bias of experts above the mean load and raises the others'.

    This is the balancing without a loss of Wang et al. (2024). Loads are whole numbers summed over
    all micro-batches and processes, so every layout moves the biases alike.
    """

    def __init__(
        self, routers: Mapping[int, Router], shape: Shape, rate: float, parallel_dims: ParallelDims
    ) -> None:
        self._routers, self._rate, self._parallel_dims = routers, rate, parallel_dims
        self._first_layer = shape.dense_layers
        size = (shape.layers - shape.dense_layers, shape.experts)
        self._loads = torch.zeros(size, dtype=torch.int64, device=parallel_dims.device)

    def state_dict(self) -> dict[str, Tensor]:
        return {f"bias/blocks.{layer}.router": it.bias for layer, it in self._routers.items()}

    def step(self) -> None:
        loads = self._loads.zero_()
        for layer, router in self._routers.items():
            loads[layer - self._first_layer] = router.load
            router.load.zero_()
        self._parallel_dims.all_reduce_sum(loads)
        shortfall = loads.sum(1, keepdim=True) - loads * loads.shape[1]
        changes = self._rate * shortfall.sign()
        for layer, router in self._routers.items():
            router.bias.add_(changes[layer - self._first_layer])

    def read_balance(self) -> dict[str, float]:
        """The last step's balance over all layers, under the journal's names."""
        loads = self._loads.double()
        if not loads.any():
            return {}
        return {
            "max_expert_load": (loads.amax(1) / loads.mean(1)).mean().item(),
            "idle_experts": (loads == 0).double().mean().item(),
        }


# Sorting tokens by expert, and back


class Routes(NamedTuple):
    token_of_row: Tensor
    """[R]"""
    rows_of_token: Tensor
    """[N, K]"""


class _Spread(torch.autograd.Function):
    """[N, D] → [R, D]. Its gradient is a gather too, where indexing's own would need atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(rows_of_token)
        return x.index_select(0, token_of_row)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _summed_rows(grad, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    """[R, D] → [N, D]. The spare rows get some token's gradient, which their weight cancels."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(token_of_row)
        return _summed_rows(rows, rows_of_token)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


def _summed_rows(rows: Tensor, rows_of_token: Tensor) -> Tensor:
    picked = rows.index_select(0, rows_of_token.flatten())
    return picked.view(*rows_of_token.shape, rows.shape[1]).sum(1)


def spread(x: Tensor, routes: Routes) -> Tensor:
    return _Spread.apply(x, *routes)


def combine(rows: Tensor, routes: Routes) -> Tensor:
    return _Combine.apply(rows, *routes)


def inverse_permutation(order: Tensor) -> Tensor:
    places = torch.arange(order.shape[0], device=order.device)
    return torch.empty_like(order).scatter(0, order, places)


def dispatch(
    x: Tensor, chosen: Tensor, weights: Tensor, experts: int
) -> tuple[Tensor, Tensor, Tensor, Routes]:
    """The rows [R, D], their weights [R], each expert's number of rows [E], and the way back."""
    tokens, top_k = chosen.shape
    every = torch.arange(experts, dtype=torch.int32, device=x.device)
    owners, order = torch.cat([chosen.flatten().int(), every]).sort(stable=True)
    ends = torch.searchsorted(owners, every, right=True)
    routes = Routes(
        token_of_row=(order // top_k).clamp(max=tokens - 1),
        rows_of_token=inverse_permutation(order)[:-experts].view(tokens, top_k),
    )
    row_weights = functional.pad(weights.flatten(), (0, experts)).gather(0, order)
    return spread(x, routes), row_weights, ends.diff(prepend=ends.new_zeros(1)), routes


# The experts


def has_grouped_kernel(device: torch.device, precision: str) -> bool:
    """Elsewhere PyTorch reads the groups' sizes on the host, and multiplies them one by one."""
    on_nvidia = device.type == "cuda" and not torch.version.hip
    return (
        on_nvidia and precision != "fp32" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )


@torch.library.custom_op("isocost::grouped_mm", mutates_args=())
def grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """[R, I] × [E, I, O] → [R, O], or [I, R] × [R, O] → [E, I, O], in groups of rows.

    An operator of its own, since the compiler's rule for PyTorch's takes nothing but bf16.
    """
    return functional.grouped_mm(left, right, offs=ends)


@grouped_mm.register_kernel("cpu")
def _grouped_mm_on_cpu(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """oneDNN builds a bf16 kernel for each new number of rows, which costs more than running it.

    So small matrices are multiplied in fp32, and for larger ones groups are padded to few lengths.
    """
    by_rows = right.dim() == 3
    weights = left.shape[1 if by_rows else 0] * right.shape[-1]
    if left.dtype == torch.float32 or weights <= _MOST_CPU_WEIGHTS_IN_FP32:
        return functional.grouped_mm(left.float(), right.float(), offs=ends).to(left.dtype)
    counts = ends.diff(prepend=ends.new_zeros(1))
    spare = -counts % _CPU_ROWS_MULTIPLE
    shifts = spare.cumsum(0, dtype=torch.int32)
    rows = torch.arange(int(ends[-1]))
    places, ends = rows + (shifts - spare).repeat_interleave(counts), ends + shifts
    found = rows.new_full((int(ends[-1]),), -1).scatter_(0, places, rows)
    sources = found.clamp(min=0)
    if by_rows:
        outputs = functional.grouped_mm(left.index_select(0, sources), right, offs=ends)
        return outputs.index_select(0, places)
    right = right.index_select(0, sources).index_fill_(0, (found < 0).nonzero()[:, 0], 0)
    return functional.grouped_mm(left.T.index_select(0, sources).T, right, offs=ends)


@grouped_mm.register_fake
def _grouped_mm_output(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    groups = ends.shape if right.dim() == 2 else ()
    return left.new_empty(*groups, left.shape[0], right.shape[-1])


class _GroupedLinear(torch.autograd.Function):
    """Groups may have any length while rows are contiguous, as here in all three products."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight, ends)
        return grouped_mm(rows, weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (rows, weight, ends), grad = ctx.saved_tensors, grad.contiguous()
        return grouped_mm(grad, weight, ends), grouped_mm(grad.T, rows, ends), None


class GroupedLinear(nn.Module):
    """The experts' matrices one below another, [E · outputs, inputs], which shards evenly."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.size = (-1, outputs, inputs)
        self.weight = nn.Parameter(torch.empty(experts * outputs, inputs, device="meta"))

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        weight = to_local(self.weight).to(rows.dtype).view(self.size)
        return _GroupedLinear.apply(rows, weight, ends)


class Experts(nn.Module):
    """Each row through its expert's feed-forward, times its weight: [R, D] → [R, D].

    The weight is applied before the output matrix, so the outputs are not kept for its gradient.
    An expert's gate, if it has one, is the first half of its rows of `up`.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gated = shape.gated
        self.up = GroupedLinear(shape.experts, shape.width, (1 + shape.gated) * shape.ffn)
        self.out = GroupedLinear(shape.experts, shape.ffn, shape.width)

    def forward(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        inner = self.up(rows, ends)
        if self.gated:
            gate, up = inner.chunk(2, -1)
            inner = functional.silu(gate) * up
        else:
            inner = functional.gelu(inner)
        return self.out(inner * weights[:, None].to(inner.dtype), ends)
