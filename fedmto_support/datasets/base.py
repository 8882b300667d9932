"""Loaded data, and what all its sources share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..console import note
from ..errors import fail

TRAIN, VALIDATION, TEST = ["train", "training"], ["val", "valid", "validation"], ["test", "testing"]
POOLED = [*TRAIN, *VALIDATION, *TEST]  # the names of splits
LIMIT_GIB = 16
Parts = dict[str, tuple[np.ndarray, np.ndarray]]  # by client's name: training and test samples


class Data(NamedTuple):
    x: np.ndarray  # [N, H, W, C], on a 0-255 scale
    y: np.ndarray  # [N], an index into classes
    classes: list[str]
    client: np.ndarray | None = None  # [N], the data's own client ids
    test: np.ndarray | None = None  # [N], true for the data's own test samples
    validation: np.ndarray | None = None  # [N], true for its own validation samples


def check_size(source: object, values: int, bytes_each: int = 4) -> None:
    if (size := bytes_each * values / 2**30) > LIMIT_GIB:
        fail(
            f"{source} would take {size:,.1f} GiB of memory, over the limit of {LIMIT_GIB} GiB: "
            "use fewer or smaller images"
        )


def index_labels(labels: Any) -> tuple[np.ndarray, list[str]]:
    names, y = np.unique(labels, return_inverse=True)
    return y, [str(name) for name in names]


def own_sides(splits: Sequence[str]) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The data's own test and validation samples, from the name of each sample's split."""
    test, validation = np.isin(splits, TEST), np.isin(splits, VALIDATION)
    if validation.any() and not test.any():
        note(f"{validation.sum():,} validation samples are the test set, which is lacking")
        test, validation = validation, test
    if test.all() or not test.any():
        return None, None
    return test, validation if validation.any() else None


def to_input(images: np.ndarray, side: int | None = None) -> Tensor:
    """[N, H, W, C] on a 0-255 scale -> [N, C, H, W] in [-1, 1], still channels-last in memory."""
    resize = side and images.shape[1:3] != (side, side)
    if resize and len(images) > 1 and images.size > 2**26:  # or full-size floats would fill memory
        return torch.cat([to_input(half, side) for half in np.array_split(images, 2)])
    x = torch.tensor(np.ascontiguousarray(images), dtype=torch.float32)
    x = x.div_(127.5).sub_(1).permute(0, 3, 1, 2)
    return F.interpolate(x, side, mode="bilinear", antialias=True) if resize else x
