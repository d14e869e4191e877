"""The audit: which runs of a table to fit, and why each of the others is set aside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from isocost.errors import Diagnostic
from isocost.laws.classic import best_fit, require_columns
from isocost.laws.expert_fit import of_one_sparsity
from isocost.laws.experts import BORROWED_EXPERTS
from isocost.laws.forms import FORMS, AnyForm
from isocost.laws.rows import column, sample_of, with_variables
from isocost.laws.variables import (
    SPARSITY,
    Labels,
    Sample,
    ScaleVariable,
    labels,
    nearby_groups,
    stand_ins,
)
from isocost.messages import laws as messages
from isocost.runs.run_table import IDLE, RunTable, Skipped

FEWEST_RUNS = 3

_SAME_TOKENS = 0.02
_WORSE_THAN_A_LESSER_RUN = 1.3
_FAR_FROM_THE_REST = 1.5
_RUNS_TO_JUDGE_BY = 12
_MOST_SEED_NOISE = 0.02
_CHECKPOINT_NAME = r"(?i)^(.+?)[-_/@:. ]+(?:step|ckpt|checkpoint|iter)[-_= ]?\d+k?$"
_MODEL_COLUMNS = ("params", IDLE, "shape", "width", "layers", "ffn", "context")

Findings = list[tuple[NDArray[np.bool_], Diagnostic]]
"""Runs to set aside, each set with its reason."""


@dataclass(frozen=True)
class Audit:
    runs: pd.DataFrame
    """The final rows to fit, in an order that does not depend on the file's."""
    set_aside: tuple[Skipped, ...]
    warnings: tuple[Diagnostic, ...]
    notes: tuple[Diagnostic, ...]
    seed_noise: float | None
    """Standard deviation of log loss among repeats of one run."""
    only: ScaleVariable | None = None
    """The one quantity that the runs give, if so. `runs` then has `stand_ins` for the others."""


def audit_runs(table: RunTable, form: AnyForm | None = None) -> Audit:
    runs, only = table.finals(), None
    if form and form.only and np.isnan(column(runs, "params") * column(runs, "tokens")).any():
        only = form.only
        runs = runs.assign(**stand_ins(only, column(runs, only)))
        runs = runs.drop(columns=["unique_tokens", "budget", IDLE], errors="ignore")
    others = form.other_variables if form else ()
    checks: list[Callable[[pd.DataFrame], Findings]] = [
        _unmeasured,
        _named_checkpoints,
        partial(_beaten_in_a_sweep, others=others),
    ]
    if form and others:
        # Size and tokens alone say nothing of the loss that such a run should have.
        runs = with_variables(runs, form)
        checks.append(partial(_off_the_trend, form=form))
    else:
        checks += [_off_the_trend, _diverged]
    found: list[Skipped] = []
    warnings = [*table.warnings]
    for check in checks:
        kept = np.ones(len(runs), bool)
        findings = [each for each in check(runs) if each[0].any()] if len(runs) else []
        for wrong, reason in sorted(findings, key=lambda each: each[0].argmax()):
            rows = runs["row"][wrong].tolist()
            found += map(Skipped, rows, runs["run"][wrong], repeat(reason))
            warnings.append(messages.audit_set_aside(rows, reason))
            kept &= ~wrong
        runs = runs if kept.all() else runs[kept]
    if len(runs) < FEWEST_RUNS:
        raise messages.too_few_runs_for_law(len(runs), FEWEST_RUNS, warnings)
    runs = runs.take(np.lexsort([runs[name] for name in ("loss", "tokens", "params")]))
    runs = runs.reset_index(drop=True)
    seed_noise = _seed_noise(runs, others)
    if seed_noise is not None and seed_noise > _MOST_SEED_NOISE:
        warnings.append(messages.seeds_differ_too_much(seed_noise))
    return Audit(
        runs=runs,
        set_aside=tuple(sorted([*table.skipped, *found], key=lambda each: each.row)),
        warnings=(*warnings, *_checkpoint_warnings(runs, others)),
        notes=table.notes,
        seed_noise=seed_noise,
        only=only,
    )


