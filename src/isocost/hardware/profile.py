"""The uncertainty of the speed model, and the profile that calibration saves.

A real machine differs from the model by a factor on the time of each of FACTORS. The logs of those
factors have normal priors, given here. A profile is their posterior: a mean and a covariance.
It also holds the constants that they are relative to, so a refit of the model leaves it as it was.
"""

import json
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np

from isocost.config.run_config import Runtime
from isocost.errors import Diagnostic, StoredDiagnostic
from isocost.files import FilePath, from_stored, read_settings, stored_text, write_output
from isocost.hardware.catalogue import Gpu
from isocost.hardware.layout import LayoutArrays, Workload
from isocost.hardware.step_time import tokens_per_second
from isocost.hardware.throughput import (
    EXPERT_PRIORS,
    FACTORS,
    PRIORS,
    Constants,
    EffectiveThroughput,
    MixtureRanges,
    fitted,
)
from isocost.messages import hardware as messages
from isocost.results import to_json
from isocost.shapes.arrays import Numbers

# Standard deviations of each log factor, in the order of FACTORS.
USUAL_SPREAD = np.array([0.045, 0.035, 0.17, 0.2, 0.17, 0.25, 0.27])
_UNMEASURED_GPU = np.array([0.03, 0.06, 0.12, 0.1, 0, 0.3, 0.4])
_UNFAMILIAR_GPU = np.array([0.08, 0.1, 0.25, 0.2, 0.3, 0.3, 0.3])
_TPU = np.array([0.2, 0.1, 0.2, 0.2, 0.5, 0.4, 0.4])
_UNKNOWN_DEVICE = np.array([1.5, 0.5, 0.5, 0.8, 1, 1.5, 1.5])
_UNMEASURED_STACK = np.array([0.02, 0, 0.12, 0.15, 0.3, 0.1, 0.1])
_NARROW_FORMAT = np.array([0.02, 0.07, 0, 0.15, 0.1, 0, 0])
# A model written in eager PyTorch brings its own attention, of any generation.
_UNSTATED_KERNEL = np.array([0, 0, 0.45, 0, 0, 0, 0])
_CPU = np.array([1, 0.15, 0.2, 0.1, 0.4, 1.5, 1.5])
_CPU_FORMAT = np.array([0.5, 0.2, 0.3, 0, 0.2, 0, 0])
_ASSUMED_NETWORK = np.array([0, 0, 0, 0, 0, 0, 0.35])
_FAMILIAR = ("ampere", "hopper", "blackwell", "blackwell-ultra")

# The step in a log factor by which sensitivities are differenced.
_NUDGE = 0.2

_KIND, _VERSION = "profile", 2
_VERSION_1_CONSTANTS = Path(__file__).with_name("profile_1_constants.json")
_LARGEST_NUMBER = 30
_ABSENT = {name: prior.absent for name, prior in PRIORS.items() if prior.absent is not None}


def group_spreads(gpu: Gpu, runtime: Runtime, network_is_stated: bool) -> dict[str, np.ndarray]:
    """The GPU, the stack and their pairing each add log factors, with these prior spreads.

    So does a network whose rate had to be assumed. Those three come last, in that order.
    """
    stack = runtime.traits.measured_as
    on_cpu = gpu.family == "cpu"
    of_gpu, of_stack, of_pair = [0.5 * USUAL_SPREAD], [0.7 * USUAL_SPREAD], [0.5 * USUAL_SPREAD]
    if gpu.name not in fitted().gpus:
        of_gpu.append(_UNMEASURED_GPU)
        if gpu.family not in _FAMILIAR:
            of_gpu.append(_UNFAMILIAR_GPU)
    if not gpu.peak_known:
        of_gpu.append(_CPU if on_cpu else _UNKNOWN_DEVICE)
    if gpu.family == "tpu":
        of_gpu.append(_TPU)
    if stack not in fitted().stacks:
        of_stack.append(_UNMEASURED_STACK)
    if runtime.number_format in ("fp8", "fp4"):
        of_pair.append(_NARROW_FORMAT)
    if on_cpu:
        of_pair.append(_CPU_FORMAT)
    elif runtime.is_eager and runtime.attention_kernel == "usual":
        of_pair.append(_UNSTATED_KERNEL)
    mode = "compiled" if runtime.compiled else "eager"
    groups = {} if network_is_stated else {f"network of {gpu.name}": [_ASSUMED_NETWORK]}
    groups |= {
        gpu.name: of_gpu,
        f"{stack} on {'CPUs' if on_cpu else 'GPUs'}": of_stack,
        f"{stack}, {runtime.precision}, {mode} on {gpu.name}": of_pair,
    }
    return {name: np.linalg.norm(spreads, axis=0) for name, spreads in groups.items()}


def sensitivities(
    work: Workload, layout: LayoutArrays, rates: EffectiveThroughput, speed: Numbers = None
) -> np.ndarray:
    """∂ log step time / ∂ log factor, (configurations, FACTORS), by forward differences.

    `speed` is the tokens a second at `rates`, where the caller has it.
    """
    if speed is None:
        speed = tokens_per_second(work, layout, rates)
    nudges = _NUDGE * np.eye(len(FACTORS))[1:]
    slower = [tokens_per_second(work, layout, rates.slowed(nudge)) for nudge in nudges]
    return np.column_stack([np.ones_like(speed), *np.log(speed / slower) / _NUDGE])


