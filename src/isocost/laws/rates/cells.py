"""From a table of runs to the best learning rate and batch of each model and length.

This is the only part of `rates` that needs pandas, so it is imported only when there is a table.
"""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from isocost.errors import NoAnswerError
from isocost.laws.rates.sweeps import Edge, Sweep, best_of_sweep, nominal_values
from isocost.results import EVIDENCE
from isocost.runs.run_table import IDLE, row_shape
from isocost.units import format_count

_MODEL_COLUMNS = (
    "shape",
    "params",
    IDLE,
    "params_non_embedding",
    "width",
    "layers",
    "ffn",
    "context",
)
# Whole steps of different batches end at slightly different token counts.
_SAME_TOKENS = 0.02


@dataclass(frozen=True)
class Cell:
    """One model trained for one length. A size, length or batch that the table lacks is NaN."""

    name: str
    params: float
    """With every expert, and without embedding and head wherever the table allows."""
    tokens: float
    lr: float
    edge: Edge | None
    batch_tokens: float
    """The best batch, or the only one tried."""
    batch_edge: Edge | None
    batches_tried: int
    loss: float
    by_batch: dict[float, Sweep] = field(metadata=EVIDENCE)

    @property
    def label(self) -> str:
        return (
            f"{self.name} at {format_count(self.tokens)} tokens" if self.tokens > 0 else self.name
        )

    @property
    def brackets_batch(self) -> bool:
        return self.batches_tried > 1 and self.batch_edge is None


def swept_cells(finals: pd.DataFrame) -> list[Cell]:
    """The cells, in table order, that were run at two learning rates or batches or more."""
    if "lr" not in finals:
        return []
    runs = finals[finals["lr"] > 0]
    runs = runs.assign(loss=runs["loss"].where(runs["loss"] > 0))
    runs = runs.assign(**{name: np.nan for name in ("tokens", "batch_tokens") if name not in runs})
    runs["batch_tokens"] = runs["batch_tokens"].where(runs["batch_tokens"] > 0)
    known = runs["tokens"] > 0
    runs.loc[known, "tokens"] = nominal_values(runs.loc[known, "tokens"], _SAME_TOKENS)
    keys = [name for name in (*_MODEL_COLUMNS, "unique_tokens", "tokens") if name in runs]
    settings = runs.groupby(keys, dropna=False)[["lr", "batch_tokens"]].transform("nunique")
    runs = runs[settings.max(axis=1) > 1]
    cells = (_cell(rows) for _, rows in runs.groupby(keys, dropna=False, sort=False))
    return [cell for cell in cells if cell is not None]


def _cell(runs: pd.DataFrame) -> Cell | None:
    """The best batch, with the learning rate tuned for each, and that interpolated in logs."""
    lrs, losses = runs["lr"].to_numpy(), runs["loss"].to_numpy()
    batches, batch_of_run = np.unique(runs["batch_tokens"].to_numpy(), return_inverse=True)
    sweeps = {}
    for index, batch in enumerate(batches.tolist()):
        rows = batch_of_run == index
        with suppress(NoAnswerError):
            sweeps[batch] = best_of_sweep(lrs[rows], losses[rows])
    # A batch run at one learning rate cannot compete with those for which it was tuned.
    sweeps = {batch: it for batch, it in sweeps.items() if it.edge != "only"} or sweeps
    sweeps = {batch: it for batch, it in sweeps.items() if batch > 0} or sweeps
    if sum(len(sweep.tried) for sweep in sweeps.values()) < 2:
        return None

    batch, leader = min(sweeps.items(), key=lambda entry: entry[1].loss)
    lr, batch_edge = leader.best, None
    if len(sweeps) > 1:
        across = best_of_sweep(list(sweeps), [sweep.loss for sweep in sweeps.values()])
        batch, batch_edge = across.best, across.edge
        best_lrs = np.log([sweep.best for sweep in sweeps.values()])
        lr = float(np.exp(np.interp(np.log(batch), np.log(list(sweeps)), best_lrs)))
    name, params = _model(runs.iloc[0])
    tokens = float(runs["tokens"].iloc[0])
    return Cell(
        name, params, tokens, lr, leader.edge, batch, batch_edge, len(sweeps), leader.loss, sweeps
    )


def _model(run: "pd.Series[float]") -> tuple[str, float]:
    shape = row_shape(run)
    idle = np.nan_to_num(run.get(IDLE, 0))
    counts = (
        run.get("params_non_embedding", np.nan) + idle,
        shape.non_embedding_params if shape and (shape.idle_params or not idle) else None,
        run.get("params", np.nan) + idle,
    )
    params = next((float(count) for count in counts if count and count > 0), np.nan)
    if isinstance(name := run.get("shape"), str):
        return name, params
    if shape:
        return shape.name, params
    return format_count(params) if params > 0 else "the sweep", params
