"""Charts of a law (its best sizes, power laws and loss contours), and of the fit behind it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING
from zlib import crc32

import numpy as np
from numpy.typing import ArrayLike

from isocost.laws.expert_fit import largest_mixture, of_one_sparsity
from isocost.laws.experts import BORROWED_EXPERTS
from isocost.laws.law import MOST_TOKENS, Allocator, Law, best_size, best_sizes, on_budget
from isocost.laws.published import PUBLISHED
from isocost.laws.variables import SPARSITY, Points, stand_ins
from isocost.reports.chart import (
    BACKDROP,
    CHANGE,
    CHOSEN,
    DASHED,
    DOTTED,
    FLOPS,
    GUIDE,
    INK,
    LANDMARK,
    LAW_STYLES,
    LOSS,
    NUMBER,
    PARAMS,
    RUNS,
    SKY,
    TOKENS,
    Axis,
    Band,
    Chart,
    Dots,
    Layer,
    Line,
    Plot,
    Rules,
    Style,
    column,
    ends,
    hline,
    intervals_plot,
    law_style,
    series,
    shade,
)
from isocost.reports.charts.curves import CAPTION, Log, curves_plot
from isocost.reports.charts.groups import MULTIPLIER, savings_chart
from isocost.shapes.arrays import FloatArray
from isocost.shapes.shape import textbook_flops
from isocost.units import format_scientific

if TYPE_CHECKING:
    from isocost.laws.fit_result import Backtest, Fit

AnyLaw = Law | Allocator

# Parameters and tokens, from each model's paper.
_LANDMARKS = {
    "GPT-3": (175e9, 300e9),
    "Gopher": (280e9, 300e9),
    "Chinchilla": (70e9, 1.4e12),
    "Llama 3": (405e9, 15.6e12),
}
_SAMPLES = 60
_BAND_SAMPLES = 5
_REPEATS_IN_CURVES = " The curves allow for repeating your corpus. Best runs are on fresh tokens."
_CONTOURS, _CONTOURS_APART = 5, 0.01
_ENDLESS_PARAMS = 1e20
_MOST_BUDGETS = 10
_MINIMUM = replace(CHOSEN, size=80)
_SPARSITY = Axis("Total over active parameters", NUMBER, log=True)
_AXES = {"params": PARAMS, "tokens": TOKENS, "flops": FLOPS}


@dataclass(frozen=True)
class Runs:
    """Measured runs, or one planned run."""

    params: FloatArray
    tokens: FloatArray
    loss: FloatArray
    unique_tokens: float | None = None
    sparsity: float | None = None
    """With `unique_tokens`, a plan's. The law is drawn for runs like it."""

    @property
    def flops(self) -> FloatArray:
        return textbook_flops(self.params, self.tokens)

    def alike(self, params: ArrayLike, tokens: ArrayLike, *, fresh: bool = True) -> Points:
        """Other runs of this sparsity, on fresh tokens or on this corpus."""
        unique_tokens = None if fresh else self.unique_tokens
        return Points(params, tokens, unique_tokens, expert_sparsity=self.sparsity)

    @property
    def caption(self) -> str:
        if (self.sparsity or 1) == 1:
            return ""
        return " Sizes are active parameters, and each law is drawn at this plan's sparsity."


def named_apart(*laws: AnyLaw) -> list[AnyLaw]:
    """Fitted laws go by their form's name, so those that repeat one get their place as well."""
    names = [law.name for law in laws]
    return [
        replace(law, name=f"{law.name} {index + 1}") if law.name in names[:index] else law
        for index, law in enumerate(laws)
    ]


def _can_be_drawn(law: AnyLaw) -> bool:
    """A law of shape has no curve in size alone, unless it knows its runs' usual shape."""
    if isinstance(law, Law) and law.form.other_variables:
        return False
    if isinstance(law, Allocator) or not law.models_shape:
        return True
    return law.family is not None and law.family.usual_shape is not None


