"""The rows and settings of the paper's tables, for the profiles beside this file."""

from typing import Any

Entry = dict[str, Any]
ablation = ["BaseMTO1", "BaseMTO2"]
fine_tuned = "--weight-lr 0 --lam 0 --score updated"

rows: list[Entry] = [
    dict(name="pFedMe", script="pfedme.py", cost=5),
    dict(name="FedMTO", script="fedmto.py", cost=2.3),
    dict(name="BaseMTO2", script="fedmto.py", flags="--lam 0", like="FedMTO", cost=2.3),
    dict(name="FedAvg+FT", script="fedmto.py", flags=fine_tuned, cost=2.3),
    dict(name="APFL", script="apfl.py", cost=2.1),
    dict(name="BaseMTO1", script="fedmto.py", flags="--no-combine", cost=2),
    dict(name="Local", script="fedmto.py", flags="--no-combine --lam 0", cost=2),
    dict(name="Per-FedAvg", script="perfedavg.py", cost=2),
    dict(name="FedRep", script="fedrep.py", cost=1.3),
    dict(name="FedProto", script="fedproto.py", cost=1.3),
    dict(name="FedProx", script="fedprox.py"),
    dict(name="FedPer", script="fedper.py"),
    dict(name="FedAvg", script="fedavg.py"),
]


def splits(dataset: str, rounds: int, seconds: float, pathological: str = "") -> list[Entry]:
    """The paper's four splits. `pathological` holds more flags for that one."""
    flags = {"pathological": f"--split pathological {pathological}"}
    flags |= {beta: f"--split dirichlet --beta {beta}" for beta in ("0.1", "0.3", "0.5")}
    return [
        dict(
            name=f"{dataset}/{split}",
            flags=f"--dataset {dataset} --rounds {rounds} {flags[split]}",
            without=ablation if dataset == "mnist" else [],
            seconds=seconds,
        )
        for split in flags
    ]
