"""What a folder has spent, and what its live jobs may still spend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from isocost.studies.launch.jobs import Job, earlier_jobs
from isocost.units import SECONDS_PER_HOUR


@dataclass
class Ledger:
    budget: float | None
    live: list[Job] = field(default_factory=list)
    _closed: list[tuple[Job, float]] = field(default_factory=list)

    def close(self, job: Job) -> None:
        """Swap a job's allowance for what it used."""
        self.live = [each for each in self.live if each.folder != job.folder]
        self._closed.append((job, job.meter().seconds))

    def _used(self) -> Sequence[tuple[Job, float]]:
        return [*self._closed, *((job, job.meter().seconds) for job in self.live)]

    @property
    def dollars(self) -> float:
        return sum(job.order.dollars(seconds) for job, seconds in self._used())

    @property
    def gpu_hours(self) -> float:
        return sum(job.order.gpus * seconds for job, seconds in self._used()) / SECONDS_PER_HOUR

    @property
    def free_dollars(self) -> float:
        """What would be left if every live job used its whole allowance."""
        if self.budget is None:
            return math.inf
        held = [*self._closed, *((job, job.order.allowance_seconds) for job in self.live)]
        return self.budget - sum(job.order.dollars(seconds) for job, seconds in held)


def past_ledger(folder: Path | None, budget: float | None) -> Ledger:
    """Every job that the folder has had, at what its meter reads."""
    ledger = Ledger(budget)
    for job in earlier_jobs(folder) if folder else ():
        ledger.close(job)
    return ledger
