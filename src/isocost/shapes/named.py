"""From what a user types for MODEL to a shape."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack

from isocost.errors import InputError
from isocost.options import given
from isocost.shapes.shape import Shape, make_shape

Model = str | Path | Shape
"""`WIDTHxLAYERS`, `WIDTHxLAYERSxFFN`, a Hugging Face config.json, a hub name, or a `Shape`."""

WIDTH_BY_LAYERS = re.compile(r"\s*(\d{1,9})\s*[xX×]\s*(\d{1,9})\s*(?:[xX×]\s*(\d{1,9})\s*)?")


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
    return make_shape(int(match[1]), int(match[2]), **sizes)


def resolve_model(model: Model, **options: Unpack[ShapeOptions]) -> Shape:
    features = shape_features(**options)
    if isinstance(model, str) and (shape := typed_shape(model, features)):
        return shape
    if features:
        raise InputError(
            f"{model} fixes its own {', '.join(features)}. Drop those flags, or give the model "
            "as WIDTHxLAYERS."
        )
    if isinstance(model, Shape):
        return model
    from isocost.shapes.hugging_face import load_shape

    return load_shape(model)
