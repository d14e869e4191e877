"""A plan's folder of launch files, with the config.json and the run file among them."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from isocost.config.defaults import TRAINER_CHOICES
from isocost.config.run_config import AUTO
from isocost.config.run_file import run_file_text
from isocost.config.stacks import DEFAULT_STACK
from isocost.errors import Diagnostic, NoAnswerError
from isocost.files import FilePath, all_or_nothing, write_output
from isocost.messages import exports as messages
from isocost.messages import unknown_name
from isocost.messages.prices import no_trainer_for_tpus
from isocost.messages.recipes import config_json_lacks_mup
from isocost.planning.bill import Bill, on_stack
from isocost.planning.exports import megatron, torchtitan
from isocost.planning.exports.hugging_face import config_json
from isocost.planning.exports.launch import (
    CORPUS_TO_SET,
    Checkpoints,
    PricedRun,
    as_priced,
    require_llama_blocks,
    require_trainable,
    require_whole_experts,
)
from isocost.planning.result import Exported, PricedPlan

RUN_FILE = "run.toml"
CHECKSUM_FILE = ".isocost.sha256"
"""What the last export wrote, as `sha256sum` lists it, so that the next replaces nothing else."""


def _run_checkpoints(run: PricedRun) -> Checkpoints:
    """The latest, of fp32 weights and Adam's two moments."""
    return Checkpoints(2, 12 * run.config.shape.total_params)


def run_file(run: PricedRun) -> str:
    layout, runtime = run.config.parallelism, run.config.runtime
    require_llama_blocks(run)
    require_trainable(run, *TRAINER_CHOICES["runtime.precision"])
    require_whole_experts(run)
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
    config = replace(run.config, routing=run.model.routing).changed(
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


def _require_usable(left_out: Mapping[str, Diagnostic], stacks: Iterable[str]) -> None:
    """A config.json alone launches nothing. `stacks` are those of which one must get a file."""
    names = [TRAINERS[stack].name for stack in stacks]
    if all(name in left_out for name in names):
        raise messages.no_trainer_takes_plan([(name, left_out[name]) for name in names])


def export(
    folder: FilePath,
    run: PricedRun,
    by_stack: Mapping[str, PricedRun | None] | None = None,
    asked_for: str | None = None,
) -> Exported:
    """A file for each tool that can launch its run: the one in `by_stack`, or else `run`.

    None in `by_stack` means that the stack has no layout that fits. Nothing is written unless a
    trainer gets a file, and that of the stack `asked_for` does.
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
    _require_usable(left_out, [asked_for] if asked_for in TRAINERS else TRAINERS)
    _check_replaceable(target)
    checksums = b"".join(_checksum(name, text.encode()) for name, text in texts.items())
    with all_or_nothing():
        for tool in _TOOLS.values():
            # None removes a file left from another plan, which would launch the wrong run.
            write_output(target / tool.file_name, texts.get(tool.file_name))
        write_output(target / CHECKSUM_FILE, checksums)
    return Exported(files, left_out, checkpoints)


def export_plan(plan: PricedPlan, folder: FilePath, *, stack_was_named: bool = False) -> PricedPlan:
    """Write each trainer's files for the same run, with the layout and price of its own stack.

    A trainer that cannot keep a study's recipe gets no file.
    """
    config, gpu = plan.config, plan.setup.gpu
    if gpu.family == "tpu":
        raise no_trainer_for_tpus(gpu.name)
    by_recipe = plan.training.by_recipe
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
    stack = plan.setup.runtime.stack
    exported = export(folder, planned, runs, stack if stack_was_named else None)
    written = [each for each in prices if TRAINERS[each.stack].name in exported.files]
    warnings = (*plan.warnings, *planned.model.warnings)
    own = TRAINERS.get(stack)
    if own and (reason := exported.left_out.get(own.name)):
        warnings += (messages.priced_trainer_has_no_file(own.name, reason),)
    if config.mup and _TOOLS["transformers"].name in exported.files:
        warnings += (config_json_lacks_mup(),)
    return replace(plan, exported=exported, exported_prices=tuple(written), warnings=warnings)
