"""The recipe of a ladder, from its file and its runs, for the tables to carry to a plan."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from isocost.config.run_config import RunConfig
from isocost.laws.recipe import Blocks, Recipe
from isocost.shapes.shape import Shape, make_shape
from isocost.studies.study_file import Study
from isocost.studies.tasks import Task


def _blocks(study: Study, shapes: Sequence[Shape]) -> Blocks:
    """`shapes` are in order of size. A head size that they all share is kept, as μP needs."""
    largest, heads = shapes[-1], study.features.get("heads")
    head_dim = study.features.get("head_dim")
    if not heads and len({shape.head_dim for shape in shapes}) == 1:
        head_dim = largest.head_dim
    assert study.settings.ladder
    split = study.settings.ladder.expert_split
    sized = [shape for shape in shapes if shape.experts == 1] or shapes
    usual = (split.mixture(make_shape(it.width, 1, gated=it.gated), it.experts) for it in sized)
    unusual = [it for it, other in zip(sized, usual, strict=True) if it.ffn != other.ffn]
    ratios = [(it.top_k * it.ffn + it.shared_ffn) / it.width for it in sized]
    return Blocks(
        head_dim=head_dim,
        heads=heads,
        kv_heads=study.features.get("kv_heads"),
        ffn_per_width=float(np.median(ratios)) if 2 * len(unusual) > len(sized) else None,
        gated=largest.gated,
        qk_norm=largest.qk_norm,
        expert_split=split if any(shape.experts > 1 for shape in shapes) else None,
    )


def _with_lr_by_size(recipe: Recipe, configs: Sequence[RunConfig]) -> Recipe:
    """A power law through the learning rates of the sizes. It never rises with size."""
    by_size = {config.shape.active_params: config.optimizer.lr for config in configs}
    if len(set(by_size.values())) == 1 or len(by_size) == 1:
        return recipe
    log_params, log_lrs = np.log(list(by_size.items())).T
    return replace(
        recipe,
        optimizer=replace(recipe.optimizer, lr=float(f"{np.exp(log_lrs.mean()):.3g}")),
        lr_params=round(float(np.exp(log_params.mean()))),
        lr_exponent=round(float(np.clip(np.polyfit(log_params, log_lrs, 1)[0], -2, 0)), 3),
    )


def study_recipe(study: Study, tasks: Sequence[Task]) -> Recipe | None:
    """None for a comparison, and until a ladder's learning rate is known."""
    configs = [task.config for task in tasks if task.role == "main" and task.tuned]
    if study.settings.comparison or not configs:
        return None
    configs.sort(key=lambda config: config.shape.active_params)
    largest, phase = configs[-1], study.defaults.phase
    recipe = Recipe(
        optimizer=largest.optimizer,
        mup=largest.mup,
        schedule=phase.schedule,
        warmup_by_size=study.warms_up_by_size,
        sequences=phase.global_batch if study.gives("batch", "sequences") else None,
        context=phase.context,
        data=replace(largest.data, unique_tokens=None),
        corpus_tokens=study.corpus.train_tokens if study.corpus else None,
        blocks=_blocks(study, list(dict.fromkeys(config.shape for config in configs))),
        rope_theta=largest.rope_theta,
        norm_eps=largest.norm_eps,
        routing=largest.routing,
    )
    return _with_lr_by_size(recipe, configs)
