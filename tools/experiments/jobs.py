"""A job is one run of a script, as a list of words that needs no shell."""

import os
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

import common
from fedmto_support import storage
from fedmto_support.datasets.arrays import to_arrays
from fedmto_support.messages import blame, fail

from .. import ROOT
from .scripts import dry_run
from .spec import Choice, Experiment, Row, Setting


@dataclass
class Job:
    call: list[str]  # the interpreter, the script, and its flags but for --out
    folder: Path
    seconds: float = 0  # of one round, roughly

    @property
    def words(self) -> list[str]:
        takes_one_core = not self.args.workers and not self.args.device.startswith("cuda")
        workers = ["--workers", "1"] if takes_one_core else []
        return [*self.call, *workers, "--out", str(self.folder)]

    @cached_property
    def parsed(self) -> tuple[str, common.Settings]:
        return dry_run(self.call[1:], f"{self.call[1]}, for {self.folder}")

    @property
    def script(self) -> str:
        return self.parsed[0]

    @property
    def args(self) -> common.Settings:
        return self.parsed[1]

    @property
    def log(self) -> Path:
        return Path(f"{self.folder}.log")

    @property
    def unfinished(self) -> Path:
        """A file that lasts until the script has ended, since it may score after its last round."""
        return self.folder.with_name(f".unfinished-{self.folder.name}")

    @property
    def line(self) -> str:
        """For a POSIX shell."""
        if Path(self.call[1]).parent == ROOT:
            return shlex.join(self.words)
        return shlex.join(["env", f"PYTHONPATH={python_path()}", *self.words])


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


def partitioned(args: common.Settings, partition: Path) -> str:
    """The path of an .npz, written if need be, that joins a data set to a published partition."""
    path = Path(args.data_dir, partition.name)
    with blame(partition), np.load(partition) as file:
        client = file["client"]
        test = file["test"]
    if path.exists():
        with blame(path, "Delete it, and it is made again"), np.load(path) as file:
            if not (np.array_equal(file["client"], client) and np.array_equal(file["test"], test)):
                raise ValueError(f"it is not the partition in {partition}")
        return str(path)
    with redirect_stdout(sys.stderr):
        data = common.load_data(common.updated(args, pool=True, split="iid"))  # every sample
    if not len(client) == len(test) == len(data.y):
        fail(f"{partition} is for {len(client)} images, and {args.dataset} has {len(data.y)}")
    arrays = to_arrays(data._replace(client=client, test=test)._asdict())
    storage.write({path: lambda file: np.savez(file, **arrays)})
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
        self, row: Row, setting: Setting, seed: int, folder: Path, chosen: Choice, last: list[str]
    ) -> Job:
        """Of two values for a flag, the later wins."""
        if searched := row.search.keys() & {word.partition("=")[0] for word in self.flags}:
            fail(f"{min(searched)} is searched for {row.name}, so the command line cannot fix it")
        flags = [*self.experiment.flags, *setting.flags, *as_words(chosen), *row.flags]
        flags += [*setting.flags_of.get(row.name, []), *self.flags, *last]
        call = [os.environ.get("PYTHON") or sys.executable, str(row.script)]
        call += [f"--name={row.name}"] if row.name.startswith("-") else ["--name", row.name]
        call += ["--data-dir", self.data_dir, *self.with_cifar(flags)]
        if setting.partition:
            call += ["--dataset", partitioned(Job(call, folder).args, setting.partition)]
        job = Job([*call, "--seed", str(seed)], folder, row.cost * setting.seconds)
        return self.made.setdefault((*job.call, str(folder)), job)

    def with_cifar(self, flags: list[str]) -> list[str]:
        words: list[str] = []
        for word in flags:
            if word == "--dataset=cifar10":
                words += ["--dataset", self.cifar]
            elif word == "cifar10" and words[-1:] == ["--dataset"]:
                words.append(self.cifar)
            else:
                words.append(word)
        return words
