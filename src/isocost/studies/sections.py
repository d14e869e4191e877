"""The tables of a study file that a run file does not have."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from isocost.errors import InputError, unknown_name
from isocost.recipes.sections import Count, Settings
from isocost.units import parse_quantity

T = TypeVar("T")

_MOST_ITEMS = 200
_BETWEEN_ITEMS = re.compile(r"\s*;\s*|,\s+|(?<=[a-zA-Z]),|,(?=\d+[xX×])")
_UNCLEAR_COMMA = re.compile(r"\d,(?!\s|\d+[xX×]|\d{3}(?!\w))")


def _read_amount(value: Any) -> Any:
    return parse_quantity(value, "it") if isinstance(value, str) else value


def _read_list(value: Any) -> Any:
    if isinstance(value, str):
        if _UNCLEAR_COMMA.search(value):
            raise InputError(f"{value!r} is unclear. Put a space after a comma between items.")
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


def plain_names(table: Mapping[str, Any]) -> dict[str, Any]:
    """`Tokens-Per-Param` is `tokens_per_param`."""
    plain = {re.sub(r"[\s-]+", "_", name.strip().lower()): it for name, it in table.items()}
    if len(plain) < len(table):
        raise InputError(f"One of {', '.join(table)} is given twice. Keep one spelling.")
    return plain


class Table(Settings):
    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        table = plain_names(table)
        for name in sorted(table.keys() - cls.model_fields.keys()):
            raise unknown_name("setting", name, cls.model_fields)
        return table


class Cell(Table):
    """One model at one length."""

    size: Size
    tokens: Count


class Ladder(Table):
    sizes: Several[Size] = ()
    tokens: Several[Count] = ()
    tokens_per_param: Several[Amount] = ()
    flops: Several[Amount] = ()
    """IsoFLOP budgets, as 6ND."""
    tokens_per_param_range: tuple[Amount, Amount] = (1, 1000)
    """Sizes that an IsoFLOP budget would train outside this range are left out of it."""
    ratios: Several[Amount] = ()
    """Width over layers, for the sizes given as a number of parameters."""
    unique_tokens: Several[Count] = ()
    """Each run is trained on the whole corpus, and again on each of these that it would repeat."""
    seeds: Seeds | None = None
    more: Several[Cell | str] = ()
    """Further runs, or tables of them such as `next` writes."""
    checks: Several[Cell] = ()
    """Runs that are kept out of the fit, and compared with its forecast."""
    final: Cell | None = None
    """The run that the ladder is for. With no `sizes`, the ladder is designed from this."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        lengths = [name for name in ("tokens", "tokens_per_param", "flops") if getattr(self, name)]
        if not self.sizes and not self.final:
            raise InputError(
                'Give sizes, as in sizes = ["256x4", "512x8"], or have them chosen with a budget '
                'and final = { size = "7B", tokens = "140B" }.'
            )
        if len(lengths) > 1:
            raise InputError(f"{' and '.join(lengths)} each set the lengths. Keep one.")
        if lengths and not self.sizes:
            raise InputError(f"Give sizes to go with {lengths[0]}, or drop it.")
        return self


class Comparison(Table):
    shapes: Annotated[dict[str, Size], BeforeValidator(_read_named)] = Field(default_factory=dict)
    """WIDTHxLAYERS or WIDTHxLAYERSxFFN, by name or in a list."""
    block_params: Amount | None = None
    ratios: Several[Amount] = ()
    """With `block_params`: one matched shape for each of these widths over layers."""
    seeds: Seeds = (1, 2, 3)
    target_loss: Amount | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not bool(self.block_params) == bool(self.ratios) != bool(self.shapes):
            raise InputError("Give either shapes, or block_params and ratios.")
        return self


class RateSweep(Table):
    rates: Several[Amount] = ()
    """Default: three, a factor of two apart."""
    tokens: Count | None = None
    warmup_steps: Count | None = None
    size: Size | None = None
    """The model on which a ladder's rate is tuned."""
    each_size: bool = False
    """Tune every size of a ladder on its own, with no μP."""
    extensions: Annotated[int, Field(ge=0, le=20)] = 4
    """The most rates to add while the best is at an edge."""


class MachineSettings(Table):
    gpu: str | None = None
    gpu_file: str | None = None
    profile: str | None = None
    price: Amount | None = None
    gpus_per_run: Count = 1
    """Doubled for a model that would not fit in memory."""
    at_once: Count | None = None


class Slurm(Table):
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
        priced = {"time", "time_min", "nodes", "ntasks", "ntasks_per_node", "array", "job_name"}
        for name in sorted(priced & plain_names(self.sbatch).keys()):
            raise InputError(f"The study sets {name} itself, to keep its cap. Drop it from sbatch.")
        return self


class StudySettings(Table):
    budget: Amount | None = None
    """The most dollars that the folder may spend, over all launches."""
    ladder: Ladder | None = None
    comparison: Comparison | None = None
    sweep: RateSweep | None = None
    machine: MachineSettings = MachineSettings()
    slurm: Slurm | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.ladder is None) == (self.comparison is None):
            raise InputError(
                "A study has one [ladder] table or one [comparison] table. Add or drop one; "
                "a single run is trained with `isocost train`."
            )
        return self
