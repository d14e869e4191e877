"""The formulas that loss can follow: sums of power laws, and users' own functions.

A form names its variables and its coefficients, and gives the loss for values of both.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from isocost.laws.repeats import PUBLISHED_REPEATS, discounted
from isocost.laws.variables import (
    SPARSITY,
    STANDARD_VARIABLES,
    ScaleVariable,
    Variables,
    run_variables,
)
from isocost.messages import laws as messages
from isocost.messages import unknown_name
from isocost.shapes.arrays import FloatArray

Coefficients = Mapping[str, Any]

_SYMBOLS = {"params": "N", "tokens": "D", "flops": "C"}
_SCALES: tuple[ScaleVariable, ...] = ("params", "tokens", "flops")


class _OverVariables:
    """What follows from the variables that a form declares."""

    @property
    def variables(self) -> tuple[str, ...]:
        raise NotImplementedError

    @cached_property
    def _used(self) -> tuple[str, ...]:
        if "params" in self.variables:
            return self.variables
        return tuple("params" if name == "active_params" else name for name in self.variables)

    def uses(self, variable: str) -> bool:
        return variable in self._used

    @cached_property
    def other_variables(self) -> tuple[str, ...]:
        """Those that only a column of their own can give."""
        return tuple(name for name in self._used if name not in (*STANDARD_VARIABLES, "flops"))

    @property
    def uses_shape(self) -> bool:
        return self.uses("width") or self.uses("layers")

    @property
    def models_experts(self) -> bool:
        return any(map(self.uses, (SPARSITY, "experts", "active_params")))

    @property
    def allocates(self) -> bool:
        """Whether it trades size against tokens, and so has a best size."""
        return sum(map(self.uses, _SCALES)) > 1

    @property
    def only(self) -> ScaleVariable | None:
        """Its one measure of scale, if a run needs no other standard variable."""
        if self.allocates or self.uses_shape or self.uses("unique_tokens"):
            return None
        return next(filter(self.uses, _SCALES), None)


@dataclass(frozen=True)
class Term:
    """scale / quantity^exponent. The exponent is a coefficient's name, or a fixed number."""

    scale: str
    quantity: str
    """A variable: `flops`, or any positive column."""
    exponent: str | float

    def exponent_in(self, values: Coefficients) -> Any:
        return values[self.exponent] if isinstance(self.exponent, str) else self.exponent


@dataclass(frozen=True)
class PowerLawForm(_OverVariables):
    """L = E + (sum of terms)^gamma, with positive coefficients. A file can hold all of it."""

    name: str
    terms: tuple[Term, ...]
    floor: bool = True
    outer: bool = False
    """Whether the sum of the terms is raised to a power, gamma."""
    repeats: bool = False
    """Whether tokens and parameters are discounted once the unique tokens run out."""

    def __post_init__(self) -> None:
        if not self.terms:
            raise messages.form_without_terms()

    @property
    def variables(self) -> tuple[str, ...]:
        names = [term.quantity for term in self.terms]
        if self.repeats:
            names += ["params", "tokens", "unique_tokens"]
        return tuple(dict.fromkeys(names))

    @property
    def coefficients(self) -> tuple[str, ...]:
        names = ["E"] if self.floor else []
        names += [term.scale for term in self.terms]
        names += dict.fromkeys(it.exponent for it in self.terms if isinstance(it.exponent, str))
        if self.outer:
            names.append("gamma")
        if self.repeats:
            names += PUBLISHED_REPEATS
        return tuple(names)

    @property
    def formula(self) -> str:
        parts = []
        for term in self.terms:
            symbol = _SYMBOLS.get(term.quantity, term.quantity)
            prime = "'" if self.repeats and term.quantity in _SYMBOLS else ""
            power = "" if term.exponent == 1 else f"^{term.exponent}"
            parts.append(f"{term.scale}/{symbol}{prime}{power}")
        total = f"({' + '.join(parts)})^gamma" if self.outer else " + ".join(parts)
        return f"L = E + {total}" if self.floor else f"L = {total}"

    def log_inputs(self, values: Coefficients, runs: Variables) -> list[FloatArray]:
        """The log of each term's variable."""
        inputs = run_variables(runs, self.variables)
        if self.repeats:
            unique = inputs["unique_tokens"]
            usable = values["params_per_unique_token"] * unique
            inputs["tokens"] = discounted(runs["tokens"], unique, values["token_repeats"])
            inputs["params"] = discounted(runs["params"], usable, values["param_repeats"])
        return [np.log(inputs[term.quantity]) for term in self.terms]

    def loss(self, values: Coefficients, runs: Variables) -> FloatArray:
        """Coefficients may be arrays, which broadcast against the runs."""
        total: Any = 0.0
        for term, log_input in zip(self.terms, self.log_inputs(values, runs), strict=True):
            total = total + np.exp(
                np.log(values[term.scale]) - term.exponent_in(values) * log_input
            )
        return values.get("E", 0.0) + (total ** values["gamma"] if self.outer else total)


