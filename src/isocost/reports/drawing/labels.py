"""Where labels go so that none overlaps another, on a phone and on a wide screen alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from isocost.shapes.arrays import FloatArray

FONT_PIXELS = 12
_LETTER_PIXELS = 6.5
_GAP = 8
_DOT_RADIUS = 4
_LONGEST = 26
_INK_TO_STAY_NEAR = 25
_PLACES = (
    ("left", _GAP, 0),
    ("center", 0, -14),
    ("right", -_GAP, 0),
    ("center", 0, 14),
    *((align, dx, dy) for dy, (align, dx) in product((-11, 11), (("left", 4), ("right", -4)))),
    *((align, dx, dy) for dy, (align, dx) in product((-24, 24), (("left", 0), ("right", 0)))),
)
_SHARE_TO_THE_LEFT = {"left": 0, "center": 0.5, "right": 1}


@dataclass(frozen=True)
class Label:
    """`across` and `up` are shares of the plot's width and height."""

    text: str
    across: float
    up: float
    colour: str


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 9]}…{text[-8:]}"


def text_pixels(text: str) -> float:
    return _LETTER_PIXELS * len(text)


def place(
    labels: Sequence[Label], ink: FloatArray, widths: FloatArray, height: float, overhang: float
) -> list[dict[str, object]]:
    """Each label takes the free place that hides least, or is left out if none is free.

    A place must be free at all `widths`, and end within `overhang` pixels to the right of the
    plot. `ink` holds points along the marks: (across, up), in shares.
    """

    def pixels(across: FloatArray, up: FloatArray) -> FloatArray:
        """(x and y, ..., widths)."""
        return np.array(np.broadcast_arrays(across[:, None] * widths, (1 - up[:, None]) * height))

    anchors = pixels(*np.array([(it.across, it.up) for it in labels]).reshape(-1, 2).T)
    starts, stops = anchors - _DOT_RADIUS, anchors + _DOT_RADIUS
    inked, edges = pixels(*ink), np.array([widths + overhang, 0 * widths + height])[:, None]
    offsets = np.array([place[1:] for place in _PLACES]).T[..., None]
    to_the_left = np.array([[_SHARE_TO_THE_LEFT[align], 0.5] for align, *_ in _PLACES]).T[..., None]
    far = _INK_TO_STAY_NEAR * (np.abs(offsets[1, :, 0]) > 1.5 * FONT_PIXELS)
    placed: list[dict[str, object]] = []
    for index, label in enumerate(labels):
        text = shortened(label.text)
        size = np.array([text_pixels(text), FONT_PIXELS + 1])[:, None, None]
        start = anchors[:, [index]] + offsets - to_the_left * size
        stop = start + size
        free = ((start >= 0) & (stop <= edges)).all(axis=(0, 2))
        free &= _overlaps(start, stop, starts, stops) == 0
        if free.any():
            best = int(np.where(free, _overlaps(start, stop, inked, inked) + far, np.inf).argmin())
            starts, stops = (
                np.append(starts, start[:, [best]], 1),
                np.append(stops, stop[:, [best]], 1),
            )
            spot = dict(zip(("align", "dx", "dy"), _PLACES[best], strict=True))
            placed.append(vars(label) | spot | {"text": text})
    return placed


def _overlaps(
    start: FloatArray, stop: FloatArray, starts: FloatArray, stops: FloatArray
) -> FloatArray:
    """For each box of the first kind, how many of the second it overlaps, over all widths."""
    touching = (start[:, :, None] < stops[:, None]) & (stop[:, :, None] > starts[:, None])
    return (touching[0] & touching[1]).sum(axis=(1, 2))
