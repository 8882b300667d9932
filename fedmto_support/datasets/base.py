"""Loaded data, and what all its sources share."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..console import note
from ..errors import fail

TRAIN, VALIDATION, TEST = ["train", "training"], ["val", "valid", "validation"], ["test", "testing"]
SPLITS = [*TRAIN, *VALIDATION, *TEST]
LIMIT_GIB = 16
Mask = np.ndarray | None  # [N], true or false


class Data(NamedTuple):
    x: np.ndarray  # [N, H, W, C] on a 0-255 scale, or [N, D] features
    y: np.ndarray  # [N], an index into classes
    classes: list[str]
    client: np.ndarray | None = None  # [N], the data's own client ids
    test: Mask = None  # its own test samples
    validation: Mask = None  # and validation samples
    ids: Mapping[str, np.ndarray] = {}  # [N] for each kind of group that it names, such as patient
    origin: np.ndarray | None = None  # [N], each sample's file, or its row in the arrays
    picture_ranges: Any = None  # black and white in picture files of 8 bits, and of more
    group: np.ndarray | None = None  # [N], the first sample of each one's group, if any has two
    grouping: str = ""  # that in words

    def take(self, rows: np.ndarray) -> "Data":
        arrays = self._replace(
            origin=np.arange(len(self.y)) if self.origin is None else self.origin
        )
        own = {k: v[rows] for k, v in arrays._asdict().items() if isinstance(v, np.ndarray)}
        return self._replace(**own, ids={kind: ids[rows] for kind, ids in self.ids.items()})

    def as_arrays(self) -> dict[str, Any]:
        """For an .npz that reads back as this data."""
        x = self.x if self.x.dtype == np.uint8 or self.x.ndim == 2 else self.x / 255
        keys = "y", "classes", "client", "test", "validation", "group", "picture_ranges"
        return {"x": x} | {key: own for key in keys if (own := getattr(self, key)) is not None}

    @property
    def files(self) -> list[Path]:
        """Empty for arrays."""
        return (
            self.origin.tolist() if self.origin is not None and self.origin.dtype == object else []
        )

    def names_of(self, rows: np.ndarray) -> list[str]:
        return list(map(str, rows if self.origin is None else self.origin[rows]))


class Part(NamedTuple):
    """One client's samples. With --validate, its validation samples stand in for the test."""

    train: np.ndarray
    test: np.ndarray
    validation: np.ndarray = np.zeros(0, int)


Parts = dict[str, Part]  # by the client's name


def check_size(source: object, values: int, bytes_each: int = 4) -> None:
    if (size := bytes_each * values / 2**30) > LIMIT_GIB:
        fail(
            f"{source} would take {size:,.1f} GiB of memory, over the limit of {LIMIT_GIB} GiB: "
            "use fewer or smaller images"
        )


def index_labels(labels: Any) -> tuple[np.ndarray, list[str]]:
    names, y = np.unique(labels, return_inverse=True)
    return y, [str(name) for name in names]


def sides_named(splits: Any) -> tuple[Mask, Mask]:
    """The test and the validation samples, from the name of each sample's split."""
    test, validation = np.isin(splits, TEST), np.isin(splits, VALIDATION)
    if (test | validation).all():  # a single split, which parts nothing
        return None, None
    if validation.any() and not test.any():
        note(f"{validation.sum():,} validation samples are the test set, which is lacking")
        test, validation = validation, test
    return test if test.any() else None, validation if validation.any() else None


def split_of(data: Data, args: Namespace) -> str:
    return args.split or ("dirichlet" if data.client is None else "given")


def own_sides(data: Data, args: Namespace) -> tuple[Mask, Mask]:
    """The data's own test and validation samples, where this run uses them."""
    if args.pool:
        return data.test if split_of(data, args) == "given" else None, None
    return data.test, data.validation if args.validate or args.keep_best else None


def to_input(images: np.ndarray, side: int | None = None) -> Tensor:
    """[N, H, W, C] on a 0-255 scale -> [N, C, H, W] in [-1, 1], still channels-last in memory.

    Features [N, D] become [N, D, 1, 1], so that a script need not tell them from images.
    """
    if images.ndim == 2:
        return torch.tensor(images, dtype=torch.float32)[:, :, None, None]
    resize = side and images.shape[1:3] != (side, side)
    if resize and len(images) > 1 and images.size > 2**26:  # or full-size floats would fill memory
        return torch.cat([to_input(half, side) for half in np.array_split(images, 2)])
    x = torch.tensor(np.ascontiguousarray(images), dtype=torch.float32)
    x = x.div_(127.5).sub_(1).permute(0, 3, 1, 2)
    return F.interpolate(x, side, mode="bilinear", antialias=True) if resize else x