def _best_runs(law: AnyLaw, flops: FloatArray, sparsity: float | None = None) -> Runs:
    of_loss = law.frontier if isinstance(law, Allocator) else law
    if isinstance(law, Allocator):
        params = law.params_for_flops(flops)
    else:
        params = best_sizes(law, flops, sparsity=sparsity)
    points = on_budget(params, flops, sparsity=sparsity)
    loss = of_loss.loss(points) if of_loss else np.full_like(flops, np.nan)
    return Runs(params, np.asarray(points.tokens), loss)


def _styles(laws: Sequence[AnyLaw]) -> Iterator[Style]:
    """Each law beside the first has the style of its name, whichever others are drawn."""
    yield series(0)
    published, taken = list(PUBLISHED), set()
    for law in laws[1:]:
        spare = list(range(len(published), LAW_STYLES))
        start = crc32(law.name.encode()) % len(spare)
        free = (it for it in spare[start:] + spare[:start] if it not in taken)
        slot = published.index(law.name) if law.name in published else next(free, spare[start])
        taken.add(slot)
        yield law_style(slot)


def _paths(
    laws: Sequence[AnyLaw], least: float, most: float, sparsity: float | None = None
) -> Iterator[tuple[AnyLaw, Style, Runs]]:
    """The best runs of each law over a range of compute."""
    flops = np.geomspace(least, most, _SAMPLES if least < most else 1)
    for law, style in zip(laws, _styles(laws), strict=True):
        if _can_be_drawn(law) and (isinstance(law, Allocator) or law.unknown_best_size is None):
            yield law, style, _best_runs(law, flops, sparsity)


def _marked(x: FloatArray, y: FloatArray, *, planned: bool) -> Dots:
    if planned:
        return Dots(x, y, style=CHOSEN, labels=["this plan"])
    return Dots(x, y, style=RUNS, name="your runs")


def _compute_range(law: AnyLaw, runs: Runs) -> tuple[float, float]:
    """From the fitted runs to well past the question."""
    fitted = law.fitted_range.flops if law.fitted_range else ()
    spanned = np.array([*fitted, runs.flops.min(), runs.flops.max()])
    return spanned.min() / (1 if fitted else 1e3), runs.flops.max() * 100


def best_size_chart(laws: Sequence[AnyLaw], runs: Runs, *, planned: bool) -> Chart | None:
    least, most = _compute_range(laws[0], runs)
    paths, budgets = (
        list(_paths(laws, least, most, runs.sparsity)),
        np.geomspace(least, most, _BAND_SAMPLES),
    )
    if not paths:
        return None
    first, first_style, _ = paths[0]
    sizes = np.array(
        ends([best_size(first, flops, sparsity=runs.sparsity) for flops in budgets])[1:]
    )
    interval = Runs(sizes, np.asarray(on_budget(sizes, budgets).tokens), np.empty(0))
    asked = runs.flops.max()
    left_out = [law.name for law in laws if all(law is not each for each, _, _ in paths)]
    at_plan = {
        law.name: run for law, _, run in _paths(laws, asked, asked, runs.sparsity) if planned
    }

    def view(axis: Axis, quantity: str) -> Plot:
        value = attrgetter(quantity)
        low, high = value(interval)
        layers: list[Layer] = [Band(budgets, low, budgets, high, style=first_style)]
        dots = []
        for law, style, path in paths:
            name = law.name
            # In the legend, since labels beside dots this close would be taken for each other's.
            if law is not laws[0] and planned:
                name = f"{name}: {axis.show(*value(at_plan[law.name]))}"
                dots.append(Dots(asked, value(at_plan[law.name]), style=style, tips=[law.name]))
            layers.append(Line(path.flops, value(path), style=style, name=name))
        layers += dots
        marks = _marked(runs.flops, value(runs), planned=planned)
        if planned:
            marks = replace(marks, labels=[f"this plan: {axis.show(*value(runs))}"])
        return Plot(FLOPS, axis, [*layers, marks], label_sides=["right", "left"])

    return Chart(
        "best-size",
        "The best size for each budget",
        "Each line is one law's run of lowest loss for that compute, counted as 6ND, with fresh "
        "data and nothing served. A band is a 90% range. Laws may count parameters differently."
        + (" The legend has each at this plan's compute." if len(at_plan) > 1 else "")
        + "".join(f" {name} is left out: it cannot tell a best size alone." for name in left_out)
        + runs.caption,
        {
            "parameters": view(PARAMS, "params"),
            "tokens": view(TOKENS, "tokens"),
        },
    )


