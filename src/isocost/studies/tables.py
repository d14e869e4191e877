"""A study's tables, and its held-out runs beside their forecasts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import pandas as pd

from isocost.config.defaults import Device, resolve
from isocost.config.run_config import RunConfig
from isocost.estimate import Estimate
from isocost.hardware.profile import Profile
from isocost.laws.law import Law
from isocost.laws.predictions import predict_losses
from isocost.laws.recipe import RECIPE_COLUMN, Recipe
from isocost.laws.variables import Asked, Points
from isocost.runs.journal import read_journal
from isocost.runs.tables import csv_text
from isocost.shapes.shape import textbook_flops
from isocost.studies.machine import CPU, Machine
from isocost.studies.tasks import BENCH_TABLE, Role, Task, families, write_if_changed
from isocost.training.bench import ExecutionView, MeasuredSpeed, speed_table_text
from isocost.training.run_folder import TrainedRun

RUNS, CURVES, SPEEDS, SWEEP, CHECKS = (
    f"{name}.csv" for name in ("runs", "curves", "speeds", "sweep", "checks")
)
LAW, PROFILE, REPORT = "law.json", "profile.json", "report.html"

Row = dict[str, Any]
Ended = tuple[Task, TrainedRun]


def execution_of(task: Task, folder: Path) -> ExecutionView:
    """How a run that has started was carried out."""
    details = read_journal(folder / task.place).header.details
    return ExecutionView(**{item.name: details[item.name] for item in fields(ExecutionView)})


def _as_it_ran(task: Task, folder: Path) -> RunConfig:
    """Its config, resolved as its journal records."""
    ran = execution_of(task, folder)
    config = task.config.changed(
        precision=ran.precision,
        compiled=ran.compiled,
        cuda_graphs=ran.cuda_graphs,
        micro_batch=ran.micro_sequences,
        loss_chunks=ran.loss_chunks,
    )
    device = Device(
        kind="cpu" if ran.device_name == CPU else "cuda",
        native_bf16=ran.precision != "fp32",
        count=ran.devices,
    )
    return resolve(config, device)


def _final_row(task: Task, run: TrainedRun, *, repeats: bool, mixtures: bool) -> Row:
    config, shape = task.config, task.config.shape
    return {
        "run": task.name,
        "shape": config.shape_label,
        "params": shape.total_params,
        "active_params": shape.active_params if mixtures else None,
        "tokens": config.trained_tokens,
        "loss": run.final_loss,
        "diverged": run.status == "diverged" or None,
        "budget": task.isoflop_budget,
        "unique_tokens": min(run.unique_tokens, config.trained_tokens) if repeats else None,
        "params_non_embedding": shape.non_embedding_params,
        **shape.to_dict(),
        **({"experts": shape.experts, "top_k": shape.top_k} if mixtures else {}),
        "context": config.phase.context,
        "lr": config.optimizer.lr,
        "batch_tokens": config.phase.batch_tokens,
        "seed": config.seed,
    }


def _final_rows(ended: Sequence[Ended]) -> list[Row]:
    repeats = any(run.unique_tokens < run.tokens for _, run in ended)
    mixtures = any(task.config.shape.experts > 1 for task, _ in ended)
    return [_final_row(task, run, repeats=repeats, mixtures=mixtures) for task, run in ended]


def _curve_rows(ended: Sequence[Ended], folder: Path) -> Iterator[Row]:
    """A branch's curve starts with the points that it shares with the shorter runs."""
    finals = {task.place: row for (task, _), row in zip(ended, _final_rows(ended), strict=True)}
    for family in families(task for task, _ in ended):
        shared: dict[int, float] = {}
        for task in family:
            entries = read_journal(folder / task.place).entries
            own = {entry.step: entry.val_loss for entry in entries if entry.val_loss is not None}
            for step, loss in sorted((shared | own).items()):
                point = {"tokens": step * task.config.phase.batch_tokens, "loss": loss}
                yield finals[task.place] | point
            if task.keeps_trunk:
                shared |= {
                    step: it for step, it in own.items() if step <= task.config.phase.decay_start
                }


