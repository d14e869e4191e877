"""Candidates costed against a request, and the search for the best of them.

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

Pricing the whole lattice would take minutes, so the search is coarse to fine. A survey prices one
shape for each doubling of size on each doubling of GPUs. Local search then prices the neighbours
of the best candidate, until it has no new ones. That is done on one stack. The others are then
tried on the best shape, and one that takes the lead is searched in the same way. A few named shapes
are surveyed on every stack.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from isocost.hardware.layout import stated_gpus
from isocost.laws.shape_effect import USUAL_RATIO
from isocost.planning.layouts import batch_multiple, batch_of_every_replica
from isocost.planning.loss_model import EffectiveSize
from isocost.planning.overheads import Stretch
from isocost.planning.request import Request
from isocost.planning.search_space import (
    MOST_GPUS,
    Candidates,
    Indices,
    SearchSpace,
    batches_near,
    gpu_counts,
    shared_evenly,
)
from isocost.shapes.arrays import FloatArray, Numbers, join, take
from isocost.units import HOURS_PER_DAY

LARGEST_BATCH_RATIO = 4
FEWEST_STEPS = 50
TOLERANCE = 0.02

_TOLERANCE_WITH_DEADLINE = 0.005
_ROUNDING = 1e-9
_MOST_HOURS_UNASKED = 365 * HOURS_PER_DAY

# The survey, and the neighbourhood of the local search as factors of size and GPU count.
_FEW_SHAPES = 16
_SURVEYED_SIZES = 8
_SIZE_WINDOW = 1.9
_GPU_WINDOW = 2.1
_NEAREST_COUNTS = 5
_SAME_SIZE = 1.05
_MOST_ZOOMS = 8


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
    def size(self) -> EffectiveSize:
        return self.space.effective_size(self.candidates.shape)

    @cached_property
    def params(self) -> FloatArray:
        return self.space.params[self.candidates.shape]

    @cached_property
    def batch_tokens(self) -> Numbers:
        batch = self.candidates.global_batch
        return None if batch is None else batch * self.space.context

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
    def serving_dollars(self) -> FloatArray:
        if not self.request.served_tokens:
            return np.zeros(len(self.params))
        per_token = self.space.serving_dollars_per_token[self.candidates.shape]
        if self._reserve_sds:
            log_sd = self.space.serving_log_sd[self.candidates.shape]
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
            tokens = self.space.loss_model.tokens_for_loss(request.target_loss, self.size, step)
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
            yield np.where(
                np.isinf(self.space.serving_dollars_per_token[candidates.shape]), np.inf, 0
            )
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


class Search:
    """Caches the candidates that it has priced, so that related requests share them."""

    def __init__(self, space: SearchSpace) -> None:
        self.space = space
        self._candidates: list[Candidates] = []
        self._priced: set[tuple[float, ...]] = set()
        self._leaders: Sequence[int] = np.unique(space.rentals).tolist()
        """The clusters that a survey covers: one stack for each kind of GPU."""

    def costed(self, request: Request) -> CostedCandidates:
        """Every candidate so far that has no more GPUs than the request allows."""
        self._candidates = [join(self._candidates)]
        (candidates,) = self._candidates
        allowed = candidates.gpus <= (request.most_gpus or np.inf)
        if request.exact_gpus and request.most_gpus:
            allowed = candidates.gpus == request.most_gpus
        return CostedCandidates(self.space, take(candidates, allowed), request)

    def counts(self, cluster: int, request: Request) -> FloatArray:
        """Whole multiples of the GPUs that the given splits take."""
        if request.exact_gpus and request.most_gpus:
            return np.array([float(request.most_gpus)])
        gpu, unit = self.space.clusters[cluster].gpu, stated_gpus(self.space.layout)
        most = request.most_gpus or (unit if gpu.family == "cpu" else max(MOST_GPUS, unit))
        return unit * gpu_counts(most // unit, math.lcm(unit, gpu.gpus_per_node) // unit)

    def rough(
        self, cluster: int, shapes: Indices, counts: FloatArray, request: Request
    ) -> CostedCandidates:
        pairs = np.repeat(shapes, len(counts)), np.tile(counts, len(shapes))
        return CostedCandidates(self.space, self.space.rough_candidates(cluster, *pairs), request)

    def price(self, cluster: int, shapes: Indices, counts: FloatArray, request: Request) -> int:
        """Price these shapes on these GPU counts, and return how many candidates were new."""
        rough = self.rough(cluster, shapes, counts, request)
        shape, gpus = rough.candidates.shape, rough.candidates.gpus
        if request.global_batch is None:
            layout, sequences = self.space.layout, 1 / _batch_ratio_of_one_sequence(rough)
            multiple = batch_multiple(layout, gpus)
            if rough.size.recipe_batch_tokens is None:
                batches = batches_near(sequences, multiple)
            else:
                sequences = rough.size.recipe_batch_tokens / self.space.context
                batches = shared_evenly(sequences, multiple)[:, None]
            if request.exact_gpus:
                enough = np.maximum(sequences, batch_of_every_replica(layout, gpus) / 2)
                batches = np.hstack([batches, batches_near(enough, multiple)])
        else:
            batches = np.full((len(gpus), 1), float(request.global_batch))
        rows = np.broadcast_arrays(cluster, shape[:, None], gpus[:, None], batches)
        wanted = set(map(tuple, np.stack(rows, axis=-1).reshape(-1, 4).tolist()))
        if new := sorted(wanted - self._priced):
            self._priced.update(new)
            _, shape, gpus, batch = np.array(new).T
            self._candidates.append(
                self.space.candidates(cluster, shape.astype(np.intp), gpus, batch)
            )
        return len(new)

    def survey(self, request: Request, sizes: int = _SURVEYED_SIZES) -> None:
        """The most promising doublings of size, on every doubling of GPUs."""
        space = self.space
        shapes = np.arange(len(space.shapes))
        for cluster in self._leaders:
            counts = self.counts(cluster, request)
            if len(space.shapes) > _FEW_SHAPES:
                octaves = np.arange(*np.log2([space.params.min(), 2 * space.params.max()]))
                shapes = np.unique([space.nearest(2.0**size, USUAL_RATIO) for size in octaves])
                counts = counts[(np.log2(counts / counts[0]) % 1 == 0) | (counts == counts[-1])]
                rough = self.rough(cluster, shapes, counts, request)
                centre = rough.params[rough.best]
                # Memory and communication, which the rough speed ignores, favour smaller models.
                distance = np.abs(np.log2(space.params[shapes] / centre) + sizes / 8)
                shapes = shapes[np.argsort(distance)[:sizes]]
            self.price(cluster, shapes, counts, request)

    def explore(self, request: Request) -> CostedCandidates:
        """Survey, then local search on each kind of GPU. Returns every candidate priced so far."""
        if len(self.space.shapes) <= _FEW_SHAPES:
            self._leaders = range(len(self.space.clusters))
        self.survey(request)
        for _ in range(_MOST_ZOOMS):
            costed = self.costed(request)
            rentals = self.space.rentals[costed.candidates.cluster]
            bests = [_best_among(costed, rentals == each) for each in np.unique(rentals)]
            self._leaders = [int(best.candidates.cluster[0]) for best in bests]
            if not sum(self._zoom(best) or self._try_other_stacks(best) for best in bests):
                return costed
        return self.costed(request)

    def _counts_near(self, best: CostedCandidates) -> FloatArray:
        counts = self.counts(best.candidates.cluster[0], best.request)
        off_count = np.abs(np.log(counts / best.candidates.gpus))
        nearest = np.argsort(off_count)[:_NEAREST_COUNTS]
        return counts[nearest[off_count[nearest] < np.log(_GPU_WINDOW)]]

    def _zoom(self, best: CostedCandidates) -> int:
        """Price the sizes and GPU counts near `best`, and its shape on every count."""
        request, cluster = best.request, int(best.candidates.cluster[0])
        off_size = np.abs(np.log(self.space.params / best.params))
        shapes = np.flatnonzero(off_size < np.log(_SIZE_WINDOW))
        priced = self.price(cluster, shapes, self._counts_near(best), request)
        counts = self.counts(cluster, request)
        return priced + self.price(cluster, best.candidates.shape, counts, request)

    def _try_other_stacks(self, best: CostedCandidates) -> int:
        """Price its shape on them, near its GPU count; or on every count, if it breaks a limit."""
        rentals, cluster = self.space.rentals, int(best.candidates.cluster[0])
        counts = self._counts_near(best) if best.feasible[0] else self.counts(cluster, best.request)
        stacks = np.flatnonzero(rentals == rentals[cluster]).tolist()
        return sum(self.price(each, best.candidates.shape, counts, best.request) for each in stacks)


def _best_among(costed: CostedCandidates, among: NDArray[np.bool_]) -> CostedCandidates:
    entries = np.flatnonzero(among)
    keys = costed.adjusted_dollars, costed.objective, costed.excess
    return _single(costed, entries[np.lexsort([key[entries] for key in keys])[0]])


def _batch_ratio_of_one_sequence(rough: CostedCandidates) -> FloatArray:
    space = rough.space
    return space.loss_model.batch_ratio(rough.size, rough.finite_tokens, space.context)


def tolerance(request: Request) -> float:
    """The share of cost given up for an earlier finish."""
    return TOLERANCE if request.deadline_hours is None else _TOLERANCE_WITH_DEADLINE


def choose(search: Search, request: Request) -> CostedCandidates | None:
    """The plan, as a single candidate; None where nothing is within the limits.

    With C* the least cost and ε the tolerance, it minimises hours over candidates of the best size
    that cost at most (1 + ε) C*. A budget B is searched at B / (1 + ε), which fixes the loss and
    leaves room for that. The goal `time` takes the cheapest within 2% of the fewest hours.
    """
    slack = 1 + tolerance(request)
    lean = request
    if request.goal == "loss" and request.budget is not None:
        lean = replace(request, budget=request.budget / slack)
    costed = search.explore(lean)
    best = costed.best
    if not costed.feasible[best]:
        is_open = request.deadline_hours is None and not request.exact_gpus
        if request.tokens and request.most_gpus and is_open:
            # The user fixed the run and its GPUs, and a default is no reason to refuse it.
            return choose(
                search, replace(request, deadline_hours=_MOST_HOURS_UNASKED, soonest=True)
            )
        return None
    if request.goal == "time":
        soon = costed.hours <= costed.hours[best] * (1 + TOLERANCE)
        return _single(costed, costed.least(costed.adjusted_dollars, soon))
    alike = np.abs(np.log(costed.params / costed.params[best])) < np.log(_SAME_SIZE)
    if search.space.named:
        alike = costed.candidates.shape == costed.candidates.shape[best]
    if request.goal == "loss":
        request = replace(request, target_loss=float(costed.loss[best]))
    similar = CostedCandidates(search.space, take(costed.candidates, alike), request)
    sooner = (similar.adjusted_dollars <= costed.adjusted_dollars[best] * slack) & (
        similar.hours < costed.hours[best] / slack
    )
    soonest = similar.least(similar.hours, sooner)
    return _single(costed, best) if soonest is None else _single(similar, soonest)


def _single(costed: CostedCandidates, entry: int | None) -> CostedCandidates:
    return CostedCandidates(costed.space, take(costed.candidates, [entry]), costed.request)
