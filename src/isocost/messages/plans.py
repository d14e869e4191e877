"""Diagnostics of `plan`. Settings are named by their Python arguments."""

import math
from collections.abc import Iterable, Mapping, Sequence

from isocost.errors import Diagnostic, diagnostic
from isocost.messages import input_error, no_answer, option
from isocost.units import (
    HOURS_PER_DAY,
    format_count,
    format_dollars,
    format_hours,
    format_loss,
    format_scientific,
)

Setting = tuple[str, float | None]
"""A setting's name and its value. A deadline is in hours."""

_UNITS_AND_EXAMPLES = {
    "budget": ("dollars", "200k"),
    "flops": ("FLOPs", "1e22"),
    "tokens": ("tokens", "140B"),
    "serve": ("tokens", "1T"),
    "unique_tokens": ("tokens", "25B"),
    "max_params": ("parameters", "7B"),
    "batch_tokens": ("tokens", "4M"),
}


def _all_of(settings: Iterable[str]) -> str:
    return " and ".join(map(option, settings))


def _duration(hours: float) -> str:
    if hours < 1:
        return f"{60 * hours:g}min"
    return f"{hours:g}h" if hours < 2 * HOURS_PER_DAY else f"{hours / HOURS_PER_DAY:.9g}d"


def _typed(setting: str, value: float) -> str:
    """A setting with its value, ready to be pasted."""
    if setting == "deadline":
        return option(setting, _duration(value))
    if setting in _UNITS_AND_EXAMPLES:
        return option(setting, format_count(value))
    return option(setting, int(value) if value % 1 == 0 else float(f"{value:g}"))


# The request


@input_error
def plan_has_no_goal() -> str:
    return (
        f"The plan has no goal. Give {option('budget', '200k')}, {option('flops', '1e22')}, "
        f"{option('target_loss', 2.3)}, {option('as_good_as', '70B:1.4T')}, or {option('model')} "
        f"with {option('tokens')}. For GPUs that you own, give {option('gpus')} and "
        f"{option('deadline')}."
    )


@input_error
def plan_has_several_goals(settings: Sequence[str]) -> str:
    return f"{_all_of(settings)} each fix the size of the run. Give one of them."


@input_error
def soonest_needs_target() -> str:
    return (
        f"{option('soonest')} needs something to reach. Give {option('target_loss')} or "
        f"{option('as_good_as')}."
    )


@input_error
def reference_run_unreadable(text: str) -> str:
    return f"{option('as_good_as')} is {text!r}. Give parameters and tokens, as in 70B:1.4T."


@input_error
def reference_run_implausible(params: float, tokens: float) -> str:
    return (
        f"{option('as_good_as')} is {format_count(params)} parameters on {format_count(tokens)} "
        "tokens. Give parameters and then tokens, each in full or with a suffix, as in 70B:1.4T."
    )


@input_error
def plan_amount_in_another_unit(setting: str, amount: float, least: float, most: float) -> str:
    unit, example = _UNITS_AND_EXAMPLES[setting]
    bound = f"under {format_count(least)}" if amount < least else f"over {format_count(most)}"
    return (
        f"{option(setting)} is {format_count(amount)} {unit}, and {bound} looks like another unit. "
        f"Give {unit} in full or with a suffix, as in {example}."
    )


@input_error
def max_passes_needs_corpus() -> str:
    return (
        f"{option('max_passes')} counts passes over a corpus. Give {option('unique_tokens')} too."
    )


@input_error
def tokens_past_max_passes(passes: float, max_passes: float) -> str:
    return (
        f"{option('tokens')} makes {passes:.3g} passes over the corpus, past "
        f"{_typed('max_passes', max_passes)}. Lower {option('tokens')}, or drop "
        f"{option('max_passes')}."
    )


@input_error
def plan_confidence_out_of_range(confidence: float) -> str:
    return f"{option('confidence')} is {confidence:g}. Give 0.5 to 0.99, such as 0.9."


@input_error
def plan_batch_given_twice() -> str:
    return f"{_all_of(['global_batch', 'batch_tokens'])} each fix the batch. Give one of them."


@input_error
def plan_global_batch_in_tokens(sequences: int, context: int) -> str:
    return (
        f"{option('global_batch')} counts sequences, and {format_count(sequences)} of {context:,} "
        f"are {format_count(sequences * context)} tokens a step. For a batch in tokens, "
        f"give {option('batch_tokens', sequences)}."
    )