def scatter_variance(work: Workload, sensitivity: np.ndarray, constants: Constants) -> Numbers:
    """Variance of log speed between runs, which no calibration removes.

    It grows with the share of the step spent on launches and communication, and with routing.
    """
    noisy_share = sensitivity[:, FACTORS.index("overhead") :].sum(axis=1)
    traffic = constants["traffic_scatter"] * noisy_share
    routing = constants["expert_scatter"] * (work.experts > 1)
    return constants["compute_scatter"] ** 2 + traffic**2 + routing**2


@dataclass(frozen=True, kw_only=True)
class Profile:
    __pydantic_config__: ClassVar = {"extra": "forbid"}

    log_factors: dict[str, tuple[float, ...]]
    """For each GPU, stack and pair of them: the log of the time taken over the time expected,
    for each of FACTORS."""
    covariance: tuple[tuple[float, ...], ...]
    """Of all the log factors, in their order."""
    scatter: float
    """Of the measurements about the calibrated model, as a multiple of the usual."""
    rows: int
    gpus: tuple[str, ...]
    settings: dict[str, dict[str, str | bool | int | float]]
    """For each GPU, those that all its rows share. They become its defaults."""
    constants: Constants
    """The speed model's when it was calibrated."""
    stack_constants: dict[str, Constants] = field(default_factory=dict)
    """Those that differed under a stack, or under its eager mode, in format 1."""
    memory_factors: dict[str, float] = field(default_factory=dict)
    """For each stack: the peak memory measured over the peak expected, and at least 1."""
    mixtures: dict[str, MixtureRanges] = field(default_factory=dict)
    """For each stack on which mixtures were measured."""
    devices: tuple[Gpu, ...] = ()
    """The GPUs as they were described, which is what the log factors are relative to."""
    warnings: tuple[StoredDiagnostic, ...] = ()
    """The calibration's, which follow the profile into every answer."""

    def __post_init__(self) -> None:
        size = len(self.log_factors) * len(FACTORS)
        if any(len(each) != len(FACTORS) for each in self.log_factors.values()):
            raise messages.profile_factors_misshapen(len(FACTORS))
        if len(self.covariance) != size or any(len(row) != size for row in self.covariance):
            raise messages.profile_covariance_misshapen(size)
        numbers = np.hstack([self.scatter, *self.log_factors.values(), *self.covariance])
        if not (self.gpus and size and np.all(np.abs(numbers) <= _LARGEST_NUMBER)):
            raise messages.profile_out_of_range()
        needed = fitted().constants.keys() - _ABSENT.keys()
        tables = self.constants, self.memory_factors, *self.stack_constants.values()
        values = np.array([value for table in tables for value in table.values()])
        if needed - self.constants.keys() or not np.all((values > 0) & (values < 1e6)):
            raise messages.profile_out_of_range()

    def constants_for(self, runtime: Runtime) -> Constants:
        """What the factors are relative to. A term that the model gained since is left out.

        Experts are priced as they are today on a stack where the profile cannot have timed any.
        """
        scopes = [runtime.stack] if runtime.compiled else [runtime.stack, f"{runtime.stack}, eager"]
        own = {k: v for scope in scopes for k, v in self.stack_constants.get(scope, {}).items()}
        constants = _ABSENT | self.constants | own
        if self._may_have_timed_mixtures(runtime):
            return constants
        return constants | {name: fitted().constants[name] for name in EXPERT_PRIORS}

    def _may_have_timed_mixtures(self, runtime: Runtime) -> bool:
        """One saved before `mixtures` does not say, but our own trainer then had no experts."""
        stack = runtime.traits.measured_as
        if "stack_details" in self.constants:
            return True
        return stack != "isocost" and any(it.startswith(f"{stack} on ") for it in self.log_factors)

    def summed(self, groups: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and covariance of the summed log factors of those groups that were measured."""
        chosen = np.kron([[name in groups for name in self.log_factors]], np.eye(len(FACTORS)))
        means = np.ravel(list(self.log_factors.values()))
        return chosen @ means, chosen @ np.array(self.covariance) @ chosen.T

    def restored_warnings(self) -> tuple[Diagnostic, ...]:
        return tuple(warning.restored() for warning in self.warnings)


class HasProfile(Protocol):
    """What `calibrate` returns."""

    @property
    def profile(self) -> Profile: ...


ProfileSource = FilePath | Profile | HasProfile


def _migrated(content: object) -> object:
    """Format 1 does not hold its constants, which are those of release 0.1."""
    if not isinstance(content, dict) or content.get("format_version") != 1:
        return content
    return content | json.loads(_VERSION_1_CONSTANTS.read_text()) | {"format_version": _VERSION}


def load_profile(source: ProfileSource) -> Profile:
    if isinstance(source, str | PathLike):
        return from_stored(_migrated(read_settings(source)), source, _KIND, _VERSION, Profile)
    profile = getattr(source, "profile", source)
    if not isinstance(profile, Profile):
        raise messages.not_a_profile(type(source).__name__)
    return profile


def save_profile(profile: Profile, path: FilePath) -> None:
    write_output(path, stored_text(_KIND, _VERSION, to_json(profile)))
