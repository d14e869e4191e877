"""The real trainer's peak memory and traffic on one rank, with no GPU and no other process.

Tensors are fake and on the CPU, since a CPU build cannot run a backward pass on fake CUDA tensors.
The process group is fake too. PyTorch's `MemTracker` counts the bytes.

The memory model prices compiled code. So blocks go through Inductor's own decompositions and
partitioner, which decide what is saved for the backward pass. Its fusion is imitated: a tensor
counts only if a matmul, attention, a collective or the graph's caller reads or writes it.
A mixture's tokens are taken to spread evenly over the ranks.
"""

import operator
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import MagicMock, Mock, patch

import torch
from torch import distributed as dist
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from isocost.config.defaults import loss_chunks
from isocost.config.run_file import make_run_config
from isocost.hardware import step_time
from isocost.hardware.layout import make_workload, place, stack_layouts
from isocost.hardware.memory import allocated_gb
from isocost.hardware.setup import make_setup
from isocost.shapes.arrays import stack_shapes
from isocost.training.parallel_dims import ParallelDims, _mesh, place_in_group, to_local
from isocost.training.parallelize import compile_model, uses_ddp
from isocost.training.trainer import Trainer
from isocost.units import BYTES_PER_GB

CPU = torch.device("cpu")
UNFUSED = ("mm", "_scaled_dot_product", "_c10d_functional", "sort", "topk")

COLLECTIVES = ("allgather", "reducescatter", "allreduce", "alltoall", "send")


class Tracker(MemTracker):
    def __init__(self):
        super().__init__()
        self.fusing, self.updating, self.traffic = False, False, Counter()
        # Its hooks on modules allow only one micro-batch, and keep a stage's inputs alive.
        self._mod_tracker = MagicMock(is_bw=False)

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.fusing:
            return func(*args, **kwargs or {})
        if "_fused_adamw_" in str(func):
            # It allocates nothing, but on fake tensors PyTorch would run it on real zeros.
            return None
        if "c10d" in func.namespace and DTensor not in types:
            self._count(func, args)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _count(self, func, args):
        """By part of the step, the bytes that this rank sends, if collectives go round a ring."""
        name = func.__name__.replace("_", "")
        kinds = [it for it in COLLECTIVES if it in name]
        if not kinds:
            return
        if func.namespace == "c10d":
            boxed = next(it for it in args if isinstance(it, torch.ScriptObject))
            group = dist.ProcessGroup.unbox(boxed)
        else:
            group = dist.distributed_c10d._resolve_process_group(args[-1])
        size = max(it.nbytes for it in tree_leaves(args) if isinstance(it, torch.Tensor))
        if func.namespace != "c10d" and kinds == ["allgather"]:
            size *= group.size()
        ring = 1 - 1 / group.size()
        sent = size * {"send": 1, "allreduce": 2 * ring}.get(kinds[0], ring)
        # DDP, FSDP and pipelines call the process group. All else uses functional collectives.
        in_passes = "experts" if kinds == ["alltoall"] else "tensor"
        functional = "optimizer" if self.updating else in_passes
        direct = "pipeline" if kinds == ["send"] else "data"
        self.traffic[direct if func.namespace == "c10d" else functional] += sent


def _is_unfused(node):
    return node.op != "call_function" or any(it in str(node.target) for it in UNFUSED)


def _is_read(node):
    return any(
        _is_unfused(user)
        or (
            (getattr(user.target, "is_view", False) or user.target is operator.getitem)
            and _is_read(user)
        )
        for user in node.users
    )


class Fusing(torch.fx.Interpreter):
    def __init__(self, graph, tracker):
        super().__init__(graph)
        self.tracker = tracker
        self.fused = {it for it in graph.graph.nodes if not (_is_unfused(it) or _is_read(it))}

    def run_node(self, node):
        self.tracker.fusing = node in self.fused
        result = super().run_node(node)
        if self.tracker.fusing:
            # A fused kernel holds its inputs until it has written its outputs.
            for each in tree_leaves(result):
                each.inputs = [self.env[it] for it in node.all_input_nodes]
        self.tracker.fusing = False
        return result