@input_error
def plan_batch_below_one_sequence(batch_tokens: float, context: int) -> str:
    return (
        f"{option('batch_tokens', f'{batch_tokens:g}')} is less than one sequence of {context:,}. "
        f"Give tokens, as in 4M, or give sequences with {option('global_batch')}."
    )


@input_error
def tokens_need_model() -> str:
    return (
        f"{option('tokens')} prices a model that you have chosen. Name it with {option('model')}."
    )


@input_error
def traffic_needs_serve(setting: str) -> str:
    return f"{option(setting)} describes serving. Give {option('serve')} too, or drop it."


@input_error
def confidence_needs_limit() -> str:
    return (
        f"{option('confidence')} holds a reserve for a budget, a deadline or a target, and "
        f"{option('flops')} alone has none. Drop it, or give {option('deadline')}."
    )


@input_error
def file_target_under_other_law() -> str:
    return (
        "The file's target_loss is a loss under the file's law, and losses do not carry over "
        f"to another. Give {option('target_loss')} or {option('as_good_as')} too."
    )


@diagnostic
def file_settings_dropped(keys: Sequence[str]) -> str:
    return f"These settings of the file went with those that were overridden: {', '.join(keys)}."


# The law


@input_error
def plan_setting_needs_runs(setting: str) -> str:
    return f"{option(setting)} applies to a table of runs. Give one, or drop it."


@input_error
def plan_law_given_twice() -> str:
    return f"Runs and {option('law')} each give a law. Give one of them."


@input_error
def plan_route_takes_no_form(route: str) -> str:
    return f"{option('route', route)} fits no {option('form')}. Drop one of them."


@no_answer
def plan_target_below_floor(target_loss: float, law: str, floor: float) -> str:
    return (
        f"{_typed('target_loss', target_loss)} is below the floor of the law {law}, "
        f"{format_loss(floor)}, which no model reaches. Raise the target above the floor, "
        "or fit a law to runs on your own corpus."
    )


@input_error
def rule_cannot_rank_models(rule: str, setting: str) -> str:
    return (
        f"{rule} predicts no loss, so it cannot answer {option(setting)}. "
        f"Use a law of loss, such as {option('law', 'besiroglu')}."
    )


@input_error
def rule_cannot_answer(rule: str, setting: str) -> str:
    asked = f"{option(setting)} for a loss" if setting == "confidence" else option(setting)
    return (
        f"{rule} only splits compute between size and tokens, and cannot answer {asked}. "
        f"Use a law of loss, such as {option('law', 'besiroglu')} or a fit of your runs."
    )


@no_answer
def target_below_frontier(rule: str, lowest_loss: float) -> str:
    return (
        f"The frontier of {rule} levels off at {format_loss(lowest_loss)}. "
        f"Raise {option('target_loss')} above that."
    )


# The search space


@input_error
def prices_do_not_match_gpus(gpus: int, prices: int) -> str:
    return f"{gpus} GPUs have {prices} prices. Give one {option('price')} for each {option('gpu')}."


@input_error
def spot_needs_price() -> str:
    return f"The listed prices are for on-demand GPUs. Give the spot {option('price')}."


@input_error
def gpu_price_implausible(price: float, gpu: str, listed_price: float | None) -> str:
    listed = f", which is listed at {format_dollars(listed_price)}" if listed_price else ""
    return (
        f"{_typed('price', price)} is not like the dollars for an hour of one {gpu}{listed}. "
        "Give it for one GPU, not a node, and for an hour. If it is right, set it in a "
        f"{option('gpu_file')}."
    )


@input_error
def plan_models_given_twice() -> str:
    return f"{_all_of(['model', 'shapes'])} each name the models. Give one of them."


@input_error
def sizes_suit_no_width(sizes: Mapping[str, int]) -> str:
    return (
        f"None of the widths that the plan tries suits "
        f"{' and '.join(option(name, size) for name, size in sizes.items())}. Heads, usually of "
        "size 64 or 128, divide the width; key-value heads divide the heads; and the feed-forward "
        f"is 2 to 8 widths. Change that, or name the model with {option('model')} or "
        f"{option('shapes')}."
    )


@input_error
def goodput_out_of_range(goodput: float, least: float) -> str:
    return (
        f"{option('goodput')} is {goodput:g}. Give the share of paid time that goes to steps, "
        f"from {least:g} to 1, such as 0.95."
    )


