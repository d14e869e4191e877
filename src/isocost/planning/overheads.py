"""From the speed of a tuned benchmark to the hours that a project pays for.

    tuned hours    = start-up + steps × slowdown
    expected hours = start-up + steps × slowdown × exp(shortfall + lost time)

The slowdown is what evaluation, checkpoints and failures cost a run that is otherwise perfect. The
rest is the gap that published projects show, in two parts:

    shortfall   their steps are slower than tuned ones. A profile measures a team's own instead
    lost time   stalls, rollbacks and idle GPUs. A stated goodput takes its place

Both are normal in logs, and small in a small job. scripts/fit_bills.py fits them.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from isocost.hardware.catalogue import Gpu
from isocost.shapes.arrays import Numbers
from isocost.units import HOURS_PER_DAY, SECONDS_PER_HOUR

FITTED_FILE = Path(__file__).with_name("overheads.json")

# Llama 3 (arXiv:2407.21783): 419 unexpected interruptions in 54 days on 16,384 GPUs.
GPU_HOURS_PER_FAILURE = 16_384 * 54 * 24 / 419
# Wide or Deep (manojtumu): start-up and compilation on one node.
START_UP_SECONDS = 196

# Assumed, not measured.
EVALUATION_SHARE = 0.01
SPOT_NODE_HOURS = 48.0
_CPU_START_UP_SECONDS = 3
_START_UP_SECONDS_PER_DOUBLING = 30
_FAILURE_NOTICED_HOURS = 10 / 60
_CHECKPOINT_BYTES_PER_PARAM = 12
_CHECKPOINT_BYTES_PER_S_PER_NODE = 2e9
_CHECKPOINT_MOST_BYTES_PER_S = 200e9
_CHECKPOINT_HOURS_APART = (1 / 12, 4.0)

# The published runs that came near a tuned speed all took under a week on eight GPUs.
SMALL_JOB_GPUS = 8
_SMALL_JOB_GPU_HOURS = SMALL_JOB_GPUS * 7 * HOURS_PER_DAY
_LOG_LARGE_OVER_SMALL = np.log(4)


@dataclass(frozen=True, kw_only=True)
class Overheads:
    """Shares are of the steady training time."""

    start_up_hours: Numbers
    checkpoint_hours_apart: Numbers
    checkpoint_share: Numbers
    interruptions_per_hour: Numbers
    interruption_share: Numbers

    @property
    def slowdown(self) -> Numbers:
        return 1 + EVALUATION_SHARE + self.checkpoint_share + self.interruption_share


def estimate_overheads(
    params: Numbers, gpus: Numbers, gpu: Gpu, spot_node_hours: float | None = None
) -> Overheads:
    """Time lost to start-up, checkpoints and interruptions, which arrive at λ an hour.

    Checkpoints that take δ come at Young's interval, sqrt(2δ / λ). With τ the interval including
    evaluation and saving, and R the time to restart, failures stretch it by
    exp(λR) (exp(λτ) - 1) / (λτ) (Daly 2006).
    """
    nodes = np.ceil(gpus / gpu.gpus_per_host)
    first_node_seconds = _CPU_START_UP_SECONDS if gpu.family == "cpu" else START_UP_SECONDS
    start_up_seconds = first_node_seconds + _START_UP_SECONDS_PER_DOUBLING * np.log2(nodes)
    start_up_hours = start_up_seconds / SECONDS_PER_HOUR
    rate = gpus / GPU_HOURS_PER_FAILURE + (nodes / spot_node_hours if spot_node_hours else 0)

    bytes_per_s = np.minimum(nodes * _CHECKPOINT_BYTES_PER_S_PER_NODE, _CHECKPOINT_MOST_BYTES_PER_S)
    save_hours = params * _CHECKPOINT_BYTES_PER_PARAM / bytes_per_s / SECONDS_PER_HOUR
    apart = np.clip(np.sqrt(2 * save_hours / rate), *_CHECKPOINT_HOURS_APART)
    working = 1 + EVALUATION_SHARE + save_hours / apart

    restart_hours = _FAILURE_NOTICED_HOURS + start_up_hours + save_hours
    # Past these exponents a run makes no progress anyway; the caps only keep them finite.
    per_restart, per_interval = (np.minimum(rate * x, 30) for x in (restart_hours, apart * working))
    stretch = np.exp(per_restart) * np.expm1(per_interval) / per_interval
    return Overheads(
        start_up_hours=start_up_hours,
        checkpoint_hours_apart=apart,
        checkpoint_share=save_hours / apart,
        interruptions_per_hour=rate,
        interruption_share=working * (stretch - 1),
    )


# The gap between a tuned run and a real project


class GapConstants(NamedTuple):
    """Means and standard deviations of log time, in a large job."""

    shortfall: float
    shortfall_sd: float
    lost_time: float
    """All the time around the steps, that of `Overheads` included."""
    lost_time_sd: float
    small_job_share: float
    """The share of each mean and variance that a small job has."""


@cache
def fitted_gap() -> GapConstants:
    return GapConstants(**json.loads(FITTED_FILE.read_text()))


def job_scale(gpus: Numbers, gpu_hours: Numbers) -> Numbers:
    """0 up to eight GPUs and a week of them, 1 from four times either, and linear in logs between.

    Length counts beside GPUs, so that a large job gains nothing by crawling along on one node.
    """
    times = np.maximum(gpus / SMALL_JOB_GPUS, gpu_hours / _SMALL_JOB_GPU_HOURS)
    return np.clip(np.log(times) / _LOG_LARGE_OVER_SMALL, 0, 1)


@dataclass(frozen=True)
class Stretch:
    """Hours times exp(small + (large - small) × scale), for their `job_scale` on these GPUs."""

    gpus: Numbers
    small: Numbers
    large: Numbers

    def _factor(self, scale: Numbers) -> Numbers:
        return np.exp(self.small + (self.large - self.small) * scale)

    def applied(self, hours: Numbers) -> Numbers:
        return hours * self._factor(job_scale(self.gpus, self.gpus * hours))

    def undone(self, hours: Numbers) -> Numbers:
        """The inverse of `applied`, which is piecewise linear in logs."""
        log_times = np.log(np.maximum(self.gpus * hours / _SMALL_JOB_GPU_HOURS, 1))
        by_length = (log_times - self.small) / (_LOG_LARGE_OVER_SMALL + self.large - self.small)
        return hours / self._factor(np.clip(by_length, job_scale(self.gpus, 0), 1))


@dataclass(frozen=True, kw_only=True)
class Gap:
    """Means and standard deviations of log time, beyond a tuned run's."""

    shortfall: Numbers
    shortfall_sd: Numbers
    lost_time: Numbers
    lost_time_sd: Numbers
    stated_lost_time: Numbers
    """What a stated goodput leaves, in a job of any scale."""

    @property
    def total(self) -> Numbers:
        return self.shortfall + self.lost_time + self.stated_lost_time

    @property
    def sd(self) -> Numbers:
        return np.hypot(self.shortfall_sd, self.lost_time_sd)

    def at_scale(self, scale: Numbers, small_job_share: float | None = None) -> "Gap":
        """From that of a large job. See `job_scale`."""
        share = fitted_gap().small_job_share if small_job_share is None else small_job_share
        of_mean, of_sd = (least + (1 - least) * scale for least in (share, np.sqrt(share)))
        return Gap(
            shortfall=self.shortfall * of_mean,
            shortfall_sd=self.shortfall_sd * of_sd,
            lost_time=self.lost_time * of_mean,
            lost_time_sd=self.lost_time_sd * of_sd,
            stated_lost_time=self.stated_lost_time,
        )

    def stretch(self, gpus: Numbers, speed_log_sd: Numbers, reserve_sds: float) -> Stretch:
        """From tuned to expected hours, with a reserve of so many standard deviations."""
        ends = (self.at_scale(scale) for scale in (0, 1))
        return Stretch(
            gpus, *(it.total + reserve_sds * np.hypot(it.sd, speed_log_sd) for it in ends)
        )


def large_job_gap(
    slowdown: Numbers, constants: GapConstants, *, measured: Numbers, goodput: float | None
) -> Gap:
    """`slowdown` is that of `Overheads` on demand, and `measured` says that a profile gives speed.

    A goodput, usual or stated, includes what `slowdown` already charges, so only the rest is added.
    Where failures alone cost more than it allows, they stand. Spot pre-emption comes on top.
    """
    lost = constants.lost_time if goodput is None else -np.log(goodput)
    beyond = np.maximum(lost - np.log(slowdown), 0)
    each, is_usual = np.ones_like(beyond), goodput is None
    return Gap(
        shortfall=each * np.where(measured, 0, constants.shortfall),
        shortfall_sd=each * np.where(measured, 0, constants.shortfall_sd),
        lost_time=beyond * is_usual,
        lost_time_sd=each * constants.lost_time_sd * is_usual,
        stated_lost_time=beyond * (not is_usual),
    )
