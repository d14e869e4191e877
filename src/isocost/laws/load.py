"""Laws by name, and laws in files."""

from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from isocost.errors import unknown_name
from isocost.files import FilePath, write_output
from isocost.laws.allocation import Allocator
from isocost.laws.law import Law
from isocost.laws.published import PUBLISHED
from isocost.stored import read_stored, stored_text

_KIND, _VERSION = "law", 1


class HasLaw(Protocol):
    @property
    def law(self) -> Law: ...


LawSource = str | Path | Law | Allocator | HasLaw
"""A published law's name, a saved file, a law, or the result of `fit`."""


def load_law(source: LawSource) -> Law | Allocator:
    if isinstance(source, Law | Allocator):
        return source
    if not isinstance(source, str | Path):
        return source.law
    if isinstance(source, str) and source.lower() in PUBLISHED:
        return PUBLISHED[source.lower()]
    path = Path(source).expanduser()
    if not path.exists() and not path.suffix and len(path.parts) < 2:
        raise unknown_name("law", str(source), PUBLISHED, "Or give a file saved by `fit -o`.")
    return read_stored(source, _KIND, _VERSION, Law)


def save_law(law: Law, path: FilePath) -> None:
    write_output(path, stored_text(_KIND, _VERSION, asdict(law)))
