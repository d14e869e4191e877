"""Each shape's curves from a table of runs, and its speed from timings or the hardware model."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from statistics import fmean
from typing import Any

import numpy as np

from isocost.arguments import without_none
from isocost.errors import Diagnostic, IsocostError
from isocost.estimate import Estimate
from isocost.files import FilePath
from isocost.hardware.calibration import FASTEST_DEVICE_FLOPS, MOST_ROW_SLOWDOWN
from isocost.hardware.catalogue import Gpu, load_catalogue, match_gpu
from isocost.hardware.prediction import predict_speed
from isocost.hardware.setup import Setup, make_setup
from isocost.hardware.speed_table import SpeedRow, read_speeds
from isocost.messages import comparisons as messages
from isocost.planning.compare.curves import (
    READABLE_SHARE,
    Curve,
    LogVariance,
    ShapeCurves,
    remove_outliers,
    smoothed_curve,
    variance_of_means,
)
from isocost.runs.options import TableSource
from isocost.runs.run_table import RunTable, last_rows, row_shape
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import (
    DEFAULT_CONTEXT,
    TEXTBOOK_MFU,
    Shape,
    flops_per_token,
    textbook_flops,
)
from isocost.units import SECONDS_PER_HOUR

Settings = Mapping[Any, Any]
Row = dict[str, Any]

PREDICTED_LEAD = 1.15
"""Predicted speeds can misjudge one shape against another by about this factor."""
ASSUMED_SPEED_NOISE = 0.015
"""Standard deviation between timings, as a share: about that of "Wide or Deep?"."""
CHOICES = ("gpu", "compiled", "context", "gpus", "precision", "stack")
"""Settings that timings must share to be compared. The number of GPUs may differ by shape."""
_LAYOUT = ("micro_batch", "global_batch", "sharding", "tp", "pp", "recompute")

_SAME_IN_SEEDS = ("params", "width", "layers", "ffn", "context", "lr", "batch_tokens")
# A run that ends this far above its best loss has diverged or overfitted.
_RISE_AT_END = 1.1
_NOTABLE_OUTLIER = 0.02
# A curve says little about training with a batch more than this many times its own.
_MOST_BATCH_RATIO = 2

# FLOPs are overstated at most this much with only width and layers known, or only parameters,
# which may be mostly idle experts.
_SLACK_FOR_ASSUMED_SIZES, _SLACK_FOR_PARAMS = 4, 30
# A smaller model is bound by kernel launches, so its parameters alone say little of its speed.
_COMPUTE_BOUND_PARAMS = 1e8


# Loss curves


def group_curves(table: RunTable) -> tuple[list[ShapeCurves], list[Diagnostic]]:
    """The shapes in table order, and warnings about runs that were left out or corrected."""
    points = table.points
    tokens, loss = points["tokens"].to_numpy(float), points["loss"].to_numpy(float)
    lasts = last_rows(points["run"].to_numpy())
    runs: dict[str, list[tuple[Curve, Settings]]] = defaultdict(list)
    warnings = []
    spans = zip([0, *(lasts[:-1] + 1)], lasts + 1, strict=True)
    for (first, stop), settings in zip(spans, points.iloc[lasts].to_dict("records"), strict=True):
        run, losses = str(settings["run"]), loss[first:stop]
        usable = np.isfinite(losses) & (losses > 0)
        if settings.get("diverged") is True or not usable[-1]:
            warnings.append(messages.curve_diverged(run))
        elif usable.sum() < 2:
            warnings.append(messages.curve_has_one_point(run))
        else:
            curve = _clean_curve(run, tokens[first:stop][usable], losses[usable], warnings)
            runs[_shape_name(settings)].append((curve, settings))
    if not runs:
        raise messages.no_curves_to_compare()
    shapes = [_seeds_of(name, each, warnings) for name, each in runs.items()]
    return shapes, warnings


def _clean_curve(
    run: str, tokens: FloatArray, loss: FloatArray, warnings: list[Diagnostic]
) -> Curve:
    filtered, outliers = remove_outliers(tokens, loss)
    curve = smoothed_curve(run, tokens, filtered)
    notable = outliers & (np.abs(loss / filtered - 1) > _NOTABLE_OUTLIER)
    if notable.any():
        first = float(loss[notable][0]), float(tokens[notable][0])
        warnings.append(messages.curve_has_outliers(run, int(notable.sum()), *first))
    if curve.loss[-1] > _RISE_AT_END * curve.loss.min():
        warnings.append(messages.curve_rises_at_end(run))
    return curve


def _shape_name(settings: Settings) -> str:
    if isinstance(name := settings.get("shape"), str):
        return name
    shape = row_shape(settings)
    return shape.name if shape else str(settings["run"])


def _distinct(runs: list[tuple[Curve, Settings]]) -> list[tuple[Curve, Settings]]:
    first: dict[tuple[bytes, ...], tuple[Curve, Settings]] = {}
    for curve, settings in runs:
        setup = np.array([settings.get(name, 0) for name in (*_SAME_IN_SEEDS, "seed")], float)
        parts = (curve.tokens, curve.loss, setup)
        first.setdefault(tuple(part.tobytes() for part in parts), (curve, settings))
    return list(first.values())


def _seeds_of(
    name: str, runs: list[tuple[Curve, Settings]], warnings: list[Diagnostic]
) -> ShapeCurves:
    longest = max(curve.end for curve, _ in runs)
    seeds = []
    # A curve that is there twice is one seed, whatever its copy is called.
    for curve, settings in _distinct(runs):
        if curve.end >= READABLE_SHARE * longest:
            seeds.append((curve, settings))
        else:
            warnings.append(messages.seed_stops_early(curve.run, curve.end, name, longest))
    first_curve, first = seeds[0]
    for curve, settings in seeds[1:]:
        for column in _SAME_IN_SEEDS:
            one, other = first.get(column, np.nan), settings.get(column, np.nan)
            if abs(one - other) > 0.01 * one:
                pair = (first_curve.run, curve.run)
                raise messages.seeds_differ(name, pair, column, (one, other))
    shape = row_shape(first)
    params, context, batch = (first.get(each, 0) for each in ("params", "context", "batch_tokens"))
    return ShapeCurves(
        name,
        tuple(curve for curve, _ in seeds),
        shape,
        first.get("ffn", 0) > 0 and first.get("vocab", 0) > 0,
        params if params > 0 else None,
        int(context) if context > 0 else None,
        batch if batch > 0 else None,
    )


# Speeds


@dataclass(frozen=True)
class ShapeSpeed:
    repeats: tuple[float, ...]
    """Tokens a second over all the GPUs."""
    gpus: int
    context: int | None
    predicted: Estimate | None = None

    @property
    def mean(self) -> float:
        return fmean(self.repeats)

    @property
    def hours_per_token(self) -> float:
        return 1 / (SECONDS_PER_HOUR * self.mean)

    def dollars_per_token(self, price: float) -> float:
        return self.hours_per_token * self.gpus * price

    def widened(self, cost: Estimate) -> Estimate:
        """Add a prediction's own error to hours or dollars. Independent errors add in squares."""
        speed = self.predicted
        if not (speed and speed.low and speed.high and cost.low and cost.high):
            return cost
        slower, faster = speed.value / speed.low, speed.high / speed.value
        if np.isnan(cost.value):
            return Estimate(cost.value, cost.low / faster, cost.high * slower)
        down = np.hypot(np.log(cost.value / cost.low), np.log(faster))
        up = np.hypot(np.log(cost.high / cost.value), np.log(slower))
        return Estimate(cost.value, *(cost.value * np.exp([-down, up])).tolist())


