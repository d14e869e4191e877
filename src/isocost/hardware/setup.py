"""The GPU, software and measurements that a prediction is made for."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal, TypedDict, Unpack

import numpy as np

from isocost.arguments import (
    Quantity,
    option_group,
    parse_count,
    parse_quantity,
    pick,
    without_none,
)
from isocost.config.defaults import resolve_runtime
from isocost.config.run_config import Runtime
from isocost.config.stacks import (
    CHOICES,
    DEFAULT_STACK,
    AttentionKernel,
    OptimizerName,
    Precision,
    StackName,
    parse_choice,
)
from isocost.errors import Diagnostic
from isocost.files import FilePath
from isocost.hardware.catalogue import Gpu, find_gpu, match_gpu
from isocost.hardware.extrapolation import extrapolation_log_sd
from isocost.hardware.layout import LayoutArrays, Workload, place
from isocost.hardware.profile import (
    Profile,
    ProfileSource,
    group_spreads,
    load_profile,
    scatter_variance,
    sensitivities,
)
from isocost.hardware.throughput import (
    FACTORS,
    Constants,
    EffectiveThroughput,
    MixtureRanges,
    effective_throughput,
    fitted,
    priced_loss_chunks,
)
from isocost.messages import hardware as messages
from isocost.messages.prices import speed_from_tpu_datasheet, tpu_speed_assumes_jax
from isocost.shapes.arrays import Numbers
from isocost.shapes.shape import Shape

DEFAULT_GPU = "h100"
_GPU_HELP = "A name from `isocost gpus`. Default: the profile's, or h100."
BITS_PER_BYTE = 8


# The choices of `config.stacks` with their aliases, for type checkers.
StackSpelling = Literal[StackName, "megatron-bridge", "nemo", "megatron-deepspeed", "ddp", "fsdp"]
KernelSpelling = Literal["usual", AttentionKernel, "fa1", "fa2", "fa3", "flash3", "cudnn", "aiter"]
PrecisionSpelling = Literal[
    Precision,
    "bfloat16",
    "bf16-mixed",
    "amp-bf16",
    "float16",
    "fp16-mixed",
    "amp-fp16",
    "float32",
    "float8",
    "amp-fp8",
    "fp8-tensorwise",
    "fp8-blockwise",
    "fp4",
]


@option_group("Software")
class SoftwareOptions(TypedDict, total=False):
    """What is left out follows the stack's default."""

    stack: Annotated[StackSpelling | None, "The training framework. Default: isocost."]
    precision: Annotated[
        PrecisionSpelling | None, "The matmuls' format. Default: bf16 where native."
    ]
    compiled: Annotated[bool | None, "Whether torch.compile is used."]
    flash_attention: Annotated[bool | None, "Whether attention is one fused kernel."]
    attention_kernel: Annotated[
        KernelSpelling | None, "The generation of fused attention. Default: the stack's usual."
    ]
    sequence_parallel: Annotated[bool | None, "Whether tensor parallelism also splits the norms."]
    tp_overlap: Annotated[bool | None, "Whether tensor-parallel traffic runs beside the matmuls."]
    master_weights: Annotated[bool | None, "Whether weights and optimizer state are kept in fp32."]
    loss_chunks: Annotated[int | None, "Checkpointed pieces that the logits are computed in."]
    optimizer: Annotated[Literal[OptimizerName, "adam"] | None, "The optimizer. Default: adamw."]
    balanced_routing: Annotated[
        bool | None,
        "Whether every expert is forced to get as many tokens, as benchmarks do. Default: no, but "
        "yes in a speed table's rows on any stack but isocost.",
    ]


@option_group("Hardware")
class _NetworkOptions(TypedDict, total=False):
    gpus_per_node: Annotated[int | None, "GPUs joined by the fast link. Default: the GPU's usual."]
    internode_gbps_per_node: Annotated[
        float | None, "A node's network rate in gigabits a second. Default: the GPU's usual."
    ]


