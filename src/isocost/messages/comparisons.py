"""Diagnostics of `compare`."""

from collections.abc import Sequence

from isocost.errors import diagnostic
from isocost.messages import command, input_error, no_answer, option
from isocost.units import format_count, format_dollars, format_loss

# Arguments


@input_error
def compare_needs_speeds() -> str:
    return f"Give measured {option('speeds')}, or a {option('gpu')} to predict them for."


@input_error
def only_for_predicted_speeds(setting: str) -> str:
    return f"{option(setting)} is for predicted speeds. Drop it, or drop {option('speeds')}."


# Loss curves


@diagnostic
def curve_diverged(run: str) -> str:
    return f"Run {run} is left out: it diverged."


@diagnostic
def curve_has_one_point(run: str) -> str:
    return f"Run {run} is left out: it has a single point."


@diagnostic
def curve_has_outliers(run: str, count: int, first_loss: float, first_tokens: float) -> str:
    return (
        f"Run {run} has {count:,} {'outlier' if count == 1 else 'outliers'}, first {first_loss:g} "
        f"at {format_count(first_tokens)} tokens. The points on either side were used instead."
    )


@diagnostic
def curve_rises_at_end(run: str) -> str:
    return f"Run {run} ends far above its best loss: it may have diverged."


@input_error
def no_curves_to_compare() -> str:
    return (
        "No run has a curve: each has a single point or diverged. Give loss curves, with many "
        f"rows for each `run`. For final losses alone, use {command('fit')}."
    )


@diagnostic
def seed_stops_early(run: str, tokens: float, shape: str, longest: float) -> str:
    return (
        f"Run {run} is left out: it stops at {format_count(tokens)} tokens, and {shape} was also "
        f"trained for {format_count(longest)}."
    )


@input_error
def seeds_differ(shape: str, runs: Sequence[str], column: str, values: Sequence[float]) -> str:
    return (
        f"Runs {runs[0]} and {runs[1]} of {shape} differ in {column} ({values[0]:g} and "
        f"{values[1]:g}), so they are not seeds of one shape. Keep one of them, or give each its "
        "own name in a `shape` column."
    )


# Measured speeds


@input_error
def timings_are_mixed(table: str, setting: str, values: Sequence[str]) -> str:
    choice: str = option(setting)
    if setting == "compiled":
        choice = f"{option(setting, True)} or {option(setting, False)}"
    return f"{table} mixes speeds with {setting} {' and '.join(values)}. Choose with {choice}."


@input_error
def shape_not_timed(table: str, shape: str, timed: Sequence[str]) -> str:
    return (
        f"{table} has no speed for {shape}. Add a row with that `shape` and its `tokens_per_s`. "
        f"It has: {', '.join(timed[:20]) or 'none'}."
    )


@input_error
def timed_another_model(
    table: str, shape: str, timed: Sequence[int], trained: Sequence[int]
) -> str:
    return (
        f"In {table}, {shape} is {timed[0]}x{timed[1]}, but in the curves it is "
        f"{trained[0]}x{trained[1]}. Give the {option('speeds')} of the models that were trained."
    )


@input_error
def setting_not_timed(
    table: str, shape: str, setting: str, value: object, timed: Sequence[str]
) -> str:
    return (
        f"{table} has no speed for {shape} with {setting} {str(value).lower()}, only "
        f"{' and '.join(timed)}. Choose that, or drop {option('speeds')}."
    )


@input_error
def timing_lacks_gpus(shape: str) -> str:
    return (
        f"The speeds do not say on how many GPUs {shape} ran. Add a `gpus` column, or give "
        f"{option('gpus')}."
    )


@input_error
def timing_above_peak(table: str, row: int, shape: str, tokens_per_s: float, gpus: int) -> str:
    return (
        f"In {table}, row {row}: {tokens_per_s:,.0f} tokens/s for {shape} is above the peak "
        f"FLOP/s of the hardware, with gpus {gpus}. Check gpus, the precision and the model's "
        "sizes, that the speed is for a second, and that a whole job's is not given as one GPU's."
    )


@input_error
def timing_in_another_unit(
    table: str, row: int, shape: str, tokens_per_s: float, expected: float
) -> str:
    return (
        f"In {table}, row {row}: {tokens_per_s:,g} tokens/s for {shape} is far below the "
        f"{format_count(expected, 2)} expected. It may be in thousands, or in sequences or steps "
        "a second. Give the whole job's tokens a second, or put the unit in the header, as in "
        '"tokens_per_s (thousands)".'
    )


@diagnostic
def timings_averaged() -> str:
    return "Speeds are the mean of each shape's timings."


@diagnostic
def timing_noise_assumed(noise: float) -> str:
    return f"Each speed was timed once, so its noise is taken as {noise:.1%}."


@diagnostic
def fastest_timed_layout(shape: str, layout: Sequence[tuple[str, object]]) -> str:
    settings = ", ".join(f"{name} {value}" for name, value in layout)
    return f"{shape} was timed in several layouts, and is priced at {settings}."


