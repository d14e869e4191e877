"""Calibration: from a table of measured speeds to a profile, by a robust Bayesian fit.

Log factors are a matrix with a row for each group (a GPU, a stack, a pairing of them, or a network)
and a column for each of FACTORS. A run takes the sum over its groups. The priors are normal, and a
run that is z standard deviations off costs c² sqrt(1 + z²/c²), the pseudo-Huber loss. Its pull
levels off but never falls, so a slower run is never fitted as a faster one.

The usual priors describe well-run clusters. Where the runs agree on something far outside them, the
priors are moved or widened first, so that those runs are not taken for outliers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from isocost.arguments import pick, without_none
from isocost.errors import Diagnostic, StoredDiagnostic
from isocost.hardware.catalogue import Gpu, load_catalogue, match_gpu
from isocost.hardware.extrapolation import measured_ranges
from isocost.hardware.layout import KEEP_ALL, LayoutArrays, Workload, place
from isocost.hardware.memory import HEADROOM, memory_bytes, memory_gb, reserved
from isocost.hardware.profile import Profile, scatter_variance, sensitivities
from isocost.hardware.setup import SettingOptions, Setup, SetupOptions
from isocost.hardware.speed_table import SpeedRow, SpeedTable, configurations, in_row
from isocost.hardware.step_time import tokens_per_second
from isocost.hardware.throughput import (
    FACTORS,
    Constants,
    EffectiveThroughput,
    MixtureRanges,
    fitted,
)
from isocost.laws.solver import ObjectiveTerm, PseudoHuber, solve
from isocost.messages import hardware as messages
from isocost.shapes.arrays import join, take, total
from isocost.shapes.shape import DEFAULT_CONTEXT
from isocost.units import BYTES_PER_GB

# A slowdown is the speed expected over the speed measured. Between these two it is believed.
_LEAST_SLOWDOWN, _USUAL_MOST_SLOWDOWN = 1 / 2.1, 12
# Beyond these, a wrong unit is the likelier cause. The second is for one row among sound ones, and
# for a device with no datasheet.
_MOST_TABLE_SLOWDOWN, MOST_ROW_SLOWDOWN = 50, 300
_ABSURD_SLOWDOWN = 1e9
# FLOP/s that no device reaches, for one with no datasheet.
FASTEST_DEVICE_FLOPS = 2e16
_SUSPECT_RATIO = 2
_POOR_FIT = 1.25
_ANY_MEMORY_GB = 1e6

_MOST_GROUPS = 200

# Linearisations of the step model, and the longest and shortest move of a log factor after one.
_MOST_LINEARISATIONS, _LONGEST_STEP, _CONVERGED = 30, 0.5, 1e-3
# A factor with a narrower prior is solved for in smaller units, to keep the problem well scaled.
_NARROW_SPREAD = 0.01
# Prior spreads that leave a factor to the runs.
_FREE_GPU_LEVEL, _FREE_SPREAD = 100, 1.5
_LEAST_SPREAD, _SLOW_START = 1e-6, 3.0
# In log time. The prior's mean follows the runs' median to within the first, which fades to nothing
# over that range. The last is how far the prior may hold the fit from runs that agree.
_USUAL_LEVEL, _FADING, _SLACK = 0.12, (0.3, 0.7), 0.045
# Errors in log speed that call for a cause, and that count as explained.
_MISSED, _EXPLAINED = 0.2, 0.1
_FEW_RUNS = 10
# A run's pull starts to level off at this many standard deviations.
_LOSS = PseudoHuber(0.6)
# The usual scatter counts for this many rows.
_SCATTER_PRIOR_ROWS = 6
_MOST_SCATTER = 20


@dataclass(frozen=True)
class Measurements:
    """An entry for each distinct configuration. Its speed is the median of its repeats."""

    rows: list[SpeedRow]
    """The first row of each."""
    repeats: list[list[SpeedRow]]
    work: Workload
    layout: LayoutArrays
    setups: list[Setup]
    setup_index: np.ndarray
    log_speed: np.ndarray
    guess_log_sd: np.ndarray

    def rates(self, constants: Constants) -> EffectiveThroughput:
        """For each entry, with no profile applied."""
        each = [setup.throughput(constants) for setup in self.setups]
        return replace(take(join(each), self.setup_index), constants=constants)

    def mixture_ranges(self, rates: EffectiveThroughput) -> dict[str, MixtureRanges]:
        stacks = np.array([setup.runtime.traits.measured_as for setup in self.setups])
        return measured_ranges(
            self.work, place(self.work, self.layout, rates), stacks[self.setup_index]
        )


def gather_measurements(
    table: SpeedTable,
    defaults: SetupOptions,
    context: int = DEFAULT_CONTEXT,
    devices: Sequence[Gpu] = (),
) -> Measurements:
    """Every row of `table` has a speed. Neither their order nor a copy of one changes a figure."""
    repeats: dict[object, list[SpeedRow]] = {}
    for row in table.rows:
        sizes = row.shape or row.shape_name, row.gpu, row.gpus, row.context, row.global_batch
        repeats.setdefault((*sizes, *row.options.items(), *row.layout.items()), []).append(row)
    alike = [repeats[key] for key in sorted(repeats, key=repr)]
    distinct = replace(table, rows=tuple(rows[0] for rows in alike))
    groups = list(configurations(distinct, defaults, context, devices))
    ordered = [alike[position] for group in groups for position in group.positions]
    speeds = [np.array(list({row.tokens_per_s for row in rows}), dtype=float) for rows in ordered]
    return Measurements(
        rows=[rows[0] for rows in ordered],
        repeats=ordered,
        work=join([group.chosen.work for group in groups]),
        layout=join([group.chosen.layout for group in groups]),
        setups=[group.chosen.setup for group in groups],
        setup_index=np.repeat(np.arange(len(groups)), [len(group.positions) for group in groups]),
        log_speed=np.array([np.median(np.log(each)) for each in speeds]),
        guess_log_sd=np.concatenate([group.guess_log_sd for group in groups]),
    )


# Checks on units


def _is_near(ratio: np.ndarray, within: float) -> np.ndarray:
    return np.abs(np.log(ratio)) < np.log(within)


def _likely_units(slowdown: float, gpus: float, context: float, batch: float) -> list[str]:
    """The units in which a speed that far below the expected would be a usual one."""
    units = {"thousands": 1e3, "millions": 1e6, "per_gpu": gpus, "sequences": context}
    if gpus > 1:
        units["sequences_per_gpu"] = context * gpus
    units["steps"] = context * batch
    return [name for name, unit in units.items() if 0.4 < slowdown / unit < _USUAL_MOST_SLOWDOWN]


def _peak_speeds(runs: Measurements) -> np.ndarray:
    """Tokens a second if the dense weights' matmuls ran at the peak and nothing else took time."""
    work = runs.work
    weights = (work.layer_params - work.expert_params) * work.layers + work.width * work.vocab
    peaks = [
        it.gpu.peak_flops(it.runtime.number_format) if it.gpu.peak_known else FASTEST_DEVICE_FLOPS
        for it in runs.setups
    ]
    return np.array(peaks)[runs.setup_index] * work.gpus / (6 * weights)


