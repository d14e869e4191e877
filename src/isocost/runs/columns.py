"""The columns of a table of runs, and which header names each, in any spelling or unit.

A header is reduced to its words, with and without a prefix such as `config.` and a unit such as
`(M)`. Each column takes the header that ranks best among its name, aliases and patterns.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, lru_cache

from isocost.messages import runs as messages
from isocost.messages.runs import ColumnError
from isocost.runs.raw_table import Kind

_WORD = re.compile(r"[^\W_]+|%")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")
_REMARK = re.compile(r"(.+?)\s*[(\[]([^()\[\]]*)[)\]]")
_UNITS = {
    **dict.fromkeys(("k", "thousand", "thousands"), 1e3),
    **dict.fromkeys(("m", "mn", "mio", "million", "millions"), 1e6),
    **dict.fromkeys(("b", "g", "bn", "billion", "billions"), 1e9),
    **dict.fromkeys(("t", "trillion", "trillions"), 1e12),
    **{f"{times}1e{power}": 10.0**power for times in ("", "x") for power in range(3, 25)},
    **dict.fromkeys(("%", "pct", "percent"), 0.01),
}
_FLOP_UNITS = {
    prefix + flops: unit
    for prefix, unit in {"g": 1e9, "t": 1e12, "p": 1e15, "e": 1e18}.items()
    for flops in ("flop", "flops")
}
_HARMLESS_REMARKS = re.compile(r"\d+|[ndcl]|total|count|tokens|nats|peak|gb|flops?")
_ABOUT_EVALUATION = re.compile("eval|val|test")
"""`eval/tokens` are not the tokens of training."""
_SHORTEST_PART = 2
_MOST_RIVALS = 8
_ROW_COUNTER = "_step"
"""Weights & Biases counts its rows under this name, unless the trainer passes it a step."""
# Ranks of a header for a column. The lowest wins.
_PREFERRED_RANK, _NAME_RANK, _ALIAS_RANK = 0, 1, 2
_ROW_COUNTER_RANK, _FALLBACK_RANK, _PREFIX_PENALTY = 50, 60, 100


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind = "number"
    aliases: Sequence[str] = ()
    required: bool = False
    """The table must have it. Its cells may still be blank."""
    preferred: Sequence[str] = ()
    """Headers that say more than `name` does, and so win over it."""
    pattern: str | None = None
    """Further aliases, as a regular expression over the header's words joined by `_`."""
    fallback: str | None = None
    """A pattern for headers that are taken only for want of a better one."""
    with_unit: Sequence[str] = ()
    """Aliases that count only beside a unit, as in `Active (B)`."""

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def _ranks(self) -> dict[str, int]:
        # Two names for a number are a conflict. Of two labels, the earlier alias will do.
        step = 1 if self.kind == "text" else 0
        ranks = {key(it): _ALIAS_RANK + place * step for place, it in enumerate(self.aliases)}
        ranks[key(self.name)] = _NAME_RANK
        return ranks | dict.fromkeys(map(key, self.preferred), _PREFERRED_RANK)

    def rank(self, spelling: str, unit: float = 1) -> int | None:
        """How well words joined by `_` name this column. Lower is better."""
        rank = self._ranks.get(spelling.replace("_", ""))
        if rank is not None:
            return rank
        if self.pattern and re.fullmatch(self.pattern, spelling):
            return _ALIAS_RANK
        if unit != 1 and spelling in self.with_unit:
            return _ALIAS_RANK
        return _FALLBACK_RANK if self.fallback and re.fullmatch(self.fallback, spelling) else None


@dataclass(frozen=True)
class Match:
    header: str
    kind: Kind
    unit: float = 1
    rivals: tuple["Match", ...] = ()
    """Headers that name the column equally well. Reading checks that their cells agree."""


@lru_cache(maxsize=4096)
def words(header: str) -> tuple[str, ...]:
    spaced = _CAMEL_CASE.sub(" ", unicodedata.normalize("NFKC", header))
    return tuple(_WORD.findall(spaced.casefold()))


def key(header: str) -> str:
    return "".join(words(header))


def last_part(header: str) -> str:
    """`lr` of `config.optimizer/lr`."""
    return re.split(r"[/.]", header)[-1]


