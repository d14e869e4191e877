"""The sizes of a decoder, and the parameters and training FLOPs that follow from them.

The counts use arithmetic alone, with no branches. They are exact integers for one `Shape`, and
the same code counts thousands of shapes at once in a `ShapeArrays`.
"""

from dataclasses import MISSING, Field, dataclass, field, fields, replace
from typing import Any, Generic, Literal, TypeVar

from isocost.errors import Diagnostic
from isocost.messages import shapes as messages

Count = TypeVar("Count", bound=Any)
Flag = TypeVar("Flag", bound=Any)
Convention = Literal["palm", "6n", "kaplan", "chinchilla", "causal"]

DEFAULT_VOCAB = 50_304
MAX_DIMENSION = 10_000_000
_MOST_PARAMS = 10**15
_IRREGULAR_SHARE = 0.1
"""Of the block weights. With more than this outside the formulas, a speed is only a guess."""

DEFAULT_CONTEXT = 2048
TRAINING_FLOPS_PER_WEIGHT = 6
SERVING_FLOPS_PER_WEIGHT = 2
TEXTBOOK_MFU = 0.4
"""The model FLOPs utilisation that a back-of-the-envelope budget assumes."""
CONVENTIONS: dict[Convention, str] = {
    "palm": "6 per matmul weight, plus the full attention square",
    "6n": "6 per active parameter, embeddings included; no attention",
    "kaplan": "6 per block weight; no attention, no logits",
    "chinchilla": "as palm, plus the softmax and the embedding lookup as a matmul",
    "causal": "as palm, but only the keys that the mask and any window leave",
}

# Defaults that type-check both as numbers and as arrays.
_ZERO: Any = 0
_ONE: Any = 1
_TWO: Any = 2
_NO: Any = False
_YES: Any = True


