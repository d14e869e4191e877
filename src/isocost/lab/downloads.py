"""The files that a question's answer can be saved as."""

import io
import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from zipfile import ZipFile

from isocost.files import csv_rows
from isocost.lab.answers import report_of
from isocost.lab.questions import SAVED_LAW, Question
from isocost.laws.saved import save_law
from isocost.messages import lab as messages
from isocost.planning.result import PricedPlan


class Download(NamedTuple):
    label: str
    file_name: str
    """With {view} for the view's name."""
    media_type: str
    make: Callable[[Question], str | bytes]
    view: str | None = None
    """The only view that has it."""


def _json(question: Question) -> str:
    return json.dumps(question.result.to_dict(), allow_nan=False, indent=1)


def _csv(question: Question) -> str:
    frame = question.result.to_frame()
    return csv_rows(frame.columns, frame.itertuples(index=False))


def _law(question: Question) -> str:
    fit: Any = question.result
    with TemporaryDirectory() as folder:
        save_law(fit.law, Path(folder, SAVED_LAW))
        return Path(folder, SAVED_LAW).read_text(encoding="utf-8")


def _launch_files(question: Question) -> bytes:
    if not isinstance(question.result, PricedPlan):
        raise messages.lab_launch_needs_gpu()
    archive = io.BytesIO()
    with TemporaryDirectory() as folder, ZipFile(archive, "w") as zipped:
        exported = question.plan(export=folder).exported
        for file in exported.files.values():
            zipped.write(file, file.name)
        if left_out := [f"{tool}: {reason}\n" for tool, reason in exported.left_out.items()]:
            zipped.writestr("left-out.txt", "".join(left_out))
    return archive.getvalue()


DOWNLOADS = {
    "/report.html": Download(
        "Report", "{view}.html", "text/html", lambda it: report_of(it).to_html()
    ),
    "/result.json": Download("JSON", "{view}.json", "application/json", _json),
    "/result.csv": Download("CSV", "{view}.csv", "text/csv", _csv),
    "/command.sh": Download(
        "Command", "{view}.sh", "text/x-shellscript", lambda it: f"{it.result.command}\n"
    ),
    "/law.json": Download("Law", SAVED_LAW, "application/json", _law, "fit"),
    "/launch.zip": Download("Launch files", "launch.zip", "application/zip", _launch_files, "plan"),
}
"""By their paths on the server."""
