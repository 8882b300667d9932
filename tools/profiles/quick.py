"""A check of the machinery: every row of `grid`, on the embedded sample, for three rounds."""

from ._paper import ablation, rows, splits

FLAGS = "--model small --batch-size 32 --lr 0.03"
ROWS = rows + ablation
SETTINGS = [*splits("sample", 3, 1).values()][:2]
