"""What `serve` returns, and what `calibrate` returns for serving measurements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from isocost.errors import Diagnostic
from isocost.estimate import Z_90, Estimate
from isocost.hardware.catalogue import Gpu
from isocost.hardware.replica import (
    MEASURED_GPUS,
    Performance,
    Replica,
    Splits,
    log_sd,
)
from isocost.hardware.results import CalibrationRow
from isocost.hardware.server import Server, ServingProfile, serving_constants
from isocost.hardware.serving import (
    Traffic,
    busiest,
    candidate_splits,
    cannot_serve,
    evidence,
    latency_over_limit,
    make_replica,
    replica_log_sd,
    room_for_requests,
    stated_splits,
)
from isocost.hardware.throughput import FACTORS
from isocost.messages import serving as messages
from isocost.results import EVIDENCE, Result
from isocost.shapes.arrays import Numbers, ShapeArrays, stack_shapes, take
from isocost.shapes.shape import Shape
from isocost.units import BYTES_PER_GB, SECONDS_PER_HOUR

if TYPE_CHECKING:
    from isocost.hardware.serving_table import CalibratedServing, ServingTable

# What the latencies scatter by beyond the throughput, as standard deviations of their logs.
_TPOT_LOG_SD, _TTFT_LOG_SD = 0.12, 0.75
_CURVE_POINTS = 24


@dataclass(frozen=True, kw_only=True)
class ServedReplica:
    """One replica under one load."""

    name: str
    gpu: str
    gpus: int
    tensor_parallel: int
    attention_dp: int
    expert_parallel: int
    engine: str
    precision: str
    kv_precision: str
    batch: float
    """Mean requests in flight."""
    fits: bool
    memory_gb: float
    """Weights and KV cache, over all its GPUs."""
    output_tokens_per_s: Estimate
    tpot_ms: Estimate
    ttft_ms: Estimate
    prefill_gpus: float
    """Further GPUs that keep it fed, where prompts are read on a separate pool."""
    cost_per_million_tokens: Estimate | None
    """The whole rent, prompts included, over the output tokens."""
    cost_per_million_input: Estimate | None
    cost_per_million_output: Estimate | None
    """These two share the rent by the time that prefill and decode take."""
    measured_output_tokens_per_s: float | None = None


@dataclass(frozen=True)
class CostCurve:
    """One replica, from one request in flight to as many as it holds."""

    splits: Splits
    tokens_per_s_per_user: np.ndarray
    gpu_hours_per_million: np.ndarray


@dataclass(frozen=True, kw_only=True)
class ServedModel(Result):
    rows: tuple[ServedReplica, ...]
    """The stated replica, or the cheapest."""
    alternatives: tuple[ServedReplica, ...]
    shape: Shape
    params: int
    active_params: int
    price: float | None
    traffic: Traffic
    assumptions: tuple[Diagnostic, ...]
    curves: tuple[CostCurve, ...] = field(metadata=EVIDENCE, compare=False)


@dataclass(frozen=True, kw_only=True)
class ServedTable(Result):
    rows: tuple[ServedReplica, ...]
    assumptions: tuple[Diagnostic, ...]


def _gpu_hours(replica: Replica, seconds: Numbers, tokens: Numbers, utilisation: float) -> Numbers:
    """Paid for a million of those tokens, of which a request's take `seconds`."""
    return 1e6 * replica.gpus * seconds / (tokens * SECONDS_PER_HOUR * utilisation)


def _estimate(value: float, sd: float) -> Estimate:
    reach = float(np.exp(Z_90 * sd))
    return Estimate(value, value / reach, value * reach)


