"""Arrays in an .npz file."""

import math
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np

from ..console import note
from ..errors import blame, fail
from .base import SPLITS, Data, check_size, index_labels, sides_named
from .names import tidy
from .pixels import BYTES, holds, scale_of, standardise
from .rows import GROUP

# The names of a part's images and labels: Keras's, MedMNIST's, and each the other way round.
PAIRS = ["x_{0} y_{0}", "{0}_images {0}_labels", "{0}_x {0}_y", "images_{0} labels_{0}"]
COLUMNS = ("client", "test", "validation", "split", "group")
Parts = list[tuple[str, str, str]]  # the name of a split, and the keys of its images and labels


def choose(path: Path, keys: list[str]) -> tuple[Parts, dict[str, str]]:
    """The keys of each part's images and labels, and those of the optional arrays."""
    spelt = {key.lower(): key for key in sorted(keys)}  # sorted, so that x wins over X

    def present(pairs: list[tuple[str, str]]) -> Parts:
        found = ((split, *pair.split()) for split, pair in pairs)
        return [(split, spelt[x], spelt[y]) for split, x, y in found if {x, y} <= spelt.keys()]

    optional = ["classes", "picture_ranges"]
    if parts := present([("", "x y"), ("", "images labels")])[:1]:
        optional += [*COLUMNS, *filter(GROUP.fullmatch, spelt)]
    else:
        parts = present([(split, pair.format(split)) for split in SPLITS for pair in PAIRS])
    if keys == ["data"] and path.stem.isdigit():
        fail(f"{path} looks like PFLlib's, which are pickles: docs/data.md has a recipe for them")
    if not parts:
        wanted = "x and y, images and labels, or x_train and y_train"
        fail(f"{path}: it holds {', '.join(sorted(keys))}, not {wanted}")
    extras = {role: spelt[role] for role in optional if role in spelt}
    if unused := sorted(
        set(keys) - {key for _, *part in parts for key in part} - {*extras.values()}
    ):
        note(f"arrays left out of {path}: {', '.join(unused)}; read are x, y, {', '.join(COLUMNS)}")
    return parts, extras


def peek(archive: zipfile.ZipFile, key: str) -> tuple[tuple[int, ...], np.dtype]:
    """An array's shape and type, without loading it."""
    with archive.open(f"{key}.npy") as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return shape, dtype


def as_images(x: np.ndarray, source: str) -> np.ndarray:
    found = f"{source} is {x.dtype} of shape {x.shape}"
    if x.ndim == 2 and x.size and x.dtype.kind in "buif":
        if not np.isfinite(x := x.astype(np.float32)).all():
            fail(f"{found}: every feature must be a finite number")
        return x
    if x.ndim == 3:
        x = x[..., None]
    if x.ndim == 4 and x.shape[3] not in (1, 3):
        x = x.transpose(0, 2, 3, 1)
    if x.ndim != 4 or x.shape[3] not in (1, 3) or x.size == 0 or x.dtype.kind not in "buif":
        fail(f"{found}; accepted are numbers as NxD, NxHxW, NxCxHxW or NxHxWxC, with C = 1 or 3")
    return x


def as_column(column: np.ndarray, length: int, source: str) -> np.ndarray:
    """One whole number or string for each image."""
    found = f"{source} is {column.dtype} of shape {column.shape}"
    if column.ndim == 2 and column.shape[1] > 1 and len(column) == length:
        if not (np.isin(column, (0, 1)).all() and (column.sum(1) == 1).all()):
            fail(f"{found}; accepted is a row with a single 1, and not several labels or none")
        column = column.argmax(1)
    if column.shape not in ((length,), (length, 1)):
        fail(f"{found}; accepted is one value for each of the {length} images")
    if column.dtype.kind == "f" and np.isfinite(column).all() and (column % 1 == 0).all():
        column = column.astype(np.int64)
    if column.dtype.kind == "S":
        column = np.char.decode(column, "utf-8", "replace")
    if column.dtype.kind not in "biuU":
        fail(f"{found}; accepted are whole numbers and strings")
    return column.ravel()


