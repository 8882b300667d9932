"""Starting or continuing what a run folder holds, and writing to it.

A round's files take their places in this order: results, checkpoint, metrics. So a run whose
metrics are whole has all that it owes, and a checkpoint can restore the metrics up to its round.
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import torch

from .. import storage
from ..messages import blame, command, fail, flag_name, note, warn
from . import checkpoints, identity, records, results, upgrade
from .checkpoints import Checkpoint
from .records import State
from .upgrade import Config, Row

CHECKPOINT_SECONDS = 30


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    records.read_config(folder)  # refuses a stranger's folder before a lock is put in it
    with blame(f"--out {folder} cannot be written"):
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock", timeout=0, thread_local=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            fail(f"--out {folder} is in use by another run")
        except OSError, NotImplementedError:  # Lustre and NFS may be mounted without locks
            note(f"{folder} cannot be locked, so take care to start no second run on it")
    try:
        yield
    finally:
        lock.release()


def as_lines(rows: list[Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_json(value: Any, indent: str = "") -> str:
    """A line for each key, and lists on one line."""
    if not isinstance(value, dict):
        return json.dumps(value)
    inner = indent + "  "
    lines = [f"{inner}{json.dumps(key)}: {as_json(item, inner)}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


class RunFolder:
    """`images` names each client's scored samples, and `pretrained` is that flag as given."""

    def __init__(
        self,
        path: Path,
        config: Config,
        script: Path,
        images: list[list[str]],
        pretrained: str | None,
        command_line: list[str],
    ) -> None:
        self.path = path
        self.config = config
        self.name = config["settings"]["name"]
        self._source = script.read_bytes() if script.is_file() else None
        self._images = images
        self._pretrained = pretrained
        self._given = {word.partition("=")[0] for word in command_line}
        self._rounds = config["settings"]["rounds"]
        self._metrics = path / "metrics.jsonl"
        self._checkpoint = path / "checkpoint.pt"

        if command_line == sys.argv[1:]:
            out = [] if str(path) in command_line else ["--out", str(path)]
            again = command([sys.executable, *sys.orig_argv[1:], *out])
            self.how_to_continue = f"interrupted; continue with: {again}"
        else:  # the flags came from Python
            flag = command(["--out", str(path)])
            self.how_to_continue = f"interrupted; the same call continues with {flag}"

    def conflict(self, old: Config) -> str:
        """What bars this run from continuing `old`, but for its code."""
        return identity.conflict(upgrade.completed(old, self.config, self._pretrained), self.config)

    def later_flag(self, old: Config) -> str:
        """A flag given to this run that `old` never had, and so cannot stand for once ended."""
        gained = self.config["settings"].keys() - old["settings"].keys() - identity.IMMATERIAL
        flags = self._given & set(map(flag_name, gained))
        return f"was run before its script had {min(flags)}" if flags else ""

    @contextmanager
    def opened(self) -> Iterator[Checkpoint]:
        """It gives what the run has done so far, or {}."""
        with locked(self.path):
            self._saved_at = time.perf_counter()
            self._has_written_metrics = False
            yield self._resume()

    def _resume(self) -> Checkpoint:
        old = records.read_config(self.path)
        self.name = self.name or old.get("settings", {}).get("name") or self.config["algorithm"]
        self.config["settings"]["name"] = self.name
        if not old:
            self._write_config(self.config, "source.py")
            return {}

        rows = records.read_metrics(self.path)
        state = records.state_of(self.path, old, rows)
        reached = records.last_round(rows)
        code_has_changed = self._check_same_run(old)
        checkpoint = self._read_checkpoint(rows)
        done = checkpoint.get("round", 0)
        if state is State.FINISHED and reached >= self._rounds and done in (0, reached):
            self._check_finished(old, reached)
            return checkpoint | {"round": reached, "rows": rows}

        ended = done == self._rounds == old["settings"]["rounds"]
        if reached > self._rounds or (done >= self._rounds and not ended):
            least = max(reached, done + 1)
            fail(f"{self.path} is past round {self._rounds}: pass --rounds {least} or more")
        if state is State.FINISHED and not checkpoint:
            advice = "choose another --out for a longer run"
            fail(f"{self.path} finished at round {reached} and has no checkpoint: {advice}")
        if ended and checkpoint["rows"] and records.lacks_results(self.path, self.config):
            checkpoint = {}  # only the rounds themselves can make them again

        if "upgraded_from" in old:
            self.config["upgraded_from"] = old["upgraded_from"]
        source = "source.py"
        if checkpoint:
            note(f"continuing after round {done}")
            if code_has_changed or old["code"].get("source_changed"):
                self.config["code"]["source_changed"] = True  # for a report
                source = f"source-from-round-{done + 1}.py" if code_has_changed else ""
        elif rows:
            aside = self.path / f"metrics-{time.time_ns()}.jsonl"
            with blame(f"cannot write {aside}"):
                self._metrics.rename(aside)
            note(f"this run starts again for lack of a file, and its scores move to {aside.name}")
        self._write_config(self.config, source)
        (self.path / "diverged.txt").unlink(missing_ok=True)
        if ended and checkpoint:  # it was stopped just before its last line of metrics
            storage.write({self._metrics: as_lines(checkpoint["rows"])})
        return checkpoint

    def _check_same_run(self, old: Config) -> bool:
        """Refuse other settings or data, and say whether the code has changed."""
        changed = bool(identity.differences(old, self.config, "code"))
        comparable = old["code"].get("comparable", True)
        barred = changed and comparable and not self.config["settings"]["mix_code"]
        if conflict := self.conflict(old):
            also = " and pass --mix-code, since the code has changed" if barred else ""
            fail(f"{self.path} {conflict}: match it{also}, or choose another --out")
        if barred:
            fail(
                f"the script, a module that it imports or common.py has changed since {self.path} "
                "began: choose another --out, or pass --mix-code to go on with it"
            )
        if changed:
            warn(f"the source has changed since {self.path} began")
        elif old["code"]["versions"] != self.config["code"]["versions"]:
            warn(f"the versions have changed since {self.path} began")
        return changed

    def _read_checkpoint(self, rows: list[Row]) -> Checkpoint:
        if not self._checkpoint.exists():
            return {}
        settings = self.config["settings"]
        return checkpoints.read(self._checkpoint, settings["device"], rows, settings["eval_every"])

    def _check_finished(self, old: Config, reached: int) -> None:
        one_more = f"add --rounds {reached + 1}"
        if self.config["settings"]["save_models"] and not (self.path / "models.pt").exists():
            fail(f"{self.path} finished without --save-models: to get them, {one_more}")
        if later := self.later_flag(old):
            fail(f"{self.path} {later}: choose another --out")
        if names := identity.renaming(old, self.config):
            fail(f"{self.path} {names}: to give it the new names, {one_more}")
        if (self.path / "predictions.csv").exists():
            records.read_predictions(self.path, self.config)
        if self.name != old["settings"]["name"]:
            self._write_config(old | {"settings": old["settings"] | {"name": self.name}}, "")
            note(f"renamed from {old['settings']['name']} to {self.name}")
        note(f"this run is finished, at round {reached}")

    def _write_config(self, config: Config, source: str) -> None:
        """With the script's text, under the name `source`."""
        files = {self.path / "config.json": f"{as_json(config)}\n".encode()}
        if source and self._source:
            files[self.path / source] = self._source
        storage.write(files)

    def _results(self, result: dict[str, Any]) -> dict[Path, storage.Content]:
        if not result:
            return {}
        table = results.predictions(self.config, self._images, result["answers"])
        files: dict[Path, storage.Content] = {self.path / "predictions.csv": table}
        if self.config["settings"]["save_models"]:
            models = results.models(self.config, result, self._pretrained)
            files[self.path / "models.pt"] = partial(torch.save, models)
        return files

    def record(self, checkpoint: Checkpoint, result: dict[str, Any]) -> None:
        """After each round. `result` has the answers and the models behind the run's score."""
        rows = checkpoint["rows"]
        is_last = checkpoint["round"] == self._rounds
        files = self._results(result) if is_last else {}
        if not files and not self._has_written_metrics:  # an earlier end's are now out of date
            (self.path / "predictions.csv").unlink(missing_ok=True)
        if is_last or time.perf_counter() - self._saved_at >= CHECKPOINT_SECONDS:
            files[self._checkpoint] = partial(torch.save, checkpoints.encoded(checkpoint))
            storage.write(files)
            self._saved_at = time.perf_counter()

        if records.last_round(rows) != checkpoint["round"]:
            return
        if self._has_written_metrics:  # a crash may leave half the line, which read_metrics drops
            storage.append(self._metrics, as_lines(rows[-1:]))
        else:
            storage.write({self._metrics: as_lines(rows)})
        self._has_written_metrics = True

    def amend(self, rows: list[Row], result: dict[str, Any]) -> None:
        """For a score after the last round. The checkpoint stays, so a longer run drops it."""
        with locked(self.path):
            storage.write(self._results(result) | {self._metrics: as_lines(rows)})

    def mark_diverged(self, number: int) -> None:
        storage.write({self.path / "diverged.txt": f"round {number}\n".encode()})
