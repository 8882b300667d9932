"""A listing of picture files to arrays."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..machine import CORES
from ..messages import Progress, cause_of, fail, few, note
from ..storage import cached, digest_of_files
from .decoding import BYTES, Range, decode, ranges_for, resized
from .files import Listing
from .groups import read_ids
from .labels import index_labels, named_sets, tidy
from .names import natural_key
from .pixels import check_size

SIDE = 32


def load(
    source: Path,
    listing: Listing,
    side: int | None,
    pixel_range: Range | None,
    cache: str | None,
    fold: int | str | None,
    pool: bool,
) -> dict[str, Any]:
    """With `cache`, the pixels are small copies for a frozen network's run, and are kept there."""
    found = listing.pictures
    labels = np.array([picture.label for picture in found])
    splits = np.array([picture.split for picture in found])
    sites = None if found[0].client is None else np.array([picture.client for picture in found])
    keep, labels, clients = tidy(labels, sites, splits, lambda i: found[i].place)
    kept = [found[i] for i in keep]
    splits = splits[keep]
    paths = [picture.path for picture in kept]
    ids = read_ids(
        {header: [picture.ids[header] for picture in kept] for header in kept[0].ids},
        labels,
        clients,
        lambda i: kept[i].place,
        chosen=listing.groups_are_chosen,
        as_written=fold == "random",
    )

    side = side or SIDE
    ranges = ranges_for(pixel_range)
    check_size(source, 4 * len(paths) * 3 * side**2)
    if cache:
        read = cached(
            cache, (digest_of_files(paths), ranges), lambda: read_all(paths, side, ranges)
        )
    else:
        read = read_all(paths, side, ranges)
    if ranges and read["deep"].all():
        ranges[0] = BYTES
    elif ranges and tuple(ranges[1]) != ranges[0] == BYTES:
        shallow = (~read["deep"]).sum()
        note(f"{shallow:,} pictures of 8 bits keep their 0-255, whatever --pixel-range")
    refuse_copies_in_two_classes(paths, read["x"], labels)

    sets = named_sets(splits)
    draws_test_set = fold == "none" or (sets["test"] is None and not pool)
    keys: list[Any]
    if draws_test_set and fold != "random":  # neighbours are held out together
        keys = [(natural_key(path), path) for path in map(as_written, paths)]
    else:  # the names, formats and places of the files do not change a run
        x = read_all(paths, SIDE, ranges)["x"] if draws_test_set and side != SIDE else read["x"]
        pixels = [image.tobytes() for image in x]
        keys = list(
            zip(labels, pixels, splits if clients is None else clients, splits, strict=True)
        )
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__))

    columns = {"x": read["x"], "client": clients, "origin": np.array(paths), **sets}
    data = {key: None if column is None else column[order] for key, column in columns.items()}
    return {
        **data,
        **index_labels(labels[order]),
        "ids": {header: column[order] for header, column in ids.items()},
        "about": {"from_files": True, "picture_ranges": ranges},
    }


def as_written(path: Path) -> str:
    return str(path).replace(os.sep, "/")


def refuse_copies_in_two_classes(paths: Sequence[Path], x: np.ndarray, labels: np.ndarray) -> None:
    first: dict[tuple[str, bytes], int] = {}
    for i, path in enumerate(paths):
        j = first.setdefault((path.name, x[i].tobytes()), i)
        if labels[j] != labels[i]:
            fail(f"one picture has several labels, as {paths[j]} and {path}: keep one of them")


def read_all(paths: Sequence[Path], side: int, ranges: Any) -> dict[str, np.ndarray]:
    """On all cores. Every unreadable file is found before any is reported."""
    x = np.empty((len(paths), side, side, 3), np.uint8)
    deep = np.zeros(len(paths), bool)
    faults: dict[int, str] = {}

    def read(i: int) -> int:
        """It returns the picture's size in pixels."""
        try:
            image, deep[i] = decode(paths[i], ranges)
            x[i] = resized(image, side, side)
            return image.width * image.height
        except MemoryError:
            raise
        except Image.UnidentifiedImageError:
            faults[i] = f"{paths[i]} (not a known format)"
        except Exception as error:
            faults[i] = f"{paths[i]} ({cause_of(error)})"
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
    return {"x": x, "deep": deep}
