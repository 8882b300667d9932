"""Timing a command in a process of its own, and showing the times."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple


class Turn(NamedTuple):
    seconds: float
    gigabytes: float  # the peak of its largest process


def timed(root: Path, words: Sequence[str], folder: Path | None = None) -> Turn:
    """`words` are a script of the checkout `root` and its flags, and it runs in `folder`."""
    command = [sys.executable, str(root / words[0]), *words[1:]]
    env = os.environ | {"PYTHONPATH": str(root)}
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=env, cwd=folder) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit(1)  # the command has said why
    return Turn(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)


def spread(values: list[float]) -> str:
    ends = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{median(values):.2f}{ends}"


def seconds(turns: list[Turn]) -> str:
    return spread([turn.seconds for turn in turns])


def ratio(ours: list[Turn], theirs: list[Turn]) -> str:
    """Within each turn, so that a machine's slow spell hits both."""
    return spread([a.seconds / b.seconds for a, b in zip(ours, theirs, strict=True)])


def peak(turns: list[Turn]) -> str:
    return f"{max(turn.gigabytes for turn in turns):.2f}"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(cells)} |")
