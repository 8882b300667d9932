"""Run jobs side by side, one to a core or GPU."""

import os
import queue
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

import common
from fedmto_support.console import say

from .jobs import Job, python_path


def devices() -> list[str]:
    """A value of CUDA_VISIBLE_DEVICES for each GPU, or an empty one for each core."""
    if not torch.cuda.is_available():  # device_count() also counts cards that torch cannot use
        return [""] * common.CORES
    gpus = torch.cuda.device_count()
    every = ",".join(map(str, range(gpus)))
    return os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")[:gpus]


def slots(width: int, on_cpu: bool = False) -> list[str]:
    """The device of each job that runs at once. A width of 0 is one for each device."""
    each = [""] * common.CORES if on_cpu else devices()
    return [each[i % len(each)] for i in range(width or len(each))]


def run_one(job: Job, free: "queue.SimpleQueue[str]") -> str:
    """The job's last line if it failed, and else nothing. Its log lies beside its folder."""
    device, log = free.get(), Path(f"{job.folder}.log")
    env = {"CUDA_VISIBLE_DEVICES": device, "PYTHONPATH": python_path(), "PYTHONIOENCODING": "utf-8"}
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with open(log, "wb") as file:
            status = subprocess.call(job.words, stdout=file, stderr=file, env=os.environ | env)
        if status == -9:
            return "a kill, as when memory runs out: lower JOBS"
        last = log.read_text("utf-8", errors="replace").strip().rpartition("\n")[2]
        return f"status {status}, {last}" if status else ""
    except OSError as error:
        return str(error)
    finally:
        free.put(device)


def announce(title: str, todo: int, total: int, width: int, core_seconds: float) -> None:
    minutes = core_seconds / 60 / width
    wait = f"{minutes / 60:.0f} hours" if minutes > 120 else f"{max(1, minutes):.0f} min"
    estimate = f"; about {wait} on a CPU" if core_seconds else ""
    say(f"{title}: {todo} of {total} runs to do, {width} at once{estimate}")


def run_all(jobs: Sequence[Job], devices: list[str]) -> list[Job]:
    """It returns those that failed. One failure does not stop the others."""
    free, pool, failed = queue.SimpleQueue[str](), ThreadPoolExecutor(len(devices)), []
    for device in devices:
        free.put(device)
    futures = {pool.submit(run_one, job, free): job for job in jobs}
    try:
        for done, future in enumerate(as_completed(futures), 1):
            outcome = "finished"
            if future.result():
                outcome = f"FAILED with {future.result()}"
                failed.append(futures[future])
            say(f"{done} done, {len(jobs) - done} left  {futures[future].folder}  {outcome}")
    finally:
        pool.shutdown(cancel_futures=True)
    return failed
