"""A group of runs fitted jointly with a baseline group, and the compute that it saves.

The group's law is the baseline's with an `Advantage`. What the baseline's law misses at some size
and length, it misses in both groups, so the misses are modelled as

    a smooth field that both share + each model's own deviation + each run's noise

and the advantage is fitted by generalised least squares. Runs at matching sizes thus give a paired
comparison, and others a looser one. The sizes of the advantage, the field and the noise are
unknown, so the posterior is averaged over a grid of them, by marginal likelihood.
"""

from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from isocost.estimate import Estimate
from isocost.laws.advantage import Advantage, drawn_scores
from isocost.laws.coefficients import DRAWS
from isocost.laws.law import Law, estimate_from
from isocost.laws.variables import Points, Sample, labels, nearby_groups
from isocost.results import EVIDENCE
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import textbook_flops

_SPREADS = {
    "params": 1.0,
    "tokens": 1.0,
    "params_by_size": 0.2,
    "tokens_by_size": 0.2,
    "tokens_by_length": 0.2,
    "offset": 0.1,
}
"""Prior standard deviations, in units of a scale: how far the saving departs from a constant."""
_CONSTANT_SPREAD = 2.0
"""Of the log of that constant multiplier."""
_OFFSET_SHARES, _OFFSET_ODDS = (0.03, 1.0), 0.25
"""Of its spread, and the prior odds of the second: two recipes mostly have the same floor."""
_MODEL_SPREAD, _TUNING_SPREAD = 0.1, 0.04
"""Of one model's log compute multiplier about the trend: in those units, and whatever the scale."""
_FADE = 0.15
"""Most measured savings shrank with scale, so in half of the draws this one fades past the runs."""
_SCALES = np.geomspace(0.04, 1.28, 6)
_NOISES = np.geomspace(3e-4, 3e-2, 6)
_FIELDS = np.geomspace(1.5e-3, 2.5e-2, 3)
"""Like `_NOISES`, standard deviations of log loss."""
_FIELD_LENGTH = 1.5
"""In log parameters and log tokens."""
_FIELD_TREND = 0.02
_SAME = 0.02
_MOST_CELLS = 50
_ROUNDS = 3
_NUDGE = 1e-5

_RATIOS = 15
_STEP = np.log(10) / 6
_TRACED_BEYOND = 1e5
_FURTHEST = 1e26
"""The saving is listed for each power of ten up to this compute."""


def with_advantage(base: Law, base_runs: Sample, law: Law, runs: Sample) -> Law:
    """`law`, which has the formula of `base`, with the advantage that explains `runs`."""
    start = Advantage(
        params=float(runs.runs["params"].max()),
        tokens=float(runs.runs["tokens"].max()),
        least_params=float(runs.runs["params"].min()) / 10,
        coefficients={},
        draws={},
    )

    def law_at(unknowns: FloatArray, **changes: object) -> Law:
        coefficients = dict(zip(_SPREADS, unknowns.tolist(), strict=True))
        advantage = replace(start, coefficients=coefficients, **changes)  # type: ignore[arg-type]
        return replace(law, advantages=(advantage,))

    pairs = _Pairs.of(base_runs, runs)
    base_misses = base_runs.log_loss - np.log(base.loss(base_runs.points))
    unknowns, count = np.zeros(len(_SPREADS)), len(_SPREADS)
    for _ in range(_ROUNDS):
        tried = unknowns + _NUDGE * np.eye(count + 1, count, -1)
        logs = np.log([law_at(each).loss(runs.points) for each in tried])
        slopes = (logs[1:] - logs[0]) / _NUDGE
        misses = np.concatenate([base_misses, runs.log_loss - logs[0] + unknowns @ slopes])
        unknowns, draws = pairs.posterior(misses, np.pad(slopes, ((0, 0), (len(base_runs), 0))))
    fade = _FADE * np.maximum(drawn_scores(1, first=count)[0], 0)
    drawn = dict(zip(_SPREADS, draws, strict=True)) | {"fade": fade}
    return law_at(unknowns, draws={name: tuple(each.tolist()) for name, each in drawn.items()})


