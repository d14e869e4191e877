"""What a served token costs, on the cheapest replica and batch that meet a latency limit.

A replica is one copy of the model, split over its GPUs by tensor parallelism. It batches
continuously: each step makes one token for every request in flight, and reads new prompts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, TypedDict, TypeVar, Unpack

import numpy as np

from isocost.errors import InputError, NoAnswerError, flag
from isocost.hardware.catalogue import Gpu
from isocost.hardware.columns import Numbers
from isocost.hardware.replica import Replica
from isocost.options import given
from isocost.results import Facts
from isocost.shapes.arrays import FloatArray, ShapeArrays, stack_shapes, take_shapes
from isocost.shapes.shape import Shape
from isocost.units import (
    BYTES_PER_GB,
    SECONDS_PER_HOUR,
    Quantity,
    format_dollars,
    parse_count,
    parse_quantity,
)

REPLICA_GPUS = (1, 2, 4, 8, 16, 32, 64)
LARGEST_BATCH = 512
USABLE_MEMORY = 0.9
_BISECTIONS = 14

Value = TypeVar("Value", float, FloatArray)


class ServingOptions(TypedDict, total=False):
    """The requests to be served, and the limits on a replica."""

    input_tokens: Annotated[Quantity | None, "Prompt tokens in a served request. Default: 1,000."]
    output_tokens: Annotated[Quantity | None, "Tokens generated for a request. Default: 250."]
    latency_ms: Annotated[Quantity | None, "Most milliseconds between output tokens. Default: 100."]
    serving_memory_gb: Annotated[
        Quantity | None, "Most GB for one served copy of the model, with its KV cache."
    ]
    serving_gpus: Annotated[int | None, "Most GPUs for one served copy of the model. Default: 64."]
    utilisation: Annotated[
        float | None, "Share of the paid time that serving GPUs are busy. Default: 0.5."
    ]


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """`ServingOptions`, checked and with their defaults."""

    input_tokens: int = 1000
    output_tokens: int = 250
    latency_ms: float = 100.0
    serving_memory_gb: float = np.inf
    serving_gpus: int = REPLICA_GPUS[-1]
    utilisation: float = 0.5

    def describe(self) -> str:
        return (
            f"{self.input_tokens:,} tokens in and {self.output_tokens:,} out, at most "
            f"{self.latency_ms:g} ms a token, GPUs busy {self.utilisation:.0%} of the time"
        )

    def assumptions(self) -> tuple[str, ...]:
        return (
            f"Serving assumes requests of {self.describe()}; 16-bit weights and KV cache; "
            "continuous batching; and no prefix cache or speculative decoding.",
            "Serving cost has not been checked against measurements. Trust it to compare shapes, "
            "and measure your own server before you budget on it.",
        )


def make_traffic(**options: Unpack[ServingOptions]) -> Traffic:
    parsed: dict[str, Any] = {}
    for name, value in given(options).items():
        parse = parse_count if name.endswith(("tokens", "gpus")) else parse_quantity
        parsed[name] = parse(value, flag(name))
    traffic = Traffic(**parsed)
    if traffic.utilisation > 1:
        raise InputError(f"--utilisation is {traffic.utilisation:g}. Give a share, such as 0.5.")
    return traffic


@dataclass(frozen=True, kw_only=True)
class ServingCosts(Generic[Value]):
    """Every entry is inf for a shape that no replica can serve within the limits."""

    dollars_per_token: Value
    """Over the input and output tokens of a request."""
    dollars_per_million_input: Value
    dollars_per_million_output: Value
    gpus: Value
    batch: Value
    """Mean requests in flight on a replica."""
    memory_gb: Value
    """Weights and KV cache, over all of a replica's GPUs."""
    ms_per_token: Value
    first_token_ms: Value
    """On an idle replica."""


def _replicas(shapes: ShapeArrays, most_gpus: float, traffic: Traffic, gpu: Gpu) -> Replica:
    """A row for each shape and a column for each size of replica."""
    sizes = np.array([size for size in REPLICA_GPUS if size <= most_gpus], dtype=float)
    columns = take_shapes(shapes, np.s_[:, None])
    return Replica(columns, gpu, sizes, traffic.input_tokens, traffic.output_tokens)


def _largest_batch(allowed: Callable[[FloatArray], Numbers], most: FloatArray) -> FloatArray:
    """From 1 to `most`. A mean need not be whole, and so cost is smooth in a model's size."""
    low, high = np.where(allowed(most), most, 1.0), most
    for _ in range(_BISECTIONS):
        middle = np.sqrt(low * high)
        passes = allowed(middle)
        low, high = np.where(passes, middle, low), np.where(passes, high, middle)
    return low


