"""A job is one run of a script, as a list of words that needs no shell."""

import argparse
import io
import os
import runpy
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import checkout
import common

from .spec import Choice, Experiment, Row, Setting


class Parsed(BaseException):
    """Stops a script where its run would begin, and carries what it gave to Run."""


@dataclass
class Job:
    words: list[str]  # the interpreter, the script and its flags
    folder: Path
    seconds: float = 0  # of one round, roughly

    @cached_property
    def call(self) -> tuple[str, Any]:
        """The script's name and args, from the script itself: only it knows its defaults."""

        def stop(run: Any, script: str, args: argparse.Namespace) -> None:
            raise Parsed(script, args)

        script = self.words[1]
        with (
            mock.patch.object(common.Run, "__init__", stop),
            mock.patch.object(sys, "argv", self.words[1:]),
            mock.patch.object(sys, "path", [str(Path(script).parent), *sys.path]),
            redirect_stdout(io.StringIO()),
        ):
            try:
                runpy.run_path(script, run_name="__main__")
            except Parsed as parsed:
                return parsed.args
            except Exception as error:
                common.fail(f"{script}, for {self.folder}: {str(error).removeprefix('error: ')}")
        common.fail(f"{script} ended without making a common.Run")

    @property
    def args(self) -> Any:
        return self.call[1]

    @property
    def line(self) -> str:
        """For a POSIX shell."""
        beside = Path(self.words[1]).parent == checkout.ROOT
        return shlex.join(([] if beside else ["env", f"PYTHONPATH={python_path()}"]) + self.words)


def python_path() -> str:
    """With it, a script anywhere can import common."""
    return os.pathsep.join(filter(None, [str(checkout.ROOT), os.environ.get("PYTHONPATH")]))


def as_words(choice: Choice) -> list[str]:
    """True gives the bare flag, and False leaves it out."""
    words = []
    for flag, value in choice.items():
        if value is not False:
            words += [flag] if value is True else [flag, str(value)]
    return words


@cache
def partitioned(dataset: str, data_dir: str, partition: Path) -> str:
    """The path of an .npz, written if need be, that joins a data set to a published partition."""
    path = Path(data_dir, partition.name)
    with common.blame(partition), np.load(partition) as file:
        client, test = file["client"], file["test"]
    with common.blame(path, "Delete it, and it is made again"):
        if path.exists():
            with np.load(path) as file:
                if np.array_equal(file["client"], client) and np.array_equal(file["test"], test):
                    return str(path)
            raise ValueError(f"it is not the partition in {partition}")
    with redirect_stdout(sys.stderr):
        data = common.load_data(
            common.make_parser("").parse_args(["--dataset", dataset, "--data-dir", data_dir])
        )
    if not len(client) == len(test) == len(data.y):
        common.fail(f"{partition} is for {len(client)} images, and {dataset} has {len(data.y)}")
    draft = path.with_name(f".{path.name}")
    with common.blame(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        x = data.x if data.x.dtype == np.uint8 else data.x / 255
        np.savez(draft, x=x, y=data.y, classes=data.classes, client=client, test=test)
        draft.replace(path)
    return str(path)


@dataclass
class Maker:
    """An experiment, and where its data is on this machine."""

    experiment: Experiment
    data_dir: str
    cifar: str

    def job(
        self,
        row: Row,
        setting: Setting,
        seed: int,
        folder: Path,
        shared: Choice,
        own: Choice,
        last: list[str],
    ) -> Job:
        """Of two values for a flag, the later wins."""
        flags = [*self.experiment.flags, *as_words(shared), *setting.flags]
        flags += [*as_words(own), *row.flags, *last]
        flags = [part for w in flags for part in w.split("=", w.startswith("--dataset="))]
        for i in range(1, len(flags)):
            if flags[i - 1 : i + 1] == ["--dataset", "cifar10"]:
                flags[i] = self.cifar
        words = [os.environ.get("PYTHON") or sys.executable, str(row.script)]
        words += [f"--name={row.name}"] if row.name.startswith("-") else ["--name", row.name]
        words += ["--data-dir", self.data_dir, "--workers", "1", *flags]
        if setting.partition:
            args = Job(words, folder).args
            words += ["--dataset", partitioned(args.dataset, args.data_dir, setting.partition)]
        words += ["--seed", str(seed), "--out", str(folder)]
        return Job(words, folder, row.cost * setting.seconds)
