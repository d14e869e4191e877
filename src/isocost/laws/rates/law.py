"""The best peak learning rate and batch size as power laws in parameters N and tokens D.

The published laws are Step Law (Li et al. 2025) and that of DeepSeek LLM (2024). The cost of
another batch size, and its learning rate, are fitted to the Step Law grid by
scripts/fit_batch_penalty.py. That grid retunes only the learning rate, so other Adam settings may
make a small batch cheaper. C in DeepSeek's law is taken as 6ND.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from isocost.errors import Diagnostic
from isocost.messages import tuning as messages
from isocost.shapes.shape import TRAINING_FLOPS_PER_WEIGHT, textbook_flops

OVERHEAD_SCALE = 0.12
LR_EXPONENT = 0.72
MEASURED_BATCH_RATIOS = (1 / 28, 22)
"""The least and most batch sizes in that grid, over the best one."""

# Power laws run off to absurd values far from their data, so these cap them.
HIGHEST_LR = 1e-2
_LARGEST_BATCH_TOKENS = 2**26
_FEWEST_STEPS = 200
# DeepSeek's cap comes in gradually, and holds in full this many times past a law's reach.
_FADE_DISTANCE = 4
_RANGE_TOLERANCE = 1.05


def token_overhead(batch_ratio: Any, scale: float = OVERHEAD_SCALE) -> Any:
    """Tokens for equal loss at r times the best batch, as a ratio: 1 + scale · (r + 1/r − 2).

    The learning rate is retuned for each batch. McCandlish et al. (2018) have tokens grow as
    1 + batch/critical. A batch that is too small wastes as much, so the mirror term is added and
    the product scaled to 1 at the best batch.
    """
    return 1 + scale * (batch_ratio + 1 / batch_ratio - 2)


def batch_lr_factor(batch_ratio: Any, exponent: float = LR_EXPONENT) -> Any:
    """The best learning rate at r times the best batch, as a ratio: min(r, 1)^exponent."""
    return np.minimum(batch_ratio, 1.0) ** exponent


@dataclass(frozen=True)
class PowerLaw:
    """coefficient · N^params_exponent · D^tokens_exponent."""

    coefficient: float
    params_exponent: float
    tokens_exponent: float

    def __call__(self, params: Any, tokens: Any) -> Any:
        by_params = np.asarray(params, dtype=float) ** self.params_exponent
        return (
            self.coefficient * by_params * np.asarray(tokens, dtype=float) ** self.tokens_exponent
        )

    def __str__(self) -> str:
        powers = {"N": self.params_exponent, "D": self.tokens_exponent}
        terms = [f"{name}^{power:.3f}" for name, power in powers.items() if power]
        return " · ".join([f"{self.coefficient:.3g}", *terms])


def _coordinates(params: Any, tokens: Any) -> dict[str, Any]:
    params, tokens = np.asarray(params, dtype=float)[()], np.asarray(tokens, dtype=float)[()]
    return {"parameters": params, "tokens": tokens, "FLOPs": textbook_flops(params, tokens)}


@dataclass(frozen=True, kw_only=True)
class LearningRateLaw:
    """N has every expert, and no embedding or head. Methods take numbers or arrays."""

    name: str
    source: str
    rate: PowerLaw
    batch: PowerLaw
    fitted_ranges: Mapping[str, tuple[float, float]]
    """The least and most `parameters`, `tokens` or `FLOPs` among the runs behind the law."""
    most_tokens_per_param: float = np.inf
    """Past this, nothing shows that the learning rate keeps rising, and too high a one diverges."""
    highest_rate: float = HIGHEST_LR
    reach: float = 1.0
    """How many times outside `fitted_ranges` the law is followed as it stands."""
    level: float = 1.0
    """Its learning rates over Step Law's, amid its own runs. DeepSeek's cap is scaled alike."""

    def batch_tokens(self, non_embedding_params: Any, tokens: Any) -> Any:
        """The batch that gives the lowest loss for those tokens, not rounded to sequences."""
        largest = np.clip(np.divide(tokens, _FEWEST_STEPS), 1, _LARGEST_BATCH_TOKENS)
        return np.minimum(self.batch(non_embedding_params, tokens), largest)

    def learning_rate(
        self, non_embedding_params: Any, tokens: Any, batch_tokens: Any = None
    ) -> Any:
        """The peak learning rate for `batch_tokens`, or for the best batch where none is given."""
        longest = np.multiply(self.most_tokens_per_param, non_embedding_params)
        lr = self.rate(non_embedding_params, np.minimum(tokens, longest))
        if batch_tokens is not None:
            lr *= batch_lr_factor(batch_tokens / self.batch_tokens(non_embedding_params, tokens))
        return np.minimum(lr, self.highest_rate)

    def safe_learning_rate(
        self, non_embedding_params: Any, tokens: Any, batch_tokens: Any = None
    ) -> Any:
        """The peak learning rate to train with: lr · min(1, cap / lr)^w, with DeepSeek's as cap.

        w rises from 0 at the law's reach to 1 at four times that. Step Law's learning rate rises
        with tokens and DeepSeek's falls, so they part widely on long runs. Too low a one costs a
        little loss, and too high a one diverges.
        """
        lr = self.learning_rate(non_embedding_params, tokens, batch_tokens)
        cap = self.level * DEEPSEEK.rate(non_embedding_params, tokens)
        point, distance = _coordinates(non_embedding_params, tokens), np.ones_like(lr)
        for name, (least, most) in self.fitted_ranges.items():
            distance = np.maximum(distance, np.maximum(point[name] / most, least / point[name]))
        weight = np.clip(np.log(distance / self.reach) / np.log(_FADE_DISTANCE), 0, 1)
        return lr * np.minimum(1, cap / lr) ** weight

    def extrapolation(
        self, non_embedding_params: float, tokens: float, batch_tokens: float | None = None
    ) -> Diagnostic:
        """How far a run lies from those behind the law, and which caps then apply."""
        point = _coordinates(non_embedding_params, tokens)
        outside = [
            (name, float(point[name] / np.clip(point[name], least, most)))
            for name, (least, most) in self.fitted_ranges.items()
            if not least / _RANGE_TOLERANCE <= point[name] <= most * _RANGE_TOLERANCE
        ]
        caps = self._caps_reached(non_embedding_params, tokens, batch_tokens)
        return messages.lr_law_range(self.name, outside, caps)

    def _caps_reached(
        self, params: float, tokens: float, chosen_batch: float | None
    ) -> list[Diagnostic]:
        caps = []
        lr = float(self.learning_rate(params, tokens, chosen_batch))
        if self.safe_learning_rate(params, tokens, chosen_batch) < lr:
            caps.append(messages.lr_capped_by_other_law(lr, DEEPSEEK.name, self.level != 1))
        elif lr == self.highest_rate:
            caps.append(messages.lr_capped(self.highest_rate))
        elif tokens > self.most_tokens_per_param * params:
            caps.append(messages.lr_held_on_long_run(self.most_tokens_per_param))
        if (batch := self.batch_tokens(params, tokens)) < self.batch(params, tokens):
            caps.append(messages.best_batch_capped(float(batch)))
        return caps


def _in_compute(coefficient: float, exponent: float) -> PowerLaw:
    """coefficient · C^exponent, with C = 6ND."""
    return PowerLaw(coefficient * TRAINING_FLOPS_PER_WEIGHT**exponent, exponent, exponent)


STEP_LAW = LearningRateLaw(
    name="Step Law",
    source="Li et al. 2025 (arXiv:2503.04715)",
    rate=PowerLaw(1.79, -0.713, 0.307),
    batch=PowerLaw(0.58, 0.0, 0.571),
    fitted_ranges={"parameters": (2.15e8, 1.074e9), "tokens": (4e9, 1e11)},
    most_tokens_per_param=466,
)
DEEPSEEK = LearningRateLaw(
    name="the DeepSeek law",
    source="DeepSeek LLM 2024 (arXiv:2401.02954), with 6ND for its count that includes attention",
    rate=_in_compute(0.3118, -0.125),
    batch=_in_compute(0.2920, 0.3271),
    fitted_ranges={"FLOPs": (1e17, 1e20)},
)
PUBLISHED_LR_LAWS = {"steplaw": STEP_LAW, "deepseek": DEEPSEEK}