def _rows(
    replica: Replica,
    found: Performance,
    spread: Numbers,
    utilisation: float,
    about: Sequence[tuple[str, Server, float | None]],
) -> list[ServedReplica]:
    """`about` has each entry's name, server and price. `spread` is that of log throughput."""
    requests, splits = replica.requests, replica.splits
    prefill, decode = found.prefill_seconds, found.decode_seconds
    plain = {
        "gpus": np.int64(replica.gpus),
        "tensor_parallel": np.int64(splits.tp),
        "attention_dp": np.int64(splits.dp),
        "expert_parallel": np.int64(splits.ep),
        "batch": found.batch,
        "fits": replica.fits,
        "memory_gb": (replica.weight_bytes + found.batch * replica.request_bytes) / BYTES_PER_GB,
        "prefill_gpus": requests.disaggregated * replica.gpus * prefill / decode,
    }
    speeds = {
        "output_tokens_per_s": (found.output_tokens_per_s, 0.0),
        "tpot_ms": (1e3 * found.tpot_seconds, _TPOT_LOG_SD),
        "ttft_ms": (1e3 * found.ttft_seconds, _TTFT_LOG_SD),
    }
    hours = {
        "cost_per_million_tokens": (prefill + decode, requests.output_tokens),
        "cost_per_million_input": (prefill, requests.input_tokens),
        "cost_per_million_output": (decode, requests.output_tokens),
    }

    def entries(values: Numbers) -> Any:
        return np.broadcast_to(values, len(about)).tolist()

    sds = entries(spread)
    columns = {name: entries(values) for name, values in plain.items()}
    for name, (values, extra) in speeds.items():
        columns[name] = list(map(_estimate, entries(values), np.hypot(sds, extra)))
    for name, (seconds, tokens) in hours.items():
        paid = entries(_gpu_hours(replica, seconds, tokens, utilisation))
        columns[name] = [
            None if price is None else _estimate(each * price, sd)
            for each, sd, (_, _, price) in zip(paid, sds, about, strict=True)
        ]
    return [
        ServedReplica(
            name=name,
            gpu=server.gpu.name,
            engine=server.engine,
            precision=server.precision,
            kv_precision=server.kv_precision,
            **{key: column[index] for key, column in columns.items()},
        )
        for index, (name, server, _) in enumerate(about)
    ]


# `serve MODEL`


def _curves(
    shapes: ShapeArrays, splits: Splits, traffic: Traffic, server: Server
) -> list[CostCurve]:
    replica = make_replica(shapes, splits, traffic, server)
    most, _ = room_for_requests(replica, traffic)
    found = replica.performance(np.geomspace(1, most, _CURVE_POINTS))
    seconds = found.prefill_seconds + found.decode_seconds
    hours = _gpu_hours(replica, seconds, traffic.output_tokens, traffic.utilisation)
    return [
        CostCurve(take(splits, index), 1 / found.tpot_seconds[:, index], hours[:, index])
        for index in range(len(most))
    ]


def serve_model(
    name: str,
    shape: Shape,
    traffic: Traffic,
    gpu: Gpu,
    price: float | None,
    layout: Mapping[str, Any],
    concurrency: int | None,
) -> ServedModel:
    """The cheapest replica and batch, as far as `layout` and `concurrency` leave them open."""
    shapes, server = stack_shapes([shape]), traffic.server(gpu)
    stated, splits = stated_splits(shape, layout), candidate_splits(shape.experts > 1)
    if stated:
        gpus = stated.tp * stated.dp
        traffic = replace(traffic, serving_gpus=gpus)
        if layout.keys() == {"gpus"}:
            splits = candidate_splits(shape.experts > 1, (gpus,))
        else:
            splits = Splits(**{key: np.array([it], float) for key, it in vars(stated).items()})
    splits = take(splits, splits.ep <= shape.experts)
    replica = make_replica(shapes, splits, traffic, server)
    found, feasible = busiest(replica, traffic)
    feasible &= replica.gpus <= traffic.serving_gpus
    if not feasible.any():
        raise cannot_serve(shape, traffic, server, splits)
    warnings = [] if price else [messages.served_without_price(server.gpu.name)]
    warnings += shape.speed_warnings
    if concurrency:
        room, _ = room_for_requests(replica, traffic, largest=np.inf)
        found = replica.performance(np.minimum(concurrency, room), concurrency)
        feasible &= (latency_over_limit(found, traffic) <= 1) & (
            (room >= concurrency) | bool(stated)
        )
        if not feasible.any():
            raise messages.concurrency_past_limits(concurrency)

    spread = replica_log_sd(shapes, splits, found.batch, traffic, server)
    rows = _rows(
        replica, found, spread, traffic.utilisation, [(name, server, price)] * len(feasible)
    )
    cost = replica.gpus * (found.prefill_seconds + found.decode_seconds)
    order = [index for index in np.argsort(cost) if feasible[index]]
    best, curves = rows[order[0]], _curves(shapes, splits, traffic, server)
    if concurrency and best.batch < concurrency:
        warnings.append(messages.requests_queue_for_memory(concurrency, best.batch))
    assumptions = list(traffic.assumptions(server))
    if shape.heads % best.tensor_parallel:
        assumptions.append(messages.heads_need_padding(shape.heads, best.tensor_parallel))
    if best.gpus > MEASURED_GPUS:
        assumptions.append(messages.wide_replica_is_extrapolated(best.gpus))
    return ServedModel(
        rows=(best,),
        alternatives=tuple(rows[index] for index in order[1:]),
        shape=shape,
        params=shape.total_params,
        active_params=shape.active_params,
        price=price,
        traffic=traffic,
        assumptions=(messages.served_model_sizes(name, shape.describe()), *assumptions),
        curves=tuple(curves[index] for index in order),
        warnings=tuple(warnings),
    )


