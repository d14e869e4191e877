"""AdamW and Muon under μP, on the shards of the weights that this process holds.

μP sets each weight's initial scale and learning rate, after Yang et al. (Tensor Programs V) for
width and Dey et al. (CompleteP) for depth. At the base size, or with no base, it changes nothing.

All state exists from the start, and the learning rate lives on the device. A step therefore never
waits for the host, and can be captured as a CUDA graph.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.optim.adamw import adamw

from isocost.config.run_config import RunConfig
from isocost.shapes.shape import Shape
from isocost.training.parallel_dims import (
    ParallelDims,
    full_tensor,
    held_rows,
    shard_count,
    shard_like,
    to_local,
)

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_ADAMW_UPDATE_RMS = 0.2
# Bounds the memory for whole copies of sharded matrices.
_MUON_PARAMS_AT_ONCE = 2**27


# μP


@dataclass(frozen=True)
class ParamGroup:
    """A parameter's optimizer settings. Those with equal settings form a parameter group."""

    muon: bool
    lr: float
    weight_decay: float
    eps: float


def width_ratio(config: RunConfig) -> float:
    return config.shape.width / config.mup.base_width if config.mup else 1.0


def depth_ratio(config: RunConfig) -> float:
    base_layers = config.mup and config.mup.base_layers
    return config.shape.layers / base_layers if base_layers else 1.0


def _is_block_matrix(name: str) -> bool:
    return name.endswith(".weight")


def is_experts(name: str) -> bool:
    """Whether the weight is a matrix for each expert, one below another."""
    return ".experts." in name


def param_group(config: RunConfig, name: str) -> ParamGroup:
    """At m times the base width, block matrices take lr / m with AdamW and lr / √m with Muon.

    A router's outputs do not grow with the width, so like the head it is left to AdamW.
    """
    optimizer, width_mult = config.optimizer, width_ratio(config)
    # Gradients shrink as a model grows, and eps has to shrink with them.
    eps = optimizer.eps / width_mult / (depth_ratio(config) if name.startswith("blocks") else 1)
    if not _is_block_matrix(name):
        weight_decay = optimizer.weight_decay if optimizer.decay_all else 0.0
        return ParamGroup(False, optimizer.lr, weight_decay, eps)
    # Both keep the spectral norm of an update constant. The decay per step stays as it was.
    muon = optimizer.name == "muon" and ".router." not in name
    lr_divisor = math.sqrt(width_mult) if muon else width_mult
    return ParamGroup(muon, optimizer.lr / lr_divisor, optimizer.weight_decay * lr_divisor, eps)


def initial_value(config: RunConfig, name: str, size: torch.Size) -> Tensor:
    """Normal with `init_std`, over √m for block matrices, and √(2 · base layers) too for outputs.

    The draw is seeded by the run's seed and the weight's name, so no layout can change it.
    """
    if name.endswith(".gain"):
        return torch.ones(size)
    std = config.optimizer.init_std
    if _is_block_matrix(name):
        std /= math.sqrt(width_ratio(config))
    if name.endswith(".out.weight"):
        std /= math.sqrt(2 * config.shape.layers / depth_ratio(config))
    seed = int.from_bytes(hashlib.sha256(f"{config.seed}/{name}".encode()).digest()[:8])
    return torch.empty(size).normal_(std=std, generator=torch.Generator().manual_seed(seed))


def initial_shard(config: RunConfig, name: str, weight: Tensor) -> Tensor:
    """This process's part of the initial weight. Each expert is a draw, made only where held."""
    if not is_experts(name):
        return shard_like(initial_value(config, name, weight.shape), weight)
    rows, each = held_rows(weight), len(weight) // config.shape.experts
    experts, skipped = _overlapping(rows, each), rows.start % each
    size = torch.Size([each, weight.shape[1]])
    draws = [initial_value(config, f"{expert}/{name}", size) for expert in experts]
    return torch.cat([torch.empty(0, size[1]), *draws])[skipped : skipped + len(rows)]


