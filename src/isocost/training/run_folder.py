"""A run's folder: its identity, training state, checkpoints and result. Needs no PyTorch.

A checkpoint counts once its manifest is written, and only then is the one before it removed. A
crash at any point therefore leaves a checkpoint to resume from.
"""

import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from isocost.config.run_config import RunConfig
from isocost.config.run_file import run_file_text
from isocost.errors import Diagnostic, InputError
from isocost.files import read_stored, stored_text, write_atomically
from isocost.messages import training as messages
from isocost.messages.files import folder_holds_other_files
from isocost.results import Result, to_json
from isocost.runs.journal import JOURNAL_NAME, read_journal

HARMLESS_PASSES = 4
"""Up to this many epochs, repeated data is nearly as good as new (Muennighoff et al., 2023)."""

CHECKPOINT_FILE_BYTES = 2**28
"""The most tensor data in one file of a checkpoint, unless a single tensor is larger."""

_VERSION = 1
_RUN, _CONFIG, _RESULT, _MANIFEST = "run.json", "recipe.toml", "result.json", "checkpoint.json"

# The best loss is smoothed more heavily, so that a few easy batches cannot set it.
_RECENT_WEIGHT, _TREND_WEIGHT = 0.1, 0.02
_RISE_FACTOR, _RISE_NATS = 1.5, 0.5
# A spike that passes is no divergence, so the loss has to stay high for a while.
_PATIENCE_SHARE, _FEWEST_PATIENT_STEPS = 0.05, 20

RunStatus = Literal["finished", "diverged", "stopped"]


# Training state. Field names are the keys of checkpoint.json.


@dataclass(kw_only=True)
class DivergenceMonitor:
    """A fast (`recent`) and a slow (`trend`) moving average of the loss, zero before step 1.

    The loss is high when recent > max(1.5 × best_trend, best_trend + 0.5), or when it is 0.5 nats
    above the first loss. A run has diverged once it stays high for 5% of its steps.
    """

    first: float = 0.0
    recent: float = 0.0
    trend: float = 0.0
    best_trend: float = 0.0
    high_steps: int = 0

    @property
    def worse_than_untrained(self) -> bool:
        return self.recent > self.first + _RISE_NATS

    def diverged(self, losses: Iterable[float], run_steps: int) -> bool:
        """Take in the next steps' training losses."""
        for loss in losses:
            if not math.isfinite(loss):
                return True
            if not self.first:
                self.first = self.recent = self.trend = self.best_trend = loss
            self.recent += _RECENT_WEIGHT * (loss - self.recent)
            self.trend += _TREND_WEIGHT * (loss - self.trend)
            best = self.best_trend = min(self.best_trend, self.trend)
            risen = self.recent > max(_RISE_FACTOR * best, best + _RISE_NATS)
            self.high_steps = self.high_steps + 1 if risen or self.worse_than_untrained else 0
            if self.high_steps >= max(_FEWEST_PATIENT_STEPS, _PATIENCE_SHARE * run_steps):
                return True
        return False


@dataclass
class Seconds:
    """Summed over every restart of a run. A branch counts none of its trunk's."""

    steady: float = 0.0
    """Training steps, less the first few after each start."""
    startup: float = 0.0
    """Building, loading and compiling, and those first steps."""
    validation: float = 0.0
    checkpoints: float = 0.0

    @property
    def total(self) -> float:
        return self.steady + self.startup + self.validation + self.checkpoints


@dataclass(kw_only=True)
class TrainState:
    step: int = 0
    first_step: int = 0
    """Where the run left its trunk."""
    steady_steps: int = 0
    peak_memory_gb: float = 0.0
    seconds: Seconds = field(default_factory=Seconds)
    health: DivergenceMonitor = field(default_factory=DivergenceMonitor)


# The result


def repeat_warnings(tokens: int, unique_tokens: int) -> tuple[Diagnostic, ...]:
    if tokens <= HARMLESS_PASSES * unique_tokens:
        return ()
    return (messages.training_repeats_data(tokens, unique_tokens, HARMLESS_PASSES),)


@dataclass(frozen=True, kw_only=True)
class TrainedRun(Result):
    name: str
    folder: Path
    status: RunStatus
    final_loss: float | None
    """On held-out text, in nats a token. None unless the run finished."""
    params: int
    active_params: int | None = None
    """Those that a token meets in a mixture. None for a dense model."""
    steps: int
    tokens: int
    """All that the model has seen, its trunk's included."""
    own_tokens: int
    """Those trained in this folder."""
    unique_tokens: int
    """Different tokens that it could draw on."""
    tokens_per_s: float | None
    """Steady training alone. None for a run too short to have any."""
    mfu: float | None
    peak_memory_gb: float
    seconds: Seconds
    hardware: str

    @property
    def training_seconds(self) -> float | None:
        """This folder's steps at the steady throughput."""
        return self.own_tokens / self.tokens_per_s if self.tokens_per_s else None


