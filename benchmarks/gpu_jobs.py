"""The jobs of gpu_suite.py. Each runs in a process of its own and prints one JSON object.

A job that times something compiles first, beside the others, and then waits for its turn.
"""

import gc
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.parametrize import register_parametrization

from isocost.config.run_config import RunConfig
from isocost.config.run_file import make_run_config, run_file_text
from isocost.errors import InputError
from isocost.results import to_json
from isocost.shapes.shape import Shape
from isocost.training.bench import speed_table_text
from isocost.training.experts import has_grouped_kernel
from isocost.training.loop import train_run
from isocost.training.parallel_dims import init_parallel_dims, peak_memory_gb
from isocost.training.timing import measure_speed, next_repeat, time_steps
from isocost.training.trainer import Trainer, resolve_here

ON_GPU = torch.cuda.is_available()
REPEATS = 3
SHAPES = {
    "deep": (1024, 32, 2688),
    "balanced": (1536, 12, 5120),
    "wide": (2048, 8, 5376),
    "10M": (192, 4, 512),
    "50M": (512, 8, 1408),
    "cpu": (128, 4, 352),
    "mixture": (512, 8, 256),
    "cpu-mixture": (128, 4, 96),
}
EXPERTS = {"mixture": {"experts": 32, "top_k": 4}, "cpu-mixture": {"experts": 16, "top_k": 4}}
CHECKED_MIXTURE = {"experts": 8, "top_k": 2, "ffn": 64, "shared_ffn": 64}
LAYOUTS = {
    "ddp": {},
    "fsdp": {"sharding": "fsdp"},
    "tp": {"tp": 2, "recompute": "full"},
    "pp": {"pp": 2},
    "ep": {"ep": 2, "sharding": "fsdp", "recompute": "full"},
}
# Compiling a deeper Llama as one graph takes minutes, so its layers are compiled one by one.
MOST_LAYERS_IN_ONE_GRAPH = 12

Figures = dict[str, Any]


def wait_for_turn() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    print("ready", flush=True)
    sys.stdin.readline()


def new_trainer(config: RunConfig) -> Trainer:
    parallel_dims = init_parallel_dims(config)
    return Trainer(config, parallel_dims)


def random_rows(config: RunConfig) -> torch.Tensor:
    size = (config.phase.global_batch, config.phase.context + 1)
    return torch.randint(config.shape.vocab, size, generator=torch.Generator().manual_seed(0))


def timed_config(name: str) -> RunConfig:
    """The published study's step on one device: AdamW and 16 sequences of 2,048 tokens."""
    shape = dict(zip(("width", "layers", "ffn"), SHAPES[name], strict=True))
    settings = {"preset": "wide-or-deep", "shape_name": name, "shape": shape}
    config = make_run_config(settings | {"batch": {"sequences": 16}})
    if name in EXPERTS:
        # As in Qwen3, which is transformers' side of the comparison.
        routing = {"score": "softmax", "bias_rate": 0}
        config = config.changed(shape=EXPERTS[name] | {"qk_norm": True}, routing=routing)
    if name.startswith("cpu"):
        config = config.changed(shape={"vocab": 8192}, context=128)
    return config.changed(compiled=True)


def checked_config(optimizer: str = "adamw", **engine: Any) -> RunConfig:
    """Forty steps on the default corpus, with every feature of the decoder in use."""
    width, context = (256, 256) if ON_GPU else (64, 32)
    shape = {"width": width, "layers": 2, "heads": 4, "kv_heads": 2, "ffn": 2 * width}
    return make_run_config(
        {
            "tokens": 40 * 32 * context,
            "shape": shape | {"vocab": 256, "qk_norm": True, "tied": True},
            "data": {"context": context, "validation_tokens": 50 * context},
            "batch": {"sequences": 32, "micro_sequences": 16},
            "optimizer": {"name": optimizer, "lr": 1e-3},
        }
    ).changed(**engine)


def final_loss(config: RunConfig, *, stop_at: int | None = None) -> float:
    with tempfile.TemporaryDirectory() as folder:
        train_run(config, folder, watch=lambda entry: entry.step == stop_at)
        run = train_run(config, folder)
    assert run is not None and run.final_loss is not None, run
    return run.final_loss


