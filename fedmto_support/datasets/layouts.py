"""What each level of a folder tree means: as --layout says, or the one thing that it can mean."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NoReturn

from ..errors import fail
from .base import SPLITS, TRAIN
from .files import File, shown
from .names import spelling_key

ROLES = ("client", "class", "split", "group")


def parse_layout(layout: str, pictures: list[File]) -> list[str]:
    levels = [level for level in re.split(r"[/\\]", layout) if level]
    if "class" not in levels or any(levels.count(role) > 1 for role in ROLES):
        fail(f"--layout {layout} must have class once, and client, group and split at most once")
    if levels == ["class"] and has_split_folders(pictures, 0):
        return ["split", "class"]
    return levels


def split_named(name: str) -> str:
    """The split that a name such as Train or seg_test stands for, or ""."""
    return next((word for word in re.findall("[a-z]+", name.lower()) if word in SPLITS), "")


def has_split_folders(pictures: list[File], depth: int) -> bool:
    """Folders of classes that are named as splits. One train beside other folders is a class."""
    names = {file[depth].lower() for file in pictures if len(file) > depth + 1}
    parents = {file[depth].lower() for file in pictures if len(file) > depth + 2}
    return bool(parents & {*SPLITS}) and (len(names) == 1 or bool(names & {*SPLITS} - {*TRAIN}))


def guess_layout(root: Path, pictures: list[File]) -> list[str]:
    """Classes, or splits and then classes, perhaps in a wrapper. Any other tree is refused."""
    depth, nested = 0, [file for file in pictures if len(file) > 1]
    while len({file[depth] for file in nested}) == 1 and not has_split_folders(nested, depth):
        if not (deeper := [file for file in nested if len(file) > depth + 2]):
            break
        depth, nested = depth + 1, deeper
    levels = ["_"] * depth + ["split"] * has_split_folders(nested, depth) + ["class"]
    classed = [file for file in nested if len(file) > len(levels)]
    for file in classed:
        if "split" in levels and file[depth].lower() not in SPLITS:
            refuse(root, file, depth)
    if (
        len({file[len(levels) : -1] for file in classed}) > 1
    ):  # one name, as in CLASS/images, is safe
        refuse(root, max(classed, key=len), depth)
    classes = {file[len(levels) - 1] for file in classed}
    suspects = {name for name in classes if name.lower() in SPLITS and name.lower() not in TRAIN}
    if suspects or (classes and all(map(split_named, classes))):
        refuse(root, next(f for f in classed if f[len(levels) - 1] in (suspects or classes)), depth)
    return levels


def refuse(root: Path, example: File, depth: int) -> NoReturn:
    """With the layouts that would fit the example, each with what it takes the folders for."""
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
        ways = [
            f"{layout('client', *['group'] * bool(between), *['*'] * (between - 1), 'class')} if "
            f"{free[0]} is a site",
            f"{layout(*['*'] * (1 + between), 'class')} if only {free[-1]} counts",
            f"{layout('class', 'group')} if {free[1]} is a patient or another group",
            f"{layout('class', *['*'] * between, free[-1])} for {free[-1]} alone",
        ]
    fail(
        f"--dataset {root} can be read in several ways, as in {shown(example)}: "
        f"pass --layout {'; '.join(ways)}"
    )


def parcel_level(levels: list[str], files: list[File]) -> int | None:
    """The first * that parts a class of one client and split, as patients' folders do."""
    named = [i for i, level in enumerate(levels) if level in ROLES]
    for i in (i for i, level in enumerate(levels) if level == "*" and "group" not in levels):
        folders = defaultdict(set)
        for file in files:
            folders[tuple(spelling_key(file[j]) for j in named)].add(file[i])
        if any(len(names) > 1 for names in folders.values()):
            return i
    return None
