"""The best learning rate and batch of a sweep, a law fitted to many, and what `rates` returns.

A sweep's optimum is the minimum of a parabola in the log of the setting. A law is ridge regression
of the log optima on log N and log D, with Step Law's exponents as the prior. Its interval is where
a new sweep would find its best. Repeats are averaged, an optimum at a grid's edge is kept with a
warning, and the learning rate is retuned for each batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isocost.errors import Diagnostic
from isocost.estimate import Z_90, Estimate
from isocost.laws.rates.law import (
    HIGHEST_LR,
    MEASURED_BATCH_RATIOS,
    PUBLISHED_LR_LAWS,
    STEP_LAW,
    LearningRateLaw,
    PowerLaw,
    batch_lr_factor,
    token_overhead,
)
from isocost.messages import tuning as messages
from isocost.results import EVIDENCE, Result
from isocost.shapes.arrays import FloatArray

if TYPE_CHECKING:
    from isocost.laws.rates.cells import Cell
    from isocost.runs.run_table import RunTable


Edge = Literal["lowest", "highest", "only"]

# Logs print one setting to different numbers of digits: 3.45e-4 and 3.453e-4.
_SAME_SETTING = 0.005

_FEWEST_CELLS = 3
_LEAST_SPAN = 1.9
# Sweeps of the user's own recipe are followed this many times past their range.
_OWN_REACH = 4
# Published exponents differ from each other by about this much.
_EXPONENT_SD = 0.3
# The scatter of best values about a law, in natural logs, until the cells say otherwise.
_USUAL_SCATTER, _USUAL_SCATTER_WEIGHT = 0.15, 2
# Sweeps further than this factor from a published law contradict it.
_TOLERABLE_RATIO = 2


# One sweep


@dataclass(frozen=True)
class Sweep:
    best: float
    edge: Edge | None
    """Set when the lowest loss is at that end of the grid, so the true best may lie beyond it."""
    tried: tuple[float, ...]
    losses: tuple[float, ...]
    """The mean over repeats at each value tried; infinite where a run diverged."""

    @property
    def loss(self) -> float:
        """The lowest that was measured."""
        return min(self.losses)


def nominal_values(values: ArrayLike, tolerance: float = _SAME_SETTING) -> NDArray[np.float64]:
    """Each value replaced by the least of those that differ from it by rounding alone."""
    distinct, place = np.unique(np.asarray(values, dtype=float), return_inverse=True)
    is_new = np.diff(np.log(distinct), prepend=-np.inf) > tolerance
    return distinct[is_new][np.cumsum(is_new) - 1][place]


def best_of_sweep(values: ArrayLike, losses: ArrayLike) -> Sweep:
    """The minimum of the parabola through the best learning rate (or batch) and its neighbours.

    A loss that is not finite marks a diverged run. At an edge, or beside a diverged run, the best
    grid point is kept.
    """
    tried, point = np.unique(nominal_values(values), return_inverse=True)
    loss = np.asarray(losses, dtype=float)
    mean = np.bincount(point, np.where(np.isfinite(loss), loss, np.inf)) / np.bincount(point)
    if not np.isfinite(mean).any():
        raise messages.every_lr_diverged()

    lowest = int(np.argmin(mean))
    best = float(tried[lowest])
    ends: dict[int, Edge] = {0: "lowest", len(mean) - 1: "highest" if len(mean) > 1 else "only"}
    edge = ends.get(lowest)
    bracket = slice(lowest - 1, lowest + 2)
    if edge is None and np.isfinite(mean[bracket]).all():
        curvature, slope, _ = np.polyfit(np.log(tried[bracket] / best), mean[bracket], 2)
        best *= float(np.exp(-slope / (2 * curvature)))
    return Sweep(best, edge, tuple(tried.tolist()), tuple(mean.tolist()))


# A law fitted to sweeps


@dataclass(frozen=True)
class PowerFit:
    law: PowerLaw
    scatter: float
    covariance: FloatArray = field(metadata=EVIDENCE)
    """Of the log coefficient and the two exponents."""

    @property
    def borrowed_exponents(self) -> list[str]:
        """Those that the cells determine less than the published law does."""
        variances = zip(("N", "D"), np.diag(self.covariance)[1:], strict=True)
        return [name for name, variance in variances if variance > _EXPONENT_SD**2 / 4]

    def around(self, value: float, params: float, tokens: float) -> Estimate:
        """`value` with the 90% prediction interval of a new sweep: exp(±z √(xᵀΣx + scatter²))."""
        point = np.log([np.e, params, tokens])
        factor = np.exp(Z_90 * np.sqrt(point @ self.covariance @ point + self.scatter**2))
        return Estimate(value, float(value / factor), float(value * factor))


@dataclass(frozen=True)
class GridFit:
    law: LearningRateLaw
    lr: PowerFit
    batch: PowerFit | None
    """None where too few cells bracket their best batch, so that the published one is kept."""


def _fit_power(cells: Sequence["Cell"], best: Sequence[float], published: PowerLaw) -> PowerFit:
    """Bayesian regression of y = log(best / published) on X = [1, log N, log D].

    Σ = (XᵀX / σ² + diag(0, 1, 1) / τ²)⁻¹ and the mean is Σ Xᵀy / σ², with τ the prior's standard
    deviation. So an exponent that the cells leave open stays at its published value.
    """
    params, tokens = np.array([(cell.params, cell.tokens) for cell in cells]).T
    design = np.column_stack([np.ones(len(cells)), np.log(params), np.log(tokens)])
    departure = np.log(best / published(params, tokens))
    residuals = departure - design @ np.linalg.lstsq(design, departure)[0]
    dof = len(cells) - np.linalg.matrix_rank(design)
    variance = (residuals @ residuals + _USUAL_SCATTER_WEIGHT * _USUAL_SCATTER**2) / (
        dof + _USUAL_SCATTER_WEIGHT
    )
    covariance = np.linalg.inv(design.T @ design / variance + np.diag([0, 1, 1]) / _EXPONENT_SD**2)
    level, by_params, by_tokens = (covariance @ design.T @ departure / variance).tolist()
    law = PowerLaw(
        published.coefficient * float(np.exp(level)),
        published.params_exponent + by_params,
        published.tokens_exponent + by_tokens,
    )
    return PowerFit(law, float(np.sqrt(variance)), covariance)


def _usable(cells: Sequence["Cell"]) -> list["Cell"]:
    """Those of known size and length whose best learning rate lies inside the grid."""
    return [cell for cell in cells if cell.edge is None and cell.params > 0 and cell.tokens > 0]


def _support_a_law(cells: Sequence["Cell"]) -> bool:
    if len(cells) < _FEWEST_CELLS:
        return False
    sizes = np.array([(cell.params, cell.tokens) for cell in cells])
    return bool((sizes.max(axis=0) >= _LEAST_SPAN * sizes.min(axis=0)).any())


def _fit_grid(cells: Sequence["Cell"]) -> GridFit | None:
    """None unless enough cells, far apart in size or length, bracket their best learning rate."""
    usable = _usable(cells)
    if not _support_a_law(usable):
        return None
    params, tokens = [cell.params for cell in usable], [cell.tokens for cell in usable]
    law = replace(
        STEP_LAW,
        name="the law fitted to your sweeps",
        source=f"{len(usable)} swept sizes and lengths",
        fitted_ranges={
            "parameters": (min(params), max(params)),
            "tokens": (min(tokens), max(tokens)),
        },
        most_tokens_per_param=max(STEP_LAW.most_tokens_per_param, *np.divide(tokens, params)),
    )
    batch = None
    if _support_a_law(bracketing := [cell for cell in usable if cell.brackets_batch]):
        batch = _fit_power(bracketing, [cell.batch_tokens for cell in bracketing], STEP_LAW.batch)
        law = replace(law, batch=batch.law)
    lrs = [_lr_at_best_batch(cell, law) for cell in usable]
    lr = _fit_power(usable, lrs, STEP_LAW.rate)
    highest = max(HIGHEST_LR, 2 * max(lrs))
    level = np.exp(np.mean(np.log(lr.law(params, tokens) / STEP_LAW.rate(params, tokens))))
    law = replace(law, rate=lr.law, highest_rate=highest, reach=_OWN_REACH, level=float(level))
    return GridFit(law, lr, batch)


def _lr_at_best_batch(cell: "Cell", law: LearningRateLaw) -> float:
    if cell.brackets_batch or not cell.batch_tokens > 0:
        return cell.lr
    ratio = cell.batch_tokens / law.batch_tokens(cell.params, cell.tokens)
    return float(cell.lr / batch_lr_factor(ratio))


def lr_law_for(runs: "RunTable | None") -> LearningRateLaw:
    """The law of the table's own sweeps where they support one, and otherwise Step Law."""
    if runs is None or "lr" not in runs.points:
        return STEP_LAW
    fit = _fit_grid(_cells_of(runs))
    return fit.law if fit else STEP_LAW