def compared(loss: float, reference: float, tolerance: float) -> Figures:
    return {"loss": loss, "reference": reference, "passed": abs(loss / reference - 1) < tolerance}


def tuned_path(
    optimizer: str, precision: str = "bf16", recompute: bool = False, **shape: Any
) -> Figures:
    """The defaults, stopped and resumed, against an unbroken eager fp32 run."""
    tuned = checked_config(optimizer, precision=precision, recompute=recompute, shape=shape)
    plain = checked_config(optimizer, precision="fp32", compiled=False, shape=shape)
    tolerance = 0.03 if precision == "fp8" else 0.01
    return compared(final_loss(tuned, stop_at=20), final_loss(plain), tolerance)


def real_size_gradients(name: str, **shape: Any) -> Figures:
    """Each weight's gradient on the tuned path, against eager fp32, on two blocks of a real size.

    Inductor picks some kernels, such as its mix-order reduction, only for large tensors. The
    yardstick is the error of eager bf16. The second batch would show a buffer left unwritten.
    """
    config = timed_config(name).changed(shape={"layers": 2, **shape})

    def gradients(**engine: Any) -> dict[str, torch.Tensor]:
        model = new_trainer(config.changed(**engine)).model
        rows = random_rows(config).to(model.settings.device)
        for batch in (rows.flip(1), rows):
            model.zero_grad()
            model(batch[:, :-1].contiguous(), batch[:, 1:].contiguous()).backward()
        return {name: weight.grad.cpu() for name, weight in model.named_parameters()}

    def worst_error(found: dict[str, torch.Tensor]) -> float:
        errors = [torch.dist(found[name], it) / it.norm() for name, it in exact.items()]
        return torch.stack(errors).max().item()

    exact = gradients(precision="fp32", compiled=False)
    eager = worst_error(gradients(precision="bf16", compiled=False))
    tuned = worst_error(gradients(precision="bf16"))
    return {"worst_error": tuned, "eager_bf16_error": eager, "passed": tuned < 1.5 * eager}


def no_host_sync() -> Figures:
    """PyTorch raises if a step makes the host wait. Without a graph, every operator is seen."""
    cases = [("adamw", {}), ("muon", {})]
    if has_grouped_kernel(torch.device("cuda"), "bf16"):
        cases.append(("muon", CHECKED_MIXTURE))
    for optimizer, shape in cases:
        config = checked_config(optimizer, cuda_graphs=False, shape=shape)
        trainer, rows = new_trainer(config), random_rows(config).numpy()
        trainer.read_losses([trainer.step(rows, 1.0) for _ in range(trainer.unsteady_steps)])
        torch.cuda.set_sync_debug_mode("error")
        trainer.step(rows, 1.0)
        torch.cuda.set_sync_debug_mode("default")
    return {"passed": True}


def out_of_memory() -> Figures:
    torch.cuda.set_per_process_memory_fraction(0.02)
    try:
        final_loss(checked_config(compiled=False).changed(global_batch=8192, micro_batch=8192))
    except InputError as error:
        return {"message": str(error), "passed": "batch.micro_sequences" in str(error)}
    return {"passed": False}


def two_devices(layout: str) -> Figures:
    config = checked_config("muon", micro_batch=8, shape=CHECKED_MIXTURE if layout == "ep" else {})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "run.toml")
        file.write_text(run_file_text(config.changed(parallelism=LAYOUTS[layout])))
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "isocost", "train"]
        printed = subprocess.check_output([*command, file, "--out", f"{folder}/run", "--json"])
    loss = json.loads(printed.splitlines()[-1])["final_loss"]
    return compared(loss, final_loss(config.changed(compiled=False)), 0.01)


def ours(name: str, **changes: Any) -> Figures:
    config = timed_config(name).changed(**changes)
    # Blocks share one graph, so a single block fills the compiler's cache in little memory.
    new_trainer(config.changed(shape={"layers": 1})).step(random_rows(config).numpy(), 0.0)
    wait_for_turn()
    speed = measure_speed(config, repeats=REPEATS)
    return {**to_json(speed), "table": speed_table_text([speed])}


