"""`resolve`, which decides all that a config leaves `AUTO`.

The trainer calls it with the real device, and the cost model with the catalogue's GPU, so the run
that is priced is the run that is launched.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any, Literal, TypeVar

from isocost.config.run_config import AUTO, Parallelism, RunConfig, Runtime
from isocost.config.stacks import DEFAULT_STACK, STACKS, Precision, Stack
from isocost.messages import config as messages
from isocost.shapes.shape import Dimensions, Shape

T = TypeVar("T")

_TRAINER = STACKS[DEFAULT_STACK]

MIXTURE_ONLY_FIELDS = ("shared_ffn", "dense_layers", "dense_ffn")
TRAINER_SHAPE_FIELDS = (
    *("width", "layers", "ffn", "heads", "kv_heads", "head_dim", "vocab"),
    *("gated", "tied", "qk_norm", "experts", "top_k", *MIXTURE_ONLY_FIELDS),
)

TRAINER_CHOICES: dict[str, tuple[Any, ...]] = {
    "runtime.stack": (DEFAULT_STACK,),
    "runtime.precision": ("fp32", "bf16", "fp8"),
    "runtime.flash_attention": (True,),
    "runtime.attention_kernel": ("usual",),
    "runtime.sequence_parallel": (False,),
    "runtime.tp_overlap": (False,),
    "runtime.master_weights": (True,),
    "parallelism.sharding": _TRAINER.shardings,
    "parallelism.recompute": _TRAINER.recomputes,
    "parallelism.cp": (1,),
    "parallelism.virtual_stages": (1,),
}
"""What isocost's own trainer runs, where a config can say more."""

# A GPU wants matmuls that fill it, and a CPU wants logits that stay in its cache.
_GPU_LOGITS_AT_ONCE, _CPU_LOGITS_AT_ONCE = int(_TRAINER.most_logits), 2**21
_FEWEST_LOSS_ROWS = 128
# A pipeline idles unless it has several micro-batches for each stage.
MICRO_BATCHES_PER_STAGE = 4
# FSDP takes blocks in groups of about this size.
PARAMS_PER_COLLECTIVE = 100_000_000


@dataclass(frozen=True, kw_only=True)
class Device:
    """As much of the hardware as the defaults depend on."""

    kind: Literal["cpu", "cuda"]
    native_bf16: bool
    count: int = 1


def resolve(config: RunConfig, device: Device) -> RunConfig:
    """The same run with no `AUTO` left. Resolving it again changes nothing."""
    parallelism = _resolve_parallelism(config.parallelism, config.phase.global_batch, device.count)
    runtime = resolve_runtime(config.runtime, device)
    on_gpu = device.kind == "cuda"
    # In a larger model, a step's kernels take far longer to run than to launch.
    small = config.shape.total_params <= runtime.traits.most_graphed_params
    graphs = on_gpu and device.count == 1 and runtime.compiled and small
    chunks = 1
    if runtime.stack == DEFAULT_STACK:
        tokens = parallelism.micro_batch * config.phase.context
        chunks = loss_chunks(tokens, config.shape.vocab, on_gpu=on_gpu)
    runtime = _with_defaults(runtime, cuda_graphs=graphs, loss_chunks=chunks)
    return replace(config, parallelism=parallelism, runtime=runtime)


def resolve_runtime(runtime: Runtime, device: Device) -> Runtime:
    """The part of `resolve` that holds for any model, which a search over many models shares."""
    stack = runtime.traits
    return _with_defaults(
        runtime,
        device=device.kind,
        precision=default_precision(stack, device),
        compiled=stack.compiled and device.kind == "cuda",
        flash_attention=stack.flash_attention,
        sequence_parallel=stack.sequence_parallel,
        tp_overlap=stack.tp_overlap,
    )


def default_precision(stack: Stack, device: Device) -> Precision:
    """bf16 where it is native; else fp16 on a GPU whose stack scales the loss; else fp32."""
    if device.native_bf16:
        return "bf16"
    return "fp16" if device.kind == "cuda" and stack.scales_loss else "fp32"


def loss_chunks(tokens: int, vocab: int, *, on_gpu: bool) -> int:
    """Pieces that our trainer computes the logits of a micro-batch of `tokens` in."""
    at_once = _GPU_LOGITS_AT_ONCE if on_gpu else _CPU_LOGITS_AT_ONCE
    return -(-tokens // max(_FEWEST_LOSS_ROWS, at_once // vocab))


def _resolve_parallelism(given: Parallelism, global_batch: int, devices: int) -> Parallelism:
    split = _with_defaults(given, dp=max(1, devices // (given.tp * given.pp * given.cp)))
    if split.gpus != devices:
        raise messages.parallelism_misses_devices(split.gpus, devices)
    share, spare = divmod(global_batch, split.dp)
    if spare:
        raise messages.batch_not_divisible(global_batch, split.dp)
    usual = share if split.pp == 1 else max(1, share // (MICRO_BATCHES_PER_STAGE * split.pp))
    most = usual if split.micro_batch == AUTO else min(share, split.micro_batch)
    return replace(
        split,
        micro_batch=next(size for size in range(most, 0, -1) if share % size == 0),
        # A single replica has nobody to share its state with.
        sharding=split.sharding if split.dp * split.cp > 1 else "none",
    )


def _with_defaults(section: T, **defaults: Any) -> T:
    left_open = {name: it for name, it in defaults.items() if getattr(section, name) == AUTO}
    return type(section)(**vars(section) | left_open)


def features_trainer_lacks(shape: Shape) -> list[str]:
    """The fields of the shape that our decoder cannot build, such as biases."""
    others = (item for item in fields(Dimensions) if item.name not in TRAINER_SHAPE_FIELDS)
    return [item.name for item in others if getattr(shape, item.name) != item.default]


def trainer_builds(shape: Shape, context: int) -> bool:
    """A window that covers the context hides nothing, and is left out."""
    idle = {"window", "windowed_layers"} if shape.window >= context else set()
    return idle.issuperset(features_trainer_lacks(shape))


def check_trainer_supports(config: RunConfig, name_of: Callable[[str], str] = str) -> None:
    """Refuse a setting that only other stacks have. `name_of` gives the user's name for it."""
    for field, choices in TRAINER_CHOICES.items():
        value = attrgetter(field)(config)
        if value not in (AUTO, *choices):
            raise messages.trainer_lacks_setting(name_of(field), value, choices)
