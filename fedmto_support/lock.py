"""One writer to a run folder."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from .errors import blame


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """SQLite's is the standard library's one portable file lock, and it dies with its process."""
    with blame(f"--out {folder} is in use by another run, or cannot be written"):
        folder.mkdir(parents=True, exist_ok=True)
        lock = sqlite3.connect(folder / ".lock", timeout=0)
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    with closing(lock):
        yield
