"""The envelope of training curves: which size has the lowest loss at each compute."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from isocost.laws.sample import Sample, nearby_groups
from isocost.shapes.arrays import FloatArray

_FEWEST_POINTS = 4
_GRID = 400
_SAME_SIZE = 0.1


@dataclass(frozen=True)
class Curve:
    name: str
    params: float
    flops: FloatArray
    loss: FloatArray


@dataclass(frozen=True)
class Reign:
    """The stretch of compute over which one size beats both a smaller and a larger one."""

    params: float
    flops: float
    """The middle of the stretch."""
    loss: float
    log_params_sd: float


def find_curves(points: pd.DataFrame, runs: pd.DataFrame, sample: Sample) -> list[Curve]:
    """The logged curves of the audited runs; or else their checkpoints, listed as runs."""
    if len(points) > points["run"].nunique():
        logged = points[points["loss"] > 0]
        place = pd.Index(runs["run"]).get_indexer(logged["run"])
        tokens, loss = (logged[name].to_numpy(float)[place >= 0] for name in ("tokens", "loss"))
        owners = place = place[place >= 0]
    else:
        place, owners = np.arange(len(sample)), sample.trunks
        tokens, loss = sample.runs["tokens"], sample.loss
    order = np.lexsort((tokens, owners))
    edges = np.flatnonzero(np.diff(owners[order], prepend=-1, append=-1))
    flops = (sample.flops / sample.runs["tokens"])[place] * tokens
    curves = []
    for first in np.flatnonzero(np.diff(edges) >= _FEWEST_POINTS):
        rows = order[edges[first] : edges[first + 1]]
        run = place[rows[-1]]
        name, params = str(runs["run"].iloc[run]), float(sample.runs["params"][run])
        curves.append(Curve(name, params, flops[rows], loss[rows]))
    return curves


def find_reigns(curves: list[Curve]) -> list[Reign]:
    """A size that wins only for want of a rival on one side tells nothing, and is left out."""
    if not curves:
        return []
    params = np.array([curve.params for curve in curves])
    sizes = nearby_groups(params, _SAME_SIZE)
    log_sizes = np.bincount(sizes, np.log(params)) / np.bincount(sizes)
    ends = np.log([curve.flops[[0, -1]] for curve in curves])
    grid = np.linspace(ends.min(), ends.max(), _GRID)
    best = np.full((len(log_sizes), _GRID), np.inf)
    for size, curve in zip(sizes, curves, strict=True):
        along = np.interp(grid, np.log(curve.flops), np.log(curve.loss), np.inf, np.inf)
        best[size] = np.minimum(best[size], along)
    winners, running = best.argmin(axis=0), np.isfinite(best)
    rank = np.arange(len(log_sizes))[:, None]
    flanked = (running & (rank < winners)).any(axis=0) & (running & (rank > winners)).any(axis=0)
    reigns = []
    for size in np.unique(winners[flanked]):
        won = np.flatnonzero(flanked & (winners == size))
        middle = won[len(won) // 2]
        # The true best size may be anywhere between the neighbours; a short reign says less.
        spacing = (log_sizes[size + 1] - log_sizes[size - 1]) / 2
        share = min(1.0, len(won) * (grid[1] - grid[0]) / (2 * spacing))
        winner, flops, loss = np.exp([log_sizes[size], grid[middle], best[size, middle]]).tolist()
        reigns.append(Reign(winner, flops, loss, float(max(spacing, 0.5) / np.sqrt(12 * share))))
    return reigns