# Predicted speeds


@input_error
def curves_lack_sizes(shape: str) -> str:
    return (
        f"To predict the speed of {shape}, the curves need its `width` and `layers`. Add those "
        f"columns, or give measured {option('speeds')}."
    )


@input_error
def batch_larger_than_trained(shape: str, gpus: int, context: int, batch_tokens: float) -> str:
    if context <= batch_tokens:
        fix = f"Give {option('gpus', int(batch_tokens // context))} or fewer, or a shorter"
    else:
        fix = "Give a shorter"
    return (
        f"One sequence of {context:,} tokens a GPU makes a batch of {gpus * context:,}, over twice "
        f"the {batch_tokens:,.0f} that {shape} trained with, so it would need more tokens than its "
        f"curves show. {fix} {option('context')}."
    )


@diagnostic
def comparison_speeds_predicted(gpus: int, setup: str, evidence: str) -> str:
    return f"Speeds are predicted for {gpus} × {setup}. {evidence}"


@diagnostic
def comparison_layout(
    shape: str, assumed_sizes: str | None, global_batch: int, context: int, layout: str
) -> str:
    model = f"{shape}, taken as {assumed_sizes}" if assumed_sizes else shape
    return f"{model}: {global_batch:,} sequences of {context:,} a step; {layout}."


# Price and target


@input_error
def timed_gpu_has_no_price(gpu: str | None) -> str:
    return (
        f"No price is listed for {gpu or 'an unnamed GPU'}. Give {option('price')}, per GPU-hour."
    )


@diagnostic
def comparison_price_given(price: float) -> str:
    return f"The price is ${price:g} a GPU-hour."


@diagnostic
def comparison_price_listed(price: float, gpu: str, source: str, date: str) -> str:
    origin = ", ".join(filter(None, [gpu, source, date]))
    return (
        f"The price is the catalogue's, {format_dollars(price)} a GPU-hour ({origin}). "
        f"Give your own with {option('price')}."
    )


@no_answer
def target_outside_curves(target: float, lowest: float, highest: float) -> str:
    if target >= highest:
        cause = f"A loss of {target:g} is already passed at the first logged point"
    else:
        cause = f"No shape reaches a loss of {target:g} in all its seeds"
    if lowest >= highest:
        return f"{cause}, and the curves share no range of losses. Log more often."
    return f"{cause}. Choose a {option('target_loss')} from {lowest:.4f} to {highest:.4f}."


# Assumptions


@diagnostic
def comparison_intervals() -> str:
    return (
        "Ranges are 90% intervals of the mean, from the spread over seeds and timings. Time is "
        "steady training, without start-up, evaluation or checkpoints."
    )


@diagnostic
def comparison_default_target(loss: float) -> str:
    return (
        f"The target is {loss:g}, which every run has reached two thirds of the way through. "
        f"Give your own with {option('target_loss')}."
    )


@diagnostic
def seed_noise_assumed(share: float, loss: float) -> str:
    return (
        f"No shape has two seeds that cross the target, so seeds are taken to differ by "
        f"{share:.2%} of the loss ({share * loss:.4f}). Small models are noisier: add seeds, or "
        f"give {option('seed_noise')}."
    )


@diagnostic
def seed_noise_pooled(shapes: Sequence[str]) -> str:
    return f"The seed noise of {', '.join(shapes)} is taken from the other shapes."


@diagnostic
def seeds_end_above_target(shapes: Sequence[str]) -> str:
    return (
        f"Some seeds of {', '.join(shapes)} end above the target. The table gives the least that "
        "they would need, even at twice their mid-run slope."
    )


@diagnostic
def speeds_at_another_context() -> str:
    return "The speeds are for another context. The curves are taken as unchanged."


@diagnostic
def mfu_needs_curve_sizes() -> str:
    return (
        "MFU and the split of the speed gap need `width`, `layers`, `ffn`, `vocab` and `context` "
        "in the curves."
    )


@diagnostic
def comparison_has_no_mfu(gpu: str | None) -> str:
    return f"There is no MFU, since the peak of {gpu or 'the GPU'} is not known."


# Warnings about the verdict


@diagnostic
def target_is_unreadable(target: float, lowest_readable: float) -> str:
    return (
        f"A loss of {target:g} is unreadable: some run is in the last tenth of its schedule, or "
        f"over. Choose a target above {format_loss(lowest_readable)}."
    )


@diagnostic
def final_losses_disagree(favoured: str, cheapest: str) -> str:
    return (
        f"Final losses alone favour {favoured}, not {cheapest}. A point in mid-schedule is not the "
        "loss of a run planned to end there: train both to the length that you need."
    )


@diagnostic
def tie_on_predicted_speeds(least_lead: float) -> str:
    return (
        f"With predicted speeds, a lead under {least_lead - 1:.0%} is a tie. To settle it, measure "
        f"them with {command('bench')}, and give {option('speeds')}."
    )