@dataclass(frozen=True, kw_only=True)
class Speeds:
    shapes: tuple[ShapeSpeed, ...]
    gpu_name: str | None
    gpu: Gpu | None
    """None where the catalogue lacks it."""
    notes: tuple[str, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()

    @property
    def predicted(self) -> bool:
        return any(each.predicted for each in self.shapes)

    @property
    def peak_flops(self) -> float | None:
        return self.gpu.mfu_peak_flops if self.gpu else None

    def noise(self) -> LogVariance:
        """The variance of log speed, from timings alone: shapes share a prediction's error."""
        repeats = [np.array(each.repeats)[:, None] for each in self.shapes]
        return variance_of_means(repeats, 0 if self.predicted else ASSUMED_SPEED_NOISE)

    def widened(self, costs: Sequence[Estimate]) -> list[Estimate]:
        return list(map(ShapeSpeed.widened, self.shapes, costs))

    def hourly_price(self, price: float | None) -> tuple[float, Diagnostic]:
        """The user's price or the catalogue's, and a note that says which."""
        if price is not None:
            return price, messages.comparison_price_given(price)
        if (gpu := self.gpu) is None:
            raise messages.timed_gpu_has_no_price(self.gpu_name)
        price = gpu.hourly_price()
        origin = (gpu.name, gpu.price_source, gpu.price_date)
        return price, messages.comparison_price_listed(price, *origin)


# Measured speeds


def measured_speeds(
    source: TableSource,
    shapes: Sequence[ShapeCurves],
    chosen: Mapping[str, Any],
    gpu_file: FilePath | None,
) -> Speeds:
    """`chosen` selects rows by `CHOICES`, and fills in those that the rows leave blank."""
    table = read_speeds(source)
    listed_gpu = cache(partial(match_gpu, gpus=load_catalogue(gpu_file)))

    def normalised(row: Mapping[str, Any]) -> Row:
        words = {k: v.lower() for k, v in row.items() if k in CHOICES and isinstance(v, str)}
        if gpu := listed_gpu(words.get("gpu", "")):
            words["gpu"] = gpu.name
        return {**row, **words}

    timed = [normalised(_settings(row)) for row in table.rows if row.tokens_per_s]
    timings = [_rows_of(shape, timed, normalised(chosen), table.name) for shape in shapes]
    every_row = [row for rows in timings for row in rows]
    for column in CHOICES:
        for rows in timings if column == "gpus" else [every_row]:
            if len(found := _values(rows, column)) > 1:
                raise messages.timings_are_mixed(table.name, column, found)

    gpu_name = _first(every_row, "gpu")
    notes = [messages.timings_averaged(), *table.notes]
    for place, (shape, rows) in enumerate(zip(shapes, timings, strict=True)):
        if varied := [column for column in _LAYOUT if len(_values(rows, column)) > 1]:
            timings[place] = best = _fastest_layout(shape, rows)
            layout = [(column, _first(best, column)) for column in varied]
            notes.append(messages.fastest_timed_layout(shape.name, layout))
    if all(len({row["tokens_per_s"] for row in rows}) == 1 for rows in timings):
        notes[0] = messages.timing_noise_assumed(ASSUMED_SPEED_NOISE)
    speeds, gpu = tuple(map(_speed, shapes, timings)), listed_gpu(gpu_name or "")
    for shape, rows, speed in zip(shapes, timings, speeds, strict=True):
        _check_units(table.name, shape, rows, speed, gpu)
    return Speeds(shapes=speeds, gpu_name=gpu_name, gpu=gpu, notes=tuple(notes))


def _settings(row: SpeedRow) -> Row:
    return {**without_none(vars(row)), **row.options, **row.layout}


def _values(rows: Sequence[Row], column: str) -> list[str]:
    return sorted({str(row[column]).lower() for row in rows if column in row})


def _first(rows: Sequence[Row], column: str) -> Any:
    return next((row[column] for row in rows if column in row), None)


def _rows_of(shape: ShapeCurves, timed: Sequence[Row], chosen: Row, source: str) -> list[Row]:
    rows = [row for row in timed if row.get("shape_name", "").lower() == shape.name.lower()]
    if not rows and shape.shape:
        names = ("width", "layers", "ffn") if shape.sizes_stated else ("width", "layers")
        sizes = attrgetter(*names)
        rows = [
            row for row in timed if "shape" in row and sizes(row["shape"]) == sizes(shape.shape)
        ]
    if not rows:
        raise messages.shape_not_timed(source, shape.name, _values(timed, "shape_name"))
    if shape.shape:
        _check_sizes(source, shape.name, shape.shape, rows)
    for column, value in chosen.items():
        if not (kept := [row for row in rows if row.get(column, value) == value]):
            found = _values(rows, column)
            raise messages.setting_not_timed(source, shape.name, column, value, found)
        rows = kept
    return [chosen | row for row in rows]


def _check_sizes(source: str, name: str, trained: Shape, rows: Sequence[Row]) -> None:
    """Names such as `deep` and `wide` recur from study to study."""
    sizes = attrgetter("width", "layers")
    for timed in (row["shape"] for row in rows if "shape" in row):
        if sizes(timed) != sizes(trained):
            raise messages.timed_another_model(source, name, sizes(timed), sizes(trained))


def _fastest_layout(shape: ShapeCurves, rows: Sequence[Row]) -> list[Row]:
    """The repeats of one layout, at the batch that the shape trained with if that was timed."""
    as_trained = [
        row
        for row in rows
        if row.get("global_batch", 0) * row.get("context", shape.context or 0) == shape.batch_tokens
    ]
    layouts = defaultdict(list)
    for row in as_trained or rows:
        layouts[tuple(map(row.get, _LAYOUT))].append(row)
    return max(layouts.values(), key=lambda it: fmean({row["tokens_per_s"] for row in it}))


def _speed(shape: ShapeCurves, rows: Sequence[Row]) -> ShapeSpeed:
    if (gpus := _first(rows, "gpus")) is None:
        raise messages.timing_lacks_gpus(shape.name)
    # A timing that is there twice is no evidence of how little timings vary.
    repeats = tuple(sorted({row["tokens_per_s"] for row in rows}))
    return ShapeSpeed(repeats, gpus, _first(rows, "context") or shape.context)


def _check_units(
    source: str, shape: ShapeCurves, rows: Sequence[Row], speed: ShapeSpeed, gpu: Gpu | None
) -> None:
    """Refuse a timing above the GPUs' peak FLOP/s, or so low that its unit must be wrong."""
    if model := shape.shape or _first(rows, "shape"):
        # At a context of 1 attention costs nothing, so no way of counting it gives fewer FLOPs.
        flops = flops_per_token(model, 1)
        slack = 1 if shape.sizes_stated else _SLACK_FOR_ASSUMED_SIZES
    elif shape.params:
        flops, slack = textbook_flops(shape.params, 1), _SLACK_FOR_PARAMS
    else:
        return
    by_speed = sorted((row["tokens_per_s"], row["row"]) for row in rows)
    highest, row = by_speed[-1]
    if highest * flops > slack * speed.gpus * _peak_flops(gpu, _first(rows, "precision")):
        raise messages.timing_above_peak(source, row, shape.name, highest, speed.gpus)

    if gpu is None:
        return
    lowest, row = by_speed[0]
    expected = TEXTBOOK_MFU * speed.gpus * gpu.peak_flops() / flops
    if lowest * MOST_ROW_SLOWDOWN >= expected:
        return
    # A small model or batch, or a model split too many ways, is rightly far below the usual MFU.
    split = {name: ways for name in ("tp", "pp") if (ways := _first(rows, name) or 1) > 1}
    is_compute_bound = flops >= textbook_flops(_COMPUTE_BOUND_PARAMS, 1)
    if model:
        context = speed.context or DEFAULT_CONTEXT
        batch = _first(rows, "global_batch") or _trained_batch(shape, context, speed.gpus)
        if batch is None and not is_compute_bound:
            batch = speed.gpus
        with suppress(IsocostError):
            usual = predict_speed(model, context, speed.gpus, batch, make_setup(gpu=gpu), split)
            expected = usual.tokens_per_s.value
    elif split or not (gpu.peak_known and is_compute_bound):
        return
    if lowest * MOST_ROW_SLOWDOWN < expected:
        raise messages.timing_in_another_unit(source, row, shape.name, lowest, expected)


def _peak_flops(gpu: Gpu | None, precision: str | None) -> float:
    """The 16-bit peak, or that of a faster precision which the timings state."""
    if gpu is None or not gpu.peak_known:
        return FASTEST_DEVICE_FLOPS
    stated = [gpu.peak_flops(each) for each in gpu.tflops if each in (precision or "")]
    return max([gpu.peak_flops(), *stated])


# Predicted speeds


def predicted_speeds(
    shapes: Sequence[ShapeCurves], setup: Setup, gpus: int | None, context: int | None
) -> Speeds:
    """On one node unless told, in the fastest layout for the batch that each trained with."""
    # More GPUs than a batch has sequences would change the batch, and so the curves.
    batches = (
        int(each.batch_tokens // (context or each.context or DEFAULT_CONTEXT))
        for each in shapes
        if each.batch_tokens
    )
    gpus = gpus or max(1, min([setup.gpu.gpus_per_node, *batches]))
    speeds = []
    notes = [messages.comparison_speeds_predicted(gpus, setup.describe(), setup.evidence())]
    for each in shapes:
        if each.shape is None:
            raise messages.curves_lack_sizes(each.name)
        length = context or each.context or DEFAULT_CONTEXT
        if each.batch_tokens and gpus * length > _MOST_BATCH_RATIO * each.batch_tokens:
            raise messages.batch_larger_than_trained(each.name, gpus, length, each.batch_tokens)
        batch = _trained_batch(each, length, gpus)
        speed = predict_speed(each.shape, length, gpus, batch, setup)
        speeds.append(ShapeSpeed((speed.tokens_per_s.value,), gpus, length, speed.tokens_per_s))
        sizes = None if each.sizes_stated else each.shape.describe()
        layout = speed.layout.describe()
        notes.append(
            messages.comparison_layout(each.name, sizes, speed.global_batch, length, layout)
        )
    return Speeds(
        shapes=tuple(speeds),
        gpu_name=setup.gpu.name,
        gpu=setup.gpu,
        notes=tuple(notes),
        warnings=setup.warnings,
    )


def _trained_batch(shape: ShapeCurves, context: int, gpus: int) -> int | None:
    """The sequences in the curves' batch, rounded up to a multiple of the GPUs."""
    return gpus * math.ceil(shape.batch_tokens / context / gpus) if shape.batch_tokens else None