@lru_cache(maxsize=4096)
def _spellings(header: str) -> tuple[tuple[str, float, bool], ...]:
    """Each way to take a header: its words, its unit, and whether a prefix was dropped."""
    found = []
    prefix, *rest = re.split(r"[/.]", header)
    has_prefix = bool(rest) and not _ABOUT_EVALUATION.match(key(prefix))
    texts = [(rest[-1], True), (header, False)] if has_prefix else [(header, False)]
    for text, is_part in texts:
        spelt = words(text)
        if not spelt or (is_part and len(key(text)) < _SHORTEST_PART):
            continue
        found.append(("_".join(spelt), 1.0, is_part))
        remark = _REMARK.fullmatch(text[:200])
        stem = "_".join(each for each in spelt[:-1] if each != "in")
        if spelt[-1] in _UNITS and (remark or len(stem) > 2):
            found.append((stem, _UNITS[spelt[-1]], is_part))
        elif stem and spelt[-1] in _FLOP_UNITS:
            found.append((stem if remark else f"{stem}_flops", _FLOP_UNITS[spelt[-1]], is_part))
        elif remark and _HARMLESS_REMARKS.fullmatch(key(remark[2])):
            found.append(("_".join(words(remark[1])), 1.0, is_part))
    return tuple(found)


def header_words(header: str) -> list[str]:
    """Its words joined by `_`, with and without a prefix or a unit."""
    return [spelling for spelling, _, _ in _spellings(header)]


def _takes_unit(column: Column, unit: float) -> bool:
    return unit == 1 or column.kind in ("number", "count") or (column.kind == "loss" and unit < 1)


@lru_cache(maxsize=65536)
def _rank_header(column: Column, header: str) -> tuple[int, float] | None:
    """The best rank of a header for a column, with the unit that it then has."""
    fits = [
        (rank + _PREFIX_PENALTY if is_part and rank > _PREFERRED_RANK else rank, unit)
        for spelling, unit, is_part in _spellings(header)
        # `optimizer.name` is not the name of the run.
        if not (is_part and spelling in ("name", "id"))
        and _takes_unit(column, unit)
        and (rank := column.rank(spelling, unit)) is not None
    ]
    if fits and header == _ROW_COUNTER:
        return _ROW_COUNTER_RANK, 1.0
    if "/" in header:
        # `train/steps` is logged as the run goes, where `train.steps` is a setting.
        fits = [(_ROW_COUNTER_RANK - 1 if it == _FALLBACK_RANK else it, unit) for it, unit in fits]
    return min(fits, default=None)


def is_known(columns: Iterable[Column], header: str) -> bool:
    return any(_rank_header(column, header) for column in columns)


def find_header(name: str, headers: Sequence[str], source: str) -> str:
    """The header that a user typed, in any case or spacing."""
    same = [name] if name in headers else [each for each in headers if key(each) == key(name)]
    if len(same) != 1:
        near = [each for each in headers if set(words(name)) & set(words(each))]
        raise messages.no_such_header(source, name, list(near or headers))
    return same[0]


def parse_assignments(
    given: str | Sequence[str] | None, name: str, example: str
) -> list[tuple[str, str]]:
    """The two sides of each NAME=VALUE in the option `name`. A refusal shows the `example`."""
    pairs = []
    for text in [given] if isinstance(given, str) else given or ():
        left, equals, right = (part.strip() for part in text.partition("="))
        if not equals:
            raise messages.not_name_and_value(name, text, example)
        pairs.append((left, right))
    return pairs


def chosen_match(column: Column, header: str) -> Match:
    """A header that the user assigned. It keeps the unit that it states."""
    units = [unit for _, unit, _ in _spellings(header) if unit != 1 and _takes_unit(column, unit)]
    return Match(header, column.kind, units[0] if units else 1)


def match_columns(
    columns: Sequence[Column], headers: Sequence[str], source: str, taken: Mapping[str, Match]
) -> dict[str, Match]:
    """`taken`, and a header for each other column that has one."""
    matches = dict(taken)
    for column in columns:
        if column.name in matches:
            continue
        used = {match.header for match in matches.values()}
        fits = {it: fit for it in headers if it not in used and (fit := _rank_header(column, it))}
        if not fits:
            continue
        best = min(rank for rank, _ in fits.values())
        tied = [Match(it, column.kind, unit) for it, (rank, unit) in fits.items() if rank == best]
        # A count in full is more exact than one in millions.
        first, *rivals = sorted(tied, key=lambda match: match.unit != 1)
        if len(rivals) > _MOST_RIVALS:
            raise ambiguous_column(column.name, tied, source)
        matches[column.name] = replace(first, rivals=tuple(rivals))
    return matches


