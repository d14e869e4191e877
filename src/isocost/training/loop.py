"""The training loop: steps, validation, the journal and checkpoints, from any checkpoint.

Checkpoints are PyTorch distributed checkpoints in safetensors, whose headers say where each shard
belongs. There is no pickle, so loading runs no code, and any layout can load what another saved.
"""

import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import (
    HuggingFaceStorageReader,
    HuggingFaceStorageWriter,
)
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from isocost.config.run_config import RunConfig
from isocost.config.run_file import run_file_tables
from isocost.errors import InputError
from isocost.files import FilePath
from isocost.messages import training as messages
from isocost.runs.journal import JournalEntry, JournalHeader, Status, append_entry, start_journal
from isocost.training.bench import ExecutionView, run_mfu
from isocost.training.corpus import Batches, Corpus, open_corpus
from isocost.training.parallel_dims import device_name, init_parallel_dims, peak_memory_gb
from isocost.training.parallelize import check_trainable
from isocost.training.run_folder import (
    CHECKPOINT_FILE_BYTES,
    Checkpoint,
    RunFolder,
    RunStatus,
    TrainedRun,
    TrainState,
    repeat_warnings,
)
from isocost.training.trainer import Trainer, explaining_memory, resolve_here, versions

Watcher = Callable[[JournalEntry], bool | None]
"""Sees each line of the journal, on rank 0. Returning True saves and stops."""

_MOST_VALIDATIONS = 50
# A validated token costs a third of a trained one, so this keeps validation near 5% of a run.
_VALIDATED_PER_TRAINED_TOKEN = 0.15


@contextmanager
def deferring_signals() -> Iterator[Callable[[], bool]]:
    """Yields a test for SIGTERM or Ctrl-C, which take their usual effect when the block ends."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    earlier = {
        number: handler
        for number, handler in handlers.items()
        if in_main_thread and handler not in (None, signal.SIG_IGN)
    }

    def hold(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    for number in earlier:
        signal.signal(number, hold)
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])


@contextmanager
def _checkpoint_errors(folder: Path, refusal: Callable[[str, str], InputError]) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise refusal(str(folder), str(getattr(cause, "strerror", None) or cause)) from error


def _file_numbers(items: Sequence[WriteItem]) -> dict[str, int]:
    """Which of a process's files each of its shards goes in."""
    numbers, number, filled = {}, 1, 0
    for item in items:
        shard = item.tensor_data
        assert shard is not None
        size = shard.chunk.sizes.numel() * shard.properties.dtype.itemsize
        if filled and filled + size > CHECKPOINT_FILE_BYTES:
            number, filled = number + 1, 0
        numbers[item.index.fqn], filled = number, filled + size
    return numbers


class _SmallFilesWriter(HuggingFaceStorageWriter):
    """PyTorch builds each file in host memory, three times over, so a process writes many."""

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        plans = super().prepare_global_plan(plans)
        for plan in plans:
            plan.storage_data["fqn_to_index_mapping"] = _file_numbers(plan.items)
        return plans


def _save_checkpoint(trainer: Trainer, folder: Path) -> None:
    writer = _SmallFilesWriter(str(folder), save_distributed=True)
    with _checkpoint_errors(folder, messages.checkpoint_write_failed):
        no_dist = trainer.parallel_dims.world_size == 1
        save(trainer.state_dict(), storage_writer=writer, no_dist=no_dist)


def _load_checkpoint(trainer: Trainer, folder: Path) -> None:
    """Fill the weights and optimizer state in place."""
    reader = HuggingFaceStorageReader(str(folder))
    with _checkpoint_errors(folder, messages.checkpoint_read_failed):
        no_dist = trainer.parallel_dims.world_size == 1
        load(trainer.state_dict(), storage_reader=reader, no_dist=no_dist)