@input_error
def serving_memory_implausible(gb: float) -> str:
    return (
        f"{option('serving_memory_gb')} is {format_count(gb)} GB, more than any served copy could "
        "take. Give gigabytes, as in 80."
    )


@input_error
def plan_context_too_short(context: int) -> str:
    return (
        f"{option('context')} is {context} tokens, too short for this model to learn what the law "
        f"says. For {context}k, give {option('context', context * 1024)}."
    )


@input_error
def plan_tokens_too_few(tokens: float, params: float, context: int) -> str:
    return (
        f"{option('tokens')} is {format_count(tokens)}, too few to train {format_count(params)} "
        f"parameters at a context of {context:,}. Give tokens, not steps or sequences, "
        "in full or with a suffix, as in 140B."
    )


@input_error
def plan_batch_implausible(
    setting: str, value: float, batch_tokens: float, steps: int, best_tokens: float
) -> str:
    return (
        f"{_typed(setting, value)} is {format_count(batch_tokens)} tokens a step, for "
        f"{steps:,} {'steps' if steps > 1 else 'step'}, where the best is about "
        f"{format_count(best_tokens, 2)}. {option('global_batch')} counts sequences and "
        f"{option('batch_tokens')} counts tokens. Correct it, or drop it."
    )


# Why the law gives no loss. Each cause is a clause of the diagnostics that follow them.


@diagnostic
def models_differ_in_vocab(least: int, most: int) -> str:
    return f"losses under vocabularies of {least:,} and {most:,} cannot be compared"


@diagnostic
def runs_do_not_state_vocab(vocab: int) -> str:
    return f"the runs do not say that they had a vocabulary as small as {vocab:,}"


@diagnostic
def law_is_for_other_tokenizer(law: str, vocab: int) -> str:
    return f"the law {law} is for another tokenizer than one with a vocabulary of {vocab:,}"


@diagnostic
def batch_effect_unmeasured(ratio: float) -> str:
    return f"the batch is {ratio:.2g} times the best, past where its effect was measured"


@diagnostic
def plan_far_below_runs(times: float) -> str:
    return f"the law's smallest run has {format_count(times, 2)} times the compute of this one"


@diagnostic
def loss_worse_than_guessing() -> str:
    return "the law gives so short a run a worse loss than guessing has"


def _vocab_fix(cause: Diagnostic) -> str:
    vocab = option("vocab")
    fixes = {
        "models_differ_in_vocab": f"Give the models one {vocab}. ",
        "runs_do_not_state_vocab": (
            f"If they did, give their table a vocab column. Otherwise drop {vocab}. "
        ),
        "law_is_for_other_tokenizer": f"Fit a law to runs with your tokenizer, or drop {vocab}. ",
    }
    return fixes.get(cause.code, "")


@input_error
def models_cannot_be_ranked(cause: Diagnostic, named: bool) -> str:
    fix = f"A {option('model')} can be priced without a loss."
    if named:
        fix = (
            f"Price each alone with {option('model')}, or all for one length with "
            f"{option('tokens')}."
        )
    return f"The models cannot be ranked: {cause}. {_vocab_fix(cause)}{fix}"


@input_error
def no_target_for_model(cause: Diagnostic) -> str:
    return (
        f"No loss can be aimed at: {cause}. {_vocab_fix(cause)}To price this model, give "
        f"{option('tokens')} or {option('budget')} in place of the target."
    )


@no_answer
def no_target_at_batch(cause: Diagnostic, setting: str) -> str:
    return f"No loss can be aimed at: {cause}. Change or drop {option(setting)}."


@no_answer
def planned_run_too_small(
    cause: Diagnostic, settings: Sequence[str], target_loss: float | None
) -> str:
    """`settings` are those that fix the run's size."""
    if "as_good_as" in settings:
        fix = f"Name a larger run in {option('as_good_as')}"
    elif target_loss is None:
        fix = f"Raise {' or '.join(map(option, settings))}"
    else:
        fix = f"Lower {option('target_loss')}"
        if target_loss > 1:
            loss = format_loss(math.log(target_loss))
            fix += f" (a perplexity of {target_loss:g} is a loss of {loss})"
    return f"There is no plan: {cause}. {fix}, or fit a law to runs of this size."


@diagnostic
def loss_not_modelled(cause: Diagnostic) -> str:
    return f"The loss is not modelled: {cause}."


@diagnostic
def precision_effect_unknown(precision: str) -> str:
    return (
        f"What {precision} does to the loss is unknown: the plan has its speed, and charges no "
        "loss for it."
    )


