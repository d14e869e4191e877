"""A law: the loss of any run, its uncertainty, and the best size for a compute budget."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import InstanceOf

from isocost.errors import Diagnostic, NoAnswerError
from isocost.estimate import QUANTILES, Estimate
from isocost.laws.advantage import Advantage, muon_advantage
from isocost.laws.coefficients import CoefficientSamples, FormError, even_scores
from isocost.laws.experts import BORROWED_EXPERTS, ExpertEffect
from isocost.laws.forms import AnyForm, PowerLawForm
from isocost.laws.recipe import Recipe
from isocost.laws.repeats import (
    OVERFITTING,
    PASSES_AS_GOOD_AS_FRESH,
    REPEATS_SPREAD,
    on_fresh_data,
)
from isocost.laws.solver import find_root
from isocost.laws.variables import (
    SPARSITY,
    Counting,
    Family,
    FittedRange,
    Points,
    Positive,
    Spread,
    Variables,
    count_params,
)
from isocost.messages import laws as messages
from isocost.messages.experts import experts_effect, sizes_are_active
from isocost.messages.savings import law_of_other_optimizer, muon_borrowed
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import Dimensions, textbook_flops

OWN_CORPUS = "the fitted runs' own data"
MOST_TOKENS = 1e24
_BISECTIONS = 9
_SECANTS = 5
_POINTS_AT_ONCE = 128
_PASSES_TRIED = PASSES_AS_GOOD_AS_FRESH * np.geomspace(1, 1024, 21)
_REPEATS_SCORE = 9
"""A kind of `even_scores` that neither the form's error nor published coefficients take."""
_NOTABLE_BIAS = 0.01
_NOTABLE_RISE = 0.001
_LOG_RATIOS = np.linspace(np.log(1e-5), np.log(1e9), 129)
"""The tokens per parameter among which an IsoFLOP curve's minimum is sought."""


@dataclass(frozen=True)
class UnknownBestSize:
    """Why a law cannot tell the best size for a budget."""

    reason: InstanceOf[Diagnostic]
    runs_to_add: tuple[tuple[Positive, Positive], ...] | None = None
    """Parameters and tokens. None where the form is the cause, so that no run would help."""

    @property
    def diagnostic(self) -> Diagnostic:
        if self.runs_to_add is None:
            return self.reason
        return messages.runs_to_add(self.reason, self.runs_to_add)


