"""What a study of sites means for each of them: in words, and in tables."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from .intervals import Gain
from .markup import Table, markdown_text
from .sites import ALONE, Site, Study

CEILING = "Pooled"  # no site can choose it
GAINS = "In brackets: the gain over Local in points, its 95% interval, and the verdict."


class Answer(NamedTuple):
    folder: Path  # of the study's runs
    site: str
    method: str  # whose model to take
    text: str


def interval_text(gain: Gain) -> str:
    return f"{gain.low:+z.1f} to {gain.high:+z.1f}"


def answer_for(study: Study, site: Site) -> Answer:
    """A site takes the method whose gain is surest, and without one keeps training alone."""
    joint = [method for method in study.methods if method not in (ALONE, CEILING)]
    scores = {method: site.score(method, study.balanced) for method in study.methods}
    name = f"Site {site.name}" if site.name.isdecimal() else site.name
    size = f"{site.count():,} test samples"
    if not site.trains:
        best = max(joint, key=scores.__getitem__)
        text = f"{name} took no part in training. On its {size}, {best} scores highest"
        return Answer(study.folder, site.name, best, f"{text}, at {scores[best]:.1f}.")

    gains = {method: site.gain(method, study.balanced) for method in joint}
    best = max(joint, key=lambda method: gains[method].low)
    take = ALONE
    if gains[best].verdict == "gains":
        verdict = f"{name} gains by joining. Take {best}"
        take = best
    elif all(gain.verdict == "loses" for gain in gains.values()):
        verdict = f"{name} loses by joining. Keep training alone"
    else:
        best = max(joint, key=scores.__getitem__)
        verdict = f"{name} cannot tell from this many. Train alone until more is known"
    text = (
        f"{verdict}: on {size}, {best} scores {scores[best]:.1f} against {scores[ALONE]:.1f} "
        f"alone ({gains[best].mean:+z.1f}, 95% interval {interval_text(gains[best])})."
    )
    return Answer(study.folder, site.name, take, text)


def answers(study: Study) -> list[Answer]:
    if ALONE not in study.methods or not set(study.methods) - {ALONE, CEILING}:
        return []
    return [answer_for(study, site) for site in study.sites]


def as_markdown(study: Study, found: list[Answer]) -> str:
    samples = sum(site.count() for site in study.sites)
    tested = "validation" if study.validate else "test"
    method = f"Each of {samples:,} {tested} samples was answered by models that had not seen it."
    meaning = "the share of a site's samples that are answered right, in %"
    if study.balanced:
        meaning = (
            "the share of each class that is answered right, in %, averaged over a site's classes"
        )
    lines = [f"## The answer: {markdown_text(study.title)}", ""]
    lines += [f"- {markdown_text(answer.text)}" for answer in found]
    return "\n".join([*lines, "", f"{method} A score is {study.measure}: {meaning}.", ""])


def score_table(study: Study, name: str, balanced: bool) -> Table:
    def cell(site: Site, method: str) -> str:
        score = f"{site.score(method, balanced):.1f}"
        if method == ALONE or ALONE not in study.methods or not site.trains:
            return score
        gain = site.gain(method, balanced)
        return f"{score} ({gain.mean:+z.1f}, {interval_text(gain)}: {gain.verdict})"

    header = ["site", "test samples", "majority class", *study.methods, "classes that it lacks"]
    rows = [header]
    for site in study.sites:
        counts = np.bincount(site.labels, minlength=len(study.classes))
        majority = 1 / np.count_nonzero(counts) if balanced else counts.max() / counts.sum()
        lacking = ", ".join(study.classes[k] for k in np.flatnonzero(counts == 0))
        cells = [cell(site, method) for method in study.methods]
        rows.append([site.name, str(site.count()), f"{100 * majority:.1f}", *cells, lacking])
    if not any(row[-1] for row in rows[1:]):
        rows = [row[:-1] for row in rows]
    caption = f"{'Balanced accuracy' if balanced else 'Accuracy'} by site, %: {study.title}"
    return Table(name, caption, rows, note=GAINS if ALONE in study.methods else "")


def tables(study: Study, suffix: str) -> list[Table]:
    """Recall and AUC are within a site, where knowing its prevalence is of no help."""
    header = ["site", "class", "test samples", *study.methods]
    recall = Table(f"recall{suffix}", f"Recall by site and class, %: {study.title}", [header])
    auc = Table(f"auc{suffix}", f"AUC by site and class, %: {study.title}", [header])
    for site in study.sites:
        for label in np.unique(site.labels).tolist():
            facts = [site.name, study.classes[label], str(site.count(label))]
            recalls = [site.hits[method][site.labels == label].mean() for method in study.methods]
            recall.rows.append([*facts, *(f"{100 * value:.1f}" for value in recalls)])
            areas = [site.auc(method, label) for method in study.methods]
            auc.rows.append([*facts, *("" if area is None else f"{area:.1f}" for area in areas)])

    scores = [score_table(study, f"sites{suffix}", study.balanced)]
    if study.balanced:
        scores.append(score_table(study, f"sites-accuracy{suffix}", False))
    return [*scores, recall, auc]
