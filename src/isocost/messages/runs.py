"""Refusals, warnings and notes about files of runs.

Notes and warnings are saved in laws, so their values are plain numbers, text and lists.
"""

from collections.abc import Iterable

from isocost.errors import Diagnostic, InputError, current_interface, diagnostic, refusal
from isocost.messages import command, input_error, option, quoted_option
from isocost.units import format_count

_NAMES_SHOWN = 5
_ROWS_SHOWN = 12
_LONG_LIMITS = {"JSON bytes": "bytes in one JSON value, not in JSON Lines"}
_SUPPLIED_BY = {"params": "params", "tokens": "tokens_per_step"}


class NoTableError(InputError):
    """A file holds something else, and is passed over if it was found in a folder."""


class NoRowsError(InputError):
    """`where` leaves nothing of a file. Other files may still have such rows."""


class CellError(InputError):
    """One cell cannot be read. Its diagnostic is the `cause` of an `unreadable_cell`."""


class ColumnError(InputError):
    """One column cannot be read."""

    def __init__(self, column: str, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.column = column


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}s" if count > 1 else f"{count:,} {noun}"


def _listed(names: Iterable[str], most: int = 24) -> str:
    shown = [name[:200] for name in names if name]
    if len(shown) <= most:
        return ", ".join(shown)
    return f"{', '.join(shown[:most])} and {len(shown) - most:,} more"


def _column(name: str, header: str = "HEADER") -> str:
    return option("column", f"{name}={header}")


def _fit_by(header: str | None = None) -> str:
    by = quoted_option("by", header) if header else option("by")
    return f"{command('fit')} and {by}" if current_interface() == "python" else f"`fit {by}`"


def _renamed(names: list[str], headers: list[str], units: list[float]) -> list[str]:
    """`params is "Size (M)" × 1e+06`, for each header that is not simply its column's name."""
    return [
        f'{name} is "{header}"' if unit == 1 else f'{name} is "{header}" × {unit:g}'
        for name, header, unit in zip(names, headers, units, strict=True)
        if header != name
    ]


def _name_the_loss(headers: list[str]) -> str:
    return f"Name the loss with {option('loss_column')}, from: {_listed(headers)}."


def _write_in_full(name: str) -> str:
    unit = "M" if name == "params" else "B"
    return (
        "Write the full count or a suffix, as in 125M, or name the unit in the header: "
        f'"{name} ({unit})". For a whole column, give {option("unit", f"{name}=1k")}, 1{unit} or 1.'
    )


# Finding files


@input_error
def no_runs_given() -> str:
    return "No runs were given. Name a file or a folder, or try example:ladder."


@input_error
def empty_path_to_runs() -> str:
    return "A path to runs is empty. Name a file or a folder."


@input_error
def no_file_matches(pattern: str) -> str:
    return f"No file matches {pattern}. Check the pattern."


@input_error
def folder_without_runs(folder: str) -> str:
    return f"{folder} holds no tables or logs. Check the path."


@input_error
def not_a_table_source(kind: str) -> str:
    return f"A {kind} is not a table. Give a path or a DataFrame."


@input_error
def study_table_not_written(folder: str, name: str) -> str:
    return (
        f"The study in {folder} has no {name} yet. Let {command('study')} end, or name the "
        "folders of the runs to read."
    )


@input_error
def table_past_limit(source: str, limit: int, what: str) -> str:
    return (
        f"{source} has more than {limit:,} {_LONG_LIMITS.get(what, what)}, which is the limit. "
        "Split it, or export less."
    )


@diagnostic
def files_passed_over(sources: list[str]) -> str:
    return f"No runs were found in {_listed(sources, _NAMES_SHOWN)}."


# Formats


@refusal(NoTableError)
def table_file_empty(source: str) -> str:
    return f"{source} is empty. Check the path."


@refusal(NoTableError)
def no_header_row(source: str) -> str:
    return f"{source} has no header. Add a first row that names the columns."


@refusal(NoTableError)
def not_delimited_text(source: str, cause: str) -> str:
    return f"{source} is not a table: {cause}. Check the file."


@input_error
def malformed_delimited_text(source: str, cause: str) -> str:
    problem = "a quote is never closed" if "EOF inside string" in cause else cause
    return f"{source} cannot be read: {problem}. Correct it."


