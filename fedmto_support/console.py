"""All that a run prints."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from .records import Row


def say(text: str, end: str = "\n") -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # it may lack a name's letters
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for Python's last flush
        sys.exit(141)  # as if by SIGPIPE


def note(text: str) -> None:
    say(f"note: {text}")


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def progress(text: str) -> None:
    """On a terminal only, where the next line overwrites it."""
    if sys.stdout.isatty():
        say(text.ljust(30), end="\r")


class Progress:
    """A count that a terminal shows at once, and a log every ten seconds."""

    def __init__(self, doing: str, total: int) -> None:
        self.doing, self.total, self.logged = doing, total, time.monotonic()

    def show(self, done: int) -> None:
        text = f"{self.doing} {done:,}/{self.total:,}"
        progress(text)
        if not sys.stdout.isatty() and time.monotonic() - self.logged > 10:
            say(text)
            self.logged = time.monotonic()


def few(items: Sequence[str], most: int = 5, separator: str = ", ", counted: bool = True) -> str:
    more = f" and {len(items) - most:,} more" if counted and len(items) > most else ""
    return separator.join(items[:most]) + more


def header(
    config: dict[str, Any], args: Namespace, parameters: int, own_test: bool, new: list[str]
) -> None:
    def counted(names: list[str], counts: list[int], most: int) -> str:
        return few([f"{name} ({n:,})" for name, n in zip(names, counts, strict=True)], most)

    sizes = [sum(counts) for counts in config["label_counts"]]
    totals = [sum(counts) for counts in zip(*config["label_counts"], strict=True)]
    split = args.split
    if split == "pathological":
        split += f", {args.classes_per_client} classes each"
    elif split in ("dirichlet", "quantity"):
        split += f", beta {args.beta:g}"
    split += f"; {len(sizes)} clients of {min(sizes):,} to {max(sizes):,} images"
    scored = "each client's own test quarter" if args.pool else "a fixed test quarter"
    if own_test:
        scored = "the data's own test samples"
    if args.validate:
        scored += "; scored on a fifth of the training samples"
    data = f"{sum(sizes):,} images, {len(totals)} classes"
    machine = f"device {args.device}, workers {args.workers}"
    say(f"{config['algorithm']} on {config['dataset']}: {data}")
    say(f"classes {counted(config['classes'], totals, 5)}")
    say(
        "pixels  {}x{}x{}, from {:.3g} to {:.3g} of 0-255".format(
            *config["shape"], *config["pixels"]
        )
    )
    say(f"split   {split}; {scored}")
    say(f"clients {counted(config['client_names'], sizes, 5)}")
    if new:
        joining = f"from round {config['join_round']}" if config.get("join_round") else "never"
        say(f"new     {few(new)}: scored apart, and trained {joining}")
    say(f"floor   {config['floor']:.2f}, from always answering each client's commonest class")
    say(f"model   {args.model}, {parameters:,} parameters; {machine}")
    say(f"folder  {args.out}")


def figures(row: Row) -> list[str]:
    if not row:  # a round that was not scored
        return []
    scores = f"accuracy {row['accuracy']:5.2f}  std {row['std']:5.2f}  loss {row['loss']:.3f}"
    if "new" in row:
        scores += f"  new {row['new']['accuracy']:5.2f}"
    return [scores, *(f"{key} {value:.3g}" for key, value in row.get("extra", {}).items())]


def round_line(number: int, rounds: int, row: Row, seconds: float, seconds_left: float) -> None:
    left = round(seconds_left)
    timing = f"{seconds:.1f} s  {left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
    say("  ".join([f"round {number:3}/{rounds}", *figures(row), timing]))


def summary(rows: list[Row]) -> None:
    say("  ".join([f"final round {rows[-1]['round']:3}", *figures(rows[-1])]))
