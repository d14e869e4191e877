"""The objective of a fit: a form's residuals on given runs, and the prior.

`scripts/learn_prior.py` measures the values in `PRIOR`, but for the floor's spread and
`plain_bend`. The other beliefs are set, and broad.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from isocost.laws.forms import AnyForm, Coefficient, Coefficients, Form, PowerLawForm
from isocost.laws.repeats import PUBLISHED_REPEATS
from isocost.laws.solver import Huber, ObjectiveTerm, Student, solve
from isocost.laws.variables import Sample, Variables, run_variables
from isocost.messages import laws as messages
from isocost.shapes.arrays import FloatArray

_GRID = np.array(list(product(np.geomspace(0.1, 1.0, 7), repeat=2))).T[..., None]
"""Exponents to start from: of the first term, and of the others."""
_RUNS_FOR_STARTS = 100
_LEAST_SHARE = 0.01
_NUDGE = 1e-6
_LOG_OF_LARGEST = 600

_STARTS_TRIED = 24
_DIFFERENCE = 1e-7
_OFF_THE_BOUND = 0.01
_NO_EFFECT = 1e-6

_DEGREES = 8.0
_FLOOR_PLACES = np.log([[1e16, 5], [1e19, 20], [1e22, 200]])
"""The least, usual and most FLOPs and tokens per parameter at which the floor was measured."""
_UNKNOWN_FLOOR = 0.5
"""A spread that leaves the floor to the runs."""
_SIZE_AGAINST_DATA = (0.0, 2.0)
_SHAPE_EXPONENT = (-0.5, 0.5)
_EQUAL_SPREAD = 0.05
_REPEAT_SPREAD = 0.7


class Problem:
    """A power-law form on given runs, with its analytic Jacobian.

    The unknowns are the logs of the coefficients, which keeps every law falling.
    A term's scale is taken at the centre of the runs, so that it barely moves with its exponent.
    """

    def __init__(self, form: PowerLawForm, runs: Variables) -> None:
        self.form, self.runs = form, runs
        self.index = {name: place for place, name in enumerate(form.coefficients)}
        self._exponents = [
            self.index[it.exponent] for it in form.terms if isinstance(it.exponent, str)
        ]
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
            np.exp(unknowns[:, index[term.scale], None] - term.exponent_in(values) * offset)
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
        jacobian[:, self._exponents] = 0
        for term, part, offset in zip(form.terms, parts, offsets, strict=True):
            share = np.multiply(part, gain, out=jacobian[:, index[term.scale]])
            if isinstance(term.exponent, str):
                jacobian[:, index[term.exponent]] -= share * offset * values[term.exponent]
        for name in PUBLISHED_REPEATS if form.repeats else ():
            nudged = self._offsets_at({**values, name: values[name] * (1 + _NUDGE)})
            jacobian[:, index[name]] = sum(
                jacobian[:, index[term.scale]]
                * term.exponent_in(values)
                * (before - after)
                / _NUDGE
                for term, before, after in zip(form.terms, offsets, nudged, strict=True)
            )
        return np.log(loss), jacobian

    def coefficients(self, unknowns: FloatArray) -> dict[str, FloatArray]:
        """The form's own coefficients, each (B,)."""
        values = self._columns(np.clip(unknowns, -_LOG_OF_LARGEST, _LOG_OF_LARGEST))
        for term, centre in zip(self.form.terms, self._centres, strict=True):
            log_scale = (
                unknowns[:, self.index[term.scale], None] + term.exponent_in(values) * centre
            )
            values[term.scale] = np.exp(np.clip(log_scale, -_LOG_OF_LARGEST, _LOG_OF_LARGEST))
        return {name: column[:, 0] for name, column in values.items()}

    def unknowns(self, coefficients: Coefficients) -> FloatArray:
        """The inverse of `coefficients`."""
        logs = {name: np.log(coefficients[name]) for name in self.index}
        for term, centre in zip(self.form.terms, self._centres, strict=True):
            logs[term.scale] = logs[term.scale] - term.exponent_in(coefficients) * centre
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
            basis[:, form.floor + place] = np.exp(-term.exponent_in(values) * offset[::step])
        basis /= target
        normal = basis @ basis.transpose(0, 2, 1)
        normal += 1e-9 * np.eye(basis.shape[1]) * normal
        scales = np.linalg.solve(normal, basis.sum(axis=2, keepdims=True))
        scales = np.maximum(scales, _LEAST_SHARE * len(target) / basis.sum(axis=2, keepdims=True))
        residuals = np.log((scales * basis).sum(axis=1))
        excess = residuals.mean(axis=1, keepdims=True)
        best = np.argsort(np.abs(residuals - excess).sum(axis=1))[:count]
        scales = scales[..., 0] * level ** (1 / gamma) / np.exp(excess)
        values |= dict(zip(form.coefficients, scales.T[..., None], strict=False))
        return np.log(np.hstack(np.broadcast_arrays(*(values[name] for name in self.index))))[best]

    def _columns(self, unknowns: FloatArray) -> dict[str, Any]:
        return dict(zip(self.index, np.exp(unknowns).T[..., None], strict=True))

    def _offsets_at(self, values: dict[str, Any]) -> list[FloatArray]:
        return self._centred(self.form.log_inputs(values, self.runs))

    def _centred(self, log_inputs: list[FloatArray]) -> list[FloatArray]:
        return [each - centre for each, centre in zip(log_inputs, self._centres, strict=True)]


