"""What every export draws on: the priced run, its model's settings, and trainers' shared limits."""

import json
import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from isocost.config.defaults import resolve
from isocost.config.run_config import (
    AUTO,
    NORM_EPS,
    ROTARY_BASE,
    Optimizer,
    RunConfig,
)
from isocost.config.stacks import DEFAULT_STACK
from isocost.errors import Diagnostic
from isocost.hardware.catalogue import Gpu
from isocost.hardware.prediction import Speed
from isocost.hardware.setup import Setup, describe_software
from isocost.messages import exports as messages
from isocost.messages.recipes import export_cannot_express
from isocost.shapes.shape import Shape
from isocost.units import format_count

CORPUS_TO_SET = "corpus"
"""Not the built-in corpus, on which a forgotten setting would spend the whole budget."""

# The families that are plain pre-norm decoders, with the rms_norm_eps that transformers assumes.
LLAMA_LIKE = {
    "llama": 1e-6,
    "mistral": 1e-6,
    "qwen2": 1e-6,
    "qwen3": 1e-6,
    "arcee": 1e-5,
    "phi3": 1e-5,
}
_ACTIVATION_ALIASES = {"swish": "silu", "gelu_python": "gelu"}
# Each with the value at which it does nothing.
_EXTRAS = {
    "attention_dropout": 0.0,
    "resid_pdrop": 0.0,
    "embd_pdrop": 0.0,
    "partial_rotary_factor": 1.0,
}

_MOST_STEPS_BETWEEN_EVALUATIONS = 1000
_MOST_EVALUATION_BATCHES = 20


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Named as in transformers."""

    model_type: str = "llama"
    rope_theta: float
    max_position_embeddings: int
    hidden_act: str
    rms_norm_eps: float = NORM_EPS
    initializer_range: float = Optimizer().init_std
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What departs from Llama's blocks, such as `rope_scaling`. A trainer must take each."""
    warnings: tuple[Diagnostic, ...] = ()


def proposed_rope_theta(context: int) -> float:
    """Llama 2's base up to its 4,096 tokens, Llama 3's up to 8,192, and then in proportion."""
    return float(ROTARY_BASE) if context <= 4096 else 500_000.0 * math.ceil(context / 8192)


def usual_activation(shape: Shape) -> str:
    return "silu" if shape.gated else "gelu"


def _number(config: Mapping[str, Any], key: str, default: float) -> float:
    value = config.get(key)
    if value is None:
        return default
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise messages.model_setting_not_a_number(key, value)
    return float(value)


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 has `rope_theta` and `rope_scaling`, and 5 has both in `rope_parameters`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise messages.rope_settings_not_an_object(rope)
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    rope = outer | rope
    older_type = rope.pop("type", "default")
    return {"rope_type": older_type} | rope


def model_settings(shape: Shape, context: int) -> ModelSettings:
    if not shape.config:
        return ModelSettings(
            rope_theta=proposed_rope_theta(context),
            max_position_embeddings=context,
            hidden_act=usual_activation(shape),
        )
    config = json.loads(shape.config)
    family, rope = config["model_type"], _rope(config)
    positions = int(_number(config, "max_position_embeddings", 0))
    # A config that names no base means transformers' default, at the length that it names.
    usual_theta = ROTARY_BASE if context <= positions else proposed_rope_theta(context)
    theta = _number(rope, "rope_theta", float(usual_theta))
    extras: dict[str, Any] = {
        key: value
        for key, idle in _EXTRAS.items()
        if (value := _number(config | rope, key, idle)) != idle
    }
    if rope["rope_type"] not in ("default", None):
        extras["rope_scaling"] = {
            k: v for k, v in rope.items() if k not in ("rope_theta", *_EXTRAS)
        }
    activation = str(config.get("hidden_act") or ("relu2" if family == "arcee" else "silu"))
    activation = _ACTIVATION_ALIASES.get(activation, activation)
    if activation != usual_activation(shape):
        extras["hidden_act"] = activation
    warnings = []
    if 0 < positions < context:
        suited = proposed_rope_theta(context)
        warnings.append(messages.max_positions_raised(positions, context, theta, suited))
    return ModelSettings(
        model_type=family,
        rope_theta=theta,
        max_position_embeddings=max(positions, context),
        hidden_act=activation,
        rms_norm_eps=_number(config, "rms_norm_eps", LLAMA_LIKE.get(family, NORM_EPS)),
        initializer_range=_number(config, "initializer_range", ModelSettings.initializer_range),
        extras=extras,
        warnings=tuple(warnings),
    )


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
        text = (
            f"Written by isocost plan: {config.shape.total_params:,} parameters on "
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


def require_dense(run: PricedRun, *features: str) -> None:
    """`features` are the sizes and settings that the tool can add to Llama's blocks."""
    shape, model = run.config.shape, run.model
    if shape.experts != 1:
        raise messages.export_not_set_up_for("a mixture of experts")
    sizes = {"width", "layers", "ffn", "heads", "kv_heads", "head_dim", "vocab", "caveat"}
    built = {*sizes, "gated", "tied", "qk_norm", *features}
    # A window that covers the context hides nothing.
    if shape.window >= run.config.phase.context:
        built |= {"window", "windowed_layers"}
    if others := sorted(shape.to_dict().keys() - built):
        raise messages.export_needs_dense_decoder(others)
    if model.model_type not in LLAMA_LIKE:
        raise messages.export_needs_llama_blocks(model.model_type)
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
    if shape.kv_heads % layout.tp or shape.ffn % layout.tp:
        raise messages.trainer_cannot_split_blocks(shape.kv_heads, shape.ffn, layout.tp)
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
