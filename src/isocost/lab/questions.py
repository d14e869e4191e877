"""From the settings in an address, and the uploads that they name, to a command's result.

Every setting is used or refused. None reaches a command as a path or a hub name.
"""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import parse_qsl, urlencode

import isocost
from isocost.arguments import without_none
from isocost.lab.controls import MODEL_SETTINGS, Control
from isocost.lab.uploads import KEY_PREFIX, Upload, UploadStore
from isocost.lab.views import PAGE_SETTINGS, READING, View, fit_settings, views
from isocost.laws.law import Allocator, Law
from isocost.laws.published import PUBLISHED, load_law
from isocost.messages import lab as messages
from isocost.messages import unknown_name
from isocost.results import Result
from isocost.shapes.models import WIDTH_BY_LAYERS

SAVED_LAW = "law.json"

_LONGEST_VALUE = 4000
_RESULTS_KEPT = 16
_YES_OR_NO = {
    **dict.fromkeys(("", "yes", "true", "on", "1"), "yes"),
    **dict.fromkeys(("no", "false", "off", "0"), "no"),
}
_EXAMPLE_PRICE = "0.05"
"""Dollars an hour. The example was timed on a CPU, for which no price is listed."""


@dataclass(frozen=True)
class Question:
    view: View
    settings: Mapping[str, tuple[str, ...]]
    """As text, in the order of the address."""
    uploads: UploadStore

    @classmethod
    def read(cls, address: str, uploads: UploadStore) -> "Question":
        """Names may be spelt as flags are, and a switch may stand alone, as in `&spot`."""
        pairs = parse_qsl(address, keep_blank_values=True)
        name = dict(pairs).get("view") or "plan"
        if name not in views():
            raise unknown_name("view", name[:_LONGEST_VALUE], views())
        view = views()[name]
        settings: dict[str, tuple[str, ...]] = {}
        for key, text in pairs:
            name, value = key.strip("- ").lower().replace("-", "_"), text.strip().strip('"')
            if name in view.controls and view.controls[name].is_flag:
                value = _YES_OR_NO.get(value.lower(), value)
            if name != "view" and (value or name not in view.controls):
                settings[name] = (*settings.get(name, ()), value)
        return cls(view, settings, uploads)

    def address(self, **changes: str | None) -> str:
        """The query that asks this. A change to None removes a setting."""
        view = {} if self.view.name == "plan" else {"view": self.view.name}
        return urlencode(without_none({**view, **self.settings, **changes}), doseq=True)

    def value(self, name: str | None) -> str:
        return self.settings.get(name or "", ("",))[0]

    def files(self, name: str) -> list[Upload]:
        """The uploads that a setting names. Tables that are read together are joined by commas."""
        keys = [key for value in self.settings.get(name, ()) for key in value.split(",")]
        return list(filter(None, map(self.uploads.get, keys)))

    @cached_property
    def result(self) -> Result:
        if self.view.name == "plan":
            return self.plan()
        arguments = self.arguments()
        if arguments.get("speeds") == "example:speeds":
            if self.files("curves"):
                raise messages.lab_example_speeds_for_own_curves()
            arguments.setdefault("price", _EXAMPLE_PRICE)
        return _called(self.view.name, **arguments)

    def arguments(self) -> dict[str, Any]:
        """Those of the view's command. Lists are tuples."""
        controls = self.view.controls
        for name, values in self.settings.items():
            if name not in controls:
                raise messages.lab_unknown_setting(name, self.view.title, list(controls))
            if max(map(len, values)) > _LONGEST_VALUE:
                raise messages.lab_value_too_long(name, _LONGEST_VALUE)
            if len(values) > 1 and not controls[name].repeats:
                raise messages.lab_setting_repeated(name, values)
        for name, control in controls.items():
            if control.is_required and name not in self.settings:
                raise messages.lab_needs_file(name)
        return {
            name: _alone_or_tuple(self._typed(controls[name], value) for value in values)
            for name, values in self.settings.items()
            if name not in PAGE_SETTINGS
        }

    def _typed(self, control: Control, value: str) -> Any:
        if control.is_flag:
            if value not in control.choices:
                raise messages.lab_not_yes_or_no(control.name, value)
            return value == "yes"
        if not control.files or value in control.choices:
            return value
        if control.name in MODEL_SETTINGS and not value.startswith(KEY_PREFIX):
            if not WIDTH_BY_LAYERS.fullmatch(value):
                raise messages.lab_model_is_not_a_shape(control.name, value)
            return value
        uploads = list(map(self.uploads.get, value.split(",")))
        held = [it for it in uploads if it and it.kind in control.files]
        if len(held) < len(uploads) or (len(held) > 1 and {it.kind for it in held} != {"runs"}):
            raise messages.lab_upload_not_held(control.name, value)
        return _alone_or_tuple(it.path for it in held)

    def _names_runs(self, law: str) -> bool:
        upload = self.uploads.get(law.partition(",")[0])
        return upload.kind == "runs" if upload else law not in PUBLISHED

    @property
    def has_runs(self) -> bool:
        """Whether the answer rests on a table of runs."""
        chosen = self.value(self.view.runs)
        return bool(chosen) and self._names_runs(chosen)

    def reading(self) -> Result:
        """How its runs are read."""
        arguments = self.arguments()
        options = {name: arguments[name] for name in READING if name in arguments}
        return _called("read_runs", files=arguments[self.view.runs or ""], **options)

    def plan(self, **outputs: Any) -> Any:
        """Runs are fitted apart from the plan, so that moving a slider does not fit them again."""
        arguments = self.arguments() | outputs
        if not self.has_runs:
            return _called("plan", **arguments)
        runs = arguments.pop("law")
        if arguments.keys() & {"route", "by"}:
            return _called("plan", *(runs if isinstance(runs, tuple) else [runs]), **arguments)
        fit: Any = self.fitting().result
        others = {name: it for name, it in arguments.items() if name not in fit_settings()}
        plan = isocost.plan(**others, law=fit.law)
        planning = plan.command.replace(shlex.quote("<Law>"), SAVED_LAW)
        return replace(plan, command=f"{fit.command} -o {SAVED_LAW} && {planning}")

    def fitting(self) -> "Question":
        """The fit behind a plan on runs."""
        settings = {name: it for name, it in self.settings.items() if name in fit_settings()}
        return Question(views()["fit"], {"runs": (self.value("law"),), **settings}, self.uploads)

    def overlay(self) -> list[Law | Allocator]:
        """Each under the name that the page gives it."""
        keys = dict.fromkeys(self.settings.get("overlay", ()))
        return [self._other_law(key) for key in keys if key != self.value(self.view.runs)]

    def _other_law(self, key: str) -> Law | Allocator:
        source, upload = self._typed(self.view.controls["overlay"], key), self.uploads.get(key)
        law = load_law(_called("fit", runs=source) if self._names_runs(key) else source)
        return replace(law, name=upload.label if upload else key)

    def pinned(self) -> "Question | None":
        if not self.value("pin"):
            return None
        return replace(Question.read(self.value("pin"), self.uploads), view=self.view)


def _alone_or_tuple(values: Iterable[Any]) -> Any:
    first, *others = values
    return (first, *others) if others else first


@lru_cache(_RESULTS_KEPT)
def _called(command: str, /, *positional: Any, **arguments: Any) -> Any:
    """An upload's path tells its content, so a result that is kept is never stale."""
    return getattr(isocost, command)(*positional, **arguments)
