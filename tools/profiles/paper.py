"""The paper's grid at the field's protocol, which is the scripts' defaults. Nothing is searched."""

from ._paper import ablation, rows, settings, splits

ROWS = rows + ablation
SETTINGS = settings(splits("cifar10", 200, 32), splits("mnist", 200, 22))
SEEDS = [0, 1, 2]
