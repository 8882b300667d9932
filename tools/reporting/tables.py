"""The report's tables: what each cell holds, how it is marked, and which are bold."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean, stdev

import numpy as np

from .markup import Table
from .runs import Column, Result, differing, row_names, scored_on

Value = Callable[[Result], float | None]  # None where a run has no such figure
LACKING = {"missing", "unfinished"}
ABLATED = ["Base", "BaseMTO1", "BaseMTO2"]
FLOOR = "floor: the commonest class"


@cache
def student(freedom: int) -> float:
    """The t that holds 95%. With t = sqrt(freedom) tan(a), a's density is cos(a)^(freedom - 1)."""
    angles = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))


def margin(gaps: Sequence[float]) -> float | None:
    """Half the 95% interval of the mean of these paired differences. One seed has none."""
    return student(len(gaps) - 1) * stdev(gaps) / math.sqrt(len(gaps)) if gaps[1:] else None


def gaps_between(column: Column, ours: str, theirs: str, value: Value) -> list[float]:
    """A seed redraws the clients, so a gap is taken within each seed."""
    a, b = column.sound(ours), column.sound(theirs)
    pairs = [(value(a[seed]), value(b[seed])) for seed in a if seed in b]
    return [x - y for x, y in pairs if x is not None and y is not None]


def marks_of(column: Column, row: str, value: Value, absent: str) -> set[str]:
    runs, marks = list(column.cells.get(row, {}).values()), set()
    for run in runs:
        if not run.finished:
            marks.add("diverged" if run.diverged else "unfinished")
        elif run.blown_up:
            marks.add("blew up")
        if run.finished and value(run) is None:
            marks.add(absent)
    if len(runs) < len(column.seeds):
        marks.add("missing")
    if differing(runs, ["source_fingerprint"]) or any("source_changed" in r.config for r in runs):
        marks.add("mixed code")
    return marks


def seeds_text(count: int) -> str:
    return "1 seed" if count == 1 else f"{count} seeds"


def figure_of(values: Sequence[float]) -> str:
    return f"{fmean(values):.2f}" + (f" ± {stdev(values):.2f}" if values[1:] else "")


def cell_text(values: list[float], seeds: int, marks: set[str], show_seeds: bool) -> str:
    remarks = [", ".join(sorted(marks))] if marks else []
    if not values:
        return remarks[0]
    if len(values) < seeds:
        remarks.insert(0, f"{len(values)} of {seeds} seeds")
    elif show_seeds:
        remarks.insert(0, seeds_text(seeds))
    return f"{figure_of(values)} ({'; '.join(remarks)})" if remarks else figure_of(values)


def leaders(column: Column, means: dict[str, float], value: Value, best: Callable) -> set[str]:
    """The best row, and those that the seeds cannot tell from it. None below the floor leads."""
    floor = fmean(column.floors) if column.floors else -1
    able = [
        row
        for row in means
        if fmean(r.final["accuracy"] for r in column.sound(row).values()) > floor
    ]
    gaps = {row: gaps_between(column, best(able, key=means.get), row, value) for row in able}
    margins = {row: margin(gaps[row]) for row in able}
    return {
        row for row, wide in margins.items() if wide is not None and abs(fmean(gaps[row])) <= wide
    }


def tabulate(
    name: str,
    caption: str,
    columns: list[Column],
    rows: list[str],
    value: Value,
    best: Callable | None,
    absent: str = "not recorded",
) -> Table:
    grid = [["", *(column.title for column in columns)], *([row] for row in rows)]
    counts, bold = {len(column.seeds) for column in columns}, set()
    for j, column in enumerate(columns, 1):
        means, whole = {}, True
        for i, row in enumerate(rows, 1):
            if not column.expects(row):
                grid[i].append("")
                continue
            values = [x for x in map(value, column.finished(row).values()) if x is not None]
            marks = marks_of(column, row, value, absent)
            grid[i].append(cell_text(values, len(column.seeds), marks, len(counts) > 1))
            whole = whole and not marks & LACKING
            if not marks:
                means[row] = fmean(values)
        if best and whole:  # a run that is still to come may be the best
            top = leaders(column, means, value, best)
            bold |= {(i, j) for i, row in enumerate(rows, 1) if row in top}
    note = f"{seeds_text(min(counts))}." if len(counts) == 1 else ""
    return Table(name, caption, grid, bold, note, [(c.dataset, c.split) for c in columns])


