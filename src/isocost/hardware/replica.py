"""The time and memory of a replica: one copy of a model, on its GPUs, batching continuously.

A step makes one token for each of the B requests in flight. Between steps, and partly within them,
the replica reads the prompts of those that join. So B requests of O output tokens take

    cycle = O · decode(B) + B · prefill(B)

Kernels follow the roofline of the training model, at its rates, and collectives its rings. All is
arithmetic on arrays that broadcast. Named constants are those of `server.PRIORS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from isocost.hardware.irregular import (
    STATE_BYTES,
    irregular_log_sd,
    recurrent_columns,
    routed_params,
)
from isocost.hardware.server import WIDE_BYTES, ServerArrays
from isocost.hardware.step_time import ProcessGroup, other_nodes_reached
from isocost.hardware.throughput import FACTORS, Constants
from isocost.shapes.arrays import Numbers, ShapeArrays, soft_maximum
from isocost.shapes.shape import (
    SERVING_FLOPS_PER_WEIGHT,
    TRAINING_FLOPS_PER_WEIGHT,
    attention_flops_per_token,
)
from isocost.units import BYTES_PER_GB

NO_FACTORS = np.zeros(len(FACTORS))
SCATTER, EXPERT_SCATTER = 0.08, 0.08
"""Standard deviations of log throughput about a calibrated model."""
MEASURED_GPUS = 8
# For each doubling of a replica beyond that.
_WIDE_LOG_SD = 0.07

# Numbers read and written by a layer's two fused norms and residuals, for each unit of width.
_NORM_TRAFFIC = 8
# A guess of the same for a recurrent layer, for each number that it projects.
_SCAN_TRAFFIC = 6
# Tensor cores multiply at least this many query heads by a cached head.
_FEWEST_QUERY_ROWS = 16
_PREFILL_CHUNK = 8192
# A token goes to its experts in 8 bits and comes back in 16.
_DISPATCH_BYTES = 3
_LARGEST_WORKSPACE_SHARE = 0.1
_NUDGE = 0.1


@dataclass(frozen=True, kw_only=True)
class Splits:
    """Attention is split `tp` ways in each of `dp` groups, and feed-forwards over all the GPUs."""

    tp: Numbers
    dp: Numbers = 1.0
    ep: Numbers = 1.0


@dataclass(frozen=True, kw_only=True)
class Requests:
    input_tokens: Numbers
    output_tokens: Numbers
    cached_share: Numbers = 0.0
    """Of the prompt: its keys and values are looked up and not computed."""
    disaggregated: Numbers = False
    """Whether other GPUs read the prompts."""
    static: Numbers = False
    """Whether all the requests of a batch start together."""


class Performance(NamedTuple):
    batch: Numbers
    output_tokens_per_s: Numbers
    tpot_seconds: Numbers
    ttft_seconds: Numbers
    prefill_seconds: Numbers
    """Of a replica's time, for one request. So is `decode_seconds`."""
    decode_seconds: Numbers


def _cached_tokens(shapes: ShapeArrays, length: Numbers) -> Numbers:
    """Summed over the layers, for a request of that length. A window forgets older tokens."""
    return shapes.kv_cache_numbers(length) / shapes.kv_cache_width


