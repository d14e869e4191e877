"""Laws in files: names and numbers, never code.

A file holds the fields of `Law`, with each warning as its code, values and text.
A user's form is stored as its name, its arguments and its losses at a few probe runs. Whoever
opens the file gives the function again, and it must reproduce those losses.
"""

import re
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from isocost.arguments import parse_quantity
from isocost.errors import StoredDiagnostic
from isocost.files import FilePath, from_stored, read_settings, stored_text, validate, write_output
from isocost.laws.forms import Form, PowerLawForm
from isocost.laws.law import Law, UnknownBestSize
from isocost.laws.variables import Family, Finite, Positive
from isocost.messages import laws as messages

_KIND, _VERSION = "law", 2
_PROBES = 16
_PROBED_BEYOND = 100


@dataclass(frozen=True)
class _StoredForm:
    name: str
    variables: tuple[str, ...]
    coefficients: tuple[str, ...]
    probes: tuple[dict[str, Finite], ...]
    losses: tuple[Finite | None, ...]
    """At the probes, with the fitted coefficients. None where the form is undefined."""


@dataclass(frozen=True)
class _StoredReason:
    reason: StoredDiagnostic
    runs_to_add: tuple[tuple[Positive, Positive], ...] | None


@dataclass(frozen=True)
class _StoredParts:
    """The entries of a file that are not stored as `Law` holds them."""

    warnings: tuple[StoredDiagnostic, ...] = ()
    unknown_best_size: _StoredReason | None = None
    own_form: _StoredForm | None = None


def save_law(law: Law, path: FilePath) -> None:
    unknown = law.unknown_best_size
    parts = _StoredParts(
        tuple(map(StoredDiagnostic.of, law.warnings)),
        _StoredReason(StoredDiagnostic.of(unknown.reason), unknown.runs_to_add)
        if unknown
        else None,
        _stored_form(law, law.form) if isinstance(law.form, Form) else None,
    )
    content = asdict(replace(law, warnings=(), unknown_best_size=None)) | asdict(parts)
    if parts.own_form:
        for samples in _coefficient_samples(content):
            del samples["form"]
    write_output(path, stored_text(_KIND, _VERSION, content))


def read_law(path: FilePath, form: Form | None = None) -> Law:
    content = read_settings(path)
    if content.get("kind") == f"isocost-{_KIND}" and content.get("format_version") == 1:
        content = _from_version_1(content, path)
    parts = from_stored(content, path, _KIND, _VERSION, _StoredParts)
    if stored := parts.own_form:
        arguments = [*stored.variables, *stored.coefficients]
        if not isinstance(form, Form):
            raise messages.saved_law_needs_form(str(path), stored.name, arguments)
        other_form = messages.saved_law_has_other_form(str(path), stored.name, arguments)
        if ({*form.variables}, {*form.coefficients}) != (
            {*stored.variables},
            {*stored.coefficients},
        ):
            raise other_form
        for samples in _coefficient_samples(content):
            samples["form"] = form
    law = validate(Law, content | {"warnings": (), "unknown_best_size": None}, path)
    if stored and not _reproduces(law, stored):
        raise other_form
    _require_positive(law, path)
    if unknown := parts.unknown_best_size:
        restored = UnknownBestSize(unknown.reason.restored(), unknown.runs_to_add)
        law = replace(law, unknown_best_size=restored)
    return replace(law, warnings=tuple(each.restored() for each in parts.warnings))


def _coefficient_samples(content: dict[str, Any]) -> list[dict[str, Any]]:
    return [content[key] for key in ("surface", "draws") if isinstance(content.get(key), dict)]


def _require_positive(law: Law, path: FilePath) -> None:
    for samples in (law.surface, law.draws):
        if samples and isinstance(samples.form, PowerLawForm):
            for name, values in samples.coefficients.items():
                if min(values) <= 0:
                    raise messages.saved_coefficient_not_positive(str(path), name)


def _stored_form(law: Law, form: Form) -> _StoredForm:
    """The probes are spread over the fitted range, and beyond it in parameters and tokens."""
    random, fitted, family = np.random.default_rng(0), law.fitted_range, law.family or Family()
    runs = {
        name: np.geomspace(least, _PROBED_BEYOND * most, _PROBES)
        for name, (least, most) in (("params", fitted.params), ("tokens", fitted.tokens))
    }
    runs["unique_tokens"] = runs["tokens"] / 4
    for name, span in {"width": family.width, "layers": family.layers, **fitted.others}.items():
        if span:
            runs[name] = np.linspace(*span, _PROBES)
    rows = np.column_stack([random.permutation(each) for each in runs.values()]).tolist()
    probes = tuple(dict(zip(runs, row, strict=True)) for row in rows)
    losses = tuple(it if np.isfinite(it) else None for it in _probe_losses(law, probes))
    return _StoredForm(form.name, form.variables, tuple(form.coefficients), probes, losses)


def _probe_losses(law: Law, probes: tuple[dict[str, float], ...]) -> list[float]:
    runs = {name: np.array([each[name] for each in probes]) for name in probes[0]}
    return law.surface.loss(runs)[0].tolist()


def _reproduces(law: Law, stored: _StoredForm) -> bool:
    try:
        pairs = zip(_probe_losses(law, stored.probes), stored.losses, strict=True)
        return all(saved is None or np.isclose(found, saved, rtol=1e-7) for found, saved in pairs)
    except (LookupError, ValueError):
        return False


def _from_version_1(content: dict[str, Any], path: FilePath) -> dict[str, Any]:
    """Version 1 held sentences: each warning, and why the best size is unknown with its fix."""
    warnings = validate(tuple[str, ...], content.get("warnings", ()), path)
    sentence = validate(tuple[str], [content.pop("size_doubt", None) or ""], path)[0]
    reason, has_runs, wanted = sentence.partition(" Add runs")
    runs = [
        [parse_quantity(count, str(path)) for count in run]
        for run in re.findall(r"(\S+) parameters on (\S+) tokens", wanted)
    ]
    unknown = {"reason": StoredDiagnostic.of(reason), "runs_to_add": runs if has_runs else None}
    return content | {
        "format_version": 2,
        "warnings": [StoredDiagnostic.of(each) for each in warnings],
        "unknown_best_size": unknown if sentence else None,
    }
