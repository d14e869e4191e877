"""The model split into stages and shards, and its forward and backward passes.

As in torchtitan, the model is built on the meta device, then takes tensor and expert parallelism,
compilation and FSDP in that order. Only then are its shards allocated and initialised.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from isocost.config.defaults import PARAMS_PER_COLLECTIVE, check_trainer_supports
from isocost.config.run_config import RunConfig
from isocost.messages import training as messages
from isocost.shapes.shape import Shape
from isocost.training.expert_parallel import ParallelExperts
from isocost.training.model import Decoder, ForwardSettings, MixtureBlock, check_buildable, use_fp8
from isocost.training.optimizer import depth_ratio, initial_shard, width_ratio
from isocost.training.parallel_dims import ParallelDims, to_local

_DDP_BUCKET_MB = 100
# It has given wrong gradients with no error: pytorch/pytorch 190796 and 193061.
_INDUCTOR_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}


def check_trainable(config: RunConfig) -> None:
    shape, parallel = config.shape, config.parallelism
    check_trainer_supports(config)
    check_buildable(shape)
    if shape.experts % parallel.ep:
        raise messages.trainer_ep_does_not_divide(shape.experts, parallel.ep)
    split = {"kv_heads": shape.kv_heads, "ffn": shape.ffn}
    if shape.experts > 1:
        if parallel.ep % parallel.tp:
            raise messages.mixture_tp_needs_ep(parallel.tp, parallel.ep)
        split = {name: getattr(shape, name) for name in ("kv_heads", "shared_ffn", "dense_ffn")}
        split["context"] = config.phase.context
    if any(size % parallel.tp for size in split.values()):
        raise messages.trainer_tp_does_not_divide(split, parallel.tp)
    if parallel.pp > shape.layers:
        raise messages.trainer_pp_exceeds_layers(shape.layers, parallel.pp)


def _stage_layers(layers: int, parallel_dims: ParallelDims) -> range:
    """Spare layers go to early stages, since the last also has the head."""
    first, stop = (
        -(-layers * stage // parallel_dims.pp)
        for stage in (parallel_dims.pp_rank, parallel_dims.pp_rank + 1)
    )
    return range(first, stop)


def _relayout(given: Placement, wanted: Placement) -> ParallelStyle:
    return PrepareModuleInput(
        input_layouts=given, desired_input_layouts=wanted, use_local_output=True
    )


def _tp_plan(shape: Shape, block: nn.Module) -> dict[str, ParallelStyle]:
    """Megatron's split of a block: column-parallel in, row-parallel out.

    Routed experts stay whole, and each rank sends them its share of the tokens.
    """
    plan: dict[str, ParallelStyle] = {
        "attention.qkv": ColwiseParallel(),
        "attention.out": RowwiseParallel(),
    }
    if block.ffn is not None:
        # Wrapping the input once lets the gate and up gradients share one all-reduce.
        whole = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate())
        plan |= {"ffn": whole, "ffn.up": ColwiseParallel(), "ffn.out": RowwiseParallel()}
        if shape.gated:
            plan["ffn.gate"] = ColwiseParallel()
    if isinstance(block, MixtureBlock):
        plan |= {
            "split": _relayout(Replicate(), Shard(0)),
            "join": _relayout(Shard(0), Replicate()),
        }
    if shape.qk_norm:
        across_heads = SequenceParallel(sequence_dim=2, use_local_output=True)
        plan |= {"attention.query_norm": across_heads, "attention.key_norm": across_heads}
    return plan


def block_groups(shape: Shape, blocks: list[nn.Module]) -> Iterator[list[nn.Module]]:
    """Grouped by size, so that a deep model issues no more collectives than a wide one."""
    count = max(1, round(PARAMS_PER_COLLECTIVE * shape.layers / shape.block_params))
    return (blocks[first : first + count] for first in range(0, len(blocks), count))


def uses_ddp(config: RunConfig, parallel_dims: ParallelDims) -> bool:
    """DDP does not combine with the other engines. There, FSDP replicates in its place."""
    alone = parallel_dims.dp == parallel_dims.world_size > 1 and parallel_dims.ep == 1
    return alone and config.parallelism.sharding == "none"


def _apply_fsdp(model: Decoder, config: RunConfig, parallel_dims: ParallelDims) -> None:
    sharded = config.parallelism.sharding == "zero3"
    axes = ("dp_shard",) if sharded else ("dp_replicate", "dp_shard")
    mesh = parallel_dims.submesh(*axes)
    policy = MixedPrecisionPolicy(model.settings.dtype, torch.float32, cast_forward_inputs=False)
    # A pipeline would otherwise gather the weights again for each micro-batch.
    reshard = sharded and parallel_dims.pp == 1
    shard = partial(fully_shard, mp_policy=policy, reshard_after_forward=reshard)
    units: list[list[Any]] = []
    for group in block_groups(config.shape, list(model.blocks.values())):
        # Experts that are split have fewer replicas than their block, so they are a unit apart.
        apart = [it for block in group for it in block.children() if type(it) is ParallelExperts]
        for experts in apart:
            shard(experts, mesh=parallel_dims.submesh(*axes, experts=True))
        shard(group, mesh=mesh)
        units.append([group[0], *apart])
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    if parallel_dims.ep > 1 and reshard:
        # By itself FSDP would gather experts only as their block starts, with the host waiting.
        for earlier, later in pairwise([[model], *units, [model]]):
            earlier[0].set_modules_to_forward_prefetch(later)
            later[0].set_modules_to_backward_prefetch(earlier)


def _recomputes_outside_graph(model: Decoder) -> bool:
    """PyTorch 2.13 fails on a graph that saves both a mesh and attention's random state.

    Only a CPU's graphs save that state: a GPU's take it as an input.
    """
    on_cpu = model.settings.device.type == "cpu"
    is_split = any(isinstance(weight, DTensor) for weight in model.parameters())
    return on_cpu and is_split and model.settings.recompute


def compile_model(model: Decoder, backend: str = "inductor") -> None:
    """Block by block: all share one graph, so depth adds nothing to the wait.

    Compiling `forward` alone keeps FSDP's hooks outside the graph. With expert parallelism a block
    is three graphs, since the all-to-alls between them have sizes that only the host can read.
    """
    torch.compiler.reset()
    # DDP already overlaps its buckets between blocks, and would only cut the graph into pieces.
    torch._dynamo.config.optimize_ddp = False
    options = _INDUCTOR_OPTIONS if backend == "inductor" else None
    compiled = torch.compile(backend=backend, fullgraph=True, dynamic=False, options=options)
    parts: list[tuple[nn.Module, str]] = [(model.norm, "forward"), (model.loss, "softmax")]
    for block in model.blocks.values():
        if isinstance(block, MixtureBlock) and isinstance(block.experts, ParallelExperts):
            parts += [(block, "before_experts"), (block, "after_experts")]
            parts.append((block.experts, "run_local"))
        else:
            parts.append((block, "_branches" if _recomputes_outside_graph(model) else "forward"))
    for module, name in parts:
        setattr(module, name, compiled(getattr(module, name)))


def build_model(config: RunConfig, parallel_dims: ParallelDims) -> Decoder:
    settings = ForwardSettings(
        context=config.phase.context,
        device=parallel_dims.device,
        dtype=torch.float32 if config.runtime.precision == "fp32" else torch.bfloat16,
        residual_scale=1 / depth_ratio(config),
        logit_scale=1 / width_ratio(config),
        recompute=config.parallelism.recompute == "full",
        rope_theta=config.rope_theta,
        norm_eps=config.norm_eps,
        routing=config.routing,
        step_tokens=config.phase.batch_tokens // parallel_dims.dp,
    )
    model = Decoder(config.shape, settings, _stage_layers(config.shape.layers, parallel_dims))
    if config.runtime.precision == "fp8":
        use_fp8(model)
    if parallel_dims.tp > 1:
        for block in model.blocks.values():
            plan = _tp_plan(config.shape, block)
            parallelize_module(block, parallel_dims.submesh("tp"), plan, src_data_rank=None)
    if parallel_dims.ep > 1:
        for block in model.mixtures.values():
            block.experts = ParallelExperts(config.shape, parallel_dims.submesh("ep", experts=True))
    if config.runtime.compiled:
        compile_model(model)
    if parallel_dims.dp > 1 and not uses_ddp(config, parallel_dims):
        _apply_fsdp(model, config, parallel_dims)
    model.to_empty(device=parallel_dims.device)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            to_local(weight).copy_(initial_shard(config, name, weight))
    return model


# Forward and backward passes


def _defer_reduction(model: Decoder, deferred: bool) -> None:
    """While deferred, FSDP keeps its gathered weights, and sums gradients on this GPU alone."""
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(not deferred)
        model.set_reshard_after_backward(not deferred)
        model.set_is_last_backward(not deferred)


class GradientAccumulation:
    """Micro-batches in turn. Gradients that are not sharded are all-reduced only after the last."""

    def __init__(self, model: Decoder, config: RunConfig, parallel_dims: ParallelDims) -> None:
        self._model, self._micro_batch = model, config.parallelism.micro_batch
        self._replicated = config.parallelism.sharding == "none"
        self._ddp = None
        if uses_ddp(config, parallel_dims):
            self._ddp = DistributedDataParallel(
                model, init_sync=False, gradient_as_bucket_view=True, bucket_cap_mb=_DDP_BUCKET_MB
            )
        self._sums_in_buckets = self._ddp is not None and config.micro_batches > 1

    def backward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """Accumulate the gradients of the mean loss over [batch, context], and return it."""
        pieces = [*zip(*(it.split(self._micro_batch) for it in (tokens, targets)), strict=True)]
        if self._sums_in_buckets and next(self._model.parameters()).grad is None:
            self._move_gradients_into_buckets(*pieces[0])
        losses = []
        for number, piece in enumerate(pieces, 1):
            deferred = self._replicated and number < len(pieces)
            _defer_reduction(self._model, deferred)
            with self._ddp.no_sync() if self._ddp and deferred else nullcontext():
                loss = (self._ddp or self._model)(*piece) / targets.numel()
                loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _move_gradients_into_buckets(self, tokens: Tensor, targets: Tensor) -> None:
        """Only an all-reduced pass makes gradients views of DDP's buckets. Others hold them twice.

        DDP lays its buckets out anew after the first such pass, so it takes two.
        """
        assert self._ddp is not None
        for _ in range(2):
            self._model.zero_grad()
            self._ddp(tokens, targets).backward()
        for block in self._model.mixtures.values():
            block.router.load.zero_()
        self.zero_grad()

    def zero_grad(self) -> None:
        self._model.zero_grad(set_to_none=not self._sums_in_buckets)

    def evaluate(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The summed loss of one micro-batch."""
        return self._model(tokens, targets)


