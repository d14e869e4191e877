"""A Llama-style decoder, written for one device and sharded from outside, in `parallelize`.

Weights are fp32, and are cast where they are used. In shapes, B is the batch, T the context and
D the width. Parameter names are the keys of checkpoints and seed the initialisation: keep them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from isocost.config.defaults import (
    MIXTURE_ONLY_FIELDS,
    TRAINER_SHAPE_FIELDS,
    features_trainer_lacks,
)
from isocost.config.run_config import GROUPED_MULTIPLE, NORM_EPS, ROTARY_BASE, Routing
from isocost.messages import training as messages
from isocost.messages.config import sizes_need_experts
from isocost.shapes.shape import Shape
from isocost.training.experts import Experts, Router, Routes, combine, dispatch
from isocost.training.loss import SummedLoss

FP8_MULTIPLE = 16
"""Every size of an fp8 matmul is a multiple of this."""

_LONGEST_UNFUSED_CONTEXT = 512

T = TypeVar("T")

Scaled = tuple[Tensor, Tensor]
"""fp8 values, and the scale that restores them."""


def check_buildable(shape: Shape) -> None:
    """Refuse a shape with a feature that the decoder lacks, such as biases."""
    if unbuilt := features_trainer_lacks(shape):
        raise messages.trainer_cannot_build_shape(unbuilt, TRAINER_SHAPE_FIELDS)
    if shape.head_dim % 2:
        raise messages.rotary_needs_even_head_dim(shape.head_dim)
    if shape.experts == 1:
        if stray := [name for name in MIXTURE_ONLY_FIELDS if getattr(shape, name)]:
            raise sizes_need_experts(stray)
    elif shape.width % GROUPED_MULTIPLE or shape.ffn % GROUPED_MULTIPLE:
        raise messages.experts_need_aligned_sizes(shape.width, shape.ffn, GROUPED_MULTIPLE)
    if shape.dense_layers and not shape.dense_ffn:
        raise messages.dense_layers_need_ffn()


@dataclass(frozen=True, kw_only=True)
class ForwardSettings:
    context: int
    device: torch.device
    dtype: torch.dtype = torch.float32
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    recompute: bool = False
    rope_theta: float = ROTARY_BASE
    norm_eps: float = NORM_EPS
    routing: Routing
    step_tokens: int
    """One replica's tokens in a step, over which the routers' balance loss is a mean."""


def _weight(*sizes: int) -> nn.Parameter:
    """Holds no memory until the model has been sharded."""
    return nn.Parameter(torch.empty(sizes, device="meta"))


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False, device="meta")

    def reset_parameters(self) -> None:
        """Weights get their values after sharding."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.to(x.dtype))


