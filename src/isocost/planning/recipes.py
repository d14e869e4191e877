"""A plan that follows a study's recipe: its defaults, its config, and where the user departs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from isocost.arguments import without_none
from isocost.config.run_config import RunConfig
from isocost.config.stacks import DEFAULT_STACK, parse_choice
from isocost.errors import Diagnostic, InputError
from isocost.laws.recipe import Recipe
from isocost.messages import recipes as messages
from isocost.shapes.shape import Shape, make_shape

_BLOCK_SETTINGS = ("head_dim", "kv_heads", "ffn", "gated", "qk_norm")
_MOST_PASSES_EXPORTED = 4
"""Past this, a run file that named the study's corpus would spend the budget on repeats."""


def with_recipe_defaults(options: Any, recipe: Recipe) -> Any:
    """The options, with the recipe's optimizer and context, on a stack that can run them."""
    options = {"optimizer": recipe.optimizer.name, "context": recipe.context} | without_none(
        options
    )
    is_tuned = parse_choice("optimizer", options["optimizer"]) == recipe.optimizer.name
    needs_our_trainer = is_tuned and (recipe.mup or recipe.optimizer.name != "adamw")
    return {"stack": DEFAULT_STACK} | options if needs_our_trainer else options


def follow_recipe(config: RunConfig, recipe: Recipe) -> RunConfig:
    """A learning rate tuned for one optimizer says nothing of another, which keeps the config's."""
    params, phase = config.shape.active_params, config.phase
    data = replace(recipe.data, unique_tokens=config.data.unique_tokens)
    if _outgrows_corpus(config, recipe, _MOST_PASSES_EXPORTED):
        data = replace(data, corpus=config.data.corpus)
    phase = replace(phase, schedule=recipe.schedule_for(params, phase))
    config = replace(config, data=data, phases=(phase,), routing=recipe.routing)
    if not config.shape.config:
        config = replace(config, rope_theta=recipe.rope_theta, norm_eps=recipe.norm_eps)
    if config.optimizer.name != recipe.optimizer.name:
        return config
    return replace(config, optimizer=recipe.optimizer_for(params), mup=recipe.mup)


def _outgrows_corpus(config: RunConfig, recipe: Recipe, passes: float = 1) -> bool:
    fresh = min(config.tokens, config.data.unique_tokens or config.tokens)
    return recipe.corpus_tokens is not None and fresh > passes * recipe.corpus_tokens


def recipe_source(config: RunConfig, recipe: Recipe) -> Diagnostic:
    mup, schedule = config.mup, config.phase.schedule
    base = None
    if mup:
        base = (
            f"{mup.base_width}x{mup.base_layers}" if mup.base_layers else f"width {mup.base_width}"
        )
    return messages.planned_by_recipe(
        config.optimizer.name,
        config.optimizer.lr,
        base,
        recipe.lr_exponent,
        messages.recipe_schedule(schedule.kind, schedule.cooldown),
    )


def _block_changes(shape: Shape, recipe: Recipe) -> dict[str, tuple[Any, Any]]:
    features = recipe.blocks.features(shape.width, {})
    try:
        own = make_shape(shape.width, shape.layers, **features)
    except InputError:
        # The study's heads do not fit this width.
        return {name: (getattr(shape, name), it) for name, it in features.items()}
    names: tuple[str, ...] = _BLOCK_SETTINGS
    if split := recipe.blocks.expert_split:
        own = split.mixture(own, shape.experts if shape.experts == 1 else split.top_k + 1)
        names += ("top_k", "shared_ffn")
    elif shape.experts > 1:
        names = tuple(name for name in names if name != "ffn")
    return {name: (getattr(shape, name), getattr(own, name)) for name in names}


def recipe_warnings(
    config: RunConfig, recipe: Recipe, *, batch_given: bool
) -> Iterator[Diagnostic]:
    """A batch that was only rounded for the GPUs to share is no departure: studies do the same."""
    shape, phase = config.shape, config.phase
    settings = {
        "optimizer": (config.optimizer.name, recipe.optimizer.name),
        "context": (phase.context, recipe.context),
        "rope_theta": (config.rope_theta, recipe.rope_theta),
        **_block_changes(shape, recipe),
    }
    if batch_given:
        own_batch = int(recipe.batch_tokens(shape))
        settings["batch_tokens"] = (phase.batch_tokens, own_batch)
    changes = [
        messages.recipe_setting_changed(name, planned, own)
        for name, (planned, own) in settings.items()
        if planned != own
    ]
    if changes:
        yield messages.run_departs_from_recipe(changes)
    if config.optimizer.name == recipe.optimizer.name and not (recipe.mup or recipe.lr_exponent):
        yield messages.recipe_lr_untuned()
    if recipe.corpus_tokens and _outgrows_corpus(config, recipe):
        is_named = config.data.corpus == recipe.data.corpus
        yield messages.plan_outgrows_study_corpus(config.tokens, recipe.corpus_tokens, is_named)
