"""Charts of a plan: what other sizes, sparsities, shapes, deadlines and losses would cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter

import numpy as np

from isocost.estimate import Quote
from isocost.planning.result import Option, Plan, PricedPlan
from isocost.reports.chart import (
    CHANGE,
    CHOSEN,
    DASHED,
    DOLLARS,
    GREY,
    LOSS,
    NUMBER,
    PARAMS,
    PERCENT,
    Axis,
    Chart,
    Dots,
    Figure,
    Layer,
    Line,
    Plot,
    Rules,
    Style,
    column,
    duration,
    ends,
    hline,
    series,
    shade,
    vline,
)
from isocost.reports.charts import laws
from isocost.reports.charts.speeds import breakdown_charts
from isocost.reports.summaries.plan_overview import (
    parameters,
    quoted_active,
    quoted_cost,
    quoted_hours,
    quoted_loss,
    quoted_params,
    quoted_tokens,
    shape_in_brief,
    shape_name,
    tokens_a_parameter,
)
from isocost.units import format_count, format_dollars, format_hours, format_scientific

_MOST_EXTRA_COST = 0.5
_EXTRA_COSTS = (-np.inf, 0.02, 0.05, 0.1, 0.25, np.inf)
_SIZE_STEP = 1.2
_THIS_PLAN = ["this plan"]
_IN_FLOPS = Style(GREY, dash=DASHED, width=1.5)
_COST = Axis("Cost", DOLLARS)


def plan_charts(plan: Plan, overlay: Sequence[laws.AnyLaw] = ()) -> Iterator[Chart | Figure | None]:
    yield from _figures(plan)
    loss = plan.loss.value if plan.loss else np.nan
    so_far = plan.request.checkpoint.tokens or 0 if plan.request.checkpoint else 0
    params, tokens, losses = np.array([[plan.active_params], [so_far + plan.tokens], [loss]])
    run = laws.Runs(params, tokens, losses, plan.request.unique_tokens, plan.sparsity)
    drawn = laws.named_apart(plan.law, *overlay)
    if overlay:
        yield laws.best_size_chart(drawn, run, planned=True)
    yield _valley(plan)
    if isinstance(plan, PricedPlan):
        yield from (draw(plan) for draw in (_sparsity, _deadline, _budget, _shapes, _serving))
    yield laws.plane_chart(drawn, run, planned=True)
    if not overlay and not isinstance(plan, PricedPlan):
        yield laws.best_size_chart(drawn, run, planned=True)
    yield laws.power_law_chart(drawn, run, planned=True) or laws.ratio_chart(drawn, run)
    if isinstance(plan, PricedPlan):
        yield from breakdown_charts({"this plan": plan.speed})


def _figure(label: str, quote: Quote) -> Figure:
    return Figure(label, quote.value, quote.interval or "the law gives no range")


def _figures(plan: Plan) -> Iterator[Figure]:
    shape = ""
    if isinstance(plan, PricedPlan):
        shape = shape_in_brief(plan.shape)
        yield _figure("Cost", quoted_cost(plan))
        yield _figure("Time", quoted_hours(plan))
        price = f", {format_dollars(plan.price)}/h" if plan.cost_unit == "dollars" else ""
        yield Figure("GPUs", f"{plan.gpus:,}", plan.gpu + price)
    else:
        yield Figure("FLOPs", format_scientific(plan.flops), "counted as 6ND")
    about_size = filter(None, [quoted_active(plan), shape or f"by {plan.law_name}"])
    yield Figure("Parameters", quoted_params(plan), "; ".join(about_size))
    yield Figure("Tokens", quoted_tokens(plan), tokens_a_parameter(plan))
    if plan.loss:
        yield _figure("Loss", quoted_loss(plan))


def _tips(options: Sequence[Option]) -> list[str]:
    return [
        f"{shape_name(it.shape)} on {format_count(it.tokens)} tokens: {format_hours(it.hours)} on "
        f"{it.gpus:,} × {it.gpu} for {format_dollars(it.cost)}"
        for it in options
    ]


def _every_shape(plan: PricedPlan) -> list[Option]:
    """Those of the plan's architecture, named or not, from the cheapest up."""
    options = [*plan.alternatives.by_shape, *plan.alternatives.unnamed]
    alike = [it for it in options if (it.shape.experts > 1) == (plan.sparsity > 1)]
    return sorted(alike, key=attrgetter("cost"))