@dataclass(kw_only=True)
class TrainLoop:
    config: RunConfig
    trainer: Trainer
    batches: Batches
    folder: RunFolder
    state: TrainState
    keep_steps: Collection[int]
    keep_weights: bool
    watch: Watcher
    signalled: Callable[[], bool]

    def __post_init__(self) -> None:
        self._parallel_dims = self.trainer.parallel_dims
        self._held_out = self.batches.validation()
        affordable = _VALIDATED_PER_TRAINED_TOKEN * self.config.trained_tokens / self._held_out.size
        usual = math.ceil(self.config.steps / max(1, min(_MOST_VALIDATIONS, int(affordable))))
        self._validate_every = self.config.records.validate_every or usual
        self._steady_from = self.state.step + self.trainer.unsteady_steps
        self._saved_at = time.monotonic()

    def run(self) -> tuple[RunStatus, float | None]:
        """Train until the run finishes, diverges or stops. Returns which, and any final loss."""
        config, state = self.config, self.state
        while True:
            losses, tokens_per_s = self._train_until(self._next_sync_step())
            ended = state.step == config.steps
            diverged = state.health.diverged(losses, config.steps)
            # A run can be too short for a blow-up to outlast the patience for spikes.
            if diverged or (ended and state.health.worse_than_untrained):
                self._log(losses, tokens_per_s, None, "diverged")
                return "diverged", None
            if ended:
                return self._finish(losses, tokens_per_s)
            due = state.step % self._validate_every == 0
            asked = self._log(losses, tokens_per_s, self._validate() if due else None, "running")
            stop = asked or self._parallel_dims.all_reduce_max(self.signalled())
            minutes = self._parallel_dims.all_reduce_max(time.monotonic() - self._saved_at) / 60
            overdue = minutes >= config.records.checkpoint_minutes
            if stop or overdue or state.step in self.keep_steps:
                self._save()
            if stop:
                return "stopped", None

    def _finish(
        self, losses: list[float], tokens_per_s: float | None
    ) -> tuple[RunStatus, float | None]:
        wanted = self.keep_weights or self.state.step in self.keep_steps
        if wanted and losses:
            self._save()
        loss = self._validate()
        if not math.isfinite(loss):
            self._log(losses, tokens_per_s, loss, "diverged")
            return "diverged", None
        self._log(losses, tokens_per_s, loss, "finished")
        return "finished", loss

    def _next_sync_step(self) -> int:
        """The next step after which the host waits for the device."""
        step = self.state.step
        periods = (self.config.records.log_every, self._validate_every)
        multiples = [step - step % period + period for period in periods]
        pauses = (*multiples, *self.keep_steps, self._steady_from)
        return min(self.config.steps, *(pause for pause in pauses if pause > step))

    def _train_until(self, pause: int) -> tuple[list[float], float | None]:
        """Each step's loss, and tokens a second if these steps were steady."""
        parallel_dims, state = self._parallel_dims, self.state
        started, pending = time.perf_counter(), []
        for step in range(state.step, pause):
            rows = self.batches.training(step, parallel_dims.dp_rank, parallel_dims.dp)
            pending.append(self.trainer.step(rows, self.config.phase.lr_factor(step)))
            if parallel_dims.all_reduce_max(self.signalled()):
                break
        if not pending:
            return [], None
        losses = self.trainer.read_losses(pending)
        seconds = time.perf_counter() - started
        state.step += len(losses)
        if state.step <= self._steady_from:
            state.seconds.startup += seconds
            return losses, None
        state.seconds.steady += seconds
        state.steady_steps += len(losses)
        return losses, len(losses) * self.config.phase.batch_tokens / seconds

    def _validate(self) -> float:
        started = time.perf_counter()
        loss = self.trainer.validate(self._held_out)
        self.state.seconds.validation += time.perf_counter() - started
        return loss

    def _log(
        self,
        losses: list[float],
        tokens_per_s: float | None,
        val_loss: float | None,
        status: Status,
    ) -> bool:
        """Write a line of the journal, and return whether the watcher asks to stop."""
        config, state = self.config, self.state
        state.peak_memory_gb = max(state.peak_memory_gb, peak_memory_gb(self._parallel_dims))
        balancer = self.trainer.balancer
        entry = JournalEntry(
            step=state.step,
            tokens=state.step * config.phase.batch_tokens,
            train_loss=sum(losses) / len(losses) if losses else None,
            val_loss=val_loss,
            lr=config.optimizer.lr * config.phase.lr_factor(state.step - 1),
            tokens_per_s=tokens_per_s,
            mfu=tokens_per_s and run_mfu(config, device_name(self._parallel_dims), tokens_per_s),
            peak_memory_gb=state.peak_memory_gb,
            seconds=state.seconds.total,
            status=status,
            **(balancer.read_balance() if balancer else {}),
        )

        def write() -> bool:
            try:
                append_entry(self.folder.path, entry)
            except OSError as error:
                raise messages.journal_write_failed(
                    str(self.folder.path), error.strerror
                ) from error
            return bool(self.watch(entry))

        return self._parallel_dims.on_leader(write)

    def _save(self) -> None:
        started, parallel_dims, state = time.perf_counter(), self._parallel_dims, self.state
        target = self.folder.checkpoint_folder(state.step)
        _save_checkpoint(self.trainer, target)
        state.seconds.checkpoints += time.perf_counter() - started
        kept = state.step in self.keep_steps
        parallel_dims.on_leader(lambda: self.folder.commit_checkpoint(state, kept=kept))
        self._saved_at = time.monotonic()


