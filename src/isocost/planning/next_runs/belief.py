"""What runs not yet made would teach, from a law's plausible surfaces.

The surfaces are taken as a sample of a normal distribution over the log losses of the candidates
and the two answers of a plan. A run then narrows the answers by Kalman's update, whatever its loss
turns out to be.
"""

from dataclasses import dataclass, replace

import numpy as np

from isocost.laws.allocation import best_size_draws, best_sizes, on_budget
from isocost.laws.law import Law
from isocost.laws.points import Points
from isocost.shapes.arrays import FloatArray


@dataclass(frozen=True)
class Belief:
    """Arrays have a row for each surface, scaled so that their products are covariances."""

    answers: FloatArray
    """The log of the best size, and of the loss there."""
    losses: FloatArray
    noise: FloatArray
    """Each candidate's variance about its surface."""

    @property
    def variances(self) -> FloatArray:
        return (self.answers**2).sum(axis=0)

    def reductions(self) -> FloatArray:
        """(answers, candidates): the variance that each candidate would remove."""
        spread = (self.losses**2).sum(axis=0)
        # A finite sample shows this much covariance between things that have none.
        chance = np.outer(self.variances, spread) / len(self.losses)
        shared = np.maximum((self.answers.T @ self.losses) ** 2 - chance, 0)
        return shared / (spread + self.noise)

    def after(self, candidate: int) -> "Belief":
        """The square-root form of the update, which keeps the rows a sample."""
        seen, noise = self.losses[:, candidate], self.noise[candidate]
        total = seen @ seen + noise
        gain = seen[:, None] / (total + np.sqrt(total * noise))
        answers, losses = (it - gain * (seen @ it) for it in (self.answers, self.losses))
        return Belief(answers, losses, self.noise)


def _centred(draws: FloatArray) -> FloatArray:
    logs = np.log(draws)
    return (logs - logs.mean(axis=0)) / np.sqrt(len(logs) - 1)


def belief_of(law: Law, final_flops: float, candidates: Points, noise: FloatArray) -> Belief:
    assert law.error is not None
    # A draw's noise is one number for all its points, which any single run would seem to reveal.
    smooth = replace(law, error=replace(law.error, noise=0.0))
    final = on_budget(best_sizes(law, final_flops), final_flops)
    answers = np.column_stack(
        [best_size_draws(smooth, final_flops), np.asarray(smooth.loss_draws(final))]
    )
    return Belief(_centred(answers), _centred(np.asarray(smooth.loss_draws(candidates))), noise)
