"""What every command shares: checked arguments, its command line, safe outputs and its report."""

import functools
import inspect
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from fnmatch import fnmatch
from inspect import BoundArguments, Parameter
from itertools import permutations
from numbers import Real
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

from isocost.api.parameters import (
    FILE_OPTIONS,
    FOLDER_OPTIONS,
    Declared,
    checked_argument,
    declared_parameters,
    documented,
)
from isocost.files import (
    FilePath,
    all_or_nothing,
    is_within,
    naming_write_errors,
    protecting_inputs,
    real_path,
    refuse_input,
    writing_at_once,
)
from isocost.messages import commands as messages
from isocost.messages import flag, unknown_name
from isocost.results import Result

if TYPE_CHECKING:
    from isocost.laws.published import LawSource
    from isocost.reports.report import Report

P = ParamSpec("P")
R = TypeVar("R", bound=Result | None)


class FolderKind(NamedTuple):
    name: str
    marker: str
    """The file that shows a folder to be of this kind."""
    entries: str
    """Glob patterns for the rest of what it holds."""
    refitted: str = ""
    """Entries that a later `fit` or `calibrate` may save over."""


_FOLDERS = {
    "plan": FolderKind(
        "export", ".isocost.sha256", "config.json run.toml megatron.sh torchtitan_config.py"
    ),
    "prepare": FolderKind("corpus", "corpus.json", "*.tokens tokenizer.json"),
    "train": FolderKind(
        "run", "run.json", "recipe.toml result.json journal.jsonl checkpoints .lock"
    ),
    "study": FolderKind(
        "study",
        "study.json",
        "runs.csv curves.csv speeds.csv sweep.csv checks.csv report.html runs bench jobs .lock",
        refitted="law.json profile.json",
    ),
}
"""By the command that writes each."""

_SAVING_PROGRESS = ("bench", "study", "train")
"""These keep what they have measured or trained when a later part fails."""

_report: ContextVar[FilePath | None] = ContextVar("report", default=None)


