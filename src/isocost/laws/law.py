"""A law: the loss of any run, and how far that can be trusted."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from isocost.errors import InputError, NoAnswerError
from isocost.estimate import QUANTILES, Estimate
from isocost.laws.forms import Quantities
from isocost.laws.points import COUNTINGS, Counting, Points, count_params
from isocost.laws.scope import Family, FittedRange
from isocost.laws.surfaces import FormError, Surfaces
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import Dimensions

MOST_TOKENS = 1e24
_BISECTIONS = 9
_SECANTS = 5
_POINTS_AT_ONCE = 128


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
    surface: Surfaces
    draws: Surfaces | None = field(default=None, repr=False)
    """Other coefficients that the fitted runs allow."""
    error: FormError | None = None
    warnings: tuple[str, ...] = ()
    """What the reading and the audit of the fitted runs found."""

    @property
    def models_shape(self) -> bool:
        return self.surface.form.uses("width")

    @property
    def models_repeats(self) -> bool:
        return self.surface.form.repeats

    @property
    def floor(self) -> float:
        """The loss that endless parameters and tokens approach."""
        return self.surface.first.get("E", 0.0)

    @property
    def noise(self) -> float | None:
        """The standard deviation of one run's log loss about the law."""
        return self.error.noise if self.error else None

    def params_of(self, shape: Dimensions[Any, Any]) -> Any:
        """The parameters of a shape, or of arrays of shapes, as this law counts them."""
        return count_params(shape, self.counting)

    def loss(self, points: Points) -> FloatArray:
        """It never rises with parameters or tokens."""
        return self.surface.loss(self._quantities(points))[0]

    def loss_draws(self, points: Points) -> FloatArray | None:
        """Plausible losses of a new run, (draws, *points), or None where the source gives none.

        Each draw is one surface, the same in every call, that never rises with tokens.
        """
        if self.draws is None or self.error is None:
            return None
        return self.error.applied(self.draws, self._quantities(points))

    def predict(self, points: Points) -> list[Estimate]:
        """The loss of each point, with the 90% range for a new run."""
        flat = points.flat()
        losses = self.loss(flat)
        ends = []
        for first in range(0, len(losses), _POINTS_AT_ONCE):
            draws = self.loss_draws(flat.take(slice(first, first + _POINTS_AT_ONCE)))
            if draws is None:
                return [Estimate(loss) for loss in losses.tolist()]
            ends.append(np.sort(draws.T)[:, [round(q * (len(draws) - 1)) for q in QUANTILES]])
        low, high = np.concatenate(ends).T
        columns = losses, np.minimum(low, losses), np.maximum(high, losses)
        return list(map(Estimate, *(column.tolist() for column in columns)))

    def tokens_for_loss(self, loss: ArrayLike, points: Points) -> FloatArray:
        """Tokens at which each point reaches `loss`, or inf. `points.tokens` is ignored."""
        target = np.asarray(loss, float)

        def gap(log_tokens: Any) -> FloatArray:
            return np.log(self.loss(replace(points, tokens=np.exp(log_tokens))) / target)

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


def require_best_size(law: Law) -> None:
    """Refuse a law whose runs, with no help from a prior, cannot tell the best size."""
    if law.size_doubt is not None:
        raise NoAnswerError(law.size_doubt)
