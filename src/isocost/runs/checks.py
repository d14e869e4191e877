"""What would bend a fit with no sign of it: wrong units, and losses measured on different data.

The unit checks compare each run's final counts with what is possible, and the median run with
published sweeps.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from isocost.errors import Diagnostic
from isocost.messages import runs as messages
from isocost.runs.columns import key, last_part, loss_split, words
from isocost.runs.raw_table import Array, Arrays
from isocost.runs.run_table import (
    FILE,
    RUN_ID,
    flagged,
    group_ids,
    last_rows,
    sample_rows,
)
from isocost.shapes.shape import textbook_flops

HIGHEST_LOSS = 15
"""An untrained model scores the logarithm of its vocabulary: 13.8 for a million entries."""
ANOTHER_UNIT = 100
"""Stated FLOPs that are this many times away from 6ND are in another unit."""

_NON_NEGATIVE = ("params", "tokens", "step", "flops", "lr", "batch_tokens", "unique_tokens")
_SIZES_IN_A_SWEEP = 3

# Perplexities. Bigram counts score about 6.5, so a run of this size and length is below it.
_BIGRAM_LOSS, _LONG_RUN_PARAMS, _LONG_RUN_TOKENS = 6.5, 1e7, 1e9
_SOUND_LOSS = 5
# The share of a file's runs that may have diverged, with a sound run among them and without.
_DIVERGED_SHARE_IF_SOUND, _DIVERGED_SHARE = 1 / 2, 1 / 5
_STOPPED_EARLY = 1.5
"""A loss this many times the median is that of a run which stopped after a few steps."""

# Any one run.
_FEWEST_PARAMS, _MOST_PARAMS = 500, 1e14
_FEWEST_TOKENS, _MOST_TOKENS = 100, 1e17
_TOY_PARAMS, _MOST_TOKENS_PER_TOY_PARAM = 1e5, 1e5
_FEWEST_PARAMS_PER_SQUARED_WIDTH = 0.1
"""In each layer, where 12 is usual."""
_TOO_FEW_TOKENS = ((1e7, 1e-4), (1e6, 1e-3))
"""Pairs of tokens and tokens a parameter. No trained run is below both of a pair."""
_SMALLEST_BATCH_TOKENS, _SMALLEST_BATCH_BEYOND_SEQUENCES = 256, 65_536

# The median run of a sweep. Published ones have 1.7 tokens a parameter and more.
_FEWEST_TOKENS_PER_PARAM, _MOST_TOKENS_PER_PARAM = 0.05, 5000
_TINY_SWEEP_PARAMS = 5e6
_SHORT_SWEEP_TOKENS, _LOWEST_LOSS_OF_A_SHORT_SWEEP = 3e8, 4.5

# A run beside that median.
_TOO_SHORT_FOR_ITS_LOSS = ((10, 1), (100, 1.25))
"""With so many times fewer tokens, the loss cannot be under this multiple of the median."""
_TIMES_TOO_SMALL = 10
_UNDERTRAINED_TOKENS_PER_PARAM = 0.5

# Headers that say what a loss was measured on.
_SYNONYMS = {
    word: meaning
    for meaning, spellings in {
        "data": "data dataset datasets corpus corpora mix datamix blend domain language lang",
        "tokenizer": "tokenizer tokeniser tokenization encoding vocab vocabulary",
        "split": "split subset metric",
        "eval": "eval evaluation val valid validation evalset valset",
        "": "name names id path paths or dir file files version type config cfg args hf used "
        "train training pretrain pretraining set source mixture model",
    }.items()
    for word in spellings.split()
}
_MAY_NAME_A_SPLIT = re.compile(r"(loss)?(tags?|key|phase|mode|stage|set|kind|type|on|partition)")
_LOOSE = "label"
_MAY_BE_AMOUNTS = ("data", "dataset", "subset", "corpus", "metric", "encoding", "tokenization")
"""With numbers in them, these are sizes or timings."""
_A_COUNT = re.compile(r"[\d.,_ ]+(e[+-]?\d+)? ?[kmbt]?", re.IGNORECASE)
# A vocabulary is padded to a multiple of 64 to 1,024, as GPT-2's is from 50,257 to 51,200.
_MOST_PADDING, _MOST_PADDING_SHARE = 128, 0.02


# Units


class _Check(NamedTuple):
    failing: Array
    """A flag for each row."""
    column: str
    cause: Callable[[], Diagnostic]


def positive(values: Array) -> Array:
    return np.where(values > 0, values, np.nan)


def refuse_impossible(arrays: Arrays, sources: Sequence[str], stated: Collection[str] = ()) -> None:
    """`stated` are the columns whose unit the user gave, and which are therefore trusted."""
    for name in _NON_NEGATIVE:
        if name in arrays:
            _enforce(_Check(arrays[name] < 0, name, messages.negative_values), arrays, sources)
    ends = last_rows(arrays[RUN_ID])
    finals = {name: values[ends] for name, values in arrays.items()}
    if "loss" in arrays and "loss" not in stated:
        best = finals | {"loss": np.fmin.reduceat(arrays["loss"], np.append(0, ends[:-1] + 1))}
        _enforce(_perplexity_check(best), best, sources)
    for check in chain(_run_checks(finals), _sweep_checks(finals)):
        if check.column not in stated:
            _enforce(check, finals, sources)


def _enforce(check: _Check, rows: Arrays, sources: Sequence[str]) -> None:
    failing, name, cause = check
    if not failing.any():
        return
    first = failing.argmax()
    file = rows[FILE][first]
    numbers = (
        None if failing.all() else np.sort(rows["row"][failing & (rows[FILE] == file)]).tolist()
    )
    value, row = float(rows[name][first]), int(rows["row"][first])
    raise messages.implausible_values(sources[file], numbers, name, value, row, cause())


def _perplexity_check(best: Arrays) -> _Check:
    """A few runs may diverge, but a file's runs are not mostly worse than untrained."""
    known = np.isfinite(best["loss"])
    known &= ~flagged(best, "diverged", True) & ~flagged(best, "finished", False)
    loss, files = np.where(known, best["loss"], np.nan), best[FILE]
    count, high = np.bincount(files, known), np.bincount(files, loss > HIGHEST_LOSS)
    lowest = np.full(len(count), np.inf)
    np.fmin.at(lowest, files, loss)
    is_long = known & (best.get("tokens", 0) >= _LONG_RUN_TOKENS)
    is_long &= best.get("params", np.inf) >= _LONG_RUN_PARAMS
    is_poor = (np.bincount(files, is_long) > 0) & (lowest > _BIGRAM_LOSS)
    # Most of a sweep of learning rates may diverge, but its best run is sound.
    share_if_sound = 1 if "lr" in best else _DIVERGED_SHARE_IF_SOUND
    is_high = high > count * np.where(lowest > _SOUND_LOSS, _DIVERGED_SHARE, share_if_sound)
    wrong_files = (is_high | is_poor) & (count >= _SIZES_IN_A_SWEEP)
    return _Check(known & wrong_files[files], "loss", messages.loss_looks_like_perplexity)


