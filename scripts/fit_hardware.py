"""Fit the speed model's constants to the published measurements in $ISOCOST_DATA.

Usage: python scripts/fit_hardware.py

Each constant has a log-normal prior. Each source also gets log factors of its own. They are
nuisance terms, which keep a quirk of one cluster out of the shared constants and are not shipped.
Blank cells are filled in under the priors and then under a first fit, so the result does not depend
on the constants that were shipped before.
"""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.optimize import brentq, least_squares

from isocost.hardware import throughput
from isocost.hardware.calibration import Measurements, gather_measurements
from isocost.hardware.kernels import matmul_seconds, misalignment
from isocost.hardware.prediction import usual_global_batch
from isocost.hardware.profile import scatter_variance, sensitivities
from isocost.hardware.search import fastest_layouts
from isocost.hardware.setup import make_setup
from isocost.hardware.speed_table import SpeedRow, SpeedTable, read_speeds
from isocost.hardware.step_time import all_reduce_seconds, tokens_per_second
from isocost.hardware.throughput import (
    FACTORS,
    FITTED_FILE,
    PRIORS,
    SCATTER,
    Constants,
    EffectiveThroughput,
    Fitted,
)
from isocost.shapes.arrays import join, stack_shapes

# Rows of one source share their errors, so a source counts as this many at most.
MOST_ROWS = 30
KERNEL_SCATTER = 0.1
STUDENT_DEGREES = 4
# Prior spreads of a source's own log factors. They are narrower than a new machine's, so that the
# constants follow the published runs closely.
OWN_SPREAD = np.array([0.02, 0.01, 0.04, 0.05, 0.09, 0.05, 0.07])
# A sweep that nobody tuned says little of a tuned run's level, launches or network.
UNTUNED = {"nanotron": np.array([0.1, 0.02, 0.2, 0.2, 1.5, 0.5, 1.5])}
# What a source's table has no column for. Its attention rate is that of the first fused kernels.
SETTINGS = {"llm-foundry-a100": {"attention_kernel": "flash1"}}
NUDGE = 1e-4
# Plans search these for mixtures, though no published mixture was timed on them.
UNTIMED_STACKS = ("isocost", "torchtitan")
# About the model's own error on mixtures.
MOST_OVER_TUNED = 1.1

EXPECTED, LOG_SD = np.array([prior[:2] for prior in PRIORS.values()]).T


def speed_tables(data: Path) -> dict[str, list[Path]]:
    """The tables of each source. Llama 3's long-context row goes with its other rows."""
    sources: dict[str, list[Path]] = {}
    for path in sorted(data.glob("speed*/*.csv")):
        sources.setdefault(path.stem.replace("llama3-long-context", "llama3"), []).append(path)
    return sources


def read_source(name: str, paths: list[Path]) -> SpeedTable:
    rows = pd.concat(map(pd.read_csv, paths), ignore_index=True)
    return read_speeds(rows.assign(**SETTINGS.get(name, {})))


@contextmanager
def shipping(fitted: Fitted) -> Iterator[None]:
    """Make the library predict with these."""
    with TemporaryDirectory() as folder:
        file = Path(folder) / FITTED_FILE.name
        file.write_text(json.dumps(fitted._asdict()))
        with patch.object(throughput, "FITTED_FILE", file):
            throughput.fitted.cache_clear()
            yield
    throughput.fitted.cache_clear()


