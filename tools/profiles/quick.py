"""A check of the machinery: every row of `grid`, on the embedded sample, for three rounds."""

from ._paper import ablation, pooled, rows, splits

FLAGS = "--model small"
ROWS = [*rows, pooled, *ablation]
SETTINGS = [*splits("sample", 3, 1).values()][:2]