class FunctionProblem:
    """A user's form on given runs, with its Jacobian by forward differences.

    A coefficient with two bounds is the logistic function of its unknown, and one with a single
    bound the exponential. A free one is a sinh, so that steps are relative except near zero.
    """

    def __init__(self, form: Form, runs: Variables) -> None:
        self.form, self.runs = form, runs

    def __call__(self, unknowns: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Log loss (B, n) and its derivatives (B, K, n)."""
        count = unknowns.shape[1]
        logs = self._log_losses(unknowns[:, None] + _DIFFERENCE * np.eye(count + 1, count, -1))
        jacobian = (logs[:, 1:] - logs[:, :1]) / _DIFFERENCE
        return logs[:, 0], np.where(np.isfinite(jacobian), jacobian, 0)

    def coefficients(self, unknowns: FloatArray) -> dict[str, FloatArray]:
        columns = np.moveaxis(np.clip(unknowns, -_LOG_OF_LARGEST, _LOG_OF_LARGEST), -1, 0)
        pairs = zip(self.form.coefficients.items(), columns, strict=True)
        return {name: _bounded(each, column) for (name, each), column in pairs}

    def unknowns(self, coefficients: Coefficients) -> FloatArray:
        """The inverse of `coefficients`. A value on its bound is moved just inside."""
        return np.array(
            [_unbounded(it, coefficients[k]) for k, it in self.form.coefficients.items()]
        )

    def log_loss(self, unknowns: FloatArray) -> FloatArray:
        return self._log_losses(unknowns)

    def starts(self, loss: FloatArray, count: int = 3) -> FloatArray:
        """The best few least-squares fits, from the user's start and from others around it."""
        start = self.unknowns({name: each.start for name, each in self.form.coefficients.items()})
        tried = start + np.random.default_rng(0).normal(0, 0.5, (_STARTS_TRIED, len(start)))
        tried[0] = start
        self._check(tried[:2])
        step = 1 + len(loss) // (3 * _RUNS_FOR_STARTS)
        thin = FunctionProblem(self.form, {name: it[::step] for name, it in self.runs.items()})
        found = solve(
            [ObjectiveTerm(thin, np.log(loss[::step]), Huber(0.1))], tried, tolerance=1e-6
        )
        # Of fits that are equally good, the one from the user's own start comes first.
        found.cost[0] *= 0.999
        return found.unknowns[np.argsort(found.cost)[:count]]

    def undetermined(self, coefficients: Coefficients) -> list[str]:
        """Those on a bound, with no effect, or in a combination that leaves every loss the same."""
        jacobian = self(self.unknowns(coefficients)[None])[1][0]
        norms = np.linalg.norm(jacobian, axis=1, keepdims=True)
        scaled = np.where(norms > 10 * _NO_EFFECT, jacobian / (norms + 1e-300), 0)
        directions, sizes, _ = np.linalg.svd(scaled, full_matrices=False)
        loose = np.linalg.norm(directions[:, sizes < _NO_EFFECT], axis=1) > 0.1
        return [
            name
            for (name, each), is_loose in zip(self.form.coefficients.items(), loose, strict=True)
            if is_loose or np.isclose(coefficients[name], [each.low, each.high], 1e-5, 0).any()
        ]

    def _log_losses(self, unknowns: FloatArray) -> FloatArray:
        """(..., K) to (..., n). NaN where the form is undefined, so that the solver steps back."""
        values = {name: each[..., None] for name, each in self.coefficients(unknowns).items()}
        with np.errstate(all="ignore"):
            return np.log(self.form.loss(values, self.runs))

    def _check(self, unknowns: FloatArray) -> None:
        """The loss at the first row of unknowns is positive, and depends on its own run alone."""
        values = self.coefficients(unknowns[0])
        losses = self.form.loss(values, self.runs)
        if not (valid := np.isfinite(losses) & (losses > 0)).all():
            first = valid.argmin()
            variables = run_variables(self.runs, self.form.variables)
            run = {name: float(each[first]) for name, each in variables.items()}
            raise messages.form_undefined_at_start(self.form.name, float(losses[first]), run)
        together = self._log_losses(unknowns)[0]
        for place in (0, -1):
            alone = self.form.loss(values, {name: it[[place]] for name, it in self.runs.items()})
            if not np.allclose(alone, np.exp(together[place]), rtol=1e-9):
                raise messages.form_not_vectorised(self.form.name)


def _bounded(coefficient: Coefficient, unknown: FloatArray) -> FloatArray:
    start, low, high = coefficient
    if np.isfinite(high - low):
        return low + (high - low) / (1 + np.exp(-unknown))
    if np.isfinite(low):
        return low + np.exp(unknown)
    if np.isfinite(high):
        return high - np.exp(-unknown)
    return (abs(start) or 1) / 2 * np.sinh(unknown)


def _unbounded(coefficient: Coefficient, value: float) -> float:
    start, low, high = coefficient
    if not np.isfinite([low, high]).any():
        return float(np.arcsinh(2 * value / (abs(start) or 1)))
    # A start on a bound needs room to leave it. A fit that ended there stays.
    room = (_OFF_THE_BOUND if value == start else 1e-12) * min(high - low, abs(value) or 1)
    above, below = (
        np.log(gap or room) if gap < np.inf else 0 for gap in (value - low, high - value)
    )
    return float(above - below)


def problem_for(form: AnyForm, runs: Variables) -> Problem | FunctionProblem:
    return FunctionProblem(form, runs) if isinstance(form, Form) else Problem(form, runs)


Belief = tuple[float, float]
"""Centre and spread, in logs."""


@dataclass(frozen=True, kw_only=True)
class Prior:
    decay: Belief
    """gamma·alpha·beta/(alpha + beta): how fast the loss above the floor falls with compute."""
    gamma: Belief
    balance: Belief
    """alpha/beta."""
    floor: Belief
    """E over the lowest loss, in a sweep that ends at 1e19 FLOPs and 20 tokens per parameter.
    Unlike the beliefs above, it fails when the loss is shifted, as by another kind of text."""
    floor_trend: tuple[float, float]
    """The slopes of that centre in the logs of those two."""
    bend: float
    """See `FormError`."""
    plain_bend: float
    """The bend of a form fitted by the paper's method, which misses by more."""
    tilt: float = 0.1
    drift: float = 0.04
    """About the gap between the IsoFLOP and parametric exponents of public sweeps."""
    target_noise: float = 0.003
    """How far a large run falls from its ladder for reasons of its own, in log loss."""
    minor_term: Belief = (-2.5, 1.5)
    """Any further term against the two main ones, in the middle of the runs."""
    equal_exponents: bool = False
    """Whether alpha is held to beta, so that size and tokens grow alike."""


PRIOR = Prior(
    decay=(-2.15, 0.27),
    gamma=(-0.82, 0.4),
    balance=(0.28, 0.23),
    floor=(-0.59, 0.08),
    floor_trend=(0.031, -0.054),
    bend=0.06,
    plain_bend=0.22,
)


def with_unknown_floor(prior: Prior) -> Prior:
    return replace(prior, floor=(prior.floor[0], _UNKNOWN_FLOOR))


def textbook_prior(prior: Prior) -> Prior:
    """The Chinchilla form, with little said about its exponents or its floor."""
    exponents: dict[str, Any] = {"decay": (-1.85, 0.45), "gamma": (0.0, 0.1), "balance": (0.0, 0.6)}
    return replace(with_unknown_floor(prior), minor_term=(-9.0, 1.0), **exponents)


def floor_offsets(sample: Sample) -> tuple[FloatArray, FloatArray]:
    """Where the three best runs lie from the usual place: within the measured range, and beyond."""
    least, usual, most = _FLOOR_PLACES
    best = sample.take(np.argsort(sample.loss)[:3])
    place = np.log([best.flops, best.runs["tokens"] / best.runs["params"]]).mean(axis=1)
    within = np.clip(place, least, most)
    return within - usual, place - within


def floor_belief(prior: Prior, sample: Sample) -> Belief:
    """Of log E. Past the measured range the trend may or may not go on: it widens the belief."""
    within, beyond = (float(each @ prior.floor_trend) for each in floor_offsets(sample))
    centre, spread = prior.floor
    return sample.log_loss.min() + centre + within, float(np.hypot(spread, beyond))


def _joint_student(scores: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """A multivariate t: a sweep that is unusual in one way is let off in the others too."""
    count = scores.shape[1]
    ratio = (scores**2).sum(axis=1, keepdims=True) / _DEGREES
    spread = np.ones_like(scores)
    weight = spread * (_DEGREES + count) / _DEGREES / (1 + ratio)
    return spread * (_DEGREES + count) / (2 * count) * np.log1p(ratio), weight, weight.copy()


def main_features(problem: Problem, unknowns: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The logs of decay, gamma, balance and E (B, 4), and their derivatives (B, K, 4)."""
    places = [problem.index[name] for name in ("alpha", "beta", "gamma", "E")]
    alpha, beta, gamma, floor = unknowns[:, places].T
    log_share = beta - np.logaddexp(alpha, beta)
    jacobian = np.zeros((*unknowns.shape, 4))
    jacobian[:, places] = [[0, 0, 1, 0], [1, 0, -1, 0], [1, 1, 0, 0], [0, 0, 0, 1]]
    jacobian[:, places[:2], 0] += np.exp(log_share)[:, None] * [1, -1]
    return np.stack([gamma + alpha + log_share, gamma, alpha - beta, floor], axis=1), jacobian


def prior_terms(
    problem: Problem,
    prior: Prior,
    sample: Sample,
    shifts: np.random.Generator | None = None,
    count: int = 1,
) -> list[ObjectiveTerm]:
    """The prior as parts of an objective. With `shifts`, `count` problems each get a draw of it."""
    floor = floor_belief(prior, sample)
    centres, spreads = np.array([prior.decay, prior.gamma, prior.balance, floor]).T
    contrasts, minor_centres = _minor_beliefs(problem, prior)

    def main(unknowns: FloatArray) -> tuple[FloatArray, FloatArray]:
        features, jacobian = main_features(problem, unknowns)
        return features / spreads, jacobian / spreads

    def minor(unknowns: FloatArray) -> tuple[FloatArray, FloatArray]:
        return unknowns @ contrasts, np.broadcast_to(contrasts, (len(unknowns), *contrasts.shape))

    def drawn(centre: FloatArray) -> FloatArray:
        return centre if shifts is None else centre + paired_normals(shifts, count, len(centre))

    return [
        ObjectiveTerm(main, drawn(centres / spreads), _joint_student),
        ObjectiveTerm(minor, drawn(minor_centres), Student(1.0, _DEGREES)),
    ]


def paired_normals(random: np.random.Generator, count: int, size: int) -> FloatArray:
    """(count, size), each even row followed by its negative, so that a mean of few is steady."""
    half = random.standard_normal((count // 2, 1, size))
    return (half * [[1], [-1]]).reshape(count, size)


def _minor_beliefs(problem: Problem, prior: Prior) -> tuple[FloatArray, FloatArray]:
    """Broad beliefs that hold what the runs leave free: contrasts (K, m), centres (m,)."""
    unit = dict(zip(problem.index, np.eye(len(problem.index)), strict=True))
    main_terms = (unit["A"] + unit["B"]) / 2
    # Runs of one size, or of one length, cannot tell the two main terms apart.
    beliefs = [(unit["A"] - unit["B"], *_SIZE_AGAINST_DATA)]
    for term in problem.form.terms[2:]:
        beliefs.append((unit[term.scale] - main_terms, *prior.minor_term))
        if isinstance(term.exponent, str):
            beliefs.append((unit[term.exponent], *_SHAPE_EXPONENT))
    if prior.equal_exponents:
        beliefs.append((unit["alpha"] - unit["beta"], 0.0, _EQUAL_SPREAD))
    if problem.form.repeats:
        beliefs += [(unit[k], np.log(v), _REPEAT_SPREAD) for k, v in PUBLISHED_REPEATS.items()]
    contrasts, centres, spreads = map(np.array, zip(*beliefs, strict=True))
    return contrasts.T / spreads, centres / spreads
