"""Which tokens each step sees: a function of the seed and the step, and of nothing else."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from isocost.errors import InputError
from isocost.recipes.recipe import Recipe
from isocost.training.corpus import Corpus, Shard, padded_vocab
from isocost.units import format_count

Indices = NDArray[np.int64]

_POSITIONS_AT_ONCE = 8192
_FEISTEL_ROUNDS = 6


def shuffled(positions: Indices, count: int, key: Sequence[int]) -> Indices:
    """Those entries of a random permutation of `count` items, with no table of them all.

    A Feistel network permutes the next power of four, and is applied again to whatever lands
    past `count`.
    """
    half_bits = np.uint64(max(1, ((count - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    round_keys = np.random.SeedSequence(key).generate_state(_FEISTEL_ROUNDS, np.uint64)
    items = positions.astype(np.uint64)
    outside = np.ones(len(items), bool)
    while outside.any():
        left, right = items[outside] >> half_bits, items[outside] & mask
        for round_key in round_keys:
            mixed = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        items[outside] = (left << half_bits) | right
        outside = items >= count
    return items.astype(np.int64)


class Windows:
    """Shards cut into rows of context + 1 tokens, in which each token is a target once."""

    def __init__(self, shards: Sequence[Shard], context: int, vocab: int) -> None:
        self._shards, self._context, self._vocab = shards, context, vocab
        self._firsts = np.cumsum([0, *((len(shard) - 1) // context for shard in shards)])
        self.count = int(self._firsts[-1])

    def read(self, indices: Indices) -> Indices:
        shards = np.searchsorted(self._firsts, indices, side="right") - 1
        starts = (indices - self._firsts[shards]) * self._context
        rows = np.empty((len(indices), self._context + 1), np.int64)
        for row, (shard, start) in enumerate(zip(shards.tolist(), starts.tolist(), strict=True)):
            rows[row] = self._shards[shard][start : start + self._context + 1]
        if (largest := rows.max(initial=0)) >= self._vocab:
            raise InputError(
                f"The corpus holds token {largest}, past a vocabulary of {self._vocab}. "
                "Raise shape.vocab."
            )
        return rows


class Batches:
    """No window comes twice until all have come once, and each pass has a new order."""

    def __init__(self, corpus: Corpus, recipe: Recipe) -> None:
        self._recipe = recipe
        data, vocab = recipe.data, recipe.shape.vocab
        if padded_vocab(vocab) < corpus.vocab:
            raise InputError(
                f"shape.vocab is {vocab:,}, and the corpus needs {corpus.vocab:,}. Raise it, or "
                "leave it out."
            )
        self._train = Windows(corpus.train, data.context, vocab)
        self._held_out = Windows(corpus.validation, data.context, vocab)
        wanted = (data.unique_tokens or corpus.train_tokens) // data.context
        self._usable = min(self._train.count, wanted)
        if not (self._usable and self._held_out.count):
            raise InputError(
                f"A context of {data.context:,} needs more than the corpus's "
                f"{format_count(data.unique_tokens or corpus.train_tokens)} training and "
                f"{format_count(corpus.validation_tokens)} held-out tokens. Lower data.context, "
                "or give more text."
            )
        self.unique_tokens = self._usable * data.context
        self._block = lru_cache(maxsize=2)(self._order_block)

    def _order_block(self, block: int) -> Indices:
        positions = np.arange(block * _POSITIONS_AT_ONCE, (block + 1) * _POSITIONS_AT_ONCE)
        passes, order = np.divmod(positions, self._usable)
        for number in np.unique(passes).tolist():
            within = passes == number
            order[within] = shuffled(order[within], self._usable, (self._recipe.seed, number))
        # A cap keeps a fair sample of the corpus, the same one under every seed.
        return shuffled(order, self._train.count, (0,))

    def training(self, step: int, replica: int = 0, replicas: int = 1) -> Indices:
        """One replica's rows of the batch for `step`, counted from 0."""
        share = self._recipe.batch.sequences // replicas
        first = step * self._recipe.batch.sequences + replica * share
        first_block, offset = divmod(first, _POSITIONS_AT_ONCE)
        blocks = range(first_block, (first + share - 1) // _POSITIONS_AT_ONCE + 1)
        order = np.concatenate([self._block(block) for block in blocks])
        return self._train.read(order[offset : offset + share])

    def validation(self) -> Indices:
        """The same rows every time, spread evenly over the held-out text."""
        data = self._recipe.data
        count = min(self._held_out.count, max(1, data.validation_tokens // data.context))
        return self._held_out.read(np.arange(count) * self._held_out.count // count)
