"""What a plan is asked to do: one goal, and the limits on it, parsed and checked."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, TypedDict, Unpack

from isocost.arguments import (
    Quantity,
    option_group,
    parse_count,
    parse_hours,
    parse_optional,
    parse_optional_count,
    parse_quantity,
    pick,
)
from isocost.hardware.layout import LayoutOptions, stated_gpus
from isocost.laws.law import Law
from isocost.messages import architectures, option, requests
from isocost.messages import plans as messages
from isocost.planning.layouts import GivenLayout, fixes_gpus
from isocost.planning.phases import PhaseRequest, parse_context, parse_layout, with_contexts
from isocost.units import HOURS_PER_DAY

DEFAULT_DEADLINE_HOURS = 90.0 * HOURS_PER_DAY
ENDLESS_HOURS = 1e15
MOST_EXACT_GPUS = 2**20
DEFAULT_MOST_PASSES = 16.0
"""In Muennighoff et al. 2023, no run of up to 16 passes ends over 1% above a shorter run of its
model. By 27 passes one ends 7% above, and by 39, 27%. Small models gain for hundreds."""

Goal = Literal["loss", "cost", "time", "price"]
"""What is minimised. `price` is the cost of a run whose length is fixed."""

Architecture = Literal["dense", "moe", "any"]

_REFERENCE_RUN = re.compile(r"\s*(.+?)\s*(?:\bon\b|[:/@x×,])\s*(.+?)\s*")
_FEWEST_REFERENCE_TOKENS_PER_PARAM = 0.1
_MOST_BATCH_TOKENS = 2**28
_PLAUSIBLE = {
    "budget": (0, 1e12),
    "flops": (1e9, 1e32),
    "tokens": (1e4, 1e17),
    "serve": (1e6, 1e19),
    "unique_tokens": (1e4, 1e17),
    "max_params": (1e4, 1e16),
    "batch_tokens": (1, _MOST_BATCH_TOKENS),
}
"""The range of each amount. One outside it was given in another unit."""


@option_group("Goal")
class _BudgetOptions(TypedDict, total=False):
    budget: Annotated[Quantity | None, "Dollars for training and serving, such as 200k."]
    deadline: Annotated[
        str | None,
        "The longest that training may take, such as 3w. Default: 90d; or as soon as it can end, "
        "within a year, where --tokens and --gpus need longer; or none, with --exact-gpus.",
    ]


@option_group("Goal")
class TextbookGoalOptions(TypedDict, total=False):
    """Those that can be answered in FLOPs, with no GPU."""

    flops: Annotated[Quantity | None, "A budget in FLOPs, counted as 6ND."]
    target_loss: Annotated[Quantity | None, "Reach this loss at the least cost."]
    as_good_as: Annotated[str | None, "Reach the loss of another run, such as 70B:1.4T."]
    serve: Annotated[Quantity | None, "Tokens that the model will serve in its life."]
    unique_tokens: Annotated[Quantity | None, "Tokens in the corpus. Repeats are worth less."]
    max_passes: Annotated[
        Quantity | None, "The most passes over --unique-tokens. Default: 16, or none with --tokens."
    ]
    max_params: Annotated[Quantity | None, "The most parameters, those of every expert included."]
    max_sparsity: Annotated[
        Quantity | None,
        "The most parameters in all for each active one. Default: where the law's evidence ends.",
    ]
    confidence: Annotated[
        Quantity | None, "Hold back a reserve, to meet each limit with this chance, such as 0.9."
    ]


@option_group("Goal")
class GoalOptions(_BudgetOptions, TextbookGoalOptions, total=False):
    """What a plan is to reach, and within which limits."""

    soonest: Annotated[bool, "Reach the target soonest, not at the least cost."]
    tokens: Annotated[Quantity | None, "With --model or --shapes: price a run of this length."]
    global_batch: Annotated[Quantity | None, "Sequences in a step. Default: near the best batch."]
    batch_tokens: Annotated[
        Quantity | None, "Tokens in a step, rounded to sequences that GPUs can share."
    ]
    phase: Annotated[
        str | Sequence[Quantity | Mapping[str, Any]] | None,
        "A phase of training, as TOKENS@CONTEXT or NAME=TOKENS@CONTEXT; repeat it for several. "
        "They follow the run that the goal sizes. With --model and no --tokens or target they are "
        "the whole run, and a first phase of `auto` takes the rest of the budget or deadline.",
    ]
    from_checkpoint: Annotated[bool, "--model is already trained, and this run continues it."]
    checkpoint_tokens: Annotated[
        Quantity | None, "Continue a checkpoint that has seen these tokens, as in 2T or 2T@4096."
    ]


class RequestOptions(GoalOptions, LayoutOptions, total=False):
    gpus: Quantity | None
    exact_gpus: Quantity | None


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The trained model that a run continues. None is not known."""

    tokens: float | None = None
    context: int | None = None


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
    exact_gpus: bool = False
    """Whether the run takes all of `most_gpus`."""
    layout: GivenLayout = field(default_factory=dict)
    unique_tokens: float | None = None
    most_passes: float | None = None
    most_params: float | None = None
    """In all, idle experts included."""
    architecture: Architecture = "dense"
    max_sparsity: float | None = None
    global_batch: int | None = None
    batch_tokens: float | None = None
    """As asked for. `at_context` turns it into `global_batch`."""
    confidence: float = 0.5
    phases: tuple[PhaseRequest, ...] = ()
    """As they were given, if they were. The fields above describe the first."""
    checkpoint: Checkpoint | None = None

    @property
    def goal(self) -> Goal:
        if self.soonest:
            return "time"
        if self.tokens is not None:
            return "price"
        return "loss" if self.target_loss is None else "cost"

    @property
    def owns_gpus(self) -> bool:
        """Whether the goal is the best loss that `most_gpus` reach by the deadline."""
        return self.goal == "loss" and self.budget is None and self.flops is None

    @property
    def most_hours(self) -> float:
        """The default deadline chooses a GPU count, so it does not bind where that is given."""
        if self.deadline_hours is None and self.exact_gpus and self.goal == "price":
            return ENDLESS_HOURS
        return self.deadline_hours or DEFAULT_DEADLINE_HOURS

    @property
    def most_tokens(self) -> float:
        return (self.most_passes or math.inf) * (self.unique_tokens or math.inf)

    @property
    def batch_setting(self) -> tuple[str, float]:
        """The name and the value of the setting that fixed the batch."""
        if self.batch_tokens is None:
            return "global_batch", self.global_batch or 0
        return "batch_tokens", self.batch_tokens

    def most_sparsity(self, law: Law) -> float:
        """Total over active parameters, for a mixture whose experts the plan chooses."""
        return min(self.max_sparsity or math.inf, law.most_sparsity)

    def epochs(self, tokens: float) -> float | None:
        return None if self.unique_tokens is None else tokens / self.unique_tokens