def _speeds_text(tasks: Sequence[Task], ended: Sequence[Ended], folder: Path) -> str:
    """A comparison's timings, or else the steady speed of each run."""
    if timings := [task for task in tasks if task.role == "bench"]:
        files = [folder / task.place / BENCH_TABLE for task in timings if task.has_ended(folder)]
        tables = [pd.read_csv(file, dtype=str, keep_default_na=False) for file in files]
        return csv_text(pd.concat(tables)) if tables else ""
    speeds = [
        MeasuredSpeed(
            shape=task.config.shape_label,
            params=run.params,
            active_params=task.config.shape.active_params,
            tokens_per_s=Estimate(run.tokens_per_s),
            mfu=run.mfu,
            peak_memory_gb=run.peak_memory_gb,
            repeats=(run.tokens_per_s,),
            breakdown={},
            context=task.config.phase.context,
            global_batch=task.config.phase.global_batch,
            execution=execution_of(task, folder),
            config=_as_it_ran(task, folder),
        )
        for task, run in ended
        if run.tokens_per_s and run.status == "finished"
    ]
    return speed_table_text(speeds) if speeds else ""


def _text(rows: Sequence[Row]) -> str:
    frame = pd.DataFrame(rows, dtype=object)
    unused = [name for name in frame if name != "loss" and frame[name].isna().all()]
    return csv_text(frame.drop(columns=unused)) if rows else ""


def write_tables(tasks: Sequence[Task], folder: Path, recipe: Recipe | None) -> dict[str, Path]:
    """The tables that have rows, by name. An earlier table that would now be empty is removed."""

    def ended(role: Role) -> list[Ended]:
        return [(it, run) for it in tasks if it.role == role and (run := it.outcome(folder))]

    main = ended("main")
    stated = {RECIPE_COLUMN: recipe and recipe.to_cell()}
    texts = {
        RUNS: _text([row | stated for row in _final_rows(main)]),
        CURVES: _text(list(_curve_rows(main, folder))),
        SPEEDS: _speeds_text(tasks, main, folder),
        SWEEP: _text(_final_rows(ended("sweep"))),
        CHECKS: _text(_final_rows(ended("check"))),
    }
    for name, text in texts.items():
        if write_if_changed(folder / name, text) and name == RUNS:
            # What was made of other runs must not pass for a finding about these.
            for finding in (LAW, REPORT):
                (folder / finding).unlink(missing_ok=True)
    return {name: folder / name for name, text in texts.items() if text}


@dataclass(frozen=True, kw_only=True)
class Check:
    name: str
    compute_ratio: float
    """Over that of the largest fitted run."""
    loss: float
    forecast_loss: Estimate
    training_seconds: float | None
    """All its tokens at its steady speed."""
    forecast_seconds: Estimate | None


def check_forecasts(
    tasks: Sequence[Task], folder: Path, law: Law, machine: Machine, profile: Profile | None
) -> Iterator[Check]:
    calibrated = replace(machine, profile=profile)
    for task in tasks:
        run = task.outcome(folder) if task.role == "check" else None
        if run is None or run.final_loss is None:
            continue
        shape = task.config.shape
        unique_tokens = run.unique_tokens if run.unique_tokens < run.tokens else None
        point = Points(
            law.params_of(shape) - shape.idle_params,
            run.tokens,
            unique_tokens,
            shape.width,
            shape.layers,
            expert_sparsity=law.sparsity_of(shape),
        )
        (forecast,) = predict_losses(law, Asked(point)).predictions
        config = task.config.changed(precision=execution_of(task, folder).precision)
        speed = calibrated.speed(config, task.gpus) if profile else None
        yield Check(
            name=task.name,
            compute_ratio=textbook_flops(shape.active_params, run.tokens)
            / law.fitted_range.flops[1],
            loss=run.final_loss,
            forecast_loss=forecast.loss,
            training_seconds=run.tokens_per_s and run.tokens / run.tokens_per_s,
            forecast_seconds=speed.tokens_per_s.inverted(run.tokens) if speed else None,
        )