def _overlapping(rows: range, each: int) -> range:
    """Which of a stack of matrices of `each` rows those rows lie in."""
    return range(rows.start // each, -(-rows.stop // each))


# Muon


def newton_schulz(matrices: Tensor) -> Tensor:
    """Orthogonalise [count, rows, columns], with rows ≤ columns (Jordan et al., 2024).

    Each iteration is X ← aX + (bA + cA²)X with A = XXᵀ, which drives singular values towards 1.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _linear_maps(name: str, update: Tensor, shape: Shape) -> Iterator[Tensor]:
    """Views of the separate linear maps in a weight, each with the width as its last axis."""
    if name.endswith("qkv.weight"):
        grouped = update.view(shape.kv_heads, -1, shape.head_dim, shape.width)
        yield from grouped.split([shape.heads // shape.kv_heads, 1, 1], dim=1)
    else:
        yield update.T if name.endswith("out.weight") else update


def _orthogonalised(stack: Tensor, dtype: torch.dtype) -> Tensor:
    """In fp32, times 0.2 · √max(rows, columns) to match AdamW's RMS (Liu et al., 2025)."""
    _, rows, columns = stack.shape
    stack = stack.to(dtype)
    stack = newton_schulz(stack.mT).mT if rows > columns else newton_schulz(stack)
    return stack.float().mul_(_ADAMW_UPDATE_RMS * math.sqrt(max(rows, columns)))


def orthogonalise_(
    names: Sequence[str], updates: Sequence[Tensor], shape: Shape, dtype: torch.dtype
) -> None:
    """Each linear map of those whole weights, in place."""
    by_rows: defaultdict[int, list[Tensor]] = defaultdict(list)
    for name, update in zip(names, updates, strict=True):
        for view in _linear_maps(name, update, shape):
            by_rows[view.numel() // shape.width].append(view)
    for rows, views in by_rows.items():
        stack = torch.stack([view.reshape(rows, shape.width) for view in views]).to(dtype)
        stack = _orthogonalised(stack, dtype)
        directions = [each.view_as(view) for each, view in zip(stack, views, strict=True)]
        torch._foreach_copy_(views, directions)


def orthogonalise_experts_(name: str, update: Tensor, shape: Shape, dtype: torch.dtype) -> None:
    """This process's shard, in place. Each expert's gate, up and output is a matrix of its own.

    Where FSDP cuts through a matrix, its group gathers their shards. Either way a process
    orthogonalises only the matrices that it holds a part of.
    """
    each = shape.width if name.endswith("out.weight") else shape.ffn
    own = whole = to_local(update)
    rows = range(len(own))
    if isinstance(update, DTensor) and len(update) % (each * shard_count(update)):
        mesh = update.device_mesh["dp_shard"]
        size = torch.Size([len(update) * mesh.size() // shard_count(update), update.shape[1]])
        shards = DTensor.from_local(own, mesh, [Shard(0)], shape=size, stride=(size[1], 1))
        whole, rows = shards.full_tensor(), held_rows(shards)
    held = _overlapping(rows, each)
    matrices = whole.view(-1, each, whole.shape[1])[held.start : held.stop]
    for stack in matrices.split(max(1, _MUON_PARAMS_AT_ONCE // (shape.width * shape.ffn))):
        stack.copy_(_orthogonalised(stack, dtype))
    if whole is not own:
        own.copy_(whole[rows.start : rows.stop])


# The update


class Optimizer:
    """Clips the global gradient norm, then steps each parameter group with AdamW or Muon."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        config: RunConfig,
        parallel_dims: ParallelDims,
        dtype: torch.dtype,
    ) -> None:
        self._weights, self._config, self._dtype = weights, config, dtype
        self._parallel_dims, device = parallel_dims, parallel_dims.device
        self._groups: defaultdict[ParamGroup, list[str]] = defaultdict(list)
        self.exp_avg: dict[str, Tensor] = {}
        self.exp_avg_sq: dict[str, Tensor] = {}
        self._steps: dict[str, Tensor] = {}
        for name, weight in weights.items():
            group = param_group(config, name)
            self._groups[group].append(name)
            self.exp_avg[name] = torch.zeros_like(weight)
            if not group.muon:
                self.exp_avg_sq[name] = torch.zeros_like(weight)
                self._steps[name] = torch.zeros((), device=device)
        self._peak_lrs = torch.tensor([group.lr for group in self._groups], device=device)
        self._lrs = torch.zeros_like(self._peak_lrs)
        self._norm_shares = torch.tensor(list(map(self._share, weights)), device=device)

    def _share(self, name: str) -> float:
        """One over the number of processes that hold the same numbers as this one."""
        parallel_dims = self._parallel_dims
        in_two_stages = name == "embedding" and self._config.shape.tied and parallel_dims.pp > 1
        holders = parallel_dims.world_size // parallel_dims.pp * (2 if in_two_stages else 1)
        return shard_count(self._weights[name]) / holders

    def state_dict(self) -> dict[str, Tensor]:
        """The live weights and optimizer state, under the keys that checkpoints store."""
        kinds = {
            "weight": self._weights,
            "mean": self.exp_avg,
            "square": self.exp_avg_sq,
            "step": self._steps,
        }
        return {
            f"{kind}/{name}": tensor.detach()
            for kind, tensors in kinds.items()
            for name, tensor in tensors.items()
        }

    def set_lr(self, factor: float) -> None:
        """Set each group's learning rate to `factor` times its peak."""
        torch.mul(self._peak_lrs, factor, out=self._lrs)

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor]) -> None:
        """`gradients` are in the order of the weights, and split as they are."""
        norms = torch.stack(torch._foreach_norm([to_local(each) for each in gradients.values()]))
        norm = self._parallel_dims.all_reduce_sum(norms.square().dot(self._norm_shares)).sqrt()
        # Dividing the gradients by this clips their norm.
        grad_scale = (norm / self._config.optimizer.clip).clamp(min=1)
        for (group, names), lr in zip(self._groups.items(), self._lrs, strict=True):
            update = self._muon if group.muon else self._adamw
            update(names, [gradients[name] for name in names], group, lr, grad_scale)

    def _adamw(
        self,
        names: list[str],
        grads: list[Tensor],
        group: ParamGroup,
        lr: Tensor,
        grad_scale: Tensor,
    ) -> None:
        beta1, beta2 = self._config.optimizer.betas
        adamw(
            _local_shards(self._weights, names),
            [to_local(each) for each in grads],
            _local_shards(self.exp_avg, names),
            _local_shards(self.exp_avg_sq, names),
            [],
            _local_shards(self._steps, names),
            fused=True,
            grad_scale=grad_scale,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=group.weight_decay,
            eps=group.eps,
            maximize=False,
        )

    def _muon(
        self,
        names: list[str],
        grads: list[Tensor],
        group: ParamGroup,
        lr: Tensor,
        grad_scale: Tensor,
    ) -> None:
        """Nesterov momentum, orthogonalised on whole matrices, with decoupled weight decay."""
        momentum = self._config.optimizer.momentum
        updates = [to_local(each) for each in grads]
        exp_avgs = _local_shards(self.exp_avg, names)
        torch._foreach_div_(updates, grad_scale)
        torch._foreach_lerp_(exp_avgs, updates, 1 - momentum)
        torch._foreach_lerp_(updates, exp_avgs, momentum)
        torch._foreach_mul_(_local_shards(self._weights, names), 1 - lr * group.weight_decay)
        dense = {}
        for name, update in zip(names, grads, strict=True):
            if is_experts(name):
                orthogonalise_experts_(name, update, self._config.shape, self._dtype)
                to_local(self._weights[name]).addcmul_(to_local(update), lr, value=-1)
            else:
                dense[name] = update
        count = max(1, _MUON_PARAMS_AT_ONCE // max(each.numel() for each in dense.values()))
        for first in range(0, len(dense), count):
            some = list(dense)[first : first + count]
            directions = [full_tensor(dense[name]) for name in some]
            orthogonalise_(some, directions, self._config.shape, self._dtype)
            torch._foreach_mul_(directions, lr)
            own = list(map(shard_like, directions, map(self._weights.__getitem__, some)))
            torch._foreach_sub_(_local_shards(self._weights, some), own)


def _local_shards(tensors: Mapping[str, Tensor], names: list[str]) -> list[Tensor]:
    return [to_local(tensors[name]) for name in names]
