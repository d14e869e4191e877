"""The results of `count` and `shapes`."""

from dataclasses import dataclass

from isocost.results import Facts, Result, Summary, Table
from isocost.shapes.flops import CONVENTIONS, Convention, flops_per_token
from isocost.shapes.shape import Shape
from isocost.units import format_count


@dataclass(frozen=True)
class ParameterCounts:
    total: int
    active: int
    blocks: int
    embedding: int


@dataclass(frozen=True, kw_only=True)
class ModelCount(Result):
    shape: Shape
    context: int
    convention: Convention
    params: ParameterCounts
    flops_per_token: int
    times_6n: float
    conventions: dict[Convention, int]

    def summary(self) -> Summary:
        parameters = [
            ("total", f"{self.params.total:,}"),
            ("active for a token", f"{self.params.active:,}"),
            ("blocks", f"{self.params.blocks:,}"),
            ("embedding and head", f"{self.params.embedding:,}"),
        ]
        flops = [
            (name, f"{flops:,}", f"{flops / self.conventions['6n']:.2f}", CONVENTIONS[name])
            for name, flops in self.conventions.items()
        ]
        return Summary(
            f"{format_count(self.params.total)} parameters and {self.flops_per_token:,} training "
            f"FLOPs a token ({self.convention}) at context {self.context:,}: "
            f"{self.times_6n:.2f} times 6N.",
            [
                Facts("Model", [("shape", self.shape.describe())]),
                Facts("Parameters", parameters),
                Table("FLOPs a token", ["convention", "FLOPs", "× 6N", "what it counts"], flops),
            ],
        )


def count_model(shape: Shape, context: int, convention: Convention = "palm") -> ModelCount:
    flops = {name: round(flops_per_token(shape, context, name)) for name in CONVENTIONS}
    return ModelCount(
        shape=shape,
        context=context,
        convention=convention,
        params=ParameterCounts(
            shape.total_params, shape.active_params, shape.block_params, shape.embedding_params
        ),
        flops_per_token=flops[convention],
        times_6n=flops[convention] / flops["6n"],
        conventions=flops,
        warnings=(f"Counted {shape.caveat}.",) if shape.caveat else (),
    )


@dataclass(frozen=True, kw_only=True)
class MatchedShapes(Result):
    shapes: tuple[ModelCount, ...]

    def summary(self) -> Summary:
        blocks = [each.params.blocks for each in self.shapes]
        rows = [
            (
                each.shape.describe(),
                f"{each.params.blocks:,}",
                format_count(each.params.total),
                format_count(each.flops_per_token),
            )
            for each in self.shapes
        ]
        return Summary(
            f"{', '.join(each.shape.name for each in self.shapes)}: {format_count(blocks[0])} "
            f"block parameters, matched to within {max(blocks) / min(blocks) - 1:.1%}.",
            [Table("Shapes", ["shape", "blocks", "total", "FLOPs a token"], rows)],
        )
