"""CIFAR-10 at beta 0.1 over 100 clients, a tenth each round, and ten more that never train."""

from ._paper import rows

clients = "--clients 110 --new-clients 10 --fraction 0.1"

FLAGS = f"--dataset cifar10 --beta 0.1 --model small {clients} --rounds 75 --eval-every 75"
ROWS = rows
SETTINGS = [dict(name="0.1", seconds=1, named=False)]
