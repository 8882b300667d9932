"""When two runs are the same. This decides what is continued, reused, and merged in a table."""

from typing import Any

from ..messages import command, few, flag_name
from .upgrade import Config

# Settings that decide no score, or only through the data, whose fingerprints then tell.
IMMATERIAL = {"workers", "device", "out", "name", "save_models", "mix_code", "dry_run"}
IMMATERIAL |= {"dataset", "data_dir", "layout", "columns", "labels", "pixel_range"}
# Runs compete only if they agree in these. Any other setting is a part of the method.
TASK_SETTINGS = {"split", "beta", "classes_per_client", "noise", "clients", "fraction", "rounds"}
TASK_SETTINGS |= {"model", "batch_size", "local_epochs", "validate", "pool", "keep_best"}
TASK_SETTINGS |= {"new_clients", "join_round", "pretrained", "image_size"}
DATA = {  # with what a difference means
    "data_fingerprint": "on another --dataset, or samples that are now left out or read otherwise",
    "shape": "on samples of another shape",
    "groups_fingerprint": "with other groups, identical pictures or validation samples than now",
    "pictures_fingerprint": "on the features of other pictures than this --dataset's",
    "pretrained_fingerprint": "with other weights in --pretrained",
}
Identity = dict[str, dict[str, Any]]


def identity(config: Config) -> Identity:
    """All that decides a run's scores, in four parts.

    task     the data and the protocol: a table's column
    method   the script and its settings: a table's row
    draw     what differs between the runs of one cell
    code     the script, common.py, and the user's modules that the script imports
    """
    data = config["data"]
    settings = {key: value for key, value in config["settings"].items() if key not in IMMATERIAL}
    if settings["split"] not in ("dirichlet", "quantity"):
        del settings["beta"]
    if settings["split"] != "pathological":
        del settings["classes_per_client"]
    if not settings["pretrained"]:  # the shape tells, and a size that resizes nothing is none
        del settings["image_size"]
    if not settings["finetune"]:
        del settings["finetune_clip"]

    draw = {key: settings.pop(key) for key in ("seed", "fold")}
    draw |= {key: data.get(key) for key in ("partition_fingerprint", "label_counts")}
    task = {key: settings.pop(key) for key in TASK_SETTINGS if key in settings}
    task |= {key: data.get(key) for key in DATA}
    task["test_set"] = draw["fold"] if isinstance(draw["fold"], str) else "blocks"
    return {
        "task": task,
        "method": {"algorithm": config["algorithm"]} | settings,
        "draw": draw,
        "code": {"source_fingerprint": config["code"].get("source_fingerprint")},
    }


def differences(old: Config, new: Config, *parts: str) -> set[str]:
    """The keys that both runs have in these parts of their identities, with other values."""
    then = identity(old)
    now = identity(new)
    shared = [(part, key) for part in parts for key in then[part].keys() & now[part].keys()]
    return {key for part, key in shared if then[part][key] != now[part][key]}


def conflict(old: Config, new: Config) -> str:
    """In words, all that bars `new` from continuing `old`, but for its code. Or else ""."""
    keys = differences(old, new, "task", "method", "draw") - {"rounds", "test_set"}
    if "algorithm" in keys:
        return f"was run with the script {old['algorithm']}, not {new['algorithm']}"
    then = old["settings"]
    now = new["settings"]
    if "shape" in keys:
        keys.add("image_size")
    if then["keep_best"] and now["save_models"] and not then["save_models"]:
        keys.add("save_models")  # the best round so far has left no models
    if "data_fingerprint" in keys:  # other data settles this otherwise
        keys.discard("fold")
    if None in (then["pool"], now["pool"]):  # it makes no difference to that data
        keys.discard("pool")

    flags = [as_flag(key, then[key]) for key in now if key in keys and then.get(key) != now[key]]
    if flags:
        flags.sort(key=lambda flag: flag.startswith("no "))
        return "was run with " + " ".join(flags).replace(" no --", " and no --")
    for key, meaning in DATA.items():
        if key in keys:
            return f"was run {meaning}"
    return "was run on another partition of the data" if keys else ""


def as_flag(key: str, value: Any) -> str:
    if value is None or value is False:
        return f"no {flag_name(key)}"
    if value is True:
        return flag_name(key)
    values = value if isinstance(value, list) else [value]
    return command([flag_name(key), *map(str, values)])


def renaming(old: Config, new: Config) -> str:
    """A finished run's files hold its names, which only more rounds would write again."""
    for key in "classes", "client_names":
        if old["data"][key] and old["data"][key] != new["data"][key]:
            return f"finished with the {key.replace('_', ' ')} {few(old['data'][key])}"
    return ""
