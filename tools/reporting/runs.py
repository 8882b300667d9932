"""Read a folder of runs, and sort them into the rows and columns of a table."""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from fedmto_support.errors import Refusal, blame, fail
from fedmto_support.records import (
    BLOWN_UP,
    MAY_DIFFER,
    Config,
    Row,
    read_config,
    read_metrics,
    result_of,
)

# Rows come in this order, and keep their colours by it.
KNOWN = (
    "FedAvg FedProx FedPer FedRep Per-FedAvg pFedMe APFL FedProto FedMTO Local FedAvg+FT".split()
)
KNOWN += "FedALA Ditto FedPAC FedNova FedAsync KAFAL Base BaseMTO1 BaseMTO2".split()
SPELLING = {name.lower().replace("-", ""): name for name in KNOWN} | {"finetuned": "FedAvg+FT"}
DATASETS = {
    name.lower().replace("r-", "r"): name
    for name in ("MNIST", "Fashion-MNIST", "CIFAR-10", "CIFAR-100")
}
# Runs share a column only if they agree in their split and in all of these.
PROTOCOL = (
    "data_fingerprint groups_fingerprint shape noise clients fraction model batch_size".split()
)
PROTOCOL += "local_epochs rounds validate pool keep_best new_clients join_round".split()
PROTOCOL += ["pretrained", "pretrained_fingerprint"]
PLAN = "plan.json"  # the rows and seeds that an experiment means to put beside it


@dataclass
class Result:
    config: Config
    metrics: list[Row]
    diverged: bool
    folder: Path

    @property
    def name(self) -> str:
        return SPELLING.get(self.config["name"]) or self.config["name"]

    @property
    def reached(self) -> int:
        return self.metrics[-1]["round"] if self.metrics else 0

    @property
    def finished(self) -> bool:
        return not self.diverged and self.reached >= self.config["rounds"]

    @cached_property
    def blown_up(self) -> bool:
        return any(row.get("blown_up") or row["loss"] > BLOWN_UP for row in self.metrics)

    @cached_property
    def final(self) -> Row:
        return result_of(self.metrics)

    @cached_property
    def best(self) -> Row:
        return max(self.metrics, key=lambda row: row["accuracy"])

    @property
    def split(self) -> str:
        split, each = self.config["split"], self.config["classes_per_client"]
        if split == "pathological" and each != 2:
            return f"pathological, {each} classes"
        beta = f"β = {self.config['beta']:g}"
        return {"dirichlet": beta, "quantity": f"quantity, {beta}"}.get(split) or split

    def agrees_with(self, other: "Result") -> bool:
        """Whether the two have the same scores, as far as both go."""
        pairs = zip(self.metrics, other.metrics, strict=False)
        return all(a[key] == b[key] for a, b in pairs for key in ("accuracy", "loss"))


@dataclass
class Column:
    dataset: str
    split: str
    config: Config  # of one of its runs
    cells: dict[str, dict[int, Result]]  # by row and seed
    planned_rows: set[str] = field(default_factory=set)  # empty without a plan
    planned_seeds: set[int] = field(default_factory=set)
    paper: str = ""  # the paper's data set that its plan says it stands for

    @property
    def title(self) -> str:
        return f"{self.dataset}, {self.split}"

    @cached_property
    def seeds(self) -> list[int]:
        return sorted({seed for cell in self.cells.values() for seed in cell} | self.planned_seeds)

    @cached_property
    def runs(self) -> list[Result]:
        return [run for cell in self.cells.values() for run in cell.values()]

    @cached_property
    def floors(self) -> list[float]:
        """One for each seed. Folders in format 1 have none."""
        configs = (run.config for run in self.runs if "floor" in run.config)
        return list({config["seed"]: config["floor"] for config in configs}.values())

    def expects(self, row: str) -> bool:
        return row in self.cells or not self.planned_rows or row in self.planned_rows

    def finished(self, row: str) -> dict[int, Result]:
        return {seed: run for seed, run in sorted(self.cells.get(row, {}).items()) if run.finished}

    def sound(self, row: str) -> dict[int, Result]:
        return {seed: run for seed, run in self.finished(row).items() if not run.blown_up}


