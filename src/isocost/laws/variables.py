"""The variables of runs: those asked about, those fitted, and the range that they cover.

Runs are a mapping from a variable's name to an array. `run_variables` gives a form its variables
from that mapping, whether it came from a table's rows or from planned shapes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, PositiveInt

from isocost.errors import Diagnostic
from isocost.messages import laws as messages
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import Dimensions, Shape, textbook_flops

Counting = Literal["total", "non-embedding", "with-head"]
ScaleVariable = Literal["params", "tokens", "flops"]
Variables = Mapping[str, FloatArray]
Labels = NDArray[np.intp]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Spread = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Span = tuple[Positive, Positive]

SPARSITY = "expert_sparsity"
"""Total over active parameters. Plain `sparsity` is left to users, whose forms may mean pruning."""
STANDARD_VARIABLES = ("params", "tokens", "unique_tokens", "width", "layers", SPARSITY)
"""Every law takes these, by its own terms or by a borrowed effect."""
WEIGHTS_PER_SQUARED_WIDTH = 12
"""In one layer of the usual transformer."""

_PLENTY = 300
_SAME_SIZE = 0.01
_FEWEST_EVEN = 3
_MARGIN = 1.05


def run_variables(runs: Variables, names: Iterable[str]) -> dict[str, FloatArray]:
    """The named variables, with those that others imply.

    `flops` is 6ND. `unique_tokens` is at most `tokens`, and equals it on fresh data. Where no
    `active_params` is given it is `params`, which counts a mixture's active parameters.
    """
    variables = {}
    for name in names:
        if name == "flops":
            variables[name] = textbook_flops(runs["params"], runs["tokens"])
        elif name == "unique_tokens":
            variables[name] = np.minimum(runs.get(name, np.inf), runs["tokens"])
        elif name == SPARSITY:
            variables[name] = runs.get(name, np.ones(()))
        elif name == "active_params":
            variables[name] = runs.get(name, runs["params"])
        else:
            variables[name] = runs[name]
    return variables


@dataclass(frozen=True)
class Points:
    """Numbers or arrays that broadcast together.

    `params` is counted as the law counts it, and leaves out a mixture's idle experts.
    """

    params: ArrayLike
    tokens: ArrayLike
    unique_tokens: ArrayLike | None = None
    width: ArrayLike | None = None
    layers: ArrayLike | None = None
    others: Mapping[str, ArrayLike] = field(default_factory=dict)
    """Any further variables of the law's form, by name."""
    expert_sparsity: ArrayLike | None = None
    """(`params` + idle parameters) / `params`: 1 if dense. None is the law's `usual_sparsity`."""

    @classmethod
    def of(cls, runs: Mapping[str, ArrayLike]) -> "Points":
        others = dict(runs)
        standard = {name: others.pop(name) for name in STANDARD_VARIABLES if name in runs}
        return cls(**standard, others=others)

    def arrays(self) -> dict[str, FloatArray]:
        """The variables that were given, by name."""
        given = {name: getattr(self, name) for name in STANDARD_VARIABLES} | {**self.others}
        return {name: np.asarray(it, float) for name, it in given.items() if it is not None}

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(each.shape for each in self.arrays().values()))

    def flat(self) -> "Points":
        """Every variable as one array with an entry for each point."""
        return Points.of({name: each.ravel() for name, each in self.take(...).arrays().items()})

    def take(self, index: Any) -> "Points":
        """NumPy indexing, applied to every variable."""
        shape, arrays = self.shape, self.arrays().items()
        return Points.of({name: np.broadcast_to(each, shape)[index] for name, each in arrays})


