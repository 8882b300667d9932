"""Files to arrays."""

import argparse
import os
from pathlib import Path

import numpy as np

from ..errors import fail
from .arrays import load_npz
from .base import Data, check_size
from .downloads import TORCHVISION, load_torchvision
from .folders import load_folder

SAMPLE = Path(__file__).parent.parent / "sample" / "sample.npz"


def load_data(args: argparse.Namespace) -> Data:
    """Load --dataset, and settle the defaults that depend on it."""
    path = SAMPLE if args.dataset == "sample" else Path(args.dataset).expanduser()
    if args.dataset in TORCHVISION:
        data = load_torchvision(args.dataset, args.data_dir)
    elif os.path.isdir(path):
        args.image_size = args.image_size or 32
        data = load_folder(path, args.image_size)
    elif os.path.isfile(path):
        data = load_npz(path)
    else:
        fail(
            f"--dataset {args.dataset} is not a folder, a file, or one of sample, {', '.join(TORCHVISION)}"
        )
    if len(data.classes) < 2:
        fail(f"--dataset {args.dataset} has one class, {data.classes[0]}, and needs two or more")
    check_size(args.dataset, len(data.x) * data.x.shape[3] * (args.image_size or 0) ** 2)
    args.split = args.split or ("dirichlet" if data.client is None else "given")
    if args.split == "given" and data.client is not None:
        args.clients = len(np.unique(data.client))
    return data
