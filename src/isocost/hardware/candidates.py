"""The valid layouts of many workloads, built one choice at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from math import isqrt

import numpy as np

from isocost.hardware.columns import Numbers, take
from isocost.hardware.layout import RECOMPUTES, SHARDINGS, LayoutArrays
from isocost.hardware.setup import Setup
from isocost.hardware.workload import Workload

MOST_TP = 64
FEWEST_TOKENS_PER_CP_RANK = 512


@dataclass(frozen=True)
class Candidates:
    work: Workload
    setup: Setup
    entry: np.ndarray
    """The workload of each layout."""
    layout: LayoutArrays

    def kept(self, index: Numbers) -> "Candidates":
        return replace(self, entry=self.entry[index], layout=take(self.layout, index))

    def with_layout(self, **changes: Numbers) -> "Candidates":
        return replace(self, layout=replace(self.layout, **changes))

    def of_work(self, name: str) -> np.ndarray:
        return getattr(self.work, name)[self.entry]

    def gpus_left(self) -> np.ndarray:
        """What remains to be split, after the splits already chosen."""
        splits = [self.layout.dp, self.layout.tp, self.layout.pp, self.layout.cp]
        return self.of_work("gpus") / np.nanprod(splits, axis=0)

    def replica_batch(self) -> np.ndarray:
        return self.of_work("global_batch") / self.layout.dp


def is_whole(numbers: Numbers) -> Numbers:
    return numbers == np.floor(numbers)


@lru_cache(maxsize=4096)
def _divisors_of(number: int, most: float) -> list[int]:
    small = np.arange(1, isqrt(number) + 1)
    small = small[number % small == 0]
    divisors = np.union1d(small, number // small)
    return divisors[divisors <= most].tolist()


def _common_divisors(*numbers: Numbers, most: Numbers = np.inf) -> np.ndarray:
    """A row for each entry, ascending and padded with NaN. A fraction has only the divisor 1."""
    whole = [np.where(is_whole(each), each, 1).astype(np.int64) for each in numbers]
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


def _tp_options(c: Candidates) -> np.ndarray:
    software = c.setup.software
    runs = "tp" in software.stack.splits
    runs &= software.stack.splits_fp8 or software.number_format not in ("fp8", "fp4")
    divided = ["kv_heads", "ffn"]
    divided += ["vocab"] * software.stack.splits_vocab + ["context"] * software.sequence_parallel
    sizes = c.gpus_left(), *map(c.of_work, divided)
    return _common_divisors(*sizes, most=runs * MOST_TP)


def _cp_options(c: Candidates) -> np.ndarray:
    context = c.of_work("context")
    most = ("cp" in c.setup.software.stack.splits) * context / FEWEST_TOKENS_PER_CP_RANK
    # Each rank takes one early and one late piece, to even out the causal mask.
    pieces = 2 * c.layout.tp if c.setup.software.sequence_parallel else 2
    return _common_divisors(c.gpus_left(), context / pieces, most=most)


def _pp_options(c: Candidates) -> np.ndarray:
    stack, layers = c.setup.software.stack, c.of_work("layers")
    runs = ("pp" in stack.splits) & (stack.pipelines_tied | (c.of_work("tied") == 0))
    sizes = [c.gpus_left()] if stack.uneven_stages else [c.gpus_left(), layers]
    return _common_divisors(*sizes, most=runs * layers)


def _dp_options(c: Candidates) -> np.ndarray:
    dp = c.gpus_left()
    return _only(dp, is_whole(dp) & is_whole(c.of_work("global_batch") / dp))[:, None]


def _ep_options(c: Candidates) -> np.ndarray:
    most = np.inf if "ep" in c.setup.software.stack.splits else 1
    return _common_divisors(c.of_work("gpus") / c.layout.pp, c.of_work("experts"), most=most)


def _sharding_options(c: Candidates) -> np.ndarray:
    names = c.setup.software.stack.shardings
    alone = (c.layout.dp * c.layout.cp == 1)[:, None]
    in_one_node = (c.of_work("gpus") / c.layout.pp <= c.setup.gpu.gpus_per_node)[:, None]
    kinds = np.array(names)
    same_as_another = np.where(alone, kinds != "none", in_one_node & (kinds == "hybrid"))
    return _only(np.array([SHARDINGS.index(name) for name in names]), ~same_as_another)


def _recompute_options(c: Candidates) -> np.ndarray:
    codes = [RECOMPUTES.index(name) for name in c.setup.software.stack.recomputes]
    return np.tile(np.array(codes, dtype=float), (len(c.entry), 1))


def _micro_batch_options(c: Candidates) -> np.ndarray:
    return _common_divisors(c.replica_batch())


def _virtual_stage_options(c: Candidates) -> np.ndarray:
    pp = c.layout.pp
    interleaves = (pp > 1) & is_whole(c.replica_batch() / c.layout.micro_batch / pp)
    most = interleaves * c.setup.software.stack.most_virtual_stages
    layers = c.of_work("layers") / pp
    return _common_divisors(np.ceil(layers), most=np.minimum(most, layers))


OPTIONS: dict[str, Callable[[Candidates], np.ndarray]] = {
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


def start(work: Workload, setup: Setup, given: LayoutArrays) -> Candidates:
    """One candidate for each workload, with the parts that are `given` and the rest open."""
    return Candidates(work, setup, np.arange(len(work.gpus)), given)


def branch(candidates: Candidates, *names: str) -> Candidates:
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
