"""Axes, with round ticks in the units that people use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from isocost.shapes.arrays import FloatArray
from isocost.units import (
    HOURS_PER_DAY,
    SECONDS_PER_HOUR,
    format_count,
    format_dollars,
    format_hours,
    format_scientific,
)

_MOST_TICKS = 6
_MARGIN = 0.05
_LEAST_SPAN = 0.01
_HOURS_IN = {"days": HOURS_PER_DAY, "h": 1, "min": 1 / 60, "s": 1 / SECONDS_PER_HOUR}


@dataclass(frozen=True)
class Unit:
    show: Callable[[float], str]
    tick: Callable[[float], str] | None = None
    """How a round value is shown, if not as any other."""
    size: float = 1
    """Ticks are round multiples of this."""


def _round_dollars(dollars: float) -> str:
    cents = np.format_float_positional(dollars, precision=4, fractional=False, trim="-")
    return f"${format_count(dollars, 4) if dollars >= 1 else cents}"


COUNT = Unit(format_count, lambda number: format_count(number, 4))
NUMBER = Unit(lambda number: f"{number:.4g}")
SCIENTIFIC = Unit(format_scientific)
DOLLARS = Unit(format_dollars, _round_dollars)
PERCENT = Unit(lambda share: f"{100 * share:.3g}%")
CHANGE = Unit(lambda share: f"{100 * share:+.3g}%" if share else "0%")


def duration(longest_hours: float) -> Unit:
    """For values in hours: the largest of days, hours, minutes and seconds that suits them."""
    name = next((name for name, size in _HOURS_IN.items() if longest_hours >= 4 * size), "s")
    size = _HOURS_IN[name]

    def tick(hours: float) -> str:
        text = f"{format_count(hours / size)} {name}"
        return "1 day" if text == "1 days" else text

    return Unit(format_hours, tick, size)


@dataclass(frozen=True)
class Scale:
    """An axis fitted to its data. `first` is at the left or the bottom."""

    first: float
    last: float
    log: bool
    ticks: dict[float, str]

    def share(self, values: FloatArray) -> FloatArray:
        """How far along the axis each value lies: 0 to 1 where it is in view."""
        warp = np.log if self.log else np.positive
        with np.errstate(all="ignore"):
            return (warp(values) - warp(self.first)) / (warp(self.last) - warp(self.first))


@dataclass(frozen=True)
class Axis:
    title: str
    unit: Unit = COUNT
    log: bool = False
    low: float | None = None
    high: float | None = None
    """An end that is not given follows the data."""
    names: Sequence[str] = ()
    """Labels for the positions 0, 1, 2 and so on, in place of numbers."""
    reverse: bool = False

    def show(self, value: float) -> str:
        return self.names[round(value)] if self.names else self.unit.show(value)

    def admits(self, values: FloatArray) -> NDArray[np.bool_]:
        return np.clip(values, self.low, self.high) == values

    def fitted(self, values: FloatArray) -> Scale:
        if self.names:
            ends = (-0.5, len(self.names) - 0.5)
            ticks = np.arange(len(self.names), dtype=float)
        else:
            ends = self._ends(values[np.isfinite(values) & ((values > 0) | (not self.log))])
            find = _log_ticks if self.log else _linear_ticks
            ticks = find(ends[0] / self.unit.size, ends[1] / self.unit.size) * self.unit.size
        first, last = ends[::-1] if self.reverse else ends
        show = self.show if self.names else self.unit.tick or self.show
        return Scale(first, last, self.log, {tick: show(tick) for tick in ticks.tolist()})

    def _ends(self, values: FloatArray) -> tuple[float, float]:
        given = [end for end in (self.low, self.high) if end is not None]
        inside = np.r_[values[self.admits(values)], given]
        inside = inside if len(inside) else np.ones(1)
        warped = np.log(inside) if self.log else inside
        least = _LEAST_SPAN * (1 if self.log else np.abs(warped).max() or 1)
        margin = max(_MARGIN * np.ptp(warped), (least - np.ptp(warped)) / 2)
        padded = np.array([warped.min() - margin, warped.max() + margin])
        low, high = (np.exp(padded) if self.log else padded).tolist()
        return low if self.low is None else self.low, high if self.high is None else self.high


def _linear_ticks(low: float, high: float) -> FloatArray:
    decade = 10.0 ** math.floor(math.log10((high - low) / _MOST_TICKS))
    step = next(decade * k for k in (1, 2, 5, 10, 20) if (high - low) / (decade * k) < _MOST_TICKS)
    return step * np.arange(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1.0)


def _log_ticks(low: float, high: float) -> FloatArray:
    if high < 3 * low:
        return _linear_ticks(low, high)
    powers = np.arange(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1.0)
    choices = [
        np.outer(10**powers, digits).ravel()
        for digits in ((1, 1.5, 2, 3, 5, 7), (1, 2, 3, 5), (1, 2, 5), (1, 3))
    ]
    choices += [10 ** powers[powers % every == 0] for every in range(1, len(powers))]
    in_view = (ticks[(low <= ticks) & (ticks <= high)] for ticks in choices)
    return next(ticks for ticks in in_view if len(ticks) <= _MOST_TICKS + 1)
