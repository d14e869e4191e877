"""Scaling laws and hardware on one bill. The public functions are those of `isocost.api`."""

from typing import TYPE_CHECKING, Any

from isocost import api
from isocost.api import __all__ as __all__

if TYPE_CHECKING:
    from isocost.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'isocost' has no attribute {name!r}")
    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
