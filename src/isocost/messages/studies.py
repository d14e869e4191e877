"""Diagnostics of `study`."""

from collections.abc import Sequence

from isocost.errors import Diagnostic, diagnostic
from isocost.messages import command, input_error, no_answer, option
from isocost.units import format_count, format_dollars, format_hours, format_loss, format_scientific

# The study file


@input_error
def study_list_unclear(text: str) -> str:
    return f"{text!r} is unclear. Put a space after a comma between items."


@input_error
def study_key_given_twice(keys: Sequence[str]) -> str:
    return f"One of {', '.join(keys)} is given twice. Keep one spelling."


@input_error
def ladder_without_sizes() -> str:
    return (
        'Give sizes, as in sizes = ["256x4", "512x8"], or have them chosen with a budget '
        'and final = { size = "7B", tokens = "140B" }.'
    )


@input_error
def ladder_lengths_given_twice(keys: Sequence[str]) -> str:
    return f"{' and '.join(keys)} each set the lengths. Keep one."


@input_error
def ladder_lengths_without_sizes(key: str) -> str:
    return f"Give sizes to go with {key}, or drop it."


@input_error
def ladder_experts_all_visited(experts: int, top_k: int) -> str:
    return (
        f"With top_k = {top_k}, a mixture needs more than {top_k} experts, not {experts}. Lower "
        "top_k, or give 1 for a dense model."
    )


@input_error
def ladder_setting_needs_experts(key: str) -> str:
    return f"Give experts to go with {key}, as in experts = [1, 16], or drop it."


@input_error
def ladder_experts_misplaced(file: str, key: str) -> str:
    return (
        f"{file}: a ladder's [shape] has no {key}, since its experts grow with its sizes. Give "
        "experts, top_k and shared_experts under [ladder]."
    )


@input_error
def study_needs_shapes_or_ratios() -> str:
    return "Give either shapes, or block_params and ratios."


@input_error
def sbatch_option_reserved(name: str) -> str:
    return f"The study sets {name} itself, to keep its cap. Drop it from sbatch."


@input_error
def study_needs_ladder_or_comparison() -> str:
    return (
        "A study has one [ladder] table or one [comparison] table. Add or drop one; "
        f"a single run is trained with {command('train')}."
    )


@input_error
def study_shape_has_sizes(file: str) -> str:
    return (
        f"{file}: [shape] holds only what all the models share, such as head_dim. Give their "
        "sizes under [ladder] or [comparison], as WIDTHxLAYERS or WIDTHxLAYERSxFFN."
    )


@input_error
def ladder_tokens_misplaced(file: str) -> str:
    return f"{file}: a ladder's lengths go under [ladder]. Move tokens there."


@input_error
def study_without_tokens(file: str) -> str:
    return f'{file} gives no length. Put a line such as tokens = "8B" at the top.'


@input_error
def study_file_version(file: str, version: object, known: int) -> str:
    return (
        f"{file} has format version {version!r}, and this isocost reads version {known}. "
        "Upgrade isocost."
    )


@input_error
def study_vocab_below_corpus(file: str, vocab: int, needed: int) -> str:
    return f"{file}: shape.vocab is {vocab:,}, and the corpus needs {needed:,}. Drop it."


# The machine


@input_error
def study_batch_not_divisible(shape: str, sequences: int, gpus: int, model_parallel: int) -> str:
    return (
        f"{shape} cannot share {sequences} sequences a step among {gpus} GPUs in groups of "
        f"{model_parallel}. Change gpus_per_run or batch.sequences."
    )


@no_answer
def study_model_does_not_fit(shape: str, gpu: str) -> str:
    return (
        f"{shape} would not fit in the memory of {gpu}. Lower batch.micro_sequences, set "
        "engine.recompute, or drop that size."
    )


@input_error
def slurm_gpu_not_named(file: str) -> str:
    return f'{file}: name the cluster\'s GPU under [machine], as gpu = "h100".'


