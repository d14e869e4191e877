"""`RunConfig`, the one description of a training run. It needs no PyTorch.

The planner returns it, and the cost model, the trainer, studies and exporters take it. Its fields
have the names of the flags and of a speed table's columns. `defaults.resolve` decides those left
`AUTO`, and `run_file` maps them to the keys of a TOML file.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from isocost.arguments import parse_count
from isocost.config.stacks import (
    DEFAULT_STACK,
    PRECISIONS,
    STACKS,
    AttentionKernel,
    NumberFormat,
    OptimizerName,
    Precision,
    Recompute,
    Sharding,
    Stack,
    StackName,
    parse_choice,
)
from isocost.files import validate
from isocost.messages import config as messages
from isocost.messages import flag, unknown_name
from isocost.shapes.models import USUAL_TOP_K
from isocost.shapes.shape import DEFAULT_CONTEXT, Dimensions, Shape, flops_per_token, make_shape

AUTO: Any = "auto"
"""Left for `resolve` to decide. A field's type is that of its resolved value."""

DEFAULT_CORPUS = "stdlib"
NORM_EPS = 1e-5
ROTARY_BASE = 10_000
GROUPED_MULTIPLE = 8
"""A grouped matmul reads rows that are multiples of 16 bytes."""

_SIZE_TYPES = {
    item.name: bool if isinstance(item.default, bool) else int for item in fields(Dimensions)
} | {"expert_ffn": int}


# Annotations that `files.validate` enforces. Pydantic's own would make every command import it.


class Range:
    """Bounds on a number: any of `gt`, `ge`, `lt` and `le`."""

    def __init__(self, **bounds: float) -> None:
        self.bounds = bounds

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return handler(source) | self.bounds


@dataclass(frozen=True)
class Parsed:
    """A value goes through `parse` before its type is checked."""

    parse: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import BeforeValidator

        return BeforeValidator(self.parse).__get_pydantic_core_schema__(source, handler)


class OrAuto:
    """`AUTO` is accepted too, and None stands for it."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import WrapValidator

        allow = WrapValidator(lambda value, check: AUTO if value in (None, AUTO) else check(value))
        return allow.__get_pydantic_core_schema__(source, handler)


def _choice(setting: str) -> Parsed:
    return Parsed(partial(parse_choice, setting))


def _parse_count(value: Any) -> Any:
    return parse_count(value, "it") if isinstance(value, str) else value


def _parse_shape(sizes: Any) -> Any:
    """A table of sizes, with the usual choice for each one left out."""
    if not isinstance(sizes, Mapping):
        return sizes
    sizes = {name: size for name, size in sizes.items() if name != "caveat"}
    if unknown := sizes.keys() - _SIZE_TYPES.keys():
        raise unknown_name("size", min(unknown), list(_SIZE_TYPES))
    if not {"width", "layers"} <= sizes.keys():
        raise messages.shape_lacks_sizes()
    for name, size in sizes.items():
        if type(size) is not _SIZE_TYPES[name]:
            raise messages.shape_size_type(name, size, is_switch=_SIZE_TYPES[name] is bool)
    if sizes.get("experts", 1) > 1:
        sizes.setdefault("top_k", USUAL_TOP_K)
    elif stray := [name for name in ("top_k", "expert_ffn") if sizes.get(name, 1) != 1]:
        raise messages.sizes_need_experts(stray)
    return make_shape(**sizes)


Count = Annotated[int, Range(gt=0, le=10**18), Parsed(_parse_count)]
"""A positive whole number, or text such as `8B`."""
Positive = Annotated[float, Range(gt=0)]
Fraction = Annotated[float, Range(ge=0, le=1)]
Decay = Annotated[float, Range(ge=0, lt=1)]
AutoCount = Annotated[Count, OrAuto()]
AutoSwitch = Annotated[bool, OrAuto()]


class _Section:
    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True, kw_only=True)
class Data(_Section):
    corpus: str = DEFAULT_CORPUS
    """`stdlib`, a folder that `prepare` wrote, or a folder of nanoGPT or llm.c shards."""
    unique_tokens: Count | None = None
    """Train on only this many of the corpus's tokens, repeating them as needed."""
    validation_tokens: Count = 524_288
    """Held-out tokens behind each validation loss, or all there are if fewer."""


@dataclass(frozen=True, kw_only=True)
class Schedule(_Section):
    """The learning rate over one phase, as a share of its peak."""

    kind: Literal["wsd", "cosine"] = "wsd"
    """Warm-up, stable, linear decay; or a cosine fitted to the run's length."""
    warmup: Fraction = 0.05
    """As a share of the run."""
    warmup_steps: Annotated[int, Range(ge=0)] | None = None
    """In place of `warmup`. Runs that branch from one trunk need it."""
    cooldown: Fraction = 0.2
    """The share of a `wsd` run that decays."""
    floor: Fraction = 0.0
    """The final learning rate, as a share of the peak."""


