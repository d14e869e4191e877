"""What a plan refuses, warns of and assumes. Each check returns or raises diagnostics."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from isocost.errors import Diagnostic, NoAnswerError
from isocost.hardware.catalogue import Gpu
from isocost.hardware.serving import Traffic
from isocost.hardware.setup import Setup
from isocost.laws.published import PUBLISHED
from isocost.laws.rates.law import MEASURED_BATCH_RATIOS
from isocost.laws.shape_effect import LARGEST_WITH_EVIDENCE, RATIOS_WITH_EVIDENCE, pooled_gap
from isocost.laws.variables import SPARSITY, Points
from isocost.messages import architectures, requests
from isocost.messages import plans as messages
from isocost.messages.recipes import too_few_steps_for_recipe
from isocost.planning.bill import Bill
from isocost.planning.costing import FEWEST_STEPS, CostedCandidates
from isocost.planning.lattice import WIDEST_EXPERT
from isocost.planning.loss_model import LossModel
from isocost.planning.overheads import EVALUATION_SHARE, GPU_HOURS_PER_FAILURE
from isocost.planning.request import DEFAULT_MOST_PASSES, ENDLESS_HOURS, Request
from isocost.planning.result import Plan, PricedPlan
from isocost.planning.search import tolerance
from isocost.planning.search_space import (
    EXHAUSTED_WITHIN,
    Cluster,
    SearchSpace,
)
from isocost.shapes.shape import DEFAULT_VOCAB, SERVING_FLOPS_PER_WEIGHT, Shape, textbook_flops

FURTHEST_TRUSTED = 1000
"""In compute, beyond either end of a law's runs."""

_TIMES_THE_LISTED_PRICE = (1 / 300, 6)
_PRICE_OF_A_NODE_FROM = 15
_MOST_UNLISTED_PRICE = 200
_MOST_SERVING_GB = 20_000
_SHORTEST_CONTEXT = 16
_TOY_CONTEXT, _TOY_PARAMS = 128, 1e8
_FEWEST_TOKENS_PER_PARAM = 1e-3
_BATCH_RATIOS = (1 / 256, 64)
"""Of a fixed batch to the best. Tokens taken for sequences are off by the whole context."""

_SAME_VOCAB = 1.05
"""Embeddings are padded, so one tokenizer comes with several row counts."""
_SUBWORD_VOCABS = (30_000, 300_000)
"""Their tokens are taken to hold about as much text as those of a published law."""
_SMALLEST_UNSTATED_VOCAB = 8000
_NARROWEST_EMBEDDING = 64
_COARSE_EXPERT = 1
"""Over the width, as in gpt-oss. Past it, the law of Tian et al. loses a quarter of the compute."""
_NARROW_FORMATS = ("fp8", "fp4")
_LONGEST_FIRST_CONTEXT = 8192
"""A checkpoint whose context is not given is taken to be extended by any longer one."""


# Amounts in another unit

_MOST_PUBLIC_TOKENS = 3e13
_FEW_PASSES = 2
_SPENT_SHARE = 0.9
_NEARLY_ALL = 2 / 3
_MAIN_PHASE_SHARE = 1 / 3
_MUCH_LARGER = 1.15
_NOTICED_GAP = 0.002


def check_price(price: float, gpu: Gpu) -> None:
    """A price this far from the listed one is for a node, or for a second, or in cents."""
    least, most = 0.0, float(_MOST_UNLISTED_PRICE)
    if gpu.price is not None:
        least, most = (gpu.price * times for times in _TIMES_THE_LISTED_PRICE)
    if not least <= price <= max(most, _PRICE_OF_A_NODE_FROM):
        raise messages.gpu_price_implausible(price, gpu.name, gpu.price)


def check_traffic(traffic: Traffic) -> None:
    if _MOST_SERVING_GB < traffic.serving_memory_gb < math.inf:
        raise messages.serving_memory_implausible(traffic.serving_memory_gb)


def check_context(space: SearchSpace, params: float = 0) -> None:
    """A short context suits a toy model, or a law whose own runs had it."""
    context = space.context
    too_short = context < _SHORTEST_CONTEXT or (context <= _TOY_CONTEXT and params > _TOY_PARAMS)
    if too_short and context < (space.loss_model.family.context or math.inf):
        raise messages.plan_context_too_short(context)