@diagnostic
def vocab_effect_unknown(vocab: int) -> str:
    return (
        "The loss is per token of the law's own runs, so it cannot tell whether this "
        f"vocabulary of {vocab:,} is better or worse than another."
    )


# Requests that cannot be met


@no_answer
def flops_train_no_model(least_flops: float) -> str:
    return (
        f"{option('flops')} is too small to train any model. "
        f"Give at least {format_scientific(least_flops, 1)}."
    )


@no_answer
def flops_leave_no_sequence(shape: str, serves: bool) -> str:
    serving = f", or lower {option('serve')}" if serves else ""
    return (
        f"{option('flops')} leaves less than one sequence to train {shape} on. "
        f"Raise {option('flops')}{serving}."
    )


@no_answer
def plan_target_out_of_reach(
    target_loss: float, lowest_loss: float, limits: Sequence[tuple[str, float]]
) -> str:
    within = alternative = ""
    if limits:
        within = " with " + " and ".join(option(name, format_count(it)) for name, it in limits)
        alternative = ", or raise the limit"
    return (
        f"A loss of {format_loss(target_loss)} is out of reach{within}: endless compute gets to "
        f"{format_loss(lowest_loss)}. Raise {option('target_loss')} above that{alternative}."
    )


@no_answer
def no_plan_fits_in_memory(context: int, gpus_limited: bool) -> str:
    gpus = f", and raise {option('gpus')}" if gpus_limited else ""
    return (
        f"No layout fits in memory at a context of {context:,}. Choose a shorter "
        f"{option('context')}, a smaller model, another {option('stack')} or a GPU with more "
        f"memory{gpus}."
    )


def _nearest_request(remedies: Sequence[Setting], has_reference: bool) -> str:
    changes = []
    for setting, value in remedies:
        change = f"no {option(setting)}" if value is None else _typed(setting, value)
        if setting == "target_loss" and has_reference:
            change += f" in place of {option('as_good_as')}"
        changes.append(change)
    if not changes:
        return "No one limit is the cause: raise several."
    return f"The nearest request that works has {', or '.join(changes)}."


@no_answer
def no_plan_within_limits(
    limits: Sequence[tuple[str, float]],
    remedies: Sequence[Setting],
    default_deadline: bool,
    has_reference: bool,
) -> str:
    """Each of `limits` binds, and each of `remedies` works alone. None drops the setting."""
    binding = [
        f"the default deadline of {_duration(value)}"
        if setting == "deadline" and default_deadline
        else _typed(setting, value)
        for setting, value in limits
    ]
    return f"No plan is within {' and '.join(binding)}. {_nearest_request(remedies, has_reference)}"


@no_answer
def no_plan_within_joint_limits(
    limits: Sequence[str], deadline_hours: float, remedies: Sequence[Setting], has_reference: bool
) -> str:
    """No single limit binds. `limits` may include `serving_limits` and `models`."""
    groups = {"serving_limits": "the limits on serving", "models": "the models named"}
    named = [groups.get(limit) or option(limit) for limit in limits]
    named.append(f"a deadline of {_duration(deadline_hours)}")
    return f"No plan is within {' and '.join(named)}. {_nearest_request(remedies, has_reference)}"


# Warnings


@diagnostic
def plan_far_beyond_runs(times: float) -> str:
    return (
        f"The plan has {format_count(times, 2)} times the compute of the law's largest run, far "
        "past where its forecasts were checked. Add larger runs before you spend on it."
    )


@diagnostic
def plan_needs_fresh_tokens(tokens: float) -> str:
    return f"The plan needs {format_count(tokens)} fresh tokens. Give {option('unique_tokens')}."


@diagnostic
def plan_overfits_corpus(passes: float, safe_passes: float) -> str:
    return (
        f"The plan makes {passes:,.0f} passes over the corpus. Past {safe_passes:g}, measured runs "
        "of large models overfit and end worse than shorter ones. More data would buy more than "
        "more compute."
    )


@diagnostic
def aspect_ratio_without_evidence(ratio: float, lowest: float, highest: float) -> str:
    return (
        f"A width/depth ratio of {ratio:.4g} is outside the {lowest:.3g} to {highest:.3g} that has "
        "evidence, so the loss is rougher than its interval says."
    )


@diagnostic
def model_credited_with_embedding(params: float) -> str:
    return (
        f"The law takes this model for one of {format_count(params)} parameters, by crediting it "
        "with the embedding of the law's own runs."
    )