def _positive_columns(finals: Arrays, *names: str) -> list[Array]:
    blank = np.full(len(finals["row"]), np.nan)
    return [positive(finals.get(name, blank)) for name in names]


def _run_checks(finals: Arrays) -> Iterator[_Check]:
    """Counts that no single run can have."""
    params, tokens, flops = _positive_columns(finals, "params", "tokens", "flops")
    width, layers = _positive_columns(finals, "width", "layers")

    is_odd = (tokens > _MOST_TOKENS_PER_TOY_PARAM * params) | (params % 1 > 0)
    too_few = (params < _FEWEST_PARAMS) | ((params < _TOY_PARAMS) & is_odd)
    yield _Check(too_few, "params", partial(messages.counts_in_millions, "params"))
    too_few = params < _FEWEST_PARAMS_PER_SQUARED_WIDTH * layers * width**2
    yield _Check(too_few, "params", messages.too_few_params_for_shape)

    too_few = tokens < _FEWEST_TOKENS
    for in_all, per_param in _TOO_FEW_TOKENS:
        too_few |= tokens < np.minimum(in_all, per_param * params)
    if "step" in finals:
        too_few &= ~(tokens >= _SMALLEST_BATCH_TOKENS * finals["step"])
    too_few &= _are_trained(finals)
    yield _Check(too_few, "tokens", partial(messages.counts_in_millions, "tokens"))

    yield _Check(params > _MOST_PARAMS, "params", partial(messages.counts_too_large, "params"))
    yield _Check(tokens > _MOST_TOKENS, "tokens", partial(messages.counts_too_large, "tokens"))
    ratio = flops / textbook_flops(params, tokens)
    is_far = (ratio > ANOTHER_UNIT) | (ratio < 1 / ANOTHER_UNIT)
    yield _Check(is_far, "flops", partial(messages.flops_in_another_unit, ANOTHER_UNIT))


