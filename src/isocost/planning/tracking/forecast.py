"""Each running job's final loss and time, its alarms, and which job will end lowest."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import get_args

import numpy as np

from isocost.errors import Diagnostic
from isocost.estimate import QUANTILES, Z_90, Estimate
from isocost.laws.annealing import (
    Curve,
    Extrapolation,
    LrSchedule,
    corrected,
    extrapolate,
    reference_runs,
    thinned,
)
from isocost.messages import tracking as messages
from isocost.planning.tracking.alarms import loss_alarms, recent_count, speed_alarms
from isocost.planning.tracking.jobs import Job
from isocost.planning.tracking.plans import PlanFigures, against_plan, plan_alarms
from isocost.planning.tracking.result import Alarm, AlarmKind, Fan, Status, TrackedRun, Tracking
from isocost.shapes.arrays import FloatArray
from isocost.units import SECONDS_PER_HOUR

EARLIEST_SHARE = 0.05
"""Intervals were not checked on less of a run."""
MAX_JOBS = 500
_FAN_POINTS, _DRAWN_POINTS, _DRAWS = 40, 400, 4000
_SEED_NOISE = 0.002
"""Of the final log loss, between runs that agree so far."""
_LEAST_SPEED_ERROR = 0.03
_UNIX_SECONDS = (1e9, 1e10)


class Forecaster:
    """One job's curve, cleared of its lasting jumps, with what finished runs teach about it."""

    def __init__(self, job: Job, finished: Sequence[Curve]) -> None:
        curve, self.jump = job.curve, 0.0
        self.alarms = loss_alarms(curve)
        if job.broke_at is not None:
            said = messages.loss_not_finite(job.broke_at)
            self.alarms = [Alarm("diverged", job.broke_at, np.inf, True, said)]
        for alarm in self.alarms:
            if alarm.kind == "loss_jump":
                raised = np.where(curve.tokens < alarm.tokens, 1 + alarm.size, 1)
                curve = replace(curve, loss=curve.loss * raised)
                self.jump += alarm.size
        self.curve = curve
        # The form has no rising branch.
        is_sound = not any(it.kind in ("diverged", "loss_rising") for it in self.alarms)
        is_ready = (
            len(curve.tokens) and curve.tokens[-1] >= EARLIEST_SHARE * curve.schedule.total_tokens
        )
        self.can_forecast = bool(is_sound and is_ready)
        self.references = reference_runs(curve, finished) if self.can_forecast else []

    def own(
        self, at: FloatArray | float, schedule: LrSchedule | None = None
    ) -> Extrapolation | None:
        return extrapolate(self.curve, at, schedule=schedule) if self.can_forecast else None

    def losses(self, at: FloatArray | float, schedule: LrSchedule | None = None) -> list[Estimate]:
        """None at all, if there is no forecast. The interval allows for a jump to heal."""
        if not (own := self.own(at, schedule)):
            return []
        mean, covariance = corrected([own], self.references)
        half = Z_90 * np.sqrt(np.diag(covariance))
        ends = np.exp([mean, mean - half - np.log1p(self.jump), mean + half])
        return [Estimate(*each) for each in ends.T.tolist()]


def track_jobs(
    jobs: Sequence[Job],
    finished: Sequence[Job],
    *,
    at: float | None,
    plan: PlanFigures | None,
    notes: Sequence[Diagnostic],
    warnings: Sequence[Diagnostic],
) -> Tracking:
    """With no job running, the answer lists the finished ones."""
    if not jobs:
        jobs, finished = finished, []
    if len(jobs) > MAX_JOBS:
        raise messages.too_many_jobs(len(jobs), MAX_JOBS)
    if plan and len(jobs) > 1:
        raise messages.plan_is_of_one_run([job.name for job in jobs[:5]])
    references = [job.curve for job in finished if _is_sound(job.curve)]
    forecasters = [Forecaster(job, references) for job in jobs]
    runs = [_tracked(job, it, at, plan) for job, it in zip(jobs, forecasters, strict=True)]
    chances = _chances_of_best(runs, forecasters)
    runs = [replace(run, chance_best=chances.get(run.name)) for run in runs]
    said = [
        messages.too_early_to_forecast(it.name, EARLIEST_SHARE)
        for it in runs
        if it.status == "too_early"
    ]
    if any(it.fan and it.fan.loss and not it.finished_runs_used for it in runs):
        said.append(messages.annealing_gain_borrowed())
    if plan:
        said += plan.notes(jobs[0])
    return Tracking(
        runs=tuple(runs),
        best=max(chances, key=chances.__getitem__, default=None),
        alarm=any(alarm.active for run in runs for alarm in run.alarms),
        notes=(*said, *notes),
        warnings=tuple(warnings),
    )