def load_npz(path: Path, args: Namespace) -> Data:
    advice = "Expected numpy.savez(file, x=images, y=labels); use .astype(str) for object arrays"
    with blame(path, advice), zipfile.ZipFile(path) as archive, np.load(path) as file:
        parts, extras = choose(path, file.files)
        if not args.image_size:  # with one, load_data counts the resized images
            check_size(path, sum(math.prod(peek(archive, images)[0]) for _, images, _ in parts))
        keys = [*(key for _, *part in parts for key in part), *extras.values()]
        heads = {key: peek(archive, key) for key in keys}
        check_size(path, sum(math.prod(s) * dtype.itemsize for s, dtype in heads.values()), 1)
        names = extras.pop("classes", "")
        if names and heads[names][1].kind not in "US":
            note(f"the array {names} of {path} is left out, since it is not of strings")
            keys.remove(names)
        arrays = {key: file[key] for key in keys}  # np.load refuses pickles
        exported = arrays.get(extras.pop("picture_ranges", ""))
        ranges = None if exported is None else exported.astype(float).reshape(2, 2).tolist()

    xs = [as_images(arrays.pop(x), f"{path}: {x}") for _, x, _ in parts]
    ys = [
        as_column(arrays[y], len(x), f"{path}: {y}") for x, (*_, y) in zip(xs, parts, strict=True)
    ]
    if len({(x.shape[1:], y.dtype.kind == "U") for x, y in zip(xs, ys, strict=True)}) > 1:
        fail(f"{path}: its parts differ in the shape of their images or the type of their labels")
    x = np.concatenate(xs) if xs[1:] else xs[0]
    if x.ndim == 4:
        scale = common_scale(path, {key: x for (_, key, _), x in zip(parts, xs, strict=True)}, args)
        if args.pixel_range and not ranges:  # for pictures that are to be predicted
            as_bytes = x.dtype.kind != "f" and holds(BYTES, *scale) and scale[1] > 1
            ranges = [scale if as_bytes else BYTES, scale]
        x = standardise(x, scale)

    columns = {role: as_column(arrays[k], len(x), f"{path}: {k}") for role, k in extras.items()}
    splits = splits_of(path, np.repeat([split for split, *_ in parts], list(map(len, ys))), columns)
    keep, y, client = tidy(np.concatenate(ys), columns.get("client"), splits, lambda i: f"row {i}")
    y, classes = index_labels(y)
    if names in arrays:
        classes = named(classes, arrays[names], f"{path}: {names}")
    ids = {role: own[keep] for role, own in columns.items() if role not in COLUMNS[:-1]}
    x = x[keep] if len(keep) < len(x) else x
    return Data(x, y, classes, client, *sides_named(splits[keep]), ids, keep, ranges)


def common_scale(path: Path, xs: dict[str, np.ndarray], args: Namespace) -> tuple[float, ...]:
    """Each part is looked at on its own, so that one which was scaled otherwise shows."""
    scales = {scale_of(x, args.pixel_range, f"{path}: {key}") for key, x in xs.items()}
    spans = [float(x.max()) - float(x.min()) for x in xs.values()]
    found = ", ".join(f"{key} runs from {x.min():g} to {x.max():g}" for key, x in xs.items())
    if len(scales) > 1 or max(spans) > 8 * min(spans):
        fail(f"{path}: {found}: scale them alike")
    if (scale := tuple(scales.pop())) != BYTES:
        note(f"{path}: {found}, and is read with {scale[0]:g} as black and {scale[1]:g} as white")
    return scale


def splits_of(path: Path, splits: np.ndarray, columns: dict[str, np.ndarray]) -> np.ndarray:
    """The name of each sample's split."""
    if "split" in columns:
        splits = np.char.lower(np.char.strip(columns["split"].astype(str)))
        if not np.isin(splits, SPLITS).all() or columns.keys() & {"test", "validation"}:
            fail(f"{path}: in split, accepted are train, val and test, and no other array of sides")
    for side in (side for side in ("validation", "test") if side in columns):
        if not np.isin(columns[side], (0, 1)).all():
            fail(f"{path}: in {side}, accepted are true and false, or 1 and 0")
        splits = np.where(columns[side], side, splits)
    return splits


def named(classes: list[str], names: np.ndarray, source: str) -> list[str]:
    """Label k is called names[k]."""
    table = {
        str(k): str(name) for k, name in enumerate(as_column(names.ravel(), names.size, source))
    }
    if not table.keys() >= set(classes):
        note(f"{source} is left out, since the labels are not places in it")
        return classes
    return [table[k] for k in classes]
