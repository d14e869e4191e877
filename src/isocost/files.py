"""Opening users' files within limits, and writing ours without losing theirs."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from isocost.errors import InputError
from isocost.units import format_count

FilePath = str | Path

MAX_SETTINGS_BYTES = 50_000_000

_inputs: ContextVar[set[Path] | None] = ContextVar("inputs", default=None)


@contextmanager
def protecting_inputs() -> Iterator[None]:
    """Within this block, `write_output` refuses any file that `input_file` has admitted."""
    outer = _inputs.get()
    token = _inputs.set(set() if outer is None else outer)
    try:
        yield
    finally:
        _inputs.reset(token)


def input_file(path: FilePath, *, max_bytes: int = MAX_SETTINGS_BYTES) -> Path:
    """Admit a file that a user named: it exists and is within `max_bytes`."""
    try:
        file = Path(path).expanduser()
        size = file.stat().st_size
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist. Check the path.") from error
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot open {path}: {error}. Check the path.") from error
    if not file.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if size > max_bytes:
        raise InputError(
            f"{path} holds {format_count(size)} bytes, past the limit of "
            f"{format_count(max_bytes)} for this kind of file. Check the path, or split the file."
        )
    if (inputs := _inputs.get()) is not None:
        inputs.add(file.resolve())
    return file


def write_atomically(path: FilePath, content: str | bytes) -> None:
    """After a crash or a full disk, the file holds either its old content or its new."""
    target = Path(path).expanduser().resolve()
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Fix that, or name another place."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def write_output(path: FilePath, content: str | bytes) -> None:
    """Write a file that the user named, unless the running command has read it."""
    target = Path(path).expanduser()
    if target.exists() and any(map(target.samefile, _inputs.get() or ())):
        raise InputError(f"{path} is an input of this command. Name another file for the output.")
    write_atomically(target, content)