@input_error
def study_budget_needs_price(gpu: str) -> str:
    return f"A budget needs a price, and none is listed for {gpu}. Give {option('price')}."


# The design


@diagnostic
def study_size_label() -> str:
    return "A size that is not WIDTHxLAYERS"


@input_error
def no_shape_near_params(params: float, vocab: int, nearest: int) -> str:
    return (
        f"No shape has about {format_count(params)} parameters: with a vocabulary of {vocab:,} "
        f"the nearest has {format_count(nearest)}. Give the size with its unit, as in "
        '"50M", or as WIDTHxLAYERS.'
    )


@input_error
def ladder_flops_out_of_range(file: str, least: float, most: float) -> str:
    return (
        f"{file}: no size gets {least:g} to {most:g} tokens a parameter from these flops. "
        "Change the sizes, the flops or tokens_per_param_range."
    )


@input_error
def further_run_incomplete(table: str, row: int) -> str:
    return f"Row {row} of {table} needs params and tokens."


@input_error
def study_too_large(file: str, most_runs: int) -> str:
    return f"{file} asks for over {most_runs:,} runs. Split the study."


@input_error
def ladder_design_needs_budget() -> str:
    return (
        f"Designing a ladder needs a budget and a GPU that {command('gpus')} lists. "
        f"Give {option('budget')} and {option('gpu')}, or list the sizes."
    )


@no_answer
def final_run_too_small_for_ladder(size: str, tokens: int, gpu: str) -> str:
    return (
        f"A final run of {size} on {format_count(tokens)} tokens is too small for a ladder on "
        f"{gpu}. Train it directly, or list the sizes."
    )


@no_answer
def budget_below_smallest_ladder(budget: float, runs: int, flops: float, needed: float) -> str:
    return (
        f"{format_dollars(budget)} does not buy a ladder that can be fitted. The smallest, of "
        f"{runs} runs up to {format_scientific(flops, 2)} FLOPs, needs a budget of "
        f"{format_dollars(needed)}."
    )


@input_error
def study_shape_malformed(file: str, name: str, size: str) -> str:
    return (
        f"{file}: the shape {name} is {size!r}. Write it as WIDTHxLAYERS or WIDTHxLAYERSxFFN, "
        "or give block_params and ratios."
    )


@input_error
def study_shape_listed_twice(file: str, size: str) -> str:
    return f"{file} lists the shape {size} twice. Drop one."


# Launching


@input_error
def study_needs_folder() -> str:
    return (
        f"Name the study's folder with {option('out')}, or see its price with "
        f"{option('dry_run', True)}."
    )


@input_error
def study_already_running(folder: str) -> str:
    return f"Another launch is running the study in {folder}. Wait for it, or stop it."


@input_error
def too_few_local_gpus(needed: int, gpu: str, found: int) -> str:
    return (
        f"A run of the study needs {needed} × {gpu}, and this machine has {found} GPUs. Add a "
        f"[slurm] table, change gpus_per_run, or see the plan with {option('dry_run', True)}."
    )


@input_error
def sbatch_not_found() -> str:
    return "There is no sbatch here. Launch from a login node, or drop [slurm]."


@input_error
def slurm_refused_job(answer: str) -> str:
    return f"Slurm refused the job: {answer.strip().rstrip('.')}. Check [slurm]."


@input_error
def corpus_changed_since_launch(corpus: str) -> str:
    return f"The corpus {corpus} differs from the one that the launch read."


@diagnostic
def job_raised_error(text: str) -> str:
    """The worker process has worded it already."""
    return text


@diagnostic
def job_was_killed(folder: str) -> str:
    return f"Its process was killed, perhaps for lack of memory. See the logs in {folder}."


@diagnostic
def job_makes_no_progress(stops: int) -> str:
    return f"It was stopped {stops} times with no progress."


# Progress, on standard error


@diagnostic
def waiting_for_slurm_jobs(jobs: int) -> str:
    return f"Waiting for {jobs} earlier jobs on Slurm."


