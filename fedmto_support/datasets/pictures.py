"""Picture files to pixels."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import blame

SUFFIXES = ".avif .bmp .gif .heic .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()


def read_image(path: str | Path, side: int) -> np.ndarray:
    """A picture as a viewer shows it, upright and on white, as [side, side, 3] bytes."""
    with blame(f"cannot read the image {path}"), Image.open(path) as file:
        if file.mode[0] in "IF":  # Pillow would clip these to white without a word
            raise ValueError(
                "it has more than 8 bits per pixel; scale it to 0-1 yourself and use an .npz"
            )
        image = ImageOps.exif_transpose(file).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
