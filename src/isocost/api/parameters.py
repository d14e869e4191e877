"""A command's parameters, read from its signature: their groups, their help and their types.

A function's own arguments are documented in its docstring. Those that commands share come from
`**options: Unpack[Group]`. These, and any whose choices help should list, are
`Annotated[type, help]`.
"""

import inspect
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from itertools import groupby
from numbers import Number
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from isocost.arguments import GROUP_TITLES, group_title, parse_quantity
from isocost.config.stacks import CHOICES, standard_spelling
from isocost.messages import commands as messages
from isocost.messages import option, unknown_name

FILE_OPTIONS = ("output", "report")
FOLDER_OPTIONS = ("out", "export")

_GROUP_OF = {
    **dict.fromkeys(("gpu", "gpus", "price"), "Hardware"),
    **dict.fromkeys((*FILE_OPTIONS, *FOLDER_OPTIONS, "json"), "Output"),
}
"""These have the same group wherever they are declared."""
_CHECKED_WHEN_READ = ("DataFrame", "Form", "Profile")
"""Where one of these is taken, its reader refuses other objects, and with better advice."""
_KINDS: dict[Any, str] = {
    **dict.fromkeys((int, float), "a number"),
    bool: "True or False",
    str: "text",
    Path: "a path",
    Literal: "a name",
    **dict.fromkeys((Sequence, Iterable), "a list"),
    Mapping: "a dict",
}
_WRONG = object()
_HELP_COLUMNS = 96


@dataclass(frozen=True)
class Declared:
    """One parameter. `help` is None where the function's docstring has it."""

    parameter: Parameter
    types: tuple[Any, ...]
    """The members of its union."""
    group: str
    help: str | None = None

    @property
    def choices(self) -> tuple[str, ...]:
        """Without their aliases."""
        names = _literal_values(self.types)
        return tuple(it for it in names if it in CHOICES.get(self.parameter.name, names))

    @property
    def takes_paths(self) -> bool:
        return any(map(_holds_paths, self.types))

    @property
    def full_help(self) -> str | None:
        if not (self.help and self.choices):
            return self.help
        text, default, rest = self.help.partition(" Default:")
        return f"{text} One of {', '.join(self.choices)}.{default}{rest}"


def _members(hint: Any) -> tuple[Any, ...]:
    if get_origin(hint) is Annotated:
        return _members(get_args(hint)[0])
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _holds_paths(hint: Any) -> bool:
    return hint is Path or any(map(_holds_paths, get_args(hint)))


def _help(hint: Any) -> str | None:
    return get_args(hint)[1] if get_origin(hint) is Annotated else None


def _literal_values(types: Iterable[Any]) -> list[str]:
    return [value for each in types if get_origin(each) is Literal for value in get_args(each)]


def declared_parameters(function: Callable[..., Any]) -> dict[str, Declared]:
    """By name, with the options of `**options` spelled out, and in the order of their groups."""
    found: dict[str, Declared] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        hint = parameter.annotation
        if parameter.kind is Parameter.VAR_KEYWORD:
            found |= declared_options(get_args(hint)[0])
        else:
            group = _GROUP_OF.get(name, "Options")
            shown = parameter.replace(annotation=get_args(hint)[0]) if _help(hint) else parameter
            found[name] = Declared(shown, _members(hint), group, _help(hint))
    return dict(sorted(found.items(), key=lambda item: GROUP_TITLES.index(item[1].group)))


def declared_options(options: type) -> dict[str, Declared]:
    """The keys of a TypedDict, as keyword parameters."""
    found = {}
    for name, hint in options.__annotations__.items():
        default = False if _members(hint) == (bool,) else None
        keyword = Parameter(name, Parameter.KEYWORD_ONLY, default=default)
        group = _GROUP_OF.get(name) or group_title(name, hint)
        found[name] = Declared(keyword, _members(hint), group, _help(hint))
    return found


