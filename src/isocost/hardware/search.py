"""The valid layouts of many workloads, and the fastest of them that fit.

Layouts are enumerated as arrays, one part at a time: each candidate branches into the values that
the parts already chosen leave open. `every_layout` is exhaustive, and `fastest_layouts` prunes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import isqrt

import numpy as np

from isocost.config.run_config import Parallelism
from isocost.config.stacks import RECOMPUTES, SHARDINGS
from isocost.hardware.layout import (
    LAYOUT_FIELDS,
    SELECTIVE,
    UNSHARDED,
    LayoutArrays,
    Workload,
    make_workload,
)
from isocost.hardware.memory import memory_gb, usable_gb
from isocost.hardware.setup import Setup
from isocost.hardware.step_time import step_seconds, tokens_per_second
from isocost.hardware.throughput import EffectiveThroughput
from isocost.shapes.arrays import FloatArray, Numbers, ShapeArrays, join, take, total

MOST_TP = 64
FEWEST_TOKENS_PER_CP_RANK = 512

# Arrays of this length stay in the processor's cache.
_BLOCK = 6000
_WORKLOADS_AT_ONCE = 1250
_FINALISTS = 4
_PROMISING_SPLITS = 10
_FEW_SHARDINGS = 2
_LIKELY_CHUNKS, _LEAST_LIKELY_EP = 8, 8
# Micro-batches in a step, for each stage of a pipeline.
_TURNS, _TURNS_OF_MIXTURES = 8, 2
_UNAVOIDABLE = ("matmuls", "attention", "elementwise", "loss", "stragglers")
# The unavoidable share of a step at which a workload skips each round of the search.
_GOOD_ENOUGH = (1, 0.94, 0.8)


@dataclass(frozen=True)
class LayoutCandidates:
    work: Workload
    setup: Setup
    entry: np.ndarray
    """The workload of each layout."""
    layout: LayoutArrays

    def kept(self, index: Numbers) -> "LayoutCandidates":
        return replace(self, entry=self.entry[index], layout=take(self.layout, index))

    def with_layout(self, **changes: Numbers) -> "LayoutCandidates":
        return replace(self, layout=replace(self.layout, **changes))

    def joined(self, other: "LayoutCandidates") -> "LayoutCandidates":
        entry = np.concatenate([self.entry, other.entry])
        return replace(self, entry=entry, layout=join([self.layout, other.layout]))

    def of_work(self, name: str) -> np.ndarray:
        return getattr(self.work, name)[self.entry]

    def gpus_left(self) -> np.ndarray:
        """What remains to be split, after the splits already chosen."""
        splits = [self.layout.dp, self.layout.tp, self.layout.pp, self.layout.cp]
        return self.of_work("gpus") / np.nanprod(splits, axis=0)

    def replica_batch(self) -> np.ndarray:
        return self.of_work("global_batch") / self.layout.dp


# The values that each part of a layout may take: (candidates, options), padded with NaN


def _is_whole(numbers: Numbers) -> Numbers:
    return numbers == np.floor(numbers)


@lru_cache(maxsize=4096)
def _divisors_of(number: int, most: float) -> list[int]:
    small = np.arange(1, isqrt(number) + 1)
    small = small[number % small == 0]
    divisors = np.union1d(small, number // small)
    return divisors[divisors <= most].tolist()


def _common_divisors(*numbers: Numbers, most: Numbers = np.inf) -> np.ndarray:
    """A row for each entry, ascending and padded with NaN. A fraction has only the divisor 1."""
    whole = [np.where(_is_whole(each), each, 1).astype(np.int64) for each in numbers]
    distinct, which = np.unique(np.gcd.reduce(whole), return_inverse=True)
    most = np.reshape(np.maximum(most, 1), (-1, 1))
    lists = [_divisors_of(number, most.max(initial=1)) for number in distinct.tolist()]
    table = np.full((len(lists), max(map(len, lists), default=1)), np.nan)
    for row, divisors in zip(table, lists, strict=True):
        row[: len(divisors)] = divisors
    options = table[which]
    return options if most.size == 1 else _only(options, options <= most)


def _only(options: np.ndarray, allowed: Numbers) -> np.ndarray:
    return np.where(allowed, options, np.nan)


def _tp_options(c: LayoutCandidates) -> np.ndarray:
    runtime = c.setup.runtime
    supported = "tp" in runtime.traits.splits
    supported &= runtime.traits.splits_fp8 or runtime.number_format not in ("fp8", "fp4")
    divided = ["kv_heads", "ffn_unit"]
    if runtime.traits.splits_vocab:
        divided.append("vocab")
    if runtime.sequence_parallel:
        divided.append("context")
    sizes = c.gpus_left(), *map(c.of_work, divided)
    return _common_divisors(*sizes, most=MOST_TP if supported else 1)


def _cp_options(c: LayoutCandidates) -> np.ndarray:
    context = c.of_work("context")
    most = context / FEWEST_TOKENS_PER_CP_RANK if "cp" in c.setup.runtime.traits.splits else 1
    # Each rank takes one early and one late piece, to even out the causal mask.
    pieces = 2 * c.layout.tp if c.setup.runtime.sequence_parallel else 2
    return _common_divisors(c.gpus_left(), context / pieces, most=most)


def _pp_options(c: LayoutCandidates) -> np.ndarray:
    stack, layers = c.setup.runtime.traits, c.of_work("layers")
    supported = ("pp" in stack.splits) & (stack.pipelines_tied | (c.of_work("tied") == 0))
    sizes = [c.gpus_left()] if stack.uneven_stages or stack.pads_stages else [c.gpus_left(), layers]
    return _common_divisors(*sizes, most=supported * layers)


def _dp_options(c: LayoutCandidates) -> np.ndarray:
    dp = c.gpus_left()
    return _only(dp, _is_whole(dp) & _is_whole(c.of_work("global_batch") / dp))[:, None]


def _ep_options(c: LayoutCandidates) -> np.ndarray:
    most = np.inf if "ep" in c.setup.runtime.traits.splits else 1
    experts = c.of_work("experts")
    options = _common_divisors(c.of_work("gpus") / c.layout.pp, experts, most=most)
    if c.setup.runtime.traits.splits_each_expert:
        return options
    # Each tensor-parallel GPU then routes an equal share of the tokens.
    shares_tokens = _is_whole(c.of_work("context") / c.layout.tp)[:, None]
    suits_tp = shares_tokens & _is_whole(options / c.layout.tp[:, None])
    return _only(options, (experts == 1)[:, None] | suits_tp)


def _sharding_options(c: LayoutCandidates) -> np.ndarray:
    names = c.setup.runtime.traits.shardings
    alone = (c.layout.dp * c.layout.cp == 1)[:, None]
    in_one_node = (c.of_work("gpus") / c.layout.pp <= c.setup.gpu.gpus_per_node)[:, None]
    # Experts that are spread over a node have no replicas there to be sharded among.
    spreads_experts = (c.layout.ep > 1)[:, None]
    kinds = np.array(names)
    pointless = np.where(
        alone, kinds != "none", (in_one_node | spreads_experts) & (kinds == "hybrid")
    )
    if not c.setup.runtime.traits.spreads_unsharded_experts:
        pointless |= (c.layout.ep > c.layout.tp * c.layout.cp)[:, None] & (kinds == "none")
    return _only(np.array([SHARDINGS.index(name) for name in names]), ~pointless)


def _recompute_options(c: LayoutCandidates) -> np.ndarray:
    codes = [RECOMPUTES.index(name) for name in c.setup.runtime.traits.recomputes]
    return np.tile(np.array(codes, dtype=float), (len(c.entry), 1))


def _micro_batch_options(c: LayoutCandidates) -> np.ndarray:
    return _common_divisors(c.replica_batch())


def _virtual_stage_options(c: LayoutCandidates) -> np.ndarray:
    pp = c.layout.pp
    interleaves = (pp > 1) & _is_whole(c.replica_batch() / c.layout.micro_batch / pp)
    most = interleaves * c.setup.runtime.traits.most_virtual_stages
    layers = c.of_work("layers") / pp
    return _common_divisors(np.ceil(layers), most=np.minimum(most, layers))


OPTIONS: dict[str, Callable[[LayoutCandidates], np.ndarray]] = {
    "tp": _tp_options,
    "cp": _cp_options,
    "pp": _pp_options,
    "dp": _dp_options,
    "ep": _ep_options,
    "sharding": _sharding_options,
    "recompute": _recompute_options,
    "micro_batch": _micro_batch_options,
    "virtual_stages": _virtual_stage_options,
}
"""The values open to each part of a layout, once those above it are chosen."""


def start(work: Workload, setup: Setup, given: LayoutArrays) -> LayoutCandidates:
    """One candidate for each workload, with the parts that are `given` and the rest open."""
    return LayoutCandidates(work, setup, np.arange(len(work.gpus)), given)


def branch(candidates: LayoutCandidates, *names: str) -> LayoutCandidates:
    """Each candidate once for every valid value of those parts, where it leaves them open."""
    for name in names:
        given = getattr(candidates.layout, name)
        is_given = ~np.isnan(given)
        if not is_given.all():
            options = OPTIONS[name](candidates)
            options[is_given] = np.nan
            options[is_given, 0] = given[is_given]
            rows, columns = np.nonzero(~np.isnan(options))
            candidates = candidates.kept(rows).with_layout(**{name: options[rows, columns]})
        if name == "dp":
            candidates = candidates.kept(candidates.gpus_left() == 1)
    return candidates


# The search


def evaluate(
    formula: Callable[[Workload, LayoutArrays, EffectiveThroughput], Numbers],
    candidates: LayoutCandidates,
) -> FloatArray:
    rates, values = candidates.setup.rates, np.empty(len(candidates.entry))
    for first in range(0, len(values), _BLOCK):
        block = slice(first, first + _BLOCK)
        work = take(candidates.work, candidates.entry[block])
        values[block] = formula(work, take(candidates.layout, block), rates)
    return values


def best_of_each(entry: np.ndarray, merit: np.ndarray, count: int = 1) -> np.ndarray:
    """Positions of each entry's `count` best, by entry and then from the best down."""
    order = np.lexsort((-merit, entry))
    first_of_entry = np.searchsorted(entry[order], entry[order])
    return order[np.arange(len(order)) - first_of_entry < count]


