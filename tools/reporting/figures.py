"""Learning curves, and pictures of the clients and the splits. A method always looks the same."""

import io
import math
import re
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .columns import Column, row_names, scored_on
from .runs import KNOWN, Result
from .sites import ALONE, Study
from .tables import ABLATED, main_rows

# In the order of KNOWN, then six for other names. The markers tell the lines apart in grey print.
COLOURS = "#777 #863 #07b #097 #c7a #e90 #5be #639 #000 #a72 #9b2 #e33 #466".split()
COLOURS += "#c22 #248 #3a3 #a3c #a55 #d50 #e28 #f60 #0bb #b90 #805 #56f #350 #f9a".split()
MARKERS = "xP^vsDp*oh<>d"
STYLE: Any = {"text.parse_math": False, "pdf.fonttype": 42}  # a $ is text; publishers refuse Type 3
NAMED = 24  # the most classes or clients whose names fit an axis
Wanted = dict[str, tuple[str, list[str]]]  # for each of the paper's figures, its data set and rows


def legible(text: str) -> str:
    """A name may hold bytes that are not UTF-8. A legend would hide one with _ in front."""
    return " " + text.encode(errors="backslashreplace").decode()


def panels(
    columns: list[Column], title: str, height: float = 3
) -> tuple[Figure, Iterator[tuple[Any, Column]]]:
    across = min(2, len(columns))
    down = math.ceil(len(columns) / across)
    figure = Figure(figsize=(4 + 3.5 * across, 0.6 + height * down), layout="constrained")
    figure.suptitle(legible(title), wrap=True)
    numbered = enumerate(columns, 1)
    return figure, (
        (figure.add_subplot(down, across, i, title=legible(c.split)), c) for i, c in numbered
    )


def label_of(row: str, columns: list[Column]) -> str:
    blown = any(run.blown_up for column in columns for run in column.finished(row).values())
    return legible(f"{row} (blew up)" if blown else row)


def points(run: Result, by_labels: bool) -> dict[float, float]:
    if by_labels:  # a cycle's last round stands for it
        return {100 * row["extra"]["labelled"]: row["accuracy"] for row in run.scored}
    return {row["round"]: row["accuracy"] for row in run.scored}


def style_of(row: str, order: list[str]) -> dict[str, Any]:
    place = order.index(row)
    return {"color": COLOURS[place % len(COLOURS)], "marker": MARKERS[place % len(MARKERS)]}


