"""What `plan` and `next` return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from isocost.config.run_config import Mup, Parallelism, RunConfig, Schedule
from isocost.errors import Diagnostic
from isocost.estimate import Estimate
from isocost.files import csv_rows
from isocost.hardware.prediction import Speed
from isocost.hardware.serving import Serving
from isocost.hardware.setup import Setup
from isocost.laws.law import Allocator, Law
from isocost.planning.exports.launch import Checkpoints
from isocost.planning.request import Request
from isocost.planning.search_space import Cluster
from isocost.results import EVIDENCE, Result
from isocost.shapes.shape import Shape


@dataclass(frozen=True, kw_only=True)
class Plan(Result):
    """The model to train. Without a GPU, compute is 6ND, and 2N for each served token."""

    params: float
    """In all."""
    active_params: float
    """Those that a token passes through. They are the N of 6ND, and of each size below."""
    tokens: float
    loss: Estimate | Any
    """None under a rule that predicts no loss."""
    loss_notes: tuple[Diagnostic, ...] = ()
    """Why there is no loss, or what it does not allow for. They follow the headline."""
    flops: float
    """6ND."""
    serving_flops: float = 0
    epochs: float | None = None
    best_size: Estimate
    """The minimum of the law's IsoFLOP curve at these FLOPs, with nothing served."""
    sizes_within_2_percent: tuple[float, float] | None = None
    """Parameters of the models that reach this loss for at most 2% more."""
    chance_of_target: float | None = None
    request: Request
    law_name: str
    assumptions: tuple[Diagnostic, ...]
    law: Law | Allocator = field(metadata=EVIDENCE, repr=False)
    valley: tuple[tuple[float, float], ...] = field(default=(), metadata=EVIDENCE, repr=False)
    """The iso-loss curve: each size, and its FLOPs for this loss over the least FLOPs."""

    @property
    def sparsity(self) -> float:
        return self.params / self.active_params


@dataclass(frozen=True, kw_only=True)
class Option:
    """Another way to train, at its central estimate."""

    shape: Shape
    params: float
    active_params: float
    tokens: float
    loss: float | None
    gpu: str
    gpus: int
    hours: float
    training_cost: float
    serving_cost: float
    cost: float
    serving_dollars_per_token: float


@dataclass(frozen=True, kw_only=True)
class RuleOfThumb:
    """A dense model at twenty tokens a parameter, for the plan's loss."""

    params: float
    tokens: float
    quoted_cost: float
    """Training alone, as 6ND at 40% MFU."""
    real: Option | None
    """None where no such run is within the limits."""


@dataclass(frozen=True, kw_only=True)
class BreakEven:
    """Two models of the plan's loss, and the served tokens past which the smaller is cheaper."""

    larger: Option
    smaller: Option
    served_tokens: float


@dataclass(frozen=True, kw_only=True)
class Alternatives:
    """Each reaches the plan's loss, except along `cost_against_loss`."""

    runners_up: tuple[Option, ...] = ()
    rule_of_20: RuleOfThumb | None = None
    break_even: BreakEven | None = None
    cost_against_time: tuple[Option, ...] = ()
    cost_against_loss: tuple[Option, ...] = ()
    cost_against_sparsity: tuple[Option, ...] = ()
    """The best dense model, then the best mixture for each count of experts."""
    by_shape: tuple[Option, ...] = field(default=(), metadata=EVIDENCE, repr=False)
    """The cheapest way to train each named shape, or each priced one of the plan's architecture."""
    unnamed: tuple[Option, ...] = field(default=(), metadata=EVIDENCE, repr=False)
    """Where models were named: the same for the search's own shapes."""
    flops_against_sparsity: tuple[tuple[float, float], ...] = field(
        default=(), metadata=EVIDENCE, repr=False
    )
    """Each sparsity, and the least FLOPs for the plan's loss."""


@dataclass(frozen=True, kw_only=True)
class BestModel:
    """The best run of one architecture. Its figures mean what the plan's own do."""

    shape: Shape
    params: float
    active_params: float
    tokens: float
    loss: Estimate
    cost: Estimate
    hours: Estimate
    gpu: str
    gpus: int


@dataclass(frozen=True, kw_only=True)
class TrainingView:
    """The batch and schedule of `PricedPlan.config`, as `--json` shows them."""

    global_batch: int
    """Sequences."""
    batch_tokens: int
    best_batch_tokens: float
    steps: int
    warmup_steps: int
    learning_rate: float
    optimizer: str
    mup: Mup | None
    schedule: Schedule
    by_recipe: bool
    """Whether the optimizer and its learning rate are those of the study behind the law."""
    checkpoint_minutes: float
    sources: tuple[Diagnostic, ...]


@dataclass(frozen=True)
class Exported:
    files: dict[str, Path]
    """By tool."""
    left_out: dict[str, Diagnostic]
    """The reason, by tool."""
    checkpoints: dict[str, Checkpoints]
    """The disk that each trainer needs, by tool."""


