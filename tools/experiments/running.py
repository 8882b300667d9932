"""Run jobs side by side: one to a core, or several to a GPU."""

import os
import queue
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

from fedmto_support.console import say
from fedmto_support.machine import CORES

from .checks import Checker
from .jobs import Job, python_path

PER_GPU = 4  # a small step is bound by the host, so one job leaves a GPU idle


def slots(width: int, on_gpu: bool) -> list[str]:
    """A value of CUDA_VISIBLE_DEVICES for each job that runs at once. A width of 0 fills them."""
    if not on_gpu or not torch.cuda.is_available():  # device_count() counts unusable cards too
        return [""] * (width or CORES)
    count = torch.cuda.device_count()
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return [gpus[i % count] for i in range(width or max(count, min(CORES, PER_GPU * count)))]


def longest_first(jobs: Sequence[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: -job.seconds * job.args.rounds)


def run_one(job: Job, free: "queue.SimpleQueue[str]") -> str:
    """The job's last line if it failed, and else nothing. Its log lies beside its folder."""
    device = free.get()
    env = {"CUDA_VISIBLE_DEVICES": device, "PYTHONPATH": python_path(), "PYTHONIOENCODING": "utf-8"}
    words = [*job.words, "--device", job.args.device]  # so that it cannot fall back to the CPU
    try:
        job.log.parent.mkdir(parents=True, exist_ok=True)
        with open(job.log, "wb") as file:
            status = subprocess.call(words, stdout=file, stderr=file, env=os.environ | env)
        if status == -9:
            return "a kill, as when memory runs out: lower JOBS"
        last = job.log.read_text("utf-8", errors="replace").strip().rpartition("\n")[2]
        return f"status {status}, {last}" if status else ""
    except OSError as error:
        return str(error)
    finally:
        free.put(device)


class Runner:
    def __init__(self, checker: Checker, width: int) -> None:
        self.checker, self.width, self._shown = checker, width, set[str]()

    def list(self, jobs: Sequence[Job]) -> None:
        say("\n".join(job.line for job in longest_first(jobs)))

    def run(self, title: str, jobs: Sequence[Job], total: int) -> None:
        """One failure does not stop the others."""
        devices = slots(self.width, any(job.args.device.startswith("cuda") for job in jobs))
        minutes = sum(job.seconds * job.args.rounds for job in jobs) / 60 / len(devices)
        wait = f"{minutes / 60:.0f} hours" if minutes > 120 else f"{max(1, minutes):.0f} min"
        estimate = f"; about {wait} on as many CPU cores" if minutes else ""
        say(f"{title}: {len(jobs)} of {total} runs to do, {len(devices)} at once{estimate}")
        free, pool = queue.SimpleQueue[str](), ThreadPoolExecutor(len(devices))
        for device in devices:
            free.put(device)
        futures = {pool.submit(run_one, job, free): job for job in longest_first(jobs)}
        try:
            for done, future in enumerate(as_completed(futures), 1):
                outcome = f"FAILED with {future.result()}" if future.result() else "finished"
                say(f"{done} done, {len(jobs) - done} left  {futures[future].folder}  {outcome}")
                self.show_notes([futures[future]])
        finally:
            pool.shutdown(cancel_futures=True)

    def show_notes(self, jobs: Sequence[Job]) -> None:
        """Each distinct note and warning in these jobs' logs, once."""
        for job in (job for job in jobs if job.log.exists()):
            for line in job.log.read_text("utf-8", errors="replace").splitlines():
                if line.startswith(("note: ", "warning: ")) and line not in self._shown:
                    self._shown.add(line)
                    say(f"{line} (first in {job.folder})")
