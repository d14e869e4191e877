"""What `serve` found, in words and tables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from isocost.reports.summaries.speeds import scored_predictions
from isocost.results import Facts, Notes, Summary, Table
from isocost.units import format_count, format_dollars

if TYPE_CHECKING:
    from isocost.estimate import Estimate
    from isocost.hardware.serving_results import ServedModel, ServedReplica, ServedTable

_MOST_ALTERNATIVES = 4


def describe_splits(tp: float, dp: float, ep: float) -> str:
    ways = {"tp": tp, "attention dp": dp, "ep": ep}
    return ", ".join(f"{name} {size:g}" for name, size in ways.items() if size > 1) or "one GPU"


def _replica(row: ServedReplica) -> str:
    splits = describe_splits(row.tensor_parallel, row.attention_dp, row.expert_parallel)
    return f"{row.gpus} × {row.gpu}" + (f" ({splits})" if row.gpus > 1 else "")


def _dollars(cost: Estimate | None) -> str:
    return cost.format(format_dollars) if cost else "no price"


def _milliseconds(ms: float) -> str:
    return format_count(ms) if ms < 999.5 else f"{round(ms, -1):,.0f}"


def _brief(row: ServedReplica) -> list[str]:
    cost = row.cost_per_million_tokens
    return [
        _replica(row) + ("" if row.fits else ": will not fit"),
        f"{row.batch:,.0f}",
        row.output_tokens_per_s.format(),
        _milliseconds(row.tpot_ms.value),
        _milliseconds(row.ttft_ms.value),
        format_dollars(cost.value) if cost else "",
    ]


_COLUMNS = ("replica", "batch", "output tokens/s", "TPOT ms", "TTFT ms", "a million")


def served_model_summary(result: ServedModel) -> Summary:
    (row,) = result.rows
    headline = (
        f"{row.name} serves {row.output_tokens_per_s.format()} output tokens/s on {_replica(row)}"
    )
    if row.cost_per_million_tokens:
        headline += f", at {_dollars(row.cost_per_million_tokens)} a million, prompts included"
    facts = [
        ("batch", f"{row.batch:,.0f} in flight, in {row.memory_gb:,.1f} GB with the weights"),
        ("between tokens", f"{row.tpot_ms.format(_milliseconds)} ms"),
        ("first token", f"{row.ttft_ms.format(_milliseconds)} ms"),
    ]
    if row.prefill_gpus:
        facts.append(("prefill pool", f"{row.prefill_gpus:,.1f} more GPUs, counted in the cost"))
    if result.price:
        facts += [
            ("input alone", f"{_dollars(row.cost_per_million_input)} a million tokens"),
            ("output alone", f"{_dollars(row.cost_per_million_output)} a million tokens"),
            ("price", f"{format_dollars(result.price)} a GPU-hour"),
        ]
    others = [_brief(each) for each in result.alternatives[:_MOST_ALTERNATIVES]]
    return Summary(
        f"{headline}.",
        [
            Facts("The replica", facts),
            Table("Next cheapest", _COLUMNS, others),
            Notes("Assumed", result.assumptions),
        ],
    )


def served_table_summary(result: ServedTable) -> Summary:
    errors = {
        position: row.output_tokens_per_s.value / row.measured_output_tokens_per_s - 1
        for position, row in enumerate(result.rows)
        if row.measured_output_tokens_per_s
    }
    rows, columns = [[row.name, *_brief(row)] for row in result.rows], ["name", *_COLUMNS]
    headline, table = scored_predictions("Serving", columns, rows, errors)
    return Summary(headline, [table, Notes("Assumed", result.assumptions)])