@input_error
def row_longer_than_header(source: str, row: int, header_row: int, separator: str) -> str:
    return (
        f"In {source}, row {row} has more cells than the header, which is row {header_row}. "
        f"Name every column, and put quotes around any cell that holds {separator!r}."
    )


@input_error
def unreadable_format(source: str, kind: str, cause: str) -> str:
    return f"{source} cannot be read as {kind}: {cause}. Export it again."


@diagnostic
def reading_purpose(source: str) -> str:
    return f"Reading {source}"


@input_error
def several_worksheets(source: str, titles: list[str]) -> str:
    return f"{source} has tables on several sheets: {', '.join(titles)}. Save each as a file."


@diagnostic
def worksheet_chosen(source: str, title: str) -> str:
    return f'Of the sheets in {source}, "{title}" was read.'


@refusal(NoTableError)
def no_tensorboard_scalars(source: str) -> str:
    return f"{source} holds no TensorBoard scalars. Check the file."


@input_error
def damaged_event_file(source: str, offset: int) -> str:
    return f"{source} is damaged after byte {offset:,}. Copy it again."


@refusal(NoTableError)
def inactive_mlflow_run(source: str) -> str:
    return f"{source} is not an active MLflow run. Check the path."


@refusal(NoTableError)
def nothing_logged_yet(source: str, what: str) -> str:
    return f"{source} has no {what} yet. Let the run go on."


@input_error
def damaged_mlflow_metric(path: str, cause: str) -> str:
    return f"{path} is not an MLflow metric: {cause}. Copy it again."


@input_error
def json_too_deep(source: str, limit: int) -> str:
    return f"{source} is nested more than {limit} deep, the limit. Flatten it."


@diagnostic
def last_line_cut_short(source: str) -> str:
    return f"The last line of {source} is cut short, and was left out."


@input_error
def line_not_a_json_object(source: str, row: int, line: str) -> str:
    return f"In {source}, line {row} is not a JSON object: {line[:60]!r}. Correct it."


@refusal(NoTableError)
def json_without_table(source: str) -> str:
    return f"{source} holds no table. Give a list of objects, one for each row."


@input_error
def json_lists_not_a_table(source: str, keys: list[str]) -> str:
    return (
        f"{source} has lists that do not form one table: {', '.join(keys)}. Give one list of "
        "rows, or lists of equal length."
    )


@diagnostic
def params_counted_from_config(path: str) -> str:
    return f"Parameters were counted from {path}."


@diagnostic
def read_as_log(source: str, trainer: str | None) -> str:
    kinds = {
        "llm.c": "an llm.c log",
        "llm.c output": "llm.c's output",
        "nanoGPT": "nanoGPT's output",
        None: "a trainer's console output",
    }
    kind = kinds.get(trainer, f"a {trainer} log")
    return f"{source} was read as {kind}."


@refusal(NoTableError)
def losses_without_steps(source: str) -> str:
    return (
        f"{source} prints losses, but no step beside them. Give the trainer's own record, such "
        "as trainer_state.json, or print lines like `step: 100 loss: 3.2`."
    )


@input_error
def steps_restart_each_epoch(source: str) -> str:
    return f"In {source}, steps start again in each epoch. Print the global step."


@input_error
def console_holds_several_runs(source: str, step: float, previous: float) -> str:
    return (
        f"In {source}, step {step:,.0f} follows step {previous:,.0f}, so it may hold several "
        "runs. Save each as a file."
    )


@input_error
def damaged_journal(path: str) -> str:
    return f"{path} is damaged. Restore it, or train the run again."


@diagnostic
def read_as_long_table(source: str, header: str) -> str:
    return f'In {source}, each "{header}" was read as a column.'


@diagnostic
def read_as_chart_export(source: str, restarts: int) -> str:
    said = f"{source} was read as a Weights & Biases chart export."
    if not restarts:
        return said
    return f"{said} Its {restarts} series follow one another, so they are restarts of one run."


# Cells


@diagnostic
def unreadable_cell(source: str, row: int, header: str, cell: str, cause: str) -> str:
    return f"In {source}, row {row}, {header} is {cell!r}, {cause}."


@refusal(CellError)
def cell_not_a_number() -> str:
    return "not a number. Write it like 2.5, 1.3B or 1e22, or leave it blank"


@refusal(CellError)
def cell_with_ambiguous_comma() -> str:
    return "where the comma may mark thousands or decimals. Drop it, or use a dot"


