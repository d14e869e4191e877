"""Recipes as TOML files."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from isocost.errors import InputError, unknown_name
from isocost.files import FilePath
from isocost.recipes.presets import PRESETS
from isocost.recipes.recipe import Recipe, merged
from isocost.recipes.sections import DEFAULT_CORPUS
from isocost.stored import read_settings, validate

FORMAT_VERSION = 1


def make_recipe(settings: Mapping[str, Any], source: FilePath = "The recipe") -> Recipe:
    """A recipe from the tables of a file, on top of its `preset`. Errors name `source`."""
    settings = dict(settings)
    version = settings.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version}, and this isocost reads version "
            f"{FORMAT_VERSION}. Upgrade isocost."
        )
    if (preset := settings.pop("preset", None)) is not None:
        if str(preset) not in PRESETS:
            raise unknown_name("preset", str(preset), PRESETS)
        settings = merged(PRESETS[preset], settings)
    return validate(Recipe, settings, source)


def corpus_beside(file: FilePath, corpus: str) -> str:
    """A relative corpus path is taken from the folder of the file that names it."""
    if corpus == DEFAULT_CORPUS:
        return corpus
    return str((Path(file).expanduser().parent / Path(corpus).expanduser()).resolve())


def read_recipe(path: FilePath, vocab_of: Callable[[str], int] | None = None) -> Recipe:
    """`vocab_of` gives a corpus's vocabulary, for a shape that leaves its own out."""
    settings = read_settings(path)
    recipe = make_recipe(settings, path)
    corpus = corpus_beside(path, recipe.data.corpus)
    shape = {"vocab": vocab_of(corpus)} if vocab_of and "vocab" not in settings["shape"] else {}
    return recipe.changed(data={"corpus": corpus}, shape=shape)


def recipe_toml(recipe: Recipe) -> str:
    """Every setting spelled out, so that a later change of defaults cannot alter the run."""
    settings = recipe.model_dump(mode="json", exclude_none=True)
    return tomli_w.dumps({"format_version": FORMAT_VERSION, **settings})
