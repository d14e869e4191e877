"""Which tasks a study has: its ladder or shape comparison, and their learning-rate sweeps."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np

from isocost.arguments import parse_quantity
from isocost.config.run_config import RunConfig
from isocost.errors import NoAnswerError
from isocost.laws.rates.law import STEP_LAW
from isocost.laws.rates.sweeps import best_of_sweep
from isocost.laws.recipe import USUAL_TOKENS_PER_PARAM, usual_sequences, usual_warmup_steps
from isocost.messages import studies as messages
from isocost.runs.tables import Column, read_table
from isocost.shapes.counts import matched_shapes, solve_shape
from isocost.shapes.models import typed_shape
from isocost.shapes.shape import Shape, make_shape, textbook_flops
from isocost.studies.machine import Machine
from isocost.studies.study_file import Cell, Comparison, FurtherRun, Ladder, LrSweep, Study
from isocost.studies.tasks import Role, StudyState, Task, TunedLr, bench_place, run_place
from isocost.units import format_count, format_scientific

_SMALLEST_WIDTH, _FEWEST_BLOCK_PARAMS = 16, 3100
_LARGEST_MISS = 1.3

_MOST_RUNS = 2000
_USUAL_LENGTHS = (5, 10, 20, 40)
"""In tokens a parameter."""

_SAME_SIZE = 0.1
_SWEEP_RUN_SHARE = 0.04
"""Of the trunks' compute. Three such runs are about a tenth of the ladder's."""

_PLANNED_SHARE = 0.8
"""Of the budget. The rest is for a slower machine than predicted, and for a longer sweep."""

_CPU_FAMILY, _GPU_FAMILY = (16, 1), (64, 4)
"""Width for each layer, and the fewest layers. A smaller model would leave a GPU idle."""
_DEPTHS = (1, 2, 3, *(layers << doubling for doubling in range(5) for layers in (4, 5, 6)))
"""Each has about twice the parameters of the last."""
_LONGEST = 320
_LEAST_REACH = 10
"""The final run has at least this many times the compute of any in the ladder."""
_FEWEST_RUNS, _FEWEST_SIZES = 9, 3

_SWEEP_SHARE = 1 / 8
"""Of a comparison's tokens, for each run of a sweep."""
_LR_GRID_FACTOR = 2.0
_ROLE_ORDER = ("bench", "sweep", "main", "check")


@dataclass(frozen=True, kw_only=True)
class RunTemplate:
    """A run before its learning rate is known."""

    role: Role
    config: RunConfig
    gpus: int
    keeps_trunk: bool = False
    isoflop_budget: float | None = None

    def task(self, corpus_id: str, lr: float | None = None, *, tuned: bool = True) -> Task:
        config = self.config if lr is None else self.config.changed(optimizer={"lr": lr})
        task = Task(**vars(self), place=run_place(config, corpus_id), tuned=tuned)
        return replace(task, config=config)


@dataclass(frozen=True)
class SweepGroup:
    """Runs that share one learning rate."""

    proxy: RunTemplate | None
    """The run on which the learning rate is swept. None where the study file fixes it."""
    templates: Sequence[RunTemplate]


# Shapes


def named_shape(size: str, features: dict[str, Any]) -> Shape | None:
    """A study file may also write a shape as 256*4."""
    return typed_shape(size.replace("*", "x"), features)


def usual_ratio(block_params: float) -> float:
    """Width over layers: 16 for toys, 64 at 10M parameters and 96 from 50M."""
    return min(96, max(_SMALLEST_WIDTH, 64 * (block_params / 1e7) ** 0.25))


def shape_near(params: float, features: dict[str, Any], ratio: float | None = None) -> Shape:
    """A shape with about that many parameters in all."""
    fewest = _FEWEST_BLOCK_PARAMS * max(1, _SMALLEST_WIDTH / (ratio or _SMALLEST_WIDTH))
    blocks = np.geomspace(params / 1000, params, 300).clip(fewest).tolist()
    shapes = (solve_shape(each, ratio or usual_ratio(each), **features) for each in blocks)
    nearest = min(shapes, key=lambda shape: abs(math.log(shape.total_params / params)))
    if not 1 / _LARGEST_MISS < nearest.total_params / params < _LARGEST_MISS:
        raise messages.no_shape_near_params(params, nearest.vocab, nearest.total_params)
    return nearest


def shape_of(size: str, features: dict[str, Any], ratio: float | None = None) -> Shape:
    named = named_shape(size, features)
    return named or shape_near(parse_quantity(size, messages.study_size_label()), features, ratio)


