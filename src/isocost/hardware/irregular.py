"""Recurrent layers and other irregular parts, in the terms that the models of speed price.

No measured run has such parts. Their weights count as plain matmuls, and the rest is a guess.
"""

import numpy as np

from isocost.shapes.arrays import Numbers, ShapeArrays

STATE_BYTES = 4
SCAN_CHUNK = 64
"""Tokens between the states that a chunked scan writes out."""
# Standard deviation of the log speed of a model that is all such parts.
_LOG_SD = 0.3


def routed_params(shapes: ShapeArrays) -> Numbers:
    """Of the feed-forwards of `ffn`, over all layers and experts. Latent experts have fewer."""
    one_expert = (shapes.layers - shapes.dense_layers) * shapes.ffn_matrices * shapes.width
    idle = np.maximum(shapes.experts - shapes.top_k, 1)
    return shapes.experts * (one_expert * shapes.ffn + shapes.extra_idle_params / idle)


def other_weights(shapes: ShapeArrays) -> Numbers:
    """That multiply a token outside attention and feed-forwards, as recurrent layers' do.

    It is negative where those hold less than their formulas say.
    """
    idle = np.maximum(shapes.experts - shapes.top_k, 1)
    in_experts = shapes.extra_idle_params * shapes.experts / idle
    return shapes.extra_block_params - in_experts + shapes.extra_matmul_weights


def recurrent_columns(shapes: ShapeArrays) -> Numbers:
    """Numbers that go into and come out of all the recurrent layers' scans, for one token."""
    return (shapes.recurrent_layers > 0) * np.maximum(other_weights(shapes), 0) / shapes.width


def irregular_log_sd(shapes: ShapeArrays) -> Numbers:
    """Its variance follows their share of the layers or of the weights, whichever is greater."""
    of_weights = np.abs(other_weights(shapes)) / shapes.matmul_weights
    of_scores = np.abs(shapes.extra_full_score_width) / np.maximum(shapes.full_score_width, 1)
    share = np.max([shapes.recurrent_layers / shapes.layers, of_weights, of_scores], axis=0)
    return _LOG_SD * np.sqrt(np.minimum(share, 1))
