"""JSON and TOML files: users' settings, and ours, which carry a kind and a format version."""

import json
import tomllib
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from isocost.errors import InputError
from isocost.files import FilePath, input_file

T = TypeVar("T")


def read_settings(path: FilePath) -> dict[str, Any]:
    """The object in a `.toml` file, or in a JSON file of any other name."""
    file = input_file(path)
    is_toml = file.suffix.lower() == ".toml"
    try:
        content = file.read_bytes()
        settings = tomllib.loads(content.decode("utf-8-sig")) if is_toml else json.loads(content)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be a settings file.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid {'TOML' if is_toml else 'JSON'}: {error}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold one JSON object of names and values.")
    return settings


def validate(model: type[T], settings: object, source: FilePath) -> T:
    """Build a pydantic model or a dataclass, naming each wrong setting in `source`."""
    try:
        return TypeAdapter(model).validate_python(settings)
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
