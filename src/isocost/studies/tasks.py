"""A study's tasks, each a run or a timing, and the folder that holds them."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from filelock import FileLock, Timeout
from pydantic import Field

from isocost.config.run_config import Parsed, RunConfig
from isocost.config.run_file import make_run_config, run_file_tables
from isocost.files import read_stored, stored_text, write_atomically
from isocost.laws.rates.sweeps import Edge
from isocost.messages import studies as messages
from isocost.messages.files import folder_holds_other_files
from isocost.results import to_json
from isocost.studies.study_file import Cell
from isocost.training.run_folder import RunFolder, TrainedRun
from isocost.units import format_count

Role = Literal["sweep", "main", "check", "bench"]

BENCH_TABLE = "speeds.csv"
_STATE, _KIND, _VERSION = "study.json", "study", 1


# Tasks


@dataclass(frozen=True, kw_only=True)
class Task:
    """One training run, or one benchmark of a shape's speed."""

    role: Role
    config: Annotated[RunConfig, Parsed(make_run_config), Field(validation_alias="recipe")]
    gpus: int
    place: str
    """Its folder within the study's. Runs that can share a trunk have the same parent."""
    keeps_trunk: bool = False
    """Whether it leaves a checkpoint from before its cooldown, for longer runs to go on from."""
    isoflop_budget: float | None = None
    tuned: bool = True
    """False while its learning rate is a placeholder for one that a sweep has yet to find."""

    @property
    def name(self) -> str:
        return self.config.name or self.place

    @property
    def family(self) -> str:
        return self.place.rpartition("/")[0]

    def to_dict(self) -> dict[str, Any]:
        """As a job's spec stores it, with the config under the keys of a run file."""
        stored = vars(self) | {"recipe": run_file_tables(self.config)}
        del stored["config"]
        return stored

    def folder(self, study_folder: Path) -> RunFolder:
        return RunFolder(study_folder / self.place)

    def outcome(self, study_folder: Path) -> TrainedRun | None:
        return self.folder(study_folder).result() if self.tuned else None

    def has_ended(self, study_folder: Path) -> bool:
        if self.role == "bench":
            return (study_folder / self.place / BENCH_TABLE).exists()
        return self.outcome(study_folder) is not None


def run_place(config: RunConfig, corpus_id: str) -> str:
    """runs/SHAPE-TRUNK/TOKENS-RUN, where TRUNK and RUN are digests of the config and corpus."""
    trunk = f"{config.shape.name}-{config.trunk_fingerprint(corpus_id)[:10]}"
    return f"runs/{trunk}/{format_count(config.trained_tokens)}-{config.fingerprint(corpus_id)[:8]}"


def bench_place(config: RunConfig, gpu_name: str, gpus: int) -> str:
    tables = run_file_tables(config)
    keys = ("shape_name", "shape", "batch", "parallel", "engine")
    timed = json.dumps(
        {key: tables[key] for key in keys}, separators=(",", ":"), ensure_ascii=False
    )
    parts = (timed, config.phase.context, config.optimizer.name, gpu_name, gpus)
    return f"bench/{config.shape.name}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:10]}"


def families(tasks: Iterable[Task]) -> list[list[Task]]:
    """Tasks that are done one after another on the same devices, shortest first."""
    grouped: dict[tuple[str, int, bool], list[Task]] = {}
    for task in tasks:
        grouped.setdefault((task.family, task.gpus, task.role == "sweep"), []).append(task)
    return [sorted(family, key=lambda task: task.config.steps) for family in grouped.values()]


def own_tokens(tasks: Iterable[Task]) -> dict[str, int]:
    """By name: the tokens of each run that no shorter one has trained for it."""
    tokens = {}
    for family in families(tasks):
        shared_steps = 0
        for task in family:
            config = task.config
            steps = 0 if task.role == "bench" else config.steps - shared_steps
            tokens[task.name] = steps * config.phase.batch_tokens
            shared_steps = config.phase.decay_start if task.keeps_trunk else shared_steps
    return tokens


# The study's folder


@dataclass(frozen=True, kw_only=True)
class TunedLr:
    """The learning rate that a sweep chose, and those that it tried."""

    shape: str
    rate: float
    tried: tuple[float, ...]
    edge: Edge | None
    """Set where the sweep ran out of extensions with its best at that end."""


@dataclass(kw_only=True)
class StudyState:
    """What study.json keeps between launches: the proxy model and its tuned learning rates.

    Were these chosen afresh, adding a run could change the learning rate, and so every result.
    """

    tuned_on: Cell | None = None
    rates: dict[str, TunedLr] = field(default_factory=dict)
    """By the sweep's config and grid."""
    file_version: int = 1
    """The format version of study files whose defaults the runs have."""


def read_state(folder: Path) -> StudyState:
    if (folder / _STATE).exists():
        return read_stored(folder / _STATE, _KIND, _VERSION, StudyState)
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise folder_holds_other_files(str(folder))
    return StudyState()


def started_at_version(folder: Path) -> int | None:
    return read_state(folder).file_version if (folder / _STATE).exists() else None


def store_state(folder: Path, state: StudyState) -> None:
    write_if_changed(folder / _STATE, stored_text(_KIND, _VERSION, to_json(state)))


def write_if_changed(file: Path, text: str) -> bool:
    """Whether it changed. With no text, there is to be no file."""
    if (file.read_bytes() if file.exists() else b"") == text.encode():
        return False
    if text:
        write_atomically(file, text)
    else:
        file.unlink()
    return True


@contextmanager
def claimed(folder: Path, file_version: int) -> Iterator[None]:
    """Lock a folder that is new or a study's against other launches."""
    read_state(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise messages.study_already_running(str(folder)) from None
    with lock:
        store_state(folder, replace(read_state(folder), file_version=file_version))
        yield
