"""Folders of pictures."""

from collections import defaultdict
from pathlib import Path

from ..console import few, note
from ..errors import fail
from .base import POOLED, TRAIN, Data
from .files import File, is_picture, list_files, note_left_out, shown, suffix, text
from .layouts import (
    guess_layout,
    parse_layout,
    refuse_if_a_table_names,
    refuse_if_ambiguous,
    split_named,
)
from .pictures import Sample, load_samples
from .pixels import Range


def match(root: Path, levels: list[str], pictures: list[File], exact: bool) -> dict[File, Sample]:
    """The pictures that fit. With `exact`, a split is a folder like test, and not like my_test."""
    samples = {}
    for file in pictures:
        if len(file) <= len(levels):
            continue
        roles = {}
        for level, name in zip(levels, file, strict=False):  # deeper folders belong to the last
            if level == "split":
                roles[level] = name.lower() if exact else split_named(name)
            elif level in ("class", "client"):
                roles[level] = text(name)
            elif level != "*" and text(level).casefold() != text(name).casefold():
                break
        else:
            if roles.get("split", "train") in POOLED:
                client, split = roles.get("client", ""), roles.get("split", "")
                samples[file] = Sample(root.joinpath(*file), roles["class"], client, split)
    return samples


def unify(samples: dict[File, Sample], depth: int) -> dict[File, Sample]:
    """Keep the classes that training has. Cat and cat are one, unless they lie side by side."""
    siblings = defaultdict(set)
    for file, sample in samples.items():
        siblings[file[:depth], sample.label.casefold()].add(sample.label)
    distinct = {name for names in siblings.values() if len(names) > 1 for name in names}
    training = [sample for sample in samples.values() if sample.split in TRAIN]
    spelling = {}
    for name in sorted({sample.label for sample in training or samples.values()}, reverse=True):
        spelling[name if name in distinct else name.casefold()] = name

    found = {sample.label for sample in samples.values()}
    names = {name: spelling.get(name if name in distinct else name.casefold()) for name in found}
    if merged := sorted(f"{old} as {new}" for old, new in names.items() if new and new != old):
        note(f"letter case is ignored, which reads {few(merged)}")
    unknown = [file for file, sample in samples.items() if not names[sample.label]]
    note_left_out("pictures of classes that have no training folder", unknown)
    return {f: s._replace(label=new) for f, s in samples.items() if (new := names[s.label])}


def refuse_other_libraries(root: Path, files: list[File]) -> None:
    if any(suffix(file) == ".npz" and file[-1][:-4].isdigit() for file in files):
        fail(f"{root} looks like PFLlib's, which holds pickles: docs/data.md has a recipe for it")
    if any(
        suffix(file) == ".json" and {"train", "all_data"} & {root.name, *file} for file in files
    ):
        fail(f"{root} looks like LEAF's, which holds JSON: docs/data.md has a recipe for it")


def load_folder(
    root: Path, side: int, layout: str | None = None, pixel_range: Range | None = None
) -> Data:
    files = list_files(root)
    pictures = [file for file in files if is_picture(file)]
    if not pictures:
        refuse_other_libraries(root, files)
        fail(f"--dataset {root} holds no images" + (f", only {shown(files[0])}" if files else ""))
    levels = guess_layout(root, pictures) if layout is None else parse_layout(layout, pictures)
    depth = levels.index("class")
    if layout is None:
        refuse_if_a_table_names(root, files, pictures, depth)
    samples = match(root, levels, pictures, exact=layout in (None, "class"))
    if not samples:
        wanted = f"that fit --layout {layout}" if layout else "as CLASS/image or train/CLASS/image"
        fail(f"--dataset {root} holds no images {wanted}: it has {shown(pictures[0])}")
    others = [file for file in files if file not in samples]
    note_left_out("files that are not images in a class folder", others)
    if layout != "class":
        samples = unify(samples, depth)
    if layout is None:
        refuse_if_ambiguous(root, levels, list(samples))
    elif "client" in levels and all(sample.label.lower() in POOLED for sample in samples.values()):
        fail(f"--layout {layout} makes splits the classes, as in {shown(min(samples))}: add split")
    return load_samples(root, list(samples.values()), side, pixel_range)
