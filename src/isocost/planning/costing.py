"""Candidates costed against a request.

A candidate trained on D tokens has

    hours   = start-up + D / tokens_per_hour × the gap of a real project (`overheads`)
    dollars = hours × GPUs × price + served tokens × dollars a served token
    loss    = L(shape, D, batch)

The goal fixes D and names the objective:

    goal    D                                    minimise
    loss    the most within budget or deadline   loss
    cost    the root of L = target               dollars
    time    the root of L = target               hours
    price   as given                             dollars, adjusted for the batch

subject to the limits on dollars, hours, GPUs, parameters, passes, batch, memory and serving.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from isocost.planning.loss_model import LossSamples, ModelSize
from isocost.planning.overheads import Stretch
from isocost.planning.request import Architecture, Request
from isocost.planning.search_space import Candidates, Indices, SearchSpace
from isocost.shapes.arrays import FloatArray, Numbers, take
from isocost.shapes.shape import textbook_flops

LARGEST_BATCH_RATIO = 4
FEWEST_STEPS = 50

_ROUNDING = 1e-9

Measure = Callable[["CostedCandidates"], FloatArray]
OBJECTIVE: Measure = attrgetter("objective")


@dataclass(frozen=True)
class CostedCandidates:
    """Tokens, hours, dollars and loss under a request, with an entry for each candidate.

    For a confidence p, the hours and the serving cost are multiplied by exp(zσ), where z = Φ⁻¹(p)
    and σ is the log standard deviation of each.
    """

    space: SearchSpace
    candidates: Candidates
    request: Request

    @cached_property
    def size(self) -> ModelSize:
        return self.space.effective_size(self.candidates.shape)

    @cached_property
    def params(self) -> FloatArray:
        return self.space.params[self.candidates.shape]

    @cached_property
    def active_params(self) -> FloatArray:
        return self.space.shapes.active_params[self.candidates.shape]

    @cached_property
    def batch_tokens(self) -> Numbers:
        batch = self.candidates.global_batch
        return None if batch is None else batch * self.space.context

    @cached_property
    def flops_per_gpu_s(self) -> FloatArray:
        """As 6ND."""
        per_gpu = self.candidates.tokens_per_s / self.candidates.gpus
        return textbook_flops(self.active_params, per_gpu)

    @cached_property
    def _reserve_sds(self) -> float:
        return NormalDist().inv_cdf(self.request.confidence)

    @cached_property
    def _tokens_per_hour(self) -> FloatArray:
        return np.where(self.candidates.tokens_per_s > 0, self.candidates.tokens_per_hour, 1e-30)

    @cached_property
    def _stretch(self) -> Stretch:
        candidates = self.candidates
        return candidates.gap.stretch(candidates.gpus, candidates.speed_log_sd, self._reserve_sds)

    @cached_property
    def serving_dollars_per_token(self) -> FloatArray:
        return self.space.serving(self.candidates.shape).dollars_per_token

    @cached_property
    def serving_dollars(self) -> FloatArray:
        if not self.request.served_tokens:
            return np.zeros(len(self.params))
        per_token = self.serving_dollars_per_token
        if self._reserve_sds:
            log_sd = self.space.serving_log_sd(self.candidates.shape)
            per_token = per_token * np.exp(self._reserve_sds * log_sd)
        return self.request.served_tokens * per_token

    @cached_property
    def tokens(self) -> FloatArray:
        """Whole steps: those that the goal needs, or the most that the limits pay for."""
        request, step = self.request, self.batch_tokens
        whole: np.ufunc = np.ceil
        if request.tokens is not None:
            tokens = np.full(len(self.params), request.tokens)
        elif request.target_loss is not None:
            needed = self.space.tokens_for_loss(request.target_loss, self.candidates.shape)
            tokens = self.space.loss_model.tokens_at_batch(needed, self.size, step)
        else:
            paid_hours: Numbers = np.inf
            if request.budget is not None:
                for_training = request.budget - self.serving_dollars
                paid_hours = for_training / self.candidates.dollars_per_hour
            hours = np.minimum(paid_hours, request.most_hours) - self.candidates.start_up_hours
            in_all = self._stretch.undone(hours) * self._tokens_per_hour
            tokens, whole = in_all - self.candidates.later_tokens, np.floor
        # A target needs what it needs, and the cap on passes then rules the candidate out.
        most = np.inf if request.target_loss is not None else request.most_tokens
        if step is None:
            return np.maximum(np.minimum(tokens, most), FEWEST_STEPS * self.space.context)
        steps = np.minimum(whole(tokens / step), np.floor(most / step))
        return np.maximum(steps, 1 if request.tokens else FEWEST_STEPS) * step

    def hours_for(self, tokens: FloatArray) -> FloatArray:
        tuned = (tokens + self.candidates.later_tokens) / self._tokens_per_hour
        return self.candidates.start_up_hours + self._stretch.applied(tuned)

    @cached_property
    def hours(self) -> FloatArray:
        return self.hours_for(self.tokens)

    @cached_property
    def training_dollars(self) -> FloatArray:
        return self.hours * self.candidates.dollars_per_hour

    @cached_property
    def dollars(self) -> FloatArray:
        return self.training_dollars + self.serving_dollars

    @cached_property
    def reachable(self) -> NDArray[np.bool_]:
        return np.isfinite(self.tokens)

    @cached_property
    def finite_tokens(self) -> FloatArray:
        return np.where(self.reachable, self.tokens, 1.0)

    @cached_property
    def loss(self) -> FloatArray:
        return self.space.loss_model.loss(self.size, self.finite_tokens, self.batch_tokens)

    @cached_property
    def batch_ratio(self) -> FloatArray:
        if self.batch_tokens is None:
            return np.ones(len(self.params))
        return self.space.loss_model.batch_ratio(self.size, self.finite_tokens, self.batch_tokens)

    @cached_property
    def adjusted_dollars(self) -> FloatArray:
        """At a fixed length a poor batch costs loss, so its token overhead is charged instead."""
        if self.request.tokens is None:
            return self.dollars
        overhead: Numbers = 1.0
        if self.batch_tokens is not None:
            overhead = self.space.loss_model.batch_overhead(
                self.size, self.finite_tokens, self.batch_tokens
            )
        return self.training_dollars * overhead + self.serving_dollars

    @cached_property
    def objective(self) -> FloatArray:
        goal = self.request.goal
        return (
            self.loss if goal == "loss" else self.hours if goal == "time" else self.adjusted_dollars
        )

    def _shares_of_limits(self) -> Iterator[Numbers]:
        request, candidates = self.request, self.candidates
        yield self.hours / request.most_hours
        if request.budget is not None:
            yield self.dollars / request.budget
        if request.most_passes is not None:
            yield self.tokens / request.most_tokens
        if request.most_params is not None:
            yield self.params / request.most_params
        # GPUs that must all be used take the batch that they need, and pay for it in loss.
        is_free = request.global_batch is None and not request.exact_gpus
        if is_free and candidates.global_batch is not None and self.space.loss_model.recipe:
            yield FEWEST_STEPS * self.batch_tokens / self.finite_tokens
        elif is_free and candidates.global_batch is not None:
            yield np.where(candidates.global_batch > 1, self.batch_ratio / LARGEST_BATCH_RATIO, 0)
        if request.served_tokens or self.space.limits_serving:
            yield np.where(np.isinf(self.serving_dollars_per_token), np.inf, 0)
        yield np.where(candidates.tokens_per_s > 0, 0, np.inf)

    @cached_property
    def excess(self) -> FloatArray:
        """max(0, used / allowed - 1) over all limits: the constraint violation."""
        share = np.max(list(self._shares_of_limits()), axis=0)
        return np.where(share > 1 + _ROUNDING, share - 1, 0)

    @cached_property
    def feasible(self) -> NDArray[np.bool_]:
        return self.excess == 0

    @cached_property
    def best(self) -> int:
        """The argmin of (excess, objective, dollars), in that order of priority."""
        return int(np.lexsort((self.adjusted_dollars, self.objective, self.excess))[0])

    def least(self, measure: FloatArray, among: NDArray[np.bool_] | bool = True) -> int | None:
        """The feasible candidate with the least of `measure`, if there is one."""
        allowed = np.flatnonzero(self.feasible & among)
        return int(allowed[measure[allowed].argmin()]) if len(allowed) else None

    def ranks(self, measure: Measure) -> Indices:
        """From 0, by excess, then `measure`, then dollars."""
        return np.argsort(np.lexsort((self.adjusted_dollars, measure(self), self.excess)))

    def single(self, entry: Numbers) -> "CostedCandidates":
        return CostedCandidates(self.space, take(self.candidates, [entry]), self.request)

    # Of a single candidate

    @property
    def cluster(self) -> int:
        return int(self.candidates.cluster[0])

    @property
    def shape(self) -> int:
        return int(self.candidates.shape[0])

    @property
    def architecture(self) -> Architecture:
        return "moe" if self.space.is_mixture[self.shape] else "dense"

    @property
    def key(self) -> tuple[object, ...]:
        batch = self.batch_tokens
        return self.cluster, self.shape, self.candidates.gpus[0], batch is not None and batch[0]

    @cached_property
    def loss_samples(self) -> LossSamples:
        return LossSamples(
            loss_model=self.space.loss_model,
            size=take(self.size, 0),
            tokens=float(self.tokens[0]),
            batch_tokens=float(self.batch_tokens[0]),
            reference=self.request.reference,
        )

    @cached_property
    def central(self) -> "CostedCandidates":
        """The same run, with no reserve held and no budget."""
        unlimited = replace(self.request, budget=None, soonest=False, confidence=0.5)
        return replace(self, request=replace(unlimited, tokens=float(self.tokens[0])))

    @property
    def same_loss(self) -> Request:
        """For the cheapest run of this one's loss, within its limits other than the budget."""
        return replace(self.central.request, tokens=None, target_loss=float(self.loss[0]))
