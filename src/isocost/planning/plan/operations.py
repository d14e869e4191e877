"""The hours that a run spends not training: start-up, evaluation, checkpoints and failures."""

from dataclasses import dataclass

import numpy as np

from isocost.hardware.catalogue import Gpu
from isocost.hardware.columns import Numbers
from isocost.units import SECONDS_PER_HOUR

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


@dataclass(frozen=True, kw_only=True)
class Operations:
    """Shares are of the steady training time."""

    start_up_hours: Numbers
    checkpoint_hours_apart: Numbers
    checkpoint_share: Numbers
    interruptions_per_hour: Numbers
    interruption_share: Numbers

    @property
    def slowdown(self) -> Numbers:
        return 1 + EVALUATION_SHARE + self.checkpoint_share + self.interruption_share


def operations(
    params: Numbers, gpus: Numbers, gpu: Gpu, spot_node_hours: float | None = None
) -> Operations:
    """Checkpoints come at Young's interval, and the time lost to failures is Daly's formula."""
    nodes = np.ceil(gpus / gpu.gpus_per_node)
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
    return Operations(
        start_up_hours=start_up_hours,
        checkpoint_hours_apart=apart,
        checkpoint_share=save_hours / apart,
        interruptions_per_hour=rate,
        interruption_share=working * (stretch - 1),
    )