@diagnostic
def flops_unspent(spent: float, cause: Diagnostic) -> str:
    return f"Only {format_scientific(spent)} of the FLOPs are spent: {cause}"


@diagnostic
def budget_unspent(spent: float, cause: Diagnostic) -> str:
    return f"Only {format_dollars(spent)} of the budget is spent: {cause}"


@diagnostic
def corpus_used_up(max_passes: float, share: float) -> str:
    return (
        f"the corpus is used up. Within {_typed('max_passes', max_passes)}, endless compute "
        f"would take at most {share:.1%} more off the loss. Raise {option('unique_tokens')}."
    )


@diagnostic
def stopped_by_max_passes(max_passes: float) -> str:
    return f"the run stops at {_typed('max_passes', max_passes)}. Raise {option('unique_tokens')}."


@diagnostic
def stopped_by_deadline(hours: float, gpus: int | None = None) -> str:
    lasts = f"the run may last only {format_hours(hours)}"
    if gpus is None:
        return f"{lasts}. Raise {option('deadline')}."
    return f"{lasts}, on {gpus:,} GPUs. Raise {option('deadline')} or {option('gpus')}."


@diagnostic
def more_gpus_do_not_help(hours: float, batch_setting: str | None) -> str:
    batch = f", or drop {option(batch_setting)}" if batch_setting else ""
    return (
        f"in {format_hours(hours)}, more GPUs would give no better loss, for what they lose to "
        f"batch size, communication and interruptions. Raise {option('deadline')}{batch}."
    )


# Assumptions about the loss


@diagnostic
def law_overrates_long_runs() -> str:
    return (
        "Laws fitted to shorter runs overrate further tokens (Sardana et al. 2024), so this "
        "loss is more likely too low than too high."
    )


@diagnostic
def assumes_equal_tuning() -> str:
    return "The run is tuned as well as the law's runs were, with as good an optimizer."


@diagnostic
def intervals_omit_law() -> str:
    return "The law's source gives no uncertainty, so no interval here includes the law's."


@diagnostic
def assumes_fresh_tokens() -> str:
    return (
        f"No token is seen twice. Give {option('unique_tokens')} if the corpus is smaller than "
        "the run."
    )


@diagnostic
def assumes_max_passes(max_passes: float) -> str:
    return f"The run makes at most {max_passes:g} passes ({option('max_passes')})."


@diagnostic
def assumes_c4_repeats() -> str:
    return (
        "Repeated tokens, and parameters beyond what the corpus can feed, are discounted as "
        "Muennighoff et al. 2023 measured on C4."
    )


@diagnostic
def assumes_width_and_layers(width: float, layers: float) -> str:
    return f"The shape is taken to be {width:.0f} × {layers:.0f}."


@diagnostic
def assumes_usual_shape() -> str:
    return "The shape is the usual one of that size."


@diagnostic
def assumes_textbook_compute(serves: bool) -> str:
    served = ", and 2N for each served token" if serves else ""
    return f"Compute is 6ND{served}. Give {option('gpu')} for a shape, days and dollars."


@diagnostic
def plan_shape_effect_from_law() -> str:
    return "The effect of width and depth on loss is the law's own."


@diagnostic
def plan_shape_effect_borrowed(
    *,
    ratios: Sequence[float],
    gemstones_gap: float,
    study_gap: float,
    pooled_gap: float,
    sd: float,
    largest_with_evidence: float,
    params: float,
    log_params_lost: float,
    usual_ratio: float,
) -> str:
    lowest, highest = ratios
    beyond = ", which this model does" if params > largest_with_evidence else ""
    return (
        f"The effect of shape on loss is borrowed. At 400M, a width/depth ratio of {highest} is "
        f"{gemstones_gap:.3f} behind one of {lowest} by the Gemstones law and {study_gap:.3f} in "
        f"the Wide or Deep study; they are pooled to {pooled_gap:.3f} ± {sd:.3f}. Neither "
        f"goes past {format_count(largest_with_evidence)} parameters{beyond}. This shape counts "
        f"for {abs(log_params_lost):.1%} {'fewer' if log_params_lost > 0 else 'more'} parameters "
        f"than one of ratio {usual_ratio:.0f}."
    )


