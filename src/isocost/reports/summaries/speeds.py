"""Speeds, calibrations and the list of GPUs in words and tables."""

from __future__ import annotations

import math
from statistics import median
from typing import TYPE_CHECKING

from isocost.hardware.throughput import FACTORS
from isocost.results import Facts, Notes, Section, Summary, Table
from isocost.units import format_count, format_dollars, format_seconds

if TYPE_CHECKING:
    from isocost.hardware.prediction import Speed
    from isocost.hardware.results import Calibration, GpuList, ModelSpeeds, TableSpeeds
    from isocost.hardware.serving import Serving
    from isocost.hardware.serving_results import ServingCalibration

_MOST_ROWS_SHOWN = 30
_SMALLEST_SHARE_SHOWN = 0.002
_STEP_PARTS = {
    "matmuls": "the blocks' matmuls",
    "attention": "attention over the context",
    "elementwise": "norms, residuals and activations",
    "recomputation": "forward work done again",
    "loss": "output head and cross-entropy",
    "optimizer": "gradient sums and the update",
    "launches": "waiting for the host to launch kernels",
    "tensor": "tensor-parallel traffic",
    "context": "context-parallel traffic",
    "experts": "tokens sent to their experts",
    "pipeline": "bubble, uneven stages and hand-offs",
    "data": "gradient and weight traffic not hidden",
    "stragglers": "waiting for the slowest GPU",
}


def model_speeds_summary(result: ModelSpeeds) -> Summary:
    sections = _breakdowns(result)
    for row in result.rows:
        layouts = [
            (
                it.layout.describe(),
                it.tokens_per_s.format(),
                _mfu(it, result.software["precision"]),
                _gb(it.memory_gb),
            )
            for it in (row, *row.alternatives)
        ]
        title = f"Layouts of {row.name}"
        if row.alternatives:
            title += ", fastest first"
        sections.append(Table(title, ["layout", "tokens/s", "MFU", "GB"], layouts))
    costs = [
        (row.name, format_dollars(row.dollars_per_billion_tokens))
        for row in result.rows
        if row.dollars_per_billion_tokens is not None
    ]
    sections.append(Facts("Training cost of a billion tokens", costs))
    sections += [
        Facts(f"Serving {row.name}", serving_facts(row.serving).rows)
        for row in result.rows
        if row.serving
    ]
    return Summary(_headline(result), [*sections, Notes("Assumed", result.assumptions)])


def _headline(result: ModelSpeeds) -> str:
    fastest = max(result.rows, key=lambda row: row.tokens_per_s.value)
    slowest = min(result.rows, key=lambda row: row.tokens_per_s.value)
    if fastest.mfu is None:
        utilisation = ""
    elif fastest.precision_mfu == fastest.mfu:
        utilisation = f", {fastest.mfu:.1%} MFU"
    else:
        utilisation = (
            f" (MFU {fastest.precision_mfu:.1%} of {result.software['precision']} peak, "
            f"{fastest.mfu:.1%} of 16-bit)"
        )
    headline = (
        f"{fastest.name} trains at {fastest.tokens_per_s.format()} tokens/s on {result.gpus:,} "
        f"{result.gpu.name}{utilisation}, "
        f"in {_gb(fastest.memory_gb)} GB "
        f"of {result.gpu.memory_gb:g}{_fit_remark(fastest.fits)}."
    )
    if fastest is slowest:
        return headline
    saved = {part: slowest.seconds[part] - fastest.seconds[part] for part in _STEP_PARTS}
    reason = _STEP_PARTS[max(_STEP_PARTS, key=saved.__getitem__)]
    return (
        f"{headline} That is {fastest.tokens_per_s.value / slowest.tokens_per_s.value:.2f} "
        f"times {slowest.name}, and it saves most on {reason}."
    )


def _breakdowns(result: ModelSpeeds) -> list[Section]:
    names = [row.name for row in result.rows]
    step = [
        (
            part,
            *(
                f"{format_seconds(row.seconds[part])} ({row.seconds[part] / row.step_seconds:.0%})"
                for row in result.rows
            ),
            meaning,
        )
        for part, meaning in _STEP_PARTS.items()
        if any(r.seconds[part] > _SMALLEST_SHARE_SHOWN * r.step_seconds for r in result.rows)
    ]
    memory = [(part, *(_gb(r.memory[part]) for r in result.rows)) for part in result.rows[0].memory]
    return [
        Table("A step", ["part", *names, ""], step),
        Table("Peak GB on the fullest GPU", ["part", *names], memory),
    ]


def serving_facts(serving: Serving) -> Facts:
    return Facts(
        "Serving",
        [
            ("input", f"{format_dollars(serving.dollars_per_million_input)} a million tokens"),
            ("output", f"{format_dollars(serving.dollars_per_million_output)} a million tokens"),
            ("blended", f"{format_dollars(1e6 * serving.dollars_per_token)} a million tokens"),
            (
                "replica",
                f"{serving.gpus:g} × {serving.gpu} at {format_dollars(serving.price)} a GPU-hour, "
                f"{serving.precision}, batch {serving.batch:.0f}, {serving.memory_gb:,.1f} GB",
            ),
            (
                "latency",
                f"{serving.ms_per_token:,.1f} ms a token, {serving.first_token_ms:,.0f} ms to the "
                "first on an idle replica",
            ),
        ],
    )


