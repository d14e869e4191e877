"""What `predict` returns."""

from dataclasses import dataclass, field

import numpy as np

from isocost.errors import InputError, NoAnswerError
from isocost.estimate import Estimate
from isocost.laws.allocation import Allocator
from isocost.laws.law import Law
from isocost.laws.points import Points
from isocost.laws.repeats import effective_tokens
from isocost.results import EVIDENCE, Notes, Result, Summary, Table
from isocost.shapes.arrays import FloatArray
from isocost.units import format_count, format_loss

_ROWS_SHOWN = 200
_ONE_SIZE = 1.2
_NEARBY_SIZE = 1.5


@dataclass(frozen=True, slots=True)
class Prediction:
    params: float
    tokens: float
    loss: Estimate


@dataclass(frozen=True, kw_only=True, repr=False)
class Predictions(Result):
    predictions: tuple[Prediction, ...]
    notes: tuple[str, ...]
    law: Law = field(metadata=EVIDENCE)

    def summary(self) -> Summary:
        rows = [
            (format_count(each.params), format_count(each.tokens), each.loss.format(format_loss))
            for each in self.predictions[:_ROWS_SHOWN]
        ]
        notes, count = Notes("Assumed", self.notes), len(self.predictions)
        if count == 1:
            params, tokens, loss = rows[0]
            return Summary(f"{params} parameters on {tokens} tokens: a loss of {loss}.", [notes])
        title = "Forecasts" + f" (the first {_ROWS_SHOWN}; --json has all)" * (count > _ROWS_SHOWN)
        table = Table(title, ("parameters", "tokens", "loss"), rows)
        return Summary(f"The loss of {count:,} runs, by the law {self.law.name}.", [table, notes])


def require_loss(law: Law | Allocator) -> Law:
    if isinstance(law, Allocator):
        raise InputError(
            f"{law.name} only splits compute between size and tokens, and gives no loss. "
            "Choose a law such as besiroglu, or a file saved by `fit -o`."
        )
    return law


def _refuse_unseen_sizes(law: Law, params: FloatArray) -> None:
    """On public sweeps, runs of one size miss other sizes by 15%, far outside their intervals."""
    least, most = law.fitted_range.params
    elsewhere = (params < least / _NEARBY_SIZE) | (params > most * _NEARBY_SIZE)
    if most < _ONE_SIZE * least and elsewhere.any() and law.surface.form.uses("params"):
        raise NoAnswerError(
            f"Every run behind this law has about {format_count(most)} parameters, which says "
            f"nothing of {format_count(params[elsewhere][0])}. Add runs of two more sizes."
        )


def predict_losses(law: Law, points: Points) -> Predictions:
    runs = points.flat().arrays()
    _refuse_unseen_sizes(law, runs["params"])
    notes, warnings = law.notes(points), []
    params, tokens = runs["params"].tolist(), runs["tokens"].tolist()
    if np.any(runs.get("unique_tokens", np.inf) < runs["tokens"]) and not law.models_repeats:
        runs["tokens"] = effective_tokens(runs["tokens"], runs["unique_tokens"])
        notes.append("Repeated tokens are discounted as in Muennighoff et al. 2023.")
    if law.models_shape and "width" not in runs:
        notes.append("No shape was given, so each has the width and layers usual among the runs.")
    notes.append(
        "The range is a 90% interval for a new run."
        if law.draws
        else "This law comes with no uncertainty, so there is no interval."
    )
    if law.counting != "total":
        warnings.append(f"This law counts {law.counting} parameters, and so does this answer.")
    return Predictions(
        predictions=tuple(map(Prediction, params, tokens, law.predict(Points(**runs)))),
        notes=tuple(notes),
        law=law,
        warnings=tuple(warnings),
    )
