"""Write made-up photographs from three sites: as scans/SITE/CLASS/N.jpg, scans.csv and scans.npz.

Its arguments are how many, and their side in pixels.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

SITES = ["north", "south", "west"]
CLASSES = 4
ARRAY_SIDE = 32


def main(count: int, side: int) -> None:
    rng = np.random.default_rng(0)
    patterns = rng.integers(80, size=(CLASSES, 8, 8, 3))
    labels = rng.integers(CLASSES, size=count)
    sites = rng.choice(SITES, count)
    lines = ["image,label,client"]
    arrays = []
    for number, (label, site) in enumerate(zip(labels, sites, strict=True)):
        blobs = patterns[label] + rng.integers(150, size=(8, 8, 3))
        smooth = Image.fromarray(blobs.astype(np.uint8)).resize((side, side))
        grain = rng.integers(25, size=(side, side, 1), dtype=np.uint8)
        picture = Image.fromarray(np.asarray(smooth).clip(max=230) + grain)
        path = Path(f"scans/{site}/class{label}/{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, quality=90)
        lines.append(f"{path},class{label},{site}")
        arrays.append(np.asarray(picture.resize((ARRAY_SIDE, ARRAY_SIDE))))
    Path("scans.csv").write_text("\n".join(lines))
    np.savez("scans.npz", x=np.stack(arrays), y=labels, client=sites)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