def every_layout(work: Workload, setup: Setup, given: LayoutArrays) -> LayoutCandidates:
    """All the valid ways to fill in the parts that `given` leaves open, whether or not they fit."""
    return branch(start(work, setup, given), *OPTIONS)


def fitting(candidates: LayoutCandidates) -> LayoutCandidates:
    """Those that leave headroom in memory."""
    return candidates.kept(evaluate(memory_gb, candidates) <= usable_gb(candidates.setup.gpu))


def best_few(candidates: LayoutCandidates, count: int) -> LayoutCandidates:
    speeds = evaluate(tokens_per_second, candidates)
    return candidates.kept(best_of_each(candidates.entry, speeds, count))


def _largest(options: np.ndarray, most: Numbers) -> np.ndarray:
    return np.where(options <= np.reshape(most, (-1, 1)), options, 1).max(axis=1)


def _with_likely_batching(candidates: LayoutCandidates) -> LayoutCandidates:
    """Those that fit, each with the micro-batch and interleaving that usually suit it.

    Memory is taken as linear in the micro-batch, and v virtual stages as adding 1/v to that part.
    """
    ones = np.ones(len(candidates.entry))
    smallest = candidates.with_layout(micro_batch=ones, virtual_stages=ones)
    least_gb = evaluate(memory_gb, smallest)
    spare_gb = usable_gb(candidates.setup.gpu) - least_gb
    found, least_gb = smallest.kept(spare_gb >= 0), least_gb[spare_gb >= 0]
    doubled = found.with_layout(micro_batch=2 * found.layout.micro_batch)
    gb_per_sequence = np.maximum(evaluate(memory_gb, doubled) - least_gb, 1e-9)
    room = 1 + spare_gb[spare_gb >= 0] / gb_per_sequence
    pp, chunks = found.layout.pp, _largest(OPTIONS["virtual_stages"](found), _LIKELY_CHUNKS)
    chunks = np.where(room >= 1 + 1 / chunks, chunks, 1)
    # Experts gain more from a large micro-batch than the longer bubble costs.
    turns = np.where(found.of_work("experts") > 1, _TURNS_OF_MIXTURES, _TURNS)
    in_pipeline = np.minimum(room / (1 + (chunks > 1) / chunks), found.replica_batch() / turns / pp)
    most = np.where(pp > 1, in_pipeline, room)
    found = found.with_layout(micro_batch=_largest(OPTIONS["micro_batch"](found), most))
    return found.with_layout(virtual_stages=_largest(OPTIONS["virtual_stages"](found), chunks))


