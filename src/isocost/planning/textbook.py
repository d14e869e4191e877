"""Plans in FLOPs alone: C = 6ND + 2NS, for N parameters, D training tokens and S served tokens.

Given C, the plan minimises L(N, D) (Hoffmann et al. 2022). Given a target loss, it minimises C
(Sardana et al. 2024). Either is a search over N alone, on a grid in log N, refined in rounds.

N is a mixture's active parameters. FLOPs alone set no best sparsity, so that is an input.
"""

from dataclasses import replace

import numpy as np

from isocost.errors import NoAnswerError
from isocost.laws.law import MOST_TOKENS, Allocator, best_size, on_budget
from isocost.laws.variables import Points
from isocost.messages import plans as messages
from isocost.planning.checks import textbook_assumptions
from isocost.planning.loss_model import LossModel, LossSamples, with_reserve
from isocost.planning.request import Request
from isocost.planning.result import Plan
from isocost.planning.search import TOLERANCE
from isocost.planning.search_space import EXHAUSTED_WITHIN, lowest_loss, shorter_runs
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import SERVING_FLOPS_PER_WEIGHT, textbook_flops

_SIZES = (1e2, 1e16)
_GRID, _ZOOMS = 129, 4
_SPARSITIES = 16
_ROUNDING = 1e-9


def _serving_flops(params: FloatArray | float, request: Request) -> FloatArray:
    return np.multiply(SERVING_FLOPS_PER_WEIGHT * request.served_tokens, params)


def tokens_for_flops(request: Request, params: FloatArray) -> FloatArray:
    """What the request's FLOPs train on, after serving and within the cap on passes."""
    assert request.flops is not None
    tokens = (request.flops - _serving_flops(params, request)) / textbook_flops(params, 1)
    return np.minimum(tokens, request.most_tokens)


def _tokens_and_objective(
    loss_model: LossModel, request: Request, params: FloatArray
) -> tuple[FloatArray, FloatArray]:
    size = loss_model.textbook_size(params, request.most_params)
    if request.target_loss is not None:
        tokens = loss_model.tokens_for_loss(request.target_loss, size)
        tokens = np.where(tokens <= request.most_tokens * (1 + _ROUNDING), tokens, np.inf)
        return tokens, textbook_flops(params, tokens) + _serving_flops(params, request)
    tokens = tokens_for_flops(request, params)
    return tokens, np.where(tokens >= 1, loss_model.loss(size, np.maximum(tokens, 1)), np.inf)


def _sizes(request: Request) -> FloatArray:
    low, high = np.minimum(_SIZES, request.most_params or np.inf)
    return np.geomspace(low, high, _GRID)


def _out_of_reach(loss_model: LossModel, request: Request) -> NoAnswerError:
    if request.target_loss is None:
        least = float(_serving_flops(_SIZES[0], request) + textbook_flops(_SIZES[0], 1))
        return messages.flops_train_no_model(10 * least)
    tokens = shorter_runs(min(request.most_tokens, MOST_TOKENS), request.unique_tokens or np.inf)
    sizes = loss_model.textbook_size(_sizes(request), request.most_params)
    lowest = float(loss_model.loss(sizes, tokens).min())
    limits = {
        "max_params": request.most_params,
        "unique_tokens": request.unique_tokens,
        "max_passes": request.most_passes,
    }
    given = [(setting, value) for setting, value in limits.items() if value]
    return messages.plan_target_out_of_reach(request.target_loss, lowest, given)


def _best_run(loss_model: LossModel, request: Request) -> LossSamples:
    low, high = _sizes(request)[[0, -1]]
    for _ in range(_ZOOMS):
        params = np.geomspace(low, high, _GRID)
        tokens, objective = _tokens_and_objective(loss_model, request, params)
        best = int(objective.argmin())
        if np.isinf(objective[best]):
            raise _out_of_reach(loss_model, request)
        low, high = params[max(best - 1, 0)], params[min(best + 1, _GRID - 1)]
    size = loss_model.textbook_size(float(params[best]), request.most_params)
    return LossSamples(
        loss_model=loss_model, size=size, tokens=float(tokens[best]), reference=request.reference
    )


def _best_run_within_corpus(loss_model: LossModel, request: Request) -> LossSamples:
    """FLOPs are left unspent once the corpus is used up, since they would only swell the model."""
    run = _best_run(loss_model, request)
    if request.target_loss is not None or request.unique_tokens is None:
        return run
    every_size = loss_model.textbook_size(_sizes(request), request.most_params)
    enough = lowest_loss(loss_model, request, every_size) * (1 + EXHAUSTED_WITHIN)
    if loss_model.loss(run.size, run.tokens) >= enough:
        return run
    params = np.geomspace(_sizes(request)[0], run.size.params, _GRID)
    for _ in range(_ZOOMS):
        longest = np.maximum(tokens_for_flops(request, params), 1)
        tokens = shorter_runs(longest, request.unique_tokens)
        flops = textbook_flops(params, tokens) + _serving_flops(params, request)
        losses = loss_model.loss(loss_model.textbook_size(params, request.most_params), tokens)
        flops[losses > enough * (1 + _ROUNDING)] = np.inf
        length, best = divmod(int(flops.argmin()), _GRID)
        size = loss_model.textbook_size(float(params[best]), request.most_params)
        params = np.geomspace(params[max(best - 1, 0)], params[best], _GRID)
    return replace(run, size=size, tokens=float(tokens[length, best]))


