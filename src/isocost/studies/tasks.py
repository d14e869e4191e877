"""A task is one run or one timing. Its folder is named by all that decides its result."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from isocost.recipes.recipe import Recipe
from isocost.training.folder import RunFolder
from isocost.training.outcome import TrainedRun
from isocost.units import format_count

Role = Literal["sweep", "main", "check", "bench"]

BENCH_TABLE = "speeds.csv"


@dataclass(frozen=True, kw_only=True)
class Task:
    role: Role
    recipe: Recipe
    gpus: int
    place: str
    """Its folder within the study's. Runs that can share a trunk have the same parent."""
    keeps_trunk: bool = False
    """Whether it leaves a checkpoint from before its cooldown, for longer runs to go on from."""
    isoflop_budget: float | None = None
    tuned: bool = True
    """False while its rate is a stand-in for one that a sweep has yet to find."""

    @property
    def name(self) -> str:
        return self.recipe.name or self.place

    @property
    def family(self) -> str:
        return self.place.rpartition("/")[0]

    def folder(self, study_folder: Path) -> RunFolder:
        return RunFolder(study_folder / self.place)

    def outcome(self, study_folder: Path) -> TrainedRun | None:
        return self.folder(study_folder).result() if self.tuned else None

    def has_ended(self, study_folder: Path) -> bool:
        if self.role == "bench":
            return (study_folder / self.place / BENCH_TABLE).exists()
        return self.outcome(study_folder) is not None


def run_place(recipe: Recipe, corpus_id: str) -> str:
    trunk = f"{recipe.shape.name}-{recipe.trunk_fingerprint(corpus_id)[:10]}"
    return f"runs/{trunk}/{format_count(recipe.trained_tokens)}-{recipe.fingerprint(corpus_id)[:8]}"


def bench_place(recipe: Recipe, gpu_name: str, gpus: int) -> str:
    timed = recipe.model_dump_json(include={"shape_name", "shape", "batch", "parallel", "engine"})
    parts = (timed, recipe.data.context, recipe.optimizer.name, gpu_name, gpus)
    return f"bench/{recipe.shape.name}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:10]}"


def families(tasks: Iterable[Task]) -> list[list[Task]]:
    """Tasks that are done one after another on the same devices, shortest first."""
    grouped: dict[tuple[str, int, bool], list[Task]] = {}
    for task in tasks:
        grouped.setdefault((task.family, task.gpus, task.role == "sweep"), []).append(task)
    return [sorted(family, key=lambda task: task.recipe.steps) for family in grouped.values()]


def own_tokens(tasks: Iterable[Task]) -> dict[str, int]:
    """By name: the tokens of each run that no shorter one has trained for it."""
    tokens = {}
    for family in families(tasks):
        shared_steps = 0
        for task in family:
            recipe = task.recipe
            steps = 0 if task.role == "bench" else recipe.steps - shared_steps
            tokens[task.name] = steps * recipe.batch_tokens
            shared_steps = recipe.decay_start if task.keeps_trunk else shared_steps
    return tokens
