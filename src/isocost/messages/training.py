"""Diagnostics of `prepare`, `train` and `bench`."""

from collections.abc import Mapping, Sequence

from isocost.errors import current_interface, diagnostic
from isocost.messages import command, input_error, option
from isocost.units import format_count

Difference = tuple[str, object, object]
"""A setting, its value in the stored run, and its value in this one."""

_RESUMES = "Fix that, and the same command will resume."
_RESTORE = "Restore it, or remove it to resume from further back."


# Reading text


@input_error
def text_source_not_found(name: str) -> str:
    return (
        f"{name} does not exist. Name a file, a folder, stdlib, or a Hugging Face dataset as "
        "hf:OWNER/NAME."
    )


@input_error
def text_not_utf8(path: str) -> str:
    return f"{path} is not UTF-8 text. Save it as UTF-8."


@input_error
def text_archive_damaged(path: str, cause: str) -> str:
    return f"{path} is damaged: {cause}. Fetch it again."


@input_error
def record_lacks_text(source: str, record: int, field: str, fields: Sequence[str]) -> str:
    return (
        f"Record {record} of {source} has no text in {field!r}. Its fields are: "
        f"{', '.join(fields[:12]) or 'none'}. Name the right one with {option('field')}."
    )


@input_error
def invalid_jsonl_record(path: str, line: int, limit: int) -> str:
    return (
        f"Line {line} of {path} is not one JSON object of under {limit:,} characters. Mend or "
        "remove it."
    )


@input_error
def text_parquet_unreadable(path: str, cause: str) -> str:
    return f"{path} is not a readable Parquet file: {cause}"


@input_error
def dataset_unreadable(name: str, cause: str) -> str:
    return (
        f"Cannot read {name}: {cause} Check the name and the network, or download its files and "
        "name those."
    )


@diagnostic
def text_files_skipped(count: int, example: str) -> str:
    return f"Skipped {count:,} files that hold no UTF-8 text, such as {example}."


# Tokenizers


@input_error
def tokenizer_fixes_vocab(tokenizer: str) -> str:
    return (
        f"{tokenizer} has its own vocabulary. Drop {option('vocab')}, or use "
        f"{option('tokenizer', 'bpe')}."
    )


@input_error
def bpe_vocab_out_of_range(vocab: int, least: int, most: int) -> str:
    return f"{option('vocab')} is {vocab}. Give {least} to {most:,}."


@input_error
def tokenizer_unreadable(name: str, cause: str) -> str:
    return (
        f"Cannot load the tokenizer {name}: {cause.splitlines()[0]} Give bytes, bpe, a "
        "tokenizer.json, or a hub name such as openai-community/gpt2."
    )


# Writing and opening a corpus


@input_error
def held_out_share_out_of_range(share: float) -> str:
    return f"{option('held_out')} is {share}. Give a share above 0 and up to 0.5."


@input_error
def corpus_folder_not_empty(folder: str) -> str:
    return f"{folder} is not empty. Remove it, or name another folder with {option('out')}."


@input_error
def text_too_short(tokens: int) -> str:
    return f"The text gives only {tokens} tokens. Check the path and {option('pattern')}."


@input_error
def corpus_not_found(name: str, *, folder_exists: bool) -> str:
    problem = "holds no token shards" if folder_exists else "does not exist"
    prepare: str = command("prepare")
    if current_interface() == "terminal":
        prepare = "`isocost prepare TEXT --out FOLDER`"
    return (
        f"The corpus {name} {problem}. Name stdlib, a folder of nanoGPT or llm.c .bin files, or "
        f"the folder that {prepare} writes."
    )


@input_error
def stdlib_source_missing() -> str:
    return "This Python has no library source. Prepare a corpus from your own text."


@input_error
def token_shard_truncated(path: str) -> str:
    return f"{path} is missing, empty or cut short. Copy or prepare it again."


@input_error
def corpus_lacks_split(folder: str) -> str:
    return (
        f"{folder} needs both training and held-out shards. Name them as nanoGPT or llm.c does: "
        "train.bin and val.bin, or NAME_train_000001.bin and NAME_val_000000.bin."
    )


# Batches


