"""What the lab refuses."""

from collections.abc import Sequence

from isocost.errors import InputError, diagnostic, refusal
from isocost.messages import input_error, option
from isocost.units import format_count


class UploadTooLargeError(InputError):
    pass


@input_error
def lab_port_out_of_range(port: int, most: int) -> str:
    return f"{option('port')} is {port}. Give 1 to {most}, or 0 for any that is free."


@input_error
def lab_cannot_listen(port: int, reason: str) -> str:
    return (
        f"Cannot listen on port {port}: {reason}. Give another {option('port')}, or 0 for any "
        "that is free."
    )


@diagnostic
def lab_foreign_host() -> str:
    return "The lab answers only to 127.0.0.1 and localhost. Use the address that it printed."


@diagnostic
def lab_foreign_origin() -> str:
    return "The lab answers only its own page. Use the address that it printed."


@refusal(UploadTooLargeError)
def lab_upload_too_large(most_bytes: int) -> str:
    return (
        f"The file is past the lab's limit of {format_count(most_bytes)} bytes. "
        "Run `isocost fit FILE -o law.json`, and add law.json here."
    )


@input_error
def lab_upload_not_held(key: str, kinds: Sequence[str]) -> str:
    return (
        f"The lab holds no {' or '.join(kinds)} called {key!r}. It keeps uploads only while it "
        "runs: add the file again, or choose from the list."
    )


@input_error
def lab_value_too_long(name: str, most: int) -> str:
    return f"{option(name)} is over {most} characters long. Shorten it."


@input_error
def lab_model_is_not_a_shape(model: str) -> str:
    return (
        f"The shape is {model!r}. Give WIDTHxLAYERS, as in 4096x32, or WIDTHxLAYERSxFFN. Configs "
        "and hub names are for the command line."
    )
