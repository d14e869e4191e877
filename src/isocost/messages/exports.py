"""Diagnostics of a plan's launch files: why a tool gets no file, and why an export is refused."""

from collections.abc import Sequence

from isocost.errors import Diagnostic, diagnostic
from isocost.messages import input_error, no_answer, option

# The model's config.json


@input_error
def model_setting_not_a_number(key: str, value: object) -> str:
    return f"The config's {key} is {value!r:.40}. Give a number, without quotes."


@input_error
def rope_settings_not_an_object(value: object) -> str:
    return f"The config's rope settings are {value!r:.40}. Give an object or null."


@diagnostic
def max_positions_raised(positions: int, context: int, theta: float, suited_theta: float) -> str:
    text = (
        f"The config's max_position_embeddings of {positions:,} is raised to the planned "
        f"context, {context:,}."
    )
    if theta < suited_theta:
        text += (
            f" Its rope_theta of {theta:,.0f} is kept; {suited_theta:,.0f} would suit that context."
        )
    return text


# Why a tool gets no file. Each is a clause that follows the tool's name.


@no_answer
def trainer_lacks(feature: str) -> str:
    return f"it has no {feature}"


@no_answer
def export_not_set_up_for(feature: str) -> str:
    return f"it is not set up for {feature}"


@no_answer
def export_needs_plain_decoder(features: Sequence[str]) -> str:
    return f"it is set up for Llama-style decoders, and this has {', '.join(features)}"


@no_answer
def export_needs_llama_blocks(model_type: str) -> str:
    return f"it is set up for Llama's blocks, and those of {model_type} differ"


@no_answer
def export_needs_adamw() -> str:
    return "it is only set up for AdamW"


@no_answer
def trainer_cannot_keep(key: str, value: object) -> str:
    return f"it cannot keep the config's {key} of {value}"


@no_answer
def trainer_cannot_keep_rope_scaling(rope_type: str) -> str:
    return f"it cannot keep the config's rope_scaling of {rope_type} with these settings"


@no_answer
def trainer_needs_whole_rope_theta(theta: float) -> str:
    return f"it takes a whole number for the config's rope_theta of {theta}"


@no_answer
def trainer_keeps_master_weights() -> str:
    return "it keeps fp32 master weights, which were not priced"


@no_answer
def trainer_needs_gated_ffn() -> str:
    return "its feed-forward is always gated"


@no_answer
def trainer_cannot_split_heads(kv_heads: int, tp: int) -> str:
    return f"it cannot split {kv_heads} key-value heads over {tp} GPUs"


@no_answer
def trainer_cannot_split_ffn(ffn: int, tp: int) -> str:
    return f"it cannot split a feed-forward of {ffn} over {tp} GPUs"


@no_answer
def trainer_cannot_spread_experts(experts: int, ep: int) -> str:
    return f"it cannot spread {experts} experts evenly over {ep} GPUs of a stage"


@no_answer
def trainer_keeps_experts_whole(tp: int) -> str:
    return f"it keeps each expert whole, so its expert-parallel GPUs must be a multiple of {tp}"


@no_answer
def trainer_needs_aligned_experts(multiple: int) -> str:
    return f"its grouped matmuls need the width and an expert's to be multiples of {multiple}"


@no_answer
def trainer_cannot_split_vocab(tp: int) -> str:
    return f"it cannot split the vocabulary over {tp} GPUs"


@no_answer
def trainer_cannot_split_context(pieces: int) -> str:
    return f"it cannot cut the context into {pieces} equal pieces"


@no_answer
def trainer_cannot_split_batch(global_batch: int) -> str:
    return f"{global_batch} sequences do not make whole micro-batches for every replica"


@no_answer
def trainer_cannot_group_replicas(replicas: int, shards: int) -> str:
    return f"it cannot shard {replicas} replicas in groups of {shards}"


@no_answer
def trainer_needs_layer_per_stage() -> str:
    return "its pipeline needs a layer for each stage"


@no_answer
def trainer_cannot_interleave() -> str:
    return "its interleaved pipeline needs micro-batches in multiples of its stages"


@no_answer
def trainer_cannot_pipeline_sharded(sharding: str) -> str:
    return f"it is not set up to pipeline with {sharding}"


@no_answer
def trainer_cannot_pipeline_tied() -> str:
    return "it cannot pipeline a tied embedding"


@diagnostic
def trainer_has_no_layout() -> str:
    return "it has no layout for this model that fits these GPUs"


@no_answer
def exported_shape_differs_from_config() -> str:
    return "the shape differs from its config"


@no_answer
def no_transformers_family(features: str) -> str:
    return f"transformers has no family with {features}"


# The folder


@input_error
def export_would_replace(file: str) -> str:
    return (
        f"Exporting would replace {file}, which was edited or is not from an export. "
        "Remove it, or name another folder."
    )


@no_answer
def no_trainer_takes_plan(reasons: Sequence[tuple[str, Diagnostic]]) -> str:
    listed = "; ".join(f"{tool}: {reason}" for tool, reason in reasons)
    if len(reasons) > 1 and len({reason for _, reason in reasons}) == 1:
        listed = f"for each, {reasons[0][1]}"
    if len(reasons) == 1:
        return (
            f"The chosen trainer cannot be given this plan ({listed}). Drop {option('stack')} to "
            f"try the others, or {option('export')} to see the plan alone."
        )
    return (
        f"No trainer can be given this plan ({listed}). "
        f"Drop {option('export')} to see the plan alone."
    )


@diagnostic
def priced_trainer_has_no_file(trainer: str, reason: Diagnostic) -> str:
    return (
        f"The plan is priced on {trainer}, which gets no file: {reason}. The trainers that get one "
        "have their own prices, among the details."
    )
