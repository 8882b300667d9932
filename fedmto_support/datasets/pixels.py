"""The scale of an array of pixels, and the limit on its size."""

import numpy as np

from ..messages import fail
from .decoding import BYTES, Range, holds, rescale

LIMIT_GIB = 16


def check_size(source: object, size: int) -> None:
    """Before `size` bytes are taken."""
    if size > LIMIT_GIB * 2**30:
        fail(
            f"{source} would take {size / 2**30:,.1f} GiB of memory, over the limit of "
            f"{LIMIT_GIB} GiB: use fewer or smaller images"
        )


def scale_of(x: np.ndarray, given: Range | None, source: str) -> Range:
    """The scale that is given, or else the first of the usual three that holds x."""
    low = float(x.min())
    high = float(x.max())
    found = f"{source} runs from {low:g} to {high:g}"
    if not np.isfinite([low, high]).all():
        fail(f"{found}: every pixel must be a finite number")
    if given and not holds(given, low, high):
        fail(f"{found}, outside --pixel-range {given[0]:g} {given[1]:g}")
    usual: list[Range] = [(0, 1), (-1, 1), BYTES]
    scale = given or next((scale for scale in usual if holds(scale, low, high)), None)
    if not given and scale == BYTES and x.dtype.kind == "f" and np.abs(x - x.round()).max() > 1e-3:
        scale = None  # these could as well be a measurement, such as a temperature
    if scale is None:
        fail(f"{found}: pass --pixel-range LOW HIGH with the values of black and white")
    return tuple(scale)


def standardise(x: np.ndarray, scale: Range) -> np.ndarray:
    if scale == BYTES and x.dtype.kind != "f":
        return x.astype(np.uint8, copy=False)
    if scale == (0, 1) and x.dtype.kind == "f":  # they stay floats, as stored fingerprints expect
        return x.astype(np.float32).clip(0, 1) * 255
    return rescale(x, scale)
