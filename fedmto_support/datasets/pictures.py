"""Picture files to pixels."""

import hashlib
import warnings
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ..console import Progress, few, note
from ..errors import blame, cause_of, fail, is_out_of_memory
from ..machine import CORES
from .base import Data, check_size, index_labels, sides_named
from .cache import cached
from .names import tidy
from .pixels import BYTES, Range, holds, rescale

SIDE = 32
PHOTOMETRIC, WHITE_IS_ZERO = 262, 0  # a TIFF tag, and one of its values


class Sample(NamedTuple):
    path: Path
    place: str  # where the user's data names it
    label: str
    client: str | None
    split: str
    ids: dict[str, str]  # of its groups


def stretched(values: np.ndarray, scale: Range) -> Image.Image:
    low, high = float(values.min()), float(values.max())
    if not holds(scale, low, high):
        raise ValueError(f"it runs from {low:g} to {high:g}, outside --pixel-range")
    return Image.fromarray(rescale(values, scale).round().astype(np.uint8))


def decode(path: str | Path, ranges: Sequence[Range] | None) -> tuple[Image.Image, bool]:
    """A picture as a viewer shows it, upright and on white, in RGB; and whether it is deep.

    `ranges` gives black and white for pictures of 8 bits, and for deep ones, which have more.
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


def ranges_for(scale: Range | None) -> list[Range] | None:
    """--pixel-range applies to pictures of 8 bits only where it lies within their 0 to 255."""
    return [scale if holds(BYTES, *scale) else BYTES, scale] if scale else None


def contents(paths: Sequence[Path]) -> bytes:
    digest = hashlib.sha256()
    for path in paths:
        with blame(f"cannot read {path}"):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


def read_all(samples: Sequence[Sample], side: int, ranges: Any) -> dict[str, np.ndarray]:
    """On all cores. Every unreadable file is found before any is reported."""
    x, deep = np.empty((len(samples), side, side, 3), np.uint8), np.zeros(len(samples), bool)
    small = x if side == SIDE else np.empty((len(samples), SIDE, SIDE, 3), np.uint8)
    faults = dict[int, str]()

    def read(i: int) -> int:
        """It returns the picture's size in pixels."""
        try:
            image, deep[i] = decode(samples[i].path, ranges)
            x[i] = resized(image, side, side)
            if small is not x:
                small[i] = resized(image, SIDE, SIDE)
            return image.width * image.height
        except Exception as error:
            if is_out_of_memory(error):
                raise
            unknown = isinstance(error, Image.UnidentifiedImageError)
            faults[i] = (
                f"{samples[i].path} ({'not a known format' if unknown else cause_of(error)})"
            )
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
    return {"x": x, "deep": deep} | ({} if small is x else {"small": small})


def load_samples(source: Path, found: list[Sample], args: Namespace) -> Data:
    _, places, *columns, _ = zip(*found, strict=True)
    labels, clients, splits = (None if None in own else np.array(own) for own in columns)
    assert labels is not None and splits is not None
    keep, labels, clients = tidy(labels, clients, splits, lambda i: places[i])
    samples, splits, ranges = [found[i] for i in keep], splits[keep], ranges_for(args.pixel_range)
    paths = np.array([sample.path for sample in samples])
    if args.pretrained and not args.finetune:  # small copies, which only decide the split
        key = contents(paths.tolist()), ranges
        read = cached(args.data_dir, key, lambda: read_all(samples, SIDE, ranges))
    else:
        check_size(source, len(samples) * 3 * (args.image_size or SIDE) ** 2)
        read = read_all(samples, args.image_size or SIDE, ranges)
    if ranges and read["deep"].all():
        ranges[0] = BYTES
    elif ranges and tuple(ranges[1]) != ranges[0] == BYTES:
        note(
            f"{(~read['deep']).sum():,} pictures of 8 bits keep their 0-255, whatever --pixel-range"
        )

    pixels, seen = [image.tobytes() for image in read["x"]], dict[tuple[str, bytes], int]()
    for i, path in enumerate(paths):
        if labels[j := seen.setdefault((path.name, pixels[i]), i)] != labels[i]:
            fail(f"one picture has several labels, as {paths[j]} and {path}: keep one of them")
    ids = {kind: np.array([sample.ids[kind] for sample in samples]) for kind in samples[0].ids}
    data = Data(read["x"], *index_labels(labels), clients, *sides_named(splits), ids, paths, ranges)
    # By class and pixels, so that the names, formats and places of the files do not change a run.
    if "small" in read and data.test is None and not args.pool:  # nor --image-size the test set
        pixels = [image.tobytes() for image in read["small"]]
    keys = [*zip(labels, pixels, splits if clients is None else clients, splits, strict=True)]
    return data.take(np.array(sorted(range(len(keys)), key=keys.__getitem__)))
