"""A law: the loss of any run, and how far that can be trusted."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import PositiveFloat

from isocost.errors import InputError, NoAnswerError
from isocost.estimate import QUANTILES, Estimate
from isocost.laws.forms import Form, Quantities, form_named
from isocost.laws.points import COUNTINGS, Counting, Points, count_params
from isocost.laws.scope import Family, FittedRange
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import Dimensions

MOST_TOKENS = 1e24
_BISECTIONS = 9
_SECANTS = 5


@dataclass(frozen=True)
class Surfaces:
    """One form with one or many sets of coefficients."""

    form: str
    coefficients: dict[str, tuple[PositiveFloat, ...]]

    def __post_init__(self) -> None:
        names = form_named(self.form).coefficients
        lengths = {len(values) for values in self.coefficients.values()}
        if set(names) != set(self.coefficients) or len(lengths) != 1 or 0 in lengths:
            raise InputError(f"The {self.form} form needs equally many of {', '.join(names)}.")

    @classmethod
    def of(cls, form: str, **coefficients: ArrayLike) -> "Surfaces":
        return cls(form, {k: tuple(np.ravel(v).tolist()) for k, v in coefficients.items()})

    def loss(self, runs: Quantities) -> FloatArray:
        """(surfaces, *runs)."""
        trailing = (1,) * max(each.ndim for each in runs.values())
        values = {name: each.reshape(-1, *trailing) for name, each in self.arrays.items()}
        return form_named(self.form).loss(values, runs)

    @cached_property
    def arrays(self) -> dict[str, FloatArray]:
        return {name: np.array(values) for name, values in self.coefficients.items()}


@dataclass(frozen=True, kw_only=True)
class Law:
    name: str
    source: str
    corpus: str
    counting: Counting = "total"
    fitted_range: FittedRange
    family: Family | None = None
    """What the fitted models had in common, where their shapes are known."""
    size_doubt: str | None = None
    """Why the runs alone cannot tell the best size, and which runs to add."""
    members: tuple[Surfaces, ...]
    """The law's loss is the mean of these."""
    draws: tuple[Surfaces, ...] = field(default=(), repr=False)

    @property
    def forms(self) -> list[Form]:
        return [form_named(member.form) for member in self.members]

    @property
    def models_shape(self) -> bool:
        return any(form.uses("width") for form in self.forms)

    @property
    def models_repeats(self) -> bool:
        return any(form.repeats for form in self.forms)

    @property
    def floor(self) -> float:
        """The loss that endless parameters and tokens approach."""
        return float(np.concatenate([each.arrays.get("E", [0.0]) for each in self.members]).mean())

    def params_of(self, shape: Dimensions[Any, Any]) -> Any:
        """The parameters of a shape, or of arrays of shapes, as this law counts them."""
        return count_params(shape, self.counting)

    def loss(self, points: Points) -> FloatArray:
        """It never rises with parameters or tokens."""
        return _stacked(self.members, self._quantities(points)).mean(axis=0)

    def loss_draws(self, points: Points) -> FloatArray | None:
        """Plausible losses of a new run, (draws, *points), or None where the source gives none.

        Each draw is one surface, the same in every call, that never rises with tokens.
        """
        if not self.draws:
            return None
        return _stacked(self.draws, self._quantities(points))

    def predict(self, points: Points) -> list[Estimate]:
        """The loss of each point, with the 90% range for a new run."""
        losses, draws = self.loss(points).ravel(), self.loss_draws(points)
        if draws is None:
            return [Estimate(loss) for loss in losses.tolist()]
        low, high = np.quantile(draws.reshape(len(draws), -1), QUANTILES, axis=0)
        ends = np.minimum(low, losses).tolist(), np.maximum(high, losses).tolist()
        return list(map(Estimate, losses.tolist(), *ends))

    def tokens_for_loss(self, loss: ArrayLike, points: Points) -> FloatArray:
        """Tokens at which each point reaches `loss`, or inf. `points.tokens` is ignored."""
        points = replace(points, tokens=1.0)

        def gap(log_tokens: Any) -> FloatArray:
            return np.log(self.loss(replace(points, tokens=np.exp(log_tokens))) / loss)

        low, high = np.zeros(()), np.log(MOST_TOKENS)
        above, below = gap(low), gap(high)
        reachable, guess = below < 0, high
        for step in range(_BISECTIONS + _SECANTS):
            share = 0.5 if step < _BISECTIONS else above / np.maximum(above - below, 1e-300)
            guess = low + np.clip(share, 0, 1) * (high - low)
            found = gap(guess)
            short = found > 0
            low, above = np.where(short, guess, low), np.where(short, found, above)
            high, below = np.where(short, high, guess), np.where(short, below, found)
        return np.where(reachable, np.exp(guess), np.inf)

    def notes(self, points: Points) -> list[str]:
        """Sentences for an answer: whose loss it is, and how far the points extrapolate."""
        return [
            f"The loss is that of {self.corpus}, by the law {self.name} ({self.source}). "
            "Losses do not carry over to another corpus or tokenizer.",
            f"The law counts {COUNTINGS[self.counting]}.",
            self.fitted_range.extrapolation(points),
        ]

    def _quantities(self, points: Points) -> Quantities:
        runs = points.arrays()
        if self.models_shape and not {"width", "layers"} <= runs.keys():
            if self.family is None or self.family.usual_shape is None:
                raise InputError(
                    f"The law {self.name} needs each model's width and layers. "
                    "Give a shape, or choose another law."
                )
            runs |= self.family.usual_shape.at(runs["params"])
        return runs


def _stacked(surfaces: tuple[Surfaces, ...], runs: Quantities) -> FloatArray:
    shape = np.broadcast_shapes(*(each.shape for each in runs.values()))
    with np.errstate(over="ignore"):
        losses = [each.loss(runs) for each in surfaces]
    return np.concatenate([np.broadcast_to(each, (len(each), *shape)) for each in losses])


def require_best_size(law: Law) -> None:
    """Refuse a law whose runs, with no help from a prior, cannot tell the best size."""
    if law.size_doubt is not None:
        raise NoAnswerError(law.size_doubt)