def _useful_share(work: Workload, layout: LayoutArrays, rates: EffectiveThroughput) -> Numbers:
    parts = step_seconds(work, layout, rates)
    return sum(parts[name] for name in _UNAVOIDABLE) / total(parts)


def _undominated(splits: LayoutCandidates, *names: str) -> LayoutCandidates:
    """Branches on these parts, without the choices that another beats in both time and memory."""
    tried, runtime = branch(splits, *names), splits.setup.runtime
    layout = tried.layout
    beaten = (layout.sharding == UNSHARDED) & (layout.dp * layout.cp > 1)
    beaten &= "zero1" in runtime.traits.shardings
    # Megatron's selective kind recomputes attention, whose scores a fused kernel does not keep.
    if runtime.traits.kernels != "pytorch" and runtime.flash_attention:
        beaten |= layout.recompute == SELECTIVE
    return tried.kept(~beaten)


def _promising(splits: LayoutCandidates) -> LayoutCandidates:
    """Each workload's best splits and recomputations, judged at the sharding that holds least."""
    names = splits.setup.runtime.traits.shardings
    leanest = max(SHARDINGS.index(name) for name in names if name != "hybrid")
    lean = splits.with_layout(sharding=np.full(len(splits.entry), float(leanest)))
    best = best_few(_with_likely_batching(_undominated(lean, "recompute")), _PROMISING_SPLITS)
    return best.with_layout(sharding=np.full(len(best.entry), np.nan))


