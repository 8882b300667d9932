"""Any scale of pixel values to ours, 0 to 255."""

from collections.abc import Sequence

import numpy as np

from ..console import note
from ..errors import fail

Range = Sequence[float]  # the values of black and of white
BYTES = (0, 255)
ROUNDING = 1e-5  # of a scale's span: how far outside it a value may lie


def holds(scale: Range, low: float, high: float) -> bool:
    slack = ROUNDING * (scale[1] - scale[0])
    return scale[0] - slack <= low and high <= scale[1] + slack


def rescale(x: np.ndarray, scale: Range) -> np.ndarray:
    """Bytes where the values are bytes but for rounding, and else float32."""
    unit = np.subtract(x, scale[0], dtype=np.float32)
    unit /= scale[1] - scale[0]
    scaled = np.multiply(unit.clip(0, 1, out=unit), 255, out=unit)
    whole = scaled.round()
    return whole.astype(np.uint8) if np.abs(scaled - whole).max() < 1e-3 else scaled


def scale_of(x: np.ndarray, given: Range | None, source: str) -> Range:
    """The scale that is given, or else the first of the usual three that holds x."""
    low, high = float(x.min()), float(x.max())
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


def note_if_faint(x: np.ndarray) -> None:
    if float(x.max()) - float(x.min()) < 255 / 8:
        span = f"{x.min():.3g} to {x.max():.3g} of 0-255"
        note(f"the pixels span only {span}, under an eighth: --pixel-range stretches them")
