"""Speed tables: a row for each configuration, with its blank cells filled in."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from isocost.arguments import pick
from isocost.config.run_config import RunConfig
from isocost.config.stacks import CHOICES, SHARDINGS, standard_spelling
from isocost.errors import Diagnostic, InputError
from isocost.hardware.catalogue import Gpu, match_gpu
from isocost.hardware.layout import (
    FULL,
    LAYOUT_FIELDS,
    SPLITS,
    LayoutArrays,
    Workload,
    make_workload,
    stack_layouts,
    stated_gpus,
    without_recomputation,
)
from isocost.hardware.memory import NEAR_LEANEST, allocated_gb, conceivable_gb, memory_gb, usable_gb
from isocost.hardware.prediction import Speed, check_sizes, default_batch, speeds_of
from isocost.hardware.search import LayoutCandidates, best_of_each, evaluate, every_layout
from isocost.hardware.setup import SettingOptions, Setup, SetupOptions, make_setup, usual_stack
from isocost.hardware.step_time import tokens_per_second
from isocost.messages import hardware as messages
from isocost.messages import unknown_name
from isocost.runs.columns import (
    EXPERT_COLUMNS,
    SHAPE_COLUMNS,
    chosen_match,
    parse_assignments,
    words,
)
from isocost.runs.options import TableSource
from isocost.runs.run_table import row_shape
from isocost.runs.tables import Column, read_table
from isocost.shapes.arrays import join, stack_shapes, take
from isocost.shapes.models import typed_shape
from isocost.shapes.shape import DEFAULT_CONTEXT, Shape

_COUNTS = ("gpus_per_node", "loss_chunks", "virtual_stages", "dp", "tp", "pp", "cp", "ep")
_FLAGS = (
    "compiled",
    "flash_attention",
    "sequence_parallel",
    "tp_overlap",
    "master_weights",
    "balanced_routing",
)
_RARE_SIZES = (
    *("dense_ffn", "window", "windowed_layers"),
    *("kv_rank", "q_rank", "rope_dim", "latent_value_dim"),
)
MODEL_COLUMNS = (*SHAPE_COLUMNS, *EXPERT_COLUMNS, *(Column(it, "count") for it in _RARE_SIZES))
_TOTAL, _PER_GPU = "tokens_per_s", "tokens_per_s_per_gpu"
_DEVICE_WORDS = ("gpu", "device", "gcd", "chip", "rank", "accelerator")
_PREFIX = "((throughput|speed|train|training|perf|performance|avg|average|mean|median)_)*"
_TOKENS, _A_SECOND = "tok(en)?s?_?", "(per_?)?(s|sec|second)_?"
_A_GPU = f"(per_?)?({'|'.join(_DEVICE_WORDS)})_?"
# A bare `tps` is one GPU's in torchtitan and the whole job's elsewhere, so it is neither.
_RATE = f"({_TOKENS}{_A_SECOND}|[tw]ps_?)"
_PER_GPU_HEADER = f"{_PREFIX}({_RATE}{_A_GPU}|{_A_GPU}{_RATE}|{_TOKENS}{_A_GPU}{_A_SECOND}|tgs)"
_ROUNDING = 0.05
_COLUMNS = (
    # First, or the last part of `tokens/s/GPU` or `device/tokens_per_s` would name another column.
    Column(_PER_GPU, pattern=_PER_GPU_HEADER),
    Column("name", "text", ("run",)),
    Column("shape", "text", ("model",)),
    Column("gpu", "text", ("gpu_type", "gpu_name", "device", "accelerator")),
    Column("gpus", "count", ("num_gpus", "n_gpus", "gpu_count", "world_size")),
    Column("internode_gbps_per_node"),
    *MODEL_COLUMNS,
    Column("context", "count", ("seq_len", "seq_length", "sequence_length", "context_length")),
    Column("global_batch", "count", ("global_batch_size", "gbs")),
    Column("micro_batch", "count", ("micro_batch_size", "mbs")),
    *(Column(name, "count") for name in _COUNTS),
    *(Column(name, "flag") for name in _FLAGS),
    *(Column(name, "text") for name in CHOICES),
    Column(_TOTAL, pattern=f"{_PREFIX}((total|global)_)?{_TOKENS}{_A_SECOND}"),
    Column("peak_memory_gb"),
)

_ROWS_AT_ONCE = 25
# Of the usable memory, by the layers that are not recomputed.
_FILLED = 0.99
# Standard deviations of log speed that guessing a blank cell adds.
_BLANK_LOG_SD, _SPLIT_LOG_SD, _RECOMPUTE_LOG_SD = 0.03, 0.06, 0.08


# Reading and writing


@dataclass(frozen=True, kw_only=True)
class SpeedRow:
    """A partly given config, and what was measured of it.

    `options` and `layout` hold the stated fields of `Runtime` and `Parallelism`. Other blank cells
    are None.
    """

    row: int
    name: str | None
    shape_name: str | None
    shape: Shape | None
    gpu: str | None
    gpus: int | None
    context: int | None
    global_batch: int | None
    options: SettingOptions
    layout: Mapping[str, Any]
    tokens_per_s: float | None
    peak_memory_gb: float | None


@dataclass(frozen=True)
class SpeedTable:
    name: str
    rows: tuple[SpeedRow, ...]
    notes: tuple[Diagnostic, ...] = ()


@contextmanager
def in_row(table_name: str, row: int) -> Iterator[None]:
    """Say where in a table an error arose."""
    try:
        yield
    except InputError as error:
        raise messages.in_speed_row(table_name, row, error.diagnostic) from error


def _whole_job_speed(cells: dict[str, Any]) -> float | None:
    total: float | None = cells.get(_TOTAL)
    if _PER_GPU not in cells:
        return total
    gpus = cells.get("gpus") or ("dp" in cells and stated_gpus(cells))
    if not (gpus or total):
        raise messages.per_gpu_speed_needs_gpus()
    summed = cells[_PER_GPU] * gpus
    if total and gpus and abs(summed / total - 1) > _ROUNDING:
        raise messages.per_gpu_speed_contradicts_total(cells[_PER_GPU], gpus, total)
    return total or summed


def table_shape(cells: Mapping[str, Any]) -> Shape | None:
    """The model of a row with `MODEL_COLUMNS`. A window is in every layer unless it says so."""
    if not (shape := row_shape(cells)):
        return None
    sizes = {name: cells[name] for name in _RARE_SIZES if name in cells}
    if sizes.get("window"):
        sizes.setdefault("windowed_layers", shape.layers)
    return replace(shape, **sizes)


def _speed_row(cells: dict[str, Any]) -> SpeedRow:
    for name in ("gpus", "context", "global_batch", _TOTAL, _PER_GPU):
        if cells.get(name, 1) <= 0:
            raise messages.speed_cell_not_positive(name, cells[name])
    layout = {name: cells[name] for name in LAYOUT_FIELDS if name in cells}
    for name in layout.keys() & CHOICES:
        layout[name] = standard_spelling(name, layout[name])
    return SpeedRow(
        row=cells["row"],
        name=cells.get("name", cells.get("shape")),
        shape_name=cells.get("shape", cells.get("name")),
        shape=table_shape(cells),
        gpu=cells.get("gpu"),
        gpus=cells.get("gpus"),
        context=cells.get("context"),
        global_batch=cells.get("global_batch"),
        options=pick(SettingOptions, cells),
        layout=layout,
        tokens_per_s=_whole_job_speed(cells),
        peak_memory_gb=cells.get("peak_memory_gb"),
    )


def _assignments(column: str | Sequence[str] | None) -> dict[str, str]:
    """The header that the user gives each column. An empty one rules the column out."""
    known, headers = [each.name for each in _COLUMNS], {}
    for name, header in parse_assignments(column, "column", f"{_TOTAL}=Speed"):
        if name.lower() not in known:
            raise unknown_name("column", name, known)
        headers[name.lower()] = header
    # The speed that the user names is the speed.
    if headers.get(_TOTAL) or headers.get(_PER_GPU):
        return {_TOTAL: "", _PER_GPU: ""} | headers
    return headers


def read_speeds(source: TableSource, column: str | Sequence[str] | None = None) -> SpeedTable:
    """Any column may be absent and any cell blank. GPU names are not looked up."""
    headers = _assignments(column)
    assigned = {it: headers[it.name] for it in _COLUMNS if headers.get(it.name)}
    others = [it for it in _COLUMNS if it.name not in (*headers, *headers.values())]
    asked = [Column(header, it.kind, required=True) for it, header in assigned.items()]
    table = read_table(source, [*asked, *others])
    found = table.headers.get(_TOTAL, "")
    if _TOTAL not in headers and set(words(found)) & set(_DEVICE_WORDS):
        raise messages.speed_header_ambiguous(table.name, found)
    units = {it: chosen_match(it, table.headers[header]).unit for it, header in assigned.items()}
    rows = []
    for record in table.records():
        cells = {name: cell for name, cell in record.items() if name not in assigned.values()}
        for each, header in assigned.items():
            if header in record:
                is_number = each.kind == "number"
                cells[each.name] = record[header] * units[each] if is_number else record[header]
        with in_row(table.name, record["row"]):
            rows.append(_speed_row(cells))
    return SpeedTable(table.name, tuple(rows), table.notes)


def speed_row(
    config: RunConfig, gpu_name: str, tokens_per_s: float, peak_memory_gb: float | None
) -> dict[str, Any]:
    """The cells of one measurement of a resolved config, as `read_speeds` reads them back."""
    software = dict(pick(SettingOptions, vars(config.runtime)))
    if software["attention_kernel"] == "usual":
        del software["attention_kernel"]
    rare = {name: getattr(config.shape, name) for name in ("dense_layers", *_RARE_SIZES)}
    return {
        "shape": config.shape_label,
        "gpu": gpu_name,
        "gpus": config.parallelism.gpus,
        "tokens_per_s": tokens_per_s,
        "peak_memory_gb": peak_memory_gb,
        **{column.name: getattr(config.shape, column.name) for column in SHAPE_COLUMNS},
        "shared_ffn": config.shape.shared_ffn,
        **{name: size for name, size in rare.items() if size},
        "context": config.phase.context,
        "global_batch": config.phase.global_batch,
        **vars(config.parallelism),
        **software,
        "optimizer": config.optimizer.name,
    }


# Filling in blank cells


@dataclass(frozen=True)
class Configurations:
    """Rows that share a setup."""

    positions: list[int]
    chosen: LayoutCandidates
    """One for each position."""
    guess_log_sd: np.ndarray
    """The uncertainty that blank cells add."""


def _shape(row: SpeedRow) -> Shape:
    if row.shape is not None:
        return row.shape
    if shape := typed_shape(row.shape_name or "", {}):
        return shape
    raise messages.speed_row_needs_model()


def _completed(row: SpeedRow, context: int) -> SpeedRow:
    stack_layouts([row.layout])  # Refuses a wrong value while its row is known.
    split = stated_gpus(row.layout)
    gpus, context = row.gpus or split, row.context or context
    if gpus % split or (gpus != split and all(name in row.layout for name in SPLITS)):
        raise messages.splits_contradict_gpus(split, gpus)
    check_sizes(gpus, row.global_batch, context)
    batch = row.global_batch or default_batch(gpus, context, row.layout)
    return replace(row, shape=_shape(row), gpus=gpus, context=context, global_batch=batch)


def _likeliest(
    candidates: LayoutCandidates, given: LayoutArrays, stack_is_stated: bool
) -> LayoutCandidates:
    """For each row the fastest that fits, since people report the settings that they tuned."""
    searched = np.isnan(given.micro_batch)[candidates.entry]
    peak_gb = np.where(searched, *(evaluate(it, candidates) for it in (memory_gb, allocated_gb)))
    leanest = np.full(len(candidates.work.gpus), np.inf)
    np.minimum.at(leanest, candidates.entry, peak_gb)
    # Whoever chose the micro-batch chose one that fits, so it may use the headroom.
    gpu = candidates.setup.gpu
    room = np.where(np.isnan(given.micro_batch), usable_gb(gpu), conceivable_gb(gpu))
    room = np.where(leanest <= room, room, NEAR_LEANEST * leanest)[candidates.entry]
    merit = evaluate(tokens_per_second, candidates) * (peak_gb <= room)
    if stack_is_stated:
        usual = SHARDINGS.index(candidates.setup.runtime.traits.shardings[0])
        merit *= 1 + (candidates.layout.sharding == usual)
    return candidates.kept(best_of_each(candidates.entry, merit))


def _guess_log_sd(given: LayoutArrays, chosen: LayoutArrays) -> np.ndarray:
    guesses = [
        _SPLIT_LOG_SD * np.isnan(given.dp * given.tp) * (chosen.dp * chosen.tp > 1),
        _BLANK_LOG_SD * np.isnan(given.micro_batch),
        _BLANK_LOG_SD * np.isnan(given.virtual_stages) * (chosen.pp > 1),
        np.where(chosen.recompute == FULL, _RECOMPUTE_LOG_SD, _BLANK_LOG_SD)
        * np.isnan(given.recompute),
    ]
    return np.linalg.norm(guesses, axis=0)


def _with_spare_layers(
    work: Workload, setup: Setup, given: LayoutArrays, chosen: LayoutArrays
) -> Workload:
    """A run that lacks room for all its activations recomputes only as many layers as it must."""
    guessed = np.isnan(given.recompute) & (chosen.recompute == FULL)
    if not guessed.any():
        return work
    least = memory_gb(work, chosen, setup.rates)
    most = memory_gb(work, without_recomputation(chosen), setup.rates)
    spare = (_FILLED * usable_gb(setup.gpu) - least) / np.maximum(most - least, 1e-9)
    return replace(work, spare_layers=guessed * np.clip(spare, 0, 1))


def _configure(
    name: str, rows: list[SpeedRow], setup: Setup
) -> tuple[LayoutCandidates, np.ndarray]:
    sizes = np.array([(row.context, row.gpus, row.global_batch) for row in rows], dtype=float)
    work = make_workload(stack_shapes([_shape(row) for row in rows]), *sizes.T)
    given = stack_layouts([row.layout for row in rows])
    layouts = []
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        block = slice(first, first + _ROWS_AT_ONCE)
        valid = every_layout(take(work, block), setup, take(given, block))
        valid = valid.kept(valid.layout.micro_batch <= valid.replica_batch())
        missing = np.setdiff1d(np.arange(len(rows[block])), valid.entry)
        if len(missing):
            entry = first + missing[0]
            with in_row(name, rows[entry].row):
                raise messages.speed_row_has_no_layout(
                    setup.runtime.stack, int(work.global_batch[entry]), int(work.gpus[entry])
                )
        layouts.append(_likeliest(valid, take(given, block), "stack" in rows[0].options).layout)
    chosen = join(layouts)
    work = _with_spare_layers(work, setup, given, chosen)
    return LayoutCandidates(work, setup, np.arange(len(rows)), chosen), _guess_log_sd(given, chosen)


def _row_options(row: SpeedRow, defaults: SetupOptions) -> dict[str, Any]:
    gpu = row.gpu or defaults.get("gpu")
    if not (gpu or defaults.get("profile")):
        raise messages.speed_row_needs_gpu()
    stack = defaults.get("stack") or usual_stack(_shape(row), defaults.get("profile"))
    return {"gpu": gpu, "stack": stack, **row.options}


def _setup(options: Any, devices: Sequence[Gpu]) -> Setup:
    unlisted = isinstance(options["gpu"], str) and match_gpu(options["gpu"], devices)
    return make_setup(measured=True, **options | {"gpu": unlisted or options["gpu"]})


def configurations(
    table: SpeedTable, defaults: SetupOptions, context: int, devices: Sequence[Gpu] = ()
) -> Iterator[Configurations]:
    """A blank cell takes its value from `defaults`, or else gets the usual choice.

    A layout that a row states is taken as it is, even where the stack is not known to run it.
    `devices` are known beside the catalogue's.
    """
    rows, positions_of = [], defaultdict(list)
    for position, row in enumerate(table.rows):
        with in_row(table.name, row.row):
            rows.append(_completed(row, context))
            options = tuple(_row_options(row, defaults).items())
            positions_of[options, "stack" in row.options].append(position)
    for (options, _), positions in positions_of.items():
        with in_row(table.name, rows[positions[0]].row):
            setup = _setup({**defaults, **dict(options)}, devices)
        alike = [rows[position] for position in positions]
        yield Configurations(positions, *_configure(table.name, alike, setup))


def predict_rows(
    table: SpeedTable, defaults: SetupOptions, context: int = DEFAULT_CONTEXT
) -> list[tuple[Setup, Speed]]:
    """A prediction for every row, in order."""
    answers: dict[int, tuple[Setup, Speed]] = {}
    for each in configurations(table, defaults, context):
        speeds = speeds_of(each.chosen, each.guess_log_sd)
        answers |= {
            i: (each.chosen.setup, it) for i, it in zip(each.positions, speeds, strict=True)
        }
    return [answers[position] for position in sorted(answers)]