@option_group("Hardware")
class _CatalogueOptions(TypedDict, total=False):
    gpu_file: Annotated[FilePath | None, "TOML that adds GPUs or changes prices."]


@option_group("Hardware")
class _MachineOptions(_NetworkOptions, _CatalogueOptions, total=False):
    profile: Annotated[ProfileSource | None, "A file from `calibrate`."]


@option_group("Hardware")
class _RentalOptions(TypedDict, total=False):
    gpu: Annotated[str | None, _GPU_HELP]
    gpus: Annotated[int | None, "GPUs in all. Default: what the layout needs, or one."]
    price: Annotated[Quantity | None, "Dollars a GPU-hour. Default: the catalogue's."]


class HardwareOptions(_RentalOptions, _MachineOptions, total=False):
    """Which GPUs, how many, at what price and how joined."""


class SettingOptions(SoftwareOptions, _NetworkOptions, total=False):
    """Those that are also columns of a speed table."""


class ClusterOptions(SettingOptions, _MachineOptions, total=False):
    """All that describes a cluster but its GPU."""


@option_group("Hardware")
class UncalibratedOptions(SettingOptions, _CatalogueOptions, total=False):
    gpu: Annotated[str | Gpu | None, _GPU_HELP]


class SetupOptions(ClusterOptions, UncalibratedOptions, total=False):
    """Everything that `make_setup` takes."""