def ratio_chart(laws: Sequence[AnyLaw], runs: Runs) -> Chart:
    paths = _paths(laws, *_compute_range(laws[0], runs), runs.sparsity)
    layers = [Line(it.flops, it.tokens / it.params, style=s, name=law.name) for law, s, it in paths]
    plan = _marked(runs.flops, runs.tokens / runs.params, planned=True)
    return Chart.of(
        "tokens-per-parameter",
        "Tokens a parameter",
        "Whether the best run gets longer or shorter for its size as compute grows.",
        Plot(FLOPS, Axis("Tokens a parameter", log=True), [*layers, plan]),
    )


def power_law_chart(laws: Sequence[AnyLaw], runs: Runs, *, planned: bool) -> Chart | None:
    law = laws[0]
    if isinstance(law, Allocator) or not _can_be_drawn(law):
        return None
    paths = list(_paths(laws, *_compute_range(law, runs), runs.sparsity))
    floor = f"the floor of {law.floor:.3f}" if len(laws) == 1 else "each law's floor"
    best = next((path for each, _, path in paths if each is law), None)
    interval = ends(law.predict(runs.alike(best.params, best.tokens)))[1:] if best else ()

    def view(axis: Axis, quantity: str) -> Plot:
        along = attrgetter(quantity)
        layers: list[Layer] = [
            Line(along(it), it.loss - each.floor, style=style, name=each.name)
            for each, style, it in paths
            if isinstance(each, Law)
        ]
        if best:
            low, high = np.array(interval) - law.floor
            layers.insert(0, Band(along(best), low, along(best), high, framed=False))
        else:
            fitted = law.loss(Points(runs.params, runs.tokens)) - law.floor
            layers.append(Dots(along(runs), fitted, style=Style(hollow=True), name=law.name))
        if quantity != "flops" and not law.models_shape:
            x = np.geomspace(along(best or runs).min(), along(best or runs).max(), _SAMPLES)
            endless = Points.of({"params": _ENDLESS_PARAMS, "tokens": MOST_TOKENS, quantity: x})
            name = f"with endless {'tokens' if quantity == 'params' else 'parameters'}"
            layers.append(
                Line(
                    x,
                    law.loss(replace(endless, expert_sparsity=runs.sparsity)) - law.floor,
                    style=GUIDE,
                    name=name,
                )
            )
        marks = _marked(along(runs), runs.loss - law.floor, planned=planned)
        return Plot(axis, replace(LOSS, title=f"Loss above {floor}", log=True), [*layers, marks])

    return Chart(
        "power-laws",
        "How the loss falls with scale",
        "A power law is straight on these axes. A law's line follows its best run for each budget, "
        f"and a band is the 90% range for a new one. The law {law.name} was fitted on "
        f"{law.fitted_range.describe()}."
        + ("" if runs.unique_tokens is None else " The lines are for fresh tokens.")
        + runs.caption,
        {
            "compute": view(FLOPS, "flops"),
            "parameters": view(PARAMS, "params"),
            "tokens": view(TOKENS, "tokens"),
        },
    )


def _contours(
    law: AnyLaw, sizes: FloatArray, flops: FloatArray, runs: Runs, *, planned: bool
) -> Iterator[Line]:
    """Round losses, about as far apart as the lines of equal compute, and a plan's own."""
    if isinstance(law, Allocator) or not _can_be_drawn(law):
        return
    best = _best_runs(law, flops, runs.sparsity)
    losses = np.unique(law.loss(runs.alike(best.params, best.tokens, fresh=False)).round(2))
    if planned and np.isfinite(runs.loss).all():
        losses = np.r_[losses[np.abs(losses / runs.loss - 1) > _CONTOURS_APART], runs.loss]
    tokens = law.tokens_for_loss(losses[:, None], runs.alike(sizes, 1.0, fresh=False))
    tokens = tokens.clip(max=MOST_TOKENS)
    style = Style(SKY, width=1.25)
    for loss, row in zip(losses, tokens, strict=True):
        # Backwards, so that the label is at the top, where the curves are far apart.
        yield Line(sizes[::-1], row[::-1], style=style, name="equal loss", label=f"{loss:.2f}")


