"""The cores that this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """Within the CPU quota of a container or a job, in cgroup v1 or v2."""
    cores = os.process_cpu_count() or 1
    listing = root / "proc/self/cgroup"
    if not listing.exists():
        return cores
    for line in listing.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = PurePosixPath(name.lstrip("/"))
        for level in group, *group.parents:
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError, ValueError):  # v2 writes "max" for no limit, and v1 writes -1
                text = " ".join((folder / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


CORES = usable_cores()