def iso_loss_curve(
    loss_model: LossModel, request: Request, params: float, loss: float
) -> tuple[tuple[float, float], ...]:
    """Sizes around `params`, each with its FLOPs for this loss over the least FLOPs."""
    sizes = params * np.geomspace(1 / 8, 8, 241)
    sizes = sizes[sizes <= (request.most_params or np.inf)]
    _, flops = _tokens_and_objective(loss_model, replace(request, target_loss=loss), sizes)
    sizes, flops = sizes[np.isfinite(flops)], flops[np.isfinite(flops)]
    return tuple(zip(sizes.tolist(), (flops / flops.min(initial=np.inf)).tolist(), strict=True))


def flops_against_sparsity(
    loss_model: LossModel, request: Request, params: float, most: float
) -> tuple[tuple[float, float], ...]:
    """Each sparsity up to `most`, with the least FLOPs of any size near `params` for the target."""
    sparsity = np.geomspace(1, most, _SPARSITIES)
    sparse = replace(loss_model, textbook_sparsity=sparsity[:, None])
    _, flops = _tokens_and_objective(sparse, request, params * np.geomspace(1 / 16, 16, 41))
    return tuple(zip(sparsity.tolist(), flops.min(axis=1).tolist(), strict=True))


def textbook_plan(loss_model: LossModel, request: Request) -> Plan:
    allowed = min(loss_model.textbook_sparsity, request.max_sparsity or np.inf)
    loss_model = replace(loss_model, textbook_sparsity=allowed)
    run, _ = with_reserve(request, lambda aimed: (_best_run_within_corpus(loss_model, aimed), None))
    params, flops = run.size.params, textbook_flops(run.size.params, run.tokens)
    curve = iso_loss_curve(loss_model, request, params, run.loss.value)
    near = [size for size, excess in curve if excess <= 1 + TOLERANCE] or [params]
    sparsity = float(run.size.sparsity)
    planned = Points(params, run.tokens, expert_sparsity=sparsity)
    return Plan(
        params=params * sparsity,
        active_params=params,
        tokens=run.tokens,
        loss=run.loss,
        flops=flops,
        serving_flops=float(_serving_flops(params, request)),
        epochs=request.epochs(run.tokens),
        best_size=best_size(loss_model.law, flops, sparsity=sparsity),
        sizes_within_2_percent=(min(near), max(near)),
        chance_of_target=run.chance_of(request.target_loss),
        request=request,
        law_name=loss_model.law.name,
        law=loss_model.law,
        valley=curve,
        assumptions=tuple(textbook_assumptions(loss_model, request, planned)),
    )


def flops_for_rule(rule: Allocator, request: Request) -> float | None:
    """The compute that the request fixes, if any. Refuses what a rule cannot answer."""
    needs_loss = {
        "target_loss": request.target_loss is not None and rule.frontier is None,
        "serve": request.served_tokens,
        "unique_tokens": request.unique_tokens,
        "max_params": request.most_params,
        "tokens": request.tokens,
        "confidence": request.target_loss is not None and request.confidence > 0.5,
    }
    if refused := [setting for setting, given in needs_loss.items() if given]:
        raise messages.rule_cannot_answer(rule.name, refused[0])
    if request.target_loss is None or rule.frontier is None:
        return request.flops
    log_flops = np.linspace(np.log(1e6), np.log(1e40), 4001)
    losses = rule.frontier.loss(
        on_budget(rule.params_for_flops(np.exp(log_flops)), np.exp(log_flops))
    )
    if request.target_loss <= losses[-1]:
        raise messages.target_below_frontier(rule.name, float(losses[-1]))
    return float(np.exp(np.interp(-request.target_loss, -losses, log_flops)))


def rule_plan(rule: Allocator, request: Request, flops: float) -> Plan:
    size = best_size(rule, flops)
    run = Points(size.value, flops / textbook_flops(size.value, 1))
    return Plan(
        params=size.value,
        active_params=size.value,
        tokens=float(np.asarray(run.tokens)),
        loss=rule.loss_for_flops(flops),
        flops=flops,
        best_size=size,
        request=request,
        law_name=rule.name,
        law=rule,
        assumptions=(*rule.notes(run), messages.assumes_textbook_compute(serves=False)),
    )
