"""A study's folder: who is using it, and the choices that later launches must repeat."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from isocost.errors import InputError
from isocost.files import write_atomically
from isocost.laws.rates.sweep import Edge
from isocost.results import to_json
from isocost.stored import read_stored, stored_text
from isocost.studies.sections import Cell

_STATE, _KIND, _VERSION = "study.json", "study", 1


@dataclass(frozen=True, kw_only=True)
class TunedRate:
    shape: str
    rate: float
    tried: tuple[float, ...]
    edge: Edge | None
    """Set where the sweep ran out of extensions with its best at that end."""


@dataclass(kw_only=True)
class State:
    """Were these worked out afresh, adding a run could change the rate, and so every result."""

    tuned_on: Cell | None = None
    rates: dict[str, TunedRate] = field(default_factory=dict)
    """By the sweep's recipe and grid."""


def read_state(folder: Path) -> State:
    if (folder / _STATE).exists():
        return read_stored(folder / _STATE, _KIND, _VERSION, State)
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise InputError(f"{folder} holds other files. Name a new folder with --out.")
    return State()


def store_state(folder: Path, state: State) -> None:
    write_if_changed(folder / _STATE, stored_text(_KIND, _VERSION, to_json(state)))


def write_if_changed(file: Path, text: str) -> bool:
    """Whether it changed. With no text, there is to be no file."""
    if (file.read_bytes() if file.exists() else b"") == text.encode():
        return False
    if text:
        write_atomically(file, text)
    else:
        file.unlink()
    return True


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The folder is new or a study's, and no other launch is using it."""
    read_state(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another launch is running the study in {folder}. Wait for it, or stop it."
        ) from None
    with lock:
        store_state(folder, read_state(folder))
        yield
