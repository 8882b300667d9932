"""Bad input ends in one line that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


class Refusal(SystemExit, Exception):
    """Uncaught, it ends with one line and no traceback. A sweep can catch it as an Exception."""


def fail(message: str) -> NoReturn:
    raise Refusal("error: " + " ".join(message.split())) from None


def cause_of(error: BaseException) -> str:
    if isinstance(error.__context__, OSError):  # torch.save hides a full disk
        error = error.__context__
    return (str(error) or type(error).__name__).splitlines()[0][:160]


@contextmanager
def blame(culprit: object, advice: str = "") -> Iterator[None]:
    """Turn whatever a library raises over a user's file or flag into one line that names it."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        fail(f"{culprit}: {cause_of(error)}. {advice}")
