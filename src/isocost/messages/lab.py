"""What the lab refuses."""

from collections.abc import Sequence
from difflib import get_close_matches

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
def lab_upload_not_held(name: str, key: str) -> str:
    return (
        f"The lab holds no file {key[:60]!r} for {option(name)}. It keeps files only while it "
        "runs: add the file again, or choose from the list."
    )


@input_error
def lab_needs_file(name: str) -> str:
    return f"Add a file for {option(name)}: drop it anywhere on this page."


def nearest_setting(name: str, known: Sequence[str]) -> str | None:
    return next(iter(get_close_matches(name, known, n=1)), None)


@input_error
def lab_unknown_setting(name: str, view: str, known: Sequence[str]) -> str:
    meant = nearest_setting(name, known)
    hint = f" Did you mean {meant}?" if meant else ""
    return f"The address has {name[:60]!r}, which is not a setting of {view}.{hint}"


@input_error
def lab_setting_repeated(name: str, values: Sequence[str]) -> str:
    return f"The address gives {option(name)} as {' and as '.join(values)}. Give one."


@input_error
def lab_not_yes_or_no(name: str, value: str) -> str:
    return f"{option(name)} is {value!r}. Give yes or no."


@input_error
def lab_value_too_long(name: str, most: int) -> str:
    return f"{option(name)} is over {most:,} characters long. Shorten it."


@input_error
def lab_model_is_not_a_shape(name: str, model: str) -> str:
    return (
        f"{option(name)} is {model!r}. Give WIDTHxLAYERS, as in 4096x32, or WIDTHxLAYERSxFFN, or "
        "add the model's config.json."
    )


@input_error
def lab_example_speeds_for_own_curves() -> str:
    return (
        "The example's speeds were timed on other models than yours. Add your own "
        f"{option('speeds')}, or have them predicted."
    )


@input_error
def lab_pinned_plan_refused(cause: str) -> str:
    return f"The pinned plan cannot be made again. {cause}"


@input_error
def lab_launch_needs_gpu() -> str:
    return f"A plan in FLOPs has no launch files. Choose a {option('gpu')}."
