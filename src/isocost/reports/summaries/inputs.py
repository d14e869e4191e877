"""What `count`, `shapes` and `runs` print."""

from typing import TYPE_CHECKING

from isocost.messages.runs import counted
from isocost.results import Facts, Notes, Summary, Table
from isocost.shapes.shape import CONVENTIONS
from isocost.units import format_count, format_loss

if TYPE_CHECKING:
    from isocost.runs.listing import RunListing, RunSummary
    from isocost.shapes.counts import MatchedShapes, ModelCount

_RUNS_SHOWN = 40


def count_summary(result: "ModelCount") -> Summary:
    parameters = [
        ("total", f"{result.params.total:,}"),
        ("active for a token", f"{result.params.active:,}"),
        ("blocks", f"{result.params.blocks:,}"),
        ("embedding and head", f"{result.params.embedding:,}"),
    ]
    flops = [
        (name, f"{flops:,}", f"{flops / result.conventions['6n']:.2f}", CONVENTIONS[name])
        for name, flops in result.conventions.items()
    ]
    cache = [("keys and values", f"{result.cache.keys_and_values:,}")]
    if result.cache.state:
        cache.append(("state, at any context", f"{result.cache.state:,}"))
    active = f" ({format_count(result.params.active)} active)" if result.shape.experts > 1 else ""
    return Summary(
        f"{format_count(result.params.total)} parameters{active} and {result.flops_per_token:,} "
        f"training FLOPs a token ({result.convention}) at context {result.context:,}: "
        f"{result.times_6n:.2f} times 6N.",
        [
            Facts("Model", [("shape", result.shape.describe())]),
            Facts("Parameters", parameters),
            Table("FLOPs a token", ["convention", "FLOPs", "× 6N", "what it counts"], flops),
            Facts("Numbers cached for a sequence", cache),
        ],
    )


def matched_shapes_summary(result: "MatchedShapes") -> Summary:
    blocks = [each.params.blocks - each.shape.idle_params for each in result.shapes]
    kind = "active block" if result.shapes[0].shape.experts > 1 else "block"
    rows = [
        (
            each.shape.describe(),
            f"{each.params.blocks:,}",
            format_count(each.params.total),
            format_count(each.flops_per_token),
        )
        for each in result.shapes
    ]
    return Summary(
        f"{', '.join(each.shape.name for each in result.shapes)}: {format_count(blocks[0])} "
        f"{kind} parameters, matched to within {max(blocks) / min(blocks) - 1:.1%}.",
        [Table("Shapes", ["shape", "blocks", "total", "FLOPs a token"], rows)],
    )


def _sizes(run: "RunSummary") -> str:
    if run.params is None or run.active_params is None:
        return "-"
    total, active = (format_count(it, 4) for it in (run.params, run.active_params))
    return total if total == active else f"{total} ({active} active)"


def run_listing_summary(result: "RunListing") -> Summary:
    count, points = len(result.runs), sum(run.points for run in result.runs)
    rows = [
        (
            run.name if run.status == "finished" else f"{run.name} ({run.status})",
            _sizes(run),
            "-" if run.tokens is None else format_count(run.tokens, 4),
            "-" if run.step is None else f"{run.step:,.0f}",
            "-" if run.loss is None else format_loss(run.loss),
            f"{run.points:,}",
        )
        for run in result.runs[:_RUNS_SHOWN]
    ]
    title = "Runs" if count == len(rows) else f"The first {len(rows)} runs (--json lists all)"
    return Summary(
        f"Read {counted(count, 'run')} with {counted(points, 'point')}.",
        (
            Table(title, ("run", "params", "tokens", "step", "loss", "points"), rows),
            Notes("How the files were read", result.notes),
        ),
    )
