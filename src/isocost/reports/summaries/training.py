"""A prepared corpus, a trained run and a benchmark in words and tables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from isocost.messages import training as messages
from isocost.results import Facts, Notes, Summary, Table
from isocost.units import SECONDS_PER_HOUR, format_count, format_hours, format_loss

if TYPE_CHECKING:
    from isocost.training.bench import Benchmark
    from isocost.training.corpus import PreparedCorpus
    from isocost.training.run_folder import TrainedRun


def params_cell(params: int, active_params: int) -> str:
    active = f" ({format_count(active_params)} active)" if active_params != params else ""
    return format_count(params) + active


def corpus_summary(corpus: PreparedCorpus) -> Summary:
    facts = [
        ("tokenizer", corpus.tokenizer),
        ("vocabulary", f"{corpus.vocab:,}, padded to {corpus.padded_vocab:,} in a model"),
        ("shards", str(corpus.shards)),
        ("id", corpus.id),
    ]
    return Summary(
        f"{format_count(corpus.train_tokens)} training tokens and "
        f"{format_count(corpus.validation_tokens)} held out, in {corpus.folder}.",
        [
            Facts("Corpus", facts),
            Notes("Next", [f'In a config, set corpus = "{corpus.folder}" under [data].']),
        ],
    )


def trained_run_summary(run: TrainedRun) -> Summary:
    speed = f"{format_count(run.tokens_per_s)} tokens/s" if run.tokens_per_s else "not timed"
    if run.mfu:
        speed += f", {run.mfu:.1%} MFU"
    seconds = {
        "training": run.seconds.steady,
        "start-up": run.seconds.startup,
        "validation": run.seconds.validation,
        "checkpoints": run.seconds.checkpoints,
    }
    times = (f"{format_hours(it / SECONDS_PER_HOUR)} {part}" for part, it in seconds.items())
    passes = run.tokens / run.unique_tokens
    facts = [
        ("parameters", f"{run.params:,}"),
        ("data", f"{passes:.3g} passes over {format_count(run.unique_tokens)} tokens"),
    ]
    if run.active_params:
        facts.insert(1, ("active for a token", f"{run.active_params:,}"))
    if run.own_tokens != run.tokens:
        facts.append(("from the trunk", f"{format_count(run.tokens - run.own_tokens)} tokens"))
    facts += [
        ("hardware", run.hardware),
        ("speed", speed),
        ("peak memory", f"{run.peak_memory_gb:.3g} GB"),
        ("time", ", ".join(times)),
        ("folder", str(run.folder)),
    ]
    return Summary(_run_headline(run), [Facts("Run", facts)])


def _run_headline(run: TrainedRun) -> str:
    reached = f"{format_count(run.tokens)} tokens ({run.steps:,} steps)"
    if run.final_loss is not None:
        return f"{run.name}: validation loss {format_loss(run.final_loss)} after {reached}."
    if run.status == "diverged":
        return f"{run.name} diverged after {reached}. Lower optimizer.lr, or warm up longer."
    return messages.training_stopped(run.name, run.tokens, run.steps)


def benchmark_summary(benchmark: Benchmark) -> Summary:
    rows = benchmark.rows
    speeds = [
        (
            row.shape,
            params_cell(row.params, row.active_params),
            f"{row.global_batch} × {row.context}",
            row.tokens_per_s.format(),
            f"{row.mfu:.1%}" if row.mfu else "n/a",
            f"{row.peak_memory_gb:.3g}",
            row.execution.describe(),
        )
        for row in rows
    ]
    kinds = dict.fromkeys(kind for row in rows for kind in row.breakdown)
    shares = [(kind, *(f"{row.breakdown.get(kind, 0):.0%}" for row in rows)) for kind in kinds]
    notes = [
        "A step is the batch's copy, both passes, clipping and the update, on random tokens.",
        "The range is that of one more repeat here. Another machine or day can differ more.",
    ]
    if any(row.mfu is None for row in rows):
        notes.append("MFU is left out for a device whose peak FLOP/s is not known.")
    fastest = max(rows, key=lambda row: row.tokens_per_s.value)
    rank = f", the fastest of the {len(rows)}" if len(rows) > 1 else ""
    return Summary(
        f"{fastest.shape} trains at {fastest.tokens_per_s.format()} tokens/s{rank}.",
        [
            Table(
                "Speeds", ["shape", "params", "batch", "tokens/s", "MFU", "peak GB", "on"], speeds
            ),
            Table("Share of a step", ["kernels", *(row.shape for row in rows)], shares),
            Notes("Method", notes),
        ],
    )
