"""Read a folder of runs, and sort them into the rows and columns of a table."""

import importlib
import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, count
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
from fedmto_support.errors import Refusal, blame, fail
from fedmto_support.records import FORMAT, MAY_DIFFER, blew_up, read_metrics, upgrade

TRADITIONAL = ["FedAvg", "FedProx"]
RIVALS = ["FedPer", "FedRep", "Per-FedAvg", "pFedMe", "APFL", "FedProto"]
ABLATION = ["Local", "BaseMTO1", "BaseMTO2", "FedMTO"]
PAPER = [*TRADITIONAL, *RIVALS, "FedMTO"]
KNOWN = [*PAPER, "Local", "FedAvg+FT", "BaseMTO1", "BaseMTO2"]
KNOWN += ["FedPAC", "FedNova", "FedAsync", "KAFAL", "Ditto", "FedALA", "Base"]
DATASETS = {
    "mnist": "MNIST",
    "fashion-mnist": "Fashion-MNIST",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
}
# Runs share a column only if they agree in their split and in all of these.
PROTOCOL = "data_fingerprint shape noise clients fraction model batch_size local_epochs".split()
PROTOCOL += ["rounds", "validate", "pool"]
NEWER_PROTOCOL = ["new_clients", "join_round"]  # which a folder may lack
NO_SETTING = {"seed", "format", "versions", "source_fingerprint", "source_changed", "at_default"}
NO_SETTING |= {"classes", "client_names", "label_counts", "pixels", "stored_shape", "image_size"}
NO_SETTING |= {"floor"} | MAY_DIFFER
PLAN = "plan.json"  # the rows and seeds that an experiment means to put beside it
SPELLING = {name.lower().replace("-", ""): name for name in KNOWN}


@dataclass
class Result:
    config: dict[str, Any]
    metrics: list[dict[str, Any]]
    diverged: bool
    folder: Path | None = None

    @property
    def name(self) -> str:
        return SPELLING.get(self.config["name"], self.config["name"])

    @property
    def reached(self) -> int:
        return self.metrics[-1]["round"] if self.metrics else 0

    @property
    def finished(self) -> bool:
        return not self.diverged and self.reached >= self.config["rounds"]

    @cached_property
    def blown_up(self) -> bool:
        return any(map(blew_up, self.metrics))

    @cached_property
    def best(self) -> dict[str, Any]:
        return max(self.metrics, key=lambda row: row["accuracy"])

    @property
    def split(self) -> str:
        split, each = self.config["split"], self.config["classes_per_client"]
        if split == "pathological" and each != 2:
            return f"pathological, {each} classes"
        beta = f"β = {self.config['beta']:g}"
        return {"dirichlet": beta, "quantity": f"quantity, {beta}"}.get(split, split)

    def agrees_with(self, other: "Result") -> bool:
        """Whether the two have the same scores, as far as both go."""
        pairs = zip(self.metrics, other.metrics, strict=False)
        return all(a.get(key) == b.get(key) for a, b in pairs for key in ("accuracy", "loss"))


@dataclass
class Column:
    dataset: str
    split: str
    config: dict[str, Any]  # of one of its runs
    cells: dict[str, dict[int, Result]]  # by row and seed
    planned_rows: set[str] = field(default_factory=set)  # empty without a plan
    planned_seeds: set[int] = field(default_factory=set)

    @property
    def title(self) -> str:
        return f"{self.dataset}, {self.split}"

    @property
    def seeds(self) -> list[int]:
        return sorted({seed for cell in self.cells.values() for seed in cell} | self.planned_seeds)

    def expects(self, row: str) -> bool:
        return row in self.cells or not self.planned_rows or row in self.planned_rows

    def finished(self, row: str) -> dict[int, Result]:
        return {seed: run for seed, run in sorted(self.cells.get(row, {}).items()) if run.finished}

    def sound(self, row: str) -> dict[int, Result]:
        return {seed: run for seed, run in self.finished(row).items() if not run.blown_up}


def read_run(folder: Path) -> Result:
    with blame(f"{folder} is not a run that this release reads"):
        config = upgrade(json.loads((folder / "config.json").read_bytes()))
        if config.get("format") != FORMAT or not config.keys() >= {*PROTOCOL, "name", "seed"}:
            raise ValueError(f"its config.json is not in format {FORMAT}")
    return Result(config, read_metrics(folder), (folder / "diverged.txt").exists(), folder)


def run_folders(folder: Path) -> list[Path]:
    """At any depth, but for the trials that an experiment keeps in search/, beside its plans."""
    searches = {path for path in folder.rglob("search") if any(path.parent.rglob(PLAN))}
    found = (path.parent for path in sorted(folder.rglob("config.json")))
    return [path for path in found if not searches & set(path.parents)]


