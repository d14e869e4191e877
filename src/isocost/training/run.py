"""Train a recipe in a folder: from the start, from its last checkpoint, or from a trunk."""

import sys
import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from isocost.files import FilePath
from isocost.recipes.recipe import Recipe
from isocost.runs.journal import JournalHeader, start_journal
from isocost.training.batches import Batches
from isocost.training.checkpoints import load_state
from isocost.training.corpus import Corpus, open_corpus
from isocost.training.devices import explaining_memory, plan_execution, versions
from isocost.training.execution import Execution
from isocost.training.folder import Checkpoint, RunFolder
from isocost.training.loop import Sitting, Watcher
from isocost.training.outcome import RunStatus, TrainedRun, repeat_warnings
from isocost.training.sharding import check_trainable
from isocost.training.signals import deferring_signals
from isocost.training.tally import Tally
from isocost.training.trainer import Trainer
from isocost.training.world import join_world


def train_run(
    recipe: Recipe,
    out: FilePath,
    *,
    watch: Watcher = lambda _: None,
    keep_steps: Collection[int] = (),
    keep_weights: bool = True,
    trunk: FilePath | None = None,
) -> TrainedRun | None:
    """Returns on the leading process, and None on the others. A run that has ended is not rerun.

    `keep_steps` get checkpoints that stay, for other runs to branch from. A run with a `trunk`
    starts from the last of those that comes before either run decays, and ends exactly as it
    would have on its own. Without `keep_weights`, the final checkpoint is not written.
    """
    started = time.perf_counter()
    check_trainable(recipe)
    corpus = open_corpus(recipe.data.corpus)
    batches = Batches(corpus, recipe)
    world = join_world(recipe)
    execution = plan_execution(recipe, world)
    folder = RunFolder(Path(out).expanduser())
    with deferring_signals() as signalled, ExitStack() as held:
        world.on_leader(lambda: held.enter_context(folder.claimed(recipe, corpus.id)))
        if ended := world.on_leader(folder.result):
            return replace(ended, folder=folder.path) if world.leads else None
        origin, tally = world.on_leader(lambda: _origin(folder, trunk, recipe, corpus))
        header = _header(recipe, folder, batches, execution, corpus, tally)
        world.on_leader(lambda: start_journal(folder.path, header))
        with explaining_memory(recipe, execution, "batch.micro_sequences"):
            trainer = Trainer(recipe, world, execution)
            if origin:
                load_state(trainer.updater.state(), origin.folder, alone=world.size == 1)
            tally.seconds.startup += time.perf_counter() - started
            status, loss = Sitting(
                recipe=recipe,
                trainer=trainer,
                batches=batches,
                folder=folder,
                tally=tally,
                keep_steps=keep_steps,
                keep_weights=keep_weights,
                watch=watch,
                signalled=signalled,
            ).run()
        run = _outcome(recipe, header, folder, execution, tally, status, loss)
        if status != "stopped":
            world.on_leader(lambda: folder.store_result(run))
            world.on_leader(lambda: folder.prune(keep_latest=keep_weights))
        elif world.leads and signalled():
            print(run.summary().headline, file=sys.stderr, flush=True)
    return run if world.leads else None


def _origin(
    folder: RunFolder, trunk: FilePath | None, recipe: Recipe, corpus: Corpus
) -> tuple[Checkpoint | None, Tally]:
    """The checkpoint to start from, and the tally that goes with it."""
    folder.prune()
    if own := folder.checkpoints():
        origin, tally = own[-1], own[-1].manifest.tally
    elif trunk is not None:
        origin = RunFolder(Path(trunk).expanduser()).branch_point(recipe, corpus.id)
        tally = Tally(step=origin.step, first_step=origin.step, health=origin.manifest.tally.health)
    else:
        return None, Tally()
    origin.check_whole()
    return origin, tally


def _header(
    recipe: Recipe,
    folder: RunFolder,
    batches: Batches,
    execution: Execution,
    corpus: Corpus,
    tally: Tally,
) -> JournalHeader:
    return JournalHeader(
        run=recipe.name or folder.path.resolve().name,
        shape_name=recipe.shape_label,
        shape=recipe.shape,
        seed=recipe.seed,
        context=recipe.data.context,
        lr=recipe.optimizer.lr,
        batch_tokens=recipe.batch_tokens,
        planned_tokens=recipe.trained_tokens,
        unique_tokens=batches.unique_tokens,
        versions=versions(),
        details={
            "fingerprint": recipe.fingerprint(corpus.id),
            "corpus": corpus.id,
            "optimizer": recipe.optimizer.name,
            "schedule": recipe.schedule.kind,
            "first_step": tally.first_step,
            **asdict(execution),
            **recipe.parallel.model_dump(),
        },
    )


def _outcome(
    recipe: Recipe,
    header: JournalHeader,
    folder: RunFolder,
    execution: Execution,
    tally: Tally,
    status: RunStatus,
    loss: float | None,
) -> TrainedRun:
    steady_tokens = tally.steady_steps * recipe.batch_tokens
    tokens_per_s = steady_tokens / tally.seconds.steady if steady_tokens else None
    tokens = tally.step * recipe.batch_tokens
    unique_tokens = header.unique_tokens or tokens
    return TrainedRun(
        name=header.run,
        folder=folder.path,
        status=status,
        final_loss=loss,
        params=recipe.shape.total_params,
        steps=tally.step,
        tokens=tokens,
        own_tokens=(tally.step - tally.first_step) * recipe.batch_tokens,
        unique_tokens=unique_tokens,
        tokens_per_s=tokens_per_s,
        mfu=tokens_per_s and execution.mfu(recipe, tokens_per_s),
        peak_memory_gb=tally.peak_memory_gb,
        seconds=tally.seconds,
        hardware=execution.describe(),
        warnings=repeat_warnings(tokens, unique_tokens),
    )