class InBf16(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.bfloat16()


def transformers_model(shape: Shape, *, bf16_experts: bool) -> Any:
    """Llama, or Qwen3's mixture with its balance loss and grouped matmuls."""
    import transformers

    settings = {
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "intermediate_size": shape.ffn,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocab,
        "tie_word_embeddings": True,
        "use_cache": False,
        "attn_implementation": "sdpa",
    }
    if shape.experts == 1:
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    qwen_config = transformers.Qwen3MoeConfig(
        **settings,
        num_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        moe_intermediate_size=shape.ffn,
        norm_topk_prob=True,
        output_router_logits=True,
        experts_implementation="grouped_mm",
    )
    model = transformers.Qwen3MoeForCausalLM(qwen_config)
    # Autocast does not reach its experts, and in fp32 a GPU would multiply them one by one.
    for layer in model.model.layers if bf16_experts else ():
        for weight in ("gate_up_proj", "down_proj"):
            register_parametrization(layer.mlp.experts, weight, InBf16(), unsafe=True)
    return model


def theirs(name: str) -> Figures:
    """transformers doing the same work: fp32 master weights, clipping and fused AdamW."""
    config = timed_config(name)
    shape, parallel_dims = config.shape, init_parallel_dims(config)
    in_bf16 = resolve_here(config, parallel_dims).runtime.precision == "bf16"
    with parallel_dims.device:
        model = transformers_model(shape, bf16_experts=ON_GPU and in_bf16)
        tokens = torch.randint(shape.vocab, (config.phase.global_batch, config.phase.context))
    assert sum(weight.numel() for weight in model.parameters()) == shape.total_params
    if shape.layers <= MOST_LAYERS_IN_ONE_GRAPH:
        model.compile()
    else:
        model.loss_function = torch.compile(model.loss_function)
        for module in (*model.model.layers, model.model.norm):
            module.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        with torch.autocast(parallel_dims.device.type, torch.bfloat16, enabled=in_bf16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()
    wait_for_turn()
    seconds = time_steps(step, parallel_dims, warmup=5, steps=None, repeats=REPEATS)
    return {
        "tokens_per_s": to_json(
            next_repeat([config.phase.batch_tokens / each for each in seconds])
        ),
        "peak_memory_gb": peak_memory_gb(parallel_dims),
        "transformers": version("transformers"),
    }


JOBS: dict[str, Callable[[], Figures]] = {
    "check/adamw": partial(tuned_path, "adamw"),
    "check/muon": partial(tuned_path, "muon", recompute=True),
    "check/fp8": partial(tuned_path, "adamw", "fp8"),
    "check/gradients": partial(real_size_gradients, "deep" if ON_GPU else "cpu"),
    "check/gradients-qk-norm": partial(
        real_size_gradients, "50M" if ON_GPU else "cpu", qk_norm=True, kv_heads=2, tied=False
    ),
    "check/mixture": partial(tuned_path, "muon", recompute=True, **CHECKED_MIXTURE),
    "check/gradients-mixture": partial(real_size_gradients, "mixture" if ON_GPU else "cpu-mixture"),
    "check/no-host-sync": no_host_sync,
    "check/out-of-memory": out_of_memory,
    **{f"check/two-{layout}": partial(two_devices, layout) for layout in LAYOUTS},
    **{f"ours/{name}": partial(ours, name) for name in SHAPES},
    **{f"transformers/{name}": partial(theirs, name) for name in SHAPES},
    "ours/wide-fp8": partial(ours, "wide", precision="fp8"),
    "ours/50M-muon": partial(ours, "50M", optimizer={"name": "muon"}),
    "ours/10M-no-graphs": partial(ours, "10M", cuda_graphs=False),
}

if __name__ == "__main__":
    started = time.monotonic()
    figures = JOBS[sys.argv[1]]()
    print(json.dumps(figures | {"seconds": round(time.monotonic() - started, 1)}))
