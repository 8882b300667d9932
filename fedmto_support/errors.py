"""Bad input ends in one line that names the cause."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


def fail(message: str) -> NoReturn:
    """End with one line on stderr, a non-zero status and no traceback."""
    sys.exit("error: " + " ".join(message.split()))


def cause_of(error: BaseException) -> str:
    if isinstance(error.__context__, OSError):  # torch.save hides a full disk
        error = error.__context__
    return (str(error) or type(error).__name__).splitlines()[0][:160]


@contextmanager
def blame(culprit: object, advice: str = "") -> Iterator[None]:
    """Turn whatever a library raises over a user's file or flag into one line that names it."""
    try:
        yield
    except Exception as error:
        fail(f"{culprit}: {cause_of(error)}. {advice}")