class Pipeline:
    """The 1F1B schedule (Narayanan et al., 2021). Only the last stage has a loss.

    A stage holds only the micro-batches in flight. PyTorch's own schedules would keep two receive
    buffers for every micro-batch of the step.
    """

    def __init__(self, model: Decoder, config: RunConfig, parallel_dims: ParallelDims) -> None:
        self._model, self._shape, self._parallel_dims = model, config.shape, parallel_dims
        self._micro_batch = config.parallelism.micro_batch
        self._hidden_size = (self._micro_batch, config.phase.context, config.shape.width)
        self._group = parallel_dims.submesh("pp").get_group()
        # NCCL needs every rank of a group in its first call, and an exchange has only two.
        dist.all_reduce(torch.zeros((), device=parallel_dims.device), group=self._group)

    def _exchange(self, peer: int, sent: Tensor | None, received: Tensor | None) -> None:
        """Both at once, or two stages that each send first would wait for each other."""
        operations = [
            dist.P2POp(operation, tensor, group=self._group, group_peer=peer)
            for operation, tensor in ((dist.isend, sent), (dist.irecv, received))
            if tensor is not None
        ]
        for request in dist.batch_isend_irecv(operations) if operations else ():
            request.wait()

    def _with_neighbour(
        self, offset: int, *, send: Tensor | None = None, receive: bool = False
    ) -> Tensor | None:
        """Trade hidden states or their gradients with that stage, if there is one."""
        parallel_dims, peer = self._parallel_dims, self._parallel_dims.pp_rank + offset
        if not 0 <= peer < parallel_dims.pp:
            return None
        dtype, device = self._model.settings.dtype, parallel_dims.device
        received = torch.empty(self._hidden_size, dtype=dtype, device=device) if receive else None
        self._exchange(peer, None if send is None else send.detach().contiguous(), received)
        return received

    def backward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """Each turn is a forward pass, then the backward pass of one from `lead` turns before."""
        model, parallel_dims = self._model, self._parallel_dims
        pieces = [*zip(*(it.split(self._micro_batch) for it in (tokens, targets)), strict=True)]
        lead = min(parallel_dims.pp - 1 - parallel_dims.pp_rank, len(pieces))
        in_flight: deque[tuple[Tensor, Tensor]] = deque()
        loss, input_grad = torch.zeros((), device=tokens.device), None
        for turn in range(len(pieces) + lead):
            forwards, backwards = turn < len(pieces), turn >= lead
            x = self._with_neighbour(-1, send=input_grad, receive=forwards)
            output = input_grad = None
            if forwards:
                x = pieces[turn][0] if x is None else x.requires_grad_()
                output = model(x, pieces[turn][1])
                if model.is_last_stage:
                    output = output / targets.numel()
                    loss += output.detach()
                in_flight.append((x, output))
            output_grad = self._with_neighbour(1, send=output, receive=backwards)
            if backwards:
                _defer_reduction(model, turn + 1 < len(pieces) + lead)
                x, output = in_flight.popleft()
                torch.autograd.backward(output, output_grad)
                input_grad = x.grad
        self._with_neighbour(-1, send=input_grad)
        if self._shape.tied and model.embedding is not None:
            self._join_tied_gradients(model.embedding)
        return loss

    def zero_grad(self) -> None:
        self._model.zero_grad()

    @torch.no_grad()
    def _join_tied_gradients(self, table: Tensor) -> None:
        """The first and last stages each hold the table, and keep it equal by summing gradients."""
        assert table.grad is not None
        own = to_local(table.grad)
        other = torch.empty_like(own)
        self._exchange(self._parallel_dims.pp - 1 - self._parallel_dims.pp_rank, own, other)
        own.add_(other)

    def evaluate(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self._with_neighbour(-1, receive=True)
        output = self._model(tokens if x is None else x, targets)
        self._with_neighbour(1, send=output)
        return output if self._model.is_last_stage else torch.zeros((), device=output.device)
