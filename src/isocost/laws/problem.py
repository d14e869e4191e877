"""A form on given runs, in the coordinates that the solver works in."""

from itertools import product
from typing import Any

import numpy as np

from isocost.laws.forms import REPEAT_COEFFICIENTS, Coefficients, Form, Quantities, exponent
from isocost.laws.repeats import PARAM_REPEATS, PARAMS_PER_UNIQUE_TOKEN, TOKEN_REPEATS
from isocost.shapes.arrays import FloatArray

PUBLISHED_REPEATS = dict(
    zip(REPEAT_COEFFICIENTS, (TOKEN_REPEATS, PARAM_REPEATS, PARAMS_PER_UNIQUE_TOKEN), strict=True)
)
_GRID = np.array(list(product(np.geomspace(0.1, 1.0, 7), repeat=2))).T[..., None]
"""Exponents to start from: of the first term, and of the others."""
_RUNS_FOR_STARTS = 100
_LEAST_SHARE = 0.01
_NUDGE = 1e-6
_LOG_OF_LARGEST = 600


class Problem:
    """The unknowns are the logs of the coefficients, which keeps every law falling.

    A term's scale is taken at the centre of the runs, so that it barely moves with its exponent.
    """

    def __init__(self, form: Form, runs: Quantities) -> None:
        self.form, self.runs = form, runs
        self.index = {name: place for place, name in enumerate(form.coefficients)}
        log_inputs = form.log_inputs(PUBLISHED_REPEATS, runs)
        self._centres = [float(each.mean()) for each in log_inputs]
        self._offsets = self._centred(log_inputs)

    def __call__(self, unknowns: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Log loss (B, n) and its derivatives (B, K, n)."""
        form, index = self.form, self.index
        values = self._columns(unknowns)
        offsets = self._offsets_at(values) if form.repeats else self._offsets
        jacobian = np.empty((len(unknowns), len(index), offsets[0].shape[-1]))
        parts = [
            np.exp(unknowns[:, index[term.scale], None] - exponent(term, values) * offset)
            for term, offset in zip(form.terms, offsets, strict=True)
        ]
        total = excess = sum(parts[1:], parts[0])
        if form.outer:
            log_excess = values["gamma"] * np.log(total)
            excess = np.exp(log_excess)
        loss = excess + values.get("E", 0.0)
        gain = 1 / loss
        if form.floor:
            np.multiply(gain, values["E"], out=jacobian[:, index["E"]])
        if form.outer:
            gain *= excess
            np.multiply(gain, log_excess, out=jacobian[:, index["gamma"]])
            gain *= values["gamma"] / total
        jacobian[:, form.floor + len(parts) : len(index) - form.outer - 3 * form.repeats] = 0
        for term, part, offset in zip(form.terms, parts, offsets, strict=True):
            share = np.multiply(part, gain, out=jacobian[:, index[term.scale]])
            if isinstance(term.exponent, str):
                jacobian[:, index[term.exponent]] -= share * offset * values[term.exponent]
        for name in REPEAT_COEFFICIENTS * form.repeats:
            nudged = self._offsets_at({**values, name: values[name] * (1 + _NUDGE)})
            jacobian[:, index[name]] = sum(
                jacobian[:, index[term.scale]] * exponent(term, values) * (before - after) / _NUDGE
                for term, before, after in zip(form.terms, offsets, nudged, strict=True)
            )
        return np.log(loss), jacobian

    def coefficients(self, unknowns: FloatArray) -> dict[str, FloatArray]:
        """The form's own coefficients, each (B,)."""
        values = self._columns(np.clip(unknowns, -_LOG_OF_LARGEST, _LOG_OF_LARGEST))
        for term, centre in zip(self.form.terms, self._centres, strict=True):
            log_scale = unknowns[:, self.index[term.scale], None] + exponent(term, values) * centre
            values[term.scale] = np.exp(np.clip(log_scale, -_LOG_OF_LARGEST, _LOG_OF_LARGEST))
        return {name: column[:, 0] for name, column in values.items()}

    def unknowns(self, coefficients: Coefficients) -> FloatArray:
        """The inverse of `coefficients`."""
        logs = {name: np.log(coefficients[name]) for name in self.index}
        for term, centre in zip(self.form.terms, self._centres, strict=True):
            logs[term.scale] = logs[term.scale] - exponent(term, coefficients) * centre
        return np.array(list(logs.values()))

    def log_loss(self, unknowns: FloatArray) -> FloatArray:
        """(n,), for one set of unknowns."""
        return self(unknowns[None])[0][0]

    def starts(self, loss: FloatArray, count: int = 3) -> FloatArray:
        """The best few of a grid of exponents, each with its scales found by linear regression."""
        form = self.form
        gamma = 1.0 if form.floor else 0.1
        values: dict[str, Any] = {"gamma": gamma, **PUBLISHED_REPEATS}
        for term in form.terms:
            values.setdefault(str(term.exponent), _GRID[int(term is not form.terms[0])])
        step = 1 + len(loss) // _RUNS_FOR_STARTS
        level = np.median(loss)
        target = (loss[::step] / level) ** (1 / gamma)
        basis = np.ones((len(_GRID[0]), form.floor + len(form.terms), len(target)))
        for place, (term, offset) in enumerate(zip(form.terms, self._offsets, strict=True)):
            basis[:, form.floor + place] = np.exp(-exponent(term, values) * offset[::step])
        basis /= target
        normal = basis @ basis.transpose(0, 2, 1)
        normal += 1e-9 * np.eye(basis.shape[1]) * normal
        scales = np.linalg.solve(normal, basis.sum(axis=2, keepdims=True))
        scales = np.maximum(scales, _LEAST_SHARE * len(target) / basis.sum(axis=2, keepdims=True))
        misses = np.log((scales * basis).sum(axis=1))
        excess = misses.mean(axis=1, keepdims=True)
        best = np.argsort(np.abs(misses - excess).sum(axis=1))[:count]
        scales = scales[..., 0] * level ** (1 / gamma) / np.exp(excess)
        values |= dict(zip(form.coefficients, scales.T[..., None], strict=False))
        return np.log(np.hstack(np.broadcast_arrays(*(values[name] for name in self.index))))[best]

    def _columns(self, unknowns: FloatArray) -> dict[str, Any]:
        return dict(zip(self.index, np.exp(unknowns).T[..., None], strict=True))

    def _offsets_at(self, values: dict[str, Any]) -> list[FloatArray]:
        return self._centred(self.form.log_inputs(values, self.runs))

    def _centred(self, log_inputs: list[FloatArray]) -> list[FloatArray]:
        return [each - centre for each, centre in zip(log_inputs, self._centres, strict=True)]
