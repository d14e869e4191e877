"""From the settings in an address, and the uploads that they name, to a call of a command.

Only the settings listed here are taken. None reaches a command as a path or a hub name.
"""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any, Literal

from starlette.datastructures import QueryParams

import isocost
from isocost.laws.fit_result import Fit
from isocost.laws.law import Allocator, Law
from isocost.laws.published import DEFAULT_LAW, PUBLISHED, load_law
from isocost.messages import lab as messages
from isocost.messages import unknown_name
from isocost.reports.report import Report
from isocost.results import Result
from isocost.shapes.models import WIDTH_BY_LAYERS

Kind = Literal["runs", "law", "curves", "speeds"]

MOST_UPLOAD_BYTES = 50_000_000
MOST_UPLOADS = 20

_EXAMPLES: dict[str, Kind] = {
    "example:ladder": "runs",
    "example:shapes": "curves",
    "example:speeds": "speeds",
}
_LAW_STAMP = re.compile(rb'\s*\{\s*"kind":\s*"isocost-law"')
_LONGEST_NAME = 60
_PLAN_VALUES = (
    *("budget", "flops", "target_loss", "deadline", "gpu", "gpus", "price", "context"),
    *("serve", "unique_tokens", "model"),
)
_COMPARE_VALUES = ("target_loss", "price", "gpu", "gpus", "compiled")
_LONGEST_VALUE = 100
_SAVED_LAW = "law.json"
# Dollars an hour. The example was timed on a CPU, for which no price is listed.
_EXAMPLE_PRICE = "0.05"


@dataclass(frozen=True)
class Item:
    key: str
    """What the address calls it."""
    kind: Kind
    label: str
    source: str | Path

    @cached_property
    def fit(self) -> Fit:
        return isocost.fit(self.source)

    @cached_property
    def law(self) -> Law | Allocator:
        return load_law(self.source if self.kind == "law" else self.fit)


class UploadStore:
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
        raise messages.lab_upload_not_held(key, kinds)

    def add(self, kind: Kind, name: str, content: bytes) -> Item:
        """Runs are fitted at once, so that a bad file is refused and not kept."""
        if kind == "runs" and _LAW_STAMP.match(content):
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


@dataclass(frozen=True)
class Answer:
    result: Result
    overlay: Sequence[Law | Allocator] = ()

    def report(self) -> Report:
        return isocost.report(self.result, overlay=self.overlay)


def _values(query: QueryParams, names: Sequence[str], others: Sequence[str]) -> dict[str, Any]:
    """Those of `names` that are not blank. `others` are allowed too, and the caller reads them."""
    allowed = ("view", *names, *others)
    for name, value in query.multi_items():
        if name not in allowed:
            raise unknown_name("setting", name[:_LONGEST_VALUE], allowed)
        if len(value) > _LONGEST_VALUE:
            raise messages.lab_value_too_long(name, _LONGEST_VALUE)
    return {name: query[name].strip() for name in names if query.get(name, "").strip()}


def _overlay(query: QueryParams, uploads: UploadStore, shown: str) -> list[Law | Allocator]:
    def named(key: str) -> Law | Allocator:
        item = uploads.find(key, "runs", "law")
        return replace(item.law, name=item.label)

    keys = (key for key in dict.fromkeys(query.getlist("overlay")) if key != shown)
    return [PUBLISHED.get(key) or named(key) for key in keys]


def _plan(query: QueryParams, uploads: UploadStore) -> Answer:
    values = _values(query, _PLAN_VALUES, ("law", "overlay"))
    if "model" in values and not WIDTH_BY_LAYERS.fullmatch(values["model"]):
        raise messages.lab_model_is_not_a_shape(values["model"])
    key = query.get("law") or DEFAULT_LAW
    overlay = _overlay(query, uploads, key)
    if key in PUBLISHED:
        return Answer(isocost.plan(**values, law=None if key == DEFAULT_LAW else key), overlay)
    item = uploads.find(key, "runs", "law")
    if item.kind == "law":
        return Answer(isocost.plan(**values, law=item.source), overlay)
    plan = isocost.plan(**values, law=item.law)
    planning = plan.command.replace(shlex.quote("<Law>"), _SAVED_LAW)
    command = f"{item.fit.command} -o {_SAVED_LAW} && {planning}"
    return Answer(replace(plan, command=command), overlay)


def _fit(query: QueryParams, uploads: UploadStore) -> Answer:
    _values(query, (), ("runs", "overlay"))
    item = uploads.find(query.get("runs", ""), "runs")
    return Answer(item.fit, _overlay(query, uploads, item.key))


def _compare(query: QueryParams, uploads: UploadStore) -> Answer:
    values = _values(query, _COMPARE_VALUES, ("curves", "speeds"))
    if "compiled" in values:
        values["compiled"] = values["compiled"] == "yes"
    if query.get("speeds"):
        values["speeds"] = uploads.find(query["speeds"], "speeds").source
    if query.get("speeds") == "example:speeds":
        values.setdefault("price", _EXAMPLE_PRICE)
    return Answer(isocost.compare(uploads.find(query.get("curves", ""), "curves").source, **values))


_VIEWS: dict[str, Callable[[QueryParams, UploadStore], Answer]] = {
    "plan": _plan,
    "fit": _fit,
    "compare": _compare,
}


def answer(query: QueryParams, uploads: UploadStore) -> Answer:
    view = query.get("view", "plan")
    if view not in _VIEWS:
        raise unknown_name("view", view[:_LONGEST_VALUE], _VIEWS)
    return _VIEWS[view](query, uploads)
