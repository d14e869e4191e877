"""The speed model's constants, and a GPU and its software reduced to effective throughputs.

Each constant has a log-normal prior here, and its fitted value in constants.json.
"""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from isocost.config.run_config import AUTO, Runtime
from isocost.config.stacks import NumberFormat, OptimizerName
from isocost.hardware.catalogue import Gpu
from isocost.shapes.arrays import Numbers

FITTED_FILE = Path(__file__).with_name("constants.json")


class Prior(NamedTuple):
    expected: float
    log_sd: float
    meaning: str
    absent: float | None = None
    """The value that takes its term out of the model, for a profile saved before it was added."""


# A log_sd of 0 keeps a constant out of the least-squares fit, as no published run measures it.
EXPERT_PRIORS = {
    "routing_bytes": Prior(30, 0.5, "bytes moved to sort a number to its expert and back"),
    "expert_us": Prior(20, 0.7, "microseconds that a GPU loses to each of its experts' kernels", 0),
    "narrow_experts": Prior(2, 0.5, "growth of an expert's fixed costs when it is cast to fp8", 1),
    "expert_matmuls": Prior(1.1, 0.1, "time of a grouped matmul over that of a batched one", 1),
    "padded_experts": Prior(1.5, 0.4, "cost of experts' casts where fp8 pads and transposes", 1),
    "routing_sync_ms": Prior(1, 0.7, "milliseconds idle while the host reads the token counts", 0),
    "host_routing_ms": Prior(3, 0.5, "more milliseconds to launch a layer of experts"),
    "host_expert_ms": Prior(0.08, 0.7, "more for each expert that has kernels of its own", 0),
    "ep_exposed": Prior(0.6, 0.4, "share of expert-parallel traffic left exposed by overlap", 1),
    "load_spread": Prior(0.2, 0, "standard deviation of an expert's tokens, over their mean", 0),
    "untimed_experts": Prior(1, 0, "their matmuls and sorting on a stack with no timed mixture", 1),
    "stack_details": Prior(1, 0, "1 follows how each stack lays out experts and stages", 0),
}
PRIORS = {
    # Matmuls
    "sustained": Prior(0.95, 0.04, "rate of a long run over that of the best short burst"),
    "throttled": Prior(0.9, 0.05, "further share left to GPUs that run at their power limit"),
    "narrow_format": Prior(0.93, 0.04, "share of its doubled peak that each halving of bits keeps"),
    "ultra_power": Prior(1.03, 0.05, "gain in sustained rate at Blackwell Ultra's power limit", 1),
    "ramp_depth": Prior(100, 0.7, "inner size that filling and writing out a tile is worth"),
    "narrow_ramp": Prior(1.5, 0.3, "growth of that size with each halving of bits", 1),
    "wave_waste": Prior(0.5, 0.5, "share of the last wave's idle tiles that is paid for"),
    "misaligned": Prior(0.5, 0.5, "extra time when a size is not a multiple of 8"),
    "kernel_us": Prior(4, 0.4, "microseconds of fixed cost in a kernel"),
    "redone_matmuls": Prior(0.85, 0.1, "share that PyTorch recomputes, as it can skip the last"),
    "redone_attention": Prior(0.5, 0.6, "share of fused attention in Megatron's selective kind", 1),
    "spared_layers": Prior(0.8, 0.15, "share of the layers with room that are not recomputed", 0),
    # Attention, as a share of the best matmul's rate over causal model FLOPs
    "flash_ampere": Prior(0.58, 0.1, "FlashAttention 2 before Hopper"),
    "flash_hopper": Prior(0.38, 0.1, "FlashAttention 2, which does not use Hopper's instructions"),
    "flash_first": Prior(0.5, 0.2, "FlashAttention 1 over FlashAttention 2", 0.55),
    "flash_vendor": Prior(0.6, 0.1, "cuDNN attention or FlashAttention 3"),
    "flash_blackwell": Prior(0.85, 0.15, "the maker's kernel on Blackwell, over Hopper's", 0.85),
    "flash_ultra": Prior(1.05, 0.15, "the same on Blackwell Ultra, with its faster softmax", 1),
    "flash_cdna": Prior(1.4, 0.25, "AMD's own kernel over a portable FlashAttention 2", 1),
    "small_head": Prior(0.15, 0.7, "extra attention time at head size 64 over 128"),
    "ramp_keys": Prior(128, 0.6, "keys that the diagonal block and a tile's start are worth"),
    "score_bytes": Prior(30, 0.3, "bytes moved for each score by plain attention"),
    # Memory-bound work
    "fused_passes": Prior(1.3, 0.25, "traffic of compiled or hand-fused code over the least"),
    "eager_passes": Prior(2, 0.3, "traffic of eager code whose every operation is one kernel"),
    "composed_passes": Prior(3, 0.4, "further traffic of eager RMSNorm and rotary positions"),
    "left_unfused": Prior(0.3, 0.5, "share of eager's extra traffic that hand-fused code keeps", 0),
    "fused_logit_bytes": Prior(12, 0.4, "bytes moved for each logit by a fused loss"),
    "eager_logit_bytes": Prior(35, 0.4, "bytes moved for each logit by an eager loss"),
    "cast_bytes": Prior(6, 0.5, "bytes moved to scale and cast a number for fp8 or fp4"),
    "rowwise_casts": Prior(2, 0.5, "cost of fp8 casts with a scale for each row, over one scale"),
    "fused_casts": Prior(0.5, 0.5, "cost of the casts that the maker's kernels fuse", 1),
    "block_casts": Prior(1.5, 0.4, "cost of casts with a scale for each block, over one scale", 1),
    "fp4_casts": Prior(1.5, 0.4, "further cost of fp4's rotation and stochastic rounding", 1),
    # The host
    "host_ms": Prior(1.2, 0.4, "milliseconds to launch a layer, forward and backward"),
    "host_collective_ms": Prior(0.8, 0.5, "more for tensor parallelism, and for sharded weights"),
    "vendor_host": Prior(0.8, 0.4, "host time under the maker's kernels, which graph layers", 1),
    # Communication
    "link_share": Prior(0.75, 0.15, "share of the link's rate that a collective reaches"),
    "network_share": Prior(0.7, 0.25, "share of the network's rate that a collective reaches"),
    "link_us": Prior(2, 0.5, "microseconds for each hop of a collective inside a node"),
    "network_us": Prior(10, 0.7, "microseconds for each hop between nodes"),
    "contention": Prior(0.15, 0.6, "share of overlapped traffic's time that compute still loses"),
    "tp_exposed": Prior(0.5, 0.3, "share of tensor-parallel traffic left exposed by overlap"),
    "narrow_gathers": Prior(0.8, 0.12, "tensor-parallel traffic when inputs are sent in fp8", 1),
    "redone_gathers": Prior(0.5, 0.3, "passes of it that PyTorch's selective kind repeats", 0),
    "ring_waste": Prior(0.08, 0.7, "attention time that PyTorch's ring adds as it doubles"),
    "gather_share": Prior(0.9, 0.1, "share of a collective's rate that ZeRO-3 gets over nodes", 1),
    "long_ring": Prior(3, 0.8, "most extra time of a layer's gather over very many GPUs", 0),
    "long_ring_gpus": Prior(512, 0.4, "GPUs in the ring at which half of that is paid", 512),
    "unfetched": Prior(0.85, 0.1, "share of a gather exposed when no whole layer is prefetched", 0),
    "handoff_exposed": Prior(0.5, 0.5, "share of pipeline hand-offs left exposed by overlap", 1),
    "handoff_ms": Prior(0.5, 1, "milliseconds that pipeline stages lose at each hand-off"),
    "straggling": Prior(0.008, 0.6, "time lost to the slowest GPU, for each doubling of GPUs"),
    **EXPERT_PRIORS,
}

