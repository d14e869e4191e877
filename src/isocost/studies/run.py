"""A study from its file to its result, or only as far as its price."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from isocost.errors import Diagnostic, InputError
from isocost.messages import studies as messages
from isocost.studies.design import TaskList, make_task_list, study_groups
from isocost.studies.launch.scheduler import Launcher, Ledger, LocalLauncher, Scheduler, past_ledger
from isocost.studies.launch.slurm import SlurmLauncher
from isocost.studies.machine import Machine, summed
from isocost.studies.recipe import study_recipe
from isocost.studies.result import RunTotals, StudyResult, StudyRun, StudyStatus, TaskStatus
from isocost.studies.study_file import Study
from isocost.studies.tables import LAW, PROFILE, REPORT, check_forecasts, write_tables
from isocost.studies.tasks import StudyState, Task, own_tokens, read_state, store_state
from isocost.training.run_folder import HARMLESS_PASSES


def price_study(study: Study, machine: Machine, folder: Path | None) -> StudyResult:
    """Writes nothing. With a folder, what has ended there is taken into account."""
    state = read_state(folder) if folder else StudyState()
    task_list = make_task_list(study, machine, study_groups(study, machine, state), state, folder)
    return _result(study, machine, task_list, folder, past_ledger(folder, study.settings.budget))


def run_study(
    study: Study, machine: Machine, folder: Path
) -> tuple[StudyResult, TaskList, dict[str, Path]]:
    """Do all that can be done in a claimed folder. Also returns the tables, by name."""
    state = read_state(folder)
    groups = study_groups(study, machine, state)

    def replan(failed: Collection[str]) -> TaskList:
        task_list = make_task_list(study, machine, groups, state, folder, failed)
        store_state(folder, state)
        return task_list

    if shortage := _corpus_shortage(study, replan(()).tasks):
        raise InputError(shortage)
    slurm = study.settings.slurm
    launcher: Launcher = SlurmLauncher(machine, slurm) if slurm else LocalLauncher(machine)
    scheduler = Scheduler(folder, machine, launcher, study.settings.budget, replan)
    try:
        scheduler.run()
    finally:
        task_list = replan(scheduler.failures)
        tables = write_tables(task_list.tasks, folder, study_recipe(study, task_list.tasks))
    if scheduler.failures and not tables:
        raise messages.no_study_run_finished(next(iter(scheduler.failures.values())))
    result = _result(study, machine, task_list, folder, scheduler.ledger, scheduler.failures)
    return result, task_list, tables


def profile_output(study: Study, folder: Path) -> Path | None:
    """Where to save the calibrated profile: nowhere, if that is the study's own input."""
    given, output = study.settings.machine.profile, folder / PROFILE
    return None if given and Path(given).expanduser().resolve() == output.resolve() else output


def with_checks_and_files(
    result: StudyResult,
    tasks: Sequence[Task],
    machine: Machine,
    folder: Path,
    tables: Mapping[str, Path],
) -> StudyResult:
    """Once the tables are fitted: the held-out runs beside their forecasts, and what was saved."""
    if result.fit:
        profile = result.calibration.profile if result.calibration else None
        checks = check_forecasts(tasks, folder, result.fit.law, machine, profile)
        result = replace(result, checks=tuple(checks))
    saved = [file for file in (folder / LAW, folder / PROFILE) if file.exists()]
    return replace(result, files=(*tables.values(), *saved, folder / REPORT))


# The result


def _runs(
    tasks: Sequence[Task], machine: Machine, folder: Path | None, failures: Mapping[str, Diagnostic]
) -> Iterator[StudyRun]:
    tokens, hours = own_tokens(tasks), machine.hours(tasks)
    for task in tasks:
        run, config = folder and task.outcome(folder), task.config
        status: TaskStatus = "failed" if task.place in failures else "waiting"
        if folder and task.has_ended(folder):
            status = "diverged" if run and run.status == "diverged" else "finished"
        own, span = run.own_tokens if run else tokens[task.name], hours.get(task.name)
        yield StudyRun(
            name=task.name,
            role=task.role,
            status=status,
            params=config.shape.total_params,
            active_params=config.shape.active_params,
            tokens=config.trained_tokens,
            own_tokens=own,
            flops=float(own * config.flops_per_token),
            lr=config.optimizer.lr if task.tuned else None,
            gpus=task.gpus,
            loss=run.final_loss if run else None,
            hours=span,
            cost=span.scaled(task.gpus * machine.price) if span and machine.price else None,
        )


