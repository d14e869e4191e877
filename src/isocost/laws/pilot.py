"""A first fit, which tells how far along each run is and how noisy the runs are."""

from dataclasses import dataclass, replace

import numpy as np

from isocost.laws.forms import Form
from isocost.laws.prior import Prior, prior_misfits
from isocost.laws.problem import Problem
from isocost.laws.sample import Sample
from isocost.laws.solver import Misfit, Student, information, solve
from isocost.shapes.arrays import FloatArray

TOLERANCE = 1e-4

_DEGREES = 5.0
_FIRST_TRUST = 25.0
_USUAL_NOISE = 0.005
_USUAL_NOISE_RUNS = 2
"""The usual noise counts as much as this many residuals."""
_LEAST_NOISE = 1e-5
_NOISE_ROUNDS = 12
_NOISE_LOCALITY = 0.7
_LEADING_RUNS = 6
_MOST_LEAD = 2.0


@dataclass(frozen=True)
class Pilot:
    sample: Sample
    counts: FloatArray
    """The rows that each run stands for."""
    problem: Problem
    prior: Prior
    unknowns: FloatArray
    progress: FloatArray
    """The log of the least compute that reaches each run's loss, less that of the best run."""
    noise: float

    def weights(self, locality: FloatArray | float) -> FloatArray:
        """They sum to one. A locality of 0 weighs all runs alike, and 1 by their compute."""
        weights = self.counts * np.exp(locality * self.progress)
        return weights / weights.sum(axis=-1, keepdims=True)

    def misfit(self, weights: FloatArray, jitter: FloatArray | float = 0.0) -> Misfit:
        observed = self.sample.log_loss + jitter
        return Misfit(self.problem, observed, Student(self.noise, _DEGREES), weights)

    def objective(self, weights: FloatArray) -> list[Misfit]:
        return [self.misfit(weights), *self.beliefs()]

    def beliefs(self, shifts: np.random.Generator | None = None, count: int = 1) -> list[Misfit]:
        return prior_misfits(self.problem, self.prior, self.sample.loss.min(), shifts, count)

    def settled(self, locality: float) -> "Pilot":
        """Refitted, with every run trusted in full, until the noise is what the fit leaves."""
        pilot = self
        for _ in range(_NOISE_ROUNDS):
            before, pilot = pilot.noise, pilot._with_noise_measured(locality)
            if abs(pilot.noise / before - 1) < 0.1:
                break
        return pilot

    def log_evidence(self) -> float:
        """Laplace's estimate of how likely the prior makes the runs, once settled at locality 0."""
        misfits = self.objective(np.ones(len(self.sample)))
        solution = solve(misfits, self.unknowns[None], tolerance=TOLERANCE)
        matrix = information(misfits, solution.best) + np.eye(len(self.unknowns)) / 4
        beliefs = [self.prior.decay, self.prior.gamma, self.prior.balance, self.prior.minor_term]
        volume = np.linalg.slogdet(matrix)[1] / 2 + sum(np.log(spread) for _, spread in beliefs)
        return float(-solution.cost[0] - len(self.sample) * np.log(self.noise) - volume)

    def _with_noise_measured(self, locality: float) -> "Pilot":
        weights = self.weights(locality) * len(self.sample)
        misfits = self.objective(weights)
        unknowns = solve(misfits, self.unknowns[None], tolerance=TOLERANCE).best
        predicted, jacobian = (each[0] for each in self.problem(unknowns[None]))
        residuals = predicted - self.sample.log_loss
        spread = np.linalg.pinv(information(misfits, unknowns), hermitian=True) @ jacobian
        pull = weights * misfits[0].penalty(residuals)[1]
        # A run that the fit can follow freely says nothing about the noise.
        free = np.clip(1 - pull * (jacobian * spread).sum(axis=0), 0, 1)
        variance = pull @ residuals**2 * self.noise**2 / max(weights @ free, 1e-9)
        share = free.sum() / (free.sum() + _USUAL_NOISE_RUNS)
        noise = max(variance, 1e-300) ** (share / 2) * _USUAL_NOISE ** (1 - share)
        return replace(self, unknowns=unknowns, noise=max(float(noise), _LEAST_NOISE))


def pilot_fit(sample: Sample, form: Form, prior: Prior) -> Pilot:
    sample, counts = sample.thinned()
    problem = Problem(form, sample.runs)
    starts = problem.starts(sample.loss)
    by_compute = np.log(sample.flops / sample.flops.max())
    pilot = Pilot(sample, counts, problem, prior, starts[0], by_compute, 2 * _USUAL_NOISE)
    misfits = pilot.objective(_FIRST_TRUST * pilot.weights(0.5))
    unknowns = solve(misfits, starts, tolerance=TOLERANCE).best
    floor = np.exp(unknowns[problem.index["E"]])
    log_excess = np.log(np.maximum(np.exp(problem.log_loss(unknowns)) - floor, 1e-12))
    progress = (log_excess.min() - log_excess) / np.exp(prior.decay[0])
    # One or two runs far ahead of the rest must not be left to settle the fit alone.
    lead = -np.sort(progress)[-_LEADING_RUNS:][0]
    progress = progress * min(1.0, _MOST_LEAD / max(lead, 1e-9))
    return replace(pilot, unknowns=unknowns, progress=progress).settled(_NOISE_LOCALITY)
