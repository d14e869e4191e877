"""The named choices of a run, their other spellings, and the training stacks that offer them."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from isocost.messages import unknown_name

StackName = Literal[
    "isocost",
    "torchtitan",
    "megatron",
    "megatron-core",
    "pytorch-fsdp",
    "pytorch-ddp",
    "megatron-lm",
    "deepspeed",
    "nanotron",
    "jax",
    "other",
]
Precision = Literal["bf16", "fp16", "fp32", "tf32", "fp8", "fp8-rowwise", "mxfp8", "nvfp4"]
NumberFormat = Literal["fp32", "tf32", "fp16", "bf16", "fp8", "fp4"]
Sharding = Literal["none", "zero1", "zero2", "zero3", "hybrid"]
Recompute = Literal["none", "selective", "full"]
AttentionKernel = Literal["flash1", "flash2", "vendor"]
OptimizerName = Literal["adamw", "muon"]

DEFAULT_STACK: StackName = "isocost"
SHARDINGS: tuple[Sharding, ...] = get_args(Sharding)
RECOMPUTES: tuple[Recompute, ...] = get_args(Recompute)

PRECISIONS: dict[Precision, NumberFormat] = {
    "bf16": "bf16",
    "fp16": "fp16",
    "fp32": "fp32",
    "tf32": "tf32",
    "fp8": "fp8",
    "fp8-rowwise": "fp8",
    "mxfp8": "fp8",
    "nvfp4": "fp4",
}
"""The format of the blocks' matmuls under each precision."""

CHOICES: dict[str, tuple[str, ...]] = {
    "stack": get_args(StackName),
    "precision": get_args(Precision),
    "sharding": SHARDINGS,
    "recompute": RECOMPUTES,
    "optimizer": get_args(OptimizerName),
    "attention_kernel": ("usual", *get_args(AttentionKernel)),
}
ALIASES: dict[str, dict[str, tuple[str, ...]]] = {
    "stack": {
        "megatron-core": ("megatron-bridge", "nemo"),
        "deepspeed": ("megatron-deepspeed",),
        "pytorch-ddp": ("ddp",),
        "pytorch-fsdp": ("fsdp",),
    },
    "precision": {
        "bf16": ("bfloat16", "bf16-mixed", "amp-bf16"),
        "fp16": ("float16", "fp16-mixed", "amp-fp16"),
        "fp32": ("float32",),
        "fp8": ("float8", "amp-fp8", "fp8-tensorwise"),
        "mxfp8": ("fp8-blockwise",),
        "nvfp4": ("fp4",),
    },
    "sharding": {
        "none": ("ddp", "no-shard", "zero0"),
        "zero2": ("shard-grad-op",),
        "zero3": ("fsdp", "full-shard"),
        "hybrid": ("hsdp", "hybrid-shard"),
    },
    "recompute": {"none": ("false", "no", "off", "0"), "full": ("true", "yes", "on", "1")},
    "optimizer": {"adamw": ("adam",)},
    "attention_kernel": {
        "flash1": ("fa1",),
        "flash2": ("fa2",),
        "vendor": ("fa3", "flash3", "cudnn", "aiter"),
    },
}
"""What other tools call each choice. Run files, flags and table cells are all read through this."""


def standard_spelling(setting: str, given: object) -> str:
    """The choice that `given` spells, whatever its case and punctuation. Else `given`, bare."""
    wanted = _alphanumeric(given)
    for choice in CHOICES[setting]:
        if wanted in map(_alphanumeric, (choice, *ALIASES[setting].get(choice, ()))):
            return choice
    return wanted


def parse_choice(setting: str, given: object) -> Any:
    """One of `CHOICES[setting]`, from any of its spellings."""
    if given in CHOICES[setting]:
        return given
    choice = standard_spelling(setting, given)
    if choice not in CHOICES[setting]:
        raise unknown_name(setting, str(given), CHOICES[setting])
    return choice