_SIZE = Term("A", "params", "alpha")
_DATA = Term("B", "tokens", "beta")
SHAPE_TERMS = (Term("W", "width", "omega"), Term("H", "layers", "eta"))

FormName = Literal[
    "chinchilla",
    "kaplan",
    "overtraining",
    "outer",
    "repeats",
    "shape",
    "power-params",
    "power-tokens",
    "power-flops",
    "forecaster",
    "forecaster+shape",
    "forecaster+repeats",
    "forecaster+shape+repeats",
]
"""The names of `FORMS` and of the forecaster's forms."""

FORMS = {
    form.name: form
    for form in (
        PowerLawForm("chinchilla", (_SIZE, _DATA)),
        PowerLawForm("kaplan", (_SIZE, Term("B", "tokens", 1)), floor=False, outer=True),
        PowerLawForm("overtraining", (_SIZE, Term("B", "tokens", "alpha"))),
        PowerLawForm("outer", (_SIZE, _DATA), outer=True),
        PowerLawForm("repeats", (_SIZE, _DATA), repeats=True),
        PowerLawForm("shape", (_SIZE, _DATA, *SHAPE_TERMS)),
        PowerLawForm("power-params", (_SIZE,)),
        PowerLawForm("power-tokens", (_DATA,)),
        PowerLawForm("power-flops", (Term("A", "flops", "alpha"),)),
    )
}


class Coefficient(NamedTuple):
    start: float
    low: float = -math.inf
    high: float = math.inf


class Form(_OverVariables):
    """Your own formula for the loss, to give to `fit`.

    It is fitted as a named form is, from your start and 23 around it, and `fit` warns of
    coefficients that end on a bound or that the runs do not determine. If the function takes
    `width` or `layers`, `unique_tokens`, or `experts`, that effect is not borrowed. `params` is a
    mixture's active count, unless the function takes `active_params` too. Rows that differ in any
    further column are different runs: `predict` takes it in `variables` or as a column of `at`,
    and the law has no best size, so `plan` and `by` refuse it. `@Form` works as a decorator.

    Args:
        function: Returns the loss. Its arguments are the coefficients and the variables, which
            are `params`, `tokens`, `flops` or any numeric column. All are NumPy arrays.
        coefficients: For each, its start or `(start, low, high)`, with None for no bound. An
            argument with a number for its default is a coefficient that starts there.
        name: Left out, the function's.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        coefficients: Mapping[str, object] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        if not callable(function):
            raise messages.form_is_no_function(type(function).__name__)
        own_name = getattr(function, "__name__", "")
        self.function = function
        self.name = name or (own_name if own_name.isidentifier() else "custom")
        arguments = inspect.signature(function).parameters
        given = {k: it.default for k, it in arguments.items() if isinstance(it.default, Real)}
        starts: dict[str, Any] = {**given, **(coefficients or {})}
        for each in arguments.values():
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise messages.form_argument_unnamed(self.name, str(each))
        if unknown := [each for each in starts if each not in arguments]:
            raise unknown_name(f"argument of the form {self.name}", unknown[0], arguments)
        if not starts:
            raise messages.form_without_coefficients(self.name)
        self.coefficients = {k: _coefficient(k, starts[k]) for k in arguments if k in starts}
        self._variables = tuple(
            k for k, it in arguments.items() if k not in starts and it.default is it.empty
        )
        if not any(map(self.uses, _SCALES)):
            raise messages.form_without_scale(self.name, self.variables)

    def __repr__(self) -> str:
        return f"<Form {self.formula}>"

    @property
    def variables(self) -> tuple[str, ...]:
        return self._variables

    @property
    def repeats(self) -> bool:
        return self.uses("unique_tokens")

    @property
    def formula(self) -> str:
        return f"L = {self.name}({', '.join(self.variables)}; {', '.join(self.coefficients)})"

    def loss(self, values: Coefficients, runs: Variables) -> FloatArray:
        """Coefficients may be arrays, which broadcast against the runs."""
        arguments = {**run_variables(runs, self.variables), **values}
        arrays = np.broadcast_arrays(*arguments.values())
        # The function gets flat copies of one length, which it may change in place.
        flat = {name: each.flatten() for name, each in zip(arguments, arrays, strict=True)}
        try:
            with np.errstate(all="ignore"):
                losses = np.asarray(self.function(**flat), float)
        except (TypeError, ValueError) as error:
            raise messages.form_not_vectorised(self.name, str(error)) from error
        if losses.shape != (arrays[0].size,):
            raise messages.form_not_vectorised(self.name)
        return losses.reshape(arrays[0].shape)


AnyForm = PowerLawForm | Form


def _coefficient(name: str, given: Any) -> Coefficient:
    try:
        start, low, high = (given, None, None) if isinstance(given, Real) else given
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        found = Coefficient(float(start), float(low), float(high))
    except (TypeError, ValueError):
        raise messages.malformed_coefficient(name, repr(given)) from None
    if not math.isfinite(found.start):
        raise messages.malformed_coefficient(name, repr(given))
    if not found.low <= found.start <= found.high or found.low == found.high:
        raise messages.start_outside_bounds(name, *found)
    return found