def _valley_floor(options: Sequence[Option]) -> list[Option]:
    """The cheapest of each size, if it is cheaper than all the smaller or all the larger ones."""
    cheapest = {round(math.log(it.active_params, _SIZE_STEP)): it for it in reversed(options)}
    by_size = [cheapest[size] for size in sorted(cheapest)]
    cost = column(by_size, "cost")
    from_left, from_right = np.minimum.accumulate(cost), np.minimum.accumulate(cost[::-1])[::-1]
    return [by_size[i] for i in np.flatnonzero((cost == from_left) | (cost == from_right))]


def _valley(plan: Plan) -> Chart | None:
    if not plan.valley:
        return None
    sizes, flops = np.array(plan.valley).T
    extra_flops = np.where(flops <= 1 + _MOST_EXTRA_COST, flops - 1, np.nan)
    shown = np.where(np.isnan(extra_flops), np.nan, sizes)
    options = _every_shape(plan) if isinstance(plan, PricedPlan) else []
    in_flops = _IN_FLOPS if options else Style()
    layers: list[Layer] = [Line(shown, extra_flops, style=in_flops, name="in FLOPs")]
    extra = np.interp(plan.active_params, sizes, flops) - 1
    caption = "What each size needs to reach the plan's loss, over the least that any size needs."
    if options and isinstance(plan, PricedPlan):
        least = column(options, "cost").min()
        near = [it for it in options if it.cost <= least * (1 + _MOST_EXTRA_COST)]
        each, floor = (
            (column(it, "active_params"), column(it, "cost") / least - 1)
            for it in (near, _valley_floor(near))
        )
        layers += [
            Line(*floor, name="in dollars"),
            Dots(*each, style=Style(size=24, opacity=0.45), name="one shape", tips=_tips(near)),
        ]
        extra = plan.cost.value / least - 1
        caption += " Dollars follow each shape's real speed, and FLOPs do not."
    layers.append(Dots(plan.active_params, extra, style=CHOSEN, labels=_THIS_PLAN))
    axis = Axis("Extra cost for the same loss", CHANGE)
    across = replace(PARAMS, title=parameters(plan).capitalize())
    return Chart.of("valley", "What another size would cost", caption, Plot(across, axis, layers))


def _sparsity(plan: PricedPlan) -> Chart | None:
    options, curve = (
        plan.alternatives.cost_against_sparsity,
        plan.alternatives.flops_against_sparsity,
    )
    if len(options) < 2:
        return None
    sparsity, cost = (
        column(options, "params") / column(options, "active_params"),
        column(options, "cost"),
    )
    along, flops = np.array(curve).T
    of_first = flops / np.interp(sparsity[0], along, flops)
    of_first[~np.isfinite(flops)] = np.nan
    labels = [f"{it.shape.experts} experts" if it.shape.experts > 1 else "dense" for it in options]
    labels = [
        "" if it.shape == plan.shape else label for it, label in zip(options, labels, strict=True)
    ]
    layers: list[Layer] = [
        Line(along, of_first, style=_IN_FLOPS, name="in FLOPs"),
        Line(sparsity, cost / cost[0], name="in dollars"),
        Dots(sparsity, cost / cost[0], labels=labels, tips=_tips(options)),
        Dots(plan.sparsity, plan.cost.value / cost[0], style=CHOSEN, labels=_THIS_PLAN),
    ]
    first = "dense model" if options[0].shape.experts == 1 else "least sparse mixture"
    return Chart.of(
        "sparsity",
        "What another sparsity would cost",
        f"The cheapest way to the plan's loss at each sparsity, over that of the best {first}. "
        "FLOPs fall without end. Dollars also pay for memory, traffic between GPUs and serving. "
        "The lines stop where the evidence does.",
        Plot(
            Axis("Total over active parameters", NUMBER, log=True),
            Axis("Cost for the same loss", PERCENT, low=0),
            layers,
            label_sides=["top-right", "top", "bottom"],
        ),
    )


def _chosen(plan: PricedPlan, x: float, label: str) -> list[Layer]:
    """The plan at its cost, with the cost's interval."""
    cost, low, high = ends([plan.cost])
    return [
        Rules(x, low, x, high, style=replace(CHOSEN, width=1.5), name="90% range"),
        Dots(x, cost, style=CHOSEN, labels=[label]),
    ]


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count:,} GPUs"


