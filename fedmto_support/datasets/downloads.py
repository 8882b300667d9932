"""The data sets that torchvision downloads."""

import io
import sys
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np

from ..errors import blame
from .base import Data

TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}


def load_torchvision(name: str, root: str) -> Data:
    import torchvision  # here, because importing it takes seconds

    source = getattr(torchvision.datasets, TORCHVISION[name])
    files = [source.filename] if "cifar" in name else [file for file, _ in source.resources]
    place = Path(root) if "cifar" in name else Path(root, TORCHVISION[name], "raw")
    with blame(
        f"--dataset {name} failed to download or load", f"Put {', '.join(files)} in {place}"
    ):
        with redirect_stderr(
            sys.stderr if sys.stderr.isatty() else io.StringIO()
        ):  # no progress bar in a log
            parts = [source(root, train=train, download=True) for train in (True, False)]
    x = np.concatenate([np.asarray(part.data) for part in parts])
    y = np.concatenate([np.asarray(part.targets) for part in parts])
    return Data(x.reshape(*x.shape[:3], -1), y, list(parts[0].classes))
