"""What `train` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from isocost.results import Facts, Result, Summary
from isocost.training.tally import Seconds
from isocost.units import SECONDS_PER_HOUR, format_count, format_hours, format_loss

RunStatus = Literal["finished", "diverged", "stopped"]


HARMLESS_PASSES = 4


def repeat_warnings(tokens: int, unique_tokens: int) -> tuple[str, ...]:
    if tokens <= HARMLESS_PASSES * unique_tokens:
        return ()
    return (
        f"This run sees each of its {format_count(unique_tokens)} tokens "
        f"{tokens / unique_tokens:,.1f} times. Past {HARMLESS_PASSES} times, repeats teach less "
        "than new text would.",
    )


@dataclass(frozen=True, kw_only=True)
class TrainedRun(Result):
    name: str
    folder: Path
    status: RunStatus
    final_loss: float | None
    """On held-out text, in nats a token. None unless the run finished."""
    params: int
    steps: int
    tokens: int
    """All that the model has seen, its trunk's included."""
    own_tokens: int
    """Those trained in this folder."""
    unique_tokens: int
    """Different tokens that it could draw on."""
    tokens_per_s: float | None
    """Steady training alone. None for a run too short to have any."""
    mfu: float | None
    peak_memory_gb: float
    seconds: Seconds
    hardware: str

    @property
    def training_seconds(self) -> float | None:
        """This folder's steps at the steady rate."""
        return self.own_tokens / self.tokens_per_s if self.tokens_per_s else None

    def _headline(self) -> str:
        reached = f"{format_count(self.tokens)} tokens ({self.steps:,} steps)"
        if self.final_loss is not None:
            return f"{self.name}: validation loss {format_loss(self.final_loss)} after {reached}."
        if self.status == "diverged":
            return f"{self.name} diverged after {reached}. Lower optimizer.lr, or warm up longer."
        return f"{self.name} stopped after {reached}. The same command resumes it."

    def summary(self) -> Summary:
        speed = f"{format_count(self.tokens_per_s)} tokens/s" if self.tokens_per_s else "not timed"
        parts = {
            "training": self.seconds.steady,
            "start-up": self.seconds.startup,
            "validation": self.seconds.validation,
            "checkpoints": self.seconds.checkpoints,
        }
        times = (f"{format_hours(it / SECONDS_PER_HOUR)} {part}" for part, it in parts.items())
        passes = self.tokens / self.unique_tokens
        facts = [
            ("parameters", f"{self.params:,}"),
            ("data", f"{passes:.3g} passes over {format_count(self.unique_tokens)} tokens"),
            ("hardware", self.hardware),
            ("speed", speed + (f", {self.mfu:.1%} MFU" if self.mfu else "")),
            ("peak memory", f"{self.peak_memory_gb:.3g} GB"),
            ("time", ", ".join(times)),
            ("folder", str(self.folder)),
        ]
        if self.own_tokens != self.tokens:
            facts.insert(
                2, ("from the trunk", f"{format_count(self.tokens - self.own_tokens)} tokens")
            )
        return Summary(self._headline(), [Facts("Run", facts)])
