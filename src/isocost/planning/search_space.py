"""The search space: cluster × shape × GPU count × global batch.

A cluster is a kind of GPU with one training stack on it.

A candidate is one point of it, with the speed of its fastest layout and its overheads. None of
these depends on the request, so related requests share candidates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isocost.hardware.catalogue import Gpu
from isocost.hardware.layout import SPLITS, make_workload, stack_layouts
from isocost.hardware.search import best_of_each
from isocost.hardware.serving import ServingCosts, Traffic, cost_log_sd, serving_costs
from isocost.hardware.setup import Setup
from isocost.hardware.step_time import step_seconds
from isocost.laws.law import MOST_TOKENS
from isocost.planning.cache import shared_table
from isocost.planning.lattice import ShapeTable, round_numbers, shape_lattice
from isocost.planning.layouts import GivenLayout, fastest_as_given
from isocost.planning.loss_model import LossModel, ModelSize
from isocost.planning.overheads import (
    Gap,
    Overheads,
    estimate_overheads,
    fitted_gap,
    large_job_gap,
)
from isocost.planning.phases import PhaseRequest, later_seconds
from isocost.planning.request import Architecture, Request
from isocost.shapes.arrays import FloatArray, Numbers, ShapeArrays, take, take_shapes
from isocost.shapes.shape import TEXTBOOK_MFU, Shape, flops_per_token
from isocost.units import SECONDS_PER_HOUR

MOST_GPUS = 131_072
FEW_SHAPES = 16
"""Up to this many are all priced in full."""
_FINER_FROM_NODES = 256

_COARSE_SIZES_PER_OCTAVE = 2
_SAME_DESIGN = 0.2
_NEIGHBOURS = 2
_IDEAL_MICRO_BATCH_TOKENS = 2**20
_KERNELS = ("matmuls", "attention", "elementwise", "loss")
_ONE_GPU = dict.fromkeys((*SPLITS, "ep", "virtual_stages"), 1) | {
    "sharding": "none",
    "recompute": "none",
}
_USUAL_SPEED_LOG_SD = 0.1

USUAL_CONTEXT = 4096
"""That of the main phase of DeepSeek-V3, Qwen 3 and OLMo 2."""

EXHAUSTED_WITHIN = 0.001
"""A corpus is used up at this share above the loss that endless compute gets from it."""
_REACHED_WITHIN = 1e-4
_EARLY_STOPS = 33

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


def gpu_counts(most: int | None, gpus_per_node: int) -> FloatArray:
    """Whole nodes beyond the first, and all of `most` that fills half nodes.

    There are two for each doubling, and four in large clusters, where efficiency falls fast.
    """
    most, most_nodes = min(most or MOST_GPUS, MOST_GPUS), MOST_GPUS // gpus_per_node
    within_node = {1 << doublings for doublings in range((gpus_per_node - 1).bit_length())}
    nodes = round_numbers(1, most_nodes, 2) + round_numbers(_FINER_FROM_NODES, most_nodes, 4)
    counts = within_node | {count * gpus_per_node for count in nodes}
    for unit in (gpus_per_node, max(gpus_per_node // 2, 1)):
        counts.add(most if most < gpus_per_node else most - most % unit)
    return np.array(sorted(count for count in counts if count <= most), dtype=float)


def batches_near(sequences: FloatArray, multiple: FloatArray) -> FloatArray:
    """Four global batches for each entry, from about a third of `sequences` to five times it.

    Each is the entry's `multiple` times a power of two, so that replicas share it evenly.
    """
    nearest = np.round(np.log2(sequences / multiple))
    return multiple[:, None] * 2 ** (np.maximum(nearest, 1)[:, None] + np.arange(-1, 3))


def shared_evenly(sequences: FloatArray, multiple: FloatArray) -> FloatArray:
    """`sequences` where replicas can share them, else the nearest `multiple` times a power of 2."""
    nearest = multiple * 2 ** np.maximum(np.round(np.log2(sequences / multiple)), 0)
    return np.where(sequences % multiple == 0, sequences, nearest)


def shorter_runs(tokens: Numbers, unique_tokens: float) -> FloatArray:
    """Token counts (lengths, runs), from `tokens` down to one pass, for early stopping."""
    longest = np.atleast_1d(tokens)
    return np.geomspace(longest, np.minimum(longest, unique_tokens), _EARLY_STOPS)


def lowest_loss(
    loss_model: LossModel,
    request: Request,
    models: ModelSize,
    batch_tokens: float | None = None,
) -> float:
    """Of any of `models`, in as many passes as the request allows."""
    assert request.unique_tokens is not None
    lengths = shorter_runs(min(request.most_tokens, MOST_TOKENS), request.unique_tokens)
    return float(loss_model.loss(models, lengths, batch_tokens).min(initial=np.inf))


@dataclass(frozen=True)
class Cluster:
    """One kind of GPU for rent, and the software on it."""

    setup: Setup
    price: float
    """Dollars a GPU-hour."""
    spot_node_hours: float | None = None
    """The mean time for which a spot node is kept, or None on demand."""
    goodput: float | None = None
    """The share of paid time that goes to steps, where the user states it."""
    is_priced: bool = True
    """If not, `price` is 1, so that costs are GPU-hours."""

    @property
    def gpu(self) -> Gpu:
        return self.setup.gpu

    @property
    def serving_price(self) -> float:
        """Serving cannot wait for spot GPUs, so it pays the listed price where there is one."""
        return max(self.price, self.gpu.price or 0) if self.spot_node_hours else self.price

    @property
    def textbook_flops_per_s(self) -> float:
        return TEXTBOOK_MFU * (self.gpu.mfu_peak_flops or 1e12 * max(self.gpu.tflops.values()))

    def estimate_overheads(self, params: Numbers, gpus: Numbers) -> Overheads:
        return estimate_overheads(params, gpus, self.gpu, self.spot_node_hours)

    def gap(self, params: Numbers, is_mixture: Numbers, gpus: Numbers) -> Gap:
        """That of a large job. Projects on GPUs say nothing of a CPU, which gets none of theirs."""
        on_cpu = self.gpu.family == "cpu"
        return large_job_gap(
            estimate_overheads(params, gpus, self.gpu).slowdown,
            fitted_gap(),
            measured=on_cpu | self.setup.has_timed(is_mixture),
            goodput=self.goodput or (1.0 if on_cpu else None),
        )


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """Arrays with an entry for each candidate. The speed is 0 where no layout fits.

    `cluster` and `shape` are indices into the search space.
    """

    cluster: Numbers
    shape: Numbers
    gpus: Numbers
    global_batch: Numbers
    tokens_per_s: Numbers
    speed_log_sd: Numbers
    later_tokens: Numbers
    """The later phases, as tokens of the first that take as long."""
    start_up_hours: Numbers
    slowdown: Numbers
    dollars_per_hour: Numbers
    # The fields of `Gap`.
    shortfall: Numbers
    shortfall_sd: Numbers
    lost_time: Numbers
    lost_time_sd: Numbers
    stated_lost_time: Numbers

    @property
    def tokens_per_hour(self) -> Numbers:
        """Of a tuned run."""
        return self.tokens_per_s * SECONDS_PER_HOUR / self.slowdown

    @property
    def gap(self) -> Gap:
        return Gap(**{each.name: getattr(self, each.name) for each in fields(Gap)})


class CheapestServing(NamedTuple):
    """For each shape. The cost is infinite where a serving limit is broken on every cluster."""

    dollars_per_token: FloatArray
    cluster: Indices


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    shapes: ShapeTable
    clusters: Sequence[Cluster]
    loss_model: LossModel
    context: int
    traffic: Traffic
    named: bool = False
    """Whether the shapes are a given few, not the lattice."""
    limits_serving: bool = False
    """Whether a model that cannot serve the traffic is ruled out even with nothing to serve."""
    layout: GivenLayout = field(default_factory=dict)
    later_phases: Sequence[PhaseRequest] = ()
    max_sparsity: float | None = None
    """The user's limit, which `shapes` are already within."""
    holds_reserve: bool = False
    """If not, the uncertainty of a candidate's speed is not worked out."""

    @property
    def arrays(self) -> ShapeArrays:
        return self.shapes.arrays

    @property
    def params(self) -> FloatArray:
        return self.shapes.params

    @cached_property
    def rentals(self) -> Indices:
        """For each cluster, the first that has the same GPU at the same price, on any stack."""
        kinds = [(cluster.gpu.name, cluster.price) for cluster in self.clusters]
        return np.array([kinds.index(kind) for kind in kinds])

    def only(self, shapes: Sequence[Shape]) -> "SearchSpace":
        return replace(self, shapes=ShapeTable.of(shapes), named=True)

    @cached_property
    def lattice(self) -> "SearchSpace":
        """Where models are named: all that could take their place, with any layout and batch."""
        if not self.named:
            return self
        first = self.shapes[0]
        shapes = shape_lattice(self.loss_model, {"vocab": first.vocab, "tied": first.tied})
        return replace(
            self,
            shapes=shapes.within_sparsity(self.max_sparsity),
            named=False,
            layout={},
            later_phases=[replace(it, layout={}, global_batch=None) for it in self.later_phases],
        )

    # Finding shapes

    @cached_property
    def is_mixture(self) -> Mask:
        return self.arrays.experts > 1

    def has_architecture(self, architecture: Architecture) -> Mask:
        return (self.is_mixture == (architecture == "moe")) | (architecture == "any")

    def architectures(self, request: Request) -> list[Architecture]:
        """Those that the request allows and some shape has."""
        both: tuple[Architecture, ...] = ("dense", "moe")
        allowed = (it for it in both if request.architecture in (it, "any"))
        return [it for it in allowed if self.has_architecture(it).any()]

    @cached_property
    def off_usual_ratio(self) -> FloatArray:
        return np.abs(np.log(self.arrays.width / self.arrays.layers / self.loss_model.usual_ratio))

    def nearest(self, params: float, sizes: FloatArray, among: Indices) -> int:
        """The shape whose entry of `sizes` is closest, near the usual width/depth ratio."""
        distance = np.hypot(10 * np.log(sizes[among] / params), self.off_usual_ratio[among])
        return int(among[distance.argmin()])

    @cached_property
    def _coarse(self) -> Indices:
        if len(self.shapes) <= FEW_SHAPES:
            return np.arange(len(self.shapes))
        size = np.round(_COARSE_SIZES_PER_OCTAVE * np.log2(self.shapes.active_params))
        cells = size * (self.arrays.experts.max() + 1) + self.arrays.experts
        return best_of_each(cells, -self.off_usual_ratio)

    def coarse(self, architecture: Architecture) -> Indices:
        """For each count of experts and each half-doubling of size, the most usual shape."""
        return self._coarse[self.has_architecture(architecture)[self._coarse]]

    def near(self, shape: int, size_factor: float, experts_factor: float) -> Indices:
        """Shapes of its architecture, within these factors of its active size and its experts."""
        is_near = self.is_mixture == self.is_mixture[shape]
        windows = (self.shapes.active_params, size_factor), (self.arrays.experts, experts_factor)
        for sizes, factor in windows:
            is_near &= (sizes <= sizes[shape] * factor) & (sizes >= sizes[shape] / factor)
        return np.flatnonzero(is_near)

    def same_design(self, shape: int, among: Indices) -> Indices:
        """Those with its top-k, its shared experts and about its ratio of feed-forward to width."""
        arrays = self.arrays
        design = [arrays.top_k, 1 + arrays.shared_ffn / arrays.ffn, arrays.ffn / arrays.width]
        off_design = np.abs(np.log([each[among] / each[shape] for each in design]))
        return among[off_design.max(axis=0) < _SAME_DESIGN]

    # Their loss

    @cached_property
    def _effective_sizes(self) -> ModelSize:
        return self.loss_model.effective_size(self.arrays)

    def effective_size(self, shape: Numbers) -> ModelSize:
        return take(self._effective_sizes, shape)

    @cached_property
    def _needed_tokens(self) -> dict[float, FloatArray]:
        return {}

    def tokens_for_loss(self, loss: float, shape: Indices) -> FloatArray:
        """At the best batch. Neighbours are solved for too, since the search will ask next."""
        needed = self._needed_tokens.setdefault(loss, np.full(len(self.shapes), np.nan))
        if np.isnan(needed[shape]).any():
            active = self.shapes.active_params
            least, most = active[shape].min() / _NEIGHBOURS, active[shape].max() * _NEIGHBOURS
            new = np.isnan(needed) & (least < active) & (active < most)
            needed[new] = self.loss_model.tokens_for_loss(loss, self.effective_size(new))
        return needed[shape]

    def _lowest_loss(self, request: Request, shapes: Indices) -> float:
        shapes = shapes[self.params[shapes] <= (request.most_params or np.inf)]
        batch = request.global_batch and request.global_batch * self.context
        return lowest_loss(self.loss_model, request, self.effective_size(shapes), batch)

    def exhausted_loss(self, request: Request) -> float:
        """The loss past which more compute on this corpus is wasted; 0 with no limit on it.

        Repeated data was measured on dense models, so no plan spends to pass the best of them. A
        model that cannot get that far stops near its own best.
        """
        if self.loss_model.unique_tokens is None:
            return 0.0
        dense = self.lattice._lowest_loss(request, np.flatnonzero(~self.lattice.is_mixture))
        enough = dense * (1 + EXHAUSTED_WITHIN)
        if not self.named and request.architecture != "moe":
            return enough
        own = self._lowest_loss(request, self.coarse(request.architecture))
        is_reached = own * (1 + _REACHED_WITHIN) < enough < np.inf
        return enough if is_reached else own * (1 + EXHAUSTED_WITHIN)

    # Their speed and their cost to serve, worked out as the search comes to them

    def _by_shape(
        self,
        shape: Indices,
        settings: tuple[object, ...],
        compute: Callable[[Indices], Numbers],
        *columns: int,
    ) -> FloatArray:
        """Entries of a table that has one for each shape, and is filled as they are asked for."""
        table = shared_table(*settings, self.shapes.fingerprint)
        if not table:
            table["all"] = np.empty((len(self.shapes), *columns)), np.zeros(len(self.shapes), bool)
        figures, is_known = table["all"]
        if not is_known[shape].all():
            new = np.unique(shape[~is_known[shape]])
            figures[new], is_known[new] = compute(new), True
        return np.asarray(figures[shape])

    def _serving_costs(self, rental: int, shape: Indices) -> ServingCosts[FloatArray]:
        cluster, names = self.clusters[rental], [each.name for each in fields(ServingCosts)]
        settings = self.traffic, cluster.gpu, cluster.serving_price

        def compute(new: Indices) -> FloatArray:
            costs = serving_costs(take_shapes(self.arrays, new), *settings)
            return np.column_stack([getattr(costs, name) for name in names])

        rows = self._by_shape(shape, ("serving", *settings), compute, len(names))
        return ServingCosts(**dict(zip(names, rows.T, strict=True)))

    def serving(self, shape: Indices) -> CheapestServing:
        rentals = np.flatnonzero(self.rentals == np.arange(len(self.rentals)))
        dollars = np.array(
            [self._serving_costs(int(it), shape).dollars_per_token for it in rentals]
        )
        return CheapestServing(dollars.min(axis=0), rentals[dollars.argmin(axis=0)])

    def serving_log_sd(self, shape: Indices) -> FloatArray:
        """On the cluster that serves each most cheaply."""

        def compute(new: Indices) -> FloatArray:
            spreads, cheapest = np.empty(len(new)), self.serving(new).cluster
            for rental in np.unique(cheapest):
                served, gpu = new[cheapest == rental], self.clusters[rental].gpu
                shapes, costs = (
                    take_shapes(self.arrays, served),
                    self._serving_costs(rental, served),
                )
                spreads[cheapest == rental] = cost_log_sd(shapes, costs, self.traffic, gpu)
            return spreads

        servers = [(each.gpu, each.serving_price) for each in self.clusters]
        return self._by_shape(shape, ("serving spread", self.traffic, servers), compute)

    def ideal_speeds(self, cluster: int, shape: Indices) -> FloatArray:
        """Tokens a second of each shape's kernels alone, on one GPU with endless memory."""
        setup, sequences = (
            self.clusters[cluster].setup,
            -(-_IDEAL_MICRO_BATCH_TOKENS // self.context),
        )

        def compute(new: Indices) -> FloatArray:
            work = make_workload(take_shapes(self.arrays, new), self.context, 1, sequences)
            alone = stack_layouts([{**_ONE_GPU, "micro_batch": sequences}])
            parts = step_seconds(work, take(alone, np.zeros_like(new)), setup.rates)
            return np.asarray(sequences * self.context / sum(parts[name] for name in _KERNELS))

        return self._by_shape(shape, ("kernels", self.context, setup), compute)

    # Candidates

    def no_candidates(self) -> Candidates:
        none = np.empty(0)
        return self.candidates_at(0, none.astype(np.intp), none, none, none)

    def candidates_at(
        self,
        cluster: int,
        shape: Indices,
        gpus: FloatArray,
        global_batch: FloatArray | None,
        tokens_per_s: FloatArray,
    ) -> Candidates:
        """At these speeds, and with later phases taken to be as efficient."""
        chosen, params, later_tokens = self.clusters[cluster], self.params[shape], 0.0 * gpus
        for phase in self.later_phases:
            shapes, context = take_shapes(self.arrays, shape), phase.context or self.context
            dearer = flops_per_token(shapes, context) / flops_per_token(shapes, self.context)
            later_tokens += (phase.tokens or 0) * dearer
        overheads = chosen.estimate_overheads(params, gpus)
        return Candidates(
            cluster=np.full(len(shape), cluster),
            shape=shape,
            gpus=gpus,
            global_batch=global_batch,
            tokens_per_s=tokens_per_s,
            speed_log_sd=np.full(len(shape), _USUAL_SPEED_LOG_SD),
            later_tokens=later_tokens,
            start_up_hours=overheads.start_up_hours * (1 + len(self.later_phases)),
            slowdown=overheads.slowdown,
            dollars_per_hour=gpus * chosen.price,
            **vars(chosen.gap(params, self.is_mixture[shape], gpus)),
        )

    def candidates(
        self, cluster: int, shape: Indices, gpus: FloatArray, global_batch: FloatArray
    ) -> Candidates:
        """Each at its fastest layout that fits in memory, in every phase."""
        shapes, setup = take_shapes(self.arrays, shape), self.clusters[cluster].setup
        fastest = fastest_as_given(shapes, gpus, global_batch, self.context, setup, self.layout)
        later = later_seconds(shapes, gpus, global_batch * self.context, self.later_phases, setup)
        runs = np.isfinite(later)
        priced = replace(
            self.candidates_at(cluster, shape, gpus, global_batch, fastest.tokens_per_s * runs),
            later_tokens=fastest.tokens_per_s * np.where(runs, later, 0),
        )
        return replace(priced, speed_log_sd=fastest.log_sd) if self.holds_reserve else priced
