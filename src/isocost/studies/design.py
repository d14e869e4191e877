"""A ladder for a budget and the run that it is meant to forecast."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

from isocost.errors import InputError, NoAnswerError
from isocost.shapes.flops import textbook_flops
from isocost.shapes.shape import make_shape
from isocost.studies.ladder import USUAL_LENGTHS, Rung
from isocost.studies.machine import Machine
from isocost.studies.sections import Cell
from isocost.studies.sizes import named_shape
from isocost.studies.study_file import Study
from isocost.units import format_count, format_dollars, format_scientific, parse_quantity

PLANNED_SHARE = 0.8
"""Of the budget. The rest is for a slower machine than predicted, and for a longer sweep."""

_CPU_FAMILY, _GPU_FAMILY = (16, 1), (64, 4)
"""Width for each layer, and the fewest layers. A smaller model would leave a GPU idle."""
_DEPTHS = (1, 2, 3, *(layers << doubling for doubling in range(5) for layers in (4, 5, 6)))
"""Each has about twice the parameters of the last."""
_LONGEST = 320
_LEAST_REACH = 10
"""The final run has at least this many times the compute of any in the ladder."""
_FEWEST_RUNS, _FEWEST_SIZES = 9, 3


def _candidates(study: Study, machine: Machine, final: Cell) -> list[Rung]:
    """Cheapest first. The budget only decides where the list is cut, so more of it adds runs."""
    named = named_shape(final.size, study.features)
    params = named.total_params if named else parse_quantity(final.size, "ladder.final.size")
    lengths = list(USUAL_LENGTHS)
    while 2 * lengths[-1] <= min(_LONGEST, 2 * final.tokens / params):
        lengths.append(2 * lengths[-1])
    most_flops = textbook_flops(params, final.tokens) / _LEAST_REACH
    head_dim, fewest_layers = _CPU_FAMILY if machine.is_cpu else _GPU_FAMILY
    features: dict[str, Any] = {"head_dim": head_dim} | study.features
    shapes = [
        make_shape(head_dim * layers, layers, **features)
        for layers in _DEPTHS
        if layers >= fewest_layers
    ]
    rungs = [Rung(shape, each * shape.total_params) for shape in shapes for each in lengths]
    return sorted((rung for rung in rungs if _flops(rung) <= most_flops), key=_flops)


def _flops(rung: Rung) -> float:
    return textbook_flops(rung.shape.total_params, rung.tokens)


def _can_be_fitted(rungs: Sequence[Rung]) -> bool:
    return len(rungs) >= _FEWEST_RUNS and len({rung.shape for rung in rungs}) >= _FEWEST_SIZES


def design_rungs(
    study: Study, machine: Machine, final: Cell, dollars: Callable[[Sequence[Rung]], float]
) -> list[Rung]:
    """Doubling sizes at doubling lengths, as far up as the budget goes. `dollars` prices them."""
    budget = study.settings.budget
    if budget is None or machine.setup is None:
        raise InputError(
            "Designing a ladder needs a budget and a GPU that `isocost gpus` lists. "
            "Give --budget and --gpu, or list the sizes."
        )
    rungs = _candidates(study, machine, final)
    counts = [n for n in range(len(rungs) + 1) if _can_be_fitted(rungs[:n])]
    if not counts:
        raise NoAnswerError(
            f"A final run of {final.size} on {format_count(final.tokens)} tokens is too small for "
            f"a ladder on {machine.gpu_name}. Train it directly, or list the sizes."
        )

    def cost(runs: int) -> float:
        try:
            return dollars(rungs[:runs])
        except NoAnswerError:
            return float("inf")

    affordable = bisect_right(counts, PLANNED_SHARE * budget, key=cost)
    if not affordable:
        raise NoAnswerError(
            f"{format_dollars(budget)} does not buy a ladder that can be fitted. The smallest, of "
            f"{counts[0]} runs up to {format_scientific(_flops(rungs[counts[0] - 1]), 2)} FLOPs, "
            f"needs a budget of {format_dollars(dollars(rungs[: counts[0]]) / PLANNED_SHARE)}."
        )
    return rungs[: counts[affordable - 1]]
