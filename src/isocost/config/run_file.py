"""Run configs as TOML files: their keys, and the presets that a file can start from."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import tomli_w

from isocost.config.defaults import check_trainer_supports
from isocost.config.run_config import (
    AUTO,
    DEFAULT_CORPUS,
    Mup,
    Optimizer,
    Records,
    Routing,
    RunConfig,
    Schedule,
    merged,
)
from isocost.errors import InputError
from isocost.files import FilePath, read_settings, validate
from isocost.messages import config as messages
from isocost.messages import unknown_name

FORMAT_VERSION = 1

FIELD_OF_KEY = {
    "name": "name",
    "shape_name": "shape_name",
    "tokens": "phase.tokens",
    "seed": "seed",
    "shape": "shape",
    "rope_theta": "rope_theta",
    "norm_eps": "norm_eps",
    "data.corpus": "data.corpus",
    "data.context": "phase.context",
    "data.unique_tokens": "data.unique_tokens",
    "data.validation_tokens": "data.validation_tokens",
    "batch.sequences": "phase.global_batch",
    "batch.micro_sequences": "parallelism.micro_batch",
    "optimizer": "optimizer",
    "schedule": "phase.schedule",
    "mup": "mup",
    "routing": "routing",
    "parallel.sharding": "parallelism.sharding",
    "parallel.tensor": "parallelism.tp",
    "parallel.pipeline": "parallelism.pp",
    "parallel.expert": "parallelism.ep",
    "engine.device": "runtime.device",
    "engine.precision": "runtime.precision",
    "engine.compile": "runtime.compiled",
    "engine.cuda_graphs": "runtime.cuda_graphs",
    "engine.recompute": "parallelism.recompute",
    "records": "records",
}
"""Every key of a run file, in the order written, with its field of `RunConfig`."""

TOP_LEVEL_KEYS = tuple(dict.fromkeys(key.partition(".")[0] for key in FIELD_OF_KEY))

_WHOLE_TABLES = {
    "optimizer": Optimizer,
    "schedule": Schedule,
    "mup": Mup,
    "routing": Routing,
    "records": Records,
}
"""Their keys are the fields' own names."""
_KNOWN_KEYS = [
    *FIELD_OF_KEY,
    *(f"{table}.{item.name}" for table, kind in _WHOLE_TABLES.items() for item in fields(kind)),
]
_OF_MIXTURES = ("routing", "parallel.expert")
"""Not written for a dense model."""
_WRITTEN_AS: dict[str, dict[str, Any]] = {
    "batch.micro_sequences": {AUTO: None},
    "parallel.sharding": {"none": "ddp", "zero3": "fsdp"},
    "engine.compile": {AUTO: None},
    "engine.cuda_graphs": {AUTO: None},
    "engine.recompute": {"none": False, "full": True},
}
"""Version 1's spellings, which name a study's folders and so cannot change."""

PRESETS: dict[str, dict[str, Any]] = {
    # From manojtumu/wide-or-deep (MIT), with two faults mended: master weights are fp32, since
    # pure bf16 froze the norm gains, and no window is drawn twice until the corpus runs out.
    "wide-or-deep": {
        "tokens": 8_000_000_000,
        "shape": {"head_dim": 64, "tied": True, "qk_norm": False},
        "data": {"context": 2048, "validation_tokens": 524_288},
        "batch": {"sequences": 128, "micro_sequences": 16},
        "optimizer": {
            "name": "adamw",
            "lr": 1.12e-3,
            "betas": (0.9, 0.95),
            "eps": 1e-8,
            "weight_decay": 0.1,
            "decay_all": True,
            "clip": 1.0,
            "init_std": 0.02,
        },
        "schedule": {"kind": "cosine", "warmup": 0.02, "floor": 0.1},
        "records": {"log_every": 20, "validate_every": 500, "checkpoint_minutes": 20},
    },
}


