"""From options to a plan. Start reading here.

    options -> Request, LossModel     `request`, `loss_model`
            -> SearchSpace            `options`, `lattice`, `search_space`
            -> the chosen candidate   `selection`, `search`, `costing`
            -> what it is set beside  `architectures`, `alternatives`, `regret`
            -> PricedPlan             its `bill`, intervals, config and assumptions (`checks`)
            -> launch files           `exports`

A request that needs no GPU goes to `textbook` after the first step. `layouts` and `phases` narrow
and extend the search space.
"""

import shlex
from collections.abc import Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from isocost.arguments import given, pick, without_none
from isocost.config.run_config import Data, Optimizer, Phase, Records, RunConfig, Schedule
from isocost.config.stacks import parse_choice
from isocost.errors import Diagnostic, InputError
from isocost.estimate import Estimate
from isocost.hardware.prediction import Speed
from isocost.hardware.serving import ServingOptions, serve
from isocost.hardware.setup import ClusterOptions, Setup
from isocost.laws.law import Allocator, Law, best_size, estimate_from, require_best_size
from isocost.laws.published import DEFAULT_LAW, load_law
from isocost.laws.rates.law import STEP_LAW, LearningRateLaw
from isocost.laws.shape_effect import with_usual_shape
from isocost.laws.variables import SPARSITY, Points, count_params
from isocost.messages import flag, requests
from isocost.messages import plans as messages
from isocost.messages.recipes import law_has_no_recipe, recipe_set_aside
from isocost.planning.alternatives import best_for_same_loss, find_alternatives
from isocost.planning.architectures import compare_architectures
from isocost.planning.bill import Bill, cost_and_hours, with_serving
from isocost.planning.checks import (
    basis_assumptions,
    bill_assumptions,
    check_models,
    check_run,
    check_textbook,
    check_tokens,
    cluster_assumptions,
    law_assumptions,
    loss_caveats,
    mixture_assumptions,
    phase_caveats,
    priced_warnings,
    run_warnings,
    shape_assumption,
    why_no_loss,
    with_embedding,
)
from isocost.planning.costing import CostedCandidates
from isocost.planning.exports.folder import export_plan
from isocost.planning.exports.launch import CORPUS_TO_SET, as_priced
from isocost.planning.exports.model_settings import model_settings
from isocost.planning.loss_model import SOURCES, CostSamples, LossModel, LossSamples
from isocost.planning.options import (
    NEED_RUNS,
    SERVING_LIMITS,
    PlanOptions,
    SearchSpaceOptions,
    chosen_architecture,
    make_search_space,
)
from isocost.planning.phases import PhaseSpeed, read_phases
from isocost.planning.recipes import (
    follow_recipe,
    recipe_source,
    recipe_warnings,
    with_recipe_defaults,
)
from isocost.planning.regret import budget_regret
from isocost.planning.request import Request, RequestOptions, at_context, make_request
from isocost.planning.result import Alternatives, PhasePrice, Plan, PricedPlan, TrainingView
from isocost.planning.search import TOLERANCE
from isocost.planning.search_space import SearchSpace
from isocost.planning.selection import select
from isocost.planning.textbook import (
    flops_for_rule,
    iso_loss_curve,
    rule_plan,
    textbook_plan,
)
from isocost.runs.options import ReadOptions, TableSource
from isocost.shapes.shape import Shape, make_shape, textbook_flops

_NEED_A_GPU = {
    *("budget", "deadline", "gpus", "soonest", "tokens", "global_batch", "batch_tokens", "export"),
    *("phase", "from_checkpoint", "checkpoint_tokens"),
}

WARMUP_SHARE = 0.02
MOST_WARMUP_STEPS = 2000


def make_plan(runs: list[TableSource], options: PlanOptions) -> Plan:
    options, phases = read_phases(options)
    request = replace(make_request(**pick(RequestOptions, options)), phases=phases)
    law, lr_law, notes = _read_law(runs, options)
    architecture = chosen_architecture(options, law, given_law=bool(runs or options.get("law")))
    request = replace(request, architecture=architecture)
    plan = _answer(law, lr_law, request, options)
    warnings = (*law.warnings, *run_warnings(plan), *plan.warnings)
    return replace(plan, warnings=warnings, assumptions=(*plan.assumptions, *notes))


