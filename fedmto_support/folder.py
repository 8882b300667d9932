"""The run folder: writing to it safely, and starting or continuing what it holds."""

import json
import os
import zipfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from .config import conflict
from .console import note, warn
from .errors import blame, fail
from .flags import was_given
from .records import FORMAT, Row, read_metrics, upgrade

LEFTOVERS = (".lock", ".owner", ".probe", ".draft", ".DS_Store")  # they leave a folder free


def store(content: Any, path: Path, mode: str) -> None:
    """Text or tensors, through to the disk."""
    with open(path, mode) as file:
        if isinstance(content, str):
            file.write(content.encode())
        else:
            torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint = path, path / "checkpoint.pt"

    def _blame(self, name: str) -> AbstractContextManager[None]:
        advice = f"If the disk is full, free some and continue with --out {self.path}"
        return blame(f"cannot write {self.path / name}", advice)

    def append(self, name: str, line: str) -> None:
        """A crash may leave half the line, which read_metrics drops."""
        with self._blame(name):
            store(line, self.path / name, "ab")

    @contextmanager
    def drafted(self, name: str, content: Any) -> Iterator[None]:
        """Write now, and replace the file on leaving. A crash leaves the old file or the new."""
        draft = self.path / ".draft"
        try:
            with self._blame(name):
                store(content, draft, "wb")
            yield
            with self._blame(name):
                draft.replace(self.path / name)
        finally:
            with suppress(OSError):
                draft.unlink()

    def write(self, name: str, content: Any) -> None:
        with self.drafted(name, content):
            pass

    def read_config(self) -> dict[str, Any]:
        """The folder's config, or {} if the folder is free."""
        with blame(f"--out {self.path} holds something other than a run", "Choose another folder"):
            names = os.listdir(self.path) if self.path.exists() else []
            if all(name.startswith(LEFTOVERS) for name in names):
                return {}
            old = upgrade(json.loads((self.path / "config.json").read_bytes()))
            if old.get("format") != FORMAT or "data_fingerprint" not in old:
                raise ValueError(f"its config.json is not in this release's format {FORMAT}")
            return old

    def write_config(self, config: dict[str, Any]) -> None:
        lines = [f'"{key}": {json.dumps(value)}' for key, value in config.items()]
        self.write("config.json", "{\n" + ",\n".join(lines) + "\n}\n")

    def read_checkpoint(self, device: str) -> tuple[int, dict[str, Any]]:
        with blame(f"{self.checkpoint} is damaged", "Delete it to start this run again"):
            with zipfile.ZipFile(self.checkpoint) as archive:
                if archive.testzip():  # torch.load does not check
                    raise ValueError("a checksum does not match")
            saved = torch.load(self.checkpoint, map_location=device, weights_only=True)
            return saved["round"], saved["state"]

    def resume(
        self, config: dict[str, Any], args: Namespace, state: Namespace
    ) -> tuple[int, list[Row]]:
        """Start or continue: restore `state`, and return the rounds done and their metrics."""
        old = self.read_config()
        if old and (difference := conflict(old, config, args)):
            fail(f"{self.path} {difference}: match it, or choose another --out")
        code = ("source_fingerprint", "versions")
        began_with = {key: old[key] for key in code if old and old[key] != config[key]}
        if began_with:
            warn(f"{' and '.join(began_with)} changed since {self.path} began")

        if old and args.name == config["algorithm"] and not was_given(args, "name"):
            config["name"] = old["name"]

        rows = read_metrics(self.path)
        if rows and rows[-1]["round"] >= args.rounds:
            self._finished(old, config, rows[-1]["round"])
            return rows[-1]["round"], rows
        if self.checkpoint.exists():
            done, saved = self.read_checkpoint(args.device)
            vars(state).update(saved)
            rows = [row for row in rows if row["round"] <= done]
            self._check_metrics(rows, done, args)
            if "source_fingerprint" in began_with or old.get("source_changed"):
                config["source_changed"] = True  # for a report
            config = config | began_with
            note(f"continuing after round {done}")
        else:
            done, rows = 0, []
            if old:
                note("this unfinished run has no checkpoint, so it starts again")
        self.write_config(config)
        self.write("metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        (self.path / "diverged.txt").unlink(missing_ok=True)
        return done, rows

    def _check_metrics(self, rows: list[Row], done: int, args: Namespace) -> None:
        due = set(range(args.eval_every, done + 1, args.eval_every))
        if lost := due - {row["round"] for row in rows}:
            fail(
                f"{self.path / 'metrics.jsonl'} lacks round {min(lost)}, which checkpoint.pt is "
                f"past: restore it, or delete {self.checkpoint} to start this run again"
            )
        if done >= args.rounds:
            fail(f"{self.checkpoint} is at round {done} already: pass --rounds {done + 1} or more")

    def _finished(self, old: dict[str, Any], config: dict[str, Any], done: int) -> None:
        if config["save_models"] and not old["save_models"]:
            advice = f"to get them, add --rounds {done + 1}"
            fail(f"{self.path} finished without --save-models: {advice}")
        if config["name"] != old["name"]:
            self.write_config(old | {"name": config["name"]})
            note(f"renamed from {old['name']} to {config['name']}")
        lack = "" if self.checkpoint.exists() else "; with no checkpoint, more would start it again"
        note(f"this run is finished, at round {done}{lack}")