class RMSNorm(nn.Module):
    """x / √(mean(x²) + eps) × gain, over the last axis (Zhang and Sennrich, 2019)."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.gain, self.eps = _weight(size), eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.gain.to(x.dtype), self.eps)


def rotary_table(context: int, head_dim: int, theta: float) -> Tensor:
    """Cosines and signed sines, as [2, T, 1, head_dim]."""
    frequencies = theta ** -(torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim)
    angles = torch.arange(context, dtype=torch.float64)[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]).float()


def apply_rotary_emb(x: Tensor, rotary: Tensor) -> Tensor:
    """RoPE (Su et al., 2021) on [B, T, heads, head_dim]. Channel i pairs with i + head_dim / 2."""
    partners = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(x * rotary[0], partners, rotary[1]).to(x.dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """softmax(QKᵀ / √head_dim + causal mask) V, on [B, heads or kv_heads, T, head_dim]."""
    context, group = query.shape[2], query.shape[1] // key.shape[1]
    if query.is_cuda or query.dtype == torch.float32 or context > _LONGEST_UNFUSED_CONTEXT:
        return functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=group > 1
        )
    # In bf16 on a CPU, plain matmuls are about four times as fast as PyTorch's fused kernel.
    mask = query.new_full((context, context), -math.inf).triu(1).repeat(group, 1)
    queries = query.reshape(-1, group * context, query.shape[3])
    scores = torch.baddbmm(mask, queries, key.flatten(0, 1).mT, alpha=query.shape[3] ** -0.5)
    return torch.bmm(scores.softmax(-1), value.flatten(0, 1)).view(query.shape)


class Attention(nn.Module):
    """Grouped-query attention with a fused QKV projection: [B, T, D] → [B, T, D]."""

    def __init__(self, shape: Shape, norm_eps: float) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.group = shape.heads // shape.kv_heads
        # Rows hold each key-value head with its queries, so that they can be split among devices.
        self.qkv = Linear(shape.width, shape.query_width + shape.kv_cache_width)
        self.query_norm = RMSNorm(shape.head_dim, norm_eps) if shape.qk_norm else nn.Identity()
        self.key_norm = RMSNorm(shape.head_dim, norm_eps) if shape.qk_norm else nn.Identity()
        self.out = Linear(shape.query_width, shape.width)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        # [B, T, kv_heads, group + 2, head_dim]
        grouped = self.qkv(x).unflatten(-1, (-1, self.group + 2, self.head_dim))
        query, key, value = (part.flatten(2, 3) for part in grouped.split([self.group, 1, 1], 3))
        mixed = _attend(
            apply_rotary_emb(self.query_norm(query), rotary).transpose(1, 2),
            apply_rotary_emb(self.key_norm(key), rotary).transpose(1, 2),
            value.transpose(1, 2),
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    """SwiGLU, out(silu(gate(x)) · up(x)), or else out(gelu(up(x))): [B, T, D] → [B, T, D]."""

    def __init__(self, shape: Shape, ffn: int) -> None:
        super().__init__()
        self.gate = Linear(shape.width, ffn) if shape.gated else None
        self.up = Linear(shape.width, ffn)
        self.out = Linear(ffn, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.out(functional.gelu(self.up(x)))
        return self.out(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Pre-norm: x + residual_scale × f(norm(x)) for attention, then for the feed-forward."""

    def __init__(self, shape: Shape, settings: ForwardSettings, ffn: int) -> None:
        super().__init__()
        self.residual_scale, self.recompute = settings.residual_scale, settings.recompute
        self.attention_norm = RMSNorm(shape.width, settings.norm_eps)
        self.attention = Attention(shape, settings.norm_eps)
        self.ffn_norm = RMSNorm(shape.width, settings.norm_eps)
        self.ffn = FeedForward(shape, ffn) if ffn else None

    def _branches(self, x: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        """The block's output, and the feed-forward's input."""
        x = x.add(self.attention(self.attention_norm(x), rotary), alpha=self.residual_scale)
        normed = self.ffn_norm(x)
        if self.ffn is not None:
            x = x.add(self.ffn(normed), alpha=self.residual_scale)
        return x, normed

    def _recomputed(self, part: Callable[[Tensor, Tensor], T], x: Tensor, rotary: Tensor) -> T:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(part, x, rotary, use_reentrant=False, preserve_rng_state=False)
        return part(x, rotary)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        return self._recomputed(self._branches, x, rotary)[0]


class MixtureBlock(Block):
    """Adds the routed experts to a block whose feed-forward, if any, is the shared experts."""

    def __init__(self, shape: Shape, settings: ForwardSettings) -> None:
        super().__init__(shape, settings, shape.shared_ffn)
        self.router = Router(shape, settings.routing, settings.step_tokens, settings.device)
        self.experts = Experts(shape)
        # Tensor parallelism divides the routed tokens among its ranks, between these two.
        self.split, self.join = nn.Identity(), nn.Identity()

    def before_experts(
        self, x: Tensor, rotary: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Routes]:
        x, normed = self._branches(x, rotary)
        chosen, weights = self.router(normed)
        own = (self.split(normed.flatten(0, 1)), self.split(chosen), self.split(weights))
        return x, *dispatch(*own, len(self.router.bias))

    def after_experts(self, x: Tensor, rows: Tensor, counts: Tensor, routes: Routes) -> Tensor:
        if torch.is_grad_enabled():
            self.router.load.add_(counts - 1)
        return x.add(self.join(combine(rows, routes)).view_as(x), alpha=self.residual_scale)

    def _through_experts(self, x: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor, Tensor, Routes]:
        x, rows, weights, counts, routes = self.before_experts(x, rotary)
        return x, self.experts(rows, weights, counts), counts, routes

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        # The last part keeps only indices, and must count the load once.
        return self.after_experts(*self._recomputed(self._through_experts, x, rotary))


def _block(shape: Shape, settings: ForwardSettings, layer: int) -> Block:
    if shape.experts == 1:
        return Block(shape, settings, shape.ffn)
    if layer < shape.dense_layers:
        return Block(shape, settings, shape.dense_ffn)
    return MixtureBlock(shape, settings)


class Decoder(nn.Module):
    """All of a model, or the `layers` of it that make one pipeline stage."""

    def __init__(
        self, shape: Shape, settings: ForwardSettings, layers: range | None = None
    ) -> None:
        super().__init__()
        layers = range(shape.layers) if layers is None else layers
        self.settings = settings
        self.is_first_stage, self.is_last_stage = layers.start == 0, layers.stop == shape.layers
        has_table = self.is_first_stage or (self.is_last_stage and shape.tied)
        self.embedding = _weight(shape.vocab, shape.width) if has_table else None
        self.blocks = nn.ModuleDict({str(it): _block(shape, settings, it) for it in layers})
        self.norm = RMSNorm(shape.width, settings.norm_eps) if self.is_last_stage else nn.Identity()
        self.head = (
            _weight(shape.vocab, shape.width) if self.is_last_stage and not shape.tied else None
        )
        self.loss = SummedLoss()
        self.rotary = rotary_table(settings.context, shape.head_dim, settings.rope_theta).to(
            settings.device
        )

    @property
    def mixtures(self) -> dict[int, MixtureBlock]:
        """The blocks that have experts, by layer."""
        return {int(name): it for name, it in self.blocks.items() if isinstance(it, MixtureBlock)}

    def features(self, x: Tensor) -> Tensor:
        """Tokens [B, T], or an earlier stage's [B, T, D], to the hidden states [B, T, D]."""
        if self.is_first_stage and self.embedding is not None:
            x = functional.embedding(x, self.embedding).to(self.settings.dtype)
        for block in self.blocks.values():
            x = block(x, self.rotary)
        x = self.norm(x)
        scale = self.settings.logit_scale
        return x * scale if self.is_last_stage and scale != 1 else x

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy summed over `targets` [B, T], or the next stage's input [B, T, D]."""
        x = self.features(x)
        if not self.is_last_stage:
            return x
        head = self.embedding if self.head is None else self.head
        return self.loss(x.flatten(0, 1), head, targets.flatten())


# fp8 matmuls, with one dynamic scale for each tensor


def _quantised(x: Tensor, dtype: torch.dtype) -> Scaled:
    fp8_max = torch.finfo(dtype).max
    scale = x.abs().amax().float().clamp(min=1e-12) / fp8_max
    return (x.float() / scale).clamp(-fp8_max, fp8_max).to(dtype), scale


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
        inputs, weights, gradient = saved[:2], saved[2:], _quantised(grad, torch.float8_e5m2)
        return (
            _product(gradient, _transposed(weights), grad.dtype),
            _product(_transposed(gradient), _transposed(inputs), grad.dtype),
        )


class Fp8Linear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        product = _Fp8Matmul.apply(x.flatten(0, -2), self.weight.to(x.dtype))
        return product.unflatten(0, x.shape[:-1])


def use_fp8(model: torch.nn.Module) -> None:
    """Swap each block matrix but the router's and routed experts', before weights have values."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Linear):
                parent.add_module(name, Fp8Linear(child.in_features, child.out_features))
