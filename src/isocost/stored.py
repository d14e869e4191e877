"""JSON and TOML files: users' settings, and ours, which carry a kind and a format version."""

import json
import re
import tomllib
from typing import Any, TypeVar

from isocost.errors import InputError
from isocost.files import FilePath, input_file

T = TypeVar("T")

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be")
_RULES = {
    "JSON": "JSON takes straight double quotes, and no comments or trailing commas.",
    "TOML": 'In TOML, text and numbers such as "1.3B" go in straight quotes.',
}


def text_encoding(content: bytes, path: FilePath) -> str:
    """The encoding of a file that begins with `content`."""
    import chardet

    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise InputError(f"{path} is not text. Unpack it if it is compressed, or save it as UTF-8.")
    return "utf-8" if found["encoding"] == "ascii" else found["encoding"]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings = dict(pairs)
    for name, value in pairs:
        if value is not settings[name] and value != settings[name]:
            raise ValueError(f"{name!r} is given twice, with different values")
    return settings


def read_settings(path: FilePath) -> dict[str, Any]:
    """The object in a `.toml` file, or in a JSON file of any other name."""
    file = input_file(path)
    is_toml = file.suffix.lower() == ".toml"
    content = file.read_bytes()
    encoding = text_encoding(content, path) if is_toml else json.detect_encoding(content)
    text = content.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    try:
        settings = (
            tomllib.loads(text) if is_toml else json.loads(text, object_pairs_hook=_without_repeats)
        )
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be a settings file.") from error
    except ValueError as error:
        raise syntax_error(path, "TOML" if is_toml else "JSON", text, error) from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold one JSON object of names and values.")
    return settings


def syntax_error(path: FilePath, language: str, text: str, error: ValueError) -> InputError:
    """A parser's complaint, with the line that it points to."""
    if not text.strip():
        return InputError(f"{path} is empty. Check the path.")
    place = re.search(r"line (\d+)", str(error))
    lines = text.split("\n", int(place[1]))[int(place[1]) - 1 :] if place else []
    shown = f" That line is: {lines[0].strip()[:80]!r}" if lines and lines[0].strip() else ""
    return InputError(f"{path} is not valid {language}: {error}. {_RULES[language]}{shown}")


def validate(model: type[T], settings: object, source: FilePath) -> T:
    """Build a pydantic model or a dataclass, naming each wrong setting in `source`."""
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(model).validate_python(settings)
    except TypeError as error:
        # A class's own checks may meet a value that pydantic let through as `Any`.
        raise InputError(f"{source}: a value has the wrong type ({error}).") from error
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".lstrip(": ")
            .replace("Value error, ", "")
            .rstrip(".")
            for fault in error.errors()[:5]
        ]
        raise InputError(f"{source}: {'; '.join(faults)}.") from error


def stamped(kind: str, version: int, content: dict[str, Any]) -> dict[str, Any]:
    return {"kind": f"isocost-{kind}", "format_version": version, **content}


def stored_text(kind: str, version: int, content: dict[str, Any]) -> str:
    """The text of a stored file, for `write_output` or `write_atomically`."""
    return json.dumps(stamped(kind, version, content), allow_nan=False, indent=1) + "\n"


def from_stored(content: object, path: FilePath, kind: str, version: int, model: type[T]) -> T:
    """Check the stamp on what was read from `path`, and build `model` from the rest."""
    if not isinstance(content, dict) or content.pop("kind", None) != f"isocost-{kind}":
        raise InputError(f"{path} is not a {kind} saved by isocost. Check the path.")
    found = content.pop("format_version", None)
    if found != version:
        raise InputError(
            f"{path} has format version {found}, and this isocost reads version {version}. "
            "Upgrade isocost."
        )
    return validate(model, content, path)


def read_stored(path: FilePath, kind: str, version: int, model: type[T]) -> T:
    """Open a file that `stored_text` made. It holds names and numbers alone, never code."""
    return from_stored(read_settings(path), path, kind, version, model)