class Replica:
    """What does not depend on the batch is worked out once, since a search tries many batches."""

    def __init__(
        self,
        shapes: ShapeArrays,
        servers: ServerArrays,
        splits: Splits,
        requests: Requests,
        constants: Constants,
        log_factors: Numbers = NO_FACTORS,
    ) -> None:
        self._shapes, self._servers, self._constants = shapes, servers, constants
        self.splits, self.requests, self.gpus = splits, requests, splits.tp * splits.dp
        link_seconds = 1e-6 * constants["link_us"]
        self._rates = replace(servers.rates, link_seconds=link_seconds).slowed(log_factors)
        self._overhead = self._rates.kernel_seconds / servers.rates.kernel_seconds
        self._routed_layers = (shapes.experts > 1) * (shapes.layers - shapes.dense_layers)
        self._fresh_tokens = np.maximum(requests.input_tokens * (1 - requests.cached_share), 1)
        self._price_weights()
        self._price_attention()
        self._price_overheads()
        self._price_collectives()

    def _factor(self, part: str) -> Numbers:
        return self._servers.factor(part, self._constants)

    def _price_weights(self) -> None:
        """For each GPU: seconds to read its weights, and to multiply one token by them.

        The embedding and the head stay in 16 bits, as does the attention of a 4-bit mixture.
        """
        shapes, servers, rates, c = self._shapes, self._servers, self._rates, self._constants
        gpus, dp, narrow = self.gpus, self.splits.dp, servers.weight_bytes
        one_expert = (shapes.experts > 1) * routed_params(shapes) / shapes.experts
        attention = shapes.attention_layers * shapes.attention_weights
        common = shapes.block_params - attention - shapes.experts * one_expert
        stays_wide = (narrow < 1) & (shapes.experts > 1)
        wide = stays_wide * attention + shapes.router_params
        quantised = ~stays_wide * attention
        self.weight_bytes = narrow * (dp * quantised + common + shapes.experts * one_expert)
        self.weight_bytes += WIDE_BYTES * dp * (wide + shapes.embedding_params)

        unpacking = np.where((narrow < WIDE_BYTES) & (servers.halvings == 0), c["unpacking"], 1)
        byte = c["weight_read"] * self._factor("weights") / (gpus * rates.memory_bytes_per_s)
        read = byte * narrow * unpacking * c["narrow_read"] ** servers.halvings
        flop = SERVING_FLOPS_PER_WEIGHT * c["matmul"] * self._factor("matmul") / gpus
        multiply = flop * unpacking * c["narrow_matmul"] ** servers.halvings / rates.matmul_flops
        # Half of the matmuls sum over the width, and half over a dimension that is split.
        dense_ramp = 1 + rates.ramp_depth * (2 + self.splits.tp / 2) / (3 * shapes.width)
        expert_ramp = (
            1 + rates.ramp_depth * (2 / shapes.width + gpus / self.splits.ep / shapes.ffn) / 3
        )

        self._dense_read = read * (dp * quantised + common)
        self._dense_read += byte * WIDE_BYTES * dp * (wide + shapes.head_weights)
        self._dense_token = multiply * (quantised + common + shapes.extra_matmul_weights)
        self._dense_token += flop * wide / rates.head_flops
        self._dense_token *= dense_ramp
        self._head_token = flop * shapes.head_weights / rates.head_flops
        imbalance = 1 + c["imbalance"] * np.log2(np.minimum(self.splits.ep, 8))
        self._expert_read = read * one_expert * c["expert_read"] * imbalance
        self._expert_read += 1e-9 * c["expert_ns"] * self._routed_layers / self.splits.ep
        self._expert_token = multiply * one_expert * c["expert_matmul"] * expert_ramp * imbalance
        self._has_experts = bool(np.any(shapes.experts > 1))

    def _price_attention(self) -> None:
        """Decode reads a request's whole cache at each step. Prefill pays for causal FLOPs.

        Recurrent layers keep a state of fixed size, which each step reads and writes.
        """
        shapes, servers, rates, c = self._shapes, self._servers, self._rates, self._constants
        prompt, output = self.requests.input_tokens, self.requests.output_tokens
        tp, latent = self.splits.tp, shapes.kv_rank > 0
        # GPUs beyond the key-value heads hold copies. A latent cache cannot be split at all.
        kv_heads = np.where(latent, 1, shapes.kv_heads)
        copies = tp / np.minimum(tp, kv_heads)
        token_bytes = servers.cache_bytes * shapes.kv_cache_width * copies
        reserved = np.where(servers.reserves_output | self.requests.static, 1, c["reserved_output"])
        state = STATE_BYTES * shapes.state_numbers
        self.request_bytes = state + token_bytes * _cached_tokens(
            shapes, prompt + reserved * output
        )
        self.finished_bytes = state + token_bytes * _cached_tokens(shapes, prompt + output)

        narrow = np.where(servers.cache_bytes < WIDE_BYTES, c["narrow_cache"], 1)
        read = token_bytes * c["cache_read"] * narrow / rates.memory_bytes_per_s
        rows = np.maximum(shapes.heads, _FEWEST_QUERY_ROWS * kv_heads * copies)
        per_head = np.where(latent, 2 * shapes.kv_rank + shapes.rope_dim, 2 * shapes.head_dim)
        multiply = 2 * rows * per_head * c["decode_attention"] / rates.attention_flops
        halfway = _cached_tokens(shapes, prompt + output / 2)
        seconds = halfway * soft_maximum(read, multiply)
        seconds += 2 * state * c["cache_read"] / rates.memory_bytes_per_s
        self._cache_token = seconds * self._factor("cache") / self.gpus

        self._walk = 1e-9 * c["walk_ns"] * halfway * self._factor("cache")

        def flops(length: Numbers) -> Numbers:
            return length * attention_flops_per_token(shapes, np.maximum(length, 1), causal=True)

        fresh = flops(prompt) - flops(prompt - self._fresh_tokens)
        fresh *= SERVING_FLOPS_PER_WEIGHT / TRAINING_FLOPS_PER_WEIGHT * c["prefill_attention"]
        self._prompt_attention = fresh * self._factor("cache") / (self.gpus * rates.attention_flops)
        self._transfer = (
            state + token_bytes * _cached_tokens(shapes, prompt)
        ) / rates.network_bytes_per_s

    def _price_overheads(self) -> None:
        """Kernels' fixed costs, memory-bound work and the host."""
        shapes, rates, c, dp = self._shapes, self._rates, self._constants, self.splits.dp
        layer = c["layer_us"] + c["casting_us"] * (self._servers.halvings > 0)
        layer = layer + c["latent_us"] * (shapes.kv_rank > 0)
        kernel_us = shapes.layers * layer + self._routed_layers * c["routing_us"]
        host = 1e-6 * self._overhead * self._factor("host")
        self._kernels = 1e-6 * self._overhead * self._factor("kernels") * kernel_us
        self._scheduling = host * 1e3 * c["step_ms"]
        self._launches = 1e-6 * self._overhead * c["launch_us"] * kernel_us / c["layer_us"]
        self._prompt_host = 1e-6 * self._overhead * c["prompt_us"] * self.requests.input_tokens / dp

        numbers = shapes.ffn_matrices * shapes.summed_ffn(shapes.top_k) / self.gpus
        numbers = numbers + _SCAN_TRAFFIC * recurrent_columns(shapes) / self.gpus
        numbers = numbers + _NORM_TRAFFIC * shapes.layers * shapes.width / dp
        routed = self._routed_layers * shapes.top_k * shapes.width / self.splits.ep
        traffic = WIDE_BYTES * c["activation_passes"] * numbers + c["routing_bytes"] * routed
        self._token = traffic / rates.memory_bytes_per_s
        sampling = c["logit_bytes"] * shapes.vocab / rates.memory_bytes_per_s
        self._request = (host * c["request_us"] + sampling) / dp

    def _price_collectives(self) -> None:
        """A layer all-reduces after attention, within its group, and after the feed-forward.

        Under data-parallel attention with expert parallelism, two all-to-alls replace the second.
        A token crosses once to each other node that holds one of its experts.
        """
        shapes, rates, splits, c = self._shapes, self._rates, self.splits, self._constants
        attention, everyone = ProcessGroup(rates, splits.tp), ProcessGroup(rates, self.gpus)
        reduced = 2 * WIDE_BYTES * shapes.width
        nodes = self.gpus / everyone.in_node
        inside = np.minimum(shapes.top_k, everyone.in_node) / rates.link_bytes_per_s
        outside = other_nodes_reached(nodes, shapes.top_k) / rates.network_bytes_per_s
        dispatch = _DISPATCH_BYTES * shapes.width * np.maximum(inside, outside) / self.gpus
        # Between nodes, engines run one half of the batch while the other's tokens travel.
        dispatch = dispatch * np.where(nodes > 1, rates.ep_exposed, 1)
        exchanges = (splits.dp > 1) & (splits.ep > 1)
        feed_forward = np.where(exchanges, dispatch, reduced * everyone.seconds_per_byte)
        per_token = reduced * attention.seconds_per_byte / splits.dp + feed_forward
        self._token = self._token + shapes.layers * per_token * c["link"] * self._factor("link")
        starts = 1.0 * (splits.tp > 1) + (self.gpus > 1) + (splits.dp > 1)
        latency = 1e-6 * c["all_reduce_us"] * self._overhead * starts
        latency = latency + 2 * (attention.latency + everyone.latency)
        self._kernels = self._kernels + shapes.layers * latency * self._factor("kernels")

    # Memory

    @property
    def free_bytes(self) -> Numbers:
        """For the KV cache, over all the GPUs. It is negative where the weights do not fit."""
        memory, c = self._servers.memory_bytes, self._constants
        workspace = np.minimum(c["workspace_gb"] * BYTES_PER_GB, _LARGEST_WORKSPACE_SHARE * memory)
        return c["cache_share"] * (self.gpus * (memory - workspace) - self.weight_bytes)

    @property
    def fits(self) -> Numbers:
        """Whether each attention group has room for a request."""
        return self.free_bytes >= self.splits.dp * self.finished_bytes

    def running(self, concurrency: Numbers) -> Numbers:
        """Requests in flight when that many are waiting, or infinitely many.

        A replica that is thought not to fit is given a twentieth of its memory for the cache.
        """
        free = np.where(self.fits, self.free_bytes, self.gpus * self._servers.memory_bytes / 20)
        room = np.maximum(free / self.request_bytes, 1)
        largest = self._constants["largest_batch"] * self.splits.dp
        return np.minimum(np.where(np.isinf(concurrency), largest, concurrency), room)

    # Time

    def _matmul_seconds(self, tokens: Numbers, logits: Numbers) -> Numbers:
        """max(weight bytes / bandwidth, 2 · tokens · weights / FLOP/s), for dense and experts.

        Of E experts whose popularity is gamma with shape a, t tokens that each choose k leave
        (E − k) · (1 + (t − 1) · k / (a · E))^−a untouched.
        """
        shapes, c = self._shapes, self._constants
        rows = tokens + c["padded_rows"] * self.splits.dp
        seconds = soft_maximum(
            self._dense_read, rows * self._dense_token + logits * self._head_token
        )
        if not self._has_experts:
            return seconds
        visits = (tokens - 1) * (shapes.top_k / shapes.experts / c["evenness"])
        touched = shapes.experts - (shapes.experts - shapes.top_k) * (1 + visits) ** -c["evenness"]
        rows = tokens * shapes.top_k + touched * c["expert_rows"]
        return seconds + soft_maximum(touched * self._expert_read, rows * self._expert_token)

    def step_seconds(self, batch: Numbers) -> Numbers:
        """A step that makes one token for each request, and reads no prompt."""
        return self._beside_matmuls(batch) + self._matmul_seconds(batch, batch)

    def _beside_matmuls(self, batch: Numbers) -> Numbers:
        # The busiest attention group has at least one request.
        each_request = self._cache_token + self._token + self._request
        fixed = self._kernels + self._scheduling + self._walk
        return fixed + np.maximum(batch, self.splits.dp) * each_request

    def _prompts_seconds(self, prompts: Numbers) -> Numbers:
        """A step that reads that many prompts. The host launches it kernel by kernel."""
        tokens = prompts * self._fresh_tokens
        busy = self._matmul_seconds(tokens, prompts) + tokens * self._token + self._kernels
        busy = busy + prompts * self._prompt_attention
        return soft_maximum(busy, self._launches) + prompts * self._prompt_host

    def performance(self, batch: Numbers, concurrency: Numbers = None) -> Performance:
        """With `batch` requests in flight. Any more of `concurrency` wait for their turn.

        Separate prefill GPUs are counted as a share of a replica like this one, and `decode` and
        the throughput are then those of the decoding replica alone.
        """
        requests, c, dp = self.requests, self._constants, self.splits.dp
        output, shared = requests.output_tokens, np.logical_not(requests.disaggregated)
        chunk = dp * np.maximum(_PREFILL_CHUNK / self._fresh_tokens, 1)
        arriving = np.where(requests.static, batch, batch ** c["arrivals"])
        together = np.where(shared, np.clip(arriving, dp, chunk), chunk)
        prompts = self._prompts_seconds(together)

        # Prompt tokens that ride in a decode step use the arithmetic that it leaves idle.
        riding = c["piggyback"] * (shared & np.logical_not(requests.static)) * (batch - 1)
        riding = riding * self._fresh_tokens / output
        alone = self._dense_token + self._shapes.top_k * self._expert_token
        matmuls = self._matmul_seconds(batch + riding, batch) - riding * alone
        step = self._beside_matmuls(batch) + matmuls

        slowdown = self._rates.slowdown
        prefill, decode = slowdown * prompts / together, slowdown * output * step / batch
        cycle = batch * (decode + shared * prefill)
        ahead = np.minimum(1 + c["queueing"] * (arriving - 1), batch)
        ahead = np.where(requests.static, (batch + 1) / 2, ahead)
        first = np.maximum(ahead * prefill, slowdown * self._prompts_seconds(dp))
        first = np.where(shared, first, slowdown * prompts + self._transfer / self.splits.tp)
        waiting = 0 if concurrency is None else cycle * (concurrency / batch - 1)
        return Performance(
            batch=batch,
            output_tokens_per_s=batch * output / cycle,
            tpot_seconds=(cycle - shared * ahead * prefill) / output,
            ttft_seconds=first + slowdown * step + waiting,
            prefill_seconds=prefill,
            decode_seconds=decode,
        )

    def under_load(self, concurrency: Numbers) -> Performance:
        """Infinite concurrency is an offline run, whose wait in the queue is not counted."""
        batch = self.running(concurrency)
        return self.performance(batch, np.where(np.isinf(concurrency), batch, concurrency))


