"""What a user asks of all the tasks, and the whole answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from isocost.errors import InputError, NoAnswerError
from isocost.estimate import Estimate
from isocost.laws.law import Law
from isocost.laws.points import Points
from isocost.laws.tasks.curve import FEWEST_RUNS
from isocost.laws.tasks.forecast import (
    FittedTask,
    Frontier,
    Metric,
    fit_task,
    forecast_task,
    loss_and_draws,
)
from isocost.laws.tasks.result import WHY_NO_FORECAST, TaskForecast, Tasks
from isocost.laws.tasks.scores import Scores
from isocost.shapes.arrays import FloatArray
from isocost.shapes.flops import textbook_flops
from isocost.units import format_count

_DEFAULT_COMPUTE_STEP = 10
_FAR = 1000
# A law that misses the runs' own losses by more than this describes some other loss.
_WORST_LAW_MISS = 0.03


@dataclass(frozen=True, kw_only=True)
class Question:
    """The planned run is given by its parameters and tokens, its FLOPs or its loss."""

    run: tuple[float, float] | None
    flops: float | None
    loss: float | None
    target_accuracy: float | None
    metric: Metric

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.run, self.flops, self.loss)) > 1:
            raise InputError(
                "Describe the planned run once: --params and --tokens, --flops or --loss."
            )
        if self.metric.scored_per_token and self.metric.answer_tokens == 1:
            raise InputError("--per-token needs the length of an answer, as in --answer-tokens 10.")
        if self.target_accuracy == 0:
            raise InputError("--target-accuracy is 0. Give more, as in 0.8 or 80%.")


def fit_tasks(all_scores: Sequence[Scores], metric: Metric) -> list[FittedTask]:
    """Refuses unless at least one task supports a forecast."""
    if not all_scores:
        raise NoAnswerError("No run has finished with a loss. Add runs that have.")
    tasks = [fit_task(scores, metric) for scores in all_scores]
    if any(task.curve for task in tasks):
        return tasks
    reasons = "; ".join(
        f"{why} on {', '.join(names)}"
        for status, why in WHY_NO_FORECAST.items()
        if (names := [task.scores.name for task in tasks if task.status == status])
    )
    raise NoAnswerError(
        f"No forecast is possible: {reasons}. It takes {FEWEST_RUNS} runs, the best of them clear "
        "of chance. Add larger runs, or score something smoother, such as per-token accuracy."
    )


def forecast_tasks(fitted: Sequence[FittedTask], law: Law, question: Question) -> Tasks:
    scored = (task.scores for task in fitted)
    params, tokens, losses = np.hstack([(each.params, each.tokens, each.loss) for each in scored])
    _require_same_loss(law, Points(params, tokens), losses)
    frontier = Frontier(law, float(np.median(tokens / params)))
    largest = textbook_flops(params, tokens).max()
    further = _DEFAULT_COMPUTE_STEP * largest
    run = Points(*question.run) if question.run else frontier.runs(question.flops or further)
    planned, sizes = loss_and_draws(law, run), {k: float(v) for k, v in run.arrays().items()}
    loss, notes = law.predict(run)[0], law.notes(run)
    if question.loss:
        planned = np.array([question.loss]), np.array([[question.loss]])
        loss, sizes, notes = Estimate(question.loss), {}, []
    elif not (question.run or question.flops):
        notes.insert(
            0,
            f"The planned run has {_DEFAULT_COMPUTE_STEP} times the largest compute so far. "
            "Name another with --params and --tokens, or --flops.",
        )

    tasks = tuple(
        forecast_task(task, question.metric, frontier, planned, question.target_accuracy)
        for task in fitted
    )
    return Tasks(
        params=sizes.get("params"),
        tokens=sizes.get("tokens"),
        loss=loss,
        target_accuracy=question.target_accuracy,
        answer_tokens=question.metric.answer_tokens,
        tasks=tasks,
        notes=(*notes, *_notes(tasks, law, question)),
        warnings=tuple(_warnings(tasks, largest)),
    )


def _require_same_loss(law: Law, runs: Points, losses: FloatArray) -> None:
    miss = float(np.median(np.abs(law.loss(runs) / losses - 1)))
    if miss > _WORST_LAW_MISS:
        raise NoAnswerError(
            f"The law {law.name} misses these runs' own losses by {miss:.0%}, so it cannot "
            "forecast their accuracy. Use a law fitted to the same loss, the same for every task."
        )


def _warnings(tasks: Sequence[TaskForecast], largest_flops: float) -> Iterator[str]:
    for task in tasks:
        if not task.accuracy:
            yield f"No forecast for {task.name}: {WHY_NO_FORECAST[task.status]}."
        elif task.budget and _FAR < (times := task.budget.flops.value / largest_flops) < np.inf:
            yield (
                f"The budget for {task.name} is {format_count(times, 2)} times the largest run's "
                "compute. That far out, it is a guess."
            )


def _notes(tasks: Sequence[TaskForecast], law: Law, question: Question) -> list[str]:
    notes = ["Ranges are 90% intervals for a new run with the same corpus, recipe and prompts."]
    if not law.draws and not question.loss:
        notes.append("The law has no intervals, so the ranges leave out the error of its loss.")
    if (length := question.metric.answer_tokens) > 1:
        early, late = (share ** (1 / length) for share in (0.01, 0.54))
        notes.append(
            f"All {length} tokens must be right, so accuracy is p^{length}. A smooth rise in p "
            f"from {early:.2f} to {late:.2f} shows as a jump from 0.01 to 0.54."
        )
    if any(task.budget for task in tasks):
        notes.append(
            "FLOPs are 6ND, and --gpu adds dollars. For the whole plan, give a task's loss to "
            "`isocost plan RUNS --target-loss`."
        )
    if law.size_doubt and not (question.run or question.loss):
        notes.append("The runs cannot tell the best size, so sizes keep their tokens a parameter.")
    return notes
