"""What a plan is asked to do, and within which limits."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict, Unpack

from isocost.errors import InputError, flag
from isocost.units import (
    HOURS_PER_DAY,
    Quantity,
    parse_count,
    parse_hours,
    parse_optional,
    parse_optional_count,
    parse_quantity,
)

DEFAULT_DEADLINE_HOURS = 90.0 * HOURS_PER_DAY

Goal = Literal["loss", "cost", "time", "price"]
"""What is made least. `price` costs a run whose length is fixed."""

_REFERENCE_RUN = re.compile(r"\s*(.+?)\s*(?:\bon\b|[:/@x×,])\s*(.+?)\s*")


class GoalOptions(TypedDict, total=False):
    budget: Annotated[Quantity | None, "Dollars for training and serving, such as 200k."]
    flops: Annotated[Quantity | None, "A budget in FLOPs, counted as 6ND."]
    target_loss: Annotated[Quantity | None, "Reach this loss at the least cost."]
    as_good_as: Annotated[str | None, "Reach the loss of another run, such as 70B:1.4T."]
    soonest: Annotated[bool, "Reach the target soonest, not at the least cost."]
    tokens: Annotated[Quantity | None, "With --model or --shapes: price a run of this length."]
    serve: Annotated[Quantity | None, "Tokens that the model will serve in its life."]
    deadline: Annotated[str | None, "The longest that training may take, such as 3w. Default: 90d."]
    gpus: Annotated[Quantity | None, "The most GPUs at hand."]
    unique_tokens: Annotated[Quantity | None, "Tokens in the corpus. Repeats are worth less."]
    max_params: Annotated[Quantity | None, "The largest model allowed."]
    global_batch: Annotated[Quantity | None, "Sequences in a step. Default: near the best batch."]
    confidence: Annotated[
        Quantity | None, "Hold back a reserve, to meet each limit with this chance, such as 0.9."
    ]


@dataclass(frozen=True, kw_only=True)
class Request:
    """None means no such goal or limit."""

    budget: float | None = None
    flops: float | None = None
    target_loss: float | None = None
    reference: tuple[float, float] | None = None
    """Parameters and tokens of a run whose loss is the target."""
    soonest: bool = False
    tokens: float | None = None
    served_tokens: float = 0
    deadline_hours: float | None = None
    most_gpus: int | None = None
    unique_tokens: float | None = None
    most_params: float | None = None
    global_batch: int | None = None
    confidence: float = 0.5

    @property
    def goal(self) -> Goal:
        if self.soonest:
            return "time"
        if self.tokens is not None:
            return "price"
        return "loss" if self.target_loss is None else "cost"

    @property
    def most_hours(self) -> float:
        return self.deadline_hours or DEFAULT_DEADLINE_HOURS

    def epochs(self, tokens: float) -> float | None:
        return None if self.unique_tokens is None else tokens / self.unique_tokens


def _reference_run(text: str) -> tuple[float, float]:
    """Parameters and tokens in `70B on 1.4T` or `70B:1.4T`."""
    match = _REFERENCE_RUN.fullmatch(text)
    if not match:
        raise InputError(f"--as-good-as is {text!r}. Give parameters and tokens, as in 70B:1.4T.")
    params, tokens = (parse_count(part, "--as-good-as") for part in match.groups())
    return params, tokens


def _check_goal(options: GoalOptions) -> None:
    given = [
        flag(name)
        for name in ("flops", "target_loss", "as_good_as", "tokens")
        if options.get(name) is not None
    ]
    if options.get("budget") is not None and given in ([], ["--flops"]):
        given.append("--budget")
    if not given:
        raise InputError(
            "The plan has no goal. Give --budget 200k, --flops 1e22, --target-loss 2.3, "
            "--as-good-as 70B:1.4T, or --model with --tokens."
        )
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} each fix the size of the run. Give one of them.")
    if options.get("soonest") and given == ["--budget"]:
        raise InputError("--soonest needs something to reach. Give --target-loss or --as-good-as.")


def make_request(**options: Unpack[GoalOptions]) -> Request:
    """The loss of a `reference` needs the law, so the caller fills in that `target_loss`."""
    _check_goal(options)
    confidence = parse_optional(options.get("confidence"), "--confidence") or 0.5
    if not 0.5 <= confidence <= 0.99:
        raise InputError(f"--confidence is {confidence:g}. Give 0.5 to 0.99, such as 0.9.")
    deadline, serve, match = (
        options.get("deadline"),
        options.get("serve"),
        options.get("as_good_as"),
    )
    gpus, batch = options.get("gpus"), options.get("global_batch")
    return Request(
        budget=parse_optional(options.get("budget"), "--budget"),
        flops=parse_optional(options.get("flops"), "--flops"),
        target_loss=parse_optional(options.get("target_loss"), "--target-loss"),
        reference=None if match is None else _reference_run(match),
        soonest=options.get("soonest", False),
        tokens=parse_optional(options.get("tokens"), "--tokens"),
        served_tokens=0 if serve is None else parse_quantity(serve, "--serve", allow_zero=True),
        deadline_hours=None if deadline is None else parse_hours(str(deadline), "--deadline"),
        most_gpus=parse_optional_count(gpus, "--gpus"),
        unique_tokens=parse_optional(options.get("unique_tokens"), "--unique-tokens"),
        most_params=parse_optional(options.get("max_params"), "--max-params"),
        global_batch=parse_optional_count(batch, "--global-batch"),
        confidence=confidence,
    )