def _alphanumeric(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


@dataclass(frozen=True, kw_only=True)
class Stack:
    """What one training framework can run, and how its code sets its speed."""

    name: StackName
    same_as: str = ""
    """A stack with the same code, whose measurements therefore count for this one."""
    shardings: tuple[Sharding, ...]
    """The first is the usual one."""
    splits: tuple[str, ...] = ()
    """Which of tp, pp, cp and ep it has."""
    recomputes: tuple[Recompute, ...] = RECOMPUTES
    most_virtual_stages: int = 1
    uneven_stages: bool = True
    """Stages may hold different numbers of layers, which also offsets the output head."""
    pads_stages: bool = False
    """Without that, the last stages may still lack a layer where the stages do not divide them."""
    pipelines_tied: bool = True
    scales_loss: bool = True
    """It has the loss scaling that fp16 needs."""
    splits_each_expert: bool = True
    """Tensor parallelism can divide an expert. If not, its GPUs must hold different experts."""
    spreads_unsharded_experts: bool = True
    """Expert parallelism can take its GPUs from replicas that are not sharded."""
    splits_fp8: bool = True
    """Tensor parallelism works in fp8."""

    kernels: Literal["pytorch", "fused", "vendor"] = "pytorch"
    """PyTorch's own; hand-fused with FlashAttention; or the GPU maker's, as Transformer Engine."""
    fuses_gate_and_loss: bool = True
    """Unless it runs eagerly."""
    asks_for_cudnn: bool = False
    """PyTorch's attention is told to prefer cuDNN's kernel."""
    most_graphed_params: float = 0
    """Up to this size, a compiled step on one GPU is one CUDA graph."""
    overlaps_gradients: bool = True
    prefetches_layers: bool = True
    """ZeRO-3 gathers a whole layer ahead. DeepSpeed's default window is 50M weights."""
    overlaps_experts: bool = False
    """One micro-batch's tokens travel to their experts while another computes, once to a node."""
    overlaps_handoffs: bool = False
    """An interleaved pipeline sends activations while it computes."""
    gradient_bytes: int = 4
    """Size of a gradient as exchanged, when there are master weights."""
    splits_vocab: bool = True
    """Tensor parallelism also divides the embedding and the head."""
    most_logits: float = math.inf
    """Logits made at once by a loss that takes its gradient as it goes, with no recomputation."""

    # Its defaults for the fields of `Runtime`.
    compiled: bool = False
    flash_attention: bool = True
    sequence_parallel: bool = True
    tp_overlap: bool = False

    @property
    def measured_as(self) -> str:
        return self.same_as or self.name


_FSDP = Stack(
    name="pytorch-fsdp",
    shardings=("zero3", "hybrid", "zero2", "none"),
    splits=("tp", "pp", "cp", "ep"),
    most_virtual_stages=8,
    gradient_bytes=2,
)
_MEGATRON = Stack(
    name="megatron-core",
    shardings=("zero1", "none"),
    splits=("tp", "pp", "cp", "ep"),
    most_virtual_stages=12,
    kernels="vendor",
    gradient_bytes=2,
    overlaps_experts=True,
    overlaps_handoffs=True,
    tp_overlap=True,
)
_STACKS = (
    Stack(
        name="isocost",
        shardings=("zero3", "none"),
        splits=("tp", "pp", "ep"),
        splits_each_expert=False,
        recomputes=("none", "full"),
        scales_loss=False,
        splits_fp8=False,
        splits_vocab=False,
        most_logits=2**29,
        asks_for_cudnn=True,
        most_graphed_params=200e6,
        compiled=True,
        sequence_parallel=False,
    ),
    replace(
        _FSDP,
        name="torchtitan",
        same_as=_FSDP.name,
        pipelines_tied=False,
        splits_each_expert=False,
        spreads_unsharded_experts=False,
        gradient_bytes=4,
        compiled=True,
    ),
    replace(
        _MEGATRON,
        name="megatron",
        same_as=_MEGATRON.name,
        uneven_stages=False,
        pads_stages=True,
        gradient_bytes=4,
    ),
    _MEGATRON,
    _FSDP,
    Stack(name="pytorch-ddp", shardings=("none", "zero1")),
    Stack(
        name="megatron-lm",
        shardings=("none", "zero1"),
        splits=("tp", "pp"),
        most_virtual_stages=2,
        uneven_stages=False,
        kernels="fused",
        overlaps_gradients=False,
        gradient_bytes=2,
        flash_attention=False,
        sequence_parallel=False,
    ),
    Stack(
        name="deepspeed",
        shardings=("zero1", "zero2", "zero3", "none"),
        splits=("tp", "pp", "ep"),
        kernels="fused",
        prefetches_layers=False,
        overlaps_gradients=False,
        gradient_bytes=2,
        sequence_parallel=False,
    ),
    Stack(
        name="nanotron",
        shardings=("zero1", "none"),
        splits=("tp", "pp"),
        recomputes=("none", "full"),
        kernels="fused",
        fuses_gate_and_loss=False,
        overlaps_gradients=False,
    ),
    replace(_FSDP, name="jax", kernels="fused", tp_overlap=True),
    replace(_MEGATRON, name="other", shardings=SHARDINGS[1:] + SHARDINGS[:1], kernels="fused"),
)
STACKS: dict[StackName, Stack] = {stack.name: stack for stack in _STACKS}