def run_folders(folder: Path) -> list[Path]:
    """At any depth and through links, but for hidden folders and an experiment's search/."""
    found, plans, seen = [], set[Path](), {str(above) for above in folder.resolve().parents}
    for top, inside, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(top)
        repeated = real in seen
        seen.add(real)
        inside[:] = [] if repeated else sorted(name for name in inside if name[0] != ".")
        if "config.json" in files and not repeated:
            found.append(Path(top))
        if PLAN in files:
            plans.update(Path(top, PLAN).parents)
    searches = {above / "search" for above in plans if above.is_relative_to(folder)}
    return [path for path in found if searches.isdisjoint(path.parents)]


def read_runs(folder: Path) -> list[Result]:
    runs = []
    for path in run_folders(folder):
        try:
            with blame(f"{path} is not a run that this release reads"):
                config = read_config(path)
            runs.append(Result(config, read_metrics(path), (path / "diverged.txt").exists(), path))
        except Refusal as error:
            print(f"left out: {str(error).removeprefix('error: ')}", file=sys.stderr)
    if not runs:
        fail(f"{folder} holds no runs")
    return runs


def differing(runs: list[Result], keys: Iterable[str]) -> set[str]:
    return {key for key in keys if len({repr(run.config.get(key)) for run in runs}) > 1}


def labelled(name: str, run: Result, keys: set[str]) -> str:
    values = [f"{key.replace('_', '-')} {run.config.get(key, 'default')}" for key in sorted(keys)]
    return f"{name} ({', '.join(values)})" if keys else name


def cells_of(name: str, runs: list[Result]) -> dict[str, dict[int, Result]]:
    """The runs of one name in one column. None is dropped, unless it is a copy of another."""
    settings = {key for run in runs for key in run.config["settings"]} | {"algorithm"}
    keys = differing(runs, settings - MAY_DIFFER - {"seed", "beta", "classes_per_client"})
    first = dict[tuple[str, int], Result]()
    for run in runs:
        twin = first.setdefault((labelled(name, run, keys), run.config["seed"]), run)
        if not run.agrees_with(twin) and differing([run, twin], ["source_fingerprint"]):
            keys.add("source_fingerprint")
            break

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
    folders = {run.folder.parent for run in runs}
    for path in filter(Path.exists, (folder / PLAN for folder in folders)):
        with blame(path, "Delete it, and the experiment writes it again"):
            plan = json.loads(path.read_bytes())
            column.planned_rows |= {SPELLING.get(name, name) for name in plan["rows"]}
            column.planned_seeds |= set(plan["seeds"])
            column.paper = "" if column.config["validate"] else plan.get("paper", column.paper)
    if column.planned_rows:  # a name that has runs, under another label or title, is not lacking
        present = {name for folder in folders for name in names_in[folder]}
        column.planned_rows = column.planned_rows - present | column.cells.keys()
    return column


def arrange(runs: list[Result]) -> list[Column]:
    """Runs that differ in more than their seed never share a cell, and the labels say how."""

    def line(run: Result) -> list[Any]:
        return [run.config[key] for key in ("data_fingerprint", "split", "validate")]

    indifferent = {repr(line(run)) for run in runs if run.config["pool"] is None}
    by_data, groups, names_in = defaultdict(list), defaultdict(list), defaultdict(set)
    for run in runs:
        if repr(line(run)) in indifferent:  # --pool makes no difference to this data
            run.config["pool"] = None
        names_in[run.folder.parent].add(run.name)
        by_data[DATASETS.get(run.config["dataset"]) or run.config["dataset"]].append(run)
    validate = differing(runs, ["validate"])
    for dataset, same_data in by_data.items():
        keys = differing(same_data, PROTOCOL) | validate
        if "pretrained" in keys:  # which says the same in fewer words
            keys -= {"pretrained_fingerprint"}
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


def scored_on(columns: list[Column]) -> str:
    kinds = {"validation" if column.config["validate"] else "test" for column in columns}
    return " or ".join(sorted(kinds))