def serving_costs(
    shapes: ShapeArrays, traffic: Traffic, gpu: Gpu, price: float
) -> ServingCosts[FloatArray]:
    """An entry for each shape, at `price` dollars a GPU-hour."""
    replica = _replicas(shapes, traffic.serving_gpus, traffic, gpu)

    def soon_enough(batch: Numbers) -> Numbers:
        return 1e3 * replica.seconds_between_tokens(batch) <= traffic.latency_ms

    room_gb = np.minimum(USABLE_MEMORY * gpu.memory_gb * replica.gpus, traffic.serving_memory_gb)
    fitting = (room_gb * BYTES_PER_GB - replica.weight_bytes) / replica.request_bytes
    batch = _largest_batch(soon_enough, np.clip(fitting, 1, LARGEST_BATCH))
    dollars_per_second = replica.gpus * price / (SECONDS_PER_HOUR * traffic.utilisation)
    per_input = dollars_per_second * replica.prefill_seconds
    per_output = dollars_per_second * replica.decode_seconds(batch) / batch
    input_share = traffic.input_tokens / (traffic.input_tokens + traffic.output_tokens)
    every_size = {
        "dollars_per_token": input_share * per_input + (1 - input_share) * per_output,
        "dollars_per_million_input": 1e6 * per_input,
        "dollars_per_million_output": 1e6 * per_output,
        "gpus": replica.gpus,
        "batch": batch,
        "memory_gb": (replica.weight_bytes + batch * replica.request_bytes) / BYTES_PER_GB,
        "ms_per_token": 1e3 * replica.seconds_between_tokens(batch),
        "first_token_ms": 1e3 * replica.first_token_seconds,
    }
    feasible = (fitting >= 1) & soon_enough(batch)
    tables = {name: np.where(feasible, table, np.inf) for name, table in every_size.items()}
    cheapest = np.arange(len(batch)), tables["dollars_per_token"].argmin(axis=1)
    return ServingCosts(**{name: table[cheapest] for name, table in tables.items()})


@dataclass(frozen=True, kw_only=True)
class Serving(ServingCosts[float]):
    """The cheapest way to serve one shape."""

    gpu: str
    price: float
    traffic: Traffic
    assumptions: tuple[str, ...] = field(repr=False)

    def facts(self) -> Facts:
        return Facts(
            "Serving",
            [
                ("input", f"{format_dollars(self.dollars_per_million_input)} a million tokens"),
                ("output", f"{format_dollars(self.dollars_per_million_output)} a million tokens"),
                ("blended", f"{format_dollars(1e6 * self.dollars_per_token)} a million tokens"),
                (
                    "replica",
                    f"{self.gpus:g} × {self.gpu} at {format_dollars(self.price)} a GPU-hour, "
                    f"batch {self.batch:.0f}, {self.memory_gb:,.1f} GB",
                ),
                (
                    "latency",
                    f"{self.ms_per_token:,.1f} ms a token, {self.first_token_ms:,.0f} ms to the "
                    "first on an idle replica",
                ),
            ],
        )


def _nearest_limits(shape: Shape, traffic: Traffic, gpu: Gpu) -> str:
    """Why no replica works, and the least that the limits must rise for one to."""
    replica = _replicas(stack_shapes([shape]), np.inf, traffic, gpu)
    memory_gb = (replica.weight_bytes + replica.request_bytes)[0] / BYTES_PER_GB
    fits = memory_gb <= USABLE_MEMORY * gpu.memory_gb * replica.gpus
    if not fits.any():
        return (
            f"its weights and one request take {memory_gb[0]:,.0f} GB, which no replica of up to "
            f"{REPLICA_GPUS[-1]} can hold. Choose a smaller model or request, or a larger GPU."
        )
    needs = {
        "serving_gpus": replica.gpus[fits],
        "serving_memory_gb": memory_gb[fits],
        "latency_ms": 1e3 * replica.seconds_between_tokens(1.0)[0, fits],
    }
    excess = {name: np.maximum(need / getattr(traffic, name), 1) for name, need in needs.items()}
    nearest = np.prod(list(excess.values()), axis=0).argmin()
    raised = [
        f"{flag(name)} from {getattr(traffic, name):g} to {np.ceil(need[nearest]):.0f}"
        for name, need in needs.items()
        if excess[name][nearest] > 1
    ]
    return f"even one request is past a limit. Raise {' and '.join(raised)}, or shrink the model."


def serve(shape: Shape, traffic: Traffic, gpu: Gpu, price: float) -> Serving:
    """As `serving_costs`, or else the limit that rules this shape out."""
    costs = serving_costs(stack_shapes([shape]), traffic, gpu, price)
    if np.isinf(costs.gpus[0]):
        limit = _nearest_limits(shape, traffic, gpu)
        raise NoAnswerError(f"Cannot serve {shape.name} on {gpu.name}: {limit}")
    chosen = {name: float(values[0]) for name, values in vars(costs).items()}
    chosen["gpus"] = gpus = int(chosen["gpus"])
    assumptions = traffic.assumptions()
    if shape.heads % gpus:
        assumptions += (f"The {shape.heads} heads would need padding to split over {gpus} GPUs.",)
    return Serving(**chosen, gpu=gpu.name, price=price, traffic=traffic, assumptions=assumptions)
