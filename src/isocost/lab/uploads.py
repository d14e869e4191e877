"""The files that were added to the lab. An address names them by key, and never by path."""

import hashlib
import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from threading import Lock
from time import time
from typing import Any, Literal

from isocost.errors import IsocostError
from isocost.hardware.serving_table import holds_serving_rows
from isocost.hardware.speed_table import read_speeds
from isocost.runs.columns import is_run_header, loss_candidates
from isocost.runs.formats import open_table

Kind = Literal[
    "runs", "speeds", "serving", "law", "profile", "serving-profile", "config", "plan", "gpus"
]
TABLES: tuple[Kind, ...] = ("runs", "speeds", "serving")

MOST_UPLOAD_BYTES = 50_000_000
MOST_UPLOADS = 100
KEY_PREFIX = "upload-"

_STAMPED: dict[str, Kind] = {
    "isocost-law": "law",
    "isocost-profile": "profile",
    "isocost-serving-profile": "serving-profile",
}
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Upload:
    key: str
    """From its name and content, so the same file has the same address after a restart."""
    kind: Kind
    label: str
    """Its name, numbered if another upload has that name."""
    path: Path
    size: int
    added: float = field(default_factory=time)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "path"}


class UploadStore:
    """Each upload lies alone in a folder within `folder`. Past the limit, the oldest goes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._uploads: dict[str, Upload] = {}
        self._changing = Lock()

    def all(self) -> list[Upload]:
        return list(self._uploads.values())

    def get(self, key: str) -> Upload | None:
        return self._uploads.get(key)

    def add(self, name: str, content: bytes, table_kind: Kind | None = None) -> Upload:
        """A table is of `table_kind`, or else of the kind that its columns show."""
        name = _plain_name(name)
        key = KEY_PREFIX + hashlib.sha256(f"{name}/".encode() + content).hexdigest()[:12]
        path = self._folder / key / name
        with self._changing:
            known = self._uploads.pop(key, None)
            if not known:
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
            kind = _document_kind(name, content) or table_kind or _table_kind(path)
            label = known.label if known else self._unused_label(name)
            self._uploads[key] = upload = Upload(key, kind, label, path, len(content))
        if len(self._uploads) > MOST_UPLOADS:
            self.remove(self.all()[0].key)
        return upload

    def remove(self, key: str) -> None:
        with self._changing:
            if upload := self._uploads.pop(key, None):
                shutil.rmtree(upload.path.parent)

    def without_folders(self, text: str) -> str:
        """Messages and commands name an upload as its owner knows it."""
        return re.sub(rf"{re.escape(f'{self._folder}{os.sep}{KEY_PREFIX}')}\w+[/\\]", "", text)

    def _unused_label(self, name: str) -> str:
        used = {upload.label for upload in self.all()}
        labels = (f"{name} ({number})" if number > 1 else name for number in count(1))
        return next(label for label in labels if label not in used)


def _plain_name(name: str) -> str:
    """The last part of a file's name, with nothing that a shell, a glob or a page would act on."""
    last = re.split(r"[/\\]", name)[-1][-_LONGEST_NAME:]
    return re.sub(r"[^\w. -]", "_", last).strip(". -") or "upload"


def _document_kind(name: str, content: bytes) -> Kind | None:
    # `plan` would take a TOML file among its runs as a request, which may name any path.
    if name.lower().endswith(".toml"):
        return "gpus"
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return None
    if not isinstance(document, dict):
        return None
    if isinstance(document.get("model_type"), str):
        return "config"
    return "plan" if "law_name" in document else _STAMPED.get(str(document.get("kind")))


def _table_kind(path: Path) -> Kind:
    """What cannot be told is taken for runs, whose reader explains it best."""
    with suppress(IsocostError):
        headers = open_table(path, is_run_header).headers
        if not loss_candidates(headers):
            if "output_tokens" in headers or holds_serving_rows(path):
                return "serving"
            if any(row.tokens_per_s and row.gpus for row in read_speeds(path).rows):
                return "speeds"
    return "runs"
