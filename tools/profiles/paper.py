"""The paper's grid at the scripts' defaults, for 200 rounds. Nothing is searched."""

from ._paper import ablation, rows, settings, splits

ROWS = rows + ablation
SETTINGS = settings(splits("cifar10", 200, 23), splits("mnist", 200, 14))
SEEDS = [0, 1, 2]
