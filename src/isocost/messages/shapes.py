"""Refusals and warnings about model shapes and Hugging Face configs."""

from isocost.errors import current_interface, diagnostic
from isocost.messages import input_error, option
from isocost.units import format_count

# Shapes


@input_error
def dimension_out_of_range(name: str, size: int, least: int, most: int) -> str:
    return f"{name} is {size}. Give a whole number from {least} to {most:,}."


@input_error
def kv_heads_do_not_divide(kv_heads: int, heads: int) -> str:
    return (
        f"Cannot share {kv_heads} key-value heads among {heads} heads. Choose kv_heads that "
        f"divides {heads}."
    )


@input_error
def top_k_out_of_range(top_k: int, experts: int) -> str:
    return f"top_k is {top_k}. Give 1 to {experts}, the experts."


@input_error
def size_needs_experts(name: str) -> str:
    return f"{option(name)} is a size of a mixture of experts. Give {option('experts')} too."


@input_error
def no_layer_left_for_experts(dense_layers: int, layers: int) -> str:
    return f"dense_layers is {dense_layers}. Give fewer than the {layers} layers of the mixture."


@input_error
def heads_do_not_divide_width(width: int, heads: int) -> str:
    return (
        f"Cannot split a width of {width} into {heads} heads. Choose heads that divide {width}, "
        "or give head_dim."
    )


@input_error
def too_few_block_params(block_params: float, ratio: float, smallest_width: int) -> str:
    return (
        f"{format_count(block_params)} block parameters at a ratio of {ratio:g} need a width "
        f"under {smallest_width}. Ask for more parameters, as in 400M."
    )


@diagnostic
def block_params_label() -> str:
    return "The block parameter count"


@input_error
def ffn_given_for_matched_shapes(name: str) -> str:
    return f"The feed-forward width is what matches the shapes. Drop {option(name)}."


@input_error
def shared_experts_fill_matched_shape(shared_ffn: int, ffn: int) -> str:
    return (
        f"Shared experts of {shared_ffn:,} leave routed ones no room in a feed-forward of {ffn:,}. "
        f"Give a smaller {option('shared_ffn')}."
    )


@input_error
def no_aspect_ratios() -> str:
    example = option("ratios", [32, 128] if current_interface() == "python" else "32 128")
    return f"No ratio was given. Give at least one, as in {example}."


@diagnostic
def recurrent_speed_is_a_guess(name: str, layers: int) -> str:
    return (
        f"The speed of {name} is a guess, and may lie outside its range: {layers} of its layers "
        "have linear attention, a state-space model or a convolution, and no measurement behind "
        "the speed model has. Time it before you rely on it."
    )


@diagnostic
def irregular_speed_is_a_guess(name: str) -> str:
    return (
        f"The speed of {name} is a guess, and may lie outside its range: its layers are priced as "
        "plain ones with the same FLOPs. Time it before you rely on it."
    )


# Finding a model


@input_error
def not_a_model(model: str) -> str:
    return (
        f"{model!r} is not a model, and no such file exists. Give WIDTHxLAYERS such as 1024x32, "
        "the path of a config.json, or a hub name such as Qwen/Qwen3-4B."
    )


@input_error
def model_fixes_its_sizes(model: str, names: list[str]) -> str:
    settings = "arguments" if current_interface() == "python" else "flags"
    return (
        f"{model} fixes its own {', '.join(names)}. Drop those {settings}, or give the model as "
        "WIDTHxLAYERS."
    )


@input_error
def model_path_or_hub_name(text: str, name: str) -> str:
    return (
        f"{text} does not exist. Check the path, or, if you mean the model on the hub, write "
        f"https://huggingface.co/{name}."
    )


@input_error
def hub_model_gated(name: str) -> str:
    return (
        f"{name} is gated. Accept its terms at https://huggingface.co/{name} and run `hf auth "
        "login`, or give the path of its config.json."
    )


@input_error
def hub_model_not_found(name: str) -> str:
    return (
        f"{name} is neither a path here nor a public model on the hub. Check the spelling, and "
        "for a private model run `hf auth login`."
    )


@input_error
def hub_model_without_config(name: str) -> str:
    return f"{name} has no config.json on the hub. Name the model's transformers repository."


@input_error
def hub_unreachable(name: str, cause: str) -> str:
    return (
        f"Cannot fetch {name} from the hub ({cause:.200}). Check the name and the connection, "
        "or give the path of its config.json."
    )


# Hugging Face configs


@input_error
def in_model_config(model: str, cause: str) -> str:
    return f"{model}: {cause}"


@input_error
def no_model_type() -> str:
    return "It has no model_type, so it is not a Hugging Face model's config.json."


def _did_you_mean(nearest: list[str]) -> str:
    return f" Did you mean {nearest[0]}?" if nearest else ""


def _give_sizes() -> str:
    return f"give its sizes as WIDTHxLAYERS with {option('ffn')} and {option('heads')}."


