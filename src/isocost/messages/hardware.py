"""Diagnostics of `speed`, `calibrate` and `gpus`, and of the speed model under other commands."""

from collections.abc import Sequence

from isocost.errors import current_interface, diagnostic
from isocost.messages import command, input_error, no_answer, option, quoted_option
from isocost.units import format_dollars

# Arguments


@input_error
def needs_model_or_speed_table() -> str:
    example = "2048x16" if current_interface() == "python" else "`speed 2048x16 --gpus 8`"
    return f"Give either a model, as in {example}, or {option('table', 'FILE')}."


@input_error
def not_for_speed_table(setting: str) -> str:
    return f"{option(setting)} does not apply to {option('table')}. Drop it."


@input_error
def column_needs_speed_table() -> str:
    return f"{option('column')} names a column of {option('table')}. Drop it."


@input_error
def step_size_out_of_range(name: str, size: int, most: int) -> str:
    return f"{name} is {size:,}. Give a whole number from 1 to {most:,}."


# GPUs


@input_error
def gpu_figure_out_of_range(name: str, value: float) -> str:
    return f"{name} is {value}. Give a finite number above zero."


@input_error
def best_matmul_above_peak(share: float) -> str:
    return f"best_matmul is {share}. Give a share, up to 1."


@input_error
def gpu_without_16_bit_peak() -> str:
    return "tflops has no 16-bit peak. Write it like tflops = { bf16 = 312 }."


@input_error
def gpu_lacks_format(gpu: str, number_format: str, supported: Sequence[str]) -> str:
    return (
        f"{gpu} has no {number_format} arithmetic. "
        f"Choose a precision among {', '.join(supported)}, or another GPU."
    )


@input_error
def gpu_has_no_price(gpu: str) -> str:
    return f"No price is listed for {gpu}. Give {option('price')}, per GPU-hour."


@input_error
def key_outside_any_gpu(path: str, key: str) -> str:
    return f"{path}: {key} is outside any GPU. Put it under a line like [h100]."


@input_error
def unknown_gpu(name: str, known: Sequence[str]) -> str:
    # No nearest name is suggested, since one letter apart is another GPU.
    return (
        f"Unknown GPU {name!r}. Choose from: {', '.join(known)}. Describe another in a "
        f"{option('gpu_file')}, or measure it and pass `calibrate`'s {option('profile')}."
    )


# Profiles and setups


@input_error
def profile_factors_misshapen(count: int) -> str:
    return f"each entry of log_factors must hold {count} numbers"


@input_error
def profile_covariance_misshapen(size: int) -> str:
    return f"covariance must be {size} by {size}"


@input_error
def profile_out_of_range() -> str:
    return "its numbers are missing or out of range. Calibrate again"


@input_error
def not_a_profile(type_name: str) -> str:
    return (
        f"A {type_name} is not a profile. Give a file from `calibrate`, or what `calibrate` "
        "returned."
    )


@input_error
def profile_covers_several_gpus(gpus: Sequence[str]) -> str:
    return f"The profile covers {', '.join(gpus)}. Choose with {option('gpu')}."


@input_error
def profile_has_other_rates(gpu: str) -> str:
    return (
        f"The profile was made with other rates for {gpu} than it now has. "
        f"Give `calibrate` and this command the same {option('gpu_file')}."
    )


@diagnostic
def profile_of_other_gpus(measured: Sequence[str], gpu: str) -> str:
    return f"The profile was measured on {', '.join(measured)}, so it says little of {gpu}."


@diagnostic
def profile_predates_mixtures() -> str:
    return (
        "The profile was saved before uneven routing and each expert's own kernels were priced, so "
        f"this mixture's speed may be a third too high. Run {command('calibrate')} again."
    )


@diagnostic
def routing_assumed(spread: float) -> str:
    if not spread:
        return "Every expert gets as many tokens, as benchmarks force. A real router is slower."
    return f"Experts' loads vary by {spread:.0%}, and the busiest GPU sets the pace and the memory."


@diagnostic
def training_software(
    *,
    stack: str,
    precision: str,
    compiled: bool | None,
    flash_attention: bool,
    attention_kernel: str,
    master_weights: bool,
    loss_chunks: int,
    optimizer: str,
) -> str:
    """`compiled` is None for a stack with kernels of its own."""
    parts = [stack, precision]
    if compiled is not None:
        parts.append("compiled" if compiled else "eager")
    fused = "fused" if attention_kernel == "usual" else attention_kernel
    parts.append(f"{fused} attention" if flash_attention else "plain attention")
    if master_weights:
        parts.append("fp32 master weights")
    if loss_chunks > 1:
        parts.append(f"loss in {loss_chunks} chunks")
    return ", ".join([*parts, optimizer])


@diagnostic
def gpu_under_software(gpu: str, software: str) -> str:
    return f"{gpu} under {software}"


@diagnostic
def speed_is_calibrated(rows: int, same_software: bool) -> str:
    noun = "configurations" if rows > 1 else "configuration"
    caveat = "" if same_software else ", though of other software"
    return f"Speed is calibrated on {rows} measured {noun}{caveat}."


