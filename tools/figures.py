"""Learning curves and pictures of the splits. A method has one colour and one marker in every figure."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from results import ABLATION, KNOWN, PAPER, RIVALS, Column, row_names

# In the order of KNOWN, then seven for other names. The markers tell the lines apart in grey print.
COLOURS = "#777 #863 #07b #097 #c7a #e90 #5be #639 #000 #a72 #9b2 #d50 #e28 #c22 #248 #3a3 #a3c".split()
COLOURS += "#f33 #0bb #b90 #805 #56f #350 #f9a".split()
MARKERS = "xP^vsDp*oh<>d"


def panels(columns: list[Column], title: str) -> tuple[Figure, Iterator[tuple[Any, Column]]]:
    across = min(2, len(columns))
    down = -(-len(columns) // across)
    figure = Figure(figsize=(2.5 * across + 5, 3 * down + 0.3), layout="constrained")
    figure.suptitle(title)
    return figure, ((figure.add_subplot(down, across, i, title=c.split), c) for i, c in enumerate(columns, 1))


def curves(columns: list[Column], rows: list[str], order: list[str], title: str, by_labels: bool = False) -> Figure:
    """Accuracy by round, or at the end of each labelling cycle. Seeds are averaged, and their range is shaded."""
    figure, axes = panels(columns, title)
    lines = {}
    for axis, column in axes:
        for row in rows:
            points = [
                {100 * m["extra"]["labelled"] if by_labels else m["round"]: m["accuracy"] for m in run.metrics}
                for run in column.finished(row).values()
            ]
            if not points:
                continue
            shared = min(map(len, points))
            x, y = list(points[0])[:shared], np.array([list(run.values())[:shared] for run in points])
            style, step = order.index(row), max(1, shared // 6)
            colour, marker = COLOURS[style % len(COLOURS)], MARKERS[style % len(MARKERS)]
            [lines[row]] = axis.plot(
                x, y.mean(0), c=colour, marker=marker, markevery=(style % step, step), ms=4, lw=1.2
            )
            axis.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.15, lw=0)
        axis.set(xlabel="labels used, %" if by_labels else "round", ylabel="accuracy, %")
        late = [y for line in axis.lines for y in line.get_ydata()[0 if by_labels else len(line.get_ydata()) // 3 :]]
        if late and max(late) > min(late):  # the first rounds would flatten the rest
            axis.set_ylim(min(late) - 0.1 * np.ptp(late), max(late) + 0.05 * np.ptp(late))
        axis.locator_params("x", integer=True)
        axis.grid(alpha=0.3)
    figure.legend(lines.values(), [f" {row}" for row in lines], loc="outside right center", frameon=False)
    return figure


def splits(columns: list[Column], title: str) -> Figure:
    figure, axes = panels(columns, title)
    for axis, column in axes:
        run = min((run for cell in column.cells.values() for run in cell.values()), key=lambda run: run.config["seed"])
        image = axis.imshow(np.transpose(run.config["label_counts"]), cmap="Greys", aspect="auto", vmin=0)
        axis.set(xlabel="client", ylabel="class")
        axis.locator_params(integer=True)
        figure.colorbar(image, ax=axis, label="images")
    return figure


@matplotlib.rc_context({"text.parse_math": False})  # a $ in a user's name is text
def draw_all(columns: list[Column], folder: Path) -> list[Path]:
    order, figures = list(dict.fromkeys([*KNOWN, *row_names(columns)])), {}
    for dataset in dict.fromkeys(column.dataset for column in columns):
        own = [column for column in columns if column.dataset == dataset]
        rows, slug = row_names(own), re.sub(r"\W+", "-", dataset.lower()).strip("-")[:150]
        name = "curves"
        if set(rows) >= set(PAPER):  # the paper draws only the personalised methods
            name = "figure4" if dataset == "MNIST" else "figure5"
            shown = [row for row in rows if row in [*RIVALS, "FedMTO"] or row not in KNOWN[:13]]
        figures[f"{name}-{slug}"] = curves(own, rows if name == "curves" else shown, order, dataset)
        if {"BaseMTO1", "BaseMTO2"} & set(rows):
            figures[f"figure6-{slug}"] = curves(own, ABLATION, order, f"{dataset}: ablation (Local is Base)")
        runs = [(row, run) for column in own for row in rows for run in column.finished(row).values()]
        if active := sorted({row for row, run in runs if "labelled" in run.best.get("extra", {})}):
            figures[f"labels-{slug}"] = curves(own, active, order, dataset, by_labels=True)
        figures[f"splits-{slug}"] = splits(own, dataset)
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=130, metadata={"Software": None})
    return [folder / f"{name}.png" for name in figures]
