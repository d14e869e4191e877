"""What reading, fitting and forecasting mixtures of experts can say."""

from collections.abc import Sequence

from isocost.errors import diagnostic
from isocost.messages import input_error, option
from isocost.units import format_count

_BOTH_COUNTS = "a params column with the total, and an active_params column"


def _times(span: Sequence[float]) -> str:
    least, most = (f"{each:.3g}" for each in span)
    return f"{least if least == most else f'{least} to {most}'} times"


@input_error
def active_and_total_disagree(row: int, active: float, total: float) -> str:
    return (
        f"Row {row} has {format_count(active)} active parameters of {format_count(total)} in all. "
        "Give both in one unit, with params as the total."
    )


@input_error
def experts_without_active_count(row: int) -> str:
    return (
        f"Row {row} is a mixture of experts, whose compute and loss depend on the parameters that "
        f"are active for a token. Give {_BOTH_COUNTS}, or the whole shape with top_k."
    )


@input_error
def mixtures_without_total(row: int) -> str:
    return (
        f"Row {row} is a mixture of experts, and its loss depends on its total size too. "
        f"Give {_BOTH_COUNTS}."
    )


@diagnostic
def total_params_unknown() -> str:
    return (
        "The runs give their active parameters and no total, so they are taken for dense models. "
        "If they are mixtures, the law holds only for mixtures as sparse, and overrates every "
        f"planned model. Give {_BOTH_COUNTS}."
    )


@diagnostic
def runs_count_active_params(mixtures: int, runs: int) -> str:
    which = "These runs are" if mixtures == runs else f"{mixtures:,} of the {runs:,} runs are"
    return f"{which} mixtures of experts. Their size N and their compute count active parameters."


@diagnostic
def experts_effect(
    sparsity: float, multiplier: Sequence[float], seen: Sequence[float] | None
) -> str:
    """`multiplier` is a value with the ends of its interval."""
    value, low, high = multiplier
    source = "borrowed from public studies"
    if seen:
        source = f"by the law's own mixtures, whose total is {_times(seen)} their active size"
    return (
        f"A mixture with {sparsity:.3g} times its active parameters in all learns like a dense "
        f"run of {value:.2g} ({low:.2g} to {high:.2g}) times the compute, {source}."
    )


@diagnostic
def sizes_are_active(sparsity: float) -> str:
    return (
        "The runs were mixtures of experts, so sizes are active parameters, of a mixture with "
        f"{sparsity:.3g} times as many in all."
    )


@diagnostic
def sparser_than_evidence(sparsity: float, most: float) -> str:
    return (
        f"A total of {sparsity:.3g} times the active parameters is past the {most:.3g} times that "
        "the evidence covers. The gain from further experts is an extrapolation."
    )


@diagnostic
def dense_by_law_of_mixtures() -> str:
    return (
        "A run with no active count is forecast as a dense model, and this law was fitted to "
        f"mixtures. For a mixture, give {option('active_params')} beside the total."
    )


@input_error
def active_above_total(active: float, total: float) -> str:
    return (
        f"{option('active_params')} is {format_count(active)}, above the {format_count(total)} of "
        f"{option('params')}, which is the total. Swap them."
    )


@input_error
def active_without_total() -> str:
    return f"A mixture needs its total size too. Give {option('params')}."


@input_error
def model_and_sizes(name: str) -> str:
    return f"The model fixes its own size and shape. Drop {option(name)}."


@input_error
def sizes_without_model(name: str) -> str:
    return f"{option(name)} describes a model. Name one, as in 2048x24."


@diagnostic
def model_at_laws_vocabulary(vocab: int) -> str:
    return (
        "The loss is that of the model's blocks with the tokenizer of the law's runs, not with "
        f"its own vocabulary of {vocab:,}."
    )
