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


def check_size(source: object, values: int, bytes_each: int = 4) -> None:
    if (size := bytes_each * values / 2**30) > LIMIT_GIB:
        fail(
            f"{source} would take {size:,.1f} GiB of memory, over the limit of {LIMIT_GIB} GiB: "
            "use fewer or smaller images"
        )


def index_labels(labels: Any) -> tuple[np.ndarray, list[str]]:
    names, y = np.unique(labels, return_inverse=True)
    return y, [str(name) for name in names]


def own_tests(splits: Sequence[str]) -> list[bool]:
    """Which samples clients are scored on, from the lower-case name of each one's split."""
    scored = TEST if set(splits) & set(TEST) else VALIDATION
    if count := sum(split in VALIDATION for split in splits):
        role = "join the training data" if scored is TEST else "are the test set, which is lacking"
        note(f"{count:,} validation pictures {role}")
    return [split in scored for split in splits]


def to_input(images: np.ndarray, side: int | None = None) -> Tensor:
    """[N, H, W, C] on a 0-255 scale -> [N, C, H, W] in [-1, 1], still channels-last in memory."""
    resize = side and images.shape[1:3] != (side, side)
    if resize and len(images) > 1 and images.size > 2**26:  # or full-size floats would fill memory
        return torch.cat([to_input(half, side) for half in np.array_split(images, 2)])
    x = torch.tensor(np.ascontiguousarray(images), dtype=torch.float32)
    x = x.div_(127.5).sub_(1).permute(0, 3, 1, 2)
    return F.interpolate(x, side, mode="bilinear", antialias=True) if resize else x
