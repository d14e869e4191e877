"""One sitting of a run: steps, validations, journal lines and checkpoints, until it ends."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from isocost.errors import InputError
from isocost.recipes.recipe import Recipe
from isocost.recipes.schedule import rate_factor
from isocost.runs.journal import JournalEntry, Status, append_entry
from isocost.training.batches import Batches
from isocost.training.checkpoints import save_state
from isocost.training.devices import peak_memory_gb
from isocost.training.folder import RunFolder
from isocost.training.outcome import RunStatus
from isocost.training.tally import Tally
from isocost.training.trainer import Trainer

Watcher = Callable[[JournalEntry], bool | None]
"""Sees each line of the journal, on the leading process. Returning True saves and stops."""

_MOST_VALIDATIONS = 50
# A validated token costs a third of a trained one, so this keeps validation near 5% of a run.
_VALIDATED_PER_TRAINED_TOKEN = 0.15


@dataclass(kw_only=True)
class Sitting:
    recipe: Recipe
    trainer: Trainer
    batches: Batches
    folder: RunFolder
    tally: Tally
    keep_steps: Collection[int]
    keep_weights: bool
    watch: Watcher
    signalled: Callable[[], bool]

    def __post_init__(self) -> None:
        self._world = self.trainer.world
        self._held_out = self.batches.validation()
        affordable = _VALIDATED_PER_TRAINED_TOKEN * self.recipe.trained_tokens / self._held_out.size
        usual = math.ceil(self.recipe.steps / max(1, min(_MOST_VALIDATIONS, int(affordable))))
        self._validate_every = self.recipe.records.validate_every or usual
        self._steady_from = self.tally.step + self.trainer.unsteady_steps
        self._saved_at = time.monotonic()

    def run(self) -> tuple[RunStatus, float | None]:
        """How the sitting ended, and the final loss if the run is finished."""
        recipe, tally = self.recipe, self.tally
        while True:
            losses, tokens_per_s = self._train_until(self._next_pause())
            ended = tally.step == recipe.steps
            diverged = tally.health.diverged(losses, recipe.steps)
            # A run can be too short for a blow-up to outlast the patience for spikes.
            if diverged or (ended and tally.health.worse_than_untrained):
                self._log(losses, tokens_per_s, None, "diverged")
                return "diverged", None
            if ended:
                return self._finish(losses, tokens_per_s)
            due = tally.step % self._validate_every == 0
            asked = self._log(losses, tokens_per_s, self._validate() if due else None, "running")
            stop = asked or self._world.largest(self.signalled())
            minutes = self._world.largest(time.monotonic() - self._saved_at) / 60
            overdue = minutes >= recipe.records.checkpoint_minutes
            if stop or overdue or tally.step in self.keep_steps:
                self._save()
            if stop:
                return "stopped", None

    def _finish(
        self, losses: list[float], tokens_per_s: float | None
    ) -> tuple[RunStatus, float | None]:
        wanted = self.keep_weights or self.tally.step in self.keep_steps
        if wanted and losses:
            self._save()
        loss = self._validate()
        if not math.isfinite(loss):
            self._log(losses, tokens_per_s, loss, "diverged")
            return "diverged", None
        self._log(losses, tokens_per_s, loss, "finished")
        return "finished", loss

    def _next_pause(self) -> int:
        """The next step after which the host waits for the device."""
        step = self.tally.step
        periods = (self.recipe.records.log_every, self._validate_every)
        multiples = [step - step % period + period for period in periods]
        pauses = (*multiples, *self.keep_steps, self._steady_from)
        return min(self.recipe.steps, *(pause for pause in pauses if pause > step))

    def _train_until(self, pause: int) -> tuple[list[float], float | None]:
        """Each step's loss, and tokens a second if these steps were steady."""
        world, tally = self._world, self.tally
        started, pending = time.perf_counter(), []
        for step in range(tally.step, pause):
            rows = self.batches.training(step, world.replica, world.replicas)
            pending.append(self.trainer.step(rows, rate_factor(self.recipe, step)))
            if world.largest(self.signalled()):
                break
        if not pending:
            return [], None
        losses = self.trainer.read_losses(pending)
        seconds = time.perf_counter() - started
        tally.step += len(losses)
        if tally.step <= self._steady_from:
            tally.seconds.startup += seconds
            return losses, None
        tally.seconds.steady += seconds
        tally.steady_steps += len(losses)
        return losses, len(losses) * self.recipe.batch_tokens / seconds

    def _validate(self) -> float:
        started = time.perf_counter()
        loss = self.trainer.validate(self._held_out)
        self.tally.seconds.validation += time.perf_counter() - started
        return loss

    def _log(
        self,
        losses: list[float],
        tokens_per_s: float | None,
        val_loss: float | None,
        status: Status,
    ) -> bool:
        """Write a line of the journal, and return whether the watcher asks to stop."""
        recipe, tally = self.recipe, self.tally
        tally.peak_memory_gb = max(tally.peak_memory_gb, peak_memory_gb(self._world))
        entry = JournalEntry(
            step=tally.step,
            tokens=tally.step * recipe.batch_tokens,
            train_loss=sum(losses) / len(losses) if losses else None,
            val_loss=val_loss,
            lr=recipe.optimizer.lr * rate_factor(recipe, tally.step - 1),
            tokens_per_s=tokens_per_s,
            mfu=tokens_per_s and self.trainer.execution.mfu(recipe, tokens_per_s),
            peak_memory_gb=tally.peak_memory_gb,
            seconds=tally.seconds.total,
            status=status,
        )

        def write() -> bool:
            try:
                append_entry(self.folder.path, entry)
            except OSError as error:
                raise InputError(
                    f"Cannot write the journal in {self.folder.path}: {error.strerror}. "
                    "Fix that, and the same command will resume."
                ) from error
            return bool(self.watch(entry))

        return self._world.on_leader(write)

    def _save(self) -> None:
        started, world, tally = time.perf_counter(), self._world, self.tally
        target = self.folder.checkpoint_folder(tally.step)
        save_state(self.trainer.updater.state(), target, alone=world.size == 1)
        tally.seconds.checkpoints += time.perf_counter() - started
        kept = tally.step in self.keep_steps
        world.on_leader(lambda: self.folder.commit_checkpoint(tally, kept=kept))
        self._saved_at = time.monotonic()