def size_label(shape: Shape) -> str:
    """Text that `named_shape` reads back."""
    usual = make_shape(shape.width, shape.layers, gated=shape.gated).ffn
    return shape.name if shape.ffn == usual else f"{shape.name}x{shape.ffn}"


# A ladder


@dataclass(frozen=True)
class Rung:
    """One model size at one length."""

    shape: Shape
    tokens: int
    isoflop_budget: float | None = None
    role: Role = "main"
    experts: int | None = None
    """`shape` is dense until `_with_experts`. None stands for each count in the ladder."""


def _listed_rungs(study: Study, ladder: Ladder) -> list[Rung]:
    ratios = ladder.ratios or (None,)
    shapes = (
        shape_of(size, study.features, ratio) for size, ratio in product(ladder.sizes, ratios)
    )
    rungs = [rung for shape in dict.fromkeys(shapes) for rung in _lengths(shape, ladder)]
    if not rungs:
        raise messages.ladder_flops_out_of_range(str(study.path), *ladder.tokens_per_param_range)
    return rungs


def _lengths(shape: Shape, ladder: Ladder) -> list[Rung]:
    params, (least, most) = shape.total_params, ladder.tokens_per_param_range
    if ladder.flops:
        rungs = [Rung(shape, round(it / textbook_flops(params, 1)), it) for it in ladder.flops]
        return [rung for rung in rungs if least <= rung.tokens / params <= most]
    by_size = (math.ceil(each * params) for each in ladder.tokens_per_param or _USUAL_LENGTHS)
    return [Rung(shape, tokens) for tokens in ladder.tokens or by_size]


def _further_rungs(study: Study, ladder: Ladder, shapes: list[Shape]) -> Iterator[Rung]:
    """The runs under `more` and `checks`."""

    def taken_up(params: float) -> Shape:
        # A size that the ladder nearly has goes on from that size's trunk.
        gap = {shape: abs(math.log(shape.total_params / params)) for shape in shapes}
        nearest = min(gap, key=gap.__getitem__)
        return nearest if gap[nearest] < _SAME_SIZE else shape_near(params, study.features)

    def listed(run: FurtherRun, role: Role) -> Rung:
        shape = shape_of(run.size, study.features | run.features)
        return Rung(shape, run.tokens, role=role, experts=run.experts)

    columns = [Column(name, required=True) for name in ("params", "tokens")]
    for item in ladder.more:
        if isinstance(item, FurtherRun):
            yield listed(item, "main")
            continue
        table = read_table(study.path.parent / item, columns)
        for row in table.records():
            if not all(0 < row.get(name, 0) < 1e18 for name in ("params", "tokens")):
                raise messages.further_run_incomplete(table.name, row["row"])
            yield Rung(taken_up(row["params"]), math.ceil(row["tokens"]))
    for cell in ladder.checks:
        yield listed(cell, "check")


def _with_experts(rung: Rung, ladder: Ladder) -> Iterator[Rung]:
    """The rung at each sparsity, lowest first. A router's FLOPs come out of an IsoFLOP budget."""
    for experts in [rung.experts] if rung.experts else sorted(set(ladder.experts)):
        shape, tokens = ladder.expert_split.mixture(rung.shape, experts), rung.tokens
        if rung.isoflop_budget:
            tokens = round(rung.isoflop_budget / textbook_flops(shape.active_params, 1))
        yield replace(rung, shape=shape, tokens=tokens)


def _template(study: Study, machine: Machine, rung: Rung, changes: dict[str, Any]) -> RunTemplate:
    """The batch and the warm-up depend on the size alone, so that its lengths share a trunk."""
    shape, defaults = rung.shape, study.defaults
    sequences = defaults.phase.global_batch
    if not study.gives("batch", "sequences"):
        usual_tokens = USUAL_TOKENS_PER_PARAM * shape.active_params
        sequences = machine.whole_batch(int(usual_sequences(usual_tokens, defaults.phase.context)))
    batch_tokens = sequences * defaults.phase.context
    branches = defaults.phase.schedule.kind == "wsd"
    schedule = {}
    if study.warms_up_by_size:
        steps = usual_warmup_steps(shape.active_params, rung.tokens, batch_tokens)
        schedule = {"warmup_steps": steps}
    label = size_label(shape)
    if shape.experts > 1:
        label = f"{shape.name}-{shape.experts}x{shape.ffn}"
    settings = {"batch": {"sequences": sequences}, "schedule": schedule} | changes
    name = f"{label}-{format_count(rung.tokens)}"
    config = study.make_config(shape, name=name, shape_name=label, tokens=rung.tokens, **settings)
    config, gpus = machine.placed(config)
    return RunTemplate(
        role=rung.role,
        config=config,
        gpus=gpus,
        keeps_trunk=branches
        and rung.role != "sweep"
        and config.phase.schedule.warmup_steps is not None,
        isoflop_budget=rung.isoflop_budget,
    )