@refusal(CellError)
def cell_badly_grouped() -> str:
    return "whose digits are not grouped in threes. Write it like 2.5 or 1,300,000"


@refusal(CellError)
def cell_with_unknown_suffix() -> str:
    return "not a number with a known suffix. Use k, M, B or T"


@refusal(CellError)
def cell_not_a_flag() -> str:
    return "neither true nor false. Write one of those, or leave it blank"


@diagnostic
def cell_not_whole() -> str:
    return "not a whole number. Correct it"


@refusal(NoTableError)
def no_rows_of_values(source: str) -> str:
    return f"{source} has no rows of values. Check the file."


@diagnostic
def summary_row_left_out(source: str, row: int) -> str:
    return f"Row {row} of {source} sums up the others. It was left out."


# Columns


@input_error
def not_name_and_value(name: str, text: str, example: str) -> str:
    written = quoted_option(name, example) if name == "column" else option(name, example)
    return f"{option(name)} is {text!r}. Write it like {written}."


@diagnostic
def column_for_unit() -> str:
    return f"column for {option('unit')}"


@input_error
def no_such_header(source: str, name: str, headers: list[str]) -> str:
    return f"{source} has no column {name!r}. Choose from: {_listed(headers)}."


@input_error
def required_columns_absent(source: str, names: list[str], headers: list[str]) -> str:
    return (
        f"{source} has no column for {_listed(names)}. Its columns are: {_listed(headers)}. Add "
        "or rename one."
    )


@diagnostic
def ambiguous_headers(source: str, name: str, headers: list[str]) -> str:
    return f"In {source}, {name} may be any of: {_listed(headers)}. Rename all but one."


@input_error
def needed_column_unreadable(name: str, cause: str) -> str:
    if name == "active_params":
        return f"{cause} Or leave it out: {_column(name, '')}."
    other = option("loss_column", "HEADER") if name == "loss" else _column(name)
    return f"{cause} Or name another column: {other}."


@diagnostic
def column_left_out(name: str, cause: str) -> str:
    return f"{name} was left out. {cause}"


@diagnostic
def headers_renamed(source: str, names: list[str], headers: list[str], units: list[float]) -> str:
    return f"In {source}, {', '.join(_renamed(names, headers, units))}."


@diagnostic
def columns_read(
    sources: list[str], names: list[str], headers: list[str], units: list[float]
) -> str:
    parts = _renamed(names, headers, units)
    if plain := [name for name, header in zip(names, headers, strict=True) if name == header]:
        parts.append(f"{', '.join(plain)} as named")
    return f"Columns of {_listed(sources, 1)}: {'; '.join(parts)}."


@refusal(NoRowsError)
def no_row_matches(source: str, name: str, value: str, found: list[str]) -> str:
    return (
        f"{source} has no row where {name} is {value!r}. Give {option('where')} one of: "
        f"{_listed(found)}."
    )


@input_error
def needed_columns_absent(
    source: str, names: list[str], similar: list[str], headers: list[str]
) -> str:
    fixes = {
        "params": f"Give {option('params', 'N')} for one model, or name",
        "tokens": f"Give {option('tokens_per_step', 'N')} if it has steps, or name",
    }
    advice = ". ".join(f"{fixes.get(it, 'Name')} the column with {_column(it)}" for it in names)
    return (
        f"{source} does not give {' or '.join(names)}. {advice}. "
        f"{'Candidates' if similar else 'Its columns'}: {_listed(similar or headers)}."
    )


@diagnostic
def needed_for_fitting(name: str) -> str:
    return (
        f"No {name} were found. To fit these runs, give {option(_SUPPLIED_BY[name])} or "
        f"{_column(name)}."
    )


@input_error
def constant_contradicts_column(source: str, name: str, argument: str) -> str:
    return f"{source} has its own {name}, which vary. Drop {option(argument)}."


@diagnostic
def constant_applied(name: str, value: float, argument: str) -> str:
    return f"Every run has {name} {format_count(value, 6)}, from {option(argument)}."


# The loss


@refusal(NoTableError)
def no_loss_column(source: str, headers: list[str]) -> str:
    return (
        f"{source} has no loss column. Name one with {option('loss_column')}, from: "
        f"{_listed(headers)}."
    )


@input_error
def only_perplexity_columns(source: str, headers: list[str]) -> str:
    return (
        f"{source} has perplexity, which is not a loss: {_listed(headers)}. Name it with "
        f"{option('loss_column')} to use its natural logarithm."
    )


