"""A picture file to pixels on our scale, 0 to 255."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

Range = Sequence[float]  # the values of black and of white
BYTES = (0, 255)
ROUNDING = 1e-5  # of a scale's span: how far outside it a value may lie
PHOTOMETRIC = 262  # a TIFF tag
WHITE_IS_ZERO = 0  # and one of its values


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


def ranges_for(scale: Range | None) -> list[Range] | None:
    """Black and white for pictures of 8 bits, and for deep ones, which have more.

    --pixel-range applies to the former only where it lies within their 0 to 255.
    """
    if not scale:
        return None
    return [scale if holds(BYTES, *scale) else BYTES, scale]


def stretched(values: np.ndarray, scale: Range) -> Image.Image:
    low = float(values.min())
    high = float(values.max())
    if not holds(scale, low, high):
        raise ValueError(f"it runs from {low:g} to {high:g}, outside --pixel-range")
    return Image.fromarray(rescale(values, scale).round().astype(np.uint8))


def decode(path: str | Path, ranges: Sequence[Range] | None) -> tuple[Image.Image, bool]:
    """A picture as a viewer shows it, upright and on white, in RGB; and whether it is deep.

    `ranges` is as ranges_for gives it.
    """
    image: Any
    with open(path, "rb") as file:  # given a name, Pillow maps a turned TIFF at the wrong shape
        image = Image.open(file)
        if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:  # MPO: a photo's preview
            raise ValueError(f"it has {image.n_frames} pages or frames: save each as a picture")
        rescaled = image.format == "PPM" and image.tile[0][0] != "raw" and image.mode == "I"
        unit = image.tile[0][3][-1] / 65535 if rescaled else 1  # Pillow stretches a deep PGM
        negative = image.format == "TIFF" and image.tag_v2.get(PHOTOMETRIC) == WHITE_IS_ZERO
        image.load()
        with suppress(Exception):  # Pillow raises all sorts over malformed EXIF
            ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":  # which Pillow would clip to white without a word
        values = (np.asarray(image) * unit).round() if rescaled else np.asarray(image)
        if not ranges:
            found = f"it runs from {values.min():g} to {values.max():g}"
            raise ValueError(f"{found}, in over 8 bits: pass --pixel-range LOW HIGH")
        image = stretched(values, ranges[1])
        return (ImageOps.invert(image) if negative else image).convert("RGB"), True
    if image.mode not in ("RGB", "L") or "transparency" in image.info:
        drawn = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), drawn)
        if np.min(image) >= 250 and np.ptp(drawn.getchannel("A")):
            raise ValueError("it is white on transparency, so blank on white: give it a background")
    image = image.convert("RGB")
    if ranges and tuple(ranges[0]) != BYTES:
        image = stretched(np.asarray(image), ranges[0])
    return image, False


def resized(image: Image.Image, height: int, width: int) -> np.ndarray:
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