def _variants(template: RunTemplate, ladder: Ladder) -> Iterator[RunTemplate]:
    """The run under each seed, on the whole corpus and on each repeated part of it."""
    config = template.config
    seeds = ladder.seeds or (config.seed,)
    repeated = [each for each in ladder.unique_tokens if each < config.tokens]
    if template.role != "main":
        repeated = []
    for seed, unique in product(seeds, [None, *repeated]):
        name = str(config.name)
        if len(seeds) > 1:
            name += f"-seed{seed}"
        if unique:
            name += f"-of-{format_count(unique)}"
        data = {"unique_tokens": unique} if unique else {}
        yield replace(template, config=config.changed(name=name, seed=seed, data=data))


def _middle_length(shape: Shape, rungs: Sequence[Rung]) -> int:
    lengths = [rung.tokens for rung in rungs if rung.shape == shape]
    return median_low(lengths or [USUAL_TOKENS_PER_PARAM * shape.total_params])


def _largest_to_tune_on(rungs: Sequence[Rung]) -> Shape:
    """The largest affordable proxy model, so that μP transfers across the smallest gap."""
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


def _tuning_rung(study: Study, rungs: Sequence[Rung], state: StudyState) -> Rung:
    """The sweep's proxy: a size at its median length, kept while the ladder has that size."""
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


def _ladder_groups(
    study: Study, ladder: Ladder, machine: Machine, rungs: Sequence[Rung], state: StudyState
) -> list[SweepGroup]:
    """One group under μP, or one for each size. The least sparse model is the one tuned."""
    sweep, tuning = study.sweep, _tuning_rung(study, rungs, state)
    rungs = [*rungs, *_further_rungs(study, ladder, [rung.shape for rung in rungs])]
    seeds = len(ladder.seeds) if ladder.seeds else 1
    if len(rungs) * seeds * len(ladder.experts) * (1 + len(ladder.unique_tokens)) > _MOST_RUNS:
        raise messages.study_too_large(str(study.path), _MOST_RUNS)

    def group(proxy: Rung, members: Sequence[Rung], **changes: Any) -> SweepGroup:
        proxy = next(_with_experts(proxy, ladder))
        sparse = (each for rung in members for each in _with_experts(rung, ladder))
        templates = [_template(study, machine, rung, changes) for rung in sparse]
        varied = [variant for template in templates for variant in _variants(template, ladder)]
        if sweep and sweep.warmup_steps:
            changes["schedule"] = {"warmup_steps": sweep.warmup_steps}
        return SweepGroup(_template(study, machine, proxy, changes) if sweep else None, varied)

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


# A ladder designed from its final run and a budget


def _candidates(study: Study, machine: Machine, final: Cell) -> list[Rung]:
    """Cheapest first. The budget only decides where the list is cut, so more of it adds runs."""
    named = named_shape(final.size, study.features)
    params = named.total_params if named else parse_quantity(final.size, "ladder.final.size")
    lengths = list(_USUAL_LENGTHS)
    while 2 * lengths[-1] <= min(_LONGEST, 2 * final.tokens / params):
        lengths.append(2 * lengths[-1])
    most_flops = textbook_flops(params, final.tokens) / _LEAST_REACH
    head_dim, fewest_layers = _CPU_FAMILY if machine.is_cpu else _GPU_FAMILY
    features: dict[str, Any] = {"head_dim": head_dim} | study.features
    shapes = [
        make_shape(head_dim * layers, layers, **features)
        for layers in _DEPTHS
        if layers >= fewest_layers
    ]
    rungs = [Rung(shape, each * shape.total_params) for shape in shapes for each in lengths]
    return sorted((rung for rung in rungs if _flops(rung) <= most_flops), key=_flops)


def _flops(rung: Rung) -> float:
    return textbook_flops(rung.shape.total_params, rung.tokens)


def _can_be_fitted(rungs: Sequence[Rung]) -> bool:
    return len(rungs) >= _FEWEST_RUNS and len({rung.shape for rung in rungs}) >= _FEWEST_SIZES


