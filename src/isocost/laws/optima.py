"""A rule for the best size, drawn through the optima that the runs show."""

from typing import Literal

import numpy as np

from isocost.errors import NoAnswerError
from isocost.laws.allocation import Allocator
from isocost.laws.envelope import Reign
from isocost.laws.isoflop import Valley
from isocost.laws.prior import PRIOR
from isocost.laws.sample import Sample
from isocost.laws.scope import FittedRange
from isocost.laws.surfaces import DRAWS, even_scores
from isocost.shapes.arrays import FloatArray
from isocost.shapes.flops import textbook_flops

Route = Literal["isoflop", "envelope"]

AHEAD = 10
"""Routes are compared at this multiple of the largest run's compute."""

_LEAST_SPREAD = 0.08
_LEAST_REACH = 2.0
"""The least ratio of compute between the first and the last optimum."""


def valley_optima(valleys: list[Valley]) -> tuple[Sample, FloatArray]:
    """The bottoms as runs, and the standard deviation of each one's log size."""
    rows = [(v.params, v.tokens, v.loss, v.log_params_sd) for v in valleys if v.flag is None]
    params, tokens, loss, spread = np.array(rows, float).reshape(-1, 4).T
    optima = Sample({"params": params, "tokens": tokens}, loss)
    if not _shows_growth(optima):
        raise NoAnswerError(
            "The IsoFLOP route needs valleys with an inner minimum at two well-spaced budgets "
            f"(found: {len(rows)}). Add runs: at each budget, three sizes or more around the best."
        )
    return optima, spread


def envelope_optima(reigns: list[Reign]) -> tuple[Sample, FloatArray]:
    rows = [(each.params, each.flops, each.loss, each.log_params_sd) for each in reigns]
    params, flops, loss, spread = np.array(rows, float).reshape(-1, 4).T
    optima = Sample({"params": params, "tokens": flops / textbook_flops(params, 1)}, loss)
    if not _shows_growth(optima):
        raise NoAnswerError(
            "The envelope route needs two sizes whose training curves each beat a smaller and a "
            f"larger one (found: {len(rows)}). Give curves of four sizes or more that cross."
        )
    return optima, spread


def _shows_growth(optima: Sample) -> bool:
    return len(optima) > 1 and optima.flops.max() >= _LEAST_REACH * optima.flops.min()


def allocator_through(route: Route, optima: Sample, spread: FloatArray) -> Allocator:
    """A straight line through log size and log compute, with draws that include its own error."""
    top = np.log(optima.flops.max())
    design = np.vander(np.log(optima.flops) - top, 2)
    size = np.log(optima.runs["params"])
    # Doubtful optima count for less, but precise ones not for more: no line fits them exactly.
    spread = np.maximum(spread, max(np.median(spread), _LEAST_SPREAD))
    inverse = np.linalg.pinv(design / spread[:, None])
    line = inverse @ (size / spread)
    misses = (size - design @ line) / spread
    scatter = max(1.0, misses @ misses / max(len(size) - 2, 1))
    scores = even_scores(DRAWS, 3)
    root = np.linalg.cholesky(scatter * inverse @ inverse.T)
    slopes, levels = line[:, None] + root @ scores[:2]
    slopes += PRIOR.drift * scores[2]
    return Allocator(
        name=route,
        source=f"a power law through {len(size)} optima of the runs",
        fitted_range=FittedRange.of(optima.runs["params"], optima.runs["tokens"]),
        scale=float(np.exp(line[1] - line[0] * top)),
        exponent=float(line[0]),
        draws=tuple(zip(np.exp(levels - slopes * top).tolist(), slopes.tolist(), strict=True)),
    )
