"""A control for each parameter of a command, read from the command's own signature."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import isocost
from isocost.api.parameters import Declared, declared_parameters, text_type
from isocost.arguments import parse_hours, parse_quantity
from isocost.hardware.server import ServingProfile
from isocost.lab.uploads import Kind
from isocost.laws.published import DEFAULT_LAW, PUBLISHED
from isocost.messages import control_label

MODEL_SETTINGS = ("model", "shapes")
"""These take WIDTHxLAYERS as well as a file."""

_FILES: dict[str, tuple[Kind, ...]] = {
    **dict.fromkeys(("runs", "curves"), ("runs",)),
    **dict.fromkeys(MODEL_SETTINGS, ("config",)),
    "law": ("runs", "law"),
    "speeds": ("speeds",),
    "table": ("serving",),
    "profile": ("profile",),
    "gpu_file": ("gpus",),
    "plan": ("plan",),
}
_BUILT_IN = {
    "law": (*PUBLISHED, "example:ladder"),
    "runs": ("example:ladder",),
    "curves": ("example:shapes",),
    "speeds": ("example:speeds",),
}
_GPU_SETTINGS = ("gpu", "serving_gpu")
_HINTS = {
    **dict.fromkeys(("budget", "target_loss", "serve"), "not set"),
    **dict.fromkeys(("price", "serving_price"), "as listed"),
    **dict.fromkeys(MODEL_SETTINGS, "such as 4096x32"),
    "unique_tokens": "no limit",
    "gpu": "not chosen",
    **dict.fromkeys(("gpus", "context", "concurrency"), "automatic"),
    "law": DEFAULT_LAW,
    "speeds": "predict them",
    "column": "params=size",
    "unit": "tokens=1B",
    "where": "split=val",
    "phase": "100B@32768",
    "as_good_as": "70B:1.4T",
}
_LONGEST_HINT = 20
_STOPS = {
    "budget": "100 200 500 1k 2k 5k 10k 20k 50k 100k 200k 500k 1M 2M 5M 10M 20M 50M 100M",
    "flops": "1e13 1e14 1e15 1e16 1e17 1e18 3e18 1e19 3e19 1e20 3e20 1e21 3e21 1e22 3e22 1e23 3e23 "
    "5.76e23 1e24 3e24 1e25 3e25 1e26 1e27",
    "serve": "- 1B 10B 30B 100B 300B 1T 3T 10T 30T 100T",
    "unique_tokens": "100M 1B 3B 10B 30B 100B 300B 1T 3T 10T -",
    "deadline": "6h 12h 1d 2d 4d 1w 2w 3w 30d 45d 60d - 180d",
    "concurrency": "1 2 4 8 16 32 64 128 256 512 1024 -",
}
"""Where each slider can rest. `-` leaves the setting blank."""
_DOCUMENTED_ARGUMENT = re.compile(r"^ {4}(\w+): (.+(?:\n {8}.+)*)", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Control:
    name: str
    group: str
    help: str = ""
    hint: str = ""
    """What stands in the blank control."""
    choices: tuple[str, ...] = ()
    files: tuple[Kind, ...] = ()
    """The uploads that it takes. With any, it takes no other text than its `choices`."""
    is_flag: bool = False
    is_off_by_default: bool = False
    is_required: bool = False
    repeats: bool = False

    @property
    def label(self) -> str:
        return control_label(self.name)

    @property
    def widget(self) -> str:
        if self.is_flag and self.is_off_by_default:
            return "checkbox"
        is_listed = (self.choices or self.files) and self.name not in MODEL_SETTINGS
        return "select" if is_listed else "text"

    @property
    def stops(self) -> list[str]:
        return _STOPS.get(self.name, "").split()

    def nearest_stop(self, text: str) -> int:
        parse = parse_hours if self.name == "deadline" else parse_quantity
        typed = parse(text, self.label)
        ratios = {i: parse(it, self.label) / typed for i, it in enumerate(self.stops) if it != "-"}
        return min(ratios, key=lambda index: max(ratios[index], 1 / ratios[index]))


def controls_of(command: Callable[..., Any]) -> dict[str, Control]:
    """All but those that write files."""
    function = inspect.unwrap(command)
    helps = dict(_DOCUMENTED_ARGUMENT.findall(inspect.getdoc(function) or ""))
    return {
        name: _control(declared, declared.help or " ".join(helps.get(name, "").split()))
        for name, declared in declared_parameters(function).items()
        if declared.group != "Output"
    }


def _control(declared: Declared, help_text: str) -> Control:
    parameter, typed = declared.parameter, text_type(*declared.types)
    name, choices = parameter.name, declared.choices
    if typed is bool:
        choices = ("yes", "no")
    elif name in _GPU_SETTINGS:
        choices = tuple(gpu.name for gpu in isocost.gpus().gpus)
    files = _FILES.get(name, get_args(Kind)) if declared.takes_paths else ()
    if ServingProfile in declared.types:
        files = ("serving-profile",)
    return Control(
        name=name,
        group=declared.group,
        help=help_text,
        hint=_HINTS.get(name) or _default(help_text, parameter.default),
        choices=_BUILT_IN.get(name, ()) if files else choices,
        files=files,
        is_flag=typed is bool,
        is_off_by_default=parameter.default is False,
        is_required=parameter.default is parameter.empty,
        # Tables that are read together share one value.
        repeats=typed == list[str] and "runs" not in files,
    )


def _default(help_text: str, default: object) -> str:
    stated = str(default) if type(default) in (str, int) else help_text.partition("Default: ")[2]
    stated = stated.partition(";")[0]
    return stated.rstrip(".") if len(stated) <= _LONGEST_HINT else ""


def with_labels(text: str, controls: Mapping[str, Control]) -> str:
    """Text that was written for the terminal, with each flag replaced by its control's label."""

    def labelled(flag: re.Match[str]) -> str:
        control = controls.get(flag[1].replace("-", "_"))
        return f"“{control.label}”" if control else flag[0]

    return re.sub(r"(?<!\S)--([a-z][a-z-]*)", labelled, text)
