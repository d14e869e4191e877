"""A file or DataFrame opened as a `RawTable`. Its content decides the format, not its suffix."""

import re
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path

import pandas as pd

from isocost.arguments import without_none
from isocost.files import input_file
from isocost.messages import runs as messages
from isocost.messages import unknown_name
from isocost.messages.runs import NoTableError
from isocost.runs.formats.delimited import plain_headers, read_delimited
from isocost.runs.formats.logs import log_format, prints_losses, read_console, read_log
from isocost.runs.formats.records import read_json
from isocost.runs.formats.stores import (
    is_mlflow_run,
    read_events,
    read_mlflow,
    read_parquet,
    read_workbook,
)
from isocost.runs.journal import JournalEntry, is_journal, read_journal
from isocost.runs.options import TableSource
from isocost.runs.raw_table import (
    MAX_FILE_BYTES,
    RawTable,
    Recogniser,
    TextFile,
    open_text,
    plain_text,
    table_of_frame,
)

EXAMPLE_PREFIX = "example:"
_EXAMPLES = Path(__file__).parents[1] / "examples"
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON_START = re.compile(r"(?:(?://|#|```).*\n){0,9}\s*(?:\{\s*[\"'}]|\[\s*[{\[\]])")


def _path(source: str | Path) -> Path:
    if isinstance(source, str) and source.startswith(EXAMPLE_PREFIX):
        examples = {file.stem: file for file in sorted(_EXAMPLES.glob("*.csv"))}
        name = source.removeprefix(EXAMPLE_PREFIX)
        if name not in examples:
            raise unknown_name("example", name, list(examples))
        source = examples[name]
    return input_file(source, max_bytes=MAX_FILE_BYTES)


def open_table(source: TableSource, recognises: Recogniser) -> RawTable:
    if isinstance(source, pd.DataFrame):
        return table_of_frame("the DataFrame", source, run="run", origin=str(id(source)))
    if not isinstance(source, str | Path):
        raise messages.not_a_table_source(type(source).__name__)
    path = _path(source)
    raw = _by_content(path, str(source), recognises)
    return replace(raw, run=raw.run or path.stem, origin=raw.origin or str(path))


def _by_content(path: Path, name: str, recognises: Recogniser) -> RawTable:
    with path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(_WORKBOOK_STARTS):
        return read_workbook(path, name, recognises)
    if start.startswith(b"PAR1"):
        return read_parquet(path, name)
    if "tfevents" in path.name or b"brain.Event" in start:
        return read_events(path, name)
    if is_mlflow_run(path):
        return read_mlflow(path.parent, str(Path(name).parent))
    file = open_text(path, name)
    is_printed_dict = file.head.startswith("{'") and prints_losses(file.head)
    if _JSON_START.match(file.head) and not is_printed_dict:
        is_ours = is_journal(file.head.partition("\n")[0])
        return _journal_table(path, name) if is_ours else read_json(file, recognises)
    return _log_or_table(file, recognises)


def _log_or_table(file: TextFile, recognises: Recogniser) -> RawTable:
    """A table's title or cells may quote a log, and a log may print a table of its settings."""
    has_header = False
    for row, line in plain_headers(file.head, recognises):
        if row == 0 or re.search("loss|bpb", line, re.IGNORECASE):
            return read_delimited(file, recognises)
        has_header = True
    head = plain_text(file.head)
    if form := log_format(head):
        return read_log(file, form)
    if prints_losses(head):
        try:
            return read_console(file)
        except NoTableError:
            if not has_header:
                raise
    return read_delimited(file, recognises)


def _journal_table(path: Path, name: str) -> RawTable:
    journal = read_journal(path)
    header = journal.header
    if not journal.entries:
        raise messages.nothing_logged_yet(name, "steps")
    measured = [item.name for item in fields(JournalEntry) if item.name not in ("lr", "status")]
    logged = {key: [getattr(entry, key) for entry in journal.entries] for key in measured}
    if not any(logged["val_loss"]) and journal.status == "finished":
        del logged["val_loss"]
    elif journal.status == "diverged":
        logged["val_loss"][-1] = float("inf")
    stated = {
        **asdict(header.shape),
        "shape": header.shape_name,
        "corpus": header.details.get("corpus"),
        "params": header.shape.total_params,
        "params_non_embedding": header.shape.non_embedding_params,
        "finished": journal.status != "running",
        "diverged": journal.status == "diverged",
        **{
            key: getattr(header, key)
            for key in ("seed", "context", "lr", "batch_tokens", "unique_tokens")
        },
    }
    known = without_none(stated)
    return table_of_frame(
        name,
        pd.DataFrame(logged | known),
        run=header.run,
        is_history=True,
        is_own_format=True,
        schedule=partial(_journal_schedule, path, header.planned_tokens),
    )


def _journal_schedule(journal: Path, planned_tokens: int) -> dict[str, float | str]:
    """The trainer keeps its config beside the journal."""
    from isocost.config.run_file import read_run_file

    recipe = journal.with_name("recipe.toml")
    if not recipe.is_file():
        return {"total_tokens": planned_tokens}
    return read_run_file(recipe).phase.schedule_in_tokens()
