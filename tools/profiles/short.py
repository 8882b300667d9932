"""The paper's grid with a small network and few rounds, at the values that `tune` found."""

from _paper_grid import rows, splits

FLAGS = "--model small --batch-size 32"
WINNERS = "tune.json"
ROWS = rows
# The search's runner-up, because at its winner a client with two classes can blow up.
gentler = "--lr 0.03"
SETTINGS = splits("cifar10", 30, 16, gentler) + splits("mnist", 15, 12, gentler)