def _answer(
    law: Law | Allocator, lr_law: LearningRateLaw, request: Request, options: PlanOptions
) -> Plan:
    # Among the cluster's options, False is a choice, as in compiled=False.
    asked = given(options).keys() | without_none(pick(ClusterOptions, options)).keys()
    own_recipe = law.recipe
    if options.get("recipe") and own_recipe is None:
        raise law_has_no_recipe()
    recipe = None if options.get("recipe") is False else own_recipe
    on_gpus = bool(asked & {*_NEED_A_GPU, *SearchSpaceOptions.__annotations__})
    _refuse_idle_settings(request, asked, on_gpus=on_gpus)
    rule = law if isinstance(law, Allocator) else None
    if rule is not None:
        if refused := sorted(asked & {"as_good_as", "model", "shapes"}):
            raise messages.rule_cannot_rank_models(rule.name, refused[0])
        flops = flops_for_rule(rule, request)
        if flops is not None and not on_gpus:
            return rule_plan(rule, request, flops)
        law = load_law(DEFAULT_LAW)
    assert isinstance(law, Law)
    if "model" not in asked:
        require_best_size(law)
    loss_model = LossModel(with_usual_shape(law), lr_law, request.unique_tokens, recipe=recipe)
    if rule is None:
        request = _with_target(request, loss_model.law)
    if not on_gpus:
        sparsities = {"dense": 1, "any": law.usual_sparsity, "moe": law.most_sparsity}
        loss_model = replace(loss_model, textbook_sparsity=sparsities[request.architecture])
        return check_textbook(textbook_plan(loss_model, request), loss_model)
    options = with_recipe_defaults(options, recipe) if recipe else options
    if law.optimizer == "muon" and not own_recipe and options.get("optimizer") is None:
        options = options | {"optimizer": "muon"}
    # After the target is set, since a run to be matched has the optimizer of the law's runs.
    optimizer = parse_choice("optimizer", options.get("optimizer") or "adamw")
    loss_model = replace(loss_model, law=loss_model.law.with_optimizer(optimizer))
    space = make_search_space(loss_model, options, request)
    request = at_context(request, space.context)
    if rule is None:
        check_tokens(space, request)
        check_models(space, request)
    priced = _priced_plan(space, request, rule, without_none(pick(ClusterOptions, options)))
    priced = replace(priced, warnings=(*law.optimizer_warnings(optimizer), *priced.warnings))
    if own_recipe and not recipe:
        note = recipe_set_aside()
        priced = replace(
            priced, loss_notes=(note, *priced.loss_notes), warnings=(note, *priced.warnings)
        )
    folder = options.get("export")
    if folder is None:
        return priced
    return export_plan(priced, folder, stack_was_named="stack" in asked)


def _read_law(
    runs: list[TableSource], options: PlanOptions
) -> tuple[Law | Allocator, LearningRateLaw, tuple[Diagnostic, ...]]:
    """The law of loss, the law of learning rate and batch, and how the runs were read."""
    if not runs:
        if needless := sorted(NEED_RUNS & given(options).keys()):
            raise messages.plan_setting_needs_runs(needless[0])
        return load_law(options.get("law") or DEFAULT_LAW), STEP_LAW, ()
    if options.get("law") is not None:
        raise messages.plan_law_given_twice()
    route, counting = options.get("route") or "parametric", options.get("counting") or "total"
    if route != "parametric" and options.get("form") is not None:
        raise messages.plan_route_takes_no_form(route)
    from isocost.laws.fitting import fit_law, route_allocator
    from isocost.laws.rates.sweeps import lr_law_for
    from isocost.runs.load import load_runs

    table = load_runs(runs, **pick(ReadOptions, options))
    law = (
        fit_law(table, options.get("form"), counting=counting)
        if route == "parametric"
        else route_allocator(table, route, counting=counting)
    )
    return law, lr_law_for(table), table.notes


