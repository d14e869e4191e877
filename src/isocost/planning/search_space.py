"""The search space: cluster × shape × GPU count × global batch.

A cluster is a kind of GPU with one training stack on it.

A candidate is one point of it, with the speed of its fastest layout and its overheads. None of
these depends on the request, so related requests share candidates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isocost.arguments import parse_count
from isocost.hardware.catalogue import Gpu
from isocost.hardware.serving import ServingCosts, Traffic, cost_log_sd, serving_costs
from isocost.hardware.setup import Setup
from isocost.laws.law import MOST_TOKENS
from isocost.laws.recipe import Blocks
from isocost.laws.shape_effect import RATIOS_WITH_EVIDENCE
from isocost.laws.variables import Family
from isocost.messages import option
from isocost.messages import plans as messages
from isocost.planning.layouts import GivenLayout, fastest_as_given
from isocost.planning.loss_model import EffectiveSize, LossModel
from isocost.planning.overheads import Gap, Overheads, estimate_overheads, fitted_gap, large_job_gap
from isocost.planning.phases import PhaseRequest, later_seconds
from isocost.planning.request import Request
from isocost.shapes.arrays import FloatArray, Numbers, ShapeArrays, stack_shapes, take, take_shapes
from isocost.shapes.shape import TEXTBOOK_MFU, Shape, flops_per_token, make_shape, usual_heads
from isocost.units import SECONDS_PER_HOUR

# The lattice.
MOST_GPUS = 131_072
_FINER_FROM_NODES = 256
_WIDTHS = (32, 32_768)
_FEWEST_LAYERS, _MOST_LAYERS = 4, 256
# The widths that suit a given count of heads, or a given feed-forward.
_HEAD_DIMS = (32, 256)
_MOST_QUERY_WIDTHS = 2
_FFN_WIDTHS = (2, 8)

USUAL_CONTEXT = 4096
"""That of the main phase of DeepSeek-V3, Qwen 3 and OLMo 2."""

EXHAUSTED_WITHIN = 0.001
"""A corpus is used up at this share above the loss that endless compute gets from it."""
_EARLY_STOPS = 33

Indices = NDArray[np.intp]


def _round_numbers(low: int, high: int, per_octave: int, least_step: int = 1) -> list[int]:
    """8, 10, 12, 14, 16, 20, ... for four an octave."""
    numbers = [low]
    while numbers[-1] < high:
        octave = 1 << (numbers[-1].bit_length() - 1)
        numbers.append(numbers[-1] + max(least_step, octave // per_octave))
    return numbers


def _usual_shape(
    width: int, layers: int, features: dict[str, Any], blocks: Blocks | None
) -> Shape | None:
    """Llama 3's proportions, where `features` leave them open. None if those do not suit the width.

    Attention is grouped, and the weights saved on keys and values go to the feed-forward. A study's
    `blocks` take the place of those proportions.
    """
    if blocks:
        features = blocks.features(width, features)
    heads, head_dim = features.get("heads"), features.get("head_dim")
    if heads and head_dim:
        suits = 1 <= heads * head_dim / width <= _MOST_QUERY_WIDTHS
    elif heads:
        suits = width % (8 * heads) == 0 and _HEAD_DIMS[0] <= width / heads <= _HEAD_DIMS[1]
    else:
        suits = width % (head_dim or 16) == 0
    ffn = features.get("ffn", 7 * width // 2 if features.get("gated", True) else 4 * width)
    if not suits or not (blocks or _FFN_WIDTHS[0] <= ffn / width <= _FFN_WIDTHS[1]):
        return None
    heads = heads or usual_heads(width, head_dim)
    if blocks:
        is_grouped = heads % features.get("kv_heads", 1) == 0
        return make_shape(width, layers, **features) if is_grouped else None
    kv_heads = features.get("kv_heads", math.gcd(heads, 8, heads // 2 if heads <= 8 else 0))
    if heads % kv_heads:
        return None
    return make_shape(width, layers, **features | {"ffn": ffn, "kv_heads": kv_heads})


def shape_lattice(
    family: Family, features: dict[str, Any], blocks: Blocks | None = None
) -> list[Shape]:
    """Shapes with evidence behind them: the published studies', or the law's own runs."""
    sizes: dict[str, int] = {
        name: parse_count(features[name], option(name))
        for name in ("ffn", "heads", "kv_heads", "head_dim")
        if name in features
    }
    lowest, highest = RATIOS_WITH_EVIDENCE
    lowest_ratio = min(lowest, (family.width_per_layer or (lowest, lowest))[1])
    fewest_layers = min(_FEWEST_LAYERS, (family.layers or (1, _FEWEST_LAYERS))[1])
    depths = _round_numbers(1, _MOST_LAYERS, per_octave=8)
    shapes = [
        shape
        for width in _round_numbers(*_WIDTHS, per_octave=4, least_step=16)
        for layers in depths
        if layers >= fewest_layers and lowest_ratio <= width / layers <= highest
        if (shape := _usual_shape(width, layers, features | sizes, blocks))
    ]
    if not shapes:
        raise messages.sizes_suit_no_width(sizes)
    return shapes


def gpu_counts(most: int | None, gpus_per_node: int) -> FloatArray:
    """Whole nodes beyond the first, and all of `most` that fills half nodes.

    There are two for each doubling, and four in large clusters, where efficiency falls fast.
    """
    most, most_nodes = min(most or MOST_GPUS, MOST_GPUS), MOST_GPUS // gpus_per_node
    within_node = {1 << doublings for doublings in range((gpus_per_node - 1).bit_length())}
    nodes = _round_numbers(1, most_nodes, 2) + _round_numbers(_FINER_FROM_NODES, most_nodes, 4)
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


def exhausted_loss(
    loss_model: LossModel,
    request: Request,
    models: EffectiveSize,
    batch_tokens: float | None = None,
) -> float:
    """Just above the lowest loss of any of `models` in as many passes as the request allows."""
    assert request.unique_tokens is not None
    lengths = shorter_runs(min(request.most_tokens, MOST_TOKENS), request.unique_tokens)
    return float(loss_model.loss(models, lengths, batch_tokens).min()) * (1 + EXHAUSTED_WITHIN)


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

    def gap(self, params: Numbers, gpus: Numbers) -> Gap:
        """That of a large job. Projects on GPUs say nothing of a CPU, which gets none of theirs."""
        on_cpu = self.gpu.family == "cpu"
        return large_job_gap(
            estimate_overheads(params, gpus, self.gpu).slowdown,
            fitted_gap(),
            measured=on_cpu or self.setup.is_calibrated,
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


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    shapes: Sequence[Shape]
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

    @cached_property
    def arrays(self) -> ShapeArrays:
        return stack_shapes(self.shapes)

    @cached_property
    def params(self) -> FloatArray:
        return self.arrays.total_params

    @cached_property
    def rentals(self) -> Indices:
        """For each cluster, the first that has the same GPU at the same price, on any stack."""
        kinds = [(cluster.gpu.name, cluster.price) for cluster in self.clusters]
        return np.array([kinds.index(kind) for kind in kinds])

    @cached_property
    def _effective_sizes(self) -> EffectiveSize:
        return self.loss_model.effective_size(self.arrays)

    def effective_size(self, shape: Numbers) -> EffectiveSize:
        return take(self._effective_sizes, shape)

    @cached_property
    def _serving_by_rental(self) -> dict[int, ServingCosts[FloatArray]]:
        return {
            first: serving_costs(self.arrays, self.traffic, cluster.gpu, cluster.serving_price)
            for first, cluster in enumerate(self.clusters)
            if first in self.rentals
        }

    @cached_property
    def serving_dollars_by_cluster(self) -> FloatArray:
        """Dollars a served token, (clusters, shapes); infinite where a serving limit is broken."""
        return np.array([self._serving_by_rental[it].dollars_per_token for it in self.rentals])

    @cached_property
    def serving_log_sd(self) -> FloatArray:
        """Of each shape's serving cost, on the cluster that serves it most cheaply."""
        spreads = {
            first: cost_log_sd(self.arrays, costs, self.traffic, self.clusters[first].gpu)
            for first, costs in self._serving_by_rental.items()
        }
        cheapest = self.serving_dollars_by_cluster.argmin(axis=0)
        return np.array([spreads[it] for it in self.rentals])[cheapest, np.arange(len(cheapest))]

    @cached_property
    def serving_dollars_per_token(self) -> FloatArray:
        """A model is served on whichever cluster serves it most cheaply."""
        return self.serving_dollars_by_cluster.min(axis=0)

    def exhausted_loss(self, request: Request) -> float:
        """The loss past which more compute on this corpus is wasted; 0 with no limit on it."""
        if self.loss_model.unique_tokens is None:
            return 0.0
        allowed = self.effective_size(self.params <= (request.most_params or np.inf))
        batch = request.global_batch and request.global_batch * self.context
        return exhausted_loss(self.loss_model, request, allowed, batch)

    def only(self, shapes: Sequence[Shape]) -> "SearchSpace":
        return replace(self, shapes=shapes, named=True)

    def nearest(self, params: float, ratio: float, sizes: FloatArray | None = None) -> int:
        """The shape closest to a size and a width/depth ratio. Size counts for more."""
        off_size = np.log((self.params if sizes is None else sizes) / params)
        off_ratio = np.log(self.arrays.width / self.arrays.layers / ratio)
        return int(np.argmin(np.hypot(10 * off_size, off_ratio)))

    def rough_candidates(self, cluster: int, shape: Indices, gpus: FloatArray) -> Candidates:
        """At the textbook MFU and with no batch: enough to tell which batches are worth pricing."""
        chosen = self.clusters[cluster]
        flops = flops_per_token(self.arrays, self.context)[shape]
        later_flops = sum(
            (it.tokens or 0) * flops_per_token(self.arrays, it.context or self.context)[shape]
            for it in self.later_phases
        )
        overheads = chosen.estimate_overheads(self.params[shape], gpus)
        return Candidates(
            cluster=np.full(len(shape), cluster),
            shape=shape,
            gpus=gpus,
            global_batch=None,
            tokens_per_s=gpus * chosen.textbook_flops_per_s / flops,
            speed_log_sd=0.0,
            later_tokens=later_flops / flops,
            start_up_hours=overheads.start_up_hours * (1 + len(self.later_phases)),
            slowdown=overheads.slowdown,
            dollars_per_hour=gpus * chosen.price,
            **vars(chosen.gap(self.params[shape], gpus)),
        )

    def candidates(
        self, cluster: int, shape: Indices, gpus: FloatArray, global_batch: FloatArray
    ) -> Candidates:
        """Each at its fastest layout that fits in memory, in every phase."""
        shapes, setup = take_shapes(self.arrays, shape), self.clusters[cluster].setup
        fastest = fastest_as_given(shapes, gpus, global_batch, self.context, setup, self.layout)
        later = later_seconds(shapes, gpus, global_batch * self.context, self.later_phases, setup)
        runs = np.isfinite(later)
        return replace(
            self.rough_candidates(cluster, shape, gpus),
            global_batch=global_batch,
            tokens_per_s=fastest.tokens_per_s * runs,
            later_tokens=fastest.tokens_per_s * np.where(runs, later, 0),
            speed_log_sd=fastest.log_sd,
        )
