"""What `study` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from isocost.estimate import Estimate
from isocost.results import EVIDENCE, Result

if TYPE_CHECKING:
    from isocost.hardware.results import Calibration
    from isocost.laws.fit_result import Fit
    from isocost.planning.compare.result import Comparison
    from isocost.studies.tables import Check
    from isocost.studies.tasks import Role, TunedLr

TaskStatus = Literal["finished", "diverged", "failed", "waiting"]
StudyStatus = Literal["planned", "finished", "capped", "incomplete"]


@dataclass(frozen=True, kw_only=True)
class StudyRun:
    name: str
    role: Role
    status: TaskStatus
    params: int
    active_params: int
    tokens: int
    own_tokens: int
    """Those that no shorter run trains for it."""
    flops: float
    """Of its own tokens."""
    lr: float | None
    """None until a sweep has chosen it."""
    gpus: int
    loss: float | None
    hours: Estimate | None
    """Predicted, as is `cost`."""
    cost: Estimate | None


@dataclass(frozen=True, kw_only=True)
class RunTotals:
    """The runs of one role together, as predicted."""

    runs: int
    flops: float
    gpu_hours: Estimate | None
    cost: Estimate | None


@dataclass(frozen=True, kw_only=True, repr=False)
class StudyResult(Result):
    status: StudyStatus
    gpu: str
    price: float | None
    budget: float | None
    runs: tuple[StudyRun, ...]
    parts: dict[str, RunTotals]
    remaining: RunTotals
    """What has yet to end."""
    spent_gpu_hours: float
    spent: float | None
    """Dollars over all launches in the folder."""
    rates: tuple[TunedLr, ...]
    checks: tuple[Check, ...] = ()
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...]
    fit: Fit | None = field(default=None, metadata=EVIDENCE)
    comparison: Comparison | None = field(default=None, metadata=EVIDENCE)
    calibration: Calibration | None = field(default=None, metadata=EVIDENCE)