def scored_predictions(
    title: str, columns: list[str], rows: list[list[str]], errors: dict[int, float]
) -> tuple[str, Table]:
    """A headline and a table, with the relative error of each measured row, by its position."""
    headline = f"Predicted {len(rows):,} {'rows' if len(rows) > 1 else 'row'}."
    if errors:
        columns = [*columns, "error"]
        rows = [
            [*cells, f"{errors[position]:+.1%}" if position in errors else ""]
            for position, cells in enumerate(rows)
        ]
        error = median(map(abs, errors.values()))
        headline += f" The median error on the {len(errors):,} measured is {error:.1%}."
    return headline, Table(title, columns, rows)


def table_speeds_summary(result: TableSpeeds) -> Summary:
    errors = {
        position: row.tokens_per_s.value / row.measured_tokens_per_s - 1
        for position, row in enumerate(result.rows)
        if row.measured_tokens_per_s
    }
    rows = [
        [
            row.name,
            f"{row.layout.gpus} {row.gpu}",
            row.tokens_per_s.format(),
            _mfu(row, row.precision),
            _gb(row.memory_gb) + _fit_remark(row.fits),
        ]
        for row in result.rows
    ]
    columns = ["name", "GPUs", "tokens/s", "MFU", "GB"]
    headline, table = scored_predictions("Speeds", columns, rows, errors)
    if too_large := sum(row.fits is False for row in result.rows):
        headline += f" {too_large:,} will not fit in memory."
    return Summary(headline, [table, Notes("Assumed", result.assumptions)])


def calibration_summary(result: Calibration | ServingCalibration) -> Summary:
    if result.leave_one_out_error is None:
        verdict = "One configuration cannot be checked against another, so measure more"
    else:
        verdict = (
            f"Each of {len(result.rows)} configurations is predicted from the others to "
            f"{result.leave_one_out_error:.1%} at the median"
        )
    shown = sorted(result.rows, key=lambda row: -abs(math.log((row.left_out or 1) / row.measured)))
    errors = [
        (
            str(row.row),
            row.name,
            format_count(row.measured),
            f"{row.uncalibrated / row.measured - 1:+.1%}",
            "n/a" if row.left_out is None else f"{row.left_out / row.measured - 1:+.1%}",
        )
        for row in sorted(shown[:_MOST_ROWS_SHOWN], key=lambda row: row.row)
    ]
    factors = [
        (setup, *(f"{factor:.3g}" for factor in each.values()))
        for setup, each in result.time_factors.items()
    ]
    saved = f"Use it with --profile {result.output}." if result.output else "Save it with -o FILE."
    title = "Errors" if len(errors) == len(result.rows) else f"The {len(errors)} largest errors"
    memory = getattr(result, "memory_factors", {})
    return Summary(
        f"Calibrated {', '.join(result.profile.gpus)}. {verdict}; with no profile the error is "
        f"{result.uncalibrated_error:.1%}. {saved}",
        [
            Table(title, ["row", "name", "tokens/s", "uncalibrated", "left out"], errors),
            Table("Time taken over time expected", ["setup", *FACTORS], factors),
            Facts(
                "Peak memory over the peak expected, if higher",
                [(stack, f"{factor:.3g}") for stack, factor in memory.items()],
            ),
            Notes("Notes", result.notes),
        ],
    )


def gpu_list_summary(result: GpuList) -> Summary:
    rows = [
        (
            gpu.name,
            f"{gpu.peak_flops() / 1e12:g}" if gpu.peak_known else "",
            f"{gpu.tflops['fp8']:g}" if "fp8" in gpu.tflops else "",
            *(f"{it:g}" for it in (gpu.memory_gb, gpu.memory_gb_per_s, gpu.link_gb_per_s)),
            "" if gpu.price is None else format_dollars(gpu.price),
        )
        for gpu in result.gpus
    ]
    prices = [
        (gpu.name, f"{gpu.price_date or 'undated'}: {gpu.price_source}")
        for gpu in result.gpus
        if gpu.price is not None
    ]
    columns = ["name", "16-bit TFLOP/s", "fp8", "GB", "memory GB/s", "link GB/s", "an hour"]
    return Summary(
        f"{len(rows)} listed, {len(prices)} with a price. Prices move, so give yours with "
        "--price or --gpu-file.",
        [Table("Dense peaks", columns, rows), Facts("Prices", prices)],
    )


def _mfu(speed: Speed, precision: object) -> str:
    if speed.mfu is None:
        return "n/a"
    if speed.precision_mfu == speed.mfu:
        return f"{speed.mfu:.1%}"
    return f"{speed.precision_mfu:.1%} {precision}, {speed.mfu:.1%} 16-bit"


def _gb(gigabytes: float) -> str:
    return f"{gigabytes:.3g}" if gigabytes < 100 else f"{gigabytes:,.0f}"


def _fit_remark(fits: bool | None) -> str:
    if fits is None:
        return ": may not fit"
    return "" if fits else ": will not fit"