@dataclass(frozen=True, kw_only=True)
class StackPrice:
    """The planned run on one stack, at that stack's fastest layout."""

    stack: str
    layout: Parallelism
    hours: Estimate
    training_cost: Estimate
    tuned_cost: Estimate
    speed: Speed = field(metadata=EVIDENCE, repr=False)
    setup: Setup = field(metadata=EVIDENCE, repr=False)


@dataclass(frozen=True)
class Saving:
    """A way to bring the expected bill nearer the tuned one, and the most that it is worth."""

    action: Diagnostic
    dollars: float


@dataclass(frozen=True, kw_only=True)
class PhasePrice:
    """One phase of the planned run. The phases' hours and costs sum to the plan's."""

    name: str
    tokens: float
    context: int
    global_batch: int
    gpus: int
    layout: Parallelism
    memory_gb: float
    tokens_per_s: Estimate
    hours: Estimate
    training_cost: Estimate
    loss_modelled: bool


@dataclass(frozen=True, kw_only=True)
class PricedPlan(Plan):
    """With several phases, the bill covers them all, and the rest describes the first."""

    cost_unit: Literal["dollars", "GPU-hours"] = "dollars"
    """GPU-hours for GPUs that are owned and have no price. `price` is then 1."""
    cost: Estimate
    """Training plus serving. For a target loss, the interval is that of getting there."""
    hours: Estimate
    training_cost: Estimate
    """Of the run as planned, whatever loss it ends on. It is what a real project should expect."""
    tuned_cost: Estimate
    """With `tuned_hours`: training at a benchmark's speed, or a profile's, with no stalls."""
    tuned_hours: Estimate
    savings: tuple[Saving, ...]
    """The largest is first. They sum to `training_cost` less `tuned_cost`."""
    serving_cost: Estimate
    cost_to_reach_loss: Estimate | None
    """If the model trains on, or stops early, until it has the predicted loss."""
    cost_by_assumption: dict[str, Estimate]
    """The same, with one source of uncertainty at a time; the one that matters most is first."""
    chance_of_budget: float | None
    chance_of_deadline: float | None
    """With `chance_of_budget`, for the run as planned."""
    gpu_hours: Estimate
    """Of `training_cost`."""
    phases: tuple[PhasePrice, ...] = ()
    """Empty for a run of one phase."""
    regret: Estimate | None = None
    """The share of the budget, or of owned GPUs' time, that the truly best size, shape and sparsity
    would save for the same loss. It includes the 2% that a plan may pay to finish sooner."""
    best_for_same_loss: Option | None = None
    """For a named model, among those of its architecture; its own run where none is cheaper."""
    best_dense: BestModel | None = None
    best_moe: BestModel | None = None
    """Each answers the request; or, where that fixed the model or the FLOPs, reaches its loss."""
    moe_saving: Estimate | None = None
    """1 − the best mixture's cost over the best dense model's, both for the plan's loss. If one
    cannot get there in time, both are priced with no deadline."""

    shape: Shape
    context: int
    gpu: str
    gpus: int
    price: float
    stack: str
    stack_prices: tuple[StackPrice, ...]
    """On each searched stack and on our own trainer, where the run fits. The cheapest is first."""
    layout: Parallelism
    memory_gb: float
    tokens_per_s: Estimate
    """With `mfu`, of tuned steps."""
    mfu: float | None
    """Against the 16-bit peak."""
    precision_mfu: float | None
    """Against the peak of the format that the run trains in."""
    hours_by_part: dict[str, float]
    training: TrainingView
    serving: Serving | None
    loss_basis: dict[str, Any] | None
    """The run of equal loss at the usual shape and best batch. `predict` on it gives the loss."""
    alternatives: Alternatives
    speed_command: str | None
    """Gives the plan's speed and memory, with their breakdown."""
    exported: Exported | None = None
    exported_prices: tuple[StackPrice, ...] = ()
    config: RunConfig = field(metadata=EVIDENCE, repr=False)
    """The planned run, resolved for its GPUs. Set `data.corpus` before training it."""
    speed: Speed = field(metadata=EVIDENCE, repr=False)
    setup: Setup = field(metadata=EVIDENCE, repr=False)
    cluster: Cluster = field(metadata=EVIDENCE, repr=False)


@dataclass(frozen=True, kw_only=True)
class NextRun:
    params: float
    tokens: float
    flops: float
    cost: float
    best_size: Estimate
    """With `loss`, the final run's range to expect after this run and those before it."""
    loss: Estimate


@dataclass(frozen=True, kw_only=True, repr=False)
class NextRuns(Result):
    runs: tuple[NextRun, ...]
    final_flops: float
    budget: float
    best_size: Estimate
    """With `loss`, for the final run, from the runs so far."""
    loss: Estimate
    notes: tuple[Diagnostic, ...]

    def table_text(self) -> str:
        rows = ((round(run.params), round(run.tokens)) for run in self.runs)
        return csv_rows(("params", "tokens"), rows)
