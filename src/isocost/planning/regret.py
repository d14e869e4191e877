"""What a choice may cost against the best one: a budget's regret, and a named model's rival.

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
from isocost.planning.loss_model import SOURCES, LossModel, LossSamples
from isocost.planning.request import DEFAULT_DEADLINE_HOURS
from isocost.planning.result import Option
from isocost.planning.search import CostedCandidates, Search
from isocost.planning.search_space import shape_lattice
from isocost.planning.selection import as_option
from isocost.shapes.arrays import FloatArray, join, take
from isocost.shapes.shape import textbook_flops

_SHARES_OF_TOKENS = np.array([1, 0.8, 0.5, 0.2, 0.02])
"""Of what the budget buys a rival. Its loss is interpolated between them."""
_SIZES_PER_OCTAVE, _SHAPES_PER_SIZE = 2, 2

# The shapes tried against a named model, as factors of the size and ratio that suit its loss.
_SIZE_FACTORS = (0.6, 0.75, 0.9, 1.1)
_RATIO_FACTORS = (0.6, 1, 1.6)
_MORE_GPUS = (1, 1.5, 2, 4)
_SERVED_OCTAVES, _BEST_SERVED = 1.5, 6


# A budget's regret


def _rivals(search: Search, plan: CostedCandidates) -> CostedCandidates:
    """The plan, and then the best few shapes of each size for the plan's money."""
    central = replace(plan.request, target_loss=None, confidence=0.5)
    own = CostedCandidates(plan.space, plan.candidates, replace(central, tokens=plan.tokens[0]))
    request = replace(central, budget=float(own.dollars[0]))
    if central.budget is None:
        request = replace(central, deadline_hours=float(own.hours[0]))
    costed = search.costed(request)
    entries = np.flatnonzero(costed.feasible)
    entries = entries[best_of_each(costed.candidates.shape[entries], -costed.loss[entries])]
    if not search.space.named:
        size = np.round(_SIZES_PER_OCTAVE * np.log2(costed.params[entries] / plan.params[0]))
        entries = entries[best_of_each(size, -costed.loss[entries], _SHAPES_PER_SIZE)]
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


def budget_regret(search: Search, plan: CostedCandidates) -> Estimate | None:
    """The median and 90% range of the regret. For GPUs that are owned, it is a share of their time.

    None where the law has no draws, or there was no model to choose.
    """
    loss_model, request = plan.space.loss_model, plan.request
    if not loss_model.law.draws or len(search.space.shapes) == 1:
        return None
    rivals = _rivals(search, plan)
    tokens = np.outer([plan.tokens[0], *rivals.tokens[1:]], _SHARES_OF_TOKENS)
    entry = np.repeat(np.arange(len(tokens)), len(_SHARES_OF_TOKENS))
    size, batch = take(rivals.size, entry), rivals.batch_tokens[entry]
    samples = LossSamples(loss_model=loss_model, size=size, tokens=0, batch_tokens=batch)
    losses = samples.draws(tokens.ravel(), SOURCES, matched=False)
    flops = textbook_flops(float(plan.params[0]), float(plan.tokens[0]))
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


# A named model's rival


def best_for_same_loss(plan: CostedCandidates) -> Option:
    """The cheapest run of the plan's loss, on its kind of GPU and within its limits.

    A dozen shapes around the best at the textbook MFU stand in for the whole search. The answer is
    the plan's own run where none of them is cheaper.
    """
    space, cluster = plan.space, int(plan.candidates.cluster[0])
    central = replace(plan.request, budget=None, soonest=False, confidence=0.5)
    own = CostedCandidates(space, plan.candidates, replace(central, tokens=plan.tokens[0]))
    request = replace(
        central,
        tokens=None,
        target_loss=float(plan.loss[0]),
        deadline_hours=central.deadline_hours or max(DEFAULT_DEADLINE_HOURS, own.hours[0]),
        exact_gpus=False,
        global_batch=None,
    )
    named = space.shapes[plan.candidates.shape[0]]
    lattice = replace(
        space,
        shapes=shape_lattice(
            space.loss_model.family,
            {"vocab": named.vocab, "tied": named.tied},
            space.loss_model.blocks,
        ),
        layout={},
        later_phases=[replace(it, layout={}, global_batch=None) for it in space.later_phases],
    )
    ratio, octaves = space.loss_model.usual_ratio, 2 ** np.arange(-6, 6, 0.25)
    usual = {lattice.nearest(plan.params[0] * factor, ratio) for factor in octaves}
    search = Search(lattice.only([lattice.shapes[it] for it in sorted(usual)]))
    counts = search.counts(cluster, request)
    rough = search.rough(cluster, np.arange(len(usual)), counts, request)
    params, gpus = rough.params[rough.best], rough.candidates.gpus[rough.best]
    near = {
        lattice.nearest(params * size, ratio * it)
        for size in _SIZE_FACTORS
        for it in _RATIO_FACTORS
    }
    if request.served_tokens:
        # The cost of serving jumps from one shape to the next, as with the key-value heads.
        window = np.flatnonzero(np.abs(np.log2(lattice.params / params)) < _SERVED_OCTAVES)
        search = Search(lattice.only([lattice.shapes[it] for it in window.tolist()]))
        rough = search.rough(cluster, np.arange(len(window)), np.array([gpus]), request)
        near |= set(window[np.argsort(rough.dollars)[:_BEST_SERVED]].tolist())
    search = Search(lattice.only([lattice.shapes[it] for it in sorted(near)]))
    nearest = np.abs(np.log(counts / gpus / np.array(_MORE_GPUS)[:, None])).argmin(axis=1)
    search.price(cluster, np.arange(len(near)), counts[np.unique(nearest)], request)
    costed = search.costed(request)
    best = costed.least(costed.dollars)
    if best is None or costed.dollars[best] >= own.dollars[0]:
        return as_option(own, 0)
    return as_option(costed, best)
