"""The report's tables: what each cell holds, and how it is marked."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean, stdev

import numpy as np

from .columns import Column, differing, row_names, scored_on
from .markup import Table
from .runs import Result

Value = Callable[[Result], float | None]  # None where a run has no such figure
LACKING = {"missing", "unfinished"}
ABLATED = ["Base", "BaseMTO1", "BaseMTO2"]
MAJORITY = "majority class"
MARKS = "Bold marks the best of a column, and † a row that cannot be told from it: the 95% interval"
MARKS += " of their difference, paired by {}, includes 0."
NEW_CLIENTS = (
    "Until it trains, a client gets what its method gives a new one. The papers of FedAvg,"
)
NEW_CLIENTS += " FedProx and FedALA give it nothing, so those rows score the shared model."
OFF = {"momentum": 0, "weight_decay": 0, "lr_decay": 1}  # settings that then do nothing


@cache
def student(freedom: int) -> float:
    """The t that holds 95%. With t = sqrt(freedom) tan(a), a's density is cos(a)^(freedom - 1)."""
    angles = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))


def margin(gaps: Sequence[float]) -> float | None:
    """Half the 95% interval of the mean of these paired differences. One seed has none."""
    if len(gaps) < 2:
        return None
    return student(len(gaps) - 1) * stdev(gaps) / math.sqrt(len(gaps))


def gaps_between(column: Column, ours: str, theirs: str, value: Value) -> list[float]:
    """A seed redraws the clients, so a gap is taken within each seed."""
    our_runs = column.sound(ours)
    their_runs = column.sound(theirs)
    pairs = [
        (value(our_runs[key]), value(their_runs[key])) for key in our_runs if key in their_runs
    ]
    return [a - b for a, b in pairs if a is not None and b is not None]


def remarks_on(column: Column, row: str, value: Value, absent: str) -> set[str]:
    runs = list(column.cells.get(row, {}).values())
    remarks = set()
    for run in runs:
        if not run.finished:
            remarks.add("diverged" if run.diverged else "unfinished")
        elif run.blown_up:
            remarks.add("blew up")
        if run.finished and value(run) is None:
            remarks.add(absent)
    if len(runs) < len(column.repeats):
        remarks.add("missing")
    if differing(runs, "code") or any("source_changed" in run.config["code"] for run in runs):
        remarks.add("mixed code")
    return remarks


def repeats_text(column: Column) -> str:
    count = len(column.repeats)
    return f"1 {column.unit}" if count == 1 else f"{count} {column.unit}s"


def figure_of(values: Sequence[float]) -> str:
    return f"{fmean(values):.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "")


def cell_text(values: list[float], column: Column, remarks: set[str], show_repeats: bool) -> str:
    notes = [", ".join(sorted(remarks))] if remarks else []
    if not values:
        return notes[0]
    if len(values) < len(column.repeats):
        notes.insert(0, f"{len(values)} of {repeats_text(column)}")
    elif show_repeats:
        notes.insert(0, repeats_text(column))
    return f"{figure_of(values)} ({'; '.join(notes)})" if notes else figure_of(values)


def leaders(column: Column, means: dict[str, float], value: Value, best: Callable) -> list[str]:
    """The best row, and then those that cannot be told from it.

    One seed tells nothing, and a row that does not beat the majority class never leads.
    """

    def accuracy(row: str) -> float:
        return fmean(run.final["accuracy"] for run in column.sound(row).values())

    majority = fmean(column.majority) if column.majority else -1
    able = [row for row in means if accuracy(row) > majority]
    if not able or len(column.repeats) < 2:
        return []
    top = best(able, key=means.get)
    gaps = {row: gaps_between(column, top, row, value) for row in able if row != top}
    return [top, *(row for row in gaps if abs(fmean(gaps[row])) <= (margin(gaps[row]) or 0))]


def by_column(name: str, caption: str, columns: list[Column], rows: list[str]) -> Table:
    """With its header and the rows' names, and no cells yet."""
    grid = [["", *(column.title for column in columns)], *([row] for row in rows)]
    return Table(name, caption, grid, titles=[(column.dataset, column.split) for column in columns])


def tabulate(
    name: str,
    caption: str,
    columns: list[Column],
    rows: list[str],
    value: Value,
    best: Callable | None,
    absent: str = "not recorded",
) -> Table:
    table = by_column(name, caption, columns, rows)
    repeats = {repeats_text(column) for column in columns}
    for j, column in enumerate(columns, 1):
        means = {}
        is_whole = True
        for i, row in enumerate(rows, 1):
            if not column.expects(row):
                table.rows[i].append("")
                continue
            values = [x for x in map(value, column.finished(row).values()) if x is not None]
            remarks = remarks_on(column, row, value, absent)
            table.rows[i].append(cell_text(values, column, remarks, len(repeats) > 1))
            is_whole = is_whole and not remarks & LACKING
            if not remarks:
                means[row] = fmean(values)
        if best and is_whole:  # a run that is still to come may be the best
            places = [(rows.index(row) + 1, j) for row in leaders(column, means, value, best)]
            table.bold.update(places[:1])
            table.daggers.update(places[1:])
    notes = [f"{repeats.pop()}."] if len(repeats) == 1 else []
    if table.bold:
        notes.append(MARKS.format(columns[0].unit))
    table.note = " ".join(notes)
    return table


