"""Bad input ends in one line that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


class Refusal(SystemExit, Exception):
    """Uncaught, it ends with one line and no traceback. A sweep can catch it as an Exception."""


def fail(message: str) -> NoReturn:
    raise Refusal("error: " + " ".join(message.split())) from None


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    signs = "out of memory", "can't allocate memory", "not enough memory", "bad_alloc"
    told = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return told or isinstance(error, MemoryError)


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
        if is_out_of_memory(error):  # no fault of the culprit's
            raise
        fail(f"{culprit}: {cause_of(error)}. {advice}")
