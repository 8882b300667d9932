"""For data that names its clients: each site's test samples, and every method's answers to them."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from fedmto_support.datasets.names import natural_key
from fedmto_support.folder.records import read_predictions
from fedmto_support.messages import InputError, as_text

from . import intervals
from .columns import Column, row_names
from .runs import Result, leave_out

ALONE = "Local"
UNEVEN = 2  # a site's commonest class over its rarest, above which accuracy misleads


@dataclass
class Site:
    """Its arrays have an entry for each sample in each repeat that tested it."""

    name: str
    trains: bool
    images: np.ndarray
    labels: np.ndarray  # indices into the classes
    repeats: np.ndarray
    named_groups: np.ndarray | None
    hits: dict[str, np.ndarray] = field(default_factory=dict)  # by method
    probabilities: dict[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def groups(self) -> np.ndarray:
        if self.named_groups is not None:
            return self.named_groups
        label_of = dict(zip(self.images.tolist(), self.labels.tolist(), strict=True))
        in_order = sorted(label_of, key=natural_key)
        runs = intervals.runs_of_neighbours(np.array([label_of[image] for image in in_order]))
        run_of = dict(zip(in_order, runs.tolist(), strict=True))
        return np.array([run_of[image] for image in self.images.tolist()])

    def count(self, label: int | None = None) -> int:
        """Of its test samples, or of those of one class."""
        return len(set(self.images if label is None else self.images[self.labels == label]))

    def strata(self, balanced: bool) -> np.ndarray:
        return self.labels if balanced else np.zeros_like(self.labels)

    def score(self, method: str, balanced: bool) -> float:
        return float(100 * intervals.sample_weights(self.strata(balanced)) @ self.hits[method])

    def gain(self, method: str, balanced: bool) -> intervals.Gain:
        differences = self.hits[method] - self.hits[ALONE]
        return intervals.gain(differences, self.strata(balanced), self.groups)

    def auc(self, method: str, label: int) -> float | None:
        """Over the pairs that one model ranked, since models differ in their scale."""
        values = []
        pairs = []
        for repeat in np.unique(self.repeats):
            inside = self.repeats == repeat
            truth = self.labels[inside] == label
            if truth.any() and not truth.all():
                values.append(intervals.auc(truth, self.probabilities[method][inside, label]))
                pairs.append(truth.sum() * (~truth).sum())
        return float(100 * np.average(values, weights=pairs)) if values else None


@dataclass
class Study:
    title: str
    folder: Path  # of its runs
    classes: list[str]
    methods: list[str]  # training alone comes first
    sites: list[Site]  # those that have test samples
    folds: int
    validate: bool

    @cached_property
    def balanced(self) -> bool:
        """Whether the headline is balanced accuracy."""
        counts = [np.unique(site.labels, return_counts=True)[1] for site in self.sites]
        return any(found.max() > UNEVEN * found.min() for found in counts)

    @property
    def measure(self) -> str:
        return "balanced accuracy" if self.balanced else "accuracy"


def answers_of(runs: list[Result]) -> np.ndarray | None:
    """The rows of their predictions.csv, one run after another; None if one is lacking."""
    if not all((run.folder / "predictions.csv").exists() for run in runs):
        return None
    try:
        return np.array([row for run in runs for row in read_predictions(run.folder, run.config)])
    except InputError as error:
        leave_out(error)
        return None


def study_of(column: Column) -> Study | None:
    """Of the methods that have all the column's runs, and their predictions."""
    if column.settings["split"] != "given":
        return None
    answers = {}
    for row in sorted(row_names([column]), key=lambda row: row != ALONE):
        runs = list(column.sound(row).values())
        if len(runs) == len(column.repeats) and (found := answers_of(runs)) is not None:
            answers[row] = found
    if not answers:
        return None

    first = next(iter(answers))
    runs = list(column.sound(first).values())
    data = runs[0].data
    index_of = {as_text(name): k for k, name in enumerate(data["classes"])}
    clients, images, names = answers[first][:, :3].T
    labels = np.array([index_of[name] for name in names.tolist()])
    repeats = np.repeat(range(len(runs)), [np.sum(run.data["test_counts"]) for run in runs])
    groups = None
    if data.get("named_groups"):
        groups = np.array([g for run in runs for found in run.data["test_groups"] for g in found])

    sites = []
    for i, name in enumerate(data["client_names"]):
        rows = np.flatnonzero(clients == as_text(name))
        if not len(rows):
            continue
        trains = i < len(data["client_names"]) - data["scored_apart"]
        its_groups = None if groups is None else groups[rows]
        site = Site(name, trains, images[rows], labels[rows], repeats[rows], its_groups)
        for method, found in answers.items():
            site.hits[method] = (found[rows, 2] == found[rows, 3]).astype(float)
            site.probabilities[method] = found[rows, 4:].astype(float)
        sites.append(site)
    folds = len({fold for _, fold in column.repeats})
    title = column.title.removesuffix(", given")
    validate = column.settings["validate"]
    return Study(title, runs[0].folder.parent, data["classes"], [*answers], sites, folds, validate)
