"""The lab's views: a command each, the controls that lead, and how settings follow one another."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import isocost
from isocost.arguments import GROUP_TITLES
from isocost.lab.controls import Control, controls_of
from isocost.planning.options import TextbookOptions
from isocost.runs.options import ReadOptions

PAGE_SETTINGS = ("overlay", "pin")
"""These change what is shown, and reach no command."""
READING = tuple(ReadOptions.__annotations__)

_GOALS = {
    "budget": {"label": "Budget", "start": {"budget": "200k"}},
    "target": {"label": "Target loss", "start": {"target_loss": "2.2"}},
    "owned": {"label": "My GPUs", "start": {"gpus": "256", "deadline": "6w"}},
    "flops": {"label": "FLOPs", "start": {"flops": "1e22"}},
}
_MODELS = "WIDTHxLAYERS, or a config.json that you add"
_OF_A_GPU = ("price", "spot", "spot_hours", "gpus_per_node", "internode_gbps_per_node")


@dataclass(frozen=True)
class View:
    name: str
    """Also that of its command."""
    title: str
    controls: Mapping[str, Control]
    leading: Sequence[str]
    """The controls that are in sight. The rest of each group is folded away."""
    start: Mapping[str, str] = field(default_factory=dict)
    """Its settings when it is first opened."""
    first_group: str = "Options"
    runs: str | None = None
    """The setting that takes a table of runs."""

    def groups(self) -> Iterator[tuple[str, list[Control], list[Control]]]:
        """Each title, with its leading controls and its others."""
        for title in GROUP_TITLES:
            held = {name: it for name, it in self.controls.items() if it.group == title}
            leading = [held.pop(name) for name in self.leading if name in held]
            if leading or held:
                yield self.first_group if title == "Options" else title, leading, [*held.values()]


def _changed(controls: Mapping[str, Control], **helps: str) -> dict[str, Control]:
    """With the help of those that take less here than on the command line."""
    return {name: replace(it, help=helps.get(name, it.help)) for name, it in controls.items()}


def _overlay(law: Control, group: str) -> dict[str, Control]:
    help_text = "Other laws to draw in the charts."
    return {"overlay": replace(law, name="overlay", group=group, help=help_text, repeats=True)}


def _plan_controls() -> dict[str, Control]:
    """Runs are chosen as the law, and are fitted as in Fit."""
    controls = _changed(
        controls_of(isocost.plan),
        law="A published law, a saved one, or your runs to fit one to.",
        model=f"Plan for this model: {_MODELS}.",
    )
    del controls["runs"]
    return controls | _overlay(controls["law"], "Law") | {"pin": Control(name="pin", group="")}


@cache
def views() -> dict[str, View]:
    plan = _plan_controls()
    tables = "Tables or logs of runs. Files that are dropped together are read together."
    fit = _changed(controls_of(isocost.fit), runs=tables) | _overlay(plan["law"], "Options")
    serve = _changed(controls_of(isocost.serve), model=f"{_MODELS}.")
    each = [
        View(
            "plan",
            "Plan",
            plan,
            (
                *("budget", "target_loss", "flops", "deadline", "serve", "unique_tokens"),
                *("gpu", "gpus", "price", "architecture", "model", "context", "law", "overlay"),
            ),
            {"budget": "200k", "gpu": "h100-sxm"},
            runs="law",
        ),
        View(
            "fit",
            "Fit",
            fit,
            ("runs", "form", "by", "overlay"),
            {"runs": "example:ladder"},
            "Law",
            runs="runs",
        ),
        View(
            "compare",
            "Compare",
            controls_of(isocost.compare),
            ("curves", "speeds", "target_loss", "gpu", "gpus", "price"),
            {"curves": "example:shapes", "speeds": "example:speeds"},
            "Shapes",
            runs="curves",
        ),
        View(
            "serve",
            "Serve",
            serve,
            (
                *("model", "precision", "concurrency", "gpu", "gpus", "price"),
                *("input_tokens", "output_tokens", "latency_ms"),
            ),
            {"model": "4096x32", "gpu": "h100-sxm"},
            "Replica",
        ),
        View(
            "track",
            "Track",
            _changed(controls_of(isocost.track), curves=tables),
            ("curves", "run", "plan", "schedule", "total_tokens", "warmup_tokens", "at"),
            first_group="Running job",
            runs="curves",
        ),
        View(
            "count",
            "Count",
            _changed(controls_of(isocost.count), model=f"{_MODELS}."),
            ("model", "context", "convention"),
            {"model": "4096x32"},
            "Count",
        ),
    ]
    return {view.name: view for view in each}


@cache
def fit_settings() -> tuple[str, ...]:
    """Those of a plan that say how its runs are read and fitted."""
    return tuple(name for name in views()["plan"].controls if name in controls_of(isocost.fit))


def page_config() -> dict[str, Any]:
    """What the page's script needs to move from one question to the next."""
    in_flops = {*TextbookOptions.__annotations__, *fit_settings(), *PAGE_SETTINGS}
    return {
        "views": {name: {"start": view.start, "runs": view.runs} for name, view in views().items()},
        "goals": _GOALS,
        "needGpus": [name for name in views()["plan"].controls if name not in in_flops],
        "fitSettings": fit_settings(),
        # Each of these settings has others that hold only for its present value.
        "dependents": {
            "gpu": _OF_A_GPU,
            "serving_gpu": ["serving_price"],
            "law": [*fit_settings(), "route"],
            "runs": [*READING, "by", "baseline"],
            "by": ["baseline"],
            "curves": [*READING, "target_loss", "run"],
            "speeds": ["price"],
        },
    }
