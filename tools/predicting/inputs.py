"""Files and folders to a network's inputs, prepared as its run prepared its own."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from fedmto_support.datasets import arrays, files, pictures, pixels
from fedmto_support.datasets.base import to_input
from fedmto_support.errors import blame, fail
from fedmto_support.records import Config

from .model import Predictor

Samples = Iterator[tuple[str, Tensor]]  # each one's name, and its input [1, C, H, W]


def from_picture(path: Path, predictor: Predictor, ranges: list[pixels.Range] | None) -> Tensor:
    if predictor.takes_features:
        fail(f"the run was trained on features, so it takes an .npz of them, and not {path}")
    with blame(f"cannot read the image {path}"):
        image, _ = pictures.decode(path, ranges)
    size = predictor.stored or (image.height, image.width)
    values = pictures.resized(image.convert("L") if predictor.grey else image, *size)
    return to_input(values.reshape(1, *size, -1), predictor.side)


def from_arrays(
    path: Path, predictor: Predictor, config: Config, scale: pixels.Range | None
) -> Samples:
    with blame(path, "Expected numpy.savez(file, x=images)"), np.load(path) as file:
        x = arrays.as_images(file["images" if "images" in file else "x"], str(path))
    if config["stored_shape"] not in (None, list(x.shape[1:])):
        fail(f"{path} has samples of {list(x.shape[1:])}, not the run's {config['stored_shape']}")
    if x.ndim == 4:
        x = pixels.standardise(x, pixels.scale_of(x, scale, str(path)))
    return ((f"{path}:{i}", to_input(x[i : i + 1], predictor.side)) for i in range(len(x)))


def samples(
    path: Path, predictor: Predictor, config: Config, scale: pixels.Range | None
) -> Samples:
    """`scale` is this command's --pixel-range, without which the run's applies."""
    if path.suffix.lower() == ".npz":
        yield from from_arrays(path, predictor, config, scale or config["pixel_range"])
        return
    paths = [path]
    if path.is_dir():
        paths = [path.joinpath(*file) for file in files.pictures_in(files.list_files(path))[0]]
        if not paths:
            fail(f"{path} holds no images")
    for each in paths:
        ranges = pictures.ranges_for(scale) or config.get("picture_ranges")
        yield str(each), from_picture(each, predictor, ranges)