def _with_target(request: Request, law: Law) -> Request:
    if request.reference is not None:
        return replace(
            request, target_loss=float(law.loss(Points(*request.reference, expert_sparsity=1)))
        )
    if request.target_loss is not None and request.target_loss <= law.floor:
        raise messages.plan_target_below_floor(request.target_loss, law.name, law.floor)
    return request


def _refuse_idle_settings(request: Request, asked: Set[str], *, on_gpus: bool) -> None:
    """A setting that would change nothing is a mistake in the request."""
    if request.tokens is not None and not asked & {"model", "shapes"}:
        raise messages.tokens_need_model()
    traffic = sorted(asked & ServingOptions.__annotations__.keys())
    if traffic and not asked & {"serve", *SERVING_LIMITS}:
        raise messages.traffic_needs_serve(traffic[0])
    if "export" in asked and (request.checkpoint or len(request.phases) > 1):
        raise requests.export_needs_one_fresh_phase(request.checkpoint is not None)
    if request.confidence > 0.5 and request.flops is not None and not on_gpus:
        raise messages.confidence_needs_limit()


# The plan on GPUs


def _priced_plan(
    space: SearchSpace, request: Request, rule: Allocator | None, settings: dict[str, object]
) -> PricedPlan:
    """With a `rule`, that sets the size, and the space's law only ranks batches.

    `settings` are the user's options for the cluster and the software, for `speed_command`.
    """
    stated = space.loss_model
    search, chosen = select(with_embedding(space), request, rule)
    check_run(chosen, request)
    unmodelled = None if rule else why_no_loss(space, chosen, request)
    knows_loss = rule is None and unmodelled is None
    space, bill = chosen.space, Bill.of(chosen)
    shape, cluster, speed, later = bill.shape, bill.cluster, bill.speed, bill.later
    gpus, tokens = bill.gpus, bill.tokens
    config = _planned_config(
        chosen, shape, cluster.setup, speed, float(bill.overheads.checkpoint_hours_apart)
    )
    whole_run = replace(config, phases=(config.phase, *map(_later_phase, later)))
    if rule:
        about_loss = _by_rule(rule, shape, tokens)
    elif unmodelled:
        about_loss = _without_loss(space.loss_model, shape, tokens)
    else:
        about_loss = _by_law(request, chosen.loss_samples, shape)
    notes = [messages.loss_not_modelled(unmodelled)] if unmodelled else []
    notes += phase_caveats(request) if about_loss["loss"] else ()
    notes += loss_caveats(stated, shape, cluster.setup, knows_loss=knows_loss)
    if recipe := stated.recipe:
        batch_given = bool(request.global_batch or request.exact_gpus)
        notes += recipe_warnings(config, recipe, batch_given=batch_given)
    timing = replace(request, soonest=chosen.request.soonest)
    about_loss["assumptions"] += tuple(cluster_assumptions(cluster, timing, space.context))
    about_loss["assumptions"] += tuple(bill_assumptions(bill, space.clusters))
    serving = None
    if request.served_tokens or space.limits_serving:
        server = space.clusters[space.serving(chosen.candidates.shape).cluster[0]]
        serving = serve(shape, space.traffic, server.gpu, server.serving_price)
        about_loss["assumptions"] += serving.assumptions
    compared = None
    if knows_loss and request.checkpoint is None:
        compared = compare_architectures(search, chosen, request)
        about_loss["assumptions"] += tuple(mixture_assumptions(space, request))
    alternatives = find_alternatives(search, chosen, compared, knows_loss=knows_loss)
    is_named = compared is not None and space.named
    is_spending = compared is not None and request.goal == "loss" and request.flops is None
    plan = PricedPlan(
        params=shape.total_params,
        active_params=shape.active_params,
        tokens=tokens,
        epochs=request.epochs(tokens),
        sizes_within_2_percent=None
        if search.space.named
        else _near_the_best(alternatives, shape.active_params),
        request=request,
        shape=shape,
        context=space.context,
        gpu=cluster.gpu.name,
        gpus=gpus,
        price=cluster.price,
        stack=config.runtime.stack,
        layout=config.parallelism,
        memory_gb=speed.memory_gb,
        tokens_per_s=speed.tokens_per_s,
        mfu=speed.mfu,
        precision_mfu=_precision_mfu(speed.mfu, cluster.setup),
        loss_notes=tuple(notes),
        hours_by_part=bill.hours_by_part,
        tuned_cost=bill.tuned_cost,
        tuned_hours=bill.tuned_hours,
        savings=bill.savings,
        stack_prices=bill.stack_prices(space.clusters, space.context),
        cluster=cluster,
        cost_unit="dollars" if cluster.is_priced else "GPU-hours",
        gpu_hours=bill.hours.scaled(gpus),
        phases=_phase_prices(bill, request, knows_loss=about_loss["loss"] is not None),
        regret=budget_regret(search, chosen, request.architecture) if is_spending else None,
        best_for_same_loss=best_for_same_loss(chosen, alternatives) if is_named else None,
        best_dense=compared.best_model("dense") if compared else None,
        best_moe=compared.best_model("moe") if compared else None,
        moe_saving=compared.saving if compared else None,
        training=_training_view(config, chosen),
        serving=serving,
        alternatives=alternatives,
        speed_command=_speed_command(
            shape,
            space.context,
            speed,
            settings | {"gpu": cluster.gpu.name, "stack": config.runtime.stack},
        ),
        config=whole_run,
        speed=speed,
        setup=cluster.setup,
        **about_loss,
        **_figures(chosen, bill, request, knows_loss=knows_loss),
    )
    of_speed = (*cluster.setup.warnings, *cluster.setup.warnings_for(shape))
    return replace(plan, warnings=(*notes, *of_speed, *priced_warnings(plan, chosen)))


