"""A plan as a script that starts Megatron-LM's pretrain_gpt.py, for release 0.21."""

from isocost.messages import exports as messages
from isocost.messages.recipes import export_cannot_express
from isocost.planning.exports.launch import (
    Checkpoints,
    PricedRun,
    require_llama_blocks,
    require_plain_adamw,
    require_trainable,
)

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


_FEATURES = ("qkv_bias", "rope_scaling", "hidden_act", "attention_dropout")
# Megatron takes the factor of Llama 3's scaling, and fixes the rest.
_LLAMA3_SCALING = {
    "rope_type": "llama3",
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
_MILESTONES = 4
_DEEPEP_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
"""The only sizes of expert-parallel group that DeepEP has a configuration for."""


def _rope(run: PricedRun) -> Flags:
    theta, scaling = run.model.rope_theta, run.model.extras.get("rope_scaling")
    if theta % 1:
        raise messages.trainer_needs_whole_rope_theta(theta)
    flags: Flags = {"position-embedding-type": "rope", "rotary-base": int(theta)}
    if scaling is None:
        return flags
    kind, factor = scaling["rope_type"], scaling.get("factor")
    if type(factor) in (int, float):
        if scaling.items() >= _LLAMA3_SCALING.items():
            return flags | {"use-rope-scaling": True, "rope-scaling-factor": factor}
        if kind == "linear" and factor % 1 == 0:
            return flags | {"rotary-seq-len-interpolation-factor": int(factor)}
    raise messages.trainer_cannot_keep_rope_scaling(kind)


def _model(run: PricedRun) -> Flags:
    shape, model = run.config.shape, run.model
    squared_relu = model.hidden_act == "relu2" and not shape.gated
    if "hidden_act" in model.extras and not squared_relu:
        raise messages.trainer_cannot_keep("hidden_act", model.hidden_act)
    return {
        "num-layers": shape.layers,
        "hidden-size": shape.width,
        "ffn-hidden-size": shape.dense_ffn or shape.ffn,
        "num-attention-heads": shape.heads,
        "group-query-attention": True,
        "num-query-groups": shape.kv_heads,
        "kv-channels": shape.head_dim,
        # Otherwise the tokenizer decides the size of the embedding.
        "padded-vocab-size": shape.vocab,
        "untie-embeddings-and-output-weights": not shape.tied,
        "swiglu": shape.gated,
        "squared-relu": squared_relu,
        "qk-layernorm": shape.qk_norm,
        "disable-bias-linear": True,
        "add-qkv-bias": shape.qkv_bias,
        "normalization": "RMSNorm",
        "norm-epsilon": model.rms_norm_eps,
        **_rope(run),
        "seq-length": run.config.phase.context,
        "max-position-embeddings": model.max_position_embeddings,
        "attention-dropout": model.extras.get("attention_dropout", 0.0),
        "hidden-dropout": 0.0,
    }


def _router(run: PricedRun) -> Flags:
    routing, top_k = run.model.routing, run.config.shape.top_k
    softmax = routing.score == "softmax"
    if softmax and routing.bias_rate:
        raise messages.trainer_lacks("balancing bias for a softmax router")
    if not (softmax or routing.normalise or top_k == 1):
        raise messages.trainer_cannot_keep("norm_topk_prob", False)
    return {
        "moe-router-topk": top_k,
        "moe-router-score-function": routing.score,
        # A softmax of the chosen logits alone is the scores over their sum.
        "moe-router-pre-softmax": softmax and (top_k == 1 or not routing.normalise),
        "moe-router-topk-scaling-factor": routing.scale != 1 and routing.scale,
        "moe-router-dtype": "fp32",
        "moe-router-load-balancing-type": "seq_aux_loss" if routing.aux_loss else "none",
        "moe-aux-loss-coeff": routing.aux_loss,
        "moe-router-enable-expert-bias": routing.bias_rate > 0,
        "moe-router-bias-update-rate": routing.bias_rate or False,
    }


def _dispatch_library(run: PricedRun) -> str:
    """What sends a token once to each node, where there is one for these GPUs."""
    gpu, ep = run.gpu, run.config.parallelism.ep
    if ep == 1 or gpu.family not in ("hopper", "blackwell", "blackwell-ultra"):
        return ""
    if gpu.gpus_per_node > 8:
        return "hybridep"
    return (
        "deepep"
        if ep in _DEEPEP_RANKS and (ep <= gpu.gpus_per_node or gpu.gpus_per_node == 8)
        else ""
    )


def _overlaps_experts(run: PricedRun) -> bool:
    layout = run.config.parallelism
    in_turn = layout.recompute == "full" or (layout.pp > 1 and layout.virtual_stages == 1)
    return layout.ep > 1 and not in_turn


def _mixture(run: PricedRun) -> Flags:
    """No capacity factor is set, so no token is dropped."""
    shape, layout, library = run.config.shape, run.config.parallelism, _dispatch_library(run)
    if shape.experts == 1:
        return {}
    if layout.tp > 1 and not run.config.runtime.sequence_parallel:
        raise messages.trainer_lacks(
            "mixture under tensor parallelism without sequence parallelism"
        )
    dense, routed = shape.dense_layers, shape.layers - shape.dense_layers
    return {
        "num-experts": shape.experts,
        "moe-ffn-hidden-size": shape.ffn,
        "moe-shared-expert-intermediate-size": shape.shared_ffn or False,
        "moe-layer-freq": dense > 0 and f"'([0]*{dense}+[1]*{routed})'",
        **_router(run),
        # Its kernel needs Ampere or newer, as bf16 does.
        "moe-grouped-gemm" if "bf16" in run.gpu.tflops else "no-moe-grouped-gemm": True,
        "moe-permute-fusion": True,
        "expert-model-parallel-size": layout.ep,
        "expert-tensor-parallel-size": 1 if layout.ep > 1 else layout.tp,
        "moe-token-dispatcher-type": "flex" if library else "alltoall",
        "moe-flex-dispatcher-backend": library or False,
        "overlap-moe-expert-parallel-comm": _overlaps_experts(run),
    }


def _decay(run: PricedRun) -> Flags:
    phase = run.config.phase
    if phase.schedule.kind == "cosine":
        return {"lr-decay-style": "cosine"}
    return {
        "lr-decay-style": "WSD",
        "lr-wsd-decay-style": "linear",
        "lr-wsd-decay-iters": phase.steps - phase.decay_start,
    }


def _optimization(run: PricedRun) -> Flags:
    config, optimizer = run.config, run.config.optimizer
    return {
        "global-batch-size": run.config.phase.global_batch,
        "train-iters": run.config.steps,
        "optimizer": "adam",
        "lr": optimizer.lr,
        "min-lr": optimizer.lr * config.phase.schedule.floor,
        "lr-warmup-iters": config.phase.warmup_steps,
        **_decay(run),
        "adam-beta1": optimizer.betas[0],
        "adam-beta2": optimizer.betas[1],
        "adam-eps": optimizer.eps,
        "weight-decay": optimizer.weight_decay,
        "clip-grad": optimizer.clip,
        "init-method-std": optimizer.init_std,
    }


def _pipeline(run: PricedRun) -> Flags:
    layers, virtual_stages = run.stage_layers, run.config.parallelism.virtual_stages
    if layers[0] != layers[-1]:
        stages = "|".join(f"t*{count}" for count in layers)
        return {"pipeline-model-parallel-layout": f"'E{stages},L'"}
    return {"num-virtual-stages-per-pipeline-rank": virtual_stages > 1 and virtual_stages}


def _layout(run: PricedRun) -> Flags:
    layout, runtime = run.config.parallelism, run.config.runtime
    sequence_parallel = layout.tp > 1 and runtime.sequence_parallel
    flags: Flags = {
        "micro-batch-size": layout.micro_batch,
        "tensor-model-parallel-size": layout.tp,
        "sequence-parallel": sequence_parallel,
        "tp-comm-overlap": sequence_parallel and runtime.tp_overlap,
        "context-parallel-size": layout.cp,
        "pipeline-model-parallel-size": layout.pp,
        **_pipeline(run),
        "use-distributed-optimizer": layout.sharding != "none",
        "accumulate-allreduce-grads-in-fp32": True,
        "overlap-grad-reduce": True,
        "overlap-param-gather": layout.sharding != "none",
        "cross-entropy-loss-fusion": True,
    }
    if layout.sharding in _FSDP_STRATEGIES:
        flags["use-megatron-fsdp"] = True
        flags["data-parallel-sharding-strategy"] = _FSDP_STRATEGIES[layout.sharding]
        flags["megatron-fsdp-main-grads-dtype"] = "fp32"
        flags["ckpt-format"] = "fsdp_dtensor"
    return flags | _RECOMPUTES[layout.recompute] | _PRECISIONS[runtime.precision]


def _milestone_steps(run: PricedRun) -> int:
    """Megatron keeps the checkpoints at multiples of this, the fourth no later than the decay."""
    phase = run.config.phase
    steps = phase.steps if phase.schedule.kind == "cosine" else phase.decay_start
    saves = max(1, steps // (_MILESTONES * run.checkpoint_steps))
    return saves * run.checkpoint_steps


def checkpoints(run: PricedRun) -> Checkpoints:
    """The milestones and the latest, of 16-bit and fp32 weights and Adam's two moments."""
    saves = -(-run.config.steps // run.checkpoint_steps)
    count = min(saves, run.config.steps // _milestone_steps(run) + 2)
    return Checkpoints(count, 14 * run.config.shape.total_params)


def _files(run: PricedRun) -> Flags:
    return {
        # Given no data, Megatron would train on made-up tokens.
        "data-path": '"${DATA_PATH:?the prefix of the files from tools/preprocess_data.py}"',
        "split": "999,1,0",
        "tokenizer-type": "HuggingFaceTokenizer",
        "tokenizer-model": '"${TOKENIZER:?a Hugging Face tokenizer}"',
        "save": '"${CHECKPOINTS:-checkpoints}"',
        "load": '"${CHECKPOINTS:-checkpoints}"',
        "save-interval": run.checkpoint_steps,
        "save-retain-interval": _milestone_steps(run),
        "eval-interval": run.evaluation_steps,
        "eval-iters": run.evaluation_batches,
        "log-interval": min(10, run.evaluation_steps),
        "log-throughput": True,
        "tensorboard-dir": '"${TENSORBOARD:-tensorboard}"',
    }


def megatron_script(run: PricedRun) -> str:
    layout, shape = run.config.parallelism, run.config.shape
    require_plain_adamw(run)
    require_llama_blocks(run, *_FEATURES)
    require_trainable(run, *_PRECISIONS)
    if run.config.optimizer.decay_all:
        raise export_cannot_express(["weight decay on norm gains"])
    if layout.sharding == "hybrid":
        raise messages.export_not_set_up_for("hybrid sharding")
    is_fsdp = layout.sharding in _FSDP_STRATEGIES
    if layout.pp > 1 and is_fsdp:
        raise messages.trainer_cannot_pipeline_sharded(layout.sharding)
    if shape.vocab % layout.tp:
        raise messages.trainer_cannot_split_vocab(layout.tp)
    flags = _model(run) | _mixture(run) | _optimization(run) | _layout(run) | _files(run)
    lines = [
        "set -euo pipefail",
        # Overlapping tensor-parallel traffic needs one queue to the GPU, and other overlaps more.
        f"export CUDA_DEVICE_MAX_CONNECTIONS={32 if is_fsdp or _overlaps_experts(run) else 1}",
        "arguments=(",
        *(
            f"  --{name}" if value is True else f"  --{name} {value}"
            for name, value in flags.items()
            if value is not False
        ),
        ")",
        f'{run.torchrun()} pretrain_gpt.py "${{arguments[@]}}" "$@"',
    ]
    advice = (
        "Run this on every node, in a clone of Megatron-LM 0.21, with DATA_PATH and TOKENIZER "
        f"set. The tokenizer may have at most {shape.vocab:,} tokens. CHECKPOINTS needs room for "
        f"{checkpoints(run)}."
    )
    if library := _dispatch_library(run):
        advice += (
            f" Its {library} dispatcher needs the DeepEP package. Without that, add "
            "`--moe-token-dispatcher-type alltoall`, which is slower than priced."
        )
    elif layout.ep > run.gpu.gpus_per_node:
        advice += " DeepEP does not cover this layout, so its all-to-all is slower than priced."
    return f"#!/usr/bin/env bash\n{run.header(advice)}\n" + "\n".join(lines) + "\n"