def zoom(axis: Any, lines: list[np.ndarray]) -> None:
    """To the last two thirds of every line."""
    late = np.concatenate([line[len(line) // 3 :] for line in lines])
    span = max(np.ptp(late), 0.5)
    axis.set_ylim(late.min() - 0.1 * span, late.max() + 0.05 * span)


def curves(
    columns: list[Column], rows: list[str], order: list[str], title: str, by_labels: bool = False
) -> Figure:
    """Accuracy by round or by share of labels, as the mean ± the standard deviation over seeds."""
    figure, axes = panels(columns, title, 4.4)
    handles: dict[str, Any] = {}
    band = ""
    for axis, column in axes:
        lines = []
        for row in filter(column.finished, rows):
            repeats = [points(run, by_labels) for run in column.finished(row).values()]
            x = sorted(set.intersection(*map(set, repeats)))
            y = np.array([[repeat[at] for at in x] for repeat in repeats])  # [repeats, points]
            mean = y.mean(0)
            lines.append(mean)
            style = style_of(row, order)
            step = max(1, len(x) // 6)
            markers = order.index(row) % step, step
            [line] = axis.plot(x, mean, **style, markevery=markers, ms=4, lw=1.2)
            handles[label_of(row, columns)] = line
            if len(repeats) > 1 and len(rows) <= 4:  # more bands would hide the lines
                sd = y.std(0, ddof=1)
                axis.fill_between(x, mean - sd, mean + sd, color=style["color"], alpha=0.15, lw=0)
                band = f" ± sd over {column.unit}s"
        if lines and not axis.collections and not by_labels:  # a zoom would clip the bands
            zoom(axis, lines)
        axis.set_xlabel("labels used, %" if by_labels else "round")
        axis.set_ylabel(f"{scored_on([column])} accuracy, %")
        axis.locator_params("x", integer=True)
        axis.grid(alpha=0.3)
    if band:
        handles[band] = Patch(color="grey", alpha=0.3, lw=0)
    if handles:
        figure.legend(handles.values(), list(handles), loc="outside right center", frameon=False)
    return figure


def client_accuracies(scores: list[dict[str, Any]]) -> list[float]:
    pairs = [pair for row in scores for pair in zip(row["correct"], row["total"], strict=True)]
    return [100 * correct / total for correct, total in pairs if total]


def clients(columns: list[Column], rows: list[str], order: list[str], title: str) -> Figure:
    """A dot for each client of each seed in its run's result, and a bar at their mean."""
    has_new = any(column.runs[0].data["scored_apart"] for column in columns)
    key = "bar: their mean; rings: new clients" if has_new else "bar: their mean"
    figure, axes = panels(columns, f"{title}: each client ({key})", 1 + len(rows) / 4)
    for axis, column in axes:
        for place, row in enumerate(rows):
            finals = [run.final for run in column.finished(row).values()]
            regular = client_accuracies(finals)
            new = client_accuracies([final["new"] for final in finals if "new" in final])
            colour = style_of(row, order)["color"]
            for x, face in (regular, colour), (new, "none"):
                y = place + np.linspace(-0.25, 0.25, len(x))  # apart, so that equal scores show
                axis.plot(x, y, "o", ms=3, mfc=face, mec=colour, mew=0.6, alpha=0.6)
            if regular:
                axis.vlines(np.mean(regular), place - 0.4, place + 0.4, color="black", lw=1.2)
        axis.set_yticks(range(len(rows)), [label_of(row, [column]) for row in rows])
        axis.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"{scored_on([column])} accuracy, %")
        axis.grid(axis="x", alpha=0.3)
    return figure


def splits(columns: list[Column], title: str) -> Figure:
    figure, axes = panels(columns, title)
    for axis, column in axes:
        data = min(column.runs, key=lambda run: run.settings["seed"]).data
        counts = np.transpose(data["label_counts"])
        image = axis.imshow(counts, cmap="Greys", aspect="auto", vmin=0)
        axis.set(xlabel="client", ylabel="class")
        axis.locator_params(integer=True)
        if len(data["classes"]) <= NAMED:
            axis.set_yticks(range(len(counts)), map(legible, data["classes"]), size=8)
        names = data["client_names"]
        if column.settings["split"] == "given" and names and len(names) <= NAMED:
            axis.set_xticks(range(len(names)), map(legible, names), size=8, rotation=45, ha="right")
        figure.colorbar(image, ax=axis, label="images")
    return figure


def gains(study: Study, order: list[str]) -> Figure:
    """Each site's gain over training alone, with its interval."""
    sites = [site for site in study.sites if site.trains]
    methods = study.methods[1:]
    height = 1.2 + min(30, len(sites) * (1 + len(methods)) / 6)
    figure = Figure(figsize=(7.5, height), layout="constrained")
    figure.suptitle(legible(f"{study.title}: each site's gain over training alone"), wrap=True)
    axis = figure.add_subplot(xlabel=f"points of {study.measure}, with the 95% interval")
    for j, method in enumerate(methods):
        y = np.arange(len(sites)) + (j + 1) / (len(methods) + 1) - 0.5
        mean, low, high = np.transpose([site.gain(method, study.balanced) for site in sites])
        style = style_of(method, order)
        axis.hlines(y, low, high, color=style["color"], lw=1.2)
        axis.plot(mean, y, **style, ls="", ms=5, label=legible(method))
    axis.axvline(0, color="black", lw=0.8)
    axis.set_yticks(range(len(sites)), [legible(site.name) for site in sites])
    axis.set_yticks(np.arange(len(sites)) + 0.5, minor=True)
    axis.set_ylim(len(sites) - 0.5, -0.5)
    axis.grid(axis="y", which="minor", alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def figures_of(columns: list[Column], order: list[str], paper: Wanted) -> dict[str, Figure]:
    """The figures of one data set."""
    dataset = columns[0].dataset
    rows = row_names(columns)
    main = main_rows(columns)
    found = {"curves": curves(columns, main, order, dataset)}
    for name, (data, shown) in paper.items():
        if columns[0].paper == data:
            found[name] = curves(columns, shown, order, dataset)
    if main != rows and not columns[0].paper:
        found["ablation"] = curves(columns, [*ABLATED, "FedMTO"], order, f"{dataset}: ablation")

    def asks_for_labels(row: str) -> bool:
        runs = [run for column in columns for run in column.finished(row).values()]
        return any("labelled" in run.final.get("extra", {}) for run in runs)

    if active := list(filter(asks_for_labels, rows)):
        found["labels"] = curves(columns, active, order, dataset, by_labels=True)
    found["clients"] = clients(columns, main, order, dataset)
    found["splits"] = splits(columns, dataset)
    return found


@matplotlib.rc_context(STYLE)
def draw_all(columns: list[Column], studies: list[Study], paper: Wanted) -> dict[str, bytes]:
    """Each figure as PNG and PDF, by the name of its file."""
    order = list(dict.fromkeys([*KNOWN, *row_names(columns)]))
    drawn = []
    for dataset in dict.fromkeys(column.dataset for column in columns):
        same_data = [column for column in columns if column.dataset == dataset]
        drawn += [(*item, dataset) for item in figures_of(same_data, order, paper).items()]
    for study in studies:
        if study.methods[0] == ALONE and study.methods[1:] and any(s.trains for s in study.sites):
            drawn.append(("gains", gains(study, order), study.title))

    files: dict[str, bytes] = {}
    for name, figure, title in drawn:
        slug = re.sub(r"\W+", "-", title.lower()).strip("-").encode()[:150].decode(errors="ignore")
        while f"{name}-{slug}.png" in files:  # titles that differ only in their punctuation
            slug += "-"
        for kind, changing in ("png", "Software"), ("pdf", "CreationDate"):
            file = io.BytesIO()
            figure.savefig(file, format=kind, dpi=110, metadata={changing: None})
            files[f"{name}-{slug}.{kind}"] = file.getvalue()
    return files
