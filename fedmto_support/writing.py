"""Writing files so that a crash or a full disk leaves the old ones or the new."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from .errors import blame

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


@contextmanager
def drafted(files: Mapping[Path, Content]) -> Iterator[None]:
    """Write all under other names now, and put them in their places on leaving."""
    drafts = {path: path.with_name(f".draft-{path.name}") for path in files}
    try:
        for path, draft in drafts.items():
            with blame(f"cannot write {path}", ADVICE):
                path.parent.mkdir(parents=True, exist_ok=True)
                store(draft, files[path])
        yield
        for path, draft in drafts.items():
            with blame(f"cannot write {path}", ADVICE):
                draft.replace(path)
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def write(files: Mapping[Path, Content]) -> None:
    with drafted(files):
        pass
