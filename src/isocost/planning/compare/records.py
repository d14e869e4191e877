"""The parts of a comparison."""

from dataclasses import dataclass, field

from isocost.estimate import Estimate
from isocost.planning.compare.curves import ShapeCurves
from isocost.results import EVIDENCE


@dataclass(frozen=True)
class Envelope:
    """What a budget of 6N FLOPs a token at 40% MFU would have said, with N as all parameters."""

    tokens_per_s: float
    speed_error: float
    """0.24 where it makes the shape 24% too fast."""
    cost: float


@dataclass(frozen=True, kw_only=True)
class Gap:
    """A shape over the one with the lowest bill: cost = tokens × arithmetic × utilisation."""

    against: str
    loss_gap: float
    """At the tokens with which that shape reaches the target."""
    exchange_rate: float | None
    """Percent of tokens that one percent of loss is worth."""
    token_ratio: float
    time_ratio: float
    """GPU time a token."""
    arithmetic_ratio: float | None
    utilisation_ratio: float | None
    cost_ratio: Estimate


@dataclass(frozen=True, kw_only=True)
class Bill:
    """Where a seed's crossing lies outside its log, values are NaN and the ends are bounds."""

    name: str
    tokens: Estimate
    hours: Estimate
    cost: Estimate
    mfu: float | None
    seed_tokens: tuple[float | None, ...]
    tokens_per_s: float
    hours_per_token: float
    dollars_per_token: float
    gpus: int
    context: int | None
    params: float | None
    flops_per_token: float | None
    final_loss: float
    envelope: Envelope | None
    gap: Gap | None = None
    curves: ShapeCurves = field(metadata=EVIDENCE)


@dataclass(frozen=True)
class Standing:
    """The race to one loss."""

    loss: float
    readable: bool
    cheapest: str | None
    contenders: tuple[str, ...]
    """The shape with the lowest bill, then those that it does not beat beyond the noise."""
    costs: tuple[Estimate, ...]
    """In the order of the shapes."""
