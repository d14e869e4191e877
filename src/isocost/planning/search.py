"""The search for the best candidate, and the choice among those that are nearly as good.

Finding one candidate's fastest layout takes up to a millisecond, and the lattice has millions. So
candidates are first costed at a hopeful speed (`speed_estimates`), and only those that would then
beat the best so far are priced. The search starts from the best of a coarse grid, and prices around
its best candidate until that stops moving. It does so for each kind of GPU and each architecture,
on one stack. The other stacks are then tried on the best shape, and one that takes the lead is
searched in the same way. A few named shapes are priced in full.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from isocost.hardware.layout import stated_gpus
from isocost.hardware.search import best_of_each
from isocost.planning.costing import OBJECTIVE, CostedCandidates, Measure
from isocost.planning.layouts import batch_multiple, batch_of_every_replica
from isocost.planning.request import ENDLESS_HOURS, Request
from isocost.planning.search_space import (
    FEW_SHAPES,
    MOST_GPUS,
    Candidates,
    Indices,
    SearchSpace,
    batches_near,
    gpu_counts,
    shared_evenly,
)
from isocost.planning.speed_estimates import hopeful_speeds
from isocost.shapes.arrays import FloatArray, Numbers, join, take
from isocost.units import HOURS_PER_DAY

TOLERANCE = 0.02

_TOLERANCE_WITH_DEADLINE = 0.005
_MOST_HOURS_UNASKED = 365 * HOURS_PER_DAY
_SAME_SIZE = 1.05

# The neighbourhood of a candidate, as factors.
_SIZE_WINDOW, _EXPERTS_WINDOW, _GPU_WINDOW = 1.9, 2.1, 2.1
_NEAREST_COUNTS, _COUNTS_ON_OTHER_STACKS = 5, 3

# How many are priced.
_MOST_ROUNDS = 12
_IN_A_ROUND = 48
_OF_EACH_SHAPE = 4
_PAIRS_PER_CANDIDATE = 2
_NEARLY_AS_FAST = 0.95


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Where to look for better candidates: these shapes of one architecture, on these counts."""

    request: Request
    cluster: int
    shapes: Indices
    counts: FloatArray
    most: int
    """How many of each group may be priced."""
    groups: Callable[[CostedCandidates], Numbers] | None = None
    """A label for each candidate. The best of each group is sought."""
    measure: Measure = OBJECTIVE
    on_every_count: int | None = None
    """One of the shapes, which is also tried on all the other counts."""

    def labels(self, costed: CostedCandidates) -> Indices:
        if self.groups is None:
            return np.zeros(len(costed.params), np.intp)
        return np.unique(self.groups(costed), return_inverse=True)[1]


def _pairs(shapes: Indices, counts: FloatArray) -> tuple[Indices, FloatArray]:
    return np.repeat(shapes, len(counts)), np.tile(counts, len(shapes))


