"""GPUs: their datasheet figures and dated prices, built in or from a user's file."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Literal

from isocost.config.defaults import Device
from isocost.config.stacks import NumberFormat
from isocost.files import FilePath, read_settings, validate
from isocost.messages import hardware as messages

GPU_FILE_VARIABLE = "ISOCOST_GPUS"

Family = Literal[
    "volta",
    "ampere",
    "hopper",
    "blackwell",
    "blackwell-ultra",
    "pcie",
    "cdna",
    "tpu",
    "cpu",
    "other",
]

# Brands, and what drivers put around a name: an index, a UUID, an architecture or a board.
_IGNORED_WORDS = re.compile(
    r"^gpu \d+:|\((uuid|gfx|mcm|r\)|tm\))[^()]*\)?|nvidia|geforce|tesla|rtx|amd|instinct|intel"
    r"|\b([dh]gx|hbm\w*|oam( ac mba)?|vf|tensor core|gpu)\b"
)
# ROCm reports each die of these cards as a GPU, under the card's full name.
_ONE_DIE = re.compile(r"instinct.{0,3}mi250(?!.*128)|mi250x ?/ ?mi250")


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """Link and network rates are for one GPU in one direction."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    name: str
    aliases: tuple[str, ...] = ()
    family: Family = "other"
    tflops: dict[NumberFormat, float]
    """Dense peaks."""
    peak_known: bool = True
    """False where the rates are only a start for calibration, and the memory a lower bound."""
    best_matmul: float = 0.75
    """Share of the peak that the best matmul reaches in a short burst."""
    memory_gb: float
    memory_gb_per_s: float
    sms: int = 100
    link_gb_per_s: float = 31
    gpus_per_node: int = 8
    """GPUs joined by the fast link."""
    network_gb_per_s: float = 12.5
    price: float | None = None
    """Dollars a GPU-hour."""
    price_date: str = ""
    price_source: str = ""

    def __post_init__(self) -> None:
        for name, size in [*vars(self).items(), *self.tflops.items()]:
            if type(size) in (int, float) and not 1e-6 <= size <= 1e9:
                raise messages.gpu_figure_out_of_range(name, size)
        if self.best_matmul > 1:
            raise messages.best_matmul_above_peak(self.best_matmul)
        if not self.tflops.keys() & {"bf16", "fp16"}:
            raise messages.gpu_without_16_bit_peak()

    def __hash__(self) -> int:
        return hash(self.name)

    def peak_flops(self, number_format: NumberFormat = "bf16") -> float:
        """Dense FLOP/s. The two 16-bit formats run at one rate."""
        same_rate: list[NumberFormat] = ["bf16", "fp16"] if "16" in number_format else []
        for candidate in (number_format, *same_rate):
            if candidate in self.tflops:
                return self.tflops[candidate] * 1e12
        raise messages.gpu_lacks_format(self.name, number_format, list(self.tflops))

    def device(self, count: int = 1) -> Device:
        """That many of these, as `resolve` sees them. A CPU is not taken to have bf16."""
        if self.family == "cpu":
            return Device(kind="cpu", native_bf16=False, count=count)
        return Device(kind="cuda", native_bf16="bf16" in self.tflops, count=count)

    def has_rates_of(self, other: "Gpu") -> bool:
        """Whether a profile's factors mean the same for both."""
        rates = attrgetter("family", "tflops", "best_matmul", "memory_gb_per_s", "link_gb_per_s")
        return bool(rates(self) == rates(other))

    @property
    def gpus_per_host(self) -> int:
        """Those that start, save and fail together. A TPU slice spans hosts of up to 8 chips."""
        return min(self.gpus_per_node, 8) if self.family == "tpu" else self.gpus_per_node

    @property
    def mfu_peak_flops(self) -> float | None:
        """The dense 16-bit peak that MFU is measured against, where there is one."""
        return self.peak_flops() if self.peak_known else None

    def hourly_price(self, price: float | None = None) -> float:
        """The price that the user gave, or else the catalogue's."""
        chosen = self.price if price is None else price
        if chosen is None:
            raise messages.gpu_has_no_price(self.name)
        return chosen