@dataclass(frozen=True, kw_only=True)
class Law:
    """A form with its coefficients, their uncertainty, and the effects that it borrows."""

    name: str
    source: str
    corpus: str
    counting: Counting = "total"
    fitted_range: FittedRange
    family: Family | None = None
    """What the fitted models had in common, where their shapes are known."""
    recipe: Recipe | None = None
    """How they were trained, where a study made them."""
    unknown_best_size: UnknownBestSize | None = None
    surface: CoefficientSamples
    """The form and its fitted coefficients."""
    draws: CoefficientSamples | None = field(default=None, repr=False)
    """Other coefficients that the fitted runs allow."""
    error: FormError | None = None
    overfitting: Spread = 1.0
    """Multiplies the measured rise in loss of a large model that repeats a small corpus."""
    experts: ExpertEffect | None = None
    """What the law's own runs show of mixtures. With none, it borrows the effect."""
    advantages: tuple[Advantage, ...] = ()
    """Of the runs that the law is about, over those that its formula was fitted to."""
    warnings: tuple[Diagnostic, ...] = ()
    """What the reading, the audit and the backtest found. Every answer by this law shows them."""

    @property
    def form(self) -> AnyForm:
        return self.surface.form

    @property
    def models_shape(self) -> bool:
        return self.form.uses_shape

    @property
    def models_repeats(self) -> bool:
        return self.form.repeats

    @property
    def is_fitted(self) -> bool:
        """To a user's runs."""
        return self.corpus == OWN_CORPUS

    @property
    def has_seen_mixtures(self) -> bool:
        return self.experts is not None

    @property
    def expert_effect(self) -> ExpertEffect:
        return self.experts or BORROWED_EXPERTS

    @property
    def usual_sparsity(self) -> float:
        """1, unless the law was fitted to mixtures with hardly a dense run among them."""
        return self.expert_effect.usual_sparsity

    @property
    def most_sparsity(self) -> float:
        """The highest total over active parameters that the evidence covers."""
        return self.expert_effect.most_sparsity

    @property
    def floor(self) -> float:
        """The loss that endless parameters and tokens approach. Zero for a user's form."""
        floor = self.surface.first.get("E", 0.0) if isinstance(self.form, PowerLawForm) else 0.0
        return floor * float(self._offset())

    @property
    def optimizer(self) -> str | None:
        """That of the law's runs, where it is known."""
        if self.recipe:
            return self.recipe.optimizer.name
        return self.family.optimizer if self.family else None

    @property
    def borrows_muon(self) -> bool:
        return any(each.is_borrowed for each in self.advantages)

    @property
    def as_fitted(self) -> "Law":
        """For runs with the optimizer of its own."""
        return replace(self, advantages=tuple(it for it in self.advantages if not it.is_borrowed))

    def with_optimizer(self, name: str | None) -> "Law":
        """The law for runs with this optimizer. Only Muon's advantage over Adam is borrowed."""
        is_adam = (self.optimizer or "adam").startswith("adam")
        if name != "muon" or not is_adam or self.borrows_muon:
            return self
        return replace(self, advantages=(*self.advantages, muon_advantage()))

    def optimizer_warnings(self, name: str | None) -> tuple[Diagnostic, ...]:
        """Where the loss is that of another optimizer, whose advantage is not taken off."""
        own = self.optimizer
        if name is None or own is None or own == name or own.startswith("adam") or self.recipe:
            return ()  # A study's recipe has warnings of its own.
        return (law_of_other_optimizer(own, name),)

    @property
    def noise(self) -> float | None:
        """The standard deviation of one run's log loss about the law."""
        return self.error.noise if self.error else None

    def params_of(self, shape: Dimensions[Any, Any]) -> Any:
        """The parameters of a shape, or of arrays of shapes, as this law counts them."""
        return count_params(shape, self.counting)

    def sparsity_of(self, shape: Dimensions[Any, Any]) -> Any:
        """Total over active parameters, as this law counts them."""
        total = self.params_of(shape)
        return total / (total - shape.idle_params)

    def usual_shape(self, params: FloatArray) -> dict[str, FloatArray]:
        """The width and layers that the fitted runs would have at these sizes."""
        if self.family is None or self.family.usual_shape is None:
            raise messages.law_needs_shape(self.name)
        return self.family.usual_shape.at(params)

    def loss(self, points: Points) -> FloatArray:
        """On fresh data, a power-law form's loss never rises with parameters or tokens."""
        runs = self._variables(points)
        loss = self.surface.loss(self._as_the_form_takes(runs))[0] * self._offset()
        return loss * np.exp(self._log_overfitting(runs)) if "unique_tokens" in runs else loss

    def loss_draws(self, points: Points) -> FloatArray | None:
        """Plausible losses of a new run, (draws, *points), or None where the source gives none.

        Each draw is one function of the variables, the same in every call.
        """
        if self.draws is None or self.error is None:
            return None
        runs = self._variables(points)
        taken = self._as_the_form_takes(runs)
        draws = self.error.applied(self.draws, taken)
        surest = self.expert_effect.surest_sparsity
        if self.advantages or (self._adds_experts(runs) and np.any(runs[SPARSITY] != surest)):
            shape = (len(draws), *(1,) * (draws.ndim - 1))
            drawn = self.surface.loss(self._as_the_form_takes(runs, shape))[0] * self._offset(shape)
            draws = draws * (drawn / self.surface.loss(taken))
        if "unique_tokens" not in runs:
            return draws
        rise = borrowed = self._log_overfitting(runs)
        if not self.models_repeats:
            fresh = self._equivalent(runs)
            borrowed = rise + np.log(self.surface.loss(taken) / self.surface.loss(fresh))[0]
        scores = even_scores(len(draws), _REPEATS_SCORE + 1)[-1].reshape(-1, *(1,) * rise.ndim)
        return draws * np.exp(rise + REPEATS_SPREAD * scores * borrowed)

    def predict(self, points: Points) -> list[Estimate]:
        """The loss of each point, with the 90% range for a new run."""
        flat = points.flat()
        losses = self.loss(flat)
        ends = []
        for first in range(0, len(losses), _POINTS_AT_ONCE):
            draws = self.loss_draws(flat.take(slice(first, first + _POINTS_AT_ONCE)))
            if draws is None:
                return [Estimate(loss) for loss in losses.tolist()]
            ends.append(np.sort(draws.T)[:, [round(q * (len(draws) - 1)) for q in QUANTILES]])
        low, high = np.concatenate(ends).T
        columns = losses, np.minimum(low, losses), np.maximum(high, losses)
        return list(map(Estimate, *(column.tolist() for column in columns)))

    def best_tokens(self, points: Points) -> FloatArray:
        """The length of lowest loss: endless, unless the model overfits. `tokens` is ignored."""
        endless = np.full(points.shape, MOST_TOKENS)
        if points.unique_tokens is None:
            return endless
        unique = np.broadcast_to(points.arrays()["unique_tokens"], points.shape)
        lengths = np.concatenate([endless[None], np.multiply.outer(_PASSES_TRIED, unique)])
        best = self.loss(replace(points, tokens=lengths)).argmin(axis=0)
        return np.take_along_axis(lengths, best[None], axis=0)[0]

    def tokens_for_loss(self, loss: ArrayLike, points: Points) -> FloatArray:
        """Tokens at which each point first reaches `loss`, or inf. `points.tokens` is ignored."""
        target = np.asarray(loss, float)

        def gap(log_tokens: Any) -> FloatArray:
            return np.log(self.loss(replace(points, tokens=np.exp(log_tokens))) / target)

        longest = np.log(self.best_tokens(replace(points, tokens=1.0)))
        root = find_root(gap, 0.0, longest, bisections=_BISECTIONS, secants=_SECANTS)
        return np.where(root.exists, np.exp(root.value), np.inf)

    def notes(self, points: Points) -> list[Diagnostic]:
        """For an answer: whose loss it is, and how far the points extrapolate."""
        notes = [
            messages.law_corpus(self.corpus, self.name, self.source),
            messages.law_counting(self.counting),
            self.fitted_range.extrapolation(points),
        ]
        if self.error and abs(bias := np.expm1(self.error.bias)) > _NOTABLE_BIAS:
            notes.append(messages.published_bias(float(bias)))
        if (rise := np.expm1(self._log_overfitting(points.arrays()).max())) > _NOTABLE_RISE:
            notes.append(messages.overfitting_added(float(rise)))
        if self._adds_experts(runs := points.flat().arrays()) and runs[SPARSITY].max() > 1:
            sparsest = points.flat().take([runs[SPARSITY].argmax()])
            (saving,) = self.expert_effect.multipliers(sparsest.arrays())
            most, seen = float(runs[SPARSITY].max()), self.expert_effect.seen
            notes.append(experts_effect(most, astuple(saving), seen))
        elif SPARSITY not in runs and self.usual_sparsity > 1:
            notes.append(sizes_are_active(self.usual_sparsity))
        for advantage in self.advantages:
            if advantage.is_borrowed:
                largest = points.flat().take(runs["params"].argmax())
                alike = replace(self, advantages=())._equivalent(largest.arrays())
                is_known = self.optimizer is not None or not self.is_fitted
                notes.append(muon_borrowed(astuple(advantage.multiplier(alike)), is_known))
        return notes

    def _log_overfitting(self, runs: Variables) -> FloatArray:
        shape = np.broadcast_shapes(*(each.shape for each in runs.values()))
        return np.broadcast_to(self.overfitting * OVERFITTING.log_rise(runs), shape)

    def _adds_experts(self, runs: Variables) -> bool:
        return SPARSITY in runs and not self.form.models_experts

    def _offset(self, shape: tuple[int, ...] = ()) -> FloatArray:
        return np.exp(sum(each.value("offset", shape) for each in self.advantages))

    def _equivalent(self, runs: Variables, shape: tuple[int, ...] = ()) -> Variables:
        """Runs of equal loss, of the kind that the formula was fitted to. `shape` is the draws'."""
        if self._adds_experts(runs):
            runs = self.expert_effect.equivalent(runs, shape[0] if shape else 0)
        for advantage in self.advantages:
            runs = advantage.equivalent(runs, shape)
        return runs

    def _as_the_form_takes(self, runs: Variables, shape: tuple[int, ...] = ()) -> Variables:
        alike = self._equivalent(runs, shape)
        return alike if self.models_repeats else on_fresh_data(alike)

    def _variables(self, points: Points) -> Variables:
        runs = points.arrays()
        if missing := [name for name in self.form.other_variables if name not in runs]:
            raise messages.law_needs_variables(self.name, missing)
        if self.experts:
            runs.setdefault(SPARSITY, np.array(self.usual_sparsity))
        if self.models_shape and not {"width", "layers"} <= runs.keys():
            runs |= self.usual_shape(runs["params"])
        return runs