@input_error
def token_past_vocab(token: int, vocab: int) -> str:
    return f"The corpus holds token {token}, past a vocabulary of {vocab}. Raise shape.vocab."


@input_error
def vocab_too_small_for_corpus(vocab: int, needed: int) -> str:
    return f"shape.vocab is {vocab:,}, and the corpus needs {needed:,}. Raise it, or leave it out."


@input_error
def context_longer_than_corpus(context: int, train_tokens: int, validation_tokens: int) -> str:
    return (
        f"A context of {context:,} needs more than the corpus's {format_count(train_tokens)} "
        f"training and {format_count(validation_tokens)} held-out tokens. Lower data.context, or "
        "give more text."
    )


@diagnostic
def training_repeats_data(tokens: int, unique_tokens: int, harmless_passes: int) -> str:
    return (
        f"This run sees each of its {format_count(unique_tokens)} tokens "
        f"{tokens / unique_tokens:,.1f} times. Past {harmless_passes} times, repeats teach less "
        "than new text would."
    )


# The model and its parallelism


@input_error
def trainer_cannot_build_shape(unsupported: Sequence[str], supported: Sequence[str]) -> str:
    return (
        "The trainer builds Llama-style decoders, and this shape sets "
        f"{', '.join(unsupported)}. Give a shape that uses only {', '.join(supported)}."
    )


@input_error
def dense_layers_need_ffn() -> str:
    return "dense_ffn is 0, and each of the trainer's layers has a feed-forward. Give its width."


@input_error
def experts_need_aligned_sizes(width: int, ffn: int, multiple: int) -> str:
    return (
        f"A mixture's grouped matmuls need a width and an ffn that are multiples of {multiple}, "
        f"not {width} and {ffn}."
    )


@input_error
def too_many_experts_on_a_gpu(experts: int, most: int) -> str:
    return f"A GPU can hold {most:,} experts of a layer, not {experts:,}. Raise parallel.expert."


@input_error
def trainer_ep_does_not_divide(experts: int, ep: int) -> str:
    if experts == 1:
        return f"expert = {ep} splits a mixture's experts, and this model is dense. Set it to 1."
    return (
        f"Cannot split {experts} experts over {ep} devices. Choose a value of expert that divides "
        f"{experts}."
    )


@input_error
def mixture_tp_needs_ep(tp: int, ep: int) -> str:
    return (
        f"Tensor parallelism keeps a mixture's experts whole, so expert must be a multiple of "
        f"tensor = {tp}, not {ep}."
    )


@input_error
def stage_not_divisible_by_ep(ep: int, stage_size: int, pp: int) -> str:
    return (
        f"expert = {ep} needs a multiple of {ep * pp} processes, not {stage_size * pp}. Start them "
        f"with `torchrun --nproc-per-node {ep * pp} -m isocost ...`, or set it to 1."
    )


@input_error
def rotary_needs_even_head_dim(head_dim: int) -> str:
    return f"head_dim is {head_dim}. Rotary positions need an even number."


@input_error
def trainer_tp_does_not_divide(sizes: Mapping[str, int], tp: int) -> str:
    listed = ", ".join(f"{name} = {size}" for name, size in sizes.items() if size)
    return f"Cannot split over {tp} devices. Choose a value of tensor that divides {listed}."


@input_error
def trainer_pp_exceeds_layers(layers: int, pp: int) -> str:
    return f"Cannot split {layers} layers into {pp} stages. Lower pipeline."


@input_error
def world_size_not_divisible(tp: int, pp: int, world_size: int) -> str:
    return (
        f"tensor = {tp} and pipeline = {pp} need a multiple of {tp * pp} processes, not "
        f"{world_size}. Start them with `torchrun --nproc-per-node {tp * pp} -m isocost ...`, or "
        "set both to 1."
    )


@input_error
def torchrun_variable_missing(name: str) -> str:
    return f"WORLD_SIZE is set and {name} is not. Start the run with torchrun."


# Devices and memory


@input_error
def local_rank_has_no_gpu(local_rank: int, visible: int) -> str:
    return (
        f"This process needs GPU {local_rank}, and PyTorch sees {visible} GPUs. Start no more "
        'processes than there are GPUs, or choose the device "cpu".'
    )


