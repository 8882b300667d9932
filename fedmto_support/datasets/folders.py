"""Folders of pictures."""

import os
import re
from pathlib import Path

from ..messages import blame, fail, note
from .files import (
    MASK,
    File,
    Listing,
    Picture,
    list_files,
    note_files,
    pictures_in,
    shown,
    stem,
    suffix,
)
from .labels import relabelled
from .layouts import ROLES, check_classes, group_level, guess_layout, parse_layout
from .names import TEST, clean, spelling_key, split_named

UNREAD = {".dcm", ".dicom", ".nii", ".svs", ".jp2", ".heif", ".dng", ".cr2", ".nef"}  # pictures too


def find_pictures(root: Path, layout: str | None, labels: str | None) -> Listing:
    files = list_files(root)
    pictures, masks = pictures_in(files)
    if not pictures:
        refuse_other_libraries(root, files)
        fail(f"--dataset {root} holds no images" + (f", only {shown(files[0])}" if files else ""))
    if layout is None:
        levels = guess_layout(root, pictures)
        refuse_if_a_table_names(root, files, pictures, len(levels))
    else:
        levels = parse_layout(layout, pictures)

    wanted = [file for file in pictures if is_wanted(file, levels)]
    found = {}
    for file in wanted:
        roles = roles_of(file, levels)
        if any(re.fullmatch(MASK, name.lower()) for name in file[len(levels) : -1]) and roles:
            masks.append(file)
        elif roles:
            found[file] = roles
    if not found:
        fitting = f"that fit --layout {layout}" if layout else "as CLASS/image or train/CLASS/image"
        fail(f"--dataset {root} holds no images {fitting}: it has {shown(pictures[0])}")
    unread = [file for file in files if suffix(file) in UNREAD and is_wanted(file, levels)]
    refuse_losses(root, levels, found, sorted({*wanted, *unread} - {*found, *masks}))
    if not labels:
        check_classes(levels, [file for file in found if found[file].get("split") not in TEST])
    note_files("masks", masks)
    note_files("files that are not images in a class folder", sorted({*files} - {*found, *masks}))

    groups = groups_of(levels, list(found))
    classes = relabelled([roles["class"] for roles in found.values()], labels)
    listed = []
    for (file, roles), label in zip(found.items(), classes, strict=True):
        ids = {"group": groups[file]} if groups else {}
        client = roles.get("client")
        split = roles.get("split", "")
        listed.append(Picture(root.joinpath(*file), shown(file), label, client, split, ids))
    return Listing(listed, groups_are_chosen=True)


def is_wanted(file: File, levels: list[str]) -> bool:
    """False where a literal name in the layout leaves the file out."""
    pairs = zip(levels, file[:-1], strict=False)
    literals = ((level, name) for level, name in pairs if level not in (*ROLES, "*", "_"))
    return all(clean(level).casefold() == clean(name).casefold() for level, name in literals)


def roles_of(file: File, levels: list[str]) -> dict[str, str]:
    """Nothing if the file does not fit. Deeper folders belong to the last level."""
    roles = dict(zip(levels, file, strict=False))
    if "split" in roles:
        roles["split"] = split_named(roles["split"])
    return roles if len(file) > len(levels) and roles.get("split") != "" else {}


def refuse_losses(
    root: Path, levels: list[str], found: dict[File, dict[str, str]], others: list[File]
) -> None:
    """Pictures that do not fit are strays, unless they have a label or are all of a client's."""
    classes = {spelling_key(roles["class"]) for roles in found.values()}
    clients = {roles.get("client") for roles in found.values()}
    folders = {file[:-1] for file in found}
    for file in others:
        roles = dict(zip(levels, file[:-1], strict=False))
        labelled = "class" in roles or any(spelling_key(name) in classes for name in file[:-1])
        if suffix(file) in UNREAD:
            if len(file) > len(levels) and file[:-1] not in folders:
                fail(f"cannot read {root / shown(file)}, or a picture beside it: convert it to PNG")
        elif labelled or ("client" in roles and roles["client"] not in clients):
            fail(
                f"{shown(file)} of --dataset {root} does not fit the layout {'/'.join(levels)}, so "
                f"{'/'.join(file[:-1])} would be lost: rename or move it, or pass another --layout"
                + (". A split is train, val or test" if "split" in levels else "")
            )


def groups_of(levels: list[str], files: list[File]) -> dict[File, str]:
    """Where each client has its own test set, the same id at two of them is two groups."""
    if "group" in levels:
        last = levels.index("group")
        scoped = "split" in levels and "client" in levels[:last]
        parts = [levels.index("client"), last] if scoped else [last]
    elif (star := group_level(levels, files)) is not None:
        note(f"folders such as {shown(files[0][: star + 1])} are groups; with _ for * they are not")
        parts = [i for i in range(star + 1) if levels[i] != "class"]
    else:
        return {}
    return {file: "/".join(file[i] for i in parts) for file in files}


def refuse_other_libraries(root: Path, files: list[File]) -> None:
    for file in files:
        if suffix(file) == ".npz" and stem(file).isdigit():
            fail(f"{root} looks like PFLlib's, which holds pickles: docs/data.md has a recipe")
        if suffix(file) == ".json" and {"train", "all_data"} & {root.name, *file}:
            fail(f"{root} looks like LEAF's, which holds JSON: docs/data.md has a recipe")


def refuse_if_a_table_names(
    root: Path, files: list[File], pictures: list[File], depth: int
) -> None:
    """A table beside the classes may hold the true labels, and the folders be mere batches."""
    stems = {stem(file) for file in pictures}
    for table in files:
        if suffix(table) in (".csv", ".tsv", ".jsonl", ".json") and len(table) <= depth:
            with blame(path := root.joinpath(*table)):
                cells = re.split(r'[,;\t\n"/\\]', path.read_text("utf-8-sig", errors="replace"))
            named = {cell.strip() for cell in cells}
            named |= {os.path.splitext(name)[0] for name in named}
            if len(stems & named) > len(stems) / 2:
                fail(
                    f"{path} names the pictures, such as {shown(pictures[0])}: pass it as "
                    "--dataset, saved as CSV, or pass --layout class if the folders are the classes"
                )