def require_best_size(law: Law) -> None:
    """Refuse a law whose runs, with no help from a prior, cannot tell the best size."""
    if law.unknown_best_size is not None:
        raise NoAnswerError(law.unknown_best_size.diagnostic)


@dataclass(frozen=True, kw_only=True)
class Allocator:
    """A rule for the best size alone: N = scale · C^exponent."""

    name: str
    source: str
    counting: Counting = "total"
    fitted_range: FittedRange | None = None
    scale: float
    exponent: float
    draws: tuple[tuple[float, float], ...] = field(default=(), repr=False)
    """Plausible pairs of scale and exponent."""
    frontier: Law | None = None
    """A law of the loss that holds along the best sizes, and nowhere else."""
    recipe: Recipe | None = None
    warnings: tuple[Diagnostic, ...] = ()

    def params_for_flops(self, flops: ArrayLike) -> FloatArray:
        return self.scale * np.asarray(flops, float) ** self.exponent

    def loss_for_flops(self, flops: float) -> Estimate | None:
        """The loss at the best size, where the rule came with one."""
        if self.frontier is None:
            return None
        return self.frontier.predict(on_budget(self.params_for_flops(flops), flops))[0]

    def notes(self, points: Points) -> list[Diagnostic]:
        """For an answer: where the rule is from, and how far the points extrapolate."""
        rule = messages.size_rule(self.name, self.source)
        return [rule, self.fitted_range.extrapolation(points)] if self.fitted_range else [rule]