def _designed_rungs(
    study: Study, machine: Machine, final: Cell, dollars: Callable[[Sequence[Rung]], float]
) -> list[Rung]:
    """Doubling sizes at doubling lengths, as far up as the budget goes. `dollars` prices them."""
    budget = study.settings.budget
    if budget is None or machine.setup is None:
        raise messages.ladder_design_needs_budget()
    rungs = _candidates(study, machine, final)
    counts = [n for n in range(len(rungs) + 1) if _can_be_fitted(rungs[:n])]
    if not counts:
        raise messages.final_run_too_small_for_ladder(final.size, final.tokens, machine.gpu_name)

    def cost(runs: int) -> float:
        try:
            return dollars(rungs[:runs])
        except NoAnswerError:
            return float("inf")

    affordable = bisect_right(counts, _PLANNED_SHARE * budget, key=cost)
    if not affordable:
        smallest = rungs[: counts[0]]
        raise messages.budget_below_smallest_ladder(
            budget, len(smallest), _flops(smallest[-1]), dollars(smallest) / _PLANNED_SHARE
        )
    return rungs[: counts[affordable - 1]]


# A shape comparison


def _shapes(study: Study, comparison: Comparison) -> dict[str, Shape]:
    if comparison.block_params:
        matched = matched_shapes(comparison.block_params, comparison.ratios, **study.features)
        return {size_label(shape): shape for shape in matched}
    shapes: dict[str, Shape] = {}
    for name, size in comparison.shapes.items():
        if (shape := named_shape(size, study.features)) is None:
            raise messages.study_shape_malformed(str(study.path), name, size)
        if shape in shapes.values():
            raise messages.study_shape_listed_twice(str(study.path), size)
        shapes[name] = shape
    return shapes


def _comparison_groups(study: Study, comparison: Comparison, machine: Machine) -> list[SweepGroup]:
    """All shapes have one batch, so that a seed gives each of them the same data."""
    shapes, defaults, sweep = _shapes(study, comparison), study.defaults, study.sweep
    tokens = study.make_config(next(iter(shapes.values()))).tokens
    sequences = defaults.phase.global_batch
    if not study.gives("batch", "sequences"):
        sequences = machine.whole_batch(int(usual_sequences(tokens, defaults.phase.context)))

    groups = []
    for name, shape in shapes.items():
        config = study.make_config(
            shape, name=name, shape_name=name, batch={"sequences": sequences}
        )
        config, gpus = machine.placed(config)
        first = RunTemplate(role="main", config=config.changed(seed=comparison.seeds[0]), gpus=gpus)
        seeds = [config.changed(name=f"{name}-{seed}", seed=seed) for seed in comparison.seeds]
        proxy = None
        if sweep:
            short = sweep.tokens or max(1, round(_SWEEP_SHARE * tokens))
            warmup = {"warmup_steps": sweep.warmup_steps} if sweep.warmup_steps else {}
            proxy_config = study.changed(first.config, tokens=short, schedule=warmup)
            proxy = replace(first, role="sweep", config=proxy_config)
        groups.append(SweepGroup(proxy, [replace(first, config=each) for each in seeds]))
    return groups


# Learning-rate sweeps


def _rounded(lr: float, digits: int = 3) -> float:
    return float(format_scientific(lr, digits))


