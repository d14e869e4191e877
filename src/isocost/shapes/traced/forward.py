"""One forward pass of a model on the meta device, recorded as its matmuls and its attention.

Weights and activations have only a shape, so nothing large is allocated or computed. Integer and
boolean tensors are real, on the CPU, because routing code reads their values.
"""

import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

TOKENS = 3
"""The length of the traced sequence."""

_aten = torch.ops.aten
_MATMULS = {_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm}
_CPU, _META = torch.device("cpu"), torch.device("meta")
_MOST_REAL_FLOATS = 4096
_MOST_REAL_INTEGERS = 2**26


@dataclass(frozen=True)
class Product:
    """Activations times a weight matrix, or times one expert's slice of a stack of them."""

    weight: str
    inputs: int
    outputs: int
    multiplies: int
    """Over the whole sequence."""


@dataclass(frozen=True)
class Attention:
    """softmax(QKᵀ)V. An indexer, which only scores keys to choose among them, has no values."""

    heads: int
    head_dim: int
    value_dim: int = 0

    @property
    def score_width(self) -> int:
        return self.heads * (self.head_dim + self.value_dim)


@dataclass
class Trace:
    products: list[Product] = field(default_factory=list)
    attentions: list[Attention] = field(default_factory=list)
    indexers: list[Attention] = field(default_factory=list)
    lookups: set[str] = field(default_factory=set)
    """The weights that are read by row, as embeddings are."""
    cache: Any = None


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def _storage(tensor: Tensor) -> int:
    """Views share it."""
    return tensor.untyped_storage()._cdata


def _signature(value: Any) -> Hashable:
    """All that the shape of an operator's result can depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else repr(value)


def _is_discrete(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return False
    if tensor.numel() > _MOST_REAL_INTEGERS:
        raise MemoryError(f"a tensor of shape {tuple(tensor.shape)}")
    return True


def _with_values(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if _is_discrete(tensor) else tensor


def _without_weights(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A new tensor is real if it is discrete or small, on whichever device it was asked for."""
    if "device" not in kwargs:
        return func(*args, **kwargs)
    result = func(*args, **kwargs | {"device": _META})
    if _is_discrete(result) or result.numel() <= _MOST_REAL_FLOATS:
        return func(*args, **kwargs | {"device": _CPU})
    return result


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # A boolean index needs its values to give a shape.
    if func is not _aten.index.Tensor or not args[0].is_meta:
        args, kwargs = tree_map_only(Tensor, lambda it: it.to(_META), (args, kwargs))
    result = func(*args, **kwargs | {"device": _META} if "device" in kwargs else kwargs)
    if func is _aten.topk.default:
        # Every token takes the first k, which are distinct as a router's choices are.
        return result[0], torch.zeros(result[1].shape, dtype=torch.long) + torch.arange(args[1])
    return tree_map_only(Tensor, _with_values, result)


class TimeLimit(TorchDispatchMode):
    """Within this, a PyTorch operator raises TimeoutError after that much processor time."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._deadline = time.thread_time() + seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if time.thread_time() > self._deadline:
            raise TimeoutError("it takes too long")
        return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class _Recorder(TimeLimit):
    def __init__(self, model: nn.Module, seconds: float) -> None:
        super().__init__(seconds)
        self.trace = Trace()
        # Each tensor is kept, so that no other takes over the address of its storage.
        self._weights: dict[int, tuple[str, Tensor]] = {
            _storage(it): (name, it) for name, it in model.named_parameters()
        }
        self._results: dict[Hashable, Tensor] = {}
        self._scores: Attention | None = None
        self._normalised = False

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = list(tensors_in((args, kwargs)))
        if any(each.is_meta for each in inputs):
            result = self._shape_only(func, args, kwargs)
        else:
            result = _without_weights(func, args, kwargs)
        self._record(func.overloadpacket, inputs, result)
        return result

    def _shape_only(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is _aten._local_scalar_dense.default:
            return 0.0 if args[0].is_floating_point() else 0
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if torch.Tag.inplace in func.tags:
            return args[0]
        if func is _aten.index.Tensor:
            return _on_meta(func, args, kwargs)
        # PyTorch works out shapes in Python, slowly, and every layer asks for the same ones.
        key = func, _signature((args, *kwargs.items()))
        if (like := self._results.get(key)) is not None:
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=_META)
        result = _on_meta(func, args, kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._results[key] = result.detach()
        return result

    def _record(self, op: Any, inputs: list[Tensor], result: Any) -> None:
        weights = [self._weights.get(_storage(each), ("",))[0] for each in inputs]
        if op is _aten.embedding and weights[0]:
            self.trace.lookups.add(weights[0])
        elif op in _MATMULS:
            self._record_matmul(inputs[-2], inputs[-1], weights[-2], weights[-1])
        elif op is _aten.convolution and weights[1] and inputs[1].shape[1] > 1:
            outputs, channels = inputs[1].shape[:2]
            multiplies = TOKENS * inputs[1].numel()
            self.trace.products.append(Product(weights[1], channels, outputs, multiplies))
        elif op is _aten._softmax:
            self._normalised = True
        elif weights and all(weights):
            # A cast or scaled copy is still that weight.
            for each in tensors_in(result):
                self._weights.setdefault(_storage(each), (weights[0], each))

    def _record_matmul(self, left: Tensor, right: Tensor, left_name: str, right_name: str) -> None:
        (rows, inner), columns = left.shape[-2:], right.shape[-1]
        products, scores, normalised = self.trace.products, self._scores, self._normalised
        self._scores, self._normalised = None, False
        if left_name and right_name:
            return
        if weight := left_name or right_name:
            outputs = rows if left_name else columns
            products.append(Product(weight, inner, outputs, left.numel() * columns))
        elif scores and normalised and inner == TOKENS:
            self.trace.attentions.append(Attention(scores.heads, scores.head_dim, columns))
        elif columns == TOKENS and products:
            self._scores = Attention(left.numel() // (inner * TOKENS), inner)
            if "indexer" in products[-1].weight and not scores:
                self.trace.indexers.append(self._scores)


def trace_forward(model: nn.Module, seconds: float, **inputs: Any) -> Trace:
    """`model` is a transformers model on the meta device, with eager attention and experts."""
    tokens = torch.ones((1, TOKENS), dtype=torch.long)
    with torch.no_grad(), _Recorder(model, seconds) as recorder:
        output = model.eval()(input_ids=tokens, use_cache=True, return_dict=True, **inputs)
    recorder.trace.cache = output.get("past_key_values", output.get("cache_params"))
    return recorder.trace
