"""`prepare`, `train` and `bench`. PyTorch is imported only once it is needed."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from isocost.api.command import command
from isocost.arguments import (
    Quantity,
    parse_count,
    parse_optional_count,
    parse_quantity,
    pick,
    require_extra,
)
from isocost.config.run_config import DEFAULT_CORPUS, RunConfig
from isocost.config.run_file import read_run_file
from isocost.files import FilePath, write_output
from isocost.messages import option
from isocost.messages import training as messages
from isocost.runs.journal import JournalEntry
from isocost.shapes.models import Model, ShapeOptions
from isocost.training.bench import (
    Benchmark,
    BenchOptions,
    MeasuredSpeed,
    StepOptions,
    bench_configs,
    speed_table_text,
)
from isocost.training.corpus import (
    DEFAULT_HELD_OUT,
    PreparedCorpus,
    corpus_vocab,
    open_corpus,
    prepare_corpus,
)
from isocost.training.progress import is_leader, process_count, progress_bar
from isocost.training.run_folder import TrainedRun, repeat_warnings
from isocost.training.text import find_text
from isocost.units import format_count, format_loss

_BPE_VOCAB = 8192


@command("prepare")
def prepare(
    text: FilePath | Sequence[FilePath] = (DEFAULT_CORPUS,),
    *,
    out: FilePath = "corpus",
    tokenizer: str = "bytes",
    vocab: Quantity | None = None,
    held_out: float = DEFAULT_HELD_OUT,
    max_tokens: Quantity | None = None,
    field: str = "text",
    pattern: str = "*",
) -> PreparedCorpus:
    """Turn text into token shards with a held-out split.

    A document is a text file, a line of JSONL or a row of Parquet. An end token follows each; among
    bytes it is 255. Hidden files are left out, and binaries skipped with a warning. Pieces of about
    32,000 characters are held out by their hash, and if that leaves under half of `held_out`, the
    end of the text makes up the rest. Memory stays bounded, and the folder appears whole or not at
    all.

    Args:
        text: Text, JSONL or Parquet files, folders, stdlib (Python's own source), or a Hugging
            Face dataset as hf:OWNER/NAME or hf:OWNER/NAME:SUBSET.
        out: A new folder for the shards.
        tokenizer: bytes, bpe (trained on the first 50M characters), a tokenizer.json, or a hub
            name such as openai-community/gpt2.
        vocab: Size of the BPE to train. Default: 8,192.
        held_out: Share of the text kept for validation.
        max_tokens: Stop after this many tokens, such as 10B.
        field: The field or column that holds a record's text.
        pattern: Which files of a folder to read, such as '*.py'.
    """
    if not 0 < held_out <= 0.5:
        raise messages.held_out_share_out_of_range(held_out)
    if vocab is not None and tokenizer.lower() != "bpe":
        raise messages.tokenizer_fixes_vocab(tokenizer)
    return prepare_corpus(
        find_text([text] if isinstance(text, str | Path) else text, pattern, field),
        Path(out).expanduser(),
        tokenizer=tokenizer,
        bpe_vocab=_BPE_VOCAB if vocab is None else parse_count(vocab, option("vocab")),
        held_out=held_out,
        max_tokens=parse_optional_count(max_tokens, option("max_tokens")),
    )


@command("train")
def train(
    run: FilePath | RunConfig,
    *,
    out: FilePath,
    keep_for: Sequence[Quantity] = (),
    trunk: FilePath | None = None,
) -> TrainedRun | None:
    """Train one model, or resume it. Under torchrun, only the first process returns a result.

    A run diverges when its smoothed loss stays high for 5% of its steps, and at least 20. High is
    over 1.5 times its best and 0.5 nats above it, or 0.5 nats above the untrained model's. Saving
    a checkpoint takes host memory for three times 256 MiB, or three times the largest shard.

    Args:
        run: A config's TOML file.
        out: The run's folder, for its journal and checkpoints.
        keep_for: Keep the checkpoints from which runs of these lengths, in tokens, would cool.
        trunk: Start from a checkpoint that this other run kept, and skip the steps they share.
    """
    require_extra("torch", extra="train", purpose="Training")
    # A config built in Python has yet to be checked.
    config = run.changed() if isinstance(run, RunConfig) else read_run_file(run, corpus_vocab)
    keep_steps = [
        config.phase.branch_step(parse_count(each, option("keep_for"))) for each in keep_for
    ]
    # Said before the hours are spent, since a config may have been left on the default corpus.
    corpus_tokens = open_corpus(config.data.corpus).train_tokens
    if is_leader():
        for warning in repeat_warnings(config.trained_tokens, corpus_tokens):
            print(f"warning: {warning}", file=sys.stderr)
    from isocost.training.loop import train_run

    with progress_bar(config.steps) as show:

        def watch(entry: JournalEntry) -> None:
            loss = f", loss {format_loss(entry.train_loss)}" if entry.train_loss else ""
            speed = f", {format_count(entry.tokens_per_s)} tokens/s" if entry.tokens_per_s else ""
            show(entry.step, f"step {entry.step:,} of {config.steps:,}{loss}{speed}")

        return train_run(config, out, watch=watch, keep_steps=keep_steps, trunk=trunk)


@command("bench")
def bench(
    models: Model | RunConfig | Sequence[Model | RunConfig],
    *,
    output: FilePath | None = None,
    warmup: int = 1,
    steps: int | None = None,
    repeats: int = 5,
    breakdown: bool = True,
    **options: Unpack[BenchOptions],
) -> Benchmark | None:
    """Time the real training step. Under torchrun, only the first process returns a result.

    Each repeat is one span between synchronisations, and the slowest process sets its time. MFU is
    against the dense bf16 peak. Peak memory is what the fullest GPU's allocator reserved, or on a
    CPU the process's peak resident size, earlier models included. A mixture's router is untrained,
    so its loads are more even than a real run's.

    Args:
        models: Each a WIDTHxLAYERS, a config.json, a hub name or a config's TOML file. Put NAME=
            in front to name its shape in the table.
        output: Write a speed table here, for `calibrate` and `compare`.
        warmup: Untimed steps, after those that compile.
        steps: Timed steps in a repeat. Default: two seconds' worth on a GPU.
        repeats: Timed spans for each model.
        breakdown: Profile one more step, to show the share of each kind of kernel.
    """
    require_extra("torch", extra="train", purpose="Timing a step")
    warmup = int(parse_quantity(warmup, option("warmup"), allow_zero=True))
    steps = parse_optional_count(steps, option("steps"))
    repeats = parse_count(repeats, option("repeats"))
    from isocost.training.parallel_dims import has_gpu
    from isocost.training.timing import measure_speed
    from isocost.training.trainer import versions

    configs = bench_configs(
        models if isinstance(models, Sequence) and not isinstance(models, str) else [models],
        pick(StepOptions, options),
        pick(ShapeOptions, options),
        processes=process_count(),
        has_gpu=has_gpu(),
    )
    rows: list[MeasuredSpeed] = []
    with progress_bar(len(configs)) as show:
        for config in configs:
            show(len(rows), f"timing {config.shape_label}")
            rows.append(
                measure_speed(
                    config, warmup=warmup, steps=steps, repeats=repeats, breakdown=breakdown
                )
            )
            # After each model, so that one that runs out of memory does not lose the others.
            if output is not None and is_leader():
                write_output(output, speed_table_text(rows))
    return Benchmark(rows=tuple(rows), versions=versions()) if is_leader() else None
