"""How many cores and how much memory this process may use, inside a container or a job too."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's control groups and of all above them, in cgroup v1 and v2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = PurePosixPath(name.lstrip("/"))
                for level in group, *group.parents:
                    yield root / "sys/fs/cgroup" / controllers / level


def numbers(folder: Path, *names: str) -> list[int]:
    """What these files hold, or nothing where they are absent or set no limit."""
    with suppress(OSError, ValueError):  # v2 writes "max" for no limit, and v1 writes -1
        values = [int(word) for name in names for word in (folder / name).read_text().split()]
        if min(values) > 0:
            return values
    return []


def usable_cores(root: Path = Path("/")) -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for group in groups("cpu", root):
        quota = numbers(group, "cpu.max") or numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if quota:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def usable_memory(root: Path = Path("/")) -> float:
    """In bytes, and infinite where the system does not say."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for group in groups("memory", root):
        limits += numbers(group, "memory.max") + numbers(group, "memory.limit_in_bytes")
    return min(limits)


CORES = usable_cores()
