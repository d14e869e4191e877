"""Write docs/reference.md from the public names' signatures and docstrings.

Usage: python scripts/write_reference.py
"""

import dataclasses
import inspect
import re
from pathlib import Path
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin, is_typeddict

from docstring_parser import Docstring, DocstringStyle, parse
from docstring_parser.attrdoc import add_attribute_docstrings

import isocost
from isocost.api.parameters import declared_options, declared_parameters

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
INTRODUCTION = """# API reference

Every name that `isocost` exports, written by `scripts/write_reference.py` from the source. An
argument `target_loss` is the flag `--target-loss`. [Python API](api.md) shows their use.
"""


def cell(text):
    return " ".join((text or "").split()).replace("|", r"\|")


def table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines) if rows else ""


def link(name):
    return f"[`{name}`](#{name.lower()})"


def type_name(hint):
    """Without modules or validators, and the same in every version of Python."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return type_name(parts[0])
    if origin in (Union, UnionType):
        return " | ".join(map(type_name, parts))
    if origin is Literal:
        return " | ".join(map(repr, parts))
    if "ndarray" in repr(origin or hint).lower():
        return "ndarray"
    if isinstance(hint, list):
        return f"[{', '.join(map(type_name, hint))}]"
    if origin:
        return type_name(origin) + type_name(list(parts))
    name = getattr(hint, "__forward_arg__", None) or getattr(hint, "__name__", None) or str(hint)
    return {"NoneType": "None", "Ellipsis": "...", "_empty": ""}.get(name, name)


def prose(docstring):
    """Its text up to the arguments, with examples and formulas as they are laid out."""
    text = re.split(r"\n\n(?:Args|Attributes):\n", docstring)[0]
    return re.sub(r"(?m)^(?=>>> )", "    ", text)


def argument_row(name, declared, described):
    default = declared.parameter.default
    is_shown = default not in (None, False, (), inspect.Parameter.empty)
    help_text = declared.full_help or described.get(name, "")
    return [f"`{name}={default!r}`" if is_shown else f"`{name}`", help_text]


def function_section(name, public):
    function = inspect.unwrap(public)
    docstring, signature = inspect.getdoc(function), inspect.signature(function)
    arguments = parse(docstring, DocstringStyle.GOOGLE).params
    described = {it.arg_name.lstrip("*"): it.description for it in arguments}
    is_command, rows = function is not public, []
    declared = declared_parameters(function) if is_command else {}
    for key, parameter in signature.parameters.items():
        if key in declared:
            rows.append(argument_row(key, declared[key], described))
        elif is_command:
            rows += option_rows(*get_args(parameter.annotation))
        else:
            rows.append([f"`{parameter.replace(annotation=parameter.empty)}`", described.get(key)])
    returned = re.findall(r"\w+", type_name(signature.return_annotation))
    returns = " or ".join(link(it) if it in dir(isocost) else f"`{it}`" for it in returned)
    return name, prose(docstring), table(["argument", "meaning"], rows), f"Returns {returns}."


def option_rows(group, own_name=None):
    """Exported groups that it includes are linked, and the rest is spelled out."""
    options = declared_options(group)
    exported = {
        name: declared_options(it).keys()
        for name in dir(isocost)
        if name != own_name and is_typeddict(it := getattr(isocost, name))
    }
    held = {name: keys for name, keys in exported.items() if keys <= options.keys()}
    widest = [name for name, keys in held.items() if not any(keys < it for it in held.values())]
    linked = {key for name in widest for key in held[name]}
    rows = [argument_row(key, it, {}) for key, it in options.items() if key not in linked]
    return rows + [[link(name), "All of this group."] for name in widest]


def group_section(name, group):
    rows = option_rows(group, own_name=name)
    return name, prose(inspect.cleandoc(group.__doc__ or "")), table(["option", "meaning"], rows)


def class_section(name, kind):
    """Members that an exported base class has are listed there."""
    bases = [it for it in kind.__mro__[1:] if getattr(isocost, it.__name__, None) is it]
    owners = [it for it in kind.__mro__ if not any(it in base.__mro__ for base in bases)]
    notes, members = Docstring(), {}
    for owner in reversed([it for it in owners if it.__module__.startswith("isocost")]):
        add_attribute_docstrings(owner, notes)
        members |= vars(owner).get("__annotations__", {}) | {
            key: it for key, it in vars(owner).items() if is_method(it)
        }
    described = {it.arg_name: it.description for it in notes.params}
    rows = [member_row(key, it, described) for key, it in members.items() if key[0] != "_"]
    own = vars(kind).get("__doc__") or ""
    is_made_up = dataclasses.is_dataclass(kind) and own.startswith(f"{name}(")
    arguments = parse(own, DocstringStyle.GOOGLE).params
    return (
        name,
        "" if is_made_up else prose(inspect.cleandoc(own)),
        table(["argument", "meaning"], [[f"`{it.arg_name}`", it.description] for it in arguments]),
        f"Extends {link(bases[0].__name__)}." if bases else "",
        table(["member", "type", "meaning"], rows),
    )


def is_method(member):
    return inspect.isfunction(member) or isinstance(member, property)


def member_row(name, member, described):
    if not is_method(member):
        return [f"`{name}`", f"`{type_name(member)}`", described.get(name, "")]
    signature = inspect.signature(getattr(member, "fget", member))
    if not isinstance(member, property):
        name += f"({', '.join(list(signature.parameters)[1:])})"
    summary = (member.__doc__ or "").split("\n\n")[0]
    return [f"`{name}`", f"`{type_name(signature.return_annotation)}`", summary]


def reference():
    public = {name: getattr(isocost, name) for name in dir(isocost)}
    chapters = {
        "Functions": (inspect.isfunction, function_section),
        "Groups of options": (is_typeddict, group_section),
        "Classes": (lambda it: inspect.isclass(it) and not is_typeddict(it), class_section),
    }
    parts = [INTRODUCTION.strip()]
    for title, (belongs, section) in chapters.items():
        members = {name: it for name, it in public.items() if belongs(it)}
        parts += [f"## {title}", ", ".join(map(link, members))]
        for name, *paragraphs in map(section, members, members.values()):
            parts += [f"### {name}", *filter(None, paragraphs)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