@input_error
def several_loss_columns(source: str, headers: list[str], first: str) -> str:
    return (
        f"{source} has {len(headers)} loss columns: {_listed(headers)}. Choose one, as in "
        f"{quoted_option('loss_column', first)}."
    )


@diagnostic
def perplexity_converted(header: str) -> str:
    return f'"{header}" is a perplexity, so its natural logarithm was used.'


@input_error
def loss_column_blank(source: str, header: str, others: list[str]) -> str:
    return f'In {source}, "{header}" is blank in every row. {_name_the_loss(others)}'


@input_error
def loss_column_too_high(source: str, header: str, lowest: float, others: list[str]) -> str:
    return (
        f'In {source}, "{header}" is never below {lowest:.6g}, so it is a sum or a perplexity, '
        f"not a loss in nats a token. {_name_the_loss(others)} To convert a perplexity, give "
        f"{option('unit', 'loss=perplexity')}."
    )


@input_error
def training_and_validation_loss(validation: str, training: str) -> str:
    return (
        f"{validation} gives validation loss and {training} gives training loss, which do not "
        f"compare. Leave one out, or choose with {option('loss_column')}."
    )


@input_error
def loss_in_bits_and_nats(in_bits: str, other: str) -> str:
    return (
        f"{in_bits} gives its loss in bits and {other} does not, so they do not compare. Leave "
        f"one out, or choose with {option('loss_column')}."
    )


@input_error
def losses_on_different_data(sources: list[str], header: str, values: list[str]) -> str:
    pick, ignore = (
        quoted_option("where", f"{header}={values[0]}"),
        quoted_option("column", f"{header}="),
    )
    return (
        f'In {_listed(sources, 2)}, "{header}" has {_listed(values, 4)}. Losses on different '
        f"text or under different tokenizers do not compare. Pick one, as in {pick}, or fit "
        f"each alone with {_fit_by(header)}. If all were measured alike, give {ignore}."
    )


@input_error
def two_splits_at_one_point(rows: list[int], splits: list[str]) -> str:
    return (
        f"Rows {rows[0]} and {rows[1]} give one point of a run a loss on {splits[0]} and "
        f"another on {splits[1]}. Pick one with {option('where')}, or fit each kind with "
        f"{option('by', 'split')}."
    )


# Runs, restarts and resets


@input_error
def each_row_final_and_one_run() -> str:
    return f"{option('each_row_final')} and {option('one_run')} contradict each other. Drop one."


@input_error
def row_without_run_name(source: str, row: int) -> str:
    return (
        f"In {source}, row {row} has no run name, and may continue the run above it. Fill in "
        f"the names, or give {option('each_row_final')}."
    )


@input_error
def counter_was_reset(row: int, run: str, loss_before: float, loss_after: float) -> str:
    return (
        f"At row {row}, run {run} counts from the start again, but its loss goes on "
        f"({loss_before:g}, then {loss_after:g}), so its counter was reset. Give "
        f"{option('resets', 'continue')} to count on from the row before, or "
        f"{option('resets', 'replace')} if those steps were really trained again."
    )


@input_error
def log_holds_several_runs(source: str, start: float, previous: float) -> str:
    return (
        f"In {source}, the count starts again at {start:,.0f} after {previous:,.0f}, and what "
        "follows does not resume the run, so it may hold several runs. Save each as a file, or "
        f"give {option('resets', 'replace')} to keep the later entries."
    )


@input_error
def two_curves_interleaved(first_row: int, last_row: int) -> str:
    return (
        f"Rows {first_row} to {last_row} give one run two curves over the same steps, as when "
        "its counter was reset. Put the rows in the order in which they were logged, or give "
        f"{option('resets', 'replace')} to keep the later entries."
    )


@diagnostic
def counters_continued(resets: int) -> str:
    return f"A counter started again {resets:,} times, and was counted on."


@diagnostic
def tokens_continued() -> str:
    return "Tokens started again while steps went on, and were counted on."


@diagnostic
def copies_counted_once(copies: int) -> str:
    return f"{copies:,} runs repeat others exactly, and were counted once."


@diagnostic
def each_row_is_a_run() -> str:
    return "Each row is a finished run."