@dataclass(frozen=True)
class LrTuner:
    """A learning-rate sweep on a geometric grid.

    While the lowest loss is at an edge, the grid grows by one step on that side. The result is the
    minimum of a parabola of loss in log learning rate.
    """

    study: Study
    sweep: LrSweep
    proxy: RunTemplate

    @property
    def grid(self) -> list[float]:
        if len(set(self.sweep.rates)) > 1:
            return sorted(set(self.sweep.rates))
        config = self.proxy.config
        centre = config.optimizer.lr
        if self.sweep.rates:
            centre = self.sweep.rates[0]
        elif not self.study.gives("optimizer", "lr"):
            params = config.shape.non_embedding_params
            centre = _rounded(
                STEP_LAW.learning_rate(params, config.tokens, config.phase.batch_tokens), 2
            )
        return [centre / _LR_GRID_FACTOR, centre, centre * _LR_GRID_FACTOR]

    def _task(self, lr: float) -> Task:
        task = self.proxy.task(self.study.corpus_id, lr)
        name = f"{task.config.shape_label}-lr{format_scientific(lr)}"
        return replace(task, config=replace(task.config, name=name))

    def tune(
        self, state: StudyState, folder: Path | None, failed: Collection[str]
    ) -> tuple[list[Task], TunedLr | None]:
        """The sweep's runs so far, and its result once it has one, which is noted in `state`."""
        lrs = self.grid
        step = (lrs[-1] / lrs[0]) ** (1 / (len(lrs) - 1))
        key = " ".join([self._task(lrs[0]).place, *map(str, lrs), f"+{self.sweep.extensions}"])
        if tuned := state.rates.get(key):
            return [self._task(lr) for lr in tuned.tried], tuned
        for spare in range(self.sweep.extensions, -1, -1):
            tasks = [self._task(lr) for lr in lrs]
            runs = {lr: folder and it.outcome(folder) for lr, it in zip(lrs, tasks, strict=True)}
            losses = {lr: run.final_loss or math.inf for lr, run in runs.items() if run}
            if not losses or len(losses) + sum(it.place in failed for it in tasks) < len(tasks):
                break
            best = None
            if min(losses.values()) < math.inf:
                best = best_of_sweep(list(losses), list(losses.values()))
            if best and not (best.edge and spare):
                state.rates[key] = TunedLr(
                    shape=self.proxy.config.shape_label,
                    rate=_rounded(best.best),
                    tried=tuple(losses),
                    edge=best.edge,
                )
                break
            higher = best and best.edge == "highest"
            lrs = sorted([*lrs, _rounded(lrs[-1] * step if higher else lrs[0] / step)])
        return tasks, state.rates.get(key)


# The task list


@dataclass(frozen=True)
class TaskList:
    tasks: Sequence[Task]
    tuned_lrs: Sequence[TunedLr]


def study_groups(study: Study, machine: Machine, state: StudyState) -> list[SweepGroup]:
    ladder, comparison = study.settings.ladder, study.settings.comparison
    if comparison:
        return _comparison_groups(study, comparison, machine)
    assert ladder is not None

    def dollars(rungs: Sequence[Rung]) -> float:
        alone = ladder.model_copy(update={"more": (), "checks": ()})
        groups = _ladder_groups(study, alone, machine, rungs, StudyState(tuned_on=state.tuned_on))
        return machine.dollars(make_task_list(study, machine, groups, StudyState()).tasks)

    if ladder.final and not ladder.sizes:
        rungs = _designed_rungs(study, machine, ladder.final, dollars)
    else:
        rungs = _listed_rungs(study, ladder)
    return _ladder_groups(study, ladder, machine, rungs, state)


def make_task_list(
    study: Study,
    machine: Machine,
    groups: Iterable[SweepGroup],
    state: StudyState,
    folder: Path | None = None,
    failed: Collection[str] = (),
) -> TaskList:
    """All tasks that are known so far, in the order in which they run.

    `failed` holds the places of runs that are not to be tried again in this launch.
    """
    tasks, lrs = [], []
    for group in groups:
        lr, is_tuned = None, True
        if study.sweep and group.proxy:
            tuner = LrTuner(study, study.sweep, group.proxy)
            swept, tuned = tuner.tune(state, folder, failed)
            lr = tuned.rate if tuned else median_low(tuner.grid)
            is_tuned = tuned is not None
            tasks += swept
            if tuned:
                lrs.append(tuned)
        tasks += [
            template.task(study.corpus_id, lr, tuned=is_tuned) for template in group.templates
        ]
        if study.settings.comparison:
            tasks.append(_bench_task(tasks[-1], machine))
    return TaskList(_distinct(sorted(tasks, key=lambda task: _ROLE_ORDER.index(task.role))), lrs)


def _bench_task(run: Task, machine: Machine) -> Task:
    config = run.config.changed(name=f"{run.config.shape_label}-speed")
    place = bench_place(config, machine.gpu_name, run.gpus)
    return Task(role="bench", config=config, gpus=run.gpus, place=place)


def _distinct(tasks: Iterable[Task]) -> list[Task]:
    """No run twice and no name twice. A run of the sweep may also be one of the study's."""
    kept: dict[tuple[bool, str], Task] = {}
    names: Counter[str] = Counter()
    for task in tasks:
        key = (task.role == "sweep", task.place)
        if key not in kept:
            names[task.name] += 1
            name = f"{task.name}-{names[task.name]}" if names[task.name] > 1 else task.name
            kept[key] = replace(task, config=replace(task.config, name=name))
    return list(kept.values())
