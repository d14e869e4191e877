"""Runs that share one learning rate, before that rate is known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from isocost.recipes.recipe import Recipe
from isocost.studies.tasks import Role, Task, run_place


@dataclass(frozen=True, kw_only=True)
class Draft:
    role: Role
    recipe: Recipe
    gpus: int
    keeps_trunk: bool = False
    isoflop_budget: float | None = None

    def task(self, corpus_id: str, rate: float | None = None, *, tuned: bool = True) -> Task:
        recipe = self.recipe if rate is None else self.recipe.changed(optimizer={"lr": rate})
        task = Task(**vars(self), place=run_place(recipe, corpus_id), tuned=tuned)
        return replace(task, recipe=recipe)


@dataclass(frozen=True)
class Group:
    proxy: Draft | None
    """The run on which the rate is swept. None where the study file fixes the rate."""
    drafts: Sequence[Draft]