@diagnostic
def speed_is_uncalibrated(gpu: str, has_datasheet: bool, has_published_runs: bool) -> str:
    if not has_datasheet:
        basis = f"a rough guess for {gpu}"
    elif has_published_runs:
        basis = f"modelled from other people's runs on {gpu} and other GPUs"
    else:
        basis = f"modelled from the datasheet of {gpu} and runs on other GPUs"
    return f"Speed is {basis}. To narrow it, run {command('bench')} and {command('calibrate')}."


# Layouts

_LAYOUT_RULES = {
    "tp": "It must divide the GPUs, key-value heads, feed-forward width and any split vocabulary",
    "cp": "It must divide the GPUs and half the context",
    "pp": "It must divide the GPUs, and suit the layers and the embedding",
    "dp": "It must divide the global batch, and dp × tp × pp × cp must equal the GPUs",
    "ep": "It must divide the experts and the GPUs of one stage, and tp divides it in our trainer",
    "micro_batch": "It must divide the global batch over dp",
    "virtual_stages": "It must divide a stage's layers, and pp must divide the micro-batches",
}


@input_error
def stack_lacks_layout_choice(stack: str, name: str, given: str, choices: Sequence[str]) -> str:
    return (
        f"{stack} has no {name} {given}. "
        f"Choose from {', '.join(choices)}, or another {option('stack')}."
    )


@input_error
def no_layout_shares_batch(stack: str, global_batch: int, gpus: int) -> str:
    return (
        f"No layout of {stack} shares a global batch of {global_batch} among {gpus} GPUs. "
        f"Give a {option('global_batch')} that is a multiple of the GPUs, or other splits."
    )


@input_error
def layout_part_invalid(name: str, given: int, stack: str, valid: Sequence[int]) -> str:
    return (
        f"{name} cannot be {given} here. {_LAYOUT_RULES[name]}. With {stack}, "
        f"choose from {', '.join(map(str, valid))}."
    )


@no_answer
def no_layout_fits(
    *,
    shape: str,
    gpus: int,
    gpu: str,
    least_gb: float,
    memory_gb: float,
    headroom: float,
    enough_gpus: int | None,
) -> str:
    if enough_gpus is None:
        fix = (
            "No number of these GPUs is enough. "
            f"Try a shorter context, another GPU or {option('stack')}."
        )
    elif enough_gpus == gpus:
        fix = "Another layout would fit: leave out the layout flags."
    else:
        fix = f"It would fit on {enough_gpus:,} GPUs, the first power of two that does."
    return (
        f"{shape} does not fit on {gpus:,} {gpu}: the leanest layout needs {least_gb:,.1f} GB of "
        f"each GPU's {memory_gb:g}, of which {headroom:.0%} is kept free. {fix}"
    )


@diagnostic
def layout_short_of_memory(model: str, certain: bool) -> str:
    return f"{model}: {'will' if certain else 'may'} not fit. Try fewer layout flags or more GPUs."


# What `speed` assumes


@diagnostic
def speed_model_sizes(model: str, sizes: str) -> str:
    return f"{model} is {sizes}."


@diagnostic
def speed_step_size(global_batch: int, context: int) -> str:
    return f"A step is {global_batch:,} sequences of {context:,} tokens."


@diagnostic
def speed_setup(setup: str) -> str:
    return f"Training is on {setup}."


@diagnostic
def memory_counts_tensors(headroom: float) -> str:
    return (
        "Memory counts tensors, the allocator's slack, the CUDA context and NCCL's buffers. "
        f"A searched layout leaves {headroom:.0%} free."
    )


@diagnostic
def speed_gpu_price(price: float | None) -> str:
    if price:
        return f"A GPU-hour costs {format_dollars(price)}."
    return f"Give {option('price')} to see costs."


@diagnostic
def blank_speed_cells_filled() -> str:
    return (
        "A blank cell follows the stack's default, or is the fastest choice that fits. Where that "
        "is full recomputation, layers whose activations have room are taken to skip it."
    )


# Serving


@diagnostic
def serving_cost_left_out(model: str, cause: str) -> str:
    return f"No serving cost for {model}: {cause}"


# Speed tables


@input_error
def in_speed_row(table: str, row: int, cause: str) -> str:
    return f"In {table}, row {row}: {cause}"


@input_error
def speed_header_ambiguous(table: str, header: str) -> str:
    return (
        f"In {table}, {header} may be one GPU's speed. Say which with "
        f"{quoted_option('column', f'tokens_per_s_per_gpu={header}')} "
        f"or {quoted_option('column', f'tokens_per_s={header}')}."
    )


@input_error
def speed_cell_not_positive(column: str, value: float) -> str:
    return f"{column} is {value:g}. Give a number above zero."


@input_error
def per_gpu_speed_needs_gpus() -> str:
    return "The speed is one GPU's, and the number of GPUs is not given. Add gpus."


