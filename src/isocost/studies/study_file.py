"""A study file: the tables of a run file, less the size, and those that say which runs to make."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from isocost.errors import InputError, unknown_name
from isocost.files import FilePath
from isocost.recipes.presets import PRESETS
from isocost.recipes.recipe import Recipe, merged
from isocost.recipes.toml import corpus_beside, make_recipe
from isocost.shapes.shape import DEFAULT_VOCAB, Shape
from isocost.stored import read_settings, validate
from isocost.studies.options import StudyOptions
from isocost.studies.sections import RateSweep, StudySettings, plain_names
from isocost.training.corpus import Corpus, open_corpus
from isocost.units import parse_optional

FORMAT_VERSION = 1

_RECIPE_NAMES = {*Recipe.model_fields, "preset"} - {"name", "shape_name"}
_SIZED_BY_THE_STUDY = {"width", "layers", "ffn"}
_WITH_NO_PRESET = {"shape": {"qk_norm": True}}
_STAND_IN = {"tokens": 10**18, "shape": {"width": 5040 * 128, "layers": 1}}
"""Lets the shared settings be checked before any run has a size."""


@dataclass(frozen=True, kw_only=True)
class Study:
    path: Path
    settings: StudySettings
    shared: dict[str, Any]
    """The recipe's tables as the file and its preset give them."""
    defaults: Recipe
    """The same with every default filled in. Its size and length mean nothing."""
    sweep: RateSweep | None
    """None where the file fixes the rate."""
    corpus: Corpus | None
    """None in a dry run away from the data."""

    @property
    def corpus_id(self) -> str:
        return self.corpus.id if self.corpus else ""

    @property
    def features(self) -> dict[str, Any]:
        """What all the shapes have in common, as arguments of `make_shape`."""
        return self.shared["shape"]

    def gives(self, table: str, *names: str) -> bool:
        return any(name in self.shared.get(table, {}) for name in names)

    def recipe(self, shape: Shape, **changes: Any) -> Recipe:
        return make_recipe(merged(self.shared, changes) | {"shape": shape}, self.path)

    def changed(self, recipe: Recipe, **changes: Any) -> Recipe:
        """As `Recipe.changed`, with errors that name the study file."""
        return make_recipe(merged(recipe.model_dump(), changes), self.path)


def _beside(file: Path, name: str | None) -> str | None:
    return name and str(file.parent / Path(name).expanduser())


def _overridden(settings: StudySettings, file: Path, options: StudyOptions) -> StudySettings:
    budget, machine = parse_optional(options.get("budget"), "--budget"), settings.machine
    changes = {
        "price": parse_optional(options.get("price"), "--price") or machine.price,
        "gpu": options.get("gpu") or machine.gpu,
        "profile": options.get("profile") or _beside(file, machine.profile),
        "gpu_file": _beside(file, machine.gpu_file),
    }
    return settings.model_copy(
        update={"budget": budget or settings.budget, "machine": machine.model_copy(update=changes)}
    )


def _recipe_tables(tables: Mapping[str, Any], file: Path) -> dict[str, Any]:
    own = {
        name: plain_names(it) if isinstance(it, Mapping) else it
        for name, it in tables.items()
        if name in _RECIPE_NAMES
    }
    shape = own.setdefault("shape", {})
    if not isinstance(shape, dict) or _SIZED_BY_THE_STUDY & shape.keys():
        raise InputError(
            f"{file}: [shape] holds only what all the models share, such as head_dim. Give their "
            "sizes under [ladder] or [comparison], as WIDTHxLAYERS or WIDTHxLAYERSxFFN."
        )
    return own


def _check_length(settings: StudySettings, own: Mapping[str, Any], shared: Any, file: Path) -> None:
    if settings.ladder and "tokens" in own:
        raise InputError(f"{file}: a ladder's lengths go under [ladder]. Move tokens there.")
    if settings.comparison and "tokens" not in shared:
        raise InputError(f'{file} gives no length. Put a line such as tokens = "8B" at the top.')


def _corpus(name: str, *, required: bool) -> Corpus | None:
    try:
        return open_corpus(name)
    except InputError:
        if required or Path(name).exists():
            raise
        return None


def read_study(path: FilePath, *, dry_run: bool, **options: Unpack[StudyOptions]) -> Study:
    tables, file = plain_names(read_settings(path)), Path(path).expanduser()
    if (version := tables.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version!r}, and this isocost reads version "
            f"{FORMAT_VERSION}. Upgrade isocost."
        )
    known = [*StudySettings.model_fields, *sorted(_RECIPE_NAMES)]
    for name in sorted(tables.keys() - set(known)):
        raise unknown_name(f"setting in {path}:", name, known)
    settings = validate(StudySettings, {k: tables[k] for k in tables.keys() - _RECIPE_NAMES}, path)
    own = _recipe_tables(tables, file)
    stand_in = merged(own, _STAND_IN) | {"tokens": own.get("tokens", _STAND_IN["tokens"])}
    defaults = make_recipe(stand_in, path)
    shared = merged(PRESETS.get(own.pop("preset", ""), _WITH_NO_PRESET), own)
    _check_length(settings, own, shared, file)

    corpus_name = corpus_beside(file, defaults.data.corpus)
    corpus = _corpus(corpus_name, required=not dry_run)
    vocab = shared["shape"].get("vocab", corpus.vocab if corpus else DEFAULT_VOCAB)
    if corpus and vocab < corpus.vocab:
        raise InputError(
            f"{path}: shape.vocab is {vocab:,}, and the corpus needs {corpus.vocab:,}. Drop it."
        )
    fixes_rate = "lr" in own.get("optimizer", {})
    return Study(
        path=file,
        settings=_overridden(settings, file, options),
        shared=merged(shared, {"data": {"corpus": corpus_name}, "shape": {"vocab": vocab}}),
        defaults=defaults,
        sweep=settings.sweep or (None if fixes_rate else RateSweep()),
        corpus=corpus,
    )
