"""What fitting a law, saving it and forecasting by it can say."""

from collections.abc import Mapping, Sequence

from isocost.errors import Diagnostic, current_interface, diagnostic
from isocost.messages import command, input_error, no_answer, option
from isocost.units import format_count, format_dollars, format_loss, format_scientific

Span = Sequence[float]

COUNTED = {
    "total": "all parameters",
    "non-embedding": "parameters outside the embedding and the output head",
    "with-head": "parameters outside the input embedding, so with the output head",
}
NOUNS = {
    "flops": "compute",
    "params": "parameters",
    "tokens": "tokens",
    "tokens_per_param": "tokens per parameter",
}
_ROWS_NAMED = 8


def _plural(noun: str, count: int) -> str:
    return f"{noun}s" if count > 1 else noun


def _rows(rows: Sequence[int]) -> str:
    """`row 4`, or `rows 4, 9 and 12 more`."""
    more = f" and {len(rows) - _ROWS_NAMED:,} more" if len(rows) > _ROWS_NAMED else ""
    return f"{_plural('row', len(rows))} {', '.join(map(str, sorted(rows)[:_ROWS_NAMED]))}{more}"


def _options(names: Sequence[str]) -> str:
    return " and ".join(map(option, names))


def _saved_file() -> str:
    saver = "`isocost.fit(output=...)`" if current_interface() == "python" else "`fit -o`"
    return f"a file saved by {saver}"


