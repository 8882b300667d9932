"""The files below a folder."""

import os
import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..messages import blame, note

File = tuple[str, ...]  # the parts of a path below the root
JUNK = {"__MACOSX", "@eaDir", "lost+found"}
SUFFIXES = set(".avif .bmp .gif .heic .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split())
MASK = "(masks?|seg|segmentation|gt)"


class Picture(NamedTuple):
    """A picture file, and what a folder tree or a table says of it."""

    path: Path
    place: str  # where the user's data names it
    label: str
    client: str | None
    split: str
    ids: dict[str, str]  # of its groups


class Listing(NamedTuple):
    pictures: list[Picture]
    groups_are_chosen: bool  # by a flag, and not found by their headers


def shown(file: File) -> str:
    return "/".join(file)


def stem(file: File) -> str:
    return os.path.splitext(file[-1])[0]


def suffix(file: File) -> str:
    return os.path.splitext(file[-1])[1].lower()


def list_files(root: Path) -> list[File]:
    """Each folder is read once: under its own name if it has one here, and else under a link's."""
    files: list[File] = []
    repeated: list[File] = []
    reports: list[File] = []
    seen = set(root.resolve().parents)  # a link to one of these is a loop too
    waiting = deque[File]([()])
    while waiting:
        folder = waiting.popleft()
        path = root.joinpath(*folder)
        if path.resolve() in seen:
            repeated.append(folder)
        elif folder and os.path.isfile(path / "tables.md") and os.path.isdir(path / "tables"):
            reports.append(folder)
        else:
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
    note_files("links to folders that are read already", repeated)
    note_files("folders that hold a report", reports)
    return sorted(files)


def pictures_in(files: Sequence[File]) -> tuple[list[File], list[File]]:
    """The pictures, and apart from them the masks that lie beside theirs, as 7_mask.png does."""
    found = [file for file in files if suffix(file) in SUFFIXES]
    stems = {(file[:-1], stem(file)) for file in found}
    marks = re.compile(rf"[-_. ]{MASK}([-_ ]?\d+)?$|^{MASK}[-_. ]", re.IGNORECASE)
    pictures = []
    masks = []
    for file in found:
        bare, marked = marks.subn("", stem(file))
        if marked and (file[:-1], bare) in stems:
            masks.append(file)
        else:
            pictures.append(file)
    return pictures, masks


def note_files(what: str, files: Sequence[File]) -> None:
    if files:
        one_per_folder = {file[:-1]: shown(file) for file in reversed(files)}
        examples = ", ".join(sorted(one_per_folder.values())[:3])
        note(f"{what} are left out: {len(files):,}, such as {examples}")
