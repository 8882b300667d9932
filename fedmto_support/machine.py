"""The device, the threads, and interrupts."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from .console import progress
from .errors import blame

T = TypeVar("T")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def check_device(device: str) -> None:
    with blame(f"--device {device} is not available"):
        torch.ones(1, device=device)


def configure_process() -> None:
    """Every setting that outlasts a run and reaches the rest of the process."""
    torch.set_num_threads(1)  # a step is too small to share: each core takes a client instead
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    if sys.platform == "linux":
        # Make glibc keep freed memory, or every step faults in its gradient's pages anew.
        ctypes.CDLL(None).mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        ctypes.CDLL(None).mallopt(-2, 64 << 20)  # M_TOP_PAD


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


class Workers:
    """Threads that take a client each. Setting `stop` makes a busy one give up at its next step."""

    def __init__(self, count: int, stop: threading.Event) -> None:
        self._count, self._stop = count, stop
        self._pool = self._new_pool()

    def _new_pool(self) -> ThreadPoolExecutor:  # its threads start with its first jobs
        return ThreadPoolExecutor(self._count, initializer=torch.set_num_threads, initargs=(1,))

    def each(
        self, doing: str, job: Callable[..., T], clients: Sequence[Any], *args: Any
    ) -> list[T]:
        """job(client, *args) for each client, in the clients' order."""
        largest_first = sorted(clients, key=lambda client: -client.n)  # so that all end together
        futures = {client: self._pool.submit(job, client, *args) for client in largest_first}
        for done, future in enumerate(as_completed(futures.values()), 1):
            future.result()
            progress(f"{doing} {done}/{len(clients)}")
        return [futures[client].result() for client in clients]

    def close(self) -> None:
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)
        self._stop.clear()
        self._pool = self._new_pool()
