"""Weights and optimizer state on disk, through PyTorch's distributed checkpoints.

The files are safetensors, whose headers say where each shard belongs. There is no pickle, so
loading runs no code, and any layout can load what another saved.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import (
    HuggingFaceStorageReader,
    HuggingFaceStorageWriter,
)
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from isocost.errors import InputError


@contextmanager
def _explained(what: str, fix: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            reason = getattr(cause, "strerror", None) or cause
            raise InputError(f"Cannot {what}: {reason}. {fix}") from error


def save_state(state: dict[str, Tensor], folder: Path, *, alone: bool) -> None:
    writer = HuggingFaceStorageWriter(str(folder), save_distributed=True)
    with _explained(f"write {folder}", "Fix that, and the same command will resume."):
        save(state, storage_writer=writer, no_dist=alone)


def load_state(state: dict[str, Tensor], folder: Path, *, alone: bool) -> None:
    """Fill the tensors of `state` in place."""
    reader = HuggingFaceStorageReader(str(folder))
    with _explained(f"read {folder}", "Restore it, or remove it to resume from further back."):
        load(state, storage_reader=reader, no_dist=alone)