@dataclass(frozen=True, kw_only=True)
class Phase(_Section):
    """A stretch of training at one context, batch and schedule."""

    tokens: Count
    """Rounded up to whole steps."""
    context: Count = DEFAULT_CONTEXT
    """Tokens in a sequence."""
    global_batch: Count = 32
    """Sequences in one optimizer step, over all devices and micro-batches."""
    schedule: Schedule = Schedule()

    @property
    def batch_tokens(self) -> int:
        return self.global_batch * self.context

    @property
    def steps(self) -> int:
        return steps_for(self.tokens, self.batch_tokens)

    @property
    def warmup_steps(self) -> int:
        given = self.schedule.warmup_steps
        return round(self.schedule.warmup * self.steps) if given is None else given

    @property
    def decay_start(self) -> int:
        """Steps before the learning rate starts to fall: where a cooldown leaves its trunk."""
        if self.schedule.kind == "cosine":
            return self.warmup_steps
        return self.steps - round(self.schedule.cooldown * self.steps)

    def lr_factor(self, step: int) -> float:
        """The share of the peak learning rate at `step`, counted from 0 within the phase."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if step < self.decay_start:
            return 1.0
        progress = (step - self.decay_start) / (self.steps - self.decay_start)
        cosine = self.schedule.kind == "cosine"
        left = (1 + math.cos(math.pi * progress)) / 2 if cosine else 1 - progress
        return self.schedule.floor + (1 - self.schedule.floor) * left

    def schedule_in_tokens(self) -> dict[str, float | str]:
        """Under the names of a table of curves."""
        decay_steps = self.steps - self.decay_start if self.schedule.kind == "wsd" else 0
        return {
            "schedule": self.schedule.kind,
            "total_tokens": self.steps * self.batch_tokens,
            "warmup_tokens": self.warmup_steps * self.batch_tokens,
            "decay_tokens": decay_steps * self.batch_tokens,
            "final_lr_fraction": self.schedule.floor,
        }

    def branch_step(self, tokens: int) -> int:
        """The step at which a phase like this one, but of `tokens`, parts from it."""
        if self.schedule.kind != "wsd" or self.schedule.warmup_steps is None:
            raise messages.schedule_cannot_branch()
        return min(self.decay_start, replace(self, tokens=tokens).decay_start)


@dataclass(frozen=True, kw_only=True)
class Optimizer(_Section):
    name: Annotated[OptimizerName, _choice("optimizer")] = "muon"
    """Muon takes the block matrices, and leaves embeddings and gains to AdamW."""
    lr: Positive = 3e-3
    """The peak learning rate. Muon's updates are scaled to AdamW's size, so one serves both."""
    betas: tuple[Decay, Decay] = (0.9, 0.95)
    eps: Positive = 1e-8
    momentum: Decay = 0.95
    """Muon's."""
    weight_decay: Annotated[float, Range(ge=0)] = 0.1
    decay_all: bool = False
    """Decay embeddings and norm gains as well as block matrices."""
    clip: Positive = 1.0
    """The largest gradient norm."""
    init_std: Positive = 0.02


@dataclass(frozen=True, kw_only=True)
class Mup(_Section):
    """The model at which the learning rate was tuned. Other sizes are scaled from it."""

    base_width: Count
    base_layers: Count | None = None
    """Left out, nothing is scaled with depth."""


@dataclass(frozen=True, kw_only=True)
class Routing(_Section):
    """How a mixture's tokens choose their experts. The defaults are DeepSeek-V3's method."""

    score: Literal["sigmoid", "softmax"] = "sigmoid"
    """What turns the router's logits into scores."""
    normalise: bool = True
    """Whether the chosen experts' scores are divided by their sum. A lone expert's never is."""
    scale: Annotated[float, Range(gt=0)] = 1.0
    """What the routed experts' weights are multiplied by."""
    aux_loss: Annotated[float, Range(ge=0)] = 1e-2
    """The weight of each layer's balance loss, which is taken within each sequence.

    This is Switch Transformer's weight, not DeepSeek-V3's 1e-4. Biases take thousands of steps to
    settle, and a study's short runs end on a higher loss if they are left to do the balancing.
    """
    bias_rate: Annotated[float, Range(ge=0)] = 1e-3
    """How far a step moves each expert's bias towards an even load. It steers the choice alone."""


