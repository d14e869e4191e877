"""What users give a command: quantities such as `1.3B` or `3w`, and groups of options."""

import math
import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, TypeVar

from isocost.messages import files as messages
from isocost.messages import missing_extra
from isocost.units import SECONDS_PER_HOUR

Quantity = float | str
"""A number, or text such as `1.3B`, `200k` or `1,300,000`."""

Group = TypeVar("Group", bound=type)

GROUP_TITLES = (
    *("Options", "Goal", "Hardware", "Model", "Law", "Software", "Layout", "Serving"),
    *("Reading runs", "Output"),
)
"""The groups of options, in the order of a command's help."""
_titled: list[tuple[str, type]] = []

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
_COUNT_WORDS = "one two three four five six seven eight nine ten eleven twelve"
_IN_WORDS = {"a": 1, "an": 1} | {word: count for count, word in enumerate(_COUNT_WORDS.split(), 1)}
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
            raise messages.ambiguous_comma(name, text)
        digits = digits.replace(",", "" if grouped else ".")
        if digits.count(".") <= 1:
            return digits, int(exponent or 0), suffix
    raise messages.not_a_number(name, text)


def parse_quantity(quantity: Quantity, name: str, *, allow_zero: bool = False) -> float:
    """A positive, finite number. `name` is its label, such as `option("budget")`."""
    if isinstance(quantity, str):
        digits, exponent, suffix = _read_number(quantity, name)
        if suffix not in _POWER_OF_TEN:
            raise messages.unknown_suffix(name, quantity)
        number = float(f"{digits}e{exponent + _POWER_OF_TEN[suffix]}")
    else:
        number = float(quantity)
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        raise messages.quantity_out_of_range(name, quantity, allow_zero)
    return number


def parse_optional(quantity: Quantity | None, name: str) -> float | None:
    """`parse_quantity` for a setting that may be left out."""
    return None if quantity is None else parse_quantity(quantity, name)


def parse_count(quantity: Quantity, name: str) -> int:
    """A positive whole number."""
    number = parse_quantity(quantity, name)
    if not number.is_integer():
        raise messages.quantity_not_whole(name, quantity)
    return int(number)


def parse_optional_count(quantity: Quantity | None, name: str) -> int | None:
    """`parse_count` for a setting that may be left out."""
    return None if quantity is None else parse_count(quantity, name)


def parse_hours(duration: str, name: str) -> float:
    """Hours in a duration such as `3w`, `10 days` or `two weeks`. A bare number is refused."""
    count, _, unit = str(duration).strip().lower().partition(" ")
    if count in _IN_WORDS and unit.strip() in _HOURS_IN:
        return _IN_WORDS[count] * _HOURS_IN[unit.strip()]
    digits, exponent, suffix = _read_number(str(duration), name)
    if suffix not in _HOURS_IN:
        raise messages.duration_without_unit(name, duration)
    return parse_quantity(float(f"{digits}e{exponent}"), name) * _HOURS_IN[suffix]


def option_group(title: str) -> Callable[[Group], Group]:
    """Help lists a TypedDict's options under this title, unless they inherit one."""

    def register(group: Group) -> Group:
        _titled.append((title, group))
        return group

    return register


def group_title(name: str, hint: Any) -> str:
    """The title of the first group that declared this option."""
    titles = (title for title, group in _titled if group.__annotations__.get(name) == hint)
    return next(titles, GROUP_TITLES[0])


def pick(group: Any, options: Mapping[str, Any]) -> Any:
    """The entries of `options` that the TypedDict `group` declares."""
    return {name: value for name, value in options.items() if name in group.__annotations__}


def without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that have a value, False included."""
    return {name: value for name, value in options.items() if value is not None}


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were set: neither None nor a switch left off."""
    return {name: it for name, it in options.items() if it is not None and it is not False}


def require_extra(module: str, *, extra: str, purpose: str) -> None:
    """Refuse, naming the extra to install, when an optional dependency is absent."""
    if find_spec(module) is None:
        raise missing_extra(module, extra, purpose)
