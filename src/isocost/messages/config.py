"""Refusals of a run's config and of its file."""

from collections.abc import Sequence
from difflib import get_close_matches

from isocost.messages import input_error

# The config


@input_error
def shape_lacks_sizes() -> str:
    return "Give at least width and layers."


@input_error
def shape_size_type(name: str, value: object, *, is_switch: bool) -> str:
    return f"{name} is {value!r}. Give {'true or false' if is_switch else 'a whole number'}."


@input_error
def sizes_need_experts(sizes: Sequence[str]) -> str:
    return f"Only a mixture has {', '.join(sizes)}. Give experts too, or leave that out."


@input_error
def warmup_overlaps_decay(warmup_steps: int, steps: int) -> str:
    return (
        f"A warm-up of {warmup_steps:,} steps does not end before the decay of a run of "
        f"{steps:,} steps. Shorten the warm-up or the cooldown, or raise tokens."
    )


@input_error
def needs_one_phase(phases: int) -> str:
    return f"The run has {phases} phases, and this takes a run of one phase."


@input_error
def schedule_cannot_branch() -> str:
    return (
        'Runs of different lengths share a trunk only with kind = "wsd" and a fixed '
        "warmup_steps. Set both under [schedule]."
    )


# Resolving it for a device


@input_error
def parallelism_misses_devices(needed: int, devices: int) -> str:
    return (
        f"dp × tp × pp × cp is {needed:,}, and the run has {devices:,} devices. "
        "Change the parallelism or the number of processes."
    )


@input_error
def batch_not_divisible(global_batch: int, replicas: int) -> str:
    return (
        f"Cannot split a batch of {global_batch} sequences among {replicas} replicas. "
        f"Choose a multiple of {replicas}, or another number of processes."
    )


@input_error
def trainer_lacks_setting(setting: str, value: object, choices: Sequence[object]) -> str:
    return f"The trainer has no {setting} {value}. Choose from: {', '.join(map(str, choices))}."


# The run file


@input_error
def run_file_version(source: str, found: object, supported: int) -> str:
    return (
        f"{source} has format version {found}, and this isocost reads version {supported}. "
        "Upgrade isocost."
    )


@input_error
def run_file_unknown_key(source: str, key: str, known: Sequence[str]) -> str:
    nearest = get_close_matches(key.lower(), known, n=1)
    fix = f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."
    return f"{source}: {key} is not a setting. {fix}"


@input_error
def run_file_needs_table(source: str, name: str) -> str:
    return f"{source}: {name} is a table. Put its settings under a line [{name}]."


@input_error
def in_run_file(source: str, cause: str) -> str:
    return f"{source}: {cause}"