@lru_cache(maxsize=1024)
def _words(name: str) -> frozenset[str]:
    text = name.lower().replace("_", " ")
    if _ONE_DIE.search(text):
        text += " gcd"
    text = _IGNORED_WORDS.sub(" ", text)
    text = re.sub(r"(\d) ?gi?b?\b", r"\1gb", re.sub(r"sxm\d", "sxm", text))
    return frozenset(re.findall(r"[^\W_]+", text)) or frozenset([name.lower()])


def match_gpu(name: str, gpus: Iterable[Gpu]) -> Gpu | None:
    """The GPU of that name, or else the first with an alias in `name` and no word against it."""
    asked, by_alias = _words(name), None
    for gpu in gpus:
        spellings = [_words(each) for each in (gpu.name, *gpu.aliases)]
        if asked == spellings[0]:
            return gpu
        if any(each <= asked for each in spellings) and asked <= frozenset().union(*spellings):
            by_alias = by_alias or gpu
    return by_alias


def _with_file(gpus: dict[str, Gpu], path: FilePath) -> dict[str, Gpu]:
    listed = dict(gpus)
    for name, entry in read_settings(path).items():
        if not isinstance(entry, dict):
            raise messages.key_outside_any_gpu(str(path), name)
        known = match_gpu(name, gpus.values())
        settings: dict[str, Any] = asdict(known) if known else {"name": name}
        if "price" in entry:
            settings |= {"price_date": "", "price_source": str(path)}
        if known and isinstance(entry.get("tflops"), dict):
            entry["tflops"] = known.tflops | entry["tflops"]
        if "price_date" in entry:
            entry["price_date"] = str(entry["price_date"])
        gpu = validate(Gpu, settings | entry, f"{path} [{name}]")
        listed[gpu.name] = gpu
    return listed


@cache
def _built_in() -> dict[str, Gpu]:
    entries = read_settings(Path(__file__).with_name("gpus.toml"))
    return {name: Gpu(name=name, **entry) for name, entry in entries.items()}


def built_in_gpus() -> list[Gpu]:
    return list(_built_in().values())


def _as_measured(measured: Iterable[Gpu]) -> dict[str, Gpu]:
    """The built-in GPUs, with a profile's own description in place of any that differs.

    So a profile keeps its meaning when its GPU joins the catalogue, or a figure is corrected.
    """
    gpus = dict(_built_in())
    for device in measured:
        listed = match_gpu(device.name, _built_in().values())
        if listed and not (listed.name == device.name and listed.has_rates_of(device)):
            gpus.pop(listed.name, None)
            gpus[device.name] = replace(device, aliases=(*device.aliases, listed.name))
    return gpus


def load_catalogue(gpu_file: FilePath | None = None, measured: Iterable[Gpu] = ()) -> list[Gpu]:
    """The built-in GPUs, changed and added to by `gpu_file` or the file in $ISOCOST_GPUS."""
    path, gpus = gpu_file or os.environ.get(GPU_FILE_VARIABLE), _as_measured(measured)
    return list((_with_file(gpus, path) if path else gpus).values())


def find_gpu(name: str, gpu_file: FilePath | None = None, *, extra: Sequence[Gpu] = ()) -> Gpu:
    """A GPU by name or alias. `extra` are a profile's."""
    return gpu_among(name, [*load_catalogue(gpu_file, extra), *extra])


def gpu_among(name: str, gpus: Sequence[Gpu]) -> Gpu:
    if gpu := match_gpu(name, gpus):
        return gpu
    raise messages.unknown_gpu(name, list(dict.fromkeys(it.name for it in gpus)))


def device_peak_flops(device_name: str) -> float | None:
    """Dense 16-bit FLOP/s for a name as PyTorch reports it, or None where that is not known."""
    gpu = match_gpu(device_name, load_catalogue())
    return gpu.mfu_peak_flops if gpu else None


def mfu(tokens_per_s: Any, flops_per_token: Any, gpus: Any, peak_flops: float | None) -> Any:
    """Model FLOPs utilisation: tokens/s · FLOPs a token / (GPUs · peak). None with no peak."""
    return None if peak_flops is None else tokens_per_s * flops_per_token / (gpus * peak_flops)
