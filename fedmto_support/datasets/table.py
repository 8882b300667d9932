"""A table of labels, with a row for each picture."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..console import few, note
from ..errors import blame, fail
from .base import POOLED, Data
from .files import is_picture, list_files, note_left_out, text
from .pictures import Sample, load_samples
from .pixels import Range

ROLES = ("image", "label", "client", "split")
BLANKS = {"", "na", "n/a", "#n/a", "nan", "null"}  # how tools write a missing label


def clean(cell: str) -> str:
    return text(cell).strip()


def parse_columns(columns: str | None) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in columns.split(",")] if columns else []
    given = {role.strip(): clean(header) for role, _, header in pairs}
    if not given.keys() <= set(ROLES) or not all(given.values()) or len(given) < len(pairs):
        fail(f"--columns {columns} must be like image=file,label=dx, for {', '.join(ROLES)}")
    return given


def read_rows(path: Path, given: dict[str, str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its cell for each role. The header is the first line that has both
    an image and a label, and it shows the separator."""
    with blame(path, "Save it as CSV UTF-8"):
        content = path.read_text("utf-8-sig")
    headers = {role: given.get(role, role).casefold() for role in ROLES}
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(content), delimiter=separator, skipinitialspace=True)
        with blame(path):
            rows = [(reader.line_num, [clean(cell) for cell in row]) for row in reader]
        needed = {headers["image"], headers["label"]}
        tops = [i for i, (_, row) in enumerate(rows[:20]) if needed <= {c.casefold() for c in row}]
        if tops:
            break
    else:
        fail(
            f"{path} has no columns {headers['image']} and {headers['label']}: it begins with "
            f"{content.strip()[:200].partition(chr(10))[0]!r}. Pass --columns image=NAME,label=NAME"
        )

    (top, header), *body = rows[tops[0] :]
    names = [name.casefold() for name in header]
    for role, name in headers.items():
        if names.count(name) > 1 or (role in given and name not in names):
            fail(f"{path} has {names.count(name)} columns called {name}, among {few(header, 12)}")
    if any(any(row) for _, row in rows[: tops[0]]):
        note(f"what stands above line {top} of {path}, its header, is left out")
    if unused := [name for name in header if name and name.casefold() not in headers.values()]:
        note(f"columns left out of {path}: {few(unused, 12)}")
    for line, row in body:
        if any(row[len(header) :]):
            fail(f"{path}, line {line}: it has {len(row)} cells, and the header {len(header)}")
        if any(row):
            cells = dict(zip(names, [*row, *[""] * len(names)], strict=False))
            yield line, {role: cells[name] for role, name in headers.items() if name in cells}


def spelling_key(name: str) -> str:
    """Equal for Cat and "cat.", or 1 and 1.0. Single letters may be classes in both cases."""
    if len(name) > 1:
        name = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name))).rstrip(".")
    if re.fullmatch(r"\d+([.,]0*)?", name):
        return str(int(re.split("[.,]", name)[0]))
    return " ".join(name.split()).casefold() if len(name) > 1 else name


def load_table(path: Path, side: int, columns: str | None, pixel_range: Range | None) -> Data:
    rows, root = list(read_rows(path, parse_columns(columns))), path.parent
    pictures = {root.joinpath(*file): file for file in list_files(root) if is_picture(file)}
    by_path, by_name = defaultdict[str, list[Path]](list), defaultdict[str, list[Path]](list)
    for picture, file in pictures.items():
        for index, name in (by_path, text("/".join(file))), (by_name, text(file[-1])):
            index[name].append(picture)
            index[os.path.splitext(name)[0]].append(picture)

    samples, faults = [], []
    lines, spellings = dict[str, int](), dict[tuple[str, str], tuple[str, int]]()
    for line, row in rows:
        name = os.path.normpath(row["image"].replace("\\", "/")).replace(os.sep, "/")
        found = by_path.get(name) or by_name.get(name) or [root / name]
        fault = ""
        if not row["image"] or not os.path.isfile(found[0]):
            fault = f"there is no picture {row['image']!r} below {root}"
        elif len(found) > 1:
            fault = f"{name} could be {found[0]} or {found[1]}"
        elif (first := lines.setdefault(os.path.abspath(found[0]), line)) != line:
            fault = f"{name} is on line {first} too"
        elif row["label"].casefold() in BLANKS:
            fault = f"the label is empty ({row['label']!r})"
        elif row.get("client") == "":
            fault = "the client is empty"
        elif row.get("split", "train").lower() not in POOLED:
            fault = f"the split {row['split']!r} is not train, val or test"
        for role in sorted(row.keys() & {"label", "client"}):
            other, first = spellings.setdefault((role, spelling_key(row[role])), (row[role], line))
            if other != row[role]:
                fault = fault or f"the {role} {row[role]!r} is spelt {other!r} on line {first}"
        if fault:
            faults.append(f"line {line}: {fault}")
        client, split = row.get("client", ""), row.get("split", "").lower()
        samples.append(Sample(found[0], row["label"], client, split, f"line {line}: "))
    if faults or not samples:
        fail(f"{path}, {few(faults, separator='; ') or 'below its header, has no rows'}")
    unlisted = [file for picture, file in pictures.items() if os.path.abspath(picture) not in lines]
    note_left_out(f"pictures that {path.name} does not name", unlisted)
    return load_samples(path, samples, side, pixel_range)
