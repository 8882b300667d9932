"""The paper's ten claims, judged from the metrics. docs/results.md states the rule in words."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..reporting.columns import Column
from ..reporting.markup import Table
from ..reporting.tables import margin

TRADITIONAL = ["FedAvg", "FedProx"]
RIVALS = ["FedPer", "FedRep", "Per-FedAvg", "pFedMe", "APFL", "FedProto"]
OURS = ["FedMTO"]
OTHERS = [*TRADITIONAL, *RIVALS]
PERSONALISED = [*RIVALS, "FedMTO"]
ABLATION = ["Base", "BaseMTO1", "BaseMTO2", "FedMTO"]
SPLITS = ["pathological", "β = 0.1", "β = 0.3", "β = 0.5"]
MNIST, CIFAR = DATA = ["MNIST", "CIFAR-10"]
SETTINGS = [(data, split) for data in DATA for split in SPLITS]
SIZE_FACTOR = 1.5  # how far from the paper's figure ours may lie, either way
RISING = 0.5  # points that a curve may gain in its last fifth and still count as level
NEARLY_EQUAL = 1.0  # points
# A claim is as good as the worst of its checks.
VERDICTS = ["does not hold", "needs more seeds", "too close to call", "holds in direction", "holds"]


@dataclass
class Check:
    """A difference that the paper says is positive, or with `equal`, near zero."""

    where: str
    gaps: np.ndarray  # one for each seed
    paper: float | None = None
    base: float | None = None  # if the paper's figure is a least value, in percent of this
    equal: bool = False

    @property
    def size(self) -> float:
        return float(self.gaps.mean()) * (100 / self.base if self.base else 1)

    def cells(self) -> list[str]:
        unit = "%" if self.base else ""
        wide = margin(self.gaps.tolist())
        scale = 100 / self.base if self.base else 1
        ours = f"{self.size:.2f}{unit}" + ("" if wide is None else f" ± {wide * scale:.2f}")
        theirs = f"{self.paper}{unit}" if self.paper else "near 0" if self.equal else "above 0"
        return [self.where, ours, theirs, self.verdict]

    @property
    def verdict(self) -> str:
        gap = self.gaps.mean()
        wide = margin(self.gaps.tolist())
        if wide is None:
            return "needs more seeds"
        if self.equal:
            if abs(gap) + wide <= NEARLY_EQUAL:
                return "holds"
            return "does not hold" if abs(gap) - wide > NEARLY_EQUAL else "too close to call"
        if gap <= wide:
            return "does not hold" if gap < -wide else "too close to call"
        ratio = self.size / self.paper if self.paper else 1
        matches = ratio >= 1 if self.base else 1 / SIZE_FACTOR <= ratio <= SIZE_FACTOR
        return "holds" if matches else "holds in direction"


class Grid:
    """The paper's settings among a report's columns. A KeyError means that a run is lacking."""

    def __init__(self, columns: list[Column]) -> None:
        slots = Counter((column.paper, column.split) for column in columns)
        self.columns = {(c.paper, c.split): c for c in columns if slots[c.paper, c.split] == 1}

    def each(self, data: str, split: str, rows: list[str], key: str = "accuracy") -> np.ndarray:
        """[rows, seeds], in each run's best round."""
        column = self.columns[data, split]
        return np.array([[column.sound(row)[s].best[key] for s in column.repeats] for row in rows])

    def gap(self, data: str, split: str, rows: list[str], others: list[str]) -> np.ndarray:
        return self.each(data, split, rows).mean(0) - self.each(data, split, others).mean(0)

    def across(self, data: str, figures: dict[str, np.ndarray]) -> np.ndarray:
        """[splits, seeds]: figures by split, for the seeds that all those splits have."""
        seeds = {split: self.columns[data, split].repeats for split in figures}
        if not (shared := sorted(set.intersection(*map(set, seeds.values())))):
            raise KeyError(data)
        return np.array([figures[s][[seeds[s].index(seed) for seed in shared]] for s in figures])

    def leads(self, data: str, rows: list[str], others: list[str], *paper: float) -> list[Check]:
        """`paper` has its figures for the last splits."""
        sizes = [*[None] * (len(SPLITS) - len(paper)), *paper]
        pairs = zip(SPLITS, sizes, strict=True)
        return [Check(f"{data}, {s}", self.gap(data, s, rows, others), size) for s, size in pairs]

    def growth(self, data: str, what: str, figure: Callable[[str], np.ndarray]) -> list[Check]:
        """How much a figure rises with each step of β."""
        found = []
        for low, high in pairwise(SPLITS[1:]):
            before, after = self.across(data, {low: figure(low), high: figure(high)})
            found.append(Check(f"{data}, {what}, {low} to {high[4:]}", after - before))
        return found

    def over_best(self, data: str, split: str, key: str, sign: int) -> Check:
        ours, others = (sign * self.each(data, split, rows, key) for rows in (OURS, OTHERS))
        return Check(f"{data}, {split}", ours[0] - others[others.mean(1).argmax()])

    def fairer(self, data: str, others: list[str], percent: float) -> Check:
        ours, theirs = (
            self.across(data, {s: self.each(data, s, rows, "std").mean(0) for s in SPLITS})
            for rows in (OURS, others)
        )
        return Check(f"{data}, std", (theirs - ours).mean(0), percent, float(theirs.mean()))

    def still_rising(self) -> bool:
        """Whether a curve of the ablation gained in its last fifth."""
        for split, row in ((split, row) for split in SPLITS for row in ABLATION):
            for run in self.columns[CIFAR, split].finished(row).values():
                early = [m["accuracy"] for m in run.scored if m["round"] <= 0.8 * run.reached]
                if run.best["accuracy"] - max(early, default=0) > RISING:
                    return True
        return False