def _backend(tracker):
    def compiler(graph, _):
        interpreter = Fusing(graph, tracker)

        def run(inputs):
            outputs = interpreter.boxed_run(inputs)
            interpreter.env.clear()
            return outputs

        run._boxed_call = True
        return run

    return aot_autograd(
        fw_compiler=compiler,
        decompositions=select_decomp_table(),
        partition_fn=partial(partitioners.min_cut_rematerialization_partition, compiler="inductor"),
    )


@contextmanager
def fake_ranks(layout, rank):
    if layout.gpus == 1:
        yield ParallelDims(CPU)
        return
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.gpus)
    try:
        yield place_in_group(layout, CPU)
    finally:
        dist.destroy_process_group()
        # They would hand this mesh's groups to the next mesh of the same shape.
        _mesh.cache_clear()
        _clear_sharding_prop_cache()


def _to_empty(model, *, device):
    """PyTorch's own swaps tensors, which fake ones allow only under FSDP."""
    if isinstance(model, FSDPModule):
        nn.Module.to_empty(model, device=device)
        return
    for module in model.modules():
        for name, weight in [*module.named_parameters(recurse=False)]:
            setattr(module, name, nn.Parameter(torch.empty_like(weight, device=device)))


def _ddp(*args, fake, **options):
    """A fake all-reduce returns no result, and fake tensors cannot hold new buckets' indices."""

    def all_reduce(_, bucket):
        dist.all_reduce(bucket.buffer())
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    ddp = nn.parallel.DistributedDataParallel(*args, **options)
    ddp.register_comm_hook(None, all_reduce)
    if fake:
        ddp.reducer = Mock(wraps=ddp.reducer, _rebuild_buckets=lambda: False)
    return ddp


def _even_shares(config):
    layout, shape = config.parallelism, config.shape
    rows = layout.micro_batch * config.phase.context // layout.tp * shape.top_k + shape.experts
    return [[len(range(rank, rows, layout.ep)) for rank in range(layout.ep)]] * 2


def _uncounted(tracker, function):
    def call(*args):
        with patch.object(tracker, "fusing", True):
            return function(*args)

    return call


def _update(tracker, step, gradients):
    with patch.object(tracker, "updating", True):
        step(gradients)


@dataclass
class Tracked:
    peak_bytes: int
    traffic: Counter
    """Of the last step."""