@input_error
def per_gpu_speed_contradicts_total(per_gpu: float, gpus: int, total: float) -> str:
    return (
        f"{per_gpu:,g} tokens/s on each of {gpus} GPUs is not {total:,g} in all. Correct gpus, or "
        f"ignore one speed with {option('column', 'tokens_per_s=')} or "
        f"{option('column', 'tokens_per_s_per_gpu=')}."
    )


@input_error
def speed_row_needs_model() -> str:
    return "There is no model. Give width and layers, or a shape such as 1024x32."


@input_error
def speed_row_needs_gpu() -> str:
    return f"No GPU is named. Add a gpu column, or give {option('gpu')}."


@input_error
def splits_contradict_gpus(product: int, gpus: int) -> str:
    return f"dp × tp × pp × cp is {product}, but gpus is {gpus}. Correct one of them."


@input_error
def speed_row_has_no_layout(stack: str, global_batch: int, gpus: int) -> str:
    return (
        f"no layout of {stack} shares {global_batch} sequences among {gpus} GPUs. Check its layout."
    )


# Calibration

_SPEED_UNITS = {
    "thousands": "in thousands of tokens a second",
    "millions": "in millions of tokens a second",
    "per_gpu": "one GPU's",
    "sequences": "in sequences a second",
    "sequences_per_gpu": "in sequences a second on one GPU",
    "steps": "in steps a second",
}


def _per_gpu_fix() -> str:
    return f"name its column with {quoted_option('column', 'tokens_per_s_per_gpu=HEADER')}"


def _slow_speed_fixes() -> str:
    return f"{_per_gpu_fix()}. If the speeds are right, give {option('allow_slow', True)}."


@input_error
def no_measured_speed(table: str) -> str:
    return (
        f"{table} has no measured speed. Name its column with "
        f"{quoted_option('column', 'tokens_per_s=HEADER')} "
        'for the whole job, or "tokens_per_s_per_gpu=HEADER".'
    )


@input_error
def too_many_gpus_and_stacks(most: int) -> str:
    return f"The table has over {most} GPUs and stacks. Split it."


@input_error
def measured_speed_above_peak(speed: float, gpu: str, gpus: int) -> str:
    return (
        f"{speed:,.0f} tokens/s is more than {gpu} can compute with gpus {gpus}. Check gpus, the "
        "precision and the model's sizes, that the speed is for a second, and that a whole job's "
        "is not given as one GPU's."
    )


@input_error
def measured_speed_in_other_unit(speed: float, expected: float, likely_units: Sequence[str]) -> str:
    units = ", or ".join(_SPEED_UNITS[unit] for unit in likely_units) or "in another unit"
    return (
        f"{speed:,g} tokens/s is far below the {expected:,.0f} expected. It may be {units}. Give "
        "the whole job's tokens a second, or put the unit in the header, as in "
        f'"tokens_per_s (thousands)". If it is one GPU\'s, {_slow_speed_fixes()}'
    )


@input_error
def measured_speeds_look_per_gpu(table: str) -> str:
    return (
        f"The speeds in {table} are about what one GPU would reach, not the whole job. "
        f"If each is one GPU's, {_slow_speed_fixes()}"
    )


# Warnings saved in a profile. Each makes sense far from the table.


def _in_some(count: int, total: int) -> str:
    return f"In {count} of the profile's {total} measured configurations"


@diagnostic
def profile_gpu_unlisted(gpu: str, memory_gb: float) -> str:
    return (
        f"{gpu} is not a listed GPU, so all its rates come from the profile's rows, it has no MFU, "
        f"and it is taken to hold {memory_gb:g} GB, enough for them. If the name is misspelt, see "
        f"{command('gpus')}; to give its memory and peak, calibrate with a {option('gpu_file')}."
    )


@diagnostic
def profile_rows_slow(count: int, total: int, slowdown: float, may_be_per_gpu: bool) -> str:
    text = f"{_in_some(count, total)}, training is about {slowdown:.1f} times slower than is usual."
    if may_be_per_gpu:
        text += (
            " That is taken as the whole job's speed. If it is one GPU's, calibrate again and "
            f"{_per_gpu_fix()}."
        )
    return text


@diagnostic
def profile_rows_fast(count: int, total: int) -> str:
    return (
        f"{_in_some(count, total)}, training is twice as fast as is usual, or beyond the GPU's "
        "peak. Check their gpus, precision and model sizes."
    )


@diagnostic
def profile_memory_above_gpu(count: int, total: int) -> str:
    return (
        f"{_in_some(count, total)}, peak_memory_gb is more than the GPU holds, so it was ignored. "
        "Give the peak of one GPU, in 10⁹ bytes."
    )


@diagnostic
def profile_rows_disagree(count: int, total: int, error: float) -> str:
    return (
        f"{_in_some(count, total)}, the speed disagrees with the others, and is missed by over "
        f"{error:.0%}. `calibrate` lists them: time them again, or calibrate only on rows like "
        "the run that you plan."
    )