@dataclass(frozen=True)
class Setup:
    """What a search over many models and layouts holds fixed."""

    gpu: Gpu
    runtime: Runtime
    optimizer: OptimizerName = "adamw"
    profile: Profile | None = None
    network_is_stated: bool = False
    balanced_routing: bool = False

    def group_spreads(self) -> dict[str, np.ndarray]:
        return group_spreads(self.gpu, self.runtime, self.network_is_stated)

    @property
    def stack_group(self) -> str:
        return list(self.group_spreads())[-2]

    @cached_property
    def _posterior(self) -> tuple[np.ndarray, np.ndarray]:
        """Mean and covariance of the log factors."""
        spreads = self.group_spreads()
        mean, covariance = np.zeros(len(FACTORS)), np.zeros((len(FACTORS),) * 2)
        if self.profile:
            mean, covariance = self.profile.summed(list(spreads))
            spreads = {k: v for k, v in spreads.items() if k not in self.profile.log_factors}
        return mean, covariance + sum(np.diag(spread**2) for spread in spreads.values())

    def throughput(self, constants: Constants) -> EffectiveThroughput:
        """With no profile applied."""
        return effective_throughput(
            self.gpu,
            self.runtime,
            constants,
            self.optimizer,
            balanced_routing=self.balanced_routing,
        )

    @cached_property
    def rates(self) -> EffectiveThroughput:
        """With the fitted constants, or those of a profile that bears on this setup."""
        groups, profile = self.group_spreads(), self.profile
        if profile is None or not groups.keys() & profile.log_factors.keys():
            rates = self.throughput(fitted().constants)
        else:
            rates = self.throughput(profile.constants_for(self.runtime)).slowed(self._posterior[0])
            rates = replace(rates, memory_factor=profile.memory_factors.get(self.stack_group, 1.0))
        if self._stack_has_timed_mixtures or self.gpu.family == "cpu":
            return rates
        return replace(rates, expert_slowdown=rates.constants["untimed_experts"])

    @property
    def _timed_mixtures(self) -> list[tuple[str, MixtureRanges]]:
        own = self.profile.mixtures if self.profile and self.is_calibrated else {}
        return [*fitted().mixtures.items(), *own.items()]

    @property
    def _stack_has_timed_mixtures(self) -> bool:
        return self.runtime.traits.measured_as in dict(self._timed_mixtures)

    def log_sd(self, work: Workload, layout: LayoutArrays) -> Numbers:
        """Standard deviation of the log speed of a new real run of each configuration.

        sqrt(sᵀ Σ s + scatter²), for the sensitivities s to log factors whose covariance is Σ.
        """
        sensitivity = sensitivities(work, layout, self.rates)
        systematic = np.abs((sensitivity @ self._posterior[1] * sensitivity).sum(axis=1))
        scatter = self.profile.scatter if self.profile and self.is_calibrated else 1
        between_runs = scatter_variance(work, sensitivity, self.rates.constants)
        unmeasured = np.hypot(self._beyond(work, layout), work.irregular_log_sd)
        return np.sqrt(systematic + scatter**2 * between_runs + unmeasured**2)

    def _beyond(self, work: Workload, layout: LayoutArrays) -> Numbers:
        """The standard deviation that a mixture adds where it is unlike any that was measured."""
        if not np.any(work.experts > 1):
            return 0.0
        return extrapolation_log_sd(
            work,
            place(work, layout, self.rates),
            [ranges for _, ranges in self._timed_mixtures],
            stack_is_measured=self._stack_has_timed_mixtures and self._prices_experts_fully,
        )

    @property
    def _prices_experts_fully(self) -> bool:
        return self.rates.constants["stack_details"] > 0

    @property
    def is_calibrated(self) -> bool:
        return self.profile is not None and self.gpu.name in self.profile.gpus

    def software_options(self) -> dict[str, Any]:
        """The value of each of `SoftwareOptions`."""
        values = vars(self.runtime) | vars(self)
        values["loss_chunks"] = priced_loss_chunks(self.runtime)
        return {name: values[name] for name in SoftwareOptions.__annotations__}

    def describe(self) -> Diagnostic:
        software = describe_software(self.runtime, self.optimizer)
        return messages.gpu_under_software(self.gpu.name, software)

    def evidence(self) -> Diagnostic:
        """What the speed rests on."""
        if self.profile and self.is_calibrated:
            same_software = list(self.group_spreads())[-1] in self.profile.log_factors
            return messages.speed_is_calibrated(self.profile.rows, same_software)
        gpu = self.gpu
        if gpu.family == "tpu":
            return tpu_speed_assumes_jax()
        return messages.speed_is_uncalibrated(gpu.name, gpu.peak_known, gpu.name in fitted().gpus)

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        """For any answer that rests on this setup."""
        if self.gpu.family == "tpu" and not self.is_calibrated:
            return (speed_from_tpu_datasheet(self.gpu.name), *self._profile_warnings())
        return self._profile_warnings()

    def has_timed(self, is_mixture: Numbers) -> Numbers:
        """Whether the profile timed such models. Dense runs say little of how experts will run."""
        has_mixtures = bool(self.profile and self.profile.mixtures)
        return self.is_calibrated & (has_mixtures | np.logical_not(is_mixture))

    def warnings_for(self, shape: Shape) -> tuple[Diagnostic, ...]:
        """For an answer that holds this model's speed, beside `warnings`."""
        if shape.experts > 1 and not self._prices_experts_fully:
            return (*shape.speed_warnings, messages.profile_predates_mixtures())
        return shape.speed_warnings

    def _profile_warnings(self) -> tuple[Diagnostic, ...]:
        if self.profile is None:
            return ()
        if self.is_calibrated:
            return self.profile.restored_warnings()
        return (messages.profile_of_other_gpus(self.profile.gpus, self.gpu.name),)


def describe_software(runtime: Runtime, optimizer: str) -> Diagnostic:
    return messages.training_software(
        stack=runtime.stack,
        precision=runtime.precision,
        compiled=bool(runtime.compiled) if runtime.traits.kernels == "pytorch" else None,
        flash_attention=bool(runtime.flash_attention),
        attention_kernel=runtime.attention_kernel,
        master_weights=bool(runtime.master_weights),
        loss_chunks=priced_loss_chunks(runtime),
        optimizer=optimizer,
    )


def usual_stack(shape: Shape, profile: ProfileSource | None) -> StackName | None:
    """For a mixture, that of the published ones, unless the profile timed some on its own.

    Our own trainer has no recurrent layers either. None leaves it to the profile or the default.
    """
    if shape.experts == 1 and not shape.recurrent_layers:
        return None
    if profile is not None and (measured := load_profile(profile)).mixtures:
        has_one = all("stack" in it for it in measured.settings.values())
        return None if has_one else parse_choice("stack", min(measured.mixtures))
    return "megatron-core"


