"""Files and folders to a network's inputs, prepared as its run prepared its own."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from common import to_input
from fedmto_support.datasets import arrays, decoding, files, pixels
from fedmto_support.datasets.decoding import BYTES, Range
from fedmto_support.folder.upgrade import Config
from fedmto_support.messages import blame, fail

from .model import Predictor, Scales

Sample = tuple[str, Callable[[], Tensor]]  # its name, and what reads its input [1, C, H, W]


def scales_of(config: Config, given: Range | None) -> Scales:
    """The run's, unless this command has a --pixel-range."""
    if given:
        return Scales(decoding.ranges_for(given), given)
    data = config["data"]
    of_arrays = data.get("array_range") or config["settings"]["pixel_range"]
    if data.get("from_files") and not of_arrays:
        of_arrays = BYTES
    return Scales(data.get("picture_ranges"), of_arrays)


def from_picture(path: Path, predictor: Predictor, ranges: list[Range] | None) -> Tensor:
    if predictor.takes_features:
        fail(f"the run was trained on features, so it takes an .npz of them, and not {path}")
    with blame(f"cannot read the image {path}"):
        image, _ = decoding.decode(path, ranges)
    size = predictor.stored or (image.height, image.width)
    values = decoding.resized(image.convert("L") if predictor.grey else image, *size)
    return to_input(values.reshape(1, *size, -1), predictor.side)


def from_arrays(
    path: Path, predictor: Predictor, config: Config, scale: Range | None
) -> list[Sample]:
    with blame(path, "Expected numpy.savez(file, x=images)"), np.load(path) as file:
        x = arrays.as_images(file["images" if "images" in file else "x"], str(path))
    expected = config["data"]["stored_shape"]
    takes_any_size = predictor.frozen and config["data"].get("from_files") and x.ndim == 4
    if expected not in (None, list(x.shape[1:])) and not takes_any_size:
        fail(f"{path} has samples of {list(x.shape[1:])}, not the run's {expected}")
    if x.ndim == 4:
        scale = pixels.scale_of(x, scale, str(path))
        if scale == BYTES and x.dtype.kind == "f" and 0 < x.max() <= 1:
            fail(f"{path} ends at {x.max():g}, and the run's pixels at 255: pass --pixel-range 0 1")
        x = pixels.standardise(x, scale)
    return [(f"{path}:{i}", partial(to_input, x[i : i + 1], predictor.side)) for i in range(len(x))]


def samples(path: Path, predictor: Predictor, config: Config, scales: Scales) -> list[Sample]:
    if path.suffix.lower() == ".npz":
        return from_arrays(path, predictor, config, scales.of_arrays)
    paths = [path]
    if path.is_dir():
        pictures, _ = files.pictures_in(files.list_files(path))
        paths = [path.joinpath(*file) for file in pictures]
        if not paths:
            fail(f"{path} holds no images")
    read = partial(from_picture, predictor=predictor, ranges=scales.of_pictures)
    return [(str(each), partial(read, each)) for each in paths]
