"""The search behind `short`: one step size for all, and then three values of each method's knob.

tune.json, beside this file, is the search.json that it wrote on CIFAR-10 (JPEG copy).
"""

from _paper_grid import rows, splits

knobs = {
    "FedProx": {"--mu": [0.001, 0.01, 0.1]},
    "FedRep": {"--head-epochs": [1, 5, 15]},
    "Per-FedAvg": {"--inner-lr": [0.003, 0.01, 0.03]},
    "pFedMe": {"--lr": [0.003, 0.01, 0.03]},
    "APFL": {"--alpha": [0.1, 0.3, 0.9]},
    "FedProto": {"--lam": [0.1, 1, 10]},
    "FedMTO": {"--weight-lr": [1, 10, 100]},
}

FLAGS = "--model small --batch-size 32"
ROWS = [row | {"search": knobs.get(row["name"], {})} for row in rows]
SETTINGS = splits("cifar10", 10, 7)[2:3]  # beta 0.3
SEARCH = dict(shared={"--lr": [0.01, 0.03, 0.1]}, judges=["FedAvg", "Local"], only=True)
