"""One GPU's share of a workload under a layout."""

from dataclasses import dataclass

import numpy as np

from isocost.hardware.columns import Numbers
from isocost.hardware.layout import HYBRID, ZERO3, LayoutArrays
from isocost.hardware.rates import Rates
from isocost.hardware.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Placement:
    tokens: Numbers
    """In one micro-batch."""
    norm_tokens: Numbers
    """Those that its norms and residuals see, which sequence parallelism divides."""
    micro_batches: Numbers
    stage_layers: Numbers
    expert_tp: Numbers
    """Expert parallelism keeps each expert whole."""
    vocab: Numbers
    layer_params: Numbers
    embedding_params: Numbers
    params: Numbers
    """Before any sharding."""
    expert_params: Numbers
    replicas: Numbers
    """GPUs that hold the same weights, experts aside."""
    expert_replicas: Numbers
    shards: Numbers
    """Replicas that share out one copy of whatever is sharded."""
    regathers: Numbers
    """Weights are gathered again for every pass. A pipeline keeps them through the step."""


def place(work: Workload, layout: LayoutArrays, rates: Rates) -> Placement:
    tokens = layout.micro_batch * work.context / layout.cp
    expert_tp = np.where(layout.ep > 1, 1.0, layout.tp)
    layer_experts = work.expert_params / (layout.ep * expert_tp)
    layer_params = (work.layer_params - work.expert_params) / layout.tp + layer_experts
    stage_layers = np.ceil(work.layers / layout.pp)
    embedding = np.where(layout.pp > 1, work.vocab * work.width, work.embedding_params)
    vocab_tp = np.where(rates.splits_vocab, layout.tp, 1.0)
    embedding = embedding / vocab_tp
    replicas = layout.dp * layout.cp
    in_node = np.minimum(replicas, np.maximum(rates.gpus_per_node / layout.tp, 1))
    return Placement(
        tokens=tokens,
        norm_tokens=np.where(rates.sequence_parallel, tokens / layout.tp, tokens),
        micro_batches=work.global_batch / (layout.dp * layout.micro_batch),
        stage_layers=stage_layers,
        expert_tp=expert_tp,
        vocab=work.vocab / vocab_tp,
        layer_params=layer_params,
        embedding_params=embedding,
        params=stage_layers * layer_params + embedding,
        expert_params=stage_layers * layer_experts,
        replicas=replicas,
        expert_replicas=replicas * layout.tp / (layout.ep * expert_tp),
        shards=np.where(layout.sharding == HYBRID, in_node, replicas),
        regathers=(layout.sharding >= ZERO3) & (layout.pp == 1) & (replicas > 1),
    )


def sharded_params(share: Placement) -> Numbers:
    """Parameters whose sharded state one GPU holds."""
    experts = share.expert_params / np.minimum(share.shards, share.expert_replicas)
    return (share.params - share.expert_params) / share.shards + experts
