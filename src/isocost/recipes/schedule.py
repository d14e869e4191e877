"""The learning rate at each step."""

import math

from isocost.recipes.recipe import Recipe


def rate_factor(recipe: Recipe, step: int) -> float:
    """The share of the peak rate that step `step`, counted from 0, is taken with."""
    if step < recipe.warmup_steps:
        return (step + 1) / recipe.warmup_steps
    if step < recipe.decay_start:
        return 1.0
    progress = (step - recipe.decay_start) / (recipe.steps - recipe.decay_start)
    cosine = recipe.schedule.kind == "cosine"
    left = (1 + math.cos(math.pi * progress)) / 2 if cosine else 1 - progress
    return recipe.schedule.floor + (1 - recipe.schedule.floor) * left
