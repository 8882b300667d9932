"""A job is one run of a script, as a list of words that needs no shell."""

import os
import shlex
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from fedmto_support import writing
from fedmto_support.datasets import load_data
from fedmto_support.errors import blame, fail
from fedmto_support.flags import updated

from .scripts import ROOT, dry_run
from .spec import Choice, Experiment, Row, Setting


@dataclass
class Job:
    words: list[str]  # the interpreter, the script and its flags
    folder: Path
    seconds: float = 0  # of one round, roughly

    @cached_property
    def call(self) -> tuple[str, Namespace]:
        return dry_run(self.words[1:], f"{self.words[1]}, for {self.folder}")

    @property
    def args(self) -> Namespace:
        return self.call[1]

    @property
    def log(self) -> Path:
        return Path(f"{self.folder}.log")

    @property
    def line(self) -> str:
        """For a POSIX shell."""
        beside = Path(self.words[1]).parent == ROOT
        return shlex.join(([] if beside else ["env", f"PYTHONPATH={python_path()}"]) + self.words)


def python_path() -> str:
    """With it, a script anywhere can import common."""
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def as_words(choice: Choice) -> list[str]:
    """True gives the bare flag, and False leaves it out."""
    words = []
    for flag, value in choice.items():
        if value is not False:
            words += [flag] if value is True else [flag, str(value)]
    return words


def partitioned(args: Namespace, partition: Path) -> str:
    """The path of an .npz, written if need be, that joins a data set to a published partition."""
    path = Path(args.data_dir, partition.name)
    with blame(partition), np.load(partition) as file:
        client, test = file["client"], file["test"]
    if path.exists():
        with blame(path, "Delete it, and it is made again"), np.load(path) as file:
            if not (np.array_equal(file["client"], client) and np.array_equal(file["test"], test)):
                raise ValueError(f"it is not the partition in {partition}")
        return str(path)
    with redirect_stdout(sys.stderr):
        data = load_data(updated(args, pool=True, split="iid"))  # which keeps every sample
    if not len(client) == len(test) == len(data.y):
        fail(f"{partition} is for {len(client)} images, and {args.dataset} has {len(data.y)}")
    arrays = data._replace(client=client, test=test).as_arrays()
    writing.write({path: lambda file: np.savez(file, **arrays)})
    return str(path)


@dataclass
class Maker:
    """An experiment, where its data is on this machine, and the command line's flags for runs."""

    experiment: Experiment
    data_dir: str
    cifar: str
    flags: list[str]
    made: dict[tuple[str, ...], Job] = field(default_factory=dict)

    def job(
        self, row: Row, setting: Setting, seed: int, folder: Path, own: Choice, last: list[str]
    ) -> Job:
        """Of two values for a flag, the later wins."""
        if searched := row.search.keys() & {word.partition("=")[0] for word in self.flags}:
            fail(f"{min(searched)} is searched for {row.name}, so the command line cannot fix it")
        flags = [*self.experiment.flags, *setting.flags, *as_words(own), *row.flags]
        flags += [*self.flags, *last]
        flags = [part for w in flags for part in w.split("=", w.startswith("--dataset="))]
        for i in range(1, len(flags)):
            if flags[i - 1 : i + 1] == ["--dataset", "cifar10"]:
                flags[i] = self.cifar
        words = [os.environ.get("PYTHON") or sys.executable, str(row.script)]
        words += [f"--name={row.name}"] if row.name.startswith("-") else ["--name", row.name]
        words += ["--data-dir", self.data_dir, "--workers", "1", *flags]
        if setting.partition:
            words += ["--dataset", partitioned(Job(words, folder).args, setting.partition)]
        words += ["--seed", str(seed), "--out", str(folder)]
        return self.made.setdefault(tuple(words), Job(words, folder, row.cost * setting.seconds))