def _plane(laws: Sequence[AnyLaw], runs: Runs, marks: list[Dots], *, planned: bool) -> Plot:
    marks = [*marks, _marked(runs.params, runs.tokens, planned=planned)]
    params, tokens = (np.concatenate([np.ravel(getattr(it, c)) for it in marks]) for c in "xy")
    wider = np.array([1 / (30 if planned else 2), 4])
    x, y = (np.array([it.min(), it.max()]) * wider for it in (params, tokens))
    least, most = textbook_flops(x, y)
    budgets = np.geomspace(least, most, _CONTOURS + 2)[1:-1]
    sizes = np.geomspace(x[0], x[1], 2 * _SAMPLES)
    layers: list[Layer] = [*_contours(laws[0], sizes, budgets, runs, planned=planned)]
    for flops in np.unique(10 ** np.log10(budgets).round())[::2]:
        equal = on_budget(sizes, flops).tokens
        label = format_scientific(flops)
        layers.append(Line(sizes, equal, style=BACKDROP, name="equal FLOPs", label=label))
    [(_, _, twenty)] = _paths([PUBLISHED["rule-of-20"]], least, most)
    dotted = replace(GUIDE, dash=DOTTED, width=1.5)
    layers.append(Line(twenty.params, twenty.tokens, style=dotted, name="20 tokens a parameter"))
    for law, style, path in _paths(laws, least, most, runs.sparsity):
        layers.append(Line(path.params, path.tokens, style=style, name=f"best by {law.name}"))
    across, up = (replace(axis, low=it[0], high=it[1]) for axis, it in ((PARAMS, x), (TOKENS, y)))
    return Plot(across, up, [*layers, *marks], height=300)


def plane_chart(laws: Sequence[AnyLaw], runs: Runs, *, planned: bool) -> Chart:
    params, tokens = np.array(list(_LANDMARKS.values())).T
    names = list(_LANDMARKS)
    landmarks = Dots(params, tokens, style=LANDMARK, labels=names, tips=names)
    views = {"beside known models": _plane(laws, runs, [landmarks], planned=planned)}
    if not planned:
        views["your runs"] = _plane(laws, runs, [], planned=False)
    return Chart(
        "plane",
        "Loss over size and tokens",
        "The best run for a budget is where its line of equal FLOPs just touches a curve of equal "
        "loss. The known models mark scale only: they were trained on other data."
        + ("" if runs.unique_tokens is None else _REPEATS_IN_CURVES)
        + runs.caption,
        views,
    )


# The evidence behind a fit


def fit_charts(fit: Fit, overlay: Sequence[AnyLaw] = ()) -> Iterator[Chart | None]:
    sample = fit.runs.sample
    runs = Runs(sample.runs["params"], sample.runs["tokens"], sample.loss)
    if only := fit.law.fitted_range.only:
        if not fit.law.form.other_variables:
            yield _one_power(fit, runs, only)
        yield _residuals(fit, runs)
        return
    drawn = named_apart(fit.law, *overlay)
    yield savings_chart(fit.savings)
    yield _experts(fit)
    alike = of_one_sparsity(sample, fit.law.experts).runs
    placed = Runs(alike["params"], alike["tokens"], sample.loss)
    yield _of_one_kind(fit, power_law_chart(drawn, placed, planned=False))
    yield _backtest(fit.backtest) if fit.backtest else None
    yield from (draw(fit) for draw in (_isoflop_curves, _curves, _exponents))
    yield _residuals(fit, runs)
    yield _of_one_kind(fit, plane_chart(drawn, placed, planned=False))
    yield _of_one_kind(fit, best_size_chart(drawn, placed, planned=False))


