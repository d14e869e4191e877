"""A plan's folder of launch files, with the config.json and the run file among them."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from isocost.config.defaults import TRAINER_CHOICES
from isocost.config.run_config import AUTO
from isocost.config.run_file import run_file_text
from isocost.config.stacks import DEFAULT_STACK
from isocost.errors import Diagnostic, NoAnswerError
from isocost.files import FilePath, all_or_nothing, write_output
from isocost.laws.recipe import Recipe
from isocost.messages import exports as messages
from isocost.messages import unknown_name
from isocost.messages.prices import no_trainer_for_tpus
from isocost.messages.recipes import config_json_lacks_mup
from isocost.planning.bill import Bill, on_stack
from isocost.planning.exports import megatron, torchtitan
from isocost.planning.exports.launch import (
    CORPUS_TO_SET,
    LLAMA_LIKE,
    Checkpoints,
    PricedRun,
    as_priced,
    require_dense,
    require_trainable,
)
from isocost.planning.result import Exported, PricedPlan
from isocost.shapes.models import shape_from_config
from isocost.shapes.shape import Shape

RUN_FILE = "run.toml"
CHECKSUM_FILE = ".isocost.sha256"
"""What the last export wrote, as `sha256sum` lists it, so that the next replaces nothing else."""


def _family(shape: Shape) -> str:
    """The prefix of the transformers classes that build this shape."""
    if shape.qk_norm:
        return "Qwen3"
    if not shape.gated:
        return "Arcee"
    # Llama's config insists that the heads divide the width, whatever their size.
    return "Mistral" if shape.width % shape.heads else "Llama"


def _given(run: PricedRun) -> dict[str, Any]:
    """The user's config, changed only where the planned context needs it."""
    config, model = json.loads(run.config.shape.config), run.model
    if shape_from_config(config) != run.config.shape:
        raise messages.exported_shape_differs_from_config()
    if model.model_type not in LLAMA_LIKE:
        return config
    config["max_position_embeddings"] = model.max_position_embeddings
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if config.get("rope_theta") is None and "rope_theta" not in rope:
        config["rope_theta"] = model.rope_theta
    return config


def _proposed(run: PricedRun) -> dict[str, Any]:
    shape, family, model = run.config.shape, _family(run.config.shape), run.model
    require_dense(run)
    if not shape.gated and (shape.qk_norm or shape.width % shape.heads):
        raise messages.no_transformers_family()
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "intermediate_size": shape.ffn,
        "hidden_act": model.hidden_act,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied,
        "max_position_embeddings": run.config.phase.context,
        "sliding_window": None,
        "rope_theta": model.rope_theta,
        "rms_norm_eps": model.rms_norm_eps,
        "initializer_range": model.initializer_range,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def config_json(run: PricedRun) -> str:
    settings = _given(run) if run.config.shape.config else _proposed(run)
    return json.dumps(settings, indent=2) + "\n"


def _run_checkpoints(run: PricedRun) -> Checkpoints:
    """The latest, of fp32 weights and Adam's two moments."""
    return Checkpoints(2, 12 * run.config.shape.total_params)


def run_file(run: PricedRun) -> str:
    layout, runtime = run.config.parallelism, run.config.runtime
    require_dense(run)
    require_trainable(run, *TRAINER_CHOICES["runtime.precision"])
    sharding = "none" if layout.dp == 1 else layout.sharding
    if sharding not in TRAINER_CHOICES["parallelism.sharding"]:
        raise messages.trainer_lacks(f"{sharding} sharding")
    if runtime.precision == "fp8" and layout.tp > 1:
        raise messages.trainer_lacks("tensor parallelism in fp8")
    if layout.cp > 1:
        raise messages.trainer_lacks("context parallelism")
    if layout.virtual_stages > 1:
        raise messages.trainer_lacks("interleaved pipeline")
    if layout.recompute == "selective":
        raise messages.trainer_lacks("selective recomputation")
    config = run.config.changed(
        shape={"window": 0, "windowed_layers": 0},
        sharding=sharding,
        # Left to the trainer, so that the file still runs on another number of GPUs.
        cuda_graphs=AUTO,
        records={"validate_every": run.evaluation_steps},
    )
    start = "isocost" if layout.gpus == 1 else f"{run.torchrun()} -m isocost"
    advice = f"It needs room for {_run_checkpoints(run)}. "
    if not config.mup:
        advice += "Add no [mup] table. "
    has_corpus = config.data.corpus != CORPUS_TO_SET
    advice += (
        "Run:" if has_corpus else "Set data.corpus to a folder from `isocost prepare`, then run:"
    )
    return f"{run.header(advice, f'{start} train {RUN_FILE} --out run')}\n{run_file_text(config)}"


class Tool(NamedTuple):
    name: str
    file_name: str
    render: Callable[[PricedRun], str]
    checkpoints: Callable[[PricedRun], Checkpoints] | None = None


