"""What happens after each round: it is checked, saved and shown."""

import math
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import console
from .errors import fail, memory_guard
from .folder import Checkpoint, Folder, predictions
from .machine import on_interrupt
from .records import BLOWN_UP, Config, Row, result_of

CHECKPOINT_SECONDS = 30
Scored = dict[str, Any]  # of one round: each client's answers and model, and the method's tensors


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def on_cpu(value: Any) -> Any:
    """A copy that later rounds cannot change."""
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    return value.detach().to("cpu", copy=True)


def how_to_continue(args: Namespace) -> str:
    if args._words != sys.argv[1:]:  # the flags came from Python, not from the command line
        return f"interrupted; the same call continues with --out {console.command([args.out])}"
    out = [] if args.out in args._words else ["--out", args.out]
    again = console.command([sys.executable, *sys.orig_argv[1:], *out])
    return f"interrupted; continue with: {again}"


class Logbook:
    """`images` names each client's scored samples, `w` is the first model, and `body` its size."""

    def __init__(
        self, args: Namespace, config: Config, images: list[list[str]], w: Tensor, body: int
    ) -> None:
        self.args, self.config, self.images, self.sizes = args, config, images, (len(w), body)
        self._limit = max(BLOWN_UP, 10 * float(w.abs().max()))  # a pretrained weight may be large
        self.folder, self.rows = Folder(Path(args.out)), list[Row]()
        self._best: Scored = {}  # with --keep-best
        self._sent: list[tuple[int, int]] = []  # the numbers and bytes in this round's uploads
        self._largest = 0.0  # weight, since the last scored round
        self._warned = self._append = False

    @contextmanager
    def opened(self) -> Iterator[Checkpoint]:
        with on_interrupt(how_to_continue(self.args)), self.folder.locked():
            self.config, checkpoint, self.rows = self.folder.resume(
                self.config, bool(self.args.name)
            )
            self._best, self._largest = checkpoint.get("best", {}), checkpoint.get("largest", 0.0)
            console.header(self.config, self.sizes[0], self.folder.path)
            self._settings = dict(vars(self.args._parsed))
            self._first, self._append = checkpoint["round"], False
            self._began = self._round_began = self._saved = time.perf_counter()
            yield checkpoint
        if self.rows:
            console.summary(self.config, self.rows)

    @memory_guard()
    def end_round(self, number: int, row: Row, scored: Scored, state: dict[str, Any]) -> None:
        """`row` is empty if the round was not scored."""
        self._warn_of_changes()
        blown_up = self._check(number, row, tensors_in(state))
        now, rounds, every = time.perf_counter(), self.args.rounds, self.args.eval_every
        seconds, files = now - self._round_began, dict[str, Any]()
        uploaded, self._sent = sum(size for _, size in self._sent), []
        if row:
            if not self._append:  # an earlier end was scored only for being the end
                self.rows = [earlier for earlier in self.rows if earlier["round"] % every == 0]
            marks = {"blown_up": True} if blown_up else {}
            self.rows.append(
                {"round": number, **row, **marks, "seconds": seconds, "bytes": uploaded}
            )
            if self.args.keep_best and result_of(self.rows)["round"] != number:
                scored = self._best
            if number % every == 0:
                self._best, self._largest = scored if self.args.keep_best else {}, 0.0
            if number == rounds and scored:
                files = self._results(scored)
        if number == rounds or now - self._saved >= CHECKPOINT_SECONDS:
            carried = {"best": self._best, "largest": self._largest}
            files["checkpoint.pt"] = {"round": number, "state": state, **carried}
        self.folder.record(self.rows if row else [], self._append, files)
        self._append |= bool(row)
        pace = (now - self._began) / (number - self._first)
        console.round_line(number, rounds, row, seconds, pace * (rounds - number))
        self._round_began = time.perf_counter()
        self._saved = self._round_began if files else self._saved

    def _warn_of_changes(self) -> None:
        for key, value in list(self._settings.items()):
            if vars(self.args._parsed).get(key) is not value:
                del self._settings[key]  # once is enough
                console.warn(f"args.{key} changed, which the run does not see: use run.state")

    def _results(self, scored: Scored) -> dict[str, Any]:
        files: dict[str, Any] = {
            "predictions.csv": predictions(self.config, self.images, scored["answers"])
        }
        if self.args.save_models:
            saved = {key: self.config[key] for key in ("model", "shape", "classes", "rounds")}
            clients = dict(zip(self.config["client_names"], scored["models"], strict=True))
            files["models.pt"] = saved | on_cpu({"clients": clients, **scored["save"]})
            files["models.pt"]["pretrained"] = self.args.pretrained
        return files

    def count(self, uploads: Any) -> None:
        tensors = tensors_in(uploads)
        self._sent += [(tensor.numel(), tensor.nbytes) for tensor in tensors]
        self._watch(tensors)

    def has_shared_model(self, row: Row, state: dict[str, Any]) -> bool:
        """Whether whole models came up in this scored round, for a w that has no score yet."""
        due = "loss" in row and "shared" not in row.get("also", {})
        whole = any(numbers == self.sizes[0] for numbers, _ in self._sent)
        return due and whole and getattr(state.get("w"), "shape", None) == self.sizes[:1]

    def _watch(self, tensors: Sequence[Tensor]) -> None:
        """Remember the largest weight of the models among these. Bodies count as models."""
        models = [t for t in tensors if t.ndim == 1 and len(t) and len(t) in self.sizes]
        if ends := [end.to(self.args.device) for model in models for end in model.aminmax()]:
            self._largest = max(self._largest, float(torch.stack(ends).abs().max()))

    def _check(self, number: int, row: Row, state: list[Tensor]) -> bool:
        """End a run that is no longer finite, and say whether a model has blown up."""
        loss, advice = row.get("loss", 0), f"try a --lr below {self.args.lr:g}"
        if not math.isfinite(sum(tensor.sum() for tensor in state) + loss):
            self.folder.record([], False, {"diverged.txt": f"round {number}\n".encode()})
            fail(f"a model or loss stopped being finite in round {number}: {advice}")
        self._watch(state)
        blown_up = self._largest > self._limit or loss > BLOWN_UP
        if blown_up and not self._warned:
            sign = f"loss {loss:.3g}" if loss > BLOWN_UP else f"a weight of {self._largest:.3g}"
            console.warn(f"a model blew up in round {number}, to {sign}: {advice}")
            self._warned = True
        return blown_up
