"""Shared by the study benchmarks: the example ladder, with changes."""

from pathlib import Path
from typing import Any

import tomli_w

import isocost
from isocost.recipes.recipe import merged
from isocost.stored import read_settings
from isocost.studies.result import StudyResult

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


def plan_beyond(folder: Path, ladder: StudyResult, settings: dict[str, Any]) -> Any:
    """The plan for REACH times the compute of the ladder's largest run, on the same machine."""
    assert ladder.fit is not None
    return isocost.plan(
        folder / "runs.csv",
        flops=REACH * ladder.fit.law.fitted_range.flops[1],
        gpu=ladder.gpu,
        profile=folder / "profile.json",
        price=ladder.price or 1,
        gpus=1,
        global_batch=settings["batch"]["sequences"],
        head_dim=settings["shape"]["head_dim"],
        qk_norm=True,
    )


def with_check(settings: dict[str, Any], plan: Any) -> dict[str, Any]:
    check = {"size": f"{plan.shape.name}x{plan.shape.ffn}", "tokens": round(plan.tokens)}
    return merged(settings, {"ladder": {"checks": [check]}})
