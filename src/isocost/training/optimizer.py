"""Clipping, AdamW and Muon, on the parts of the weights that this process holds.

All state exists from the start, and the rate lives on the device. A step therefore never waits
for the host, and can be recorded as a CUDA graph.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from isocost.recipes.recipe import Recipe
from isocost.training.muon import orthogonalise_
from isocost.training.scaling import Rule, update_rule
from isocost.training.shards import local, part_count, part_like, whole
from isocost.training.world import World

# Bounds the memory for whole copies of sharded matrices.
_MUON_PARAMS_AT_ONCE = 2**27


class WeightUpdater:
    def __init__(
        self, weights: Mapping[str, Tensor], recipe: Recipe, world: World, dtype: torch.dtype
    ) -> None:
        self._weights, self._recipe, self._world, self._dtype = weights, recipe, world, dtype
        self._groups: defaultdict[Rule, list[str]] = defaultdict(list)
        self._means: dict[str, Tensor] = {}
        self._squares: dict[str, Tensor] = {}
        self._steps: dict[str, Tensor] = {}
        for name, weight in weights.items():
            rule = update_rule(recipe, name)
            self._groups[rule].append(name)
            self._means[name] = torch.zeros_like(weight)
            if not rule.muon:
                self._squares[name] = torch.zeros_like(weight)
                self._steps[name] = torch.zeros((), device=world.device)
        self._peaks = torch.tensor([rule.lr for rule in self._groups], device=world.device)
        self._rates = torch.zeros_like(self._peaks)
        self._norm_shares = torch.tensor(list(map(self._share, weights)), device=world.device)

    def _share(self, name: str) -> float:
        """One over the number of processes that hold the same numbers as this one."""
        world = self._world
        in_two_stages = name == "embedding" and self._recipe.shape.tied and world.stages > 1
        holders = world.size // world.stages * (2 if in_two_stages else 1)
        return part_count(self._weights[name]) / holders

    def state(self) -> dict[str, Tensor]:
        """Everything that a checkpoint holds, as the live tensors."""
        kinds = {
            "weight": self._weights,
            "mean": self._means,
            "square": self._squares,
            "step": self._steps,
        }
        return {
            f"{kind}/{name}": tensor.detach()
            for kind, tensors in kinds.items()
            for name, tensor in tensors.items()
        }

    def set_rate(self, factor: float) -> None:
        torch.mul(self._peaks, factor, out=self._rates)

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor]) -> None:
        """`gradients` are in the order of the weights, and split as they are."""
        norms = torch.stack(torch._foreach_norm([local(each) for each in gradients.values()]))
        norm = self._world.total(norms.square().dot(self._norm_shares)).sqrt()
        excess = (norm / self._recipe.optimizer.clip).clamp(min=1)
        for (rule, names), rate in zip(self._groups.items(), self._rates, strict=True):
            update = self._muon if rule.muon else self._adamw
            update(names, [gradients[name] for name in names], rule, rate, excess)

    def _adamw(
        self, names: list[str], gradients: list[Tensor], rule: Rule, rate: Tensor, excess: Tensor
    ) -> None:
        beta1, beta2 = self._recipe.optimizer.betas
        adamw(
            _parts(self._weights, names),
            [local(each) for each in gradients],
            _parts(self._means, names),
            _parts(self._squares, names),
            [],
            _parts(self._steps, names),
            fused=True,
            grad_scale=excess,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=rate,
            weight_decay=rule.weight_decay,
            eps=rule.eps,
            maximize=False,
        )

    def _muon(
        self, names: list[str], gradients: list[Tensor], rule: Rule, rate: Tensor, excess: Tensor
    ) -> None:
        momentum = self._recipe.optimizer.momentum
        updates, means = [local(each) for each in gradients], _parts(self._means, names)
        torch._foreach_div_(updates, excess)
        torch._foreach_lerp_(means, updates, 1 - momentum)
        torch._foreach_lerp_(updates, means, momentum)
        torch._foreach_mul_(_parts(self._weights, names), 1 - rate * rule.weight_decay)
        count = max(1, _MUON_PARAMS_AT_ONCE // max(each.numel() for each in gradients))
        for first in range(0, len(names), count):
            some = names[first : first + count]
            directions = [whole(each) for each in gradients[first : first + count]]
            orthogonalise_(some, directions, self._recipe.shape, self._dtype)
            torch._foreach_mul_(directions, rate)
            own = list(map(part_like, directions, map(self._weights.__getitem__, some)))
            torch._foreach_sub_(_parts(self._weights, some), own)


def _parts(tensors: Mapping[str, Tensor], names: list[str]) -> list[Tensor]:
    return [local(tensors[name]) for name in names]