def track(config, stage=0, *, fake=True):
    """Building the trainer and its first steps, on the first rank of that pipeline stage."""
    tracker, phase = Tracker(), config.phase
    stand_ins = {
        "loss.loss_chunks": lambda tokens, vocab, **_: loss_chunks(tokens, vocab, on_gpu=True),
        "trainer.check_state_fits": lambda *_: None,
        "model._LONGEST_UNFUSED_CONTEXT": 0,
        "model.Decoder.to_empty": _to_empty,
        "parallelize._recomputes_outside_graph": lambda _: False,
        "parallelize.compile_model": partial(compile_model, backend=_backend(tracker)),
        # Finding a shard reads values, which fake tensors lack.
        "parallelize.initial_shard": lambda _, __, weight: to_local(weight),
        "expert_parallel._rows_by_rank": lambda *_: _even_shares(config),
        "parallelize.DistributedDataParallel": partial(_ddp, fake=fake),
    }
    with ExitStack() as held:
        layout = config.parallelism
        parallel_dims = held.enter_context(fake_ranks(layout, stage * layout.dp * layout.tp))
        for name, stand_in in stand_ins.items():
            held.enter_context(patch(f"isocost.training.{name}", stand_in))
        # With no dropout, attention has no random state to replay.
        held.enter_context(patch.object(partitioners, "has_recomputable_rng_ops", lambda _: False))
        # DTensor finds an output's shape by running the operation on whole, fake tensors.
        propagate = _uncounted(tracker, ShardingPropagator._propagate_tensor_meta_non_cached)
        held.enter_context(
            patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", propagate)
        )
        if fake:
            # A mesh reads its own tensor of ranks.
            concatenate = unset_fake_temporarily()(DeviceMesh._concatenate)
            held.enter_context(patch.object(DeviceMesh, "_concatenate", concatenate))
            held.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        held.enter_context(tracker)
        trainer = Trainer(config, parallel_dims)
        trainer.optimizer.step = partial(_update, tracker, trainer.optimizer.step)
        rows = torch.zeros(phase.global_batch // parallel_dims.dp, phase.context + 1).long()
        # The first step under DDP has two more all-reduces than any other.
        for _ in range(1 + uses_ddp(config, parallel_dims)):
            tracker.traffic.clear()
            trainer.train_step(rows)
    return Tracked(tracker.get_tracker_snapshot("peak")[CPU]["Total"], tracker.traffic)


def run_of(shape, micro_batches, *, context=2048, optimizer="adamw", precision="bf16", **layout):
    layout = {"dp": 1, "micro_batch": 1} | layout
    batch = micro_batches * layout["dp"] * layout["micro_batch"]
    tables = {
        "tokens": 100 * batch * context,
        "shape": shape,
        "data": {"corpus": "unread", "context": context},
        "batch": {"sequences": batch},
        "optimizer": {"name": optimizer, "lr": 1e-3},
        "engine": {"precision": precision},
    }
    return make_run_config(tables).changed(parallelism=layout, compiled=True)


def priced(config):
    """The allocated peak, and the bytes that a rank sends in a step, by part of the step.

    Over links of one byte a second with no latency, the step model's seconds are its bytes.
    """
    layout, phase = stack_layouts([config.parallelism]), config.phase
    gpus = config.parallelism.gpus
    work = make_workload(stack_shapes([config.shape]), phase.context, gpus, phase.global_batch)
    options = {"precision": config.runtime.precision, "optimizer": config.optimizer.name}
    rates = make_setup(gpu="h100", stack="isocost", balanced_routing=True, **options).rates
    speeds = {"link_bytes_per_s": 1.0, "network_bytes_per_s": 1.0}
    uncongested = rates.constants | {"long_ring": 0, "gather_share": 1, "contention": 0}
    slow = replace(rates, **speeds, constants=uncongested)
    share = place(work, layout, slow)
    arrays, micro_batches = (work, layout, slow, share), share.micro_batches
    sent = {
        "tensor": step_time._tensor_seconds(*arrays) * micro_batches * share.stage_layers,
        "experts": step_time._expert_seconds(*arrays) * micro_batches * share.stage_layers,
        # An end stage has one neighbour, where the priced stage has two.
        "pipeline": step_time._send_recv_seconds(*arrays) * micro_batches / 2,
        "data": step_time._data_seconds(*arrays, 1e-9),
        "optimizer": step_time._optimizer_seconds(*arrays),
    }
    peak = allocated_gb(work, layout, rates)[0] * BYTES_PER_GB
    return peak, {name: float(it[0]) for name, it in sent.items()}


def ratios(config):
    """Priced over tracked: the fullest stage's peak, and each part of the first one's traffic."""
    stages = [track(config, stage) for stage in sorted({0, config.parallelism.pp - 1})]
    peak, sent = priced(config)
    tracked_peak, traffic = max(it.peak_bytes for it in stages), stages[0].traffic
    # Less than a megabyte is latency, arithmetic or a scalar.
    parts = [name for name in sent if max(sent[name], traffic[name]) > 1e6]
    found = {name: sent[name] / max(traffic[name], 1) for name in parts}
    return {"tracked_gb": tracked_peak / BYTES_PER_GB, "peak": peak / tracked_peak} | found
