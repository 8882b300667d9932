"""Run jobs side by side: one to a core, or several to a GPU."""

import os
import queue
import subprocess
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import IO

import torch

from common import CORES, say

from .jobs import Job, python_path

PER_GPU = 4  # a small step is bound by the host, so one job leaves a GPU idle
Interim = Callable[[set[int]], None] | None


def gpus_for(device: str) -> list[str]:
    """The values of CUDA_VISIBLE_DEVICES that --device allows."""
    if not device.startswith("cuda") or not torch.cuda.is_available():
        return []  # device_count() counts unusable cards too
    every = ",".join(map(str, range(torch.cuda.device_count())))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")
    number = device.partition(":")[2]
    return [gpu for i, gpu in enumerate(gpus) if number in ("", str(i))]


def width_for(jobs: Sequence[Job]) -> int:
    """How many jobs at once fill the cores, or their GPUs."""
    gpus = {gpu for job in jobs for gpu in gpus_for(job.args.device)}
    return max(len(gpus), min(CORES, PER_GPU * len(gpus))) if gpus else CORES


def in_order(jobs: Sequence[Job]) -> list[Job]:
    """Seed by seed, so that a whole table comes early, and in each the longest first."""
    return sorted(jobs, key=lambda job: (job.args.seed, -job.seconds * job.args.rounds))


def execute(words: list[str], log: IO[bytes], env: dict[str, str], stop: threading.Event) -> int:
    """The status of a process that ends when `stop` is set."""
    with subprocess.Popen(words, stdout=log, stderr=log, env=env) as process:
        while not stop.is_set():
            with suppress(subprocess.TimeoutExpired):
                return process.wait(0.2)
        process.terminate()
        return process.wait()


def run_one(job: Job, slots: queue.SimpleQueue[int], stop: threading.Event) -> str:
    """The job's last line if it failed, and else nothing. Its log lies beside its folder."""
    slot = slots.get()
    gpus = gpus_for(job.args.device)
    env = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)] if gpus else "",
        "PYTHONPATH": python_path(),
        "PYTHONIOENCODING": "utf-8",
    }
    device = "cuda" if gpus else job.args.device  # named, so that it cannot fall back to the CPU
    try:
        job.log.parent.mkdir(parents=True, exist_ok=True)
        job.unfinished.touch()
        with open(job.log, "wb") as log:
            status = execute([*job.words, "--device", device], log, env, stop)
        if status == 0:
            job.unfinished.unlink()
            return ""
        if status == -9:
            return "a kill, as when memory runs out: lower JOBS"
        last = job.log.read_text("utf-8", errors="replace").strip().rpartition("\n")[2]
        return f"status {status}, {last}"
    except OSError as error:
        return str(error)
    finally:
        slots.put(slot)


class Runner:
    """It runs `width` jobs at once. A width of 0 fills the machine."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._shown: set[str] = set()

    def list(self, jobs: Sequence[Job]) -> None:
        say("\n".join(job.line for job in in_order(jobs)))

    def run(self, title: str, jobs: Sequence[Job], total: int, interim: Interim = None) -> None:
        """One failure does not stop the others. `interim` gets the seeds left, as each one ends."""
        width = self.width or width_for(jobs)
        minutes = sum(job.seconds * job.args.rounds for job in jobs) / 60 / width
        wait = f"{minutes / 60:.0f} hours" if minutes > 120 else f"{max(1, minutes):.0f} min"
        estimate = f"; about {wait} on as many CPU cores" if minutes else ""
        say(f"{title}: {len(jobs)} of {total} runs to do, {width} at once{estimate}")

        slots = queue.SimpleQueue[int]()
        for slot in range(width):
            slots.put(slot)
        stop = threading.Event()
        pool = ThreadPoolExecutor(width)
        try:
            futures = {pool.submit(run_one, job, slots, stop): job for job in in_order(jobs)}
            for done, future in enumerate(as_completed(futures), 1):
                outcome = f"FAILED with {future.result()}" if future.result() else "finished"
                say(f"{done} done, {len(jobs) - done} left  {futures[future].folder}  {outcome}")
                self.show_notes([futures[future]])
                seed = futures.pop(future).args.seed
                seeds_left = {job.args.seed for job in futures.values()}
                if interim and seeds_left and seed not in seeds_left:
                    interim(seeds_left)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            stop.set()
            pool.shutdown()

    def show_notes(self, jobs: Sequence[Job]) -> None:
        """Each distinct note and warning in these jobs' logs, once."""
        for job in (job for job in jobs if job.log.exists()):
            for line in job.log.read_text("utf-8", errors="replace").splitlines():
                if line.startswith(("note: ", "warning: ")) and line not in self._shown:
                    self._shown.add(line)
                    say(f"{line} (first in {job.folder})")
