"""The counting behind the splits in common.py: whole numbers, and clients that would go short."""

import numpy as np

from .console import note
from .datasets.base import Part, Parts
from .errors import fail


def by_value(values: np.ndarray) -> list[np.ndarray]:
    """The places of the 0s, of the 1s, and so on."""
    return np.split(values.argsort(kind="stable"), np.bincount(values).cumsum()[:-1])


def shared_out(totals: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """[classes, clients]: whole numbers that follow the shares and sum to each class's total."""
    return np.diff(np.rint(shares.cumsum(1) * totals[:, None]).astype(int), prepend=0)


def deal(y: np.ndarray, amounts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give client i amounts[k, i] random samples of class k, and return each sample's owner."""
    rank = np.lexsort((rng.random(len(y)), y)).argsort()  # by class, and at random within a class
    return np.concatenate([np.repeat(np.arange(len(row)), row) for row in amounts])[rank]


def top_up(owner: np.ndarray, clients: int, least: int, rng: np.random.Generator) -> np.ndarray:
    """Small clients take samples from the largest. Unlike drawing again, that always ends."""
    sizes = np.bincount(owner, minlength=clients)
    held = np.split(np.lexsort((rng.random(len(owner)), owner)), sizes.cumsum()[:-1])  # shuffled
    needy = np.flatnonzero(sizes < least)
    for client in np.repeat(needy, least - sizes[needy]):  # once for each sample that it lacks
        largest = sizes.argmax()
        sizes[largest] -= 1
        owner[held[largest][sizes[largest]]] = client
    if len(needy):
        note(
            f"{len(needy)} of {clients} clients were topped up to {least} samples from the largest"
        )
    return owner


def follow(y: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Deal each class in proportion to counts [classes, clients], and leave no client empty."""
    weights = counts + 1e-9  # a class that nobody trains on is dealt evenly
    amounts = shared_out(np.bincount(y, minlength=len(counts)), weights / weights.sum(1)[:, None])
    for client in np.flatnonzero(amounts.sum(0) == 0):
        spare = amounts * (amounts.sum(0) > 1)
        if spare.any():  # it takes one sample, of its commonest class that another can spare
            k = np.where(spare.any(1), counts[:, client], -1).argmax()
            amounts[k, [spare[k].argmax(), client]] += -1, 1
    return deal(y, amounts, rng)


def as_parts(owner: np.ndarray, names: list[str], sides: dict[str, np.ndarray], data: str) -> Parts:
    """Each client's samples on each side. A client with an empty side is refused."""
    parts = {}
    for name, own in zip(names, by_value(owner), strict=True):
        found = {kind: own[side[own]] for kind, side in sides.items()}
        if not all(map(len, found.values())):
            sizes = " and ".join(f"{len(samples)} {kind}" for kind, samples in found.items())
            fail(f"client {name} of {data} has {sizes} samples, and needs some of each")
        parts[name] = Part(*found.values())
    return parts
