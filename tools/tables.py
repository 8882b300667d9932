"""The report's tables: what each cell holds, how it is marked, and which are bold."""

from collections.abc import Callable
from statistics import fmean, stdev

from differences import Grid
from margins import Value, gaps_between, margin, pooled_spread
from markup import Table, as_csv, as_latex, as_markdown, written  # noqa: F401
from results import Column, Result, ablation_rows, differing, row_names, scored_on

LACKING = {"missing", "unfinished"}


def marks_of(column: Column, row: str, value: Value) -> set[str]:
    runs, marks = list(column.cells.get(row, {}).values()), set()
    for run in runs:
        if not run.finished:
            marks.add("diverged" if run.diverged else "unfinished")
        elif run.blown_up:
            marks.add("blew up")
        if run.finished and value(run) is None:
            marks.add("not reached")
    if len(runs) < len(column.seeds):
        marks.add("missing")
    if differing(runs, ["source_fingerprint"]) or any("source_changed" in r.config for r in runs):
        marks.add("mixed code")
    return marks


def seeds_text(count: int) -> str:
    return "1 seed" if count == 1 else f"{count} seeds"


def cell_text(values: list[float], seeds: int, marks: set[str], show_seeds: bool) -> str:
    remarks = [", ".join(sorted(marks))] if marks else []
    if not values:
        return remarks[0]
    if len(values) < seeds:
        remarks.insert(0, f"{len(values)} of {seeds} seeds")
    elif show_seeds:
        remarks.insert(0, seeds_text(seeds))
    figure = f"{fmean(values):.2f}"
    if len(values) > 1:
        figure += f" ± {stdev(values):.2f}"
    return f"{figure} ({'; '.join(remarks)})" if remarks else figure


def leaders(
    column: Column, means: dict[str, float], value: Value, best: Callable, repeats: list[Column]
) -> set[str]:
    """The best row, and those whose gap to it lies within the seeds' margin."""
    first = best(means, key=means.__getitem__)
    same_data = [c for c in repeats if c.config["dataset"] == column.config["dataset"]]
    spread, found = pooled_spread(same_data, value), set()
    for row in means:
        gaps = gaps_between(column, first, row, value)
        wide = margin(gaps, stdev(gaps) if spread is None and len(gaps) == 2 else spread)
        if abs(fmean(gaps)) <= (wide or 0) or round(means[row], 2) == round(means[first], 2):
            found.add(row)
    return found


def tabulate(
    name: str,
    caption: str,
    columns: list[Column],
    rows: list[str],
    value: Value,
    best: Callable | None,
    repeats: list[Column] | None = None,
) -> Table:
    grid = [["", *(column.title for column in columns)], *([row] for row in rows)]
    counts, bold = {len(column.seeds) for column in columns}, set()
    for j, column in enumerate(columns, 1):
        means, whole = {}, True
        for i, row in enumerate(rows, 1):
            if not column.expects(row):
                grid[i].append("")
                continue
            found = (value(run) for run in column.finished(row).values())
            values, marks = [x for x in found if x is not None], marks_of(column, row, value)
            grid[i].append(cell_text(values, len(column.seeds), marks, len(counts) > 1))
            whole = whole and not marks & LACKING
            if not marks:
                means[row] = fmean(values)
        if best and means and whole:  # a run that is still to come may be the best
            top = leaders(column, means, value, best, repeats or columns)
            bold |= {(i, j) for i, row in enumerate(rows, 1) if row in top}
    note = f"{seeds_text(min(counts))}." if len(counts) == 1 else ""
    return Table(name, caption, grid, bold, note, [(c.dataset, c.split) for c in columns])


def to_target(run: Result, target: float) -> tuple[float, float] | None:
    """The first scored round that reaches the target, and the megabytes uploaded until then.

    A round that was not scored counts as uploading what the next scored one did.
    """
    before, uploaded = 0, 0
    for row in run.metrics:
        before, uploaded = row["round"], uploaded + (row["round"] - before) * row["bytes"]
        if row["accuracy"] >= target:
            return row["round"], uploaded / 1e6
    return None


def before_joining(run: Result) -> float | None:
    rows = [row for row in run.metrics if row["round"] < run.config["join_round"]]
    return rows[-1]["new"]["accuracy"] if rows else None


def all_tables(
    columns: list[Column], repeats: list[Column] | None = None, target: float | None = None
) -> list[Table]:
    def final(key: str) -> Value:
        return lambda run: run.metrics[-1][key]

    def best(key: str) -> Value:
        return lambda run: run.best[key]

    def per_round(key: str, unit: float) -> Value:
        return lambda run: fmean(row[key] for row in run.metrics) / unit

    def reach(part: int) -> Value:
        return lambda run: (to_target(run, target or 0) or (None, None))[part]

    def add(name: str, caption: str, own: list[Column], value: Value, top: Callable | None) -> None:
        if numbered and (number := name.removeprefix("table")).isdigit():
            caption = f"Table {number}. {caption}"
        if own:
            shown = ablation_rows(own) if name.startswith("table6") else rows
            tables.append(tabulate(name, caption, own, shown, value, top, repeats))

    tables, numbered = list[Table](), Grid(columns).is_all
    accuracy = f"{scored_on(columns).capitalize()} accuracy"
    rows, ablation = row_names(columns), {"Base", "BaseMTO1", "BaseMTO2"}
    ablated = [column for column in columns if ablation & column.cells.keys()]
    rows = [row for row in rows if row not in ablation] or rows
    runs = {c.title: [r for cell in c.cells.values() for r in cell.values()] for c in columns}
    new = [c for c in columns if any("new" in r.best for r in runs[c.title] if r.metrics)]
    joining = [column for column in new if column.config.get("join_round")]
    spread = "Standard deviation over clients"

    add("final", f"{accuracy} in the final round, %", columns, final("accuracy"), max)
    add("final-std", f"{spread} in the final round", columns, final("std"), min)
    title = "New clients' accuracy in the"
    add("new", f"{title} final round, %", new, lambda run: run.metrics[-1]["new"]["accuracy"], max)
    add(
        "new-before", f"{title} last scored round before they join, %", joining, before_joining, max
    )
    if target is not None:
        add("target-rounds", f"Rounds to {target:g}% accuracy", columns, reach(0), min)
        add("target-upload", f"Upload to {target:g}% accuracy, MB", columns, reach(1), min)
    add("table4", f"{accuracy} in the best round, %", columns, best("accuracy"), max)
    add("table5", f"{spread} in the best round", columns, best("std"), min)
    base = "" if "Base" in ablation_rows(columns) else " (Local is Base)"
    add("table6", f"Ablation: {spread.lower()}{base}", ablated, best("std"), min)
    add(
        "table6-accuracy", "Ablation: accuracy in the best round, %", ablated, best("accuracy"), max
    )
    add("worst10", "The worst tenth of clients in the best round, %", columns, best("worst10"), max)
    title = "Seconds of a scored round, on whatever ran it"
    add("seconds", title, columns, per_round("seconds", 1), None)
    add("upload", "Upload per round, MB", columns, per_round("bytes", 1e6), None)
    return tables
