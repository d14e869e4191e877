"""Serving tables: a row for each replica and load. They are predicted, or calibrated on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from isocost.arguments import without_none
from isocost.errors import Diagnostic
from isocost.hardware.catalogue import Gpu, find_gpu
from isocost.hardware.replica import (
    Performance,
    Replica,
    Requests,
    Splits,
    scatter_variance,
    sensitivities,
)
from isocost.hardware.server import (
    Server,
    ServerArrays,
    ServingProfile,
    make_server,
    serving_constants,
    stack_servers,
)
from isocost.hardware.serving import check_cached_share, stated_splits
from isocost.hardware.speed_table import MODEL_COLUMNS, in_row, table_shape
from isocost.hardware.throughput import FACTORS, Constants, fitted
from isocost.messages import serving as messages
from isocost.messages import unknown_name
from isocost.runs.columns import is_known, key
from isocost.runs.formats import open_table
from isocost.runs.options import TableSource
from isocost.runs.tables import Column, read_table
from isocost.shapes.arrays import FloatArray, ShapeArrays, stack_shapes
from isocost.shapes.models import typed_shape
from isocost.shapes.shape import Shape

THROUGHPUT = "output_tokens_per_s"
LOADS = ("closed-loop", "offline", "static-batch")
_SETTINGS = ("engine", "precision", "kv_precision", "year")
_REPLICA = {"gpus", "tensor_parallel", "attention_dp"}
_MEASURED = Column(THROUGHPUT, aliases=("output_throughput", "output_tok_s"))
# The aliases and the totals are the keys that `vllm bench serve --save-result` writes.
_COLUMNS = (
    _MEASURED,
    Column("name", "text", ("run", "label")),
    Column("shape", "text", ("model", "model_id")),
    *MODEL_COLUMNS,
    Column("gpu", "text", ("gpu_type", "gpu_name", "device", "accelerator")),
    Column("gpus", "count", ("num_gpus", "n_gpus", "gpu_count")),
    Column("tensor_parallel", "count", ("tp", "tensor_parallel_size")),
    Column("expert_parallel", "count", ("ep", "expert_parallel_size")),
    Column("attention_dp", "count"),
    Column("engine", "text", ("framework",)),
    Column("precision", "text", ("quantization",)),
    Column("kv_precision", "text", ("kv_cache_dtype",)),
    Column("year", "count"),
    Column("load", "text"),
    Column("input_tokens", aliases=("isl", "input_len")),
    Column("output_tokens", aliases=("osl", "output_len")),
    Column("concurrency", aliases=("max_concurrency", "batch_size", "batch", "users")),
    Column("cached_share"),
    Column("price"),
    Column("tpot_ms", aliases=("mean_tpot_ms",)),
    Column("ttft_ms", aliases=("mean_ttft_ms",)),
    Column("request_rate", "text"),
    *(Column(name) for name in ("completed", "total_input_tokens", "total_output_tokens")),
)
_POSITIVE = (
    *(THROUGHPUT, "gpus", "tensor_parallel", "expert_parallel", "attention_dp", "concurrency"),
    *("input_tokens", "output_tokens", "price", "completed"),
)

_GAUSS_NEWTON_STEPS = 6
_STUDENT_DEGREES = 4
_IMPLAUSIBLE_RATIO = 6
_MOST_CALIBRATION_ROWS = 3000


# Reading


@dataclass(frozen=True, kw_only=True)
class ServingRow:
    row: int
    name: str
    shape: Shape
    server: Server
    splits: Splits
    requests: Requests
    concurrency: float
    """Infinite for an offline run."""
    cells: Mapping[str, Any]


@dataclass(frozen=True)
class ServingTable:
    name: str
    rows: tuple[ServingRow, ...]
    notes: tuple[Diagnostic, ...]


def holds_serving_rows(source: TableSource) -> bool:
    """Whether a table's measurements are those of serving."""
    from isocost.hardware.speed_table import _COLUMNS as training_columns

    raw = open_table(source, lambda header: is_known((*_COLUMNS, *training_columns), header))
    return bool({key(it) for it in (THROUGHPUT, *_MEASURED.aliases)} & set(map(key, raw.headers)))


def _shape(cells: Mapping[str, Any], model: Shape | None) -> Shape:
    if shape := table_shape(cells) or typed_shape(cells.get("shape", ""), {}) or model:
        return shape
    raise messages.serving_row_needs("model")