def _phase_prices(bill: Bill, request: Request, *, knows_loss: bool) -> tuple[PhasePrice, ...]:
    if not bill.later:
        return ()
    prices: list[PhasePrice] = []
    first = PhaseSpeed(replace(request.phases[0], tokens=bill.tokens), bill.speed)
    for each in (first, *bill.later):
        assert each.phase.context is not None
        speed, hours = each.speed, bill.phase_hours(each.tokens, each.speed)
        price = PhasePrice(
            name=each.phase.name,
            tokens=each.tokens,
            context=each.phase.context,
            global_batch=speed.global_batch,
            gpus=bill.gpus,
            layout=speed.layout,
            memory_gb=speed.memory_gb,
            tokens_per_s=speed.tokens_per_s,
            hours=hours,
            training_cost=hours.scaled(bill.tuned.dollars_per_hour),
            loss_modelled=knows_loss and not prices,
        )
        prices.append(price)
    return tuple(prices)


def _cost_by_assumption(
    samples: LossSamples, bill: CostSamples, cost: float
) -> dict[str, Estimate]:
    costs = {}
    for source in SOURCES:
        draws = bill.dollars(samples.tokens_to_reach(samples.loss.value, (source,)), (source,))
        if np.max(draws) > 1.001 * np.min(draws):
            costs[source] = estimate_from(cost, draws)
    return dict(sorted(costs.items(), key=lambda item: (item[1].low or 0) - (item[1].high or 0)))


def _figures(
    plan: CostedCandidates, bill: Bill, request: Request, *, knows_loss: bool
) -> dict[str, Any]:
    """The plan's figures in hours and dollars."""
    costs, tokens, samples = with_serving(plan, bill), bill.tokens, plan.loss_samples
    cost, hours = cost_and_hours(plan, bill, request.target_loss if knows_loss else None)
    figures = {
        "cost": cost,
        "hours": hours,
        "training_cost": estimate_from(costs.training(tokens, ()), costs.training(tokens)),
        "serving_cost": estimate_from(costs.serving_dollars, costs.serving(tokens)),
        "chance_of_budget": request.budget and np.mean(costs.dollars(tokens) <= request.budget),
        "chance_of_deadline": request.deadline_hours
        and np.mean(costs.hours(tokens) <= request.most_hours),
    }
    if not knows_loss:
        return figures | {"cost_to_reach_loss": None, "cost_by_assumption": {}}
    to_reach = costs.dollars(samples.tokens_to_reach(samples.loss.value))
    return figures | {
        "cost_to_reach_loss": estimate_from(cost.value, to_reach),
        "cost_by_assumption": _cost_by_assumption(samples, costs, cost.value),
    }


