"""From `bench`'s models and flags to the recipes that it times."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypedDict

from isocost.errors import InputError
from isocost.recipes.recipe import Recipe, merged
from isocost.recipes.sections import OptimizerName, Precision, Sharding
from isocost.recipes.toml import make_recipe, read_recipe
from isocost.shapes.flops import DEFAULT_CONTEXT
from isocost.shapes.named import Model, ShapeOptions, resolve_model, shape_features
from isocost.training.corpus import corpus_vocab

_TOKENS_PER_REPLICA = {True: 32_768, False: 2_048}
_NAMED = re.compile(r"([\w.-]+)=(.+)")


class StepOptions(TypedDict, total=False):
    """Each replaces the setting of a recipe."""

    context: Annotated[int | None, "Tokens in a sequence. Default: 2,048."]
    global_batch: Annotated[
        int | None, "Sequences in a step, on all devices. Default: 32,768 tokens for each GPU."
    ]
    micro_batch: Annotated[int | None, "Sequences that a device holds at once."]
    optimizer: Annotated[OptimizerName | None, "The optimizer to time. Default: that of recipes."]
    device: Annotated[Literal["cpu", "cuda"] | None, "Default: a GPU, if there is one."]
    precision: Annotated[Precision | None, "Default: bf16 on devices that have it."]
    compiled: Annotated[bool | None, "Compiled or eager. Default: compiled on a GPU."]
    cuda_graphs: Annotated[bool | None, "Default: for small, compiled models on one GPU."]
    recompute: Annotated[bool | None, "Recompute each block in the backward pass."]
    sharding: Annotated[Sharding | None, "How replicas under torchrun hold the model."]
    tp: Annotated[int | None, "Tensor-parallel processes."]
    pp: Annotated[int | None, "Pipeline stages."]


class BenchOptions(StepOptions, ShapeOptions, total=False):
    pass


_SETTING_OF = {
    "context": "data.context",
    "global_batch": "batch.sequences",
    "micro_batch": "batch.micro_sequences",
    "optimizer": "optimizer.name",
    "device": "engine.device",
    "precision": "engine.precision",
    "compiled": "engine.compile",
    "cuda_graphs": "engine.cuda_graphs",
    "recompute": "engine.recompute",
    "sharding": "parallel.sharding",
    "tp": "parallel.tensor",
    "pp": "parallel.pipeline",
}


def _as_settings(options: StepOptions) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for option, value in options.items():
        if value is not None:
            section, name = _SETTING_OF[option].split(".")
            settings.setdefault(section, {})[name] = value
    return settings


def _usual_batch(options: StepOptions, processes: int, has_gpu: bool) -> int:
    tokens = _TOKENS_PER_REPLICA[has_gpu and options.get("device") != "cpu"]
    context, stages = options.get("context") or DEFAULT_CONTEXT, options.get("pp") or 1
    replicas = max(1, processes // (stages * (options.get("tp") or 1)))
    micro_batches = 1 if stages == 1 else 4 * stages
    return (options.get("micro_batch") or max(1, tokens // context)) * micro_batches * replicas


def _base_settings(model: Model | Recipe, sizes: ShapeOptions, batch: int) -> dict[str, Any]:
    if not isinstance(model, Recipe) and str(model).lower().endswith(".toml"):
        model = read_recipe(str(model), corpus_vocab)
    if not isinstance(model, Recipe):
        return {"shape": resolve_model(model, **sizes), "batch": {"sequences": batch}}
    if given := shape_features(**sizes):
        raise InputError(f"A recipe fixes its own {', '.join(given)}. Drop those flags.")
    return model.model_dump(exclude={"schedule"})


def bench_recipes(
    models: Sequence[Model | Recipe],
    step: StepOptions,
    sizes: ShapeOptions,
    *,
    processes: int,
    has_gpu: bool,
) -> list[Recipe]:
    """Their lengths and schedules mean nothing: only the step is timed."""
    if not models:
        raise InputError("No model was given. Name at least one, as in 1024x32.")
    recipes = []
    for model in models:
        named = _NAMED.fullmatch(model) if isinstance(model, str) else None
        batch = _usual_batch(step, processes, has_gpu)
        settings = _base_settings(named[2] if named else model, sizes, batch)
        settings |= {"tokens": 1} | ({"shape_name": named[1]} if named else {})
        recipes.append(make_recipe(merged(settings, _as_settings(step)), "The step to time"))
    # Tables are joined on the name, so two shapes must not share one.
    labels = Counter(label for label, _ in {(each.shape_label, each.shape) for each in recipes})
    for label in (label for label, shapes in labels.items() if shapes > 1):
        raise InputError(f"Different shapes are called {label}. Name each, as in NAME={label}.")
    return recipes