def _load(cells: Mapping[str, Any]) -> tuple[float, bool]:
    """The concurrency, and whether the batch is static."""
    stated = cells.get("load", "closed-loop" if "concurrency" in cells else "offline")
    load = next((it for it in LOADS if key(it) == key(stated)), None)
    if load is None:
        raise unknown_name("load", stated, LOADS)
    if cells.get("request_rate", "inf").lower() not in ("inf", "infinity"):
        # Arrivals set the throughput. Little's law gives the requests in flight that it implies.
        if not {THROUGHPUT, "tpot_ms"} <= cells.keys():
            raise messages.paced_run_needs_latency()
        seconds = 1e-3 * (cells["tpot_ms"] + cells.get("ttft_ms", 0) / cells["output_tokens"])
        return max(cells[THROUGHPUT] * seconds, 1), False
    if load != "offline" and "concurrency" not in cells:
        raise messages.serving_row_needs("concurrency")
    most = min(cells.get("concurrency", np.inf), cells.get("completed", np.inf))
    return max(most, 1), load == "static-batch"


def _serving_row(
    cells: dict[str, Any],
    defaults: Mapping[str, Any],
    measured: Mapping[str, Any],
    gpus: dict[str, Gpu],
) -> ServingRow:
    for name in ("input_tokens", "output_tokens"):
        if cells.get("completed") and f"total_{name}" in cells:
            cells.setdefault(name, cells[f"total_{name}"] / cells["completed"])
    if cells.keys() & _REPLICA:
        defaults = {name: it for name, it in defaults.items() if name not in _REPLICA}
    cells = {**defaults, **cells}
    for name in _POSITIVE:
        if cells.get(name, 1) <= 0:
            raise messages.serving_cell_not_positive(name, cells[name])
    for name in ("gpu", "input_tokens", "output_tokens"):
        if name not in cells:
            raise messages.serving_row_needs(name)
    gpu = cells["gpu"]
    if isinstance(gpu, str):
        gpu = gpus[gpu] = gpus.get(gpu) or find_gpu(gpu, cells.get("gpu_file"))
    shape = _shape(cells, cells.get("model"))
    concurrency, static = _load(cells)
    return ServingRow(
        row=cells["row"],
        name=cells.get("name") or cells.get("shape") or f"row {cells['row']}",
        shape=shape,
        server=make_server(gpu, measured, **{name: cells.get(name) for name in _SETTINGS}),
        splits=stated_splits(shape, cells) or Splits(tp=1),
        requests=Requests(
            input_tokens=max(cells["input_tokens"], 1),
            output_tokens=max(cells["output_tokens"], 1),
            cached_share=check_cached_share(cells.get("cached_share", 0.0)),
            disaggregated=bool(cells.get("disaggregated")),
            static=static,
        ),
        concurrency=concurrency,
        cells=cells,
    )


def read_serving(
    sources: Sequence[TableSource],
    defaults: Mapping[str, Any],
    profile: ServingProfile | None = None,
) -> ServingTable:
    """A blank cell takes its value from `defaults`, whose `model` is a shape, or the profile."""
    measured = profile.settings if profile else {}
    tables = [read_table(source, _COLUMNS) for source in sources]
    rows, gpus = [], dict[str, Gpu]()
    for table in tables:
        for record in table.records():
            with in_row(table.name, record["row"]):
                rows.append(_serving_row(record, without_none(defaults), measured, gpus))
    notes = tuple(note for table in tables for note in table.notes)
    return ServingTable(", ".join(table.name for table in tables), tuple(rows), notes)


# Predicting


def _stacked(records: Sequence[Any]) -> Any:
    columns = {name: np.array([vars(it)[name] for it in records]) for name in vars(records[0])}
    return type(records[0])(**columns)


@dataclass(frozen=True)
class RowArrays:
    shapes: ShapeArrays
    servers: ServerArrays
    splits: Splits
    requests: Requests
    concurrency: FloatArray

    @classmethod
    def of(cls, rows: Sequence[ServingRow], profile: ServingProfile | None = None) -> "RowArrays":
        return cls(
            stack_shapes([row.shape for row in rows]),
            stack_servers([row.server for row in rows], profile),
            _stacked([row.splits for row in rows]),
            _stacked([row.requests for row in rows]),
            np.array([row.concurrency for row in rows], float),
        )

    def replica(self, constants: Constants, log_factors: np.ndarray) -> Replica:
        """`log_factors` is (FACTORS,) or (FACTORS, rows)."""
        return Replica(
            self.shapes, self.servers, self.splits, self.requests, constants, log_factors
        )

    def performance(self, constants: Constants, log_factors: np.ndarray) -> Performance:
        return self.replica(constants, log_factors).under_load(self.concurrency)

    def sensitivities(self, constants: Constants, log_factors: np.ndarray) -> np.ndarray:
        return sensitivities(
            lambda nudged: 1 / self.performance(constants, nudged).output_tokens_per_s, log_factors
        )