def command(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Check a call's arguments, protect the user's files, and record the matching command line."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        declared = declared_parameters(function)
        signature = inspect.signature(function).replace(
            parameters=[each.parameter for each in declared.values()]
        )

        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            if unknown := sorted(kwargs.keys() - declared.keys()):
                raise unknown_name(f"option of {name}", unknown[0], declared)
            try:
                call = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise messages.arguments_do_not_bind(name, str(error)) from None
            line = _command_line(name, call)
            _check_arguments(call, declared)
            _check_paths(name, call, declared)
            writing = writing_at_once if name in _SAVING_PROGRESS else all_or_nothing
            with protecting_inputs(), writing():
                result: Any = function(*call.args, **call.kwargs)
            if result is not None:
                result = replace(result, command=line)
            return result

        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__doc__ = documented(function.__doc__ or "", declared.values())
        return run

    return decorate


def report(result: Result, *, overlay: "LawSource | Sequence[LawSource]" = ()) -> "Report":
    """The page for a result. It draws in a notebook, and `.save("page.html")` writes it.

    Each of its `.charts` saves as SVG, PNG or PDF, and each of its `.tables` as CSV.

    Args:
        result: What any command returned.
        overlay: Other laws to draw beside that of a plan or a fit.
    """
    from isocost.messages.reports import report_needs_result
    from isocost.reports.report import make_report

    if not isinstance(result, Result):
        raise report_needs_result(type(result).__name__)
    if not overlay:
        return make_report(result)
    from isocost.laws.published import load_law

    sources = (
        [overlay] if isinstance(overlay, str) or not isinstance(overlay, Sequence) else overlay
    )
    return make_report(result, [load_law(source) for source in sources])


@contextmanager
def with_report(path: FilePath | None) -> Iterator[None]:
    """A command in this block and its report, saved to `path`, are checked and written as one."""
    token = _report.set(path)
    try:
        with protecting_inputs(), all_or_nothing():
            yield
    finally:
        _report.reset(token)


# Arguments


def _check_arguments(call: BoundArguments, declared: Mapping[str, Declared]) -> None:
    """Replace each with its checked value. None stands for a parameter's default."""
    for name, value in list(call.arguments.items()):
        parameter = declared[name].parameter
        if parameter.kind is Parameter.VAR_POSITIONAL:
            call.arguments[name] = tuple(checked_argument(declared[name], it) for it in value)
        elif value is None and parameter.default is not Parameter.empty:
            del call.arguments[name]
        else:
            call.arguments[name] = checked_argument(declared[name], value)


def _words(value: object) -> list[str]:
    if isinstance(value, list | tuple):
        return [word for item in value for word in _words(item)]
    if isinstance(value, str | Real | Path):
        return [str(value)]
    return [] if value is None else [f"<{type(value).__name__}>"]


def _command_line(name: str, call: BoundArguments) -> str:
    words = ["isocost", name]
    for key, value in call.arguments.items():
        parameter = call.signature.parameters[key]
        if parameter.kind is not Parameter.KEYWORD_ONLY:
            words += _words(value)
        elif isinstance(value, bool):
            if value != parameter.default:
                words.append(flag(key if value else f"no_{key}"))
        elif (given := _words(value)) and given != _words(parameter.default):
            words += [word for each in given for word in (flag(key), each)]
    return shlex.join(words)


# Outputs


def _check_paths(name: str, call: BoundArguments, declared: Mapping[str, Declared]) -> None:
    arguments = {key: it.default for key, it in call.signature.parameters.items()}
    arguments |= {**call.arguments, "report": _report.get()}
    options = (*FILE_OPTIONS, *FOLDER_OPTIONS)
    outputs = {key: arguments[key] for key in options if arguments.get(key) is not None}
    inputs = [
        word
        for key, value in call.arguments.items()
        if key not in options and declared[key].takes_paths
        for word in _words(value)
    ]
    _check_outputs(name, outputs, inputs)


def _check_outputs(
    command: str, outputs: Mapping[str, FilePath], inputs: Iterable[FilePath]
) -> None:
    """`outputs` are by option. `inputs` are the other arguments that may name files."""
    targets = {option: real_path(path) for option, path in outputs.items()}
    files = {option: path for option, path in targets.items() if option in FILE_OPTIONS}
    for option, other in permutations(targets, 2):
        if option in files and is_within(targets[other], files[option]):
            raise messages.output_options_collide(
                option, str(outputs[option]), other, str(outputs[other])
            )
    folders = [path for option, path in targets.items() if option in FOLDER_OPTIONS]
    # Where text cannot be a path at all, pathlib raises and os.path does not.
    named = list(filter(os.path.isfile, map(os.path.expanduser, inputs)))
    for option, file in files.items():
        with naming_write_errors(outputs[option]):
            refuse_input(outputs[option], named)
            _check_folders(command, option, file, folders)
            _check_file(option, file)


def _check_folders(command: str, option: str, file: Path, own_folders: list[Path]) -> None:
    """A file may lie in a folder of ours, but not in place of what the folder holds."""
    for folder in file.parents:
        for writer, kind in _FOLDERS.items():
            patterns = f"{kind.marker} {kind.entries}"
            if writer == command and any(
                is_within(it, folder) and is_within(folder, it) for it in own_folders
            ):
                patterns += f" {kind.refitted}"
            elif not _is_ours(folder / kind.marker):
                continue
            if _holds(folder, patterns, file):
                raise messages.output_belongs_to_folder(option, str(file), kind.name, str(folder))


def _is_ours(marker: Path) -> bool:
    """Other programs write a run.json too."""
    if not marker.is_file():
        return False
    with marker.open("rb") as stream:
        return "isocost" in marker.name or b'"isocost-' in stream.read(100)


def _holds(folder: Path, patterns: str, file: Path) -> bool:
    entry = file.parts[len(folder.parts)].lower()
    return any(fnmatch(entry, pattern) for pattern in patterns.split())


def _check_file(option: str, file: Path) -> None:
    if file.exists():
        if not file.is_file():
            raise messages.output_option_is_no_file(option, str(file))
        if option == "report" and not _may_be_a_page(file):
            raise messages.report_replaces_other_file(str(file))
    TemporaryFile(prefix=".", dir=next(it for it in file.parents if it.exists())).close()


def _may_be_a_page(file: Path) -> bool:
    if file.suffix.lower() in (".html", ".htm"):
        return True
    with file.open("rb") as stream:
        return stream.read(14).lower() in (b"", b"<!doctype html")
