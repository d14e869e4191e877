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
    clear_of_line: bool = False
    """Whether it must sit above or below its point, through which a line passes."""


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 9]}…{text[-8:]}"


def text_pixels(text: str) -> float:
    return _LETTER_PIXELS * len(text)


def place(labels: Sequence[Label], widths: FloatArray, height: float) -> list[dict[str, object]]:
    """Each label in turn takes the first place that is free at all `widths`, or is left out."""

    def box(
        label: Label, dx: float, dy: float, half_width: float, half_height: float
    ) -> FloatArray:
        x, y = label.across * widths + dx, (1 - label.up) * height + dy + 0 * widths
        return np.array([x - half_width, y - half_height, x + half_width, y + half_height])

    taken = [box(each, 0, 0, _DOT_RADIUS, _DOT_RADIUS) for each in labels]
    placed: list[dict[str, object]] = []
    for label in labels:
        text, others = shortened(label.text), np.array(taken)
        length = text_pixels(text)
        for align, dx, dy in _PLACES:
            centre = dx + (0.5 - _SHARE_TO_THE_LEFT[align]) * length
            spot = box(label, centre, dy, length / 2, FONT_PIXELS / 2 + 0.5)
            inside = (spot[:2] >= 0).all() and (spot[2] <= widths).all() and spot[3, 0] <= height
            clash = ((spot[:2] < others[:, 2:]) & (spot[2:] > others[:, :2])).all(axis=1).any()
            if inside and not clash and (dy or not label.clear_of_line):
                taken.append(spot)
                placed.append({**vars(label), "text": text, "align": align, "dx": dx, "dy": dy})
                break
    return placed
