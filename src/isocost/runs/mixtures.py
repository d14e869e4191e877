"""The two sizes of a mixture of experts.

A token costs 6 FLOPs for each parameter that it passes through, so in a table that has been read
`params` is the active count, and `idle_params` the rest of the total.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import permutations

import numpy as np

from isocost.errors import Diagnostic
from isocost.messages import experts as messages
from isocost.runs.columns import COLUMNS, header_words, is_known
from isocost.runs.raw_table import Array, Arrays
from isocost.runs.run_table import IDLE, RUN_ID, group_ids, last_rows
from isocost.shapes.shape import Shape

_DENSE = 1.05
"""Two counts of a dense model differ by less than this factor."""
_AGREEMENT = 0.02
"""A shape is a run's whole shape if it gives the stated count so closely."""
_MOST_SPARSITY = 1e4
"""Counts that are further apart are in different units."""
_FEWEST_PARAMS = 1e4
_LARGEST_VOCAB, _WIDEST_RATIO = 2**18, 256

_SAYS_ACTIVE = re.compile(r"(n_?)?(act|active|activated)|n_?a")
_SAYS_TOTAL = re.compile(r"(n_?)?tot(al)?")


def _says(pattern: re.Pattern[str], header: str) -> bool:
    return any(map(pattern.fullmatch, header_words(header)))


def may_be_size(header: str) -> bool:
    """Whether a header may name either size, if only beside the other: `Total (B)`, `Na`."""
    is_loose = _says(_SAYS_ACTIVE, header) or _says(_SAYS_TOTAL, header)
    return is_loose or is_known([COLUMNS["params"]], header)


def _largest_embedding(inner: Array) -> Array:
    """Untied, for 12 × layers × width² other parameters at the widest usual shape."""
    return np.asarray(2 * _LARGEST_VOCAB * np.cbrt(inner * _WIDEST_RATIO / 12))


def find_sizes(counts: Mapping[str, Array]) -> tuple[str, str] | None:
    """The headers of the total and the active count, if two of these columns are those.

    The lesser must be named as active, or fall short by more than an embedding could explain.
    """

    def says_active(header: str) -> bool:
        return _says(_SAYS_ACTIVE, header) or is_known([COLUMNS["active_params"]], header)

    for larger, lesser in permutations(sorted(counts, key=says_active, reverse=True), 2):
        known = (counts[larger] > 0) & (counts[lesser] > 0)
        total, active = counts[larger][known], counts[lesser][known]
        in_order = (active > _FEWEST_PARAMS) & (active < _DENSE * total)
        if says_active(larger) or not known.any() or not in_order.all():
            continue
        is_sparse = total - active > _largest_embedding(active)
        if says_active(lesser) or (is_sparse.any() and (total < _MOST_SPARSITY * active).all()):
            return larger, lesser
    return None


def use_active(arrays: Arrays, active: Array) -> None:
    """Make `params` the active count, where that is known."""
    total = arrays.get("params", np.full(len(active), np.nan))
    wrong = (active > _DENSE * total) | ((active > 0) & (total > _MOST_SPARSITY * active))
    if wrong.any():
        first = wrong.argmax()
        raise messages.active_and_total_disagree(
            int(arrays["row"][first]), float(active[first]), float(total[first])
        )
    arrays["params"] = np.where(active > 0, active, total)
    is_dense = (total < _DENSE * arrays["params"]) | (arrays.get("experts", np.nan) == 1)
    _set_idle(arrays, np.where(is_dense, 0, np.where(active > 0, total - active, np.nan)))


def _set_idle(arrays: Arrays, idle: Array) -> None:
    """Where `idle` is known. A non-embedding count above the active one holds the idle experts."""
    arrays[IDLE] = np.where(np.isnan(idle), arrays.get(IDLE, np.nan), idle)
    if "params_non_embedding" in arrays:
        inner = arrays["params_non_embedding"]
        holds_idle = (inner > arrays["params"]) & (inner > idle)
        arrays["params_non_embedding"] = np.where(holds_idle, inner - idle, inner)


def use_shapes(arrays: Arrays, shapes: Sequence[Shape | None], lengths: Array) -> None:
    """Take both sizes from each run's shape, where the stated count is one of them."""
    total, active = np.array(
        [(it.total_params, it.active_params) if it else (np.nan, np.nan) for it in shapes], float
    ).T.repeat(lengths, axis=1)
    stated = arrays["params"]
    is_total, is_active = (np.abs(stated / each - 1) < _AGREEMENT for each in (total, active))
    taken = (is_total | is_active) & (total > active) & np.isnan(arrays.get(IDLE, np.nan))
    if taken.any():
        arrays["params"] = np.where(taken & is_total, active, stated)
        _set_idle(arrays, np.where(taken, total - active, np.nan))


def describe_mixtures(arrays: Arrays) -> list[Diagnostic]:
    sparse = arrays[IDLE][last_rows(arrays[RUN_ID])] > 0 if IDLE in arrays else np.zeros(0, bool)
    count = int(sparse.sum())
    return [messages.runs_count_active_params(count, len(sparse))] if count else []


def check_mixtures(arrays: Arrays, keep: Sequence[str], *, counts_active: bool) -> list[Diagnostic]:
    """Refuse mixtures that lack one of their sizes, or warn where a law can do without it.

    `counts_active` tells that the stated FLOPs show `params` to be the active count.
    """
    ends = last_rows(arrays[RUN_ID])
    rows, idle, active, experts = (
        arrays[name][ends] if name in arrays else np.full(len(ends), np.nan)
        for name in ("row", IDLE, "active_params", "experts")
    )
    unknown = np.isnan(idle) & ((experts > 1) | ((active > 0) & (experts != 1)))
    if not unknown.any():
        return []
    if (uncounted := unknown & np.isnan(active)).any() and not counts_active:
        raise messages.experts_without_active_count(int(rows[uncounted][0]))
    groups = group_ids(len(ends), [arrays[name][ends] for name in keep if name in arrays])
    others = groups[(idle > 0) | (experts == 1)]
    if (pooled := unknown & np.isin(groups, others)).any():
        raise messages.mixtures_without_total(int(rows[pooled][0]))
    return [messages.total_params_unknown()]
