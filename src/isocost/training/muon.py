"""Muon's direction (Jordan et al.), found for all the matrices of one size at once."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from isocost.shapes.shape import Shape

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2


def orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz on a stack of wide matrices. Their singular values end up near 1."""
    a, b, c = _COEFFICIENTS
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _maps(name: str, update: Tensor, shape: Shape) -> Iterator[Tensor]:
    """Views of the separate linear maps in a weight, each with the width as its last axis."""
    if name.endswith("qkv.weight"):
        grouped = update.view(shape.kv_heads, -1, shape.head_dim, shape.width)
        yield from grouped.split([shape.heads // shape.kv_heads, 1, 1], dim=1)
    else:
        yield update.T if name.endswith("out.weight") else update


def orthogonalise_(
    names: Sequence[str], updates: Sequence[Tensor], shape: Shape, dtype: torch.dtype
) -> None:
    """Replace each update by its direction, at the size that AdamW's would have (Liu et al.)."""
    by_rows: defaultdict[int, list[Tensor]] = defaultdict(list)
    for name, update in zip(names, updates, strict=True):
        for view in _maps(name, update, shape):
            by_rows[view.numel() // shape.width].append(view)
    for rows, views in by_rows.items():
        stack = torch.stack([view.reshape(rows, shape.width) for view in views]).to(dtype)
        stack = orthogonalised(stack.mT).mT if rows > shape.width else orthogonalised(stack)
        stack = stack.float() * (_ADAMW_UPDATE_RMS * math.sqrt(max(rows, shape.width)))
        directions = [each.view_as(view) for each, view in zip(stack, views, strict=True)]
        torch._foreach_copy_(views, directions)