def _of_one_kind(fit: Fit, chart: Chart | None) -> Chart | None:
    """Says where a chart of size and tokens alone puts runs that differ in sparsity too."""
    if chart is None or fit.experts is None:
        return chart
    usual = fit.experts.usual_sparsity
    kind = "dense" if usual == 1 else f"a mixture of {usual:.3g} times its active parameters"
    added = f" Each of your runs is drawn as the run of equal loss that is {kind}."
    return replace(chart, caption=chart.caption + added)


def _experts(fit: Fit) -> Chart | None:
    if (effect := fit.law.experts) is None:
        return None
    sparsity = np.geomspace(1, effect.most_sparsity, _SAMPLES)
    runs = largest_mixture(fit.runs.sample) | {SPARSITY: sparsity}
    value, low, high = ends(effect.multipliers(runs))
    borrowed = ends(BORROWED_EXPERTS.multipliers(runs))[0]
    tried = np.unique(fit.runs.sample.runs[SPARSITY])
    layers = [
        Band(sparsity, low, sparsity, high, name="90% range"),
        Line(sparsity, value, name="by your runs"),
        Line(sparsity, borrowed, style=GUIDE, name="by public studies"),
        Dots(tried, np.interp(tried, sparsity, value), style=RUNS, name="sparsities that you ran"),
    ]
    return Chart.of(
        "experts",
        "What experts save",
        "The compute that a dense model needs for a mixture's loss, over the mixture's own, at "
        "the size of your largest mixture. It counts FLOPs, and not memory or traffic.",
        Plot(_SPARSITY, MULTIPLIER, layers),
    )


def _one_power(fit: Fit, runs: Runs, only: str) -> Chart:
    measured = getattr(runs, only)
    along = np.geomspace(measured.min(), 10 * measured.max(), 60)
    value, low, high = ends(fit.law.predict(Points.of(stand_ins(only, along))))
    layers = [
        Band(along, low, along, high, name="90% range"),
        Line(along, value, name=fit.law.name),
        Dots(measured, runs.loss, style=RUNS, name="your runs"),
    ]
    return Chart.of(
        "power-laws",
        "How the loss falls with scale",
        f"The law was fitted on {fit.law.fitted_range.describe()}.",
        Plot(_AXES[only], LOSS, layers),
    )


def _backtest(backtest: Backtest) -> Chart:
    trials = backtest.trials
    flops = textbook_flops(column(trials, "params"), column(trials, "tokens"))
    measured = column(trials, "loss")
    value, low, high = ends([trial.predicted for trial in trials])
    missed = (measured < low) | (measured > high)
    order = np.argsort(value)
    band = Band(value[order], low[order], value[order], high[order], name="90% range")

    def marks(x: np.ndarray, y: np.ndarray) -> list[Layer]:
        outside = Style(CHOSEN.colour, "triangle-up")
        groups = (
            (~missed, Style(INK, size=36), "measured"),
            (missed, outside, "outside the range"),
        )
        return [
            Dots(x[it], y[it], style=style, name=name) for it, style, name in groups if it.any()
        ]

    ranges = Rules(
        flops, low / value - 1, flops, high / value - 1, style=Style(width=4, opacity=0.3)
    )
    errors = [hline(0), replace(ranges, name="90% range"), *marks(flops, measured / value - 1)]
    forecast = Line(value[order], value[order], name="forecast")
    return Chart(
        "backtest",
        "The backtest: the largest runs, forecast",
        f"The law was fitted again on the {backtest.runs_fitted:,} smaller runs alone. About nine "
        "in ten of the largest runs should fall inside their range.",
        {
            "misses": Plot(FLOPS, Axis("Measured against forecast loss", CHANGE), errors),
            "losses": Plot(
                replace(LOSS, title="Forecast loss"),
                replace(LOSS, title="Measured loss"),
                [band, forecast, *marks(value, measured)],
            ),
        },
    )