def _cells_of(runs: "RunTable") -> list["Cell"]:
    from isocost.laws.rates.cells import swept_cells

    return swept_cells(runs.finals())


# The answer of `rates`


@dataclass(frozen=True)
class Hyperparameters:
    """The settings for one run. `params` leaves out the embedding and the head."""

    params: float
    tokens: float
    lr: Estimate
    batch_tokens: Estimate
    """The best batch. `lr` is for `chosen_batch_tokens` where that is given."""
    chosen_batch_tokens: float | None
    token_overhead: float
    notes: tuple[Diagnostic, ...]


@dataclass(frozen=True, kw_only=True)
class Rates(Result):
    sweeps: tuple["Cell", ...]
    law: LearningRateLaw
    fitted: bool
    """Whether `law` comes from the sweeps."""
    advice: Hyperparameters | None
    notes: tuple[Diagnostic, ...]


def find_rates(
    table: "RunTable | None",
    published: LearningRateLaw | None,
    planned: tuple[float, float] | None,
    batch_tokens: float | None,
) -> Rates:
    """By `published`, or else as `lr_law_for` chooses. `planned` is parameters and tokens."""
    cells = [] if table is None else _cells_of(table)
    if table is not None and not cells:
        raise messages.runs_hold_no_sweep()
    fit = None if published else _fit_grid(cells)
    law = fit.law if fit else published or STEP_LAW
    warnings = list(_edge_warnings(cells))
    if fit:
        notes = list(_borrowed_from_step_law(fit))
    else:
        notes = [messages.published_lr_law_scope()]
        if cells and not published:
            notes.append(messages.own_lr_law_needs(_FEWEST_CELLS))
        ratio = _ratio_to_law(law, cells)
        if not 1 / _TOLERABLE_RATIO < ratio < _TOLERABLE_RATIO:
            warnings.append(messages.sweeps_contradict_law(law.name, ratio))
    return Rates(
        sweeps=tuple(cells),
        law=law,
        fitted=fit is not None,
        advice=_hyperparameters(law, fit, *planned, batch_tokens) if planned else None,
        notes=(*notes, *(table.notes if table else ())),
        warnings=(*(table.warnings if table else ()), *warnings),
    )


