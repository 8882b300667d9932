"""A run's state as a file of tensors and plain values, which loads without running any code."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..messages import blame, fail
from . import upgrade

Checkpoint = dict[str, Any]  # round, state, rows, and what --keep-best carries
PLAIN = (type(None), bool, int, float, complex, str, bytes)
NUMPY = "a NumPy value"  # marks a tensor that stands for one


def encoded(checkpoint: Checkpoint) -> Checkpoint:
    state = {key: plain(value, key) for key, value in checkpoint["state"].items()}
    return checkpoint | {"state": state, "rows": json.dumps(checkpoint["rows"])}


def plain(value: Any, name: str) -> Any:
    if isinstance(value, torch.Tensor) or type(value) in PLAIN:
        return value
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufc":
        return NUMPY, torch.from_numpy(np.array(value))
    if isinstance(value, dict):
        keys = [key.item() if isinstance(key, np.generic) else plain(key, name) for key in value]
        return dict(zip(keys, [plain(item, name) for item in value.values()], strict=True))
    if type(value) in (list, tuple, set):
        return type(value)(plain(item, name) for item in value)
    kind = type(value).__name__
    fail(f"state.{name} holds a {kind}: keep tensors and numbers, or lists and dicts of them")


def restored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: restored(item) for key, item in value.items()}
    if not isinstance(value, list | tuple | set):
        return value
    if isinstance(value, tuple) and value and isinstance(value[0], str) and value[0] == NUMPY:
        return value[1].cpu().numpy()[()]
    return type(value)(restored(item) for item in value)


def read(path: Path, device: str, metrics: list[upgrade.Row], eval_every: int) -> Checkpoint:
    with blame(f"{path} is damaged", "Restore it, or delete it"):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check
                raise ValueError("a checksum does not match")
        stored = torch.load(path, map_location=device, weights_only=True)
        if "rows" in stored:
            stored["rows"] = json.loads(stored["rows"])
    with blame(path, "Restore that, or delete both to start this run again"):
        stored = upgrade.checkpoint(stored, metrics, eval_every)
    return stored | {"state": restored(stored["state"])}
