"""Files to arrays."""

import os
from argparse import Namespace
from pathlib import Path

import numpy as np

from ..console import note
from ..errors import fail
from ..flags import note_unused, options_of
from ..parsing import flag_name
from .arrays import load_npz
from .base import Data, check_size
from .downloads import TORCHVISION, load_torchvision
from .folders import load_folder
from .pixels import note_if_faint
from .table import load_table

SAMPLE = Path(__file__).parent.parent / "sample" / "sample.npz"
# The flags that a split reads, and those that a kind of data does.
SPLIT_FLAGS = {
    "dirichlet": {"clients", "beta"},
    "quantity": {"clients", "beta"},
    "pathological": {"clients", "classes_per_client"},
    "iid": {"clients"},
    "given": set(),
}
SOURCE_FLAGS = {
    "a download": set(),
    "a folder": {"layout", "pixel_range"},
    "a table": {"columns", "pixel_range"},
    "an .npz file": {"pixel_range"},
}


def kind_of(dataset: str, path: Path) -> str:
    if dataset in TORCHVISION:
        return "a download"
    if os.path.isdir(path):
        return "a folder"
    if not os.path.isfile(path):
        known = ", ".join(["sample", *TORCHVISION])
        fail(f"--dataset {dataset} is not a folder, a file, or one of {known}")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        fail(f"--dataset {dataset} is a workbook: save its sheet as CSV UTF-8")
    if path.suffix.lower() == ".json":
        fail(f"--dataset {dataset} is JSON: if it is LEAF's, docs/data.md has a recipe for it")
    return "a table" if path.suffix.lower() in (".csv", ".tsv", ".txt") else "an .npz file"


def read_data(args: Namespace) -> Data:
    path = SAMPLE if args.dataset == "sample" else Path(args.dataset).expanduser()
    kind, options = kind_of(args.dataset, path), options_of(args)
    for key in sorted({"layout", "columns", "pixel_range"} - SOURCE_FLAGS[kind]):
        if options[key] is not None:
            fail(f"{flag_name(key)} does not apply to --dataset {args.dataset}, which is {kind}")
    scale = options["pixel_range"]
    if scale and scale[0] >= scale[1]:
        fail("--pixel-range takes LOW HIGH, with LOW below HIGH")
    if kind == "a download":
        return load_torchvision(args.dataset, args.data_dir)
    if kind == "an .npz file":
        return load_npz(path, args.image_size, scale)
    args.image_size = args.image_size or 32
    if kind == "a folder":
        return load_folder(path, args.image_size, options["layout"], scale)
    return load_table(path, args.image_size, options["columns"], scale)


def load_data(args: Namespace) -> Data:
    """Load --dataset, and settle what depends on it: --image-size, --split and --clients."""
    data = read_data(args)
    if len(data.classes) < 2:
        fail(f"--dataset {args.dataset} has one class, {data.classes[0]}, and needs two or more")
    check_size(args.dataset, len(data.x) * data.x.shape[3] * (args.image_size or 0) ** 2)
    note_if_faint(data.x)

    args.split = args.split or ("dirichlet" if data.client is None else "given")
    unused = {"clients", "beta", "classes_per_client"} - SPLIT_FLAGS.get(args.split, set())
    note_unused(args, f"with the {args.split} split", *sorted(unused))
    if data.client is not None and args.split == "given":
        args.clients = len(np.unique(data.client))
    elif data.client is not None:
        note(f"the data's own clients are ignored: --split is {args.split}")
    return data
