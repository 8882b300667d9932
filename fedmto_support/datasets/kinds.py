"""The kinds of data that --dataset takes, and the flags that each reads."""

import math
import os
import zipfile
from pathlib import Path
from typing import Any

from ..messages import fail, flag_name, note

SAMPLE = Path(__file__).parent.parent / "sample" / "sample.npz"
DOWNLOAD = "a download"
FOLDER = "a folder"
TABLE = "a table"
ARRAYS = "an .npz file"
FLAGS = {
    DOWNLOAD: set(),
    FOLDER: {"layout", "labels", "pixel_range"},
    TABLE: {"columns", "labels", "pixel_range"},
    ARRAYS: {"labels", "pixel_range"},
}


def kind_of(dataset: str) -> tuple[str, Path]:
    path = SAMPLE if dataset == "sample" else Path(dataset).expanduser()
    suffix = path.suffix.lower()
    if os.path.isdir(path):
        return FOLDER, path
    if not os.path.isfile(path):
        fail(f"--dataset {dataset} is not a folder, a file, or one of the names that --help lists")
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        fail(f"--dataset {dataset} is a workbook: save its sheet as CSV UTF-8")
    if suffix in (".json", ".jsonl"):
        fail(f"--dataset {dataset} is JSON: save it as CSV, or for LEAF's see docs/data.md")
    if suffix in (".npz", ".npy") or zipfile.is_zipfile(path):
        return ARRAYS, path
    return TABLE, path


def check_flags(dataset: str, kind: str, flags: dict[str, Any]) -> None:
    for key, value in flags.items():
        if value is not None and key not in FLAGS[kind]:
            fail(f"{flag_name(key)} does not apply to --dataset {dataset}, which is {kind}")
    low, high = flags["pixel_range"] or (0, 1)
    if not -math.inf < low < high < math.inf:
        fail("--pixel-range takes LOW HIGH, with LOW below HIGH")


def check_data(dataset: str, data: dict[str, Any], pixel_flags: dict[str, Any]) -> None:
    if len(data["classes"]) < 2:
        fail(f"--dataset {dataset} has one class, {data['classes'][0]}, and needs two or more")
    if data["x"].ndim == 2:
        for key, value in pixel_flags.items():
            if value:
                fail(f"{flag_name(key)} needs pixels, and {dataset} holds features")
        return
    low = float(data["x"].min())
    high = float(data["x"].max())
    if high - low < 255 / 8:
        span = f"{low:.3g} to {high:.3g} of 0-255"
        note(f"the pixels span only {span}, under an eighth: --pixel-range stretches them")
