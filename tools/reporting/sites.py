"""For data that names its clients: what each site gains, and how each class fares."""

import csv
from collections.abc import Callable
from statistics import fmean

import numpy as np

from fedmto_support.errors import blame
from fedmto_support.records import Config, as_text

from .markup import Table
from .runs import Column, Result, row_names
from .tables import gaps_between, margin

ALONE = "Local"
GAINS = "In brackets, the gain over Local in points; a * marks one beyond its margin."


def described(column: Column) -> Config:
    """The config of a run that knows its sites and their counts, which format 1 does not."""
    known = (run.config for run in column.runs if "test_counts" in run.config)
    return next(known, {}) if column.split == "given" else {}


def at_site(i: int) -> Callable[[Result], float]:
    def accuracy(run: Result) -> float:
        correct, total = (
            run.final[k] + run.final.get("new", {k: []})[k] for k in ("correct", "total")
        )
        return 100 * correct[i] / total[i]

    return accuracy


def methods(column: Column) -> list[str]:
    rows = [row for row in row_names([column]) if column.sound(row)]
    return sorted(rows, key=lambda row: row != ALONE)


def gains(column: Column, row: str, site: int) -> list[float]:
    return gaps_between(column, row, ALONE, at_site(site))


def site_cell(column: Column, row: str, site: int) -> str:
    score = f"{fmean(map(at_site(site), column.sound(row).values())):.1f}"
    if row == ALONE or not (gaps := gains(column, row, site)):
        return score
    gain, wide = round(fmean(gaps), 1), margin(gaps)
    clear = "*" if wide is not None and abs(fmean(gaps)) > wide else ""
    return (
        f"{score} (loses {-gain:.1f}{clear})" if gain < 0 else f"{score} (+{abs(gain):.1f}{clear})"
    )


def auc(truth: np.ndarray, score: np.ndarray) -> float:
    """The chance that a sample of the class scores above one of another. A tie counts half."""
    others = np.sort(score[~truth])
    below, not_above = (np.searchsorted(others, score[truth], side) for side in ("left", "right"))
    return float((below + not_above).mean() / 2 / len(others))


def by_class(run: Result) -> np.ndarray:
    """[recall and AUC, classes] in percent, and NaN where the test set cannot tell."""
    classes, path = (
        [as_text(name) for name in run.config["classes"]],
        run.folder / "predictions.csv",
    )
    found = np.full((2, len(classes)), np.nan)
    with blame(path), open(path, encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file)
        label, predicted = (np.array([row[i] for row in rows]) for i in (2, 3))
        p = np.array([row[4:] for row in rows], float)
    for k, name in enumerate(classes):
        if (truth := label == name).any():
            found[0, k] = (predicted[truth] == name).mean()
            found[1, k] = auc(truth, p[:, k]) if not truth.all() else np.nan
    return 100 * found


def site_tables(column: Column, suffix: str) -> list[Table]:
    """Each cell is a mean over the seeds that finished without blowing up."""
    config, rows = described(column), methods(column)
    counts, sites = np.array(config["test_counts"]), range(len(config["client_names"]))
    configs = {run.config["seed"]: run.config for run in column.runs if "floor" in run.config}
    floors = 100 * np.mean([c["floor_correct"] for c in configs.values()], 0) / counts.sum(1)
    lacking = [", ".join(np.array(config["classes"])[own == 0]) for own in counts]
    grid = [["site", "test samples", "floor", *rows, "classes that its test set lacks"]]
    for i in sites:
        facts = [config["client_names"][i], str(counts[i].sum()), f"{floors[i]:.1f}"]
        grid.append([*facts, *(site_cell(column, row, i) for row in rows), lacking[i]])
    grid = grid if any(lacking) else [line[:-1] for line in grid]
    caption, note = f"Accuracy by site, %: {column.dataset}", GAINS if ALONE in rows else ""
    tables = [Table(f"sites{suffix}", caption, grid, set(), note)]

    figures = {}
    for row in rows:
        runs = [
            run for run in column.sound(row).values() if (run.folder / "predictions.csv").exists()
        ]
        if runs:
            figures[row] = np.mean([by_class(run) for run in runs], 0)
    for i, name in enumerate(["Recall", "AUC"] if figures else []):
        grid = [["class", "test samples", *figures]]
        for k, label in enumerate(config["classes"]):
            cells = ("" if np.isnan(own[i, k]) else f"{own[i, k]:.1f}" for own in figures.values())
            grid.append([label, str(counts[:, k].sum()), *cells])
        caption = f"{name} by class, over all sites, %: {column.dataset}"
        tables.append(Table(f"{name.lower()}{suffix}", caption, grid, set()))
    return tables
