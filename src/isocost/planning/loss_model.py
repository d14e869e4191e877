"""The loss of a planned run, and Monte Carlo samples of its loss, hours and dollars.

A run of N parameters on D tokens at batch B has the loss L(N_eff, D / overhead(B / B_best)). N_eff
is the size of the usual shape that learns as much, and the overhead is the extra tokens that a
batch away from the best one needs. That pair, with a mixture's sparsity, is a plan's `loss_basis`.

Samples combine the law's draws with independent normal errors in the shape effect and in the logs
of speed, serving cost, and the shortfall and lost time of a real project.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import NormalDist
from typing import NamedTuple, TypeVar

import numpy as np

from isocost.errors import NoAnswerError
from isocost.estimate import Estimate
from isocost.laws.law import MOST_TOKENS, Law, estimate_from
from isocost.laws.rates.law import LearningRateLaw, token_overhead
from isocost.laws.recipe import Blocks, Recipe
from isocost.laws.shape_effect import EffectiveSize, effective_size, usual_ratio_of
from isocost.laws.solver import find_root
from isocost.laws.variables import Family, Points
from isocost.messages import laws as messages
from isocost.planning.request import Request
from isocost.shapes.arrays import FloatArray, Numbers, ShapeArrays

_BISECTIONS, _SECANTS = 2, 4
_MOST_OVERHEAD_POWER = 4
"""The best batch grows with the run, so making up for a small one costs more than its overhead."""

SOURCES = ("law", "speed", "shape effect", "serving cost", "shortfall", "lost time")

_RESERVE_ROUNDS = 8
_RESERVE_ROOM = 1.02
"""The larger run that a reserve buys is less sure, so it needs a little more."""
_FEWEST_DRAWS = 1000
_LOG_STRETCHES = np.log(2) * np.linspace(-8, 12, 81)
"""Run lengths, over the planned one, among which each draw's crossing is sought."""

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ModelSize(EffectiveSize):
    """Models as the law of loss sees them, and what sets their learning rate and batch."""

    tuning_params: Numbers = None
    """Non-embedding, with every expert: the best learning rate follows those."""
    recipe_batch_tokens: Numbers = None
    """The batch that a study's recipe gives these models."""


@dataclass(frozen=True)
class LossModel:
    law: Law
    lr_law: LearningRateLaw
    unique_tokens: float | None = None
    tokens_so_far: float = 0
    """Those of a checkpoint that the run continues."""
    recipe: Recipe | None = None
    """That of the study behind the law, if the plan follows it."""
    textbook_sparsity: Numbers = 1
    """Total over active parameters, for runs that have no shape."""

    def __post_init__(self) -> None:
        if self.law.fitted_range.only:
            raise messages.law_lacks_counts(self.law.name, self.law.fitted_range.only)
        if others := self.law.form.other_variables:
            raise NoAnswerError(messages.form_needs_other_variables(self.law.name, others))

    @property
    def family(self) -> Family:
        return self.law.family or Family()

    @property
    def blocks(self) -> Blocks | None:
        return self.recipe.blocks if self.recipe else None

    @property
    def usual_ratio(self) -> float:
        return usual_ratio_of(self.law)

    def effective_size(self, shapes: ShapeArrays) -> ModelSize:
        return ModelSize(
            **vars(effective_size(self.law, shapes)),
            tuning_params=shapes.non_embedding_params,
            recipe_batch_tokens=self.recipe.batch_tokens(shapes) if self.recipe else None,
        )

    def textbook_size(self, active_params: Numbers, most_params: float | None) -> ModelSize:
        """Loss falls with sparsity, so each is as sparse as a limit on the total allows."""
        sparsity = np.clip((most_params or np.inf) / active_params, 1, self.textbook_sparsity)
        return ModelSize(params=active_params, sparsity=sparsity)

    def batch_ratio(self, sizes: ModelSize, tokens: Numbers, batch_tokens: Numbers) -> Numbers:
        """The batch over the best batch for the run."""
        in_all = tokens + self.tokens_so_far
        return batch_tokens / self.lr_law.batch_tokens(sizes.tuning_params, in_all)

    def batch_overhead(self, sizes: ModelSize, tokens: Numbers, batch_tokens: Numbers) -> Numbers:
        """Tokens at this batch, over those that the law's runs would need for the same loss.

        A study's law already holds the cost of its own batch, and another earns no credit.
        """
        overhead = token_overhead(self.batch_ratio(sizes, tokens, batch_tokens))
        if sizes.recipe_batch_tokens is None:
            return overhead
        own = token_overhead(self.batch_ratio(sizes, tokens, sizes.recipe_batch_tokens))
        return np.maximum(overhead / own, 1)

    def basis(self, sizes: ModelSize, tokens: Numbers, batch_tokens: Numbers = None) -> Points:
        """Runs of equal loss at the best batch. With no `batch_tokens`, these have it too."""
        if batch_tokens is not None:
            tokens = tokens / self.batch_overhead(sizes, tokens, batch_tokens)
        shape = (sizes.width, sizes.layers) if self.law.models_shape else ()
        run = Points(sizes.params, tokens + self.tokens_so_far, self.unique_tokens, *shape)
        return replace(run, expert_sparsity=sizes.sparsity)

    def loss(self, sizes: ModelSize, tokens: Numbers, batch_tokens: Numbers = None) -> FloatArray:
        return self.law.loss(self.basis(sizes, tokens, batch_tokens))

    def tokens_for_loss(self, loss: float, sizes: ModelSize) -> FloatArray:
        """At the best batch. Infinite where the loss is out of reach."""
        needed = self.law.tokens_for_loss(loss, self.basis(sizes, 1.0))
        return np.maximum(needed - self.tokens_so_far, 1)

    def tokens_at_batch(
        self, needed: FloatArray, sizes: ModelSize, batch_tokens: Numbers
    ) -> FloatArray:
        """Those that are worth as much as `needed` are at the best batch."""
        if batch_tokens is None:
            return needed
        log_needed = np.log(np.minimum(needed, MOST_TOKENS))

        def shortfall(log_tokens: FloatArray) -> FloatArray:
            overhead = self.batch_overhead(sizes, np.exp(log_tokens), batch_tokens)
            return np.asarray(log_needed + np.log(overhead) - log_tokens)

        ends = log_needed, log_needed + _MOST_OVERHEAD_POWER * shortfall(log_needed) + 1e-9
        root = find_root(shortfall, *ends, bisections=_BISECTIONS, secants=_SECANTS)
        return np.where(root.exists & np.isfinite(needed), np.exp(root.value), np.inf)