@dataclass(frozen=True, kw_only=True)
class Parallelism(_Section):
    """How the model and its batch are split over dp × tp × pp × cp devices."""

    dp: AutoCount = AUTO
    """Data-parallel replicas. Default: the devices that the other splits leave over."""
    sharding: Annotated[Sharding, _choice("sharding")] = "none"
    """The ZeRO stage: `none` is DDP, `zero3` is FSDP, and `hybrid` is FSDP within each node."""
    tp: Count = 1
    """Tensor-parallel devices."""
    pp: Count = 1
    """Pipeline stages."""
    cp: Count = 1
    """Context-parallel devices."""
    ep: Count = 1
    """Expert-parallel devices, taken from those of one stage."""
    virtual_stages: Count = 1
    """Model chunks on each device of an interleaved pipeline."""
    micro_batch: AutoCount = AUTO
    """The most sequences that a replica holds at once. Default: its whole share of a step."""
    recompute: Annotated[Recompute, _choice("recompute")] = "none"
    """Activations that are computed again in the backward pass, to save memory."""

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    def describe(self) -> str:
        """`data 8 (zero3) × tensor 4, micro-batch 2, full recomputation`."""
        data = f"data {self.dp}" if self.sharding == "none" else f"data {self.dp} ({self.sharding})"
        others = {"tensor": self.tp, "context": self.cp, "pipeline": self.pp}
        splits = [data, *(f"{name} {size}" for name, size in others.items() if size > 1)]
        parts = ["one device" if self.gpus == 1 else " × ".join(splits)]
        if self.virtual_stages > 1:
            parts.append(f"{self.virtual_stages} virtual stages")
        if self.ep > 1:
            parts.append(f"experts over {self.ep}")
        parts.append(f"micro-batch {self.micro_batch}")
        if self.recompute != "none":
            parts.append(f"{self.recompute} recomputation")
        return ", ".join(parts)

    def flags(self) -> str:
        """The flags that make `isocost speed` use this layout."""
        return " ".join(f"{flag(name)} {it}" for name, it in vars(self).items() if it != AUTO)


@dataclass(frozen=True, kw_only=True)
class Runtime(_Section):
    """The software that carries the run out. What is left `AUTO` follows the stack and device."""

    stack: Annotated[StackName, _choice("stack")] = DEFAULT_STACK
    device: Literal["auto", "cpu", "cuda"] = AUTO
    precision: Annotated[Precision, _choice("precision"), OrAuto()] = AUTO
    """Of the blocks' matmuls. Default: bf16 where it is native."""
    compiled: AutoSwitch = AUTO
    """Whether torch.compile is used."""
    cuda_graphs: AutoSwitch = AUTO
    """Default: for a small, compiled model on one GPU."""
    flash_attention: AutoSwitch = AUTO
    """Whether attention is one fused kernel."""
    attention_kernel: Annotated[AttentionKernel | Literal["usual"], _choice("attention_kernel")] = (
        "usual"
    )
    """The generation of fused attention. `usual` is what the stack runs today."""
    sequence_parallel: AutoSwitch = AUTO
    """Whether tensor parallelism also splits the norms."""
    tp_overlap: AutoSwitch = AUTO
    """Whether tensor-parallel traffic runs beside the matmuls."""
    master_weights: bool = True
    """Whether weights and optimizer state are kept in fp32."""
    loss_chunks: AutoCount = AUTO
    """Pieces that a micro-batch's logits are computed in."""

    @property
    def traits(self) -> Stack:
        """The stack's entry in `STACKS`."""
        return STACKS[self.stack]

    @property
    def is_eager(self) -> bool:
        """Each of PyTorch's operations is a kernel of its own."""
        return self.traits.kernels == "pytorch" and not self.compiled

    @property
    def number_format(self) -> NumberFormat:
        return PRECISIONS[self.precision]


@dataclass(frozen=True, kw_only=True)
class Records(_Section):
    log_every: Count = 20
    """Steps between lines of the journal."""
    validate_every: Count | None = None
    """Steps between validations. Default: for about 5% of the time."""
    checkpoint_minutes: Positive = 10.0


