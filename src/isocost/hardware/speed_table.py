"""Speed tables: a row for each configuration, measured or to be predicted."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from isocost.errors import InputError
from isocost.hardware.layout import LAYOUT_FIELDS, Layout
from isocost.hardware.setup import SettingOptions
from isocost.hardware.software import Software
from isocost.options import pick
from isocost.runs.options import TableSource
from isocost.runs.run_table import row_shape
from isocost.runs.tables import Column, read_table
from isocost.runs.vocabulary import SHAPE_COLUMNS
from isocost.shapes.shape import Shape

_COUNTS = ("gpus_per_node", "loss_chunks", "virtual_stages", "dp", "tp", "pp", "cp", "ep")
_FLAGS = ("compiled", "flash_attention", "sequence_parallel", "tp_overlap", "master_weights")
_FEATURE_COLUMNS = (
    Column("qk_norm", "flag"),
    Column("experts", "count", ("num_experts",)),
    Column("top_k", "count"),
    Column("shared_ffn", "count"),
)
_SHAPE_COLUMNS = (*SHAPE_COLUMNS, *_FEATURE_COLUMNS)
_COLUMNS = (
    Column("name", "text", ("run",)),
    Column("shape", "text", ("model",)),
    Column("gpu", "text", ("gpu_type", "gpu_name", "device", "accelerator")),
    Column("gpus", "count", ("num_gpus", "n_gpus", "gpu_count", "world_size")),
    Column("internode_gbps_per_node"),
    *_SHAPE_COLUMNS,
    Column("context", "count", ("seq_len", "seq_length", "sequence_length", "context_length")),
    Column("global_batch", "count", ("global_batch_size", "gbs")),
    Column("micro_batch", "count", ("micro_batch_size", "mbs")),
    *(Column(name, "count") for name in _COUNTS),
    *(Column(name, "flag") for name in _FLAGS),
    *(
        Column(name, "text")
        for name in ("stack", "precision", "optimizer", "sharding", "recompute")
    ),
    Column("tokens_per_s", aliases=("tokens_per_second", "tokens_per_sec", "tokens_s", "tok_s")),
    Column("peak_memory_gb"),
)
_SPELLINGS = {
    "sharding": {
        **dict.fromkeys(("ddp", "noshard", "zero0"), "none"),
        **dict.fromkeys(("fsdp", "fullshard"), "zero3"),
        **dict.fromkeys(("hsdp", "hybridshard"), "hybrid"),
        "shardgradop": "zero2",
    },
    "recompute": {"false": "none", "no": "none", "true": "full", "yes": "full"},
}


@dataclass(frozen=True, kw_only=True)
class SpeedRow:
    """Blank cells are None, or absent from `options` and `layout`."""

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
    notes: tuple[str, ...] = ()


@contextmanager
def in_row(table_name: str, row: int) -> Iterator[None]:
    """Say where in a table an error arose."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In {table_name}, row {row}: {error}") from error


def _speed_row(cells: dict[str, Any]) -> SpeedRow:
    for name in ("gpus", "context", "global_batch", "tokens_per_s"):
        if cells.get(name, 1) <= 0:
            raise InputError(f"{name} is {cells[name]:g}. Give a number above zero.")
    layout = {name: cells[name] for name in LAYOUT_FIELDS if name in cells}
    for name in layout.keys() & _SPELLINGS:
        plain = re.sub(r"[\W_]", "", layout[name].lower())
        layout[name] = _SPELLINGS[name].get(plain, plain)
    shape = row_shape(cells)
    features = {each.name: cells[each.name] for each in _FEATURE_COLUMNS if each.name in cells}
    return SpeedRow(
        row=cells["row"],
        name=cells.get("name", cells.get("shape")),
        shape_name=cells.get("shape", cells.get("name")),
        shape=shape and replace(shape, **features),
        gpu=cells.get("gpu"),
        gpus=cells.get("gpus"),
        context=cells.get("context"),
        global_batch=cells.get("global_batch"),
        options=pick(SettingOptions, cells),
        layout=layout,
        tokens_per_s=cells.get("tokens_per_s"),
        peak_memory_gb=cells.get("peak_memory_gb"),
    )


def read_speeds(source: TableSource) -> SpeedTable:
    """Any column may be absent and any cell blank. GPU names are not looked up."""
    table = read_table(source, _COLUMNS)
    rows = []
    for cells in table.records():
        with in_row(table.name, cells["row"]):
            rows.append(_speed_row(cells))
    return SpeedTable(table.name, tuple(rows), table.notes)


def speed_row(
    name: str,
    shape: Shape,
    context: int,
    global_batch: int,
    gpu_name: str,
    layout: Layout,
    software: Software,
    tokens_per_s: float,
    peak_memory_gb: float | None,
) -> dict[str, Any]:
    """The cells of one measurement, as `read_speeds` reads them back."""
    return {
        "shape": name,
        "gpu": gpu_name,
        "gpus": layout.gpus,
        "tokens_per_s": tokens_per_s,
        "peak_memory_gb": peak_memory_gb,
        **{column.name: getattr(shape, column.name) for column in _SHAPE_COLUMNS},
        "context": context,
        "global_batch": global_batch,
        **vars(layout),
        **software.to_dict(),
    }
