"""Sort runs into the rows and columns of a table, by their identities."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, product
from pathlib import Path
from typing import Any

from fedmto_support.messages import blame

from .runs import KNOWN, PLAN, SPELLING, Repeat, Result

DATASETS = {
    "mnist": "MNIST",
    "fashion-mnist": "Fashion-MNIST",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
}
IN_SPLIT_NAME = {"split", "beta", "classes_per_client"}
Cell = dict[Repeat, Result]
Plan = dict[str, Any]


@dataclass
class Column:
    dataset: str
    split: str  # or the name of an experiment's setting
    title: str
    cells: dict[str, Cell]  # by row
    planned_rows: list[str] = field(default_factory=list)  # empty without a plan
    planned_repeats: set[Repeat] = field(default_factory=set)
    position: int | None = None  # in its experiment
    row_order: list[str] = field(default_factory=list)  # that experiment's
    paper: str = ""  # the paper's data set that its plan says it stands for

    @cached_property
    def runs(self) -> list[Result]:
        return [run for cell in self.cells.values() for run in cell.values()]

    @property
    def settings(self) -> dict[str, Any]:
        """Of one of its runs."""
        return self.runs[0].settings

    @cached_property
    def repeats(self) -> list[Repeat]:
        return sorted({run.repeat for run in self.runs} | self.planned_repeats, key=numeric_order)

    @property
    def unit(self) -> str:
        """What its repeats are called."""
        seeds, folds = (len(set(values)) for values in zip(*self.repeats, strict=True))
        return "seed" if folds == 1 else "fold" if seeds == 1 else "run"

    @cached_property
    def majority(self) -> list[float]:
        """The majority-class accuracy in each repeat that has recorded it."""
        known = {run.repeat: run.data["floor"] for run in self.runs if "floor" in run.data}
        return list(known.values())

    def expects(self, row: str) -> bool:
        return row in self.cells or not self.planned_rows or row in self.planned_rows

    def finished(self, row: str) -> Cell:
        cell = self.cells.get(row, {})
        return {key: cell[key] for key in self.repeats if key in cell and cell[key].finished}

    def sound(self, row: str) -> Cell:
        return {key: run for key, run in self.finished(row).items() if not run.blown_up}


def numeric_order(value: object) -> list[Any]:
    """Sorts the numbers in a text as numbers: 0.1, 2, 10."""
    pieces: list[Any] = re.split(r"(\d+\.?\d*(?:e[+-]?\d+)?)", str(value))
    pieces[1::2] = map(float, pieces[1::2])
    return pieces


def differing(runs: list[Result], part: str) -> set[str]:
    """The keys in this part of their identities on which the runs disagree."""
    values = [run.identity[part] for run in runs]
    keys = {key for value in values for key in value}
    return {key for key in keys if len({repr(value.get(key)) for value in values}) > 1}


def labelled(name: str, run: Result, keys: set[str]) -> str:
    known = run.identity["task"] | run.identity["method"] | run.identity["code"]
    values = [f"{key.replace('_', '-')} {known.get(key, 'default')}" for key in sorted(keys)]
    return f"{name} ({', '.join(values)})" if keys else name


def split_name(settings: dict[str, Any]) -> str:
    split = settings["split"]
    if split == "pathological" and settings["classes_per_client"] != 2:
        return f"pathological, {settings['classes_per_client']} classes"
    beta = f"β = {settings['beta']:g}"
    return {"dirichlet": beta, "quantity": f"quantity, {beta}"}.get(split) or split


def cells_of(name: str, runs: list[Result]) -> dict[str, Cell]:
    """The runs of one name in one column. None is dropped, unless it is a copy of another."""
    keys = differing(runs, "method")
    first: dict[tuple[str, Repeat], Result] = {}
    for run in runs:
        twin = first.setdefault((labelled(name, run, keys), run.repeat), run)
        if not run.agrees_with(twin) and differing([run, twin], "code"):
            keys.add("source_fingerprint")
            break

    cells = defaultdict[str, Cell](dict)
    for run in sorted(runs, key=lambda run: -run.reached):
        for number in count(1):
            row = labelled(name, run, keys) + (f" (repeat {number})" if number > 1 else "")
            if run.agrees_with(cells[row].setdefault(run.repeat, run)):
                break
    return cells


def read_plan(folder: Path) -> Plan:
    path = folder / PLAN
    if not path.exists():
        return {}
    with blame(path, "Delete it, and the experiment writes it again"):
        plan = json.loads(path.read_bytes())
        plan["rows"] = [SPELLING.get(name, name) for name in plan["rows"]]
        plan["repeats"] = set(product(plan["seeds"], plan.get("folds") or [None]))
        return plan


def follow_plan(column: Column, plan: Plan, present: set[str]) -> None:
    """A name that is `present` under another label or title is not lacking here."""
    column.planned_rows += [
        row for row in plan["rows"] if row in column.cells or row not in present
    ]
    if plan.get("folds"):
        column.planned_repeats |= plan["repeats"]
    else:
        fold = column.runs[0].repeat[1]
        column.planned_repeats |= {(seed, fold) for seed in plan["seeds"]}
    if "position" in plan:
        column.position = plan["position"]
        column.row_order = plan["rows"]
    if not column.settings["validate"]:
        column.paper = plan.get("paper", "") or column.paper


def arrange(runs: list[Result]) -> list[Column]:
    """Runs share a cell only if they differ in no more than their draw. The labels say how else."""
    plans = {folder: read_plan(folder) for folder in {run.folder.parent for run in runs}}
    titles = [plan.get("title") for plan in plans.values()]
    names_in = defaultdict(set)
    alike = defaultdict(list)  # by data set, and by an experiment's name for their setting
    for run in runs:
        folder = run.folder.parent
        names_in[folder].add(run.name)
        setting = plans[folder].get("title") or ""
        if setting and titles.count(setting) > 1:
            setting = f"{folder.parent.name}/{setting}"
        dataset = run.settings["dataset"]
        alike[DATASETS.get(dataset, dataset), setting].append(run)

    grouped = defaultdict(list)
    some_validate = differing(runs, "task") & {"validate"}
    for (dataset, setting), same in alike.items():
        keys = differing(same, "task") | some_validate
        if "pretrained" in keys:  # which says the same in fewer words
            keys -= {"pretrained_fingerprint"}
        for run in same:
            if setting:
                title = labelled(setting, run, keys)
                grouped[dataset, title, title].append(run)
            else:
                data = labelled(dataset, run, keys - IN_SPLIT_NAME)
                split = split_name(run.settings)
                grouped[data, split, f"{data}, {split}"].append(run)

    columns = []
    for (dataset, split, title), its_runs in grouped.items():
        cells: dict[str, Cell] = {}
        for name in dict.fromkeys(run.name for run in its_runs):
            cells |= cells_of(name, [run for run in its_runs if run.name == name])
        columns.append(Column(dataset, split, title, cells))
        for folder in sorted({run.folder.parent for run in its_runs}):
            if plans[folder]:
                follow_plan(columns[-1], plans[folder], names_in[folder])
    return sorted(columns, key=column_order)


def column_order(column: Column) -> tuple[Any, ...]:
    beta = column.settings["beta"] if "β" in column.split else 0
    is_mnist = column.dataset == "MNIST"  # first, as in the paper
    position = -1 if column.position is None else column.position
    return position, not is_mnist, numeric_order(column.dataset), beta, numeric_order(column.split)


def row_names(columns: list[Column]) -> list[str]:
    """In their experiment's order, and else the known methods first."""
    names = {name for column in columns for name in [*column.cells, *column.planned_rows]}
    fullest_first = sorted(columns, key=lambda column: -len(column.row_order))
    planned = [row for column in fullest_first for row in column.row_order]
    order = dict.fromkeys([*planned, *KNOWN, *sorted(names, key=numeric_order)])
    return [name for name in order if name in names]


def scored_on(columns: list[Column]) -> str:
    kinds = {"validation" if column.settings["validate"] else "test" for column in columns}
    return " or ".join(sorted(kinds))