@input_error
def unknown_family(family: str, version: str, nearest: list[str]) -> str:
    return (
        f"Unknown model_type {family!r:.60}: transformers {version} has no causal language model "
        f"of that name that can be read.{_did_you_mean(nearest)} For a new family, upgrade "
        f"transformers, or {_give_sizes()}"
    )


@input_error
def family_needs_transformers(family: str, nearest: list[str]) -> str:
    return (
        f"The model_type {family!r:.60} is not built in.{_did_you_mean(nearest)} Reading it needs "
        "PyTorch and transformers 5.27 or newer. In a clone of isocost, run "
        f'pip install ".[models]", or {_give_sizes()}'
    )


@input_error
def transformers_cannot_build(family: str, version: str, cause: str) -> str:
    return (
        f"transformers {version} cannot build and run this {family} ({cause:.200}). Check the "
        f"config, or {_give_sizes()}"
    )


@input_error
def config_value_too_large(key: str, value: int, most: int) -> str:
    return f"{key} is {value!r:.40}. A model is read only up to {most:,}."


@input_error
def uncountable_encoder_decoder(family: str) -> str:
    return f"{family} has an encoder and a decoder. Only a causal decoder can be counted."


@input_error
def uncountable_attention(family: str) -> str:
    return (
        f"The attention or the cache of {family} is of a kind that cannot be counted. For a "
        f"rough figure, {_give_sizes()}"
    )


@input_error
def uncountable_experts(module: str) -> str:
    return f"The experts in {module} cannot be counted: a token's share of them is unclear."


@input_error
def weights_unused_by_text(weight: str) -> str:
    return (
        f"Text alone never meets some of its weights, such as {weight}, so its decoder cannot be "
        "counted apart."
    )


@input_error
def uncountable_config_key(key: str) -> str:
    return (
        f"{key} cannot be counted: only causal decoders with uniform layers can. Remove it to "
        "count the model without it."
    )


@input_error
def text_config_not_an_object(value: object) -> str:
    return f"text_config is {value!r:.40}. Give the text decoder's settings, in braces."


@input_error
def config_value_not_a_size(key: str, value: object, least: int) -> str:
    return f"{key} is {value!r:.40}. Give a whole number from {least} up."


@input_error
def config_value_not_a_flag(key: str, value: object) -> str:
    return f"{key} is {value!r:.40}. Give true or false, without quotes."


@input_error
def config_value_not_a_list(key: str, value: object, kind: str) -> str:
    return f"{key} is {value!r:.40}. Give a list of {kind} values."


@input_error
def uncountable_layer_types(layers: int, kind: str) -> str:
    return (
        f"layer_types must name full_attention or {kind} for each of the {layers} "
        "layers. Other kinds of layer cannot be counted."
    )


@input_error
def too_many_experts_per_token(top_k: int, experts: int) -> str:
    return f"num_experts_per_tok is {top_k}. Give at most the {experts} experts."


@input_error
def config_heads_do_not_divide_width(width: int, heads: int) -> str:
    return f"Cannot split a width of {width} into {heads} heads. Correct either."


@input_error
def uncountable_moe_layer_freq() -> str:
    return (
        "moe_layer_freq cannot be counted: DeepSeek's code obeys it and transformers does not. "
        "Set it to 1."
    )


@input_error
def custom_code_changes_count(keys: list[str], family: str) -> str:
    return (
        f"{', '.join(keys[:5])} would change the count, but {family} has no such setting, and "
        "the code that auto_map names is not read. Use the model_type and keys of a family "
        f"that has, or remove auto_map to count a plain {family}."
    )


# How a shape differs from its checkpoint. `Shape.caveat` stores these as plain text.


@diagnostic
def without_vision_tower(and_audio: bool) -> str:
    towers = "vision and audio towers" if and_audio else "vision tower"
    return f"as its text decoder, without the {towers}"


@diagnostic
def with_chunks_as_window() -> str:
    return "with its chunks of attention as a sliding window"


@diagnostic
def with_sparse_attention_as_window() -> str:
    return "with its sparse attention as a window over a full cache"


@diagnostic
def with_sparse_attention_as_full() -> str:
    return "with its sparse attention as full attention"


@diagnostic
def with_no_empty_experts() -> str:
    return "as if no token chose an expert that does nothing"


@diagnostic
def as_causal_decoder() -> str:
    return "as a causal decoder, though the config is an encoder's"


@diagnostic
def as_transformers_builds_it() -> str:
    return "as transformers builds it, not the code that auto_map names"


@diagnostic
def without_multi_token_prediction() -> str:
    return "without the multi-token prediction layers"


@diagnostic
def without_ignored_experts(family: str, key: str) -> str:
    return f"without experts, since {family} ignores {key}"


@diagnostic
def with_language_model_head(architecture: str) -> str:
    return f"with a language-model head, which {architecture} may lack"


@diagnostic
def counted_with_caveat(caveat: str) -> str:
    return f"Counted {caveat}."
