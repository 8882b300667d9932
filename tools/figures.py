"""Learning curves, and pictures of the clients and the splits. A method always looks the same."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from differences import Grid
from results import KNOWN, PAPER, RIVALS, Column, Result, ablation_rows, row_names, scored_on

# In the order of KNOWN, then seven for other names. The markers tell the lines apart in grey print.
COLOURS = "#777 #863 #07b #097 #c7a #e90 #5be #639 #000 #a72 #9b2 #d50 #e28".split()
COLOURS += "#c22 #248 #3a3 #a3c #466 #e33 #a55 #f60 #0bb #b90 #805 #56f #350 #f9a".split()
MARKERS = "xP^vsDp*oh<>d"
BAND = " ± sd over seeds"
STYLE: Any = {"text.parse_math": False, "pdf.fonttype": 42}  # a $ is text; publishers refuse Type 3
STYLE |= {"axes.titley": 1.0}  # else each title measures all that lies below it


def inches(labels: Iterable[str]) -> float:
    return 0.085 * max(map(len, labels), default=0)


def panels(
    columns: list[Column], title: str, height: float = 2.2, left: float = 0.7, right: float = 0.2
) -> tuple[Figure, Iterator[tuple[Any, Column]]]:
    """Sizes are in inches: of a panel, and of the margins beside each and beside all.

    They are fixed, since matplotlib's own layout would draw every figure twice more.
    """
    across = min(2, len(columns))
    down, width = -(-len(columns) // across), 3.6 if across == 2 else 5.5
    wide, tall = across * (left + width + 0.15) + right, down * (height + 0.85) + 0.4
    figure = Figure(figsize=(wide, tall))
    figure.suptitle(title, wrap=True, y=1 - 0.1 / tall)
    margins = {"left": left / wide, "right": 1 - (right + 0.15) / wide, "bottom": 0.55 / tall}
    gaps = {"wspace": (left + 0.15) / width, "hspace": 0.85 / height}
    figure.subplots_adjust(top=1 - 0.7 / tall, **margins, **gaps)
    numbered = enumerate(columns, 1)
    return figure, ((figure.add_subplot(down, across, i, title=c.split), c) for i, c in numbered)


def label_of(row: str, columns: list[Column]) -> str:
    blown = any(run.blown_up for column in columns for run in column.finished(row).values())
    return f" {row} (blew up)" if blown else f" {row}"  # a legend would hide a name with _ in front


def points(run: Result, by_labels: bool) -> dict[float, float]:
    if by_labels:  # a cycle's last round stands for it
        return {100 * row["extra"]["labelled"]: row["accuracy"] for row in run.metrics}
    return {row["round"]: row["accuracy"] for row in run.metrics}


def zoom(axis: Any) -> None:
    """To the last two thirds of the rounds, since the first would flatten the rest."""
    late = [y for line in axis.lines for y in line.get_ydata()[len(line.get_ydata()) // 3 :]]
    if late and max(late) > min(late):
        axis.set_ylim(min(late) - 0.1 * np.ptp(late), max(late) + 0.05 * np.ptp(late))


def curves(
    columns: list[Column], rows: list[str], order: list[str], title: str, by_labels: bool = False
) -> Figure:
    """Accuracy by round or by share of labels, as the mean ± the standard deviation over seeds."""
    legend = inches([BAND, *(label_of(row, columns) for row in rows)]) + 0.6
    height = max(2.2, 0.22 * len(rows) - 1) if len(columns) < 3 else 2.2  # room for the legend
    figure, axes = panels(columns, title, height, right=legend)
    handles, banded = dict[str, Any](), False
    for axis, column in axes:
        for row in rows:
            seeds = [points(run, by_labels) for run in column.finished(row).values()]
            if not seeds:
                continue
            x = sorted(set.intersection(*map(set, seeds)))
            y = np.array([[seed[at] for at in x] for seed in seeds])  # [seeds, points]
            style, step = order.index(row), max(1, len(x) // 6)
            colour, marker = COLOURS[style % len(COLOURS)], MARKERS[style % len(MARKERS)]
            [handles[label_of(row, columns)]] = axis.plot(
                x, y.mean(0), c=colour, marker=marker, markevery=(style % step, step), ms=4, lw=1.2
            )
            if len(seeds) > 1:
                low, high = y.mean(0) - y.std(0, ddof=1), y.mean(0) + y.std(0, ddof=1)
                axis.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
                banded = True
        if not axis.collections and not by_labels:  # a zoom would clip the bands
            zoom(axis)
        axis.set_xlabel("labels used, %" if by_labels else "round")
        axis.set_ylabel(f"{scored_on([column])} accuracy, %")
        axis.locator_params("x", integer=True)
        axis.grid(alpha=0.3)
    if banded:
        handles[BAND] = Patch(color="grey", alpha=0.3, lw=0)
    if handles:
        figure.legend(handles.values(), list(handles), loc="center right", frameon=False)
    return figure


def clients(columns: list[Column], rows: list[str], order: list[str], title: str) -> Figure:
    """A dot for each client of each seed in the final round, and a bar at their mean."""
    key = "each client in the final round (bar: their mean; rings: new clients)"
    if not any(column.config.get("new_clients") for column in columns):
        key = key.replace("; rings: new clients", "")
    left = inches(label_of(row, columns) for row in rows) + 0.2
    figure, axes = panels(columns, f"{title}: {key}", 0.4 + 0.22 * len(rows), left)
    for axis, column in axes:
        for place, row in enumerate(rows):
            finals = [run.metrics[-1] for run in column.finished(row).values()]
            colour = COLOURS[order.index(row) % len(COLOURS)]
            for parts, face in (finals, colour), ([m.get("new", {}) for m in finals], "none"):
                pairs = [zip(p["correct"], p["total"], strict=True) for p in parts if "total" in p]
                x = [100 * correct / total for seed in pairs for correct, total in seed]
                y = place + np.linspace(-0.25, 0.25, len(x))  # apart, so that equal scores show
                axis.scatter(x, y, s=10, facecolors=face, edgecolors=colour, lw=0.6, alpha=0.6)
                if x and face == colour:
                    axis.vlines(np.mean(x), place - 0.4, place + 0.4, color="black", lw=1.2)
        axis.set_yticks(range(len(rows)), [label_of(row, [column]) for row in rows])
        axis.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"{scored_on([column])} accuracy, %")
        axis.grid(axis="x", alpha=0.3)
    return figure


def splits(columns: list[Column], title: str) -> Figure:
    figure, axes = panels(columns, title, left=0.9, right=0.4)
    for axis, column in axes:
        runs = (run for cell in column.cells.values() for run in cell.values())
        counts = min(runs, key=lambda run: run.config["seed"]).config["label_counts"]
        image = axis.imshow(np.transpose(counts), cmap="Greys", aspect="auto", vmin=0)
        axis.set(xlabel="client", ylabel="class")
        axis.locator_params(integer=True)
        figure.colorbar(image, ax=axis, label="images")
    return figure


def figures_of(own: list[Column], order: list[str], numbered: bool) -> dict[str, Figure]:
    """The figures of one data set. Only the paper's grid gets the paper's numbers."""
    dataset, rows, found = own[0].dataset, row_names(own), {}
    main = [row for row in rows if row not in ("Base", "BaseMTO1", "BaseMTO2")] or rows
    found["curves"] = curves(own, main, order, dataset)
    if numbered and set(rows) >= set(PAPER):  # the paper draws only the personalised methods
        name = "figure4" if dataset == "MNIST" else "figure5"
        found[name] = curves(own, [*RIVALS, "FedMTO"], order, dataset)
    if main != rows:
        title = f"{dataset}: ablation" + ("" if "Base" in rows else " (Local is Base)")
        found["figure6" if numbered else "ablation"] = curves(own, ablation_rows(own), order, title)
    runs = [(row, run) for column in own for row in rows for run in column.finished(row).values()]
    if active := sorted({row for row, run in runs if "labelled" in run.best.get("extra", {})}):
        found["labels"] = curves(own, active, order, dataset, by_labels=True)
    return found | {"clients": clients(own, main, order, dataset), "splits": splits(own, dataset)}


@matplotlib.rc_context(STYLE)
def draw_all(columns: list[Column], folder: Path) -> list[Path]:
    order, numbered = list(dict.fromkeys([*KNOWN, *row_names(columns)])), Grid(columns).is_all
    paths, slugs = [], set()
    for dataset in dict.fromkeys(column.dataset for column in columns):
        slug = re.sub(r"\W+", "-", dataset.lower()).strip("-")[:150]
        while slug in slugs:  # names that differ only in their punctuation
            slug += "-"
        slugs.add(slug)
        own = [column for column in columns if column.dataset == dataset]
        for name, figure in figures_of(own, order, numbered).items():
            paths += [folder / f"{name}-{slug}.png", folder / f"{name}-{slug}.pdf"]
            figure.savefig(paths[-2], dpi=130, metadata={"Software": None})
            figure.savefig(paths[-1], metadata={"CreationDate": None})
    return paths
