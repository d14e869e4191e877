"""IsoFLOP valleys: loss against size at one compute budget, and where it is lowest."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from isocost.laws.sample import Labels, Sample, labels, nearby_groups
from isocost.laws.tabulated import column
from isocost.results import EVIDENCE
from isocost.shapes.arrays import FloatArray

_SAME_BUDGET = 0.2
"""The widest spread of log compute within one budget: 10% either way."""
_FEWEST_SIZES = 3
_VALLEY_WALL = 1.12
"""Runs this far above the lowest are past the part that a parabola follows."""
_CLEAR_CURVE = 1.5
"""Standard errors by which the curvature must exceed zero."""
_LEAST_NOISE = 1e-3


@dataclass(frozen=True, kw_only=True)
class Valley:
    """Its bottom is None, and `flag` says why, where it does not lie among the sizes run."""

    budget: float
    runs: int
    params: float | None = None
    tokens: float | None = None
    loss: float | None = None
    flag: str | None = None
    log_params_sd: float = field(default=0.0, metadata=EVIDENCE)
    run_params: FloatArray = field(metadata=EVIDENCE)
    run_losses: FloatArray = field(metadata=EVIDENCE)
    parabola: tuple[float, ...] = field(metadata=EVIDENCE)
    """Log loss in log parameters, highest power first."""


def find_valleys(runs: pd.DataFrame, sample: Sample) -> list[Valley]:
    """A valley for each budget that has three sizes or more, in order of compute."""
    stated, flops = column(runs, "budget"), column(runs, "flops")
    if np.isnan(stated).all():
        compute = sample.flops if np.isnan(flops).any() else flops
        groups = _crowded_budgets(compute)
    else:
        compute = np.where(np.isnan(flops), stated, flops)
        groups = np.full(len(sample), -1)
        groups[stated > 0] = nearby_groups(stated[stated > 0], 0.02)
    nominal = compute if np.isnan(stated).all() else stated
    members = [np.flatnonzero(groups == group) for group in range(groups.max() + 1)]
    members = [rows for rows in members if len(set(sample.models[rows])) >= _FEWEST_SIZES]
    budgets = [float(np.median(nominal[rows])) for rows in members]
    lowest = [sample.log_loss[rows].min() for rows in members]
    slope = np.polyfit(np.log(budgets), lowest, 1)[0] if len(members) > 1 else 0.0
    valleys = []
    for budget, rows in zip(budgets, members, strict=True):
        # A run a little over its budget would otherwise pass for a better size.
        excess = np.log(compute[rows] / np.median(compute[rows]))
        levelled = sample.loss[rows] * np.exp(-slope * excess)
        valleys.append(_valley(budget, Sample(sample.take(rows).runs, levelled)))
    return sorted(valleys, key=lambda valley: valley.budget)


def _crowded_budgets(compute: FloatArray) -> Labels:
    """Take the most crowded window of compute as a budget, then the next. The rest get -1."""
    order = np.argsort(compute)
    groups, logs = np.full(len(compute), -1), np.log(compute[order])
    while len(logs):
        ends = np.searchsorted(logs, logs + _SAME_BUDGET, side="right")
        crowd = ends - np.arange(len(logs))
        first = np.argmax(crowd - (logs[ends - 1] - logs))
        if crowd[first] < _FEWEST_SIZES:
            break
        taken = slice(first, ends[first])
        groups[order[taken]] = groups.max() + 1
        order, logs = np.delete(order, taken), np.delete(logs, taken)
    return groups


def _valley(budget: float, sample: Sample) -> Valley:
    fifth = np.sort(sample.loss)[:5][-1]
    near = sample.loss <= max(_VALLEY_WALL * sample.loss.min(), fifth)
    if labels(sample.runs["params"][near]).max() + 1 < _FEWEST_SIZES:
        near[:] = True
    size, log_loss = np.log(sample.runs["params"][near]), sample.log_loss[near]
    design = np.vander(size - size.mean(), 3)
    inverse = np.linalg.pinv(design)
    a, b, c = parabola = inverse @ log_loss
    empty = Valley(
        budget=budget,
        runs=len(sample),
        run_params=sample.runs["params"],
        run_losses=sample.loss,
        parabola=(a, b - 2 * a * size.mean(), c - b * size.mean() + a * size.mean() ** 2),
    )
    bottom = size.mean() - b / (2 * a) if a > 1e-9 else np.nan
    if not size.min() < bottom < size.max():
        side = "larger" if size[log_loss.argmin()] > size.mean() else "smaller"
        return replace(empty, flag=f"no inner minimum; add {side} models")
    misses = log_loss - design @ parabola
    noise = np.sqrt(misses @ misses / (len(size) - 3)) if len(size) > 3 else 3 * _LEAST_NOISE
    noise = max(noise, _LEAST_NOISE)
    if a < _CLEAR_CURVE * noise * np.linalg.norm(inverse[0]):
        return replace(empty, flag="too flat for its noise; add sizes further apart")
    pull = np.array([b / (2 * a**2), -1 / (2 * a), 0]) @ inverse
    log_tokens = np.polyval(np.polyfit(size, np.log(sample.runs["tokens"][near]), 1), bottom)
    return replace(
        empty,
        params=float(np.exp(bottom)),
        tokens=float(np.exp(log_tokens)),
        loss=float(np.exp(c - b**2 / (4 * a))),
        log_params_sd=float(noise * np.linalg.norm(pull)),
    )