def check_tokens(space: SearchSpace, request: Request) -> None:
    params = float(space.arrays.active_params.max())
    least = max(_FEWEST_TOKENS_PER_PARAM * params, FEWEST_STEPS * space.context)
    if request.checkpoint is not None:
        least = space.context
    if request.tokens is not None and request.tokens < least:
        raise messages.plan_tokens_too_few(request.tokens, params, space.context)
    recipe, is_free = space.loss_model.recipe, not (request.global_batch or request.exact_gpus)
    if recipe and is_free and request.tokens is not None:
        batch = float(recipe.batch_tokens(space.arrays).min())
        if request.tokens < FEWEST_STEPS * batch:
            raise too_few_steps_for_recipe(request.tokens, batch, FEWEST_STEPS)


def check_run(chosen: CostedCandidates, request: Request) -> None:
    """The checks that need the size and length of the run."""
    check_context(chosen.space, float(chosen.params[0]))
    if request.global_batch is None:
        return
    batch, ratio = float(chosen.batch_tokens[0]), float(chosen.batch_ratio[0])
    steps, (least, most) = round(chosen.tokens[0] / batch), _BATCH_RATIOS
    if steps < FEWEST_STEPS or not least <= ratio <= most:
        raise messages.plan_batch_implausible(*request.batch_setting, batch, steps, batch / ratio)


# Models and runs that the law says nothing of


def _differ(*vocabs: int) -> bool:
    return max(vocabs) > _SAME_VOCAB * min(vocabs)


def _is_published(loss_model: LossModel) -> bool:
    return loss_model.law.name in PUBLISHED


def with_embedding(space: SearchSpace) -> SearchSpace:
    """A user's runs that do not state their embedding are taken to have had the model's."""
    loss_model, shape = space.loss_model, space.shapes[0]
    law, family = loss_model.law, loss_model.family
    if _is_published(loss_model):
        return space
    if family.vocab is None and _NARROWEST_EMBEDDING * shape.vocab <= law.fitted_range.params[0]:
        family = replace(family, vocab=shape.vocab)
    if family.tied is None:
        family = replace(family, tied=bool(space.arrays.tied.all()))
    return replace(space, loss_model=replace(loss_model, law=replace(law, family=family)))


def _outside_the_law(loss_model: LossModel, shapes: Sequence[Shape]) -> Diagnostic | None:
    """Why the law neither gives nor ranks the losses of these models, if it does not."""
    least, most = (pick(shape.vocab for shape in shapes) for pick in (min, max))
    if _differ(least, most):
        return messages.models_differ_in_vocab(least, most)
    own, smallest_run = loss_model.family.vocab, loss_model.law.fitted_range.params[0]
    if _is_published(loss_model):
        is_alike = _SUBWORD_VOCABS[0] <= least <= _SUBWORD_VOCABS[1]
    elif own is not None:
        is_alike = not _differ(own, least)
    elif least < _SMALLEST_UNSTATED_VOCAB and smallest_run >= _NARROWEST_EMBEDDING * DEFAULT_VOCAB:
        return messages.runs_do_not_state_vocab(least)
    else:
        is_alike = True
    return None if is_alike else messages.law_is_for_other_tokenizer(loss_model.law.name, least)


def _checkpoint_outside_the_law(request: Request, context: int) -> Diagnostic | None:
    checkpoint = request.checkpoint
    if checkpoint is None:
        return None
    if checkpoint.tokens is None:
        return requests.checkpoint_tokens_unknown()
    if context != (checkpoint.context or min(context, _LONGEST_FIRST_CONTEXT)):
        return requests.checkpoint_had_other_context(context)
    return None if request.unique_tokens is None else requests.checkpoint_repeats_unknown()


def continued(space: SearchSpace, request: Request) -> SearchSpace:
    """The space, with a checkpoint's tokens counted towards the loss and the best batch."""
    if request.checkpoint is None:
        return space
    tokens = request.checkpoint.tokens
    if not space.named or len(space.shapes) > 1:
        raise requests.checkpoint_needs_model("checkpoint_tokens" if tokens else "from_checkpoint")
    if tokens is None or request.unique_tokens is not None:
        return space
    return replace(space, loss_model=replace(space.loss_model, tokens_so_far=tokens))


def check_models(space: SearchSpace, request: Request) -> None:
    """Without a loss, models can still be priced: several for one length, or one for a budget."""
    cause = _outside_the_law(space.loss_model, space.shapes.trunks)
    cause = cause or _checkpoint_outside_the_law(request, space.context)
    if cause is None and request.checkpoint and request.target_loss is not None:
        reached = float(space.loss_model.loss(space.effective_size(0), 1.0))
        if reached <= request.target_loss:
            raise requests.checkpoint_has_target(reached)
    if cause is None or request.tokens is not None:
        return
    if len(space.shapes) > 1:
        raise messages.models_cannot_be_ranked(cause, space.named)
    if request.target_loss is not None:
        raise messages.no_target_for_model(cause)


