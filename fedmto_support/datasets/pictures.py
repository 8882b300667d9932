"""Picture files to pixels."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..console import Progress, few, note
from ..errors import blame, cause_of, fail
from ..limits import CORES
from .base import Data, check_size, index_labels, own_sides
from .pixels import Range, holds, rescale

SUFFIXES = ".avif .bmp .gif .heic .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
ORIENTATION = 0x0112  # the EXIF tag, and what each of its values asks of a viewer
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Sample(NamedTuple):
    path: Path
    label: str
    client: str = ""
    split: str = ""  # one of POOLED
    place: str = ""  # where a table names it


def stretched(image: Image.Image, scale: Range) -> Image.Image:
    values = np.asarray(image)
    low, high = float(values.min()), float(values.max())
    if not holds(scale, low, high):
        raise ValueError(f"it runs from {low:g} to {high:g}, outside --pixel-range")
    return Image.fromarray(rescale(values, scale).round().astype(np.uint8))


def decode(path: str | Path, scale: Range | None) -> tuple[Image.Image, bool]:
    """A picture as a viewer shows it, upright and on white, in RGB; and whether `scale` applied."""
    with Image.open(path) as file:
        file.load()
        image: Image.Image = file
        with suppress(Exception):  # Pillow raises all sorts over malformed EXIF
            image = file.transpose(TURNS[file.getexif()[ORIENTATION]])
        if image.mode[0] in "IF":  # over 8 bits, which Pillow would clip to white without a word
            if not scale:
                found = "it runs from {:g} to {:g}".format(*np.quantile(np.asarray(image), [0, 1]))
                raise ValueError(f"{found}, in over 8 bits: pass --pixel-range LOW HIGH")
            return stretched(image, scale).convert("RGB"), True
        if image.mode not in ("RGB", "L") or "transparency" in image.info:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB")
    if scale and holds((0, 255), *scale):
        return stretched(image, scale), True
    return image, False


def resized(image: Image.Image, height: int, width: int) -> np.ndarray:
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def read_image(path: str | Path, side: int, pixel_range: Range | None = None) -> np.ndarray:
    """A picture as [side, side, 3] bytes."""
    with blame(f"cannot read the image {path}"):
        return resized(decode(path, pixel_range)[0], side, side)


def read_all(samples: Sequence[Sample], side: int, scale: Range | None) -> np.ndarray:
    """[N, side, side, 3], on all cores. Every unreadable file is found before any is reported."""
    x = np.empty((len(samples), side, side, 3), np.uint8)
    scaled, faults = np.zeros(len(x), bool), dict[int, str]()

    def read(i: int) -> int:
        """It returns the picture's size in pixels."""
        try:
            image, scaled[i] = decode(samples[i].path, scale)
            x[i] = resized(image, side, side)
            return image.width * image.height
        except Exception as error:
            faults[i] = f"{samples[i].place}{samples[i].path} ({cause_of(error)})"
            return 0

    progress = Progress("reading pictures", len(x))
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(CORES) as pool:
        large = True
        for start in range(0, len(x), 8 * CORES):  # in batches, so that Ctrl-C need not wait long
            rows = range(start, min(start + 8 * CORES, len(x)))
            # Small pictures take more Python than decoding, and threads only slow that down.
            sizes = list(pool.map(read, rows) if large else map(read, rows))
            large = sum(sizes) > len(sizes) * 150**2
            progress.show(rows.stop)
    if faults:
        named = few([faults[i] for i in sorted(faults)])
        fail(f"cannot read {len(faults):,} of {len(x):,} pictures: {named}")
    if scale and not scaled.all():
        note(f"{(~scaled).sum():,} pictures of 8 bits keep their 0-255, whatever --pixel-range")
    return x


def load_samples(source: Path, samples: list[Sample], side: int, scale: Range | None) -> Data:
    check_size(source, len(samples) * 3 * side**2)
    x = read_all(samples, side, scale)
    # By class and pixels, so that the names, formats and places of the files do not change a run.
    keys = [
        (s.label, image.tobytes(), s.client, s.split) for s, image in zip(samples, x, strict=True)
    ]
    order = sorted(range(len(x)), key=keys.__getitem__)
    _, labels, clients, splits, _ = zip(*(samples[i] for i in order), strict=True)
    client = np.array(clients) if any(clients) else None
    return Data(x[order], *index_labels(labels), client, *own_sides(splits))
