"""Quantities as people write them (`1.3B`, `$200k`, `3w`), read and printed."""

import math
import re
from decimal import Decimal

from isocost.errors import InputError

Quantity = float | str
"""A number, or text such as `1.3B`, `200k` or `1,300,000`."""

SECONDS_PER_HOUR = 3600
HOURS_PER_DAY = 24
BYTES_PER_GB = 1e9

_POWER_OF_TEN = {
    "": 0,
    **dict.fromkeys(("k", "thousand"), 3),
    **dict.fromkeys(("m", "million"), 6),
    **dict.fromkeys(("b", "g", "bn", "billion"), 9),
    **dict.fromkeys(("t", "trillion"), 12),
}
_HOURS_IN = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1 / SECONDS_PER_HOUR),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 1 / 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 1.0),
    **dict.fromkeys(("d", "day", "days"), 24.0),
    **dict.fromkeys(("w", "wk", "week", "weeks"), 7 * 24.0),
    **dict.fromkeys(("mo", "month", "months"), 30 * 24.0),
}
_NUMBER = re.compile(r"([+-]?[\d.,]*\d\.?)(?:e([+-]?\d{1,3}))?([a-z]*)")
_GROUPED_BY_COMMAS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_FILLER = re.compile(r"[\s_$']")


def _read_number(text: str, name: str) -> tuple[str, int, str]:
    """Split text into its digits as Python writes them, its power of ten and its suffix."""
    match = _NUMBER.fullmatch(_FILLER.sub("", text).lower())
    if match:
        digits, exponent, suffix = match.groups()
        grouped = _GROUPED_BY_COMMAS.fullmatch(digits)
        if grouped and suffix and digits.count(",") == 1 and "." not in digits:
            raise InputError(
                f"{name} is {text!r}, where the comma may mark thousands or decimals. "
                "Drop it, or write a decimal point."
            )
        digits = digits.replace(",", "" if grouped else ".")
        if digits.count(".") <= 1:
            return digits, int(exponent or 0), suffix
    raise InputError(f"{name} is {text!r}, not a number. Write it like 2.5, 200k, 1.3B or 1e22.")


def parse_quantity(quantity: Quantity, name: str, *, allow_zero: bool = False) -> float:
    """A positive, finite number. `name` is what the user calls it, such as `--budget`."""
    if isinstance(quantity, str):
        digits, exponent, suffix = _read_number(quantity, name)
        if suffix not in _POWER_OF_TEN:
            raise InputError(f"{name} is {quantity!r}, with an unknown suffix. Use k, M, B or T.")
        number = float(f"{digits}e{exponent + _POWER_OF_TEN[suffix]}")
    else:
        number = float(quantity)
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        least = "zero or more" if allow_zero else "above zero"
        raise InputError(f"{name} is {quantity}. Give a finite number {least}.")
    return number


def parse_optional(quantity: Quantity | None, name: str) -> float | None:
    """`parse_quantity` for a setting that may be left out."""
    return None if quantity is None else parse_quantity(quantity, name)


def parse_count(quantity: Quantity, name: str) -> int:
    """A positive whole number."""
    number = parse_quantity(quantity, name)
    if not number.is_integer():
        raise InputError(f"{name} is {quantity}. Give a whole number.")
    return int(number)


def parse_optional_count(quantity: Quantity | None, name: str) -> int | None:
    """`parse_count` for a setting that may be left out."""
    return None if quantity is None else parse_count(quantity, name)


def parse_hours(duration: str, name: str) -> float:
    """Hours in a duration such as `3w`, `10 days` or `36h`. A bare number is refused."""
    digits, exponent, suffix = _read_number(str(duration), name)
    if suffix not in _HOURS_IN:
        raise InputError(f"{name} is {duration!r}. Give it a unit, as in 90min, 36h, 10d or 3w.")
    return parse_quantity(float(f"{digits}e{exponent}"), name) * _HOURS_IN[suffix]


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


def format_loss(loss: float) -> str:
    return f"{loss:.4f}"
