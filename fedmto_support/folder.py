"""The run folder: writing to it safely, and starting or continuing what it holds."""

import json
import os
import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from .config import conflict
from .console import note, warn
from .errors import blame, fail
from .records import FORMAT, Row, read_metrics

LEFTOVERS = {".lock", ".draft", ".DS_Store"}  # a folder with nothing else is free


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint = path, path / "checkpoint.pt"

    def write(self, name: str, content: Any, append: bool = False) -> None:
        """Text or tensors. A crash leaves the old file or the new, or half an appended line."""
        path = self.path / name
        draft = path if append else self.path / ".draft"
        advice = f"If the disk is full, free some and continue with --out {self.path}"
        with blame(f"cannot write {path}", advice):
            with open(draft, "ab" if append else "wb") as file:
                if isinstance(content, str):
                    file.write(content.encode())
                else:
                    torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)

    def read_config(self) -> dict[str, Any]:
        """The folder's config, or {} if the folder is free."""
        with blame(f"--out {self.path} holds something other than a run", "Choose another folder"):
            if not self.path.exists() or set(os.listdir(self.path)) <= LEFTOVERS:
                return {}
            old = json.loads((self.path / "config.json").read_bytes())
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

        rows = read_metrics(self.path)
        if rows and rows[-1]["round"] >= args.rounds:
            return self._finished(old, args, rows[-1]["round"]), rows
        if self.checkpoint.exists():
            done, saved = self.read_checkpoint(args.device)
            vars(state).update(saved)
            rows = [row for row in rows if row["round"] <= done]
            if done >= args.rounds or len(rows) < done // args.eval_every:
                fail(
                    f"{self.checkpoint} is at round {done}, past metrics.jsonl: raise --rounds, or delete it"
                )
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

    def _finished(self, old: dict[str, Any], args: Namespace, done: int) -> int:
        if args.save_models and not old["save_models"]:
            fail(
                f"{self.path} finished without --save-models: to get them, add --rounds {done + 1}"
            )
        note(f"this run is finished, at round {done}")
        return done