# `serve --table`


def serve_table(
    table: "ServingTable", profile: ServingProfile | None, utilisation: float
) -> ServedTable:
    from isocost.hardware.serving_table import THROUGHPUT, RowArrays

    arrays, constants = RowArrays.of(table.rows, profile), serving_constants(profile)
    posteriors = {it: it.posterior(profile) for it in {row.server for row in table.rows}}
    means, covariances = map(
        np.array, zip(*(posteriors[it.server] for it in table.rows), strict=True)
    )
    replica = arrays.replica(constants, means.T)
    spread = log_sd(
        arrays.shapes, arrays.splits, arrays.sensitivities(constants, means.T), covariances
    )
    about = [(it.name, it.server, it.cells.get("price", it.server.gpu.price)) for it in table.rows]
    rows = _rows(replica, replica.under_load(arrays.concurrency), spread, utilisation, about)
    too_large = sum(not row.fits for row in rows)
    return ServedTable(
        rows=tuple(
            replace(row, measured_output_tokens_per_s=asked.cells.get(THROUGHPUT))
            for row, asked in zip(rows, table.rows, strict=True)
        ),
        assumptions=(
            *table.notes,
            messages.serving_table_assumed(utilisation),
            *sorted({evidence(server, profile) for server in posteriors}),
        ),
        warnings=(messages.replicas_thought_not_to_fit(too_large),) if too_large else (),
    )


# `calibrate`


@dataclass(frozen=True, kw_only=True)
class ServingCalibration(Result):
    rows: tuple[CalibrationRow, ...]
    """In output tokens a second."""
    uncalibrated_error: float
    leave_one_out_error: float | None
    time_factors: Mapping[str, Mapping[str, float]]
    output: str | None
    notes: tuple[Diagnostic, ...]
    profile: ServingProfile = field(metadata=EVIDENCE)


def serving_calibration(
    calibrated: "CalibratedServing", output: str | None, notes: tuple[Diagnostic, ...]
) -> ServingCalibration:
    rows, measured, profile = calibrated.rows, calibrated.measured, calibrated.profile
    checked = len(rows) > 1
    figures = np.transpose([measured, calibrated.uncalibrated, calibrated.left_out]).tolist()
    left_out_error = float(np.median(np.abs(calibrated.left_out / measured - 1)))
    return ServingCalibration(
        rows=tuple(
            CalibrationRow(row.row, row.name, speed, expected, left_out if checked else None)
            for row, (speed, expected, left_out) in zip(rows, figures, strict=True)
        ),
        uncalibrated_error=float(np.median(np.abs(calibrated.uncalibrated / measured - 1))),
        leave_one_out_error=left_out_error if checked else None,
        time_factors={
            list(server.group_spreads())[-1]: dict(
                zip(FACTORS, np.exp(server.posterior(profile)[0]).tolist(), strict=True)
            )
            for server in dict.fromkeys(row.server for row in rows)
        },
        output=output,
        notes=notes,
        profile=profile,
    )
