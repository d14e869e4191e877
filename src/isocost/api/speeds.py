"""`speed`, `calibrate` and `gpus`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from isocost.api.command import command
from isocost.errors import InputError, NoAnswerError, flag
from isocost.files import FilePath
from isocost.hardware.calibration_result import Calibration, calibration_result
from isocost.hardware.catalogue import find_gpu, load_catalogue
from isocost.hardware.layout import LayoutOptions, stated_gpus
from isocost.hardware.prediction import rank_layouts
from isocost.hardware.profile import load_profile, save_profile
from isocost.hardware.serving import ServingOptions, make_traffic, serve
from isocost.hardware.setup import SetupOptions, UncalibratedOptions, make_setup
from isocost.hardware.software import usual_stack
from isocost.hardware.speed_result import (
    FIT_REMARKS,
    MEMORY_NOTE,
    GpuList,
    ModelSpeed,
    ModelSpeeds,
    RowSpeed,
    TableSpeeds,
)
from isocost.options import given, pick
from isocost.runs.options import TableSource
from isocost.shapes.flops import DEFAULT_CONTEXT
from isocost.shapes.named import Model, ShapeOptions, resolve_model
from isocost.shapes.shape import Shape
from isocost.units import SECONDS_PER_HOUR, Quantity, format_dollars, parse_count, parse_optional


class SpeedOptions(SetupOptions, LayoutOptions, ShapeOptions, ServingOptions, total=False):
    pass


def _table_speeds(source: TableSource, context: int, options: SetupOptions) -> TableSpeeds:
    from isocost.hardware.configurations import predict_rows
    from isocost.hardware.speed_table import read_speeds

    if (profile := options.get("profile")) is not None:
        options = options | {"profile": load_profile(profile)}
    table = read_speeds(source)
    answers = predict_rows(table, options, context)
    rows = [
        RowSpeed(
            **vars(speed),
            name=row.name or f"row {row.row}",
            gpu=setup.gpu.name,
            measured_tokens_per_s=row.tokens_per_s,
        )
        for row, (setup, speed) in zip(table.rows, answers, strict=True)
    ]
    setups = {setup.gpu.name: setup for setup, _ in answers}.values()
    blanks = "A blank cell follows the stack's habit, or is the fastest choice that fits."
    return TableSpeeds(
        rows=tuple(rows),
        assumptions=(*table.notes, blanks, *(setup.evidence() for setup in setups)),
        warnings=tuple(warning for setup in setups for warning in setup.warnings()),
    )


def _model_speeds(
    shapes: list[tuple[str, Shape]],
    gpus: int | None,
    context: int,
    global_batch: int | None,
    price: float | None,
    top: int,
    options: SpeedOptions,
) -> ModelSpeeds:
    stack = usual_stack(max((shape for _, shape in shapes), key=lambda shape: shape.experts))
    setup = make_setup(**pick(SetupOptions, options) | {"stack": options.get("stack") or stack})
    layout, traffic = given(pick(LayoutOptions, options)), pick(ServingOptions, options)
    gpus = stated_gpus(layout) if gpus is None else gpus
    price = setup.gpu.hourly_price(price) if price or given(traffic) else setup.gpu.price
    rows, warnings = [], list(setup.warnings())
    for name, shape in shapes:
        best, *others = rank_layouts(shape, context, gpus, global_batch, setup, layout, top)
        serving = dollars = None
        if price is not None:
            dollars = 1e9 / best.tokens_per_s.value / SECONDS_PER_HOUR * gpus * price
            try:
                serving = serve(shape, make_traffic(**traffic), setup.gpu, price)
            except NoAnswerError as error:
                warnings.append(f"No serving cost for {name}: {error}")
        if not best.fits:
            warnings.append(f"{name}{FIT_REMARKS[best.fits]}. Try fewer layout flags or more GPUs.")
        rows.append(
            ModelSpeed(
                **vars(best),
                name=name,
                shape=shape,
                alternatives=tuple(others),
                dollars_per_billion_tokens=dollars,
                serving=serving,
            )
        )
    assumptions = [
        *(f"{name} is {shape.describe()}." for name, shape in shapes),
        f"A step is {rows[0].global_batch:,} sequences of {context:,} tokens.",
        f"Training is on {setup.describe()}.",
        setup.evidence(),
        MEMORY_NOTE,
        *([f"A GPU-hour costs {format_dollars(price)}."] if price else []),
        *next((row.serving.assumptions for row in rows if row.serving), ()),
    ]
    return ModelSpeeds(
        rows=tuple(rows),
        gpu=setup.gpu,
        gpus=gpus,
        context=context,
        software=setup.software.to_dict(),
        assumptions=tuple(assumptions),
        warnings=tuple(warnings),
    )


@command("speed")
def speed(
    model: Model | Sequence[Model] = (),
    *,
    table: TableSource | None = None,
    gpus: int | None = None,
    context: int = DEFAULT_CONTEXT,
    global_batch: int | None = None,
    price: Quantity | None = None,
    top: int = 5,
    **options: Unpack[SpeedOptions],
) -> ModelSpeeds | TableSpeeds:
    """Predict tokens a second and memory, and find the fastest layout that fits.

    Args:
        model: WIDTHxLAYERS, a Hugging Face config.json or a hub name. Give several to compare.
        table: A speed table to predict row by row, in place of a model. The flags for the GPU,
            the software and the context fill its blank cells.
        gpus: GPUs in all. Default: what the layout flags need, or one.
        context: Tokens in a sequence.
        global_batch: Sequences in a step. Default: 32k tokens a GPU, up to about 4M in all.
        price: Dollars a GPU-hour. Default: the catalogue's.
        top: Layouts to list.
    """
    models = [model] if isinstance(model, str | Path | Shape) else list(model)
    context = parse_count(context, "--context")
    if bool(models) == (table is not None):
        raise InputError("Give either a model, as in `speed 2048x16 --gpus 8`, or --table FILE.")
    if table is not None:
        of_model = {"gpus": gpus, "global_batch": global_batch, "price": price} | dict(options)
        for name in given(of_model):
            if name not in SetupOptions.__annotations__:
                raise InputError(f"{flag(name)} does not apply to --table. Drop it.")
        return _table_speeds(table, context, pick(SetupOptions, options))
    shapes = [resolve_model(each, **pick(ShapeOptions, options)) for each in models]
    names = [each.name if isinstance(each, Shape) else str(each) for each in models]
    return _model_speeds(
        list(zip(names, shapes, strict=True)),
        gpus,
        context,
        global_batch,
        parse_optional(price, "--price"),
        parse_count(top, "--top"),
        options,
    )


@command("calibrate")
def calibrate(
    table: TableSource,
    *,
    output: FilePath | None = None,
    context: int = DEFAULT_CONTEXT,
    **options: Unpack[UncalibratedOptions],
) -> Calibration:
    """Fit the speed model to measured rows. The flags fill the table's blank cells.

    Args:
        table: A speed table with tokens_per_s, from `bench` or from your own trainer.
        output: Where to save the profile, for --profile of `speed`, `plan` and `compare`.
        context: Tokens in a sequence.
    """
    from isocost.hardware.calibration import calibrate_table
    from isocost.hardware.speed_table import read_speeds

    speeds = read_speeds(table)
    context = parse_count(context, "--context")
    calibrated = calibrate_table(speeds, pick(SetupOptions, options), context)
    if output is not None:
        save_profile(calibrated.profile, output)
    return calibration_result(calibrated, None if output is None else str(output), speeds.notes)


@command("gpus")
def gpus(name: str | None = None, *, gpu_file: FilePath | None = None) -> GpuList:
    """List the GPUs, with their peaks and dated prices.

    Args:
        name: One GPU to show.
        gpu_file: TOML that adds GPUs or changes prices. Default: the file in $ISOCOST_GPUS.
    """
    return GpuList(gpus=tuple([find_gpu(name, gpu_file)] if name else load_catalogue(gpu_file)))