def hyperparameters(columns: list[Column]) -> Table:
    def text(run: Result) -> str:
        words = []
        for key, value in run.identity["method"].items():
            is_off = value is None or value is False or value == OFF.get(key)
            if not is_off and key not in ("algorithm", "eval_every"):
                flag = key.replace("_", "-")
                words.append(flag if value is True else f"{flag} {value}")
        return ", ".join(words)

    rows = row_names(columns)
    table = by_column("hyperparameters", "Hyperparameters of each row", columns, rows)
    for line, row in zip(table.rows[1:], rows, strict=True):
        cells = [list(column.cells.get(row, {}).values()) for column in columns]
        line += [text(runs[0]) if runs else "" for runs in cells]
    texts = [set(line[1:]) - {""} for line in table.rows[1:]]
    if all(len(found) <= 1 for found in texts):
        same = [[row, "".join(found)] for row, found in zip(rows, texts, strict=True)]
        table = Table(table.name, table.caption, [["", "in every column"], *same])
    shared = ["model", "batch_size", "local_epochs", "rounds", "clients", "fraction"]
    values = {key: {str(column.settings[key]) for column in columns} for key in shared}
    protocol = [f"{key.replace('_', '-')} {' or '.join(sorted(values[key]))}" for key in shared]
    table.note = f"All rows have {', '.join(protocol)}."
    return table


def at_target(run: Result, target: float) -> dict[str, float]:
    """The first scored round that reaches the target, and the megabytes uploaded until then.

    A round that was not scored counts as uploading what the next scored one did.
    """
    before = 0
    uploaded = 0
    for row in run.scored:
        uploaded += (row["round"] - before) * row["bytes"]
        before = row["round"]
        if row["accuracy"] >= target:
            return {"rounds": row["round"], "upload": uploaded / 1e6}
    return {}


def before_joining(run: Result) -> float | None:
    rows = [row for row in run.scored if row["round"] < (run.settings["join_round"] or 0)]
    return rows[-1]["new"].get("accuracy") if rows else None


def final(*keys: str) -> Value:
    def value(run: Result) -> float | None:
        found = run.final
        for key in keys[:-1]:
            found = found.get(key, {})
        return found.get(keys[-1])

    return value


def last_score(name: str) -> Value:
    """A score after the loop is in the last row, whichever round validation picked."""

    def value(run: Result) -> float | None:
        row = run.metrics[-1] if name in run.metrics[-1].get("after", []) else run.final
        return row.get("also", {}).get(name, {}).get("accuracy")

    return value


def per_round(key: str, unit: float) -> Value:
    return lambda run: fmean(row[key] for row in run.metrics) / unit


def main_rows(columns: list[Column]) -> list[str]:
    rows = row_names(columns)
    return [row for row in rows if row not in ABLATED] or rows


def all_tables(columns: list[Column], target: float | None) -> list[Table]:
    rows = main_rows(columns)
    finished = [run for column in columns for run in column.runs if run.finished]

    def where_recorded(name: str, caption: str, value: Value, best: Callable | None) -> list[Table]:
        def has_value(column: Column) -> bool:
            return any(run.finished and value(run) is not None for run in column.runs)

        shown = list(filter(has_value, columns))
        return [tabulate(name, caption, shown, rows, value, best)] if shown else []

    kinds = {column.settings["keep_best"] for column in columns}
    ends = ["the round that validation picked" if kind else "the final round" for kind in kinds]
    end = f"in {' or '.join(sorted(ends))}"
    accuracy = f"{scored_on(columns).capitalize()} accuracy"
    spread = f"Standard deviation over clients {end}"
    tables = [
        tabulate("final", f"{accuracy} {end}, %", columns, rows, final("accuracy"), max),
        tabulate("final-std", spread, columns, rows, final("std"), min),
    ]
    if any(column.majority for column in columns):
        cells = [figure_of(column.majority) if column.majority else "" for column in columns]
        tables[0].rows.append([MAJORITY, *cells])

    balanced = f"Balanced accuracy {end}, %"
    if fewer := [run.final["balanced_over"] for run in finished if "balanced_over" in run.final]:
        balanced += f" (some test sets lack a class, and have as few as {min(fewer)})"
    tables += where_recorded("balanced", balanced, final("balanced"), max)
    worst = f"The worst tenth of clients {end}, %"
    tables += where_recorded("worst10", worst, final("worst10"), max)
    tables += where_recorded(
        "new", f"New clients' accuracy {end}, %", final("new", "accuracy"), max
    )
    joining = "New clients' accuracy just before they join, %"
    tables += where_recorded("new-before", joining, before_joining, max)
    for table in tables:
        if table.name.startswith("new"):
            table.note += " " + NEW_CLIENTS
    names = {name for run in finished for name in run.metrics[-1].get("also", {})}
    for i, name in enumerate(sorted(names), 1):
        caption = f"{accuracy} of {name} {end}, %"
        tables += where_recorded(f"also-{i}", caption, last_score(name), max)

    if target is not None:
        for key, what in ("rounds", "Rounds"), ("upload", "MB uploaded"):
            caption = f"{what} to {target:g}% accuracy"
            value = to_target(key, target)
            tables.append(
                tabulate(f"target-{key}", caption, columns, rows, value, min, "not reached")
            )
    seconds = "Seconds of a scored round, on whatever ran it"
    tables += where_recorded("seconds", seconds, per_round("seconds", 1), None)
    tables += where_recorded("upload", "Upload per round, MB", per_round("bytes", 1e6), None)
    if ablated := [column for column in columns if column.cells.keys() & {*ABLATED}]:
        shown = [row for row in (*ABLATED, "FedMTO") if row in row_names(ablated)]
        caption = f"Ablation: {accuracy.lower()} {end}, %"
        tables.append(tabulate("ablation", caption, ablated, shown, final("accuracy"), max))
    return [*tables, hyperparameters(columns)]


def to_target(key: str, target: float) -> Value:
    return lambda run: at_target(run, target).get(key)
