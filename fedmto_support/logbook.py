"""What happens around the rounds: the folder is opened, and each round checked, saved and shown."""

import json
import math
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from . import console
from .errors import fail
from .flags import origin
from .folder import Folder
from .lock import locked
from .machine import on_interrupt
from .records import Row


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def how_to_continue(args: Namespace) -> str:
    python = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    words = origin(args).argv
    if words != sys.argv[1:]:  # the flags came from Python, not from the command line
        return f"interrupted; the same call continues with --out {shlex.quote(str(args.out))}"
    if args.out not in words:
        words = [*words, "--out", str(args.out)]
    return f"interrupted; continue with: {shlex.join([*python, *words])}"


class Logbook:
    def __init__(self, path: Path, config: dict[str, Any], args: Namespace, state: Namespace):
        self.folder, self.config, self.args, self.state = Folder(path), config, args, state
        self.rows: list[Row] = []
        self._settings: dict[str, str] = {}  # as the loop began with them
        self._first = 0  # the rounds that were done before this process began
        self._began = self._round_began = self._saved = time.perf_counter()

    @contextmanager
    def opened(self, parameters: int, own_test: bool, new: list[str]) -> Iterator[int]:
        """Hold the folder, with the state restored. It gives the number of rounds done."""
        self.folder.read_config()  # refuses a stranger's folder before a lock is put in it
        with on_interrupt(how_to_continue(self.args)), locked(self.folder.path):
            self._first, self.rows = self.folder.resume(self.config, self.args, self.state)
            console.header(self.config, self.args, parameters, own_test, new)
            self._began = self._round_began = self._saved = time.perf_counter()
            self._settings = {key: repr(value) for key, value in vars(self.args).items()}
            yield self._first
        console.summary(self.rows)

    def end_round(self, number: int, row: Row, uploaded: int, checkpoint_seconds: float) -> None:
        """`row` is empty if the round was not scored."""
        self._warn_of_changes()
        self._check(number, row)
        now, rounds = time.perf_counter(), self.args.rounds
        seconds = now - self._round_began
        if row:
            self.rows.append(row | {"seconds": seconds, "bytes": uploaded})
            self.folder.write("metrics.jsonl", json.dumps(self.rows[-1]) + "\n", append=True)
        if number == rounds or now - self._saved >= checkpoint_seconds:
            self.folder.write("checkpoint.pt", {"round": number, "state": vars(self.state)})
            self._saved = time.perf_counter()
        pace = (now - self._began) / (number - self._first)
        console.round_line(number, rounds, row, seconds, pace * (rounds - number))
        self._round_began = time.perf_counter()

    def _warn_of_changes(self) -> None:
        for key, began in list(self._settings.items()):
            if repr(getattr(self.args, key, None)) != began:
                del self._settings[key]  # once is enough
                console.warn(
                    f"args.{key} changed inside the loop, which a resumed run would not repeat: "
                    "keep it in run.state, or compute it from run.round"
                )

    def _check(self, number: int, row: Row) -> None:
        total = sum(tensor.sum() for tensor in tensors_in(vars(self.state)))
        if not math.isfinite(total + row.get("loss", 0)):
            self.folder.write("diverged.txt", f"round {number}\n")
            advice = f"try a --lr below {self.args.lr:g}"
            fail(f"a model or loss stopped being finite in round {number}: {advice}")

    def save_models(self, models: dict[str, Any], beside: dict[str, Tensor]) -> None:
        saved = {key: self.config[key] for key in ("model", "shape", "classes", "rounds")}
        saved["clients"] = models
        self.folder.write("models.pt", saved | {key: value.cpu() for key, value in beside.items()})