def _too_small(loss_model: LossModel, flops: float, loss: float) -> Diagnostic | None:
    least = loss_model.law.fitted_range.flops[0]
    if flops < least / FURTHEST_TRUSTED:
        return messages.plan_far_below_runs(least / flops)
    if loss > math.log(max(loss_model.family.vocab or 0, DEFAULT_VOCAB)):
        return messages.loss_worse_than_guessing()
    return None


def _no_such_run(cause: Diagnostic, request: Request) -> NoAnswerError:
    settings = ["budget" if request.flops is None else "flops"]
    if request.owns_gpus:
        settings = ["gpus", "deadline"]
    if request.unique_tokens is not None:
        settings.append("unique_tokens")
    if request.target_loss is not None:
        settings = ["target_loss" if request.reference is None else "as_good_as"]
    return messages.planned_run_too_small(cause, settings, request.target_loss)


def check_textbook(plan: Plan, loss_model: LossModel) -> Plan:
    assert plan.loss is not None
    if cause := _too_small(loss_model, plan.flops, plan.loss.value):
        raise _no_such_run(cause, plan.request)
    return plan


def why_no_loss(
    space: SearchSpace, chosen: CostedCandidates, request: Request
) -> Diagnostic | None:
    """Why the run is priced without a loss, if it is. One that aims at a loss is refused."""
    if outside := _outside_the_law(space.loss_model, space.shapes.trunks):
        return outside
    if outside := _checkpoint_outside_the_law(request, space.context):
        return outside
    least, most = MEASURED_BATCH_RATIOS
    ratio = float(chosen.batch_ratio[0])
    if (request.global_batch or request.exact_gpus) and not least <= ratio <= most:
        unmeasured = messages.batch_effect_unmeasured(ratio)
        if request.target_loss is not None:
            setting = request.batch_setting[0] if request.global_batch else "exact_gpus"
            raise messages.no_target_at_batch(unmeasured, setting)
        return unmeasured
    tokens = float(chosen.tokens[0]) + space.loss_model.tokens_so_far
    flops = textbook_flops(float(chosen.active_params[0]), tokens)
    cause = _too_small(space.loss_model, flops, float(chosen.loss[0]))
    sized_by_corpus = request.most_passes is not None and not space.named
    if cause and (request.target_loss is not None or sized_by_corpus):
        raise _no_such_run(cause, request)
    return cause


def loss_caveats(
    loss_model: LossModel, shape: Shape, setup: Setup, *, knows_loss: bool
) -> Iterator[Diagnostic]:
    """What the plan's loss cannot allow for, though its cost does."""
    if setup.runtime.number_format in _NARROW_FORMATS:
        yield messages.precision_effect_unknown(setup.runtime.precision)
    if knows_loss and _differ(shape.vocab, loss_model.family.vocab or DEFAULT_VOCAB):
        yield messages.vocab_effect_unknown(shape.vocab)
    if knows_loss and shape.experts > 1 and shape.ffn > _COARSE_EXPERT * shape.width:
        yield architectures.experts_are_coarse(shape.ffn / shape.width)


def phase_caveats(request: Request) -> Iterator[Diagnostic]:
    for phase in request.phases[1:]:
        changes_context = phase.context != request.phases[0].context
        yield requests.phase_loss_not_modelled(phase.name, changes_context)


# Warnings


def run_warnings(plan: Plan) -> Iterator[Diagnostic]:
    if fitted := plan.law.fitted_range:
        _, most = fitted.flops
        if plan.flops > FURTHEST_TRUSTED * most:
            yield messages.plan_far_beyond_runs(plan.flops / most)
    if plan.epochs is None and plan.tokens > _MOST_PUBLIC_TOKENS:
        yield messages.plan_needs_fresh_tokens(plan.tokens)
    if plan.epochs is not None and round(plan.epochs) > DEFAULT_MOST_PASSES:
        yield messages.plan_overfits_corpus(plan.epochs, DEFAULT_MOST_PASSES)
    if plan.sparsity > 1 and plan.epochs is not None and plan.epochs > _FEW_PASSES:
        yield architectures.mixture_repeats_data(plan.epochs)
    request = plan.request
    spent = plan.flops + SERVING_FLOPS_PER_WEIGHT * request.served_tokens * plan.active_params
    if request.flops and request.most_passes and spent < _SPENT_SHARE * request.flops:
        cause = messages.corpus_used_up(request.most_passes, EXHAUSTED_WITHIN)
        yield messages.flops_unspent(spent, cause)


