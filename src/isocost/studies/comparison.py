"""The runs of a shape comparison: a sweep for each shape, then several seeds of each."""

from dataclasses import replace
from statistics import median_low

from isocost.errors import InputError
from isocost.shapes.shape import Shape
from isocost.shapes.solver import matched_shapes
from isocost.studies.groups import Draft, Group
from isocost.studies.machine import Machine
from isocost.studies.sections import Comparison
from isocost.studies.sizes import named_shape, size_label, usual_sequences
from isocost.studies.study_file import Study

_SWEEP_SHARE = 1 / 8


def _shapes(study: Study, comparison: Comparison) -> dict[str, Shape]:
    if comparison.block_params:
        matched = matched_shapes(comparison.block_params, comparison.ratios, **study.features)
        return {size_label(shape): shape for shape in matched}
    shapes: dict[str, Shape] = {}
    for name, size in comparison.shapes.items():
        if (shape := named_shape(size, study.features)) is None:
            raise InputError(
                f"{study.path}: the shape {name} is {size!r}. Write it as WIDTHxLAYERS or "
                "WIDTHxLAYERSxFFN, or give block_params and ratios."
            )
        if shape in shapes.values():
            raise InputError(f"{study.path} lists the shape {size} twice. Drop one.")
        shapes[name] = shape
    return shapes


def comparison_groups(study: Study, comparison: Comparison, machine: Machine) -> list[Group]:
    """All shapes have one batch, so that a seed gives each of them the same data."""
    shapes, defaults, sweep = _shapes(study, comparison), study.defaults, study.sweep
    tokens = study.recipe(next(iter(shapes.values()))).tokens
    sequences = defaults.batch.sequences
    if not study.gives("batch", "sequences"):
        usual = (usual_sequences(it, tokens, defaults.data.context) for it in shapes.values())
        sequences = machine.whole_batch(median_low(usual))

    groups = []
    for name, shape in shapes.items():
        recipe = study.recipe(shape, name=name, shape_name=name, batch={"sequences": sequences})
        recipe, gpus = machine.placed(recipe)
        first = Draft(role="main", recipe=recipe.changed(seed=comparison.seeds[0]), gpus=gpus)
        seeds = [recipe.changed(name=f"{name}-{seed}", seed=seed) for seed in comparison.seeds]
        proxy = None
        if sweep:
            short = sweep.tokens or max(1, round(_SWEEP_SHARE * tokens))
            warmup = {"warmup_steps": sweep.warmup_steps} if sweep.warmup_steps else {}
            proxy_recipe = study.changed(first.recipe, tokens=short, schedule=warmup)
            proxy = replace(first, role="sweep", recipe=proxy_recipe)
        groups.append(Group(proxy, [replace(first, recipe=each) for each in seeds]))
    return groups