SCATTER = {"compute_scatter": 0.05, "traffic_scatter": 0.1, "expert_scatter": 0.09}
"""Standard deviations of log speed about a calibrated model. They are kept with the constants."""

Constants = dict[str, float]
MixtureRanges = dict[str, tuple[float, float]]
"""The least and greatest of each size of a layer of experts, over some measured runs."""


FACTORS = ("overall", "matmul", "attention", "memory", "overhead", "link", "network")
"""The ways in which one machine and its software differ from the model's idea of them."""

_STREAMING_SHARE = 0.85
"""Share of the datasheet's memory bandwidth that a plain copy reaches."""
_POWER_LIMITED = ("hopper", "blackwell", "blackwell-ultra")
_FROM_HOPPER = ("hopper", "blackwell", "blackwell-ultra")
_MOST_DEEP_EP = 160
_HALVINGS: dict[NumberFormat, int] = {"fp8": 1, "fp4": 2}
GPU_TILE, _CPU_TILE = 128, 8
# From timing our own trainer on one core of an AMD EPYC. Its 16-bit kernels take longer to start.
_CPU_KERNEL_SECONDS = {4: 4e-6, 2: 12e-6}
_CPU_CACHE_GAIN = 4.5


class Fitted(NamedTuple):
    constants: Constants
    gpus: list[str]
    """The GPUs, and below them the stacks, that the measurements covered."""
    stacks: list[str]
    mixtures: dict[str, MixtureRanges]
    """For each stack on which mixtures were measured."""