def train_run(
    config: RunConfig,
    out: FilePath,
    *,
    watch: Watcher = lambda _: None,
    keep_steps: Collection[int] = (),
    keep_weights: bool = True,
    trunk: FilePath | None = None,
) -> TrainedRun | None:
    """Returns on rank 0, and None on the others. A run that has ended is not rerun.

    `keep_steps` get checkpoints that stay, for other runs to branch from. A run with a `trunk`
    starts from the last of those that comes before either run decays, and ends exactly as it
    would have on its own. Without `keep_weights`, the final checkpoint is not written.
    """
    started = time.perf_counter()
    check_trainable(config)
    corpus = open_corpus(config.data.corpus)
    batches = Batches(corpus, config)
    parallel_dims = init_parallel_dims(config)
    resolved = resolve_here(config, parallel_dims)
    execution = ExecutionView.of(resolved, device_name(parallel_dims))
    folder = RunFolder(Path(out).expanduser())
    with deferring_signals() as signalled, ExitStack() as held:
        parallel_dims.on_leader(lambda: held.enter_context(folder.claimed(config, corpus.id)))
        if ended := parallel_dims.on_leader(folder.result):
            return replace(ended, folder=folder.path) if parallel_dims.is_leader else None
        origin, state = parallel_dims.on_leader(lambda: _origin(folder, trunk, config, corpus))
        header = _header(config, folder, batches, execution, corpus, state)
        parallel_dims.on_leader(lambda: start_journal(folder.path, header))
        with explaining_memory(resolved, parallel_dims, "batch.micro_sequences"):
            trainer = Trainer(resolved, parallel_dims)
            if origin:
                _load_checkpoint(trainer, origin.folder)
            state.seconds.startup += time.perf_counter() - started
            status, loss = TrainLoop(
                config=resolved,
                trainer=trainer,
                batches=batches,
                folder=folder,
                state=state,
                keep_steps=keep_steps,
                keep_weights=keep_weights,
                watch=watch,
                signalled=signalled,
            ).run()
        run = _outcome(resolved, header, folder, execution, state, status, loss)
        if status != "stopped":
            parallel_dims.on_leader(lambda: folder.store_result(run))
            parallel_dims.on_leader(lambda: folder.prune(keep_latest=keep_weights))
        elif parallel_dims.is_leader and signalled():
            print(
                messages.training_stopped(run.name, run.tokens, run.steps),
                file=sys.stderr,
                flush=True,
            )
    return run if parallel_dims.is_leader else None


def _origin(
    folder: RunFolder, trunk: FilePath | None, config: RunConfig, corpus: Corpus
) -> tuple[Checkpoint | None, TrainState]:
    """The checkpoint to start from, and the training state that goes with it."""
    folder.prune()
    if own := folder.checkpoints():
        origin, state = own[-1], own[-1].manifest.tally
    elif trunk is not None:
        origin = RunFolder(Path(trunk).expanduser()).branch_point(config, corpus.id)
        state = TrainState(
            step=origin.step, first_step=origin.step, health=origin.manifest.tally.health
        )
    else:
        return None, TrainState()
    origin.check_complete()
    return origin, state


def _header(
    config: RunConfig,
    folder: RunFolder,
    batches: Batches,
    execution: ExecutionView,
    corpus: Corpus,
    state: TrainState,
) -> JournalHeader:
    return JournalHeader(
        run=config.name or folder.path.resolve().name,
        shape_name=config.shape_label,
        shape=config.shape,
        seed=config.seed,
        context=config.phase.context,
        lr=config.optimizer.lr,
        batch_tokens=config.phase.batch_tokens,
        planned_tokens=config.trained_tokens,
        unique_tokens=batches.unique_tokens,
        versions=versions(),
        details={
            "fingerprint": config.fingerprint(corpus.id),
            "corpus": corpus.id,
            "optimizer": config.optimizer.name,
            "schedule": config.phase.schedule.kind,
            "first_step": state.first_step,
            **asdict(execution),
            **run_file_tables(config)["parallel"],
        },
    )


def _outcome(
    config: RunConfig,
    header: JournalHeader,
    folder: RunFolder,
    execution: ExecutionView,
    state: TrainState,
    status: RunStatus,
    loss: float | None,
) -> TrainedRun:
    steady_tokens = state.steady_steps * config.phase.batch_tokens
    tokens_per_s = steady_tokens / state.seconds.steady if steady_tokens else None
    tokens = state.step * config.phase.batch_tokens
    unique_tokens = header.unique_tokens or tokens
    return TrainedRun(
        name=header.run,
        folder=folder.path,
        status=status,
        final_loss=loss,
        params=config.shape.total_params,
        active_params=config.shape.active_params if config.shape.experts > 1 else None,
        steps=state.step,
        tokens=tokens,
        own_tokens=(state.step - state.first_step) * config.phase.batch_tokens,
        unique_tokens=unique_tokens,
        tokens_per_s=tokens_per_s,
        mfu=tokens_per_s and run_mfu(config, execution.device_name, tokens_per_s),
        peak_memory_gb=state.peak_memory_gb,
        seconds=state.seconds,
        hardware=execution.describe(),
        warnings=repeat_warnings(tokens, unique_tokens),
    )
