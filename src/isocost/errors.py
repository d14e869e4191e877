"""Errors that a user can act on. The command line prints them and exits with status 2."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class IsocostError(Exception):
    """Its message names the cause and the fix."""


class InputError(IsocostError, ValueError):
    """A flag, file or table is wrong or ambiguous."""


class NoAnswerError(IsocostError):
    """The input is sound, but it supports no answer."""


def flag(name: str) -> str:
    """An argument's name as it is typed on the command line."""
    return f"--{name.replace('_', '-')}"


def unknown_name(kind: str, name: str, known: Iterable[str], fix: str = "") -> InputError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    choices = list(known)
    nearest = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    message = f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}. {fix}"
    return InputError(message.rstrip())


def require_extra(module: str, *, extra: str, purpose: str) -> None:
    """Refuse, naming the extra to install, when an optional dependency is absent."""
    if find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {module}, which comes with the `{extra}` extra. "
            f'In a clone of isocost, run: pip install ".[{extra}]"'
        )
