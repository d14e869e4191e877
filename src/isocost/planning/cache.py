"""Figures that do not depend on the request, kept for the next plan that this process makes.

A cache changes no answer: the search asks for the same figures whether or not they are in it.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from isocost.shapes.arrays import FloatArray

Table = dict[Hashable, Any]

_TABLES: deque[tuple[tuple[object, ...], Table]] = deque(maxlen=128)


def shared_table(*settings: object) -> Table:
    """The table for these settings. They hold dicts, so they are compared and not hashed."""
    for held, table in list(_TABLES):
        if held == settings:
            return table
    table = {}
    _TABLES.appendleft((settings, table))
    return table


def cached_rows(
    table: Table, keys: Sequence[Hashable], compute: Callable[[list[int]], FloatArray]
) -> FloatArray:
    """A row for each key. `compute` gives those of the missing keys at once, from their places."""
    if missing := {key: place for place, key in enumerate(keys) if key not in table}:
        table.update(zip(missing, compute(list(missing.values())), strict=True))
    return np.array([table[key] for key in keys])
