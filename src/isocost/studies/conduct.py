"""A study from its file to its tables, or only as far as its price."""

from collections.abc import Collection
from pathlib import Path

from isocost.errors import InputError, NoAnswerError
from isocost.studies.account import account, corpus_shortage
from isocost.studies.agenda import Agenda, make_agenda, study_groups
from isocost.studies.folder import State, read_state, store_state
from isocost.studies.launch.ledger import past_ledger
from isocost.studies.launch.local import LocalLauncher
from isocost.studies.launch.scheduler import Launcher, Scheduler
from isocost.studies.launch.slurm import SlurmLauncher
from isocost.studies.machine import Machine
from isocost.studies.result import StudyResult
from isocost.studies.study_file import Study
from isocost.studies.tables import write_tables


def price_study(study: Study, machine: Machine, folder: Path | None) -> StudyResult:
    """Writes nothing. With a folder, what has ended there is taken into account."""
    state = read_state(folder) if folder else State()
    agenda = make_agenda(study, machine, study_groups(study, machine, state), state, folder)
    return account(study, machine, agenda, folder, past_ledger(folder, study.settings.budget))


def conduct_study(
    study: Study, machine: Machine, folder: Path
) -> tuple[StudyResult, Agenda, dict[str, Path]]:
    """Do all that can be done in a claimed folder. Also returns the tables, by name."""
    state = read_state(folder)
    groups = study_groups(study, machine, state)

    def replan(failed: Collection[str]) -> Agenda:
        agenda = make_agenda(study, machine, groups, state, folder, failed)
        store_state(folder, state)
        return agenda

    if shortage := corpus_shortage(study, replan(()).tasks):
        raise InputError(shortage)
    slurm = study.settings.slurm
    launcher: Launcher = SlurmLauncher(machine, slurm) if slurm else LocalLauncher(machine)
    scheduler = Scheduler(folder, machine, launcher, study.settings.budget, replan)
    try:
        scheduler.run()
    finally:
        agenda = replan(scheduler.failures)
        tables = write_tables(agenda.tasks, folder)
    if scheduler.failures and not tables:
        raise NoAnswerError(f"No run finished. {next(iter(scheduler.failures.values()))}")
    result = account(study, machine, agenda, folder, scheduler.ledger, scheduler.failures)
    return result, agenda, tables