def _on_cluster(gpu: Gpu, gpus_per_node: int | None, gigabits: float | None) -> Gpu:
    if gpus_per_node is not None:
        gpu = replace(gpu, gpus_per_node=parse_count(gpus_per_node, "gpus_per_node"))
    if gigabits is not None:
        node_gb_per_s = parse_quantity(gigabits, "internode_gbps_per_node") / BITS_PER_BYTE
        gpu = replace(gpu, network_gb_per_s=node_gb_per_s / gpu.gpus_per_node)
    return gpu


def _measured_settings(measured: dict[str, Any], stack: str | None) -> dict[str, Any]:
    """The software's settings do not carry over to another stack, though the cluster's do."""
    measured_on = measured.get("stack", DEFAULT_STACK)
    if stack is None or parse_choice("stack", stack) == parse_choice("stack", measured_on):
        return measured
    return {
        name: it for name, it in measured.items() if name not in SoftwareOptions.__annotations__
    }


def _check_same_device(gpu: Gpu, profile: Profile) -> None:
    for measured in profile.devices:
        if match_gpu(measured.name, [gpu]) and not gpu.has_rates_of(measured):
            raise messages.profile_has_other_rates(gpu.name)


def _software(
    gpu: Gpu, options: dict[str, Any], *, measured: bool
) -> tuple[Runtime, OptimizerName]:
    given = {
        name: parse_choice(name, it) if name in CHOICES else it for name, it in options.items()
    }
    optimizer = given.pop("optimizer", "adamw")
    given.pop("balanced_routing", None)
    if "loss_chunks" in given:
        given["loss_chunks"] = parse_count(given["loss_chunks"], "loss_chunks")
    if gpu.family == "tpu":
        given["stack"] = "jax"
    device = gpu.device()
    # Only our own trainer falls back to fp32, and speeds that name no stack may be anyone's.
    in_16_bits = (measured and "stack" not in given) or "fp32" not in gpu.tflops
    if in_16_bits and device.kind == "cuda" and not device.native_bf16:
        given.setdefault("precision", "fp16")
    runtime = resolve_runtime(Runtime(**given), device)
    gpu.peak_flops(runtime.number_format)  # Refuses a format that the GPU lacks.
    return runtime, optimizer


def make_setup(*, measured: bool = False, **options: Unpack[SetupOptions]) -> Setup:
    """What is left out is as the profile measured it, or else as `resolve` decides.

    `measured` says that the options describe a row of a speed table.
    """
    source, gpu = options.get("profile"), options.get("gpu")
    profile = None if source is None else load_profile(source)
    if gpu is None:
        if profile and len(profile.gpus) > 1:
            raise messages.profile_covers_several_gpus(profile.gpus)
        gpu = profile.gpus[0] if profile else DEFAULT_GPU
    if isinstance(gpu, str):
        gpu = find_gpu(gpu, options.get("gpu_file"), extra=profile.devices if profile else ())
    settings = without_none(pick(SettingOptions, options))
    if profile:
        _check_same_device(gpu, profile)
        settings = (
            _measured_settings(profile.settings.get(gpu.name, {}), settings.get("stack")) | settings
        )
    gpu = _on_cluster(gpu, settings.get("gpus_per_node"), settings.get("internode_gbps_per_node"))
    is_timed = measured or (profile is not None and gpu.name in profile.gpus)
    runtime, optimizer = _software(gpu, pick(SoftwareOptions, settings), measured=is_timed)
    # Published benchmarks force the balance, and our own trainer cannot.
    balanced = settings.get("balanced_routing", measured and runtime.stack != DEFAULT_STACK)
    return Setup(gpu, runtime, optimizer, profile, "internode_gbps_per_node" in settings, balanced)
