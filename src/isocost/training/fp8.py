"""fp8 matmuls for the blocks, with one scale for each tensor, measured as it is used."""

from typing import Any

import torch
from torch import Tensor

from isocost.training.model import Linear

FP8_MULTIPLE = 16
"""Every size of an fp8 matmul is a multiple of this."""

Scaled = tuple[Tensor, Tensor]


def _quantised(x: Tensor, dtype: torch.dtype) -> Scaled:
    largest = torch.finfo(dtype).max
    scale = x.abs().amax().float().clamp(min=1e-12) / largest
    return (x.float() / scale).clamp(-largest, largest).to(dtype), scale


def _product(left: Scaled, right: Scaled, dtype: torch.dtype) -> Tensor:
    """left · rightᵀ. cuBLAS wants both operands laid out along the summed axis."""
    return torch._scaled_mm(
        left[0].contiguous(), right[0].contiguous().T, left[1], right[1], out_dtype=dtype
    )


def _transposed(matrix: Scaled) -> Scaled:
    return matrix[0].T, matrix[1]


class _Fp8Matmul(torch.autograd.Function):
    """Values take e4m3 for its precision, and gradients e5m2 for its range."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        inputs, weights = (_quantised(each, torch.float8_e4m3fn) for each in (x, weight))
        ctx.save_for_backward(*inputs, *weights)
        return _product(inputs, weights, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        saved = ctx.saved_tensors
        inputs, weights, slope = saved[:2], saved[2:], _quantised(grad, torch.float8_e5m2)
        return (
            _product(slope, _transposed(weights), grad.dtype),
            _product(_transposed(slope), _transposed(inputs), grad.dtype),
        )


class Fp8Linear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        product = _Fp8Matmul.apply(x.flatten(0, -2), self.weight.to(x.dtype))
        return product.unflatten(0, x.shape[:-1])


def use_fp8(model: torch.nn.Module) -> None:
    """Swap each block matrix, before the weights have values."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Linear):
                parent.add_module(name, Fp8Linear(child.in_features, child.out_features))
