"""The grid of `short` with FedALA, after a search that gives every row seven trials.

A row whose winner lay at the edge of its values has an eighth, beyond that edge.
CIFAR-10 has three seeds at beta 0.1 and 0.5. The ablation's rows take FedMTO's winners.
"""

from _paper_grid import Entry, ablation, fine_tuned, splits

steps = {"--lr": [0.03, 0.05, 0.1]}
wider = {"--lr": [0.03, 0.05, 0.1, 0.15]}
steps_alone = {"--lr": [0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15]}


def row(name: str, script: str, cost: float, search: Entry, flags: str = "") -> Entry:
    return dict(name=name, script=script, cost=cost, search=search, flags=flags)


fedmto = {"--lam": [0.01, 0.001, 0.1], "--first-weight": [1, 0], "--score": ["combined", "fitted"]}
perfedavg = {"--inner-lr": [0.03, 0.01, 0.1], "--adapt-steps": [5, 1, 20]}
apfl = {"--alpha": [0.5, 0.1, 0.25, 0.75, 0.9], "--fixed-alpha": [True, False]}
fedprox = {"--lr": [0.03, 0.05, 0.07, 0.1, 0.15], "--mu": [0.01, 0.001, 0.1]}
pfedme = {"--lr": [0.03, 0.01, 0.06, 0.1], "--inner-lr": [0.02, 0.01, 0.05], "--lam": [15, 5, 30]}

FLAGS = "--model small --batch-size 32"
ROWS = [
    row("FedAvg", "fedavg.py", 1, steps_alone),
    row("FedProx", "fedprox.py", 1, fedprox),
    row("FedPer", "fedper.py", 1, steps_alone),
    row("FedRep", "fedrep.py", 1.3, steps | {"--head-epochs": [1, 2, 3, 5, 10]}),
    row("Per-FedAvg", "perfedavg.py", 2, wider | perfedavg),
    row("pFedMe", "pfedme.py", 5, pfedme),
    row("APFL", "apfl.py", 2.1, steps | apfl),
    row("FedProto", "fedproto.py", 1.3, steps | {"--lam": [1, 0.1, 0.3, 3, 10]}),
    row("FedMTO", "fedmto.py", 2.3, steps | fedmto),
    row("FedALA", "extras/fedala.py", 1.7, steps | {"--weight-lr": [1, 0.1, 0.3, 3, 10, 30]}),
    row("Local", "extras/local.py", 1, steps_alone),
    row("FedAvg+FT", "fedmto.py", 2.3, steps_alone, fine_tuned),
    dict(name="Base", script="fedmto.py", flags="--no-combine --lam 0", like="FedMTO", cost=2),
    dict(name="BaseMTO1", script="fedmto.py", flags="--no-combine", like="FedMTO", cost=2),
    dict(name="BaseMTO2", script="fedmto.py", flags="--lam 0", like="FedMTO", cost=2.3),
]
repeated = "cifar10/0.1", "cifar10/0.5"
SETTINGS = [
    s | {"seeds": [0, 1, 2]} if s["name"] in repeated else s for s in splits("cifar10", 30, 16)
]
SETTINGS += [s | {"without": [*ablation, "Base", "FedALA"]} for s in splits("mnist", 15, 12)]
harshest = ["cifar10/pathological", "mnist/pathological"]  # large steps blow up here first
SEARCH = dict(on=["cifar10/0.3"], flags="--rounds 10", probes=harshest)
