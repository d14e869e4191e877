"""What every export draws on: the priced run, and the limits that trainers share."""

import math
import textwrap
from dataclasses import dataclass, replace
from functools import cached_property

from isocost.config.defaults import resolve
from isocost.config.run_config import (
    AUTO,
    GROUPED_MULTIPLE,
    RunConfig,
)
from isocost.config.stacks import DEFAULT_STACK
from isocost.hardware.catalogue import Gpu
from isocost.hardware.prediction import Speed
from isocost.hardware.setup import Setup, describe_software
from isocost.messages import exports as messages
from isocost.messages.recipes import export_cannot_express
from isocost.planning.exports.model_settings import LLAMA_LIKE, ModelSettings, model_settings
from isocost.units import format_count

CORPUS_TO_SET = "corpus"
"""Not the built-in corpus, on which a forgotten setting would spend the whole budget."""

_MOST_STEPS_BETWEEN_EVALUATIONS = 1000
_MOST_EVALUATION_BATCHES = 20


@dataclass(frozen=True, kw_only=True)
class PricedRun:
    """A resolved config, with the GPU that it was priced on and the time of its step there."""

    config: RunConfig
    gpu: Gpu
    step_seconds: float
    by_recipe: bool = False
    """Whether the optimizer and its learning rate are a study's, so that no other will do."""

    @cached_property
    def model(self) -> ModelSettings:
        config = self.config
        model = model_settings(config.shape, config.phase.context)
        if config.shape.config:
            return model
        return replace(
            model,
            rope_theta=config.rope_theta,
            rms_norm_eps=config.norm_eps,
            initializer_range=config.optimizer.init_std,
            routing=config.routing,
        )

    @property
    def checkpoint_steps(self) -> int:
        return max(
            1,
            min(
                self.config.steps,
                round(60 * self.config.records.checkpoint_minutes / self.step_seconds),
            ),
        )

    @property
    def evaluation_steps(self) -> int:
        """Steps between evaluations: twenty in a short run, and more in a long one."""
        return max(1, min(_MOST_STEPS_BETWEEN_EVALUATIONS, self.config.steps // 20))

    @property
    def evaluation_batches(self) -> int:
        """A forward pass is a third of a step, so these add about 1% to the run."""
        return max(1, min(_MOST_EVALUATION_BATCHES, self.evaluation_steps // 33))

    @property
    def stage_layers(self) -> list[int]:
        """Layers in each chunk of the pipeline. The last has the output head, so it gets fewest."""
        stages = self.config.parallelism.pp * self.config.parallelism.virtual_stages
        each, spare = divmod(self.config.shape.layers, stages)
        return [each + (stage < spare) for stage in range(stages)]

    def torchrun(self) -> str:
        """The start of the command, which is the same on every node."""
        gpus, most = self.config.parallelism.gpus, self.gpu.gpus_per_node
        if gpus <= most:
            return f"torchrun --standalone --nproc-per-node {gpus}"
        per_node = math.gcd(gpus, most)
        return (
            f"torchrun --nnodes {gpus // per_node} --nproc-per-node {per_node} "
            '--rdzv-backend c10d --rdzv-endpoint "${MASTER_ADDR:?the first node}:29500"'
        )

    def header(self, advice: str, command: str = "") -> str:
        """Comment lines that say what the file launches and how."""
        config, layout = self.config, self.config.parallelism
        tokens, unique = config.tokens, config.data.unique_tokens
        repeats = f" ({format_count(unique)} unique)" if unique and unique < tokens else ""
        runtime = config.runtime
        if runtime.stack == DEFAULT_STACK:
            # Our trainer picks its own, so they are no setting of the file.
            runtime = replace(runtime, loss_chunks=AUTO)
        software = describe_software(runtime, config.optimizer.name)
        tuning = "The learning rate is for AdamW in the standard parametrisation."
        if self.by_recipe:
            tuning = "The optimizer, schedule and batch are the study's, as its law assumes."
        shape = config.shape
        active = f" ({shape.active_params:,} active)" if shape.experts > 1 else ""
        text = (
            f"Written by isocost plan: {shape.total_params:,} parameters{active} on "
            f"{format_count(tokens)} tokens{repeats}. Priced for {layout.gpus} × "
            f"{self.gpu.name}, {layout.describe()}; {software}. "
            f"{tuning} {advice}"
        )
        lines = [*textwrap.wrap(text, 98, break_on_hyphens=False), f"  {command}"]
        return "".join(f"# {line}\n" for line in lines if line.strip())


def as_priced(config: RunConfig, setup: Setup, speed: Speed) -> RunConfig:
    """The config with the layout and software that `speed` was predicted for, resolved."""
    optimizer = replace(config.optimizer, name=setup.optimizer)
    config = replace(config, optimizer=optimizer, parallelism=speed.layout, runtime=setup.runtime)
    return resolve(config, setup.gpu.device(speed.layout.gpus))


@dataclass(frozen=True)
class Checkpoints:
    """The most that a trainer has on disk at once, with the one that it is writing."""

    count: int
    bytes_each: int

    def __str__(self) -> str:
        return (
            f"at most {self.count} checkpoints of {_size(self.bytes_each)}, "
            f"{_size(self.count * self.bytes_each)} of disk"
        )


def _size(size: int) -> str:
    unit, scale = ("TB", 1e12) if size >= 1e12 else ("GB", 1e9) if size >= 1e9 else ("MB", 1e6)
    return f"{size / scale:.3g} {unit}"


def require_llama_blocks(run: PricedRun, *features: str) -> None:
    """`features` are the sizes and settings that the tool can add to Llama's blocks."""
    shape, model = run.config.shape, run.model
    sizes = {"width", "layers", "ffn", "heads", "kv_heads", "head_dim", "vocab", "caveat"}
    built = {*sizes, "gated", "tied", "qk_norm", *features}
    if shape.experts > 1:
        built |= {"experts", "top_k", "shared_ffn", "dense_layers", "dense_ffn"}
    # A window that covers the context hides nothing.
    if shape.window >= run.config.phase.context:
        built |= {"window", "windowed_layers"}
    if model.model_type not in LLAMA_LIKE:
        raise messages.export_needs_llama_blocks(model.model_type)
    if others := sorted(shape.to_dict().keys() - built):
        raise messages.export_needs_plain_decoder(others)
    for key, value in model.extras.items():
        shown = value["rope_type"] if key == "rope_scaling" else value
        if key not in features:
            raise messages.trainer_cannot_keep(key, shown)


def require_plain_adamw(run: PricedRun) -> None:
    """The other trainers' files are for AdamW in the standard parametrisation."""
    config = run.config
    lacking: list[str] = [config.optimizer.name] if config.optimizer.name != "adamw" else []
    if config.mup:
        lacking.append("μP")
    if lacking:
        raise export_cannot_express(lacking) if run.by_recipe else messages.export_needs_adamw()


def require_trainable(run: PricedRun, *precisions: str) -> None:
    """The limits that all three trainers share."""
    shape, layout, runtime = run.config.shape, run.config.parallelism, run.config.runtime
    phase = run.config.phase
    if runtime.precision not in precisions:
        raise messages.export_not_set_up_for(runtime.precision)
    if not runtime.master_weights:
        raise messages.trainer_keeps_master_weights()
    # Expert parallelism keeps each expert whole.
    for ffn in (shape.ffn * (layout.ep == 1), shape.shared_ffn, shape.dense_ffn):
        if ffn % layout.tp:
            raise messages.trainer_cannot_split_ffn(ffn, layout.tp)
    if shape.kv_heads % layout.tp:
        raise messages.trainer_cannot_split_heads(shape.kv_heads, layout.tp)
    if shape.experts % layout.ep or layout.gpus // layout.pp % layout.ep:
        raise messages.trainer_cannot_spread_experts(shape.experts, layout.ep)
    if phase.global_batch % (layout.dp * layout.micro_batch):
        raise messages.trainer_cannot_split_batch(phase.global_batch)
    if min(run.stage_layers) == 0:
        raise messages.trainer_needs_layer_per_stage()
    if layout.virtual_stages > 1 and (layout.pp == 1 or run.config.micro_batches % layout.pp):
        raise messages.trainer_cannot_interleave()
    pieces = (layout.tp if runtime.sequence_parallel else 1) * (
        1 if layout.cp == 1 else 2 * layout.cp
    )
    if phase.context % pieces:
        raise messages.trainer_cannot_split_context(pieces)


def require_whole_experts(run: PricedRun) -> None:
    """The limits of PyTorch's grouped matmul, in the trainers that never split an expert."""
    shape, layout = run.config.shape, run.config.parallelism
    if shape.experts == 1:
        return
    if layout.ep % layout.tp:
        raise messages.trainer_keeps_experts_whole(layout.tp)
    if shape.width % GROUPED_MULTIPLE or shape.ffn % GROUPED_MULTIPLE:
        raise messages.trainer_needs_aligned_experts(GROUPED_MULTIPLE)
    if run.config.phase.context % layout.tp:
        raise messages.trainer_cannot_split_context(layout.tp)
