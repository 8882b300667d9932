"""The rows of a table's text, and which of its columns has which role.

A table may hold notes on patients, so no message shows more of a row than the cell at fault.
"""

import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mode

from ..messages import blame, fail, few, note
from .names import clean, names_ids_of

ROLES = ("image", "label", "client", "split", "test", "group")
UNDECODED = re.compile("[\udc80-\udcff]")  # bytes that are not UTF-8
NOT_A_HEADER = re.compile(r"[+-]?[\d.,]+|.*\.\w{3,4}|.*[/\\].*\d.*")  # a number or a file
SEPARATORS = ",;\t|"  # or else spaces
SAVE = "save it as CSV UTF-8"
TOP = 100  # the lines in which the header is looked for
Columns = dict[str, dict[str, int]]  # for each role, its columns by header
Cells = dict[str, dict[str, str]]  # for each role, a row's cells by header


def key(header: str) -> str:
    return " ".join(clean(header).casefold().split())


def parse_columns(columns: str | None) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in columns.split(",")] if columns else []
    given = {key(role): key(header) for role, _, header in pairs}
    if not given.keys() <= set(ROLES) or not all(given.values()) or len(given) < len(pairs):
        fail(f"--columns {columns} must be like image=file,label=dx, for {', '.join(ROLES)}")
    return given


def headers_of(wanted: str, names: list[str]) -> list[str]:
    """label=a+b+c names one-hot columns, unless one column has that whole name."""
    return [wanted] if wanted in names else [key(part) for part in wanted.split("+")]


def cells_of(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [clean(cell) for cell in cells]


def lacking_from(header: list[str], given: dict[str, str]) -> list[str]:
    needed = {"image": "image", "label": "label"}
    needed |= {role: name for role, name in given.items() if name != "none"}
    names = [key(name) for name in header]
    wanted = [name for each in needed.values() for name in headers_of(each, names)]
    return [name for name in wanted if name not in names]


def find_header(path: Path, lines: list[str], given: dict[str, str]) -> tuple[int, str, list[str]]:
    """The first line that has the columns that are needed, its separator, and its cells."""
    lines = lines[:TOP]
    widths = {}  # the usual number of cells, by each separator
    for separator in SEPARATORS:
        widths[separator] = mode(
            [len(cells_of(line, separator)) for line in lines if line.strip()] or [0]
        )
    usual = max(widths, key=widths.__getitem__) if max(widths.values()) > 1 else " "
    for top, line in enumerate(lines):
        for separator in dict.fromkeys([*SEPARATORS, usual]):
            header = cells_of(line, separator)
            if not lacking_from(header, given):
                return top, separator, header

    rows = [cells_of(line, usual) for line in lines]
    whole = [row for row in rows if len(row) >= widths.get(usual, 2) and sum(map(bool, row)) > 1]
    if not whole or not is_header(whole[0]):
        fail(f"{path} does not start with a header: add a header line such as: image,label")
    lacking = lacking_from(whole[0], given)
    if UNDECODED.search("".join(whole[0])) and not "".join(lacking).isascii():
        fail(f"the header of {path} is not UTF-8, so {lacking[0]} cannot be told in it: {SAVE}")
    headers = few([f'"{name}"' for name in whole[0] if name], 20)
    fail(
        f"{path} has no header {' or '.join(lacking)}, among {headers}: "
        'pass --columns "image=NAME,label=NAME"'
    )


def is_header(cells: list[str]) -> bool:
    """A row of data has a number, a file's name or a sentence."""
    return not any(NOT_A_HEADER.fullmatch(cell) or len(cell.split()) > 5 for cell in cells)


def assign(path: Path, header: list[str], given: dict[str, str]) -> Columns:
    names = [key(name) for name in header]
    taken = {name for each in given.values() for name in headers_of(each, names)}
    columns: Columns = {}
    for role in ROLES:
        if role in given:
            wanted = headers_of(given[role], names) if given[role] != "none" else []
        elif role == "test" and "split" in columns:
            continue
        else:
            known = [role, *filter(names_ids_of, names)] if role == "group" else [role]
            wanted = [name for name in known if name in names and name not in taken]
        for name in wanted:
            if names.count(name) > 1:
                fail(f"{path} has {names.count(name)} columns called {name}: rename all but one")
            columns.setdefault(role, {})[header[names.index(name)]] = names.index(name)
        too_many = len(wanted) > 1 and role not in ("label", "group")
        if too_many or (role == "image" and not wanted):
            fail(f"--columns must give {role} one column of {path}")
    if "label" not in columns or {"split", "test"} <= columns.keys():
        fail(f"--columns must give {path} a label, and a split or a test column but not both")
    used = {i for indices in columns.values() for i in indices.values()}
    if unused := [name for i, name in enumerate(header) if name and i not in used]:
        note(f"columns left out of {path}: {few(unused, 12)}")
    return columns


def read_rows(
    path: Path, given: dict[str, str], is_picture: Callable[[str], bool]
) -> Iterator[tuple[int, Cells]]:
    """Each row's line, and its cells."""
    with blame(path):
        content = path.read_text("utf-8-sig", errors="surrogateescape")
    if content[:20].count("\0") > 1 or content.startswith(("\udcff\udcfe", "\udcfe\udcff")):
        fail(f"{path} is UTF-16, or not text at all: {SAVE}, or arrays with numpy.savez")
    lines = [line + "\n" for line in content.rstrip().split("\n")]
    top, separator, header = find_header(path, lines, given)
    if "".join(lines[:top]).strip(f"{separator} \n"):
        note(f"what stands above line {top + 1} of {path}, its header, is left out")
    columns = assign(path, header, given)
    [image] = columns["image"].values()

    def names_a_picture(line: str) -> bool:
        cells = line.split(separator)
        return len(cells) > max(1, image) and is_picture(cells[image])

    end = top + 1  # the lines read so far
    reader = csv.reader(lines[end:], delimiter=separator, skipinitialspace=True)
    while True:
        line = end + 1
        with blame(f"{path}, line {line}", "Does it open a quote that never closes?"):
            row = next(reader, None)
        if row is None:
            return
        end = top + 1 + reader.line_num
        row += [""] * (len(header) - len(row))
        read = "".join(row[i] for indices in columns.values() for i in indices.values())
        if "\n" in read.rstrip() or any(map(names_a_picture, lines[line:end])):
            fail(f"{path}, line {line}: a quote there swallows the rows down to line {end}")
        if UNDECODED.search(read):
            fail(f"{path}, line {line}: it is not UTF-8 in a column that is read: {SAVE}")
        if any(map(str.strip, row[len(header) :])):
            fail(f"{path}, line {line}: it has {len(row)} cells, and the header {len(header)}")
        if any(map(str.strip, row)):
            cells = {}
            for role, indices in columns.items():
                cells[role] = {name: clean(row[i]) for name, i in indices.items()}
            yield line, cells