TRAINERS = {
    "isocost": Tool("isocost train", RUN_FILE, run_file, _run_checkpoints),
    "megatron": Tool("Megatron-LM", "megatron.sh", megatron.megatron_script, megatron.checkpoints),
    "torchtitan": Tool(
        "torchtitan",
        f"{torchtitan.MODULE_NAME}.py",
        torchtitan.torchtitan_module,
        torchtitan.checkpoints,
    ),
}
"""By the name of the stack that prices each."""
_TOOLS = {"transformers": Tool("transformers", "config.json", config_json), **TRAINERS}


def _checksum(file_name: str, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()}  {file_name}\n".encode()


def _check_replaceable(folder: Path) -> None:
    """An export stops at a file that is the user's own work."""
    record = folder / CHECKSUM_FILE
    checksums = record.read_bytes() if record.is_file() else b""
    found = [file for tool in _TOOLS.values() if (file := folder / tool.file_name).exists()]
    for file in found:
        if not file.is_file() or _checksum(file.name, file.read_bytes()) not in checksums:
            raise messages.export_would_replace(str(file))


def _require_usable(
    run: PricedRun, files: Mapping[str, Path], left_out: Mapping[str, Diagnostic]
) -> None:
    """A copy of the user's own config launches nothing."""
    if len(files) > (1 if run.config.shape.config else 0):
        return
    reasons = [(tool.name, left_out[tool.name]) for tool in TRAINERS.values()]
    raise messages.no_trainer_takes_plan(reasons)


def export(
    folder: FilePath, run: PricedRun, by_stack: Mapping[str, PricedRun | None] | None = None
) -> Exported:
    """A file for each tool that can launch its run: the one in `by_stack`, or else `run`.

    None in `by_stack` means that the stack has no layout that fits.
    """
    runs, target = by_stack or {}, Path(folder).expanduser()
    if unknown := sorted(runs.keys() - TRAINERS.keys()):
        raise unknown_name("stack to export for", unknown[0], TRAINERS)
    texts, files, left_out, checkpoints = {}, {}, {}, {}
    for stack, tool in _TOOLS.items():
        if (its_run := runs.get(stack, run)) is None:
            left_out[tool.name] = messages.trainer_has_no_layout()
            continue
        try:
            texts[tool.file_name] = tool.render(its_run)
        except NoAnswerError as reason:
            left_out[tool.name] = reason.diagnostic
            continue
        files[tool.name] = target / tool.file_name
        if tool.checkpoints:
            checkpoints[tool.name] = tool.checkpoints(its_run)
    _require_usable(run, files, left_out)
    _check_replaceable(target)
    checksums = b"".join(_checksum(name, text.encode()) for name, text in texts.items())
    with all_or_nothing():
        for tool in _TOOLS.values():
            # None removes a file left from another plan, which would launch the wrong run.
            write_output(target / tool.file_name, texts.get(tool.file_name))
        write_output(target / CHECKSUM_FILE, checksums)
    return Exported(files, left_out, checkpoints)


def export_plan(plan: PricedPlan, folder: FilePath, recipe: Recipe | None = None) -> PricedPlan:
    """Write each trainer's files for the same run, with the layout and price of its own stack.

    `recipe` is the one that the plan follows. A trainer that cannot keep it gets no file.
    """
    config, gpu = plan.config, plan.setup.gpu
    if gpu.family == "tpu":
        raise no_trainer_for_tpus(gpu.name)
    by_recipe = recipe is not None and recipe.optimizer.name == config.optimizer.name
    planned = PricedRun(
        config=config, gpu=gpu, step_seconds=plan.speed.step_seconds, by_recipe=by_recipe
    )
    # The other trainers' files are for AdamW, and are priced for it.
    priced = {
        each.stack: each
        for each in plan.stack_prices
        if each.stack == DEFAULT_STACK or each.setup.optimizer == "adamw"
    }
    others = (on_stack(plan.setup, stack) for stack in TRAINERS if stack not in priced)
    bill = Bill(plan.cluster, plan.shape, plan.speed, plan.tokens, plan.request.layout)
    priced |= {each.stack: each for each in bill.prices_on(others, plan.context)}
    prices = [priced[stack] for stack in TRAINERS if stack in priced]
    runs: dict[str, PricedRun | None] = dict.fromkeys(TRAINERS)
    if by_recipe and (config.mup or config.optimizer.name != "adamw"):
        # The others are given the run as it is, and say what they lack.
        runs = dict.fromkeys(TRAINERS, planned) | {DEFAULT_STACK: None}
        prices = [each for each in prices if each.stack == DEFAULT_STACK]
    for each in prices:
        its_config = as_priced(config, each.setup, each.speed)
        runs[each.stack] = replace(planned, config=its_config, step_seconds=each.speed.step_seconds)
    exported = export(folder, planned, runs)
    written = [each for each in prices if TRAINERS[each.stack].name in exported.files]
    warnings = (*plan.warnings, *planned.model.warnings)
    if config.mup and _TOOLS["transformers"].name in exported.files:
        warnings += (config_json_lacks_mup(),)
    return replace(plan, exported=exported, exported_prices=tuple(written), warnings=warnings)
