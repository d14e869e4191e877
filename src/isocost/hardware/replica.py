"""Time and memory of one served copy of a model, split over GPUs by tensor parallelism."""

import numpy as np

from isocost.hardware.catalogue import Gpu
from isocost.hardware.columns import Numbers, soft_maximum
from isocost.hardware.constants import PRIORS, fitted
from isocost.hardware.network import all_reduce_seconds
from isocost.hardware.rates import Rates, make_rates
from isocost.hardware.software import make_software
from isocost.shapes.arrays import ShapeArrays
from isocost.shapes.flops import (
    SERVING_FLOPS_PER_WEIGHT,
    TRAINING_FLOPS_PER_WEIGHT,
    attention_flops_per_token,
)

_KERNELS_PER_LAYER, _ROUTING_KERNELS = 10, 5
_SCHEDULING_SECONDS = 1e-3
# Numbers read and written by a layer's two fused norms and residuals, for each unit of width.
_NORM_TRAFFIC = 8


def _serving_rates(gpu: Gpu) -> Rates:
    # Servers use the GPU maker's kernels, as Megatron does, whatever trained the model.
    software = make_software(gpu, stack="megatron-core")
    # Latencies fitted to training include waits for the host, which a captured step does not have.
    latencies = {name: PRIORS[name].expected for name in ("link_us", "network_us")}
    return make_rates(gpu, software, fitted().constants | latencies)


def _cached_numbers(shapes: ShapeArrays, length: float) -> Numbers:
    """The KV cache of one request of that length. A windowed layer forgets older tokens."""
    forgotten = shapes.windowed_layers * np.maximum(length - shapes.window, 0)
    return shapes.kv_cache_width * (shapes.layers * length - forgotten)


class Replica:
    """Shapes and GPU counts broadcast against each other."""

    def __init__(
        self, shapes: ShapeArrays, gpu: Gpu, gpus: Numbers, input_tokens: int, output_tokens: int
    ) -> None:
        rates = _serving_rates(gpu)
        number_seconds = rates.number_bytes / rates.memory_bytes_per_s
        self.gpus = gpus
        self._input_tokens, self._output_tokens = input_tokens, output_tokens

        # GPUs beyond the key-value heads hold copies. A latent cache cannot be split at all.
        cache_shares = np.where(shapes.kv_rank > 0, 1, np.minimum(gpus, shapes.kv_heads))
        finished = _cached_numbers(shapes, input_tokens + output_tokens)
        halfway = _cached_numbers(shapes, input_tokens + output_tokens / 2)
        self.weight_bytes = rates.number_bytes * shapes.total_params
        self.request_bytes = rates.number_bytes * finished * gpus / cache_shares
        self._cache_seconds = number_seconds * halfway / cache_shares

        self._idle_share = 1 - shapes.top_k / shapes.experts
        self._idle_seconds = number_seconds * shapes.idle_params / gpus
        self._weights_seconds = number_seconds * shapes.matmul_weights / gpus + self._idle_seconds
        ramp = 1 + rates.constants["ramp_depth"] / shapes.width
        weight_seconds = SERVING_FLOPS_PER_WEIGHT * ramp / (gpus * rates.matmul_flops)
        self._matmul_seconds = weight_seconds * shapes.matmul_weights

        # Each layer all-reduces its activations twice.
        latency = all_reduce_seconds(rates, 0, gpus)
        transfer = all_reduce_seconds(rates, rates.number_bytes * shapes.width, gpus) - latency
        kernels = _KERNELS_PER_LAYER + _ROUTING_KERNELS * (shapes.experts > 1)
        self._fixed_seconds = shapes.layers * (kernels * rates.kernel_seconds + 2 * latency)
        self._fixed_seconds += _SCHEDULING_SECONDS
        activations = shapes.ffn_matrices * shapes.summed_ffn(shapes.top_k) / gpus
        activations += _NORM_TRAFFIC * shapes.layers * shapes.width
        self._activation_seconds = number_seconds * activations + 2 * shapes.layers * transfer

        attention = attention_flops_per_token(shapes, input_tokens, causal=True)
        attention *= SERVING_FLOPS_PER_WEIGHT / TRAINING_FLOPS_PER_WEIGHT
        # For one prompt token. It shares its step, so it pays for neither launches nor reading
        # weights, and it needs no logits.
        self.prefill_seconds = (
            weight_seconds * (shapes.matmul_weights - shapes.head_weights)
            + attention / (gpus * rates.attention_flops)
            + self._activation_seconds
        )

    def _read_seconds(self, tokens: Numbers) -> Numbers:
        """Reading every weight but those of the experts that none of the tokens picks."""
        return self._weights_seconds - self._idle_seconds * self._idle_share ** (tokens - 1)

    def decode_seconds(self, batch: Numbers) -> Numbers:
        """A step that makes one token for each request."""
        matmuls = soft_maximum(self._read_seconds(batch), batch * self._matmul_seconds)
        each_request = self._cache_seconds + self._activation_seconds
        return self._fixed_seconds + matmuls + batch * each_request

    def seconds_between_tokens(self, batch: Numbers) -> Numbers:
        """A request also waits while the prompts of those that join its batch are read."""
        prompt_tokens = (batch - 1) * self._input_tokens / self._output_tokens
        return self.decode_seconds(batch) + prompt_tokens * self.prefill_seconds

    @property
    def first_token_seconds(self) -> Numbers:
        prompt = self._input_tokens * self.prefill_seconds
        return self._fixed_seconds + soft_maximum(self._read_seconds(self._input_tokens), prompt)
