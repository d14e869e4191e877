"""A learning-rate sweep that extends itself while its best is at an edge."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from isocost.laws.rates.law import STEP_LAW
from isocost.laws.rates.sweep import best_of_sweep
from isocost.studies.folder import State, TunedRate
from isocost.studies.groups import Draft
from isocost.studies.sections import RateSweep
from isocost.studies.study_file import Study
from isocost.studies.tasks import Task
from isocost.units import format_scientific

_USUAL_STEP = 2.0


def _rounded(rate: float, digits: int = 3) -> float:
    return float(format_scientific(rate, digits))


@dataclass(frozen=True)
class Tuner:
    study: Study
    sweep: RateSweep
    proxy: Draft

    @property
    def grid(self) -> list[float]:
        if len(set(self.sweep.rates)) > 1:
            return sorted(set(self.sweep.rates))
        recipe = self.proxy.recipe
        centre = recipe.optimizer.lr
        if self.sweep.rates:
            centre = self.sweep.rates[0]
        elif not self.study.gives("optimizer", "lr"):
            params = recipe.shape.non_embedding_params
            centre = _rounded(STEP_LAW.learning_rate(params, recipe.tokens, recipe.batch_tokens), 2)
        return [centre / _USUAL_STEP, centre, centre * _USUAL_STEP]

    def _task(self, rate: float) -> Task:
        task = self.proxy.task(self.study.corpus_id, rate)
        name = f"{task.recipe.shape_label}-lr{format_scientific(rate)}"
        return replace(task, recipe=task.recipe.model_copy(update={"name": name}))

    def tune(
        self, state: State, folder: Path | None, failed: Collection[str]
    ) -> tuple[list[Task], TunedRate | None]:
        """The sweep's runs so far, and its rate once it has one, which is noted in `state`."""
        rates = self.grid
        step = (rates[-1] / rates[0]) ** (1 / (len(rates) - 1))
        key = " ".join([self._task(rates[0]).place, *map(str, rates), f"+{self.sweep.extensions}"])
        if tuned := state.rates.get(key):
            return [self._task(rate) for rate in tuned.tried], tuned
        for spare in range(self.sweep.extensions, -1, -1):
            tasks = [self._task(rate) for rate in rates]
            runs = {
                rate: folder and it.outcome(folder) for rate, it in zip(rates, tasks, strict=True)
            }
            losses = {rate: run.final_loss or math.inf for rate, run in runs.items() if run}
            if not losses or len(losses) + sum(it.place in failed for it in tasks) < len(tasks):
                break
            best = None
            if min(losses.values()) < math.inf:
                best = best_of_sweep(list(losses), list(losses.values()))
            if best and not (best.edge and spare):
                state.rates[key] = TunedRate(
                    shape=self.proxy.recipe.shape_label,
                    rate=_rounded(best.best),
                    tried=tuple(losses),
                    edge=best.edge,
                )
                break
            higher = best and best.edge == "highest"
            rates = sorted([*rates, _rounded(rates[-1] * step if higher else rates[0] / step)])
        return tasks, state.rates.get(key)
