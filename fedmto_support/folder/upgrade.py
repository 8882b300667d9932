"""Run folders of earlier releases, as this one would have written them.

Nothing else knows formats 1 and 2. Both had settings, data and code side by side in config.json.
"""

import copy
import hashlib
from pathlib import Path
from typing import Any

FORMAT = 3
Config = dict[str, Any]
Row = dict[str, Any]

CODE = ["source_fingerprint", "source_changed", "versions"]
FORMAT_1_FACTS = "format algorithm shape classes label_counts at_default stored_shape pixels"
FORMAT_1_FACTS += " client_names data_fingerprint"
FORMAT_1_SETTINGS = {  # what its runs did, where it had no flag
    "augment": False,
    "new_clients": 0,
    "join_round": None,
    "layout": None,
    "columns": None,
    "momentum": 0.0,
    "weight_decay": 0.0,
    "lr_decay": 1.0,
    "pixel_range": None,
    "pool": True,
    "keep_best": False,
    "pretrained": None,
    "finetune": False,
}


def config(stored: Config) -> Config:
    if stored["format"] == 1:
        stored = from_format_1(stored)
    if stored["format"] == 2:
        stored = from_format_2(stored)
    return stored


def from_format_1(old: Config) -> Config:
    settings = dict(FORMAT_1_SETTINGS)
    if "weight_epochs" in old:
        settings["first_weight"] = 1.0
    others = [*FORMAT_1_FACTS.split(), *CODE]
    settings |= {key: value for key, value in old.items() if key not in others}

    channels, *size = old["shape"]
    from_arrays = channels == 1 or old["dataset"].endswith(".npz")
    was_resized = from_arrays and old["image_size"]
    facts = {"client_names": None, "stored_shape": None if was_resized else [*size, channels]}
    if scale := old.get("pixel_range"):
        fits_bytes = not from_arrays and scale[0] >= 0 and scale[1] <= 255
        facts["picture_ranges"] = [scale if fits_bytes else [0, 255], scale]
    return facts | settings | old | {"format": 2, "settings": list(settings), "upgraded_from": 1}


def from_format_2(old: Config) -> Config:
    settings = {key: old[key] for key in old["settings"] if key in old}
    settings.setdefault("fold", "random")
    settings["finetune_clip"] = 0.0
    if old.get("algorithm") in ("apfl", "ditto") or "weight_epochs" in settings:
        settings.setdefault("own_lr", settings["lr"])
    if old.get("algorithm") == "fedper":  # a client that had never trained fitted no head
        all_train = settings["fraction"] == 1 and not settings["new_clients"]
        settings.setdefault("head_epochs", 5 if all_train else 0)

    others = ["format", "algorithm", "settings", "upgraded_from", "at_default", *CODE]
    facts = ["groups", "shape", "floor", "classes", "pixels"]  # they overwrote a flag of their name
    data = {key: old[key] for key in old if key in facts or key not in [*others, *settings]}
    data["scored_apart"] = settings["new_clients"]
    return {
        "format": FORMAT,
        "upgraded_from": old.get("upgraded_from", 2),
        "algorithm": old.get("algorithm"),
        "results": ["models.pt"] if settings.get("save_models") else [],
        "settings": {key: value for key, value in settings.items() if key not in facts},
        "data": data,
        "code": {key: old[key] for key in CODE if key in old} | {"comparable": False},
    }


def completed(old: Config, new: Config, pretrained: str | None = None) -> Config:
    """`old` with what its release did not record, from a run that agrees in all that it did.

    `pretrained` is the name or the folder of that run's network.
    """
    if "upgraded_from" not in old or "partition_fingerprint" in old["data"]:
        return old
    old = copy.deepcopy(old)
    then = old["data"]
    now = new["data"]
    if then["data_fingerprint"] == now.get("unpooled_fingerprint"):  # it covered an unused array
        then["data_fingerprint"] = now["data_fingerprint"]
    if then["data_fingerprint"] != now["data_fingerprint"]:
        return old
    if new["settings"]["pool"] is None and old["settings"]["split"] == "given":
        old["settings"]["pool"] = None
    then["partition_fingerprint"] = now.get("partition_fingerprint")
    if then.get("from_files") == now.get("from_files"):
        then["pictures_fingerprint"] = now.get("pictures_fingerprint")
    if has_weights(old, pretrained or new["settings"]["pretrained"]):
        then["pretrained_fingerprint"] = now.get("pretrained_fingerprint")
    return old


def has_weights(old: Config, pretrained: str | None) -> bool:
    """Format 2 knew a hub's network by its name, and a folder's by some of its files."""
    stored = old["data"].get("pretrained_fingerprint")
    if not pretrained or not Path(pretrained).expanduser().is_dir():
        return stored == pretrained
    paths = sorted(Path(pretrained).expanduser().iterdir())
    kept = [path for path in paths if path.suffix in (".json", ".safetensors", ".bin", ".pth")]
    value = b"".join(hashlib.sha256(path.read_bytes()).digest() for path in kept)
    for _ in range(3):
        value = hashlib.sha256(value).digest()
    return stored == value.hex()[:16]


def rows(stored: list[Row]) -> list[Row]:
    """--keep-best took the first round with the best validation accuracy, and stored no mark."""
    best = None
    for row in stored:
        if "validation" in row and "best_round" not in row and "after" not in row:
            if best is None or row["validation"]["accuracy"] > best["validation"]["accuracy"]:
                best = row
            row["best_round"] = best["round"]
    return stored


def checkpoint(stored: dict[str, Any], metrics: list[Row], eval_every: int) -> dict[str, Any]:
    """It held no scores, so metrics.jsonl must."""
    if "rows" in stored:
        return stored
    due = set(range(eval_every, stored["round"] + 1, eval_every))
    if lost := due - {row["round"] for row in metrics}:
        raise ValueError(f"metrics.jsonl lacks round {min(lost)}, which it is past")
    return stored | {"rows": [row for row in metrics if row["round"] <= stored["round"]]}