def _as_predict_takes(basis: Points) -> dict[str, float]:
    run = {name: float(value) for name, value in basis.arrays().items()}
    if (sparsity := run.pop(SPARSITY)) == 1:
        return run
    return run | {"params": sparsity * run["params"], "active_params": run["params"]}


def _by_law(request: Request, samples: LossSamples, shape: Shape) -> dict[str, Any]:
    loss_model, tokens = samples.loss_model, samples.tokens
    params = loss_model.law.params_of(shape) - shape.idle_params
    basis = loss_model.basis(samples.size, tokens, samples.batch_tokens)
    lost, in_all = float(samples.size.log_params_lost), tokens + loss_model.tokens_so_far
    sparsity = float(samples.size.sparsity)
    as_sparse = replace(loss_model, textbook_sparsity=sparsity)
    valley = iso_loss_curve(as_sparse, request, params, samples.loss.value)
    run = Points(params, in_all, expert_sparsity=1 + shape.idle_params / params)
    with_muon = {"optimizer": "muon"} if loss_model.law.borrows_muon else {}
    return {
        "flops": textbook_flops(shape.active_params, tokens),
        "loss": samples.loss,
        "loss_basis": _as_predict_takes(basis) | with_muon,
        "chance_of_target": samples.chance_of(request.target_loss),
        "best_size": best_size(loss_model.law, textbook_flops(params, tokens), sparsity=sparsity),
        "valley": () if request.checkpoint else valley,
        "law": loss_model.law,
        "law_name": loss_model.law.name,
        "assumptions": (
            *law_assumptions(loss_model, request, run),
            shape_assumption(loss_model, shape, lost),
            *basis_assumptions(loss_model, run, basis),
        ),
    }


def _without_loss(loss_model: LossModel, shape: Shape, tokens: float) -> dict[str, Any]:
    flops = textbook_flops(shape.active_params, tokens)
    return {
        "flops": flops,
        "loss": None,
        "loss_basis": None,
        "best_size": Estimate(best_size(loss_model.law, flops).value),
        "law": loss_model.law,
        "law_name": loss_model.law.name,
        "assumptions": (),
    }


def _by_rule(rule: Allocator, shape: Shape, tokens: float) -> dict[str, Any]:
    params = count_params(shape, rule.counting)
    flops = textbook_flops(params, tokens)
    return {
        "flops": flops,
        "loss": rule.loss_for_flops(flops),
        "loss_basis": None,
        "best_size": best_size(rule, flops),
        "law": rule,
        "law_name": rule.name,
        "assumptions": (
            *rule.notes(Points(params, tokens)),
            messages.assumes_usual_shape(),
        ),
    }


def _precision_mfu(mfu: float | None, setup: Setup) -> float | None:
    gpu = setup.gpu
    return mfu and mfu * (gpu.peak_flops() / gpu.peak_flops(setup.runtime.number_format))


def _near_the_best(alternatives: Alternatives, params: float) -> tuple[float, float] | None:
    options = alternatives.by_shape
    if len(options) < 2:
        return None
    near = [
        params,
        *(it.active_params for it in options if it.cost <= options[0].cost * (1 + TOLERANCE)),
    ]
    return min(near), max(near)


# The run's config, and the command that reproduces its speed


def _phase(tokens: float, context: int, global_batch: int) -> Phase:
    steps = round(tokens / context / global_batch)
    return Phase(
        tokens=steps * global_batch * context,
        context=context,
        global_batch=global_batch,
        schedule=Schedule(warmup_steps=min(MOST_WARMUP_STEPS, round(WARMUP_SHARE * steps))),
    )


def _later_phase(later: PhaseSpeed) -> Phase:
    assert later.phase.context is not None
    return _phase(later.tokens, later.phase.context, later.speed.global_batch)


