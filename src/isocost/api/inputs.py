"""`count`, `shapes` and `runs`: what a model and a file of runs are read as."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Unpack

from isocost.api.command import command
from isocost.arguments import Quantity, parse_count, parse_quantity
from isocost.messages import option
from isocost.messages import shapes as messages
from isocost.runs.options import ReadOptions, RunSources
from isocost.shapes.counts import MatchedShapes, ModelCount, count_model, matched_shapes
from isocost.shapes.models import Model, ShapeOptions, resolve_model, shape_features
from isocost.shapes.shape import DEFAULT_CONTEXT, Convention

if TYPE_CHECKING:
    from isocost.runs.listing import RunListing


@command("count")
def count(
    model: Model,
    *,
    context: int = DEFAULT_CONTEXT,
    convention: Annotated[Convention, "How the headline FLOPs are counted."] = "palm",
    **options: Unpack[ShapeOptions],
) -> ModelCount:
    """Count a model's parameters and its training FLOPs a token.

    Args:
        model: WIDTHxLAYERS, a Hugging Face config.json or a hub name.
        context: Tokens in a sequence.
    """
    shape = resolve_model(model, **options)
    return count_model(shape, parse_count(context, option("context")), convention)


@command("shapes")
def match_shapes(
    block_params: Quantity,
    *,
    ratios: Sequence[Quantity] = (32, 128, 256),
    context: int = DEFAULT_CONTEXT,
    **options: Unpack[ShapeOptions],
) -> MatchedShapes:
    """Find shapes with equal block parameters and different width/depth ratios.

    Args:
        block_params: Attention and feed-forward weights that a token meets, such as 400M.
        ratios: Width divided by layers, one for each shape.
        context: Tokens in a sequence, for the FLOP count.
    """
    for name in ("ffn", "expert_ffn"):
        if options.get(name) is not None:
            raise messages.ffn_given_for_matched_shapes(name)
    if not ratios:
        raise messages.no_aspect_ratios()
    shapes = matched_shapes(
        parse_quantity(block_params, messages.block_params_label()),
        [parse_quantity(ratio, option("ratios")) for ratio in ratios],
        **shape_features(**options),
    )
    context = parse_count(context, option("context"))
    return MatchedShapes(shapes=tuple(count_model(shape, context) for shape in shapes))


@command("runs")
def read_runs(files: RunSources, **options: Unpack[ReadOptions]) -> "RunListing":
    """Show how files of runs are read: the runs found, and which column was taken for what.

    Args:
        files: Tables, logs, run folders or globs, or example:ladder.
    """
    from isocost.runs.listing import list_runs
    from isocost.runs.load import load_runs

    return list_runs(load_runs(files, need=("loss",), compared=False, **options))