@cache
def normal_draws(count: int, source: str) -> FloatArray:
    """Evenly spaced quantiles in a fixed order of their own, so that every call agrees."""
    quantiles = [NormalDist().inv_cdf((rank + 0.5) / count) for rank in range(count)]
    return np.random.default_rng(SOURCES.index(source)).permutation(quantiles)


class _LossParts(NamedTuple):
    central: FloatArray
    errors: dict[str, FloatArray]
    """(draws, tokens), by source."""

    def summed(self, sources: tuple[str, ...]) -> FloatArray:
        losses = np.broadcast_to(self.central, self.errors["law"].shape)
        return sum((it for source, it in self.errors.items() if source in sources), losses)


@dataclass(frozen=True, kw_only=True)
class LossSamples:
    """Samples of one model's loss as a function of its training tokens."""

    loss_model: LossModel
    size: ModelSize
    tokens: float
    batch_tokens: float | None = None
    reference: tuple[float, float] | None = None
    """A run to be matched. What the law gets wrong about both runs alike is then no risk."""

    def _loss(self, size: ModelSize, tokens: Numbers) -> FloatArray:
        return self.loss_model.loss(size, tokens, self.batch_tokens)

    def _law_errors(self, law: Law, points: Points) -> FloatArray:
        """(draws, points), repeated until there are enough draws for the other sources."""
        central = np.atleast_1d(law.loss(points))
        draws = law.loss_draws(points)
        errors = 0 * central[None] if draws is None else draws.reshape(len(draws), -1) - central
        return np.tile(errors, (-(-_FEWEST_DRAWS // len(errors)), 1))

    def _parts(self, tokens: FloatArray, *, matched: bool) -> _LossParts:
        central = self._loss(self.size, tokens)
        law = self.loss_model.law
        errors = self._law_errors(law, self.loss_model.basis(self.size, tokens, self.batch_tokens))
        if matched and self.reference is not None:
            errors -= self._law_errors(law.as_fitted, Points(*self.reference, expert_sparsity=1))
            noise = (law.noise or 0) * central
            errors += normal_draws(len(errors), "law")[:, None] * noise
        smaller = replace(self.size, params=self.size.params * np.exp(-self.size.log_sd))
        by_shape = self._loss(smaller, tokens) - central
        by_shape = normal_draws(len(errors), "shape effect")[:, None] * by_shape
        return _LossParts(central, {"law": errors, "shape effect": by_shape})

    def draws(self, tokens: FloatArray) -> FloatArray:
        """(draws, tokens). A row is the same draw for any model."""
        return self._parts(tokens, matched=False).summed(SOURCES)

    @property
    def law_has_draws(self) -> bool:
        return bool(self.loss_model.law.draws)

    @cached_property
    def losses_against_target(self) -> FloatArray:
        """At the planned length."""
        return self._parts(np.array([self.tokens]), matched=True).summed(SOURCES)[:, 0]

    @cached_property
    def losses(self) -> FloatArray:
        return self.draws(np.array([self.tokens]))[:, 0]

    @cached_property
    def loss(self) -> Estimate:
        """It has no interval where the law's source gives none."""
        central = float(self._loss(self.size, self.tokens))
        return estimate_from(central, self.losses) if self.law_has_draws else Estimate(central)

    def chance_of(self, target_loss: float | None) -> float | None:
        if target_loss is None or not self.law_has_draws:
            return None
        return float(np.mean(self.losses_against_target <= target_loss))

    @cached_property
    def _stretched(self) -> _LossParts:
        return self._parts(self.tokens * np.exp(_LOG_STRETCHES), matched=True)

    def tokens_to_reach(self, loss: float, sources: tuple[str, ...] = SOURCES) -> FloatArray:
        """In each draw; infinite where this model would never get there."""
        gaps = self._stretched.summed(sources) - loss
        after = np.maximum((gaps <= 0).argmax(axis=1), 1)
        above, below = (gaps[np.arange(len(gaps)), column] for column in (after - 1, after))
        share = np.clip(above / np.maximum(above - below, 1e-12), 0, 1)
        stretch = np.interp(after - 1 + share, np.arange(len(_LOG_STRETCHES)), _LOG_STRETCHES)
        return np.where((gaps <= 0).any(axis=1), self.tokens * np.exp(stretch), np.inf)


def _log_normal(log_sd: float, tokens: Numbers, source: str) -> FloatArray:
    return np.exp(log_sd * normal_draws(max(np.size(tokens), _FEWEST_DRAWS), source))


@dataclass(frozen=True, kw_only=True)
class CostSamples:
    """Samples of hours = start-up + tokens / speed, and of dollars = hours × price + serving.

    `tokens` is a number or has one entry a sample. Only the errors in `sources` are applied.
    """

    tokens_per_hour: float
    log_sds: dict[str, float]
    """Of the hours after start-up, by source."""
    start_up_hours: float
    dollars_per_hour: float
    serving_dollars: float
    serving_log_sd: float = 0
    later_tokens: float = 0
    """The later phases, as tokens of the first that take as long."""

    def hours(self, tokens: Numbers, sources: tuple[str, ...] = SOURCES) -> Numbers:
        # Independent normal errors sum to one, whose evenly spaced draws have no sampling noise.
        log_sd = math.hypot(*(sd for source, sd in self.log_sds.items() if source in sources))
        factors = _log_normal(log_sd, tokens, "speed") if sources else 1.0
        return self.start_up_hours + (tokens + self.later_tokens) / self.tokens_per_hour * factors

    def training(self, tokens: Numbers, sources: tuple[str, ...] = SOURCES) -> Numbers:
        return self.hours(tokens, sources) * self.dollars_per_hour

    def serving(self, tokens: Numbers, sources: tuple[str, ...] = SOURCES) -> Numbers:
        if "serving cost" not in sources:
            return self.serving_dollars
        return self.serving_dollars * _log_normal(self.serving_log_sd, tokens, "serving cost")

    def dollars(self, tokens: Numbers, sources: tuple[str, ...] = SOURCES) -> Numbers:
        return self.training(tokens, sources) + self.serving(tokens, sources)


def with_reserve(
    request: Request, solve: Callable[[Request], tuple[LossSamples, T]]
) -> tuple[LossSamples, T]:
    """Solve for a lower target, until P(loss <= target) reaches the request's confidence.

    Each round lowers the aim by the gap between the loss's quantile and its central estimate.
    """
    samples, solution = solve(request)
    if request.target_loss is None or request.confidence == 0.5:
        return samples, solution
    if not samples.law_has_draws:
        raise messages.confidence_without_uncertainty(samples.loss_model.law.name)
    for _ in range(_RESERVE_ROUNDS):
        margin = (
            np.quantile(samples.losses_against_target, request.confidence, method="higher")
            - samples.loss.value
        )
        aim = request.target_loss - _RESERVE_ROOM * max(margin, 0)
        try:
            samples, solution = solve(replace(request, target_loss=aim))
        except NoAnswerError:
            raise messages.reserve_out_of_reach(
                request.confidence, request.target_loss, float(aim)
            ) from None
        if (samples.chance_of(request.target_loss) or 0) >= request.confidence:
            break
    return samples, solution
