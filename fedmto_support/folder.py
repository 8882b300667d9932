"""The run folder: starting or continuing what it holds, and writing to it."""

import csv
import io
import json
import os
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import torch

from . import writing
from .config import conflict, renamed
from .console import note, warn
from .errors import blame, fail
from .records import Config, Row, as_text, read_config, read_metrics

LEFTOVERS = (".lock", ".owner", ".probe", ".draft", ".DS_Store")  # they leave a folder free
Checkpoint = dict[str, Any]  # round and state, and what the logbook carries from round to round


def as_lines(rows: list[Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def predictions(config: Config, images: Sequence[Sequence[str]], answers: Sequence[Any]) -> bytes:
    """A row for each scored sample, from each client's labels, answers and logits."""
    text, classes = io.StringIO(), config["classes"]
    table = csv.writer(text)
    table.writerow(["client", "image", "label", "predicted", *(f"p_{name}" for name in classes)])
    for client, own, (*labels, logits) in zip(config["client_names"], images, answers, strict=True):
        columns = (tensor.tolist() for tensor in (*labels, logits.cpu().double().softmax(1)))
        for image, y, guess, p in zip(own, *columns, strict=True):
            names = map(as_text, [client, image, classes[y], classes[guess]])
            table.writerow([*names, *(f"{value:.7g}" for value in p)])
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint, self.metrics = path / "checkpoint.pt", path / "metrics.jsonl"

    def read_config(self) -> Config:
        """The folder's config, or {} if the folder is free."""
        with blame(f"--out {self.path} holds something other than a run", "Choose another folder"):
            names = os.listdir(self.path) if self.path.exists() else []
            free = all(name.startswith(LEFTOVERS) for name in names)
            return {} if free else read_config(self.path)

    def write_config(self, config: Config) -> None:
        lines = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in config.items())
        writing.write({self.path / "config.json": f"{{\n{lines}\n}}\n".encode()})

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.read_config()  # refuses a stranger's folder before a lock is put in it
        with blame(f"--out {self.path} cannot be written"):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock", timeout=0, thread_local=False)
            try:
                lock.acquire()
            except filelock.Timeout:
                fail(f"--out {self.path} is in use by another run")
            except (OSError, NotImplementedError):  # Lustre and NFS may be mounted without locks
                note(f"{self.path} cannot be locked, so take care to start no second run on it")
        try:
            yield
        finally:
            lock.release()

    def read_checkpoint(self, device: str) -> Checkpoint:
        with blame(f"{self.checkpoint} is damaged", "Restore it, or delete it"):
            with zipfile.ZipFile(self.checkpoint) as archive:
                if archive.testzip():  # torch.load does not check
                    raise ValueError("a checksum does not match")
            return torch.load(self.checkpoint, map_location=device, weights_only=True)

    def resume(self, config: Config, named: bool) -> tuple[Config, Checkpoint, list[Row]]:
        """Start or continue. It gives the folder's config, and the state and metrics so far."""
        old, checkpoint = self.read_config(), Checkpoint(round=0, state={})
        if not old:
            self.write_config(config)
            return config, checkpoint, []
        rows, edited = read_metrics(self.path), self._check(old, config)
        config = config if named else config | {"name": old["name"]}
        reached = rows[-1]["round"] if rows else 0
        if reached >= config["rounds"]:
            self._finished(old, config, reached)
            return config, checkpoint | {"round": reached}, rows
        if self.checkpoint.exists():
            checkpoint = self.read_checkpoint(config["device"])
            self._check_metrics(rows, checkpoint["round"], config)
            config = config | {key: old[key] for key in ("source_fingerprint", "versions")}
            if edited or old.get("source_changed"):
                config["source_changed"] = True  # for a report
            if "upgraded_from" in old:
                config["upgraded_from"] = old["upgraded_from"]
            note(f"continuing after round {checkpoint['round']}")
        elif reached >= old["rounds"]:
            advice = "choose another --out for a longer run"
            fail(f"{self.path} finished at round {reached} and has no checkpoint: {advice}")
        elif rows:
            aside = self.path / f"metrics-{time.time_ns()}.jsonl"
            with blame(f"cannot write {aside}"):
                self.metrics.rename(aside)
            note(f"with no checkpoint this run starts again, and its scores move to {aside.name}")
        self.write_config(config)
        (self.path / "diverged.txt").unlink(missing_ok=True)
        return config, checkpoint, [row for row in rows if row["round"] <= checkpoint["round"]]

    def _check(self, old: Config, config: Config) -> bool:
        """Refuse other settings, and say whether the code has changed."""
        edited = old["source_fingerprint"] != config["source_fingerprint"]
        comparable = "upgraded_from" not in old  # or the fingerprint covered comments and plumbing
        barred = edited and comparable and not config["mix_code"]
        if difference := conflict(old, config):
            also = " and pass --mix-code, since the code has changed" if barred else ""
            fail(f"{self.path} {difference}: match it{also}, or choose another --out")
        if barred:
            advice = "choose another --out, or pass --mix-code to go on with it"
            fail(
                f"the code of the script or common.py has changed since {self.path} began: {advice}"
            )
        if edited or old["versions"] != config["versions"]:
            warn(
                f"the {'source has' if edited else 'versions have'} changed since {self.path} began"
            )
        return edited

    def _check_metrics(self, rows: list[Row], done: int, config: Config) -> None:
        due = set(range(config["eval_every"], done + 1, config["eval_every"]))
        if lost := due - {row["round"] for row in rows}:
            fail(
                f"{self.metrics} lacks round {min(lost)}, which checkpoint.pt is past: "
                "restore it, or delete it and checkpoint.pt to start this run again"
            )
        if done >= config["rounds"]:
            fail(f"{self.checkpoint} is at round {done} already: pass --rounds {done + 1} or more")

    def _finished(self, old: Config, config: Config, done: int) -> None:
        if config["save_models"] and not (self.path / "models.pt").exists():
            fail(
                f"{self.path} finished without --save-models: to get them, add --rounds {done + 1}"
            )
        if names := renamed(old, config):
            fail(f"{self.path} {names}: to give it the new names, add --rounds {done + 1}")
        if config["name"] != old["name"]:
            self.write_config(old | {"name": config["name"]})
            note(f"renamed from {old['name']} to {config['name']}")
        note(f"this run is finished, at round {done}")

    def record(self, rows: list[Row], append: bool, files: dict[str, Any]) -> None:
        """Write the rows, or only add the last, and these files of bytes or tensors.

        The files take their space before the line that may finish the run is written, and their
        places after. So a full disk never leaves a finished run without its last state.
        """
        contents: dict[Path, writing.Content] = {
            self.path / name: value if isinstance(value, bytes) else partial(torch.save, value)
            for name, value in files.items()
        }
        with writing.drafted(contents):
            if rows and append:  # a crash may leave half the line, which read_metrics drops
                with blame(f"cannot write {self.metrics}", writing.ADVICE):
                    writing.store(self.metrics, as_lines(rows[-1:]), "ab")
            elif rows:
                writing.write({self.metrics: as_lines(rows)})
