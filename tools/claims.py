"""The paper's ten claims, judged from the metrics. docs/report.md states the rule in words."""

from collections import Counter
from collections.abc import Callable
from itertools import groupby, pairwise

import numpy as np

from differences import DATA, RISING, SIZE_FACTOR, SPLITS, Check, Grid  # noqa: F401
from margins import margin, pooled_spread
from markup import Table
from results import PAPER, RIVALS, TRADITIONAL, Column

UNMEASURED_MARGIN = 1.0  # points, where no run was repeated
NEARLY_EQUAL = 1.0  # points
MNIST, CIFAR = DATA
SETTINGS = [(data, split) for data in DATA for split in SPLITS]
PERSONALISED = [*RIVALS, "FedMTO"]
Checks = Callable[[Grid], list[Check]]
CLAIMS: dict[str, str] = {}
CHECKS: dict[str, Checks] = {}


def states(words: str) -> Callable[[Checks], Checks]:
    def keep(function: Checks) -> Checks:
        CLAIMS[function.__name__.upper()], CHECKS[function.__name__.upper()] = words, function
        return function

    return keep


def leads(g: Grid, data: str, others: list[str], paper: list[float]) -> list[Check]:
    pairs = zip(SPLITS, paper, strict=True)
    return [Check(g.lead(data, s, others), size, data=data, split=s) for s, size in pairs]


def growth(g: Grid, data: str, figure: Callable[[str], np.ndarray], what: str) -> list[Check]:
    """How much a figure rises with each step of β."""
    found = []
    for low, high in pairwise(SPLITS[1:]):
        before, after = g.across(data, {low: figure(low), high: figure(high)})
        found.append(Check(after - before, data=data, split=f"{what}, {low} to {high[4:]}"))
    return found


@states("Personalised methods beat FedAvg and FedProx in every setting")
def c1(g: Grid) -> list[Check]:
    return [Check(g.gap(d, s, PERSONALISED, TRADITIONAL), data=d, split=s) for d, s in SETTINGS]


@states("As β falls, FedAvg and FedProx get worse and the personalised methods better")
def c2(g: Grid) -> list[Check]:
    def steps(data: str) -> list[Check]:
        found = growth(g, data, lambda s: g.each(data, s, TRADITIONAL).mean(0), "their gain")
        return found + growth(
            g, data, lambda s: -g.each(data, s, PERSONALISED).mean(0), "others' loss"
        )

    return steps(MNIST) + steps(CIFAR)


@states("MNIST: FedMTO's lead over FedAvg and FedProx")
def c3(g: Grid) -> list[Check]:
    return leads(g, MNIST, TRADITIONAL, [11.9, 5.17, 2.05, 1.42])


@states("FedMTO is the most accurate in every setting but MNIST at β = 0.3")
def c4(g: Grid) -> list[Check]:
    return [g.lead_over_best(*at, "accuracy", 1) for at in SETTINGS if at != (MNIST, "β = 0.3")]


@states("CIFAR-10: FedMTO's lead over the other eight")
def c5(g: Grid) -> list[Check]:
    return leads(g, CIFAR, PAPER[:-1], [8.84, 8.98, 7.46, 7.65])


@states("CIFAR-10: its lead over the six personalised methods grows with β")
def c6(g: Grid) -> list[Check]:
    last = Check(g.lead(CIFAR, "β = 0.5", RIVALS), 6.36, data=CIFAR, split="β = 0.5")
    return [*growth(g, CIFAR, lambda split: g.lead(CIFAR, split, RIVALS), "growth"), last]


@states("FedMTO has the lowest standard deviation in every setting")
def c7(g: Grid) -> list[Check]:
    found = []
    for data, percent in (MNIST, 6.25), (CIFAR, 12.98):
        found += [g.lead_over_best(data, split, "std", -1) for split in SPLITS]
        found.append(g.fairer(data, RIVALS, percent))
    return found


@states("BaseMTO1 is more accurate than Base")
def c8(g: Grid) -> list[Check]:
    base = g.ablation[:1]
    return [Check(g.gap(CIFAR, s, ["BaseMTO1"], base), data=CIFAR, split=s) for s in SPLITS]


