"""`plan`, from arguments or from a TOML file."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, get_type_hints, overload

from isocost.api.command import command
from isocost.api.parameters import text_type
from isocost.arguments import without_none
from isocost.errors import Diagnostic
from isocost.files import read_settings, validate
from isocost.messages import unknown_name
from isocost.messages.savings import needs_groups
from isocost.planning.groups import GroupOptions, GroupPlans, plan_groups
from isocost.planning.options import PlanOptions, TextbookOptions, overridden
from isocost.planning.planner import make_plan
from isocost.planning.result import Plan, PricedPlan
from isocost.runs.options import TableSource

_PATHS = {"runs", "law", "profile", "gpu_file", "model", "shapes"}


class _AllOptions(PlanOptions, GroupOptions, total=False):
    pass


def _read_request(path: Path) -> dict[str, Any]:
    """A request in TOML. Its keys are the flags and `runs`, and its paths start from its folder."""
    hints = get_type_hints(_AllOptions) | {"runs": list[str]}
    settings: dict[str, Any] = {}
    for key, value in read_settings(path).items():
        name = "_".join(key.lower().replace("-", " ").split())
        if name in ("phase", "phases"):
            phases = value if isinstance(value, list) else [value]
            settings["phase"] = [each if isinstance(each, dict) else str(each) for each in phases]
            continue
        if name not in hints:
            raise unknown_name(f"setting in {path}:", key, hints)
        typed = text_type(hints[name])
        is_list = typed == list[str]
        words = [str(each) for each in (value if is_list and isinstance(value, list) else [value])]
        if name == "export" or name in _PATHS:
            beside = [path.parent / word for word in words]
            words = [
                str(it) if name == "export" or it.exists() else word
                for word, it in zip(words, beside, strict=True)
            ]
        settings[name] = validate(typed, words if is_list else words[0], f"{path}: {key}")
    return settings


@overload
def plan(*runs: TableSource, **options: Unpack[TextbookOptions]) -> Plan: ...
@overload
def plan(*runs: TableSource, **options: Unpack[PlanOptions]) -> PricedPlan: ...
@overload
def plan(
    *runs: TableSource, by: str, baseline: str | None = None, **options: Unpack[PlanOptions]
) -> GroupPlans: ...
@command("plan")
def plan(*runs: TableSource, **options: Unpack[_AllOptions]) -> Plan | GroupPlans:
    """Name the model to train for a budget, a loss or a deadline, with its GPUs, days and dollars.

    With only --flops or --target-loss, the answer is the textbook one, in FLOPs. With only --gpus
    and --deadline, it is the best loss that those GPUs reach in that time.

    Args:
        runs: Your runs, to fit a law to; or a TOML file of these options. Flags override it.
    """
    files = [
        Path(it) for it in runs if isinstance(it, str | Path) and str(it).lower().endswith(".toml")
    ]
    tables = [it for it in runs if not isinstance(it, str | Path) or Path(it) not in files]
    settings: Any = {}
    dropped: list[Diagnostic] = []
    for layer in (*map(_read_request, files), without_none({**options, "runs": tables or None})):
        settings, said = overridden(settings, layer)
        dropped += said
    tables, by, baseline = (settings.pop(name, None) for name in ("runs", "by", "baseline"))
    if by is not None:
        groups = plan_groups(tables or [], by, baseline, settings)
        return replace(groups, warnings=(*dropped, *groups.warnings))
    if baseline is not None:
        raise needs_groups("baseline")
    answer = make_plan(tables or [], settings)
    return replace(answer, assumptions=(*dropped, *answer.assumptions))