class Search:
    """Keeps the candidates that it has priced, so that related requests share them."""

    def __init__(self, space: SearchSpace) -> None:
        self.space = space
        self._candidates = space.no_candidates()
        self._priced: set[tuple[float, ...]] = set()
        self._explored: list[tuple[Request, Measure]] = []

    def costed(self, request: Request) -> CostedCandidates:
        """Every candidate so far that has the architecture and the GPUs that the request allows."""
        candidates = self._candidates
        allowed = candidates.gpus <= (request.most_gpus or np.inf)
        if request.exact_gpus and request.most_gpus:
            allowed = candidates.gpus == request.most_gpus
        allowed &= self.space.has_architecture(request.architecture)[candidates.shape]
        return CostedCandidates(self.space, take(candidates, allowed), request)

    def counts(self, cluster: int, request: Request) -> FloatArray:
        """Whole multiples of the GPUs that the given splits take."""
        if request.exact_gpus and request.most_gpus:
            return np.array([float(request.most_gpus)])
        gpu, unit = self.space.clusters[cluster].gpu, stated_gpus(self.space.layout)
        most = request.most_gpus or (unit if gpu.family == "cpu" else max(MOST_GPUS, unit))
        return unit * gpu_counts(most // unit, math.lcm(unit, gpu.gpus_per_node) // unit)

    def doublings(self, cluster: int, request: Request) -> FloatArray:
        """Those of `counts` that double the least one, and the most."""
        counts = self.counts(cluster, request)
        return np.asarray(counts[(np.log2(counts / counts[0]) % 1 == 0) | (counts == counts[-1])])

    def counts_near(self, best: CostedCandidates) -> FloatArray:
        """The nearest is first."""
        counts = self.counts(best.cluster, best.request)
        off_count = np.abs(np.log(counts / best.candidates.gpus))
        nearest = np.argsort(off_count)[:_NEAREST_COUNTS]
        return counts[nearest[off_count[nearest] < np.log(_GPU_WINDOW)]]

    # Estimating and pricing

    def _estimated(
        self, cluster: int, shape: Indices, gpus: FloatArray, batch: FloatArray | None
    ) -> Candidates:
        """The shapes are of one architecture, and only candidates of that one inform them."""
        priced, is_mixture = self._candidates, self.space.is_mixture
        alike = (priced.cluster == cluster) & (is_mixture[priced.shape] == is_mixture[shape[0]])
        speeds = hopeful_speeds(self.space, cluster, shape, gpus, batch, take(priced, alike))
        return self.space.candidates_at(cluster, shape, gpus, batch, speeds)

    def rough(
        self, cluster: int, shapes: Indices, counts: FloatArray, request: Request
    ) -> CostedCandidates:
        """Each shape on each count, at a hopeful speed and the best batch."""
        estimated = self._estimated(cluster, *_pairs(shapes, counts), None)
        return CostedCandidates(self.space, estimated, request)

    def _batches(self, rough: CostedCandidates) -> FloatArray:
        """The global batches that are worth trying, (candidates, batches)."""
        request, layout, gpus = rough.request, self.space.layout, rough.candidates.gpus
        if request.global_batch is not None:
            return np.full((len(gpus), 1), float(request.global_batch))
        multiple = batch_multiple(layout, gpus)
        if rough.size.recipe_batch_tokens is None:
            ratio_of = self.space.loss_model.batch_ratio
            sequences = 1 / ratio_of(rough.size, rough.finite_tokens, self.space.context)
            batches = batches_near(sequences, multiple)
        else:
            sequences = rough.size.recipe_batch_tokens / self.space.context
            batches = shared_evenly(sequences, multiple)[:, None]
        if request.exact_gpus:
            enough = np.maximum(sequences, batch_of_every_replica(layout, gpus) / 2)
            batches = np.hstack([batches, batches_near(enough, multiple)])
        return batches

    def _unpriced(self, rough: CostedCandidates, entries: Numbers = ...) -> FloatArray:
        """Rows of cluster, shape, GPUs and batch, for those entries at each of their batches."""
        of = rough.candidates
        columns = of.cluster[entries, None], of.shape[entries, None], of.gpus[entries, None]
        rows = np.stack(np.broadcast_arrays(*columns, self._batches(rough)[entries]), axis=-1)
        wanted = set(map(tuple, rows.reshape(-1, 4).tolist()))
        return np.array(sorted(wanted - self._priced)).reshape(-1, 4)

    def _price(self, wanted: Iterable[FloatArray]) -> int:
        """In one pass for each cluster, since a pass costs as much as dozens of candidates."""
        rows = np.unique(np.vstack([np.empty((0, 4)), *wanted]), axis=0)
        self._priced.update(map(tuple, rows.tolist()))
        for cluster in np.unique(rows[:, 0]):
            _, shape, gpus, batch = rows[rows[:, 0] == cluster].T
            new = self.space.candidates(int(cluster), shape.astype(np.intp), gpus, batch)
            self._candidates = join([self._candidates, new])
        return len(rows)

    def _promising(self, probe: Probe) -> FloatArray:
        """In each group, the unpriced candidates that may beat all the priced ones."""
        if not len(probe.shapes) or not len(probe.counts):
            return np.empty((0, 4))
        shape, gpus = _pairs(probe.shapes, probe.counts)
        if probe.on_every_count is not None:
            more = np.setdiff1d(self.counts(probe.cluster, probe.request), probe.counts)
            shape, gpus = np.r_[shape, np.full(len(more), probe.on_every_count)], np.r_[gpus, more]
        estimated = self._estimated(probe.cluster, shape, gpus, None)
        rough = CostedCandidates(self.space, estimated, probe.request)
        most_pairs = _PAIRS_PER_CANDIDATE * probe.most
        pairs = best_of_each(probe.labels(rough), -rough.ranks(probe.measure), most_pairs)
        if not len(rows := self._unpriced(rough, pairs)):
            return rows
        shape, priced = rows[:, 1].astype(np.intp), self.costed(probe.request).candidates
        is_rival = np.isin(priced.shape, probe.shapes)
        is_rival &= self.space.rentals[priced.cluster] == self.space.rentals[probe.cluster]
        pool = [self._estimated(probe.cluster, shape, *rows.T[2:]), take(priced, is_rival)]
        costed = CostedCandidates(self.space, join(pool), probe.request)
        labels, ranks, count = probe.labels(costed), costed.ranks(probe.measure), len(rows)
        to_beat = np.full(labels.max() + 1, len(ranks))
        np.minimum.at(to_beat, labels[count:], ranks[count:])
        is_ahead = ranks < to_beat[labels]
        ahead = np.flatnonzero(is_ahead & costed.feasible if probe.groups else is_ahead)
        of_shape = labels[ahead] * len(self.space.shapes) + shape[ahead]
        ahead = ahead[best_of_each(of_shape, -ranks[ahead], _OF_EACH_SHAPE)]
        return rows[ahead[best_of_each(labels[ahead], -ranks[ahead], probe.most)]]

    def probe(self, *probes: Probe) -> int:
        """Price what each finds promising, and return how many candidates were new."""
        return self._price([self._promising(each) for each in probes])

    # Local search

    def explore(self, request: Request, measure: Measure = OBJECTIVE) -> CostedCandidates:
        """Search for the least `measure`. Returns every candidate priced so far."""
        space = self.space
        asked = [replace(request, architecture=it) for it in space.architectures(request)]
        asked = [each for each in asked if (each, measure) not in self._explored]
        self._explored += [(each, measure) for each in asked]
        if len(space.shapes) <= FEW_SHAPES:
            self._price(
                self._unpriced(self.rough(cluster, shapes, self.counts(cluster, each), each))
                for cluster in range(len(space.clusters))
                for each in asked
                for shapes in [np.flatnonzero(space.has_architecture(each.architecture))]
            )
            return self.costed(request)
        rentals = np.unique(space.rentals).tolist()
        bests = [self._start(each, rental, measure) for each in asked for rental in rentals]
        while bests:
            bests = self._settled(bests, measure)
            self._price(rows for it in bests for rows in self._on_other_stacks(it, measure))
            leaders = [self._best(best.request, best.cluster, measure) or best for best in bests]
            bests = [
                new
                for new, old in zip(leaders, bests, strict=True)
                if new.key != old.key and new.candidates.tokens_per_s[0]
            ]
        return self.costed(request)

    def _best(self, request: Request, cluster: int, measure: Measure) -> CostedCandidates | None:
        """Of those priced on this cluster's GPUs, under any stack."""
        costed, rentals = self.costed(request), self.space.rentals
        entries = np.flatnonzero(rentals[costed.candidates.cluster] == rentals[cluster])
        if not len(entries):
            return None
        return costed.single(entries[costed.ranks(measure)[entries].argmin()])

    def _start(self, request: Request, rental: int, measure: Measure) -> CostedCandidates:
        """The best of the coarse grid, on the stack that leads so far."""
        best = self._best(request, rental, measure)
        cluster = rental if best is None else best.cluster
        counts = self.doublings(cluster, request)
        rough = self.rough(cluster, self.space.coarse(request.architecture), counts, request)
        return rough.single(rough.ranks(measure).argmin())

    def _settled(self, starts: list[CostedCandidates], measure: Measure) -> list[CostedCandidates]:
        """Each start's best candidate, once a round of its neighbours has none better."""
        bests, moving = list(starts), list(range(len(starts)))
        for _ in range(_MOST_ROUNDS):
            self.probe(*(self._around(bests[place], measure) for place in moving))
            for place in list(moving):
                old = bests[place]
                bests[place] = self._best(old.request, old.cluster, measure) or old
                if not bests[place].candidates.tokens_per_s[0]:
                    # Nothing fits so far, which the estimates now know.
                    bests[place] = self._start(old.request, old.cluster, measure)
                if bests[place].key == old.key:
                    moving.remove(place)
            if not moving:
                break
        return bests

    def _around(self, best: CostedCandidates, measure: Measure) -> Probe:
        """The sizes, sparsities and GPU counts near `best`, and its shape on every count."""
        return Probe(
            request=best.request,
            cluster=best.cluster,
            shapes=self.space.near(best.shape, _SIZE_WINDOW, _EXPERTS_WINDOW),
            counts=self.counts_near(best),
            most=_IN_A_ROUND,
            measure=measure,
            on_every_count=best.shape,
        )

    def _on_other_stacks(self, best: CostedCandidates, measure: Measure) -> Iterable[FloatArray]:
        """Its shape near its GPU count; or on every count, if it breaks a limit.

        Once a stack has been tried, it gets those neighbours that may win, if it has ever been
        nearly as fast.
        """
        rentals, request = self.space.rentals, best.request
        counts = self.counts(best.cluster, request)
        if best.feasible[0]:
            counts = self.counts_near(best)[:_COUNTS_ON_OTHER_STACKS]
        priced = self.costed(request)
        for cluster in np.flatnonzero(rentals == rentals[best.cluster]).tolist():
            fastest = priced.flops_per_gpu_s[priced.candidates.cluster == cluster].max(initial=0)
            if not fastest or not best.feasible[0]:
                yield self._unpriced(self.rough(cluster, best.candidates.shape, counts, request))
            elif cluster != best.cluster and fastest > _NEARLY_AS_FAST * best.flops_per_gpu_s[0]:
                yield self._promising(replace(self._around(best, measure), cluster=cluster))


def tolerance(request: Request) -> float:
    """The share of cost given up for an earlier finish."""
    return TOLERANCE if request.deadline_hours is None else _TOLERANCE_WITH_DEADLINE


def _lean(request: Request) -> Request:
    """With the share of a budget set aside that may go to an earlier finish."""
    if request.goal != "loss" or request.budget is None:
        return request
    return replace(request, budget=request.budget / (1 + tolerance(request)))


def choose(search: Search, request: Request) -> CostedCandidates | None:
    """The plan, as a single candidate; None where nothing is within the limits.

    With C* the least cost and ε the tolerance, it minimises hours over candidates of the best size
    that cost at most (1 + ε) C*. A budget B is searched at B / (1 + ε), which fixes the loss and
    leaves room for that. The goal `time` takes the cheapest within 2% of the fewest hours.
    """
    costed = search.explore(_lean(request))
    if not costed.feasible.any() and request.target_loss is not None:
        # A local search may stop just short of the deadline, so a refusal takes a second one.
        search.explore(replace(request, deadline_hours=ENDLESS_HOURS), attrgetter("hours"))
        costed = search.costed(request)
    if not costed.feasible.any():
        is_open = request.deadline_hours is None and not request.exact_gpus
        if request.tokens and request.most_gpus and is_open:
            # The user fixed the run and its GPUs, and a default is no reason to refuse it.
            return choose(
                search, replace(request, deadline_hours=_MOST_HOURS_UNASKED, soonest=True)
            )
        return None
    best = costed.single(costed.best)
    if request.goal == "time":
        soon = costed.hours <= best.hours * (1 + TOLERANCE)
        return costed.single(costed.least(costed.adjusted_dollars, soon))
    space, slack = search.space, 1 + tolerance(request)
    if request.goal == "loss":
        request = replace(request, target_loss=float(best.loss[0]))
    alike = best.candidates.shape if space.named else space.near(best.shape, _SAME_SIZE, 1)
    most_dollars = float(best.adjusted_dollars[0]) * slack
    counts = search.counts(best.cluster, request)
    search.probe(
        Probe(
            request=replace(request, budget=most_dollars),
            cluster=best.cluster,
            shapes=alike,
            counts=counts[counts > best.candidates.gpus],
            groups=attrgetter("candidates.gpus"),
            most=_OF_EACH_SHAPE,
            measure=attrgetter("adjusted_dollars"),
        )
    )
    priced = search.costed(request).candidates
    similar = CostedCandidates(space, take(priced, np.isin(priced.shape, alike)), request)
    sooner = (similar.adjusted_dollars <= most_dollars) & (similar.hours < best.hours / slack)
    soonest = similar.least(similar.hours, sooner)
    return best if soonest is None else similar.single(soonest)
