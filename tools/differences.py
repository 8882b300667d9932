"""The paper's eight settings among a folder's columns, and the differences that it speaks of."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from results import PAPER, Column, ablation_rows

SPLITS = ["pathological", "β = 0.1", "β = 0.3", "β = 0.5"]
DATA = ["MNIST", "CIFAR-10"]
SIZE_FACTOR = 1.5  # how far from the paper's figure ours may lie, either way
RISING = 0.5  # points that a curve may gain in its last fifth and still count as level


@dataclass
class Check:
    """A difference that the paper says is positive, or with `within`, near zero."""

    gaps: np.ndarray  # one for each seed
    paper: float | None = None
    base: float | None = None  # if the paper's figure is a floor, in percent of this
    data: str = ""
    split: str = ""
    within: float | None = None

    @property
    def size(self) -> float:
        return float(self.gaps.mean()) * (100 / self.base if self.base else 1)

    @property
    def matches(self) -> bool:
        if self.paper is None:
            return True
        if self.base:
            return self.size >= self.paper
        return 1 / SIZE_FACTOR <= self.size / self.paper <= SIZE_FACTOR


def slot(column: Column) -> tuple[str, str] | None:
    """The paper's setting that a column fills, if any."""
    config = column.config
    if column.split not in SPLITS or any(map(config.get, ["validate", "noise", "new_clients"])):
        return None
    if config["dataset"] == "mnist":
        return "MNIST", column.split
    like_cifar = config["shape"] == [3, 32, 32] and len(config["classes"]) == 10
    return ("CIFAR-10", column.split) if like_cifar else None


class Grid:
    """A KeyError means that a run is lacking."""

    def __init__(self, columns: list[Column]) -> None:
        slots = Counter(map(slot, columns))
        self.columns = {at: c for c in columns if (at := slot(c)) and slots[at] == 1}
        self.seeds = sorted({seed for column in self.columns.values() for seed in column.seeds})
        self.ablation = ablation_rows(columns)
        self.begun = any(column.cells.keys() >= set(PAPER) for column in self.columns.values())
        self.is_all = self.begun and len(self.columns) == len(columns)  # nothing else is there

    def each(self, data: str, split: str, rows: list[str], key: str = "accuracy") -> np.ndarray:
        """[rows, the setting's seeds], in each run's best round."""
        column = self.columns[data, split]
        return np.array([[column.sound(row)[s].best[key] for s in column.seeds] for row in rows])

    def gap(
        self, data: str, split: str, rows: list[str], others: list[str], key: str = "accuracy"
    ) -> np.ndarray:
        ours, theirs = (self.each(data, split, these, key).mean(0) for these in (rows, others))
        return ours - theirs

    def across(self, data: str, figures: dict[str, np.ndarray]) -> np.ndarray:
        """[splits, seeds]: figures by split, for the seeds that all those splits have."""
        seeds = {split: self.columns[data, split].seeds for split in figures}
        shared = sorted(set.intersection(*map(set, seeds.values())))
        if not shared:
            raise KeyError(data)
        return np.array([figures[s][np.isin(seeds[s], shared)] for s in figures])

    def lead(self, data: str, split: str, others: list[str]) -> np.ndarray:
        return self.gap(data, split, ["FedMTO"], others)

    def lead_over_best(self, data: str, split: str, key: str, sign: int) -> Check:
        ours, others = (sign * self.each(data, split, r, key) for r in (["FedMTO"], PAPER[:-1]))
        return Check(ours[0] - others[others.mean(1).argmax()], data=data, split=split)

    def fairer(self, data: str, others: list[str], percent: float) -> Check:
        gaps = {split: self.gap(data, split, others, ["FedMTO"], "std") for split in SPLITS}
        theirs = {split: self.each(data, split, others, "std").mean(0) for split in SPLITS}
        base = float(self.across(data, theirs).mean())
        return Check(self.across(data, gaps).mean(0), percent, base, data, "std, all splits")

    def rises(self) -> dict[str, float]:
        """What each curve of the ablation gained in its last fifth."""
        gains = {}
        for split, row in ((split, row) for split in SPLITS for row in self.ablation):
            for seed, run in self.columns["CIFAR-10", split].finished(row).items():
                early = [m["accuracy"] for m in run.metrics if m["round"] <= 0.8 * run.reached]
                gains[f"{row}, {split}, seed {seed}"] = run.best["accuracy"] - max(early, default=0)
        return gains

    def still_rising(self) -> bool:
        return any(gain > RISING for gain in self.rises().values())
