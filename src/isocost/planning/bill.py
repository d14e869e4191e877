"""The bill of one run: tuned and expected, part by part, and on other stacks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from isocost.config.defaults import default_precision, resolve_runtime, trainer_builds
from isocost.config.run_config import AUTO, Runtime
from isocost.config.stacks import DEFAULT_STACK, parse_choice
from isocost.estimate import Z_90, Estimate
from isocost.hardware.prediction import Speed
from isocost.hardware.setup import Setup
from isocost.laws.law import estimate_from
from isocost.messages import plans as messages
from isocost.planning.costing import CostedCandidates
from isocost.planning.layouts import GivenLayout, fastest_speed
from isocost.planning.loss_model import CostSamples
from isocost.planning.overheads import EVALUATION_SHARE, Gap, Overheads, job_scale
from isocost.planning.phases import PhaseSpeed, later_speeds
from isocost.planning.result import Saving, StackPrice
from isocost.planning.search_space import Cluster
from isocost.shapes.shape import Shape
from isocost.units import SECONDS_PER_HOUR


@dataclass(frozen=True)
class Bill:
    """For `tokens` at `speed`, which was predicted for the cluster's setup."""

    cluster: Cluster
    shape: Shape
    speed: Speed
    tokens: float
    layout: GivenLayout = field(default_factory=dict)
    """The parts of it that any other stack must keep."""
    later: Sequence[PhaseSpeed] = ()
    """The phases after this one."""

    @staticmethod
    def of(run: CostedCandidates) -> "Bill":
        """Of a single candidate, at the layouts that the search priced."""
        space, gpus = run.space, int(run.candidates.gpus[0])
        shape, cluster = space.shapes[run.shape], space.clusters[run.cluster]
        batch = int(run.candidates.global_batch[0])
        speed = fastest_speed(shape, space.context, gpus, batch, cluster.setup, space.layout)
        assert speed is not None
        later = later_speeds(shape, gpus, batch * space.context, space.later_phases, cluster.setup)
        return Bill(cluster, shape, speed, float(run.tokens[0]), space.layout, later)

    @property
    def gpus(self) -> int:
        return self.speed.layout.gpus

    @cached_property
    def overheads(self) -> Overheads:
        return self.cluster.estimate_overheads(self.shape.total_params, self.gpus)

    @cached_property
    def tuned(self) -> CostSamples:
        rate = self.speed.tokens_per_s
        return CostSamples(
            tokens_per_hour=float(rate.value * SECONDS_PER_HOUR / self.overheads.slowdown),
            log_sds={"speed": float(np.log((rate.high or rate.value) / rate.value) / Z_90)},
            later_tokens=rate.value * sum(each.seconds for each in self.later),
            start_up_hours=float(self.overheads.start_up_hours) * (1 + len(self.later)),
            dollars_per_hour=self.gpus * self.cluster.price,
            serving_dollars=0.0,
        )

    @property
    def _tokens_in_all(self) -> float:
        return self.tokens + self.tuned.later_tokens

    @cached_property
    def gap(self) -> Gap:
        scale = job_scale(self.gpus, self.gpus * self._tokens_in_all / self.tuned.tokens_per_hour)
        shape = self.shape
        return self.cluster.gap(shape.total_params, shape.experts > 1, self.gpus).at_scale(scale)

    @cached_property
    def expected(self) -> CostSamples:
        gap = self.gap
        spreads = {"shortfall": float(gap.shortfall_sd), "lost time": float(gap.lost_time_sd)}
        return replace(
            self.tuned,
            tokens_per_hour=float(self.tuned.tokens_per_hour * np.exp(-gap.total)),
            log_sds=self.tuned.log_sds | spreads,
        )

    def _hours(self, samples: CostSamples) -> Estimate:
        return estimate_from(samples.hours(self.tokens, ()), samples.hours(self.tokens))

    @property
    def hours(self) -> Estimate:
        return self._hours(self.expected)

    @property
    def training_cost(self) -> Estimate:
        return self.hours.scaled(self.tuned.dollars_per_hour)

    @property
    def tuned_hours(self) -> Estimate:
        return self._hours(self.tuned)

    @property
    def tuned_cost(self) -> Estimate:
        return self.tuned_hours.scaled(self.tuned.dollars_per_hour)

    @cached_property
    def hours_by_part(self) -> dict[str, float]:
        """All but the last two sum to the tuned hours."""
        steps = self._tokens_in_all / self.speed.tokens_per_s.value / SECONDS_PER_HOUR
        tuned = self._tokens_in_all / self.tuned.tokens_per_hour
        slower = tuned * np.exp(self.gap.shortfall)
        return {
            "steps": steps,
            "start-up": self.tuned.start_up_hours,
            "evaluation": steps * EVALUATION_SHARE,
            "checkpoints": float(steps * self.overheads.checkpoint_share),
            "interruptions": float(steps * self.overheads.interruption_share),
            "shortfall": float(slower - tuned),
            "lost time": float(slower * np.expm1(self.gap.lost_time + self.gap.stated_lost_time)),
        }

    def phase_hours(self, tokens: float, speed: Speed) -> Estimate:
        """Each phase has the same draws, so their intervals sum to that of `hours`."""
        alone = replace(
            self.expected, later_tokens=0, start_up_hours=float(self.overheads.start_up_hours)
        )
        tokens *= self.speed.tokens_per_s.value / speed.tokens_per_s.value
        return estimate_from(alone.hours(tokens, ()), alone.hours(tokens))

    @property
    def savings(self) -> tuple[Saving, ...]:
        parts, price = self.hours_by_part, self.tuned.dollars_per_hour
        tune = messages.save_by_tuning(self.speed.tokens_per_s.value / self.gpus)
        keep_busy = messages.save_by_goodput(
            float(1 / self.overheads.slowdown), stated=self.cluster.goodput is not None
        )
        savings = [
            Saving(action, parts[part] * price)
            for part, action in (("shortfall", tune), ("lost time", keep_busy))
            if parts[part] > 0
        ]
        return tuple(sorted(savings, key=attrgetter("dollars"), reverse=True))

    @property
    def stack_price(self) -> StackPrice:
        return StackPrice(
            stack=self.cluster.setup.runtime.stack,
            layout=self.speed.layout,
            hours=self.hours,
            training_cost=self.training_cost,
            tuned_cost=self.tuned_cost,
            speed=self.speed,
            setup=self.cluster.setup,
        )

    def prices_on(self, setups: Iterable[Setup], context: int) -> list[StackPrice]:
        """The same model, tokens, batch and GPUs, under each setup that has a layout for them."""
        prices, batch, phases = [], self.speed.global_batch, [it.phase for it in self.later]
        for setup in setups:
            speed = fastest_speed(self.shape, context, self.gpus, batch, setup, self.layout)
            later = later_speeds(self.shape, self.gpus, batch * context, phases, setup)
            if speed and len(later) == len(phases):
                cluster = replace(self.cluster, setup=setup)
                prices.append(replace(self, cluster=cluster, speed=speed, later=later).stack_price)
        return prices

    def stack_prices(self, searched: Sequence[Cluster], context: int) -> tuple[StackPrice, ...]:
        """On each of `searched` that rents these GPUs, and on our own trainer where it can run."""
        own = self.cluster
        setups = {
            it.setup.runtime.stack: it.setup
            for it in searched
            if (it.gpu.name, it.price) == (own.gpu.name, own.price)
        }
        if own.gpu.family != "tpu" and trainer_builds(self.shape, context):
            setups.setdefault(DEFAULT_STACK, on_stack(own.setup, DEFAULT_STACK))
        setups.pop(own.setup.runtime.stack, None)
        prices = [self.stack_price, *self.prices_on(setups.values(), context)]
        return tuple(sorted(prices, key=attrgetter("training_cost.value")))


