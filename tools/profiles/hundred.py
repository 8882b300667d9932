"""CIFAR-10 at beta 0.1 over 100 clients, a tenth each round. Ten new ones join at round 80.

A row starts from its winners in grid.json, and has three trials: FedMTO over --first-weight and
--score, and the others over their step size, half of it and twice it.
"""

import json
from pathlib import Path

import grid
from _paper_grid import Entry
from experiments.jobs import as_words

winners = json.loads(Path(__file__).with_name("grid.json").read_bytes())["rows"]


def searched_again(row: Entry) -> Entry:
    won = winners[row["name"]]
    search: Entry = {"--lr": [won["--lr"], won["--lr"] / 2, won["--lr"] * 2]}
    if row["name"] == "FedMTO":
        search = {flag: grid.fedmto[flag] for flag in ("--first-weight", "--score")}
    kept = as_words({flag: value for flag, value in won.items() if flag not in search})
    return row | {"search": search, "flags": " ".join([row["flags"], *kept])}


clients = "--clients 110 --new-clients 10 --join-round 80 --fraction 0.1"

FLAGS = f"{grid.FLAGS} --dataset cifar10 --beta 0.1 {clients} --rounds 100 --eval-every 5"
ROWS = [searched_again(row) for row in grid.ROWS if "search" in row]
SETTINGS = [dict(name="0.1", seconds=2)]
SEEDS = [0, 1, 2]