def _values(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={value:g}" for name, value in values.items())


# Forms


@input_error
def form_is_no_function(kind: str) -> str:
    return f"A Form is made from a function that returns the loss, and was given a {kind}."


@input_error
def form_is_not_a_form(kind: str) -> str:
    return (
        f"{option('form')} is a {kind}. Give a form's name, or wrap your function: "
        "`isocost.Form(function, coefficients={...})`."
    )


@input_error
def form_argument_unnamed(form: str, argument: str) -> str:
    return (
        f"The form {form} cannot be given {argument} by name. "
        "Give each variable and each coefficient an ordinary argument of its own."
    )


@input_error
def form_without_coefficients(form: str) -> str:
    return (
        f"The form {form} has no coefficients to fit. Give their starting values as the "
        "function's defaults, or as in `coefficients={'E': 2, 'alpha': (0.3, 0, 1)}`."
    )


@input_error
def form_without_scale(form: str, variables: Sequence[str]) -> str:
    return (
        f"The form {form} has the variables ({', '.join(variables)}). A scaling law needs one "
        "called params, tokens or flops, whatever the table's headers are."
    )


@input_error
def malformed_coefficient(name: str, given: str) -> str:
    return f"The coefficient {name} is {given}. Give a finite start, or (start, low, high)."


@input_error
def start_outside_bounds(name: str, start: float, low: float, high: float) -> str:
    return (
        f"The coefficient {name} starts at {start:g}, with bounds from {low:g} to {high:g}. "
        "Give (start, low, high), with low below high and the start between them."
    )


@input_error
def form_not_vectorised(form: str, cause: str | None = None) -> str:
    fault = f"fails on arrays ({cause})" if cause else "does not give each run a loss of its own"
    return (
        f"The form {form} {fault}. Every argument is an array with an entry for each run: use "
        "np.log, np.where and np.maximum, not math, `if`, max or a mean over the runs."
    )


@input_error
def form_undefined_at_start(form: str, loss: float, run: Mapping[str, float]) -> str:
    return (
        f"At its starting coefficients, the form {form} gives a loss of {loss:g} for "
        f"{_values(run)}. It must be finite and above zero: correct the function or the starts."
    )


@no_answer
def form_undefined_for_run(form: str, run: Mapping[str, float]) -> str:
    return (
        f"The form {form} gives no finite loss above zero for {_values(run)}. "
        "Check those values, or bound the form's coefficients."
    )


@input_error
def form_without_terms() -> str:
    return "The form has no terms."


@input_error
def coefficients_unlike_form(names: Sequence[str]) -> str:
    return f"The form needs equally many values of {', '.join(names)}."


# Reading a form's variables


@input_error
def form_columns_unread(form: str, columns: Sequence[str], cause: str) -> str:
    return (
        f"The form {form} reads {', '.join(columns)} from the table. {cause} If one of them is "
        "a coefficient, give it a starting value."
    )


@input_error
def form_columns_not_read_here(form: str, columns: Sequence[str]) -> str:
    return (
        f"The form {form} needs {', '.join(columns)}, which only {command('fit')} and "
        f"{command('predict')} take. Choose a form without that."
    )


@input_error
def variable_not_a_number(name: str, row: int, given: str) -> str:
    return f"Row {row} has {given!r} for {name}, and the form needs a finite number. Correct it."


@input_error
def power_of_nonpositive(form: str, name: str) -> str:
    return f"The form {form} has a power of {name}, so every run needs {name} above zero."


@input_error
def row_lacks_count(row: int, counting: str, columns: Sequence[str]) -> str:
    other = ", or params_non_embedding" if counting == "non-embedding" else ""
    return (
        f"Row {row} does not give the {COUNTED[counting]}. "
        f"Add the columns {', '.join(columns)} and ffn{other}."
    )


@input_error
def form_needs_shapes(form: str) -> str:
    return (
        f"The form {form} needs every run's width and layers. "
        f"Add those columns, or drop {option('form')}."
    )


@input_error
def form_needs_repeats(form: str) -> str:
    return (
        f"The form {form} needs runs whose unique_tokens are fewer than their tokens. "
        f"Add that column, or drop {option('form')}."
    )


# The audit


@diagnostic
def audit_loss_missing() -> str:
    return "the loss is missing, or the run diverged"


@diagnostic
def audit_loss_not_positive() -> str:
    return "the loss is not above zero"


@diagnostic
def audit_mid_schedule() -> str:
    return "a checkpoint from mid-schedule, which would tilt the fit towards large models"


@diagnostic
def audit_beaten_in_sweep() -> str:
    return "another learning rate or batch did better at this size and length"


@diagnostic
def audit_above_trend() -> str:
    return "diverged or overfitted: the loss is far above the trend of the other runs"


@diagnostic
def audit_below_trend() -> str:
    return "the loss is too far below the trend of the other runs to be of the same kind"


@diagnostic
def audit_diverged() -> str:
    return "diverged: a run no larger and no longer did far better"


@diagnostic
def audit_set_aside(rows: Sequence[int], reason: Diagnostic) -> str:
    return f"Set aside {_rows(rows)}: {reason}."


@no_answer
def too_few_runs_for_law(found: int, needed: int, warnings: Sequence[str]) -> str:
    refusal = (
        f"A law needs at least {needed} finished runs, and {found} can be used. Add runs; or, if "
        f"each row is a run of its own, give {option('each_row_final', True)}."
    )
    return " ".join([refusal, *warnings])


@diagnostic
def seeds_differ_too_much(noise: float) -> str:
    return (
        f"Runs of one size and length differ by {noise:.1%}, which is more than seeds do. If they "
        f"differ in corpus or recipe, fit them apart, or name that column with {option('by')}."
    )


@diagnostic
def evenly_spaced_checkpoints(rows: Sequence[int]) -> str:
    return (
        f"Some models were read at even steps ({_rows(rows)}), so each is resampled as one run. "
        "That suits cooldown branches and a constant learning rate. Checkpoints from within a "
        "decaying schedule tilt the fit towards large models: give those one run name, so that "
        "only the last counts."
    )


# Fitting


@input_error
def too_many_resamples(given: float | str, most: int) -> str:
    return f"{option('resamples')} is {given}. Give at most {most:,}."


@no_answer
def loss_does_not_fall() -> str:
    return (
        "Loss does not fall with parameters or tokens in these runs, so no scaling law fits "
        f"them. Check that the right column is read as loss ({option('loss_column')})."
    )


@no_answer
def fewer_runs_than_coefficients(form: str, coefficients: int, runs: int) -> str:
    return (
        f"The form {form} has {coefficients} coefficients, and there are {runs} usable runs. "
        f"Add runs, or drop {option('form')} to lean on public sweeps."
    )


@no_answer
def variable_is_constant(form: str, name: str) -> str:
    return (
        f"Every run has the same {name}, so the form {form} cannot be fitted. "
        f"Add runs that differ in it, or choose another {option('form')}."
    )


@diagnostic
def in_the_runs(finding: str) -> str:
    return f"In the runs behind this law: {finding}"


@diagnostic
def form_ignores_repeats(form: str) -> str:
    return f"The form {form} takes repeated tokens for fresh ones. Drop {option('form')}."


@diagnostic
def too_few_runs_to_resample() -> str:
    return "There are too few runs to resample, so this form gives no intervals."


@diagnostic
def coefficients_undetermined(names: Sequence[str]) -> str:
    return (
        f"The fit does not determine {', '.join(names)}: each is at a bound, has no effect, or "
        "can be traded for another. Do not trust those intervals. Widen the bounds, change the "
        "starts, or simplify the form."
    )


@diagnostic
def large_residuals(rows: Sequence[int], limit: float) -> str:
    return (
        f"The law misses {_rows(rows)} by over {limit:.0%}. Such runs count for little; check for "
        "a poor learning rate, or a checkpoint from mid-schedule."
    )


@diagnostic
def backtest_failed(error: float) -> str:
    return (
        "The law failed its backtest: fitted to its smaller runs, it missed the largest by "
        f"{error:.1%}, and its intervals held fewer than half of them. Its forecasts may be as "
        "far off. Check that those runs followed the same recipe."
    )


# Groups


@input_error
def groups_with_other_variables(form: str, names: Sequence[str]) -> str:
    return (
        f"Groups are compared by compute alone, and the form {form} also needs "
        f"{', '.join(names)}. Drop {option('by')}, and fit each group with {option('where')}."
    )


@input_error
def row_lacks_group(row: int, column: str) -> str:
    return f"Row {row} has no {column}. Fill it in, or leave the row out."


@input_error
def wrong_number_of_groups(column: str, count: int, most: int) -> str:
    return (
        f"{column} has {count:,} distinct {_plural('value', count)}. "
        f"Give {option('by')} a column with 2 to {most}."
    )


@diagnostic
def group_refused(column: str, group: str, cause: str) -> str:
    return f"Where {column} is {group}: {cause}"


@diagnostic
def group_warning(group: str, warning: str) -> str:
    return f"{group}: {warning}"


@diagnostic
def saving_extrapolated(group: str, baseline: str) -> str:
    return (
        f"The losses of {group} and {baseline} do not overlap, so their saving is extrapolated. "
        "Check that both were measured on the same text and tokenizer."
    )


# Why the best size is unknown

_CANNOT_TELL = "These runs cannot tell the best size for a budget:"


@diagnostic
def too_few_levels(variable: str, count: int, needed: int) -> str:
    noun = _plural("size" if variable == "params" else "length", count)
    return f"{_CANNOT_TELL} they have {count} {noun}, and {needed} are needed."


@diagnostic
def too_few_distinct_runs(count: int, needed: int) -> str:
    return f"{_CANNOT_TELL} there are {count} distinct runs, and a law needs at least {needed}."


@diagnostic
def single_compute_budget() -> str:
    return (
        f"{_CANNOT_TELL} they all spend the same compute, so nothing shows how the best size grows."
    )


@diagnostic
def single_token_ratio(tokens_per_param: float) -> str:
    return (
        f"{_CANNOT_TELL} size and tokens grow together (at about {tokens_per_param:.3g} tokens "
        "per parameter), so their effects cannot be parted."
    )


@diagnostic
def optimum_outside_runs(needs_more_tokens: bool) -> str:
    side = "more" if needs_more_tokens else "fewer"
    return (
        f"{_CANNOT_TELL} the best run seems to need far {side} tokens per parameter than any had."
    )


@diagnostic
def optimum_lost_in_noise(factor: float) -> str:
    return f"{_CANNOT_TELL} their noise leaves it open by more than {factor:g} times either way."


@diagnostic
def form_of_one_variable(form: str) -> str:
    return (
        f"The form {form} follows one quantity, so it cannot tell the best size for a budget. "
        f"Fit again with no {option('form')}."
    )


@diagnostic
def form_without_optimum(form: str) -> str:
    return (
        f"At ten times the runs' compute, the form {form} has no best size anywhere near their "
        f"tokens per parameter. To plan, change the form, or fit again with no {option('form')}."
    )


@diagnostic
def form_needs_other_variables(form: str, names: Sequence[str]) -> str:
    return (
        f"The form {form} needs {', '.join(names)}, which a plan does not supply. Compare runs "
        f"with {command('predict')} and {option('variables')}, or fit runs that share one value "
        f"({option('where')}) with a form that does without."
    )


@diagnostic
def runs_to_add(reason: Diagnostic, runs: Sequence[Sequence[float]]) -> str:
    wanted = ", ".join(
        f"{format_count(params, 2)} parameters on {format_count(tokens, 2)} tokens"
        for params, tokens in runs
    )
    return f"{reason} Add runs such as {wanted or 'further seeds of the largest runs'}."


# The routes to the best size


@diagnostic
def isoflop_minimum_outside(needs_larger: bool) -> str:
    return f"no inner minimum; add {'larger' if needs_larger else 'smaller'} models"


@diagnostic
def isoflop_too_flat() -> str:
    return "too flat for its noise; add sizes further apart"


@no_answer
def too_few_isoflop_minima(found: int) -> str:
    return (
        "The IsoFLOP route needs curves with an inner minimum at two well-spaced budgets "
        f"(found: {found}). Add runs: at each budget, three sizes or more around the best."
    )


@no_answer
def too_few_envelope_sizes(found: int) -> str:
    return (
        "The envelope route needs two sizes whose training curves each beat a smaller and a "
        f"larger one (found: {found}). Give curves of four sizes or more that cross."
    )


@diagnostic
def routes_unchecked(route: str | None) -> str:
    if route is None:
        return "No route can tell the best size from these runs."
    return f"Only the {route} route answers, so nothing checks it."


@diagnostic
def routes_disagree(clashes: Sequence[Sequence[str]]) -> str:
    listed = (f"{one} and {other} on the {what.replace('_', ' ')}" for one, other, what in clashes)
    return (
        f"The routes disagree: {'; '.join(listed)}. Take the span of all of them as the range of "
        "the best size, or run an IsoFLOP curve at a larger budget."
    )


@diagnostic
def routes_agree(routes: Sequence[str]) -> str:
    return f"The routes agree: their 90% ranges overlap ({', '.join(routes)})."


# Saved laws


@diagnostic
def or_a_saved_law() -> str:
    return f"Or give {_saved_file()}."


@input_error
def saved_law_needs_form(path: str, form: str, arguments: Sequence[str]) -> str:
    return (
        f"{path} was fitted with your own form, {form}({', '.join(arguments)}), and a saved law "
        "holds no code. Open it in Python with that form: `isocost.load_law(path, form=form)`."
    )


@input_error
def saved_law_has_other_form(path: str, form: str, arguments: Sequence[str]) -> str:
    return (
        f"{path} was fitted with the form {form}({', '.join(arguments)}), and the form given "
        "differs in its arguments or its losses. Give the same function, or fit again."
    )


@input_error
def law_brings_its_form(law: str) -> str:
    return f"The law {law} comes with its form. Drop {option('form')}."


@input_error
def saved_coefficient_not_positive(path: str, name: str) -> str:
    return f"{path}: the coefficient {name} must be above zero."


# What an answer says of its law


@diagnostic
def law_corpus(corpus: str, law: str, source: str) -> str:
    return (
        f"The loss is that of {corpus}, by the law {law} ({source}). "
        "Losses do not carry over to another corpus or tokenizer."
    )


@diagnostic
def law_counting(counting: str) -> str:
    return f"The law counts {COUNTED[counting]}."


@diagnostic
def size_rule(rule: str, source: str) -> str:
    return f"The size follows the rule {rule} ({source})."


@diagnostic
def law_range(params: Span, tokens: Span, flops: Span, only: str | None) -> str:
    if only == "flops":
        return " to ".join(format_scientific(each, 2) for each in flops) + " FLOPs"
    sizes, lengths = (" to ".join(map(format_count, each)) for each in (params, tokens))
    if only:
        return f"{sizes if only == 'params' else lengths} {NOUNS[only]}"
    return f"{sizes} parameters, {lengths} tokens and up to {format_scientific(flops[1], 2)} FLOPs"


@diagnostic
def law_extrapolation(fitted: Diagnostic, ratios: Mapping[str, float]) -> str:
    """`ratios` are to the nearer end of each variable's fitted range."""
    beyond = []
    for name, ratio in ratios.items():
        times = f"{float(f'{max(ratio, 1 / ratio):.2g}'):,g}"
        distance = f"{times} times the most" if ratio > 1 else f"1/{times} of the least"
        beyond.append(f"{distance} {NOUNS[name]}")
    verdict = f"extrapolates to {', '.join(beyond)}" if beyond else "is within that range"
    return f"It was fitted on {fitted}. This answer {verdict}."


@diagnostic
def variable_outside_range(name: str, value: float, least: float, most: float) -> str:
    return (
        f"The law's runs had {name} from {least:g} to {most:g}. At {value:g}, the forecast and "
        "its interval take the form on trust."
    )


@diagnostic
def published_bias(bias: float) -> str:
    return (
        f"The best of the law's own runs measured {abs(bias):.1%} "
        f"{'above' if bias > 0 else 'below'} its published formula. The loss given is the "
        "formula's, and its interval reaches to the measurements."
    )


@diagnostic
def overfitting_added(rise: float) -> str:
    return (
        f"A model this large overfits so small a corpus, which adds up to {rise:.1%} to the loss, "
        "by a fit to the runs of Muennighoff et al. 2023."
    )


# The runs to forecast


@input_error
def rule_gives_no_loss(rule: str) -> str:
    return (
        f"{rule} only splits compute between size and tokens, and gives no loss. "
        f"Choose a law such as besiroglu, or {_saved_file()}."
    )


@input_error
def law_needs_shape(law: str) -> str:
    return (
        f"The law {law} needs each model's width and layers. Give a shape, or choose another law."
    )


@input_error
def law_needs_variables(law: str, names: Sequence[str]) -> str:
    return (
        f"The law {law} needs each run's {', '.join(names)}. Give that to {command('predict')}, "
        f"in {option('variables')} or as a column of {option('at')}."
    )


@input_error
def law_lacks_variable(law: str, name: str, known: Sequence[str]) -> str:
    fix = f"It takes {', '.join(known)}" if known else "Drop it"
    return f"The law {law} takes no {name!r} in {option('variables')}. {fix}."


@input_error
def variable_malformed(given: str) -> str:
    return f"{option('variables')} has {given!r}. Give a name and a finite number, as in experts=8."


@input_error
def forecast_shapes_differ(shapes: Mapping[str, Sequence[int]]) -> str:
    listed = ", ".join(f"{name} has {' × '.join(map(str, it))}" for name, it in shapes.items())
    return f"The lists do not go together: {listed}. Give each one value, or one for each run."


@input_error
def forecast_table_and_values(name: str) -> str:
    return f"{option('at')} gives the runs to forecast. Drop {option(name)}."


@input_error
def forecast_count_too_small(name: str, count: float) -> str:
    if name == "flops":
        return f"{option(name)} is {count:g}, too few. Give a count such as 1e21."
    meant = " or ".join(f"{count:g}{suffix}" for suffix in ("MB" if "params" in name else "BT"))
    return f"{option(name)} is {count:g}, too few. Did you mean {meant}?"


@input_error
def forecast_half_a_shape() -> str:
    return f"A shape needs both {_options(['width', 'layers'])}. Give both, or neither."


@input_error
def form_ignores_shape(form: str) -> str:
    return f"The form {form} cannot allow for shape. Drop {_options(['width', 'layers'])}."


@input_error
def forecast_repeats_need_counts() -> str:
    return f"{option('unique_tokens')} needs both {_options(['params', 'tokens'])}. Give both."


@input_error
def forecast_of_no_run(names: Sequence[str]) -> str:
    table = f"{option('at')} TABLE" if current_interface() == "terminal" else option("at")
    return f"Say which run to forecast: give {_options(names)}, or {table}."


@input_error
def forecast_compute_given_twice() -> str:
    counts = _options(["params", "tokens"])
    return f"{counts} fix the compute. Drop {option('flops')}, or one of them."


@input_error
def forecast_compute_too_small(name: str, count: float) -> str:
    return f"{option('flops')} leaves only {count:g} {name}. Raise it."


@input_error
def forecast_shape_impossible(params: float, width: float, layers: float) -> str:
    return (
        f"No model of {option('width')} {width:,.0f} and {option('layers')} {layers:,.0f} "
        f"has {format_count(params)} active parameters. Correct one of the three."
    )


@input_error
def forecast_table_empty(table: str) -> str:
    return f"{table} has no rows. Add the runs to forecast."


@input_error
def forecast_row_lacks(row: int, table: str, name: str, needed: Sequence[str]) -> str:
    fix = f"{' and '.join(needed)} above zero" if name in needed else f"its {name}"
    return f"Row {row} of {table} does not give {name}. Give every row {fix}."


@diagnostic
def forecast_variables(others: Sequence[str]) -> str:
    names = ", ".join(["total and active parameters", "tokens", "unique tokens", *others])
    return (
        f"A forecast rests on {names}, width and layers alone. Any other setting, such as the "
        "learning rate or batch, is taken to be as good as in the law's runs."
    )


@diagnostic
def forecast_row_half_a_shape(row: int) -> str:
    return (
        f"Row {row} gives one of width and layers, and a shape needs both. "
        "Such rows are forecast at the usual shape."
    )


@no_answer
def forecast_other_vocab(row: int, vocab: float, usual: float, is_the_laws: bool) -> str:
    return (
        f"Row {row} has a vocabulary of {vocab:,.0f}, and "
        f"{'the law is for' if is_the_laws else 'other rows have'} {usual:,}. Losses do not "
        "carry over to another tokenizer. Fit a law to runs with that one."
    )


@diagnostic
def forecast_other_context(row: int, context: float, fitted: int) -> str:
    return (
        f"Row {row} has a context of {context:,.0f}. "
        f"The loss given is that at the {fitted:,} of the law's runs."
    )


# Forecasts


@no_answer
def law_of_one_size(fitted: float, asked: float) -> str:
    return (
        f"Every run behind this law has about {format_count(fitted)} parameters, which says "
        f"nothing of {format_count(asked)}. Add runs of two more sizes."
    )


@no_answer
def unmodelled_variable_too_small(form: str, name: str, least: float, asked: float) -> str:
    return (
        f"The form {form} has no term in {NOUNS[name]}, and its runs had at least "
        f"{format_count(least)}, so it says nothing of {format_count(asked)}. "
        f"Drop {option(name)}, or fit again with no {option('form')}."
    )


@diagnostic
def unmodelled_variable(form: str, name: str) -> str:
    return (
        f"The form {form} has no term in {NOUNS[name]}: this is the loss with as many as the "
        "fitted runs had, whatever the number given."
    )


@diagnostic
def usual_shape_assumed() -> str:
    return "A run with no shape is given the width and layers usual among the law's runs."


@diagnostic
def shape_effect_borrowed(change: float, runs: int) -> str:
    if not change:
        return "The shape is like those of the law's runs, so size and tokens give its loss."
    return (
        "The law has no term for shape, so that effect is borrowed, as in `plan`: width and layers "
        f"count for {'up to ' if runs > 1 else ''}{abs(change):.1%} "
        f"{'more' if change > 0 else 'fewer'} parameters."
    )


@diagnostic
def repeats_effect_borrowed() -> str:
    return "Repeated tokens are discounted as in Muennighoff et al. 2023."


@diagnostic
def forecast_interval(has_interval: bool) -> str:
    if has_interval:
        return "The range is a 90% interval for a new run."
    return "This law comes with no uncertainty, so there is no interval."


@diagnostic
def other_ratios_less_sure(reason: Diagnostic) -> str:
    return f"{reason} Forecasts at other tokens per parameter than theirs are less sure."


@diagnostic
def forecast_counting(counting: str) -> str:
    return f"This law counts {counting} parameters, and so does this answer."


# Plans by a law


@no_answer
def law_lacks_counts(law: str, only: str) -> str:
    return (
        f"The runs behind the law {law} give only {only}, and a plan needs params and tokens. "
        f"Add them, and fit again with no {option('form')}."
    )


@input_error
def confidence_without_uncertainty(law: str) -> str:
    return (
        f"The law {law} comes with no uncertainty, so {option('confidence')} cannot be kept for a "
        f"target loss. Drop it, or use {option('law', 'besiroglu')} or a fit of your runs."
    )


@no_answer
def reserve_out_of_reach(confidence: float, target_loss: float, aim: float) -> str:
    return (
        f"A {confidence:.0%} chance of a loss of {target_loss:g} means aiming at "
        f"{format_loss(aim)}, which is out of reach. Raise the target, or lower "
        f"{option('confidence')}."
    )


# The next runs


@input_error
def too_many_next_runs(count: int, most: int) -> str:
    return f"{option('count')} is {count}. Give at most {most}."


@input_error
def final_run_already_reached(flops: float, largest: float) -> str:
    return (
        f"{option('flops')} is {format_scientific(flops)}, and the runs already reach "
        f"{format_scientific(largest)}. Give the compute of the larger run to be planned."
    )


@no_answer
def budget_below_smallest_run(budget: float, cost: float) -> str:
    return (
        f"{format_dollars(budget)} buys less than the smallest run so far, which would cost "
        f"{format_dollars(cost)}. Raise {option('budget')}."
    )


@no_answer
def no_run_narrows_plan() -> str:
    return f"No run within the budget would narrow the plan. Raise {option('budget')}."


@diagnostic
def next_runs_pricing(gpu: str, mfu: float, price: float, budget: float) -> str:
    return (
        f"Runs are priced at 6ND on {gpu} at {mfu:.0%} of its peak and {format_dollars(price)} an "
        f"hour, within a budget of {format_dollars(budget)}."
    )


@diagnostic
def next_runs_ranges() -> str:
    return (
        "The ranges are the widths to expect once a run and those above it are fitted. Their "
        "centres will move with the results."
    )


@diagnostic
def next_runs_recipe() -> str:
    return (
        "Train the runs with the recipe and data of those so far, each to the end of its schedule."
    )


@diagnostic
def next_runs_rest_on_prior(reason: Diagnostic) -> str:
    return f"{reason} The ranges rest on other sweeps."
