"""The best dense model beside the best mixture of experts, and what the mixture saves.

The saving compares the two at the plan's loss. In each draw d of the law their losses part, and the
dense run grows or shrinks, in size and tokens alike, by what closes that gap:

    saving_d = 1 − the mixture's cost / the dense run's cost at that size

What the law gets wrong about both cancels, and so does the overhead of a real project. The effect
of experts does not, and the errors in speed and serving cost are taken as independent.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from isocost.estimate import Estimate
from isocost.laws.law import estimate_from
from isocost.planning.bill import Bill, cost_and_hours
from isocost.planning.costing import CostedCandidates
from isocost.planning.loss_model import LossSamples, normal_draws
from isocost.planning.request import DEFAULT_DEADLINE_HOURS, ENDLESS_HOURS, Architecture, Request
from isocost.planning.result import BestModel
from isocost.planning.search import Search
from isocost.planning.selection import answer_if_any
from isocost.shapes.arrays import FloatArray

_GROWTHS = np.geomspace(1e-3, 1e3, 61)

Runs = dict[Architecture, CostedCandidates]
"""An architecture is left out where none of its shapes is within the limits."""


@dataclass(frozen=True)
class Architectures:
    search: Search
    """Over every shape, also where the plan's were named."""
    best: Runs
    same_loss: Runs
    """The cheapest for the plan's loss. If one cannot get there in time, neither has a deadline."""
    loss: float
    request: Request
    """The user's."""

    def for_plans_loss(self, architecture: Architecture) -> Request:
        """Within the limits that this architecture's run was found in."""
        limits = self.same_loss[architecture].same_loss
        return replace(limits, target_loss=self.loss, architecture=architecture)

    def best_model(self, architecture: Architecture) -> BestModel | None:
        if (run := self.best.get(architecture)) is None:
            return None
        bill = Bill.of(run)
        cost, hours = cost_and_hours(run, bill, self.request.target_loss)
        return BestModel(
            shape=bill.shape,
            params=bill.shape.total_params,
            active_params=bill.shape.active_params,
            tokens=bill.tokens,
            loss=run.loss_samples.loss,
            cost=cost,
            hours=hours,
            gpu=bill.cluster.gpu.name,
            gpus=bill.gpus,
        )

    @property
    def saving(self) -> Estimate | None:
        if self.same_loss.keys() != {"dense", "moe"}:
            return None
        dense, mixture = (self.same_loss[each].central for each in ("dense", "moe"))
        value = float(1 - mixture.dollars[0] / dense.dollars[0])
        if not dense.loss_samples.law_has_draws:
            return Estimate(value)
        growth = _growth(dense.loss_samples, mixture.loss_samples)
        bills = [Bill.of(each) for each in (dense, mixture)]
        speed_sd = math.hypot(*(each.tuned.log_sds["speed"] for each in bills))
        training = mixture.training_dollars * np.exp(speed_sd * normal_draws(len(growth), "speed"))
        serving, dense_cost = mixture.serving_dollars, dense.training_dollars * growth
        if dense.request.served_tokens:
            serving_sd = np.hypot(
                *dense.space.serving_log_sd(np.array([dense.shape, mixture.shape]))
            )
            serving = serving * np.exp(serving_sd * normal_draws(len(growth), "serving cost"))
            dense_cost += dense.serving_dollars * np.sqrt(growth)
        return estimate_from(value, 1 - (training + serving) / dense_cost)


def _growth(dense: LossSamples, mixture: LossSamples) -> FloatArray:
    """For each draw, the factor on the dense run's compute that closes the gap between them."""
    loss_model, scale = dense.loss_model, np.sqrt(_GROWTHS)
    tokens = loss_model.basis(dense.size, dense.tokens, dense.batch_tokens).tokens
    size = replace(dense.size, params=dense.size.params * scale)
    # With a corpus, a larger and longer run may overfit.
    losses = np.minimum.accumulate(loss_model.loss(size, np.multiply(tokens, scale)))
    wanted = dense.loss.value * mixture.losses / dense.losses
    return np.asarray(np.exp(np.interp(-wanted, -losses, np.log(_GROWTHS))))


def _cheapest(search: Search, request: Request) -> Runs:
    costed, found = search.explore(request), {}
    for architecture in search.space.architectures(request):
        is_own = search.space.has_architecture(architecture)[costed.candidates.shape]
        if (entry := costed.least(costed.dollars, is_own)) is not None:
            found[architecture] = costed.single(entry)
    return found


def _with_rival_for_same_loss(
    search: Search, plan: CostedCandidates, other: Architecture, *, is_too_slow: bool
) -> Runs:
    own: Runs = {plan.architecture: plan}
    if not is_too_slow and (
        rival := _cheapest(search, replace(plan.same_loss, architecture=other))
    ):
        return own | rival
    endless = replace(plan.same_loss, deadline_hours=ENDLESS_HOURS, architecture="any")
    return own | _cheapest(search, endless)


def compare_architectures(
    search: Search, plan: CostedCandidates, request: Request
) -> Architectures:
    """`request` is the user's, which `plan` answers."""
    either, own = replace(plan.same_loss, architecture="any"), {plan.architecture: plan}
    other: Architecture = "dense" if plan.architecture == "moe" else "moe"
    if search.space.named:
        hours = request.deadline_hours or max(DEFAULT_DEADLINE_HOURS, plan.central.hours[0])
        free = replace(either, deadline_hours=hours, exact_gpus=False, global_batch=None)
        search = Search(search.space.lattice)
        best = same_loss = _cheapest(search, free)
    elif request.flops is not None:
        best = same_loss = own | _cheapest(search, replace(either, architecture=other))
    else:
        asked = replace(request, architecture=other)
        rival = answer_if_any(search, asked) if search.space.architectures(asked) else None
        best = same_loss = own if rival is None else own | {other: rival}
        if request.goal == "time":
            same_loss = own | _cheapest(search, either)
        elif request.goal == "cost" and request.budget and rival is None:
            same_loss = own | _cheapest(search, replace(either, architecture=other))
        elif request.goal == "loss" and rival is not None:
            is_too_slow = request.owns_gpus and rival.loss[0] > plan.loss[0]
            same_loss = _with_rival_for_same_loss(search, plan, other, is_too_slow=is_too_slow)
    return Architectures(search, best, same_loss, float(plan.loss[0]), request)
