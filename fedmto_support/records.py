"""What a run folder's text files hold. Reading them needs no torch."""

import hashlib
import json
from pathlib import Path
from typing import Any

from .errors import blame

FORMAT = 2
# The settings that a run may change when it continues. The data's fingerprint covers the last.
MAY_DIFFER = {"rounds", "workers", "device", "out", "name", "save_models"}
MAY_DIFFER |= {"dataset", "data_dir", "layout", "columns", "pixel_range"}
BLOWN_UP = 100  # a weight or a mean loss above this; healthy runs stay under 10 and 25
Row = dict[str, Any]  # a line of metrics.jsonl


def upgrade(config: dict[str, Any]) -> dict[str, Any]:
    """A config of an earlier format, as this one would have it."""
    if config.get("format") == 1:
        first = {"first_weight": 1.0} if "weight_epochs" in config else {}
        return first | config | {"format": FORMAT, "pool": True}
    return config


def blew_up(row: Row) -> bool:
    return row.get("blown_up", False) or row.get("loss", 0) > BLOWN_UP


def fingerprint(*parts: Any) -> str:
    digests = b"".join(hashlib.sha256(part).digest() for part in parts)
    return hashlib.sha256(digests).hexdigest()[:16]


def source_fingerprint(script: str | Path) -> str:
    """Of all the code behind a result: the script, if it is a file, common.py and this package."""
    package = Path(__file__).parent
    files = [Path(script), package.parent / "common.py", *sorted(package.rglob("*.py"))]
    return fingerprint(*(file.read_bytes() for file in files if file.is_file()))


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


class Outcome(int):
    """A finished run, without its data.

    It is the number 0 because an installed command ends with sys.exit(main()), and must succeed.
    """

    metrics: list[Row]
    config: dict[str, Any]
    folder: Path

    @classmethod
    def of(cls, metrics: list[Row], config: dict[str, Any], folder: Path) -> "Outcome":
        outcome = cls(0)
        outcome.metrics, outcome.config, outcome.folder = metrics, config, folder
        return outcome

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, Outcome) else other == 0

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"<run in {self.folder}: {self.metrics[-1]['accuracy']:.2f}% at its end>"
