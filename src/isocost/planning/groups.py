"""`plan --by`: one request, planned for each group of runs by their jointly fitted laws."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from isocost.arguments import option_group, pick
from isocost.errors import Diagnostic, NoAnswerError
from isocost.estimate import Estimate
from isocost.laws.groups import Saving, compute_saving
from isocost.laws.law import Law
from isocost.laws.variables import Points
from isocost.messages import savings as messages
from isocost.messages.laws import group_refused, group_warning
from isocost.planning.options import NEED_RUNS, PlanOptions
from isocost.planning.planner import make_plan
from isocost.planning.request import RequestOptions, make_request
from isocost.planning.result import Plan, PricedPlan
from isocost.results import EVIDENCE, Result
from isocost.runs.options import ReadOptions, TableSource

if TYPE_CHECKING:
    from isocost.laws.fit_result import Fit


@option_group("Law")
class GroupOptions(TypedDict, total=False):
    """A plan for each recipe in the runs."""

    by: Annotated[
        str | None, "A column of the runs, such as optimizer: plan for each of its values."
    ]
    baseline: Annotated[str | None, "The value to compare with. Default: the first."]


@dataclass(frozen=True, kw_only=True)
class GroupPlan:
    group: str
    plan: Plan | None
    """None where this group cannot meet the request. A warning says why."""
    multiplier: Estimate | None = None
    """The baseline's compute for the same loss over this group's, at this plan's compute."""
    saving: Saving | None = field(default=None, metadata=EVIDENCE, repr=False)


@dataclass(frozen=True, kw_only=True, repr=False)
class GroupPlans(Result):
    """What `plan` returns with `by`."""

    by: str
    baseline: str
    best: str
    """The group of the lowest cost for a target, and else of the lowest loss."""
    plans: tuple[GroupPlan, ...]
    """The baseline's is first."""

    @property
    def best_plan(self) -> Plan:
        return next(it.plan for it in self.plans if it.group == self.best and it.plan)


def plan_groups(
    runs: list[TableSource], by: str, baseline: str | None, options: PlanOptions
) -> GroupPlans:
    """Only the best group's plan is exported."""
    fit = _fit(runs, by, baseline, options)
    baseline = fit.savings[0].baseline
    laws = {baseline: fit.law} | {each.group: each.law for each in fit.savings}
    asked: Any = {name: it for name, it in options.items() if name not in {*NEED_RUNS, "export"}}
    asked = _with_one_target(asked, fit.law)
    plans, refusals = {}, {}
    for name, law in laws.items():
        try:
            plans[name] = make_plan([], asked | {"law": law})
        except NoAnswerError as refusal:
            refusals[name] = group_refused(by, name, refusal.diagnostic)
    if not plans:
        raise NoAnswerError(refusals[baseline])
    best = min(plans, key=lambda name: _objective(plans[name]))
    if (folder := options.get("export")) is not None:
        plans[best] = make_plan([], asked | {"law": laws[best], "export": folder})
    savings = {
        it.group: compute_saving(
            it.group, it.law, baseline, fit.law, it.runs_used, plans[it.group].flops
        )
        for it in fit.savings
        if it.group in plans
    }
    return GroupPlans(
        by=by,
        baseline=baseline,
        best=best,
        plans=tuple(
            GroupPlan(
                group=name,
                plan=plans.get(name),
                multiplier=savings[name].multiplier if name in savings else None,
                saving=savings.get(name),
            )
            for name in laws
        ),
        warnings=(*fit.warnings, *refusals.values(), *_own_warnings(plans, laws)),
    )


def _fit(runs: list[TableSource], by: str, baseline: str | None, options: PlanOptions) -> "Fit":
    from isocost.laws.fitting import analyse_groups
    from isocost.runs.load import load_runs
    from isocost.runs.reading import kept_names

    if not runs or options.get("law") is not None:
        raise messages.groups_need_runs()
    if options.get("route") not in (None, "parametric"):
        raise messages.groups_take_no_route()
    table = load_runs(runs, keep=[by], **pick(ReadOptions, options))
    form, counting = options.get("form"), options.get("counting") or "total"
    return analyse_groups(table, kept_names([by])[0], baseline, form, counting, None)


def _with_one_target(options: Any, baseline: Law) -> Any:
    """A run to be matched is one of the baseline's recipe, so that all groups aim at one loss."""
    if options.get("as_good_as") is None:
        return options
    reference = make_request(**pick(RequestOptions, options)).reference
    assert reference is not None
    loss = float(baseline.loss(Points(*reference, expert_sparsity=1)))
    return options | {"as_good_as": None, "target_loss": loss}


def _objective(plan: Plan) -> float:
    if plan.request.target_loss is None:
        return plan.loss.value if plan.loss else math.inf
    if isinstance(plan, PricedPlan):
        return plan.hours.value if plan.request.soonest else plan.cost.value
    return plan.flops + plan.serving_flops


def _own_warnings(plans: dict[str, Plan], laws: dict[str, Law]) -> list[Diagnostic]:
    """Those that the fit has not given already. One that every plan has is said once."""
    own = {
        name: [it for it in plan.warnings if it not in laws[name].warnings]
        for name, plan in plans.items()
    }
    shared = [it for it in next(iter(own.values())) if all(it in each for each in own.values())]
    others = (group_warning(name, it) for name in own for it in own[name] if it not in shared)
    return [*shared, *others]
