"""A traced model's parameters, sorted into embeddings, experts and feed-forwards, and counted."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch

from isocost.messages import shapes as messages
from isocost.shapes.shape import Shape
from isocost.shapes.traced.forward import TOKENS, Trace

_MOST_UNUSED_SHARE = 0.01
_ROUTED = re.compile(r"(^|\.)experts\.")
_FEED_FORWARD = re.compile(
    r"mlp|feed_?forward|ff(ns?)?\.|moe|shared_expert|\.fc\d\.|mixer\.(up|down)_proj"
    r"|\d\.(intermediate|output)\.dense"
)


@dataclass(frozen=True)
class _Routed:
    """One layer's routed experts."""

    experts: int
    top_k: int
    ffn: int
    gated: bool
    idle_params: int
    matmul_weights: int


class Weights:
    """The model's parameters, by what a token does with each."""

    def __init__(self, model: Any, trace: Trace) -> None:
        self._model, self._products = model, trace.products
        self.parameters = dict(model.named_parameters())
        self.sizes = {name: each.numel() for name, each in self.parameters.items()}
        self._multiplies: Counter[str] = Counter()
        for product in trace.products:
            self._multiplies[product.weight] += product.multiplies
        self.head = trace.products[-1]
        self.embeddings = trace.lookups | {self.head.weight}
        self.matrices = [name for name in self._multiplies if name not in self.embeddings]
        self._uses = {
            name: round(multiplies / (TOKENS * self.sizes[name]))
            for name, multiplies in self._multiplies.items()
            if not _owner(name)
        }
        self.routed = {
            owner: self._routed(owner) for owner in set(map(_owner, self.matrices)) if owner
        }

    def total(self, names: Any) -> int:
        return sum(self.sizes[name] for name in names)

    def _routed(self, owner: str) -> _Routed:
        held = [name for name in self.sizes if name.startswith(f"{owner}.")]
        stacks = [
            name for name in held if self._multiplies[name] and self.parameters[name].ndim > 2
        ]
        stacks = stacks or [name for name in held if self._multiplies[name]]
        module = self._model.get_submodule(owner)
        experts = getattr(module, "num_experts", None) or self.parameters[stacks[0]].shape[0]
        # A looped model visits the layer more than once.
        passes = sum(
            inside for inside, _ in groupby(each.weight in held for each in self._products)
        )
        multiplies = sum(self._multiplies[name] for name in stacks)
        top_k, rest = divmod(multiplies * experts, TOKENS * passes * self.total(stacks))
        if top_k == experts:
            # Llama 4's reference code runs every expert and keeps the chosen ones' results.
            top_k = getattr(self._model.config, "num_experts_per_tok", experts)
        if rest or any(self.parameters[name].shape[0] % experts for name in held):
            raise messages.uncountable_experts(owner)
        last = next(each for each in reversed(self._products) if each.weight in stacks)
        weights = self.total(stacks) // experts
        return _Routed(
            experts=experts,
            top_k=top_k,
            ffn=last.inputs,
            gated=weights >= 3 * last.inputs * last.outputs,
            idle_params=self.total(held) // experts * (experts - top_k),
            matmul_weights=passes * top_k * weights,
        )

    @property
    def matmul_weights(self) -> int:
        """A weight counts once for each time that a token is multiplied by it."""
        routed = sum(each.matmul_weights for each in self.routed.values())
        return routed + sum(count * self.sizes[name] for name, count in self._uses.items())

    def check_countable(self) -> None:
        """Experts in any other form, or another model's weights, would be counted as active."""
        stacks = [
            name for name, uses in self._uses.items() if self.parameters[name].ndim > 2 and not uses
        ]
        if experts := [*stacks, *filter(_FEED_FORWARD.search, self.embeddings)]:
            raise messages.uncountable_experts(experts[0])
        layers = (it for it in self._model.named_modules() if isinstance(it[1], torch.nn.Linear))
        names = (f"{name}.weight" for name, _ in layers)
        unused = [name for name in names if name in self.sizes and not self._multiplies[name]]
        if self.total(unused) > _MOST_UNUSED_SHARE * self.total(self.sizes):
            raise messages.weights_unused_by_text(unused[0])

    def feed_forward(self, width: int, layers: int) -> dict[str, Any]:
        """The sizes of the commonest kind of layer, with the others as its dense layers."""
        common = {
            it
            for it in self.matrices
            if _FEED_FORWARD.search(it) and not _owner(it) and "norm" not in it
        }
        inner: Counter[str] = Counter()
        for each in {it.weight: it for it in self._products if it.weight in common}.values():
            if each.outputs == width and (each.inputs != width or not _is_input(each.weight)):
                inner[_layer(each.weight)] += each.inputs
        if routed := {_layer(owner): each for owner, each in sorted(self.routed.items())}:
            usual, ffn_layers = commonest(routed.values()), min(layers, len(routed))
            sizes = {"ffn": usual.ffn, "gated": usual.gated}
            sizes |= {"experts": usual.experts, "top_k": usual.top_k}
            sizes["shared_ffn"] = commonest(inner[layer] for layer in routed)
            sizes["shared_gate"] = any("shared_expert_gate" in name for name in common)
            others = [ffn for layer, ffn in inner.items() if layer not in routed]
        elif inner:
            ffn = commonest(inner.values())
            sizes = {"ffn": ffn, "gated": self.total(common) > 2.5 * width * inner.total()}
            others = [each for each in inner.values() if each != ffn]
            calls = sum(
                it.weight in common and (it.inputs, it.outputs) == (ffn, width)
                for it in self._products
            )
            ffn_layers = min(layers - len(others), calls)
        else:
            sizes, others, ffn_layers = {"ffn": 1}, [], 0
        dense_layers = layers - ffn_layers
        dense_ffn = sum(others) // dense_layers if dense_layers else 0
        return sizes | {"dense_layers": dense_layers, "dense_ffn": dense_ffn}


def _owner(weight: str) -> str:
    """The module of routed experts that holds this weight, if any does."""
    match = _ROUTED.search(weight)
    return weight[: match.end() - 1] if match else ""


def _is_input(weight: str) -> bool:
    """Where a feed-forward is as wide as the model, only its name tells a matrix's place."""
    return bool(re.search(r"gate|up_|fc1|w1|w3|router", weight.rsplit(".", 2)[-2]))


def _layer(weight: str) -> str:
    match = re.match(r".*?\.\d+\.", weight)
    return match[0] if match else ""


def commonest(values: Any) -> Any:
    return Counter(values).most_common(1)[0][0]


def with_counts(shape: Shape, weights: Weights) -> Shape:
    """With the extras that make its counts those of the modules."""
    embedding, matrices = weights.total(weights.embeddings), weights.total(weights.matrices)
    idle = sum(each.idle_params for each in weights.routed.values())
    vectors = weights.total(weights.sizes) - embedding - matrices
    shape = replace(
        shape,
        extra_block_params=matrices - shape.block_params - shape.router_params,
        extra_vector_params=vectors - shape.vector_params,
        extra_embedding_params=embedding - shape.embedding_params,
        extra_idle_params=idle - shape.idle_params,
    )
    return replace(shape, extra_matmul_weights=weights.matmul_weights - shape.matmul_weights)
