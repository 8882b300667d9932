"""Arrays in an .npz file."""

import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ..messages import blame, fail, note
from .decoding import BYTES, Range, holds
from .groups import read_ids
from .labels import ask_about_empty_labels, index_labels, named_sets, relabelled, tidy
from .names import SPLITS, names_ids_of
from .pixels import check_size, scale_of, standardise

# The names of a part's images and labels: Keras's, MedMNIST's, and each the other way round.
PAIRS = ["x_{0} y_{0}", "{0}_images {0}_labels", "{0}_x {0}_y", "images_{0} labels_{0}"]
SETS = ("client", "test", "validation", "split")
COLUMNS = (*SETS, "group")
Parts = list[tuple[str, str, str]]  # the name of a split, and the keys of its images and labels


def choose(path: Path, keys: list[str]) -> tuple[Parts, dict[str, str]]:
    """The keys of each part's images and labels, and those of the optional arrays."""
    spelt = {key.lower(): key for key in sorted(keys)}  # sorted, so that x wins over X

    def present(pairs: list[tuple[str, str]]) -> Parts:
        found = ((split, *pair.split()) for split, pair in pairs)
        return [(split, spelt[x], spelt[y]) for split, x, y in found if {x, y} <= spelt.keys()]

    optional = ["classes", "picture_ranges"]
    if parts := present([("", "x y"), ("", "images labels")])[:1]:
        optional += [*COLUMNS, *filter(names_ids_of, spelt)]
    else:
        parts = present([(split, pair.format(split)) for split in SPLITS for pair in PAIRS])
    if keys == ["data"] and path.stem.isdigit():
        fail(f"{path} looks like PFLlib's, which are pickles: docs/data.md has a recipe for them")
    if not parts:
        wanted = "x and y, images and labels, or x_train and y_train"
        fail(f"{path}: it holds {', '.join(sorted(keys))}, not {wanted}")
    extras = {role: spelt[role] for role in optional if role in spelt}
    used = {key for _, *part in parts for key in part} | set(extras.values())
    if unused := sorted(set(keys) - used):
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
        if not (np.isin(column, (0, 1)).all() and (column.sum(1) <= 1).all()):
            fail(f"{found}; accepted is a row with a single 1, and not several labels")
        ticked = column.any(1)
        column = column.argmax(1)
        if not ticked.all():
            column = np.where(ticked, column.astype(str), "")
    if column.shape not in ((length,), (length, 1)):
        fail(f"{found}; accepted is one value for each of the {length} images")
    if column.dtype.kind == "f" and np.isfinite(column).all() and (column % 1 == 0).all():
        column = column.astype(np.int64)
    if column.dtype.kind == "S":
        column = np.char.decode(column, "utf-8", "replace")
    if column.dtype.kind not in "biuU":
        fail(f"{found}; accepted are whole numbers and strings")
    return column.ravel()


def read_arrays(path: Path, resized: bool) -> tuple[Parts, dict[str, str], dict[str, np.ndarray]]:
    """What choose gives, and the arrays by their keys. Nothing is unpickled."""
    advice = "Expected numpy.savez(file, x=images, y=labels); use .astype(str) for object arrays"
    with blame(path, advice), zipfile.ZipFile(path) as archive, np.load(path) as file:
        parts, extras = choose(path, file.files)
        if not resized:  # and else a run counts the resized images
            check_size(path, 4 * sum(math.prod(peek(archive, images)[0]) for _, images, _ in parts))
        if "classes" in extras and peek(archive, extras["classes"])[1].kind not in "US":
            note(f"the array {extras.pop('classes')} of {path} is left out: it is not of strings")
        keys = [*(key for _, *part in parts for key in part), *extras.values()]
        headers = [peek(archive, key) for key in keys]
        check_size(path, sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers))
        return parts, extras, {key: file[key] for key in keys}