def _unmeasured(runs: pd.DataFrame) -> Findings:
    loss = runs["loss"].to_numpy()
    return [
        (np.isnan(loss), messages.audit_loss_missing()),
        (loss <= 0, messages.audit_loss_not_positive()),
    ]


def _named_checkpoints(runs: pd.DataFrame) -> Findings:
    names = runs["run"].astype(str)
    stems = names.str.extract(_CHECKPOINT_NAME)[0]
    if stems.isna().all():
        return []
    last = runs.groupby([stems.fillna(names), runs["params"]])["tokens"].transform("max")
    return [((stems.notna() & (runs["tokens"] < last)).to_numpy(), messages.audit_mid_schedule())]


def _cells(runs: pd.DataFrame, *settings: str) -> Labels:
    """Runs of one model, length and amount of data, and of these settings, share a label."""
    tokens = column(runs, "tokens")
    epochs = tokens / np.fmin(column(runs, "unique_tokens"), tokens)
    keys = [pd.factorize(runs[name])[0] for name in (*_MODEL_COLUMNS, *settings) if name in runs]
    return labels(*keys, *(nearby_groups(each, _SAME_TOKENS) for each in (tokens, epochs)))


def _beaten_in_a_sweep(runs: pd.DataFrame, others: Sequence[str]) -> Findings:
    if "lr" not in runs and "batch_tokens" not in runs:
        return []
    over_seeds = runs["loss"].groupby(_cells(runs, "lr", "batch_tokens", *others)).transform("mean")
    best = over_seeds.groupby(_cells(runs, *others)).transform("min")
    return [((over_seeds > best).to_numpy(), messages.audit_beaten_in_sweep())]


def _as_dense(sample: Sample, form: AnyForm | None = None) -> Sample:
    """The borrowed effect of experts is near enough to tell a run that went wrong."""
    borrows = SPARSITY in sample.runs and not (form and form.models_experts)
    return of_one_sparsity(sample, BORROWED_EXPERTS if borrows else None)


def _off_the_trend(runs: pd.DataFrame, form: AnyForm | None = None) -> Findings:
    if len(runs) < _RUNS_TO_JUDGE_BY:
        return []
    sample = _as_dense(sample_of(runs, "total", form.other_variables if form else ()), form)
    form = form or FORMS["repeats" if "unique_tokens" in sample.runs else "chinchilla"]
    require_columns(sample, form)
    problem, unknowns, _ = best_fit(sample.thinned()[0], form)
    ratio = sample.loss / form.loss(problem.coefficients(unknowns[None]), sample.runs)
    return [
        (ratio > _FAR_FROM_THE_REST, messages.audit_above_trend()),
        (ratio < 1 / _FAR_FROM_THE_REST, messages.audit_below_trend()),
    ]


def _diverged(runs: pd.DataFrame) -> Findings:
    """Runs that did much worse than one with no more parameters and no more tokens."""
    sample = _as_dense(sample_of(runs, "total"))
    size, length = (nearby_groups(sample.runs[name], 0.05) for name in ("params", "tokens"))
    best = np.full((size.max() + 1, length.max() + 1), np.inf)
    np.minimum.at(best, (size, length), sample.loss)
    best = np.minimum.accumulate(np.minimum.accumulate(best, axis=0), axis=1)
    worse = (sample.epochs == 1) & (sample.loss > _WORSE_THAN_A_LESSER_RUN * best[size, length])
    return [(worse, messages.audit_diverged())]


def _checkpoint_warnings(runs: pd.DataFrame, others: Sequence[str]) -> list[Diagnostic]:
    sample = sample_of(runs, "total", others)
    shared = np.bincount(sample.trunks)[sample.trunks] > 1
    if not shared.any():
        return []
    return [messages.evenly_spaced_checkpoints(runs["row"][shared].tolist())]


def _seed_noise(runs: pd.DataFrame, others: Sequence[str]) -> float | None:
    cells = _cells(runs, "lr", "batch_tokens", "tokens", *others)
    log_loss = np.log(runs["loss"].to_numpy())
    offsets = log_loss - (np.bincount(cells, log_loss) / np.bincount(cells))[cells]
    spare = len(runs) - cells.max() - 1
    noise = float(np.sqrt(offsets @ offsets / spare)) if spare else 0.0
    return noise if noise > 1e-9 else None
