"""The speed model's constants: what each means, what was expected of it, and its fitted value."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

FITTED_FILE = Path(__file__).with_name("constants.json")


class Prior(NamedTuple):
    expected: float
    log_sd: float
    meaning: str


PRIORS = {
    # Matmuls
    "sustained": Prior(0.95, 0.04, "rate of a long run over that of the best short burst"),
    "throttled": Prior(0.9, 0.05, "further share left to GPUs that run at their power limit"),
    "narrow_format": Prior(0.9, 0.04, "share of its doubled peak that each halving of bits keeps"),
    "ramp_depth": Prior(100, 0.7, "inner size that filling and writing out a tile is worth"),
    "wave_waste": Prior(0.5, 0.5, "share of the last wave's idle tiles that is paid for"),
    "misaligned": Prior(0.5, 0.5, "extra time when a size is not a multiple of 8"),
    "kernel_us": Prior(4, 0.4, "microseconds of fixed cost in a kernel"),
    "redone_matmuls": Prior(0.85, 0.1, "share that PyTorch recomputes, as it can skip the last"),
    # Attention, as a share of the best matmul's rate over causal model FLOPs
    "flash_ampere": Prior(0.62, 0.1, "FlashAttention 2 before Hopper"),
    "flash_hopper": Prior(0.38, 0.1, "FlashAttention 2, which does not use Hopper's instructions"),
    "flash_early": Prior(0.35, 0.3, "the older kernels found in published eager FSDP runs"),
    "flash_vendor": Prior(0.6, 0.1, "cuDNN attention or FlashAttention 3"),
    "small_head": Prior(0.15, 0.7, "extra attention time at head size 64 over 128"),
    "ramp_keys": Prior(128, 0.6, "keys that the diagonal block and a tile's start are worth"),
    "score_bytes": Prior(30, 0.3, "bytes moved for each score by plain attention"),
    # Memory-bound work
    "fused_passes": Prior(1.3, 0.25, "traffic of compiled or hand-fused code over the least"),
    "eager_passes": Prior(2, 0.3, "traffic of eager code whose every operation is one kernel"),
    "composed_passes": Prior(3, 0.4, "further traffic of eager RMSNorm and rotary positions"),
    "fused_logit_bytes": Prior(12, 0.4, "bytes moved for each logit by a fused loss"),
    "eager_logit_bytes": Prior(35, 0.4, "bytes moved for each logit by an eager loss"),
    "cast_bytes": Prior(6, 0.5, "bytes moved to scale and cast a number for fp8 or fp4"),
    "rowwise_casts": Prior(2, 0.5, "cost of fp8 casts with a scale for each row, over one scale"),
    "routing_bytes": Prior(30, 0.5, "bytes moved to sort a number to its expert and back"),
    # The host
    "host_ms": Prior(1.2, 0.4, "milliseconds to launch a layer, forward and backward"),
    "host_collective_ms": Prior(0.8, 0.5, "more for tensor parallelism, and for sharded weights"),
    "host_routing_ms": Prior(3, 0.5, "more for a layer of experts"),
    "nanotron_host": Prior(1.5, 0.7, "host time in the nanotron sweep, over the usual"),
    # Communication
    "link_share": Prior(0.75, 0.15, "share of the link's rate that a collective reaches"),
    "network_share": Prior(0.7, 0.25, "share of the network's rate that a collective reaches"),
    "link_us": Prior(2, 0.5, "microseconds for each hop of a collective inside a node"),
    "network_us": Prior(10, 0.7, "microseconds for each hop between nodes"),
    "contention": Prior(0.15, 0.6, "share of overlapped traffic's time that compute still loses"),
    "tp_exposed": Prior(0.5, 0.3, "share of tensor-parallel traffic left exposed by overlap"),
    "ring_waste": Prior(0.08, 0.7, "attention time that PyTorch's ring adds as it doubles"),
    "deepspeed_gather": Prior(0.3, 1, "share of the network's rate that DeepSpeed's ZeRO-3 gets"),
    "nanotron_network": Prior(0.5, 1, "network speed in the nanotron sweep, over the usual"),
    "handoff_ms": Prior(0.5, 1, "milliseconds that pipeline stages lose at each hand-off"),
    "straggling": Prior(0.008, 0.6, "time lost to the slowest GPU, for each doubling of GPUs"),
}

Constants = dict[str, float]


class Fitted(NamedTuple):
    constants: Constants
    gpus: list[str]
    """The GPUs, and below them the stacks, that the measurements covered."""
    stacks: list[str]


@cache
def fitted() -> Fitted:
    """What scripts/fit_hardware.py found."""
    return Fitted(**json.loads(FITTED_FILE.read_text()))