def _isoflop_curves(fit: Fit) -> Chart | None:
    if not fit.valleys:
        return None
    curves = fit.valleys[:: -(-len(fit.valleys) // _MOST_BUDGETS)]
    layers: list[Layer] = []
    for index, curve in enumerate(curves):
        style, name = (
            Style(shade(index, len(curves)), width=1.5, size=26),
            format_scientific(curve.budget, 2),
        )
        layers.append(Dots(curve.run_params, curve.run_losses, style=style, name=name))
        if curve.params:
            sizes = np.geomspace(curve.run_params.min(), curve.run_params.max(), 40)
            parabola = np.exp(np.polyval(curve.parabola, np.log(sizes)))
            layers.append(Line(sizes, parabola, style=style, framed=False))
        else:
            order = np.argsort(curve.run_params)
            runs = curve.run_params[order], curve.run_losses[order]
            layers.append(Line(*runs, style=replace(style, dash=DOTTED)))
    if found := [curve for curve in curves if curve.params]:
        minima = column(found, "params"), column(found, "loss")
        layers += [Line(*minima, style=GUIDE), Dots(*minima, style=_MINIMUM, name="minimum")]
    return Chart.of(
        "valleys",
        "IsoFLOP curves",
        "Runs of equal FLOPs, with a parabola through each budget. A curve is dotted where "
        "its minimum does not lie among the sizes that were run.",
        Plot(PARAMS, replace(LOSS, log=True), layers),
    )


def _curves(fit: Fit) -> Chart | None:
    logs = [Log(it.name, it.params, it.flops, it.loss) for it in fit.curves]
    if not logs:
        return None
    plot = curves_plot(FLOPS, logs)
    flops, loss = (np.concatenate([getattr(it, name) for it in plot.layers]) for name in "xy")
    order = np.argsort(flops)
    record = order[loss[order] == np.fmin.accumulate(loss[order])]
    frontier = Style(INK, dash=DASHED, width=1.5)
    layers = [*plot.layers, Line(flops[record], loss[record], style=frontier, name="frontier")]
    if fit.segments:
        best = column(fit.segments, "flops"), column(fit.segments, "loss")
        layers.append(Dots(*best, style=_MINIMUM, name="a size's best"))
    caption = f"The frontier is the lowest loss for each compute. {CAPTION}"
    return Chart.of(
        "curves", "Training curves and their frontier", caption, replace(plot, layers=layers)
    )


def _exponents(fit: Fit) -> Chart | None:
    if not any(fit.exponents.values()):
        return None
    rows = {route if it else f"{route}: none": it for route, it in fit.exponents.items()}
    plot = intervals_plot(
        Axis("Exponent of the best size against compute", NUMBER), rows, against=0.5
    )
    return Chart.of(
        "exponents",
        "Three routes to the best size",
        f"With 90% ranges. At 0.5, size and tokens grow alike. {fit.agreement.verdict}",
        plot,
    )


def _residuals(fit: Fit, runs: Runs) -> Chart:
    along = {
        "compute": (FLOPS, runs.flops),
        "parameters": (PARAMS, runs.params),
        "tokens": (TOKENS, runs.tokens),
        "tokens a parameter": (Axis("Tokens a parameter", log=True), runs.tokens / runs.params),
    }
    if fit.experts:
        along["sparsity"] = (_SPARSITY, fit.runs.sample.runs[SPARSITY])
    if only := fit.law.fitted_range.only:
        along = {name: view for name, view in along.items() if view[0] is _AXES[only]}
    residual_axis = Axis("Measured against fitted loss", CHANGE)
    style, residuals = Style(size=30, opacity=0.75), fit.runs.residuals
    return Chart(
        "residuals",
        "Residuals of the fit",
        "Scatter is noise. A slope or a bend is something that the law's form cannot follow.",
        {
            name: Plot(
                axis,
                residual_axis,
                [hline(0), Dots(x, residuals, style=style, tips=fit.runs.names)],
            )
            for name, (axis, x) in along.items()
        },
    )
