"""Samples that must stay on one side of every line: one patient's, and identical ones."""

import hashlib
from argparse import Namespace
from collections.abc import Iterable

import numpy as np

from ..console import note
from ..errors import fail
from .base import Data, own_sides
from .names import MISSING, clean, spelling_key


def first_equal(keys: Iterable[object]) -> np.ndarray:
    """For each key, the place of the first that equals it. None equals nothing."""
    first: dict[object, int] = {}
    return np.array([i if key is None else first.setdefault(key, i) for i, key in enumerate(keys)])


def same_id(ids: np.ndarray) -> np.ndarray:
    names = (clean(str(name)) for name in ids.tolist())
    return first_equal(spelling_key(n) if n and not MISSING.fullmatch(n) else None for n in names)


def joined(links: list[np.ndarray]) -> np.ndarray:
    """For each sample, the first that any chain of these links leads to."""
    group = np.arange(len(links[0]))
    while True:
        before = group
        for link in links:
            least = group.copy()
            np.minimum.at(least, link, group)
            group = least[link]
        if np.array_equal(group := group[group], before):
            return group


def keep_together(data: Data, args: Namespace) -> Data:
    """Find the groups, and clear the data's own test and validation samples of copies."""
    data = data._replace(x=np.ascontiguousarray(data.x))
    copies = first_equal(hashlib.sha256(sample).digest() for sample in data.x)
    test = own_sides(data, args)[0]
    if test is not None and (seen := test & np.isin(copies, copies[~test])).any():
        example = " and ".join(data.names_of(np.flatnonzero(copies == copies[seen][0])[[0, -1]]))
        if np.array_equal(seen, test):
            fail(
                f"every test picture of {args.dataset} is a training picture too, as are {example}"
            )
        note(f"test pictures that copy training ones are left out: {seen.sum():,}, as in {example}")
        data, copies = data.take(~seen), first_equal(copies[~seen].tolist())

    links = {kind: same_id(ids) for kind, ids in data.ids.items()}
    test, validation = own_sides(data, args)
    for side, mask in ("test", test), ("validation", validation):
        for kind, link in links.items():
            if mask is not None and (parted := mask != mask[link]).any():
                fail(
                    f"the {kind} {data.ids[kind][parted][0]} of {args.dataset} has {side} samples "
                    "and others: move them to one side, or give different ids to different groups"
                )
    links["identical pictures"] = copies
    alone, group = np.arange(len(copies)), joined([*links.values()])
    if validation is not None and (seen := validation & np.isin(group, group[~validation])).any():
        note(f"{seen.sum():,} validation pictures join the training data, which has copies of them")
        data = data._replace(validation=validation & ~seen if (validation != seen).any() else None)
    if relabelled := (data.y != data.y[copies]).sum():
        note(f"{relabelled:,} pictures have another label than an identical one")
    kinds = " and ".join(kind for kind, link in links.items() if (link != alone).any())
    if not kinds:
        return data
    return data._replace(group=group, grouping=f"{(group == alone).sum():,}, by {kinds}")
