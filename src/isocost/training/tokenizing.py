"""Text to token ids: bytes, a published tokenizer, or a BPE trained on the text."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from isocost.errors import InputError, require_extra
from isocost.files import input_file
from isocost.training.text import Piece

Tokens = NDArray[np.unsignedinteger]

BPE_SAMPLE_CHARACTERS = 50_000_000
MAX_BPE_VOCAB = 1_000_000
_END_OF_TEXT = "<|endoftext|>"
_USUAL_ENDS = (_END_OF_TEXT, "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<eos>", "</s>", "[SEP]")


class Encoder(Protocol):
    vocab: int

    def encode(self, pieces: Sequence[Piece]) -> list[Tokens]: ...

    def save(self, folder: Path) -> None: ...


def token_type(vocab: int) -> np.dtype[np.unsignedinteger]:
    return np.min_scalar_type(vocab - 1)


class ByteEncoder:
    """UTF-8 never uses the byte 255, so it can mark the end of a document."""

    vocab = 256

    def encode(self, pieces: Sequence[Piece]) -> list[Tokens]:
        encoded = (piece.text.encode() + b"\xff" * piece.ends_document for piece in pieces)
        return [np.frombuffer(each, np.uint8) for each in encoded]

    def save(self, folder: Path) -> None:
        """Bytes need no file to be decoded."""


class SubwordEncoder:
    def __init__(self, tokenizer: Any) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        # A document that mentions "<|endoftext|>" does not end there.
        tokenizer.encode_special_tokens = True
        self._tokenizer = tokenizer
        self.vocab: int = max(tokenizer.get_vocab().values()) + 1
        ends = [end for end in map(tokenizer.token_to_id, _USUAL_ENDS) if end is not None]
        self._end = ends[:1] or tokenizer.encode("\n\n", add_special_tokens=False).ids

    def encode(self, pieces: Sequence[Piece]) -> list[Tokens]:
        texts = [piece.text for piece in pieces]
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [
            np.array(each.ids + self._end * piece.ends_document, token_type(self.vocab))
            for each, piece in zip(encoded, pieces, strict=True)
        ]

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self._tokenizer.to_str(), encoding="utf-8")


def _sample(pieces: Iterable[Piece]) -> Iterator[str]:
    characters = 0
    for piece in pieces:
        yield piece.text
        characters += len(piece.text)
        if characters >= BPE_SAMPLE_CHARACTERS:
            return


def _train_bpe(pieces: Iterable[Piece], vocab: int) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if not len(alphabet) < vocab <= MAX_BPE_VOCAB:
        raise InputError(f"--vocab is {vocab}. Give {len(alphabet) + 1} to {MAX_BPE_VOCAB:,}.")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab,
        initial_alphabet=alphabet,
        special_tokens=[_END_OF_TEXT],
        show_progress=False,
    )
    tokenizer.train_from_iterator(_sample(pieces), trainer)
    return tokenizer


def _load_tokenizer(name: str) -> Any:
    from tokenizers import Tokenizer

    is_file = name.lower().endswith(".json")
    source = str(input_file(name)) if is_file else name
    try:
        return Tokenizer.from_file(source) if is_file else Tokenizer.from_pretrained(source)
    except Exception as error:  # The library raises plain exceptions.
        raise InputError(
            f"Cannot load the tokenizer {name}: {str(error).splitlines()[0]} Give bytes, bpe, a "
            "tokenizer.json, or a hub name such as openai-community/gpt2."
        ) from error


def make_encoder(name: str, pieces: Iterable[Piece], bpe_vocab: int) -> Encoder:
    """`name` is `bytes`, `bpe` (trained on the start of `pieces`), a file or a hub name."""
    if name.lower() == "bytes":
        return ByteEncoder()
    require_extra("tokenizers", extra="train", purpose=f"The tokenizer {name}")
    trained_here = name.lower() == "bpe"
    return SubwordEncoder(_train_bpe(pieces, bpe_vocab) if trained_here else _load_tokenizer(name))


def encode_and_split(
    pieces: Iterable[Piece], encoder: Encoder, held_out: float
) -> Iterator[tuple[Tokens, bool]]:
    """Each piece's tokens, and whether it is held out.

    The text itself decides, so copies of a document all fall on one side.
    """
    for batch in _batches(pieces):
        for piece, tokens in zip(batch, encoder.encode(batch), strict=True):
            yield tokens, zlib.crc32(piece.text.encode()) < held_out * 2**32


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Enough text at a time to keep the tokenizer's threads busy."""
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text) + 100
        if characters >= 2_000_000:
            yield batch
            batch, characters = [], 0
    yield batch
