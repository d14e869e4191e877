"""`speed`, `serve`, `calibrate`, `gpus` and `compare`: how fast a model runs, and at what price."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, Unpack, overload

from isocost.api.command import command
from isocost.arguments import (
    Quantity,
    given,
    option_group,
    parse_count,
    parse_optional,
    parse_optional_count,
    pick,
    without_none,
)
from isocost.files import FilePath
from isocost.hardware.catalogue import Gpu, built_in_gpus, find_gpu, gpu_among, load_catalogue
from isocost.hardware.layout import LayoutOptions, stated_gpus
from isocost.hardware.profile import save_profile
from isocost.hardware.results import (
    Calibration,
    GpuList,
    ModelSpeeds,
    TableSpeeds,
    calibration_result,
    model_speeds,
    table_speeds,
)
from isocost.hardware.server import (
    CacheFormat,
    Engine,
    ServingProfileSource,
    WeightFormat,
    save_serving_profile,
)
from isocost.hardware.serving import ServingOptions, TrafficOptions, make_traffic
from isocost.hardware.serving_results import (
    ServedModel,
    ServedTable,
    ServingCalibration,
    serve_model,
    serve_table,
    serving_calibration,
)
from isocost.hardware.setup import (
    DEFAULT_GPU,
    ClusterOptions,
    HardwareOptions,
    SetupOptions,
    SoftwareOptions,
    UncalibratedOptions,
    make_setup,
    usual_stack,
)
from isocost.messages import hardware as messages
from isocost.messages import option
from isocost.messages import serving as serving_messages
from isocost.runs.options import ColumnOptions, RunSources, TableSource
from isocost.shapes.models import Model, ShapeOptions, resolve_model
from isocost.shapes.shape import DEFAULT_CONTEXT, Shape

if TYPE_CHECKING:
    from isocost.planning.compare.result import Comparison


class SpeedOptions(
    HardwareOptions, SoftwareOptions, LayoutOptions, ShapeOptions, ServingOptions, total=False
):
    pass


@option_group("Layout")
class ReplicaOptions(TypedDict, total=False):
    """With none of these and no `gpus`, the cheapest replica is searched for."""

    tensor_parallel: Annotated[int | None, "GPUs that split a replica's attention."]
    attention_dp: Annotated[int | None, "Groups of them, each with requests of its own."]
    expert_parallel: Annotated[int | None, "GPUs that the experts are spread over."]


class ServeOptions(ReplicaOptions, TrafficOptions, ShapeOptions, total=False):
    pass


@option_group("Serving")
class ServedRowOptions(TypedDict, total=False):
    """What a file of serving measurements may leave out."""

    model: Annotated[Model | None, "The model that was served."]
    gpus: Annotated[int | None, "GPUs in its replica. Default: one."]
    engine: Annotated[Engine | None, "The serving engine. Default: vllm."]
    serving_precision: Annotated[
        WeightFormat | None, "The served weights' format. Default: fp8 where native."
    ]
    kv_precision: Annotated[
        CacheFormat | None, "The KV cache's format. Default: the engine's, mostly 16 bits."
    ]


class CalibrateOptions(UncalibratedOptions, ServedRowOptions, ReplicaOptions, total=False):
    pass


class CompareOptions(ColumnOptions, ClusterOptions, total=False):
    pass


@overload
def speed(
    model: Model | Sequence[Model],
    *,
    context: int = ...,
    global_batch: int | None = ...,
    top: int = ...,
    **options: Unpack[SpeedOptions],
) -> ModelSpeeds: ...
@overload
def speed(
    *,
    table: TableSource,
    column: str | Sequence[str] | None = ...,
    context: int = ...,
    **options: Unpack[SpeedOptions],
) -> TableSpeeds: ...
@command("speed")
def speed(
    model: Model | Sequence[Model] = (),
    *,
    table: TableSource | None = None,
    column: str | Sequence[str] | None = None,
    context: int = DEFAULT_CONTEXT,
    global_batch: int | None = None,
    top: int = 5,
    **options: Unpack[SpeedOptions],
) -> ModelSpeeds | TableSpeeds:
    """Predict tokens a second and memory, and find the fastest layout that fits.

    Args:
        model: WIDTHxLAYERS, a Hugging Face config.json or a hub name. Give several to compare.
        table: A speed table to predict row by row, in place of a model. The flags for the GPU,
            the software and the context fill its blank cells.
        column: Which column of --table is what, as in gpus=cards; may be repeated.
        context: Tokens in a sequence.
        global_batch: Sequences in a step. Default: 32k tokens a GPU, up to about 4M in all.
        top: Layouts to list.
    """
    models = [model] if isinstance(model, str | Path | Shape) else list(model)
    gpus, price = options.get("gpus"), options.get("price")
    context = parse_count(context, option("context"))
    if bool(models) == (table is not None):
        raise messages.needs_model_or_speed_table()
    if table is not None:
        asked = given({"global_batch": global_batch, **options})
        if of_model := [name for name in asked if name not in SetupOptions.__annotations__]:
            raise messages.not_for_speed_table(of_model[0])
        return table_speeds(table, column, context, pick(SetupOptions, options))
    if column:
        raise messages.column_needs_speed_table()
    shapes = [resolve_model(each, **pick(ShapeOptions, options)) for each in models]
    names = [each.name if isinstance(each, Shape) else str(each) for each in models]
    sparsest = max(shapes, key=lambda shape: shape.experts)
    stack = options.get("stack") or usual_stack(sparsest, options.get("profile"))
    setup = make_setup(**pick(SetupOptions, options) | {"stack": stack})
    layout, traffic = pick(LayoutOptions, options), pick(ServingOptions, options)
    hourly = parse_optional(price, option("price")) or setup.gpu.price
    return model_speeds(
        list(zip(names, shapes, strict=True)),
        setup,
        gpus=stated_gpus(layout) if gpus is None else parse_count(gpus, option("gpus")),
        context=context,
        global_batch=parse_optional_count(global_batch, option("global_batch")),
        layout=layout,
        top=parse_count(top, option("top")),
        price=setup.gpu.hourly_price(hourly) if given(traffic) else hourly,
        traffic=make_traffic(options.get("gpu_file"), **traffic),
    )


@overload
def serve(
    model: Model,
    *,
    gpu: str | Gpu | None = ...,
    gpus: int | None = ...,
    price: Quantity | None = ...,
    precision: WeightFormat | str | None = ...,
    concurrency: int | None = ...,
    profile: ServingProfileSource | None = ...,
    gpu_file: FilePath | None = ...,
    **options: Unpack[ServeOptions],
) -> ServedModel: ...
@overload
def serve(
    model: Model | None = ...,
    *,
    table: TableSource,
    gpu: str | Gpu | None = ...,
    gpus: int | None = ...,
    price: Quantity | None = ...,
    precision: WeightFormat | str | None = ...,
    concurrency: int | None = ...,
    profile: ServingProfileSource | None = ...,
    gpu_file: FilePath | None = ...,
    **options: Unpack[ServeOptions],
) -> ServedTable: ...
@command("serve")
def serve(
    model: Model | None = None,
    *,
    table: TableSource | None = None,
    gpu: str | Gpu | None = None,
    gpus: int | None = None,
    price: Quantity | None = None,
    precision: WeightFormat | str | None = None,
    concurrency: int | None = None,
    profile: ServingProfileSource | None = None,
    gpu_file: FilePath | None = None,
    **options: Unpack[ServeOptions],
) -> ServedModel | ServedTable:
    """Predict a served model's throughput, latency and cost, and find its cheapest replica.

    Args:
        model: WIDTHxLAYERS, a Hugging Face config.json or a hub name.
        table: A serving table to predict row by row. The model and the flags fill its blank cells.
        gpu: A name from `isocost gpus`. Default: the profile's, or h100.
        gpus: GPUs in the replica. Default: the cheapest number.
        price: Dollars a GPU-hour. Default: the catalogue's.
        precision: The weights' format: bf16, fp16, fp8, int8, nvfp4, mxfp4 or int4. Default: fp8
            where the GPU has it, or else 16 bits.
        concurrency: Requests at once. Default: the most that meets the limits.
        profile: A file from `calibrate` on serving measurements.
        gpu_file: TOML that adds GPUs or changes prices.
    """
    if model is None and table is None:
        raise serving_messages.needs_model_or_serving_table()
    shape = None if model is None else resolve_model(model, **pick(ShapeOptions, options))
    hourly = parse_optional(price, option("price"))
    concurrency = parse_optional_count(concurrency, option("concurrency"))
    asked = given(pick(TrafficOptions, options))
    own = {"serving_gpu": gpu, "serving_precision": precision, "serving_profile": profile}
    traffic = make_traffic(gpu_file, **asked, **given(own))
    replica = {"gpus": gpus, **pick(ReplicaOptions, options)}
    if table is None:
        assert shape is not None
        if concurrency and "latency_ms" not in asked:
            traffic = replace(traffic, latency_ms=math.inf)
        device = traffic.serving_gpu or find_gpu(DEFAULT_GPU, gpu_file)
        name = model.name if isinstance(model, Shape) else str(model)
        return serve_model(
            name, shape, traffic, device, hourly or device.price, given(replica), concurrency
        )

    # Tables need pandas, which one model does not.
    from isocost.hardware.serving_table import read_serving

    if limits := asked.keys() & {"latency_ms", "ttft_ms", "serving_memory_gb", "serving_gpus"}:
        raise serving_messages.not_for_serving_table(min(limits))
    blanks = {name: getattr(traffic, name) for name in asked} | replica
    blanks |= {"model": shape, "gpu": traffic.serving_gpu, "gpu_file": gpu_file, "price": hourly}
    blanks |= {"precision": precision, "concurrency": concurrency}
    rows = read_serving([table], blanks, traffic.serving_profile)
    return serve_table(rows, traffic.serving_profile, traffic.utilisation)


def _calibrate_serving(
    tables: Sequence[TableSource],
    output: FilePath | None,
    allow_slow: bool,
    options: dict[str, Any],
) -> ServingCalibration:
    from isocost.hardware.serving_table import calibrate_serving, read_serving

    known = {*ServedRowOptions.__annotations__, *ReplicaOptions.__annotations__}
    if unused := options.keys() - known - {"gpu", "gpu_file", "precision"}:
        raise serving_messages.only_for_measurements_of(min(unused), "training")
    blanks = options | {"precision": options.get("serving_precision", options.get("precision"))}
    if "model" in options:
        blanks["model"] = resolve_model(options["model"])
    table = read_serving(tables, blanks)
    calibrated = calibrate_serving(table, allow_slow=allow_slow)
    if output is not None:
        save_serving_profile(calibrated.profile, output)
    return serving_calibration(calibrated, None if output is None else str(output), table.notes)


# Which kind a table is shows only once it is read, so one table alone is typed as training speeds.
@overload
def calibrate(  # type: ignore[overload-overlap]
    table: TableSource,
    *,
    output: FilePath | None = ...,
    column: str | Sequence[str] | None = ...,
    context: int = ...,
    allow_slow: bool = ...,
    **options: Unpack[UncalibratedOptions],
) -> Calibration: ...
@overload
def calibrate(
    table: TableSource | Sequence[TableSource],
    *,
    output: FilePath | None = ...,
    allow_slow: bool = ...,
    **options: Unpack[CalibrateOptions],
) -> ServingCalibration: ...
@command("calibrate")
def calibrate(
    table: TableSource | Sequence[TableSource],
    *,
    output: FilePath | None = None,
    column: str | Sequence[str] | None = None,
    context: int = DEFAULT_CONTEXT,
    allow_slow: bool = False,
    **options: Unpack[CalibrateOptions],
) -> Calibration | ServingCalibration:
    """Fit the speed or serving model to measured rows. The flags fill the table's blank cells.

    Args:
        table: A speed table with tokens_per_s, from `bench` or from your own trainer. Or serving
            tables with output_tokens_per_s, or the files that `vllm bench serve` saves.
        output: Where to save the profile, for --profile of `speed`, `serve`, `plan` and `compare`.
        column: Which column is what, as in tokens_per_s_per_gpu=tps; may be repeated. `gpus=`
            ignores one.
        context: Tokens in a sequence.
        allow_slow: Take speeds that are so low that they look like another unit.
    """
    from isocost.hardware.calibration import calibrate_table
    from isocost.hardware.serving_table import holds_serving_rows
    from isocost.hardware.speed_table import read_speeds

    tables: list[Any] = list(table) if isinstance(table, list | tuple) else [table]
    if tables and holds_serving_rows(tables[0]):
        return _calibrate_serving(tables, output, allow_slow, given({"column": column, **options}))
    if len(tables) != 1:
        raise serving_messages.one_speed_table_at_a_time()
    if unused := given(options).keys() - UncalibratedOptions.__annotations__.keys():
        raise serving_messages.only_for_measurements_of(min(unused), "serving")
    speeds = read_speeds(tables[0], column)
    context = parse_count(context, option("context"))
    calibrated = calibrate_table(
        speeds, pick(SetupOptions, options), context, allow_slow=allow_slow
    )
    if output is not None:
        save_profile(calibrated.profile, output)
    return calibration_result(calibrated, None if output is None else str(output), speeds.notes)


@command("gpus")
def gpus(
    name: str | None = None,
    *,
    gpu_file: FilePath | None = None,
    refresh: bool = False,
    output: FilePath | None = None,
) -> GpuList:
    """List the GPUs, with their peaks and dated prices.

    Args:
        name: One GPU to show.
        gpu_file: TOML that adds GPUs or changes prices. Default: the file in $ISOCOST_GPUS.
        refresh: Download today's prices through gpuhunt, which the `prices` extra installs.
        output: Where to save the refreshed prices, as a GPU file.
    """
    from isocost.hardware.prices import refresh_prices
    from isocost.messages import prices

    if not refresh:
        if output is not None:
            raise prices.prices_output_needs_refresh()
        return GpuList(gpus=tuple([find_gpu(name, gpu_file)] if name else load_catalogue(gpu_file)))
    if gpu_file is not None:
        raise prices.refresh_takes_no_gpu_file()
    wanted = gpu_among(name, built_in_gpus()).name if name else None
    refreshed, warnings = refresh_prices(output)
    shown = [gpu for gpu in refreshed if wanted in (None, gpu.name)]
    return GpuList(gpus=tuple(shown), warnings=tuple(warnings))


@command("compare")
def compare(
    curves: RunSources,
    *,
    speeds: TableSource | None = None,
    target_loss: Quantity | None = None,
    gpu: str | None = None,
    gpus: int | None = None,
    price: Quantity | None = None,
    context: int | None = None,
    seed_noise: Quantity | None = None,
    **options: Unpack[CompareOptions],
) -> "Comparison":
    """Say which shape reaches a loss for the least money, and why.

    Args:
        curves: Loss curves with `run`, `tokens` and `loss`. Runs of one `shape` are its seeds.
        speeds: Timings with `shape`, `gpu`, `gpus` and `tokens_per_s`. Default: predicted ones.
        target_loss: Default: a loss that every run has reached two thirds of the way through.
        price: Dollars a GPU-hour. Default: the catalogue's.
        gpu: The GPU to predict speeds for, or to choose among the timings.
        gpus: How many GPUs, likewise. Default for predictions: a node, if the batch fills it.
        context: Tokens in a sequence, likewise. Default: that of the curves.
        seed_noise: Standard deviation of the loss between seeds, used where no shape has two.
    """
    from isocost.messages import comparisons
    from isocost.planning.compare.inputs import (
        CHOICES,
        group_curves,
        measured_speeds,
        predicted_speeds,
    )
    from isocost.planning.compare.result import compare_shapes
    from isocost.runs.load import load_runs

    target_loss = parse_optional(target_loss, option("target_loss"))
    price = parse_optional(price, option("price"))
    seed_noise = parse_optional(seed_noise, option("seed_noise"))
    gpus = parse_optional_count(gpus, option("gpus"))
    context = parse_optional_count(context, option("context"))
    cluster = without_none(pick(ClusterOptions, options))
    if speeds is None and gpu is None and "profile" not in cluster:
        raise comparisons.compare_needs_speeds()
    if speeds is not None and (unused := cluster.keys() - {*CHOICES, "gpu_file"}):
        raise comparisons.only_for_predicted_speeds(min(unused))

    table = load_runs(curves, need=("tokens", "loss"), **pick(ColumnOptions, options))
    shapes, left_out = group_curves(table)
    if speeds is None:
        found = predicted_speeds(shapes, make_setup(gpu=gpu, **cluster), gpus, context)
    else:
        stated = cluster | {"gpu": gpu, "gpus": gpus, "context": context}
        chosen = {name: stated[name] for name in CHOICES if stated.get(name) is not None}
        found = measured_speeds(speeds, shapes, chosen, cluster.get("gpu_file"))
    result = compare_shapes(
        shapes, found, price=price, target_loss=target_loss, seed_noise=seed_noise
    )
    return replace(
        result,
        notes=(*result.notes, *table.notes),
        warnings=(*result.warnings, *left_out, *found.warnings, *table.warnings),
    )
