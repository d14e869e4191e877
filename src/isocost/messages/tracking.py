"""Tracking a running job: its schedule, its alarms and its plan."""

from collections.abc import Sequence

from isocost.errors import diagnostic
from isocost.messages import command, input_error, option
from isocost.units import format_count, format_dollars

_EXAMPLES = {
    "schedule": "cosine",
    "total_tokens": "20B",
    "warmup_tokens": "200M",
    "decay_tokens": "20%",
    "final_lr_fraction": 0.1,
}

# The schedule


@input_error
def schedule_unknown(run: str, missing: Sequence[str]) -> str:
    needed = ", ".join(option(name, _EXAMPLES[name]) for name in missing)
    return (
        f"The final loss depends on the learning-rate schedule, and the log of {run} does not give "
        f"all of it. Add, with your own values: {needed}. Columns of these names or "
        f"{option('plan')} will also do."
    )


@diagnostic
def name_the_schedule() -> str:
    return f"{option('schedule')} overrules the log."


@input_error
def final_lr_above_peak(fraction: float) -> str:
    return (
        f"{option('final_lr_fraction')} is the last learning rate over the peak, from 0 to 1, "
        f"not {fraction:g}."
    )


@input_error
def schedule_longer_than_run(run: str, warmup: float, decay: float, total: float) -> str:
    return (
        f"A warm-up of {format_count(warmup)} tokens and a decay of {format_count(decay)} do not "
        f"fit in the {format_count(total)} of {run}. Check {option('warmup_tokens')}, "
        f"{option('decay_tokens')} and {option('total_tokens')}."
    )


@input_error
def run_past_its_length(run: str, tokens: float, total: float) -> str:
    return (
        f"{run} has seen {format_count(tokens)} tokens, but its schedule ends at "
        f"{format_count(total)}. Give its whole length in tokens as {option('total_tokens')}."
    )


@input_error
def forecast_past_the_end(run: str, at: float, total: float) -> str:
    return (
        f"{option('at')} is {format_count(at)} tokens, but the schedule of {run} ends at "
        f"{format_count(total)}. For a longer run, give {option('total_tokens')}."
    )


@input_error
def no_job_to_track() -> str:
    return f"Every run has finished. {command('runs')} lists them."


@input_error
def too_many_jobs(count: int, most: int) -> str:
    return (
        f"{count:,} runs are more than the {most} tracked at once. Name one with {option('run')}."
    )


@diagnostic
def finished_runs_lack_schedule(names: Sequence[str]) -> str:
    return (
        f"Finished runs whose schedule is unknown were not used: {len(names)}, such as {names[0]}."
    )


@diagnostic
def too_early_to_forecast(run: str, share: float) -> str:
    return (
        f"It is too early to forecast {run}: that needs {share:.0%} of the run, and five losses "
        f"after warm-up. If the training loss is logged more often, choose it with "
        f"{option('loss_column')}."
    )


@diagnostic
def annealing_gain_borrowed() -> str:
    return (
        "What the learning rate's decay will gain is borrowed from public runs. The logs of your "
        "own finished runs, even small ones, narrow the forecast."
    )


# Alarms


@diagnostic
def loss_not_finite(tokens: float) -> str:
    return (
        f"The run diverged at {format_count(tokens)} tokens. Restart from an earlier checkpoint, "
        "with a lower learning rate."
    )


@diagnostic
def loss_diverged(tokens: float, rise: float) -> str:
    return (
        f"The loss is {rise:.0%} above its lowest, and has been high since {format_count(tokens)} "
        "tokens. Restart from an earlier checkpoint, with a lower learning rate."
    )


@diagnostic
def loss_rising(tokens: float, rise: float) -> str:
    return (
        f"The loss has risen {rise:.1%} since {format_count(tokens)} tokens. Look for repeated "
        "data, or a learning rate that is too high."
    )


@diagnostic
def loss_jumped(tokens: float, rise: float) -> str:
    return (
        f"The loss jumped {rise:.1%} at {format_count(tokens)} tokens and has not come back. "
        "Look for a restart or a change of data there."
    )


@diagnostic
def loss_spiking(tokens: float, rise: float) -> str:
    return f"The latest loss, at {format_count(tokens)} tokens, is {rise:.1%} above the trend."


@diagnostic
def loss_spiked(tokens: float, rise: float) -> str:
    return f"The loss spiked {rise:.1%} at {format_count(tokens)} tokens, and recovered."


@diagnostic
def job_slowed(tokens: float, fall: float) -> str:
    return (
        f"Training has been {fall:.0%} slower since {format_count(tokens)} tokens. Look for a slow "
        "GPU, link or data loader."
    )


# The plan


@input_error
def not_a_saved_plan(name: str) -> str:
    return (
        f"{name} is not a plan with GPUs and dollars. {option('plan')} takes what "
        f"{command('plan')} answers for a budget or a GPU, saved as JSON."
    )


@input_error
def plan_has_phases() -> str:
    return (
        "A plan of several phases cannot be tracked, since its loss and speed change between them. "
        f"Track one phase, with {option('schedule')} and {option('total_tokens')}."
    )


@input_error
def plan_is_of_one_run(names: Sequence[str]) -> str:
    return f"A plan is of one run. Choose with {option('run')} among: {', '.join(names)}."


@diagnostic
def off_plan(what: str, miss: float) -> str:
    subject = {
        "loss": "The final loss comes to {} above the plan's",
        "tokens_per_s": "Training is {} slower than planned",
        "hours": "The run's time comes to {} more than allowed",
        "cost": "The bill comes to {} over its budget",
    }
    return subject[what].format(f"{miss:.1%}") + "."


@diagnostic
def plan_loss_from_other_data(law: str) -> str:
    return f"The plan's loss is that of {law}, on other data, so this run is not judged by it."


@diagnostic
def plan_of_other_length(planned: float, total: float) -> str:
    return (
        f"The plan is for {format_count(planned)} tokens, and this run for {format_count(total)}."
    )


@diagnostic
def log_has_no_speed() -> str:
    return "Speed, spend and finish date need a column `seconds`, `timestamp` or `tokens_per_s`."


@diagnostic
def spend_without_clock() -> str:
    return "The log has no clock, so the time and spend so far leave out start-up and downtime."


@diagnostic
def finish_as_planned(spare: float) -> str:
    return f"Finish as planned, which leaves {format_dollars(spare)}."


@diagnostic
def cool_down_to_fit(start: float, end: float, is_longer: bool) -> str:
    why = "Train longer" if is_longer else "End early to stay within the plan's limits"
    return (
        f"{why}: decay the learning rate linearly to zero from {format_count(start)} to "
        f"{format_count(end)} tokens."
    )
