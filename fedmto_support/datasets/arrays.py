"""Arrays in an .npz file."""

import math
import zipfile
from pathlib import Path

import numpy as np

from ..console import note
from ..errors import blame, fail
from .base import POOLED, Data, check_size, index_labels, own_sides
from .pixels import Range, standardise

# The names of a part's images and labels: Keras's, MedMNIST's, and each the other way round.
PAIRS = ["x_{0} y_{0}", "{0}_images {0}_labels", "{0}_x {0}_y", "images_{0} labels_{0}"]


def choose(path: Path, keys: list[str]) -> tuple[list[list[str]], dict[str, str]]:
    """The keys of each part's images and labels, and those of the optional arrays."""
    spelt = {key.lower(): key for key in sorted(keys)}  # sorted, so that x wins over X
    pairs, optional = [["x", "y"]], ["client", "test", "classes"]
    if not spelt.keys() >= {"x", "y"}:
        pairs, optional = [pair.format(s).split() for s in POOLED for pair in PAIRS], ["classes"]
    parts = [[spelt[key] for key in pair] for pair in pairs if spelt.keys() >= set(pair)]
    if keys == ["data"] and path.stem.isdigit():
        fail(f"{path} looks like PFLlib's, which are pickles: docs/data.md has a recipe for them")
    if not parts:
        fail(f"{path}: it holds {', '.join(sorted(keys))}, not x and y or x_train and y_train")
    extras = {role: spelt[role] for role in optional if role in spelt}
    if unused := sorted(set(keys) - {key for part in parts for key in part} - {*extras.values()}):
        note(f"arrays left out of {path}: {', '.join(unused)}; read are x, y, client and test")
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
    if x.ndim == 3:
        x = x[..., None]
    if x.ndim == 4 and x.shape[3] not in (1, 3):
        x = x.transpose(0, 2, 3, 1)
    if x.ndim != 4 or x.shape[3] not in (1, 3) or x.size == 0 or x.dtype.kind not in "buif":
        fail(f"{found}; accepted are numbers as NxHxW, NxCxHxW or NxHxWxC, with C = 1 or 3")
    return x


def as_column(column: np.ndarray, length: int, source: str) -> np.ndarray:
    """One whole number or string for each image."""
    found = f"{source} is {column.dtype} of shape {column.shape}"
    if column.ndim == 2 and column.shape[1] > 1 and len(column) == length:
        if not (np.isin(column, (0, 1)).all() and (column.sum(1) == 1).all()):
            fail(f"{found}; accepted is one value for each image, or a row with a single 1")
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


def load_npz(path: Path, side: int | None = None, pixel_range: Range | None = None) -> Data:
    advice = "Expected numpy.savez(file, x=images, y=labels); use .astype(str) for object arrays"
    with blame(path, advice), zipfile.ZipFile(path) as archive, np.load(path) as file:
        parts, extras = choose(path, file.files)
        if not side:  # with one, load_data counts the resized images
            check_size(path, sum(math.prod(peek(archive, images)[0]) for images, _ in parts))
        keys = [*(key for part in parts for key in part), *extras.values()]
        heads = {key: peek(archive, key) for key in keys}
        check_size(path, sum(math.prod(s) * dtype.itemsize for s, dtype in heads.values()), 1)
        names = extras.pop("classes", "")
        if names and heads[names][1].kind not in "US":
            note(f"the array {names} of {path} is left out, since it is not of strings")
            keys.remove(names)
        arrays = {key: file[key] for key in keys}  # np.load refuses pickles

    xs = [as_images(arrays.pop(images), f"{path}: {images}") for images, _ in parts]
    ys = [as_column(arrays[y], len(x), f"{path}: {y}") for x, (_, y) in zip(xs, parts, strict=True)]
    if len({(x.shape[1:], y.dtype.kind == "U") for x, y in zip(xs, ys, strict=True)}) > 1:
        fail(f"{path}: its parts differ in the shape of their images or the type of their labels")
    # Each part on its own, so that one which was left unscaled shows.
    if len({x.max() > 1.001 for x in xs}) > 1 and not pixel_range:
        fail(f"{path}: some of its parts have pixels above 1 and some do not: scale them alike")
    x = standardise(np.concatenate(xs) if xs[1:] else xs[0], pixel_range, f"{path}: x")
    columns = {role: as_column(arrays[k], len(x), f"{path}: {k}") for role, k in extras.items()}
    if not np.isin(columns.get("test", 0), (0, 1)).all():
        fail(f"{path}: in test, accepted are true and false, or 1 and 0")
    y, classes = index_labels(np.concatenate(ys))
    if names in arrays:
        classes = named(classes, arrays[names], f"{path}: {names}")
    sides = [next((w for w in key.lower().split("_") if w in POOLED), "") for key, _ in parts]
    splits = np.repeat(sides, list(map(len, ys)))
    if "test" in columns:
        splits = np.where(columns["test"], "test", "train")
    return Data(x, y, classes, columns.get("client"), *own_sides(splits.tolist()))


def named(classes: list[str], names: np.ndarray, source: str) -> list[str]:
    """Label k is called names[k]."""
    table = {
        str(k): str(name) for k, name in enumerate(as_column(names.ravel(), names.size, source))
    }
    if not table.keys() >= set(classes):
        note(f"{source} is left out, since the labels are not places in it")
        return classes
    return [table[k] for k in classes]
