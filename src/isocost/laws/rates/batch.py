"""What a batch other than the best costs, and how the best rate moves with it.

Both constants come from scripts/fit_batch_penalty.py, on the Step Law grid (Li et al. 2025).
"""

from typing import Any

import numpy as np

OVERHEAD_SCALE = 0.12
RATE_EXPONENT = 0.72
MEASURED_BATCH_RATIOS = (1 / 28, 22)


def token_overhead(batch_ratio: Any, scale: float = OVERHEAD_SCALE) -> Any:
    """Tokens needed for equal loss at `batch_ratio` times the best batch, with the rate retuned.

    McCandlish et al. (2018) have tokens grow as 1 + batch/critical. A batch that is too small
    wastes as much, so the mirror term is added and the product scaled to 1 at the best batch.
    """
    return 1 + scale * (batch_ratio + 1 / batch_ratio - 2)


def batch_rate_factor(batch_ratio: Any, exponent: float = RATE_EXPONENT) -> Any:
    """The best rate falls with the batch below the best batch, and is level above it."""
    return np.minimum(batch_ratio, 1.0) ** exponent
