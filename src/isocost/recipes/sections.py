"""The sections of a recipe. Each is a table in its TOML file."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from isocost.shapes.flops import DEFAULT_CONTEXT
from isocost.units import parse_count

DEFAULT_CORPUS = "stdlib"
NORM_EPS = 1e-5
ROTARY_BASE = 10_000

OptimizerName = Literal["adamw", "muon"]
Precision = Literal["auto", "fp32", "bf16", "fp8"]
Sharding = Literal["ddp", "fsdp"]


def _read_count(value: Any) -> Any:
    return parse_count(value, "it") if isinstance(value, str) else value


Count = Annotated[int, BeforeValidator(_read_count), Field(gt=0, le=10**18)]
"""A positive whole number, or text such as `8B`."""
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """Frozen, and a misspelt name is refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Data(Settings):
    corpus: str = DEFAULT_CORPUS
    """`stdlib`, a folder that `prepare` wrote, or a folder of nanoGPT or llm.c shards."""
    context: Count = DEFAULT_CONTEXT
    unique_tokens: Count | None = None
    """Train on only this many of the corpus's tokens, repeating them as needed."""
    validation_tokens: Count = 524_288
    """Held-out tokens behind each validation loss, or all there are if fewer."""


class Batch(Settings):
    sequences: Count = 32
    """Sequences in one optimizer step, over all devices and accumulations."""
    micro_sequences: Count | None = None
    """Sequences that a device holds at once. Default: its whole share, with no accumulation."""


class Optimizer(Settings):
    name: OptimizerName = "muon"
    """Muon takes the block matrices, and leaves embeddings and gains to AdamW."""
    lr: Positive = 3e-3
    """The peak rate. Muon's updates are scaled to AdamW's size, so that one rate serves both."""
    betas: tuple[Decay, Decay] = (0.9, 0.95)
    eps: Positive = 1e-8
    momentum: Decay = 0.95
    """Muon's."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.1
    decay_all: bool = False
    """Decay embeddings and norm gains as well as block matrices."""
    clip: Positive = 1.0
    """The largest gradient norm."""
    init_std: Positive = 0.02


class Schedule(Settings):
    kind: Literal["wsd", "cosine"] = "wsd"
    """Warm-up, stable, linear decay; or a cosine fitted to the run's length."""
    warmup: Fraction = 0.05
    """As a share of the run."""
    warmup_steps: Annotated[int, Field(ge=0)] | None = None
    """In place of `warmup`. Runs that branch from one trunk need it."""
    cooldown: Fraction = 0.2
    """The share of a `wsd` run that decays."""
    floor: Fraction = 0.0
    """The last rate, as a share of the peak."""


class Mup(Settings):
    """The model at which the rate was tuned. Other sizes are scaled from it."""

    base_width: Count
    base_layers: Count | None = None
    """Left out, nothing is scaled with depth."""


class Parallel(Settings):
    """The processes that `tensor` and `pipeline` leave over are data-parallel replicas."""

    sharding: Sharding = "ddp"
    tensor: Count = 1
    pipeline: Count = 1


class Engine(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Precision = "auto"
    """Of the matmuls; master weights are always fp32. `auto` is bf16 where it is native."""
    compile: bool | None = None
    """Default: on a GPU."""
    cuda_graphs: bool | None = None
    """Default: for small models on one GPU."""
    recompute: bool = False
    """Recompute each block in the backward pass, to save memory."""


class Records(Settings):
    log_every: Count = 20
    """Steps between lines of the journal."""
    validate_every: Count | None = None
    """Steps between validations. Default: ten in a run."""
    checkpoint_minutes: Positive = 10.0
