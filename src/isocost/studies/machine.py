"""The devices that a study runs on: how a run is placed on them, and what it should cost."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field

from isocost.config.run_config import RunConfig
from isocost.errors import NoAnswerError
from isocost.estimate import Estimate
from isocost.hardware.catalogue import load_catalogue, match_gpu
from isocost.hardware.prediction import Speed, predict_run
from isocost.hardware.profile import Profile, load_profile
from isocost.hardware.setup import Setup, make_setup
from isocost.messages import studies as messages
from isocost.messages.prices import no_trainer_for_tpus
from isocost.planning.overheads import estimate_overheads
from isocost.studies.study_file import MachineSettings, Study
from isocost.studies.tasks import Task, families, own_tokens
from isocost.units import SECONDS_PER_HOUR

CPU = "cpu"

_MOST_DOUBLINGS = 8
_CPU_BENCH_SECONDS, _GPU_BENCH_SECONDS = 4, 20


def local_gpus() -> dict[str, str]:
    """The names of this machine's visible GPUs, by what CUDA_VISIBLE_DEVICES calls them."""
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False)
    names = [] if listing.returncode else listing.stdout.strip().splitlines()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(names)))))
    labels = [each.strip() for each in visible.split(",") if each.strip() not in ("", "-1")]
    by_index = {str(index): name for index, name in enumerate(names)}
    return {label: by_index.get(label, names[0]) for label in labels} if names else {}


@dataclass(frozen=True, kw_only=True)
class Machine:
    settings: MachineSettings
    gpu_name: str
    profile: Profile | None
    setup: Setup | None
    """None for a GPU that neither the catalogue nor the profile knows."""
    _speeds: dict[object, Speed | None] = field(default_factory=dict, init=False)

    @property
    def is_cpu(self) -> bool:
        return self.setup is not None and self.setup.gpu.family == CPU

    @property
    def price(self) -> float | None:
        return self.settings.price or (self.setup.gpu.price if self.setup else None)

    def whole_batch(self, sequences: int) -> int:
        """Rounded up to give each of a run's GPUs the same share."""
        return -(-sequences // self.settings.gpus_per_run) * self.settings.gpus_per_run

    def speed(self, config: RunConfig, gpus: int) -> Speed | None:
        """None for an unknown GPU, or where the run would not fit in memory."""
        step = config.shape, config.phase.global_batch, config.parallelism, config.runtime, gpus
        if step not in self._speeds:
            self._speeds[step] = self._speed_if_it_fits(config, gpus)
        return self._speeds[step]

    def _speed_if_it_fits(self, config: RunConfig, gpus: int) -> Speed | None:
        if self.setup is None:
            return None
        try:
            speed = predict_run(config, self.setup.gpu, gpus, self.profile)
        except NoAnswerError:
            return None
        return speed if speed.fits is not False or self.is_cpu else None

    def placed(self, config: RunConfig) -> tuple[RunConfig, int]:
        """The config with its device, sharding and micro-batch settled, and its number of GPUs.

        From `gpus_per_run`, the GPUs double until the run fits in memory, as configured or else
        under ZeRO-3.
        """
        config = config.changed(device=CPU if self.is_cpu else "cuda")
        if config.shape.experts == 1:
            config = config.changed(ep=1)
        layout = config.parallelism
        split = layout.tp * layout.pp
        fewest = max(self.settings.gpus_per_run, split, layout.ep * layout.pp)
        if fewest % split or config.phase.global_batch % (fewest // split):
            raise messages.study_batch_not_divisible(
                config.shape_label, config.phase.global_batch, fewest, split
            )
        if self.setup is None or self.is_cpu:
            return config, fewest
        for gpus in (fewest << doubling for doubling in range(_MOST_DOUBLINGS)):
            if config.phase.global_batch % (gpus // split):
                break
            for tried in (config, config.changed(sharding="zero3")):
                if speed := self.speed(tried, gpus):
                    return tried.changed(micro_batch=speed.layout.micro_batch), gpus
        raise messages.study_model_does_not_fit(config.shape_label, self.gpu_name)

    def start_up_hours(self, task: Task) -> float:
        if self.setup is None:
            return 0.0
        params = task.config.shape.total_params
        return float(estimate_overheads(params, task.gpus, self.setup.gpu).start_up_hours)

    def training_hours(self, task: Task, tokens: int) -> Estimate | None:
        """With validation and checkpoints, and without start-up."""
        speed = self.speed(task.config, task.gpus)
        if speed is None or self.setup is None:
            return None
        if task.role == "bench":
            hours = (_CPU_BENCH_SECONDS if self.is_cpu else _GPU_BENCH_SECONDS) / SECONDS_PER_HOUR
            return Estimate(hours, hours, hours)
        slowdown = estimate_overheads(
            task.config.shape.total_params, task.gpus, self.setup.gpu
        ).slowdown
        return speed.tokens_per_s.inverted(tokens).scaled(float(slowdown) / SECONDS_PER_HOUR)

    def hours(self, tasks: Sequence[Task]) -> dict[str, Estimate]:
        """By name, for the tasks whose speed is known. A family starts up once."""
        tokens, hours = own_tokens(tasks), {}
        for family in families(tasks):
            for task in family:
                if span := self.training_hours(task, tokens[task.name]):
                    compiles = task is family[0] or task.role == "bench"
                    start = self.start_up_hours(task) if compiles else 0.0
                    hours[task.name] = span.plus(start)
        return hours

    def dollars(self, tasks: Sequence[Task]) -> float:
        """Predicted, on a machine with a price and a known speed."""
        hours = self.hours(tasks)
        return sum(hours[task.name].value * task.gpus for task in tasks) * (self.price or 0)


def summed(estimates: Sequence[Estimate]) -> Estimate:
    """The sum of fully correlated estimates: runs on one machine share most of their error."""
    ends = [(each.value, each.low or each.value, each.high or each.value) for each in estimates]
    return Estimate(*(sum(each[end] for each in ends) for end in range(3)))


def _gpu_name(study: Study, profile: Profile | None, *, dry_run: bool) -> str:
    if named := study.settings.machine.gpu:
        return named
    if study.defaults.runtime.device == CPU:
        return CPU
    remote = study.settings.slurm is not None
    if profile and len(profile.gpus) == 1 and (dry_run or remote):
        return profile.gpus[0]
    if remote:
        raise messages.slurm_gpu_not_named(str(study.path))
    return next(iter(local_gpus().values()), CPU)


def make_machine(study: Study, *, dry_run: bool) -> Machine:
    settings = study.settings.machine
    profile = load_profile(settings.profile) if settings.profile else None
    name = _gpu_name(study, profile, dry_run=dry_run)
    known = [*load_catalogue(settings.gpu_file), *(profile.devices if profile else ())]
    setup = None
    if settings.gpu or match_gpu(name, known):
        setup = make_setup(gpu=name, gpu_file=settings.gpu_file, profile=profile)
        name = setup.gpu.name
        if setup.gpu.family == "tpu":
            raise no_trainer_for_tpus(name)
    machine = Machine(settings=settings, gpu_name=name, profile=profile, setup=setup)
    if study.settings.budget and not machine.price:
        raise messages.study_budget_needs_price(name)
    return machine
