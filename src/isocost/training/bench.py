"""The runs that `bench` times, its result, and the speed table that it writes."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypedDict

from isocost.arguments import without_none
from isocost.config.defaults import MICRO_BATCHES_PER_STAGE
from isocost.config.run_config import Phase, RunConfig, Schedule
from isocost.config.run_file import read_run_file
from isocost.config.stacks import OptimizerName
from isocost.estimate import Estimate
from isocost.hardware.catalogue import device_peak_flops, mfu
from isocost.messages import training as messages
from isocost.results import EVIDENCE, Result
from isocost.shapes.models import Model, ShapeOptions, resolve_model, shape_features
from isocost.shapes.shape import DEFAULT_CONTEXT
from isocost.training.corpus import corpus_vocab

_GPU_TOKENS_PER_REPLICA, _CPU_TOKENS_PER_REPLICA = 32_768, 2_048
_NAMED = re.compile(r"([\w.-]+)=(.+)")


class StepOptions(TypedDict, total=False):
    """Each replaces the setting of a config."""

    context: Annotated[int | None, "Tokens in a sequence. Default: 2,048."]
    global_batch: Annotated[
        int | None, "Sequences in a step, on all devices. Default: 32,768 tokens for each GPU."
    ]
    micro_batch: Annotated[int | None, "Sequences that a device holds at once."]
    optimizer: Annotated[OptimizerName | None, "The optimizer to time. Default: that of configs."]
    device: Annotated[Literal["cpu", "cuda"] | None, "Default: a GPU, if there is one."]
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp8"] | None, "Default: bf16 on devices that have it."
    ]
    compiled: Annotated[bool | None, "Compiled or eager. Default: compiled on a GPU."]
    cuda_graphs: Annotated[bool | None, "Default: for small, compiled models on one GPU."]
    recompute: Annotated[bool | None, "Recompute each block in the backward pass."]
    sharding: Annotated[
        Literal["none", "zero3", "ddp", "fsdp"] | None,
        "How replicas under torchrun hold the model. ddp and fsdp are none and zero3.",
    ]
    tp: Annotated[int | None, "Tensor-parallel processes."]
    pp: Annotated[int | None, "Pipeline stages."]
    ep: Annotated[int | None, "Expert-parallel processes, taken from those of one stage."]


class BenchOptions(StepOptions, ShapeOptions, total=False):
    pass


def _default_global_batch(options: StepOptions, processes: int, has_gpu: bool) -> int:
    on_gpu = has_gpu and options.get("device") != "cpu"
    tokens = _GPU_TOKENS_PER_REPLICA if on_gpu else _CPU_TOKENS_PER_REPLICA
    context, stages = options.get("context") or DEFAULT_CONTEXT, options.get("pp") or 1
    replicas = max(1, processes // (stages * (options.get("tp") or 1)))
    micro_batches = 1 if stages == 1 else MICRO_BATCHES_PER_STAGE * stages
    return (options.get("micro_batch") or max(1, tokens // context)) * micro_batches * replicas


def _base_config(model: Model | RunConfig, sizes: ShapeOptions, batch: int) -> RunConfig:
    if not isinstance(model, RunConfig) and str(model).lower().endswith(".toml"):
        model = read_run_file(str(model), corpus_vocab)
    if not isinstance(model, RunConfig):
        return RunConfig(
            shape=resolve_model(model, **sizes), phases=(Phase(tokens=1, global_batch=batch),)
        )
    if given := shape_features(**sizes):
        raise messages.bench_config_fixes_shape(list(given))
    return model


def bench_configs(
    models: Sequence[Model | RunConfig],
    step: StepOptions,
    sizes: ShapeOptions,
    *,
    processes: int,
    has_gpu: bool,
) -> list[RunConfig]:
    """A config for each model. Only the step is timed, so length and schedule are placeholders."""
    if not models:
        raise messages.bench_needs_model()
    changes = {"tokens": 1, "schedule": Schedule()} | without_none(step)
    if "optimizer" in changes:
        changes["optimizer"] = {"name": changes["optimizer"]}
    configs = []
    for model in models:
        named = _NAMED.fullmatch(model) if isinstance(model, str) else None
        batch = _default_global_batch(step, processes, has_gpu)
        config = _base_config(named[2] if named else model, sizes, batch)
        configs.append(
            config.changed(shape_name=named[1] if named else config.shape_name, **changes)
        )
    # Tables are joined on the name, so two shapes must not share one.
    labels = Counter(label for label, _ in {(each.shape_label, each.shape) for each in configs})
    if shared := [label for label, shapes in labels.items() if shapes > 1]:
        raise messages.bench_shapes_share_name(shared[0])
    return configs


def run_mfu(config: RunConfig, device_name: str, tokens_per_s: float) -> float | None:
    """tokens/s × FLOPs a token / (GPUs × dense bf16 peak), or None if the peak is unknown."""
    peak = device_peak_flops(device_name)
    return mfu(tokens_per_s, config.flops_per_token, config.parallelism.gpus, peak)


@dataclass(frozen=True, kw_only=True)
class ExecutionView:
    """What `resolve` decided, as `bench --json` and a journal's header show it."""

    device_name: str
    devices: int
    precision: str
    compiled: bool
    cuda_graphs: bool
    micro_sequences: int
    accumulations: int
    loss_chunks: int

    @classmethod
    def of(cls, resolved: RunConfig, device_name: str) -> "ExecutionView":
        return cls(
            device_name=device_name,
            devices=resolved.parallelism.gpus,
            precision=resolved.runtime.precision,
            compiled=resolved.runtime.compiled,
            cuda_graphs=resolved.runtime.cuda_graphs,
            micro_sequences=resolved.parallelism.micro_batch,
            accumulations=resolved.micro_batches,
            loss_chunks=resolved.runtime.loss_chunks,
        )

    def describe(self) -> str:
        mode = "compiled" if self.compiled else "eager"
        graphs = ", CUDA graphs" if self.cuda_graphs else ""
        return f"{self.devices} × {self.device_name}, {self.precision}, {mode}{graphs}"


@dataclass(frozen=True, kw_only=True)
class MeasuredSpeed:
    shape: str
    params: int
    active_params: int
    tokens_per_s: Estimate
    mfu: float | None
    peak_memory_gb: float
    repeats: tuple[float, ...]
    """Tokens a second in each repeat."""
    breakdown: dict[str, float]
    """Each kind of kernel's share of a step."""
    context: int
    global_batch: int
    execution: ExecutionView
    config: RunConfig = field(metadata=EVIDENCE)
    """As resolved for the device."""


@dataclass(frozen=True, kw_only=True)
class Benchmark(Result):
    rows: tuple[MeasuredSpeed, ...]
    versions: dict[str, str]


def speed_table_text(speeds: Sequence[MeasuredSpeed]) -> str:
    """CSV with a row for each repeat, as `calibrate` and `compare` read it."""
    import pandas as pd

    from isocost.hardware.speed_table import speed_row
    from isocost.runs.tables import csv_text

    rows = [
        speed_row(speed.config, speed.execution.device_name, tokens_per_s, speed.peak_memory_gb)
        for speed in speeds
        for tokens_per_s in speed.repeats
    ]
    return csv_text(pd.DataFrame(rows))