def _reference_run(text: str) -> tuple[float, float]:
    """Parameters and tokens in `70B on 1.4T` or `70B:1.4T`."""
    match = _REFERENCE_RUN.fullmatch(text)
    if not match:
        raise messages.reference_run_unreadable(text)
    params, tokens = (parse_count(part, option("as_good_as")) for part in match.groups())
    if params < _PLAUSIBLE["max_params"][0] or tokens < _FEWEST_REFERENCE_TOKENS_PER_PARAM * params:
        raise messages.reference_run_implausible(params, tokens)
    return params, tokens


def _amount(options: RequestOptions, name: str) -> float | None:
    """Refuses one that is so large or small that it must be in another unit."""
    typed: Any = options.get(name)
    if typed is None:
        return None
    amount = parse_quantity(typed, option(name), allow_zero=name == "serve")
    least, most = _PLAUSIBLE[name]
    if amount and not least <= amount <= most:
        raise messages.plan_amount_in_another_unit(name, amount, least, most)
    return amount


def _most_passes(options: RequestOptions) -> float | None:
    """The default does not bind a run whose length the user gave."""
    most = parse_optional(options.get("max_passes"), option("max_passes"))
    unique, tokens = _amount(options, "unique_tokens"), _amount(options, "tokens")
    if unique is None:
        if most is not None:
            raise messages.max_passes_needs_corpus()
        return None
    if tokens is None:
        return most or DEFAULT_MOST_PASSES
    if most is not None and tokens > most * unique:
        raise messages.tokens_past_max_passes(tokens / unique, most)
    return most


def _gpus(options: RequestOptions, layout: GivenLayout) -> tuple[int | None, bool]:
    """The most GPUs, and whether the run takes them all.

    As in `speed`, a layout with `dp` and no GPU count has no other splits than those it gives.
    """
    most = parse_optional_count(options.get("gpus"), option("gpus"))
    exact = parse_optional_count(options.get("exact_gpus"), option("exact_gpus"))
    needed = stated_gpus(layout)
    if most and exact:
        raise requests.gpus_given_twice()
    if most and needed > most:
        raise requests.layout_exceeds_gpus(needed, most)
    if exact and (exact % needed or (fixes_gpus(layout) and exact != needed)):
        raise requests.layout_misses_gpus(needed, exact)
    if not exact and (fixes_gpus(layout) or ("dp" in layout and most in (None, needed))):
        exact = needed
    if (gpus := exact or needed) > MOST_EXACT_GPUS:
        raise requests.exact_gpus_past_limit(gpus, MOST_EXACT_GPUS)
    return exact or most, exact is not None