@dataclass(frozen=True, kw_only=True)
class Dimensions(Generic[Count, Flag]):
    """The defaults describe a Llama-style dense decoder. Zero switches a feature off."""

    width: Count
    layers: Count
    ffn: Count
    """Inner width of one feed-forward matrix; of one routed expert, in a mixture."""
    heads: Count
    kv_heads: Count
    head_dim: Count
    """Size of a query or key head."""
    vocab: Count
    gated: Flag = _YES
    tied: Flag = _NO

    qk_norm: Flag = _NO
    qk_norm_spans_heads: Flag = _NO
    """The gains cover all heads together (OLMo 2), not one head shared by all."""
    norms_per_layer: Count = _TWO
    """Norms with a learned gain. Zero means that the final norm has none either."""
    norm_bias: Flag = _NO
    qkv_bias: Flag = _NO
    attention_output_bias: Flag = _NO
    ffn_bias: Flag = _NO
    learned_positions: Count = _ZERO

    window: Count = _ZERO
    windowed_layers: Count = _ZERO

    experts: Count = _ONE
    top_k: Count = _ONE
    shared_ffn: Count = _ZERO
    """Summed inner width of the experts that every token visits."""
    shared_gate: Flag = _NO
    """A learned gate scales the shared experts' output (Qwen 2)."""
    dense_layers: Count = _ZERO
    """Layers of a mixture that have one feed-forward of `dense_ffn` in place of experts."""
    dense_ffn: Count = _ZERO

    kv_rank: Count = _ZERO
    """Latent attention: the size that keys and values are compressed to."""
    q_rank: Count = _ZERO
    rope_dim: Count = _ZERO
    """The part of `head_dim` that bypasses the compression."""
    latent_value_dim: Count = _ZERO

    layers_without_attention: Count = _ZERO
    """Layers that have no softmax attention."""
    recurrent_layers: Count = _ZERO
    """Layers with linear attention, a state-space model or a short convolution."""
    state_size: Count = _ZERO
    """Numbers that such a layer keeps for a sequence, whatever its length."""

    # What an irregular model has beyond the formulas. Each is added to the property that it is
    # named after, is summed over the layers, and may be negative.
    extra_block_params: Count = _ZERO
    extra_vector_params: Count = _ZERO
    extra_embedding_params: Count = _ZERO
    extra_idle_params: Count = _ZERO
    extra_matmul_weights: Count = _ZERO
    extra_full_score_width: Count = _ZERO
    extra_window_score_width: Count = _ZERO
    extra_full_cache_width: Count = _ZERO
    extra_window_cache_width: Count = _ZERO

    @property
    def attention_layers(self) -> Count:
        return self.layers - self.layers_without_attention

    @property
    def value_dim(self) -> Count:
        """Size of a value head."""
        return self.latent_value_dim + (self.kv_rank == 0) * self.head_dim

    @property
    def query_width(self) -> Count:
        return self.heads * self.head_dim

    @property
    def kv_cache_width(self) -> Count:
        """Numbers kept for each token and layer when serving."""
        plain = (self.kv_rank == 0) * 2 * self.kv_heads * self.head_dim
        return plain + self.kv_rank + self.rope_dim

    @property
    def full_score_width(self) -> Count:
        """Multiplies of QKᵀ and AV for a query and a key, over the layers that see every key."""
        each = self.heads * (self.head_dim + self.value_dim)
        return (self.attention_layers - self.windowed_layers) * each + self.extra_full_score_width

    @property
    def window_score_width(self) -> Count:
        """The same, over the layers that see only a window."""
        each = self.heads * (self.head_dim + self.value_dim)
        return self.windowed_layers * each + self.extra_window_score_width

    @property
    def full_cache_width(self) -> Count:
        """Numbers kept for a token, over the layers that forget none."""
        layers = self.attention_layers - self.windowed_layers
        return layers * self.kv_cache_width + self.extra_full_cache_width

    @property
    def window_cache_width(self) -> Count:
        """Numbers kept for a token until it leaves the window."""
        return self.windowed_layers * self.kv_cache_width + self.extra_window_cache_width

    @property
    def state_numbers(self) -> Count:
        """The part of a sequence's cache that does not grow with its length."""
        return self.recurrent_layers * self.state_size

    def kv_cache_numbers(self, length: Any) -> Any:
        """Keys and values kept for a sequence of that many tokens, over all layers."""
        in_window = length - (length > self.window) * (length - self.window)
        return self.full_cache_width * length + self.window_cache_width * in_window

    @property
    def attention_weights(self) -> Count:
        """Matmul weights of one layer's attention."""
        queries = (self.q_rank == 0) * self.width * self.query_width
        queries += self.q_rank * (self.width + self.query_width)
        expansion = self.kv_rank * self.heads * (self.head_dim - self.rope_dim + self.value_dim)
        output = self.heads * self.value_dim * self.width
        return queries + self.width * self.kv_cache_width + expansion + output

    @property
    def ffn_matrices(self) -> Count:
        return _TWO + self.gated

    def summed_ffn(self, experts: Count) -> Count:
        """Inner feed-forward width over all layers, with that many routed experts in each."""
        per_routed_layer = experts * self.ffn + self.shared_ffn
        routed_layers = self.layers - self.dense_layers
        return routed_layers * per_routed_layer + self.dense_layers * self.dense_ffn

    @property
    def block_params(self) -> Count:
        """The attention and feed-forward matrices alone."""
        feed_forward = self.ffn_matrices * self.width * self.summed_ffn(self.experts)
        return (
            self.attention_layers * self.attention_weights + feed_forward + self.extra_block_params
        )

    @property
    def idle_params(self) -> Count:
        """Weights of the experts that one token does not visit."""
        idle_ffn = self.summed_ffn(self.experts) - self.summed_ffn(self.top_k)
        return self.ffn_matrices * self.width * idle_ffn + self.extra_idle_params

    @property
    def router_params(self) -> Count:
        outputs = (self.experts > 1) * self.experts + self.shared_gate
        return (self.layers - self.dense_layers) * outputs * self.width

    @property
    def head_weights(self) -> Count:
        """The output matrix, which is multiplied whether or not it is tied."""
        return self.vocab * self.width

    @property
    def embedding_params(self) -> Count:
        """Input embedding, output head and learned positions."""
        tables = (2 - self.tied) * self.head_weights + self.learned_positions * self.width
        return tables + self.extra_embedding_params

    @property
    def vector_params(self) -> Count:
        """Norm gains and biases."""
        norms = self.layers * self.norms_per_layer + (self.norms_per_layer > 0)
        qk_gains = 2 + self.qk_norm_spans_heads * (self.heads + self.kv_heads - 2)
        qkv_outputs = self.q_rank + (self.kv_rank == 0) * self.query_width + self.kv_cache_width
        attention = (
            self.qk_norm * qk_gains * self.head_dim
            + (self.q_rank + self.kv_rank)
            + self.qkv_bias * qkv_outputs
            + self.attention_output_bias * self.width
        )
        feed_forward = self.ffn_bias * ((self.ffn_matrices - 1) * self.ffn + self.width)
        in_layers = self.attention_layers * attention + self.layers * feed_forward
        return norms * (1 + self.norm_bias) * self.width + in_layers + self.extra_vector_params

    @property
    def non_embedding_params(self) -> Count:
        return self.block_params + self.router_params + self.vector_params

    @property
    def total_params(self) -> Count:
        """Equal to PyTorch's count."""
        return self.non_embedding_params + self.embedding_params

    @property
    def active_params(self) -> Count:
        return self.total_params - self.idle_params

    @property
    def matmul_weights(self) -> Count:
        """Weights that each token is multiplied by. The embedding lookup is not among them."""
        in_layers = self.block_params - self.idle_params + self.router_params
        return in_layers + self.head_weights + self.extra_matmul_weights


