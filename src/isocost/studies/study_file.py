"""A study file, read and checked.

It holds the tables of a run file, less the model's size, and those that say which runs to make and
where: [ladder] or [comparison], [sweep], [machine] and [slurm].
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, Unpack

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from isocost.arguments import parse_optional, parse_quantity
from isocost.config.run_config import Count, RunConfig, merged
from isocost.config.run_file import (
    PRESETS,
    TOP_LEVEL_KEYS,
    corpus_beside,
    make_run_config,
    run_file_tables,
)
from isocost.errors import InputError
from isocost.files import FilePath, read_settings, validate
from isocost.laws.recipe import ExpertSplit
from isocost.messages import option, unknown_name
from isocost.messages import studies as messages
from isocost.shapes.models import USUAL_TOP_K
from isocost.shapes.shape import DEFAULT_VOCAB, Shape
from isocost.studies.options import StudyOptions
from isocost.training.corpus import Corpus, open_corpus

T = TypeVar("T")

FORMAT_VERSION = 2
_LADDER_COOLDOWNS = {1: 0.2, 2: 0.5}
"""The default, by version. A fifth ended over 1% behind both a half and a cosine."""

_CONFIG_KEYS = {*TOP_LEVEL_KEYS, "preset"} - {"name", "shape_name"}
_SIZED_BY_THE_STUDY = {"width", "layers", "ffn"}
_MIXTURE_SIZES = {"experts", "top_k", "expert_ffn", "shared_ffn", "dense_layers", "dense_ffn"}
_WITH_NO_PRESET = {"shape": {"qk_norm": True}}
_STAND_IN = {"tokens": 10**18, "shape": {"width": 5040 * 128, "layers": 1}}
"""Lets the shared settings be checked before any run has a size."""
_SBATCH_RESERVED = {"time", "time_min", "nodes", "ntasks", "ntasks_per_node", "array", "job_name"}
"""Options that decide a job's cost, or by which it is found again."""

_MOST_ITEMS = 200
_BETWEEN_ITEMS = re.compile(r"\s*;\s*|,\s+|(?<=[a-zA-Z]),|,(?=\d+[xX×])")
_UNCLEAR_COMMA = re.compile(r"\d,(?!\s|\d+[xX×]|\d{3}(?!\w))")


# Values as users type them


def _read_amount(value: Any) -> Any:
    return parse_quantity(value, "it") if isinstance(value, str) else value


def _read_list(value: Any) -> Any:
    if isinstance(value, str):
        if _UNCLEAR_COMMA.search(value):
            raise messages.study_list_unclear(value)
        return _BETWEEN_ITEMS.split(value.strip())
    return value if isinstance(value, list | tuple) else [value]


def _read_seeds(value: Any) -> Any:
    return list(range(1, min(value, _MOST_ITEMS + 1) + 1)) if isinstance(value, int) else value


def _read_named(value: Any) -> Any:
    return value if isinstance(value, Mapping) else {str(it): it for it in _read_list(value)}


Amount = Annotated[float, BeforeValidator(_read_amount), Field(gt=0, le=1e40)]
Several = Annotated[tuple[T, ...], BeforeValidator(_read_list), Field(max_length=_MOST_ITEMS)]
"""A list, one item, or text with commas between the items."""
Size = Annotated[str, BeforeValidator(str)]
"""WIDTHxLAYERS, WIDTHxLAYERSxFFN, or a number of parameters."""
Seeds = Annotated[
    Several[Annotated[int, Field(ge=0, lt=2**63)]],
    BeforeValidator(_read_seeds),
    Field(min_length=1),
]
"""A list of seeds, or how many."""


def normalised_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """`Tokens-Per-Param` is `tokens_per_param`."""
    plain = {re.sub(r"[\s-]+", "_", name.strip().lower()): it for name, it in table.items()}
    if len(plain) < len(table):
        raise messages.study_key_given_twice(list(table))
    return plain


# The tables