def ambiguous_column(name: str, candidates: Iterable[Match], source: str) -> ColumnError:
    headers = [match.header for match in candidates]
    return ColumnError(name, messages.ambiguous_headers(source, name, headers))


def match_values(matches: Mapping[str, Match]) -> tuple[list[str], list[str], list[float]]:
    """The names, headers and units, as a diagnostic takes them."""
    found = matches.values()
    return list(matches), [it.header for it in found], [it.unit for it in found]


# The columns of runs


def _among(noun: str, fillers: str) -> str:
    """A pattern for a noun amid words that do not change its meaning."""
    filler = f"(?:{'|'.join(fillers.split())})"
    return f"(?:{filler}_)*(?:{noun})(?:_{filler})*"


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_NUMBER_OF = "n num no nb number of count total"
_ACTIVE, _PARAMS = "activ(?:e|ated)", "param(?:eter)?s?"
_ACTIVE_PARAMS = _among(
    f"(?:n|num|total)?(?:{_ACTIVE}_?{_PARAMS}|{_PARAMS}_?{_ACTIVE})|(?:n|num|total)_?{_ACTIVE}",
    f"{_NUMBER_OF} model exact precise per token",
)
LOOSE_RUN_NAMES = _names("model model_name label")
"""These may name a size that was trained several times, and so need not be one run."""

