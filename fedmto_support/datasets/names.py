"""One rule for the names of classes, clients and groups, from folders, a table or arrays."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ..console import few, note
from ..errors import fail
from .base import TEST, VALIDATION

MISSING = re.compile(r"\?+|na|n/a|<na>|nan|null|#n/a|#name\?|#[a-z/0]+!", re.IGNORECASE)
Place = Callable[[int], str]  # where a sample stands, for a message


def clean(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()  # macOS stores accents apart from letters


@cache
def spelling_key(name: str) -> str:
    """Equal for Cat and "cat.", or for 1, 01 and 1.0."""
    if len(name) > 1:
        name = " ".join(unicodedata.normalize("NFKC", name).split())
        name = "".join(filter(str.isprintable, name)).rstrip(".") or name
    if re.fullmatch(r"[+-]?\d{1,99}([.,]0*)?", name):
        return str(int(re.split("[.,]", name)[0]))
    return name.casefold()


def one_spelling(
    role: str, names: list[str], scopes: Sequence[Any], preferred: set[str], place: Place
) -> list[str]:
    """Spellings in different scopes are one name. Side by side they could as well be two."""
    first, letters = dict[tuple[Any, str], int](), False
    for i, (name, scope) in enumerate(zip(names, scopes, strict=True)):
        j = first.setdefault((scope, spelling_key(name)), i)
        if names[j] != name and len(name) == len(names[j]) == 1:
            letters = True  # A beside a, as in handwriting
        elif names[j] != name:
            fail(
                f"the {role} {name!r} ({place(i)}) is also spelt {names[j]!r} ({place(j)}): "
                "give them one spelling, or names that differ more"
            )
    chosen, spelling = dict[str, str](), dict[str, str]()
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
    """The places of the samples to keep, and their labels and clients in one spelling."""
    training, keep = ~np.isin(splits, [*VALIDATION, *TEST]), np.ones(len(labels), bool)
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

    for role, column in ("label", labels), ("client", clients):
        if column is not None and column.dtype.kind == "U":
            found = set(column[keep].tolist())
            for name in sorted(found):
                missing = not name or MISSING.fullmatch(name)
                if missing or (role == "label" and has_several(name, found)):
                    fault = (
                        "marks a missing value" if missing else "is several labels for one picture"
                    )
                    where = place(int((keep & (column == name)).argmax()))
                    fail(f"the {role} {name!r} ({where}) {fault}: correct it, or remove the sample")
    if clients is not None and (lost := set(clients.tolist()) - {*clients[keep].tolist(), ""}):
        fail(f"the client {min(lost)} has no sample with a usable label: remove it, or label some")
    return np.flatnonzero(keep), labels[keep], None if clients is None else clients[keep]


def note_left_out(what: str, which: np.ndarray, place: Place) -> None:
    if which.any():
        note(f"{what} are left out: {which.sum():,}, such as {place(int(which.argmax()))}")