# Calibrating


@dataclass(frozen=True)
class CalibratedServing:
    profile: ServingProfile
    rows: list[ServingRow]
    measured: FloatArray
    uncalibrated: FloatArray
    left_out: FloatArray
    """Each row's throughput as the others predict it."""


def _shared_settings(rows: Sequence[ServingRow]) -> dict[str, str | int]:
    values = {name: {getattr(row.server, name) for row in rows} for name in _SETTINGS}
    values["gpu"] = {row.server.gpu.name for row in rows}
    return {name: found.pop() for name, found in values.items() if len(found) == 1}


def calibrate_serving(
    table: ServingTable, *, allow_slow: bool = False, constants: Constants | None = None
) -> CalibratedServing:
    """The posterior of the log factors θ, by Gauss-Newton with Student-t weights on the rows.

    With J the Jacobian of log seconds, Λ the prior's precision and W the rows', the covariance is
    (Λ + JᵀWJ)⁻¹. A row's residual when it is left out is its own over 1 − its leverage.
    """
    rows = [row for row in table.rows if THROUGHPUT in row.cells]
    if not rows:
        raise messages.no_serving_measurements(table.name)
    if len(rows) > _MOST_CALIBRATION_ROWS:
        raise messages.too_many_serving_rows(len(rows), _MOST_CALIBRATION_ROWS)
    arrays, constants = RowArrays.of(rows), constants or serving_constants()
    measured = np.array([row.cells[THROUGHPUT] for row in rows])
    groups = [row.server.group_spreads() for row in rows]
    spreads = {name: spread for each in groups for name, spread in each.items()}
    member = np.array([[name in each for name in spreads] for each in groups], float)
    prior = np.diag(np.concatenate(list(spreads.values())) ** -2.0)
    variance = scatter_variance(arrays.shapes)

    def log_factors(theta: np.ndarray) -> np.ndarray:
        return np.transpose(member @ theta.reshape(-1, len(FACTORS)))

    def throughput(theta: np.ndarray) -> FloatArray:
        return np.asarray(arrays.performance(constants, log_factors(theta)).output_tokens_per_s)

    theta = np.zeros(len(prior))
    uncalibrated = throughput(theta)
    ratio = float(np.median(measured / uncalibrated))
    known = all(row.server.gpu.peak_known for row in rows)
    if known and (
        ratio > _IMPLAUSIBLE_RATIO / 2 or (ratio * _IMPLAUSIBLE_RATIO < 1 and not allow_slow)
    ):
        raise messages.serving_throughput_implausible(table.name, ratio)
    weights = 1 / variance
    for _ in range(_GAUSS_NEWTON_STEPS):
        residual = np.log(throughput(theta) / measured)
        sensitivity = arrays.sensitivities(constants, log_factors(theta))
        jacobian = (member[:, :, None] * sensitivity[:, None, :]).reshape(len(rows), -1)
        covariance = np.linalg.inv(prior + (jacobian.T * weights) @ jacobian)
        leverage = weights * (jacobian @ covariance * jacobian).sum(axis=1)
        target = residual + jacobian @ theta
        theta = covariance @ (jacobian.T * weights) @ target
        residual = target - jacobian @ theta
        weights = (_STUDENT_DEGREES + 1) / (_STUDENT_DEGREES * variance + residual**2)
    profile = ServingProfile(
        log_factors=dict(
            zip(spreads, map(tuple, theta.reshape(len(spreads), -1).tolist()), strict=True)
        ),
        covariance=tuple(map(tuple, covariance.tolist())),
        rows=len(rows),
        gpus=tuple(sorted({row.server.gpu.name for row in rows})),
        settings=_shared_settings(rows),
        constants=constants,
        training_constants=fitted().constants,
    )
    left_out = measured * np.exp(residual / (1 - leverage))
    return CalibratedServing(profile, rows, measured, uncalibrated, left_out)