def read_run_file(path: FilePath, vocab_of: Callable[[str], int] | None = None) -> RunConfig:
    """`vocab_of` gives a corpus's vocabulary, for a shape that leaves its own out."""
    tables = read_settings(path)
    config = make_run_config(tables, path)
    corpus = corpus_beside(path, config.data.corpus)
    shape = {"vocab": vocab_of(corpus)} if vocab_of and "vocab" not in tables["shape"] else {}
    return config.changed(data={"corpus": corpus}, shape=shape)


def corpus_beside(file: FilePath, corpus: str) -> str:
    """A relative corpus path is taken from the folder of the file that names it."""
    if corpus == DEFAULT_CORPUS:
        return corpus
    return str((Path(file).expanduser().parent / Path(corpus).expanduser()).resolve())


def make_run_config(tables: Mapping[str, Any], source: FilePath = "The config") -> RunConfig:
    """A config from the tables of a file, on top of its `preset`. Errors name `source`."""
    tables = dict(tables)
    version = tables.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise messages.run_file_version(str(source), version, FORMAT_VERSION)
    if (preset := tables.pop("preset", None)) is not None:
        if str(preset) not in PRESETS:
            raise unknown_name("preset", str(preset), list(PRESETS))
        tables = merged(PRESETS[preset], tables)

    settings: dict[str, Any] = {"phase": {}}
    for key, value in _entries(tables, str(source)):
        _put(settings, FIELD_OF_KEY[key], value)
    settings["phases"] = [settings.pop("phase")]
    config = validate(RunConfig, settings, source, name_of=_key_of)
    try:
        check_trainer_supports(config, _key_of)
    except InputError as error:
        raise messages.in_run_file(str(source), error.diagnostic) from error
    return config


def _entries(tables: Mapping[str, Any], source: str) -> Iterator[tuple[str, Any]]:
    """The values in a file, by their keys in `FIELD_OF_KEY`."""
    for name, value in tables.items():
        if name not in TOP_LEVEL_KEYS:
            raise messages.run_file_unknown_key(source, name, [*TOP_LEVEL_KEYS, *_KNOWN_KEYS])
        known = [key for key in _KNOWN_KEYS if key.startswith(f"{name}.")]
        inner = {}
        if known and isinstance(value, Mapping):
            inner = {f"{name}.{key}": each for key, each in value.items()}
        elif known and not (name == "mup" and value is None):
            raise messages.run_file_needs_table(source, name)
        if unknown := inner.keys() - set(known):
            raise messages.run_file_unknown_key(source, min(unknown), known)
        if name in FIELD_OF_KEY:
            yield name, value
        else:
            yield from inner.items()


def _put(tables: dict[str, Any], path: str, value: Any) -> None:
    table, _, name = path.rpartition(".")
    (tables.setdefault(table, {}) if table else tables)[name] = value


def _key_of(path: str) -> str:
    """What a file calls a field: `phases.0.schedule.kind` is `schedule.kind`."""
    path = path.replace("phases.0.", "phase.")
    for key, field in FIELD_OF_KEY.items():
        if f"{path}.".startswith(f"{field}."):
            return key + path.removeprefix(field)
    return path


def run_file_tables(config: RunConfig) -> dict[str, Any]:
    """What `make_run_config` reads back, with None for each setting that is left out."""
    tables: dict[str, Any] = {}
    for key, field in FIELD_OF_KEY.items():
        value = attrgetter(field)(config)
        if key == "shape":
            value = {name: size for name, size in value.to_dict().items() if name != "caveat"}
        elif is_dataclass(value) and not isinstance(value, type):
            value = asdict(value)
        else:
            value = _WRITTEN_AS.get(key, {}).get(value, value)
        if key not in _OF_MIXTURES or config.shape.experts > 1:
            _put(tables, key, value)
    return tables


def run_file_text(config: RunConfig) -> str:
    """Every setting spelled out, so that a later change of defaults cannot alter the run."""
    return tomli_w.dumps({"format_version": FORMAT_VERSION, **_given(run_file_tables(config))})


def _given(table: Mapping[str, Any]) -> dict[str, Any]:
    """TOML has no null."""
    return {
        name: _given(value) if isinstance(value, Mapping) else value
        for name, value in table.items()
        if value is not None
    }
