"""Colours that colour-blind readers can tell apart, each paired with a shape and a dash."""

from dataclasses import dataclass

import numpy as np

# Okabe and Ito's palette, without the yellow that is too faint on white.
BLUE, VERMILION, GREEN, PURPLE = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
ORANGE, SKY = "#e69f00", "#56b4e9"
INK, GREY, FAINT = "#1c2733", "#5d6975", "#b4bcc4"
LEGIBLE = {FAINT: GREY, SKY: BLUE}
"""For text, in place of colours that are too light to read."""

DASHED, DOTTED = (6, 4), (2, 3)

_COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, INK)
_SHAPES = ("circle", "square", "triangle-up", "diamond", "cross", "triangle-down")
_DASHES = ((), (8, 3), (3, 2), (10, 3, 2, 3))
_VIRIDIS = ("#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39")


@dataclass(frozen=True)
class Style:
    colour: str = BLUE
    shape: str = "circle"
    dash: tuple[int, ...] = ()
    width: float = 2
    size: float = 50
    """The area of a dot, in square pixels."""
    opacity: float = 1
    hollow: bool = False


CHOSEN = Style(VERMILION, "diamond", size=170)
GUIDE = Style(GREY, dash=DASHED, width=1.25)
BACKDROP = Style(FAINT, width=1)
LANDMARK = Style(INK, "square", size=40)
RUNS = Style(GREY, size=32, opacity=0.75)


def series(index: int) -> Style:
    """The style of one of several things that have no order."""
    colour, shape = _COLOURS[index % len(_COLOURS)], _SHAPES[index % len(_SHAPES)]
    return Style(colour, shape, _DASHES[index % len(_DASHES)])


def shade(index: int, count: int) -> str:
    """The colour of one of `count` ordered things, from dark to light."""
    stops = np.array([list(bytes.fromhex(colour[1:])) for colour in _VIRIDIS])
    place = index * (len(stops) - 1) / max(count - 1, 1)
    return "#" + bytes(round(np.interp(place, range(len(stops)), it)) for it in stops.T).hex()
