"""How far a run has come, where its time went, and whether it has diverged."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

_SMOOTHING = 0.9
# A spike that passes is no divergence, so the loss has to stay this high for a while.
_RISE_FACTOR, _RISE_NATS = 1.5, 0.5
_PATIENCE_SHARE, _FEWEST_PATIENT_STEPS = 0.05, 20


@dataclass
class Health:
    smoothed_loss: float | None = None
    best_loss: float | None = None
    high_steps: int = 0
    """Steps in a row for which the smoothed loss has been far above its best."""

    def diverged(self, losses: Iterable[float], run_steps: int) -> bool:
        """Take in the next steps' training losses."""
        for loss in losses:
            if not math.isfinite(loss):
                return True
            earlier = loss if self.smoothed_loss is None else self.smoothed_loss
            smoothed = self.smoothed_loss = _SMOOTHING * earlier + (1 - _SMOOTHING) * loss
            best = self.best_loss = min(smoothed, self.best_loss or math.inf)
            high = smoothed > max(_RISE_FACTOR * best, best + _RISE_NATS)
            self.high_steps = self.high_steps + 1 if high else 0
            if self.high_steps >= max(_FEWEST_PATIENT_STEPS, _PATIENCE_SHARE * run_steps):
                return True
        return False


@dataclass
class Seconds:
    """Summed over every sitting of a run. A branch counts none of its trunk's."""

    steady: float = 0.0
    """Training steps, less the first few of each sitting."""
    startup: float = 0.0
    """Building, loading and compiling, and those first steps."""
    validation: float = 0.0
    checkpoints: float = 0.0

    @property
    def total(self) -> float:
        return self.steady + self.startup + self.validation + self.checkpoints


@dataclass(kw_only=True)
class Tally:
    step: int = 0
    first_step: int = 0
    """Where the run left its trunk."""
    steady_steps: int = 0
    peak_memory_gb: float = 0.0
    seconds: Seconds = field(default_factory=Seconds)
    health: Health = field(default_factory=Health)
