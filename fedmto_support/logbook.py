"""What happens around the rounds: the folder is opened, and each round checked, saved and shown."""

import json
import math
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor

from . import console
from .errors import fail
from .flags import origin
from .folder import Folder
from .lock import locked
from .machine import memory_guard, on_interrupt, warn_of_memory
from .records import BLOWN_UP, Row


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
    def __init__(
        self, path: Path, config: dict[str, Any], args: Namespace, state: Namespace, net: Any
    ) -> None:
        self.folder, self.config, self.args, self.state = Folder(path), config, args, state
        self.rows: list[Row] = []
        self._model_sizes = net.size, net.body.stop
        self._largest, self._warned = 0.0, False
        self._settings: dict[str, str] = {}  # as the loop began with them
        self._first = 0  # the rounds that were done before this process began
        self._began = self._round_began = self._saved = time.perf_counter()

    @contextmanager
    def opened(self, own_test: bool, new: list[str]) -> Iterator[int]:
        """Hold the folder, with the state restored. It gives the number of rounds done."""
        self.folder.read_config()  # refuses a stranger's folder before a lock is put in it
        with on_interrupt(how_to_continue(self.args)), locked(self.folder.path):
            with memory_guard():
                self._first, self.rows = self.folder.resume(self.config, self.args, self.state)
            console.header(self.config, self.args, self._model_sizes[0], own_test, new)
            if str(self.args.device).startswith("cpu"):
                images = sum(map(sum, self.config["label_counts"])) * math.prod(
                    self.config["shape"]
                )
                models = self.args.fraction * self.args.clients * self._model_sizes[0]
                warn_of_memory(4 * (images + models))
            self._began = self._round_began = self._saved = time.perf_counter()
            self._settings = {key: repr(value) for key, value in vars(self.args).items()}
            yield self._first
        console.summary(self.rows)

    @memory_guard()
    def end_round(self, number: int, row: Row, uploaded: int, checkpoint_seconds: float) -> None:
        """`row` is empty if the round was not scored."""
        self._warn_of_changes()
        self._check(number, row)
        now, rounds = time.perf_counter(), self.args.rounds
        seconds = now - self._round_began
        # The checkpoint takes its space before the line that may finish the run is written, and
        # its place after. So a full disk never leaves a finished run without its last state.
        due = number == rounds or now - self._saved >= checkpoint_seconds
        checkpoint = {"round": number, "state": vars(self.state)}
        with self.folder.drafted("checkpoint.pt", checkpoint) if due else nullcontext():
            if row:
                self.rows.append(row | {"seconds": seconds, "bytes": uploaded})
                self.folder.append("metrics.jsonl", json.dumps(self.rows[-1]) + "\n")
        if due:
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

    def watch(self, tensors: list[Tensor]) -> None:
        """Remember the largest weight of the models among these. Bodies count as models."""
        for tensor in tensors:
            if tensor.ndim == 1 and len(tensor) in self._model_sizes:
                low, high = tensor.aminmax()
                self._largest = max(self._largest, -float(low), float(high))

    def _check(self, number: int, row: Row) -> None:
        tensors, loss = tensors_in(vars(self.state)), row.get("loss", 0)
        advice = f"try a --lr below {self.args.lr:g}"
        if not math.isfinite(sum(tensor.sum() for tensor in tensors) + loss):
            self.folder.write("diverged.txt", f"round {number}\n")
            fail(f"a model or loss stopped being finite in round {number}: {advice}")
        self.watch(tensors)
        if max(self._largest, loss) > BLOWN_UP:
            if not self._warned:
                sign = f"loss {loss:.3g}" if loss > BLOWN_UP else f"a weight of {self._largest:.3g}"
                console.warn(f"a model blew up in round {number}, to {sign}: {advice}")
                self._warned = True
            if row:
                row["blown_up"] = True
        if row:  # until then, it stands for the rounds that were not scored
            self._largest = 0

    def save_models(self, models: dict[str, Any], beside: dict[str, Tensor]) -> None:
        saved = {key: self.config[key] for key in ("model", "shape", "classes", "rounds")}
        saved["clients"] = models
        self.folder.write("models.pt", saved | {key: value.cpu() for key, value in beside.items()})
