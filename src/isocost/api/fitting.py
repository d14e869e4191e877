"""`fit` and `predict`."""

from typing import Unpack

from isocost.api.command import command
from isocost.errors import InputError, flag
from isocost.files import FilePath
from isocost.laws.fit_result import Fit
from isocost.laws.load import LawSource, load_law, save_law
from isocost.laws.points import Counting, Points
from isocost.laws.predictions import Predictions, predict_losses, require_loss
from isocost.runs.options import ReadOptions, RunSources, TableSource
from isocost.units import Quantity, parse_count, parse_quantity

MOST_RESAMPLES = 100_000
_TOO_FEW = {"params": (1000, "MB"), "tokens": (10_000, "BT"), "unique_tokens": (10_000, "BT")}


@command("fit")
def fit(
    runs: RunSources,
    *,
    form: str | None = None,
    counting: Counting = "total",
    resamples: Quantity | None = None,
    by: str | None = None,
    baseline: str | None = None,
    output: FilePath | None = None,
    **options: Unpack[ReadOptions],
) -> Fit:
    """Fit a scaling law to finished runs, with intervals and a backtest.

    Args:
        runs: Tables or logs of runs: files, folders or globs.
        form: Left out, the best forecaster. Or, by the Chinchilla paper's method: chinchilla,
            kaplan, overtraining, outer, repeats, shape, power-params, power-tokens, power-flops.
        counting: Which parameters count as N.
        resamples: Refits behind the intervals: 400 for the forecaster, 1,000 for a named form.
        by: A column, such as corpus or optimizer. Each value is fitted alone and compared.
        baseline: The value of that column to compare with, and to save. Left out, the first.
        output: Save the law here, for `predict` and `plan --law`.
    """
    from isocost.laws.analysis import analyse, analyse_groups
    from isocost.runs.load import load_runs
    from isocost.runs.reading import kept_names

    refits = None if resamples is None else _parse_resamples(resamples)
    if by is not None:
        table = load_runs(runs, keep=[by], **options)
        result = analyse_groups(table, kept_names([by])[0], baseline, form, counting, refits)
    elif baseline is not None:
        raise InputError("--baseline names a value of the --by column. Give --by too.")
    else:
        result = analyse(load_runs(runs, **options), form, counting, refits)
    if output is not None:
        save_law(result.law, output)
    return result


def _parse_resamples(resamples: Quantity) -> int:
    count = int(parse_quantity(resamples, "--resamples", allow_zero=True))
    if count > MOST_RESAMPLES:
        raise InputError(f"--resamples is {resamples}. Give at most {MOST_RESAMPLES:,}.")
    return count


@command("predict")
def predict(
    law: LawSource,
    *,
    params: Quantity | None = None,
    tokens: Quantity | None = None,
    unique_tokens: Quantity | None = None,
    width: int | None = None,
    layers: int | None = None,
    at: TableSource | None = None,
) -> Predictions:
    """Forecast the loss of runs, with a 90% interval.

    Args:
        law: A file saved by `fit -o`, or a published law such as besiroglu.
        params: Parameters of the model, such as 7B.
        tokens: Training tokens, repeats included.
        unique_tokens: Distinct tokens, if the data is repeated.
        width: With --layers, for a law that models shape.
        layers: With --width.
        at: A table of runs to forecast, with params and tokens, in place of the flags above.
    """
    chosen = require_loss(load_law(law))
    sizes = {"params": params, "tokens": tokens, "unique_tokens": unique_tokens}
    given = {k: parse_quantity(v, flag(k)) for k, v in sizes.items() if v is not None}
    shape = {"width": width, "layers": layers}
    given |= {k: parse_count(v, flag(k)) for k, v in shape.items() if v is not None}
    if at is not None:
        from isocost.laws.tabulated import read_points

        if given:
            raise InputError(f"--at gives the runs to forecast. Drop {flag(next(iter(given)))}.")
        return predict_losses(chosen, read_points(at, chosen))
    if params is None or tokens is None:
        raise InputError("Say which run to forecast: give --params and --tokens, or --at TABLE.")
    if (width is None) != (layers is None):
        raise InputError("A shape needs both --width and --layers. Give both, or neither.")
    for name, (least, suffixes) in _TOO_FEW.items():
        if given.get(name, least) < least:
            meant = " or ".join(f"{given[name]:g}{suffix}" for suffix in suffixes)
            raise InputError(f"{flag(name)} is {given[name]:g}, too few. Did you mean {meant}?")
    return predict_losses(chosen, Points(**given))
