"""From measured speeds to a profile: a Bayesian update of each machine's log factors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from isocost.errors import InputError
from isocost.hardware import doubt
from isocost.hardware.catalogue import Gpu, load_catalogue, match_gpu
from isocost.hardware.constants import fitted
from isocost.hardware.measurements import Measurements, gather_measurements
from isocost.hardware.memory import HEADROOM, memory_gb
from isocost.hardware.profile import Profile
from isocost.hardware.rates import FACTORS
from isocost.hardware.setup import SettingOptions, SetupOptions
from isocost.hardware.speed_table import SpeedTable, in_row
from isocost.hardware.step import tokens_per_second
from isocost.options import pick, without_none

MOST_GROUPS = 200

_STEPS = 16
_LONGEST_STEP = 1.0
_STUDENT_DEGREES = 4
# The usual scatter counts for this many rows.
_SCATTER_PRIOR_ROWS = 6
_ANY_MEMORY_GB = 1e6


@dataclass(frozen=True)
class Calibrated:
    profile: Profile
    runs: Measurements
    cold: np.ndarray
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
    for name in dict.fromkeys(row.gpu or defaults.get("gpu") for row in table.rows):
        if isinstance(name, str) and not match_gpu(name, known + devices):
            devices.append(_unlisted_device(name))
    return devices


def _with_memory_seen(device: Gpu, runs: Measurements) -> Gpu:
    """All that is known of its memory is that the measured runs fitted."""
    on_device = np.array([setup.gpu.name == device.name for setup in runs.setups])[runs.setup_index]
    modelled = memory_gb(runs.work, runs.layout, runs.rates(fitted().constants))
    reported = [row.peak_memory_gb or 0 for row in runs.rows]
    largest = np.maximum(modelled, reported)[on_device].max()
    return replace(device, memory_gb=float(np.ceil(largest / (1 - HEADROOM))))


def _refuse_impossible(table: SpeedTable, runs: Measurements) -> None:
    work = runs.work
    weight_flops = 4 * (work.layer_params - work.expert_params) * work.layers
    for row, index, flops in zip(
        runs.rows, runs.setup_index, np.exp(runs.log_speed) * weight_flops / work.gpus, strict=True
    ):
        gpu = runs.setups[index].gpu
        if gpu.peak_known and flops > gpu.peak_flops(runs.setups[index].software.number_format):
            with in_row(table.name, row.row):
                raise InputError(
                    f"{row.tokens_per_s:,.0f} tokens/s is more than {gpu.name} can compute. "
                    "Check gpus, the precision and the model's sizes."
                )


def _loadings(runs: Measurements) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The groups, their prior spreads, and which of them each run belongs to."""
    of_setup = [setup.group_spreads() for setup in runs.setups]
    spreads = {name: spread for groups in of_setup for name, spread in groups.items()}
    if len(spreads) > MOST_GROUPS:
        raise InputError(f"The table has over {MOST_GROUPS} GPUs and stacks. Split it.")
    belongs = np.array([[name in groups for name in spreads] for groups in of_setup], dtype=float)
    return list(spreads), np.array(list(spreads.values())), belongs[runs.setup_index]


def _shared_settings(runs: Measurements, defaults: SetupOptions) -> dict[str, dict[str, Any]]:
    """For each GPU, what all its rows state. Whoever timed both would train compiled."""
    stated_on: dict[str, list[dict[str, Any]]] = {}
    for row, index in zip(runs.rows, runs.setup_index, strict=True):
        stated = without_none(pick(SettingOptions, defaults))
        stated_on.setdefault(runs.setups[index].gpu.name, []).append(stated | dict(row.options))
    return {
        gpu: {k: v for k, v in rows[0].items() if all(row.get(k) == v for row in rows)}
        | ({"compiled": True} if any(row.get("compiled") for row in rows) else {})
        for gpu, rows in stated_on.items()
    }


def _calibrated(runs: Measurements, defaults: SetupOptions) -> Calibrated:
    """Gauss-Newton on the factors in units of their spreads, with outliers weighted down."""
    names, spreads, belongs = _loadings(runs)
    rates, count = runs.rates(fitted().constants), len(runs.rows)
    unknowns, scatter, outlying = np.zeros(spreads.size), 1.0, np.ones(count)
    for _ in range(_STEPS):
        slowed = rates.slowed((belongs @ (spreads * unknowns.reshape(spreads.shape))).T)
        errors = np.log(tokens_per_second(runs.work, runs.layout, slowed)) - runs.log_speed
        sensitivity = doubt.sensitivities(runs.work, runs.layout, slowed)
        slopes = (belongs[:, :, None] * spreads * sensitivity[:, None, :]).reshape(count, -1)
        usual = doubt.scatter_variance(runs.work, sensitivity) + runs.guess_log_sd**2
        weighted = slopes.T / (scatter**2 * usual * outlying)
        covariance = np.linalg.inv(np.eye(spreads.size) + weighted @ slopes)
        step = covariance @ (weighted @ errors - unknowns)
        unknowns += step * min(1, _LONGEST_STEP / max(np.abs(step).max(), 1e-12))

        leverage = (slopes @ covariance * weighted.T).sum(axis=1)
        remaining = errors - slopes @ step
        surprise = remaining**2 / (usual * (1 - leverage))
        outlying = (_STUDENT_DEGREES + surprise / scatter**2) / (_STUDENT_DEGREES + 1)
        outlying = np.maximum(outlying, 1)
        squares = _SCATTER_PRIOR_ROWS + (surprise / outlying).sum()
        scatter = float(np.sqrt(squares / (_SCATTER_PRIOR_ROWS + count)))
    factors = (spreads.ravel() * unknowns).reshape(-1, len(FACTORS))
    profile = Profile(
        log_factors=dict(zip(names, map(tuple, factors.tolist()), strict=True)),
        covariance=tuple(map(tuple, (covariance * np.outer(spreads, spreads)).tolist())),
        scatter=scatter,
        rows=count,
        gpus=tuple(dict.fromkeys(setup.gpu.name for setup in runs.setups)),
        settings=_shared_settings(runs, defaults),
    )
    cold = tokens_per_second(runs.work, runs.layout, rates)
    return Calibrated(profile, runs, cold, np.exp(runs.log_speed + remaining / (1 - leverage)))


def calibrate_table(table: SpeedTable, defaults: SetupOptions, context: int) -> Calibrated:
    """Rows with no speed are passed over. `defaults` fill blank cells."""
    measured = tuple(row for row in table.rows if row.tokens_per_s is not None)
    if not measured:
        raise InputError(f"{table.name} has no measured speed. Add a tokens_per_s column.")
    table = replace(table, rows=measured)
    devices = _unlisted_devices(table, defaults)
    runs = gather_measurements(table, defaults, context, devices)
    _refuse_impossible(table, runs)
    calibrated = _calibrated(runs, defaults)
    described = {setup.gpu.name: setup.gpu for setup in runs.setups}
    described |= {device.name: _with_memory_seen(device, runs) for device in devices}
    profile = replace(calibrated.profile, devices=tuple(described.values()))
    return replace(calibrated, profile=profile)
