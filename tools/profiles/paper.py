"""The paper's grid at the field's protocol, which is the scripts' defaults. Nothing is searched."""

from _paper_grid import rows, splits

ROWS = rows
SETTINGS = splits("cifar10", 200, 32) + splits("mnist", 200, 22)
SEEDS = [0, 1, 2]
