"""The device, the threads, and interrupts."""

import math
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import torch

from .console import Progress, note
from .errors import blame, fail, memory_guard

T = TypeVar("T")
BUILDS = "pip's torch needs NVIDIA's driver 580 or later, and on Windows has no CUDA"
BUILDS += ": pytorch.org has other builds"


def usable_cores(root: Path = Path("/")) -> int:
    """Within the CPU quota of a container or a job, in cgroup v1 or v2."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = PurePosixPath(name.lstrip("/"))
        for level in group, *group.parents:
            with suppress(OSError, ValueError):  # v2 writes "max" for no limit, and v1 writes -1
                folder = root / "sys/fs/cgroup" / controllers / level
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


CORES = usable_cores()


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def prepare(device: str, chosen: bool) -> None:
    """Check the device, and make every setting that reaches the rest of the process."""
    if not chosen and not torch.cuda.is_available() and shutil.which("nvidia-smi"):
        note(f"this machine has NVIDIA's driver, but torch finds no GPU that it can use. {BUILDS}")
    with blame(f"--device {device} is not available", BUILDS if "cuda" in device else ""):
        try:
            torch.ones(1, device=device).cpu()
        except RuntimeError as error:
            if "no kernel image" not in str(error):
                raise
            fail(
                f"this build of torch, {torch.__version__}, has no kernels for --device {device}: "
                "pass --device cpu, or install a build for the card from pytorch.org, which for a "
                "V100, P100 or GTX 10xx is the one for CUDA 12.6"
            )
    torch.set_num_threads(1)  # a step is too small to share: each core takes a client instead
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.deterministic = True


def send(array: Any, device: torch.device) -> torch.Tensor:
    """A copy on the device, for which CUDA's queue need not run empty."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def pieces(x: torch.Tensor) -> Sequence[torch.Tensor]:
    """Of a size that fits a CPU's cache, or whose activations fit a small GPU."""
    return x.split(64 if x.is_cpu else max(1, 2**24 // x[:1].nbytes))


@contextmanager
def on_interrupt(message: str) -> Iterator[None]:
    """Make Ctrl-C end with this line and no traceback, wherever the script is."""
    if threading.current_thread() is not threading.main_thread():  # which alone may set a handler
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: sys.exit(message))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def enlist(threads: list[threading.Thread]) -> None:
    """A worker's first act."""
    torch.set_num_threads(1)
    threads.append(threading.current_thread())


class Workers:
    """Threads that take a client each. Setting `stop` makes a busy one give up at its next step."""

    def __init__(self, count: int, stop: threading.Event) -> None:
        self._count, self._stop = count, stop
        self._threads: list[threading.Thread] = []
        self._pool = self._new_pool()

    def _new_pool(self) -> ThreadPoolExecutor:  # its threads start with its first jobs
        return ThreadPoolExecutor(self._count, initializer=enlist, initargs=(self._threads,))

    @memory_guard()
    def each(
        self, doing: str, job: Callable[..., T], clients: Sequence[Any], *args: Any
    ) -> list[T]:
        """job(client, *args) for each client, in the clients' order."""
        largest_first = sorted(clients, key=lambda client: -client.n)  # so that all end together
        futures = {client: self._pool.submit(job, client, *args) for client in largest_first}
        progress = Progress(doing, len(clients), logged=False)
        for done, future in enumerate(as_completed(futures.values()), 1):
            future.result()
            progress.show(done)
        return [futures[client].result() for client in clients]

    def close(self) -> None:
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)
        while self._threads:  # the pool never learns of a thread whose start Ctrl-C cut short
            self._threads.pop().join()
        self._stop.clear()
        self._pool = self._new_pool()