def on_budget(params: ArrayLike, flops: ArrayLike, sparsity: float | None = None) -> Points:
    """The runs of these active sizes that spend `flops`."""
    tokens = np.divide(flops, textbook_flops(np.asarray(params, float), 1))
    return Points(params, tokens, expert_sparsity=sparsity)


def best_size(law: Law | Allocator, flops: float, sparsity: float | None = None) -> Estimate:
    """Active parameters with the lowest loss for this compute, and the 90% range of that size."""
    if isinstance(law, Allocator):
        draws = np.array([scale * flops**exponent for scale, exponent in law.draws])
        return estimate_from(float(law.params_for_flops(flops)), draws)
    size = float(best_sizes(law, flops, sparsity))
    return estimate_from(size, best_size_draws(law, flops, sparsity))


def best_sizes(law: Law, flops: ArrayLike, sparsity: float | None = None) -> FloatArray:
    """The best size for each budget."""
    budgets = np.asarray(flops, float)[..., None]
    coarse = _lowest(law.loss, budgets, _LOG_RATIOS, sparsity)
    close = coarse[..., None] + np.linspace(-0.2, 0.2, 41)
    return _size(budgets[..., 0], _lowest(law.loss, budgets, close, sparsity))


def best_size_draws(law: Law, flops: float, sparsity: float | None = None) -> FloatArray:
    """The best size in each of the law's draws; empty if it has none."""
    if law.draws is None or law.error is None:
        return np.empty(0)
    bottoms = _size(flops, _lowest(law.loss_draws, flops, _LOG_RATIOS, sparsity))
    return bottoms * law.error.size_factors(flops, len(bottoms))


def estimate_from(value: float, draws: FloatArray) -> Estimate:
    """`value`, with the middle 90% of the draws stretched to include it."""
    if not len(draws):
        return Estimate(value)
    low, high = np.quantile(draws, QUANTILES, method="inverted_cdf")
    return Estimate(value, min(float(low), value), max(float(high), value))


def _size(flops: ArrayLike, log_ratio: FloatArray) -> FloatArray:
    return np.sqrt(np.divide(flops, textbook_flops(np.exp(log_ratio), 1)))


def _lowest(
    loss: Callable[[Points], FloatArray | None],
    flops: ArrayLike,
    log_ratios: FloatArray,
    sparsity: float | None,
) -> FloatArray:
    """The log ratio at the vertex of a parabola through the lowest three on an even grid."""
    losses = np.log(np.asarray(loss(on_budget(_size(flops, log_ratios), flops, sparsity))))
    middle = np.clip(losses.argmin(axis=-1, keepdims=True), 1, losses.shape[-1] - 2)
    left, centre, right = (np.take_along_axis(losses, middle + k, -1) for k in (-1, 0, 1))
    shift = np.clip((left - right) / np.maximum(2 * (left + right - 2 * centre), 1e-300), -1, 1)
    first, spacing = log_ratios[..., :1], np.diff(log_ratios[..., :2])
    return (first + (middle + shift) * spacing)[..., 0]
