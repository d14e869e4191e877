"""A run's folder: whose it is, its checkpoints and its result. Needs no PyTorch."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from isocost.errors import InputError
from isocost.files import write_atomically
from isocost.recipes.recipe import Recipe
from isocost.recipes.toml import recipe_toml
from isocost.results import to_json
from isocost.runs.journal import JOURNAL_NAME, read_journal
from isocost.stored import read_stored, stored_text
from isocost.training.outcome import TrainedRun
from isocost.training.tally import Tally

_VERSION = 1
_RUN, _RECIPE, _RESULT, _MANIFEST = "run.json", "recipe.toml", "result.json", "checkpoint.json"


@dataclass(frozen=True, kw_only=True)
class RunIdentity:
    fingerprint: str
    trunk_fingerprint: str
    decay_start: int
    settings: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Written last: a checkpoint without one is incomplete."""

    tally: Tally
    kept: bool
    file_bytes: dict[str, int]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @property
    def step(self) -> int:
        return self.manifest.tally.step

    def check_whole(self) -> None:
        if _file_bytes(self.folder) != self.manifest.file_bytes:
            raise InputError(
                f"{self.folder} lacks files or has some cut short. Restore it, or remove it to "
                "resume from further back."
            )


def _file_bytes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.glob("*.safetensors")}


def _identity(recipe: Recipe, corpus_id: str) -> RunIdentity:
    return RunIdentity(
        fingerprint=recipe.fingerprint(corpus_id),
        trunk_fingerprint=recipe.trunk_fingerprint(corpus_id),
        decay_start=recipe.decay_start,
        settings=_flat(recipe.learning_settings() | {"corpus": corpus_id}),
    )


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= _flat(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat


def _differences(there: RunIdentity, here: RunIdentity, *unimportant: str) -> str:
    names = sorted((there.settings.keys() | here.settings.keys()) - set(unimportant))
    pairs = ((name, there.settings.get(name), here.settings.get(name)) for name in names)
    return "; ".join([f"{name} is {a} there and {b} here" for name, a, b in pairs if a != b][:4])


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def _stored_identity(self) -> RunIdentity:
        return read_stored(self.path / _RUN, "run", _VERSION, RunIdentity)

    def _check_owner(self, identity: RunIdentity) -> None:
        if (self.path / _RUN).exists():
            stored = self._stored_identity()
            if stored.fingerprint != identity.fingerprint:
                raise InputError(
                    f"{self.path} holds a different run: {_differences(stored, identity)}. "
                    "Name another folder with --out."
                )
        elif self.path.is_file() or any(self.path.glob("[!.]*")):
            raise InputError(f"{self.path} holds other files. Name a new folder with --out.")

    @contextmanager
    def claimed(self, recipe: Recipe, corpus_id: str) -> Iterator[None]:
        """The folder is empty or this run's, and no other process is using it."""
        identity = _identity(recipe, corpus_id)
        self._check_owner(identity)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Wait for it, or stop it. If these "
                "processes should share one run, start them with torchrun."
            ) from None
        with lock:
            self._check_owner(identity)
            is_new = not (self.path / _RUN).exists()
            if is_new:
                write_atomically(self.path / _RUN, stored_text("run", _VERSION, asdict(identity)))
            if not (self.path / _RESULT).exists():
                write_atomically(self.path / _RECIPE, recipe_toml(recipe))
            try:
                yield
            except InputError:
                if is_new:
                    self._release_if_unused()
                raise

    def _release_if_unused(self) -> None:
        """A run refused before its first step must not keep the mended recipe out."""
        if not ((self.path / JOURNAL_NAME).exists() and read_journal(self.path).entries):
            for name in (JOURNAL_NAME, _RECIPE, _RUN):
                (self.path / name).unlink(missing_ok=True)

    def result(self) -> TrainedRun | None:
        """Of a run that has finished or diverged."""
        file = self.path / _RESULT
        return read_stored(file, "run-result", _VERSION, TrainedRun) if file.exists() else None

    def store_result(self, run: TrainedRun) -> None:
        write_atomically(self.path / _RESULT, stored_text("run-result", _VERSION, to_json(run)))

    def checkpoint_folder(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:09}"

    def _checkpoint_folders(self) -> list[Path]:
        return sorted(self.path.glob("checkpoints/step-*"))

    def checkpoints(self) -> list[Checkpoint]:
        """The complete ones, oldest first."""
        return [
            Checkpoint(folder, read_stored(folder / _MANIFEST, "checkpoint", _VERSION, Manifest))
            for folder in self._checkpoint_folders()
            if (folder / _MANIFEST).exists()
        ]

    def commit_checkpoint(self, tally: Tally, *, kept: bool) -> None:
        """Make the files just written count, and only then drop the checkpoint before them."""
        folder = self.checkpoint_folder(tally.step)
        manifest = Manifest(tally=tally, kept=kept, file_bytes=_file_bytes(folder))
        write_atomically(folder / _MANIFEST, stored_text("checkpoint", _VERSION, asdict(manifest)))
        self.prune()

    def prune(self, *, keep_latest: bool = True) -> None:
        """Remove incomplete checkpoints, and those neither kept nor needed to resume."""
        complete = self.checkpoints()
        wanted = [each for each in complete if each.manifest.kept] + complete[-1:] * keep_latest
        for folder in set(self._checkpoint_folders()) - {each.folder for each in wanted}:
            (folder / _MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(folder)

    def branch_point(self, recipe: Recipe, corpus_id: str) -> Checkpoint:
        """This trunk's last kept checkpoint that `recipe` would itself have passed through."""
        trunk, branch = self._stored_identity(), _identity(recipe, corpus_id)
        if trunk.trunk_fingerprint != branch.trunk_fingerprint:
            differences = _differences(
                trunk, branch, "steps", "schedule.cooldown", "schedule.floor"
            )
            raise InputError(f"Cannot branch from {self.path}: {differences}. Make them equal.")
        limit = min(trunk.decay_start, branch.decay_start)
        usable = [each for each in self.checkpoints() if each.manifest.kept and each.step <= limit]
        if not usable:
            raise InputError(
                f"{self.path} kept no checkpoint at or before step {limit:,}, where the runs "
                "part. Train the trunk with --keep-for, or train this run on its own."
            )
        return usable[-1]
