"""What the plan may cost against the best choice: a budget's regret.

The law's optimum is flat, so a size that turns out wrong wastes far less than an uncertain loss
suggests. With C_d(s) the cost at which shape s reaches the plan's loss in draw d of the law,

    regret_d = (the plan's cost − min over s of C_d(s)) / budget
"""

from dataclasses import replace

import numpy as np

from isocost.estimate import Estimate
from isocost.hardware.search import best_of_each
from isocost.laws.law import estimate_from
from isocost.laws.variables import Points
from isocost.planning.costing import CostedCandidates
from isocost.planning.loss_model import LossModel, LossSamples
from isocost.planning.request import Architecture
from isocost.planning.search import Search
from isocost.planning.search_space import FEW_SHAPES
from isocost.shapes.arrays import FloatArray, join, take
from isocost.shapes.shape import textbook_flops

_SHARES_OF_TOKENS = np.array([1, 0.8, 0.5, 0.2, 0.02])
"""Of what the budget buys a rival. Its loss is interpolated between them."""
_SIZES_PER_OCTAVE, _SHAPES_PER_SIZE = 2, 2


def _rivals(search: Search, plan: CostedCandidates, architecture: Architecture) -> CostedCandidates:
    """The plan, and then the best shapes of each size and sparsity for the plan's money."""
    central = replace(plan.request, target_loss=None, confidence=0.5, architecture=architecture)
    own = plan.central
    request = replace(central, budget=float(own.dollars[0]))
    if central.budget is None:
        request = replace(central, deadline_hours=float(own.hours[0]))
    costed = search.costed(request)
    entries = np.flatnonzero(costed.feasible)
    entries = entries[best_of_each(costed.candidates.shape[entries], -costed.loss[entries])]
    if len(search.space.shapes) > FEW_SHAPES:
        merit, experts = -costed.loss[entries], search.space.arrays.experts
        size = np.round(_SIZES_PER_OCTAVE * np.log2(costed.active_params / plan.active_params))
        by_size = best_of_each(size[entries], merit, _SHAPES_PER_SIZE)
        by_sparsity = best_of_each(experts[costed.candidates.shape[entries]], merit)
        entries = entries[np.union1d(by_size, by_sparsity)]
    rivals = join([plan.candidates, take(costed.candidates, entries)])
    return CostedCandidates(search.space, rivals, request)


def _drift(loss_model: LossModel, runs: Points, flops: float, draws: int) -> FloatArray:
    """What each draw's error in the best size adds to the loss: L(N / f, D f) − L(N, D)."""
    law = loss_model.law
    assert law.error is not None and law.draws is not None
    factors = law.error.size_factors(flops, len(law.draws))[:, None]
    moved = replace(
        runs, params=np.divide(runs.params, factors), tokens=np.multiply(runs.tokens, factors)
    )
    return np.tile(law.loss(moved) - law.loss(runs), (draws // len(factors), 1))


def budget_regret(
    search: Search, plan: CostedCandidates, architecture: Architecture
) -> Estimate | None:
    """The median and 90% range of the regret. For GPUs that are owned, it is a share of their time.

    None where the law has no draws, or there was no model to choose.
    """
    loss_model, request = plan.space.loss_model, plan.request
    if not loss_model.law.draws or len(search.space.shapes) == 1:
        return None
    rivals = _rivals(search, plan, architecture)
    tokens = np.outer([plan.tokens[0], *rivals.tokens[1:]], _SHARES_OF_TOKENS)
    entry = np.repeat(np.arange(len(tokens)), len(_SHARES_OF_TOKENS))
    size, batch = take(rivals.size, entry), rivals.batch_tokens[entry]
    samples = LossSamples(loss_model=loss_model, size=size, tokens=0, batch_tokens=batch)
    losses = samples.draws(tokens.ravel())
    flops = textbook_flops(float(plan.active_params[0]), float(plan.tokens[0]))
    losses += _drift(loss_model, loss_model.basis(size, tokens.ravel(), batch), flops, len(losses))
    gaps = losses.reshape(len(losses), *tokens.shape) - losses[:, :1, None]

    # Each span of lengths counts for the part of it that lies below the plan's loss.
    longer, shorter = gaps[..., :-1], gaps[..., 1:]
    below = np.clip(-longer / np.maximum(shorter - longer, 1e-12), 0, 1) * (longer < 0)
    needed = tokens[:, 0] * np.exp(below @ np.diff(np.log(_SHARES_OF_TOKENS)))
    costs = rivals.hours_for(needed) * rivals.candidates.dollars_per_hour
    if request.budget is not None:
        costs += rivals.serving_dollars
    price = plan.space.clusters[plan.candidates.cluster[0]].price
    budget = request.budget or (request.most_gpus or 1) * request.most_hours * price
    least = np.where(gaps[..., 0] <= 0, costs, np.inf).min(axis=1)
    regrets = (costs[:, 0] - least) / budget
    return estimate_from(float(np.median(regrets)), regrets)