def _is_listed(runs: Measurements) -> np.ndarray:
    return np.array([setup.gpu.peak_known for setup in runs.setups])[runs.setup_index]


def _look_per_gpu(gpus: np.ndarray, slowdown: np.ndarray) -> bool:
    """On 8 GPUs alone, a job 8 times slower looks the same, and is believed."""
    if not len(gpus) or np.mean(_is_near(slowdown / gpus, 3)) < 0.8:
        return False
    if np.median(slowdown) > _USUAL_MOST_SLOWDOWN and np.median(gpus) > _USUAL_MOST_SLOWDOWN:
        return True
    return bool(np.ptp(np.log(gpus)) > 1 and np.ptp(np.log(slowdown / gpus)) < 0.5)


def _check_units(
    source: str, runs: Measurements, uncalibrated: np.ndarray, *, allow_slow: bool
) -> None:
    """Refuse a speed that the GPU cannot reach, or one so low that its unit must be wrong."""
    work, listed = runs.work, _is_listed(runs)
    fastest = np.maximum(_peak_speeds(runs), uncalibrated / _LEAST_SLOWDOWN)
    slowdown = uncalibrated / np.exp(runs.log_speed)
    is_whole_table = np.median(slowdown) > _MOST_TABLE_SLOWDOWN
    most = np.where(listed & is_whole_table, _MOST_TABLE_SLOWDOWN, MOST_ROW_SLOWDOWN)
    rows = [(row, i) for i, repeats in enumerate(runs.repeats) for row in repeats]
    for row, i in sorted(rows, key=lambda it: it[0].row):
        speed, gpu = row.tokens_per_s or 0, runs.setups[runs.setup_index[i]].gpu
        with in_row(source, row.row):
            if speed > fastest[i]:
                raise messages.measured_speed_above_peak(speed, gpu.name, int(work.gpus[i]))
            if speed * (_ABSURD_SLOWDOWN if allow_slow else most[i]) < uncalibrated[i]:
                sizes = work.gpus[i], work.context[i], work.global_batch[i]
                raise messages.measured_speed_in_other_unit(
                    speed,
                    float(uncalibrated[i]),
                    _likely_units(float(uncalibrated[i]) / speed, *sizes),
                )
    if not allow_slow and _look_per_gpu(work.gpus[listed], slowdown[listed]):
        raise messages.measured_speeds_look_per_gpu(source)