def _is_sound(curve: Curve) -> bool:
    """A run that ended well above its lowest loss teaches nothing."""
    if not len(curve.loss):
        return False
    loss = thinned(curve.tokens, curve.loss, 50)[1]
    return bool(loss[-1] < 1.01 * loss.min())


def _tracked(
    job: Job, forecaster: Forecaster, at: float | None, plan: PlanFigures | None
) -> TrackedRun:
    curve, total = job.curve, job.curve.schedule.total_tokens
    if at is not None and at > max(total, job.tokens):
        raise messages.forecast_past_the_end(job.name, at, total)
    at = at or (job.tokens if job.finished else total)
    seen_tokens, seen_loss = thinned(curve.tokens, curve.loss, _DRAWN_POINTS)
    current = curve.last_loss if len(curve.loss) and job.broke_at is None else None
    alarms = forecaster.alarms + speed_alarms(job.speed_tokens, job.speeds, total)
    if job.finished:
        alarms = [replace(it, active=it.kind == "diverged") for it in alarms]
    ahead = np.linspace(job.tokens, max(at, job.tokens), _FAN_POINTS)
    fan = forecaster.losses(ahead) if at > job.tokens else []
    loss = fan[-1] if fan else None
    if at <= job.tokens and current:
        logged = current if at == job.tokens else float(np.interp(at, seen_tokens, seen_loss))
        loss = Estimate(logged, logged, logged)
    speed = _speed(job)
    left = 0 if job.finished else max(0, total - job.tokens)
    hours_left = speed.inverted(left / SECONDS_PER_HOUR) if speed else None
    checks = None
    if plan:
        checks = against_plan(job, plan, speed, hours_left, forecaster.losses)
        alarms += plan_alarms(checks, job.tokens)
    active = {it.kind for it in alarms if it.active}
    calm: Status = "finished" if job.finished else "healthy" if loss else "too_early"
    return TrackedRun(
        name=job.name,
        status=next((kind for kind in get_args(AlarmKind) if kind in active), calm),
        loss=loss,
        at_tokens=at,
        tokens=job.tokens,
        current_loss=current,
        schedule=curve.schedule,
        finished_runs_used=len(forecaster.references) if fan else 0,
        tokens_per_s=speed,
        hours_left=hours_left,
        finish=_finish(job.timestamp, hours_left),
        alarms=tuple(alarms),
        plan=checks,
        fan=Fan(
            seen_tokens=seen_tokens, seen_loss=seen_loss, tokens=ahead[: len(fan)], loss=tuple(fan)
        ),
    )


def _speed(job: Job) -> Estimate | None:
    """The latest pace. Its interval spans the paces of the run's earlier stretches."""
    if not job.speeds_are_tokens_per_s:
        return None
    count = recent_count(job.speed_tokens, job.curve.schedule.total_tokens)
    latest = float(np.median(job.speeds[-count:]))
    stretches = np.array_split(job.speeds, max(1, len(job.speeds) // count))
    low, high = np.quantile([1 / np.mean(1 / it) for it in stretches], QUANTILES).tolist()
    margin = 1 + _LEAST_SPEED_ERROR
    return Estimate(latest, min(low, latest / margin), max(high, latest * margin))


def _finish(timestamp: float | None, hours_left: Estimate | None) -> str | None:
    if timestamp is None or hours_left is None:
        return None
    end = timestamp + hours_left.value * SECONDS_PER_HOUR
    if not _UNIX_SECONDS[0] < timestamp <= end < _UNIX_SECONDS[1]:
        return None
    return datetime.fromtimestamp(end, UTC).isoformat(timespec="minutes")


def _chances_of_best(
    runs: Sequence[TrackedRun], forecasters: Sequence[Forecaster]
) -> dict[str, float]:
    """From joint draws, in which runs that are alike share most of their error."""
    rivals = [
        (run, forecaster, own)
        for run, forecaster in zip(runs, forecasters, strict=True)
        if run.loss and run.at_tokens > run.tokens and (own := forecaster.own(run.at_tokens))
    ]
    if len(rivals) < 2:
        return {}
    _, covariance = corrected([own for *_, own in rivals], [])
    covariance += np.diag([_SEED_NOISE**2 + (it.jump / 2) ** 2 for _, it, _ in rivals])
    means = np.log([run.loss.value for run, *_ in rivals if run.loss])
    draws = np.random.default_rng(0).multivariate_normal(
        means, covariance, _DRAWS, method="cholesky"
    )
    wins = np.bincount(draws.argmin(axis=1), minlength=len(rivals)) / _DRAWS
    return {run.name: float(share) for (run, *_), share in zip(rivals, wins, strict=True)}
