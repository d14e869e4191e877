"""What `fit` returns: the law, the runs behind it, and its backtest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from isocost.errors import Diagnostic, IsocostError
from isocost.estimate import Estimate
from isocost.laws.expert_fit import FittedExperts
from isocost.laws.forms import FORMS, AnyForm
from isocost.laws.groups import Saving
from isocost.laws.law import Law
from isocost.laws.variables import Counting, Sample, nearby_groups
from isocost.messages import laws as messages
from isocost.results import EVIDENCE, Result
from isocost.shapes.arrays import FloatArray

if TYPE_CHECKING:
    # These bring in pandas, which `predict` and `--help` do without.
    from isocost.laws.routes import Agreement, Curve, EnvelopeSegment, IsoflopCurve
    from isocost.runs.run_table import Skipped


_GAPS = (10, 5, 3, 2)
"""The fitted runs have at most the largest compute over the first of these that leaves enough."""
_TESTED_WITHIN = 3
_ENOUGH_RUNS = 6
_WIDEST_RUNS, _WIDEST_MODELS = 9, 3
"""The least that the widest gap leaves to fit."""
_SAME_BUDGET = 0.1
_MOST_TESTED = 1000
_RESAMPLES = 100
_POOR_COVERAGE = 0.5

Fitter = Callable[[Sample, AnyForm, int], Law]
"""From runs, a form and a number of refits to a law."""


@dataclass(frozen=True)
class Trial:
    params: float
    tokens: float
    loss: float
    predicted: Estimate


@dataclass(frozen=True, kw_only=True)
class Backtest:
    """A refit to runs with up to a tenth of the largest compute, scored on the largest.

    The gap shrinks to a half if fewer than six runs would be left. Errors and the width are means
    over the tested runs, as shares of the loss.
    """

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
    widest: Backtest | None = None
    """At the widest gap that leaves nine runs of three models, if at least twice as wide."""
    trials: tuple[Trial, ...] = field(metadata=EVIDENCE)

    def warnings(self) -> list[Diagnostic]:
        if self.coverage is None or self.coverage >= _POOR_COVERAGE:
            return []
        return [messages.backtest_failed(self.error)]


def backtest(sample: Sample, form: AnyForm, fit: Fitter, *, in_full: bool) -> Backtest | None:
    """Refit on the smaller runs and forecast the largest. None where too few would be left.

    `in_full` adds the paper's method and the widest gap.
    """
    share = sample.flops / sample.flops.max()
    for gap in _GAPS:
        small = sample.take(share <= 1 / gap)
        if len(small) >= _ENOUGH_RUNS and (small.models.max() > 0 or form.only == "tokens"):
            break
    else:
        return None
    tested = np.flatnonzero(share > 1 / min(gap, _TESTED_WITHIN))
    large = sample.take(tested[:: 1 + len(tested) // _MOST_TESTED])
    found = _score(small, large, form, fit, in_full)
    if found and in_full and 2 * (least := _least_to_fit(small)) <= small.flops.max():
        smallest = small.take(small.flops <= least)
        return replace(found, widest=_score(smallest, large, form, fit, in_full))
    return found


def _least_to_fit(sample: Sample) -> float:
    """The least compute up to which there are enough runs and models; infinite if none is."""
    order = np.argsort(sample.flops)
    firsts = np.sort(np.unique(sample.models[order], return_index=True)[1])
    if len(order) < _WIDEST_RUNS or len(firsts) < _WIDEST_MODELS:
        return np.inf
    # Runs of one budget differ a little in 6ND, and stay together.
    budgets = nearby_groups(sample.flops, _SAME_BUDGET)
    last = order[max(_WIDEST_RUNS - 1, firsts[_WIDEST_MODELS - 1])]
    return float(sample.flops[budgets <= budgets[last]].max())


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
    """Each row that was left out, with the reason."""
    coefficients: dict[str, Estimate]
    standard_errors: dict[str, float | None]
    resamples: int
    objective: float
    """A named form's summed Huber loss, or the forecaster's weighted mean penalty."""
    noise: float | None
    """How far one run strays from the law, in log loss."""
    seed_noise: float | None
    """How far it strays from its own repeats."""
    exponents: dict[str, Estimate | None]
    """How the best size grows with compute over the fitted runs, by each route that answers."""
    agreement: Agreement
    """Each route's best size at ten times the largest compute, and whether their ranges overlap."""
    valleys: tuple[IsoflopCurve, ...]
    """IsoFLOP curves: by a `budget` column, or else of runs within 10% of one compute."""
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
