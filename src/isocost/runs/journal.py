"""The trainer's journal: a header line, then a line of JSON for each logged step."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from isocost.arguments import without_none
from isocost.files import FilePath, from_stored, input_file, stamped, validate, write_atomically
from isocost.messages import runs as messages
from isocost.results import to_json
from isocost.shapes.shape import Shape

JOURNAL_NAME = "journal.jsonl"
MAX_JOURNAL_BYTES = 1_000_000_000
_KIND, _VERSION = "journal", 1

Status = Literal["running", "finished", "diverged"]


@dataclass(frozen=True, kw_only=True)
class JournalHeader:
    run: str
    shape_name: str
    shape: Shape
    seed: int
    context: int
    lr: float
    """The peak learning rate."""
    batch_tokens: int
    planned_tokens: int
    unique_tokens: int | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    """Anything else that describes the run, such as its device and layout."""


@dataclass(frozen=True, kw_only=True)
class JournalEntry:
    """A value that was not measured at this step is None. One that was not finite is infinite."""

    step: int
    tokens: int
    train_loss: float | None = None
    val_loss: float | None = None
    lr: float | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None
    peak_memory_gb: float | None = None
    max_expert_load: float | None = None
    """In this step, the busiest expert's tokens over the mean, averaged over a mixture's layers."""
    idle_experts: float | None = None
    """The share of all experts that got no token in this step."""
    seconds: float | None = None
    status: Status = "running"


@dataclass(frozen=True)
class Journal:
    header: JournalHeader
    entries: tuple[JournalEntry, ...]
    """In step order, without the steps that a resumed run went back over."""

    @property
    def status(self) -> Status:
        """`running` also stands for a run that was stopped or killed."""
        return self.entries[-1].status if self.entries else "running"


def start_journal(folder: FilePath, header: JournalHeader) -> None:
    """Begin or resume a journal. Entries are kept, less a last line that was cut short."""
    path = Path(folder) / JOURNAL_NAME
    earlier = path.read_bytes() if path.exists() else b""
    entries = earlier[earlier.find(b"\n") + 1 : earlier.rfind(b"\n") + 1]
    counts = {"params": header.shape.total_params, "active_params": header.shape.active_params}
    content = to_json(header) | counts
    write_atomically(path, _line(stamped(_KIND, _VERSION, content)) + entries)


def append_entry(folder: FilePath, entry: JournalEntry) -> None:
    """Add one line, after `start_journal`."""
    measured = {
        name: "inf" if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in asdict(entry).items()
        if value is not None and value != "running"
    }
    with (Path(folder) / JOURNAL_NAME).open("ab") as stream:
        stream.write(_line(measured))
        if entry.status != "running":
            stream.flush()
            os.fsync(stream.fileno())


def _line(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, allow_nan=False).encode() + b"\n"


def is_journal(first_line: str) -> bool:
    return f'"isocost-{_KIND}"' in first_line


def read_journal(path: FilePath) -> Journal:
    """Read a journal, or the one in a run's folder."""
    file = Path(path) / JOURNAL_NAME if Path(path).is_dir() else Path(path)
    # What follows the last line break is a line that a crash cut short.
    lines = input_file(file, max_bytes=MAX_JOURNAL_BYTES).read_bytes().split(b"\n")[:-1]
    try:
        header, *logged = (json.loads(line) for line in lines if line.strip())
    except (ValueError, RecursionError) as error:
        raise messages.damaged_journal(str(file)) from error
    known = from_stored(header, file, _KIND, _VERSION, JournalHeader)
    entries: list[JournalEntry] = []
    for entry in validate(list[JournalEntry], logged, file):
        while entries and entries[-1].step > entry.step:
            entries.pop()
        if entries and entries[-1].step == entry.step:
            later = without_none(asdict(entry))
            entry = JournalEntry(**{**asdict(entries.pop()), **later})
        entries.append(entry)
    return Journal(known, tuple(entries))
