"""From parsed flags to config.json: all that a run depends on, and whether two runs agree in it."""

import json
import os
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .console import command, few, note, say
from .datasets import encoder, load_data
from .datasets.base import Data, Parts, index_labels, own_sides, split_of
from .errors import fail
from .flags import flag_name, note_unused, updated, was_given
from .machine import CORES
from .records import FORMAT, MAY_DIFFER, Config, fingerprint, source_fingerprint

PATHS = ("dataset", "data_dir", "out", "pretrained")
SPLIT_FLAGS = {  # those that each split reads
    "dirichlet": {"clients", "beta"},
    "quantity": {"clients", "beta"},
    "pathological": {"clients", "classes_per_client"},
    "iid": {"clients"},
    "given": set(),
}
FOR_PIXELS = ("cnn", "small", "resnet18-gn")


def settle(script: str, args: Namespace) -> Namespace:
    """The settings with what the flags left open, as far as that needs no data."""
    algorithm, stamp = Path(script).stem, time.strftime("%Y%m%d-%H%M%S")
    out = Path(args.out or f"runs/{algorithm}-{stamp}-{os.urandom(2).hex()}").expanduser()
    workers = args.workers or (CORES if args.device.startswith("cpu") else 1)
    saves = args.save_models or os.path.exists(out / "models.pt")  # or that file would go stale
    args = updated(args, out=str(out), workers=workers, save_models=saves)
    if args.device.startswith("mps") and workers > 1:
        fail("--device mps aborts with two threads: pass --workers 1")
    if args.join_round and not args.new_clients:
        fail("--join-round needs --new-clients")
    if (args.join_round or 0) > args.rounds:
        note(f"--join-round {args.join_round} lies past --rounds {args.rounds}, so nobody joins")
    if args.validate and args.keep_best:
        fail("--keep-best picks a round by the samples that --validate scores: pass only one")
    if args.finetune and (not args.pretrained or was_given(args, "model")):
        fail("--finetune needs --pretrained, whose network takes the place of --model")
    if args.dry_run:
        say(json.dumps({"script": script, "settings": vars(args)}, default=str))
        sys.exit()
    return args


def with_data(args: Namespace) -> tuple[Namespace, Data]:
    """The data, and the settings with what depends on it."""
    if args.finetune:
        side = args.image_size or encoder.load(args.pretrained, None).side
        args = updated(args, image_size=side, model="pretrained")
    data = load_data(args)
    split, clients, pool = split_of(data, args), args.clients, args.pool
    unused = {"clients", "beta", "classes_per_client"} - SPLIT_FLAGS[split]
    note_unused(args, f"with the {split} split", *sorted(unused))
    if split == "given":
        clients = len(np.unique(data.client if data.client is not None else []))
        if not clients:
            fail(f"--split given needs data that names its clients, and {args.dataset} does not")
        validation = own_sides(data, updated(args, pool=False))[1]
        if data.test is not None and validation is None:
            note_unused(args, "for clients that have their own test samples", "pool")
            pool = None  # it makes no difference
    elif data.client is not None:
        note(f"the data's own clients are ignored: --split is {split}")
    if args.new_clients >= clients:
        fail(f"--new-clients {args.new_clients} leaves none of {clients} clients to train")
    return updated(args, split=split, clients=clients, pool=pool, model=model_for(data, args)), data


def model_for(data: Data, args: Namespace) -> str:
    if data.x.ndim > 2 and not encoder.is_frozen(args):
        return args.model
    asked = [flag_name(key) for key in ("augment", "noise") if vars(args)[key]]
    if was_given(args, "model") and args.model in FOR_PIXELS:
        asked.append(f"--model {args.model}")
    if asked:
        fail(f"{asked[0]} needs pixels, and this run trains on features")
    return "features" if args.model in FOR_PIXELS else args.model


def identify(data: Data, args: Namespace) -> Config:
    """What tells this data, and the lines drawn through it, from any other."""

    def of(*columns: np.ndarray | None, x: tuple[np.ndarray, ...] = ()) -> str:
        return fingerprint(*x, *(index_labels(c)[0] for c in columns if c is not None))

    test, validation = own_sides(data, args)
    drawn = args.split != "given" or test is None or args.validate or args.keep_best
    group = data.group if drawn else None
    found: Config = {"data_fingerprint": of(data.y, data.client, data.test, x=(data.x,))}
    if test is None and data.test is not None and data.client is None:  # --pool ignores it
        found["unpooled_fingerprint"] = found["data_fingerprint"]
        found["data_fingerprint"] = of(data.y, x=(data.x,))
    if validation is not None or group is not None:
        found["groups_fingerprint"] = of(validation, group)
    if args.pretrained:
        found["pretrained_fingerprint"] = encoder.identity(args.pretrained)
    stored = list(data.x.shape[1:])  # [H, W, C], before --image-size resizes arrays
    side = args.image_size if stored[:2] != [args.image_size] * 2 else None
    return found | {"stored_shape": stored, "resized_to": side, "classes": data.classes}


