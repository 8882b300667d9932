"""What the layer and the tools print. Bad input ends in one line that names the cause."""

import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn


class InputError(SystemExit, Exception):
    """Uncaught, it ends with one line and no traceback. In a run it becomes a common.Refusal."""


def fail(message: str, cause: BaseException | None = None) -> NoReturn:
    raise InputError("error: " + " ".join(message.split())) from cause


def cause_of(error: BaseException) -> str:
    if isinstance(error.__context__, OSError):  # torch.save hides a full disk
        error = error.__context__
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]


@contextmanager
def blame(culprit: object, advice: str = "") -> Iterator[None]:
    """Turn whatever a library raises over a user's file or flag into one line that names it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SystemExit):  # which is such a line already
            raise
        fail(f"{culprit}: {cause_of(error)}. {advice}", error)


def say(text: str, end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    with suppress(BrokenPipeError):  # the reader has left, as `head` does
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def note(text: str) -> None:
    say(f"note: {text}")


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


class Progress:
    """A count that a terminal shows at once, and a log every ten seconds."""

    def __init__(self, doing: str, total: int) -> None:
        self.doing = doing
        self.total = total
        self.due = time.monotonic() + 10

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


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def command(words: Sequence[str]) -> str:
    """Quoted for this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def as_text(cell: str) -> str:
    """For a CSV file: a spreadsheet would run a cell that starts like a formula."""
    is_formula = re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"[+-][\d.]+", cell)
    return f"'{cell}" if is_formula else cell
