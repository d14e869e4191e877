"""All that a study has to do, worked out afresh from its file and from what has ended."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low

from isocost.studies.comparison import comparison_groups
from isocost.studies.design import design_rungs
from isocost.studies.folder import State, TunedRate
from isocost.studies.groups import Group
from isocost.studies.ladder import Rung, ladder_groups, listed_rungs
from isocost.studies.machine import Machine
from isocost.studies.study_file import Study
from isocost.studies.tasks import Task, bench_place
from isocost.studies.tuning import Tuner

_ORDER = ("bench", "sweep", "main", "check")


@dataclass(frozen=True)
class Agenda:
    tasks: Sequence[Task]
    rates: Sequence[TunedRate]


def study_groups(study: Study, machine: Machine, state: State) -> list[Group]:
    ladder, comparison = study.settings.ladder, study.settings.comparison
    if comparison:
        return comparison_groups(study, comparison, machine)
    assert ladder is not None

    def dollars(rungs: Sequence[Rung]) -> float:
        alone = ladder.model_copy(update={"more": (), "checks": ()})
        groups = ladder_groups(study, alone, machine, rungs, State(tuned_on=state.tuned_on))
        return machine.dollars(make_agenda(study, machine, groups, State()).tasks)

    if ladder.final and not ladder.sizes:
        rungs = design_rungs(study, machine, ladder.final, dollars)
    else:
        rungs = listed_rungs(study, ladder)
    return ladder_groups(study, ladder, machine, rungs, state)


def make_agenda(
    study: Study,
    machine: Machine,
    groups: Iterable[Group],
    state: State,
    folder: Path | None = None,
    failed: Collection[str] = (),
) -> Agenda:
    """`failed` holds the places of runs that are not to be tried again in this launch."""
    tasks, rates = [], []
    for group in groups:
        rate, is_tuned = None, True
        if study.sweep and group.proxy:
            tuner = Tuner(study, study.sweep, group.proxy)
            swept, tuned = tuner.tune(state, folder, failed)
            rate, is_tuned = tuned.rate if tuned else median_low(tuner.grid), tuned is not None
            tasks += swept
            rates += [tuned] if tuned else []
        tasks += [draft.task(study.corpus_id, rate, tuned=is_tuned) for draft in group.drafts]
        if study.settings.comparison:
            tasks.append(_timing(tasks[-1], machine))
    return Agenda(_distinct(sorted(tasks, key=lambda task: _ORDER.index(task.role))), rates)


def _timing(run: Task, machine: Machine) -> Task:
    recipe = run.recipe.changed(name=f"{run.recipe.shape_label}-speed")
    place = bench_place(recipe, machine.gpu_name, run.gpus)
    return Task(role="bench", recipe=recipe, gpus=run.gpus, place=place)


def _distinct(tasks: Iterable[Task]) -> list[Task]:
    """No run twice and no name twice. A run of the sweep may also be one of the study's."""
    kept: dict[tuple[bool, str], Task] = {}
    names: Counter[str] = Counter()
    for task in tasks:
        key = (task.role == "sweep", task.place)
        if key not in kept:
            names[task.name] += 1
            name = task.name + f"-{names[task.name]}" * (names[task.name] > 1)
            kept[key] = replace(task, recipe=task.recipe.model_copy(update={"name": name}))
    return list(kept.values())