@input_error
def cuda_graphs_need_one_gpu() -> str:
    return "CUDA graphs need exactly one GPU. Leave cuda_graphs out."


@input_error
def cuda_graphs_need_grouped_kernel() -> str:
    return (
        "A mixture's step is a CUDA graph only on a Hopper or Blackwell data-centre GPU, and not "
        "in fp32. Leave cuda_graphs out."
    )


@input_error
def device_lacks_fp8() -> str:
    return "This GPU has no fp8 matmuls. Choose the precision bf16."


@input_error
def fp8_needs_aligned_sizes(multiple: int) -> str:
    return (
        f"fp8 needs a width, ffn, head_dim and context that are multiples of {multiple}, and no "
        "tensor parallelism. Change those, or choose the precision bf16."
    )


@input_error
def optimizer_state_exceeds_memory(params: int, needed_gb: float, memory_gb: float) -> str:
    return (
        f"Out of memory: {format_count(params)} parameters need {needed_gb:,.0f} GB a device with "
        f'their optimizer state, and it has {memory_gb:,.0f} GB. Choose sharding "fsdp" and more '
        "devices, or lower the width or layers."
    )


@input_error
def step_out_of_memory(
    device: str, micro_batch: int, context: int, setting: str, *, recomputes: bool
) -> str:
    if micro_batch > 1:
        fix = f"Lower {setting} to {micro_batch // 2}, which leaves the result as it is."
    elif not recomputes:
        fix = "Turn on recompute, which leaves the result as it is."
    else:
        fix = 'Choose sharding "fsdp" and more devices, or lower the context.'
    return (
        f"Out of memory on {device} with {micro_batch:,} sequences of {context:,} tokens at once. "
        f"{fix}"
    )


# A run's folder and checkpoints


def _listed(differences: Sequence[Difference]) -> str:
    return "; ".join(f"{name} is {a} there and {b} here" for name, a, b in differences[:4])


@input_error
def run_folder_holds_another_run(folder: str, differences: Sequence[Difference]) -> str:
    return (
        f"{folder} holds a different run: {_listed(differences)}. Name another folder with "
        f"{option('out')}."
    )


@input_error
def run_folder_locked(folder: str) -> str:
    return (
        f"Another process is training in {folder}. Wait for it, or stop it. If these processes "
        "should share one run, start them with torchrun."
    )


@input_error
def trunk_config_differs(trunk: str, differences: Sequence[Difference]) -> str:
    return f"Cannot branch from {trunk}: {_listed(differences)}. Make them equal."


@input_error
def trunk_lacks_checkpoint(trunk: str, step: int) -> str:
    return (
        f"{trunk} kept no checkpoint at or before step {step:,}, where the runs part. Train the "
        f"trunk with {option('keep_for')}, or train this run on its own."
    )


@input_error
def checkpoint_incomplete(folder: str) -> str:
    return f"{folder} lacks files or has some cut short. {_RESTORE}"


@input_error
def checkpoint_read_failed(folder: str, cause: str) -> str:
    return f"Cannot read {folder}: {cause}. {_RESTORE}"


@input_error
def checkpoint_write_failed(folder: str, cause: str) -> str:
    return f"Cannot write {folder}: {cause}. {_RESUMES}"


@input_error
def journal_write_failed(folder: str, cause: str | None) -> str:
    return f"Cannot write the journal in {folder}: {cause}. {_RESUMES}"


@diagnostic
def training_stopped(name: str, tokens: int, steps: int) -> str:
    return (
        f"{name} stopped after {format_count(tokens)} tokens ({steps:,} steps). The same command "
        "resumes it."
    )


# Benchmarks


@input_error
def bench_needs_model() -> str:
    return "No model was given. Name at least one, as in 1024x32."


@input_error
def bench_config_fixes_shape(settings: Sequence[str]) -> str:
    return f"A config fixes its own {', '.join(settings)}. Drop those flags."


@input_error
def bench_shapes_share_name(name: str) -> str:
    return f"Different shapes are called {name}. Name each, as in NAME={name}."
