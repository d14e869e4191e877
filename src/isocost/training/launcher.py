"""What torchrun tells a process, read without PyTorch."""

import os


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_leader() -> bool:
    return process_count() == 1 or os.environ.get("RANK") == "0"