def _sweep_checks(finals: Arrays) -> Iterator[_Check]:
    """Counts in thousands, which are possible for one run but not beside the rest of a sweep."""
    params, tokens, flops = _positive_columns(finals, "params", "tokens", "flops")
    known = _are_trained(finals) & np.isfinite(params * tokens)
    if len(np.unique(params[known])) < _SIZES_IN_A_SWEEP:
        return
    loss = finals.get("loss", np.full(len(params), np.nan))
    median_params, median_tokens, median_ratio, median_loss = (
        np.median(values[known]) for values in (params, tokens, tokens / params, loss)
    )
    wrong_params = partial(messages.counts_in_thousands, "params")
    wrong_tokens = partial(messages.counts_in_thousands, "tokens")
    # Stated FLOPs vouch for both counts, and a large batch for the tokens.
    unconfirmed = known & np.isnan(flops)
    unconfirmed_tokens = unconfirmed.copy()
    if "step" in finals:
        unconfirmed_tokens &= ~(tokens >= _SMALLEST_BATCH_BEYOND_SEQUENCES * finals["step"])

    is_tiny = median_params < _TINY_SWEEP_PARAMS and median_tokens > _LONG_RUN_TOKENS
    if is_tiny and median_ratio > _MOST_TOKENS_PER_PARAM:
        yield _Check(known, "params", wrong_params)
    if median_ratio < _FEWEST_TOKENS_PER_PARAM:
        yield _Check(known, "tokens", wrong_tokens)
    is_short = median_params >= _LONG_RUN_PARAMS and median_tokens < _SHORT_SWEEP_TOKENS
    if is_short and median_ratio < 1 and median_loss < _LOWEST_LOSS_OF_A_SHORT_SWEEP:
        yield _Check(unconfirmed_tokens, "tokens", wrong_tokens)

    # Far less data or size than the other runs cannot give as low a loss.
    too_short = np.zeros(len(loss), bool)
    for times_fewer, multiple in _TOO_SHORT_FOR_ITS_LOSS:
        too_short |= (tokens < median_tokens / times_fewer) & (loss < multiple * median_loss)
    too_short &= tokens < _UNDERTRAINED_TOKENS_PER_PARAM * params
    yield _Check(unconfirmed_tokens & too_short, "tokens", wrong_tokens)
    too_small = (params < median_params / _TIMES_TOO_SMALL) & (loss < median_loss)
    too_small &= tokens > _MOST_TOKENS_PER_PARAM * params
    yield _Check(unconfirmed & too_small, "params", wrong_params)


def _are_trained(finals: Arrays) -> Array:
    """A run that stopped after a few steps has few tokens too, but its loss shows it."""
    if "loss" not in finals:
        return np.ones(len(finals["row"]), bool)
    losses = finals["loss"][np.isfinite(finals["loss"])]
    highest = _STOPPED_EARLY * np.median(losses) if len(losses) else 0
    return (finals["loss"] < highest) & ~flagged(finals, "finished", False)