def _totals(runs: Sequence[StudyRun]) -> RunTotals:
    hours = [run.hours.scaled(run.gpus) for run in runs if run.hours]
    costs = [run.cost for run in runs if run.cost]
    return RunTotals(
        runs=len(runs),
        flops=sum(run.flops for run in runs),
        gpu_hours=summed(hours) if hours else None,
        cost=summed(costs) if costs else None,
    )


def _notes(study: Study, machine: Machine, tasks: Sequence[Task]) -> Iterator[Diagnostic]:
    config = next(task.config for task in tasks if task.role == "main")
    phase = config.phase
    yield messages.study_config(
        config.optimizer.name,
        phase.schedule.kind,
        phase.context,
        config.shape.vocab,
        config.data.corpus,
    )
    if config.mup:
        yield messages.study_uses_mup(config.mup.base_width)
    if any(task.keeps_trunk for task in tasks):
        yield messages.study_runs_share_trunks()
    if study.sweep and not all(task.tuned for task in tasks):
        yield messages.study_sweep_may_extend(study.sweep.extensions)
    if machine.price:
        yield messages.study_price(machine.price)


def _corpus_shortage(study: Study, tasks: Sequence[Task]) -> Diagnostic | None:
    """Why the corpus is too small, unless the file asks for repeats."""
    if study.corpus is None or study.defaults.data.unique_tokens:
        return None
    passes = max(task.config.trained_tokens for task in tasks) / study.corpus.train_tokens
    if passes <= HARMLESS_PASSES:
        return None
    return messages.study_corpus_too_small(passes, study.corpus.train_tokens, HARMLESS_PASSES)


def _warnings(
    study: Study, task_list: TaskList, folder: Path | None, failures: Mapping[str, Diagnostic]
) -> Iterator[Diagnostic]:
    names = {task.place: task.name for task in task_list.tasks}
    for reason in dict.fromkeys(failures.values()):
        failed = [names.get(place, place) for place, it in failures.items() if it == reason]
        yield messages.study_tasks_failed(failed, reason)
    for tuned in task_list.tuned_lrs:
        if tuned.edge:
            yield messages.study_lr_at_edge(tuned.shape, tuned.edge)
    if study.corpus is None:
        yield messages.study_corpus_missing(study.shared["data"]["corpus"])
    if shortage := _corpus_shortage(study, task_list.tasks):
        yield shortage
    if folder and study.corpus:
        ended = {file.parent for file in folder.glob("runs/*/*/result.json")}
        if others := ended - {folder / place for place in names}:
            yield messages.study_has_other_runs(len(others), str(folder))


def _status(runs: Sequence[StudyRun], *, dry_run: bool, capped: bool) -> StudyStatus:
    if dry_run:
        return "planned"
    if all(run.status in ("finished", "diverged") for run in runs):
        return "finished"
    return "capped" if capped else "incomplete"


def _result(
    study: Study,
    machine: Machine,
    task_list: TaskList,
    folder: Path | None,
    ledger: Ledger,
    failures: Mapping[str, Diagnostic] | None = None,
) -> StudyResult:
    """The result, as far as the folder holds it. With no `failures`, this is a dry run."""
    dry_run, failures = failures is None, failures or {}
    runs = list(_runs(task_list.tasks, machine, folder, failures))
    remaining = _totals([run for run in runs if run.status in ("waiting", "failed")])
    capped = any(run.status == "waiting" and run.lr for run in runs)
    status, budget = _status(runs, dry_run=dry_run, capped=capped), study.settings.budget
    warnings = [*_warnings(study, task_list, folder, failures)]
    if dry_run and budget and remaining.cost and ledger.dollars + remaining.cost.value > budget:
        warnings.append(messages.study_exceeds_budget(budget))
    notes: list[str] = [*_notes(study, machine, task_list.tasks)]
    if dry_run and machine.setup:
        notes.append(machine.setup.evidence())
    elif dry_run:
        notes.append(messages.study_gpu_not_listed(machine.gpu_name))
    if status == "incomplete" and not failures:
        warnings.append(messages.study_sweep_diverged())
    return StudyResult(
        status=status,
        gpu=machine.gpu_name,
        price=machine.price,
        budget=budget,
        runs=tuple(runs),
        parts={
            role: _totals([run for run in runs if run.role == role])
            for role in dict.fromkeys(run.role for run in runs)
        },
        remaining=remaining,
        spent_gpu_hours=ledger.gpu_hours,
        spent=ledger.dollars if machine.price else None,
        rates=tuple(task_list.tuned_lrs),
        notes=tuple(notes),
        warnings=(*warnings, *(machine.setup.warnings if machine.setup else ())),
    )
