"""What a run folder's text files hold. Reading them needs no torch."""

import hashlib
import json
from pathlib import Path
from typing import Any

from .errors import blame

FORMAT = 1
# The settings that a run may change when it continues. The data's fingerprint covers the last.
MAY_DIFFER = {"rounds", "workers", "device", "out", "name", "save_models"}
MAY_DIFFER |= {"dataset", "data_dir", "layout", "columns", "pixel_range"}
Row = dict[str, Any]  # a line of metrics.jsonl


def fingerprint(*parts: Any) -> str:
    digests = b"".join(hashlib.sha256(part).digest() for part in parts)
    return hashlib.sha256(digests).hexdigest()[:16]


def source_fingerprint(script: str | Path) -> str:
    """Of all the code behind a result: the script, `common.py` and this package."""
    package = Path(__file__).parent
    files = [Path(script), package.parent / "common.py", *sorted(package.rglob("*.py"))]
    return fingerprint(*(file.read_bytes() for file in files))


def read_metrics(folder: Path) -> list[Row]:
    path = folder / "metrics.jsonl"
    if not path.exists():
        return []
    with blame(path):
        *lines, last = path.read_text("utf-8-sig").split("\n")
        if last.endswith("}") and last.count("{") == last.count("}"):  # a crash can cut a line
            lines.append(last)
        return [json.loads(line) for line in lines if line]
