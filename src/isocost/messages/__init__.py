"""The wording of every diagnostic, in a module for each folder that raises them.

Each function takes a diagnostic's values, which are numbers, names or other diagnostics, and
returns its sentence. Settings and commands are named through `option` and `command`.
"""

from collections.abc import Iterable
from difflib import get_close_matches

from isocost.errors import InputError, NoAnswerError, current_interface, diagnostic, refusal

input_error, no_answer = refusal(InputError), refusal(NoAnswerError)

LAB_CONTROLS = {
    "budget": "Dollars",
    "flops": "FLOPs, as 6ND",
    "serve": "Tokens to serve",
    "price": "$ a GPU-hour",
    "internode_gbps_per_node": "Gbit/s a node",
    "law": "Plan by",
    "overlay": "Draw beside it",
    "pin": "Pinned plan",
    "curves": "Loss curves",
    "by": "Group by",
    "at": "Forecast at",
    "params": "Parameters",
    "tokens_per_step": "Tokens a step",
    "lr": "Peak LR",
    "dp": "Data parallel",
    "tp": "Tensor parallel",
    "pp": "Pipeline stages",
    "cp": "Context parallel",
    "ep": "Expert parallel",
}
"""The lab's controls whose labels are not their names."""
_ACRONYMS = ("GPU", "GPUs", "GB", "FFN", "KV", "QK", "TP", "DP", "TTFT", "LR", "FLOPs")

_FUNCTIONS = {"next": "next_runs", "runs": "read_runs", "shapes": "match_shapes"}


def flag(name: str) -> str:
    """An argument's name as it is typed on the command line."""
    return f"--{name.replace('_', '-')}"


def control_label(name: str) -> str:
    """What the lab calls a setting, on the page and in diagnostics."""
    spelt = {word.lower(): word for word in _ACRONYMS}
    words = " ".join(spelt.get(word, word) for word in name.split("_"))
    return LAB_CONTROLS.get(name, words[:1].upper() + words[1:])


@diagnostic
def option(name: str, value: object = None) -> str:
    """A setting as the user would give it: `--gpu h100`, `gpu='h100'` or `“GPU” h100`."""
    interface = current_interface()
    if interface == "python":
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    if interface == "lab":
        label = f"“{control_label(name)}”"
        if value is None or value is True:
            return label
        return f"{label} {'no' if value is False else value}"
    if value is None or value is True:
        return flag(name)
    return flag(f"no_{name}") if value is False else f"{flag(name)} {value}"


def quoted_option(name: str, value: str) -> str:
    """An option whose value may hold spaces."""
    return option(name, value if current_interface() == "python" else f'"{value}"')


@diagnostic
def command(name: str) -> str:
    """A command by its name in the terminal, as the user would call it."""
    if current_interface() == "python":
        return f"`isocost.{_FUNCTIONS.get(name, name)}`"
    return f"`isocost {name}`"


@input_error
def unknown_name(kind: str, name: str, known: Iterable[str], fix: str = "") -> str:
    choices = list(known)
    nearest = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    return f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}. {fix}".rstrip()


@input_error
def missing_extra(module: str, extra: str, purpose: str) -> str:
    return (
        f"{purpose} needs {module}, which comes with the `{extra}` extra. "
        f'In a clone of isocost, run: pip install ".[{extra}]"'
    )
