"""Shared by the study benchmarks: the example ladder, with changes, and the run planned from it."""

from pathlib import Path
from typing import Any

import tomli_w

import isocost
from isocost.config.run_config import merged
from isocost.config.run_file import read_run_file
from isocost.files import read_settings
from isocost.planning.result import PricedPlan
from isocost.studies.result import StudyResult
from isocost.training.run_folder import TrainedRun

EXAMPLE = Path(__file__).parents[1] / "examples" / "ladder.toml"
REACH = 10


def run_variant(folder: Path, settings: dict[str, Any]) -> StudyResult:
    """Runs that the folder already holds are not trained again."""
    file = folder.with_suffix(".toml")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(tomli_w.dumps(settings))
    return isocost.study(file, out=folder)


def example_with(**changes: Any) -> dict[str, Any]:
    return merged(read_settings(EXAMPLE), changes)


def plan_beyond(folder: Path, ladder: StudyResult, **options: Any) -> PricedPlan:
    """The plan for REACH times the compute of the ladder's largest run, exported beside it."""
    assert ladder.fit is not None
    return isocost.plan(
        folder,
        flops=None if "tokens" in options else REACH * ladder.fit.law.fitted_range.flops[1],
        profile=folder / "profile.json",
        price=ladder.price or 1,
        gpus=1,
        export=folder.with_name(f"{folder.name}-plan"),
        **options,
    )


def train_plan(plan: PricedPlan, seed: int = 1) -> TrainedRun:
    """From the exported run file. A run that has ended is not trained again."""
    assert plan.exported is not None
    file = plan.exported.files["isocost train"]
    config = read_run_file(file).changed(seed=seed)
    run = isocost.train(config, out=file.with_name(f"{plan.shape.name}-{config.steps}"))
    assert run is not None
    return run
