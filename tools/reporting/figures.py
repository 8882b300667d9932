"""Learning curves, and pictures of the clients and the splits. A method always looks the same."""

import io
import re
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from . import sites
from .runs import KNOWN, Column, Result, row_names, scored_on
from .tables import ABLATED, main_rows

# In the order of KNOWN, then seven for other names. The markers tell the lines apart in grey print.
COLOURS = "#777 #863 #07b #097 #c7a #e90 #5be #639 #000 #a72 #9b2 #e33 #466".split()
COLOURS += "#c22 #248 #3a3 #a3c #a55 #d50 #e28 #f60 #0bb #b90 #805 #56f #350 #f9a".split()
MARKERS = "xP^vsDp*oh<>d"
STYLE: Any = {"text.parse_math": False, "pdf.fonttype": 42}  # a $ is text; publishers refuse Type 3
Wanted = dict[str, tuple[str, list[str]]]  # for each of the paper's figures, its data set and rows


def legible(text: str) -> str:
    """A name may hold bytes that are not UTF-8. A legend would hide one with _ in front."""
    return " " + text.encode(errors="backslashreplace").decode()


def panels(
    columns: list[Column], title: str, height: float = 3
) -> tuple[Figure, Iterator[tuple[Any, Column]]]:
    across = min(2, len(columns))
    down = -(-len(columns) // across)
    figure = Figure(figsize=(4 + 3.5 * across, 0.6 + height * down), layout="constrained")
    figure.suptitle(legible(title), wrap=True)
    numbered = enumerate(columns, 1)
    return figure, ((figure.add_subplot(down, across, i, title=c.split), c) for i, c in numbered)


def label_of(row: str, columns: list[Column]) -> str:
    blown = any(run.blown_up for column in columns for run in column.finished(row).values())
    return legible(f"{row} (blew up)" if blown else row)


def points(run: Result, by_labels: bool) -> dict[float, float]:
    if by_labels:  # a cycle's last round stands for it
        return {100 * row["extra"]["labelled"]: row["accuracy"] for row in run.metrics}
    return {row["round"]: row["accuracy"] for row in run.metrics}


def zoom(axis: Any, lines: dict[str, np.ndarray]) -> None:
    """To the last two thirds of the rounds. Lines far below most others are named, not drawn."""
    ends = np.sort([line[-1] for line in lines.values()])
    gaps, lowest = np.diff(ends)[: (len(ends) - 1) // 2], ends[0]
    if len(gaps) and gaps.max() > ends[-1] - ends[gaps.argmax() + 1] + 2:
        lowest = ends[gaps.argmax() + 1]
    late = np.concatenate([line[len(line) // 3 :] for line in lines.values() if line[-1] >= lowest])
    span = max(np.ptp(late), 0.5)
    axis.set_ylim(late.min() - 0.3 * span, late.max() + 0.15 * span)
    if below := [f"{label} {line[-1]:.1f}" for label, line in lines.items() if line[-1] < lowest]:
        text = "ending below:" + ",".join(below)
        axis.text(0.98, 0.03, text, transform=axis.transAxes, ha="right", size=8, in_layout=False)


def curves(
    columns: list[Column], rows: list[str], order: list[str], title: str, by_labels: bool = False
) -> Figure:
    """Accuracy by round or by share of labels, as the mean ± the standard deviation over seeds."""
    figure, axes = panels(columns, title, 3.6)
    handles, banded = dict[str, Any](), False
    for axis, column in axes:
        lines = {}
        for row in filter(column.finished, rows):
            seeds = [points(run, by_labels) for run in column.finished(row).values()]
            x, label = sorted(set.intersection(*map(set, seeds))), label_of(row, columns)
            y = np.array([[seed[at] for at in x] for seed in seeds])  # [seeds, points]
            style, step, lines[label] = order.index(row), max(1, len(x) // 6), y.mean(0)
            colour, marker = COLOURS[style % len(COLOURS)], MARKERS[style % len(MARKERS)]
            [handles[label]] = axis.plot(
                x, y.mean(0), c=colour, marker=marker, markevery=(style % step, step), ms=4, lw=1.2
            )
            if len(seeds) > 1 and len(rows) <= 4:  # more bands would hide the lines
                low, high = y.mean(0) - y.std(0, ddof=1), y.mean(0) + y.std(0, ddof=1)
                axis.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
                banded = True
        if lines and not axis.collections and not by_labels:  # a zoom would clip the bands
            zoom(axis, lines)
        axis.set_xlabel("labels used, %" if by_labels else "round")
        axis.set_ylabel(f"{scored_on([column])} accuracy, %")
        axis.locator_params("x", integer=True)
        axis.grid(alpha=0.3)
    if banded:
        handles[" ± sd over seeds"] = Patch(color="grey", alpha=0.3, lw=0)
    if handles:
        figure.legend(handles.values(), list(handles), loc="outside right center", frameon=False)
    return figure


def clients(columns: list[Column], rows: list[str], order: list[str], title: str) -> Figure:
    """A dot for each client of each seed in its run's result, and a bar at their mean."""
    rings = "; rings: new clients" if any(c.config["new_clients"] for c in columns) else ""
    figure, axes = panels(
        columns, f"{title}: each client (bar: their mean{rings})", 1 + len(rows) / 4
    )
    for axis, column in axes:
        for place, row in enumerate(rows):
            finals = [run.final for run in column.finished(row).values()]
            colour = COLOURS[order.index(row) % len(COLOURS)]
            for parts, face in (finals, colour), ([m["new"] for m in finals if "new" in m], "none"):
                x = [
                    100 * c / n
                    for p in parts
                    for c, n in zip(p["correct"], p["total"], strict=True)
                ]
                y = place + np.linspace(-0.25, 0.25, len(x))  # apart, so that equal scores show
                axis.plot(x, y, "o", ms=3, mfc=face, mec=colour, mew=0.6, alpha=0.6)
                if x and face == colour:
                    axis.vlines(np.mean(x), place - 0.4, place + 0.4, color="black", lw=1.2)
        axis.set_yticks(range(len(rows)), [label_of(row, [column]) for row in rows])
        axis.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"{scored_on([column])} accuracy, %")
        axis.grid(axis="x", alpha=0.3)
    return figure


def splits(columns: list[Column], title: str) -> Figure:
    figure, axes = panels(columns, title)
    for axis, column in axes:
        counts = min(column.runs, key=lambda run: run.config["seed"]).config["label_counts"]
        image = axis.imshow(np.transpose(counts), cmap="Greys", aspect="auto", vmin=0)
        axis.set(xlabel="client", ylabel="class")
        axis.locator_params(integer=True)
        figure.colorbar(image, ax=axis, label="images")
    return figure


def gains(column: Column, rows: list[str]) -> Figure:
    names = sites.described(column)["client_names"]
    title = f"{column.dataset}: each site's gain over training alone (red: a loss)"
    figure, axes = panels([column], title, 1.5 + min(len(names), 60) / 3)
    axis = next(axes)[0]
    points = np.array(
        [[fmean(sites.gains(column, row, i)) for row in rows] for i in range(len(names))]
    )
    reach = 1.5 * max(1, np.abs(points).max())  # pale enough for black figures
    image = axis.imshow(points, cmap="RdBu", aspect="auto", vmin=-reach, vmax=reach)
    if len(names) <= 60:
        axis.set_yticks(range(len(names)), map(legible, names))
        for (i, j), gain in np.ndenumerate(points):
            axis.text(j, i, f"{gain:+.1f}", ha="center", va="center", size=8)
    axis.set_xticks(range(len(rows)), map(legible, rows), rotation=30, ha="right")
    axis.set_title("")
    figure.colorbar(image, ax=axis, label="points of accuracy")
    return figure


def figures_of(own: list[Column], order: list[str], paper: Wanted) -> dict[str, Figure]:
    """The figures of one data set."""
    dataset, rows, main = own[0].dataset, row_names(own), main_rows(own)
    found = {"curves": curves(own, main, order, dataset)}
    for name, (data, shown) in paper.items():
        if own[0].paper == data:
            found[name] = curves(own, shown, order, dataset)
    if main != rows and not own[0].paper:
        found["ablation"] = curves(own, [*ABLATED, "FedMTO"], order, f"{dataset}: ablation")
    runs = [(row, run) for column in own for row in rows for run in column.finished(row).values()]
    if active := sorted({row for row, run in runs if "labelled" in run.final.get("extra", {})}):
        found["labels"] = curves(own, active, order, dataset, by_labels=True)
    for column in filter(sites.described, own):
        others = [row for row in sites.methods(column)[1:] if sites.gains(column, row, 0)]
        if others:
            found["gains"] = gains(column, others)
    return found | {"clients": clients(own, main, order, dataset), "splits": splits(own, dataset)}


@matplotlib.rc_context(STYLE)
def draw_all(columns: list[Column], paper: Wanted) -> dict[str, bytes]:
    """Each figure as PNG and PDF, by the name of its file."""
    order, files, slugs = list(dict.fromkeys([*KNOWN, *row_names(columns)])), {}, set()
    for dataset in dict.fromkeys(column.dataset for column in columns):
        slug = (
            re.sub(r"\W+", "-", dataset.lower()).strip("-").encode()[:150].decode(errors="ignore")
        )
        while slug in slugs:  # names that differ only in their punctuation
            slug += "-"
        slugs.add(slug)
        own = [column for column in columns if column.dataset == dataset]
        for name, figure in figures_of(own, order, paper).items():
            for kind, changing in ("png", "Software"), ("pdf", "CreationDate"):
                figure.savefig(
                    file := io.BytesIO(), format=kind, dpi=110, metadata={changing: None}
                )
                files[f"{name}-{slug}.{kind}"] = file.getvalue()
    return files
