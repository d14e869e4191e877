"""A plan as a config module for torchtitan 0.5, which is configured in Python."""

from dataclasses import asdict
from pathlib import Path
from string import Template

from isocost.messages import exports as messages
from isocost.planning.exports.launch import (
    Checkpoints,
    PricedRun,
    require_llama_blocks,
    require_plain_adamw,
    require_trainable,
    require_whole_experts,
)

MODULE_NAME = "torchtitan_config"

_KEPT_CHECKPOINTS = 4
_LLAMA3_SCALING = (
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)


def checkpoints(run: PricedRun) -> Checkpoints:
    """The latest few, of fp32 weights and Adam's two moments."""
    return Checkpoints(_KEPT_CHECKPOINTS + 1, 12 * run.config.shape.total_params)


def _rope_scaling(run: PricedRun) -> dict[str, object] | None:
    if (scaling := run.model.extras.get("rope_scaling")) is None:
        return None
    kind, sizes = scaling["rope_type"], {name: scaling.get(name) for name in _LLAMA3_SCALING}
    if kind != "llama3" or any(type(size) not in (int, float) for size in sizes.values()):
        raise messages.trainer_cannot_keep_rope_scaling(kind)
    return sizes


def _parallelism(run: PricedRun) -> dict[str, object]:
    layout = run.config.parallelism
    # Context-parallel ranks always shard too, so they count towards the node's share.
    in_node = max(1, min(layout.dp, run.gpu.gpus_per_node // (layout.tp * layout.cp)))
    shards = {"none": 1, "hybrid": in_node}.get(layout.sharding, layout.dp)
    if layout.dp % shards:
        raise messages.trainer_cannot_group_replicas(layout.dp, shards)
    if shards * layout.tp * layout.cp % layout.ep:
        raise messages.trainer_lacks(
            f"expert parallelism over replicas with {layout.sharding!r} sharding"
        )
    # PyTorch's 1F1B needs a micro-batch for each stage. With fewer, GPipe holds no more.
    schedule = "1F1B" if run.config.micro_batches >= layout.pp else "GPipe"
    return {
        "data_parallel_replicate_degree": layout.dp // shards,
        "data_parallel_shard_degree": shards,
        "fsdp_reshard_after_forward": "never" if layout.sharding == "zero2" else "default",
        "tensor_parallel_degree": layout.tp,
        "enable_sequence_parallel": run.config.runtime.sequence_parallel,
        "context_parallel_degree": layout.cp,
        "expert_parallel_degree": layout.ep,
        "pipeline_parallel_degree": layout.pp,
        "pipeline_parallel_schedule": "Interleaved1F1B" if layout.virtual_stages > 1 else schedule,
        "num_pp_microbatches": run.config.micro_batches if layout.pp > 1 else 1,
    }


def _mixture(run: PricedRun) -> dict[str, object] | None:
    shape, routing = run.config.shape, run.model.routing
    if shape.experts == 1:
        return None
    sizes = ("experts", "top_k", "shared_ffn", "dense_layers", "dense_ffn")
    normalise = routing.normalise and shape.top_k > 1
    return (
        {name: getattr(shape, name) for name in sizes} | asdict(routing) | {"normalise": normalise}
    )


def _settings(run: PricedRun) -> dict[str, object]:
    shape, config, optimizer = run.config.shape, run.config, run.config.optimizer
    sizes = ("width", "layers", "ffn", "heads", "kv_heads", "head_dim", "vocab", "tied", "qk_norm")
    is_cosine = config.phase.schedule.kind == "cosine"
    return {
        **{name.upper(): getattr(shape, name) for name in sizes},
        "MIXTURE": _mixture(run),
        "CONTEXT": run.config.phase.context,
        "NORM_EPS": config.norm_eps,
        "ROTARY_BASE": config.rope_theta,
        "ROPE_SCALING": _rope_scaling(run),
        "INIT_STD": optimizer.init_std,
        "ADAMW": {
            name: getattr(optimizer, name) for name in ("lr", "betas", "eps", "weight_decay")
        },
        "NORM_AND_EMBEDDING_DECAY": optimizer.weight_decay if optimizer.decay_all else 0.0,
        "CLIP": optimizer.clip,
        "SCHEDULE": {
            "warmup_steps": config.phase.warmup_steps,
            # With no ratio, the decay starts where the warm-up ends.
            "decay_ratio": None if is_cosine else config.phase.schedule.cooldown,
            "decay_type": "cosine" if is_cosine else "linear",
            "min_lr_factor": config.phase.schedule.floor,
        },
        "TRAINING": {
            "steps": config.steps,
            "num_tokens_per_train_step": config.phase.batch_tokens,
            "num_tokens_per_microbatch_per_dp_rank": run.config.parallelism.micro_batch
            * run.config.phase.context,
        },
        "PARALLELISM": _parallelism(run),
        "STAGE_LAYERS": run.stage_layers,
        "RECOMPUTE": run.config.parallelism.recompute,
        "COMPILE": run.config.runtime.compiled,
        "CHECKPOINT_STEPS": run.checkpoint_steps,
        "KEPT_CHECKPOINTS": _KEPT_CHECKPOINTS,
        # Without a pipeline, a step of validation is one micro-batch.
        "VALIDATION": {
            "freq": run.evaluation_steps,
            "steps": run.evaluation_batches
            * (run.config.micro_batches if run.config.parallelism.pp == 1 else 1),
        },
    }


def _literal(value: object) -> str:
    if not isinstance(value, dict):
        return repr(value)
    return "{\n" + "".join(f'    "{key}": {item!r},\n' for key, item in value.items()) + "}"


def torchtitan_module(run: PricedRun) -> str:
    layout, shape = run.config.parallelism, run.config.shape
    require_plain_adamw(run)
    require_llama_blocks(run, "rope_scaling")
    require_trainable(run, "bf16")
    require_whole_experts(run)
    if not shape.gated:
        raise messages.trainer_needs_gated_ffn()
    if layout.sharding == "zero1" and layout.dp > 1:
        raise messages.trainer_lacks("zero1 sharding")
    if layout.pp > 1 and shape.tied:
        raise messages.trainer_cannot_pipeline_tied()
    settings = "\n".join(f"{name} = {_literal(it)}" for name, it in _settings(run).items())
    header = run.header(
        f"It needs room for {checkpoints(run)}. "
        "Set the tokenizer and data below. With torchtitan 0.5, run in this folder on every node:",
        f"{run.torchrun()} -m torchtitan.train --module {MODULE_NAME} --config planned",
    )
    template = Path(__file__).with_name(f"{MODULE_NAME}.py.in").read_text()
    return f"{header}\n{Template(template).substitute(settings=settings)}"