def priced_warnings(plan: PricedPlan, chosen: CostedCandidates) -> Iterator[Diagnostic]:
    if plan.loss_basis is not None:
        own = chosen.space.loss_model.family.width_per_layer or RATIOS_WITH_EVIDENCE
        lowest, highest = min(own[0], RATIOS_WITH_EVIDENCE[0]), max(own[1], RATIOS_WITH_EVIDENCE[1])
        ratio = plan.shape.width / plan.shape.layers
        if not lowest <= ratio <= highest:
            yield messages.aspect_ratio_without_evidence(ratio, lowest, highest)
        if chosen.size.params[0] > _MUCH_LARGER * plan.active_params:
            yield messages.model_credited_with_embedding(float(chosen.size.params[0]))
        most = chosen.space.loss_model.law.most_sparsity
        if plan.sparsity > _MUCH_LARGER * most:
            yield architectures.planned_past_sparsity(plan.sparsity, most)
    budget = plan.request.budget
    if budget and plan.request.goal == "loss" and chosen.dollars[0] < _SPENT_SHARE * budget:
        yield messages.budget_unspent(plan.cost.value, _why_unspent(plan, chosen))
    yield from _request_warnings(plan, chosen)


def _request_warnings(plan: PricedPlan, chosen: CostedCandidates) -> Iterator[Diagnostic]:
    """Where the answer may not be to the question that was meant."""
    request = plan.request
    if plan.cost_unit != "dollars":
        yield requests.costs_are_gpu_hours(plan.gpu)
    if request.owns_gpus and request.most_gpus:
        share = plan.gpus * float(chosen.hours[0]) / (request.most_gpus * request.most_hours)
        if share < _SPENT_SHARE:
            cause = _why_unspent(plan, chosen)
            yield requests.gpu_time_unspent(share, request.most_gpus, request.most_hours, cause)
    if not request.phases:
        return
    first, longest = request.phases[0], max(request.phases, key=lambda it: it.tokens or 0)
    is_limited = request.budget or (request.most_gpus and request.deadline_hours)
    is_implied = request.tokens is None and not (request.goal == "loss" and chosen.space.named)
    if is_implied and (longest.tokens or 0) > _MAIN_PHASE_SHARE * plan.tokens:
        yield requests.main_phase_is_short(plan.tokens, longest.name)
    looks_later = len(request.phases) == 1 or plan.context > _LONGEST_FIRST_CONTEXT
    if first.tokens and is_limited and looks_later and request.checkpoint is None:
        yield requests.phases_are_whole_run()


def _why_unspent(plan: PricedPlan, chosen: CostedCandidates) -> Diagnostic:
    request = plan.request
    if request.most_passes is not None:
        if chosen.loss[0] <= chosen.space.exhausted_loss(chosen.request):
            return messages.corpus_used_up(request.most_passes, EXHAUSTED_WITHIN)
        if plan.tokens + plan.training.batch_tokens > request.most_tokens:
            return messages.stopped_by_max_passes(request.most_passes)
    if request.owns_gpus:
        return requests.other_gpus_do_not_help()
    if plan.setup.gpu.family == "cpu":
        return messages.stopped_by_deadline(request.most_hours)
    if request.most_gpus and plan.gpus > _NEARLY_ALL * request.most_gpus:
        return messages.stopped_by_deadline(request.most_hours, plan.gpus)
    batch_setting = request.batch_setting[0] if request.global_batch else None
    return messages.more_gpus_do_not_help(request.most_hours, batch_setting)


# Assumptions


def law_assumptions(loss_model: LossModel, request: Request, run: Points) -> Iterator[Diagnostic]:
    law = loss_model.law
    yield from law.notes(run)
    ratios, asked = law.fitted_range.tokens_per_param, run.arrays()
    if ratios and asked["tokens"] / asked["params"] > ratios[1]:
        yield messages.law_overrates_long_runs()
    yield messages.assumes_equal_tuning()
    if loss_model.tokens_so_far:
        yield requests.assumes_same_data_as_checkpoint(loss_model.tokens_so_far)
    if not law.draws:
        yield messages.intervals_omit_law()
    if request.unique_tokens is None:
        yield messages.assumes_fresh_tokens()
        return
    if request.most_passes is not None:
        yield messages.assumes_max_passes(request.most_passes)
    if not law.models_repeats:
        yield messages.assumes_c4_repeats()