@dataclass(frozen=True)
class _Pairs:
    """The baseline's runs followed by the group's, averaged within cells of one size and length."""

    averaging: FloatArray
    """(means, runs). A cell has a mean for each group that ran it."""
    shared: FloatArray
    """The correlation of the shared field between the means."""
    trend: FloatArray
    """The covariance of a plane that both groups share."""
    same_model: FloatArray

    @classmethod
    def of(cls, base: Sample, group: Sample) -> "_Pairs":
        params, tokens = (np.append(base.runs[it], group.runs[it]) for it in ("params", "tokens"))
        in_group = np.arange(len(params)) >= len(base)
        sizes = nearby_groups(params, _SAME)
        cells = labels(sizes, nearby_groups(tokens, _SAME))
        # Of very many cells, those that both groups ran come first.
        members = np.array([np.bincount(cells, it) > 0 for it in (~in_group, in_group)])
        both = members.all(axis=0)
        kept = _evenly(np.flatnonzero(both), _MOST_CELLS)
        room = max(_MOST_CELLS - len(kept), 0)
        alone = [_evenly(np.flatnonzero(each & ~both), room) for each in members]
        used = np.isin(cells, np.concatenate([kept, *alone]))
        means = np.unique((2 * cells + in_group)[used])
        averaging = (means[:, None] == 2 * cells + in_group).astype(float)
        averaging /= averaging.sum(axis=1, keepdims=True)
        places = averaging @ np.log([params, tokens]).T
        distance = np.linalg.norm(places[:, None] - places, axis=-1)
        plane = np.column_stack([np.ones(len(places)), places - places.mean(axis=0)])
        models = (averaging @ sizes).round()
        return cls(
            averaging,
            np.exp(-distance / _FIELD_LENGTH),
            _FIELD_TREND**2 * plane @ plane.T,
            (models[:, None] == models).astype(float),
        )

    def posterior(self, misses: FloatArray, slopes: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The mean (K,) and draws (K, draws) of coefficients that enter `misses` with `slopes`.

        The draws hold a new model's own deviation too.
        """
        observed, design = self.averaging @ misses, self.averaging @ slopes.T
        grid = np.array(list(product(_SCALES, _OFFSET_SHARES, _NOISES, _FIELDS)))
        scales, offsets, noises, fields = grid.T[..., None, None]
        names = np.array(list(_SPREADS))
        spreads = scales * np.where(names == "offset", offsets, 1) * list(_SPREADS.values())
        by_compute = np.isin(names, ("params", "tokens")) / 2
        alike = np.outer(by_compute, by_compute)
        prior = spreads**2 * np.eye(len(names)) + _CONSTANT_SPREAD**2 * alike
        by_model = (_MODEL_SPREAD * scales) ** 2 + _TUNING_SPREAD**2
        deviations = self.same_model * np.outer(design @ by_compute, design @ by_compute)
        gain = prior @ design.T
        covariance = design @ gain + by_model * deviations + fields**2 * self.shared + self.trend
        covariance += noises**2 * np.diag((self.averaging**2).sum(axis=1))
        sides = np.concatenate([gain, np.broadcast_to(observed, (len(gain), 1, len(observed)))], 1)
        products = sides @ np.linalg.solve(covariance, sides.transpose(0, 2, 1))
        log_odds = -(products[:, -1, -1] + np.linalg.slogdet(covariance)[1]) / 2
        odds = np.exp(log_odds - log_odds.max()) * np.where(offsets.ravel() == 1, _OFFSET_ODDS, 1)
        means = products[:, :-1, -1]
        left = prior - products[:, :-1, :-1] + by_model * alike
        shares = np.random.default_rng(0).permutation((np.arange(DRAWS) + 0.5) / DRAWS)
        chosen = np.searchsorted(np.cumsum(odds) / odds.sum(), shares)
        roots = np.linalg.cholesky(left[chosen] + 1e-12 * np.eye(len(names)))
        draws = means[chosen].T + np.einsum("dij,jd->id", roots, drawn_scores(len(names)))
        return odds @ means / odds.sum(), draws


def _evenly(items: np.ndarray, most: int) -> np.ndarray:
    return items[np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


@dataclass(frozen=True)
class SavingAt:
    flops: float
    multiplier: Estimate


@dataclass(frozen=True, kw_only=True)
class Saving:
    group: str
    baseline: str
    runs_used: int
    flops: float
    """The group's compute: that asked for, or else that at which it reaches `loss`."""
    loss: float
    """With no compute asked for, the lowest that both reach with that of their largest runs."""
    multiplier: Estimate
    """The baseline's compute for that loss, over this group's. Above 1, this group saves."""
    extrapolated: bool
    """Whether that loss lies outside the runs of either group."""
    curve: tuple[SavingAt, ...]
    """At each power of ten of the group's compute."""
    crossover: Estimate | None
    """The compute at which the lead changes hands, with the range in which neither surely leads.

    None if it never does, or if neither leads surely at any compute. `high` may be infinite.
    """
    law: Law = field(metadata=EVIDENCE)
    traced: tuple[SavingAt, ...] = field(metadata=EVIDENCE)
    """The curve in finer steps."""


def compute_saving(
    group: str, law: Law, baseline: str, base: Law, runs_used: int, at_flops: float | None
) -> Saving:
    ranges = np.array([law.fitted_range.flops, base.fitted_range.flops])
    first = min(ranges[0, 0], at_flops or np.inf)
    last = max(ranges.max() * 10, _FURTHEST, at_flops or 0)
    ends = np.log([ranges.min(initial=first) / _TRACED_BEYOND, last * _TRACED_BEYOND]) // _STEP
    grid = _STEP * np.arange(*ends)
    own, other = _frontiers(law, np.exp(grid)), _frontiers(base, np.exp(grid))

    def log_flops_for(log_loss: FloatArray, frontier: FloatArray) -> FloatArray:
        return np.interp(-log_loss, -frontier, grid)

    if at_flops:
        asked = np.log(at_flops)
    else:
        reached = map(np.interp, np.log(ranges[:, 1]), (grid, grid), (own[0], other[0]))
        asked = log_flops_for(np.max(list(reached)), own[0])
    shown = (grid > np.log(first) - _STEP) & (grid < np.log(last) + _STEP / 2)
    places = np.append(asked, grid[shown])
    # Row by row, since a draw of one law goes with the same draw of the other.
    log_multipliers = np.array(
        [
            log_flops_for(np.interp(places, grid, mine), theirs) - places
            for mine, theirs in zip(own, other, strict=True)
        ]
    )
    there, *traced = (
        SavingAt(float(f"{flops:.6g}"), estimate_from(float(each[0]), each[1:]))
        for flops, each in zip(np.exp(places), np.exp(log_multipliers).T, strict=True)
    )
    spent = there.flops * np.array([1, there.multiplier.value])
    return Saving(
        group=group,
        baseline=baseline,
        runs_used=runs_used,
        flops=there.flops,
        loss=float(np.exp(np.interp(asked, grid, own[0]))),
        multiplier=there.multiplier,
        extrapolated=bool(((spent < ranges[:, 0] / 2) | (spent > ranges[:, 1] * 2)).any()),
        curve=tuple(it for it in traced if round(np.log10(it.flops), 3).is_integer()),
        crossover=_crossover(traced),
        law=law,
        traced=tuple(traced),
    )


def _frontiers(law: Law, flops: FloatArray) -> FloatArray:
    """The lowest log loss at each compute, among the tokens per parameter that the group tried.

    The first row is the law's own, and the others are its draws.
    """
    least, most = law.fitted_range.tokens_per_param or (20, 20)
    ratios = np.geomspace(least, most, _RATIOS)
    params = np.sqrt(flops[:, None] / textbook_flops(ratios, 1))
    points = Points(params, params * ratios)
    draws = law.loss_draws(points)
    losses = law.loss(points)[None] if draws is None else np.vstack([law.loss(points)[None], draws])
    return np.minimum.accumulate(np.log(losses.min(axis=-1)), axis=-1)


def _crossover(curve: list[SavingAt]) -> Estimate | None:
    flops = np.array([each.flops for each in curve])
    value, low, high = np.log(
        [[end or it.multiplier.value for end in vars(it.multiplier).values()] for it in curve]
    ).T
    sure = np.flatnonzero((low > 0) | (high < 0))
    changes = np.flatnonzero(value[:-1] * value[1:] < 0)
    if not len(sure) or not len(changes):
        return None
    last = changes[-1]
    share = value[last] / (value[last] - value[last + 1])
    before, after = sure[sure <= last], sure[sure > last]
    return Estimate(
        float(flops[last] * np.exp(share * _STEP)),
        float(flops[before[-1]]) if len(before) else 0.0,
        float(flops[after[0]]) if len(after) else np.inf,
    )
