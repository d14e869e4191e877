"""Score the default forecaster on public sweeps, each study left out of the prior that it uses.

Usage: ISOCOST_DATA=FOLDER python benchmarks/forecast_loss.py

Each table is cut at its largest compute and at smaller ones. The fit sees the runs up to the cut
over the gap, and forecasts those within a factor of 3 of the cut. A shift moves every loss by that
share of the table's lowest, as another corpus might. Scaling the losses changes no error.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from isocost.laws.classic import fit_form
from isocost.laws.fitting import law_of
from isocost.laws.forecaster import best_forecast_form, forecast
from isocost.laws.forms import FORMS
from isocost.laws.law import Law, best_size
from isocost.laws.objective import Prior
from isocost.laws.routes import isoflop_curves
from isocost.laws.rows import sample_of
from isocost.laws.variables import Sample

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from learn_prior import Cut, cuts_of, learn_beliefs, read_tables, study_of

SHIFTS = (0, -0.25, 0.5)
GAPS = (10, 100)


def both_laws(sample: Sample, prior: Prior) -> tuple[Law, Law]:
    ours = forecast(sample, best_forecast_form(sample, prior), prior, 200)
    return law_of(ours, sample), law_of(fit_form(sample, FORMS["chinchilla"], 0), sample)


def score_loss(cut: Cut, prior: Prior, shift: float) -> dict[str, object]:
    cut = cut.shifted(shift)
    (law, plain), truth = both_laws(cut.small, prior), cut.large.loss
    value, low, high = np.array([(e.value, e.low, e.high) for e in law.predict(cut.large.points)]).T
    return {
        "study": cut.study,
        "shift": shift,
        "gap": cut.gap,
        "error": np.abs(value / truth - 1).mean(),
        "chinchilla": np.abs(plain.loss(cut.large.points) / truth - 1).mean(),
        "coverage": ((low <= truth) & (truth <= high)).mean(),
        "width": ((high - low) / truth).mean(),
    }


def score_sizes(name: str, rows: pd.DataFrame, prior: Prior) -> Iterator[dict[str, object]]:
    """Forecast each measured valley's bottom from the runs with an eighth of its compute."""
    sample = sample_of(rows, "total")
    for valley in isoflop_curves(rows, sample) if "budget" in rows else ():
        flops = 0 if valley.flag else 6 * valley.params * valley.tokens
        if len(small := sample.take(sample.flops <= flops / 8)) >= 15:
            ours, plain = (best_size(law, flops) for law in both_laws(small, prior))
            yield {
                "study": study_of(name),
                "error": abs(np.log(ours.value / valley.params)),
                "bias": np.log(ours.value / valley.params),
                "chinchilla": abs(np.log(plain.value / valley.params)),
                "coverage": ours.low <= valley.params <= ours.high,
                "half width": np.log(ours.high / ours.low) / 2,
            }


def show(title: str, scores: pd.DataFrame) -> None:
    studies = scores.groupby("study").mean()
    studies.loc["mean"] = studies.mean()
    print(f"\n{title} ({len(scores)})\n{studies.to_string(float_format='{:.2%}'.format)}")


def main() -> None:
    tables, losses, sizes = read_tables(), [], []
    for study in sorted(set(map(study_of, tables))):
        prior = learn_beliefs(
            {name: rows for name, rows in tables.items() if study_of(name) != study}
        )
        for name, rows in tables.items():
            if study_of(name) == study:
                cuts = [cut for cut in cuts_of(name, rows) if cut.gap in GAPS]
                losses += [score_loss(cut, prior, shift) for cut in cuts for shift in SHIFTS]
                sizes += score_sizes(name, rows, prior)
    for (shift, gap), scores in pd.DataFrame(losses).groupby(["shift", "gap"], sort=False):
        show(f"Loss at {gap} times, shifted {shift:+.0%}", scores.drop(columns=["shift", "gap"]))
    show("Best size against measured valleys, in logs", pd.DataFrame(sizes))


if __name__ == "__main__":
    main()