# What the losses were measured on


@dataclass(frozen=True)
class Basis:
    """A column that tells what each row's loss was measured on."""

    subject: str
    header: str
    source: str
    values: Collection[tuple[object, object]]
    """The distinct pairs of a group that is fitted alone and a value."""


def basis_subject(header: str) -> str | None:
    """`data` for `dataset` or `config.corpus_name`, `eval data` for `val_dataset`, and so on."""
    spelt = words(header)
    last = words(last_part(header))
    if _MAY_NAME_A_SPLIT.fullmatch("".join(spelt)):
        return _LOOSE
    if last == ("encoding",) and "tokenizer" not in spelt:
        return "tokenizer" if spelt == last else None
    for part in (spelt, last):
        if all(word in _SYNONYMS for word in part):
            meanings = {_SYNONYMS[word] for word in part} - {""}
            is_a_set = "set" in part or key(header).endswith("set")
            if meanings - {"eval"} or (is_a_set and len(key(header)) > len("set")):
                return " ".join(sorted(meanings | {"data"} if meanings <= {"eval"} else meanings))
    return None


def find_bases(
    arrays: Arrays, columns: Mapping[str, Array], groups: Sequence[Array], source: str
) -> list[Basis]:
    """`columns` are by header. Each value of `groups` is fitted alone."""
    bases = []
    measured = ~np.isnan(arrays["loss"]) if columns else False
    for header, values in columns.items():
        subject = "vocab" if values.dtype == float else basis_subject(header) or "split"
        rows = np.flatnonzero(measured & ~pd.isna(values))
        if not len(rows) or _describes_tasks(arrays, values):
            continue
        ids = group_ids(len(rows), [each[rows] for each in (values, *groups)])
        samples = rows[sample_rows(ids)]
        pairs = [(tuple(each[row] for each in groups), values[row]) for row in samples]
        is_amount = words(header)[-1] in _MAY_BE_AMOUNTS
        if not (is_amount and all(_A_COUNT.fullmatch(str(value)) for _, value in pairs)):
            bases.append(Basis(subject, header, source, pairs))
    return bases


def _describes_tasks(arrays: Arrays, values: Array) -> bool:
    """In a table of tasks, `dataset` or `split` may be that of each benchmark."""
    if "task" not in arrays:
        return False
    tasks = group_ids(len(values), [arrays["task"]])
    return bool(tasks.max() > 0 and group_ids(len(values), [tasks, values]).max() == tasks.max())


def refuse_mixed_bases(bases: Sequence[Basis]) -> None:
    seen: dict[tuple[str, object], dict[object, tuple[object, Basis]]] = defaultdict(dict)
    for basis in bases:
        for group, value in basis.values:
            if (meaning := _meaning(basis.subject, value)) is not None:
                seen[basis.subject, group].setdefault(meaning, (value, basis))
    for (subject, _), found in seen.items():
        if len(found) < 2 or (subject == "vocab" and _differ_by_padding(list(found))):
            continue
        shown = [f"{it:.0f}" if isinstance(it, float) else str(it) for it, _ in found.values()]
        header = next(iter(found.values()))[1].header
        sources = dict.fromkeys(basis.source for _, basis in found.values())
        raise messages.losses_on_different_data(list(sources), header, shown)


def _meaning(subject: str, value: object) -> object:
    """One spelling for `Val` and `validation`. A loose label counts only if it names a split."""
    if isinstance(value, float):
        return value
    spelt = key(str(value))
    if subject == _LOOSE:
        plain = all(word == "loss" or loss_split(word) for word in words(str(value)))
        return loss_split(str(value)) if plain else None
    return loss_split(spelt) if spelt != "test" and loss_split(spelt) else spelt or None


def _differ_by_padding(sizes: Sequence[object]) -> bool:
    smallest, largest = np.sort(np.array(sizes, float))[[0, -1]]
    return bool(largest - smallest <= max(_MOST_PADDING, _MOST_PADDING_SHARE * smallest))
