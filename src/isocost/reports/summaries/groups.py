"""The plans of several groups of runs, side by side."""

from isocost.planning.groups import GroupPlan, GroupPlans
from isocost.planning.result import Plan, PricedPlan
from isocost.reports.summaries import plan_overview as quoted
from isocost.reports.summaries.laws import times
from isocost.results import Commands, Notes, Summary, Table
from isocost.units import format_scientific


def group_plans_summary(result: GroupPlans) -> Summary:
    best = result.best_plan.summary()
    cells = [_cells(each) for each in result.plans]
    columns = list(dict.fromkeys(name for each in cells for name in each))
    rows = [[each.get(name, "") for name in columns] for each in cells]
    note = (
        f"A multiplier is the compute that {result.baseline} needs for that plan's loss, over the "
        "plan's own. It is surer than the losses, whose errors the groups share. What follows is "
        f"the plan for {result.best}."
    )
    table = Table(f"A plan for each {result.by}", [result.by, *columns[1:]], rows)
    sections = [it for it in best.sections if not isinstance(it, Commands)]
    return Summary(
        f"{_verdict(result)} {best.headline}",
        [table, Notes("How to read it", [note]), *sections],
        best.details,
    )


def _verdict(result: GroupPlans) -> str:
    multipliers = {each.group: each.multiplier for each in result.plans if each.multiplier}
    if result.best == result.baseline:
        tied = [name for name, it in multipliers.items() if (it.high or 0) >= 1]
    else:
        tied = [result.baseline] if (multipliers[result.best].low or 1) < 1 else []
    unsure = f", though the runs cannot tell it from {', '.join(tied)} at this scale"
    return f"The best {result.by} is {result.best}{unsure if tied else ''}."


def _cells(each: GroupPlan) -> dict[str, str]:
    cells = {"group": each.group}
    if each.plan is None:
        return cells | {"parameters": "no plan"}
    cells |= _run(each.plan)
    return cells | {"multiplier": times(each.multiplier) if each.multiplier else "1"}


def _run(plan: Plan) -> dict[str, str]:
    sizes = quoted.quoted_params(plan), quoted.quoted_active(plan)
    cells = {"parameters": ", ".join(filter(None, sizes)), "tokens": quoted.quoted_tokens(plan)}
    cells["loss"] = f"{plan.loss.value:.3f}" if plan.loss else ""
    if not isinstance(plan, PricedPlan):
        return cells | {"FLOPs": format_scientific(plan.flops, 2)}
    return cells | {
        "GPUs": f"{plan.gpus:,}",
        "time": quoted.quoted_hours(plan).value,
        "cost": quoted.quoted_cost(plan).value,
    }
