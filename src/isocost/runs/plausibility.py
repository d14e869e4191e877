"""Counts in the wrong unit, which would bend a fit without any sign of it."""

from collections.abc import Iterator, Sequence

import numpy as np

from isocost.errors import InputError
from isocost.runs.columns import listed
from isocost.runs.curves import FILE, RUN_ID
from isocost.runs.run_table import last_rows
from isocost.runs.sheet import Array, Arrays

FLOPS_PER_PARAM_TOKEN = 6
_ROWS_NAMED = 12
_SMALLEST_BATCH = 256
_SIZES_IN_A_SWEEP = 3
_IN_FULL = "Write the full count or a suffix, as in 125M, or name the unit in the header"
_PARAMS_FIX = f'{_IN_FULL}: "params (M)".'
_TOKENS_FIX = f'{_IN_FULL}: "tokens (B)".'

Check = tuple[Array, str, str]
"""Which rows fail, the column at fault, and what is wrong with it."""


def positive(values: Array) -> Array:
    return np.where(values > 0, values, np.nan)


def refuse_impossible(arrays: Arrays, sources: Sequence[str]) -> None:
    for name in ("params", "tokens", "step", "flops", "lr", "batch_tokens", "unique_tokens"):
        if name in arrays:
            _refuse((arrays[name] < 0, name, "cannot be negative. Correct it."), arrays, sources)
    ends = last_rows(arrays[RUN_ID])
    finals = {name: values[ends] for name, values in arrays.items()}
    for check in _checks(finals):
        _refuse(check, finals, sources)


def _refuse(check: Check, rows: Arrays, sources: Sequence[str]) -> None:
    wrong, name, problem = check
    if not wrong.any():
        return
    first = wrong.argmax()
    numbers = np.sort(rows["row"][wrong & (rows[FILE] == rows[FILE][first])])
    where = f"row{'s' * (len(numbers) > 1)} {listed(map(str, numbers), _ROWS_NAMED)}"
    raise InputError(
        f"In {sources[rows[FILE][first]]}, {'every run' if wrong.all() else where}: {name} "
        f"(such as {rows[name][first]:g} in row {rows['row'][first]}) {problem}"
    )


def _checks(finals: Arrays) -> Iterator[Check]:
    params, tokens, flops, width, layers = (
        positive(finals.get(name, np.full(len(finals["row"]), np.nan)))
        for name in ("params", "tokens", "flops", "width", "layers")
    )
    too_few = (params < 500) | ((params < 1e5) & ((tokens > 1e5 * params) | (params % 1 > 0)))
    yield too_few, "params", f"look like millions or billions. {_PARAMS_FIX}"
    too_few = params < 0.1 * layers * width**2
    yield too_few, "params", f"are far too few for the width and layers. {_PARAMS_FIX}"
    too_few = (tokens < 100) | (tokens < np.minimum(1e7, 1e-4 * params))
    too_few |= tokens < np.minimum(1e6, 1e-3 * params)
    if "step" in finals:
        too_few &= ~(tokens >= _SMALLEST_BATCH * finals["step"])
    trained = _are_trained(finals)
    yield too_few & trained, "tokens", f"look like millions, billions or steps. {_TOKENS_FIX}"
    yield params > 1e14, "params", "are past any model's size. Check the column."
    yield tokens > 1e17, "tokens", "are past any corpus's size. Check the column."
    ratio = flops / (FLOPS_PER_PARAM_TOKEN * params * tokens)
    yield (
        (ratio > 100) | (ratio < 0.01),
        "flops",
        "are over 100 times away from 6 × params × tokens, so one of the three is in another "
        "unit. Correct it, or leave FLOPs out with --column flops=.",
    )
    # A thousandfold error is possible for one run, but not for the middle of a sweep.
    known = trained & np.isfinite(params * tokens)
    if len(np.unique(params[known])) >= _SIZES_IN_A_SWEEP:
        size, length, per_param = (np.median(it[known]) for it in (params, tokens, tokens / params))
        if size < 5e6 and length > 1e9 and per_param > 5000:
            yield known, "params", f"look like thousands. {_PARAMS_FIX}"
        if per_param < 0.05:
            yield known, "tokens", f"look like thousands or sequences. {_TOKENS_FIX}"


def _are_trained(finals: Arrays) -> Array:
    """A run that stopped after a few steps has few tokens too, but its loss shows it."""
    if "loss" not in finals:
        return np.ones(len(finals["row"]), bool)
    losses = finals["loss"][np.isfinite(finals["loss"])]
    trained = finals["loss"] < (1.5 * np.median(losses) if len(losses) else 0)
    return trained & np.not_equal(finals["finished"], False) if "finished" in finals else trained
