"""Folders of pictures."""

import glob
import unicodedata
from pathlib import Path

import numpy as np

from ..errors import fail
from .base import POOLED, Data, check_size, index_labels
from .pictures import SUFFIXES, read_image


def load_folder(root: Path, side: int) -> Data:
    names = [
        Path(name) for name in sorted(glob.glob("**", root_dir=root, recursive=True))
    ]  # glob skips dot files
    files = [
        name
        for name in names
        if not {"__MACOSX", "@eaDir"} & set(name.parts) and not (root / name).is_dir()
    ]
    images = [file for file in files if file.suffix.lower() in SUFFIXES and len(file.parts) > 1]
    pooled = [file for file in images if file.parts[0].lower() in POOLED and len(file.parts) > 2]
    images, depth = (pooled, 1) if pooled else (images, 0)  # parts[depth] is the class
    if not any(len(file.parts) == depth + 2 for file in images):
        fail(f"--dataset {root} holds no images as CLASS/image or train/CLASS/image")
    if others := sorted(set(files) - set(images)):
        print(
            f"note: files that are not images in a class folder are left out: {len(others)}, such as {others[0]}"
        )
    check_size(root, len(images) * 3 * side**2)
    # Ordered by class and pixels, so that the names, formats and places of the files do not change a run.
    pairs = [
        (unicodedata.normalize("NFC", file.parts[depth]), read_image(root / file, side))
        for file in images
    ]
    pairs.sort(key=lambda pair: (pair[0], pair[1].tobytes()))
    return Data(
        np.stack([image for _, image in pairs]), *index_labels([label for label, _ in pairs])
    )
