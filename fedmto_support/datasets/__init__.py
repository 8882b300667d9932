"""Files to one Data."""

import os
import zipfile
from argparse import Namespace
from pathlib import Path

from ..errors import fail
from ..flags import flag_name
from .arrays import load_npz
from .base import Data, check_size
from .downloads import TORCHVISION, load_torchvision
from .folders import load_folder
from .groups import keep_together
from .pixels import note_if_faint
from .table import load_table

SAMPLE = Path(__file__).parent.parent / "sample" / "sample.npz"
# For each kind of data, its reader and the flags that it takes.
READERS = {
    "a download": (load_torchvision, set()),
    "a folder": (load_folder, {"layout", "pixel_range"}),
    "a table": (load_table, {"columns", "pixel_range"}),
    "an .npz file": (load_npz, {"pixel_range"}),
}


def kind_of(dataset: str, path: Path) -> str:
    if dataset in TORCHVISION:
        return "a download"
    if os.path.isdir(path):
        return "a folder"
    if not os.path.isfile(path):
        known = ", ".join(["sample", *TORCHVISION])
        fail(f"--dataset {dataset} is not a folder, a file, or one of {known}")
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        fail(f"--dataset {dataset} is a workbook: save its sheet as CSV UTF-8")
    if path.suffix.lower() in (".json", ".jsonl"):
        fail(f"--dataset {dataset} is JSON: save it as CSV, or for LEAF's see docs/data.md")
    arrays = path.suffix.lower() in (".npz", ".npy") or zipfile.is_zipfile(path)
    return "an .npz file" if arrays else "a table"


def load_data(args: Namespace) -> Data:
    path = SAMPLE if args.dataset == "sample" else Path(args.dataset).expanduser()
    kind = kind_of(args.dataset, path)
    read, takes = READERS[kind]
    for key in sorted({"layout", "columns", "pixel_range"} - takes):
        if vars(args)[key] is not None:
            fail(f"{flag_name(key)} does not apply to --dataset {args.dataset}, which is {kind}")
    if args.pixel_range and args.pixel_range[0] >= args.pixel_range[1]:
        fail("--pixel-range takes LOW HIGH, with LOW below HIGH")
    data = read(path, args)
    if len(data.classes) < 2:
        fail(f"--dataset {args.dataset} has one class, {data.classes[0]}, and needs two or more")
    if data.x.ndim == 2:
        for key in "image_size", "pixel_range", "pretrained":
            if vars(args)[key]:
                fail(f"{flag_name(key)} needs pixels, and {args.dataset} holds features")
    else:
        side = args.image_size if args.finetune or not args.pretrained else None
        check_size(args.dataset, len(data.x) * data.x.shape[3] * (side or 0) ** 2)
        note_if_faint(data.x)
    return keep_together(data, args)
