"""The search over shapes, GPU types, GPU counts and batches.

Pricing every offer on the lattice would take minutes. A survey prices one shape for each
doubling of size; the search then zooms in around the best until that stops moving.
"""

from dataclasses import replace

import numpy as np

from isocost.hardware.columns import join, take
from isocost.planning.plan.lattice import batches_near, gpu_counts
from isocost.planning.plan.market import Indices, Market, Offers
from isocost.planning.plan.quality import USUAL_RATIO
from isocost.planning.plan.request import Request
from isocost.planning.plan.trials import Trials
from isocost.shapes.arrays import FloatArray

TOLERANCE = 0.02

_TOLERANCE_WITH_DEADLINE = 0.005
_FEW_SHAPES = 16
_SURVEYED_SIZES = 8
_SIZE_WINDOW = 1.9
_GPU_WINDOW = 2.1
_NEAREST_COUNTS = 5
_SAME_SIZE = 1.05
_MOST_ZOOMS = 5


class Search:
    """Remembers the offers that it has priced, so that related requests share them."""

    def __init__(self, market: Market) -> None:
        self.market = market
        self._offers: list[Offers] = []
        self._priced: set[tuple[float, ...]] = set()

    def trials(self, request: Request) -> Trials:
        """Every offer so far that has no more GPUs than the request allows."""
        self._offers = [join(self._offers)]
        (offers,) = self._offers
        return Trials(
            self.market, take(offers, offers.gpus <= (request.most_gpus or np.inf)), request
        )

    def counts(self, fleet: int, request: Request) -> FloatArray:
        gpu = self.market.fleets[fleet].gpu
        most = request.most_gpus or (1 if gpu.family == "cpu" else None)
        return gpu_counts(most, gpu.gpus_per_node)

    def _rough(self, fleet: int, shapes: Indices, counts: FloatArray, request: Request) -> Trials:
        pairs = np.repeat(shapes, len(counts)), np.tile(counts, len(shapes))
        return Trials(self.market, self.market.rough_offers(fleet, *pairs), request)

    def price(self, fleet: int, shapes: Indices, counts: FloatArray, request: Request) -> int:
        """Price these shapes on these GPU counts, and return how many offers were new."""
        rough = self._rough(fleet, shapes, counts, request)
        shape, gpus = rough.offers.shape, rough.offers.gpus
        if request.global_batch is None:
            batches = batches_near(1 / _batch_ratio_of_one_sequence(rough), gpus)
        else:
            batches = np.full((len(gpus), 1), float(request.global_batch))
        rows = np.broadcast_arrays(fleet, shape[:, None], gpus[:, None], batches)
        wanted = set(map(tuple, np.stack(rows, axis=-1).reshape(-1, 4).tolist()))
        if new := sorted(wanted - self._priced):
            self._priced.update(new)
            _, shape, gpus, batch = np.array(new).T
            self._offers.append(self.market.offers(fleet, shape.astype(np.intp), gpus, batch))
        return len(new)

    def survey(self, request: Request, sizes: int = _SURVEYED_SIZES) -> None:
        """The most promising doublings of size, on every doubling of GPUs."""
        market = self.market
        shapes = np.arange(len(market.shapes))
        for fleet in range(len(market.fleets)):
            counts = self.counts(fleet, request)
            if len(market.shapes) > _FEW_SHAPES:
                octaves = np.arange(*np.log2([market.params.min(), 2 * market.params.max()]))
                shapes = np.unique([market.nearest(2.0**size, USUAL_RATIO) for size in octaves])
                counts = counts[(np.log2(counts) % 1 == 0) | (counts == counts[-1])]
                rough = self._rough(fleet, shapes, counts, request)
                centre = rough.params[rough.best]
                # Memory and communication, which the rough speed ignores, favour smaller models.
                distance = np.abs(np.log2(market.params[shapes] / centre) + sizes / 8)
                shapes = shapes[np.argsort(distance)[:sizes]]
            self.price(fleet, shapes, counts, request)

    def explore(self, request: Request) -> Trials:
        """Trials that include the best on the lattice."""
        self.survey(request)
        for _ in range(_MOST_ZOOMS):
            trials = self.trials(request)
            if not sum(self._zoom(trials, fleet) for fleet in range(len(self.market.fleets))):
                return trials
        return self.trials(request)

    def _zoom(self, trials: Trials, fleet: int) -> int:
        request = trials.request
        own = Trials(self.market, take(trials.offers, trials.offers.fleet == fleet), request)
        shape, gpus = own.offers.shape[own.best], own.offers.gpus[own.best]
        off_size = np.abs(np.log(self.market.params / self.market.params[shape]))
        counts = self.counts(fleet, request)
        off_count = np.abs(np.log(counts / gpus))
        nearest = np.argsort(off_count)[:_NEAREST_COUNTS]
        near = counts[nearest[off_count[nearest] < np.log(_GPU_WINDOW)]]
        priced = self.price(fleet, np.flatnonzero(off_size < np.log(_SIZE_WINDOW)), near, request)
        return priced + self.price(fleet, np.array([shape]), counts, request)


def _batch_ratio_of_one_sequence(rough: Trials) -> FloatArray:
    market = rough.market
    return market.quality.batch_ratio(rough.learners, rough.finite_tokens, market.context)


def tolerance(request: Request) -> float:
    """The share of cost given up for an earlier finish."""
    return TOLERANCE if request.deadline_hours is None else _TOLERANCE_WITH_DEADLINE


def choose(search: Search, request: Request) -> Trials | None:
    """The plan, as a single trial; None where nothing is within the limits.

    The size is the best one. It gets the shape and GPUs that finish soonest for at most the
    tolerance above the least cost. A budget sets that much aside, so that it fixes the loss.
    """
    slack = 1 + tolerance(request)
    lean = request
    if request.goal == "loss" and request.budget is not None:
        lean = replace(request, budget=request.budget / slack)
    trials = search.explore(lean)
    best = trials.best
    if not trials.feasible[best]:
        return None
    if request.goal == "time":
        soon = trials.hours <= trials.hours[best] * (1 + TOLERANCE)
        return _single(trials, trials.least(trials.fair_dollars, soon))
    alike = np.abs(np.log(trials.params / trials.params[best])) < np.log(_SAME_SIZE)
    if search.market.named:
        alike = trials.offers.shape == trials.offers.shape[best]
    if request.goal == "loss":
        request = replace(request, target_loss=float(trials.loss[best]))
    rivals = Trials(search.market, take(trials.offers, alike), request)
    sooner = (rivals.fair_dollars <= trials.fair_dollars[best] * slack) & (
        rivals.hours < trials.hours[best] / slack
    )
    soonest = rivals.least(rivals.hours, sooner)
    return _single(trials, best) if soonest is None else _single(rivals, soonest)


def _single(trials: Trials, entry: int | None) -> Trials:
    return Trials(trials.market, take(trials.offers, [entry]), trials.request)