def _deadline(plan: PricedPlan) -> Chart | None:
    options = plan.alternatives.cost_against_time
    if len(options) < 2:
        return None
    hours, cost = column(options, "hours"), column(options, "cost")
    # Labels beside the plan's own would be taken for it.
    labelled = (np.arange(len(hours)) % 3 == 0) & (hours < plan.hours.value / 3)
    labels = [_gpus(it.gpus) if shown else "" for it, shown in zip(options, labelled, strict=True)]
    deadline, budget = plan.request.deadline_hours, plan.request.budget
    layers: list[Layer] = []
    if deadline:
        layers.append(vline(deadline, "deadline"))
    if budget:
        layers.append(replace(hline(budget), name="budget"))
    layers += [
        Line(hours, cost),
        Dots(hours, cost, labels=labels, tips=_tips(options)),
        *_chosen(plan, plan.hours.value, f"this plan: {_gpus(plan.gpus)}"),
    ]
    return Chart.of(
        "deadline",
        "What finishing sooner would cost",
        "The cheapest way to the plan's loss in each length of time. More GPUs finish sooner, and "
        "lose more to communication and to large batches.",
        Plot(
            Axis("Time to train", duration(hours.max()), log=True),
            _COST,
            layers,
            label_sides=["top-right", "bottom-left"],
        ),
    )


def _budget(plan: PricedPlan) -> Chart | None:
    options = plan.alternatives.cost_against_loss
    if len(options) < 2 or plan.loss is None:
        return None
    loss, cost = column(options, "loss"), column(options, "cost")
    sizes = ["" if it.shape == plan.shape else format_count(it.params) for it in options]
    layers = [
        Line(loss, cost),
        Dots(loss, cost, labels=sizes, tips=_tips(options)),
        *_chosen(plan, plan.loss.value, f"this plan: {format_count(plan.params)}"),
    ]
    return Chart.of(
        "budget",
        "What a better model would cost",
        "The cheapest plan for each loss, labelled with its parameters. Better is to the right.",
        Plot(
            replace(LOSS, reverse=True), replace(_COST, log=True), layers, label_sides=["top-left"]
        ),
    )


def _shapes(plan: PricedPlan) -> Chart | None:
    cheapest = {it.shape.name: it for it in reversed(_every_shape(plan))}
    options = list(cheapest.values())
    if len(options) < 2:
        return None
    extra = column(options, "cost") / column(options, "cost").min() - 1
    layers = []
    for index, (low, high) in enumerate(pairwise(_EXTRA_COSTS)):
        held = [it for it, more in zip(options, extra, strict=True) if low < more <= high]
        name = f"within {high:.0%}" if np.isfinite(high) else "dearer"
        style = Style(shade(index, len(_EXTRA_COSTS) - 1), size=130 - 24 * index)
        where = column(held, "shape.width"), column(held, "shape.layers")
        if held:
            layers.append(Dots(*where, style=style, name=name, tips=_tips(held)))
    layers.append(Dots(plan.shape.width, plan.shape.layers, style=CHOSEN, name="this plan"))
    whole = replace(NUMBER, show=lambda number: f"{number:,g}")
    return Chart.of(
        "shapes",
        "Cost over width and depth",
        "Every shape that was priced, trained to the plan's loss on its best layout. The larger "
        "the dot, the nearer it is to the cheapest.",
        Plot(Axis("Width", whole, log=True), Axis("Layers", whole, log=True), layers),
    )


def _serving(plan: PricedPlan) -> Chart | None:
    even = plan.alternatives.break_even
    if even is None or not even.served_tokens > 0:
        return None
    served = np.linspace(0, 1.15 * max(3 * even.served_tokens, plan.request.served_tokens), 2)
    layers: list[Layer] = []
    for index, option in enumerate((even.larger, even.smaller)):
        name = f"{format_count(option.params)} on {format_count(option.tokens)} tokens"
        cost = option.training_cost + option.serving_dollars_per_token * served
        layers.append(Line(served, cost, style=series(2 * index), name=name))
    crossing = np.interp(even.served_tokens, served, cost)
    if plan.request.served_tokens:
        layers.append(
            Dots(plan.request.served_tokens, plan.cost.value, style=CHOSEN, labels=_THIS_PLAN)
        )
    label = f"even at {format_count(even.served_tokens, 2)}"
    layers.append(
        Dots(even.served_tokens, crossing, style=Style(GREY, hollow=True), labels=[label])
    )
    return Chart.of(
        "serving",
        "Training against serving",
        "Two models of the plan's loss. Each line starts at the cost of training and rises by the "
        "cost of serving: the smaller model is dearer to train and cheaper to serve.",
        Plot(
            Axis("Tokens served", low=0),
            replace(_COST, title="Training and serving"),
            layers,
            label_sides=["right"],
        ),
    )
