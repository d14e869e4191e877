"""Writing a plan's launch files into a folder."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from isocost.errors import InputError, NoAnswerError, unknown_name
from isocost.files import FilePath, write_atomically, write_output
from isocost.planning.exports import hugging_face, megatron, run_file, torchtitan
from isocost.planning.exports.launch import Launch, require_dense
from isocost.results import Facts

CHECKSUM_FILE = ".isocost.sha256"
"""What the last export wrote, as `sha256sum` lists it, so that the next replaces nothing else."""


class Tool(NamedTuple):
    name: str
    file_name: str
    render: Callable[[Launch], str]


TRAINERS = {
    "isocost": Tool("isocost train", run_file.FILE_NAME, run_file.run_file),
    "megatron": Tool("Megatron-LM", "megatron.sh", megatron.megatron_script),
    "torchtitan": Tool("torchtitan", f"{torchtitan.MODULE_NAME}.py", torchtitan.torchtitan_module),
}
"""By the name of the stack that prices each."""
_TOOLS = {"transformers": Tool("transformers", "config.json", hugging_face.config_json), **TRAINERS}


@dataclass(frozen=True)
class Exported:
    files: dict[str, Path]
    """By tool."""
    left_out: dict[str, str]
    """The reason, by tool."""

    def section(self) -> Facts:
        written = [(tool, str(file)) for tool, file in self.files.items()]
        reasons = [(tool, f"no file: {reason}") for tool, reason in self.left_out.items()]
        return Facts("Exports", written + reasons)


def _checksum(file_name: str, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()}  {file_name}\n".encode()


def _earlier_export(folder: Path) -> list[Path]:
    """The files that an export may replace. It stops at one that is the user's own work."""
    record = folder / CHECKSUM_FILE
    checksums = record.read_bytes() if record.is_file() else b""
    found = [file for tool in _TOOLS.values() if (file := folder / tool.file_name).exists()]
    for file in found:
        if not file.is_file() or _checksum(file.name, file.read_bytes()) not in checksums:
            raise InputError(
                f"Exporting would replace {file}, which was edited or is not from an export. "
                "Remove it, or name another folder."
            )
    return found


def export(
    folder: FilePath, launch: Launch, by_stack: Mapping[str, Launch] | None = None
) -> Exported:
    """A file for each tool that can run its launch: the one in `by_stack`, or else `launch`."""
    launches, target = by_stack or {}, Path(folder).expanduser()
    for stack in launches.keys() - TRAINERS.keys():
        raise unknown_name("stack to export for", stack, TRAINERS)
    texts, files, left_out = {}, {}, {}
    for stack, tool in _TOOLS.items():
        try:
            require_dense(launch.shape)
            texts[target / tool.file_name] = tool.render(launches.get(stack, launch))
            files[tool.name] = target / tool.file_name
        except NoAnswerError as reason:
            left_out[tool.name] = str(reason)
    # A file left from another plan would launch the wrong run.
    for stale in set(_earlier_export(target)) - texts.keys():
        stale.unlink()
    for file, text in texts.items():
        write_output(file, text)
    checksums = b"".join(_checksum(file.name, text.encode()) for file, text in texts.items())
    write_atomically(target / CHECKSUM_FILE, checksums)
    return Exported(files, left_out)
