"""Loaded data, and what all its sources share."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import fail

POOLED = (
    "train training val valid validation test testing".split()
)  # top folders that are not classes
Parts = dict[str, tuple[np.ndarray, np.ndarray]]


class Data(NamedTuple):
    x: np.ndarray  # [N, H, W, C], on a 0-255 scale
    y: np.ndarray  # [N], an index into classes
    classes: list[str]
    client: np.ndarray | None = None  # [N], the data's own client ids
    test: np.ndarray | None = None  # [N], true for the data's own test samples


def check_size(source: object, values: int) -> None:
    if (size := 4 * values / 2**30) > 16:
        fail(
            f"{source} would take {size:,.1f} GiB as float32, over the limit of 16 GiB: use fewer or smaller images"
        )


def index_labels(labels: Any) -> tuple[np.ndarray, list[str]]:
    names, y = np.unique(labels, return_inverse=True)
    return y, [str(name) for name in names]


def to_input(images: np.ndarray, side: int | None = None) -> Tensor:
    """[N, H, W, C] on a 0-255 scale -> [N, C, H, W] in [-1, 1], still channels-last in memory."""
    x = (
        torch.tensor(np.ascontiguousarray(images), dtype=torch.float32)
        .div_(127.5)
        .sub_(1)
        .permute(0, 3, 1, 2)
    )
    return (
        F.interpolate(x, side, mode="bilinear", antialias=True)
        if side and x.shape[2:] != (side, side)
        else x
    )