def documented(docstring: str, declared: Iterable[Declared]) -> str:
    """The docstring, followed by a section for each group of options."""
    sections = [inspect.cleandoc(docstring)]
    for group, members in groupby((it for it in declared if it.help), lambda it: it.group):
        lines = [f"{group}:"]
        for each in members:
            text = re.sub(r"--([\w-]+)", lambda it: it[1].replace("-", "_"), each.full_help or "")
            line = f"{each.parameter.name}: {text}"
            lines += textwrap.wrap(
                line, _HELP_COLUMNS, initial_indent=" " * 4, subsequent_indent=" " * 8
            )
        sections.append("\n".join(lines))
    return "\n\n".join(sections)


def text_type(*hints: Any) -> Any:
    """The type to read from a flag or a file. Text stays text, for the function to parse."""
    types = [each for hint in hints for each in _members(hint) if each is not NoneType]
    if any(get_origin(each) in (Sequence, list) for each in types):
        return list[str]
    return types[0] if types in ([bool], [int], [float]) else str


def checked_argument(declared: Declared, value: Any) -> Any:
    """The value as its function expects it, or a refusal that says what the parameter takes."""
    name, types = declared.parameter.name, declared.types
    if isinstance(value, str) and str not in types and declared.choices:
        return _checked_choice(declared, value)
    converted = _converted(name, types, value)
    if converted is _WRONG:
        kinds = (_kind(each) for each in types if each is not NoneType)
        expected = list(dict.fromkeys(filter(None, kinds)))
        raise messages.wrong_argument_type(name, type(value).__name__, expected)
    return converted


def _checked_choice(declared: Declared, value: str) -> str:
    """In any letter case. The choices of a run also have the aliases of `config.stacks`."""
    name = declared.parameter.name
    if name in CHOICES:
        spelling = standard_spelling(name, value)
    else:
        spelling = value.strip().lower().replace("_", "-")
    if spelling not in _literal_values(declared.types):
        raise unknown_name(name, value, declared.choices)
    return spelling


def _kind(hint: Any) -> str | None:
    if _is_protocol(hint):
        return None
    return _KINDS.get(get_origin(hint) or hint) or f"an isocost.{hint.__name__}"


def _is_protocol(hint: Any) -> bool:
    return getattr(hint, "_is_protocol", False)


def _converted(name: str, types: Sequence[Any], value: Any) -> Any:
    """Text is parsed where only a number will do, and one item stands for a list of one."""
    if any(_is_instance(name, value, each) for each in types):
        return value
    if isinstance(value, str) and (int in types or float in types):
        number = parse_quantity(value, option(name), allow_zero=True)
        return int(number) if int in types and number.is_integer() else number
    for each in types:
        if get_origin(each) is Sequence:
            is_several = isinstance(value, Iterable) and not isinstance(
                value, str | bytes | Mapping
            )
            item_types = _members(get_args(each)[0])
            items = [_converted(name, item_types, it) for it in (value if is_several else [value])]
            if not any(item is _WRONG for item in items):
                return items
    return _WRONG


def _is_instance(name: str, value: Any, hint: Any) -> bool:
    """As loose as NumPy's scalars, an `Estimate` or any path-like object need it to be."""
    origin = get_origin(hint)
    if hint in (int, float):
        is_scalar = hasattr(value, "__float__") and not getattr(value, "ndim", 0)
        return is_scalar and not isinstance(value, bool)
    if hint is bool:
        return (isinstance(value, Number) or getattr(value, "ndim", 1) == 0) and value in (0, 1)
    if hint is Path:
        return isinstance(value, os.PathLike)
    if origin is Literal:
        return name in CHOICES and isinstance(value, int)
    if origin is not None:
        return origin is not Sequence and isinstance(value, origin)
    if _is_protocol(hint):
        return all(hasattr(value, member) for member in vars(hint) if member[0] != "_")
    return hint.__name__ in _CHECKED_WHEN_READ or isinstance(value, hint)