def _range(item: Field[Any]) -> tuple[str, int, int]:
    if item.name.startswith("extra_"):
        return item.name, -_MOST_PARAMS, _MOST_PARAMS
    most = _MOST_PARAMS if item.name == "state_size" else MAX_DIMENSION
    return item.name, 1 if item.default is MISSING else 0, most


_RANGES = [_range(item) for item in fields(Dimensions)]


@dataclass(frozen=True, kw_only=True)
class Shape(Dimensions[int, bool]):
    """One model. `make_shape` fills in the usual choices."""

    caveat: str = field(default="", compare=False)
    """How this differs from the checkpoint whose config it was read from."""
    config: str = field(default="", compare=False, repr=False, metadata={"json": False})
    """That config as JSON, for the settings that change no count, such as `rope_theta`."""

    def __post_init__(self) -> None:
        for name, least, most in _RANGES:
            size = getattr(self, name)
            if not least <= size <= most:
                raise messages.dimension_out_of_range(name, size, least, most)
        if self.heads % self.kv_heads:
            raise messages.kv_heads_do_not_divide(self.kv_heads, self.heads)
        if not 1 <= self.top_k <= self.experts:
            raise messages.top_k_out_of_range(self.top_k, self.experts)
        if self.dense_layers >= self.layers and self.experts > 1:
            raise messages.no_layer_left_for_experts(self.dense_layers, self.layers)

    @property
    def name(self) -> str:
        return f"{self.width}x{self.layers}"

    @property
    def speed_warnings(self) -> tuple[Diagnostic, ...]:
        """For any result that holds a speed: the models of speed were fitted to no such layers."""
        if self.recurrent_layers:
            return (messages.recurrent_speed_is_a_guess(self.name, self.recurrent_layers),)
        irregular = abs(self.extra_block_params) + abs(self.extra_matmul_weights)
        if self.extra_full_score_width or irregular > _IRREGULAR_SHARE * self.block_params:
            return (messages.irregular_speed_is_a_guess(self.name),)
        return ()

    def noting(self, caveat: str) -> "Shape":
        return replace(self, caveat=", ".join(filter(None, [self.caveat, caveat])))

    def to_dict(self) -> dict[str, Any]:
        """The main sizes, and any other that differs from its default."""
        kept = {"gated": True, "tied": True, "dense_ffn": self.dense_layers}
        kept["top_k"] = self.experts > 1
        return {
            item.name: getattr(self, item.name)
            for item in fields(self)
            if item.name != "config"
            and (getattr(self, item.name) != item.default or kept.get(item.name))
        }

    def describe(self) -> str:
        """The shape in words, for output that must show what was assumed."""
        grouped = f" ({self.kv_heads} key-value)" if self.kv_heads != self.heads else ""
        parts = [f"{self.width} × {self.layers}"]
        if self.recurrent_layers:
            parts.append(f"a state of {self.state_size:,} in {_layers(self.recurrent_layers)}")
        if self.attention_layers:
            where = f" in {_layers(self.attention_layers)}" if self.layers_without_attention else ""
            parts.append(f"{self.heads} heads of {self.head_dim}{grouped}{where}")
        if self.kv_rank:
            parts.append(f"latent attention of rank {self.kv_rank}")
        if self.windowed_layers:
            parts.append(f"window {self.window:,} in {_layers(self.windowed_layers)}")
        if self.dense_layers < self.layers:
            parts.append(f"{'gated' if self.gated else 'plain'} feed-forward {self.ffn}")
        if self.experts > 1:
            parts.append(f"{self.top_k} of {self.experts} experts")
        if self.shared_ffn:
            parts.append(f"shared experts of {self.shared_ffn}")
        if self.dense_layers and self.dense_ffn:
            parts.append(f"{_layers(self.dense_layers, 'dense layer')} of {self.dense_ffn}")
        elif self.dense_layers:
            parts.append(f"{_layers(self.dense_layers)} without a feed-forward")
        parts.append(f"{'tied' if self.tied else 'untied'} vocabulary {self.vocab:,}")
        if self.caveat:
            parts.append(self.caveat)
        return ", ".join(parts)


