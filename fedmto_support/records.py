"""What a run folder's text files hold, in this format and in older ones. It needs no torch."""

import ast
import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from .errors import blame

FORMAT = 2
# The settings that a run may change when it continues. The data's fingerprint covers the last.
MAY_DIFFER = {"rounds", "workers", "device", "out", "name", "save_models", "mix_code", "dry_run"}
MAY_DIFFER |= {"dataset", "data_dir", "layout", "columns", "pixel_range", "image_size"}
BLOWN_UP = 100  # a weight or a mean loss above this; healthy runs stay under 10 and 25
Config = dict[str, Any]
Row = dict[str, Any]  # a line of metrics.jsonl


class Outcome(NamedTuple):
    """A finished run, without its data, so that a sweep can keep many."""

    metrics: list[Row]
    config: Config
    folder: Path


def upgrade(config: Config) -> Config:
    """A config of any earlier format as this one has it. Nothing else knows of older folders."""
    if config["format"] != 1:
        return config
    then: Config = dict(augment=False, new_clients=0, join_round=None, layout=None, columns=None)
    then |= dict(momentum=0.0, weight_decay=0.0, lr_decay=1.0, pixel_range=None)
    then |= dict(pool=True, keep_best=False, pretrained=None, finetune=False, upgraded_from=1)
    facts = "format algorithm shape classes label_counts at_default stored_shape pixels versions"
    facts += " client_names data_fingerprint source_fingerprint source_changed"
    then |= dict(client_names=None, settings=[key for key in config if key not in facts.split()])
    if "weight_epochs" in config:
        then["first_weight"] = 1.0
    channels, *size = config["shape"]
    arrays = channels == 1 or config["dataset"].endswith(".npz")
    then["stored_shape"] = None if arrays and config["image_size"] else [*size, channels]
    if scale := config.get("pixel_range"):
        shallow = not arrays and scale[0] >= 0 and scale[1] <= 255
        then["picture_ranges"] = [scale if shallow else [0, 255], scale]
    return then | config | {"format": FORMAT}


def read_config(folder: Path) -> Config:
    config = upgrade(json.loads((folder / "config.json").read_bytes()))
    if config["format"] != FORMAT or "data_fingerprint" not in config:
        raise ValueError(f"its config.json is not in format {FORMAT} or an earlier one")
    return config


def read_metrics(folder: Path | str) -> list[Row]:
    path = Path(folder).expanduser() / "metrics.jsonl"
    if not path.exists():
        return []
    with blame(path, "Restore it, or delete it and checkpoint.pt to start again"):
        *lines, last = path.read_text("utf-8-sig").split("\n")
        if last.endswith("}") and last.count("{") == last.count("}"):  # a crash can cut a line
            lines.append(last)
        # As one array, so that the rows share their keys: a report holds 100,000s of them.
        return json.loads("[" + ",\n".join(filter(None, lines)) + "]")


def result_of(rows: list[Row]) -> Row:
    """The last round, or with --keep-best the first that is best on validation data."""
    if "validation" in rows[-1]:
        return max(rows, key=lambda row: row["validation"]["accuracy"])
    return rows[-1]


def as_text(cell: str) -> str:
    """For a CSV file: a spreadsheet would run a cell that starts like a formula."""
    formula = re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"[+-][\d.]+", cell)
    return f"'{cell}" if formula else cell


def fingerprint(*parts: Any) -> str:
    digests = b"".join(hashlib.sha256(part).digest() for part in parts)
    return hashlib.sha256(digests).hexdigest()[:16]


def outline(node: Any) -> Any:
    """A syntax tree without its docstrings, and without the empty fields of newer Pythons."""
    if isinstance(node, list):
        return [outline(item) for item in node if not is_docstring(item)]
    if isinstance(node, ast.AST):
        fields = ((key, value) for key, value in ast.iter_fields(node) if value not in (None, []))
        return [type(node).__name__, {key: outline(value) for key, value in fields}]
    return node


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def source_fingerprint(script: str | Path) -> str:
    """Of the code in the script, if it is a file, and in common.py."""
    files = Path(script), Path(__file__).parent.parent / "common.py"
    trees = [ast.parse(file.read_bytes()) for file in files if file.is_file()]
    return fingerprint(ascii(outline(trees)).encode())
