"""What comparing groups of runs, and borrowing an optimizer's saving, can say."""

from collections.abc import Sequence

from isocost.errors import diagnostic
from isocost.messages import input_error, option
from isocost.units import format_scientific


@input_error
def needs_groups(name: str) -> str:
    return f"{option(name)} is for comparing the values of a column. Give {option('by')} too."


@input_error
def compared_too_far(flops: float, least: float, most: float) -> str:
    return (
        f"{option('at_flops')} is {flops:g}. Give a count of FLOPs from "
        f"{format_scientific(least, 1)} to {format_scientific(most, 1)}, such as 1e24."
    )


@diagnostic
def muon_borrowed(multiplier: Sequence[float], optimizer_known: bool) -> str:
    """`multiplier` is a value with the ends of its interval."""
    value, low, high = multiplier
    unknown = " If the law's runs used Muon already, say so in an optimizer column, and refit."
    return (
        f"Muon is taken to learn like AdamW on {value:.2f} ({low:.2f} to {high:.2f}) times the "
        "tokens. That is borrowed from one study of up to 1.6B parameters (Wen et al. 2025), in "
        f"which it shrank with size.{'' if optimizer_known else unknown}"
    )


@diagnostic
def law_of_other_optimizer(fitted: str, asked: str) -> str:
    return (
        f"The law's runs used {fitted}, and the loss is that with {fitted}. A run with {asked} "
        "may end higher."
    )


@input_error
def groups_need_runs() -> str:
    return (
        f"{option('by')} compares the groups in a table of runs, and a saved law holds only one. "
        f"Give the runs, with no {option('law')}."
    )


@input_error
def groups_take_no_route() -> str:
    return f"Groups are fitted jointly, by the parametric route. Drop {option('route')}."