def textbook_assumptions(
    loss_model: LossModel, request: Request, run: Points
) -> Iterator[Diagnostic]:
    yield from law_assumptions(loss_model, request, run)
    if loss_model.law.models_shape and (usual := loss_model.family.usual_shape):
        sizes = usual.at(run.arrays()["params"])
        yield messages.assumes_width_and_layers(float(sizes["width"]), float(sizes["layers"]))
    if request.architecture != "dense":
        yield architectures.flops_set_no_sparsity(float(run.arrays()[SPARSITY]))
    yield messages.assumes_textbook_compute(serves=bool(request.served_tokens))


def mixture_assumptions(space: SearchSpace, request: Request) -> Iterator[Diagnostic]:
    """For a plan that shows the best mixture."""
    law = space.loss_model.law
    yield architectures.assumes_usual_mixtures(WIDEST_EXPERT, request.most_sparsity(law))
    if request.architecture == "dense" and not law.has_seen_mixtures:
        yield architectures.mixture_shown_by_borrowed_effect()


def shape_assumption(loss_model: LossModel, shape: Shape, log_params_lost: float) -> Diagnostic:
    if loss_model.law.models_shape:
        return messages.plan_shape_effect_from_law()
    gap = pooled_gap()
    return messages.plan_shape_effect_borrowed(
        ratios=RATIOS_WITH_EVIDENCE,
        gemstones_gap=gap.gemstones,
        study_gap=gap.study,
        pooled_gap=gap.pooled,
        sd=gap.sd,
        largest_with_evidence=LARGEST_WITH_EVIDENCE,
        params=shape.active_params,
        log_params_lost=log_params_lost,
        usual_ratio=loss_model.usual_ratio,
    )


def basis_assumptions(loss_model: LossModel, run: Points, basis: Points) -> Iterator[Diagnostic]:
    """Why the law, asked about `run` alone, gives another loss than the plan's."""
    alone, planned = float(loss_model.law.loss(run)), float(loss_model.law.loss(basis))
    if abs(alone / planned - 1) > _NOTICED_GAP:
        params, effective = float(run.arrays()["params"]), basis.arrays()
        yield messages.loss_basis_differs(
            params, alone, planned, float(effective["params"]), float(effective["tokens"])
        )


def bill_assumptions(bill: Bill, searched: Sequence[Cluster]) -> Iterator[Diagnostic]:
    cluster, gap = bill.cluster, bill.gap
    stacks = [it.setup.runtime.stack for it in searched if it.gpu.name == cluster.gpu.name]
    if len(set(stacks)) > 1:
        yield messages.stack_was_chosen(cluster.setup.runtime.stack, list(dict.fromkeys(stacks)))
    if gap.shortfall:
        yield messages.assumes_shortfall(math.expm1(gap.shortfall))
    slowdown = bill.overheads.slowdown * math.exp(gap.lost_time + gap.stated_lost_time)
    if gap.lost_time_sd or cluster.goodput:
        yield messages.assumes_goodput(float(1 / slowdown), cluster.goodput)


def cluster_assumptions(cluster: Cluster, request: Request, context: int) -> Iterator[Diagnostic]:
    gpu, setup = cluster.gpu, cluster.setup
    source = [part for part in (gpu.price_source, gpu.price_date) if part]
    is_listed = cluster.price == gpu.price
    if cluster.is_priced:
        yield messages.assumes_gpu_price(gpu.name, cluster.price, source if is_listed else None)
    if len(request.phases) > 1:
        yield requests.assumes_phases()
    if request.checkpoint is not None:
        yield requests.assumes_fresh_schedule()
    yield messages.assumes_plan_context(context)
    if request.global_batch and request.batch_tokens not in (None, request.global_batch * context):
        yield messages.plan_batch_rounded(request.global_batch)
    yield messages.assumes_training_setup(setup.describe(), setup.evidence())
    yield messages.assumes_overheads(
        EVALUATION_SHARE, GPU_HOURS_PER_FAILURE, cluster.spot_node_hours
    )
    if request.served_tokens and request.owns_gpus:
        yield requests.assumes_serving_elsewhere()
    if request.goal != "time" and not request.owns_gpus and request.most_hours < ENDLESS_HOURS:
        default_hours = None if request.deadline_hours else request.most_hours
        yield messages.soonest_within_tolerance(tolerance(request), default_hours)
    if request.confidence > 0.5:
        yield messages.reserve_held(request.confidence)
    elif request.budget or request.deadline_hours or request.target_loss:
        yield messages.no_reserve_held()
