"""Writing files so that a crash or a full disk leaves the old ones or the new, and a cache."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np

from .digests import digest, fingerprint
from .messages import blame

Content = bytes | Callable[[BinaryIO], Any]  # or a function that writes it
ADVICE = "If the disk is full, free some and run this again"


def store(path: Path, content: Content, mode: str = "wb") -> None:
    """Through to the disk."""
    file: Any
    with open(path, mode) as file:
        if isinstance(content, bytes):
            file.write(content)
        else:
            content(file)
        file.flush()
        os.fsync(file.fileno())


def write(files: Mapping[Path, Content]) -> None:
    """All are written under other names first, and then take their places in this order."""
    drafts = {path: path.with_name(f".draft-{path.name}") for path in files}
    try:
        for path, draft in drafts.items():
            with blame(f"cannot write {path}", ADVICE):
                path.parent.mkdir(parents=True, exist_ok=True)
                store(draft, files[path])
        for path, draft in drafts.items():
            with blame(f"cannot write {path}", ADVICE):
                draft.replace(path)
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def append(path: Path, content: bytes) -> None:
    with blame(f"cannot write {path}", ADVICE):
        store(path, content, "ab")


def digest_of_files(paths: Iterable[Path]) -> bytes:
    digests = []
    for path in paths:
        with blame(f"cannot read {path}"):
            digests.append(digest(path.read_bytes()))
    return digest(b"".join(digests))


def cached(data_dir: str, key: Any, compute: Callable[[], Any]) -> dict[str, np.ndarray]:
    """Arrays that are slow to compute, kept under a key of all that they are computed from."""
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
