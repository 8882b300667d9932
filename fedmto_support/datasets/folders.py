"""Folders of pictures."""

import os
import re
from argparse import Namespace
from pathlib import Path

from ..console import note
from ..errors import blame, fail
from .base import SPLITS, Data
from .files import MASK, File, list_files, note_files, pictures_in, shown, stem, suffix
from .layouts import ROLES, guess_layout, parcel_level, parse_layout, split_named
from .names import clean, spelling_key
from .pictures import Sample, load_samples

UNREAD = {".dcm", ".dicom", ".nii", ".svs", ".jp2", ".heif", ".dng", ".cr2", ".nef"}  # pictures too


def load_folder(root: Path, args: Namespace) -> Data:
    files, layout = list_files(root), args.layout
    pictures, masks = pictures_in(files)
    if not pictures:
        refuse_other_libraries(root, files)
        fail(f"--dataset {root} holds no images" + (f", only {shown(files[0])}" if files else ""))
    levels = guess_layout(root, pictures) if layout is None else parse_layout(layout, pictures)
    if layout is None:
        refuse_if_a_table_names(root, files, pictures, len(levels))

    wanted = [file for file in pictures if is_wanted(file, levels)]
    found = {file: roles for file in wanted if (roles := roles_of(file, levels))}
    masks += [f for f in found if any(re.fullmatch(MASK, n.lower()) for n in f[len(levels) : -1])]
    for file in masks:
        found.pop(file, None)
    if not found:
        fitting = f"that fit --layout {layout}" if layout else "as CLASS/image or train/CLASS/image"
        fail(f"--dataset {root} holds no images {fitting}: it has {shown(pictures[0])}")
    if "client" in levels and all(roles["class"].lower() in SPLITS for roles in found.values()):
        fail(f"--layout {layout} makes splits the classes, as in {shown(min(found))}: add split")
    unread = [file for file in files if suffix(file) in UNREAD and is_wanted(file, levels)]
    refuse_losses(root, levels, found, sorted({*wanted, *unread} - {*found, *masks}))
    note_files("masks", masks)
    note_files("files that are not images in a class folder", sorted({*files} - {*found, *masks}))

    groups, samples = groups_of(levels, list(found)), []
    for file, roles in found.items():
        ids = {"group": groups[file]} if groups else {}
        names = roles["class"], roles.get("client"), roles.get("split", "")
        samples.append(Sample(root.joinpath(*file), shown(file), *names, ids))
    return load_samples(root, samples, args)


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
    clients, folders = {roles.get("client") for roles in found.values()}, {f[:-1] for f in found}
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
    """An id counts across clients, unless each has its own test set, within which ids may recur."""
    if "group" in levels:
        last = levels.index("group")
        scoped = "split" in levels and "client" in levels[:last]
        parts = [levels.index("client"), last] if scoped else [last]
    elif (star := parcel_level(levels, files)) is not None:
        note(f"folders such as {shown(files[0][: star + 1])} are groups; with _ for * they are not")
        parts = [i for i in range(star + 1) if levels[i] != "class"]
    else:
        if len({file[len(levels) : -1] for file in files}) > 1:
            note(f"subfolders are not kept together: for patients, use {'/'.join(levels)}/group")
        return {}
    return {file: "/".join(file[i] for i in parts) for file in files}


def refuse_other_libraries(root: Path, files: list[File]) -> None:
    for file in files:
        if suffix(file) == ".npz" and stem(file).isdigit():
            fail(
                f"{root} looks like PFLlib's, which holds pickles: docs/data.md has a recipe for it"
            )
        if suffix(file) == ".json" and {"train", "all_data"} & {root.name, *file}:
            fail(f"{root} looks like LEAF's, which holds JSON: docs/data.md has a recipe for it")


def refuse_if_a_table_names(
    root: Path, files: list[File], pictures: list[File], depth: int
) -> None:
    """A table beside the classes may hold the true labels, and the folders only be parcels."""
    stems = {stem(file) for file in pictures}
    for table in files:
        if suffix(table) in (".csv", ".tsv", ".jsonl", ".json") and len(table) <= depth:
            with blame(path := root.joinpath(*table)):
                cells = re.split(r'[,;\t\n"/\\]', path.read_text("utf-8-sig", errors="replace"))
            named = {
                name for cell in map(str.strip, cells) for name in (cell, os.path.splitext(cell)[0])
            }
            if len(stems & named) > len(stems) / 2:
                fail(
                    f"{path} names the pictures, such as {shown(pictures[0])}: pass it as "
                    "--dataset, saved as CSV, or pass --layout class if the folders are the classes"
                )
