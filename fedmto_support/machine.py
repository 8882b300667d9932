"""The device, the threads, and interrupts."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from .console import progress, warn
from .errors import blame, fail, is_out_of_memory
from .limits import usable_memory

T = TypeVar("T")
MEMORY_ADVICE = "lower --image-size, --clients, --fraction, --workers or --batch-size"


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def check_device(device: str) -> None:
    with blame(f"--device {device} is not available"):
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


@contextmanager
def memory_guard() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            fail(f"memory ran out: {MEMORY_ADVICE}")
        raise


def warn_of_memory(needed: float) -> None:
    """Linux may grant memory that it lacks, and later kill the process without a word."""
    if needed > (usable := usable_memory()):
        warn(
            f"the data and a round's models need {needed / 1e9:.1f} GB, and there are "
            f"{usable / 1e9:.1f}. If the run is killed, {MEMORY_ADVICE}"
        )


class LastWords:
    """A sys.excepthook, for memory that runs out in a script's own lines, where no guard is."""

    def __init__(self, usual: Callable[..., Any]) -> None:
        self.usual = usual

    def __call__(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if is_out_of_memory(error):
            print(f"error: memory ran out: {MEMORY_ADVICE}", file=sys.stderr)
        else:
            self.usual(kind, error, traceback)


def configure_process() -> None:
    """Every setting that outlasts a run and reaches the rest of the process."""
    torch.set_num_threads(1)  # a step is too small to share: each core takes a client instead
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    if not isinstance(sys.excepthook, LastWords):
        sys.excepthook = LastWords(sys.excepthook)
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
        for done, future in enumerate(as_completed(futures.values()), 1):
            future.result()
            progress(f"{doing} {done}/{len(clients)}")
        return [futures[client].result() for client in clients]

    def close(self) -> None:
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)
        while self._threads:  # the pool never learns of a thread whose start Ctrl-C cut short
            self._threads.pop().join()
        self._stop.clear()
        self._pool = self._new_pool()
