"""From what a user names as MODEL to a shape: WIDTHxLAYERS, or a Hugging Face config.json."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, TypedDict, Unpack

from isocost.arguments import given, option_group
from isocost.errors import InputError
from isocost.files import FilePath, read_settings
from isocost.messages import shapes as messages
from isocost.shapes.configs import Config
from isocost.shapes.families import FAMILIES
from isocost.shapes.shape import Shape, make_shape

Model = str | Path | Shape
"""`WIDTHxLAYERS`, `WIDTHxLAYERSxFFN`, a Hugging Face config.json, a hub name, or a `Shape`."""

CONFIG_FILE = "config.json"
WIDTH_BY_LAYERS = re.compile(r"\s*(\d{1,9})\s*[xX×]\s*(\d{1,9})\s*(?:[xX×]\s*(\d{1,9})\s*)?")

USUAL_TOP_K = 2

# Each with the value that a dense model has.
_MIXTURE_SIZES = {"top_k": 1, "expert_ffn": None, "shared_ffn": 0, "dense_layers": 0}
_HUB_NAME = re.compile(
    r"(?P<site>https://huggingface\.co/)?(?P<name>\w[\w.-]{,95}/\w[\w.-]{,95})/?", re.A
)
_FILE_SUFFIXES = (".json", ".toml", ".yaml", ".yml", ".txt", ".csv", ".safetensors", ".pt")
# Models that are older than owners on the hub, and still go by these names.
_OWNERLESS = {
    **{f"gpt2{size}": f"openai-community/gpt2{size}" for size in ("", "-medium", "-large", "-xl")},
    "distilgpt2": "distilbert/distilgpt2",
}
_NOT_CAUSAL = ("add_cross_attention", "use_bidirectional_attention")
_MULTI_TOKEN_PREDICTION = (
    *("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules", "mtp_num_hidden_layers"),
)
_OLDEST_TRANSFORMERS = (5, 27)
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@option_group("Model")
class ShapeOptions(TypedDict, total=False):
    """The sizes that `WIDTHxLAYERS` leaves open."""

    ffn: Annotated[
        int | None, "Feed-forward width. Default: 8/3 of the width, or 4 times if plain."
    ]
    heads: Annotated[int | None, "Attention heads. Default: of size 64, or 128 from width 2,048."]
    kv_heads: Annotated[int | None, "Key-value heads. Default: as many as heads."]
    head_dim: Annotated[int | None, "Size of a head. Default: width / heads."]
    vocab: Annotated[int | None, "Rows of the embedding. Default: 50,304."]
    tied: Annotated[bool, "Share the embedding with the output head."]
    plain_ffn: Annotated[bool, "Two feed-forward matrices in place of three gated ones."]
    qk_norm: Annotated[bool, "Normalise queries and keys."]
    experts: Annotated[int | None, "Routed experts in a layer. Default: a dense model."]
    top_k: Annotated[int | None, "Routed experts that a token visits. Default: 2."]
    expert_ffn: Annotated[int | None, "Feed-forward width of one routed expert. Default: --ffn."]
    shared_ffn: Annotated[int | None, "Summed width of the experts that every token visits."]
    dense_layers: Annotated[int | None, "Leading layers with one feed-forward and no experts."]


def resolve_model(model: Model, **options: Unpack[ShapeOptions]) -> Shape:
    features = shape_features(**options)
    if isinstance(model, str) and (shape := typed_shape(model, features)):
        return shape
    if features:
        raise messages.model_fixes_its_sizes(str(model), list(features))
    if isinstance(model, Shape):
        return model
    return load_shape(model)


def shape_features(**options: Unpack[ShapeOptions]) -> dict[str, Any]:
    """The options that were given, as arguments of `make_shape`."""
    features = given(options)
    if features.pop("plain_ffn", False):
        features["gated"] = False
    return features


def typed_shape(text: str, features: Mapping[str, Any]) -> Shape | None:
    """The shape of `WIDTHxLAYERS` or `WIDTHxLAYERSxFFN`, or None for other text."""
    if not (match := WIDTH_BY_LAYERS.fullmatch(text)):
        return None
    sizes = {**features, "ffn": int(match[3])} if match[3] else features
    return make_shape(int(match[1]), int(match[2]), **with_mixture_defaults(sizes))


def with_mixture_defaults(features: Mapping[str, Any]) -> dict[str, Any]:
    """Typed sizes with the usual top-k. Those that only a mixture has need its experts."""
    if features.get("experts", 1) <= 1:
        stray = [name for name, idle in _MIXTURE_SIZES.items() if features.get(name, idle) != idle]
        if stray:
            raise messages.size_needs_experts(stray[0])
        return dict(features)
    return {"top_k": USUAL_TOP_K, **features}


def load_shape(model: FilePath) -> Shape:
    """The shape in a config.json, in a folder that holds one, or under a name on the hub."""
    settings = read_settings(_locate(model))
    try:
        return shape_from_config(settings)
    except InputError as error:
        raise messages.in_model_config(str(model), error.diagnostic) from error


def shape_from_config(settings: Mapping[str, Any]) -> Shape:
    """The causal language model that transformers builds from these settings."""
    return _shape_from_json(json.dumps(dict(settings)))


@lru_cache(maxsize=32)
def _shape_from_json(config: str) -> Shape:
    """Cached, since a command may ask again for a model that takes seconds to trace."""
    settings = json.loads(config)
    if not isinstance(settings.get("model_type"), str):
        raise messages.no_model_type()
    text = _text_decoder(settings)
    shape = _read(text or settings, settings["model_type"])
    if any(map((text or settings).get, _MULTI_TOKEN_PREDICTION)):
        shape = shape.noting(messages.without_multi_token_prediction())
    if text:
        hears = bool(settings.get("audio_config"))
        shape = shape.noting(messages.without_vision_tower(and_audio=hears))
    classes = Config(settings).items("architectures", str)
    if classes and not classes[0].endswith(_LANGUAGE_MODELS):
        shape = shape.noting(messages.with_language_model_head(classes[0]))
    return replace(shape, config=config)


def _read(settings: Mapping[str, Any], outer_family: str) -> Shape:
    family = settings["model_type"]
    # Gemma 4's "vision" leaves text causal.
    if key := next(
        (it for it in _NOT_CAUSAL if settings.get(it) not in (None, False, "vision")), None
    ):
        raise messages.uncountable_config_key(key)
    if family in FAMILIES:
        if settings.get("per_layer_config"):
            raise messages.uncountable_config_key("per_layer_config")
        return FAMILIES[family].read(settings)
    return _traced_reader(family).shape_from_modules(settings, outer_family)


def _traced_reader(family: str) -> ModuleType:
    """The reader for any family, which is slow to import."""
    from importlib.metadata import version

    installed = all(map(find_spec, ("torch", "transformers")))
    release = re.findall(r"\d+", version("transformers"))[:2] if installed else []
    if tuple(map(int, release)) < _OLDEST_TRANSFORMERS:
        nearest = get_close_matches(family.lower(), FAMILIES, n=1, cutoff=0.85)
        raise messages.family_needs_transformers(family, nearest)
    from isocost.shapes.traced import reader

    return reader


def _text_decoder(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The settings of a multimodal model's text decoder, or None for a model of text alone."""
    family, given_text = settings["model_type"], settings.get("text_config")
    if family in FAMILIES:
        return None
    if given_text is not None and not isinstance(given_text, dict):
        raise messages.text_config_not_an_object(given_text)
    text = dict(given_text or {})
    if given_text is not None and f"{family}_text" in FAMILIES:
        text.setdefault("model_type", f"{family}_text")
    if "model_type" not in text:
        if (usual := _traced_reader(family).text_config(settings)) is None:
            return None
        text = usual if given_text is None else {**text, "model_type": usual["model_type"]}
    if not isinstance(text["model_type"], str):
        raise messages.no_model_type()
    # The output head belongs to the outer model. Gemma's is tied unless that says otherwise.
    if family.startswith("gemma"):
        text["tie_word_embeddings"] = settings.get("tie_word_embeddings", True)
    elif settings.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    return text


def _locate(model: FilePath) -> Path:
    # Where text cannot be a path at all, pathlib raises and os.path does not.
    path = os.path.expanduser(model)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return Path(path, CONFIG_FILE) if Path(path).is_dir() else Path(path)
    name = _hub_name(model.strip()) if isinstance(model, str) else None
    if name is None:
        raise messages.not_a_model(str(model))
    return _download(name)


def _hub_name(text: str) -> str | None:
    """None for anything that looks like a mistyped path, which must not leave this machine."""
    match = _HUB_NAME.fullmatch(_OWNERLESS.get(text.lower(), text))
    if not match or match["name"].lower().endswith(_FILE_SUFFIXES):
        return None
    if not match["site"] and Path(match["name"]).parent.is_dir():
        raise messages.model_path_or_hub_name(text, match["name"])
    return match["name"]


def _download(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, CONFIG_FILE))
    except errors.GatedRepoError as error:
        raise messages.hub_model_gated(name) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise messages.hub_model_not_found(name) from error
    except errors.RemoteEntryNotFoundError as error:
        raise messages.hub_model_without_config(name) from error
    except OSError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise messages.hub_unreachable(name, reason) from error
