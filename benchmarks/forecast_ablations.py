"""Take each of the forecaster's set beliefs away in turn, and score what is left.

Usage: ISOCOST_DATA=FOLDER python benchmarks/forecast_ablations.py

The prior is the shipped one, and is not learned again. Each study counts once.
"""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pandas as pd
from forecast_loss import cuts_of, read_tables, score_loss

from isocost.laws import forecaster, objective
from isocost.laws.objective import PRIOR

SCORED = ((10, 0), (100, 0), (100, -0.25))
"""Gaps, each with the shift of the losses."""
CONSTANTS = {
    "weights on the best runs": (forecaster, "LOCALITY", 0.0),
    "heavy tails of the runs": (forecaster, "_DEGREES", 1e3),
    "heavy tails of the prior": (objective, "_DEGREES", 1e3),
    "usual noise": (forecaster, "_USUAL_NOISE_RUNS", 1e-6),
    "refits with no prior on the floor": (forecaster, "_UNKNOWN_FLOOR_SHARE", 0.0),
    "refits with equal exponents": (forecaster, "_EQUAL_SHARE", 0.0),
    "exact Chinchilla form": (forecaster, "_TEXTBOOK_LOG_ODDS", -1e9),
    "hold on the small runs": (forecaster, "_NEAR_WEIGHT", 0.0),
    "size against data": (objective, "_SIZE_AGAINST_DATA", (0.0, 1e3)),
}
PRIORS = {
    "prior on the floor": objective.with_unknown_floor(PRIOR),
    "trend of the floor": replace(PRIOR, floor_trend=(0.0, 0.0)),
}


def main() -> None:
    cuts = [cut for name, rows in read_tables().items() for cut in cuts_of(name, rows)]
    print("without: error and coverage at 10 times, at 100, and at 100 with losses shifted")
    for name in ("nothing", *CONSTANTS, *PRIORS):
        with patch.object(*CONSTANTS[name]) if name in CONSTANTS else nullcontext():
            scores = pd.DataFrame(
                score_loss(cut, PRIORS.get(name, PRIOR), shift)
                for gap, shift in SCORED
                for cut in cuts
                if cut.gap == gap
            )
        studies = scores.groupby(["gap", "shift", "study"], sort=False).mean()
        means = studies.groupby(["gap", "shift"], sort=False).mean().itertuples()
        cells = (f"{it.error:.2%}, {it.coverage:.0%}" for it in means)
        print(f"{name}: {'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