@cache
def fitted() -> Fitted:
    """What scripts/fit_hardware.py found."""
    return Fitted(**json.loads(FITTED_FILE.read_text()))


@dataclass(frozen=True, kw_only=True)
class EffectiveThroughput:
    """See `PRIORS` and `Runtime` for the fields named after theirs."""

    slowdown: Numbers
    matmul_flops: Numbers
    """Sustained FLOP/s of a large matmul in the blocks."""
    head_flops: Numbers
    """The same for the output head, which stays in 16 bits or more."""
    attention_flops: Numbers
    memory_bytes_per_s: Numbers
    cache_gain: Numbers
    """How much faster a layer's activations move than weights and logits do."""
    kernel_seconds: Numbers
    host_scale: Numbers
    """Seconds for each millisecond of the host constants."""
    most_graphed_params: Numbers
    link_bytes_per_s: Numbers
    network_bytes_per_s: Numbers
    link_seconds: Numbers
    network_seconds: Numbers
    gpus_per_node: Numbers
    sms: Numbers
    tile: Numbers

    number_bytes: Numbers
    gradient_bytes: Numbers
    eager: Numbers
    unfused: Numbers
    """Share of eager code's extra memory traffic that is paid."""
    ramp_depth: Numbers
    hand_fused: Numbers
    keeps_intermediates: Numbers
    """The gate and the loss are composed of plain operations, each of which keeps its input."""
    prefetches_layers: Numbers
    vendor_kernels: Numbers
    flash_attention: Numbers
    sequence_parallel: Numbers
    master_weights: Numbers
    loss_chunks: Numbers
    remakes_logits: Numbers
    most_logits: Numbers
    splits_vocab: Numbers
    own_trainer: Numbers
    muon: Numbers
    uneven_stages: Numbers
    pads_stages: Numbers
    overlaps_gradients: Numbers
    cast_bytes: Numbers
    expert_cast_bytes: Numbers
    spared_input_bytes: Numbers
    """Of each number that enters a matmul, those not kept for the backward pass."""
    tp_exposed: Numbers
    ep_exposed: Numbers
    load_spread: Numbers
    loops_experts: Numbers
    """Times over that each expert pays its fixed costs. One grouped kernel pays none."""
    wide_experts: Numbers
    """Experts stay in 16 bits when the other matmuls are narrower."""
    most_deduplicated_ep: Numbers
    """Up to this, a token crosses to a node once, and not once for each of its experts there."""
    expert_slowdown: Numbers = 1.0
    """Of the experts' matmuls and sorting. See `untimed_experts`."""
    handoff_exposed: Numbers
    unfetched: Numbers
    memory_factor: Numbers = 1.0
    """Peak memory as a profile measured it, over the model's."""
    constants: Constants

    @property
    def pytorch_kernels(self) -> Numbers:
        return np.logical_not(self.hand_fused | self.vendor_kernels)

    @property
    def activation_bytes_per_s(self) -> Numbers:
        return self.memory_bytes_per_s * self.cache_gain

    def slowed(self, log_factors: Numbers) -> "EffectiveThroughput":
        """With the time of each of FACTORS, along the first axis, multiplied by e to that power."""
        overall, matmul, attention, memory, overhead, link, network = np.exp(log_factors)
        return replace(
            self,
            slowdown=self.slowdown * overall,
            matmul_flops=self.matmul_flops / matmul,
            head_flops=self.head_flops / matmul,
            attention_flops=self.attention_flops / attention,
            memory_bytes_per_s=self.memory_bytes_per_s / memory,
            kernel_seconds=self.kernel_seconds * overhead,
            host_scale=self.host_scale * overhead,
            link_bytes_per_s=self.link_bytes_per_s / link,
            link_seconds=self.link_seconds * link,
            network_bytes_per_s=self.network_bytes_per_s / network,
            network_seconds=self.network_seconds * network,
        )


