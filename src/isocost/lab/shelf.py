"""The tables and laws that a request may name: the packaged ones, and those uploaded."""

import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Literal

from isocost import api
from isocost.errors import InputError
from isocost.laws.allocation import Allocator
from isocost.laws.fit_result import Fit
from isocost.laws.law import Law
from isocost.laws.load import load_law

Kind = Literal["runs", "law", "curves", "speeds"]

MOST_UPLOAD_BYTES = 50_000_000
MOST_UPLOADS = 20

_EXAMPLES: dict[str, Kind] = {
    "example:ladder": "runs",
    "example:shapes": "curves",
    "example:speeds": "speeds",
}
_SAVED_LAW = re.compile(rb'\s*\{\s*"kind":\s*"isocost-law"')
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Item:
    key: str
    """What the address calls it."""
    kind: Kind
    label: str
    source: str | Path

    @cached_property
    def fit(self) -> Fit:
        return api.fit(self.source)

    @cached_property
    def law(self) -> Law | Allocator:
        return load_law(self.source if self.kind == "law" else self.fit)


class Shelf:
    """Uploads lie in `folder` under names of our choosing. Past the limit, the oldest goes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._examples = {name: Item(name, kind, name, name) for name, kind in _EXAMPLES.items()}
        self._uploads: dict[str, Item] = {}
        self._adding = Lock()

    def items(self, *kinds: Kind) -> list[Item]:
        return [item for item in (self._examples | self._uploads).values() if item.kind in kinds]

    def find(self, key: str, *kinds: Kind) -> Item:
        for item in self.items(*kinds):
            if item.key == key:
                return item
        raise InputError(
            f"The lab holds no {' or '.join(kinds)} called {key!r}. It keeps uploads only while "
            "it runs: add the file again, or choose from the list."
        )

    def add(self, kind: Kind, name: str, content: bytes) -> Item:
        """Runs are fitted at once, so that a bad file is refused and not kept."""
        if kind == "runs" and _SAVED_LAW.match(content):
            kind = "law"
        label = _plain_name(name)
        key = f"upload-{hashlib.sha256(f'{kind}/{label}/'.encode() + content).hexdigest()[:12]}"
        path = self._folder / key / label
        with self._adding:
            if key in self._uploads:
                return self._uploads[key]
            path.parent.mkdir(exist_ok=True)
            item = Item(key, kind, label, path)
            try:
                path.write_bytes(content)
                if kind in ("runs", "law"):
                    _ = item.law
            except Exception:
                shutil.rmtree(path.parent)
                raise
            self._uploads[key] = item
            if len(self._uploads) > MOST_UPLOADS:
                shutil.rmtree(self._folder / self._uploads.pop(next(iter(self._uploads))).key)
        return item

    def without_folders(self, text: str) -> str:
        """Messages and commands name an upload as its owner knows it."""
        return re.sub(rf"{re.escape(f'{self._folder}{os.sep}')}upload-\w+[/\\]", "", text)


def _plain_name(name: str) -> str:
    """The last part of a file's name, with nothing that a shell, a glob or a page would act on."""
    last = re.split(r"[/\\]", name)[-1][-_LONGEST_NAME:]
    return re.sub(r"[^\w. -]", "_", last).strip(". -") or "upload"
