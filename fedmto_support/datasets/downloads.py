"""The data sets that torchvision downloads."""

import io
import sys
from argparse import Namespace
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


def load_torchvision(_: Path, args: Namespace) -> Data:
    import torchvision  # here, because importing it takes seconds

    name, root = args.dataset, args.data_dir
    source = getattr(torchvision.datasets, TORCHVISION[name])
    if "cifar" in name:
        place, files = Path(root), [source.filename]
    else:
        place, files = Path(root, TORCHVISION[name], "raw"), [file for file, _ in source.resources]
    advice = f"Put {', '.join(files)} in {place}"
    if "cifar" not in name and all((place / file).with_suffix("").exists() for file in files):
        # torchvision neither checks nor replaces the files that it has unpacked.
        advice = f"Delete the files in {place} that end in -ubyte, and they are made again"
    log = sys.stderr if sys.stderr.isatty() else io.StringIO()  # no progress bar in a log
    with blame(f"--dataset {name} failed to download or load", advice), redirect_stderr(log):
        try:
            parts = [source(root, train=train, download=True) for train in (True, False)]
        except RuntimeError as error:  # it lists each mirror, with the cause on the last line
            raise ValueError(str(error).strip().rpartition("\n")[2]) from None
    x = np.concatenate([np.asarray(part.data) for part in parts])
    y = np.concatenate([np.asarray(part.targets) for part in parts])
    test = np.arange(len(y)) >= len(parts[0])
    return Data(x.reshape(*x.shape[:3], -1), y, list(parts[0].classes), test=test)
