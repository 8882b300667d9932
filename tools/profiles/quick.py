"""A check of the machinery: every row of `short`, on the embedded sample, for three rounds."""

from _paper_grid import rows, splits

FLAGS = "--model small --batch-size 32"
WINNERS = "tune.json"
ROWS = rows
SETTINGS = splits("sample", 3, 1, "--lr 0.03")[:2]
