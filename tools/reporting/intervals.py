"""One site's gain over training alone, with an interval for the luck of its test set."""

from typing import NamedTuple

import numpy as np

DRAWS = 4000
RUNS = 20  # of neighbours, at a site whose groups nobody has named
FEWEST_RUNS = 8  # of a class, where it has that many samples


class Gain(NamedTuple):
    """In points."""

    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        if self.low > 0:
            return "gains"
        return "loses" if self.high < 0 else "cannot tell"


def sample_weights(strata: np.ndarray) -> np.ndarray:
    """Each stratum weighs the same: classes give balanced accuracy, and one stratum accuracy."""
    _, stratum, counts = np.unique(strata, return_inverse=True, return_counts=True)
    return 1 / (len(counts) * counts[stratum])


def gain(differences: np.ndarray, strata: np.ndarray, groups: np.ndarray) -> Gain:
    """From each test sample's hit by a method less its hit by training alone.

    The interval holds 95% of the gains on random halves of the groups. It lies above 0 just when
    a paired permutation test is significant, however few or uneven the groups are. A stratum of
    three samples can show no difference by luck, so each also gets a made-up win and loss.
    """
    weights = sample_weights(strata)
    _, group = np.unique(groups, return_inverse=True)
    group_gains = np.bincount(group, weights * differences)
    group_weights = np.bincount(group, weights)

    made_up = []
    for stratum in np.unique(strata):
        inside = strata == stratum
        made_up.append(weights[inside].sum() / len(np.unique(group[inside])) / np.sqrt(2))
    gains = np.concatenate([group_gains, made_up, np.negative(made_up)])
    sizes = np.concatenate([group_weights, np.zeros(2 * len(made_up))])

    rng = np.random.default_rng(0)
    estimates = []
    for _ in range(10):  # in pieces, since a site may have many groups
        halves = rng.integers(2, size=(DRAWS // 10, len(gains)), dtype=np.uint8)
        estimates.append((halves @ gains) / np.maximum(halves @ sizes, 1e-12))
    low, high = np.quantile(np.concatenate(estimates).round(9).clip(-1, 1), [0.025, 0.975])
    return Gain(100 * group_gains.sum(), 100 * low, 100 * high)


def runs_of_neighbours(labels: np.ndarray) -> np.ndarray:
    """Stand-ins for groups, for samples in order: neighbours may be one patient's."""
    runs = np.zeros(len(labels), int)
    for label in np.unique(labels):
        inside = np.flatnonzero(labels == label)
        length = max(1, min(len(labels) // RUNS, len(inside) // FEWEST_RUNS))
        runs[inside] = runs.max() + 1 + np.arange(len(inside)) // length
    return runs


def auc(truth: np.ndarray, score: np.ndarray) -> float:
    """The chance that a sample of the class scores above one of another. A tie counts half."""
    others = np.sort(score[~truth])
    below = np.searchsorted(others, score[truth], "left")
    not_above = np.searchsorted(others, score[truth], "right")
    return float((below + not_above).mean() / 2 / len(others))
