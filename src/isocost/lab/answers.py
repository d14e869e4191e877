"""What the page shows for a question: its report or its refusal, and the ways on from there."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jinja2

import isocost
from isocost.errors import Diagnostic, IsocostError
from isocost.hardware.setup import DEFAULT_GPU
from isocost.lab.controls import with_labels
from isocost.lab.pins import against_pinned
from isocost.lab.previews import Preview, preview
from isocost.lab.questions import Question
from isocost.laws.published import PUBLISHED
from isocost.messages import flag
from isocost.messages import lab as messages
from isocost.planning.result import PricedPlan
from isocost.reports.report import Report, templates
from isocost.results import Commands, Notes, Result, Section

_SPEEDS_DO_NOT_APPLY = {
    *("compare_needs_speeds", "setting_not_timed", "shape_not_timed", "timed_another_model"),
    "lab_example_speeds_for_own_curves",
}
_NEXT_DOWNLOADS = {flag("export"): "/launch.zip", flag("report"): "/report.html"}


@dataclass(frozen=True)
class Offer:
    """A link that takes the next step."""

    label: str
    href: str


@cache
def lab_templates() -> jinja2.Environment:
    environment = templates().overlay(loader=jinja2.PackageLoader("isocost.lab", "templates"))
    environment.filters["with_labels"] = with_labels
    return environment


def report_of(question: Question) -> Report:
    result = question.result
    report = isocost.report(result, overlay=question.overlay())
    sections = [_for_the_page(it, question) for it in report.summary.sections]
    pinned = question.pinned()
    return replace(
        report,
        summary=replace(report.summary, sections=sections),
        source=_source(question, result),
        lead=against_pinned(question, result, pinned) if pinned else (),
    )


def _for_the_page(section: Section, question: Question) -> Section:
    if type(section) is not Notes:
        return section
    return replace(section, rows=[with_labels(it, question.view.controls) for it in section.rows])


def _source(question: Question, result: Result) -> str:
    """The law and the files that the answer rests on."""
    parts = []
    for name in question.settings:
        control = question.view.controls[name]
        labels = [it.label for it in question.files(name)]
        if question.value(name).startswith("example:"):
            labels = [question.value(name)]
        if labels and control.files and name != "overlay":
            parts.append(f"{control.label}: {', '.join(labels)}")
    if law := getattr(result, "law", None):
        paper = f" ({law.source})" if law.name in PUBLISHED else ""
        parts.insert(0, f"Law: {law.name}{paper}")
    return " · ".join(parts)


def answered(question: Question) -> dict[str, Any]:
    """The reply to the page. With a refusal it has `error`, and no part of any answer."""
    page = lab_templates().get_template("answer.html")
    reply = {"address": question.address(), "sliders": _slider_positions(question)}
    try:
        report = report_of(question)
    except IsocostError as error:
        refusal = error.diagnostic
        shown = preview(question, refused=True) if _is_about_runs(question) else None
        offers = list(_remedies(question, refusal))
        return reply | {
            "error": str(refusal),
            "faulty": _faulty(question, refusal),
            "choices": _choices(question, shown),
            "html": page.render(refusal=refusal, offers=offers, preview=shown),
        }
    result, shown = question.result, preview(question) if question.view.name != "plan" else None
    return reply | {
        "headline": report.summary.headline,
        "isPriced": isinstance(result, PricedPlan),
        "architecture": result.request.architecture if isinstance(result, PricedPlan) else "",
        "next": _next_step(question, report),
        "choices": _choices(question, shown),
        "html": page.render(refusal=None, body=report.body_html(), preview=shown),
    }


def _is_about_runs(question: Question) -> bool:
    """Whether a refusal may come from how the runs are read. A plan's has other causes too."""
    if question.view.name != "plan" or not question.has_runs:
        return question.has_runs
    try:
        _ = question.fitting().result
    except IsocostError:
        return True
    return False


def _slider_positions(question: Question) -> dict[str, int]:
    positions = {}
    for name, control in question.view.controls.items():
        if control.stops and name in question.settings:
            with suppress(IsocostError):
                positions[name] = control.nearest_stop(question.value(name))
    return positions


def _choices(question: Question, shown: Preview | None) -> dict[str, list[str]]:
    """What the files in use add to the controls' lists."""
    choices = {name: list(shown.headers) for name in ("loss_column", "by")} if shown else {}
    for upload in question.files("gpu_file"):
        with suppress(IsocostError):
            names = [gpu.name for gpu in isocost.gpus(gpu_file=upload.path).gpus]
            choices |= dict.fromkeys(("gpu", "serving_gpu"), names)
    return choices


def _faulty(question: Question, refusal: Diagnostic) -> list[str]:
    """The controls whose values the refusal quotes, or else those that it names."""
    controls = question.view.controls
    named = [name for name, it in controls.items() if f"“{it.label}”" in refusal]
    quoted = [
        name
        for name, values in question.settings.items()
        if name in controls and any(repr(value) in refusal for value in values)
    ]
    return [name for name in quoted if name in named] or quoted or named


def _remedies(question: Question, refusal: Diagnostic) -> Iterator[Offer]:
    def offer(label: str, changes: Mapping[str, str | None]) -> Offer:
        return Offer(label, f"?{question.address(**changes)}")

    if refusal.code == "lab_unknown_setting":
        name = refusal.values["name"]
        if meant := messages.nearest_setting(name, refusal.values["known"]):
            yield offer(f"Use {meant}", {name: None, meant: question.value(name)})
        yield offer(f"Remove {name}", {name: None})
    elif refusal.code in _SPEEDS_DO_NOT_APPLY:
        gpu = question.value("gpu") or DEFAULT_GPU
        yield offer(f"Predict the speeds on {gpu}", {"speeds": None, "gpu": gpu})
    elif refusal.code in ("lab_upload_not_held", "lab_pinned_plan_refused"):
        name = refusal.values.get("name", "pin")
        yield offer("Go on without it", {name: None})


def _next_step(question: Question, report: Report) -> dict[str, str] | None:
    """A plan's next command is its own with one more flag, which the page can set itself."""
    steps = [it.rows[0] for it in report.summary.sections if isinstance(it, Commands)]
    for step in steps:
        added, value = shlex.split(step)[-2:]
        name = added.lstrip("-").replace("-", "_")
        if step.startswith(report.command) and added in _NEXT_DOWNLOADS:
            return vars(Offer("Download", f"{_NEXT_DOWNLOADS[added]}?{question.address()}"))
        if step.startswith(report.command) and name in question.view.controls:
            label = f"Set “{question.view.controls[name].label}” to {value}"
            return vars(Offer(label, f"?{question.address(**{name: value})}"))
    return None