def _planned_config(
    plan: CostedCandidates, shape: Shape, setup: Setup, speed: Speed, checkpoint_hours_apart: float
) -> RunConfig:
    """The chosen run, in the layout of `speed`."""
    params, tokens = float(plan.size.tuning_params[0]), float(plan.tokens[0])
    batch_tokens, unique = int(plan.batch_tokens[0]), plan.request.unique_tokens
    phase = _phase(tokens, plan.space.context, speed.global_batch)
    lr = float(
        f"{plan.space.loss_model.lr_law.safe_learning_rate(params, tokens, batch_tokens):.3g}"
    )
    config = RunConfig(
        shape=shape,
        data=Data(corpus=CORPUS_TO_SET, unique_tokens=None if unique is None else int(unique)),
        phases=(phase,),
        optimizer=Optimizer(lr=lr),
        records=Records(checkpoint_minutes=60 * checkpoint_hours_apart),
    )
    # A malformed setting in the model's config.json changes no price. An export refuses it.
    with suppress(InputError):
        model = model_settings(shape, phase.context)
        optimizer = replace(config.optimizer, init_std=model.initializer_range)
        config = replace(
            config,
            rope_theta=model.rope_theta,
            norm_eps=model.rms_norm_eps,
            optimizer=optimizer,
            routing=model.routing,
        )
    config, recipe = as_priced(config, setup, speed), plan.space.loss_model.recipe
    return follow_recipe(config, recipe) if recipe else config


def _training_view(config: RunConfig, plan: CostedCandidates) -> TrainingView:
    lr_law, phase = plan.space.loss_model.lr_law, config.phase
    params, tokens = float(plan.size.tuning_params[0]), float(plan.tokens[0])
    batch_tokens, in_all = phase.batch_tokens, tokens + plan.space.loss_model.tokens_so_far
    recipe = plan.space.loss_model.recipe
    by_recipe = recipe is not None and recipe.optimizer.name == config.optimizer.name
    extrapolation = lr_law.extrapolation(params, tokens, batch_tokens)
    sources = [messages.planned_learning_rate_source(lr_law.name, lr_law.source, extrapolation)]
    if recipe is None:
        sources.append(messages.planned_warmup_source(WARMUP_SHARE, MOST_WARMUP_STEPS))
    elif by_recipe:
        sources = [recipe_source(config, recipe)]
    return TrainingView(
        global_batch=phase.global_batch,
        batch_tokens=batch_tokens,
        best_batch_tokens=float(lr_law.batch_tokens(params, in_all)),
        steps=phase.steps,
        warmup_steps=phase.warmup_steps,
        learning_rate=config.optimizer.lr,
        optimizer=config.optimizer.name,
        mup=config.mup,
        schedule=phase.schedule,
        by_recipe=by_recipe,
        checkpoint_minutes=config.records.checkpoint_minutes,
        sources=tuple(sources),
    )


def _speed_command(
    shape: Shape, context: int, speed: Speed, settings: dict[str, object]
) -> str | None:
    """`settings` are the options of `speed` that describe the GPU and the software."""
    names = ["ffn", "heads", "kv_heads", "head_dim", "vocab"]
    if shape.experts > 1:
        names += ["experts", "top_k", "shared_ffn", "dense_layers"]
    sizes = {name: getattr(shape, name) for name in names}
    if shape.experts > 1:
        sizes |= {"expert_ffn": shape.ffn, "ffn": shape.dense_ffn or None}
    flags = {"gated": shape.gated, "tied": shape.tied, "qk_norm": shape.qk_norm}
    if make_shape(shape.width, shape.layers, **sizes, **flags) != shape:
        return None
    switches = {"plain_ffn": not shape.gated, "tied": shape.tied, "qk_norm": shape.qk_norm}
    run = {"context": context, "gpus": speed.layout.gpus, "global_batch": speed.global_batch}
    words = ["isocost", "speed", shape.name, *(flag(name) for name, on in switches.items() if on)]
    for name, value in (sizes | run | settings | vars(speed.layout)).items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [flag(name), str(value)]
    return shlex.join(words)
