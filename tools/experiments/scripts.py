"""Asking a script for its settings, which only it knows."""

import io
import json
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import common
from fedmto_support.messages import blame


@contextmanager
def started_as(words: list[str]) -> Iterator[None]:
    """The sys.argv and sys.path that Python would give this file and its flags."""
    before = sys.argv, sys.path
    sys.argv = words
    sys.path = [str(Path(words[0]).parent), *sys.path]
    try:
        yield
    finally:
        sys.argv, sys.path = before


def dry_run(words: list[str], culprit: str) -> tuple[str, common.Settings]:
    """The name that a script gives its run, and its settings. In this process, torch is loaded."""
    with blame(culprit), started_as([*words, "--dry-run"]), redirect_stdout(io.StringIO()) as out:
        try:
            runpy.run_path(words[0], run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise ValueError(str(end.code).removeprefix("error: ")) from None
            printed = json.loads(out.getvalue().splitlines()[-1])
            return printed["script"], common.Settings(words[1:], **printed["settings"])
        raise ValueError("it ended without making a common.Run")