def _layers(count: int, kind: str = "layer") -> str:
    return f"{count} {kind}" if count == 1 else f"{count} {kind}s"


def size_step(size: float, *, largest: int) -> int:
    """The power of two that sizes near `size` are rounded to, so that GPU tiles are full."""
    return min(largest, max(8, 1 << max(0, int(size // 4).bit_length() - 1)))


def round_ffn(ffn: float) -> int:
    step = size_step(ffn / 4, largest=128)
    return max(step, round(ffn / step) * step)


def usual_ffn(width: int, gated: bool) -> int:
    return round_ffn(8 * width / 3) if gated else 4 * width


def usual_heads(width: int, head_dim: int | None = None) -> int:
    usual = (128, 64, 32, 16, 8) if width >= 2048 else (64, 32, 16, 8)
    size = head_dim or next((each for each in usual if width % each == 0), width)
    return max(1, width // size)


def make_shape(
    width: int,
    layers: int,
    *,
    ffn: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    vocab: int | None = None,
    gated: bool = True,
    expert_ffn: int | None = None,
    **features: Any,
) -> Shape:
    """A shape with the usual choice for each size left out. `features` are other `Shape` fields.

    With `expert_ffn`, `ffn` is the width of a mixture's dense layers and not of its experts.
    Otherwise those layers are as wide as all the experts that a token visits.
    """
    if heads is None:
        heads = usual_heads(width, head_dim)
    if head_dim is None:
        if heads < 1 or width % heads:
            raise messages.heads_do_not_divide_width(width, heads)
        head_dim = width // heads
    if features.get("dense_layers") and features.get("experts", 1) > 1:
        routed = features.get("top_k", 1) * (expert_ffn or ffn or usual_ffn(width, gated))
        visited = routed + features.get("shared_ffn", 0)
        features.setdefault("dense_ffn", ffn if ffn and expert_ffn else visited)
    if expert_ffn is not None:
        ffn = expert_ffn
    if ffn is None:
        ffn = usual_ffn(width, gated)
    return Shape(
        width=width,
        layers=layers,
        ffn=ffn,
        heads=heads,
        kv_heads=heads if kv_heads is None else kv_heads,
        head_dim=head_dim,
        vocab=DEFAULT_VOCAB if vocab is None else vocab,
        gated=gated,
        **features,
    )


def causal_keys_per_token(context: Count, window: Any = 0) -> Count:
    """Mean keys that a token attends to: half the square, or fewer within a sliding window."""
    within_window = window - window * (window - 1) / (2 * context)
    narrows = (window > 0) & (window < context) & (within_window < context / 2)
    return context / 2 + narrows * (within_window - context / 2)


def attention_flops_per_token(shape: Dimensions[Count, Any], context: Any, *, causal: bool) -> Any:
    """Training FLOPs of QKᵀ and AV: 6 × heads × (head_dim + value_dim) × keys over all layers.

    Sharing key-value heads does not shrink this. A recurrent layer adds what it takes to write
    and read each number of its state once; chunked kernels do somewhat more.
    """
    full, windowed = context, context
    if causal:
        full, windowed = (
            causal_keys_per_token(context),
            causal_keys_per_token(context, shape.window),
        )
    multiplies = shape.full_score_width * full + shape.window_score_width * windowed
    return TRAINING_FLOPS_PER_WEIGHT * (multiplies + 2 * shape.state_numbers)


def flops_per_token(
    shape: Dimensions[Count, Any], context: Any, convention: Convention = "palm"
) -> Any:
    """Forward and backward FLOPs, without recomputation. Arrays of shapes give an array.

    The conventions are those of Chowdhery et al. 2022 (PaLM, appendix B), Kaplan et al. 2020
    (section 2.1) and Hoffmann et al. 2022 (Chinchilla, appendix F).
    """
    if convention == "6n":
        return TRAINING_FLOPS_PER_WEIGHT * shape.active_params
    if convention == "kaplan":
        return TRAINING_FLOPS_PER_WEIGHT * (shape.matmul_weights - shape.head_weights)
    attention = attention_flops_per_token(shape, context, causal=convention == "causal")
    flops = TRAINING_FLOPS_PER_WEIGHT * shape.matmul_weights + attention
    if convention == "chinchilla":
        softmax = 9 * shape.attention_layers * shape.heads * context
        return flops + softmax + TRAINING_FLOPS_PER_WEIGHT * shape.head_weights
    return flops


def textbook_flops(params: Count, tokens: Any) -> Count:
    """C = 6ND."""
    return TRAINING_FLOPS_PER_WEIGHT * params * tokens