def _matmul_flops(gpu: Gpu, number_format: NumberFormat, constants: Constants) -> float:
    share = gpu.best_matmul * constants["sustained"]
    if gpu.family in _POWER_LIMITED:
        share *= constants["throttled"]
    if gpu.family == "blackwell-ultra":
        share *= constants["ultra_power"]
    share *= constants["narrow_format"] ** _HALVINGS.get(number_format, 0)
    return gpu.peak_flops(number_format) * share


def _attention_share(gpu: Gpu, runtime: Runtime, constants: Constants) -> float:
    """Fused attention's share of the peak, which depends on how old a kernel is for its GPU."""
    stack, portable, vendor = runtime.traits, constants["flash_hopper"], constants["flash_vendor"]
    flash2, tuned = {
        "ampere": (constants["flash_ampere"],) * 2,
        "pcie": (constants["flash_ampere"],) * 2,
        "hopper": (portable, vendor),
        "blackwell": (0.8 * portable, constants["flash_blackwell"] * vendor),
        "blackwell-ultra": (0.8 * portable, constants["flash_ultra"] * vendor),
        "cdna": (portable, constants["flash_cdna"] * portable),
    }.get(gpu.family, (portable, portable))
    usual = {"pytorch": flash2, "fused": (flash2 * tuned) ** 0.5, "vendor": tuned}
    shares = {
        "usual": usual["fused" if stack.asks_for_cudnn else stack.kernels],
        "flash1": constants["flash_first"] * flash2,
        "flash2": flash2,
        "vendor": tuned,
    }
    return gpu.best_matmul * shares[runtime.attention_kernel]


def _cast_bytes(runtime: Runtime, constants: Constants) -> float:
    scaling = {
        "fp8": 1.0,
        "fp8-rowwise": constants["rowwise_casts"],
        "mxfp8": constants["block_casts"],
        "nvfp4": constants["block_casts"] * constants["fp4_casts"],
    }.get(runtime.precision, 0.0)
    fusion = constants["fused_casts"] if runtime.traits.kernels == "vendor" else 1.0
    return constants["cast_bytes"] * scaling * fusion


def priced_loss_chunks(runtime: Runtime) -> int:
    """A search over many models leaves them open, and prices one."""
    return 1 if runtime.loss_chunks == AUTO else runtime.loss_chunks


