"""Cut sample.npz from Debian's dataset-fashion-mnist: each class's first 300 training images."""

import gzip
from pathlib import Path

import numpy as np
from torchvision.datasets import FashionMNIST

SOURCE = Path("/usr/share/datasets/fashion-mnist")

if __name__ == "__main__":
    x = np.frombuffer(
        gzip.decompress((SOURCE / "train-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    y = np.frombuffer(
        gzip.decompress((SOURCE / "train-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8
    )
    keep = np.concatenate([np.flatnonzero(y == label)[:300] for label in range(10)])
    names = np.array(FashionMNIST.classes)
    np.savez_compressed(
        Path(__file__).with_name("sample.npz"), x=x.reshape(-1, 28, 28)[keep], y=names[y[keep]]
    )