def to_target(run: Result, target: float, part: int) -> float | None:
    """The first scored round that reaches the target, or the megabytes uploaded until then.

    A round that was not scored counts as uploading what the next scored one did.
    """
    before, uploaded = 0, 0
    for row in run.metrics:
        before, uploaded = row["round"], uploaded + (row["round"] - before) * row["bytes"]
        if row["accuracy"] >= target:
            return (row["round"], uploaded / 1e6)[part]
    return None


def before_joining(run: Result) -> float | None:
    rows = [row for row in run.metrics if row["round"] < (run.config["join_round"] or 0)]
    return rows[-1]["new"]["accuracy"] if rows else None


def main_rows(columns: list[Column]) -> list[str]:
    rows = row_names(columns)
    return [row for row in rows if row not in ABLATED] or rows


def all_tables(columns: list[Column], target: float | None) -> list[Table]:
    def final(*keys: str) -> Value:
        def value(run: Result) -> float | None:
            found = run.final
            for key in keys[:-1]:
                found = found.get(key, {})
            return found.get(keys[-1])

        return value

    def per_round(key: str, unit: float) -> Value:
        return lambda run: fmean(row[key] for row in run.metrics) / unit

    def add(name: str, caption: str, value: Value, best: Callable | None) -> None:
        """For the columns that have such a figure. The first tables and the target's have all."""
        own = [c for c in columns if any(r.finished and value(r) is not None for r in c.runs)]
        if own := columns if name.startswith(("final", "target")) else own:
            absent = "not reached" if name.startswith("target") else "not recorded"
            tables.append(tabulate(name, caption, own, rows, value, best, absent))

    tables, rows = list[Table](), main_rows(columns)
    ends = {
        "the round that validation picked" if c.config["keep_best"] else "the final round"
        for c in columns
    }
    end, accuracy = f"in {' or '.join(sorted(ends))}", f"{scored_on(columns).capitalize()} accuracy"
    add("final", f"{accuracy} {end}, %", final("accuracy"), max)
    if any(column.floors for column in columns):
        tables[0].rows.append([FLOOR, *(figure_of(c.floors) if c.floors else "" for c in columns)])
    add("final-std", f"Standard deviation over clients {end}", final("std"), min)
    add("balanced", f"Balanced accuracy {end}, %", final("balanced"), max)
    add("worst10", f"The worst tenth of clients {end}, %", final("worst10"), max)
    add("new", f"New clients' accuracy {end}, %", final("new", "accuracy"), max)
    add("new-before", "New clients' accuracy just before they join, %", before_joining, max)
    also = {name for c in columns for r in c.runs if r.finished for name in r.final.get("also", {})}
    for i, name in enumerate(sorted(also), 1):
        add(f"also-{i}", f"{accuracy} of {name} {end}, %", final("also", name, "accuracy"), max)
    if target is not None:
        goal = f"to {target:g}% accuracy"
        add("target-rounds", f"Rounds {goal}", lambda r: to_target(r, target, 0), min)
        add("target-upload", f"Upload {goal}, MB", lambda r: to_target(r, target, 1), min)
    add("seconds", "Seconds of a scored round, on whatever ran it", per_round("seconds", 1), None)
    add("upload", "Upload per round, MB", per_round("bytes", 1e6), None)
    if ablated := [column for column in columns if column.cells.keys() & {*ABLATED}]:
        shown = [row for row in (*ABLATED, "FedMTO") if row in row_names(ablated)]
        caption = f"Ablation: {accuracy.lower()} {end}, %"
        tables.append(tabulate("ablation", caption, ablated, shown, final("accuracy"), max))
    return tables
