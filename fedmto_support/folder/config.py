"""What goes into a new run's config.json."""

import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from ..digests import combine, digest, fingerprint
from .upgrade import FORMAT, Config

PATHS = ("dataset", "data_dir", "out", "pretrained")


def path_of(algorithm: str, out: str | None) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    return Path(out or f"runs/{algorithm}-{stamp}-{os.urandom(2).hex()}").expanduser()


def build(
    algorithm: str,
    path: Path,
    settings: dict[str, Any],
    facts: dict[str, Any],
    arrays: dict[str, Any],
    parts: dict[str, Any],
) -> Config:
    """Of a path only the last part is stored, so that a folder can be shared."""
    stored = settings | {"out": path}
    stored |= {key: Path(os.path.abspath(stored[key])).name for key in PATHS if stored[key]}

    data = facts | dict(arrays["about"]) | fingerprints(arrays, settings)
    data["stored_shape"] = list(arrays["x"].shape[1:])  # before --image-size resizes arrays
    samples = [rows.astype(np.int64) for part in parts.values() for rows in part]
    data["partition_fingerprint"] = fingerprint(*samples)
    if settings["split"] == "given" and arrays["group"] is not None:  # a report resamples them
        data["test_groups"] = [arrays["group"][test].tolist() for _, test, _ in parts.values()]
        data["named_groups"] = bool(arrays["ids"])

    results = ["predictions.csv", "models.pt"] if settings["save_models"] else ["predictions.csv"]
    config = {"format": FORMAT, "algorithm": algorithm, "results": results}
    return json.loads(json.dumps(config | {"settings": stored, "data": data}, default=str))


def fingerprints(arrays: dict[str, Any], settings: dict[str, Any]) -> dict[str, str]:
    def digests(*keys: str) -> list[bytes]:
        columns = [arrays[key] for key in keys if arrays[key] is not None]
        return [digest(np.unique(column, return_inverse=True)[1]) for column in columns]

    found = {"data_fingerprint": combine([arrays["digest"], *digests("y", "client", "test")])}
    if settings["pool"] and arrays["test"] is not None and arrays["client"] is None:
        found["unpooled_fingerprint"] = found["data_fingerprint"]
        found["data_fingerprint"] = combine([arrays["digest"], *digests("y")])

    groups_matter = settings["split"] != "given" or arrays["used_test"] is None
    groups_matter = groups_matter or settings["validate"] or settings["keep_best"]
    keys = ["used_validation", "group"] if groups_matter else ["used_validation"]
    if digests(*keys):
        found["groups_fingerprint"] = combine(digests(*keys))
    return found
