"""Bad input ends in one line that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

# On a CPU, and inside CUDA's libraries, torch raises a plain RuntimeError.
NO_MEMORY = "out of memory|can't allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED"


class Refusal(SystemExit, Exception):
    """Uncaught, it ends with one line and no traceback. A sweep can catch it as an Exception."""


def fail(message: str) -> NoReturn:
    raise Refusal("error: " + " ".join(message.split())) from None


def is_out_of_memory(error: BaseException) -> bool:
    told = any(sign in str(error) for sign in NO_MEMORY.split("|"))
    return isinstance(error, MemoryError) or (told and isinstance(error, RuntimeError))


@contextmanager
def memory_guard() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            advice = "lower --image-size, --clients, --fraction, --workers or --batch-size"
            fail(f"memory ran out: {advice}")
        raise


def cause_of(error: BaseException) -> str:
    if isinstance(error.__context__, OSError):  # torch.save hides a full disk
        error = error.__context__
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]


@contextmanager
def blame(culprit: object, advice: str = "") -> Iterator[None]:
    """Turn whatever a library raises over a user's file or flag into one line that names it."""
    try:
        with memory_guard():  # which is no fault of the culprit's
            yield
    except Refusal:
        raise
    except Exception as error:
        fail(f"{culprit}: {cause_of(error)}. {advice}")