SHAPE_COLUMNS = (
    Column("width", "count", _names("d_model hidden_size hidden_dim n_embd dim model_dim")),
    Column("layers", "count", _names("depth n_layer n_layers num_layers num_hidden_layers")),
    Column("ffn", "count", _names("d_ff ffn_dim ffn_size ffn_hidden_size intermediate_size")),
    Column("heads", "count", _names("n_head n_heads num_heads num_attention_heads")),
    Column("kv_heads", "count", _names("n_kv_heads num_kv_heads num_key_value_heads")),
    Column("head_dim", "count", _names("d_head head_size")),
    Column("vocab", "count", _names("vocab_size vocabulary vocabulary_size")),
    Column(
        "experts",
        "count",
        _names("num_experts num_local_experts"),
        pattern="(?:moe_)?(?:n|num|number_of)_(?:moe_|routed_)?experts",
    ),
    Column("top_k", "count", preferred=_names("num_experts_per_tok")),
    Column("qk_norm", "flag"),
    Column("gated", "flag"),
    Column("tied", "flag", _names("tie_word_embeddings tied_embeddings")),
)
EXPERT_COLUMNS = (
    Column("expert_ffn", "count", _names("moe_intermediate_size moe_ffn_hidden_size d_expert")),
    Column("shared_ffn", "count", _names("shared_expert_intermediate_size")),
    Column("dense_layers", "count", _names("first_k_dense_replace")),
)
RUN_COLUMNS = (
    Column("run", "text", (*_names("run_name name run_id experiment id"), *LOOSE_RUN_NAMES)),
    Column(
        "params",
        aliases=_names("n model_size size nparams"),
        preferred=_names("total_params params_total total_parameters"),
        pattern=_among("params?|parameters?", f"{_NUMBER_OF} model all exact precise"),
        fallback=_ACTIVE_PARAMS,
    ),
    Column("active_params", pattern=_ACTIVE_PARAMS, with_unit=_names("active activated")),
    Column(
        "tokens",
        aliases=_names("d dataset_size data_size ntokens"),
        preferred=_names("tokens_seen consumed_tokens num_input_tokens_seen"),
        pattern=_among(
            "tokens?", f"{_NUMBER_OF} seen train trained training consumed processed cumulative"
        ),
    ),
    Column(
        "step",
        aliases=_names("iter_num num_updates completed_steps"),
        preferred=_names("global_step"),
        pattern=_among(
            "step|iter|iteration",
            "train training trainer optim optimizer opt update progress current global",
        ),
        # A plural may be the length of the run, and not how far it has come.
        fallback=_among("steps?|iters|iterations", f"{_NUMBER_OF} train training global"),
    ),
    Column(
        "flops",
        aliases=_names("c compute training_compute"),
        pattern=_among("flops?", "total train training cumulative compute"),
    ),
    Column("budget", aliases=_names("compute_budget flop_budget flops_budget")),
    Column(
        "params_non_embedding",
        pattern=_among("(?:non?_?emb[a-z]*_param[a-z]*|param[a-z]*_non_?emb[a-z]*)", _NUMBER_OF),
    ),
    *SHAPE_COLUMNS,
    *EXPERT_COLUMNS,
    Column(
        "context", "count", _names("seq_len seq_length sequence_length block_size context_length")
    ),
    Column("unique_tokens"),
    Column(
        "lr",
        aliases=_names("learning_rate"),
        preferred=_names("peak_lr max_lr lr_peak peak_learning_rate learning_rate_peak"),
    ),
    Column(
        "batch_tokens",
        aliases=_names("tokens_per_step tokens_per_batch tokens_per_iter"),
        pattern="(?:global_)?batch_(?:size_)?(?:in_)?tokens",
    ),
    Column(
        "sequences",
        aliases=_names("batch_size batch"),
        preferred=_names("global_batch global_batch_size"),
    ),
    Column("optimizer", "text", _names("optimiser optimizer_name optim")),
    Column("seed", aliases=_names("random_seed")),
    Column("shape", "text", _names("shape_name")),
    Column("isocost_recipe", "text"),
    Column("diverged", "flag"),
    Column("finished", "flag"),
    Column("state", "text", _names("status")),
    Column("split", "text", _names("metric tag key eval_set val_set dataset corpus")),
    Column("task", "text", _names("benchmark task_name")),
    Column("task_loss", "loss"),
    Column("accuracy", "loss", _names("acc")),
    Column("chance", "loss", _names("random_baseline")),
)
COLUMNS = {column.name: column for column in (*RUN_COLUMNS, Column("loss", "loss"))}
PROGRESS_COLUMNS = (
    Column("schedule", "text", _names("lr_schedule lr_scheduler lr_scheduler_type lr_decay_style")),
    Column("warmup_tokens", aliases=_names("lr_warmup_tokens")),
    Column("warmup_steps", aliases=_names("warmup_iters lr_warmup_iters lr_warmup_steps")),
    Column("decay_tokens", aliases=_names("cooldown_tokens")),
    Column("final_lr_fraction", "loss", _names("min_lr_ratio min_lr_factor final_lr_ratio")),
    Column(
        "tokens_per_s", pattern="(?:(?:train|throughput)_)?tok(?:en)?s?_(?:per_)?s(?:ec(?:ond)?)?"
    ),
    # Its unit is unknown, so it only shows changes.
    Column("throughput", aliases=_names("tps wps mfu tflops tokens_per_s_per_gpu")),
    Column("seconds", aliases=_names("elapsed_seconds elapsed_s _runtime")),
    Column("timestamp", aliases=_names("wall_time")),
)
"""A running job's schedule and speed, which are read only to track it."""

# Choosing the loss

_LOSS = re.compile(r"loss(es)?$|^(ce|nll|xent|crossentropy)$")
_PERPLEXITY = frozenset(_names("ppl perplexity"))
_VALIDATION = frozenset(_names("val valid validation eval evaluation dev heldout held holdout"))
_TRAINING = frozenset(_names("train training trn"))
_PLAIN = frozenset(
    _names("loss losses final last lm ce nll xent cross entropy crossentropy nats out per token")
)
_OTHER_LOSS = frozenset(
    _names(
        "aux z scale scaler std stderr var weight weights coef coeff task"
        " downstream balancing fn max maximum grad time runtime variance"
    )
)
_BITS_PER_BYTE = re.compile(r"(?:(?<![a-z])|val|train)(?:bpb|bits?_?(?:per_?)?byte)(?![a-z])")
_OF_BITS = frozenset(_names("bpb valbpb bit bits byte"))
_OVER_STEPS = frozenset(_names("min minimum best lowest ema smooth smoothed running"))
"""A statistic of several steps' losses."""