def read_runs(folder: Path) -> list[Result]:
    runs = []
    for path in run_folders(folder):
        try:
            runs.append(read_run(path))
        except Refusal as error:
            print(f"left out: {str(error).removeprefix('error: ')}", file=sys.stderr)
    if not runs:
        fail(f"{folder} holds no runs")
    return runs


def differing(runs: list[Result], keys: Iterable[str]) -> set[str]:
    return {key for key in keys if len({json.dumps(run.config.get(key)) for run in runs}) > 1}


def labelled(name: str, run: Result, keys: set[str]) -> str:
    values = [f"{key.replace('_', '-')} {run.config.get(key, 'default')}" for key in sorted(keys)]
    return f"{name} ({', '.join(values)})" if keys else name


def fill_defaults(runs: list[Result]) -> None:
    """A setting that an older folder lacks had its default, which a newer folder can tell."""
    defaults = defaultdict[str, dict[str, Any]](dict)
    for config in (run.config for run in runs):
        defaults[config.get("algorithm", "")] |= {
            k: config[k] for k in config.get("at_default", [])
        }
    for run in runs:
        run.config = {"new_clients": 0} | defaults[run.config.get("algorithm", "")] | run.config


def cells_of(name: str, runs: list[Result]) -> dict[str, dict[int, Result]]:
    """The runs of one name in one column. None is dropped, unless it is a copy of another."""
    split = runs[0].config["split"]
    unused = set() if split in ("dirichlet", "quantity") else {"beta"}
    settings = {key for run in runs for key in run.config} - {"classes_per_client", *unused}
    keys = differing(runs, settings - NO_SETTING)
    for a, b in combinations(runs, 2):
        if not differing([a, b], {"seed", *keys}) and not a.agrees_with(b):
            keys |= differing([a, b], ["source_fingerprint"])

    cells = defaultdict[str, dict[int, Result]](dict)
    for run in sorted(runs, key=lambda run: -run.reached):
        for number in count(1):
            row = labelled(name, run, keys) + (f" (repeat {number})" if number > 1 else "")
            if run.agrees_with(cells[row].setdefault(run.config["seed"], run)):
                break
    return cells


def column_of(dataset: str, runs: list[Result], names_in: dict[Path, set[str]]) -> Column:
    by_name = defaultdict(list)
    for run in runs:
        by_name[run.name].append(run)
    column = Column(dataset, runs[0].split, runs[0].config, {})
    for name, same_name in by_name.items():
        column.cells |= cells_of(name, same_name)
    folders = {run.folder.parent for run in runs if run.folder}
    for path in (folder / PLAN for folder in folders):
        if path.exists():
            with blame(path, "Delete it, and the experiment writes it again"):
                plan = json.loads(path.read_bytes())
                column.planned_rows |= {SPELLING.get(name, name) for name in plan["rows"]}
                column.planned_seeds |= set(plan["seeds"])
    if column.planned_rows:  # a name that has runs, under another label or title, is not lacking
        present = {name for folder in folders for name in names_in[folder]}
        column.planned_rows = column.planned_rows - present | column.cells.keys()
    return column


def arrange(runs: list[Result]) -> list[Column]:
    """Runs that differ in more than their seed never share a cell, and the labels say how."""
    fill_defaults(runs)
    by_data, groups, names_in = defaultdict(list), defaultdict(list), defaultdict(set)
    for run in runs:
        if run.folder:
            names_in[run.folder.parent].add(run.name)
        by_data[DATASETS.get(run.config["dataset"], run.config["dataset"])].append(run)
    for dataset, same_data in by_data.items():
        keys = differing(same_data, PROTOCOL + NEWER_PROTOCOL) | differing(runs, ["validate"])
        for run in same_data:
            groups[labelled(dataset, run, keys), run.split].append(run)

    def place(column: Column) -> tuple[Any, ...]:
        beta = column.config["beta"] if "β" in column.split else 0
        return column.dataset != "MNIST", column.dataset, beta, column.split

    columns = [column_of(dataset, own, names_in) for (dataset, _), own in groups.items()]
    return sorted(columns, key=place)


def row_names(columns: list[Column]) -> list[str]:
    names = {name for column in columns for name in [*column.cells, *column.planned_rows]}
    return [name for name in KNOWN if name in names] + sorted(names - set(KNOWN))


def ablation_rows(columns: list[Column]) -> list[str]:
    """Local is the ablation's Base, unless Base has runs of its own."""
    return ["Base", *ABLATION[1:]] if any("Base" in c.cells for c in columns) else ABLATION


def scored_on(columns: list[Column]) -> str:
    kinds = {"validation" if column.config["validate"] else "test" for column in columns}
    return " or ".join(sorted(kinds))


def __getattr__(name: str) -> Any:
    """`from results import common` works, but only on demand: a report needs no torch."""
    if name != "common":
        raise AttributeError(name)
    return importlib.import_module(name)