@dataclass(frozen=True)
class Asked:
    """The runs to forecast, as the user gave them. A run with no shape has NaN for it."""

    points: Points
    only: ScaleVariable | None = None
    """The one variable given, if so. The others are `stand_ins`."""
    notes: tuple[Diagnostic, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()
    model: Shape | None = None
    """The one model of all the runs, if its whole shape was given."""


def stand_ins(only: str, values: FloatArray) -> dict[str, FloatArray]:
    """Parameters and tokens for runs known by one variable, where the form uses no other."""
    if only == "flops":
        side = np.sqrt(values / textbook_flops(1, 1))
        return {"params": side, "tokens": side}
    return {"params": np.ones_like(values), "tokens": np.ones_like(values), only: values}


def count_params(shape: Dimensions[Any, Any], counting: Counting) -> Any:
    """Exact for one shape, and an array for arrays of shapes."""
    if counting == "total":
        return shape.total_params
    return shape.non_embedding_params + (counting == "with-head") * shape.head_weights


@dataclass(frozen=True)
class Sample:
    """Finished runs and their losses, each (n,)."""

    runs: dict[str, FloatArray]
    """The variables that every run has."""
    loss: FloatArray
    known_trunks: Labels | None = None

    def __len__(self) -> int:
        return len(self.loss)

    def take(self, index: Any) -> "Sample":
        return Sample({name: each[index] for name, each in self.runs.items()}, self.loss[index])

    def thinned(self) -> tuple["Sample", FloatArray]:
        """A few hundred runs, evenly spaced in rank but closer among the best; and how many rows
        each stands for. More would add nothing, since the errors of real runs are mostly shared.
        """
        if len(self) <= _PLENTY:
            return self, np.ones(len(self))
        order = np.argsort(self.loss, kind="stable")
        edges = np.arange(_PLENTY + 1)
        edges += np.round((edges / _PLENTY) ** 2 * (len(self) - _PLENTY)).astype(int)
        chosen = order[(edges[:-1] + edges[1:]) // 2]
        thin = Sample(self.take(chosen).runs, self.loss[chosen], labels(self.trunks[chosen]))
        return thin, np.diff(edges).astype(float)

    @property
    def points(self) -> Points:
        return Points.of(self.runs)

    @cached_property
    def log_loss(self) -> FloatArray:
        return np.log(self.loss)

    @cached_property
    def flops(self) -> FloatArray:
        return textbook_flops(self.runs["params"], self.runs["tokens"])

    @property
    def epochs(self) -> FloatArray:
        return np.maximum(self.runs["tokens"] / self.runs.get("unique_tokens", np.inf), 1)

    @cached_property
    def models(self) -> Labels:
        """Runs that differ only in their data share a label. They share part of their error too."""
        sizes = nearby_groups(self.runs["params"], _SAME_SIZE)
        ignored = ("params", "tokens", "unique_tokens", "layers")
        settings = [each for name, each in self.runs.items() if name not in ignored]
        return labels(sizes, *settings) if settings else sizes

    @cached_property
    def trunks(self) -> Labels:
        """Rows that seem to be checkpoints or cooldown branches of one run share a label.

        Separate runs of a model grow by factors. Checkpoints come at even steps.
        """
        if self.known_trunks is not None:
            return self.known_trunks
        order = np.lexsort((self.runs["tokens"], self.models))
        models, steps = self.models[order], np.diff(self.runs["tokens"][order])
        even = (models[2:] == models[:-2]) & (np.abs(np.diff(steps)) < 0.02 * steps[1:])
        rows = np.bincount(models)
        stepped = np.bincount(models[2:], even, len(rows)) >= np.maximum(_FEWEST_EVEN, rows / 2)
        return labels(np.where(stepped[self.models], -1 - self.models, np.arange(len(self))))


def labels(*keys: NDArray[Any]) -> Labels:
    """0, 1, 2... for each distinct combination of the keys, in sorted order."""
    combined = np.zeros(len(keys[0]), np.intp)
    for key in keys:
        distinct, codes = np.unique(key, return_inverse=True)
        combined = np.unique(combined * len(distinct) + codes, return_inverse=True)[1]
    return combined


def nearby_groups(values: FloatArray, tolerance: float) -> Labels:
    """Label positive values, splitting them at every relative gap above `tolerance`.

    A group that is still more than three tolerances wide is cut evenly.
    """
    order = np.argsort(values)
    logs = np.log(values[order])
    starts = np.diff(logs, prepend=-np.inf) > tolerance
    chains = np.cumsum(starts) - 1
    grouped = np.empty(len(values), np.intp)
    grouped[order] = labels(chains, (logs - logs[starts][chains]) // (3 * tolerance))
    return grouped


@dataclass(frozen=True, kw_only=True)
class FittedRange:
    """The least and the most among the fitted runs. FLOPs are 6ND."""

    params: Span
    tokens: Span
    flops: Span
    tokens_per_param: Span | None = None
    only: ScaleVariable | None = None
    """The one variable that the runs gave, if so. The other spans are those of `stand_ins`."""
    others: dict[str, tuple[Finite, Finite]] = field(default_factory=dict)
    """Of the form's further variables."""

    @classmethod
    def of(cls, params: FloatArray, tokens: FloatArray) -> "FittedRange":
        return cls(
            params=span(params),
            tokens=span(tokens),
            flops=span(textbook_flops(params, tokens)),
            tokens_per_param=span(tokens / params),
        )

    def describe(self) -> Diagnostic:
        return messages.law_range(self.params, self.tokens, self.flops, self.only)

    def extrapolation(self, points: Points) -> Diagnostic:
        """How far the furthest of the points lies outside the range."""
        runs = points.arrays()
        asked = self.of(runs["params"], runs["tokens"])
        ratios = {}
        for name in [self.only] if self.only else ["flops", "params", "tokens", "tokens_per_param"]:
            fitted, (least, most) = getattr(self, name), getattr(asked, name)
            if fitted and most > _MARGIN * fitted[1]:
                ratios[name] = most / fitted[1]
            elif fitted and least * _MARGIN < fitted[0]:
                ratios[name] = least / fitted[0]
        return messages.law_extrapolation(self.describe(), ratios)


def span(values: FloatArray) -> Span:
    return float(np.min(values)), float(np.max(values))


@dataclass(frozen=True, kw_only=True)
class UsualShape:
    """Width and layers as powers of size, for a question that gives no shape."""

    params: Positive
    width: Positive
    layers: Positive
    width_exponent: float
    layers_exponent: float

    def at(self, params: FloatArray) -> dict[str, FloatArray]:
        growth = params / self.params
        return {
            "width": self.width * growth**self.width_exponent,
            "layers": self.layers * growth**self.layers_exponent,
        }


@dataclass(frozen=True, kw_only=True)
class Family:
    """The typical settings of the fitted models, and the range of their shapes, where known."""

    vocab: PositiveInt | None = None
    tied: bool | None = None
    context: PositiveInt | None = None
    optimizer: str | None = None
    """`adam` or `muon` for any of their variants, or else the table's name for it."""
    width: Span | None = None
    layers: Span | None = None
    width_per_layer: Span | None = None
    usual_shape: UsualShape | None = None
