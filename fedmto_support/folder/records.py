"""Reading a run folder's text files, and the state that it is in. It needs no torch."""

import csv
import io
import json
import os
from enum import Enum
from pathlib import Path
from typing import Any

from ..messages import InputError, blame, fail
from . import upgrade
from .upgrade import FORMAT, Config, Row

LEFTOVERS = (".lock", ".owner", ".probe", ".draft", ".DS_Store")  # they leave a folder free
# An earlier release's folder keeps its settings, but for where it and its files are.
NOT_KEPT = {"dataset", "data_dir", "pretrained", "out", "name", "device", "workers", "image_size"}
NOT_KEPT |= {"layout", "columns", "pixel_range", "labels", "mix_code", "dry_run"}


class State(Enum):
    FREE = "free"
    UNFINISHED = "unfinished"
    DIVERGED = "diverged"
    INCOMPLETE = "incomplete"  # it has all its scores, and lacks a file of results
    FINISHED = "finished"


def state_of(folder: Path, config: Config, rows: list[Row]) -> State:
    if not config:
        return State.FREE
    if (folder / "diverged.txt").exists():
        return State.DIVERGED
    if last_round(rows) < config["settings"]["rounds"]:
        return State.UNFINISHED
    if "total" in rows[-1] and lacks_results(folder, config):
        return State.INCOMPLETE
    return State.FINISHED


def lacks_results(folder: Path, config: Config) -> bool:
    return not all((folder / name).exists() for name in config["results"])


def last_round(rows: list[Row]) -> int:
    return rows[-1]["round"] if rows else 0


def read_config(folder: Path) -> Config:
    """In today's format, or {} if the folder is free."""
    with blame(f"{folder} holds something other than a run"):
        names = os.listdir(folder) if folder.exists() else []
        if all(name.startswith(LEFTOVERS) for name in names):
            return {}
        config = upgrade.config(json.loads((folder / "config.json").read_bytes()))
        if config["format"] != FORMAT or "data_fingerprint" not in config["data"]:
            raise ValueError(f"its config.json is not in format {FORMAT} or an earlier one")
        return config


def stored_settings(out: str) -> dict[str, Any]:
    """What a folder keeps unless a flag says otherwise, so that the same command continues it."""
    folder = Path(out).expanduser()
    try:
        config = read_config(folder)
    except InputError:  # which opening it will tell
        return {}
    settings = config.get("settings", {})
    kept = {}
    if "upgraded_from" in config:  # whose defaults were other ones
        kept = {key: value for key, value in settings.items() if key not in NOT_KEPT}
        if not settings["finetune"]:
            del kept["finetune_clip"]
    if settings.get("save_models") or os.path.exists(folder / "models.pt"):
        kept["save_models"] = True
    return kept


def read_metrics(folder: Path | str) -> list[Row]:
    folder = Path(folder).expanduser()
    if not (folder / "config.json").is_file():
        fail(f"{folder} {'is not a run folder' if folder.exists() else 'does not exist'}")
    path = folder / "metrics.jsonl"
    if not path.exists():
        return []
    with blame(f"{path} is damaged", "Restore it, or delete it and run the same command"):
        *lines, last = path.read_text("utf-8-sig").split("\n")
        if last.endswith("}") and last.count("{") == last.count("}"):  # a crash can cut a line
            lines.append(last)
        # As one array, so that the rows share their keys: a report holds 100,000s of them.
        rows = json.loads("[" + ",\n".join(filter(None, lines)) + "]")
        for number, row in enumerate(rows):
            if not is_row(row) or (number and row["round"] <= rows[number - 1]["round"]):
                raise ValueError(f"line {number + 1} is not the next round's scores")
        return upgrade.rows(rows)


def is_row(row: Any) -> bool:
    if not isinstance(row, dict):
        return False
    numbers = ["round", "seconds", "bytes"]
    if "also" not in row and row.get("total") is None:
        return False
    if any(row.get("total", [])):
        numbers += ["accuracy", "std", "loss"]
    return all(isinstance(row.get(key), int | float) for key in numbers)


def read_predictions(folder: Path, config: Config) -> list[list[str]]:
    """The rows of predictions.csv below its header."""
    path = folder / "predictions.csv"
    with blame(f"{path} is damaged", "Restore it, or delete it and run the same command"):
        text = path.read_bytes().decode("utf-8-sig")
        _, *rows = csv.reader(io.StringIO(text, newline=""))
        expected = sum(map(sum, config["data"]["test_counts"]))
        width = 4 + len(config["data"]["classes"])
        whole_rows = sum(len(row) == width for row in rows)
        if len(rows) != expected or whole_rows != expected or not text.endswith("\n"):
            raise ValueError(f"it is not the {expected:,} whole rows that the run scored")
        return rows
