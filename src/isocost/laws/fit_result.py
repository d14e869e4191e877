"""What `fit` returns: the law, its backtest, and the compute that one group saves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from isocost.errors import Diagnostic, IsocostError
from isocost.estimate import Estimate
from isocost.laws.expert_fit import FittedExperts
from isocost.laws.forms import FORMS, AnyForm
from isocost.laws.law import Law, estimate_from
from isocost.laws.variables import Counting, Points, Sample
from isocost.messages import laws as messages
from isocost.results import EVIDENCE, Result
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import textbook_flops

if TYPE_CHECKING:
    # These bring in pandas, which `predict` and `--help` do without.
    from isocost.laws.routes import Agreement, Curve, EnvelopeSegment, IsoflopCurve
    from isocost.runs.run_table import Skipped


_GAPS = (10, 5, 3, 2)
"""The fitted runs have at most the largest compute over the first of these that leaves enough."""
_TESTED_WITHIN = 3
_ENOUGH_RUNS = 6
_MOST_TESTED = 1000
_RESAMPLES = 200
_POOR_COVERAGE = 0.5

Fitter = Callable[[Sample, AnyForm, int], Law]
"""From runs, a form and a number of refits to a law."""

_GROWTHS = np.geomspace(1e-5, 1e5, 61)
"""Multiples of a group's largest compute, over which its best loss is traced."""
_RATIOS = 15


@dataclass(frozen=True)
class Trial:
    params: float
    tokens: float
    loss: float
    predicted: Estimate


@dataclass(frozen=True, kw_only=True)
class Backtest:
    """Errors and the width are means over the tested runs, as shares of the loss."""

    runs_fitted: int
    runs_tested: int
    compute_ratio: float
    error: float
    bias: float
    """Positive where the forecasts were too high."""
    coverage: float | None
    width: float | None
    chinchilla_error: float | None
    """The error of the paper's method on the same split."""
    trials: tuple[Trial, ...] = field(metadata=EVIDENCE)

    def warnings(self) -> list[Diagnostic]:
        if self.coverage is None or self.coverage >= _POOR_COVERAGE:
            return []
        return [messages.backtest_failed(self.error)]


def backtest(
    sample: Sample, form: AnyForm, fit: Fitter, *, with_chinchilla: bool
) -> Backtest | None:
    """Refit on the smaller runs and forecast the largest. None where too few would be left."""
    share = sample.flops / sample.flops.max()
    for gap in _GAPS:
        small = sample.take(share <= 1 / gap)
        if len(small) >= _ENOUGH_RUNS and (small.models.max() > 0 or form.only == "tokens"):
            tested = np.flatnonzero(share > 1 / min(gap, _TESTED_WITHIN))
            large = sample.take(tested[:: 1 + len(tested) // _MOST_TESTED])
            return _score(small, large, form, fit, with_chinchilla)
    return None


def _score(
    small: Sample, large: Sample, form: AnyForm, fit: Fitter, with_chinchilla: bool
) -> Backtest | None:
    forecasts = _forecasts(small, large, form, fit, _RESAMPLES)
    if forecasts is None:
        return None
    chinchilla = FORMS["chinchilla"]
    by_chinchilla = (
        _forecasts(small, large, chinchilla, fit, 0)
        if with_chinchilla and form != chinchilla
        else None
    )
    value, low, high = np.array([(e.value, e.low, e.high) for e in forecasts], float).T
    bounded = not np.isnan(low).any()
    runs = (each.tolist() for each in (large.runs["params"], large.runs["tokens"], large.loss))
    return Backtest(
        runs_fitted=len(small),
        runs_tested=len(large),
        compute_ratio=float(large.flops.max() / small.flops.max()),
        error=_mean_error(forecasts, large),
        bias=float((value / large.loss - 1).mean()),
        coverage=float(((low <= large.loss) & (large.loss <= high)).mean()) if bounded else None,
        width=float(((high - low) / large.loss).mean()) if bounded else None,
        chinchilla_error=_mean_error(by_chinchilla, large) if by_chinchilla else None,
        trials=tuple(map(Trial, *runs, forecasts)),
    )


def _forecasts(
    small: Sample, large: Sample, form: AnyForm, fit: Fitter, resamples: int
) -> list[Estimate] | None:
    try:
        return fit(small, form, resamples).predict(large.points)
    except IsocostError:
        return None


def _mean_error(forecasts: list[Estimate], large: Sample) -> float:
    return float(np.abs([each.value for each in forecasts] / large.loss - 1).mean())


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


@dataclass(frozen=True)
class FittedRuns:
    names: tuple[str, ...]
    rows: tuple[int, ...]
    sample: Sample
    fitted: FloatArray

    @property
    def residuals(self) -> FloatArray:
        """Measured over fitted loss, less one."""
        return self.sample.loss / self.fitted - 1


@dataclass(frozen=True, kw_only=True, repr=False)
class Fit(Result):
    """With groups, all but `runs_used`, `set_aside` and `savings` describe the baseline group."""

    form: str
    formula: str
    counting: Counting
    runs_used: int
    set_aside: tuple[Skipped, ...]
    coefficients: dict[str, Estimate]
    standard_errors: dict[str, float | None]
    resamples: int
    objective: float
    noise: float | None
    seed_noise: float | None
    exponents: dict[str, Estimate | None]
    agreement: Agreement
    valleys: tuple[IsoflopCurve, ...]
    backtest: Backtest | Any
    """None where there are too few runs to hold some out."""
    experts: FittedExperts | None = None
    """Where some runs are mixtures."""
    savings: tuple[Saving, ...] = ()
    notes: tuple[Diagnostic, ...]
    law: Law = field(metadata=EVIDENCE)
    runs: FittedRuns = field(metadata=EVIDENCE)
    curves: tuple[Curve, ...] = field(metadata=EVIDENCE)
    segments: tuple[EnvelopeSegment, ...] = field(metadata=EVIDENCE)
