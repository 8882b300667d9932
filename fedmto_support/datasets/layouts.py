"""What each level of a folder tree means: as --layout says, or the one thing that it can mean."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NoReturn

from ..messages import command, fail, few
from .names import PERSON, SPECIMEN, SPLITS, TRAIN, spelling_key, split_named

File = tuple[str, ...]  # the parts of a path below the root
NUMBERED = re.compile(rf"({PERSON}|{SPECIMEN})[\W_]*\d+", re.IGNORECASE)
ROLES = ("client", "class", "split", "group")


def parse_layout(layout: str, pictures: list[File]) -> list[str]:
    levels = [level for level in re.split(r"[/\\]", layout) if level]
    if "class" not in levels or any(levels.count(role) > 1 for role in ROLES):
        fail(f"--layout {layout} must have class once, and client, group and split at most once")
    if levels == ["class"] and has_split_folders(pictures, 0):
        return ["split", "class"]
    return levels


def has_split_folders(pictures: list[File], depth: int) -> bool:
    """Folders of classes that are named as splits. One train beside other folders is a class."""
    names = {file[depth].lower() for file in pictures if len(file) > depth + 1}
    parents = {file[depth].lower() for file in pictures if len(file) > depth + 2}
    return bool(parents & {*SPLITS}) and (len(names) == 1 or bool(names & {*SPLITS} - {*TRAIN}))


def guess_layout(root: Path, pictures: list[File]) -> list[str]:
    """Classes, or splits and then classes, perhaps in a wrapper. Any other tree is refused."""
    depth = 0  # of the wrappers
    nested = [file for file in pictures if len(file) > 1]
    while len({file[depth] for file in nested}) == 1 and not has_split_folders(nested, depth):
        deeper = [file for file in nested if len(file) > depth + 2]
        if not deeper:
            break
        depth += 1
        nested = deeper
    roles = ["split", "class"] if has_split_folders(nested, depth) else ["class"]
    levels = ["_"] * depth + roles
    classed = [file for file in nested if len(file) > len(levels)]
    for file in classed:
        if "split" in levels and file[depth].lower() not in SPLITS:
            refuse(root, file, depth)
    subfolders = {file[len(levels) : -1] for file in classed}
    if len(subfolders) > 1:  # one name, as in CLASS/images, is safe
        refuse(root, max(classed, key=len), depth)
    classes = {file[len(levels) - 1] for file in classed}
    suspects = {name for name in classes if name.lower() in SPLITS and name.lower() not in TRAIN}
    if suspects or (classes and all(map(split_named, classes))):
        examples = [file for file in classed if file[len(levels) - 1] in (suspects or classes)]
        refuse(root, examples[0], depth)
    return levels


def refuse(root: Path, example: File, depth: int) -> NoReturn:
    ways = layouts_for(example, depth)
    fail(f"--dataset {root} can be read in several ways, as in {'/'.join(example)}: {ways}")


def layouts_for(example: File, depth: int) -> str:
    """The layouts that would fit the example, each with what it takes the folders for."""
    folders = example[depth:-1]
    split = next((i for i, name in enumerate(folders) if split_named(name)), None)
    free = [name for i, name in enumerate(folders) if i != split]

    def layout(*roles: str) -> str:
        levels = list(roles)
        if split is not None and split <= len(levels):
            levels.insert(split, "split")
        return "/".join(["*"] * depth + levels)

    if not free:
        as_class = "/".join(["*"] * depth + ["class"])
        ways = [
            f"{as_class} if {folders[0]} is a class",
            "else sort them into classes, or use a table",
        ]
    elif len(free) == 1:
        ways = [f"{layout('class')} if {free[0]} is a class"]
        ways.append("a split's own name in place of split reads that split alone")
    else:
        between = len(free) - 2
        below_a_site = ["group", *["*"] * (between - 1)] if between else []
        ways = [
            f"{layout('client', *below_a_site, 'class')} if {free[0]} is a site",
            f"{layout(*['*'] * (1 + between), 'class')} if only {free[-1]} counts",
            f"{layout('class', 'group')} if {free[1]} is a patient or another group",
            f"{layout('class', *['*'] * between, free[-1])} for {free[-1]} alone",
        ]
    return f"pass --layout {'; '.join(ways)}"


def check_classes(levels: list[str], files: list[File]) -> None:
    """Stop where the folders taken for classes look like splits, slides or patients."""
    if "client" not in levels or not files:
        return
    level = levels.index("class")
    clients_of = defaultdict(set)
    for file in files:
        clients_of[spelling_key(file[level])].add(file[levels.index("client")])
    clients = set().union(*clients_of.values())
    shared = sum(len(found) > 1 for found in clients_of.values())
    names = sorted({file[level] for file in files})

    if all(map(split_named, names)):
        sign = "are named as splits"
    elif all(map(NUMBERED.match, names)):
        sign = "are numbered as patients or studies are"
    elif len(clients) > 1 and 5 * shared < len(clients_of):
        sign = "are hardly shared between clients"
    else:
        return
    example = max(files, key=len)
    if len(example) > len(levels) + 1:
        way = layouts_for(example, 0)
    else:
        way = "if their names hold the class, pass as in --labels '*_positive=ill,*_negative=well'"
    confirmed = command(["--labels", f"{names[0]}={names[0]}"])
    fail(
        f"--layout {'/'.join(levels)} gives classes that {sign}, {few(names, 3)}, as in "
        f"{'/'.join(example)}: {way}. If they are the classes, pass {confirmed}"
    )


def group_level(levels: list[str], files: list[File]) -> int | None:
    """The first * that parts a class of one client and split, as patients' folders do."""
    named = [i for i, level in enumerate(levels) if level in ROLES]
    for i in (i for i, level in enumerate(levels) if level == "*" and "group" not in levels):
        folders = defaultdict(set)
        for file in files:
            folders[tuple(spelling_key(file[j]) for j in named)].add(file[i])
        if any(len(names) > 1 for names in folders.values()):
            return i
    return None