class SettingsTable(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        table = normalised_keys(table)
        if unknown := table.keys() - cls.model_fields.keys():
            raise unknown_name("setting", min(unknown), cls.model_fields)
        return table


class Cell(SettingsTable):
    """One model at one length."""

    size: Size
    tokens: Count


class FurtherRun(Cell):
    """Its attention may differ from the ladder's, as a planned model's can."""

    heads: Count | None = None
    kv_heads: Count | None = None
    head_dim: Count | None = None
    experts: Count | None = None
    """Default: a run for each of the ladder's."""

    @property
    def features(self) -> dict[str, Any]:
        return self.model_dump(exclude={"size", "tokens", "experts"}, exclude_none=True)


class Ladder(SettingsTable):
    sizes: Several[Size] = ()
    tokens: Several[Count] = ()
    tokens_per_param: Several[Amount] = ()
    flops: Several[Amount] = ()
    """IsoFLOP budgets, as 6ND."""
    tokens_per_param_range: tuple[Amount, Amount] = (1, 1000)
    """Sizes that an IsoFLOP budget would train outside this range are left out of it."""
    ratios: Several[Amount] = ()
    """Width over layers, for the sizes given as a number of parameters."""
    experts: Annotated[Several[Count], Field(min_length=1)] = (1,)
    """Each run is trained with each of these, at the same active size. 1 is the dense model."""
    top_k: Count = USUAL_TOP_K
    shared_experts: Annotated[int, Field(ge=0, le=1024)] = 0
    unique_tokens: Several[Count] = ()
    """Each run is trained on the whole corpus, and again on each of these that it would repeat."""
    seeds: Seeds | None = None
    more: Several[FurtherRun | str] = ()
    """Further runs, or tables of them such as `next` writes."""
    checks: Several[FurtherRun] = ()
    """Runs that are kept out of the fit, and compared with its forecast."""
    final: Cell | None = None
    """The run that the ladder is for. With no `sizes`, the ladder is designed from this."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        lengths = [name for name in ("tokens", "tokens_per_param", "flops") if getattr(self, name)]
        if not self.sizes and not self.final:
            raise messages.ladder_without_sizes()
        if len(lengths) > 1:
            raise messages.ladder_lengths_given_twice(lengths)
        if lengths and not self.sizes:
            raise messages.ladder_lengths_without_sizes(lengths[0])
        further = (it.experts for it in (*self.more, *self.checks) if isinstance(it, FurtherRun))
        counts = [it for it in (*self.experts, *further) if it and it > 1]
        if counts and min(counts) <= self.top_k:
            raise messages.ladder_experts_all_visited(min(counts), self.top_k)
        if not counts and (stray := self.model_fields_set & {"top_k", "shared_experts"}):
            raise messages.ladder_setting_needs_experts(min(stray))
        return self

    @property
    def expert_split(self) -> ExpertSplit:
        return ExpertSplit(top_k=self.top_k, shared_experts=self.shared_experts)


class Comparison(SettingsTable):
    shapes: Annotated[dict[str, Size], BeforeValidator(_read_named)] = Field(default_factory=dict)
    """WIDTHxLAYERS or WIDTHxLAYERSxFFN, by name or in a list."""
    block_params: Amount | None = None
    ratios: Several[Amount] = ()
    """With `block_params`: one matched shape for each of these widths over layers."""
    seeds: Seeds = (1, 2, 3)
    target_loss: Amount | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        listed = self.shapes and not self.block_params and not self.ratios
        matched = self.block_params and self.ratios and not self.shapes
        if not (listed or matched):
            raise messages.study_needs_shapes_or_ratios()
        return self


class LrSweep(SettingsTable):
    rates: Several[Amount] = ()
    """Default: three, a factor of two apart."""
    tokens: Count | None = None
    warmup_steps: Count | None = None
    size: Size | None = None
    """The model on which a ladder's learning rate is tuned."""
    each_size: bool = False
    """Tune every size of a ladder on its own, with no μP."""
    extensions: Annotated[int, Field(ge=0, le=20)] = 4
    """The most learning rates to add while the best is at an edge."""


class MachineSettings(SettingsTable):
    gpu: str | None = None
    gpu_file: str | None = None
    profile: str | None = None
    price: Amount | None = None
    gpus_per_run: Count = 1
    """Doubled for a model that would not fit in memory."""
    at_once: Count | None = None


class Slurm(SettingsTable):
    partition: str | None = None
    account: str | None = None
    minutes: Annotated[int, Field(ge=5)] = 240
    """A job's time limit. One that reaches it saves and is requeued."""
    gpus_per_node: Count | None = None
    cpus_per_gpu: Count = 4
    setup: tuple[str, ...] = ()
    """Shell lines to run first, such as `module load cuda`."""
    sbatch: dict[str, str | int | bool] = Field(default_factory=dict)
    """Further options of sbatch, by their long names."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if reserved := _SBATCH_RESERVED & normalised_keys(self.sbatch).keys():
            raise messages.sbatch_option_reserved(min(reserved))
        return self


class StudySettings(SettingsTable):
    budget: Amount | None = None
    """The most dollars that the folder may spend, over all launches."""
    ladder: Ladder | None = None
    comparison: Comparison | None = None
    sweep: LrSweep | None = None
    machine: MachineSettings = MachineSettings()
    slurm: Slurm | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.ladder is None) == (self.comparison is None):
            raise messages.study_needs_ladder_or_comparison()
        return self


# The file as a whole


@dataclass(frozen=True, kw_only=True)
class Study:
    path: Path
    settings: StudySettings
    shared: dict[str, Any]
    """The run config's tables as the file and its preset give them."""
    defaults: RunConfig
    """The same with every default filled in. Its size and length mean nothing."""
    sweep: LrSweep | None
    """None where the file fixes the learning rate."""
    corpus: Corpus | None
    """None in a dry run away from the data."""
    version: int
    """The format version whose defaults it takes."""

    @property
    def corpus_id(self) -> str:
        return self.corpus.id if self.corpus else ""

    @property
    def features(self) -> dict[str, Any]:
        """What all the shapes have in common, as arguments of `make_shape`."""
        return self.shared["shape"]

    @property
    def warms_up_by_size(self) -> bool:
        """Whether a ladder's warm-ups are left to `usual_warmup_steps`."""
        is_open = not self.gives("schedule", "warmup", "warmup_steps")
        return is_open and self.defaults.phase.schedule.kind == "wsd"

    def gives(self, table: str, *names: str) -> bool:
        """Whether the file or its preset sets any of these keys in that table."""
        return any(name in self.shared.get(table, {}) for name in names)

    def make_config(self, shape: Shape, **changes: Any) -> RunConfig:
        """The config of one run: the shared tables, then `changes`, on that shape."""
        return make_run_config(merged(self.shared, changes) | {"shape": shape}, self.path)

    def changed(self, config: RunConfig, **changes: Any) -> RunConfig:
        """With `changes` under a file's keys, and errors that name the study file."""
        return make_run_config(merged(run_file_tables(config), changes), self.path)


def _beside(file: Path, name: str | None) -> str | None:
    return name and str(file.parent / Path(name).expanduser())


def _overridden(settings: StudySettings, file: Path, options: StudyOptions) -> StudySettings:
    budget, machine = parse_optional(options.get("budget"), option("budget")), settings.machine
    changes = {
        "price": parse_optional(options.get("price"), option("price")) or machine.price,
        "gpu": options.get("gpu") or machine.gpu,
        "profile": options.get("profile") or _beside(file, machine.profile),
        "gpu_file": _beside(file, machine.gpu_file),
    }
    return settings.model_copy(
        update={"budget": budget or settings.budget, "machine": machine.model_copy(update=changes)}
    )


def _config_tables(tables: Mapping[str, Any], file: Path) -> dict[str, Any]:
    own = {
        name: normalised_keys(it) if isinstance(it, Mapping) else it
        for name, it in tables.items()
        if name in _CONFIG_KEYS
    }
    shape = own.setdefault("shape", {})
    if not isinstance(shape, dict) or _SIZED_BY_THE_STUDY & shape.keys():
        raise messages.study_shape_has_sizes(str(file))
    return own


def _check_length(settings: StudySettings, own: Mapping[str, Any], shared: Any, file: Path) -> None:
    if settings.ladder and "tokens" in own:
        raise messages.ladder_tokens_misplaced(str(file))
    if settings.comparison and "tokens" not in shared:
        raise messages.study_without_tokens(str(file))


def _corpus(name: str, *, required: bool) -> Corpus | None:
    try:
        return open_corpus(name)
    except InputError:
        if required or Path(name).exists():
            raise
        return None


def _with_cooldown(own: dict[str, Any], version: int) -> dict[str, Any]:
    """A cosine has none, and its runs' fingerprints stay the same in every version."""
    schedule = merged(PRESETS.get(str(own.get("preset")), {}), own).get("schedule", {})
    if not isinstance(schedule, Mapping) or schedule.get("kind") == "cosine":
        return own
    return merged({"schedule": {"cooldown": _LADDER_COOLDOWNS[version]}}, own)


def read_study(
    path: FilePath,
    *,
    dry_run: bool,
    started_at_version: int | None = None,
    **options: Unpack[StudyOptions],
) -> Study:
    """A study that has started keeps the defaults of that version, so that it repeats no run."""
    tables, file = normalised_keys(read_settings(path)), Path(path).expanduser()
    version = tables.pop("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise messages.study_file_version(str(path), version, FORMAT_VERSION)
    version = started_at_version or int(version)
    known = [*StudySettings.model_fields, *sorted(_CONFIG_KEYS)]
    if unknown := tables.keys() - set(known):
        raise unknown_name(f"setting in {path}:", min(unknown), known)
    settings = validate(StudySettings, {k: tables[k] for k in tables.keys() - _CONFIG_KEYS}, path)
    own = _config_tables(tables, file)
    if settings.ladder and (misplaced := _MIXTURE_SIZES & own["shape"].keys()):
        raise messages.ladder_experts_misplaced(str(file), min(misplaced))
    own = _with_cooldown(own, version) if settings.ladder else own
    stand_in = merged(own, _STAND_IN) | {"tokens": own.get("tokens", _STAND_IN["tokens"])}
    defaults = make_run_config(stand_in, path)
    shared = merged(PRESETS.get(own.pop("preset", ""), _WITH_NO_PRESET), own)
    _check_length(settings, own, shared, file)

    corpus_name = corpus_beside(file, defaults.data.corpus)
    corpus = _corpus(corpus_name, required=not dry_run)
    vocab = shared["shape"].get("vocab", corpus.vocab if corpus else DEFAULT_VOCAB)
    if corpus and vocab < corpus.vocab:
        raise messages.study_vocab_below_corpus(str(path), vocab, corpus.vocab)
    fixes_lr = "lr" in own.get("optimizer", {})
    return Study(
        path=file,
        settings=_overridden(settings, file, options),
        shared=merged(shared, {"data": {"corpus": corpus_name}, "shape": {"vocab": vocab}}),
        defaults=defaults,
        sweep=settings.sweep or (None if fixes_lr else LrSweep()),
        corpus=corpus,
        version=version,
    )