@diagnostic
def rows_form_curves(points: int, runs: int, are_named: bool) -> str:
    return (
        f"Rows {'that share a run name' if are_named else 'of one model'} are one curve, and "
        f"its last point is the run's result: {points:,} points in {counted(runs, 'run')}. If "
        f"each row is a finished run, give {option('each_row_final')}."
    )


@diagnostic
def points_logged_again(points: int) -> str:
    return f"{points:,} points were logged again, and the later entry was kept."


@diagnostic
def namesakes_kept_apart(runs: int) -> str:
    return (
        f"{runs:,} runs share a name but differ in a setting or a file, so they were kept "
        f"apart. If they are restarts of one run, give {option('one_run')}."
    )


@input_error
def no_complete_run(needed: list[str]) -> str:
    return f"No run has all of {', '.join(needed)}. Fill in the blank cells."


@diagnostic
def run_lacks_value(name: str) -> str:
    return f"no {name}"


@diagnostic
def run_not_finished() -> str:
    return "not finished"


@diagnostic
def runs_not_final(reason: str, runs: list[str], more: int) -> str:
    names = f"{_listed(runs)} and {more:,} more" if more else _listed(runs)
    return f"Not counted as a final result ({reason}): {names}."


# Parameters and tokens


@input_error
def invalid_shape_in_row(row: int, cause: str) -> str:
    return f"In row {row}: {cause}"


@diagnostic
def params_counted_from_shape() -> str:
    return "Parameters were counted from the shape."


@diagnostic
def derived_from_flops(name: str, other: str) -> str:
    return f"{name.capitalize()} were derived as FLOPs / (6 × {other})."


@diagnostic
def tokens_scaled_from_earlier_step() -> str:
    return "Tokens missing at a step were scaled from the run's step before it."


@diagnostic
def batch_tokens_from_sequences() -> str:
    return "Tokens a step were derived as sequences × context."


@diagnostic
def tokens_from_steps() -> str:
    return "Tokens were derived as steps × tokens a step."


@diagnostic
def params_matched_to_flops(headers: list[str], name: str) -> str:
    return (
        f"N is {' + '.join(headers)}, the count for which 6ND is the stated {name}. Sizes in "
        "the answer are counted that way."
    )


@input_error
def flops_count_other_params(name: str, ratio: float, headers: list[str]) -> str:
    choices = f" (from: {_listed(headers)})" if headers else ""
    return (
        f"The stated {name} is {ratio:.2g} times 6 × params × tokens, so it counts other "
        "parameters, as for a mixture of experts or large embeddings. Name the count to use "
        f"with {_column('params')}{choices}, or leave the {name} out with {_column(name, '')}."
    )


# Implausible values, and the `cause` of each


@input_error
def implausible_values(
    source: str, rows: list[int] | None, name: str, value: float, row: int, cause: str
) -> str:
    """`rows` is None where every run is at fault."""
    if rows is None:
        where = "every run"
    else:
        where = f"{'rows' if len(rows) > 1 else 'row'} {_listed(map(str, rows), _ROWS_SHOWN)}"
    return f"In {source}, {where}: {name} (such as {value:g} in row {row}) {cause}"


@diagnostic
def negative_values() -> str:
    return "cannot be negative. Correct it."


@diagnostic
def loss_looks_like_perplexity() -> str:
    return (
        "is too high for nats a token, so it is a sum or a perplexity. Give "
        f"{option('unit', 'loss=perplexity')}, or {option('unit', 'loss=nats')} if it is right, "
        f"or name another with {option('loss_column')}."
    )


@diagnostic
def counts_in_millions(name: str) -> str:
    units = "millions or billions" if name == "params" else "millions, billions or steps"
    return f"look like {units}. {_write_in_full(name)}"


@diagnostic
def counts_in_thousands(name: str) -> str:
    units = "thousands" if name == "params" else "thousands or sequences"
    return f"look like {units}. {_write_in_full(name)}"


@diagnostic
def too_few_params_for_shape() -> str:
    return f"are far too few for the width and layers. {_write_in_full('params')}"


@diagnostic
def counts_too_large(name: str) -> str:
    owner = "model" if name == "params" else "corpus"
    return f"are past any {owner}'s size. Check the column."


@diagnostic
def flops_in_another_unit(factor: float) -> str:
    return (
        f"are over {factor:g} times away from 6 × params × tokens, so one of the three is in "
        f"another unit. Correct it, or leave FLOPs out with {_column('flops', '')}."
    )
