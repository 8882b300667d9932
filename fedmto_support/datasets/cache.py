"""Arrays that are slow to compute, kept under --data-dir by what they were computed from."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from ..errors import blame
from ..records import fingerprint
from ..writing import write


def cached(data_dir: str, key: Any, compute: Callable[[], Any]) -> dict[str, np.ndarray]:
    path = Path(data_dir, "features", f"{fingerprint(repr(key).encode())}.npz").expanduser()
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # without locks, runs may repeat the work
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(path.with_suffix(".lock")))
        if not path.exists():
            arrays = compute()
            write({path: lambda file: np.savez(file, **arrays)})
    with blame(path, "Delete it, and it is made again"), np.load(path) as file:
        return dict(file)
