"""What `speed`, `calibrate` and `gpus` return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from isocost.errors import Diagnostic, NoAnswerError
from isocost.hardware.catalogue import Gpu
from isocost.hardware.memory import HEADROOM
from isocost.hardware.prediction import Speed, rank_layouts
from isocost.hardware.profile import Profile, load_profile
from isocost.hardware.serving import Serving, Traffic, serve
from isocost.hardware.setup import Setup, SetupOptions
from isocost.hardware.throughput import FACTORS
from isocost.messages import hardware as messages
from isocost.results import EVIDENCE, Result
from isocost.runs.options import TableSource
from isocost.shapes.shape import Shape
from isocost.units import SECONDS_PER_HOUR

if TYPE_CHECKING:
    from isocost.hardware.calibration import Calibrated


# `speed`


@dataclass(frozen=True, kw_only=True)
class RowSpeed(Speed):
    """A row of a speed table."""

    name: str
    gpu: str
    precision: str
    measured_tokens_per_s: float | None


@dataclass(frozen=True, kw_only=True)
class ModelSpeed(Speed):
    name: str
    shape: Shape
    params: int
    active_params: int
    alternatives: tuple[Speed, ...]
    """The next fastest layouts that fit."""
    dollars_per_billion_tokens: float | None
    serving: Serving | None


@dataclass(frozen=True, kw_only=True)
class TableSpeeds(Result):
    rows: tuple[RowSpeed, ...]
    assumptions: tuple[Diagnostic, ...]


@dataclass(frozen=True, kw_only=True)
class ModelSpeeds(Result):
    rows: tuple[ModelSpeed, ...]
    gpu: Gpu
    gpus: int
    context: int
    software: dict[str, object]
    assumptions: tuple[Diagnostic, ...]


def table_speeds(
    source: TableSource, column: str | Sequence[str] | None, context: int, options: SetupOptions
) -> TableSpeeds:
    # Tables need pandas, which the speed of one model does not.
    from isocost.hardware.speed_table import predict_rows, read_speeds

    if (profile := options.get("profile")) is not None:
        options = options | {"profile": load_profile(profile)}
    table = read_speeds(source, column)
    answers = predict_rows(table, options, context)
    rows = [
        RowSpeed(
            **vars(speed),
            name=row.name or f"row {row.row}",
            gpu=setup.gpu.name,
            precision=setup.runtime.precision,
            measured_tokens_per_s=row.tokens_per_s,
        )
        for row, (setup, speed) in zip(table.rows, answers, strict=True)
    ]
    setups = {id(setup): setup for setup, _ in answers}.values()
    blanks = messages.blank_speed_cells_filled()
    return TableSpeeds(
        rows=tuple(rows),
        assumptions=(*table.notes, blanks, *sorted({setup.evidence() for setup in setups})),
        warnings=tuple(sorted({warning for setup in setups for warning in setup.warnings})),
    )


def _with_costs(
    name: str,
    shape: Shape,
    ranked: list[Speed],
    setup: Setup,
    price: float | None,
    traffic: Traffic,
) -> tuple[ModelSpeed, list[Diagnostic]]:
    best, serving, dollars, warnings = ranked[0], None, None, []
    if price is not None:
        dollars = 1e9 / best.tokens_per_s.value / SECONDS_PER_HOUR * best.layout.gpus * price
        try:
            serving = serve(shape, traffic, setup.gpu, price)
        except NoAnswerError as error:
            warnings.append(messages.serving_cost_left_out(name, error.diagnostic))
    if not best.fits:
        warnings.append(messages.layout_short_of_memory(name, certain=best.fits is False))
    row = ModelSpeed(
        **vars(best),
        name=name,
        shape=shape,
        params=shape.total_params,
        active_params=shape.active_params,
        alternatives=tuple(ranked[1:]),
        dollars_per_billion_tokens=dollars,
        serving=serving,
    )
    return row, warnings


def model_speeds(
    models: Sequence[tuple[str, Shape]],
    setup: Setup,
    *,
    gpus: int,
    context: int,
    global_batch: int | None,
    layout: Mapping[str, Any],
    top: int,
    price: float | None,
    traffic: Traffic,
) -> ModelSpeeds:
    rows, warnings = [], list(setup.warnings)
    for name, shape in models:
        ranked = rank_layouts(shape, context, gpus, global_batch, setup, layout, top)
        row, of_row = _with_costs(name, shape, ranked, setup, price, traffic)
        rows.append(row)
        warnings += [*setup.warnings_for(shape), *of_row]
    has_experts, spread = any(it.experts > 1 for _, it in models), setup.rates.load_spread
    assumptions = [
        *(messages.speed_model_sizes(name, shape.describe()) for name, shape in models),
        messages.speed_step_size(rows[0].global_batch, context),
        messages.speed_setup(setup.describe()),
        *([messages.routing_assumed(spread)] if has_experts else []),
        setup.evidence(),
        messages.memory_counts_tensors(HEADROOM),
        messages.speed_gpu_price(price),
        *next((row.serving.assumptions for row in rows if row.serving), ()),
    ]
    return ModelSpeeds(
        rows=tuple(rows),
        gpu=setup.gpu,
        gpus=gpus,
        context=context,
        software=setup.software_options(),
        assumptions=tuple(assumptions),
        warnings=tuple(warnings),
    )


# `calibrate`


@dataclass(frozen=True)
class CalibrationRow:
    """One configuration's tokens a second."""

    row: int
    name: str
    measured: float
    uncalibrated: float
    left_out: float | None
    """Predicted from the other configurations alone."""


@dataclass(frozen=True, kw_only=True)
class Calibration(Result):
    rows: tuple[CalibrationRow, ...]
    uncalibrated_error: float
    leave_one_out_error: float | None
    """Median of |predicted / measured - 1|."""
    time_factors: dict[str, dict[str, float]]
    """For each setup, the time that each of FACTORS takes over the time expected."""
    memory_factors: dict[str, float]
    """For each stack whose peak memory was given, the factor on its predicted peaks."""
    output: str | None
    notes: tuple[Diagnostic, ...]
    profile: Profile = field(metadata=EVIDENCE)


def calibration_result(
    calibrated: "Calibrated", output: str | None, notes: tuple[Diagnostic, ...]
) -> Calibration:
    runs, profile = calibrated.runs, calibrated.profile
    measured, checked = np.exp(runs.log_speed), len(runs.rows) > 1
    figures = zip(
        measured.tolist(), calibrated.uncalibrated.tolist(), calibrated.left_out, strict=True
    )
    rows = [
        CalibrationRow(
            row.row, row.name or "", speed, expected, float(left_out) if checked else None
        )
        for row, (speed, expected, left_out) in zip(runs.rows, figures, strict=True)
    ]
    groups = [list(setup.group_spreads()) for setup in runs.setups]
    left_out_error = float(np.median(np.abs(calibrated.left_out / measured - 1)))
    return Calibration(
        rows=tuple(sorted(rows, key=lambda row: row.row)),
        uncalibrated_error=float(np.median(np.abs(calibrated.uncalibrated / measured - 1))),
        leave_one_out_error=left_out_error if checked else None,
        time_factors={
            names[-1]: dict(zip(FACTORS, np.exp(profile.summed(names)[0]).tolist(), strict=True))
            for names in groups
        },
        memory_factors=profile.memory_factors,
        output=output,
        notes=notes,
        profile=profile,
        warnings=profile.restored_warnings(),
    )


# `gpus`


@dataclass(frozen=True, kw_only=True)
class GpuList(Result):
    gpus: tuple[Gpu, ...]