# The fit


@dataclass(frozen=True, kw_only=True)
class _FactorFit:
    groups: list[str]
    log_factors: np.ndarray
    covariance: np.ndarray
    scatter: float
    errors: np.ndarray
    """For each run, the log of its predicted speed over its measured one."""
    left_out_errors: np.ndarray
    """The same from the other runs alone, to first order."""


@dataclass(frozen=True, kw_only=True)
class _Problem:
    runs: Measurements
    rates: EffectiveThroughput
    belongs: np.ndarray
    """Whether each run is in each group."""
    gpu: np.ndarray
    stack: np.ndarray
    pairing: np.ndarray
    """With the two above, each run's groups."""

    def errors(self, factors: np.ndarray) -> np.ndarray:
        runs, slowed = self.runs, self.rates.slowed((self.belongs @ factors).T)
        return np.log(tokens_per_second(runs.work, runs.layout, slowed)) - runs.log_speed

    def linearised(self, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The errors (runs,), the Jacobian of log time (runs, factors), and each run's scatter."""
        runs, slowed = self.runs, self.rates.slowed((self.belongs @ factors).T)
        speed = tokens_per_second(runs.work, runs.layout, slowed)
        errors = np.log(speed) - runs.log_speed
        sensitivity = sensitivities(runs.work, runs.layout, slowed, speed)
        jacobian = (self.belongs[:, :, None] * sensitivity[:, None, :]).reshape(len(errors), -1)
        variance = scatter_variance(runs.work, sensitivity, slowed.constants) + runs.guess_log_sd**2
        return errors, jacobian, np.sqrt(variance)

    def mode(self, means: np.ndarray, spreads: np.ndarray, start: np.ndarray) -> np.ndarray:
        """The posterior mode under those priors.

        A run's scatter depends on the factors. Minimising over it too would favour factors that
        make the runs noisy, so it is held, with the Jacobian, through each solve.
        """
        factors, unit = start, np.minimum(spreads.ravel() / _NARROW_SPREAD, 1)
        prior_slopes = np.diag(unit / spreads.ravel())
        for _ in range(_MOST_LINEARISATIONS):
            errors, jacobian, log_sd = self.linearised(factors)
            terms = [
                _linear_term((jacobian * unit).T / log_sd, errors / log_sd, _LOSS),
                _linear_term(prior_slopes, ((means - factors) / spreads).ravel(), PseudoHuber()),
            ]
            step = unit * solve(terms, np.zeros((1, start.size)), tolerance=1e-6, steps=3).best
            longest = np.abs(step).max()
            factors = factors + step.reshape(start.shape) / max(1, longest / _LONGEST_STEP)
            if longest < _CONVERGED:
                break
        return factors


def _linear_term(slopes: np.ndarray, observed: np.ndarray, loss: PseudoHuber) -> ObjectiveTerm:
    """The residuals step · `slopes` − `observed`, for `slopes` of (factors, observations)."""
    return ObjectiveTerm(lambda step: (step @ slopes, slopes[None]), observed, loss)


def _problem(
    runs: Measurements, rates: EffectiveThroughput
) -> tuple[_Problem, dict[str, np.ndarray]]:
    """The fitting problem, and each group's usual prior spreads."""
    of_setup = [setup.group_spreads() for setup in runs.setups]
    spreads = {name: spread for groups in of_setup for name, spread in groups.items()}
    if len(spreads) > _MOST_GROUPS:
        raise messages.too_many_gpus_and_stacks(_MOST_GROUPS)
    names = list(spreads)
    belongs = np.array([[name in groups for name in names] for groups in of_setup], dtype=float)
    last_three = np.array([[names.index(it) for it in list(groups)[-3:]] for groups in of_setup])
    gpu, stack, pairing = last_three[runs.setup_index].T
    problem = _Problem(
        runs=runs,
        rates=rates,
        belongs=belongs[runs.setup_index],
        gpu=gpu,
        stack=stack,
        pairing=pairing,
    )
    return problem, spreads


def _with_free_levels(problem: _Problem, spreads: np.ndarray) -> np.ndarray:
    free = spreads.copy()
    free[problem.gpu, 0], free[problem.pairing, 0] = _FREE_GPU_LEVEL, _FREE_SPREAD
    return free


def _are_correlated(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether their correlation is above 0.7."""
    first, second = first - first.mean(), second - second.mean()
    return bool(first @ second > 0.7 * np.linalg.norm(first) * np.linalg.norm(second))


def _free_fit(problem: _Problem, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factors when the overall ones are free, and the spreads that the others then need.

    Runs that this misses may share a cause, such as a slow network. That factor is freed too if
    doing so explains two or more of them, and halves the error.
    """
    zero = np.zeros_like(spreads)
    start, uncalibrated = zero.copy(), problem.errors(zero)
    for gpu in set(problem.gpu):
        start[gpu, 0] = np.median(uncalibrated[problem.gpu == gpu])
    factors = problem.mode(zero, _with_free_levels(problem, spreads), start)
    errors = problem.errors(factors)
    missed = max(errors > _MISSED, errors < -_MISSED, key=np.sum)
    # Many runs that scatter on both sides have no one cause.
    if missed.sum() < 2 or (np.abs(errors) > _MISSED).sum() - missed.sum() > _FEW_RUNS:
        return factors, spreads
    best, least_error = (factors, spreads), np.abs(errors).sum() / 2
    unexplained = problem.errors(start)
    for column in range(1, len(FACTORS)):
        wider, tried = spreads.copy(), start.copy()
        wider[problem.gpu[missed], column] = _FREE_SPREAD
        # Traffic that compute hides has no gradient, so the search starts where it shows.
        tried[problem.gpu[missed], column] = _SLOW_START
        if not _are_correlated(unexplained - problem.errors(tried), unexplained):
            continue
        tried[problem.gpu, 0] = uncalibrated.min()
        tried = problem.mode(zero, _with_free_levels(problem, wider), tried)
        errors = np.abs(problem.errors(tried))
        if (errors[missed] < _EXPLAINED).sum() >= 2 and errors.sum() < least_error:
            best, least_error = (tried, wider), errors.sum()
    return best


def _unusual_part(levels: np.ndarray) -> float:
    """Of the runs' median log slowdown, what the usual priors would not allow."""
    median = np.median(levels)
    usual = np.interp(abs(median), _FADING, [_USUAL_LEVEL, 0])
    return float(median - np.clip(median, -usual, usual))


def _shared_part(errors: np.ndarray) -> float:
    """Of an error that every run has, as much as brings them all within the slack."""
    least, most = errors.min(), errors.max()
    return float(np.clip(0, min(least, most - _SLACK), max(most, least + _SLACK)))


def _overall_factors(
    problem: _Problem, of_runs: np.ndarray, level: Callable[[np.ndarray], float]
) -> np.ndarray:
    """Log factors that give each pairing the `level` of its runs.

    What a GPU's pairings share goes to the GPU, so that it carries over to other software.
    """
    factors = np.zeros((problem.belongs.shape[1], len(FACTORS)))
    for gpu in set(problem.gpu):
        pairings = np.unique(problem.pairing[problem.gpu == gpu])
        levels = np.array([level(of_runs[problem.pairing == it]) for it in pairings])
        factors[gpu, 0] = np.median(levels)
        factors[pairings, 0] = levels - factors[gpu, 0]
    return factors


def _widened(problem: _Problem, spreads: np.ndarray, means: np.ndarray) -> np.ndarray:
    """For the intervals. A slowdown may be owed to any factor, or to the stack and not the GPU."""
    distance = np.minimum(np.abs(means[:, 0]), _FREE_SPREAD)
    widened = spreads.copy()
    widened[:, 0] = np.hypot(spreads[:, 0], distance)
    listed = np.array([it.gpu.peak_known for it in problem.runs.setups])[problem.runs.setup_index]
    for gpu, stack in set(zip(problem.gpu[listed], problem.stack[listed], strict=True)):
        widened[gpu] = np.maximum(widened[gpu], distance[gpu])
        widened[stack, 0] = max(widened[stack, 0], distance[gpu])
    return widened


def _fit_factors(runs: Measurements, rates: EffectiveThroughput) -> _FactorFit:
    """The posterior mode of the log factors, with the Laplace approximation's covariance.

    A run's left-out error is its residual over 1 − h, where h is its leverage.
    """
    problem, usual = _problem(runs, rates)
    free, spreads = _free_fit(problem, np.maximum(list(usual.values()), _LEAST_SPREAD))
    levels = problem.belongs @ free[:, 0] + problem.errors(free)
    means = _overall_factors(problem, levels, _unusual_part)
    factors = problem.mode(means, spreads, free)
    factors += _overall_factors(problem, problem.errors(factors), _shared_part)

    errors, jacobian, log_sd = problem.linearised(factors)
    weights = _LOSS(errors / log_sd)[1] / log_sd**2
    precision = np.diag(_widened(problem, spreads, means).ravel() ** -2.0)
    weighted = jacobian.T * weights
    gain = np.linalg.solve(np.diag(spreads.ravel() ** -2.0) + weighted @ jacobian, weighted)
    unexplained = 1 - (jacobian * gain.T).sum(axis=1)
    squares = _SCATTER_PRIOR_ROWS + (weights * errors**2 / unexplained).sum()
    scatter = min(float(np.sqrt(squares / (_SCATTER_PRIOR_ROWS + len(errors)))), _MOST_SCATTER)
    # Without its only run, a pairing has no level of its own, and nor has a GPU.
    lost = sum(
        means[group, 0] * (np.bincount(group)[group] == 1)
        for group in (problem.gpu, problem.pairing)
    )
    return _FactorFit(
        groups=list(usual),
        log_factors=factors,
        covariance=np.linalg.inv(precision + weighted @ jacobian / scatter**2),
        scatter=scatter,
        errors=errors,
        left_out_errors=errors / unexplained + lost,
    )


# From a table to a profile


@dataclass(frozen=True)
class Calibrated:
    profile: Profile
    runs: Measurements
    uncalibrated: np.ndarray
    """Tokens a second for each of `runs` with no profile."""
    left_out: np.ndarray
    """The same from a profile of all the other runs."""


def _unlisted_device(name: str) -> Gpu:
    """A device of usual proportions, whose scale the measurements will set."""
    return Gpu(
        name=name,
        tflops={"fp32": 25, "tf32": 100, "bf16": 200, "fp8": 400, "fp4": 800},
        peak_known=False,
        memory_gb=_ANY_MEMORY_GB,
        memory_gb_per_s=1000,
        link_gb_per_s=100,
    )


def _unlisted_devices(table: SpeedTable, defaults: SetupOptions) -> list[Gpu]:
    known = load_catalogue(defaults.get("gpu_file"))
    devices: list[Gpu] = []
    for name in sorted({row.gpu or defaults.get("gpu") for row in table.rows}, key=str):
        if isinstance(name, str) and not match_gpu(name, known + devices):
            devices.append(_unlisted_device(name))
    return devices


def _with_memory_seen(device: Gpu, runs: Measurements) -> Gpu:
    """All that is known of its memory is that the measured runs fitted."""
    on_device = np.array([setup.gpu.name == device.name for setup in runs.setups])[runs.setup_index]
    modelled = memory_gb(runs.work, runs.layout, runs.rates(fitted().constants))
    largest = np.maximum(modelled, _reported_gb(runs))[on_device].max()
    return replace(device, memory_gb=float(np.ceil(largest / (1 - HEADROOM))))


def _reported_gb(runs: Measurements) -> np.ndarray:
    """The highest peak of each configuration's repeats, or 0."""
    return np.array([max(row.peak_memory_gb or 0 for row in rows) for rows in runs.repeats])


def _capacity_gb(runs: Measurements) -> np.ndarray:
    return np.array([setup.gpu.memory_gb for setup in runs.setups])[runs.setup_index]


def _memory_factors(runs: Measurements, rates: EffectiveThroughput) -> dict[str, float]:
    """For each stack, the least-squares factor from the peaks expected to the peaks measured.

    It is never below 1: a table may give allocated memory, which is less than a run needs. Nor is
    it so high that a measured run would exceed its GPU. A guessed layout teaches nothing.
    """
    parts = memory_bytes(runs.work, runs.layout, rates)
    expected, reported = reserved(parts) / BYTES_PER_GB, _reported_gb(runs)
    capacity = _capacity_gb(runs)
    room = capacity - (total(parts) / BYTES_PER_GB - expected)
    stated = np.array(["micro_batch" in row.layout for row in runs.rows])
    stated &= np.array(["recompute" in row.layout for row in runs.rows]) | (
        runs.layout.recompute == KEEP_ALL
    )
    usable = stated & _is_listed(runs) & (reported > 0) & (reported <= capacity)
    stacks = np.array([setup.stack_group for setup in runs.setups])[runs.setup_index]
    factors = {}
    for stack in np.unique(stacks[usable]).tolist():
        own = usable & (stacks == stack)
        factor = expected[own] @ reported[own] / (expected[own] @ expected[own])
        factors[stack] = float(max(1, min(factor, (room / expected)[own].min())))
    return factors


def _mixture_settings(runs: Measurements, gpu: str) -> dict[str, Any]:
    """What a GPU's mixtures were all taken to have, stated or not. Its factors rest on that."""
    on_gpu = np.array([it.gpu.name == gpu for it in runs.setups])[runs.setup_index]
    setups = [runs.setups[it] for it in set(runs.setup_index[on_gpu & (runs.work.experts > 1)])]
    taken: dict[str, set[Any]] = {
        "stack": {it.runtime.stack for it in setups},
        "balanced_routing": {it.balanced_routing for it in setups},
    }
    if len({runs.setups[it].runtime.stack for it in set(runs.setup_index[on_gpu])}) > 1:
        del taken["stack"]
    return {name: values.pop() for name, values in taken.items() if len(values) == 1}


def _shared_settings(runs: Measurements, defaults: SetupOptions) -> dict[str, dict[str, Any]]:
    """For each GPU, what all its rows state. Whoever timed both would train compiled."""
    stated_on: dict[str, list[dict[str, Any]]] = {}
    for row, index in zip(runs.rows, runs.setup_index, strict=True):
        stated = without_none(pick(SettingOptions, defaults))
        stated_on.setdefault(runs.setups[index].gpu.name, []).append(stated | dict(row.options))
    return {
        gpu: {k: v for k, v in rows[0].items() if all(row.get(k) == v for row in rows)}
        | _mixture_settings(runs, gpu)
        | ({"compiled": True} if any(row.get("compiled") for row in rows) else {})
        for gpu, rows in stated_on.items()
    }


def _warnings(
    runs: Measurements, devices: Sequence[Gpu], uncalibrated: np.ndarray, calibrated: np.ndarray
) -> Iterator[Diagnostic]:
    for device in devices:
        if not device.peak_known and device.family != "cpu":
            yield messages.profile_gpu_unlisted(device.name, device.memory_gb)
    measured, listed, count = np.exp(runs.log_speed), _is_listed(runs), len(runs.rows)
    if (slow := listed & (uncalibrated > _SUSPECT_RATIO * measured)).any():
        slowdown, gpus = (uncalibrated / measured)[slow], runs.work.gpus[slow]
        per_gpu = bool(_is_near(slowdown / gpus, 3).all() and gpus.min() > 1)
        yield messages.profile_rows_slow(len(gpus), count, float(np.median(slowdown)), per_gpu)
    limit = np.minimum(_SUSPECT_RATIO * uncalibrated, _peak_speeds(runs))
    if (fast := listed & (measured > limit)).any():
        yield messages.profile_rows_fast(int(fast.sum()), count)
    if (excess := listed & (_reported_gb(runs) > _capacity_gb(runs))).any():
        yield messages.profile_memory_above_gpu(int(excess.sum()), count)
    if (apart := ~_is_near(calibrated / measured, _POOR_FIT)).any():
        yield messages.profile_rows_disagree(int(apart.sum()), count, _POOR_FIT - 1)


def calibrate_table(
    table: SpeedTable, defaults: SetupOptions, context: int, *, allow_slow: bool = False
) -> Calibrated:
    """Rows with no speed are passed over. `defaults` fill blank cells."""
    measured = tuple(row for row in table.rows if row.tokens_per_s is not None)
    if not measured:
        raise messages.no_measured_speed(table.name)
    table = replace(table, rows=measured)
    devices = _unlisted_devices(table, defaults)
    runs = gather_measurements(table, defaults, context, devices)
    rates = runs.rates(fitted().constants)
    uncalibrated = tokens_per_second(runs.work, runs.layout, rates)
    _check_units(table.name, runs, uncalibrated, allow_slow=allow_slow)
    fit = _fit_factors(runs, rates)
    described = {setup.gpu.name: setup.gpu for setup in runs.setups}
    described |= {device.name: _with_memory_seen(device, runs) for device in devices}
    gpus, speeds = tuple(described.values()), np.exp(runs.log_speed)
    warnings = _warnings(runs, gpus, uncalibrated, speeds * np.exp(fit.errors))
    profile = Profile(
        log_factors=dict(zip(fit.groups, map(tuple, fit.log_factors.tolist()), strict=True)),
        covariance=tuple(map(tuple, fit.covariance.tolist())),
        scatter=fit.scatter,
        rows=len(runs.rows),
        gpus=tuple(described),
        settings=_shared_settings(runs, defaults),
        constants=rates.constants,
        memory_factors=_memory_factors(runs, rates),
        mixtures=runs.mixture_ranges(rates),
        devices=gpus,
        warnings=tuple(map(StoredDiagnostic.of, warnings)),
    )
    return Calibrated(profile, runs, uncalibrated, speeds * np.exp(fit.left_out_errors))
