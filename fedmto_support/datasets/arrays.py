"""Arrays in an .npz file."""

import math
import zipfile
from pathlib import Path

import numpy as np

from ..errors import blame, fail
from .base import Data, check_size, index_labels


def load_npz(path: Path) -> Data:
    advice = "Expected numpy.savez(file, x=images, y=labels), without object arrays: use .astype(str) for text"
    with blame(path, advice), zipfile.ZipFile(path) as archive:
        arrays, keys = {}, {Path(name).stem for name in archive.namelist()}
        if not keys >= {"x", "y"}:
            raise ValueError(f"it holds {', '.join(sorted(keys))}")
        for key in sorted(keys & {"x", "y", "client", "test"}):
            with archive.open(f"{key}.npy") as file:
                np.lib.format.read_magic(file)
                check_size(path, math.prod(np.lib.format.read_array_header_1_0(file)[0]))
                file.seek(0)
                arrays[key] = np.lib.format.read_array(file, allow_pickle=False)

    x = arrays.pop("x")
    found = f"{path}: x is {x.dtype} of shape {x.shape}"
    x = x[..., None] if x.ndim == 3 else x
    if x.ndim == 4 and x.shape[3] not in (1, 3):
        x = x.transpose(0, 2, 3, 1)
    if x.ndim != 4 or x.shape[3] not in (1, 3) or x.size == 0 or x.dtype.kind not in "uif":
        fail(f"{found}; accepted are numbers as NxHxW, NxCxHxW or NxHxWxC, with C = 1 or 3")
    floats = x.dtype.kind == "f"
    if not 0 <= x.min() <= x.max() <= (1 if floats else 255):
        fail(
            f"{found}, from {x.min()} to {x.max()}; accepted are integers in 0-255 and floats in 0-1"
        )

    for key, column in arrays.items():
        found = f"{path}: {key} is {column.dtype} of shape {column.shape}"
        if column.shape not in ((len(x),), (len(x), 1)):
            fail(f"{found}; accepted is one value for each of the {len(x)} images")
        if key == "test" and not np.isin(column, (0, 1)).all():
            fail(f"{found}; accepted are true and false, or 1 and 0")
        if column.dtype.kind == "f" and np.isfinite(column).all() and (column % 1 == 0).all():
            column = column.astype(np.int64)
        if column.dtype.kind not in "biuUS":
            fail(f"{found}; accepted are whole numbers and strings")
        arrays[key] = (
            np.char.decode(column, "utf-8", "replace") if column.dtype.kind == "S" else column
        ).ravel()
    x = x.astype(np.float32) * 255 if floats else x.astype(np.uint8, copy=False)
    return Data(x, *index_labels(arrays["y"]), arrays.get("client"), arrays.get("test"))
