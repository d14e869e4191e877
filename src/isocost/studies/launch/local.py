"""Jobs on this machine: a process for each, or torchrun for one on several devices."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from isocost.errors import InputError
from isocost.studies.launch.jobs import Job, Margins
from isocost.studies.machine import Machine, local_gpus

_WORKER = ("-m", "isocost.studies.launch.worker")


@dataclass(frozen=True)
class _Running:
    process: subprocess.Popen[bytes]
    devices: Sequence[str]


class LocalLauncher:
    on_slurm = False
    poll_seconds = 0.1

    def __init__(self, machine: Machine) -> None:
        self._on_cpu, self._gpu_name = machine.is_cpu, machine.gpu_name
        self._devices = [] if self._on_cpu else list(local_gpus())
        self.at_once = machine.settings.at_once or len(self._devices) or 1
        self.margins = Margins(launch=0.5, saving=2 if self._on_cpu else 60, beat=1)
        self._running: dict[Path, _Running] = {}

    def _free_devices(self) -> list[str]:
        taken = {device for each in self._running.values() for device in each.devices}
        return [device for device in self._devices if device not in taken]

    def admit(self, gpus: int) -> None:
        if not self._on_cpu and gpus > len(self._devices):
            raise InputError(
                f"A run of the study needs {gpus} × {self._gpu_name}, and this machine has "
                f"{len(self._devices)} GPUs. Add a [slurm] table, change gpus_per_run, or see the "
                "plan with --dry-run."
            )

    def has_room(self, gpus: int) -> bool:
        return self._on_cpu or gpus <= len(self._free_devices())

    def start(self, job: Job) -> None:
        gpus = job.order.gpus
        devices = self._free_devices()[:gpus]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(devices)}
        if self._on_cpu and self.at_once * gpus > 1:
            threads = max(1, (os.cpu_count() or 1) // (self.at_once * gpus))
            environment.setdefault("OMP_NUM_THREADS", str(threads))
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}"]
        with (job.folder / "log.txt").open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, *torchrun * (gpus > 1), *_WORKER, str(job.folder)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                # Ctrl-C reaches the launch alone, which then asks each job to save.
                start_new_session=True,
            )
        self._running[job.folder] = _Running(process, devices)

    def alive(self, jobs: Sequence[Job]) -> list[Job]:
        for job in jobs:
            if job.folder in self._running and self._running[job.folder].process.poll() is not None:
                self.stop(job)
                del self._running[job.folder]
        return [job for job in jobs if job.folder in self._running]

    def stop(self, job: Job) -> None:
        if pipe := self._running[job.folder].process.stdin:
            pipe.close()


def is_still_saving(job: Job) -> bool:
    """For a job of this machine whose launch has died."""
    try:
        with FileLock(job.lock_file).acquire(blocking=False):
            return False
    except Timeout:
        return True
