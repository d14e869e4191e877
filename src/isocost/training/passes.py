"""Forward and backward passes over a replica's share of a batch, with or without a pipeline."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from isocost.recipes.recipe import Recipe
from isocost.training.execution import Execution
from isocost.training.model import Decoder
from isocost.training.sharding import uses_plain_ddp
from isocost.training.shards import local
from isocost.training.world import World

_DDP_BUCKET_MB = 100


class Accumulation:
    """The whole model on each replica, one micro-batch after another."""

    def __init__(self, model: Decoder, recipe: Recipe, world: World, execution: Execution) -> None:
        self._model, self._micro_sequences = model, execution.micro_sequences
        self._ddp = None
        if uses_plain_ddp(recipe, world):
            self._ddp = DistributedDataParallel(
                model, init_sync=False, gradient_as_bucket_view=True, bucket_cap_mb=_DDP_BUCKET_MB
            )

    def backward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """Leave the gradients of the mean loss in the weights, and return that loss."""
        losses = []
        for first in range(0, len(tokens), self._micro_sequences):
            rows = slice(first, first + self._micro_sequences)
            with self._ddp.no_sync() if self._ddp and rows.stop < len(tokens) else nullcontext():
                loss = (self._ddp or self._model)(tokens[rows], targets[rows]) / targets.numel()
                loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def score(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The summed loss of one micro-batch."""
        return self._model(tokens, targets)


class Pipeline:
    """One stage on each process. Only the last stage's losses are not zero."""

    def __init__(self, model: Decoder, recipe: Recipe, world: World, execution: Execution) -> None:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        self._model, self._shape, self._world = model, recipe.shape, world
        self._group = world.axis("pipeline").get_group()
        stage = PipelineStage(model, world.stage, world.stages, world.device, group=self._group)
        tokens = recipe.batch_tokens // world.replicas
        schedule = Schedule1F1B if execution.accumulations >= world.stages else ScheduleGPipe
        self._schedule = schedule(
            stage,
            execution.accumulations,
            loss_fn=lambda summed, _: summed / tokens,
            scale_grads=False,
        )

    def backward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        losses = [torch.zeros((), device=tokens.device)]
        last: list[Tensor] = []
        self._schedule.step(
            *([tokens] if self._model.starts else []),
            targets=targets,
            target=targets,
            losses=last,
            return_outputs=False,
        )
        if self._shape.tied and self._model.embedding is not None:
            self._join_tied_gradients(self._model.embedding)
        return torch.stack(losses + last).detach().sum()

    @torch.no_grad()
    def _join_tied_gradients(self, table: Tensor) -> None:
        """The first and last stages each hold the table, and keep it equal by summing gradients."""
        assert table.grad is not None
        own = local(table.grad)
        other = torch.empty_like(own)
        peer = self._world.stages - 1 - self._world.stage
        exchange = [
            dist.P2POp(operation, tensor, group=self._group, group_peer=peer)
            for operation, tensor in ((dist.isend, own), (dist.irecv, other))
        ]
        for request in dist.batch_isend_irecv(exchange):
            request.wait()
        own.add_(other)

    def score(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x, stage = tokens, self._world.stage
        if not self._model.starts:
            x = tokens.new_empty(*tokens.shape, self._shape.width, dtype=self._model.settings.dtype)
            dist.recv(x, group=self._group, group_src=stage - 1)
        x = self._model(x, targets)
        if self._model.ends:
            return x
        dist.send(x, group=self._group, group_dst=stage + 1)
        return torch.zeros((), device=x.device)
