"""Units, and quantities printed as people write them: `1.3B`, `$200k`, `21 days`."""

import math
from collections.abc import Sequence
from decimal import Decimal

SECONDS_PER_HOUR = 3600
HOURS_PER_DAY = 24
BYTES_PER_GB = 1e9

_TIME_UNITS = (
    ("weeks", 7 * HOURS_PER_DAY, 4),
    ("days", HOURS_PER_DAY, 2),
    ("hours", 1, 2),
    ("minutes", 1 / 60, 2),
)
"""Each with its hours, and the fewest of it that a duration is told in."""


def _significant(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def format_count(number: float, digits: int = 3) -> str:
    """Parameters or tokens: `72.3B`, `1.4T`."""
    if not math.isfinite(number):
        return "∞" if number > 0 else "n/a"
    rounded = _significant(number, digits)
    if abs(rounded) >= 1e16:
        return format_scientific(number, digits)
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(rounded) >= scale:
            return f"{rounded / scale:g}{suffix}"
    return f"{rounded:g}"


def format_scientific(number: float, digits: int = 3) -> str:
    """FLOPs or learning rates: `5.76e23`, `1.25e-3`."""
    if not math.isfinite(number):
        return format_count(number)
    mantissa, exponent = f"{number:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def format_dollars(dollars: float) -> str:
    """`$0.0042`, `$95.57`, `$1,200`, `$200k`."""
    if not math.isfinite(dollars):
        return format_count(dollars)
    if dollars < 0:
        return f"-{format_dollars(-dollars)}"
    if dollars >= 1e5:
        return f"${format_count(dollars, 4)}"
    if dollars >= 1e3:
        return f"${dollars:,.0f}"
    return f"${Decimal(f'{dollars:.2g}'):f}" if 0 < dollars < 0.1 else f"${dollars:.2f}"


def format_hours(hours: float) -> str:
    """A duration in the unit that suits it: `42 s`, `1.51 h`, `21 days`."""
    if not math.isfinite(hours):
        return format_count(hours)
    if hours >= 2 * HOURS_PER_DAY:
        return f"{_significant(hours / HOURS_PER_DAY, 3):,g} days"
    if hours >= 1:
        return f"{hours:.3g} h"
    return f"{hours * 60:.3g} min" if hours >= 1 / 30 else f"{hours * SECONDS_PER_HOUR:.3g} s"


def format_seconds(seconds: float) -> str:
    """A step or a part of one: `4.28 s`, `310 ms`."""
    rounded = _significant(seconds, 3)
    return f"{1000 * rounded:g} ms" if 0 < rounded < 1 else f"{rounded:,g} s"


def format_loss(loss: float) -> str:
    return f"{loss:.4f}"


# Figures that have been rounded to what their interval supports


def round_to(number: float, place: int) -> float:
    """To a multiple of 10^place, or finer where that would leave under two significant digits."""
    if not number or not math.isfinite(number):
        return number
    return round(float(number), -min(place, leading_place(number) - 1))


def leading_place(number: float) -> int:
    """The power of ten of the first digit: 5 for 200,000."""
    return Decimal(f"{number:.12g}").adjusted()


def round_parts(parts: Sequence[float], total: float, place: int) -> list[float]:
    """Multiples of 10^place that add up to `total`, the rounded sum, by largest remainders."""
    steps = [part / 10.0**place for part in parts]
    whole = [math.floor(each) for each in steps]
    by_remainder = sorted(range(len(parts)), key=lambda index: whole[index] - steps[index])
    for index in by_remainder[: round(total / 10.0**place) - sum(whole)]:
        whole[index] += 1
    return [round(each * 10.0**place, -place) for each in whole]


def format_round_dollars(dollars: float) -> str:
    """With no digit that rounding has not left: `$0.0042`, `$4.20`, `$96`, `$1,200`, `$92k`."""
    if not math.isfinite(dollars):
        return format_count(dollars)
    if dollars >= 1e4:
        return f"${format_count(dollars, 6)}"
    decimals = -int(Decimal(f"{dollars:.6g}").as_tuple().exponent)
    if decimals or dollars < 10:
        decimals = max(decimals, 2)
    return f"${dollars:,.{decimals}f}"


def time_unit(hours: float) -> tuple[str, float]:
    """The unit that a duration is told in, and its length in hours."""
    for name, length, fewest in _TIME_UNITS:
        if hours >= fewest * length:
            return name, length
    return "seconds", 1 / SECONDS_PER_HOUR
