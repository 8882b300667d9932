"""The files below a folder."""

import os
import unicodedata
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from ..console import few, note
from ..errors import blame
from .pictures import SUFFIXES

File = tuple[str, ...]  # the parts of a path below the root
JUNK = {"__MACOSX", "@eaDir"}


def text(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters


def shown(file: File) -> str:
    return "/".join(file)


def suffix(file: File) -> str:
    return os.path.splitext(file[-1])[1].lower()


def is_picture(file: File) -> bool:
    return suffix(file) in SUFFIXES


def list_files(root: Path) -> list[File]:
    """Each folder is read once: under its own name if it has one here, and else under a link's."""
    files, repeated = list[File](), list[File]()
    seen = set(root.resolve().parents)  # a link to one of these is a loop too
    waiting = deque[File]([()])
    while waiting:
        folder = waiting.popleft()
        path = root.joinpath(*folder)
        if path.resolve() in seen:
            repeated.append(folder)
            continue
        seen.add(path.resolve())
        with blame(f"cannot list {path}"), os.scandir(path) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name.startswith(".") or entry.name in JUNK:
                    continue
                if not os.path.isdir(entry):
                    files.append((*folder, entry.name))
                elif entry.is_symlink():
                    waiting.append((*folder, entry.name))
                else:
                    waiting.appendleft((*folder, entry.name))
    note_left_out("links to folders that are read already", repeated)
    return sorted(files)


def note_left_out(what: str, files: Sequence[File]) -> None:
    if files:
        one_per_folder = {file[:-1]: shown(file) for file in reversed(files)}
        examples = few(sorted(one_per_folder.values()), 3, counted=False)
        note(f"{what} are left out: {len(files):,}, such as {examples}")
