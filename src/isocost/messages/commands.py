"""Refusals of a command's arguments and outputs."""

from collections.abc import Sequence

from isocost.messages import command, input_error, option

# Arguments


@input_error
def wrong_argument_type(name: str, found: str, expected: Sequence[str]) -> str:
    return f"{option(name)} is of type {found}. Give {' or '.join(expected)}."


@input_error
def arguments_do_not_bind(name: str, reason: str) -> str:
    return f"Cannot call {command(name)}: {reason}."


# Outputs


@input_error
def output_options_collide(name: str, path: str, other: str, other_path: str) -> str:
    return (
        f"{option(name, path)} collides with {option(other, other_path)}. Give each its own path."
    )


@input_error
def output_belongs_to_folder(name: str, file: str, kind: str, folder: str) -> str:
    return f"{option(name, file)} belongs to the {kind} in {folder}. Name another file."


@input_error
def output_option_is_no_file(name: str, file: str) -> str:
    return f"{option(name, file)} is a folder or a device. Name a file."


@input_error
def report_replaces_other_file(file: str) -> str:
    return f"{option('report')} would replace {file}, which is not a page. Name an .html file."
