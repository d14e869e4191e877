"""The fastest layouts that fit: every layout of a few workloads, or a pruned set for thousands."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from isocost.hardware.candidates import OPTIONS, Candidates, branch, start
from isocost.hardware.columns import Numbers, join, take, total
from isocost.hardware.layout import (
    LAYOUT_FIELDS,
    SHARDINGS,
    Layout,
    LayoutArrays,
)
from isocost.hardware.memory import memory_gb, usable_gb
from isocost.hardware.rates import Rates
from isocost.hardware.setup import Setup
from isocost.hardware.step import step_seconds, tokens_per_second
from isocost.hardware.workload import Workload, make_workload
from isocost.shapes.arrays import FloatArray, ShapeArrays

# Arrays of this length stay in the processor's cache.
_BLOCK = 6000
_WORKLOADS_AT_ONCE = 1250
_FINALISTS = 4
_PROMISING_SPLITS = 10
_FEW_SHARDINGS = 2
_UNAVOIDABLE = ("matmuls", "attention", "elementwise", "loss", "stragglers")
# The unavoidable share of a step at which a workload skips each round of the search.
_GOOD_ENOUGH = (1, 0.94, 0.8)


def evaluate(
    formula: Callable[[Workload, LayoutArrays, Rates], Numbers], candidates: Candidates
) -> FloatArray:
    rates, values = candidates.setup.rates(), np.empty(len(candidates.entry))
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


def every_layout(work: Workload, setup: Setup, given: LayoutArrays) -> Candidates:
    """All the valid ways to fill in the parts that `given` leaves open, whether or not they fit."""
    return branch(start(work, setup, given), *OPTIONS)


def _fitting(candidates: Candidates) -> Candidates:
    return candidates.kept(evaluate(memory_gb, candidates) <= usable_gb(candidates.setup.gpu))


def _largest(options: np.ndarray, most: Numbers) -> np.ndarray:
    return np.where(options <= np.reshape(most, (-1, 1)), options, 1).max(axis=1)


def _with_likely_batching(candidates: Candidates) -> Candidates:
    """Those that fit, each with the micro-batch and interleaving that usually suit it."""
    ones = np.ones(len(candidates.entry))
    smallest = candidates.with_layout(micro_batch=ones, virtual_stages=ones)
    least_gb = evaluate(memory_gb, smallest)
    spare_gb = usable_gb(candidates.setup.gpu) - least_gb
    fitting, least_gb = smallest.kept(spare_gb >= 0), least_gb[spare_gb >= 0]
    doubled = fitting.with_layout(micro_batch=2 * fitting.layout.micro_batch)
    gb_per_sequence = np.maximum(evaluate(memory_gb, doubled) - least_gb, 1e-9)
    most = 1 + spare_gb[spare_gb >= 0] / gb_per_sequence
    pp = fitting.layout.pp
    most = np.where(pp > 1, np.minimum(most, fitting.replica_batch() / (8 * pp)), most)
    fitting = fitting.with_layout(micro_batch=_largest(OPTIONS["micro_batch"](fitting), most))
    return fitting.with_layout(virtual_stages=_largest(OPTIONS["virtual_stages"](fitting), 8))


def _useful_share(work: Workload, layout: LayoutArrays, rates: Rates) -> Numbers:
    parts = step_seconds(work, layout, rates)
    return sum(parts[name] for name in _UNAVOIDABLE) / total(parts)


def _best_few(candidates: Candidates, count: int = _FINALISTS) -> Candidates:
    speeds = evaluate(tokens_per_second, candidates)
    return candidates.kept(best_of_each(candidates.entry, speeds, count))


def _promising(splits: Candidates) -> Candidates:
    """Each workload's best splits and recomputations, judged at the sharding that holds least."""
    names = splits.setup.software.stack.shardings
    leanest = max(SHARDINGS.index(name) for name in names if name != "hybrid")
    lean = splits.with_layout(sharding=np.full(len(splits.entry), float(leanest)))
    best = _best_few(_with_likely_batching(branch(lean, "recompute")), _PROMISING_SPLITS)
    return best.with_layout(sharding=np.full(len(best.entry), np.nan))


def _finalists(work: Workload, setup: Setup) -> Candidates:
    """Splits are tried from plain to elaborate, until a workload has one that wastes little."""
    open_parts = {name: np.full(len(work.gpus), np.nan) for name in LAYOUT_FIELDS}
    splits = branch(start(work, setup, LayoutArrays(**open_parts)), "tp", "cp", "pp", "dp", "ep")
    tp, cp, pp = splits.layout.tp, splits.layout.cp, splits.layout.pp
    unusual = (cp > 1) | (tp > setup.gpu.gpus_per_node) | (pp > splits.replica_batch())
    rounds = np.where(unusual, 2, tp * pp > 1)
    useful, found = np.zeros(len(work.gpus)), []
    for number, enough in enumerate(_GOOD_ENOUGH):
        tried = splits.kept((rounds == number) & (useful[splits.entry] < enough))
        if number and len(setup.software.stack.shardings) > _FEW_SHARDINGS:
            tried = _promising(tried)
        found.append(_best_few(_with_likely_batching(branch(tried, "sharding", "recompute"))))
        np.maximum.at(useful, found[-1].entry, evaluate(_useful_share, found[-1]))
    entry = np.concatenate([each.entry for each in found])
    return _best_few(Candidates(work, setup, entry, join([each.layout for each in found])))


@dataclass(frozen=True)
class Fastest:
    """An entry for each workload. Its figures are zero where no layout fits."""

    tokens_per_s: FloatArray
    memory_gb: FloatArray
    log_sd: FloatArray
    layouts: LayoutArrays

    def layout(self, entry: int) -> Layout:
        return self.layouts.layout(entry)


def _winners(work: Workload, setup: Setup) -> tuple[np.ndarray, LayoutArrays]:
    finalists = _finalists(work, setup)
    reopened = np.full(len(finalists.entry), np.nan)
    finalists = finalists.with_layout(micro_batch=reopened, virtual_stages=reopened)
    best = _best_few(_fitting(branch(finalists, "micro_batch", "virtual_stages")), 1)
    return best.entry, best.layout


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
        entry, layout = _winners(take(work, slice(first, first + _WORKLOADS_AT_ONCE)), setup)
        entries.append(first + entry)
        layouts.append(layout)
    winners = Candidates(work, setup, np.concatenate(entries), join(layouts))

    def spread(values: np.ndarray) -> FloatArray:
        every_entry = np.zeros(len(work.gpus))
        every_entry[winners.entry] = values
        return every_entry

    return Fastest(
        spread(evaluate(tokens_per_second, winners)),
        spread(evaluate(memory_gb, winners)),
        spread(setup.log_sd(take(work, winners.entry), winners.layout)),
        LayoutArrays(**{name: spread(values) for name, values in vars(winners.layout).items()}),
    )