@dataclass(frozen=True, kw_only=True)
class RunConfig(_Section):
    """A model, what it is trained on, and how.

    >>> config = RunConfig(shape=make_shape(1024, 16), phases=(Phase(tokens=8 * 10**9),))
    >>> sharded = config.changed(sharding="fsdp", micro_batch=4, optimizer={"lr": 1e-3})
    """

    name: str | None = None
    shape_name: str | None = None
    """What tables call the shape, such as `deep`. Default: WIDTHxLAYERS."""
    seed: Annotated[int, Range(ge=0, lt=2**63)] = 1
    shape: Annotated[Shape, Parsed(_parse_shape)]
    rope_theta: Annotated[float, Range(gt=1)] = float(ROTARY_BASE)
    """The base of the rotary positions' wavelengths."""
    norm_eps: Positive = NORM_EPS
    data: Data = Data()
    phases: tuple[Phase, ...]
    optimizer: Optimizer = Optimizer()
    mup: Mup | None = None
    routing: Routing = Routing()
    parallelism: Parallelism = Parallelism()
    runtime: Runtime = Runtime()
    records: Records = Records()

    def __post_init__(self) -> None:
        for phase in self.phases:
            if phase.warmup_steps > min(phase.decay_start, phase.steps):
                raise messages.warmup_overlaps_decay(phase.warmup_steps, phase.steps)

    @property
    def phase(self) -> Phase:
        """The only phase, for code that cannot handle several."""
        if len(self.phases) != 1:
            raise messages.needs_one_phase(len(self.phases))
        return self.phases[0]

    @property
    def shape_label(self) -> str:
        return self.shape_name or self.shape.name

    @property
    def tokens(self) -> int:
        return sum(phase.tokens for phase in self.phases)

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)

    @property
    def trained_tokens(self) -> int:
        """`tokens`, with each phase rounded up to whole steps."""
        return sum(phase.steps * phase.batch_tokens for phase in self.phases)

    @property
    def flops_per_token(self) -> int:
        return flops_per_token(self.shape, self.phase.context)

    @property
    def micro_batches(self) -> int:
        """For one replica and step, once `dp` and `micro_batch` are resolved."""
        return self.phase.global_batch // (self.parallelism.dp * self.parallelism.micro_batch)

    def changed(self, **settings: Any) -> "RunConfig":
        """A checked copy.

        A dict updates its section, as in `optimizer={"lr": 1e-3}`. The fields of the phase, the
        parallelism and the runtime go by their own names, as in `tokens="8B"` or `tp=2`.
        """
        current = {name: _as_tables(value) for name, value in vars(self).items()}
        if isinstance(settings.get("shape"), Mapping):
            current["shape"] = self.shape.to_dict()
        for name, value in settings.items():
            if name in Phase.__annotations__:
                phase = current["phases"][0] if len(self.phases) == 1 else _as_tables(self.phase)
                current["phases"] = [merged(phase, {name: _as_tables(value)})]
            elif name in Parallelism.__annotations__:
                current["parallelism"][name] = value
            elif name in Runtime.__annotations__:
                current["runtime"][name] = value
            else:
                current = merged(current, {name: _as_tables(value)})
        return validate(RunConfig, current, self.name or "The config", _own_name)

    def learning_settings(self) -> dict[str, Any]:
        """All that decides the loss, the corpus aside, under the keys of a run file.

        Fingerprints hash this. A setting that version 1 lacks enters only when it is off its
        default, so that stored runs keep theirs.
        """
        phase, shape = self.phase, self.shape.to_dict()
        shape.pop("caveat", None)
        settings = {
            "seed": self.seed,
            "shape": shape,
            "data": {"context": phase.context, **asdict(self.data)},
            "optimizer": asdict(self.optimizer) | {"betas": list(self.optimizer.betas)},
            "schedule": asdict(phase.schedule) | {"warmup_steps": phase.warmup_steps},
            "mup": self.mup and asdict(self.mup),
        }
        newer = {
            name: getattr(self, name)
            for name in ("rope_theta", "norm_eps")
            if getattr(self, name) != getattr(RunConfig, name)
        }
        result: dict[str, Any] = {
            **settings,
            **newer,
            "steps": phase.steps,
            "batch": {"sequences": phase.global_batch},
            "engine": {"precision": self.runtime.precision},
        }
        if self.shape.experts > 1:
            result["routing"] = asdict(self.routing)
        del result["data"]["corpus"], result["schedule"]["warmup"]
        return result

    def fingerprint(self, corpus_id: str) -> str:
        """Equal for two runs that give the same result."""
        return _digest(self.learning_settings(), corpus_id)

    def trunk_fingerprint(self, corpus_id: str) -> str:
        """Equal for two runs that are the same until one of them starts to decay."""
        settings = self.learning_settings()
        del settings["steps"], settings["schedule"]["cooldown"], settings["schedule"]["floor"]
        return _digest(settings, corpus_id)


def _as_tables(value: Any) -> Any:
    """Sections as dicts, so that `validate` checks their fields."""
    if isinstance(value, _Section):
        return {name: _as_tables(each) for name, each in vars(value).items()}
    return [_as_tables(each) for each in value] if isinstance(value, tuple | list) else value


def _own_name(path: str) -> str:
    """What `changed` calls a field."""
    return re.sub(r"^(phases\.0|parallelism|runtime)\.", "", path)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` on top, section by section."""
    result = dict(base)
    for name, change in changes.items():
        both_tables = isinstance(change, Mapping) and isinstance(base.get(name), Mapping)
        result[name] = {**base[name], **change} if both_tables else change
    return result


def steps_for(tokens: int, batch_tokens: int) -> int:
    """Whole steps that cover `tokens`."""
    return -(-tokens // batch_tokens)