def robust(errors: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
    """Residuals whose squares sum to a Student's t loss, for sources of so many `rows`."""
    loss = (STUDENT_DEGREES + 1) * np.log1p(errors**2 / STUDENT_DEGREES)
    return np.sign(errors) * np.sqrt(loss * np.minimum(1, MOST_ROWS / rows))


def constants_at(unknowns: np.ndarray) -> Constants:
    values = EXPECTED * np.exp(LOG_SD * unknowns[: len(PRIORS)])
    return dict(zip(PRIORS, values.tolist(), strict=True)) | SCATTER


class Kernels:
    """Micro-benchmarks of matmuls and all-reduces."""

    def __init__(self, data: Path) -> None:
        gemms = pd.read_csv(data / "kernels/a100-gemm.csv")
        self.gemms = gemms[["rows", "inner", "columns", "batch", "tflops"]].T.to_numpy(float)
        self.a100 = make_setup(gpu="a100")
        self.curves = [
            (make_setup(gpu=str(name)), curve[["nodes", "bytes", "busbw_gb_per_s"]].T.to_numpy())
            for name, curve in pd.read_csv(data / "kernels/all-reduce-bus-bandwidth.csv").groupby(
                "gpu"
            )
        ]

    def residuals(self, constants: Constants) -> np.ndarray:
        rates, (rows, inner, columns, batch, tflops) = self.a100.throughput(constants), self.gemms
        seconds = matmul_seconds(rates, rows, inner, columns, batch) * misalignment(rates, columns)
        matmuls = np.log(2 * batch * rows * inner * columns / seconds / (tflops * 1e12))
        errors = []
        for setup, (nodes, size, bus_gb_per_s) in self.curves:
            ranks = nodes * setup.gpu.gpus_per_node
            seconds = all_reduce_seconds(setup.throughput(constants), size, ranks)
            errors.append(np.log(2 * size * (1 - 1 / ranks) / seconds / (bus_gb_per_s * 1e9)))
        scaled = matmuls / KERNEL_SCATTER, np.concatenate(errors) / (3 * KERNEL_SCATTER)
        return np.concatenate([robust(each, len(each)) for each in scaled])


class Runs:
    """The runs of every source, as one set of arrays."""

    def __init__(self, tables: dict[str, SpeedTable]) -> None:
        each = [gather_measurements(table, {}) for table in tables.values()]
        first_setups = np.cumsum([0, *(len(runs.setups) for runs in each)])
        self.source = np.repeat(np.arange(len(each)), [len(runs.rows) for runs in each])
        self.runs = runs = Measurements(
            rows=[],
            repeats=[],
            work=join([it.work for it in each]),
            layout=join([it.layout for it in each]),
            setups=[setup for it in each for setup in it.setups],
            setup_index=np.hstack([it.setup_index for it in each]) + first_setups[self.source],
            log_speed=np.hstack([it.log_speed for it in each]),
            guess_log_sd=np.hstack([it.guess_log_sd for it in each]),
        )
        self.spreads = np.array([UNTUNED.get(name, OWN_SPREAD) for name in tables])
        rates = runs.rates(throughput.fitted().constants)
        sensitivity = sensitivities(runs.work, runs.layout, rates)
        variance = scatter_variance(runs.work, sensitivity, SCATTER) + runs.guess_log_sd**2
        is_untuned = np.array([name in UNTUNED for name in tables])[self.source]
        self.tuned_setups = [runs.setups[it] for it in set(runs.setup_index[~is_untuned])]
        self.scatter = np.sqrt(variance) * (1 + is_untuned)

    def residuals(self, rates: EffectiveThroughput, own: np.ndarray) -> np.ndarray:
        runs, slowed = self.runs, rates.slowed((own * self.spreads)[self.source].T)
        errors = np.log(tokens_per_second(runs.work, runs.layout, slowed)) - runs.log_speed
        return robust(errors / self.scatter, np.bincount(self.source)[self.source])


def posterior_mode(runs: Runs, kernels: Kernels, start: np.ndarray) -> np.ndarray:
    """Of the constants and then each source's factors, all in prior standard deviations."""
    count = len(PRIORS)

    def residuals(unknowns: np.ndarray) -> np.ndarray:
        constants, own = constants_at(unknowns), unknowns[count:].reshape(runs.spreads.shape)
        of_runs = runs.residuals(runs.runs.rates(constants), own)
        return np.concatenate([of_runs, kernels.residuals(constants), unknowns])

    def jacobian(unknowns: np.ndarray) -> np.ndarray:
        """A run depends on one source's factors, so all sources are nudged at once."""
        base, nudges = residuals(unknowns), NUDGE * np.eye(len(unknowns))
        slopes, rows = np.zeros((len(base), len(unknowns))), np.arange(len(runs.source))
        for column in range(count):
            slopes[:, column] = (residuals(unknowns + nudges[column]) - base) / NUDGE
        for first in range(count, count + len(FACTORS)):
            moved = residuals(unknowns + nudges[first :: len(FACTORS)].sum(axis=0)) - base
            slopes[rows, first + len(FACTORS) * runs.source] = moved[rows] / NUDGE
        slopes[-len(unknowns) :] = np.eye(len(unknowns))
        return slopes

    return least_squares(residuals, start, jacobian, ftol=3e-4).x


def tuned_mixtures(tables: Collection[SpeedTable]) -> list[SpeedRow]:
    """The fastest run of each job."""
    rows = [row for table in tables for row in table.rows if row.shape.experts > 1]
    rows.sort(key=lambda row: row.tokens_per_s)
    jobs = {(it.shape, it.gpu, it.gpus, it.context, it.options["precision"]): it for it in rows}
    return list(jobs.values())


def untimed_experts(fitted: Fitted, tuned: list[SpeedRow]) -> float:
    """The least slowdown of their experts at which untimed stacks promise little over tuned runs.

    Without it they get the maker's kernels and none of that stack's overheads, and a search over
    stacks picks them for that.
    """

    def promised(row: SpeedRow, stack: str) -> float:
        precision = row.options["precision"]
        setup = make_setup(gpu=row.gpu, stack=stack, precision=precision, balanced_routing=True)
        batch = row.global_batch or usual_global_batch(row.gpus, row.context)
        found = fastest_layouts(stack_shapes([row.shape]), row.gpus, batch, row.context, setup)
        return found.tokens_per_s[0] / row.tokens_per_s

    def excess(slowdown: float) -> float:
        with shipping(fitted._replace(constants=fitted.constants | {"untimed_experts": slowdown})):
            return max(promised(*it) for it in product(tuned, UNTIMED_STACKS)) - MOST_OVER_TUNED

    return round(brentq(excess, 1, 4, xtol=0.01), 2) if excess(1) > 0 else 1.0


def fit(data: Path, left_out: Collection[str] = ()) -> Fitted:
    sources = {name: paths for name, paths in speed_tables(data).items() if name not in left_out}
    tables = {name: read_source(name, paths) for name, paths in sources.items()}
    kernels, unknowns = Kernels(data), np.zeros(len(PRIORS) + len(tables) * len(FACTORS))
    for _ in range(2):
        with shipping(Fitted(constants_at(unknowns), [], [], {})):
            runs = Runs(tables)
        unknowns = posterior_mode(runs, kernels, unknowns)
    fitted = Fitted(
        constants={name: float(f"{it:.3g}") for name, it in constants_at(unknowns).items()},
        gpus=sorted({setup.gpu.name for setup in runs.tuned_setups}),
        stacks=sorted({setup.runtime.stack for setup in runs.tuned_setups}),
        mixtures=runs.runs.mixture_ranges(runs.runs.rates(constants_at(unknowns))),
    )
    fitted.constants["untimed_experts"] = untimed_experts(fitted, tuned_mixtures(tables.values()))
    return fitted


def main() -> None:
    fitted = fit(Path(os.environ["ISOCOST_DATA"]))
    FITTED_FILE.write_text(json.dumps(fitted._asdict(), indent=1) + "\n")
    for name, prior in PRIORS.items():
        print(f"{name:20}{prior.expected:8g} -> {fitted.constants[name]:<8g}{prior.meaning}")


if __name__ == "__main__":
    main()
