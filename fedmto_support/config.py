"""config.json: all that a run depends on, and whether two runs depend on the same."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .datasets.base import Data, Parts, index_labels
from .flags import origin
from .options import OPTIONS
from .parsing import flag_name
from .records import FORMAT, MAY_DIFFER, fingerprint, source_fingerprint

PATHS = ("dataset", "data_dir", "out")


def settings_of(args: Namespace) -> dict[str, Any]:
    return {key: value for key, value in vars(args).items() if not key.startswith("_")}


def algorithm_of(script: str) -> str:
    return Path(script).stem


def data_fingerprint(data: Data, pool: bool) -> str:
    test = None if pool and data.client is None else data.test
    columns = [column for column in (data.y, data.client, test) if column is not None]
    return fingerprint(np.ascontiguousarray(data.x), *(index_labels(c)[0] for c in columns))


def describe(
    script: str, args: Namespace, data: Data, parts: Parts, shape: list[int]
) -> dict[str, Any]:
    settings, defaults = settings_of(args), origin(args).defaults
    labels = [data.y[np.concatenate(samples)] for samples in parts.values()]
    return {
        "format": FORMAT,
        "algorithm": algorithm_of(script),
        **settings,
        # Only the last part of a path, so that a folder can be shared.
        **{key: Path(os.path.abspath(getattr(args, key))).name for key in PATHS},
        # For a report that meets this run beside older ones, which lack the newer settings.
        "at_default": [key for key, value in settings.items() if defaults.get(key, ...) == value],
        "shape": shape,
        "stored_shape": list(data.x.shape[1:]),  # [H, W, C], before --image-size resizes arrays
        "pixels": [float(data.x.min()), float(data.x.max())],
        "classes": data.classes,
        "client_names": list(parts),
        "label_counts": [np.bincount(y, minlength=len(data.classes)).tolist() for y in labels],
        "data_fingerprint": data_fingerprint(data, args.pool),
        "source_fingerprint": source_fingerprint(script),
        "versions": {
            "python": sys.version.split()[0],
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        },
    }


def conflict(old: dict[str, Any], new: dict[str, Any], args: Namespace) -> str:
    """The first difference that bars `new` from continuing `old`, in words, or ""."""
    names = {"algorithm": "the script", "data_fingerprint": "a --dataset with fingerprint"}
    free = MAY_DIFFER - (OPTIONS.keys() - origin(args).options)  # not a script's own --layout
    sides = {run.get("image_size") for run in (old, new)} - {None}
    if all([side, side] == new["stored_shape"][:2] for side in sides):  # neither run resizes
        free = free | {"image_size"}
    names |= {key: flag_name(key) for key in sorted(settings_of(args).keys() - free)}
    defaults = origin(args).defaults  # for a setting that is newer than the folder
    for key, name in names.items():
        was = old.get(key, defaults.get(key))
        if key in new and was != new[key]:
            return f"was run with {name} {was}, not {new[key]}"
    return ""