def settings_of(script: str, args: Namespace) -> Config:
    """As JSON gives them back, and of a path only its last part, so that a folder can be shared."""
    paths = {key: Path(os.path.abspath(vars(args)[key])).name for key in PATHS if vars(args)[key]}
    algorithm = Path(script).stem
    settings = {"algorithm": algorithm, **vars(args), **paths, "name": args.name or algorithm}
    return json.loads(json.dumps(settings, default=str))


def describe(script: str, args: Namespace, data: Data, parts: Parts, shape: list[int]) -> Config:
    def counts(*samples: np.ndarray) -> list[int]:
        return np.bincount(data.y[np.concatenate(samples)], minlength=len(data.classes)).tolist()

    test, validation = own_sides(data, args)
    scored = "a quarter of each client, drawn by the seed" if args.pool else "a fixed quarter"
    if test is not None:
        scored = "the data's own test samples"
    held = "a fifth of the training samples" if validation is None else "the validation samples"
    if args.keep_best:
        scored += f"; {held} pick the round"
    features = data.x.ndim == 2 or encoder.is_frozen(args)
    python, versions = sys.version.split()[0], {"torch": torch, "numpy": np}
    return {
        "format": FORMAT,
        **settings_of(script, args),
        **identify(data, args),
        "settings": list(vars(args)),
        "shape": shape,
        "pixels": None if features else [float(data.x.min()), float(data.x.max())],
        "from_files": bool(data.files),
        "picture_ranges": data.picture_ranges,
        "groups": data.grouping,
        "scored_on": held if args.validate else scored,
        "client_names": list(parts),
        "label_counts": [counts(*part) for part in parts.values()],
        "test_counts": [counts(part.test) for part in parts.values()],
        "source_fingerprint": source_fingerprint(script),
        "versions": {"python": python} | {k: str(v.__version__) for k, v in versions.items()},
    }


def as_flag(key: str, value: Any) -> str:
    if value is None or value is False:
        return f"no {flag_name(key)}"
    values = [] if value is True else value if isinstance(value, list) else [value]
    return command([flag_name(key), *map(str, values)])


def conflict(old: Config, new: Config) -> str:
    """All that bars `new` from continuing `old`, in words, or ""."""
    if old["algorithm"] != new["algorithm"]:
        return f"was run with the script {old['algorithm']}, not {new['algorithm']}"
    keys = [key for key in new["settings"] if key in old and key not in MAY_DIFFER]
    differing = {key: old[key] for key in keys if old[key] != new[key]}
    if None in (old["pool"], new["pool"]):
        differing.pop("pool", None)
    stored = (old["stored_shape"] or new["stored_shape"])[:2]
    side = old["image_size"] if stored != [old["image_size"]] * 2 else None
    if new["pretrained"]:  # without a size, that network's own counts
        resized = old["image_size"] != new["image_size"]
    else:  # a size that resizes nothing counts as none; picture files are stored at theirs
        sized = old["image_size"] or new["image_size"]
        resized = side != new["resized_to"] or (sized and stored != new["stored_shape"][:2])
    if resized:
        differing["image_size"] = old["image_size"]
    if old["keep_best"] and new["save_models"] and not old["save_models"]:
        differing["save_models"] = False  # the best round so far has left no models
    if differing:
        flags = sorted((as_flag(*item) for item in differing.items()), key=lambda f: f[0] != "-")
        return "was run with " + " ".join(flags).replace(" no --", " and no --")
    if old["data_fingerprint"] not in (new["data_fingerprint"], new.get("unpooled_fingerprint")):
        return (
            "was run on another --dataset, or with samples that are now left out or read otherwise"
        )
    if old.get("groups_fingerprint") != new.get("groups_fingerprint"):
        return "was split with other groups, identical pictures or validation samples than now"
    if old.get("pretrained_fingerprint") != new.get("pretrained_fingerprint"):
        return f"was run with other weights in --pretrained {old['pretrained']}"
    return ""


def renamed(old: Config, new: Config) -> str:
    """A finished run's files hold its names, which only more rounds would write again."""
    for key in "classes", "client_names":
        if old[key] and new.get(key, old[key]) != old[key]:
            return f"finished with the {key.replace('_', ' ')} {few(old[key])}"
    return ""
