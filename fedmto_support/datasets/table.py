"""A table of labels, with a row for each picture."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..messages import InputError, fail, few, note
from .files import (
    JUNK,
    SUFFIXES,
    File,
    Listing,
    Picture,
    list_files,
    note_files,
    shown,
    stem,
    suffix,
)
from .labels import ask_about_empty_labels, relabelled
from .names import SPLITS, clean, spelling_key
from .rows import Cells, parse_columns, read_rows

TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}
Index = dict[str, list[Path]]


def indexed(root: Path, files: list[File]) -> Index:
    """Pictures by their path below root, or else their name, or else their number."""
    by_path: Index = defaultdict(list)
    by_name: Index = defaultdict(list)
    by_number = defaultdict(list)
    for file in files:
        path = root.joinpath(*file)
        for index, name in (by_path, clean(shown(file))), (by_name, clean(file[-1])):
            index[name].append(path)
            index[os.path.splitext(name)[0]].append(path)
        if stem(file).isdecimal():  # a spreadsheet drops the zeros of 001
            by_number[spelling_key(stem(file))].append(path)
    return {**by_number, **by_name, **by_path}


class Finder:
    """Pictures below the table's folder, or if that has none, in the folders beside it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = [file for file in list_files(root) if suffix(file) in SUFFIXES]
        self.below = indexed(root, self.files)
        parts = root.resolve().parts
        self.prefixes = ["/".join(parts[i:]) + "/" for i in range(1, len(parts))]

    @cached_property
    def beside(self) -> Index:
        parent = self.root.resolve().parent
        files: list[File] = []
        for folder in sorted(parent.glob("[!.]*/")) if parent.parent != parent else []:
            if folder.name not in JUNK and folder != self.root.resolve():
                with suppress(InputError):  # what cannot be listed there need not be this user's
                    files += [(folder.name, *file) for file in list_files(folder)]
        return indexed(parent, [file for file in files if suffix(file) in SUFFIXES])

    def find(self, cell: str, look_beside: bool = False) -> list[Path]:
        name = os.path.normpath(clean(cell).strip('"').replace("\\", "/")).replace(os.sep, "/")
        if name in self.below:
            return self.below[name]
        if os.path.isfile(self.root / name):
            return [self.root / name]
        others = [name.removeprefix(prefix) for prefix in self.prefixes]  # the table's own folder
        for other in [*others, spelling_key(name) if name[0].isdecimal() else name]:
            if other in self.below:
                return self.below[other]
        return self.beside.get(name, []) if look_beside else []


def cell_of(row: Cells, role: str) -> str:
    return "".join(row.get(role, {}).values())


def truth(header: str, cell: str) -> bool:
    if spelling_key(cell) not in TRUTH:
        raise ValueError(f"the column {header} takes 1 or 0, true or false, and not {cell!r}")
    return TRUTH[spelling_key(cell)]


def label_of(row: Cells) -> str:
    """One column's cell, or the header of the one-hot column that is set."""
    if len(row["label"]) == 1:
        return cell_of(row, "label")
    ticked = [header for header, cell in row["label"].items() if truth(header, cell)]
    if len(ticked) > 1:
        raise ValueError(f"it has several labels for one picture, {' and '.join(ticked)}")
    return "".join(ticked)


def split_of(row: Cells) -> str:
    for header, cell in row.get("test", {}).items():
        return "test" if truth(f"{header} (--columns test=none leaves it out)", cell) else "train"
    split = cell_of(row, "split")
    if "split" in row and split.lower() not in SPLITS:
        raise ValueError(f"the split {split!r} is not train, val or test")
    return split.lower()


def each_row(path: Path, lines: list[int], read: Callable[[int], str]) -> list[str]:
    """read(i) for each row. All faults are found before any is reported."""
    values = []
    faults = []
    for i, line in enumerate(lines):
        try:
            values.append(read(i))
        except ValueError as fault:
            faults.append(f"line {line}: {fault}")
    if faults:
        fail(f"{path}, {few(faults, separator='; ')}")
    return values


def find_pictures(path: Path, columns: str | None, labels_flag: str | None) -> Listing:
    finder = Finder(path.parent)
    given = parse_columns(columns)
    numbered = dict(read_rows(path, given, lambda cell: bool(finder.find(cell, not finder.files))))
    if not numbered:
        fail(f"{path} has no rows below its header")
    lines = list(numbered)
    rows = list(numbered.values())
    places = [f"{path.name}, line {line}" for line in lines]

    written = each_row(path, lines, lambda i: label_of(rows[i]))
    labels = relabelled(written, labels_flag)
    splits = each_row(path, lines, lambda i: split_of(rows[i]) if labels[i] else "")
    is_ticks = all(spelling_key(label) in [*TRUTH, "-1"] for label in set(written))
    if is_ticks or len(rows[0]["label"]) > 1:
        named_splits = [lenient_split_of(row) for row in rows]
        ask_about_empty_labels(written, named_splits, labels_flag, places.__getitem__)

    paths = locate(path, finder, lines, [cell_of(row, "image") for row in rows], labels)
    pictures = []
    for row, file, place, label, split in zip(rows, paths, places, labels, splits, strict=True):
        client = cell_of(row, "client") if "client" in row else None
        pictures.append(Picture(Path(file), place, label, client, split, row.get("group", {})))

    named = {os.path.abspath(file) for file in paths}
    others = [f for f in finder.files if os.path.abspath(finder.root.joinpath(*f)) not in named]
    note_files(f"pictures that {path.name} does not name", others)
    return Listing(without_repeats(pictures), groups_are_chosen="group" in given)


def lenient_split_of(row: Cells) -> str:
    """A row without a label need not have a split."""
    with suppress(ValueError):
        return split_of(row)
    return ""


def locate(
    table: Path, finder: Finder, lines: list[int], images: list[str], labels: list[str]
) -> list[str]:
    """Each row's file. One without a label needs none."""
    look_beside = not any(finder.find(image) for image in images if image)
    found = [finder.find(image, look_beside) if image else [] for image in images]
    missing = [i for i, files in enumerate(found) if labels[i] and not files]
    if missing:
        which = few([f"{images[i]!r} (line {lines[i]})" for i in missing], 10)
        fail(
            f"{len(missing):,} of the {len(images):,} pictures in {table} are not below or beside "
            f"its folder: {which}. Put them there, or delete those rows to go on without them"
        )

    def only_file(i: int) -> str:
        if labels[i] and len(found[i]) > 1:
            raise ValueError(f"{images[i]} could be {found[i][0]} or {found[i][1]}")
        return str(found[i][0]) if found[i] else ""

    return each_row(table, lines, only_file)


def without_repeats(pictures: list[Picture]) -> list[Picture]:
    """A table of boxes or findings has several rows for one picture, which must agree."""
    first: dict[str, Picture] = {}
    kept = []
    for picture in pictures:
        twin = (
            first.setdefault(os.path.abspath(picture.path), picture) if picture.label else picture
        )
        if twin is picture:
            kept.append(picture)
        elif twin._replace(path=picture.path, place=picture.place) != picture:
            fail(
                f"{picture.place}: {picture.path.name} is in {twin.place} too, with another label, "
                "client, split or group: keep one of them"
            )
    if len(kept) < len(pictures):
        note(f"rows that repeat an earlier one are left out: {len(pictures) - len(kept):,}")
    return kept
