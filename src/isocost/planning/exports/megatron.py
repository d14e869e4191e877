"""A plan as a script that starts Megatron-LM's pretrain_gpt.py, for release 0.21."""

from isocost.planning.exports.launch import Launch, require, require_trainable
from isocost.recipes.sections import NORM_EPS, ROTARY_BASE

Flags = dict[str, object]
"""True is a bare flag, and False leaves the flag out."""

_PRECISIONS: dict[str, Flags] = {
    "bf16": {"bf16": True},
    "fp16": {"fp16": True},
    "fp8": {"bf16": True, "fp8-format": "hybrid"},
    "mxfp8": {"bf16": True, "fp8-format": "e4m3", "fp8-recipe": "mxfp8"},
}
_FSDP_STRATEGIES = {"zero2": "optim_grads", "zero3": "optim_grads_params"}
_RECOMPUTES: dict[str, Flags] = {
    "none": {},
    "selective": {"recompute-granularity": "selective"},
    "full": {
        "recompute-granularity": "full",
        "recompute-method": "uniform",
        "recompute-num-layers": 1,
    },
}


def _model(launch: Launch) -> Flags:
    shape = launch.shape
    return {
        "num-layers": shape.layers,
        "hidden-size": shape.width,
        "ffn-hidden-size": shape.ffn,
        "num-attention-heads": shape.heads,
        "group-query-attention": True,
        "num-query-groups": shape.kv_heads,
        "kv-channels": shape.head_dim,
        # Otherwise the tokenizer decides the size of the embedding.
        "padded-vocab-size": shape.vocab,
        "untie-embeddings-and-output-weights": not shape.tied,
        "swiglu": shape.gated,
        "qk-layernorm": shape.qk_norm,
        "disable-bias-linear": True,
        "normalization": "RMSNorm",
        "norm-epsilon": NORM_EPS,
        "position-embedding-type": "rope",
        "rotary-base": ROTARY_BASE,
        "seq-length": launch.context,
        "max-position-embeddings": launch.context,
        "attention-dropout": 0.0,
        "hidden-dropout": 0.0,
    }


def _learning(launch: Launch) -> Flags:
    recipe, optimizer = launch.recipe, launch.recipe.optimizer
    return {
        "global-batch-size": launch.global_batch,
        "train-iters": launch.steps,
        "optimizer": "adam",
        "lr": optimizer.lr,
        "min-lr": optimizer.lr * recipe.schedule.floor,
        "lr-warmup-iters": recipe.warmup_steps,
        "lr-decay-style": "WSD",
        "lr-wsd-decay-style": "linear",
        "lr-wsd-decay-iters": recipe.steps - recipe.decay_start,
        "adam-beta1": optimizer.betas[0],
        "adam-beta2": optimizer.betas[1],
        "adam-eps": optimizer.eps,
        "weight-decay": optimizer.weight_decay,
        "clip-grad": optimizer.clip,
        "init-method-std": optimizer.init_std,
    }


def _pipeline(launch: Launch) -> Flags:
    layers, virtual_stages = launch.stage_layers, launch.layout.virtual_stages
    if layers[0] != layers[-1]:
        stages = "|".join(f"t*{count}" for count in layers)
        return {"pipeline-model-parallel-layout": f"'E{stages},L'"}
    return {"num-virtual-stages-per-pipeline-rank": virtual_stages > 1 and virtual_stages}


def _layout(launch: Launch) -> Flags:
    layout, software = launch.layout, launch.setup.software
    sequence_parallel = layout.tp > 1 and software.sequence_parallel
    flags: Flags = {
        "micro-batch-size": layout.micro_batch,
        "tensor-model-parallel-size": layout.tp,
        "sequence-parallel": sequence_parallel,
        "tp-comm-overlap": sequence_parallel and software.tp_overlap,
        "context-parallel-size": layout.cp,
        "pipeline-model-parallel-size": layout.pp,
        **_pipeline(launch),
        "use-distributed-optimizer": layout.sharding != "none",
        "grad-reduce-in-bf16": software.stack.gradient_bytes == 2 and software.precision != "fp16",
        "overlap-grad-reduce": True,
        "overlap-param-gather": layout.sharding != "none",
        "cross-entropy-loss-fusion": True,
    }
    if layout.sharding in _FSDP_STRATEGIES:
        flags["use-megatron-fsdp"] = True
        flags["data-parallel-sharding-strategy"] = _FSDP_STRATEGIES[layout.sharding]
        flags["ckpt-format"] = "fsdp_dtensor"
    return flags | _RECOMPUTES[layout.recompute] | _PRECISIONS[software.precision]


def _files(launch: Launch) -> Flags:
    return {
        # Given no data, Megatron would train on made-up tokens.
        "data-path": '"${DATA_PATH:?the prefix of the files from tools/preprocess_data.py}"',
        "split": "999,1,0",
        "tokenizer-type": "HuggingFaceTokenizer",
        "tokenizer-model": '"${TOKENIZER:?a Hugging Face tokenizer}"',
        "save": '"${CHECKPOINTS:-checkpoints}"',
        "load": '"${CHECKPOINTS:-checkpoints}"',
        "save-interval": launch.checkpoint_steps,
        "eval-interval": max(1, launch.steps // 10),
        "eval-iters": 2,
    }


def megatron_script(launch: Launch) -> str:
    layout, shape = launch.layout, launch.shape
    require_trainable(launch, *_PRECISIONS)
    require(launch.setup.software.optimizer == "adamw", "it is only set up for AdamW")
    require(layout.sharding != "hybrid", "it is not set up for hybrid sharding")
    is_fsdp = layout.sharding in _FSDP_STRATEGIES
    require(layout.pp == 1 or not is_fsdp, f"it is not set up to pipeline with {layout.sharding}")
    require(shape.vocab % layout.tp == 0, f"it cannot split the vocabulary over {layout.tp} GPUs")
    flags = _model(launch) | _learning(launch) | _layout(launch) | _files(launch)
    lines = [
        "set -euo pipefail",
        # Overlapping tensor-parallel traffic needs one queue to the GPU, and FSDP needs several.
        f"export CUDA_DEVICE_MAX_CONNECTIONS={32 if is_fsdp else 1}",
        "arguments=(",
        *(
            f"  --{name}" if value is True else f"  --{name} {value}"
            for name, value in flags.items()
            if value is not False
        ),
        ")",
        f'{launch.torchrun()} pretrain_gpt.py "${{arguments[@]}}" "$@"',
    ]
    advice = (
        "Run this on every node, in a clone of Megatron-LM 0.21, with DATA_PATH and TOKENIZER "
        f"set. The tokenizer may have at most {shape.vocab:,} tokens."
    )
    return f"#!/usr/bin/env bash\n{launch.header(advice)}\n" + "\n".join(lines) + "\n"
