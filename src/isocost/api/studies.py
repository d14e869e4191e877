"""`study` and `next`."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from isocost.api.command import command
from isocost.arguments import Quantity, parse_count, parse_optional, require_extra
from isocost.errors import IsocostError
from isocost.files import FilePath, write_output
from isocost.hardware.setup import make_setup
from isocost.messages import option
from isocost.messages import studies as messages
from isocost.planning.result import NextRuns
from isocost.runs.options import ReadOptions, RunSources
from isocost.studies.options import StudyOptions
from isocost.studies.result import StudyResult

if TYPE_CHECKING:
    from isocost.studies.study_file import Study


def _findings(
    result: StudyResult, study: "Study", folder: Path, tables: dict[str, Path]
) -> StudyResult:
    """With what `fit`, `compare` and `calibrate` make of the tables."""
    from isocost.api.fitting import fit
    from isocost.api.speeds import calibrate, compare
    from isocost.studies.run import profile_output
    from isocost.studies.tables import CURVES, LAW, RUNS, SPEEDS

    warnings = list(result.warnings)

    def attempt(name: str, step: Callable[..., Any], table: str, **options: Any) -> Any:
        try:
            found = step(tables[table], **options) if table in tables else None
        except IsocostError as error:
            warnings.append(messages.study_finding_missing(name, error.diagnostic))
            return None
        warnings.extend(found.warnings if found else ())
        return found

    found, comparison, machine = {}, study.settings.comparison, study.settings.machine
    if comparison is None:
        found["fit"] = attempt("law", fit, RUNS, output=folder / LAW)
    elif SPEEDS in tables:
        settings = {"target_loss": comparison.target_loss, "price": result.price or 1}
        found["comparison"] = attempt("verdict", compare, CURVES, speeds=tables[SPEEDS], **settings)
        if not result.price:
            warnings.append(messages.study_compared_at_unit_price())
    found["calibration"] = attempt(
        "profile",
        calibrate,
        SPEEDS,
        output=profile_output(study, folder),
        gpu_file=machine.gpu_file,
    )
    return replace(result, **found, warnings=tuple(warnings))


@command("study")
def study(
    file: FilePath,
    *,
    out: FilePath | None = None,
    dry_run: bool = False,
    **options: Unpack[StudyOptions],
) -> StudyResult:
    """Train a ladder or a shape comparison, or go on with one, and fit what it measured.

    Paths in the file start from its folder. A run that diverges is stopped, and marked in the
    tables. Adding sizes or lengths later keeps the tuned learning rate and every finished run.

    A job stops to save 60 s before its share of the budget ends, or 90 s on Slurm. The cost leaves
    out idle GPUs, queues, and all but 10 s of each start on Slurm. A Slurm job asks for 12 GB of
    host memory a GPU and room to write a checkpoint, unless `sbatch` sets `mem`, `mem-per-cpu` or
    `mem-per-gpu`; use `mem = 0` where Slurm does not track memory.

    Args:
        file: The study's TOML file.
        out: Its folder, for the runs, tables, law, profile and report.
        dry_run: List the runs with their predicted hours and dollars, and train nothing.
    """
    from isocost.reports.report import make_report
    from isocost.studies.machine import make_machine
    from isocost.studies.run import price_study, run_study, with_checks_and_files
    from isocost.studies.study_file import read_study
    from isocost.studies.tables import REPORT
    from isocost.studies.tasks import claimed, started_at_version

    folder = None if out is None else Path(out).expanduser()
    started = started_at_version(folder) if folder else None
    plan = read_study(file, dry_run=dry_run, started_at_version=started, **options)
    machine = make_machine(plan, dry_run=dry_run)
    if dry_run:
        return price_study(plan, machine, folder)
    if folder is None:
        raise messages.study_needs_folder()
    require_extra("torch", extra="train", purpose="Training a study")
    with claimed(folder, plan.version):
        result, task_list, tables = run_study(plan, machine, folder)
        result = _findings(result, plan, folder, tables)
        result = with_checks_and_files(result, task_list.tasks, machine, folder, tables)
        line = shlex.join(["isocost", "study", str(file), "--out", str(out)])
        make_report(replace(result, command=line)).save(folder / REPORT)
    return result


@command("next")
def next_runs(
    runs: RunSources,
    *,
    flops: Quantity | None = None,
    budget: Quantity | None = None,
    count: int = 4,
    gpu: str = "h100",
    price: Quantity | None = None,
    output: FilePath | None = None,
    **options: Unpack[ReadOptions],
) -> NextRuns:
    """Choose the further runs that would most narrow the final plan, for their cost.

    The candidates lie within four times of the best size and below 30% of the final compute, and
    cost 6ND at 40% of the GPU's peak. They are picked greedily, by the variance that each would
    remove over its cost. The narrowed ranges are expectations, so a refit differs. In a study, a
    size within 10% of one in the ladder goes on from its trunk; give each round its own table.

    Args:
        runs: Tables or logs of the runs so far, from any trainer.
        flops: The final run's compute, as 6ND. Default: 100 times the largest run's.
        budget: Dollars for the further runs. Default: what the runs so far would cost.
        count: The most runs to choose.
        gpu: The GPU that the runs are priced on.
        price: Dollars a GPU-hour. Default: the catalogue's.
        output: Write the runs here as a table, which a study takes up with `more`.
    """
    from isocost.planning.next_runs import choose_runs
    from isocost.planning.search_space import Cluster
    from isocost.runs.load import load_runs

    setup = make_setup(gpu=gpu)
    chosen = choose_runs(
        load_runs(runs, **options),
        Cluster(setup, setup.gpu.hourly_price(parse_optional(price, option("price")))),
        final_flops=parse_optional(flops, option("flops")),
        budget=parse_optional(budget, option("budget")),
        count=parse_count(count, option("count")),
    )
    if output is not None:
        write_output(output, chosen.table_text())
    return chosen
