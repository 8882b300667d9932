"""All that a run prints."""

import io
import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from .records import Config, Row, result_of


def say(text: str, end: str = "\n") -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for Python's last flush
        sys.exit(141)  # as if by SIGPIPE


def note(text: str) -> None:
    say(f"note: {text}")


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


class Progress:
    """A count that a terminal shows at once, and a log every ten seconds if it is `logged`."""

    def __init__(self, doing: str, total: int, logged: bool = True) -> None:
        self.doing, self.total = doing, total
        self.due = time.monotonic() + 10 if logged else math.inf

    def show(self, done: int) -> None:
        text = f"{self.doing} {done:,}/{self.total:,}"
        if sys.stdout.isatty():
            say(text.ljust(30), end="\r")
        elif time.monotonic() > self.due:
            say(text)
            self.due = time.monotonic() + 10


def few(items: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(items[:most]) + more


def command(words: Sequence[str]) -> str:
    """Quoted for this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def header(config: Config, parameters: int, folder: object) -> None:
    def counted(names: list[str], counts: list[int]) -> str:
        return few([f"{name} ({n:,})" for name, n in zip(names, counts, strict=True)])

    sizes = [sum(counts) for counts in config["label_counts"]]
    totals = [sum(counts) for counts in zip(*config["label_counts"], strict=True)]
    data = f"{sum(sizes):,} images, {len(totals)} classes"
    say(f"{config['algorithm']} on {config['dataset']}: {data}")
    say(f"classes {counted(config['classes'], totals)}")
    if config["pixels"]:
        scale = "from {:.3g} to {:.3g} of 0-255".format(*config["pixels"])
        say(f"pixels  {'x'.join(map(str, config['shape']))}, {scale}")
    else:
        say(f"input   {config['shape'][0]:,} features, from {config['pretrained'] or 'the file'}")
    if config["groups"]:
        say(f"groups  {config['groups']}; each stays on one side")
    split = config["split"]
    if split == "pathological":
        split += f", {config['classes_per_client']} classes each"
    elif split in ("dirichlet", "quantity"):
        split += f", beta {config['beta']:g}"
    say(f"split   {split}; {len(sizes)} clients of {min(sizes):,} to {max(sizes):,} images")
    say(f"clients {counted(config['client_names'], sizes)}")
    if config["new_clients"]:
        new = few(config["client_names"][-config["new_clients"] :])
        joining = f"from round {config['join_round']}" if config["join_round"] else "never"
        say(f"new     {new}: scored apart, and trained {joining}")
    say(f"scored  {sum(map(sum, config['test_counts'])):,} images: {config['scored_on']}")
    say(f"floor   {config['floor']:.2f}, from always answering each client's commonest class")
    machine = f"device {config['device']}, workers {config['workers']}"
    say(f"model   {config['model']}, {parameters:,} parameters; {machine}")
    say(f"folder  {folder}")


def figures(row: Row) -> list[str]:
    own = [key for key in ("accuracy", "balanced", "std") if key in row]
    others: dict[str, Any] = {key: row[key] for key in ("validation", "new") if key in row}
    others |= row.get("also", {})
    return [
        *(f"{key} {row[key]:5.2f}" for key in own),
        *([f"loss {row['loss']:.3f}"] if own else []),
        *(f"{name} {scores['accuracy']:5.2f}" for name, scores in others.items()),
        *(f"{key} {value:.3g}" for key, value in row.get("extra", {}).items()),
    ]


def round_line(number: int, rounds: int, row: Row, seconds: float, seconds_left: float) -> None:
    left = round(seconds_left)
    timing = f"{seconds:.1f} s  {left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
    say("  ".join([f"round {number:3}/{rounds}", *figures(row), timing]))


def summary(config: Config, rows: list[Row]) -> None:
    """The run's result, after a line for each client if the data names them."""
    row = result_of(rows)
    if config["split"] == "given":
        for i, (correct, total) in enumerate(zip(row["correct"][:30], row["total"], strict=False)):
            counts = zip(config["classes"], config["test_counts"][i], strict=True)
            absent = few([name for name, n in counts if not n])
            floor = 100 * config["floor_correct"][i] / total
            line = f"{100 * correct / total:5.2f} on {total:,} images, floor {floor:5.2f}"
            say(f"client {config['client_names'][i]}: {line}" + (absent and f"; none of {absent}"))
    title = "best round by validation" if "validation" in row else "final round"
    say("  ".join([f"{title} {row['round']:3}", *figures(row)]))
