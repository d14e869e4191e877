"""Hopeful speeds for candidates whose layouts have not been searched, from those that have.

    speed = GPUs × the shape's speed on one GPU with endless memory × efficiency

The middle term holds all that a shape does to its kernels. The efficiency, which is what the layout
loses, is jagged: it drops where the layers or the batch do not divide. So it is taken from the best
of the nearest priced candidates, with a margin that grows with their distance.
"""

import numpy as np

from isocost.hardware.memory import usable_gb
from isocost.planning.search_space import Candidates, SearchSpace
from isocost.shapes.arrays import FloatArray, Numbers
from isocost.units import BYTES_PER_GB

_USUAL_EFFICIENCY = 0.8
_LEAST_EFFICIENCY = 0.02
# In log efficiency, with distances in doublings.
_MARGIN, _MARGIN_PER_DISTANCE, _LOCALITY = 0.015, 0.02, 0.2
_MIXTURE_MARGIN = 0.05
"""Added for a mixture, which is short of memory, so a little more may allow a faster layout."""
# Weights, gradients and optimizer state take 6 bytes at the very least, and 16 to 18 as a rule.
_BYTES_PER_PARAM, _SHARES_OF_SPEED = (6, 15, 20), (0, 0.1, 1)
_TIGHT_BYTES_PER_PARAM = (15, 60)
"""Within this range, a slightly smaller model may fit a much faster layout."""


def _bytes_per_param(space: SearchSpace, cluster: int, shape: Numbers, gpus: Numbers) -> FloatArray:
    """The memory of all the GPUs, shared out."""
    usable = usable_gb(space.clusters[cluster].gpu) * BYTES_PER_GB
    return np.asarray(gpus * usable / space.params[shape])


def _coordinates(
    space: SearchSpace, cluster: int, shape: Numbers, gpus: Numbers, batch: Numbers
) -> FloatArray:
    """(candidates, coordinates). Those that lie near each other have like layouts."""
    arrays, whole_gpus = space.arrays, gpus.astype(np.int64)
    layers = arrays.layers[shape]
    weighted = [
        (1.5, arrays.width[shape]),
        (0.7, layers),
        (0.2, np.gcd(layers.astype(np.int64), 16)),
        (1.0, arrays.experts[shape]),
        (1.5, arrays.ffn[shape] / arrays.width[shape]),
        (0.7, gpus),
        (4.0, np.clip(_bytes_per_param(space, cluster, shape, gpus), *_TIGHT_BYTES_PER_PARAM)),
        (0.15, whole_gpus // (whole_gpus & -whole_gpus)),
    ]
    if batch is not None:
        weighted.append((1.0, batch / gpus))
    return np.column_stack([weight * np.log2(sizes) for weight, sizes in weighted])


def _log_efficiencies(points: FloatArray, known: FloatArray, log_known: FloatArray) -> FloatArray:
    """max over j of (e_j − λ (d_j² − d²)), plus the margin, where d is the least distance d_j."""
    squares = np.square(known).sum(axis=1) - 2 * points @ known.T
    least = squares.min(axis=1)
    best = (log_known - _LOCALITY * squares).max(axis=1) + _LOCALITY * least
    distance = np.sqrt(np.maximum(least + np.square(points).sum(axis=1), 0))
    return np.asarray(best + _MARGIN + _MARGIN_PER_DISTANCE * distance)


def hopeful_speeds(
    space: SearchSpace,
    cluster: int,
    shape: Numbers,
    gpus: FloatArray,
    batch: FloatArray | None,
    priced: Candidates,
) -> FloatArray:
    """Tokens a second. `priced` are on the same cluster. With no `batch`, at the fastest one."""
    ideal = gpus * space.ideal_speeds(cluster, shape)
    room = _bytes_per_param(space, cluster, shape, gpus)
    ideal *= np.interp(room, _BYTES_PER_PARAM, _SHARES_OF_SPEED)
    if not priced.tokens_per_s.any():
        failed = _bytes_per_param(space, cluster, priced.shape, priced.gpus).max(initial=0)
        return _USUAL_EFFICIENCY * ideal * (room > failed)
    reached = priced.tokens_per_s / priced.gpus / space.ideal_speeds(cluster, priced.shape)
    known_batch = None if batch is None else priced.global_batch
    log_efficiency = _log_efficiencies(
        _coordinates(space, cluster, shape, gpus, batch),
        _coordinates(space, cluster, priced.shape, priced.gpus, known_batch),
        np.log(np.maximum(reached, _LEAST_EFFICIENCY)),
    )
    return ideal * np.exp(log_efficiency + _MIXTURE_MARGIN * space.is_mixture[shape])
