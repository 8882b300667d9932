"""Labels and clients under one rule, whether they come from folders, a table or arrays."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..messages import fail, few, note
from .names import MISSING, TEST, VALIDATION, clean, spelling_key

Place = Callable[[int], str]  # where a sample stands, for a message
NO_LABEL = "none"  # in --labels, the samples with an empty label


def parse_labels(flag: str | None) -> dict[str, str]:
    pairs = [pair.rpartition("=") for pair in flag.split(",")] if flag else []
    mapping = {spelling_key(clean(old)): clean(new) for old, _, new in pairs}
    if "" in mapping or len(mapping) < len(pairs):
        fail(f"--labels {flag} must be like 0=healthy,1=ill,2=ill,-1= with each value once")
    return mapping


def relabelled(labels: Sequence[str], flag: str | None) -> list[str]:
    """By --labels, where * is any text, and "" drops a sample. Other labels stay as they are."""
    mapping = parse_labels(flag)
    keys = {label: spelling_key(clean(label)) or NO_LABEL for label in set(labels)}
    renamed: dict[str, str] = {}
    for old in sorted(mapping, key=lambda old: "*" in old):
        pattern = re.escape(old).replace(r"\*", ".*")
        matches = [label for label, key in keys.items() if re.fullmatch(pattern, key)]
        if not matches:
            fail(f"--labels names {old}, which is none of {few(sorted(keys.values()), 12)}")
        for label in matches:
            renamed.setdefault(label, mapping[old])
    return [renamed.get(label, label) for label in labels]


def ask_about_empty_labels(
    labels: Sequence[str], splits: Sequence[str], flag: str | None, place: Place
) -> None:
    """Where a label is a tick in a column, no tick can be a class as well as a gap."""
    empty = [i for i, label in enumerate(labels) if not label and splits[i] not in TEST]
    if empty and NO_LABEL not in parse_labels(flag):
        fail(
            f"{len(empty):,} samples have no label set, as in {place(empty[0])}: pass --labels "
            f"{NO_LABEL}=NAME if they are the class NAME, or --labels {NO_LABEL}= to leave them out"
        )


def index_labels(labels: np.ndarray) -> dict[str, Any]:
    names, y = np.unique(labels, return_inverse=True)
    return {"y": y, "classes": [str(name) for name in names]}


def named_sets(splits: np.ndarray) -> dict[str, np.ndarray | None]:
    """The test and the validation samples, from the name of each sample's split."""
    test = np.isin(splits, TEST)
    validation = np.isin(splits, VALIDATION)
    if (test | validation).all() or not (test | validation).any():  # it parts nothing
        return {"test": None, "validation": None}
    if not test.any():
        note(f"{validation.sum():,} validation samples are the test set, which is lacking")
        return {"test": validation, "validation": None}
    return {"test": test, "validation": validation if validation.any() else None}


def one_spelling(
    role: str, names: list[str], scopes: Sequence[Any], preferred: set[str], place: Place
) -> list[str]:
    """Spellings in different scopes are one name. Side by side they could as well be two."""
    first: dict[tuple[Any, str], int] = {}
    letters = False
    for i, (name, scope) in enumerate(zip(names, scopes, strict=True)):
        j = first.setdefault((scope, spelling_key(name)), i)
        if names[j] != name and len(name) == len(names[j]) == 1:
            letters = True  # A beside a, as in handwriting
        elif names[j] != name:
            fail(
                f"the {role} {name!r} ({place(i)}) is also spelt {names[j]!r} ({place(j)}): "
                "give them one spelling, or names that differ more"
            )
    chosen: dict[str, str] = {}
    spelling = {}
    for name in sorted(set(names), key=lambda name: (name not in preferred, name)):
        key = name if letters and len(name) == 1 else spelling_key(name)
        spelling[name] = chosen.setdefault(key, name)
    if merged := [f"{old} as {new}" for old, new in spelling.items() if old != new]:
        note(f"spellings of one {role} are joined, which reads {few(merged)}")
    return [spelling[name] for name in names]


def has_several(label: str, labels: set[str]) -> bool:
    """As in Edema|Mass, or cat;dog where cat and dog are labels too."""
    between = r"[;,+&/]" if re.search(r"[^\d\s]", label) else r"\s+"
    parts = {part.strip(" []()'\"") for part in re.split(between, label)} - {""}
    known = {name.strip("[]()'\"") for name in labels} if len(parts) > 1 else set()
    return "|" in label.strip("|") or (len(parts) > 1 and parts <= known)


def tidy(
    labels: np.ndarray, clients: np.ndarray | None, splits: np.ndarray, place: Place
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The indices of the samples to keep, and their labels and clients in one spelling."""
    training = ~np.isin(splits, [*VALIDATION, *TEST])
    keep = np.ones(len(labels), bool)
    if clients is not None and clients.dtype.kind == "U":
        names = [clean(name) for name in clients.tolist()]
        clients = np.array(one_spelling("client", names, [0] * len(names), set(), place))
    if labels.dtype.kind == "U":
        names = [clean(name) for name in labels.tolist()]
        scopes = [*zip(splits, splits if clients is None else clients, strict=True)]
        trained = {name for name, used in zip(names, training, strict=True) if used}
        labels = np.array(one_spelling("label", names, scopes, trained, place))
        keep = labels != ""
        note_left_out("samples with an empty label", ~keep, place)
    if (training & keep).any():
        unknown = keep & ~np.isin(labels, labels[training & keep])
        which = few([str(label) for label in np.unique(labels[unknown])])
        note_left_out(f"samples whose label no training sample has ({which})", unknown, place)
        keep &= ~unknown
    if not keep.any():
        fail(f"no sample has a label: see {place(0)}")

    check_names("label", labels, keep, place)
    if clients is None:
        return np.flatnonzero(keep), labels[keep], None
    check_names("client", clients, keep, place)
    if lost := set(clients.tolist()) - {*clients[keep].tolist(), ""}:
        fail(f"the client {min(lost)} has no sample with a usable label: remove it, or label some")
    return np.flatnonzero(keep), labels[keep], clients[keep]


def check_names(role: str, column: np.ndarray, keep: np.ndarray, place: Place) -> None:
    names = set(column[keep].tolist()) if column.dtype.kind == "U" else set()
    for name in sorted(names):
        if not name or MISSING.fullmatch(name):
            fault = "marks a missing value"
        elif role == "label" and has_several(name, names):
            fault = "is several labels for one picture"
        else:
            continue
        where = place(int((keep & (column == name)).argmax()))
        advice = "rename or drop it with --labels" if role == "label" else "remove the sample"
        fail(f"the {role} {name!r} ({where}) {fault}: correct it, or {advice}")


def note_left_out(what: str, which: np.ndarray, place: Place) -> None:
    if which.any():
        note(f"{what} are left out: {which.sum():,}, such as {place(int(which.argmax()))}")
