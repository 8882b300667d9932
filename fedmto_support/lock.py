"""One writer to a run folder."""

import errno
import os
import socket
import sqlite3
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from .console import note
from .errors import blame, fail

HEARTBEAT = 10  # seconds between an owner's signs of life
SILENCE = 120  # seconds without one, after which another machine takes the owner for dead


def locked(folder: Path) -> AbstractContextManager[Any]:
    """SQLite's is the standard library's one portable file lock, and it dies with its process."""
    with blame(f"--out {folder} cannot be written"):
        folder.mkdir(parents=True, exist_ok=True)
        if not has_locks(folder):
            return owned(folder)
        lock = sqlite3.connect(folder / ".lock", timeout=0, check_same_thread=False)
    with blame(f"--out {folder} is in use by another run, or cannot be written"):
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    return closing(lock)


def has_locks(folder: Path) -> bool:
    """Lustre and NFS may be mounted without, and SQLite does not tell that from a lock in use."""
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(dir=folder, prefix=".probe") as probe:
            try:
                fcntl.lockf(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


def is_alive(owner: Path) -> bool:
    host, _, process = owner.read_text().partition(" ")
    if host == socket.gethostname() and process:
        try:
            os.kill(int(process), 0)  # signal 0 only asks whether it exists
        except ProcessLookupError:
            return False
        except PermissionError:  # it is another user's
            pass
    return time.time() - owner.stat().st_mtime < SILENCE


@contextmanager
def owned(folder: Path) -> Iterator[None]:
    """In place of a lock: a file that names the writer, who keeps touching it."""
    owner, ended = folder / ".owner", threading.Event()
    with blame(f"--out {folder} is in use by another run, or cannot be written"):
        if owner.exists():
            if is_alive(owner):
                fail(
                    f"--out {folder} is in use by another run, {owner.read_text()}: "
                    f"if that was killed, try again in {SILENCE} seconds"
                )
            owner.unlink()
        with open(owner, "x") as file:
            file.write(f"{socket.gethostname()} {os.getpid()}")
    note(f"this file system has no locks, so {owner} marks the folder as in use")

    def beat() -> None:
        while not ended.wait(HEARTBEAT):
            with suppress(OSError):
                os.utime(owner)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        owner.unlink(missing_ok=True)