@states("Base and BaseMTO1 level off lower than BaseMTO2 and FedMTO")
def c9(g: Grid) -> list[Check]:
    gaps = {split: g.gap(CIFAR, split, g.ablation[2:], g.ablation[:2]) for split in SPLITS}
    return [Check(gaps[s], 10 if s == "β = 0.5" else None, data=CIFAR, split=s) for s in SPLITS]


@states("FedMTO is as accurate as BaseMTO2, with a lower standard deviation")
def c10(g: Grid) -> list[Check]:
    gaps = {f"accuracy, {split}": g.lead(CIFAR, split, ["BaseMTO2"]) for split in SPLITS}
    equal = [Check(gap, data=CIFAR, split=s, within=NEARLY_EQUAL) for s, gap in gaps.items()]
    return [g.fairer(CIFAR, ["BaseMTO2"], 3.5), *equal]


def checks(claim: str, g: Grid) -> list[Check]:
    return CHECKS[claim](g)


def seed_spread(columns: list[Column], key: str) -> float | None:
    return pooled_spread(columns, lambda run: run.best[key])


def outcome(check: Check, spread: float | None) -> str:
    gap, wide = check.gaps.mean(), margin(check.gaps.tolist(), spread)
    wide = UNMEASURED_MARGIN if wide is None else wide
    if check.within:
        return "holds" if abs(gap) <= check.within else "does not hold"
    if gap < -wide:
        return "does not hold"
    if gap <= wide:
        return "too close to call"
    return "holds" if check.matches else "holds in direction"


def judge(claim: str, grid: Grid, spread: float | None) -> tuple[list[Check], str]:
    """A claim is as good as its worst check."""
    found, order = checks(claim, grid), ["does not hold", "too close to call", "holds in direction"]
    if claim == "C9" and grid.still_rising():
        return found, "not testable at this length"
    outcomes = {outcome(check, spread) for check in found}
    return found, next((verdict for verdict in order if verdict in outcomes), "holds")


def ours(check: Check) -> str:
    return f"{check.size:.2f}%" if check.base else f"{check.size:.2f}"


def theirs(check: Check) -> str:
    if check.within:
        return f"within {check.within:g}"
    if check.paper is None:
        return "above 0"
    return f"{check.paper}% or more" if check.base else str(check.paper)


def listed(found: list[Check], grid: Grid, figure: Callable[[Check], str]) -> str:
    """Each figure with its split, after the name of its data set."""
    names = {data: column.dataset for (data, _), column in grid.columns.items()}
    return "; ".join(
        f"{names[data]}: " + ", ".join(f"{figure(check)} ({check.split})" for check in same)
        for data, same in groupby(found, key=lambda check: check.data)
    )


def scorecard(columns: list[Column], repeats: list[Column]) -> Table | None:
    """None until a setting of the paper has all nine methods. `repeats` gives the seeds' spread."""
    grid, rows = Grid(columns), [["", "claim", "paper", "ours", "verdict", "decided by"]]
    if not grid.begun:
        return None
    for claim, words in CLAIMS.items():
        spread = seed_spread(repeats, "std" if claim in ("C7", "C10") else "accuracy")
        try:
            found, verdict = judge(claim, grid, spread)
        except KeyError:
            found, verdict = [], "lacks finished runs"
        deciding = [check for check in found if outcome(check, spread) == verdict != "holds"]
        reason = listed(deciding, grid, ours)
        if verdict == "not testable at this length":
            curve, gain = max(grid.rises().items(), key=lambda pair: pair[1])
            reason = f"{curve} gained {gain:.2f} in its last fifth"
        paper = listed([check for check in found if check.paper is not None], grid, theirs)
        rest = dict.fromkeys(theirs(check) for check in found if check.paper is None)
        paper = "; else ".join(filter(None, [paper, ", ".join(rest)]))
        rows.append([claim, words, paper, listed(found, grid, ours), verdict, reason])
    verdicts = Counter(row[4] for row in rows[1:])
    tally = ", ".join(f"{verdict}: {count}" for verdict, count in sorted(verdicts.items()))
    return Table("scorecard", f"The paper's claims ({tally})", rows, set())