def _hyperparameters(
    law: LearningRateLaw, fit: GridFit | None, params: float, tokens: float, batch: float | None
) -> Hyperparameters:
    lr = Estimate(float(law.safe_learning_rate(params, tokens, batch)))
    best = Estimate(float(law.batch_tokens(params, tokens)))
    if fit:
        lr = fit.lr.around(lr.value, params, tokens)
        best = fit.batch.around(best.value, params, tokens) if fit.batch else best
    ratio = 1.0 if batch is None else batch / best.value
    notes = [law.extrapolation(params, tokens, batch)]
    if not MEASURED_BATCH_RATIOS[0] <= ratio <= MEASURED_BATCH_RATIOS[1]:
        notes.append(messages.batch_ratio_not_measured())
    for other in PUBLISHED_LR_LAWS.values():
        if other is not law:
            other_lr = float(other.learning_rate(params, tokens, batch))
            other_batch = batch or float(other.batch_tokens(params, tokens))
            notes.append(messages.other_lr_law_gives(other.name, other_lr, other_batch))
    return Hyperparameters(params, tokens, lr, best, batch, token_overhead(ratio), tuple(notes))


def _edge_warnings(cells: Sequence["Cell"]) -> Iterator[Diagnostic]:
    for cell in cells:
        if cell.edge:
            yield messages.best_at_edge_of_sweep("lr", cell.label, cell.edge, cell.lr)
        if edge := cell.batch_edge:
            yield messages.best_at_edge_of_sweep(
                "batch_tokens", cell.label, edge, cell.batch_tokens
            )


def _borrowed_from_step_law(fit: GridFit) -> Iterator[Diagnostic]:
    for variable in fit.lr.borrowed_exponents:
        yield messages.sweep_exponent_borrowed("lr", variable)
    if fit.batch is None:
        yield messages.batch_law_borrowed()
    else:
        for variable in fit.batch.borrowed_exponents:
            yield messages.sweep_exponent_borrowed("batch_tokens", variable)


def _ratio_to_law(law: LearningRateLaw, cells: Sequence["Cell"]) -> float:
    """The geometric mean of the sweeps' best learning rates over the law's, or 1 with none."""
    ratios = []
    for cell in _usable(cells):
        batch = cell.batch_tokens if cell.batch_tokens > 0 else None
        ratios.append(cell.lr / law.learning_rate(cell.params, cell.tokens, batch))
    return geometric_mean(ratios or [1])
