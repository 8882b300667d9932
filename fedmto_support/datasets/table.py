"""A table of labels, with a row for each picture."""

import os
from argparse import Namespace
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..console import few
from ..errors import Refusal, fail
from .base import SPLITS, Data
from .files import JUNK, SUFFIXES, File, list_files, note_files, shown, suffix
from .names import clean, spelling_key
from .pictures import Sample, load_samples
from .rows import read_rows

TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}
Index = dict[str, list[Path]]


def indexed(root: Path, files: list[File]) -> Index:
    """Pictures by their path below root, and failing that by name; with and without the suffix."""
    by_path, by_name = defaultdict[str, list[Path]](list), defaultdict[str, list[Path]](list)
    for file in files:
        path = root.joinpath(*file)
        for index, name in (by_path, clean(shown(file))), (by_name, clean(file[-1])):
            index[name].append(path)
            index[os.path.splitext(name)[0]].append(path)
    return {**by_name, **by_path}


class Finder:
    """Pictures below the table's folder, or if that has none, in the folders beside it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = [file for file in list_files(root) if suffix(file) in SUFFIXES]
        self.below = indexed(root, self.files)

    @cached_property
    def beside(self) -> Index:
        parent, files = self.root.resolve().parent, list[File]()
        for folder in sorted(parent.glob("[!.]*/")) if parent.parent != parent else []:
            if folder.name not in JUNK and folder != self.root.resolve():
                with suppress(Refusal):  # what cannot be listed there need not be this user's
                    files += [(folder.name, *file) for file in list_files(folder)]
        return indexed(parent, [file for file in files if suffix(file) in SUFFIXES])

    def find(self, cell: str, look_beside: bool = False) -> list[Path]:
        name = os.path.normpath(clean(cell).strip('"').replace("\\", "/")).replace(os.sep, "/")
        if name not in self.below and os.path.isfile(self.root / name):
            return [self.root / name]
        return self.below.get(name) or (self.beside.get(name, []) if look_beside else [])


def label_of(cells: dict[str, str]) -> str:
    """One column's cell, or the header of the one-hot column that is set."""
    if len(cells) == 1:
        return "".join(cells.values())
    ticked = [header for header, cell in cells.items() if truth(header, cell)]
    if len(ticked) > 1:
        raise ValueError(f"it has several labels for one picture, {' and '.join(ticked)}")
    return "".join(ticked)


def truth(header: str, cell: str) -> bool:
    if spelling_key(cell) not in TRUTH:
        raise ValueError(f"the column {header} takes 1 or 0, true or false, and not {cell!r}")
    return TRUTH[spelling_key(cell)]


def split_of(row: dict[str, dict[str, str]]) -> str:
    for header, cell in row.get("test", {}).items():
        return "test" if truth(f"{header} (--columns test=none leaves it out)", cell) else "train"
    for cell in row.get("split", {}).values():
        if cell.lower() not in SPLITS:
            raise ValueError(f"the split {cell!r} is not train, val or test")
        return cell.lower()
    return ""


def load_table(path: Path, args: Namespace) -> Data:
    finder, samples, faults, lines = Finder(path.parent), [], [], dict[str, int]()
    rows = list(
        read_rows(path, args.columns, lambda cell: bool(finder.find(cell, not finder.files)))
    )
    beside = not any(finder.find("".join(row["image"].values())) for _, row in rows)
    for line, row in rows:
        [image], client = row["image"].values(), next(iter(row.get("client", {}).values()), None)
        found = finder.find(image, beside) if image else []
        try:
            if label := label_of(row["label"]):
                if not found:
                    raise ValueError(f"there is no picture {image!r} below or beside {path.parent}")
                if len(found) > 1:
                    raise ValueError(f"{image} could be {found[0]} or {found[1]}")
                if (first := lines.setdefault(os.path.abspath(found[0]), line)) != line:
                    raise ValueError(f"{image} is on line {first} too, and can have only one label")
            names = label, client, split_of(row) if label else ""
            place = f"{path.name}, line {line}"
            samples.append(Sample(found[0] if found else path, place, *names, row.get("group", {})))
        except ValueError as fault:
            faults.append(f"line {line}: {fault}")
    if faults or not samples:
        fail(f"{path}, {few(faults, separator='; ') or 'below its header, has no rows'}")
    named = {os.path.abspath(sample.path) for sample in samples}
    others = [f for f in finder.files if os.path.abspath(finder.root.joinpath(*f)) not in named]
    note_files(f"pictures that {path.name} does not name", others)
    return load_samples(path, samples, args)