@diagnostic
def loss_basis_differs(
    params: float, alone: float, planned: float, basis_params: float, basis_tokens: float
) -> str:
    return (
        f"For {format_count(params)} parameters and these tokens alone, the law gives "
        f"{format_loss(alone)}. The plan's {format_loss(planned)} also allows for shape, "
        f"embedding, batch and any repeats: it asks the law about {format_count(basis_params)} "
        f"parameters on {format_count(basis_tokens)} tokens (the result's loss_basis)."
    )


# Assumptions about the bill and the launch


@diagnostic
def assumes_gpu_price(gpu: str, price: float, source: Sequence[str] | None) -> str:
    """`source` is None for a price that the user gave."""
    origin = ", as given."
    if source is not None:
        origin = f" ({', '.join(source)}). Give {option('price')} for yours."
    return (
        f"{gpu} costs {format_dollars(price)} a GPU-hour{origin} Storage, data and staff are not "
        "on the bill."
    )


@diagnostic
def assumes_plan_context(context: int) -> str:
    return f"The context is {context:,}. It changes the cost, but not the predicted loss."


@diagnostic
def plan_batch_rounded(sequences: int) -> str:
    return (
        f"{option('batch_tokens')} is rounded to {sequences:,} sequences, a number that GPUs "
        f"can share. Give {option('global_batch')} for an exact batch."
    )


@diagnostic
def assumes_training_setup(setup: str, evidence: str) -> str:
    return f"Training is on {setup}. {evidence}"


@diagnostic
def assumes_overheads(
    evaluation_share: float, gpu_hours_per_failure: float, spot_node_hours: float | None
) -> str:
    spot = ""
    if spot_node_hours is not None:
        spot = f", and a spot node is taken back once in {spot_node_hours:g} hours"
    return (
        f"Evaluation takes {evaluation_share:.0%} of the time. A GPU fails once in "
        f"{gpu_hours_per_failure:,.0f} hours, as in Llama 3's run{spot}."
    )


@diagnostic
def stack_was_chosen(stack: str, searched: Sequence[str]) -> str:
    return (
        f"Of {', '.join(searched)}, the search chose {stack}. Give {option('stack')} for the one "
        "that you will use."
    )


@diagnostic
def assumes_shortfall(share: float) -> str:
    return (
        f"Steps take {share:.0%} longer than tuned ones, as in published projects of this scale. "
        f"A {option('profile')} of your own speeds takes the place of that."
    )


@diagnostic
def assumes_goodput(goodput: float, stated: float | None) -> str:
    spent = f"After start-up, {goodput:.0%} of the paid time goes to steps"
    if stated is None:
        return f"{spent}, as is usual at this scale. Give {option('goodput')} for yours."
    if round(goodput, 2) < round(stated, 2):
        return (
            f"{spent}: evaluation, checkpoints and interruptions leave less than "
            f"{_typed('goodput', stated)}."
        )
    return f"{spent}, as given."


@diagnostic
def save_by_tuning(tokens_per_gpu_s: float) -> str:
    return (
        f"Tune a short trial to {format_count(tokens_per_gpu_s, 2)} tokens a second on each GPU, "
        f"then calibrate on it and give {option('profile')}."
    )


@diagnostic
def save_by_goodput(goodput: float, stated: bool) -> str:
    state = "" if stated else f", then give {option('goodput')}"
    return (
        f"Keep the GPUs on steps {goodput:.0%} of the time, with automatic restarts and data "
        f"ready ahead{state}."
    )


@diagnostic
def soonest_within_tolerance(tolerance: float, default_hours: float | None) -> str:
    limit = "" if default_hours is None else f", in at most {format_hours(default_hours)}"
    return (
        f"The GPUs are those that finish soonest within {100 * tolerance:g}% of the least "
        f"cost{limit}."
    )


@diagnostic
def reserve_held(confidence: float) -> str:
    return f"A reserve gives a {confidence:.0%} chance of meeting each limit."


@diagnostic
def no_reserve_held() -> str:
    return (
        f"Limits are met at the central estimate. {option('confidence', 0.9)} holds back a reserve."
    )


@diagnostic
def planned_learning_rate_source(law: str, source: str, extrapolation: Diagnostic) -> str:
    return (
        f"The learning rate, for AdamW, and the best batch follow {law}, from {source}. "
        f"{extrapolation} Any other batch costs tokens."
    )


@diagnostic
def planned_warmup_source(share: float, most_steps: int) -> str:
    return (
        f"Warm-up is {share:.0%} of the steps, as in the Wide or Deep study at 400M parameters, "
        f"and at most {most_steps:,}."
    )
