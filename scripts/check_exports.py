"""Feed exported plans to the real Megatron-LM or torchtitan, on a CPU.

Run it in an environment that holds isocost and the tool (see docs/exports.md):

    python scripts/check_exports.py megatron
    python scripts/check_exports.py torchtitan
"""

import contextlib
import io
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from isocost.config.run_config import Optimizer, Parallelism, Phase, RunConfig, Schedule
from isocost.errors import NoAnswerError
from isocost.hardware.setup import make_setup
from isocost.planning.exports.folder import TRAINERS, export
from isocost.planning.exports.launch import PricedRun
from isocost.planning.exports.model_settings import model_settings
from isocost.shapes.models import shape_from_config
from isocost.shapes.shape import make_shape
from isocost.training.experts import Router

BASE = make_shape(256, 8, heads=8, kv_heads=4, vocab=1000)
CONFIG = {
    "hidden_size": 256,
    "num_hidden_layers": 8,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 1000,
    "rope_theta": 500_000,
    "max_position_embeddings": 131_072,
}
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SHAPES = [
    BASE,
    replace(BASE, tied=True, kv_heads=8),
    replace(BASE, layers=11, qk_norm=True, head_dim=48),
    replace(BASE, gated=False),
    shape_from_config(CONFIG | {"model_type": "llama", "rope_scaling": LLAMA3_SCALING}),
    shape_from_config(CONFIG | {"model_type": "qwen2", "attention_dropout": 0.1}),
    shape_from_config(
        CONFIG | {"model_type": "arcee", "rope_scaling": {"type": "linear", "factor": 2}}
    ),
]
SPARSE = make_shape(256, 8, heads=8, kv_heads=4, vocab=1000, experts=16, top_k=4, expert_ffn=64)
EXPERTS = CONFIG | {"num_local_experts": 16, "moe_intermediate_size": 64}
MIXTURES = [
    SPARSE,
    replace(SPARSE, shared_ffn=128, dense_layers=2, dense_ffn=512, qk_norm=True),
    replace(SPARSE, top_k=1, tied=True),
    shape_from_config(EXPERTS | {"model_type": "mixtral"}),
    shape_from_config(EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": [0]}),
    shape_from_config(
        EXPERTS
        | {"model_type": "glm4_moe", "partial_rotary_factor": 1, "routed_scaling_factor": 2.5}
        | {"rope_scaling": LLAMA3_SCALING}
    ),
]
layout_of = partial(Parallelism, dp=1, micro_batch=1)
LAYOUTS: list[tuple[Parallelism, dict[str, Any]]] = [
    (layout_of(), {"compiled": False}),
    (layout_of(dp=4, sharding="zero1", micro_batch=2), {"precision": "fp8"}),
    (layout_of(dp=2), {"precision": "fp16"}),
    (layout_of(dp=2, sharding="zero1"), {"precision": "mxfp8", "gpu": "b200"}),
    (layout_of(dp=8, sharding="zero2", recompute="selective"), {}),
    (layout_of(dp=4, sharding="zero3", tp=4, recompute="full"), {}),
    (layout_of(dp=16, sharding="hybrid", tp=2), {"sequence_parallel": False}),
    (layout_of(dp=2, sharding="zero1", tp=2, pp=4, virtual_stages=2), {}),
    (layout_of(dp=2, sharding="zero3", tp=2, pp=2), {}),
    (layout_of(dp=2, pp=2, virtual_stages=3), {}),
    (layout_of(dp=2, tp=2, cp=2, pp=2), {}),
    (layout_of(dp=4, sharding="zero3", cp=4), {}),
    (layout_of(dp=16, pp=4, micro_batch=2), {}),
]
EXPERT_LAYOUTS: list[tuple[Parallelism, dict[str, Any]]] = [
    (layout_of(), {}),
    (layout_of(dp=2, sharding="zero1", tp=2), {}),
    (layout_of(dp=16, sharding="zero1", ep=16, micro_batch=2), {"precision": "fp8"}),
    (layout_of(dp=2, ep=2, recompute="full"), {"precision": "fp16", "gpu": "v100"}),
    (layout_of(dp=8, ep=8), {"precision": "mxfp8", "gpu": "gb200"}),
    (layout_of(dp=4, ep=4, recompute="selective"), {"gpu": "a100"}),
    (layout_of(dp=8, sharding="zero3", ep=4, recompute="selective"), {}),
    (layout_of(dp=4, sharding="zero2", tp=2, ep=8, recompute="full"), {}),
    (layout_of(dp=2, tp=2, cp=2, ep=4, pp=3), {}),
    (layout_of(dp=4, sharding="zero1", ep=4, pp=2, virtual_stages=2), {}),
    (layout_of(dp=4, sharding="zero3", ep=4, pp=2, virtual_stages=2), {}),
]
FUSED_PERMUTATIONS = [
    *("fused_permute", "fused_permute_with_probs", "fused_unpermute"),
    *("fused_sort_chunks_by_index", "fused_sort_chunks_by_index_with_probs"),
]


def launches(stack: str) -> Iterator[PricedRun]:
    for shape in (*MIXTURES, *SHAPES):
        for layout, options in EXPERT_LAYOUTS if shape.experts > 1 else LAYOUTS:
            setup = make_setup(**{"gpu": "h100", "stack": stack, **options})
            model, schedule = model_settings(shape, 512), Schedule(warmup_steps=10)
            phase = Phase(tokens=200 * 64 * 512, context=512, global_batch=64, schedule=schedule)
            config = RunConfig(
                shape=shape,
                rope_theta=model.rope_theta,
                norm_eps=model.rms_norm_eps,
                routing=model.routing,
                phases=(phase,),
                optimizer=Optimizer(name="adamw", lr=1.5e-3, init_std=model.initializer_range),
                parallelism=layout,
                runtime=setup.runtime,
            )
            yield PricedRun(config=config, gpu=setup.gpu, step_seconds=30)


def require_equal(what: str, found: Any, planned: Any) -> None:
    if found != planned:
        raise SystemExit(f"{what}: the tool has {found}, and the plan {planned}")


def check_rates(launch: PricedRun, rates: list[float]) -> None:
    """Tools count steps from 0 or from 1, so a rate may be one step early or late."""
    planned = [
        launch.config.optimizer.lr * launch.config.phase.lr_factor(n)
        for n in range(launch.config.steps)
    ]
    for step in range(1, launch.config.steps - 1):
        near = planned[step - 1 : step + 2]
        require_equal(f"rate {step}", min(near) - 1e-9 <= rates[step] <= max(near) + 1e-9, True)


def check_router(launch: PricedRun, route: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    """`route` takes tokens, the router's weight and its biases, and gives each expert's weight."""
    shape, routing = launch.config.shape, launch.model.routing
    ours = Router(shape, routing, 1, torch.device("cpu"))
    ours.weight = torch.nn.Parameter(0.1 * torch.randn(shape.experts, shape.width))
    ours.bias = 100 * routing.bias_rate * torch.randn(shape.experts)
    tokens = torch.randn(32, shape.width)
    with torch.no_grad():
        expected = torch.zeros(32, shape.experts).scatter(1, *ours(tokens[None]))
        torch.testing.assert_close(route(tokens, ours.weight, ours.bias), expected)


def megatron_words(script: Path) -> list[str]:
    """What bash passes on to pretrain_gpt.py, after the value that it exports."""
    stub = 'torchrun() { printf "%s\\n" "$CUDA_DEVICE_MAX_CONNECTIONS" "$@"; }; source "$0"'
    given = {"DATA_PATH": "data", "TOKENIZER": "tokenizer", "MASTER_ADDR": "localhost"}
    words = subprocess.check_output(["bash", "-c", stub, script], env=given, text=True).split("\n")
    return [words[0], *words[words.index("pretrain_gpt.py") : -1]]


def megatron_config(words: list[str], gpus: int) -> Any:
    from megatron.core.transformer.moe import moe_utils
    from megatron.training import argument_utils, arguments

    # Only what asks about the GPU or about Transformer Engine is stood in for.
    environment = {"WORLD_SIZE": str(gpus), "CUDA_DEVICE_MAX_CONNECTIONS": words[0]}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(sys, "argv", [*words[1:], "--no-rope-fusion"]),
        mock.patch.multiple(moe_utils, **dict.fromkeys(FUSED_PERMUTATIONS, mock.DEFAULT)),
        mock.patch.object(arguments, "get_device_arch_version", return_value=9),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("megatron.core.transformer.transformer_config.is_te_min_version"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        args = arguments.validate_args(arguments.parse_args())
        config = argument_utils.pretrain_cfg_container_from_args(
            args,
            argument_utils.gpt_config_from_args(args),
            data_cfg=argument_utils.gpt_data_config_from_args(args),
        )
        config.finalize()
        config.validate()
    return args, config


def megatron_parameters(config: Any) -> int:
    """Of the whole model, built on one process from Megatron's own layers."""
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training.models.gpt import GPTModelBuilder

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    unsplit = {
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "context_parallel_size": 1,
        "virtual_pipeline_model_parallel_size": None,
        "pipeline_model_parallel_layout": None,
        "expert_model_parallel_size": 1,
        "expert_tensor_parallel_size": 1,
        "moe_token_dispatcher_type": "allgather",
        "moe_grouped_gemm": False,
        "overlap_moe_expert_parallel_comm": False,
        "sequence_parallel": False,
        "fp8": None,
        "transformer_impl": "local",
        "use_cpu_initialization": True,
        "persist_layer_norm": False,
        "gradient_accumulation_fusion": False,
    }
    vars(config.model.transformer).update(unsplit)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    with mock.patch("torch.cuda.current_device", return_value="cpu"):
        model = GPTModelBuilder(config.model).build_model(groups)
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()
    return sum(each.numel() for each in model.parameters())


def check_megatron_experts(config: Any, launch: PricedRun) -> None:
    from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function

    def route(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return topk_routing_with_score_function(
            tokens @ weight.T,
            config.moe_router_topk,
            use_pre_softmax=config.moe_router_pre_softmax,
            scaling_factor=config.moe_router_topk_scaling_factor,
            score_function=config.moe_router_score_function,
            expert_bias=bias if config.moe_router_enable_expert_bias else None,
        )[0]

    routing = launch.model.routing
    check_router(launch, route)
    require_equal("expert GPUs", config.expert_model_parallel_size, launch.config.parallelism.ep)
    require_equal("grouped matmuls", config.moe_grouped_gemm, "bf16" in launch.gpu.tflops)
    require_equal("capacity", config.moe_expert_capacity_factor, None)
    require_equal("balance loss", config.moe_aux_loss_coeff, routing.aux_loss)
    bias_rate = config.moe_router_enable_expert_bias * config.moe_router_bias_update_rate
    require_equal("bias rate", bias_rate, routing.bias_rate)


def check_megatron(script: Path, launch: PricedRun) -> None:
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    layout = launch.config.parallelism
    args, config = megatron_config(megatron_words(script), layout.gpus)
    require_equal("replicas", args.data_parallel_size, layout.dp)
    require_equal("rope base", config.model.rotary_base, launch.model.rope_theta)
    require_equal("fp32 gradient sums", config.ddp.grad_reduce_in_fp32, True)
    require_equal("chunks", args.virtual_pipeline_model_parallel_size or 1, layout.virtual_stages)
    tokens = args.train_iters * args.global_batch_size * args.seq_length
    require_equal("tokens", tokens, launch.config.tokens)
    if launch.config.runtime.precision == "mxfp8":
        require_equal("fp8 recipe", config.model.transformer.fp8_recipe, "mxfp8")
    if launch.config.shape.experts > 1:
        check_megatron_experts(config.model.transformer, launch)
    require_equal("parameters", megatron_parameters(config), launch.config.shape.total_params)
    optimizer, schedule = torch.optim.AdamW([torch.zeros(1)]), config.scheduler
    scheduler = OptimizerParamScheduler(
        optimizer,
        init_lr=schedule.lr_warmup_init,
        max_lr=config.optimizer.lr,
        min_lr=config.optimizer.min_lr,
        start_wd=schedule.start_weight_decay,
        end_wd=schedule.end_weight_decay,
        wd_incr_style=schedule.weight_decay_incr_style,
        **{
            name: getattr(schedule, name)
            for name in ("lr_warmup_steps", "lr_decay_steps", "lr_decay_style", "wd_incr_steps")
        },
        wsd_decay_steps=schedule.wsd_decay_steps,
        lr_wsd_decay_style=schedule.lr_wsd_decay_style,
    )
    rates = []
    for _ in range(launch.config.steps):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step(launch.config.phase.global_batch)
    check_rates(launch, rates)


def check_torchtitan_experts(model: Any, launch: PricedRun) -> None:
    shape, routing = launch.config.shape, launch.model.routing
    layers = [layer.feed_forward for layer in model.layers.values()]
    dense = [not hasattr(layer, "router") for layer in layers]
    require_equal("dense layers", dense, [n < shape.dense_layers for n in range(shape.layers)])
    router = layers[-1].router.eval()

    def route(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        router.gate.weight.copy_(weight)
        weights, chosen = router(tokens, bias if routing.bias_rate else None)[:2]
        return torch.zeros(len(tokens), shape.experts).scatter(1, chosen, weights)

    check_router(launch, route)
    require_equal("balance loss", router.aux_loss.coeff if router.aux_loss else 0, routing.aux_loss)
    require_equal("bias rate", layers[-1].load_balance_coeff or 0, routing.bias_rate)


def check_torchtitan(module: Path, launch: PricedRun) -> None:
    from torchtitan.config import ConfigLoader
    from torchtitan.distributed.parallelism_context import ParallelismContext

    # The validator imports GPU kernels for linear attention, which no exported model uses.
    with (
        mock.patch("torchtitan.models.common.attn_gym._load_module", return_value=None),
        mock.patch.object(sys, "path", [str(module.parent), *sys.path]),
    ):
        config = ConfigLoader().load(["--module", module.stem, "--config", "planned"])
    del sys.modules[module.stem]
    topology = mock.Mock(
        world_size=launch.config.parallelism.gpus, real_pp_group_for_fake_spmd=None
    )
    mesh = ParallelismContext.from_config(config.parallelism, topology, dump_folder="")
    require_equal("replicas", mesh.dp_replicate * mesh.dp_shard, launch.config.parallelism.dp)
    tokens = config.training.steps * config.training.num_tokens_per_train_step
    require_equal("tokens", tokens, launch.config.tokens)
    require_equal("document cap", config.dataloader.max_num_documents, None)
    require_equal("gradient sums", config.precision.reduce_dtype, "float32")
    require_equal("rope base", config.model.layers[0].attention.rope.theta, launch.model.rope_theta)
    model = config.model.build()
    model.init_states()
    parameters = sum(each.numel() for each in model.parameters())
    require_equal("parameters", parameters, launch.config.shape.total_params)
    require_equal("expert GPUs", mesh.ep, launch.config.parallelism.ep)
    if launch.config.shape.experts > 1:
        check_torchtitan_experts(model, launch)
    if stages := config.parallelism.pipeline_parallel_module_fqns_per_model_part:
        modules = [
            "tok_embeddings",
            *(f"layers.{name}" for name in model.layers),
            "norm",
            "lm_head",
        ]
        require_equal("stages", [name for stage in stages for name in stage], modules)
    optimizers = config.optim.optimizer.build(model_parts=[model])
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    decayed = [each for group in groups if group["weight_decay"] for each in group["params"]]
    matrices = launch.config.shape.block_params + launch.config.shape.router_params
    require_equal("decayed", sum(each.numel() for each in decayed), matrices)
    scheduler = config.optim.lr_scheduler.build(
        optimizers=optimizers, training_steps=launch.config.steps
    )
    rates = []
    for _ in range(launch.config.steps):
        rates.append(float(groups[0]["lr"]))
        scheduler.step()
    check_rates(launch, rates)


def main(stack: str) -> None:
    logging.disable(logging.WARNING)
    check, package = {
        "megatron": (check_megatron, "megatron-core"),
        "torchtitan": (check_torchtitan, "torchtitan"),
    }[stack]
    tool, checked = TRAINERS[stack].name, 0
    for launch in launches(stack):
        with tempfile.TemporaryDirectory() as folder:
            try:
                exported = export(folder, launch)
            except NoAnswerError:
                continue
            print(
                launch.config.parallelism.describe(), "-", exported.left_out.get(tool, "checking")
            )
            if tool in exported.files:
                check(exported.files[tool], launch)
                checked += 1
    print(f"{package} {version(package)} on torch {torch.__version__} accepts {checked} exports")


if __name__ == "__main__":
    main(sys.argv[1])
