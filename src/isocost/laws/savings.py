"""How much compute one corpus, optimizer or architecture saves over another at equal loss."""

from dataclasses import dataclass, field, replace

import numpy as np

from isocost.estimate import Estimate
from isocost.laws.allocation import estimate_from
from isocost.laws.law import Law
from isocost.laws.points import Points
from isocost.results import EVIDENCE
from isocost.shapes.arrays import FloatArray
from isocost.shapes.flops import textbook_flops

_GROWTHS = np.geomspace(1e-5, 1e5, 61)
"""Multiples of a group's largest compute, over which its best loss is traced."""
_RATIOS = 15


@dataclass(frozen=True, kw_only=True)
class Saving:
    group: str
    baseline: str
    runs_used: int
    loss: float
    """The lowest that both groups reach with the compute of their own largest runs."""
    multiplier: Estimate
    """The baseline's compute for that loss, over this group's. Above 1, this group saves."""
    extrapolated: bool
    """Whether one group's runs are all better than that loss."""
    law: Law = field(metadata=EVIDENCE)


def compute_saving(group: str, law: Law, baseline: str, base: Law, runs_used: int) -> Saving:
    (own, own_draws), (other, other_draws) = _frontiers(law), _frontiers(base)
    loss = max(own[len(own) // 2], other[len(other) // 2])
    own_flops, other_flops = _flops_for(loss, law, own), _flops_for(loss, base, other)
    draws = np.empty(0)
    if own_draws is not None and other_draws is not None:
        # The groups' refits share their seeds, so they are paired at random.
        mine, theirs = (
            np.array([_flops_for(loss, each, frontier) for frontier in frontiers])
            for each, frontiers in ((law, own_draws), (base, other_draws))
        )
        draws = theirs / np.random.default_rng(0).permutation(mine)
    return Saving(
        group=group,
        baseline=baseline,
        runs_used=runs_used,
        loss=float(loss),
        multiplier=estimate_from(other_flops / own_flops, draws),
        extrapolated=own_flops < law.fitted_range.flops[0] / 2
        or other_flops < base.fitted_range.flops[0] / 2,
        law=law,
    )


def _frontiers(law: Law) -> tuple[FloatArray, FloatArray | None]:
    """The best loss at each compute, among the tokens per parameter that the group has tried."""
    least, most = law.fitted_range.tokens_per_param or (20, 20)
    ratios = np.geomspace(least, most, _RATIOS)
    params = np.sqrt(law.fitted_range.flops[1] * _GROWTHS[:, None] / textbook_flops(ratios, 1))
    points = Points(params, params * ratios)
    # The question is about the groups, so the luck of one further run is left out.
    draws = replace(law, error=law.error and replace(law.error, noise=0.0)).loss_draws(points)
    return law.loss(points).min(axis=-1), None if draws is None else draws.min(axis=-1)


def _flops_for(loss: float, law: Law, frontier: FloatArray) -> float:
    growth = np.interp(-np.log(loss), -np.log(frontier), np.log(_GROWTHS))
    return float(law.fitted_range.flops[1] * np.exp(growth))