def _with_likely_ep(splits: LayoutCandidates, best: np.ndarray) -> LayoutCandidates:
    """Branches on ep: the largest up to a workload's `best` so far, where that is not 0.

    Else every one, but that experts spread over a node before memory is saved by dearer splits.
    """
    options = OPTIONS["ep"](splits)
    known = best[splits.entry, None]
    is_dear = (splits.layout.tp > 1) | (splits.layout.pp > _LEAST_LIKELY_EP)
    least = (is_dear * _largest(options, _LEAST_LIKELY_EP))[:, None]
    nearest = _largest(options, known)[:, None]
    rows, columns = np.nonzero(np.where(known > 0, options == nearest, options >= least))
    return splits.kept(rows).with_layout(ep=options[rows, columns])


def _finalists(work: Workload, setup: Setup) -> LayoutCandidates:
    """Splits are tried from simple to elaborate, until a workload has one that wastes little."""
    open_parts = {name: np.full(len(work.gpus), np.nan) for name in LAYOUT_FIELDS}
    splits = branch(start(work, setup, LayoutArrays(**open_parts)), "tp", "cp", "pp", "dp")
    tp, cp, pp = splits.layout.tp, splits.layout.cp, splits.layout.pp
    unusual = (cp > 1) | (tp > setup.gpu.gpus_per_node) | (pp > splits.replica_batch())
    rounds = np.where(unusual, 2, tp * pp > 1)
    useful, best_ep = np.zeros((2, len(work.gpus)))
    found = splits.kept(slice(0))
    for number, enough in enumerate(_GOOD_ENOUGH):
        tried = splits.kept((rounds == number) & (useful[splits.entry] < enough))
        if not len(tried.entry):
            continue
        tried = _with_likely_ep(tried, best_ep * (number == 2))
        if number and len(setup.runtime.traits.shardings) > _FEW_SHARDINGS:
            tried = _promising(tried)
        tried = _with_likely_batching(_undominated(tried, "sharding", "recompute"))
        found = best_few(found.joined(tried), _FINALISTS)
        if number < len(_GOOD_ENOUGH) - 1:
            best = found.kept(np.unique(found.entry, return_index=True)[1])
            useful[best.entry], best_ep[best.entry] = evaluate(_useful_share, best), best.layout.ep
    return found


@dataclass(frozen=True)
class Fastest:
    """An entry for each workload. Its figures are zero where no layout fits."""

    winners: LayoutCandidates
    """One for each workload that has a layout."""

    def _spread(self, values: np.ndarray) -> FloatArray:
        every_entry = np.zeros(len(self.winners.work.gpus))
        every_entry[self.winners.entry] = values
        return every_entry

    @cached_property
    def tokens_per_s(self) -> FloatArray:
        return self._spread(evaluate(tokens_per_second, self.winners))

    @cached_property
    def memory_gb(self) -> FloatArray:
        return self._spread(evaluate(memory_gb, self.winners))

    @cached_property
    def log_sd(self) -> FloatArray:
        best = self.winners
        return self._spread(best.setup.log_sd(take(best.work, best.entry), best.layout))

    @cached_property
    def layouts(self) -> LayoutArrays:
        parts = vars(self.winners.layout)
        return LayoutArrays(**{name: self._spread(values) for name, values in parts.items()})

    def layout(self, entry: int) -> Parallelism:
        return self.layouts.layout(entry)


def _winners(work: Workload, setup: Setup) -> LayoutCandidates:
    finalists = _finalists(work, setup)
    reopened = np.full(len(finalists.entry), np.nan)
    finalists = finalists.with_layout(micro_batch=reopened, virtual_stages=reopened)
    return best_few(fitting(branch(finalists, "micro_batch", "virtual_stages")), 1)


def fastest_layouts(
    shapes: ShapeArrays, gpus: Numbers, global_batch: Numbers, context: Numbers, setup: Setup
) -> Fastest:
    """The fastest layout that leaves headroom in memory, for each shape, GPU count and batch.

    Each split, sharding and recomputation is tried with one likely micro-batch, and the best few
    with all of them. With many shardings, splits are first thinned to the most promising.
    """
    work = make_workload(shapes, context, gpus, global_batch)
    entries, layouts = [], []
    for first in range(0, max(len(work.gpus), 1), _WORKLOADS_AT_ONCE):
        best = _winners(take(work, slice(first, first + _WORKLOADS_AT_ONCE)), setup)
        entries.append(first + best.entry)
        layouts.append(best.layout)
    return Fastest(LayoutCandidates(work, setup, np.concatenate(entries), join(layouts)))
