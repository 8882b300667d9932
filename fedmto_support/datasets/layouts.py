"""What each level of a folder tree means: as --layout says, or by the rule in docs/data.md."""

import os
import re
from collections import defaultdict
from pathlib import Path

from ..console import note
from ..errors import fail
from .base import POOLED
from .files import File, shown, suffix, text

ROLES = ("client", "class", "split")


def parse_layout(layout: str, pictures: list[File]) -> list[str]:
    levels = [level for level in re.split(r"[/\\]", layout) if level]
    if "class" not in levels or any(levels.count(role) > 1 for role in ROLES):
        fail(f"--layout {layout} must have class once, and client and split at most once")
    if levels == ["class"] and has_split_folders(pictures, 0):
        return ["split", "class"]
    return levels


def split_named(name: str) -> str:
    """The split that a name such as Train or seg_test stands for, or ""."""
    return next((word for word in re.findall("[a-z]+", name.lower()) if word in POOLED), "")


def has_split_folders(pictures: list[File], depth: int) -> bool:
    return any(len(file) > depth + 2 and file[depth].lower() in POOLED for file in pictures)


def guess_layout(root: Path, pictures: list[File]) -> list[str]:
    depth, nested = 0, [file for file in pictures if len(file) > 1]
    while len({file[depth] for file in nested}) == 1 and not has_split_folders(nested, depth):
        deeper = [file for file in nested if len(file) > depth + 2]
        if not deeper:
            break
        depth, nested = depth + 1, deeper
    if depth:
        note(f"the classes are looked for in {root.joinpath(*nested[0][:depth])}")
    return ["*"] * depth + (["split", "class"] if has_split_folders(nested, depth) else ["class"])


def refuse_if_a_table_names(
    root: Path, files: list[File], pictures: list[File], depth: int
) -> None:
    """A table beside the classes may hold the true labels, and the folders only be parcels."""
    stems = {os.path.splitext(file[-1])[0] for file in pictures}
    for table in (f for f in files if suffix(f) in (".csv", ".tsv") and len(f) <= depth + 1):
        path = root.joinpath(*table)
        cells = set(re.split(r'[,;\t\n"/\\]', path.read_text("utf-8-sig", errors="replace")))
        named = stems & {
            name for c in cells for name in (c.strip(), os.path.splitext(c.strip())[0])
        }
        if len(named) > len(stems) / 2:
            fail(
                f"{path} names the pictures, such as {shown(pictures[0])}: pass it as --dataset, "
                "or pass --layout class if the folders are the classes"
            )


def refuse_if_ambiguous(root: Path, levels: list[str], kept: list[File]) -> None:
    """`levels` is a guess that ends with the class, and `kept` the pictures that fit it."""
    depth, above = len(levels) - 1, "".join(f"{level}/" for level in levels[:-1])
    as_guessed = "class" if levels == ["split", "class"] else f"{above}class"
    classes = {file[depth] for file in kept}
    splits = {name for name in classes if name.lower() in POOLED}
    if len(splits) > 1 or all(map(split_named, classes)):
        deepest = max(kept, key=len)
        advice = "sort them into CLASS folders, or pass a table of labels as --dataset"
        if len(deepest) > depth + 2:
            advice = f"pass --layout {above}{'*' if 'split' in levels else 'split'}/class"
        fail(
            f"--dataset {root} has pictures such as {shown(deepest)}, but {deepest[depth]} names "
            f"a split: {advice}; if it is a class, pass --layout {as_guessed}"
        )

    holders = defaultdict(set)  # for each subfolder's name, the classes that have one
    for folder in {file[depth:-1] for file in kept}:
        for name in folder[1:]:
            holders[text(name).casefold()].add(folder[0].casefold())
    recurring = {name for name, found in holders.items() if len(found) > 1}
    if len(recurring) > 1:
        example, level = next(
            (file, i)
            for file in kept
            for i in range(depth + 1, len(file) - 1)
            if text(file[i]).casefold() in recurring
        )
        between = "*/" * (level - depth - 1)
        inner = "split/class" if split_named(example[level]) and example[level + 2 :] else "class"
        fail(
            f"--dataset {root} can be read in two ways, as in {shown(example)}: pass --layout "
            f"{above}client/{between}{inner} if {example[depth]} is a client; if it is a class, "
            f"--layout {as_guessed}, or {above}class/{between}{example[level]} for that "
            "subfolder alone"
        )
