"""Diagnostics of a study's recipe, on its way from a table to a law, a plan and launch files."""

from collections.abc import Sequence

from isocost.errors import Diagnostic, diagnostic
from isocost.messages import input_error, no_answer, option
from isocost.units import format_count, format_scientific

_OPTIMIZERS = {"muon": "Muon", "adamw": "AdamW"}

# In a table


@diagnostic
def recipe_cell(column: str, row: int) -> str:
    return f"The {column} of row {row}"


@input_error
def recipe_cell_damaged(column: str, row: int) -> str:
    return (
        f"{recipe_cell(column, row)} is not as the study wrote it. "
        "Copy the cell from the study's runs.csv again, or delete the column."
    )


@diagnostic
def runs_have_several_recipes(settings: Sequence[str]) -> str:
    return (
        f"The runs come from studies whose recipes differ in {', '.join(settings)}, and one law "
        "is fitted to them all. A plan takes the recipe of the run with the lowest loss."
    )


@diagnostic
def runs_without_recipe(count: int, total: int) -> str:
    return (
        f"{count:,} of the {total:,} runs do not state their recipe. "
        "A plan takes them to have had that of the study's runs."
    )


# In a plan


@input_error
def law_has_no_recipe() -> str:
    return (
        f"{option('recipe')} needs the runs of `study`, or a law fitted to them, and these have no "
        "recipe. If they are from an older study, launch it again: that only rewrites its tables."
    )


@diagnostic
def planned_by_recipe(
    optimizer: str, lr: float, base: str | None, lr_exponent: float, schedule: Diagnostic
) -> str:
    rate = f"a learning rate of {format_scientific(lr)}"
    if base:
        rate += f", which μP carries over from {base}"
    elif lr_exponent:
        rate += f", from the N^{lr_exponent:.2f} through those tuned for each size"
    return (
        f"The run follows the study's recipe, which is what the law describes: "
        f"{_OPTIMIZERS[optimizer]} at {rate}; {schedule}; and the study's blocks, context, warm-up "
        f"and batch. {option('recipe', False)} plans without it."
    )


@diagnostic
def recipe_schedule(kind: str, cooldown: float) -> str:
    return "a cosine decay" if kind == "cosine" else f"a linear cooldown over {cooldown:.0%} of it"


@diagnostic
def recipe_setting_changed(setting: str, planned: object, own: object) -> str:
    return f"{setting} {planned}, where the study had {own}"


@diagnostic
def run_departs_from_recipe(changes: Sequence[Diagnostic]) -> str:
    return (
        f"The law no longer describes this run, so its loss may fall outside the interval. "
        f"It has {'; '.join(changes)}."
    )


@diagnostic
def recipe_set_aside() -> str:
    return (
        f"With {option('recipe', False)}, the law no longer describes this run, so its loss may "
        "fall outside the interval. The law's runs had the study's recipe."
    )


@diagnostic
def recipe_lr_untuned() -> str:
    return (
        "The study's runs had one learning rate at every size, with no μP, and so does this run. "
        "That rate may be too high for a larger model."
    )


@diagnostic
def plan_outgrows_study_corpus(tokens: float, corpus_tokens: float, exported: bool) -> str:
    fix = "" if exported else " The run file therefore does not name it."
    return (
        f"The run needs {format_count(tokens)} fresh tokens, and the study's corpus has "
        f"{format_count(corpus_tokens)}.{fix} Prepare more of the same text with the same "
        f"tokenizer, or give {option('unique_tokens', format_count(corpus_tokens))}."
    )


# In launch files


@no_answer
def export_cannot_express(settings: Sequence[str]) -> str:
    named = " or ".join(_OPTIMIZERS.get(each, each) for each in settings)
    return (
        f"it is not set up for the study's {named}; with {option('recipe', False)} it gets a "
        "run that the law does not describe"
    )


@diagnostic
def config_json_lacks_mup() -> str:
    return (
        "config.json gives the model's sizes, and has no keys for μP's multipliers on the logits "
        "and residual branches. Train from run.toml, which has them."
    )


@input_error
def too_few_steps_for_recipe(tokens: float, batch_tokens: float, fewest_steps: int) -> str:
    return (
        f"{format_count(tokens)} tokens are under {fewest_steps} steps of the study's batch of "
        f"{format_count(batch_tokens)}. Raise {option('tokens')} to "
        f"{fewest_steps * batch_tokens:,.0f}, or give a smaller {option('batch_tokens')}."
    )