def c2(g: Grid, data: str) -> list[Check]:
    found = g.growth(data, "their gain", lambda s: g.each(data, s, TRADITIONAL).mean(0))
    return found + g.growth(data, "others' loss", lambda s: -g.each(data, s, PERSONALISED).mean(0))


def c6(g: Grid) -> list[Check]:
    found = g.growth(CIFAR, "growth", lambda split: g.gap(CIFAR, split, OURS, RIVALS))
    return [*found, g.leads(CIFAR, OURS, RIVALS, 6.36)[-1]]


def c7(g: Grid) -> list[Check]:
    lowest = [g.over_best(*setting, "std", -1) for setting in SETTINGS]
    return [*lowest, g.fairer(MNIST, RIVALS, 6.25), g.fairer(CIFAR, RIVALS, 12.98)]


def c10(g: Grid) -> list[Check]:
    equal = [Check(c.where, c.gaps, equal=True) for c in g.leads(CIFAR, OURS, ["BaseMTO2"])]
    return [*equal, g.fairer(CIFAR, ["BaseMTO2"], 3.5)]


CLAIMS: dict[str, Callable[[Grid], list[Check]]] = {
    "Personalised methods beat FedAvg and FedProx in every setting": lambda g: (
        g.leads(MNIST, PERSONALISED, TRADITIONAL) + g.leads(CIFAR, PERSONALISED, TRADITIONAL)
    ),
    "As β falls, FedAvg and FedProx get worse and the personalised methods better": lambda g: (
        c2(g, MNIST) + c2(g, CIFAR)
    ),
    "MNIST: FedMTO's lead over FedAvg and FedProx": lambda g: g.leads(
        MNIST, OURS, TRADITIONAL, 11.9, 5.17, 2.05, 1.42
    ),
    "FedMTO is the most accurate in every setting but MNIST at β = 0.3": lambda g: (
        [g.over_best(*at, "accuracy", 1) for at in SETTINGS if at != (MNIST, "β = 0.3")]
    ),
    "CIFAR-10: FedMTO's lead over the other eight": lambda g: g.leads(
        CIFAR, OURS, OTHERS, 8.84, 8.98, 7.46, 7.65
    ),
    "CIFAR-10: its lead over the six personalised methods grows with β": c6,
    "FedMTO has the lowest standard deviation in every setting": c7,
    "BaseMTO1 is more accurate than Base": lambda g: g.leads(CIFAR, ["BaseMTO1"], ["Base"]),
    "Base and BaseMTO1 level off lower than BaseMTO2 and FedMTO": lambda g: g.leads(
        CIFAR, ABLATION[2:], ABLATION[:2], 10
    ),
    "FedMTO is as accurate as BaseMTO2, with a lower standard deviation": c10,
}


def scorecard(columns: list[Column]) -> list[Table]:
    """The verdicts, and the differences behind them."""
    grid = Grid(columns)
    rows = [["", "claim", "verdict"]]
    details = [["", "where", "ours ± margin", "paper", "verdict"]]
    for number, (claim, checks_of) in enumerate(CLAIMS.items(), 1):
        try:
            checks = checks_of(grid)
            verdict = min((check.verdict for check in checks), key=VERDICTS.index)
            if number == 9 and grid.still_rising():
                verdict = "not testable at this length"
        except KeyError:
            checks = []
            verdict = "lacks finished runs"
        rows.append([f"C{number}", claim, verdict])
        details += [[f"C{number}", *check.cells()] for check in checks]
    behind = Table("differences", "The differences behind the claims", details)
    return [Table("scorecard", "The paper's claims", rows), behind]