def effective_throughput(
    gpu: Gpu,
    runtime: Runtime,
    constants: Constants,
    optimizer: OptimizerName = "adamw",
    *,
    balanced_routing: bool = False,
) -> EffectiveThroughput:
    stack, on_cpu = runtime.traits, gpu.family == "cpu"
    halvings = _HALVINGS.get(runtime.number_format, 0)
    wide_format = "bf16" if halvings else runtime.number_format
    number_bytes = 4 if "32" in wide_format else 2
    gradient_bytes = number_bytes
    if runtime.master_weights:
        gradient_bytes = max(number_bytes, stack.gradient_bytes)
    # A scale for each row is known only once the whole row has been gathered.
    sends_narrow = halvings and runtime.precision != "fp8-rowwise"
    gathered = constants["narrow_gathers"] if sends_narrow else 1.0
    host = constants["vendor_host"] if stack.kernels == "vendor" else 1.0
    by_stack = constants["stack_details"] > 0
    # PyTorch's grouped matmul takes 16 bits, and loops over the experts on other GPUs.
    wide_experts = by_stack and stack.kernels == "pytorch"
    is_grouped = (wide_experts and gpu.family in _FROM_HOPPER) or gpu.family == "tpu"
    has_deep_ep = stack.overlaps_experts and gpu.family in _FROM_HOPPER
    expert_casts = constants["narrow_experts"] if halvings and not wide_experts else 1.0
    padding = constants["padded_experts"] if gpu.family == "hopper" else 1.0
    cast_bytes, own_trainer = _cast_bytes(runtime, constants), stack.name == "isocost"
    remakes = own_trainer and not runtime.is_eager
    return EffectiveThroughput(
        slowdown=1.0,
        matmul_flops=_matmul_flops(gpu, runtime.number_format, constants),
        head_flops=_matmul_flops(gpu, wide_format, constants),
        attention_flops=gpu.peak_flops(wide_format) * _attention_share(gpu, runtime, constants),
        memory_bytes_per_s=gpu.memory_gb_per_s * 1e9 * _STREAMING_SHARE,
        # A CPU widens each number to fp32 to work on it, so narrower numbers save it nothing.
        cache_gain=_CPU_CACHE_GAIN * number_bytes / 4 if on_cpu else 1.0,
        kernel_seconds=_CPU_KERNEL_SECONDS[number_bytes]
        if on_cpu
        else constants["kernel_us"] * 1e-6,
        host_scale=0.0 if on_cpu else host * 1e-3,
        most_graphed_params=stack.most_graphed_params if runtime.compiled else 0,
        link_bytes_per_s=gpu.link_gb_per_s * 1e9 * constants["link_share"],
        network_bytes_per_s=gpu.network_gb_per_s * 1e9 * constants["network_share"],
        link_seconds=constants["link_us"] * 1e-6,
        network_seconds=constants["network_us"] * 1e-6,
        gpus_per_node=gpu.gpus_per_node,
        sms=gpu.sms,
        tile=_CPU_TILE if on_cpu else GPU_TILE,
        number_bytes=number_bytes,
        gradient_bytes=gradient_bytes,
        eager=runtime.is_eager,
        unfused=constants["left_unfused"] if stack.kernels == "fused" else float(runtime.is_eager),
        ramp_depth=constants["ramp_depth"] * constants["narrow_ramp"] ** halvings,
        hand_fused=stack.kernels == "fused",
        keeps_intermediates=runtime.is_eager or not stack.fuses_gate_and_loss,
        prefetches_layers=stack.prefetches_layers,
        vendor_kernels=stack.kernels == "vendor",
        flash_attention=runtime.flash_attention,
        sequence_parallel=runtime.sequence_parallel,
        master_weights=runtime.master_weights and number_bytes == 2,
        loss_chunks=priced_loss_chunks(runtime),
        remakes_logits=priced_loss_chunks(runtime) > 1 and stack.most_logits == np.inf,
        most_logits=stack.most_logits,
        splits_vocab=stack.splits_vocab,
        own_trainer=own_trainer,
        muon=optimizer == "muon",
        uneven_stages=stack.uneven_stages,
        pads_stages=by_stack and stack.pads_stages,
        overlaps_gradients=stack.overlaps_gradients,
        cast_bytes=cast_bytes,
        expert_cast_bytes=0.0 if wide_experts else padding * cast_bytes,
        # Transformer Engine keeps the inputs of fp8 matmuls in one byte. Our blocks remake them.
        spared_input_bytes=bool(halvings) * ((stack.kernels == "vendor") + remakes * number_bytes),
        tp_exposed=gathered * (constants["tp_exposed"] if runtime.tp_overlap else 1.0),
        ep_exposed=constants["ep_exposed"] if stack.overlaps_experts else 1.0,
        load_spread=0.0 if balanced_routing else constants["load_spread"],
        loops_experts=0.0 if is_grouped else expert_casts,
        wide_experts=wide_experts,
        most_deduplicated_ep=has_deep_ep * _MOST_DEEP_EP if by_stack else np.inf,
        handoff_exposed=constants["handoff_exposed"] if stack.overlaps_handoffs else 1.0,
        unfetched=0.0 if stack.prefetches_layers else constants["unfetched"],
        constants=constants,
    )
