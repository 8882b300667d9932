"""The README's own command, with no other flag, beside FedAvg, FedPer and Local."""

from ._paper import rows

FLAGS = "--dataset cifar10 --beta 0.1"
ROWS = [row for row in rows if row["name"] in ("FedAvg", "FedPer", "FedMTO", "Local")]
SETTINGS = [dict(name="0.1", seconds=23, named=False)]