def _checkpoint(options: RequestOptions) -> Checkpoint | None:
    typed, label = options.get("checkpoint_tokens"), option("checkpoint_tokens")
    if typed is None:
        return Checkpoint() if options.get("from_checkpoint") else None
    length, _, context = str(typed).partition("@")
    tokens, (least, most) = parse_quantity(length, label), _PLAUSIBLE["serve"]
    if not least <= tokens <= most:
        raise requests.checkpoint_tokens_implausible(tokens)
    return Checkpoint(tokens=tokens, context=parse_context(context, label) if context else None)


def _check_goal(options: RequestOptions, *, has_gpus: bool) -> None:
    given = [
        name
        for name in ("flops", "target_loss", "as_good_as", "tokens")
        if options.get(name) is not None
    ]
    if options.get("budget") is not None and given in ([], ["flops"]):
        given.append("budget")
    if not given and not has_gpus:
        raise messages.plan_has_no_goal()
    if not given and options.get("deadline") is None:
        raise requests.gpus_need_deadline("exact_gpus" if options.get("exact_gpus") else "gpus")
    if len(given) > 1:
        raise messages.plan_has_several_goals(given)
    if options.get("soonest") and given in ([], ["budget"]):
        raise messages.soonest_needs_target()


def make_request(**options: Unpack[RequestOptions]) -> Request:
    """The loss of a `reference` needs the law, so the caller fills in that `target_loss`."""
    layout = parse_layout(pick(LayoutOptions, options))
    gpus, exact_gpus = _gpus(options, layout)
    _check_goal(options, has_gpus=gpus is not None)
    confidence = parse_optional(options.get("confidence"), option("confidence")) or 0.5
    if not 0.5 <= confidence <= 0.99:
        raise messages.plan_confidence_out_of_range(confidence)
    deadline, match = options.get("deadline"), options.get("as_good_as")
    batch = options.get("global_batch")
    if batch is not None and options.get("batch_tokens") is not None:
        raise messages.plan_batch_given_twice()
    max_sparsity = parse_optional(options.get("max_sparsity"), option("max_sparsity"))
    if max_sparsity is not None and max_sparsity < 1:
        raise architectures.sparsity_below_one(max_sparsity)
    return Request(
        budget=_amount(options, "budget"),
        flops=_amount(options, "flops"),
        target_loss=parse_optional(options.get("target_loss"), option("target_loss")),
        reference=None if match is None else _reference_run(match),
        soonest=options.get("soonest", False),
        tokens=_amount(options, "tokens"),
        served_tokens=_amount(options, "serve") or 0,
        deadline_hours=None if deadline is None else parse_hours(str(deadline), option("deadline")),
        most_gpus=gpus,
        exact_gpus=exact_gpus,
        layout=layout,
        unique_tokens=_amount(options, "unique_tokens"),
        most_passes=_most_passes(options),
        most_params=_amount(options, "max_params"),
        max_sparsity=max_sparsity,
        global_batch=parse_optional_count(batch, option("global_batch")),
        batch_tokens=_amount(options, "batch_tokens"),
        confidence=confidence,
        checkpoint=_checkpoint(options),
    )


def at_context(request: Request, context: int) -> Request:
    """The request with its batch in sequences of this length, and a context for each phase.

    Tokens that are no whole number of sequences go to the nearest count with three significant
    bits, which GPUs can share: 4M at a context of 2,048 is 2,048 sequences, not 1,953.
    """
    request = replace(request, phases=with_contexts(request.phases, context))
    if request.batch_tokens is None:
        sequences = request.global_batch or 1
        if request.global_batch and sequences * context > _MOST_BATCH_TOKENS:
            raise messages.plan_global_batch_in_tokens(sequences, context)
        return request
    exact = request.batch_tokens / context
    if exact < 1:
        raise messages.plan_batch_below_one_sequence(request.batch_tokens, context)
    unit = 1 if exact.is_integer() else 2 ** max(int(exact).bit_length() - 3, 0)
    return replace(request, global_batch=unit * round(exact / unit))