# The folder


@dataclass(frozen=True, kw_only=True)
class RunIdentity:
    fingerprint: str
    trunk_fingerprint: str
    decay_start: int
    settings: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Written last: a checkpoint without one is incomplete."""

    tally: TrainState
    """The training state, under its key in checkpoint.json."""
    kept: bool
    file_bytes: dict[str, int]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @property
    def step(self) -> int:
        return self.manifest.tally.step

    def check_complete(self) -> None:
        if _file_bytes(self.folder) != self.manifest.file_bytes:
            raise messages.checkpoint_incomplete(str(self.folder))


def _file_bytes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.glob("*.safetensors")}


def _identity(config: RunConfig, corpus_id: str) -> RunIdentity:
    return RunIdentity(
        fingerprint=config.fingerprint(corpus_id),
        trunk_fingerprint=config.trunk_fingerprint(corpus_id),
        decay_start=config.phase.decay_start,
        settings=_flat(config.learning_settings() | {"corpus": corpus_id}),
    )


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= _flat(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat


def _differences(there: RunIdentity, here: RunIdentity, *ignored: str) -> list[messages.Difference]:
    names = sorted((there.settings.keys() | here.settings.keys()) - set(ignored))
    pairs = ((name, there.settings.get(name), here.settings.get(name)) for name in names)
    return [(name, a, b) for name, a, b in pairs if a != b]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def _stored_identity(self) -> RunIdentity:
        return read_stored(self.path / _RUN, "run", _VERSION, RunIdentity)

    def _check_owner(self, identity: RunIdentity) -> None:
        if (self.path / _RUN).exists():
            stored = self._stored_identity()
            if stored.fingerprint != identity.fingerprint:
                raise messages.run_folder_holds_another_run(
                    str(self.path), _differences(stored, identity)
                )
        elif self.path.is_file() or any(self.path.glob("[!.]*")):
            raise folder_holds_other_files(str(self.path))

    @contextmanager
    def claimed(self, config: RunConfig, corpus_id: str) -> Iterator[None]:
        """Lock the folder, which must be empty or hold this same run."""
        identity = _identity(config, corpus_id)
        self._check_owner(identity)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise messages.run_folder_locked(str(self.path)) from None
        with lock:
            self._check_owner(identity)
            is_new = not (self.path / _RUN).exists()
            if is_new:
                write_atomically(self.path / _RUN, stored_text("run", _VERSION, asdict(identity)))
            if not (self.path / _RESULT).exists():
                write_atomically(self.path / _CONFIG, run_file_text(config))
            try:
                yield
            except InputError:
                if is_new:
                    self._release_if_unused()
                raise

    def _release_if_unused(self) -> None:
        """A run refused before its first step must not keep the corrected config out."""
        if not ((self.path / JOURNAL_NAME).exists() and read_journal(self.path).entries):
            for name in (JOURNAL_NAME, _CONFIG, _RUN):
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

    def commit_checkpoint(self, state: TrainState, *, kept: bool) -> None:
        """Make the files just written count, and only then drop the checkpoint before them."""
        folder = self.checkpoint_folder(state.step)
        manifest = Manifest(tally=state, kept=kept, file_bytes=_file_bytes(folder))
        write_atomically(folder / _MANIFEST, stored_text("checkpoint", _VERSION, asdict(manifest)))
        self.prune()

    def prune(self, *, keep_latest: bool = True) -> None:
        """Remove incomplete checkpoints, and those neither kept nor needed to resume."""
        complete = self.checkpoints()
        wanted = [each for each in complete if each.manifest.kept]
        if keep_latest:
            wanted += complete[-1:]
        for folder in set(self._checkpoint_folders()) - {each.folder for each in wanted}:
            (folder / _MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(folder)

    def branch_point(self, config: RunConfig, corpus_id: str) -> Checkpoint:
        """This trunk's last kept checkpoint that `config` would itself have passed through."""
        trunk, branch = self._stored_identity(), _identity(config, corpus_id)
        if trunk.trunk_fingerprint != branch.trunk_fingerprint:
            differences = _differences(
                trunk, branch, "steps", "schedule.cooldown", "schedule.floor"
            )
            raise messages.trunk_config_differs(str(self.path), differences)
        limit = min(trunk.decay_start, branch.decay_start)
        usable = [each for each in self.checkpoints() if each.manifest.kept and each.step <= limit]
        if not usable:
            raise messages.trunk_lacks_checkpoint(str(self.path), limit)
        return usable[-1]