@diagnostic
def study_goes_on_after_failure(task: str) -> str:
    return f"{task} failed; going on with the rest."


@diagnostic
def study_progress(
    ended: int, tasks: int, gpu_hours: float, dollars: float | None, budget: float | None
) -> str:
    spent = format_hours(gpu_hours) if dollars is None else format_dollars(dollars)
    if budget:
        spent += f" of {format_dollars(budget)}"
    return f"[{ended}/{tasks}, {spent}]"


@diagnostic
def study_task_ended(progress: Diagnostic, task: str, trained: bool, loss: float | None) -> str:
    if loss:
        return f"{progress} {task}: loss {format_loss(loss)}"
    return f"{progress} {task}: {'diverged' if trained else 'timed'}"


@diagnostic
def study_live_jobs(progress: Diagnostic, jobs: Sequence[tuple[str, float] | None]) -> str:
    """Each job is its task and the share of that which is done, or None before it starts."""
    doing = (f"{job[0]} {job[1]:.0%}" if job else "waiting" for job in jobs)
    return f"{progress} {', '.join(doing)}"


# Assumptions


@diagnostic
def study_config(optimizer: str, schedule: str, context: int, vocab: int, corpus: str) -> str:
    return (
        f"Runs use {optimizer} with a {schedule} schedule, a context of {context:,} and a "
        f"vocabulary of {vocab:,}, on {corpus}."
    )


@diagnostic
def study_uses_mup(base_width: int) -> str:
    return (
        f"The learning rate is that for a width of {base_width}, and μP carries it to the "
        "other sizes. A larger run needs the same [mup] table to match this law."
    )


@diagnostic
def study_runs_share_trunks() -> str:
    return "Each run goes on from the next shorter one of its size, from before its cooldown."


@diagnostic
def study_sweep_may_extend(runs: int) -> str:
    return f"A sweep whose best learning rate is at an edge adds up to {runs} runs."


@diagnostic
def study_price(price: float) -> str:
    return f"A device-hour costs {format_dollars(price)}, start-up included."


@diagnostic
def study_gpu_not_listed(gpu: str) -> str:
    return f"No hours are predicted, since {command('gpus')} does not list {gpu}."


# The outcome


@diagnostic
def study_corpus_too_small(passes: float, corpus_tokens: int, harmless_passes: float) -> str:
    return (
        f"The longest run would pass {passes:,.1f} times over the corpus's "
        f"{format_count(corpus_tokens)} tokens, and past {harmless_passes} times repeats teach "
        "less than new text. Name a larger data.corpus, or ask for repeats with "
        "data.unique_tokens."
    )


@diagnostic
def study_corpus_missing(corpus: str) -> str:
    return f"There is no corpus at {corpus}. See {command('prepare')}."


@diagnostic
def study_tasks_failed(tasks: Sequence[str], cause: Diagnostic) -> str:
    return f"{', '.join(tasks)} failed: {cause}"


@no_answer
def no_study_run_finished(cause: Diagnostic) -> str:
    return f"No run finished. {cause}"


@diagnostic
def study_lr_at_edge(shape: str, edge: str) -> str:
    return (
        f"The best learning rate for {shape} is the {edge} that was tried. Move the rates under "
        "[sweep], or allow more extensions."
    )


@diagnostic
def study_sweep_diverged() -> str:
    return "Every run of a sweep diverged. Give lower rates under [sweep]."


@diagnostic
def study_has_other_runs(runs: int, folder: str) -> str:
    return (
        f"{runs} earlier runs in {folder} are of another config, corpus or size. "
        "They are kept, and left out of the tables."
    )


@diagnostic
def study_exceeds_budget(budget: float) -> str:
    return f"The budget of {format_dollars(budget)} should stop the study early."


@diagnostic
def study_finding_missing(finding: str, cause: str) -> str:
    return f"There is no {finding}: {cause}"


@diagnostic
def study_compared_at_unit_price() -> str:
    return f"With no {option('price')}, the comparison counts an hour as $1."
