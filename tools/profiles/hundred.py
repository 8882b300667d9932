"""CIFAR-10 at beta 0.1 over 100 clients, a tenth each round. Ten new ones join at round 80.

A row starts from the best settings of `readme`, and tries its step size, half and twice it.
"""

import json
from pathlib import Path

from ..experiments.jobs import as_words
from . import readme
from ._paper import Entry, rows

best = json.loads(Path(__file__).with_name("winners.json").read_bytes())["rows"]


def searched_again(row: Entry) -> Entry:
    flags = dict(best[row["name"]])
    lr = flags.pop("--lr")
    return row | {"search": {"--lr": [lr, lr / 2, lr * 2]}, "flags": as_words(flags)}


clients = "--clients 110 --new-clients 10 --join-round 80 --fraction 0.1"

FLAGS = f"{readme.FLAGS} --dataset cifar10 --beta 0.1 {clients} --rounds 100 --eval-every 10"
ROWS = [searched_again(row) for row in rows]
SETTINGS = [dict(name="0.1", seconds=2, named=False)]
SEEDS = [0, 1, 2]
SEARCH = dict(flags="--eval-every 50")  # adapting 110 clients costs as much as 100 rounds
