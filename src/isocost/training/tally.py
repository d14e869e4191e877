"""How far a run has come, where its time went, and whether it has diverged."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

# The best loss is smoothed more heavily, so that a few easy batches cannot set it.
_RECENT_WEIGHT, _TREND_WEIGHT = 0.1, 0.02
_RISE_FACTOR, _RISE_NATS = 1.5, 0.5
# A spike that passes is no divergence, so the loss has to stay high for a while.
_PATIENCE_SHARE, _FEWEST_PATIENT_STEPS = 0.05, 20


@dataclass(kw_only=True)
class Health:
    """Smoothed training losses. They are zero until the first step."""

    first: float = 0.0
    recent: float = 0.0
    trend: float = 0.0
    best_trend: float = 0.0
    high_steps: int = 0

    @property
    def worse_than_untrained(self) -> bool:
        return self.recent > self.first + _RISE_NATS

    def diverged(self, losses: Iterable[float], run_steps: int) -> bool:
        """Take in the next steps' training losses."""
        for loss in losses:
            if not math.isfinite(loss):
                return True
            if not self.first:
                self.first = self.recent = self.trend = self.best_trend = loss
            self.recent += _RECENT_WEIGHT * (loss - self.recent)
            self.trend += _TREND_WEIGHT * (loss - self.trend)
            best = self.best_trend = min(self.best_trend, self.trend)
            risen = self.recent > max(_RISE_FACTOR * best, best + _RISE_NATS)
            self.high_steps = self.high_steps + 1 if risen or self.worse_than_untrained else 0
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
