"""The rows of a table's text, and which of its columns has which role."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ..console import few, note
from ..errors import blame, fail
from .names import clean

ROLES = ("image", "label", "client", "split", "test", "group")
GROUP = re.compile(r"(id[\W_]*)?(patient|subject|lesion|case|study|slide)([\W_]*id)?")
UNDECODED = re.compile("[\udc80-\udcff]")  # bytes that are not UTF-8
SAVE = "save it as CSV UTF-8"
TOP = 100  # the lines in which the header is looked for
Columns = dict[str, dict[str, int]]  # for each role, its columns by header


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


def find_header(path: Path, lines: list[str], given: dict[str, str]) -> tuple[int, str, list[str]]:
    """The line and the separator that show most of the columns that are needed, and its cells."""
    needed = {"image": "image", "label": "label"} | {r: h for r, h in given.items() if h != "none"}
    tried = []
    for top, line in enumerate(lines[:TOP]):
        for separator in ",;\t| ":
            with suppress(csv.Error):
                header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                names = [key(name) for name in header]
                wanted = [name for each in needed.values() for name in headers_of(each, names)]
                lacking = [name for name in wanted if name not in names]
                if not lacking:
                    return top, separator, [clean(name) for name in header]
                rank = len(lacking) - len(wanted), separator == " ", -len(header), top
                tried.append((rank, lacking, line.strip()))
    _, lacking, line = min(tried)
    advice = "pass --columns image=NAME,label=NAME, or add a header line such as: image,label"
    if UNDECODED.search(line) and not "".join(lacking).isascii():
        fail(f"the header of {path} is not UTF-8, so {lacking[0]} cannot be told in it: {SAVE}")
    fail(f"{path} has no header {' or '.join(lacking)}, in {line[:200]!r}: {advice}")


def assign(path: Path, header: list[str], given: dict[str, str]) -> Columns:
    names, columns = [key(name) for name in header], Columns()
    taken = {name for each in given.values() for name in headers_of(each, names)}
    for role in ROLES:
        if role in given:
            own = headers_of(given[role], names) if given[role] != "none" else []
        else:
            plain = [name for name in names if role == "group" and GROUP.fullmatch(name)]
            own = [name for name in [role, *plain] if name in names and name not in taken]
        if role == "test" and "split" in columns and role not in given:
            continue
        for name in own:
            if names.count(name) > 1:
                fail(f"{path} has {names.count(name)} columns called {name}: rename all but one")
            columns.setdefault(role, {})[header[names.index(name)]] = names.index(name)
        if role != "group" and len(own) != 1 and (role == "image" or (role != "label" and own)):
            fail(f"--columns must give {role} one column of {path}")
    if "label" not in columns or {"split", "test"} <= columns.keys():
        fail(f"--columns must give {path} a label, and a split or a test column but not both")
    used = {i for own in columns.values() for i in own.values()}
    if unused := [name for i, name in enumerate(header) if name and i not in used]:
        note(f"columns left out of {path}: {few(unused, 12)}")
    return columns


def read_rows(
    path: Path, flag: str | None, is_picture: Callable[[str], bool]
) -> Iterator[tuple[int, dict[str, dict[str, str]]]]:
    """Each row's line, and for each role its cells by header."""
    with blame(path):
        content = path.read_text("utf-8-sig", errors="surrogateescape")
    if content[:20].count("\0") > 1 or content.startswith(("\udcff\udcfe", "\udcfe\udcff")):
        fail(f"{path} is UTF-16, or not text at all: {SAVE}, or arrays with numpy.savez")
    lines, given = [line + "\n" for line in content.rstrip().split("\n")], parse_columns(flag)
    top, separator, header = find_header(path, lines, given)
    if "".join(lines[:top]).strip(f"{separator} \n"):
        note(f"what stands above line {top + 1} of {path}, its header, is left out")
    columns, end = assign(path, header, given), top + 1
    [image] = columns["image"].values()
    reader = csv.reader(lines[end:], delimiter=separator, skipinitialspace=True)
    while True:
        with blame(f"{path}, line {end + 1}", "Does it open a quote that never closes?"):
            row = next(reader, None)
        if row is None:
            return
        line, end = end + 1, top + 1 + reader.line_num
        row += [""] * (len(header) - len(row))
        cells = {role: {h: row[i] for h, i in own.items()} for role, own in columns.items()}
        read = "".join(cell for own in cells.values() for cell in own.values())
        inside = (inner.split(separator) for inner in lines[line:end])
        if "\n" in read.rstrip() or any(
            len(c) > max(1, image) and is_picture(c[image]) for c in inside
        ):
            fail(f"{path}, line {line}: a quote there swallows the rows down to line {end}")
        if UNDECODED.search(read):
            fail(f"{path}, line {line}: it is not UTF-8 in a column that is read: {SAVE}")
        if any(map(str.strip, row[len(header) :])):
            fail(f"{path}, line {line}: it has {len(row)} cells, and the header {len(header)}")
        if any(map(str.strip, row)):
            yield line, {role: {h: clean(c) for h, c in own.items()} for role, own in cells.items()}
