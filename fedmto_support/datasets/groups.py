"""Columns of ids, such as patients', as people really write them.

Each column comes out with one spelling for each group, and "" where the group is unknown.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ..messages import fail, note
from .names import MISSING, PERSON, clean, names_ids_of, spelling_key

Ids = list[str]
UNKNOWN = re.compile(r"-\d+|-+|unknown|unk|none|missing|not (known|available|recorded)")
PLAIN_HEADER = re.compile(r"group|(id[\W_]*)?(patient|subject|lesion|case|study|slide)([\W_]*id)?")
FEWEST = 4  # groups, one for each fold


def read_ids(
    columns: Mapping[str, Sequence[object]],
    labels: np.ndarray,
    sites: np.ndarray | None,
    place: Callable[[int], str],
    *,
    chosen: bool,
    as_written: bool,
) -> dict[str, np.ndarray]:
    """`chosen` columns were named by the user, and the others found by their headers.

    `as_written` takes only the plainest headers, and their ids as they stand.
    """
    cells = {header: [clean(str(cell)) for cell in column] for header, column in columns.items()}
    if as_written:
        plain = [header for header in cells if chosen or PLAIN_HEADER.fullmatch(header.casefold())]
        return {header: np.array(one_spelling(cells[header])) for header in plain}

    kept: dict[str, Ids] = {}
    for header in sorted(cells, key=lambda header: (not is_person(header), -len({*cells[header]}))):
        ids = one_spelling(["" if UNKNOWN.fullmatch(spelling_key(c)) else c for c in cells[header]])
        groups = len(set(ids) - {""})
        if groups < (2 if chosen or is_person(header) else FEWEST):
            note(f"{header} has only {groups} distinct ids, so it is no column of groups")
            continue
        if sites is not None and is_counted_at_each_site(ids, sites.tolist(), labels.tolist()):
            note(f"each site counts its own {header}, so one id at two sites is two groups")
            ids = [f"{id} at {site}" if id else "" for id, site in zip(ids, sites, strict=True)]
        if chained := [other for other in kept if chains(ids, kept[other], is_person(other))]:
            note(f"one {header} spans several of {chained[0]}, so it is no column of groups")
            continue
        if not any(all(other) for other in kept.values()):  # or they cover what this one lacks
            refuse_merged_cells(header, cells[header], place)
        if not chosen:
            refuse_placeholder(header, ids)
        kept[header] = ids
    return {header: np.array(ids) for header, ids in kept.items()}


def is_person(header: str) -> bool:
    return names_ids_of(header, PERSON)


def one_spelling(cells: list[str]) -> Ids:
    first: dict[str, str] = {}
    known = ["" if MISSING.fullmatch(cell) else cell for cell in cells]
    return [first.setdefault(spelling_key(cell), cell) if cell else "" for cell in known]


def values_by_id(ids: Iterable[object], values: Iterable[object]) -> dict[object, set[object]]:
    found = defaultdict(set)
    for id, value in zip(ids, values, strict=True):
        if id != "" and value != "":
            found[id].add(value)
    return found


def spans_several(ids: Ids, others: Ids) -> bool:
    return any(len(values) > 1 for values in values_by_id(ids, others).values())


def chains(ids: Ids, others: Ids, others_are_people: bool) -> bool:
    """A trial spans patients, and "visit 1" spans slides that each have several visits."""
    return spans_several(ids, others) and (others_are_people or spans_several(others, ids))


def is_counted_at_each_site(ids: Ids, sites: list[object], labels: list[object]) -> bool:
    """Most ids of a site recur at another, and with other labels."""
    sites_of = values_by_id(ids, sites)
    shared = {id for id, found in sites_of.items() if len(found) > 1}
    ids_at = values_by_id(sites, ids)
    if not any(2 * len(found & shared) > len(found) for found in ids_at.values()):
        return False
    labels_of = values_by_id(zip(ids, sites, strict=True), labels)
    kinds = [{frozenset(labels_of[id, site]) for site in sites_of[id]} for id in shared]
    return any(len(found) > 1 for found in kinds)


def refuse_merged_cells(header: str, cells: list[str], place: Callable[[int], str]) -> None:
    """A spreadsheet saves merged cells as one id and then empty cells, so few ids repeat."""
    below_an_id = [i for i in range(1, len(cells)) if cells[i - 1] and not cells[i]]
    counts = Counter(filter(None, cells))
    singles = sum(count == 1 for count in counts.values())
    if below_an_id and 2 * singles > counts.total():
        fail(
            f"{header} has {cells.count(''):,} empty cells, as in {place(below_an_id[0])}, which "
            "may be merged with the id above or be unknown: fill them down, or write ? in them"
        )


def refuse_placeholder(header: str, ids: Ids) -> None:
    sizes = Counter(filter(None, ids))
    [(largest, size)] = sizes.most_common(1)
    if 4 * size > len(ids) and size > 10 * np.median(list(sizes.values())):
        fail(
            f"the {header} {largest!r} has {size:,} of {len(ids):,} samples: if it means unknown, "
            "write ? for it, and if it is one group, name the column as group"
        )
