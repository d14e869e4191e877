"""The speed model on published mixtures of experts, with each source left out of the fit in turn.

Usage: python benchmarks/speed_mixtures.py     (needs $ISOCOST_DATA)

"stated" is predicted over measured, in the run's own layout. "searched" is what the fastest layout
promises over the best run of the same job, with the balance forced as it was in that run.
"""

import os
import sys
from pathlib import Path

import pandas as pd

import isocost
from isocost.hardware.layout import LAYOUT_FIELDS
from isocost.hardware.throughput import fitted

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from fit_hardware import fit, shipping, speed_tables

DATA = Path(os.environ["ISOCOST_DATA"])
JOB = ["gpu", "gpus", "width", "context", "precision"]


def compared(runs: pd.DataFrame) -> pd.DataFrame:
    stated = [row.tokens_per_s for row in isocost.speed(table=runs).rows]
    free = runs.drop(columns=list(LAYOUT_FIELDS))
    searched, routed = (
        [row.tokens_per_s.value for row in isocost.speed(table=free, balanced_routing=it).rows]
        for it in (True, False)
    )
    best = runs.tokens_per_s.where(runs.is_best)
    return runs[["source", "name"]].assign(
        stated=[it.value for it in stated] / runs.tokens_per_s,
        covered=[it.low <= x <= it.high for it, x in zip(stated, runs.tokens_per_s, strict=True)],
        searched=searched / best,
        with_real_router=routed / best,
    )


def summary(rows: pd.DataFrame) -> pd.Series:
    errors = (rows.stated - 1).abs()
    return pd.Series(
        {
            "rows": len(rows),
            "median error": errors.median(),
            "p90": errors.quantile(0.9),
            "covered": rows.covered.mean(),
            "jobs": rows.searched.count(),
            "searched, median": rows.searched.median(),
            "searched, most": rows.searched.max(),
        }
    )


def main() -> None:
    tables = speed_tables(DATA).items()
    runs = pd.concat(
        [pd.read_csv(path).assign(source=name) for name, paths in tables for path in paths],
        ignore_index=True,
    ).query("experts > 1")
    runs["is_best"] = runs.index.isin(runs.groupby(JOB).tokens_per_s.idxmax())
    for title, is_left_out in (("Shipped constants", False), ("Each source left out", True)):
        found = []
        for source, own in runs.groupby("source"):
            with shipping(fit(DATA, [source]) if is_left_out else fitted()):
                found.append(compared(own))
        rows = pd.concat(found)
        table = rows.groupby("source").apply(summary)
        table.loc["all"] = summary(rows)
        for each in (rows.dropna().drop(columns="covered"), table):
            print(f"\n{title}\n{each.to_string(float_format='%.3f')}")


if __name__ == "__main__":
    main()
