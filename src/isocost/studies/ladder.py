"""The runs of a ladder: sizes by lengths, with one trunk for each size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import median_low
from typing import Any

from isocost.errors import InputError
from isocost.recipes.recipe import steps_for
from isocost.runs.tables import Column, read_table
from isocost.shapes.flops import textbook_flops
from isocost.shapes.shape import Shape
from isocost.studies.folder import State
from isocost.studies.groups import Draft, Group
from isocost.studies.machine import Machine
from isocost.studies.sections import Cell, Ladder
from isocost.studies.sizes import (
    USUAL_TOKENS_PER_PARAM,
    named_shape,
    shape_near,
    shape_of,
    size_label,
    usual_sequences,
)
from isocost.studies.study_file import Study
from isocost.studies.tasks import Role
from isocost.units import format_count

MOST_RUNS = 2000
USUAL_LENGTHS = (5, 10, 20, 40)
"""In tokens a parameter."""

_FEWEST_WARMUP_STEPS, _LONGEST_WARMUP_SHARE = 10, 0.25
_SAME_SIZE = 0.1
_SWEEP_RUN_SHARE = 0.04
"""Of the trunks' compute. Three such runs are about a tenth of the ladder's."""


@dataclass(frozen=True)
class Rung:
    shape: Shape
    tokens: int
    isoflop_budget: float | None = None
    role: Role = "main"


def listed_rungs(study: Study, ladder: Ladder) -> list[Rung]:
    ratios = ladder.ratios or (None,)
    shapes = (
        shape_of(size, study.features, ratio) for size, ratio in product(ladder.sizes, ratios)
    )
    rungs = [rung for shape in dict.fromkeys(shapes) for rung in _lengths(shape, ladder)]
    if not rungs:
        least, most = ladder.tokens_per_param_range
        raise InputError(
            f"{study.path}: no size gets {least:g} to {most:g} tokens a parameter from these "
            "flops. Change the sizes, the flops or tokens_per_param_range."
        )
    return rungs


def _lengths(shape: Shape, ladder: Ladder) -> list[Rung]:
    params, (least, most) = shape.total_params, ladder.tokens_per_param_range
    if ladder.flops:
        rungs = [Rung(shape, round(it / textbook_flops(params, 1)), it) for it in ladder.flops]
        return [rung for rung in rungs if least <= rung.tokens / params <= most]
    by_size = (math.ceil(each * params) for each in ladder.tokens_per_param or USUAL_LENGTHS)
    return [Rung(shape, tokens) for tokens in ladder.tokens or by_size]


def _further_rungs(study: Study, ladder: Ladder, shapes: list[Shape]) -> Iterator[Rung]:
    def taken_up(params: float) -> Shape:
        # A size that the ladder nearly has goes on from that size's trunk.
        gap = {shape: abs(math.log(shape.total_params / params)) for shape in shapes}
        nearest = min(gap, key=gap.__getitem__)
        return nearest if gap[nearest] < _SAME_SIZE else shape_near(params, study.features)

    columns = [Column(name, required=True) for name in ("params", "tokens")]
    for item in ladder.more:
        if isinstance(item, Cell):
            yield Rung(shape_of(item.size, study.features), item.tokens)
            continue
        table = read_table(study.path.parent / item, columns)
        for row in table.records():
            if not all(0 < row.get(name, 0) < 1e18 for name in ("params", "tokens")):
                raise InputError(f"Row {row['row']} of {table.name} needs params and tokens.")
            yield Rung(taken_up(row["params"]), math.ceil(row["tokens"]))
    for cell in ladder.checks:
        yield Rung(shape_of(cell.size, study.features), cell.tokens, role="check")


def _draft(study: Study, machine: Machine, rung: Rung, changes: dict[str, Any]) -> Draft:
    """The batch and the warm-up depend on the size alone, so that its lengths share a trunk."""
    shape, defaults = rung.shape, study.defaults
    sequences = defaults.batch.sequences
    if not study.gives("batch", "sequences"):
        usual_tokens = USUAL_TOKENS_PER_PARAM * shape.total_params
        sequences = machine.whole_batch(usual_sequences(shape, usual_tokens, defaults.data.context))
    batch_tokens, branches = sequences * defaults.data.context, defaults.schedule.kind == "wsd"
    schedule = {}
    if branches and not study.gives("schedule", "warmup", "warmup_steps"):
        # Porian et al. (arXiv:2406.19146): warm up for as many tokens as there are parameters.
        usual = max(_FEWEST_WARMUP_STEPS, steps_for(shape.total_params, batch_tokens))
        longest = int(_LONGEST_WARMUP_SHARE * steps_for(rung.tokens, batch_tokens))
        schedule = {"warmup_steps": min(usual, longest)}
    label = size_label(shape)
    settings = {"batch": {"sequences": sequences}, "schedule": schedule} | changes
    name = f"{label}-{format_count(rung.tokens)}"
    recipe = study.recipe(shape, name=name, shape_name=label, tokens=rung.tokens, **settings)
    recipe, gpus = machine.placed(recipe)
    return Draft(
        role=rung.role,
        recipe=recipe,
        gpus=gpus,
        keeps_trunk=branches and rung.role != "sweep" and recipe.schedule.warmup_steps is not None,
        isoflop_budget=rung.isoflop_budget,
    )


def _variants(draft: Draft, ladder: Ladder) -> Iterator[Draft]:
    recipe = draft.recipe
    seeds = ladder.seeds or (recipe.seed,)
    repeated = [each for each in ladder.unique_tokens if each < recipe.tokens]
    for seed, unique in product(seeds, [None, *repeated * (draft.role == "main")]):
        name = f"{recipe.name}{f'-seed{seed}' * (len(seeds) > 1)}"
        name += f"-of-{format_count(unique)}" if unique else ""
        data = {"unique_tokens": unique} if unique else {}
        yield replace(draft, recipe=recipe.changed(name=name, seed=seed, data=data))


def _middle_length(shape: Shape, rungs: Sequence[Rung]) -> int:
    lengths = [rung.tokens for rung in rungs if rung.shape == shape]
    return median_low(lengths or [USUAL_TOKENS_PER_PARAM * shape.total_params])


def _largest_to_tune_on(rungs: Sequence[Rung]) -> Shape:
    """The nearer the tuned size is to the largest, the less is asked of μP."""
    longest = {rung.shape: rung.tokens for rung in sorted(rungs, key=lambda rung: rung.tokens)}
    trunks = sum(textbook_flops(shape.total_params, tokens) for shape, tokens in longest.items())
    smallest, *others = sorted(longest, key=lambda shape: (shape.total_params, shape.width))
    affordable = [
        shape
        for shape in others
        if textbook_flops(shape.total_params, _middle_length(shape, rungs))
        <= _SWEEP_RUN_SHARE * trunks
    ]
    return [smallest, *affordable][-1]


def _tuning_rung(study: Study, rungs: Sequence[Rung], state: State) -> Rung:
    """A size at its middle length. Once chosen, it stays while the ladder has that size."""
    sweep = study.sweep
    earlier = state.tuned_on and named_shape(state.tuned_on.size, study.features)
    if sweep and sweep.size:
        shape = shape_of(sweep.size, study.features)
    elif earlier and any(rung.shape == earlier for rung in rungs):
        shape = earlier
    else:
        shape = _largest_to_tune_on(rungs)
    if state.tuned_on is None or shape != earlier:
        state.tuned_on = Cell(size=size_label(shape), tokens=_middle_length(shape, rungs))
    return Rung(shape, (sweep and sweep.tokens) or state.tuned_on.tokens, role="sweep")


def ladder_groups(
    study: Study, ladder: Ladder, machine: Machine, rungs: Sequence[Rung], state: State
) -> list[Group]:
    """One group under μP, or one for each size."""
    sweep, tuning = study.sweep, _tuning_rung(study, rungs, state)
    rungs = [*rungs, *_further_rungs(study, ladder, [rung.shape for rung in rungs])]
    if len(rungs) * len(ladder.seeds or "1") * (1 + len(ladder.unique_tokens)) > MOST_RUNS:
        raise InputError(f"{study.path} asks for over {MOST_RUNS:,} runs. Split the study.")

    def group(proxy: Rung, members: Sequence[Rung], **changes: Any) -> Group:
        drafts = [_draft(study, machine, rung, changes) for rung in members]
        varied = [variant for draft in drafts for variant in _variants(draft, ladder)]
        if sweep and sweep.warmup_steps:
            changes["schedule"] = {"warmup_steps": sweep.warmup_steps}
        return Group(_draft(study, machine, proxy, changes) if sweep else None, varied)

    if sweep and sweep.each_size:
        return [
            group(
                Rung(shape, sweep.tokens or _middle_length(shape, rungs), role="sweep"),
                [rung for rung in rungs if rung.shape == shape],
            )
            for shape in dict.fromkeys(rung.shape for rung in rungs)
        ]
    base = {"base_width": tuning.shape.width, "base_layers": tuning.shape.layers}
    return [group(tuning, rungs, mup=study.shared.get("mup", base))]