def sensitivities(seconds: Callable[[np.ndarray], Numbers], log_factors: np.ndarray) -> np.ndarray:
    """∂ log seconds / ∂ log factor by forward differences, with FACTORS along the last axis."""
    nudges = _NUDGE * np.eye(len(FACTORS)).reshape(-1, len(FACTORS), *[1] * (log_factors.ndim - 1))
    slower = np.stack([seconds(log_factors + nudge) for nudge in nudges], axis=-1)
    return np.log(slower / seconds(log_factors)[..., None]) / _NUDGE


def scatter_variance(shapes: ShapeArrays) -> Numbers:
    """Variance of log throughput between runs, which no calibration removes."""
    return SCATTER**2 + EXPERT_SCATTER**2 * (shapes.experts > 1)


def log_sd(
    shapes: ShapeArrays, splits: Splits, sensitivity: np.ndarray, covariance: np.ndarray
) -> Numbers:
    """sqrt(sᵀ Σ s + scatter²), for the sensitivities s to log factors whose covariance is Σ.

    A replica wider than any that was measured adds a guessed spread, and so do irregular layers.
    """
    doublings = np.log2(np.maximum(splits.tp * splits.dp / MEASURED_GPUS, 1))
    systematic = np.einsum("...i,...ij,...j->...", sensitivity, covariance, sensitivity)
    unmeasured = np.hypot(_WIDE_LOG_SD * doublings, irregular_log_sd(shapes))
    return np.sqrt(np.abs(systematic) + scatter_variance(shapes) + unmeasured**2)
