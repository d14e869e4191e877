"""Many shapes at once, for searches."""

from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isocost.shapes.shape import Dimensions, Shape

FloatArray = NDArray[np.float64]
ShapeArrays = Dimensions[FloatArray, FloatArray]

_NAMES = [item.name for item in fields(Dimensions)]


def stack_shapes(shapes: Sequence[Shape]) -> ShapeArrays:
    """One array for each size, with an entry for each shape. Flags become 0 and 1."""
    table = np.array(list(map(attrgetter(*_NAMES), shapes)), dtype=float).reshape(-1, len(_NAMES))
    return Dimensions(**dict(zip(_NAMES, table.T.copy(), strict=True)))


def take_shapes(shapes: ShapeArrays, index: Any) -> ShapeArrays:
    """NumPy indexing, applied to every size."""
    return Dimensions(**{name: getattr(shapes, name)[index] for name in _NAMES})
