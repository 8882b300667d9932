"""Read a folder of runs."""

import os
import sys
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedmto_support.folder import identity, records, upgrade
from fedmto_support.folder.records import State
from fedmto_support.folder.upgrade import Config, Row
from fedmto_support.messages import InputError, fail

# Without a plan, rows come in this order. They keep their colours by it.
KNOWN = "FedAvg FedProx FedPer FedRep Per-FedAvg pFedMe APFL FedProto FedMTO Local".split()
KNOWN += "FedAvg+FT FedALA Ditto FedPAC FedNova FedAsync KAFAL Base BaseMTO1 BaseMTO2".split()
KNOWN += ["Pooled"]
SPELLING = {name.lower().replace("-", ""): name for name in KNOWN} | {"finetuned": "FedAvg+FT"}
PLAN = "plan.json"  # the rows, seeds and folds that an experiment means to put beside it
BLOWN_UP = 100  # a mean loss above this
Repeat = tuple[int, int | None]  # a run's seed and fold


@dataclass
class Result:
    config: Config
    metrics: list[Row]
    folder: Path

    @property
    def settings(self) -> dict[str, Any]:
        return self.config["settings"]

    @property
    def data(self) -> dict[str, Any]:
        return self.config["data"]

    @cached_property
    def identity(self) -> identity.Identity:
        return identity.identity(self.config)

    @cached_property
    def state(self) -> State:
        return records.state_of(self.folder, self.config, self.metrics)

    @property
    def name(self) -> str:
        return SPELLING.get(self.settings["name"]) or self.settings["name"]

    @property
    def repeat(self) -> Repeat:
        fold = self.settings["fold"]
        return self.settings["seed"], (None if isinstance(fold, str) else fold)

    @property
    def reached(self) -> int:
        return records.last_round(self.metrics)

    @property
    def diverged(self) -> bool:
        return self.state is State.DIVERGED

    @property
    def finished(self) -> bool:
        """As far as its scores go, which is all that an archive keeps."""
        return self.state in (State.FINISHED, State.INCOMPLETE) and bool(self.scored)

    @cached_property
    def scored(self) -> list[Row]:
        return [row for row in self.metrics if "accuracy" in row]

    @cached_property
    def blown_up(self) -> bool:
        return any(row.get("blown_up") or row["loss"] > BLOWN_UP for row in self.scored)

    @cached_property
    def final(self) -> Row:
        """The last round, or with --keep-best the one that validation picked."""
        number = self.scored[-1].get("best_round", self.scored[-1]["round"])
        return next(row for row in self.scored if row["round"] == number)

    @cached_property
    def best(self) -> Row:
        return max(self.scored, key=lambda row: row["accuracy"])

    def agrees_with(self, other: Result) -> bool:
        """Whether the two have the same scores, as far as both go."""
        pairs = zip(self.scored, other.scored, strict=False)
        return all(a[key] == b[key] for a, b in pairs for key in ("accuracy", "loss"))


def run_folders(folder: Path) -> list[Path]:
    """At any depth and through links, but for hidden folders and an experiment's search/."""
    found = []
    above_plans: set[Path] = set()
    seen = {str(above) for above in folder.resolve().parents}
    for top, inside, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(top)
        repeated = real in seen
        seen.add(real)
        inside[:] = [] if repeated else sorted(name for name in inside if name[0] != ".")
        if "config.json" in files and not repeated:
            found.append(Path(top))
        if PLAN in files:
            above_plans.update(Path(top, PLAN).parents)
    searches = {above / "search" for above in above_plans if above.is_relative_to(folder)}
    return [path for path in found if searches.isdisjoint(path.parents)]


def leave_out(error: InputError) -> None:
    print(f"left out: {str(error).removeprefix('error: ')}", file=sys.stderr)


def read_runs(folder: Path, without_seeds: Container[int] = ()) -> list[Result]:
    """Those that have a test or validation set."""
    runs = []
    for path in run_folders(folder):
        try:
            run = Result(records.read_config(path), records.read_metrics(path), path)
        except InputError as error:
            leave_out(error)
            continue
        if run.settings["fold"] != "none" and run.settings["seed"] not in without_seeds:
            runs.append(run)
    if not runs:
        fail(f"{folder} holds no runs with scores")
    complete_from_peers(runs)
    return runs


def complete_from_peers(runs: list[Result]) -> None:
    """Let the run that records most fill the gaps of those on the same data."""

    def data_of(run: Result) -> str:
        settings = [run.settings[key] for key in ("split", "validate", "pretrained")]
        return repr([run.data["data_fingerprint"], settings])

    fullest = {data_of(run): run.config for run in sorted(runs, key=lambda run: len(run.data))}
    for run in runs:
        run.config = upgrade.completed(run.config, fullest[data_of(run)])