class _LossKind(IntEnum):
    """In order of preference. A qualified loss has other words, such as a dataset's name."""

    VALIDATION = 0
    QUALIFIED_VALIDATION = 1
    UNLABELLED = 2
    VALIDATION_BITS = 3
    TRAINING_OR_QUALIFIED = 4
    UNLABELLED_BITS = 5
    QUALIFIED_TRAINING = 6
    OTHER_BITS = 7


def is_bits_per_byte(header: str) -> bool:
    return bool(_BITS_PER_BYTE.search("_".join(words(header))))


def _is_loss(header: str) -> bool:
    spelt = words(header)
    if any(map(_LOSS.search, spelt)) or spelt == ("l",):
        return True
    return "cross_entropy" in "_".join(spelt) or is_bits_per_byte(header)


def is_perplexity(header: str) -> bool:
    return bool(_PERPLEXITY.intersection(words(header)))


@lru_cache(maxsize=4096)
def is_run_header(header: str) -> bool:
    return _is_loss(header) or is_known(RUN_COLUMNS, header)


def _loss_words(header: str) -> set[str]:
    """With `valloss` as two words, and without the number of a repeated header."""
    spelt = words(re.sub(r" \(\d+\)$", "", header))
    return {part for word in spelt for part in re.split("(loss)$", word) if part}


def loss_split(header: str) -> str | None:
    """`validation` or `training`, where the header says."""
    spelt = _loss_words(header)
    # torchtitan's training loss is `loss_metrics/global_avg_loss`.
    if (spelt & _TRAINING or {"global", "avg"} <= spelt) and not spelt & _VALIDATION:
        return "training"
    return "validation" if spelt & (_VALIDATION | {"test"}) else None


def loss_candidates(headers: Sequence[str]) -> list[str]:
    losses = [
        header
        for header in headers
        if _is_loss(header) and not is_perplexity(header) and not _OTHER_LOSS & _loss_words(header)
    ]
    # Hugging Face's Trainer closes with `train_runtime` and `train_loss`, the mean over the run.
    closing = {
        it.removesuffix("runtime") + "loss" for it in headers if it.endswith("train_runtime")
    }
    return [header for header in losses if header not in {*closing, "train/train_loss"}]


def _preference(header: str) -> tuple[_LossKind, bool]:
    """Lower is better."""
    spelt, split = _loss_words(header), loss_split(header)
    # Lightning logs both: a training epoch's loss is a mean over steps, a validation step a batch.
    is_partial = "step" in spelt if split == "validation" else "epoch" in spelt
    return _kind_of_loss(header), is_partial or bool(spelt & _OVER_STEPS)


def _kind_of_loss(header: str) -> _LossKind:
    is_plain = _loss_words(header) <= _PLAIN | _VALIDATION | _TRAINING | _OF_BITS
    split = loss_split(header)
    if is_bits_per_byte(header):
        if not is_plain or split == "training":
            return _LossKind.OTHER_BITS
        return _LossKind.VALIDATION_BITS if split == "validation" else _LossKind.UNLABELLED_BITS
    if split == "validation":
        return _LossKind.VALIDATION if is_plain else _LossKind.QUALIFIED_VALIDATION
    if split is None:
        return _LossKind.UNLABELLED if is_plain else _LossKind.TRAINING_OR_QUALIFIED
    return _LossKind.TRAINING_OR_QUALIFIED if is_plain else _LossKind.QUALIFIED_TRAINING


def choose_loss(
    headers: Sequence[str], source: str, fullest: Callable[[list[str]], str | None] | None = None
) -> str:
    """Validation loss before a plain `loss`, and that before training loss.

    A tie is refused, unless `fullest` finds a column among the tied that the others repeat.
    """
    candidates = loss_candidates(headers)
    if not candidates:
        if perplexities := list(filter(is_perplexity, headers)):
            raise messages.only_perplexity_columns(source, perplexities)
        raise messages.no_loss_column(source, list(headers))
    best = min(map(_preference, candidates))
    chosen, *rivals = (header for header in candidates if _preference(header) == best)
    if rivals and fullest and (agreed := fullest([chosen, *rivals])):
        return agreed
    if rivals:
        raise messages.several_loss_columns(source, candidates, chosen)
    return chosen