def load(
    path: Path,
    labels_flag: str | None,
    pixel_range: Range | None,
    resized: bool,
    ids_as_written: bool,
) -> dict[str, Any]:
    parts, extras, arrays = read_arrays(path, resized)
    optional = {role: arrays[key] for role, key in extras.items()}
    images = {}
    label_parts = []
    for _, x_key, y_key in parts:
        images[x_key] = as_images(arrays.pop(x_key), f"{path}: {x_key}")
        label_parts.append(as_column(arrays[y_key], len(images[x_key]), f"{path}: {y_key}"))
    is_one_hot = arrays[parts[0][2]].shape[1:] not in ((), (1,))
    are_strings = {labels.dtype.kind == "U" for labels in label_parts}
    if len({x.shape[1:] for x in images.values()}) > 1 or (len(are_strings) > 1 and not is_one_hot):
        fail(f"{path}: its parts differ in the shape of their images or the type of their labels")
    x, about = joined_pixels(path, images, pixel_range, optional.pop("picture_ranges", None))

    names = optional.pop("classes", None)
    columns = {
        role: as_column(array, len(x), f"{path}: {role}") for role, array in optional.items()
    }
    splits = np.repeat([split for split, _, _ in parts], [len(labels) for labels in label_parts])
    splits = splits_of(path, splits, columns)
    labels = np.concatenate(label_parts)
    if is_one_hot and labels.dtype.kind == "U":
        ask_about_empty_labels(labels.tolist(), splits.tolist(), labels_flag, "row {}".format)
    if labels_flag:
        written = labels.astype(str).tolist()
        if names is not None:
            written = named(written, names, f"{path}: classes")
            names = None
        labels = np.array(relabelled(written, labels_flag))
    keep, labels, client = tidy(labels, columns.get("client"), splits, "row {}".format)

    data: dict[str, Any] = index_labels(labels) | named_sets(splits[keep])
    if names is not None:
        data["classes"] = named(data["classes"], names, f"{path}: classes")
    groups = {role: column[keep].tolist() for role, column in columns.items() if role not in SETS}
    ids = read_ids(
        groups,
        labels,
        client,
        lambda i: f"row {keep[i]}",
        chosen="group" in groups,
        as_written=ids_as_written,
    )
    x = x[keep] if len(keep) < len(x) else x
    return data | {"x": x, "client": client, "ids": ids, "origin": keep, "about": about}


def joined_pixels(
    path: Path, parts: dict[str, np.ndarray], pixel_range: Range | None, exported: Any
) -> tuple[np.ndarray, dict[str, Any]]:
    """The parts as one array on our scale, and the scales by which a prediction reads its input."""
    x = np.concatenate(list(parts.values())) if len(parts) > 1 else next(iter(parts.values()))
    if x.ndim == 2:
        if pixel_range:
            fail(f"--pixel-range needs pixels, and {path} holds features")
        return x, {}
    scale = common_scale(path, parts, pixel_range)
    ranges = None
    if exported is not None:
        with blame(f"{path}: picture_ranges"):
            ranges = exported.astype(float).reshape(2, 2).tolist()
    elif pixel_range:
        fits_bytes = x.dtype.kind != "f" and holds(BYTES, *scale) and scale[1] > 1
        ranges = [scale if fits_bytes else BYTES, scale]
    return standardise(x, scale), {"array_range": scale, "picture_ranges": ranges}


def common_scale(path: Path, parts: dict[str, np.ndarray], pixel_range: Range | None) -> Range:
    """Each part is looked at on its own, so that one which was scaled otherwise shows."""
    scales = {scale_of(x, pixel_range, f"{path}: {key}") for key, x in parts.items()}
    spans = [float(x.max()) - float(x.min()) for x in parts.values()]
    found = ", ".join(f"{key} runs from {x.min():g} to {x.max():g}" for key, x in parts.items())
    if len(scales) > 1 or max(spans) > 8 * min(spans):
        fail(f"{path}: {found}: scale them alike")
    scale = scales.pop()
    if scale != BYTES:
        note(f"{path}: {found}, and is read with {scale[0]:g} as black and {scale[1]:g} as white")
    return scale


def splits_of(path: Path, splits: np.ndarray, columns: dict[str, np.ndarray]) -> np.ndarray:
    """The name of each sample's split."""
    if "split" in columns:
        splits = np.char.lower(np.char.strip(columns["split"].astype(str)))
        if not np.isin(splits, SPLITS).all() or columns.keys() & {"test", "validation"}:
            fail(f"{path}: in split, accepted are train, val and test, with no array called test")
    for name in "validation", "test":
        if name in columns:
            if not np.isin(columns[name], (0, 1)).all():
                fail(f"{path}: in {name}, accepted are true and false, or 1 and 0")
            splits = np.where(columns[name], name, splits)
    return splits


def named(labels: list[str], names: np.ndarray, source: str) -> list[str]:
    """Label k is called names[k]."""
    column = as_column(names.ravel(), names.size, source)
    table = {str(k): str(name) for k, name in enumerate(column)} | {"": ""}
    if not table.keys() >= set(labels):
        note(f"{source} is left out, since the labels are not indices into it")
        return labels
    return [table[label] for label in labels]


def to_arrays(data: dict[str, Any]) -> dict[str, Any]:
    """For an .npz that reads back as this data, or as its frozen features."""
    arrays = {key: data[key] for key in ("y", "classes", "client", "test", "validation", "group")}
    if data["features"] is not None:
        arrays["x"] = data["features"]
    else:
        is_scaled = data["x"].dtype != np.uint8 and data["x"].ndim == 4
        arrays["x"] = data["x"] / 255 if is_scaled else data["x"]
        arrays["picture_ranges"] = data["about"].get("picture_ranges")
    return {key: array for key, array in arrays.items() if array is not None}
