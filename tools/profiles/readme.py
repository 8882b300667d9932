"""The main comparison: CIFAR-10 at beta 0.1 and 0.5, with three seeds.

winners.json holds what its search found on CIFAR-10 (JPEG copy). Every row has eight trials.
A row that it lacks, or whose values have changed, is searched first.
"""

from ._paper import Entry, pooled, rows, splits

steps = {"--lr": [0.05, 0.03, 0.1]}
wider = {"--lr": [0.05, 0.03, 0.1, 0.15]}
steps_alone = {"--lr": [0.05, 0.01, 0.02, 0.03, 0.04, 0.07, 0.1, 0.15]}
adaptation: Entry = {"--inner-lr": [0.01, 0.003], "--adapt-steps": [50, 5, 20, 150]}
own_step = {"--own-lr": [0.01, 0.005, 0.02, 0.05]}
searched: dict[str, Entry] = {
    "FedProx": {"--lr": [0.05, 0.02, 0.03, 0.07, 0.1, 0.15], "--mu": [0.01, 0.001, 0.1]},
    "FedRep": {"--lr": [0.05, 0.03, 0.07, 0.1], "--head-epochs": [1, 2, 3, 5, 10]},
    "Per-FedAvg": wider | adaptation,
    "FedAvg+FT": wider | adaptation,
    "pFedMe": {
        "--lr": [0.06, 0.03, 0.1],
        "--inner-lr": [0.01, 0.005, 0.02],
        "--lam": [15, 5, 20, 30],
    },
    "APFL": steps | own_step | {"--alpha": [0.5, 0.25, 0.75]},
    "FedProto": wider | {"--lam": [1, 0.1, 0.3, 3, 10]},
    "FedMTO": steps | own_step | {"--lam": [0.01, 0.001], "--weight-lr": [10, 30]},
    "FedALA": steps | {"--weight-lr": [1, 0.1, 0.3, 3, 10, 30]},
}
cifar = splits("cifar10", 30, 13)
mnist = splits("mnist", 15, 10)
harshest = [cifar["pathological"], mnist["pathological"]]  # large steps blow up here first

FLAGS = "--model small --batch-size 32"
ROWS = [row | {"search": searched.get(row["name"], steps_alone)} for row in [*rows, pooled]]
SETTINGS = [cifar["0.1"], cifar["0.5"]]
SEEDS = [0, 1, 2]
SEARCH = dict(on=[cifar["0.3"]], flags="--rounds 10", probes=harshest)
WINNERS = "winners.json"
