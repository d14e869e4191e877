"""What a chart is made of. Values are in the axes' own units, and a NaN is left out."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from numpy.typing import ArrayLike

from isocost.reports.drawing.axes import Axis
from isocost.reports.drawing.styles import Style


@dataclass(frozen=True)
class Layer:
    """`x` and `y` broadcast together. A `name` puts the layer in the legend."""

    x: ArrayLike
    y: ArrayLike
    _: KW_ONLY
    style: Style = Style()  # noqa: RUF009 (it is frozen)
    name: str = ""
    framed: bool = True
    """Whether the axes stretch to show all of it."""


@dataclass(frozen=True, kw_only=True)
class Line(Layer):
    """A NaN breaks the line. The label goes where the line ends or leaves the view."""

    label: str = ""


@dataclass(frozen=True, kw_only=True)
class Dots(Layer):
    labels: Sequence[str] = ()
    """Written beside the dots, as far as there is room."""
    tips: Sequence[str] = ()
    """Shown with the coordinates under the pointer."""


@dataclass(frozen=True)
class Span(Layer):
    """From (x, y) to (x2, y2). An infinite end is the edge of the view."""

    x2: ArrayLike
    y2: ArrayLike


class Band(Span):
    """The area between two curves."""


@dataclass(frozen=True, kw_only=True)
class Rules(Span):
    """Straight lines, such as intervals and thresholds."""

    label: str = ""


@dataclass(frozen=True, kw_only=True)
class Boxes(Span):
    labels: Sequence[str] = ()
    """Written to the right of each."""


class Hatch(Span):
    """A region that is not to be trusted."""


@dataclass(frozen=True)
class Plot:
    """Later layers are drawn on top, and their labels get the first choice of place."""

    x: Axis
    y: Axis
    layers: Sequence[Layer]
    height: int = 260
