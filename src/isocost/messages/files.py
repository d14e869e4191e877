"""Refusals of quantities that users type, and of files that they read and write."""

from isocost.messages import input_error, option
from isocost.units import format_count

_SYNTAX_RULES = {
    "JSON": "JSON takes straight double quotes, and no comments or trailing commas.",
    "TOML": 'In TOML, text and numbers such as "1.3B" go in straight quotes.',
}


# Quantities. A `name` is an `option`, or a key in a file.


@input_error
def ambiguous_comma(name: str, text: str) -> str:
    return (
        f"{name} is {text!r}, where the comma may mark thousands or decimals. Drop it, or write "
        "a decimal point."
    )


@input_error
def not_a_number(name: str, text: str) -> str:
    return f"{name} is {text!r}, not a number. Write it like 2.5, 200k, 1.3B or 1e22."


@input_error
def unknown_suffix(name: str, text: str) -> str:
    return f"{name} is {text!r}, with an unknown suffix. Use k, M, B or T."


@input_error
def quantity_out_of_range(name: str, quantity: float | str, allow_zero: bool) -> str:
    least = "zero or more" if allow_zero else "above zero"
    return f"{name} is {quantity}. Give a finite number {least}."


@input_error
def quantity_not_whole(name: str, quantity: float | str) -> str:
    return f"{name} is {quantity}. Give a whole number."


@input_error
def duration_without_unit(name: str, duration: str) -> str:
    return f"{name} is {duration!r}. Give it a unit, as in 90min, 36h, 10d or 3w."


# Inputs


@input_error
def file_not_found(path: str) -> str:
    return f"{path} does not exist. Check the path."


@input_error
def unusable_path(path: str, cause: str, *, writing: bool) -> str:
    return f"Cannot {'write' if writing else 'open'} {path}: {cause}. Check the path."


@input_error
def not_a_file(path: str) -> str:
    return f"{path} is not a file. Check the path."


@input_error
def file_too_large(path: str, size: int, limit: int) -> str:
    return (
        f"{path} holds {format_count(size)} bytes, past the limit of {format_count(limit)} for "
        "this kind of file. Check the path, or split the file."
    )


@input_error
def file_not_text(path: str) -> str:
    return f"{path} is not text. Unpack it if it is compressed, or save it as UTF-8."


# Settings files


@input_error
def settings_too_deep(path: str) -> str:
    return f"{path} is nested too deeply to be a settings file."


@input_error
def settings_not_an_object(path: str) -> str:
    return f"{path} must hold one JSON object of names and values."


@input_error
def settings_file_empty(path: str) -> str:
    return f"{path} is empty. Check the path."


@input_error
def repeated_json_key(name: str) -> str:
    return f"{name!r} is given twice, with different values"


@input_error
def invalid_syntax(path: str, language: str, cause: str, line: str) -> str:
    shown = f" That line is: {line!r}" if line else ""
    return f"{path} is not valid {language}: {cause}. {_SYNTAX_RULES[language]}{shown}"


@input_error
def setting_of_wrong_type(source: str, cause: str) -> str:
    return f"{source}: a value has the wrong type ({cause})."


@input_error
def invalid_settings(source: str, keys: list[str], causes: list[str]) -> str:
    faults = (
        f"{key}: {cause}".lstrip(": ").rstrip(".") for key, cause in zip(keys, causes, strict=True)
    )
    return f"{source}: {'; '.join(faults)}."


# Outputs


@input_error
def write_failed(path: str, cause: str | None) -> str:
    return f"Cannot write {path}: {cause}. Fix that, or name another place."


@input_error
def output_is_an_input(path: str) -> str:
    return f"{path} is an input of this command. Name another file for the output."


@input_error
def output_is_not_a_file(path: str) -> str:
    return f"Cannot write {path}: it is a folder or a device. Name a file."


@input_error
def outputs_collide(path: str) -> str:
    return f"{path} collides with another output of this command. Give each its own path."


# Stored files


@input_error
def not_a_stored_file(path: str, kind: str) -> str:
    return f"{path} is not a {kind} saved by isocost. Check the path."


@input_error
def unknown_format_version(path: str, found: object, version: int) -> str:
    return (
        f"{path} has format version {found}, and this isocost reads version {version}. Upgrade "
        "isocost."
    )


@input_error
def folder_holds_other_files(folder: str) -> str:
    return f"{folder} holds other files. Name a new folder with {option('out')}."
