"""Options that commands share are TypedDicts, which a command's own group inherits from."""

from collections.abc import Mapping
from typing import Any


def pick(group: Any, options: Mapping[str, Any]) -> Any:
    """The entries of `options` that the TypedDict `group` declares."""
    return {name: value for name, value in options.items() if name in group.__annotations__}


def without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that have a value, False included."""
    return {name: value for name, value in options.items() if value is not None}


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were set: neither None nor a switch left off."""
    return {name: it for name, it in options.items() if it is not None and it is not False}