def with_serving(run: CostedCandidates, bill: Bill) -> CostSamples:
    if not run.request.served_tokens:
        return bill.expected
    (dollars,), (log_sd,) = (
        run.central.serving_dollars,
        run.space.serving_log_sd(run.candidates.shape),
    )
    return replace(bill.expected, serving_dollars=float(dollars), serving_log_sd=float(log_sd))


def cost_and_hours(
    run: CostedCandidates, bill: Bill, target_loss: float | None
) -> tuple[Estimate, Estimate]:
    """Of the run as planned. For a target, their intervals are those of getting there."""
    samples, tokens = with_serving(run, bill), bill.tokens
    needed = tokens if target_loss is None else run.loss_samples.tokens_to_reach(target_loss)
    return (
        estimate_from(samples.dollars(tokens, ()), samples.dollars(needed)),
        estimate_from(samples.hours(tokens, ()), samples.hours(needed)),
    )


def on_stack(setup: Setup, stack: str) -> Setup:
    """Another stack keeps its own defaults, and a precision that was chosen. Only ours has Muon."""
    planned, device = setup.runtime, setup.gpu.device()
    optimizer = setup.optimizer if stack == DEFAULT_STACK else "adamw"
    if stack == planned.stack:
        return replace(setup, optimizer=optimizer)
    chosen = planned.precision != default_precision(planned.traits, device)
    kept = chosen or "fp32" not in setup.gpu.tflops
    runtime = Runtime(
        stack=parse_choice("stack", stack), precision=planned.precision if kept else AUTO
    )
    return replace(setup, runtime=resolve_runtime(runtime, device), optimizer=optimizer)
