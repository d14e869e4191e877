"""Diagnostics of a plan's choice between a dense model and a mixture of experts."""

from collections.abc import Mapping

from isocost.errors import diagnostic
from isocost.messages import input_error, option

# Refusals


@input_error
def dense_plan_with_experts(setting: str) -> str:
    return (
        f"{option(setting)} describes a mixture of experts, and {option('architecture', 'dense')} "
        "rules one out. Drop one of them."
    )


@input_error
def no_model_of_architecture(architecture: str) -> str:
    kind, fix = "is dense", ""
    if architecture == "moe":
        kind, fix = "is a mixture of experts", f", or give {option('experts')}"
    return f"No model that was named {kind}. Drop {option('architecture', architecture)}{fix}."


@input_error
def sizes_suit_no_mixture(sizes: Mapping[str, int]) -> str:
    given = ", ".join(option(name, size) for name, size in sizes.items())
    return (
        f"No mixture that the plan searches has {given}. It takes a top-k of at most the experts, "
        "and widths at which those that a token visits add up to 2 to 8 times the model's. Change "
        f"the sizes, or name a {option('model')}."
    )


@input_error
def sparsity_below_one(sparsity: float) -> str:
    return (
        f"{option('max_sparsity')} is total over active parameters, which is at least 1. For one "
        f"in {1 / sparsity:.3g} active, give {option('max_sparsity', round(1 / sparsity))}."
    )


@input_error
def none_within_sparsity(least: float) -> str:
    return (
        f"No mixture of experts here is within {option('max_sparsity')}: the least sparse has "
        f"{least:.2f} times its active parameters in all. Raise it."
    )


@input_error
def rule_cannot_size_mixture(rule: str) -> str:
    return (
        f"{rule} only splits compute between a dense model's size and its tokens. To plan a "
        f"mixture of experts, give a {option('law')} of loss, or none."
    )


# Warnings


@diagnostic
def experts_are_coarse(widths: float) -> str:
    return (
        f"Each expert is {widths:.2g} times as wide as the model. The law sees only how sparse a "
        "mixture is, and in published comparisons such coarse ones learn less than it says."
    )


@diagnostic
def planned_past_sparsity(sparsity: float, most: float) -> str:
    return (
        f"The model has {sparsity:.0f} times its active parameters in all, and the evidence on "
        f"mixtures ends at {most:.0f}. Its loss is an extrapolation."
    )


@diagnostic
def mixture_repeats_data(passes: float) -> str:
    return (
        f"This mixture of experts makes {passes:.2g} passes over its corpus, and what repeats are "
        f"worth was measured only on dense models. {option('architecture', 'dense')} stays within "
        "that evidence."
    )


# Assumptions


@diagnostic
def assumes_usual_mixtures(widest_expert: float, most_sparsity: float) -> str:
    return (
        "Where no option fixes them, mixtures are searched among today's designs: 6 or 8 routed "
        f"experts a token and at most one shared, each up to {widest_expert:g} of the width, with "
        f"up to {most_sparsity:.0f} times the active parameters in all. Within those, the law sees "
        "only the sparsity, and speed and memory choose the rest."
    )


@diagnostic
def mixture_shown_by_borrowed_effect() -> str:
    return (
        "The law has seen no mixture of experts, so the best one rests on others' runs. "
        f"{option('architecture', 'any')} lets the plan choose it."
    )


@diagnostic
def flops_set_no_sparsity(sparsity: float) -> str:
    taken = "is dense" if sparsity == 1 else f"has {sparsity:.3g} times its active size in all"
    return (
        f"The model {taken}. In FLOPs alone a sparser mixture of experts is always better, and "
        f"only memory, traffic and serving stop it: give {option('budget')}, or a target and "
        f"{option('gpu')}, for the best sparsity."
    )
