"""A study's recipe: how its runs were trained, as rules that hold at any size and length.

A law fitted to those runs describes models trained this way and no other. So the recipe goes
into a column of the study's tables, from there into the law, and from the law into a plan.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from isocost.arguments import without_none
from isocost.config.run_config import (
    NORM_EPS,
    ROTARY_BASE,
    Count,
    Data,
    Mup,
    Optimizer,
    Phase,
    Positive,
    Range,
    Routing,
    Schedule,
    steps_for,
)
from isocost.errors import Diagnostic
from isocost.files import from_stored, stamped
from isocost.laws.rates.law import STEP_LAW
from isocost.messages import recipes as messages
from isocost.shapes.arrays import FloatArray, Numbers
from isocost.shapes.shape import Dimensions, Shape, round_ffn

if TYPE_CHECKING:
    import pandas as pd

RECIPE_COLUMN = "isocost_recipe"
USUAL_TOKENS_PER_PARAM = 20

_KIND, _VERSION = "recipe", 1
_FEWEST_WARMUP_STEPS, _LONGEST_WARMUP_SHARE = 10, 0.25


def usual_sequences(tokens: Numbers, context: int) -> FloatArray:
    """The power of two nearest Step Law's best batch for that many tokens, in sequences."""
    best = STEP_LAW.batch_tokens(1, tokens)  # It does not depend on the parameters.
    return 2 ** np.maximum(0, np.round(np.log2(best / context)))


def usual_warmup_steps(params: int, tokens: int, batch_tokens: int) -> int:
    """As many tokens as parameters (Porian et al., arXiv:2406.19146), up to a quarter of a run."""
    usual = max(_FEWEST_WARMUP_STEPS, steps_for(params, batch_tokens))
    return min(usual, int(_LONGEST_WARMUP_SHARE * steps_for(tokens, batch_tokens)))


@dataclass(frozen=True, kw_only=True)
class ExpertSplit:
    """How a dense model becomes a mixture of about the same active size."""

    top_k: Count
    shared_experts: Annotated[int, Range(ge=0, le=1024)] = 0

    def expert_ffn(self, dense_ffn: int) -> int:
        """The experts that a token visits share out the dense feed-forward's width."""
        return round_ffn(dense_ffn / (self.top_k + self.shared_experts))

    def mixture(self, dense: Shape, experts: int) -> Shape:
        """One expert is the dense model itself."""
        if experts == 1:
            return dense
        ffn = self.expert_ffn(dense.ffn)
        shared_ffn = self.shared_experts * ffn
        return replace(dense, experts=experts, top_k=self.top_k, ffn=ffn, shared_ffn=shared_ffn)


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """What a study's models have in common. None is `make_shape`'s choice at each width."""

    head_dim: Count | None = None
    heads: Count | None = None
    kv_heads: Count | None = None
    ffn_per_width: Annotated[float, Range(gt=0, le=64)] | None = None
    gated: bool = True
    qk_norm: bool = False
    expert_split: ExpertSplit | None = None
    """None if the study had no mixtures."""

    def features(self, width: int, given: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments of `make_shape`, under `given`. A count of heads also replaces their size."""
        own = without_none(vars(self) | {"expert_split": None})
        if ratio := own.pop("ffn_per_width", None):
            own["ffn"] = round_ffn(ratio * width)
        if given.keys() & {"heads", "head_dim"}:
            own = {name: it for name, it in own.items() if name not in ("heads", "head_dim")}
        return own | dict(given)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    optimizer: Optimizer
    """With the tuned learning rate."""
    mup: Mup | None = None
    lr_exponent: Annotated[float, Range(ge=-2, le=2)] = 0.0
    lr_params: Count = 1
    """Where each size was tuned on its own: lr = optimizer.lr · (N / lr_params)^lr_exponent."""
    schedule: Schedule
    warmup_by_size: bool = False
    """Whether `usual_warmup_steps` takes the place of the schedule's warm-up."""
    sequences: Count | None = None
    """In a step. None is `usual_sequences` for 20 tokens a parameter."""
    context: Count
    data: Data
    corpus_tokens: Count | None = None
    blocks: Blocks = field(default_factory=Blocks)
    rope_theta: Annotated[float, Range(gt=1)] = float(ROTARY_BASE)
    norm_eps: Positive = NORM_EPS
    routing: Routing = field(default_factory=Routing)

    def batch_tokens(self, shape: Dimensions[Any, Any]) -> FloatArray:
        """It depends on the size alone, so that a size's runs can share a trunk."""
        params = shape.active_params
        if self.sequences:
            return np.full(np.shape(params), float(self.sequences * self.context))
        return self.context * usual_sequences(USUAL_TOKENS_PER_PARAM * params, self.context)

    def optimizer_for(self, params: int) -> Optimizer:
        if not self.lr_exponent:
            return self.optimizer
        lr = self.optimizer.lr * (params / self.lr_params) ** self.lr_exponent
        return replace(self.optimizer, lr=float(f"{lr:.3g}"))

    def schedule_for(self, params: int, phase: Phase) -> Schedule:
        """A fixed warm-up is cut short where it would run into the decay."""
        steps = self.schedule.warmup_steps
        if self.warmup_by_size:
            steps = usual_warmup_steps(params, phase.tokens, phase.batch_tokens)
        if steps is None:
            steps = round(self.schedule.warmup * phase.steps)
        room = replace(phase, schedule=replace(self.schedule, warmup_steps=phase.steps)).decay_start
        return replace(self.schedule, warmup_steps=min(steps, room))

    def to_cell(self) -> str:
        """Every setting spelled out, so that a later change of defaults cannot alter it."""
        return json.dumps(stamped(_KIND, _VERSION, asdict(self)), separators=(",", ":"))


def _from_cell(cell: str, row: int) -> Recipe:
    try:
        content = json.loads(cell)
    except (ValueError, RecursionError):
        raise messages.recipe_cell_damaged(RECIPE_COLUMN, row) from None
    return from_stored(content, messages.recipe_cell(RECIPE_COLUMN, row), _KIND, _VERSION, Recipe)


def recipe_of(runs: "pd.DataFrame") -> tuple[Recipe | None, list[Diagnostic]]:
    """That of the run with the lowest loss among those that state one, and any disagreement."""
    if RECIPE_COLUMN not in runs or runs[RECIPE_COLUMN].isna().all():
        return None, []
    stating = runs.dropna(subset=RECIPE_COLUMN).sort_values("loss")
    distinct = stating.drop_duplicates(RECIPE_COLUMN)
    best, *others = map(_from_cell, distinct[RECIPE_COLUMN], distinct["row"].tolist())
    differing = [
        name for name, it in vars(best).items() if any(vars(o)[name] != it for o in others)
    ]
    warnings = [messages.runs_have_several_recipes(differing)] if differing else []
    if unstated := len(runs) - len(stating):
        warnings.append(messages.runs_without_recipe(unstated, len(runs)))
    return best, warnings
