"""The `isocost` command. Only the command that was asked for is imported."""

import os
import signal
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from cyclopts import App, CycloptsError

from isocost.cli.flags import as_command
from isocost.errors import IsocostError

COMMANDS = {
    "plan": ("api:plan", "Name the model to train for a budget, a loss or a deadline."),
    "fit": ("api:fit", "Fit a scaling law to your runs."),
    "predict": ("api:predict", "Forecast loss from a law."),
    "compare": ("api:compare", "Price shapes from their loss curves and speeds."),
    "count": ("api:count", "Count a model's parameters and FLOPs."),
    "shapes": ("api:match_shapes", "Find shapes of equal size and different depth."),
    "speed": ("api:speed", "Predict speed and memory, and find the best layout."),
    "calibrate": ("api:calibrate", "Fit the speed model to your measurements."),
    "gpus": ("api:gpus", "List the GPUs and their dated prices."),
    "runs": ("api:read_runs", "Show how your files are read."),
    "rates": ("api:rates", "Find the best learning rate and batch."),
    "tasks": ("api:tasks", "Forecast task accuracy from loss."),
    "next": ("api:next_runs", "Choose the runs that would most narrow your plan."),
    "prepare": ("api:prepare", "Turn text into token shards."),
    "train": ("api:train", "Train one model."),
    "bench": ("api:bench", "Time the real training step."),
    "study": ("api:study", "Run a ladder or a shape comparison."),
    "lab": ("lab.server:open_lab", "Explore plans in a local page."),
}


def _version() -> str:
    from importlib.metadata import version

    return version("isocost")


def _app(asked: str | None) -> App:
    app = App(
        name="isocost",
        help="Scaling laws and hardware on one bill: the cheapest model to train and serve.",
        version=_version,
        help_format="plaintext",
        result_action="return_value",
    )
    if asked in COMMANDS:
        app.command(as_command(resolve_name(f"isocost.{COMMANDS[asked][0]}")), name=asked)
        return app
    for position, (name, (_, purpose)) in enumerate(COMMANDS.items()):
        app.command(App(name=name, help=purpose, sort_key=position))
    return app


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    try:
        app = _app(arguments[0] if arguments else None)
        app(arguments, exit_on_error=False, print_error=False)
    except (IsocostError, CycloptsError) as error:
        print(f"isocost: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Whoever read the output, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"isocost: {where}{error.strerror or error}.", file=sys.stderr)
        return 2
    return 0


def main() -> None:
    sys.exit(run(sys.argv[1:]))
